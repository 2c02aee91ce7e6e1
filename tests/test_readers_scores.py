"""The copy of a regressor, booster or ensemble follows `predict` on unseen series and at gaps."""

import subprocess
import sys

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from catboost import CatBoostClassifier, CatBoostRegressor
from made_up import assert_flips, bumps
from scipy.sparse import csr_matrix
from sklearn import ensemble, impute, linear_model, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from test_readers import LINEAR, TREES, fitted, lightgbm, read, xgboost

from tscf import Glacier, PrototypeMIQP, UnsupportedModelError
from tscf.data.collection import read_reference
from tscf.models.compiled.forest import BLOCK, forest_scores
from tscf.models.compiled.nodes import Forest
from tscf.models.model import Model

CAT = {"iterations": 8, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
LIGHT = {"n_estimators": 8, "min_child_samples": 3, "verbose": -1, "n_jobs": 1}
XG = {"n_estimators": 8, "n_jobs": 1}
FOREST, RIDGE = ensemble.RandomForestRegressor(6), linear_model.Ridge()

X, Y = bumps(90, noise=0.9)
VALUES = np.exp(np.column_stack([X[:, 2] + X[:, 7] / 2, X[:, 5]]) / 2) * [1, 50]
UNSEEN = np.random.default_rng(1).normal(0.5, 1.5, (300, 12))


def with_gaps(rows, seed=0):
    """Return series with gaps at all points but the first three."""
    gaps = np.random.default_rng(seed).random(rows.shape) < 0.2
    return np.where(gaps & (np.arange(rows.shape[1]) > 2), np.nan, rows)


def assert_follows(model, data, rows=UNSEEN, **options):
    """Check a copy against the model, on `rows` and on those beside each of its thresholds."""
    view, copy = Model(model, read_reference(data), **options), read(model, data, **options)
    splits = np.flatnonzero((copy.forest.feature >= 0) & (np.abs(copy.forest.threshold) < 1e9))
    points, cuts = copy.forest.feature[splits[:200]], copy.forest.threshold[splits[:200]]
    edges = np.array([rows[: len(cuts)]] * 2)
    edges[:, np.arange(len(cuts)), points] = cuts, np.nextafter(cuts, np.inf)
    rows = np.concatenate([rows, *edges])[:, None]
    if view.kind == "values":
        output = view.output(rows)
        assert (np.abs(copy.scores(rows) - output).max(axis=1) <= copy.error(rows)).all()
        assert np.median(copy.error(rows)) < 1e-4 * np.abs(output).mean()
    else:
        winners = copy.clear_winners(rows)
        assert (winners >= 0).mean() > 0.7 and len(set(winners) - {-1}) > 1
        np.testing.assert_array_equal(winners[winners >= 0], view.predict(rows)[winners >= 0])
    return copy


SEVERAL = {
    "tree": DecisionTreeRegressor(),
    "forest": FOREST,
    "extra trees": ensemble.ExtraTreesRegressor(6),
    "xgboost": xgb.XGBRegressor(**XG),
    "catboost": CatBoostRegressor(loss_function="MultiRMSE", **CAT),
    "ridge": RIDGE,
    "pls": PLSRegression(),
    "pca": make_pipeline(StandardScaler(), PCA(5), linear_model.LinearRegression()),
    "each its own trees": MultiOutputRegressor(make_pipeline(StandardScaler(), FOREST)),
    "each its own line": make_pipeline(StandardScaler(), MultiOutputRegressor(RIDGE)),
    "each a log link": MultiOutputRegressor(lgb.LGBMRegressor(objective="gamma", **LIGHT)),
}
SINGLE = {
    "forest": FOREST,
    "bagging": ensemble.BaggingRegressor(n_estimators=4, max_features=0.5),
    "adaboost": ensemble.AdaBoostRegressor(n_estimators=8),
    "gradient boosting": ensemble.GradientBoostingRegressor(n_estimators=8, loss="huber"),
    "histogram boosting": ensemble.HistGradientBoostingRegressor(max_iter=8),
    "histogram poisson": ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=8),
    "xgboost dart": xgb.XGBRegressor(booster="dart", rate_drop=0.3, **XG),
    "xgboost tweedie": xgb.XGBRegressor(objective="reg:tweedie", **XG),
    "lightgbm": lgb.LGBMRegressor(objective="huber", learning_rate=0.5, **LIGHT),
    "lightgbm forest": lgb.LGBMRegressor(
        boosting_type="rf", subsample=0.7, subsample_freq=1, **LIGHT
    ),
    "catboost": CatBoostRegressor(grow_policy="Lossguide", **CAT),
    "catboost poisson": CatBoostRegressor(loss_function="Poisson", learning_rate=0.5, **CAT),
    "lasso": linear_model.Lasso(0.05),
    "sgd": linear_model.SGDRegressor(),
    "svr": svm.SVR(kernel="linear"),
    "poisson": linear_model.PoissonRegressor(),
    "voting": ensemble.VotingRegressor(
        [("a", FOREST), ("b", "drop"), ("c", xgb.XGBRegressor(**XG))], weights=[1, 5, 2]
    ),
}


@pytest.mark.parametrize("family", SEVERAL)
def test_regressors_of_several_outputs(family):
    assert_follows(fitted(SEVERAL[family], X, VALUES), X)


@pytest.mark.parametrize("family", SINGLE)
def test_a_regressor_is_in_a_range_where_its_additive_form_is(family):
    model = fitted(SINGLE[family], X, VALUES[:, 0])
    copy, output = assert_follows(model, X), model.predict(UNSEEN)
    for low, high in ((1.41, 2.03), (-np.inf, 1.77), (-1, 1.77), (1.77, np.inf)):
        plain, lows, highs = copy.additive(np.array([low]), np.array([high]))
        scores, inside = plain.scores(UNSEEN), (output >= low) & (output <= high)
        assert type(plain).__name__ == "ScoreModel" and 0 < inside.mean() < 1
        np.testing.assert_array_equal(((scores >= lows) & (scores <= highs)).all(axis=1), inside)


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("model", [FOREST, RIDGE])
def test_a_regressors_error_follows_the_size_of_its_outputs(model, unit):
    copy = assert_follows(fitted(model, X, unit * VALUES[:, 0]), X)
    assert copy.error(X).max() < 1e-10 * unit


def test_one_huge_target_loosens_the_error_only_where_it_counts():
    model = fitted(FOREST, X, np.append(1e12, VALUES[1:, 0]))
    copy, is_ordinary = assert_follows(model, X), model.predict(X) < 1e3
    assert is_ordinary.any() and copy.error(X[is_ordinary]).max() < 1e-9 < copy.error(X[:1])[0]


def test_outputs_that_are_mostly_zero():
    for seed in range(4):
        y = VALUES[:, 0] * (X[:, seed] > 1)
        assert_follows(fitted(FOREST, X, y), X)


def test_the_slope_under_a_log_link():
    model = fitted(SINGLE["poisson"], X, VALUES[:, 0])
    slopes = (model.predict(X[0] + 1e-7 * np.eye(12)) - model.predict(X[:1])) / 1e-7
    np.testing.assert_allclose(read(model, X).jacobian(X[0])[0], slopes, 1e-4)


TAKE_GAPS = {
    **{name: TREES[name] for name in ("forest", "extra trees", "bagging", "histogram boosting")},
    "xgboost": xgboost(),
    "lightgbm": lightgbm(),
    "catboost": CatBoostClassifier(**CAT),
    "catboost, gaps high": CatBoostClassifier(nan_mode="Max", **CAT),
    "negated": make_pipeline(FunctionTransformer(np.negative), xgboost()),
    "regressor": FOREST,
    "imputed trees": make_pipeline(impute.SimpleImputer(), StandardScaler(), TREES["adaboost"]),
    "flagged trees": make_pipeline(impute.SimpleImputer(add_indicator=True), FOREST),
    "flagged line": make_pipeline(impute.SimpleImputer(add_indicator=True), RIDGE),
    "imputed pca": make_pipeline(impute.SimpleImputer(), PCA(4), LINEAR["logistic"]),
    "imputed steps": make_pipeline(impute.SimpleImputer(), FunctionTransformer(np.diff), RIDGE),
    "imputed members": make_pipeline(impute.SimpleImputer(), OneVsRestClassifier(LINEAR["ridge"])),
}


@pytest.mark.parametrize("saw_gaps", [False, True])
@pytest.mark.parametrize("family", TAKE_GAPS)
def test_gaps_score_as_in_the_library(family, saw_gaps):
    data = np.where(Y[:, None], with_gaps(X), X) if saw_gaps else X
    rows = with_gaps(UNSEEN[:, ::-1])[:, ::-1]
    copy = assert_follows(fitted(TAKE_GAPS[family], data, Y), data, rows)
    for row, other in zip(rows[:20], 100 * UNSEEN[20:]):
        stand_in = np.where(np.isnan(row), other, row)[None]
        scores = copy.at_gaps(np.isnan(row)).scores(stand_in)
        np.testing.assert_allclose(scores, copy.scores(row[None]), atol=1e-12)


def test_an_imputer_that_looks_at_other_points_is_read_only_without_gaps():
    model = fitted(make_pipeline(impute.KNNImputer(), TREES["forest"]), X, Y)
    with pytest.raises(UnsupportedModelError, match="KNNImputer: it fills a gap from the rest"):
        assert_follows(model, X).at_gaps(np.arange(12) == 3)
    with pytest.raises(UnsupportedModelError, match="KNNImputer"):
        read(model, with_gaps(X))
    assert Glacier(model, X).explain(with_gaps(X)[0]).valid


@pytest.mark.parametrize("model", [FOREST, RIDGE, make_pipeline(StandardScaler(), FOREST)])
def test_lag_columns_in_another_order_and_with_some_missing(model):
    names = [f"{channel}_{lag}" for channel in "ab" for lag in range(7)][1:-1]
    table, rows = pd.DataFrame(X, columns=names), pd.DataFrame(UNSEEN, columns=names)
    order = list(np.random.default_rng(0).permutation(names))
    model = fitted(model, table[order], VALUES)
    axes = read_reference(table).axes
    assert axes.grid == (2, 7)
    scores = read(model, table).scores(axes.to_grids(rows.to_numpy()))
    np.testing.assert_allclose(scores, model.predict(rows[order]), atol=1e-9)


def test_thresholds_for_float32_series_follow_a_scaler_that_works_in_float32():
    model = fitted(make_pipeline(StandardScaler(), DecisionTreeRegressor()), X + 7, VALUES[:, 0])
    copy = read(model, X + 7)
    splits = np.flatnonzero(copy.forest.feature >= 0)
    narrow = copy.forest._replace(threshold=copy.float32_threshold)
    cuts = copy.float32_threshold[splits].astype(np.float32)
    for values in (cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf)):
        rows = np.repeat(X + 7, len(splits), axis=0).astype(np.float32)
        rows[np.arange(len(rows)), np.tile(narrow.feature[splits], len(X))] = np.tile(
            values, len(X)
        )
        np.testing.assert_allclose(copy.leaf_sums(rows, narrow)[:, 0], model.predict(rows))


def vote(*members, **options):
    named = [(str(number), member) for number, member in enumerate(members)]
    return ensemble.VotingClassifier(named, **{"voting": "soft"} | options)


def calibrated(model, method="sigmoid"):
    return CalibratedClassifierCV(model, method=method, ensemble=False, cv=2)


ANY_CLASSES = {
    "catboost": CatBoostClassifier(**CAT),
    "catboost depthwise": CatBoostClassifier(grow_policy="Depthwise", **CAT),
    "voting": vote(
        TREES["forest"], make_pipeline(StandardScaler(), TREES["tree"]), weights=[3, 1.1]
    ),
    "rest, linear": OneVsRestClassifier(svm.SVC(kernel="linear")),
    "rest, forest": OneVsRestClassifier(TREES["extra trees"]),
    "rest, boosted": OneVsRestClassifier(TREES["gradient boosting"]),
    "rest, xgboost": OneVsRestClassifier(xgboost()),
}
TWO_CLASSES = {
    "two boosters": vote(xgboost(), lightgbm(sigmoid=0.5)),
    "two lines": vote(LINEAR["logistic"], LINEAR["lda"]),
    "sigmoid, linear": calibrated(LINEAR["linear svm"]),
    "isotonic, linear": calibrated(make_pipeline(StandardScaler(), LINEAR["ridge"]), "isotonic"),
    "sigmoid, forest": calibrated(TREES["extra trees"]),
    "isotonic, forest": calibrated(TREES["extra trees"], "isotonic"),
    "sigmoid, xgboost": calibrated(xgboost()),
    "isotonic, boosted": calibrated(TREES["gradient boosting"], "isotonic"),
    "calibrated, then moved": FixedThresholdClassifier(calibrated(xgboost()), threshold=0.7),
    "moved for the first": FixedThresholdClassifier(lightgbm(), threshold=0.7, pos_label=0),
    "moved vote": FixedThresholdClassifier(ANY_CLASSES["voting"], threshold=0.7),
}


@pytest.mark.parametrize(
    ("family", "n_classes"),
    [(name, 2) for name in ANY_CLASSES | TWO_CLASSES] + [(name, 3) for name in ANY_CLASSES],
)
def test_ensembles_and_calibration_give_the_models_label_and_a_proof(family, n_classes):
    data, y = bumps(90, n_classes=n_classes, noise=0.9)
    model = fitted((ANY_CLASSES | TWO_CLASSES)[family], data, y)
    assert_follows(model, data)
    results = PrototypeMIQP(model, data, solver="search").explain_batch(data[:3] + 0.01)
    for result in results:
        assert_flips(model, result)
    assert "optimal" in {result.status for result in results}


@pytest.mark.parametrize("inner", [LINEAR["ridge"], TREES["forest"], xgboost()])
def test_a_calibration_curve_that_falls(inner):
    model = CalibratedClassifierCV(FrozenEstimator(fitted(inner, X, Y))).fit(X, 1 - Y)
    assert_follows(model, X)


@pytest.mark.parametrize(
    ("library", "objective"),
    [
        *(("xgboost", name) for name in ("binary:logistic", "binary:logitraw", "multi:softprob")),
        *(("xgboost", name) for name in ("multi:softmax", "reg:squarederror", "count:poisson")),
        *(("lightgbm", name) for name in ("binary", "multiclass", "regression", "poisson")),
    ],
)
def test_native_boosters(library, objective):
    options, y = {"objective": objective, "nthread": 1}, Y
    if "multi" in objective:
        options, y = options | {"num_class": 3}, Y + (X[:, 0] > 1)
    elif "binary" not in objective:
        y = VALUES[:, 0]
    if library == "xgboost":
        booster = xgb.train(options, xgb.DMatrix(X, y), 8)
    else:
        booster = lgb.train(options | {"verbose": -1, "min_data": 3}, lgb.Dataset(X, y), 8)
    assert_follows(booster, X, with_gaps(UNSEEN))


@pytest.mark.parametrize("options", [{}, {"max_features": 0.5, "contamination": 0.1}])
def test_isolation_forest(options):
    model = fitted(ensemble.IsolationForest(n_estimators=10, **options), X, None)
    assert_follows(model, X)
    assert_flips(model, PrototypeMIQP(model, X).explain(X[0] + 4))


@pytest.mark.parametrize(
    ("model", "y", "why"),
    [
        (vote(TREES["forest"], TREES["tree"], voting="hard"), Y, "voting is hard"),
        (vote(TREES["forest"], LINEAR["logistic"]), Y, "of a LogisticRegression"),
        (vote(xgboost(), lightgbm(), weights=[1, 2]), Y, "of a XGBClassifier"),
        (vote(xgboost(), LINEAR["logistic"]), Y, "mixes trees with linear"),
        (CalibratedClassifierCV(LINEAR["ridge"]), Y, "ensemble=False"),
        (calibrated(LINEAR["ridge"]), np.arange(90) % 3, "more than two classes"),
        (make_pipeline(FunctionTransformer(csr_matrix), xgboost()), Y, "FunctionTransformer"),
        (
            CatBoostRegressor(loss_function="RMSEWithUncertainty", **CAT),
            VALUES[:, 0],
            "its objective",
        ),
        (svm.SVR(), VALUES[:, 0], "SVR: its kernel"),
        (lgb.LGBMRegressor(reg_sqrt=True, **LIGHT), VALUES[:, 0], "sqrt"),
        (xgb.XGBRegressor(objective="reg:logistic", **XG), Y / 2, "objective"),
    ],
)
def test_what_is_no_sum_is_refused_by_name(model, y, why):
    with pytest.raises(UnsupportedModelError, match=f"{why}.*Splice"):
        read(fitted(model, X, y), X)


@pytest.mark.parametrize("wrap", [clone, OneVsRestClassifier])
@pytest.mark.parametrize("pos_label", [0, 1])
@pytest.mark.parametrize("threshold", [0.1, 0.2, 0.3, 0.7, 0.9])
def test_votes_exactly_on_a_moved_threshold_go_where_predict_sends_them(threshold, pos_label, wrap):
    inner = wrap(ensemble.RandomForestClassifier(10, random_state=0))
    model = FixedThresholdClassifier(inner, threshold=threshold, pos_label=pos_label).fit(X, Y)
    copy, rows = read(model, X), np.concatenate([X, UNSEEN])
    tied = rows[copy.clear_winners(rows) < 0]
    assert len(tied) and copy.exact[copy.forest.feature < 0].all()
    assert (model.predict(tied) == copy.tie_order[0]).all()


def test_voters_so_sure_that_their_probabilities_round_off_are_refused():
    model = fitted(TWO_CLASSES["two lines"], X, Y)
    for member, point in zip(model.estimators_, (0, 11)):
        member.coef_[0, point] = 60
    with pytest.raises(UnsupportedModelError, match="so sure"):
        read(model, X)


def test_very_long_series_are_read_through_pca_and_refused_through_other_mixing():
    data = np.random.default_rng(0).normal(size=(8, 20_001))
    model = fitted(make_pipeline(PCA(3, whiten=True), RIDGE), data, VALUES[:8])
    np.testing.assert_allclose(read(model, data).scores(-data), model.predict(-data))
    with pytest.raises(UnsupportedModelError, match="FunctionTransformer: it mixes more than"):
        read(fitted(make_pipeline(FunctionTransformer(np.diff), RIDGE), data, VALUES[:8]), data)


def test_a_slow_step_is_refused_at_its_first_call():
    counts = []

    def spreads(rows):
        counts.append(len(rows))
        return rows.std(axis=1, keepdims=True)

    view = Model(
        fitted(make_pipeline(FunctionTransformer(spreads), FOREST), X, Y), read_reference(X)
    )
    counts.clear()
    view._compile()
    assert view.compiled is None and counts == [3]


def test_a_linear_model_is_read_without_numba():
    script = """
import sys, numpy as np, tscf
from sklearn.linear_model import LogisticRegression
X = np.random.default_rng(0).normal(size=(40, 12))
assert tscf.Glacier(LogisticRegression().fit(X, X[:, 3] > 0), X).explain(X[0]).valid
assert "tscf.models.compiled.compiler" in sys.modules and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def walk_each_tree(forest, row):
    """The slow twin of the compiled scorer."""
    total = forest.bias.copy()
    for node in forest.roots:
        while forest.feature[node] >= 0:
            if np.isnan(point := row[forest.feature[node]]):
                return np.nan * total
            node = forest.children[node][0 if point <= forest.threshold[node] else 1]
        total += forest.value[node]
    return total


@pytest.mark.parametrize("n_rows", [0, 1, 7, BLOCK, 2 * BLOCK + 3])
def test_the_compiled_scorer_adds_the_leaves_that_a_plain_walk_reaches(n_rows):
    rng, n_nodes = np.random.default_rng(n_rows), 200
    # Children come later than their parent, and the last nodes, one of them a root, are leaves.
    nodes = np.arange(n_nodes)
    feature = np.where((rng.random(n_nodes) < 0.85) & (nodes < 180), nodes % 9, -1)
    children = nodes[:, None] + rng.integers(1, 20, (n_nodes, 2))
    levels = [-np.inf, -1.0, 0.0, 0.0, 1.0, np.inf]
    tests = feature, rng.choice(levels, n_nodes), children
    forest = Forest(np.array([0, 199, 3, 90]), *tests, rng.random((n_nodes, 3)), rng.random(3))
    rows = rng.choice([*levels * 9, np.nan], (n_rows, 9))
    expected = np.reshape([walk_each_tree(forest, row) for row in rows], (n_rows, 3))
    np.testing.assert_array_equal(forest_scores(forest, rows), expected)
