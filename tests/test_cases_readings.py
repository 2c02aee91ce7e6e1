"""Data is read as the user means it, or refused with the option that settles it."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from ways_out import long_table, noise, settle, sigmoid

from tscf import Constraints, Glacier, PrototypeMIQP, Splice

pytestmark = pytest.mark.filterwarnings("ignore::tscf.NoCounterfactualWarning")

Y = np.arange(60) % 2
TABLE = pd.DataFrame(Y[:, None] + 0.2 * noise(60, 12), range(100, 160)).add_prefix("t")
MODEL = LogisticRegression().fit(TABLE, Y)


def steps_of(channels, spell, steps):
    return {spell.format(c=c, t=abs(t)): (c, t) for c in channels for t in steps}


@pytest.mark.parametrize(
    "meaning",
    [
        steps_of(["sat", "hr"], "{c}_{t}", range(6)),
        steps_of(["sun", "wind"], "{c}_{t}", range(6)),
        steps_of(["pm10", "pm25"], "{c}_{t}", range(6)),
        steps_of(["T1", "T2"], "{c}_{t}", range(6)),
        {"exog_1": None, "exog_2": None} | steps_of(["y"], "lag_{t}", range(-4, 0)),
        dict.fromkeys(f"s{number}" for number in range(1, 22)),
    ],
    ids=["sat", "sun", "pm25", "T1", "exog", "sensors"],
)
def test_no_variable_leaves_its_own_range(meaning):
    variables = pd.Series({name: pair[0] if pair else name for name, pair in meaning.items()})
    is_first = (variables == variables.iloc[0]).to_numpy()
    table = pd.DataFrame(noise(80, len(meaning)) * np.where(is_first, 1, 40), columns=[*meaning])
    # The target is beyond what the first variable can do within its range.
    model = Ridge().fit(table, table.loc[:, is_first].mean(axis=1))

    def explain(**options):
        explainer = Glacier(model, table, **options)
        return [explainer.explain(table[:1], output_range=(low, None)) for low in (1, 8)]

    results = settle(explain, columns=meaning.get)
    assert results[0].valid
    for result in results:
        for _, names in variables.groupby(variables).groups.items():
            real, answer = table[names].to_numpy(), result.to_input()[names].to_numpy()
            assert real.min() <= answer.min() and answer.max() <= real.max()


TEXT_SORTED = dict(sorted(steps_of(["a"], "t{t}", range(14)).items()))
MINUTES = {"15min": 15, "30min": 30, "1h": 60, "2h": 120, "6h": 360}


@pytest.mark.parametrize(
    "meaning",
    [
        steps_of(["T1", "flow"], "{c}_lag{t}", range(-4, 1)),
        steps_of(["sat", "hr"], "{c}_{t}", range(5)),
        TEXT_SORTED,
        {f"{c}_{time}": (c, minutes) for c in "ab" for time, minutes in MINUTES.items()},
        {"a_t": ("a", 0)} | steps_of(["a"], "a_t-{t}", range(-1, -5, -1)),
        {f"day{day}_h{hour}": ("a", 24 * day + hour) for day in range(3) for hour in range(3)},
    ],
    ids=["numbered sensor", "sat", "sorted as text", "units", "t beside t-1", "days and hours"],
)
def test_a_window_means_its_steps_in_time_order(meaning):
    table = pd.DataFrame(Y[:, None] + 0.1 * noise(60, len(meaning)), columns=[*meaning])
    model = Ridge().fit(table, Y)
    steps = sorted({step for _, step in meaning.values()})[1:4]

    def explain(**options):
        explainer = PrototypeMIQP(model, table, constraints=Constraints(window=(1, 4)), **options)
        return explainer.explain(table[:1], output_range=(model.predict(table[:1])[0] + 0.1, None))

    result = settle(explain, columns=meaning)
    changed = table.columns[(result.to_input() != table[:1]).iloc[0]]
    assert result.valid
    assert set(changed) == {name for name, (_, step) in meaning.items() if step in steps}


def test_a_window_of_labels_spans_time_and_not_the_columns_between():
    table = pd.DataFrame(Y[:, None] + 0.1 * noise(60, 14), columns=[*TEXT_SORTED])
    model = Ridge().fit(table, Y)

    def explain(**options):
        explainer = PrototypeMIQP(model, table, **options)
        window = Constraints(window=("t1", "t4"))
        return explainer.explain(table[:1], output_range=(0.1, None), constraints=window)

    result = settle(explain, columns=TEXT_SORTED)
    assert list(table.columns[(result.to_input() != table[:1]).iloc[0]]) == ["t1", "t2", "t3"]


@pytest.mark.parametrize("names", [["sensor_1", "sensor_2", "sensor_3"], ["x1", "x2", "x3"]])
def test_the_rows_of_frames_with_numbered_sensors_are_times(names):
    def model(frames):
        return sigmoid(np.array([8 * frame[names[1]].to_numpy().mean() - 2 for frame in frames]))

    series = 0.1 * noise(20, 12, 3)
    series[1::2, :, 1] += 1
    frames = [pd.DataFrame(values, columns=names) for values in series]
    window = Constraints(window=(0, 8))
    result = settle(
        lambda **options: Splice(model, frames, **options).explain(frames[0], constraints=window),
        channels_last=True,
    )
    assert result.change.shape == (3, 12)
    assert result.valid and model([result.to_input()])[0] > 0.5
    assert result.to_input()[8:].equals(frames[0][8:])


@pytest.mark.parametrize("layer", ["SeparableConv1D", "DepthwiseConv1D", "Conv1DTranspose"])
def test_every_keras_convolution_has_its_channels_last(layer):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    first = getattr(keras.layers, layer)(*([3] if layer == "DepthwiseConv1D" else [2, 3]))
    last = keras.layers.Dense(2, activation="softmax")
    network = keras.Sequential([keras.Input((8, 2)), first, keras.layers.Flatten(), last])
    data = noise(30, 8, 2)
    result = settle(
        lambda **options: Splice(network, data, robustness=0, **options).explain(data[0]),
        channels_last=True,
    )
    assert result.change.shape == (2, 8)
    assert network.predict_on_batch(result.to_input()[None]).argmax() == result.target


@pytest.mark.parametrize("channels_last", [False, True])
def test_one_series_of_a_long_table_with_numbered_channels_has_times_as_rows(channels_last):
    def flat(table):
        series = table.to_numpy().reshape(-1, 10, 3)
        return (series if channels_last else series.swapaxes(1, 2)).reshape(-1, 30)

    series = 0.3 * noise(60, 3, 10)
    series[:, 2, :5] += Y[:, None]
    table = long_table(series, range(3), names=("unit", "cycle"))
    model = LogisticRegression().fit(flat(table), Y)
    result = settle(
        lambda **options: Splice(model, table, **options).explain(table.loc[0]),
        channels_last=channels_last,
    )
    assert result.change.shape == (3, 10) and result.to_input().shape == (10, 3)
    assert model.predict(flat(result.to_input()))[0] == 1


EARLY, LATE = Constraints(window=(0, 8)), Constraints(window=(4, 12))


@pytest.mark.parametrize("ids", [[7, 8], [101, 999], ["a", "b"]], ids=str)
@pytest.mark.parametrize("option", ["constraints", "class_of_interest"])
def test_a_series_with_other_ids_than_the_batch_is_refused(option, ids):
    values = {"constraints": [EARLY, LATE], "class_of_interest": [1, 0]}[option]
    with pytest.raises(ValueError, match=option):
        Splice(MODEL, TABLE).explain_batch(TABLE[:2], **{option: pd.Series(values, ids)})


def test_y_with_other_ids_than_the_data_is_refused():
    with pytest.raises(ValueError, match=r"\by\b"):
        Splice(MODEL, (TABLE, pd.Series(Y, range(500, 560))))


def test_ids_that_were_read_as_text_never_go_by_position():
    explainer = Splice(MODEL, TABLE)
    windows = pd.Series({"101": EARLY, "100": LATE})
    try:
        first, second = explainer.explain_batch(TABLE[:2], constraints=windows)
    except ValueError as error:
        assert "constraints" in str(error)
        first, second = explainer.explain_batch(TABLE[:2], constraints=windows.rename(int))
    assert first.valid and not first.change[0, :4].any()
    assert second.valid and not second.change[0, 8:].any()


@pytest.mark.parametrize("n_rows", [2, 12])
@pytest.mark.parametrize("method", ["explain", "explain_k"])
def test_several_rows_are_sent_to_explain_batch(method, n_rows):
    table = TABLE.reset_index(drop=True)
    with pytest.raises(ValueError, match="explain_batch"):
        getattr(Splice(MODEL, table), method)(table[:n_rows])


@pytest.mark.parametrize("editable", [{"price": True}, {"price": np.ones(6, bool)}], ids=["1", "T"])
def test_naming_only_an_editable_channel_is_sent_to_channels(editable):
    def profit(batch):
        return batch.sum(axis=(1, 2))

    data = noise(60, 2, 6)
    explainer = Splice(profit, data, output="values", channel_names=["sales", "price"])
    target = {"output_range": (profit(data[:1])[0] + 2, None)}
    with pytest.raises(ValueError, match=r"\bchannels="):
        explainer.explain(data[0], constraints=Constraints(editable=editable), **target)
    result = explainer.explain(data[0], constraints=Constraints(channels=["price"]), **target)
    assert result.valid and not result.change[0].any()


@pytest.mark.parametrize("field", ["max_change", "lower", "direction"])
def test_a_label_that_names_no_channel_is_refused(field):
    data = TABLE.to_numpy()
    explainer = Splice(LogisticRegression().fit(data, Y), data)
    with pytest.raises(ValueError, match=field):
        explainer.explain(data[0], constraints=Constraints(**{field: pd.Series({"Q": 0.0})}))


@pytest.mark.parametrize("robustness", [0, 0.9])
def test_tau_and_robustness_together_are_refused(robustness):
    with pytest.raises(ValueError, match=r"(?s)(?=.*tau)(?=.*robustness)"):
        Glacier(MODEL, TABLE, tau=0.5, robustness=robustness).explain(TABLE[:1])


@pytest.mark.parametrize(
    ("Explainer", "window"),
    [(Glacier, None), (Glacier, (8, 12)), (Splice, (8, 12)), (PrototypeMIQP, (8, 12))],
)
def test_a_channel_that_is_constant_in_every_series_stays_constant(Explainer, window):
    data = noise(60, 2, 12)
    data[:, 1] = np.random.default_rng(1).uniform(20, 80, (60, 1))
    model = Ridge()
    model.coef_, model.intercept_, model.n_features_in_ = np.zeros(24), 100.0, 24
    model.coef_[-1] = -1  # Only the age at the last step counts.
    x = data[data[:, 1, 0].argmax()]
    result = Explainer(model, data).explain(
        x, output_range=(50, None), constraints=Constraints(window=window)
    )
    assert result.valid or window
    assert not result.valid or np.ptp(result.to_input()[1]) < 1e-9


@pytest.mark.parametrize("Explainer", [Splice, PrototypeMIQP])
def test_a_reason_names_the_whole_numbers_that_stood_in_the_way(Explainer):
    data = (20 + 0.7 * Y[:, None] + noise(60, 12)).round()
    model = LogisticRegression(solver="newton-cholesky").fit(data, Y)
    x = data[np.abs(model.decision_function(data)).argmin()]
    explainer = Explainer(model, data)
    result = explainer.explain(x, constraints=Constraints(max_change=0.8))
    assert not result.valid and "whole" in result.meta["reason"]
    assert explainer.explain(x, constraints=Constraints(max_change=0.8, step=0)).valid


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_a_reason_names_the_gaps_that_stood_in_the_way(Explainer):
    def often_measured(batch):
        return sigmoid(np.isfinite(batch[:, 1]).sum(axis=1) - 6.5)

    data = noise(60, 2, 12)
    data[Y == 0, 1, 3:] = np.nan
    result = Explainer(often_measured, (data, Y)).explain(data[0])
    assert not result.valid and re.search(r"\bgaps?\b", result.meta["reason"])
    assert "Loosen" not in result.meta["reason"]
