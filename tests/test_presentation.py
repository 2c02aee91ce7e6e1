"""Words, tables, pictures and metrics."""

import dataclasses
import re

import matplotlib.pyplot as plt
import naive
import numpy as np
import pandas as pd
import pytest
from made_up import bumps, every_explainer, flat, forest
from sklearn.neighbors import LocalOutlierFactor

from tscf import Constraints, Glacier, NoCounterfactualWarning, PrototypeMIQP
from tscf.metrics import evaluate
from tscf.plotting import plot_change_map

X, y = bumps(channels=8, length=20)
MODEL = forest(X, y)
NAMES = ["<b>", "$x_", "=1+1", "$a^$", "_hidden", "e", "f", "g"]


def texts(figure):
    figure.canvas.draw()
    return [text.get_text() for text in figure.findobj(plt.Text) if text.get_visible()]


def test_words_say_what_moved_toward_what_and_what_is_proved():
    result = PrototypeMIQP(MODEL, X, lambda_0=1, channel_names=NAMES).explain(X[0])
    words = str(result)
    assert f"in {len(result.meta['changed_channels'])} of 8 channels" in words
    assert all(f"{NAMES[channel]}: " in words for channel in result.meta["changed_channels"])
    assert f"{np.abs(result.change).max():.3g}" in words
    assert f"reference series {result.meta['prototypes'][0]} " in words
    assert f"from {result.original_confidence:.3f} to {result.confidence:.3f}" in words
    assert "Proved closest" in words and "Not proved" in str(Glacier(MODEL, X).explain(X[0]))


@every_explainer
def test_the_table_is_tidy(Explainer):
    result = Explainer(MODEL, X).explain(X[0])
    table = result.to_frame()
    assert list(table) == ["channel", "time", "original", "counterfactual", "change"]
    for column, values in (("original", X[0]), ("change", result.counterfactual - X[0])):
        np.testing.assert_array_equal(
            table.pivot(index="channel", columns="time", values=column), values
        )


@every_explainer
def test_names_stay_text_in_the_notebook_view_and_in_pictures(Explainer):
    labels = np.array(["<script>", r"$\bad{$"])[y]
    results = Explainer(forest(X, labels), X, channel_names=NAMES).explain_batch(X[:4])
    page = results[0]._repr_html_()
    assert set(re.findall(r"<(\w+)", page)) == {"div", "pre", "img"} and "&lt;script&gt;" in page
    panels = np.ravel(results[0].plot(max_channels=8))
    assert r"counterfactual ($\bad{$)" in texts(panels[0].figure)
    assert set(NAMES) <= set(texts(plot_change_map(results).figure))
    assert r"original (<script>)" in texts(
        results[0].plot(plt.subplots()[1], max_channels=8).figure
    )


def test_the_picture_shows_changed_channels_prototypes_and_frozen_stretches():
    explainer = PrototypeMIQP(MODEL, X, lambda_0=1)
    result = explainer.explain(X[0], constraints=Constraints(window=(4, 20)))
    panels = np.ravel(result.plot())
    assert len(panels) == len(result.meta["changed_channels"])
    channel = (result.change**2).sum(axis=1).argmax()
    expected = X[result.meta["prototypes"][0]], result.counterfactual, X[0]
    for line, series in zip(panels[0].lines, expected, strict=True):
        np.testing.assert_array_equal(line.get_ydata(), series[channel])
    spans = {c.get_label(): c.get_paths()[0].vertices[:, 0] for c in panels[0].collections}
    assert (spans["frozen"].max(), spans["changed"].min()) == (3.5, 3.5)
    given = plt.subplots(1, 2)[1]
    assert result.plot(given) is given


def test_the_picture_shows_glaciers_weights_and_a_time_index():
    X, y = bumps(length=30)
    x = pd.Series(X[0], pd.date_range("2021-03-01", periods=30, tz="Europe/Rome", name="day"))
    result = Glacier(forest(X, y), X, weight_type="global").explain(x)
    assert "2021-03-" in str(result)
    shown = texts(result.plot().figure)
    assert {"low step weight", "day"} <= set(shown) and any("Mar" in text for text in shown)


def test_the_map_is_the_mean_change_in_deviations():
    results = Glacier(MODEL, X).explain_batch(X[:5])
    expected = np.abs([r.change for r in results]).mean(axis=0) / X[:5].std(axis=(0, 2))[:, None]
    np.testing.assert_allclose(plot_change_map(results).collections[0].get_array(), expected)
    with pytest.raises(ValueError, match="valid"):
        plot_change_map([])


def test_metrics_of_a_known_change():
    change = np.zeros((8, 20))
    change[0, 3:5], change[0, 10], change[2, 19] = 1.0, -2.0, 0.5
    result = dataclasses.replace(Glacier(MODEL, X).explain(X[0]), counterfactual=X[0] + change)
    row = evaluate([result], (X, y.astype(str))).iloc[0]
    peers, found = flat(X[y == 1]), flat([X[0] + change])
    expected = {
        "l1": 4.5,
        "l2": 2.5,
        "linf": 2,
        "dtw": naive.dtw(X[0] + change, X[0]),
        "points_changed": 4 / 160,
        "channels_changed": 2 / 8,
        "segments_changed": 4 / 80,
        "stretches": 3,
        "roughness": 6.5,
        "target_distance": np.linalg.norm(peers - found, axis=1).min(),
        "outlier_score": -LocalOutlierFactor(novelty=True).fit(peers).score_samples(found)[0],
        "confidence": result.confidence,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    assert row["valid"] and row["seconds"] > 0


def test_a_failed_search_has_missing_distances_not_small_ones():
    explainer = Glacier(MODEL, X)
    with pytest.warns(NoCounterfactualWarning):
        failed = explainer.explain(X[0], constraints=Constraints(max_change=1e-6))
    table = evaluate([failed, explainer.explain(X[0])], (X, y))
    assert table["valid"].tolist() == [False, True]
    assert table.loc[0, "l1":"outlier_score"].isna().all() and table.loc[1].notna().all()
    assert list(evaluate([])) == list(table) and evaluate(failed)["outlier_score"].isna().all()
    with pytest.raises(ValueError, match="channels, length"):
        evaluate([failed], X[:, :2])
