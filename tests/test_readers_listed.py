"""Readers accept only the classes, objectives and steps that they list, whatever probes show."""

import warnings

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from catboost import CatBoost, CatBoostClassifier, CatBoostRegressor
from sklearn import decomposition, ensemble, feature_selection, impute, linear_model, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier
from sklearn.cluster import FeatureAgglomeration
from sklearn.compose import make_column_transformer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import all_estimators
from test_readers import LINEAR, TREES, fitted, lightgbm, read, xgboost
from test_readers_scores import (
    CAT,
    LIGHT,
    RIDGE,
    TWO_CLASSES,
    VALUES,
    XG,
    X,
    Y,
    assert_follows,
    calibrated,
    vote,
)

from tscf import Splice, UnsupportedModelError
from tscf.models.compiled import booster_readers
from tscf.models.compiled.sklearn_readers import SKLEARN_READERS
from tscf.models.compiled.steps import LINEAR_STEPS

LOGISTIC, SKLEARN = LINEAR["logistic"], dict(all_estimators())
TABLE = pd.DataFrame(X, columns=[f"t{step}" for step in range(12)])


def overriding(parent, method):
    """Return a subclass whose method, as far as any probe can tell, is still its parent's."""

    def same(self, *args, **options):
        return getattr(parent, method)(self, *args, **options)

    return type("Mine", (parent,), {method: same})


@pytest.mark.parametrize(
    "model",
    [
        overriding(ensemble.RandomForestClassifier, "predict")(3),
        overriding(ensemble.RandomForestClassifier, "predict_proba")(3),
        overriding(linear_model.LogisticRegression, "decision_function")(),
        overriding(linear_model.Ridge, "_decision_function")(),
        overriding(xgb.XGBClassifier, "predict")(**XG),
        overriding(lgb.LGBMClassifier, "predict_proba")(**LIGHT),
        overriding(Pipeline, "predict")([("last", LOGISTIC)]),
        overriding(GridSearchCV, "predict")(LOGISTIC, {"C": [1]}, cv=2),
        overriding(FixedThresholdClassifier, "predict")(LOGISTIC),
        overriding(OneVsRestClassifier, "predict")(LOGISTIC),
        ensemble.BaggingClassifier(overriding(DecisionTreeClassifier, "predict_proba")(), 2),
        vote(TREES["tree"], overriding(DecisionTreeClassifier, "predict_proba")()),
        make_pipeline(overriding(StandardScaler, "transform")(), LOGISTIC),
    ],
    ids=lambda model: type(model).__mro__[type(model).__name__ == "Mine"].__name__,
)
def test_a_subclass_that_overrides_a_step_of_prediction_is_not_its_parent(model):
    with pytest.raises(UnsupportedModelError, match="Mine: it overrides"):
        read(fitted(model, X, Y), X)


def test_an_instance_with_a_replaced_method_is_refused_and_still_explained_by_splice():
    model = fitted(LOGISTIC, X, Y)
    model.predict = lambda rows: 1 * (model.decision_function(rows) + 9 * (rows[:, 0] > 50) > 0)
    with pytest.raises(UnsupportedModelError, match=r"overrides LogisticRegression\.predict"):
        read(model, X)
    assert Splice(model, X).explain(X[0]).valid


def test_a_subclass_that_only_fits_differently_is_its_parent():
    class Weighted(ensemble.RandomForestClassifier):
        def __init__(self):
            super().__init__(5, random_state=0)

        def fit(self, X, y):
            return super().fit(X, y, 1 + y)

        def describe(self):
            return "weighted"

    assert_follows(Weighted().fit(X, Y), X)


def test_an_unlisted_wrapper_is_not_looked_through():
    class Search(BaseEstimator):
        def fit(self, X, y):
            self.best_estimator_, self.classes_ = fitted(LOGISTIC, X, y), np.array([0, 1])
            return self

        def predict(self, X):
            return self.best_estimator_.predict(X) * (X[:, 0] < 50)

    with pytest.raises(UnsupportedModelError, match="Search: it is not among"):
        read(Search().fit(X, Y), X)


@pytest.mark.parametrize("name", [kind[8:] for kind in SKLEARN_READERS if kind[8:] in SKLEARN])
def test_every_listed_estimator_follows_its_predict(name):
    with warnings.catch_warnings(action="ignore"):
        model = SKLEARN[name]()
        quick = {"kernel": "linear", "n_estimators": 5, "max_subpopulation": 50, "cv": 2}
        quick |= {"max_iter": 5} if "Hist" in name else {}
        model.set_params(**{key: quick[key] for key in quick.keys() & model.get_params()})
        y = Y if is_classifier(model) else VALUES if "MultiTask" in name else VALUES[:, 0]
        assert_follows(fitted(model, X, y), X)


@pytest.mark.parametrize("name", [kind[8:] for kind in LINEAR_STEPS if kind[8:] in SKLEARN])
def test_every_listed_step_is_linear_far_from_the_data(name):
    options = {
        "Pipeline": {"steps": [("a", StandardScaler()), ("b", "passthrough")]},
        "FeatureUnion": {"transformer_list": [("a", StandardScaler()), ("b", "passthrough")]},
        "ColumnTransformer": {"transformers": [("a", StandardScaler(), slice(1, 9))]},
        "FrozenEstimator": {"estimator": StandardScaler().fit(X)},
        "SequentialFeatureSelector": {"estimator": RIDGE, "n_features_to_select": 1, "cv": 2},
        "GenericUnivariateSelect": {"param": 50},
        **{key: {"estimator": RIDGE} for key in ("RFE", "RFECV", "SelectFromModel")},
    }
    step = SKLEARN[name](**options.get(name, {}))
    if "n_components" in step.get_params():
        step.set_params(n_components=1)
    with warnings.catch_warnings(action="ignore"):
        step.fit(X, Y)
    model = make_pipeline(step, fitted(RIDGE, step.transform(X), VALUES[:, 0]))
    assert_follows(model, X, np.concatenate([X, X * 1e3, X * 0, X * 0 - 999]))


class Differences(TransformerMixin, BaseEstimator):
    def __init__(self, floor=None):
        self.floor = floor

    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return np.diff(X if self.floor is None else np.maximum(X, self.floor))


@pytest.mark.parametrize(
    "step",
    [
        Differences(),
        FunctionTransformer(lambda rows: np.asarray(rows).reshape(len(rows), 3, 4).mean(axis=2)),
        FunctionTransformer(lambda rows: (2 - rows[:, ::-1] / 3).astype(np.float64)),
        FunctionTransformer(lambda rows: rows @ np.tri(12) + np.arange(12)),
        FunctionTransformer(np.cumsum, kw_args={"axis": 1}, validate=True),
        make_column_transformer((Differences(), [0, 2, 7]), ("drop", [1]), remainder="passthrough"),
    ],
)
def test_a_users_own_linear_step_is_read(step):
    assert_follows(fitted(make_pipeline(step, RIDGE), X, VALUES[:, 0]), X)


def test_a_function_of_a_table_is_traced_too():
    picks = FunctionTransformer(lambda table: table[["t2", "t7"]].fillna(0) * 2)
    assert_follows(fitted(make_pipeline(picks, TREES["forest"]), TABLE, Y), TABLE)
    for hidden in (lambda t: t.replace(-999, 0), lambda t: t.clip(-1e9), lambda t: t[t != -999]):
        with pytest.raises(UnsupportedModelError, match="FunctionTransformer"):
            read(fitted(make_pipeline(FunctionTransformer(hidden), LOGISTIC), TABLE, Y), TABLE)


HIDDEN_BENDS = {
    "missing_values=-999": impute.SimpleImputer(missing_values=-999),
    "KNNImputer.*missing_values=0": impute.KNNImputer(missing_values=0),
    "clip=True": preprocessing.MinMaxScaler(clip=True),
    "pooling_func=max": FeatureAgglomeration(12, pooling_func=np.max),
    "FunctionTransformer: ": FunctionTransformer(lambda rows: np.where(rows == -999, 0, rows)),
    "FunctionTransformer: it": FunctionTransformer(lambda rows: rows.clip(-1e9, 1e9)),
    "FunctionTransformer: it is": FunctionTransformer(lambda rows: rows + 1e-30 * rows * rows),
    "FunctionTransformer: it is not": FunctionTransformer(lambda rows: rows.round(12)),
    "Differences": Differences(floor=-1e9),
    "PolynomialFeatures": preprocessing.PolynomialFeatures(1),
    "KernelPCA": decomposition.KernelPCA(3, kernel="rbf", gamma=1e-12),
}


@pytest.mark.parametrize("why", HIDDEN_BENDS)
@pytest.mark.parametrize(
    "nest",
    [
        lambda step: step,
        lambda step: make_pipeline(feature_selection.VarianceThreshold(), step),
        lambda step: make_union(StandardScaler(), step),
        lambda step: make_column_transformer((step, slice(0, 12))),
    ],
    ids=["alone", "pipeline", "union", "columns"],
)
def test_a_step_that_bends_where_no_probe_goes_is_refused(why, nest):
    with pytest.raises(UnsupportedModelError, match=why):
        read(fitted(make_pipeline(nest(HIDDEN_BENDS[why]), LOGISTIC), X, Y), X)


@pytest.mark.parametrize(
    "model",
    [
        lightgbm(objective="cross_entropy_lambda"),
        lightgbm(objective="regression"),
        lightgbm(objective="poisson"),
        xgboost(objective="reg:squarederror"),
        CatBoostRegressor(loss_function="Cox", **CAT),
    ],
)
def test_an_unlisted_objective_is_refused(model):
    with pytest.raises(UnsupportedModelError, match="its objective"):
        read(fitted(model, X, Y + isinstance(model, CatBoostRegressor)), X)


def regressors():
    """Yield a regressor for each listed objective that takes plain positive targets."""
    extra = {"Huber": ":delta=1", "Lq": ":q=2", "Tweedie": ":variance_power=1.5"}
    extra |= {"Expectile": ":alpha=0.3", "MultiQuantile": ":alpha=0.2,0.8"}
    for link in ("identity", "log"):
        for name in booster_readers.XGBOOST_OBJECTIVES[link].split():
            if name.startswith(("reg", "count")) or name == "survival:cox":
                options = {"quantile_alpha": 0.3} if "quantile" in name else {}
                yield pytest.param(xgb.XGBRegressor(objective=name, **XG, **options), id=name)
        for name in booster_readers.LIGHTGBM_OBJECTIVES[link].split():
            if "rank" not in name:
                given = (lambda y, out: (out - y, 1 + 0 * y)) if name == "custom" else name
                yield pytest.param(lgb.LGBMRegressor(objective=given, **LIGHT), id=name)
        for name in booster_readers.CATBOOST_OBJECTIVES[link].split():
            if not name.startswith(("Python", "MultiRMSE")):
                loss = name + extra.get(name, "")
                yield pytest.param(CatBoostRegressor(loss_function=loss, **CAT), id=name)


@pytest.mark.parametrize("model", list(regressors()))
def test_each_listed_objective_has_its_link(model):
    assert_follows(fitted(model, X, VALUES[:, 0]), X)


@pytest.mark.parametrize("family", ["two lines", "two boosters"])
@pytest.mark.parametrize(
    "wrap", [lambda m: FixedThresholdClassifier(m, threshold=0.6), calibrated, OneVsRestClassifier]
)
def test_a_vote_between_curves_is_a_sum_only_at_one_half(family, wrap):
    with pytest.raises(UnsupportedModelError, match=r"only at one half|average curves"):
        read(fitted(wrap(TWO_CLASSES[family]), X, Y), X)


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise"])
def test_catboost_without_the_features_that_it_never_used(policy):
    model = CatBoostClassifier(ignored_features=[0, 1, 4], grow_policy=policy, **CAT).fit(X, Y)
    model.drop_unused_features()
    assert_follows(model, X)


@pytest.mark.parametrize(
    ("loss", "y", "output"),
    [
        ("Logloss", Y, "logits"),
        ("MultiClass", Y + (X[:, 0] > 1), "logits"),
        ("Poisson", Y, "values"),
    ],
)
def test_a_plain_catboost_is_read_as_the_raw_scores_that_it_returns(loss, y, output):
    assert_follows(CatBoost({"loss_function": loss, **CAT}).fit(X, y), X, output=output)


def test_a_copy_notices_a_model_that_has_changed():
    for model, y in ((LOGISTIC, Y), (RIDGE, VALUES)):
        copy = read(fitted(model, X, y), X)
        assert copy.agrees(X, fitted(model, X, y).predict(X))
        assert not copy.agrees(X, fitted(model, X, y[::-1]).predict(X))
