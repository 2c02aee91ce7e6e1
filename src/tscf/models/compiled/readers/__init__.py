"""Read a fitted model's parameters. To add a family, write a reader and list it in `READERS`."""

from collections.abc import Callable
from typing import Any

from tscf.models.compiled.readers import sklearn
from tscf.models.compiled.readers.catboost import read_catboost
from tscf.models.compiled.readers.lightgbm import read_lightgbm
from tscf.models.compiled.readers.parsed import ParsedModel, lineage, unsupported
from tscf.models.compiled.readers.xgboost import read_xgboost

# Keyed by a model's class, or by one that it inherits from.
READERS: dict[str, Callable[[Any], ParsedModel]] = {
    "sklearn.BaseDecisionTree": sklearn.read_forest,
    "sklearn.BaseForest": sklearn.read_forest,
    "sklearn.IsolationForest": sklearn.read_isolation_forest,
    "sklearn.BaseBagging": sklearn.read_bagging,
    "sklearn.AdaBoostClassifier": sklearn.read_adaboost,
    "sklearn.AdaBoostRegressor": sklearn.read_adaboost_regressor,
    "sklearn.BaseGradientBoosting": sklearn.read_gradient_boosting,
    "sklearn.BaseHistGradientBoosting": sklearn.read_hist_gradient_boosting,
    "sklearn.LinearClassifierMixin": sklearn.read_linear,
    "sklearn.LinearModel": sklearn.read_linear,
    "sklearn.BaseSGDRegressor": sklearn.read_linear,
    "sklearn._GeneralizedLinearRegressor": sklearn.read_linear,
    "sklearn.PLSRegression": sklearn.read_linear,
    "sklearn.BaseSVC": sklearn.read_svm,
    "sklearn.SVR": sklearn.read_svm,
    "sklearn.NuSVR": sklearn.read_svm,
    "xgboost.XGBModel": read_xgboost,
    "xgboost.Booster": read_xgboost,
    "lightgbm.LGBMModel": read_lightgbm,
    "lightgbm.Booster": read_lightgbm,
    "catboost.CatBoost": read_catboost,
}


def read_estimator(estimator: Any) -> ParsedModel:
    """Return the trees or coefficients of a bare estimator, or refuse it by name."""
    for kind in lineage(estimator):
        if kind in READERS:
            return READERS[kind](estimator)
    raise unsupported(
        estimator, "it is not among the tree ensembles and linear models that it knows"
    )
