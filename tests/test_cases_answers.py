"""An answer, a proof or a printed figure is true of the user's own model."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.ensemble import IsolationForest, RandomForestClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from ways_out import assert_proof_allows, least_cost, long_table, mixes, noise, settle, sigmoid

from tscf import Constraints, Glacier, PrototypeMIQP, Splice, UnsupportedModelError
from tscf.metrics import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::tscf.NoCounterfactualWarning")

X = noise(120, 6)
Y = (X[:, 1] + X[:, 4] > 0).astype(int)


def valid_ones(results):
    valid = [result for result in results if result.valid]
    assert len(valid) >= len(results) / 2
    return valid


def cheapest_mix(model, data, x, free=True):
    """Return the least cost of a mix with one prototype that `predict` gives another label."""
    label = model.predict(x[None])[0]
    tried = mixes(x, data[model.predict(data) != label], free)
    return least_cost(x, tried[model.predict(tried) != label])


@pytest.mark.parametrize("task", ["regressor", "rare class", "detector"])
def test_a_long_table_is_flattened_in_the_models_order(task):
    def step_after_step(table):
        return table.to_numpy().reshape(-1, 30)

    wear = np.random.default_rng(1).uniform(size=100)
    y = {"regressor": wear, "rare class": wear > 0.9, "detector": None}[task]
    series = 0.3 * noise(100, 3, 10)
    series[:, 2, 2:6] += 2 * (wear if task == "regressor" else wear > 0.9)[:, None]
    table = long_table(series, ["flow", "heat", "noise"])
    model = {
        "regressor": Ridge(),
        "rare class": LogisticRegression(),
        "detector": IsolationForest(n_estimators=10, contamination=0.1, random_state=0),
    }[task].fit(step_after_step(table), y)
    target = {"output_range": (None, 0.3)} if task == "regressor" else {}

    def explain(**options):
        explainer = PrototypeMIQP(model, table if y is None else (table, y), **options)
        return explainer.explain_batch(table.loc[:7], **target)

    for result in valid_ones(settle(explain, channels_last=True)):
        output = model.predict(step_after_step(result.to_input()))[0]
        assert output <= 0.3 if target else output == result.target


@pytest.mark.parametrize("channels", [("sun", "wind"), ("T1", "T2"), ("sat", "hr")], ids="-".join)
def test_the_models_feature_names_are_followed(channels):
    def features(table):
        names = [f"{channel}_{step}" for step in range(6) for channel in channels]
        return pd.DataFrame(table.to_numpy().reshape(-1, 12), columns=names)

    series = 0.3 * noise(120, 2, 6)
    series[:, 0, 1:5] += Y[:, None]
    table = long_table(series, list(channels))
    model = LogisticRegression().fit(features(table), Y)
    for result in valid_ones(PrototypeMIQP(model, table).explain_batch(table.loc[:7])):
        assert model.predict(features(result.to_input()))[0] == result.target


@pytest.mark.parametrize("library", ["catboost", "xgboost"])
def test_a_booster_gets_its_columns_by_name(library):
    module = pytest.importorskip(library)
    table = pd.DataFrame(X).add_prefix("t")
    if library == "catboost":
        options = {"depth": 2, "thread_count": 1, "verbose": 0, "allow_writing_files": False}
        model = module.CatBoostClassifier(iterations=10, **options).fit(table, Y)
        predict = model.predict
    else:
        options = {"objective": "binary:logistic", "nthread": 1, "max_depth": 2}
        model = module.train(options, module.DMatrix(table, Y), 8)

        def predict(rows):
            return model.inplace_predict(rows[table.columns]) > 0.5

    moved = table[["t3", "t5", "t0", "t4", "t2", "t1"]]
    for result in valid_ones(PrototypeMIQP(model, moved).explain_batch(moved[:8])):
        assert predict(result.to_input())[0] == result.target


@pytest.mark.parametrize("kind", ["rain", "battery"])
def test_a_plateau_is_padding_only_if_the_user_says_so(kind):
    rng = np.random.default_rng(0)
    dry_days = rng.integers(2, 12, 100)
    rain = np.maximum(np.arange(16) - dry_days[:, None], 0) * rng.uniform(0.7, 1.3, (100, 1))
    data, plateau = (rain, 0) if kind == "rain" else (100 - rain[:, ::-1], 100)
    model = LogisticRegression(max_iter=1000).fit(data, dry_days < 6)
    x = data[dry_days == 9][0]

    with pytest.raises(ValueError, match="pad_value="):
        PrototypeMIQP(model, data).explain(x)
    as_readings = PrototypeMIQP(model, data, pad_value=None).explain(x)
    assert model.predict([as_readings.to_input()])[0]
    assert_proof_allows(as_readings, cheapest_mix(model, data, x))
    as_padding = PrototypeMIQP(model, data, pad_value=plateau).explain(x)
    assert (as_padding.counterfactual[x == plateau] == plateau).all()


def assert_true_proofs_or_unsupported(model, data, questions, stop=None):
    free = np.arange(data.shape[1]) < (stop or data.shape[1])
    for x in questions:
        try:
            explainer = PrototypeMIQP(model, data, constraints=Constraints(window=(0, stop)))
            result = explainer.explain(x)
        except UnsupportedModelError:
            assert Splice(model, data).explain(x).valid
            return
        cost = cheapest_mix(model, data, x, free)
        assert np.isfinite(cost)
        assert_proof_allows(result, cost)
        assert model.predict([result.to_input()])[0] == result.target


@pytest.mark.parametrize(
    "last", [LogisticRegression(), RandomForestClassifier(5, random_state=0)], ids=["line", "trees"]
)
def test_a_proof_holds_where_x_has_an_imputers_sentinel(last):
    model = make_pipeline(SimpleImputer(missing_values=-999), last).fit(X, Y)
    questions = X[:4].copy()
    questions[:, 4] = -999
    assert_true_proofs_or_unsupported(model, X, questions, stop=4)


@pytest.mark.parametrize("threshold", [0.3, 0.7])
def test_a_proof_holds_for_a_vote_with_a_moved_threshold(threshold):
    members = [("weak", LogisticRegression(C=0.05)), ("strong", LogisticRegression(C=5))]
    vote = VotingClassifier(members, voting="soft")
    model = FixedThresholdClassifier(vote, threshold=threshold).fit(X, Y)
    # Far from the boundary, a mean of log-odds passes for the mean of probabilities.
    data = X[np.abs(X[:, 1] + X[:, 4]) > 1.5]
    assert_true_proofs_or_unsupported(model, data, data[:8])


def test_a_proof_holds_for_lightgbms_lambda_objective():
    lightgbm = pytest.importorskip("lightgbm")
    options = {"n_estimators": 30, "min_child_samples": 5, "n_jobs": 1, "verbose": -1}
    model = lightgbm.LGBMClassifier(objective="cross_entropy_lambda", **options).fit(X, Y)
    data = X[np.abs(model.predict(X, raw_score=True)) > 1][:30]
    assert_true_proofs_or_unsupported(model, data, data[:8])


@pytest.mark.parametrize("rate", [0.5, 3])
def test_the_cost_and_the_proof_are_about_the_rounded_answer(rate):
    counts = np.random.default_rng(2).poisson(rate * (1 + Y[:, None]), (120, 12)).astype(float)
    model = LogisticRegression().fit(counts, Y)
    results = PrototypeMIQP(model, counts).explain_batch(counts[:6])
    for result in valid_ones(results):
        x = result.original
        assert result.meta["objective"] == pytest.approx(((result.to_input() - x) ** 2).sum())
        rounded = mixes(x, counts[model.predict(counts) == result.target], n_weights=97).round()
        cost = least_cost(x, rounded[model.predict(rounded) == result.target])
        assert_proof_allows(result, cost)
        assert result.status == "found" or result.meta["objective"] <= cost * 1.002


def test_large_integers_are_valid_in_the_type_that_comes_back():
    lightgbm = pytest.importorskip("lightgbm")
    meter = (60_000_000 + 4 * X).round().astype(np.int64)
    model = lightgbm.LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1).fit(meter * 1.0, Y)
    for result in valid_ones(Splice(model, meter, robustness=0).explain_batch(meter[:12])):
        assert model.predict(result.to_input()[None])[0] == result.target


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_a_module_that_overrides_train_is_judged_as_eval_leaves_it(Explainer):
    torch = pytest.importorskip("torch")

    class Calibrated(torch.nn.Module):
        offset = 0.0

        def train(self, mode=True):
            self.offset = 0.0 if mode else 0.5
            return super().train(mode)

        def forward(self, batch):
            score = batch[:, 1] + batch[:, 4] + self.offset
            return torch.stack([-score, score], dim=1)

    network = Calibrated()
    results = Explainer(network, X, robustness=0).explain_batch(X[:6])
    assert network.training and network.offset == 0
    network.eval()
    for result in valid_ones(results):
        assert network(torch.tensor(result.to_input()[None])).argmax() == result.target


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_square_polars_frame_comes_back_the_same_way_round(order):
    pl = pytest.importorskip("polars")

    def model(frames):
        return sigmoid(3 * np.array([frame["b"][0] for frame in frames]))

    squares = [np.asarray(square, order=order) for square in noise(20, 3, 3)]
    frames = [pl.DataFrame(dict(zip("abc", square.T))) for square in squares]
    result = Splice(model, frames).explain(frames[0])
    assert result.valid and (model([result.to_input()])[0] > 0.5) == result.target
    assert result.to_input()["a"].equals(frames[0]["a"])


@pytest.mark.parametrize("width", [1, 2, 3])
def test_the_probability_is_the_networks_own(width):
    torch = pytest.importorskip("torch")
    network = torch.nn.Linear(6, width, bias=False).double()
    network.weight.data = torch.tensor(0.2 * noise(width, 6, seed=3))
    result = Splice(network, X).explain(X[0])
    logits = network(torch.tensor(np.stack([X[0], result.to_input()]))).detach()
    if width == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    before, after = logits.softmax(dim=1)[:, int(result.target)].tolist()
    assert (result.original_confidence, result.confidence) == pytest.approx((before, after), 1e-4)
    assert_prints_from_to(result, before, after)


def assert_prints_from_to(result, before, after, signs=(1,)):
    printed = re.search(r"goes from (-?\d+\.?\d*) to (-?\d+\.?\d*)", str(result))
    figures = np.array(printed.groups(), float)
    expected = np.array([before, after])
    assert any(np.allclose(figures, sign * expected, rtol=0.01, atol=0.006) for sign in signs)


@pytest.mark.parametrize("model", [LinearSVC(), SVC()], ids=["linear", "kernel"])
def test_a_model_without_probabilities_prints_its_raw_score(model):
    x = X[Y == 0][0]
    result = Splice(model.fit(X, Y), X).explain(x)
    assert_prints_from_to(result, *model.decision_function([x, result.to_input()]))
    assert "probability" not in str(result)


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_noise_survival_is_about_the_model_as_it_was(Explainer):
    model = SVC().fit(X, Y)
    at_once = evaluate(Explainer(model, X).explain(X[0]))["noise_survival"].item()
    result = Explainer(model, X).explain(X[0])
    model.fit(X, 1 - Y)
    later = evaluate(result)["noise_survival"].item()
    assert np.isnan(later) or later == at_once > 0.5


class RiskScore(BaseEstimator):
    """Like a survival model: neither classifier nor regressor, and `predict` gives a risk."""

    def fit(self, X, y=None):
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        return np.asarray(X)[:, 3] - 0.5 * np.asarray(X)[:, 0]


def running_total(batch):
    return batch.cumsum(axis=1)


def load_forecast(batch):
    return 500 + 40 * batch[:, -3:] + 10 * batch[:, :3]


@pytest.mark.parametrize(
    "model", [running_total, RiskScore().fit(X), load_forecast], ids=["steps", "risk", "forecast"]
)
def test_values_are_not_explained_as_classes(model):
    predict = getattr(model, "predict", model)
    peaks = predict(X).reshape(len(X), -1).max(axis=1)
    x, limit = X[peaks.argmax()], np.median(peaks)
    with pytest.raises(ValueError, match=r"output(_range)?="):
        Splice(model, X).explain(x)
    result = settle(
        lambda **options: Splice(model, X, **options).explain(x, output_range=(None, limit)),
        output="values",
    )
    assert result.valid and predict(result.to_input()[None]).max() <= limit


@pytest.mark.parametrize("n_classes", [2, 3, 5])
def test_a_classifiers_logits_need_no_y(n_classes):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, n_classes, bias=False)
    network = torch.nn.Sequential(*layers).double()
    result = Splice(network, X).explain(X[0])
    assert result.valid and network(torch.tensor(result.to_input())).argmax() == result.target


@pytest.mark.parametrize("max_model_rows", [40, 100])
def test_a_reason_does_not_take_a_sample_for_all_the_data(max_model_rows):
    data = noise(3000, 6)
    low = np.sort(data.mean(axis=1))[-3]
    explainer = Splice(
        lambda batch: batch.mean(axis=1), data, output="values", max_model_rows=max_model_rows
    )
    result = explainer.explain(data[0], output_range=(low, None))
    assert result.status != "infeasible"
    assert result.valid or "sample" in result.meta["reason"]


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_running_out_of_memory_on_noisy_copies_is_not_swallowed(Explainer):
    raised, is_armed = [], False

    def model(batch):
        # The first step is frozen, so only a noisy copy has a new value there.
        if is_armed and not np.isin(batch[:, 0].astype("f"), X[:, 0].astype("f")).all():
            raised.append(True)
            raise MemoryError("out of memory")
        return sigmoid(2 * (batch[:, 1] + batch[:, 4]))

    explainer = Explainer(model, X, constraints=Constraints(window=(1, None)))
    is_armed = True
    try:
        error = explainer.explain(X[0]).meta.get("error", "")
    except MemoryError as caught:
        error = repr(caught)
    assert raised and "MemoryError" in error
