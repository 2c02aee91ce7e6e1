"""Models and data that users hold are taken as they are, and come back as they were."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from ways_out import long_table, names_option, noise, settle, sigmoid

from tscf import Constraints, Glacier, PrototypeMIQP, Splice

X = noise(60, 6)
Y = (X[:, 0] + X[:, 5] > 0).astype(int)
CATBOOST = {"iterations": 10, "depth": 2, "thread_count": 1, "allow_writing_files": False}


def by_total(frames):
    return sigmoid(np.array([frame.to_numpy().astype(float).sum() for frame in frames]))


def frames_at(times):
    return [pd.DataFrame(values, times, ["a", "b"]) for values in noise(20, len(times), 2)]


@pytest.mark.parametrize(("module", "name"), [("knn", "KNN"), ("pca", "PCA"), ("ecod", "ECOD")])
def test_a_pyod_outlier_becomes_normal_in_pyods_own_labels(module, name):
    detector = getattr(pytest.importorskip(f"pyod.models.{module}"), name)().fit(X)
    x = np.array([0, 0, 7, 7, 7, 7.0])
    assert detector.predict([x])[0] == 1
    # ECOD scores a series against the rest of its batch.
    ways_out = {"batch_size": 1} if name == "ECOD" else {}
    explainer = settle(
        lambda **options: Splice(detector, X[:20], max_model_rows=150, **options), **ways_out
    )
    result = explainer.explain(x)
    assert sorted(explainer.classes) == [0, 1]
    assert (result.original_label, result.target, result.label) == (1, 0, 0)
    assert detector.predict([result.to_input()])[0] == 0


@pytest.mark.parametrize("shape", [(2, 3), (1, 3)], ids=str)
def test_y_may_have_three_axes(shape):
    def forecast(batch):
        return 0.5 * batch[:, : shape[0], -shape[1] :]

    data = noise(60, 2, 8)
    x = data[forecast(data).max(axis=(1, 2)).argmax()]
    result = Splice(forecast, (data, forecast(data))).explain(x, output_range=(None, 0.5))
    assert result.valid and forecast(result.to_input()[None]).max() <= 0.5


@pytest.mark.parametrize("shuffled", [False, True])
def test_y_may_be_indexed_by_two_keys(shuffled):
    levels = [["north", "south"], range(30), range(6)]
    index = pd.MultiIndex.from_product(levels, names=["shop", "week", "day"])
    table = pd.DataFrame({"sales": X.ravel()}, index)
    y = table["sales"].groupby(["shop", "week"]).sum()
    model = Ridge().fit(X, y)
    explainer = Splice(model, (table, y.sample(frac=1, random_state=0) if shuffled else y))
    result = explainer.explain(table[:6], output_range=(2, None))
    assert result.valid and result.to_input().index.equals(index[:6])
    assert model.predict(result.to_input().to_numpy().T)[0] >= 2


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_series_may_have_an_extra_axis_of_one(Explainer):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 2, (3, 4), bias=False), torch.nn.Flatten()
    network = torch.nn.Sequential(*layers, torch.nn.Linear(18, 2, bias=False)).double()
    data = noise(30, 1, 3, 12)
    result = Explainer(network, data).explain(data[0])
    assert result.valid and result.to_input().shape == (1, 3, 12)
    assert network(torch.tensor(result.to_input()[None])).argmax() == result.target


@pytest.mark.parametrize("summary", [np.mean, np.max])
def test_a_column_may_be_derived_from_all_the_lags(summary):
    lags = [f"sales_lag{lag}" for lag in range(1, 7)]
    table = pd.DataFrame(X, columns=lags).assign(rolling=summary(X, axis=1))
    model = Ridge().fit(table, table["sales_lag1"] + table["rolling"])
    low = model.predict(table[:1])[0] + 0.7
    derived = Constraints(derive={"rolling": lambda series: summary(series["sales"])})
    result = Splice(model, table).explain(table[:1], output_range=(low, None), constraints=derived)
    answer = result.to_input()
    assert result.valid and model.predict(answer)[0] >= low
    assert answer["rolling"].item() == pytest.approx(summary(answer[lags].to_numpy()))


@pytest.mark.parametrize("spell", [lambda day: day, str], ids=["date", "text"])
def test_a_window_may_be_given_on_an_index_of_plain_dates(spell):
    days = pd.Index(pd.date_range("2025-03-01", periods=8).date)
    frames = frames_at(days)
    window = Constraints(window=(spell(days[2]), None))
    result = Splice(by_total, frames).explain(frames[0], constraints=window)
    assert result.valid and result.to_input()[:2].equals(frames[0][:2])
    assert result.to_input().index.equals(days)


@pytest.mark.parametrize("options", [{}, {"output": "values"}], ids=["auto", "declared"])
def test_sktimes_forest_regressor_is_a_regressor(options):
    module = pytest.importorskip("sktime.regression.interval_based")
    data = noise(40, 1, 12)
    model = module.TimeSeriesForestRegressor(n_estimators=3, random_state=0)
    model.fit(data, data.mean(axis=(1, 2)))
    x = data[model.predict(data).argmin()]
    result = Splice(model, data, max_model_rows=200, **options).explain(x, output_range=(0, None))
    assert result.valid and model.predict(result.to_input()[None])[0] >= 0


@pytest.mark.parametrize("options", [{}, {"output": "logits"}], ids=["auto", "declared"])
def test_a_plain_catboost_model_gives_raw_scores(options):
    catboost = pytest.importorskip("catboost")
    model = catboost.CatBoost({"loss_function": "Logloss", "verbose": 0, **CATBOOST}).fit(X, Y)
    result = settle(
        lambda **more: Splice(model, X, **options | more).explain(X[0]), output="logits"
    )
    before, after = model.predict(np.stack([X[0], result.to_input()]), prediction_type="Class")
    assert result.valid and before != after == result.target


def test_a_catboost_model_may_have_dropped_its_unused_features():
    catboost = pytest.importorskip("catboost")
    model = catboost.CatBoostClassifier(ignored_features=[2, 3], verbose=0, **CATBOOST).fit(X, Y)
    model.drop_unused_features()
    result = PrototypeMIQP(model, X).explain(X[0])
    assert result.status == "optimal" and model.predict([result.to_input()])[0] == result.target


def test_a_stateful_stack_of_keras_cells_starts_from_no_state():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    cells = [keras.layers.LSTMCell(2), keras.layers.LSTMCell(2)]
    recurrent = keras.layers.RNN(cells, stateful=True)
    last = keras.layers.Dense(2, activation="softmax")
    network = keras.Sequential([keras.Input((3, 2), batch_size=16), recurrent, last])
    data = noise(16, 3, 2)
    result = Splice(network, data, robustness=0, max_model_rows=60).explain(data[0])
    for state in keras.tree.flatten(recurrent.states):
        state.assign(keras.ops.zeros_like(state))
    scores = network.predict_on_batch(np.repeat(result.to_input()[None], 16, axis=0))
    assert result.valid and scores[0].argmax() == result.target


def test_an_exported_torch_module_may_have_a_fixed_batch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.Linear(6, 2, bias=False)
    exported = torch.export.export(layer, (torch.zeros(8, 6),)).module()
    for options in ({"batch_size": 8}, {}):
        result = Splice(exported, X, max_model_rows=200, **options).explain(X[0])
        assert result.valid
        assert layer(torch.tensor(result.to_input()).float()).argmax() == result.target


def test_polars_decimals_come_back_as_decimals():
    pl = pytest.importorskip("polars")
    frames = frames_at(range(6))
    x = pl.from_pandas(frames[0]).cast(pl.Decimal(10, 3))
    result = Splice(by_total, frames).explain(x)
    assert result.valid and result.to_input().schema == x.schema
    assert (by_total([result.to_input()])[0] > 0.5) == result.target


@pytest.mark.parametrize("kind", ["dates", "durations"])
def test_xarray_series_keep_their_names(kind):
    xr = pytest.importorskip("xarray")
    names = pd.date_range("2025", periods=60, unit="ns")
    names = names if kind == "dates" else names - names[0]
    cube = xr.DataArray(X, {"day": names}, ("day", "time"))
    explainer = Splice(LogisticRegression().fit(X, Y), cube)
    for result in explainer.explain_batch(cube[3:4])[0], explainer.explain(cube[3]):
        assert not isinstance(result.name, int) and result.name == names[3]
        assert not re.search(r"\d{12}", str(result))


def test_times_in_a_zone_come_back_and_are_drawn_with_no_warning():
    frames = frames_at(pd.date_range("2025-03-28", periods=6, tz="Europe/Madrid"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", getattr(pd.errors, "Pandas4Warning", FutureWarning))
        result = Splice(by_total, frames).explain(frames[0])
        result.plot()
        assert result.to_input().index.identical(frames[0].index)


@pytest.mark.parametrize("name", ["unique_id", "series_id"])
def test_the_name_of_the_ids_is_printed_whole(name):
    table = long_table(X[:, None], ["y"], names=(name, "ds"))
    result = Splice(LogisticRegression().fit(X, Y), table).explain(table.loc[[4]])
    assert f"{name} 4" in str(result)


def test_fractional_times_are_printed_with_few_digits():
    years = np.array([0, 200, 731, 1500, 2151, 2900]) / 365.25
    table = long_table(X[:, None], ["level"], times=years, names=("patient", "year"))
    result = Splice(LogisticRegression().fit(X, Y), table).explain(table.loc[[4]])
    assert "year" in str(result) and not re.search(r"\.\d{7}", str(result))
    assert result.to_input().index.equals(table.loc[[4]].index)


def test_a_seeded_sampler_works_one_series_at_a_time():
    def mean_of_draws(batch):
        draws = np.random.default_rng(1).normal(batch[:, -1:], 0.2, (len(batch), 50))
        return draws.mean(axis=1)

    def explain(**options):
        explainer = Splice(mean_of_draws, X, output="values", **options)
        return explainer.explain(X[0], output_range=(1, None))

    result = settle(explain, batch_size=1)
    assert result.valid and mean_of_draws(result.to_input()[None])[0] >= 1


def test_onnx_with_a_fixed_batch_works_one_series_at_a_time():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    graph = onnx.parser.parse_model(
        """
        <ir_version: 8, opset_import: ["" : 17]>
        classifier (float[1, 6] series) => (float[1, 2] scores)
        <float[6, 2] weights = {1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}> {
            logits = MatMul(series, weights)
            scores = Softmax(logits)
        }
        """
    )
    session = runtime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def model(batch):
        return session.run(None, {"series": batch.astype(np.float32)})[0]

    result = settle(lambda **options: Splice(model, X, **options).explain(X[0]), batch_size=1)
    assert result.valid and model(result.to_input()[None]).argmax() == result.target


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
@pytest.mark.parametrize(("threshold", "x_error"), [(0.05, 1), (3, 4), (3, 2.99)])
def test_a_threshold_less_an_error_is_answered_or_refused_before_the_search(
    Explainer, threshold, x_error
):
    """The output looks like a probability on the data, and leaves [0, 1] on x or on blends."""
    errors = threshold - min(threshold, 1) * np.linspace(0.05, 0.95, 60)
    unit = X / np.sqrt((X**2).mean(axis=1, keepdims=True))
    data, x, seen = unit * np.sqrt(errors)[:, None], unit[0] * np.sqrt(x_error), []

    def slack(batch):
        seen.extend(batch.copy())
        return threshold - (batch**2).mean(axis=1)

    explainer = None
    try:
        explainer = Explainer(slack, data)
        seen.clear()
        result = explainer.explain(x)
    except ValueError as error:
        assert names_option(error, "output") or names_option(error, "output_range")
        assert explainer is None or all(np.allclose(series, x) for series in seen)
        result = Explainer(slack, data, output="values").explain(x, output_range=(0.02, None))
    assert result.valid and slack(result.to_input()[None])[0] > max(slack(x[None])[0], 0)
