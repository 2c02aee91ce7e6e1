"""Splice's promises, checked against the model itself and the user's own arrays."""

from functools import cache

import numpy as np
import pytest
from made_up import assert_flips, flat, forest
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression, Ridge

from tscf import Constraints, Counterfactual, NoCounterfactualWarning, Splice
from tscf.explainers.pieces.search import search_pieces

LENGTH = 60


@cache
def waves(n_channels=3, n=80, seed=0):
    """Return smooth series. Class 1 has a bump in the last channel and a dip in the first."""
    rng, steps = np.random.default_rng(seed), np.arange(LENGTH)
    X = 0.3 * np.sin(steps / 9 + rng.uniform(0, 2 * np.pi, (n, n_channels, 1)))
    y = np.arange(n) % 2
    X[y == 1, -1] += rng.uniform(0.8, 1.5, (n // 2, 1)) * np.exp(-(((steps - 40) / 5) ** 2))
    X[y == 1, 0] -= rng.uniform(0.4, 0.8, (n // 2, 1)) * np.exp(-(((steps - 15) / 5) ** 2))
    return X, y


@cache
def fitted(kind, seed=0):
    X, y = waves()
    return (
        forest(X, y, 100, None, seed) if kind == "forest" else LogisticRegression().fit(flat(X), y)
    )


@cache
def answers(kind, robustness=0.5):
    X, y = waves()
    return Splice(fitted(kind), (X, y), robustness=robustness).explain_batch(waves(seed=1)[0][:10])


def robustness_of(kind, series, target):
    def margins(batch):
        if kind == "forest":
            return (2 * target - 1) * (2 * fitted(kind).predict_proba(flat(batch))[:, 1] - 1)
        return (2 * target - 1) * fitted(kind).decision_function(flat(batch))

    reference = margins(waves()[0])
    return margins(series[None])[0] / np.median(reference[reference > 0])


def assert_pieces_are_true(result, data):
    """Nothing moves outside the pieces, and each moves toward its row by up to its weight."""
    outside = np.ones(result.change.shape, dtype=bool)
    assert result.meta["pieces"] == [piece._asdict() for piece in result.pieces]
    for channel, start, stop, row, source, weight in result.pieces:
        assert outside[channel, start:stop].all() and source >= 0
        outside[channel, start:stop] = False
        change = result.change[channel, start:stop]
        way = (
            data[row][channel, source : source + stop - start]
            - result.original[channel, start:stop]
        )
        shares = change[np.abs(way) > 1e-9] / way[np.abs(way) > 1e-9]
        assert change[0] and change[-1] and shares.min() > 0
        assert shares.max() == pytest.approx(weight, rel=1e-3) and weight <= 1.001
    assert not result.change[outside].any()


def assert_no_seam(result):
    """At its edges, the answer bends no more sharply than a real series does somewhere."""
    bends = np.pad(np.abs(np.diff(result.counterfactual, 2)), ((0, 0), (2, 2)))
    for channel, start, stop, *_ in result.pieces:
        at_edges = bends[channel, [start, start + 1, stop, stop + 1]]
        assert at_edges.max() < np.abs(np.diff(waves()[0], 2)).max()


def n_points(results):
    return np.mean([np.count_nonzero(result.change) for result in results])


both_models = pytest.mark.parametrize("kind", ["forest", "linear"])


@both_models
@pytest.mark.parametrize("robustness", [0.0, 0.5, 0.9])
def test_answers_are_robust_true_to_their_pieces_and_have_none_to_spare(kind, robustness):
    for result in answers(kind, robustness):
        assert_flips(fitted(kind), result)
        assert_pieces_are_true(result, waves()[0])
        assert robustness_of(kind, result.counterfactual, result.target) >= robustness - 1e-9
        assert {waves()[1][piece.row] for piece in result.pieces} == {result.target}
        for channel, start, stop, *_ in result.pieces:
            undone = result.counterfactual.copy()
            undone[channel, start:stop] = result.original[channel, start:stop]
            assert robustness_of(kind, undone, result.target) < robustness + 1e-9


@both_models
def test_answers_are_small_and_on_the_cause(kind):
    results = answers(kind)
    assert max(len(result.pieces) for result in results) <= 2
    assert not any(result.change[1].any() for result in results)
    assert n_points(answers(kind, 0.0)) < n_points(results) < 30


def test_spare_pieces_are_taken_out_even_if_no_round_of_moves_did(monkeypatch):
    monkeypatch.setattr("tscf.explainers.pieces.search._Search._round", lambda *_: False)
    X = np.random.default_rng(0).normal(0, 0.1, (20, 12, 10))
    X[1::2] += 1
    explainer = Splice(lambda B: B[:, [2, 5, 9]].mean(axis=2).min(axis=1) - 0.5, X, output="logits")
    assert [piece.channel for piece in explainer.explain(X[0]).pieces] == [2, 5, 9]


def test_the_weights_are_scaled_down_to_what_is_asked():
    assert all(0.5 <= result.robustness < 0.52 for result in answers("linear"))


def test_robust_answers_outlast_other_seeds_and_those_at_the_boundary_do_not():
    def survival(results):
        found, targets = flat([r.counterfactual for r in results]), [r.target for r in results]
        return np.mean([fitted("forest", seed).predict(found) == targets for seed in (1, 2, 3)])

    assert survival(answers("forest")) >= 0.9
    assert survival(answers("forest", 0.0)) < 0.7


@both_models
def test_no_seam_shows(kind):
    for result in answers(kind):
        assert_no_seam(result)


@both_models
def test_more_robustness_gives_more_and_out_of_reach_gives_the_most_robust(kind):
    X, y = waves()
    rules = Constraints(window=(30, 50))
    reached = [
        Splice(fitted(kind), (X, y), robustness=asked, constraints=rules).explain(X[0]).robustness
        for asked in (0, 0.2, 0.4, 3, 50)
    ]
    assert 0 < reached[0] < reached[1] < reached[2] < reached[3] == reached[4] < 3
    copies = np.repeat(X[:1], 40, axis=0)
    copies[:, :, 30:50] += np.hanning(22)[1:-1] * (X[y == 1] - X[0])[:, :, 30:50]
    assert reached[3] >= max(robustness_of(kind, copy, 1) for copy in copies)


def test_a_stretch_comes_from_another_time_where_it_must():
    """Every real pulse is early, and only the end of x may change."""
    rng = np.random.default_rng(0)
    X = 0.3 * np.sin(np.arange(80) / 3 + rng.uniform(0, 2 * np.pi, (30, 1, 1)))
    X[1::2, 0, 10:22] += 2 * np.hanning(12)
    explainer = Splice(lambda B: 4 * B.max(axis=(1, 2)) - 4, X, output="logits")
    result = explainer.explain(X[0], constraints=Constraints(window=(50, 80)))
    assert result.valid and result.counterfactual.max() > 1 and not result.notes
    assert_pieces_are_true(result, X)
    assert [piece.source_start < 22 for piece in result.pieces] == [True]


@pytest.mark.parametrize("graded", [True, False])
def test_a_burst_is_found_among_many_channels_that_are_not_aligned(graded):
    rng = np.random.default_rng(0)
    X = 0.5 * np.sin(np.arange(64) / 8 + rng.uniform(0, 2 * np.pi, (40, 30, 1)))
    X += rng.normal(0, 0.03, X.shape)
    starts = rng.integers(2, 50, len(X))
    for row in range(1, len(X), 2):
        X[row, 17, starts[row] : starts[row] + 10] += np.sin(2 * np.arange(10))

    def model(batch):
        energy = np.abs(np.diff(batch[:, 17])).sum(axis=1) - 7
        return energy if graded else (energy > 0).astype(int)

    explainer = Splice(model, X, output="logits" if graded else "labels")
    for row, result in enumerate(explainer.explain_batch(X[:6])):
        size = np.abs(result.change)
        assert result.valid and [piece.channel for piece in result.pieces] == [17]
        assert np.count_nonzero(size) <= 24
        if row % 2:
            assert size[17, starts[row] : starts[row] + 10].sum() > 0.8 * size.sum()


@pytest.mark.parametrize("most", [20, 100])
@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_a_row_limit_holds_and_still_gives_a_valid_answer(most, method):
    (X, y), counted = waves(), []

    def model(batch):
        counted.append(len(batch))
        return getattr(fitted("linear"), method)(flat(batch))

    explainer = Splice(model, (X, y), max_model_rows=most)
    for x in X[:3]:
        counted.clear()
        result = explainer.explain(x)
        assert sum(counted) <= most
        assert_flips(fitted("linear"), result)
        assert_pieces_are_true(result, X)


def test_few_rows_suffice_where_the_data_shows_the_way():
    X, y = waves(n_channels=100)
    explainer = Splice(forest(X, y, 100), (X, y), robustness=0.2, max_model_rows=100)
    results = explainer.explain_batch(X[:4])
    assert all(result.valid and len(result.pieces) <= 3 for result in results)


def test_with_no_time_at_all_a_whole_real_series_comes_back():
    X, y = waves()
    result = Splice(fitted("forest"), (X, y), time_limit=1e-9).explain(X[0])
    assert_flips(fitted("forest"), result)
    np.testing.assert_allclose(result.counterfactual, X[result.pieces[0].row])


def test_a_gradient_leads_to_what_the_data_does_not_show():
    """The classes differ everywhere, but the model reads five points of one channel."""
    rng = np.random.default_rng(0)
    y = np.arange(40) % 2
    X = rng.normal(0, 0.2, (40, 60, 200)) + y[:, None, None]
    model = LogisticRegression().fit(flat(X), y)
    model.coef_[:], model.intercept_[:] = 0, -2.5
    model.coef_[0, 41 * 200 + 100 : 41 * 200 + 105] = 1
    for result in Splice(model, X, max_model_rows=60).explain_batch(X[:4]):
        assert result.valid and np.count_nonzero(result.change) < 30


def test_alternatives_follow_other_series_in_other_places():
    X, y = waves()
    results = Splice(fitted("linear"), (X, y), robustness=0.1).explain_k(X[0], 3)
    rows = [piece.row for result in results for piece in result.pieces]
    assert len(results) == 3 and len({result.pieces[0].row for result in results}) == 3 <= len(rows)
    assert len({np.abs(result.change).sum(axis=1).argmax() for result in results}) > 1


def test_edges_are_cut_only_where_no_taper_fits_and_the_words_say_so():
    X = np.repeat([0.0, 1.5], 5)[:, None, None] + 0.01 * np.sin(np.arange(40) / 5)
    explainer = Splice(lambda B: B[:, 0, 20] - 1, X, output="logits")
    assert not explainer.explain(X[0]).notes
    result = explainer.explain(X[0], constraints=Constraints(window=(19, 22)))
    assert result.valid and "tapered" in str(result)
    assert_pieces_are_true(result, X)


def test_failures_say_why():
    X, y = waves()
    with pytest.warns(NoCounterfactualWarning, match="No reference series"):
        assert Splice(fitted("forest"), X[y == 0]).explain(X[0]).meta["pieces"] == []
    with pytest.warns(NoCounterfactualWarning, match="constraints allow"):
        result = Splice(fitted("forest"), X).explain(X[0], constraints=Constraints(max_change=1e-6))
    assert not result.valid and result.status == "not_found"


@pytest.mark.parametrize("output", ["logits", "labels"])
def test_a_far_donor_is_used_where_the_limits_rule_out_the_near_ones(output):
    X = np.random.default_rng(0).normal(0, 0.05, (60, 2, 20))
    X[20:59, 0] += 1
    X[59, 1] += 2

    def model(batch):
        score = np.maximum(3 * batch[:, 0].mean(axis=1), batch[:, 1].mean(axis=1)) - 1.5
        return score if output == "logits" else (score > 0).astype(int)

    result = Splice(model, X, output=output).explain(X[0], constraints=Constraints(upper=[0.3, 3]))
    assert result.valid and 59 in result.meta["prototypes"] and not result.notes


def test_where_a_direction_breaks_a_piece_up_no_run_is_to_spare():
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = rng.normal(0, 0.5, (60, 1, 40)) + 0.4 * y[:, None, None]
    model = forest(X, y, 30)
    explainer, n_split = Splice(model, X, robustness=0, constraints=Constraints(direction=1)), 0
    for result in explainer.explain_batch(X[model.predict(flat(X)) == 0][:20]):
        runs = np.flatnonzero(np.diff(result.change[0] != 0, prepend=0, append=0)).reshape(-1, 2)
        n_split += len(runs) > len(result.pieces)
        for start, stop in runs:
            undone = result.counterfactual.copy()
            undone[0, start:stop] = result.original[0, start:stop]
            assert model.predict_proba(undone)[0, 1] <= 0.5
    assert n_split > 3


def with_code():
    """Return a sensor and a one-hot code of three states. Class 1 spends a stretch in the last."""
    X, y = waves()
    states = np.random.default_rng(0).integers(2, size=(len(X), 6)).repeat(10, axis=1)
    states[y == 1, 20:40] = 2
    return np.concatenate([X[:, 1:2], states[:, None] == np.arange(3)[:, None]], axis=1), y


@pytest.mark.parametrize("frozen", [(), (1,)])
def test_a_one_hot_code_is_copied_whole_from_one_series(frozen):
    X, y = with_code()
    model = LogisticRegression().fit(flat(X), y)
    rules = Constraints(linked_channels=[[1, 2, 3]], frozen_channels=frozen)
    x = X[(y == 0) & X[:, 2, 20:40].all(axis=1)][0]
    result = Splice(model, X, constraints=rules).explain(x)
    assert_flips(model, result)
    assert np.isin(result.counterfactual[1:], (0, 1)).all()
    assert (result.counterfactual[1:].sum(axis=0) == 1).all()
    assert len({piece.row for piece in result.pieces}) == 1
    assert_pieces_are_true(result, X)


def test_linked_sensors_change_over_the_same_steps_from_the_same_series():
    X, _ = waves()
    rules = Constraints(linked_channels=[[2, 1]], frozen_channels=[0])
    result = Splice(fitted("linear"), X, robustness=0.1, constraints=rules).explain(X[0])
    assert_flips(fitted("linear"), result)
    assert result.change[1].any() and ((result.change[1] != 0) == (result.change[2] != 0)).all()
    assert len({piece[1:5] for piece in result.pieces}) * 2 == len(result.pieces)
    assert_pieces_are_true(result, X)


def test_limits_on_counts_are_planned_for_and_leave_no_seam():
    X, _ = waves()
    rules = Constraints(max_points=20, max_stretches=1)
    for result in Splice(fitted("linear"), X, robustness=5, constraints=rules).explain_batch(X[:4]):
        assert_flips(fitted("linear"), result)
        assert len(result.pieces) == 1 and 15 <= np.count_nonzero(result.change) <= 20
        assert_no_seam(result)


def test_a_derived_channel_is_planned_for_in_the_count_of_points():
    X, _ = waves()
    rules = Constraints(max_points=30, derive={1: lambda series: 0.01 * series[2]})
    for result in Splice(fitted("linear"), X, robustness=5, constraints=rules).explain_batch(X[:4]):
        assert_flips(fitted("linear"), result)
        assert_no_seam(result)


def test_gaps_and_ends_of_donors_are_never_copied():
    X, y = waves()
    rng = np.random.default_rng(0)
    data = [np.where(rng.random(LENGTH) < 0.05, np.nan, x)[:, : rng.integers(48, 61)] for x in X]

    def model(batch):
        return np.array([np.nanmean(series[2, 34:46]) - 0.4 for series in batch])

    for result in Splice(model, (data, y), output="logits").explain_batch(data[:6]):
        assert result.valid and len(result.pieces) <= 3
        assert (np.isnan(result.counterfactual) == np.isnan(result.original)).all()
        for channel, start, stop, row, source, _ in result.pieces:
            assert (
                np.isfinite(data[row][channel, source : source + stop - start]).sum()
                == stop - start
            )


def test_a_narrow_band_on_several_outputs_is_met():
    X, _ = waves()
    model = Ridge().fit(flat(X), np.column_stack([X[:, 2, 40], X[:, 0, 15], X[:, 1].mean(axis=1)]))
    explainer = Splice(model, X)
    for aim in model.predict(flat(X[1:8:2])):
        result = explainer.explain(X[0], output_range=(aim - 0.02, aim + 0.02))
        assert np.abs(model.predict(flat([result.counterfactual]))[0] - aim).max() <= 0.02
        assert np.count_nonzero(result.change) < X[0].size


@pytest.mark.parametrize("anomaly", ["spike", "shift", "stuck"])
def test_an_anomaly_is_repaired_where_it_is(anomaly):
    """An isolation forest could be satisfied as cheaply by making any stretch more average."""
    rng = np.random.default_rng(0)
    X = np.sin(np.arange(LENGTH) / 8) + rng.normal(0, 0.2, (60, LENGTH))
    detector = IsolationForest(n_estimators=50, random_state=0).fit(X)
    explainer, shares = Splice(detector.score_samples, X, output="values"), []
    where = slice(30, 33 if anomaly == "spike" else 42)
    for normal in X[:4]:
        x = normal.copy()
        x[where] = x[29] if anomaly == "stuck" else x[where] + 3
        before, after = detector.score_samples([normal, x])
        result = explainer.explain(x, output_range=((before + after) / 2, None))
        assert result.valid and after < before
        shares.append(np.abs(result.change[0, where]).sum() / np.abs(result.change).sum())
    assert np.mean(shares) > 0.8


def test_a_total_that_the_pieces_cannot_keep_is_kept_by_an_offset():
    labels, series = np.arange(60) % 2, np.random.default_rng(0).normal(0, 0.1, (60, 30))
    series[labels == 1, 10:20] += 1
    model = LogisticRegression().fit(series, labels)
    rules = Constraints(keep_total=True, lower=-1)
    result = Splice(model, series).explain(series[0], constraints=rules)
    assert model.predict([result.counterfactual]) == 1 and abs(result.change.sum()) < 1e-9
    assert "offset" in str(result)


class OnTop(Counterfactual):
    """Raise the middle channel, and then let the shared search put pieces on top."""

    def search(self, query):
        start = query.constraints.project(query.x + np.array([[0], [0.05], [0]]))
        return search_pieces(query, start)


@pytest.mark.parametrize("rules", [{}, {"max_change": 0.9}, {"max_points": 80, "max_channels": 2}])
def test_pieces_go_on_top_of_an_edited_series_within_the_limits_of_the_original(rules):
    X, _ = waves()
    result = OnTop(fitted("linear"), X, constraints=Constraints(upper=9, **rules)).explain(X[0])
    assert_flips(fitted("linear"), result)
    np.testing.assert_allclose(result.change[1], 0.05)
    assert result.pieces and all(piece.channel != 1 for piece in result.pieces)
    assert np.abs(result.change).max() <= rules.get("max_change", np.inf)
    assert np.count_nonzero(result.change) <= rules.get("max_points", np.inf)
