"""Read a fitted model's parameters. To add a family, write a reader and list it in `READERS`."""

from collections.abc import Callable
from typing import Any

from tscf.models.trees.readers.lightgbm import read_lightgbm
from tscf.models.trees.readers.parsed import ParsedModel, unsupported
from tscf.models.trees.readers.sklearn import (
    read_adaboost,
    read_bagging,
    read_forest,
    read_gradient_boosting,
    read_hist_gradient_boosting,
    read_linear,
    read_svc,
)
from tscf.models.trees.readers.xgboost import read_xgboost

# Keyed by the name of a class, or of one that it inherits from, so no library need be imported.
READERS: dict[str, Callable[[Any], ParsedModel]] = {
    "DecisionTreeClassifier": read_forest,
    "ForestClassifier": read_forest,
    "BaggingClassifier": read_bagging,
    "AdaBoostClassifier": read_adaboost,
    "GradientBoostingClassifier": read_gradient_boosting,
    "HistGradientBoostingClassifier": read_hist_gradient_boosting,
    "XGBClassifier": read_xgboost,
    "LGBMClassifier": read_lightgbm,
    "LinearClassifierMixin": read_linear,
    "BaseSVC": read_svc,
}


def read_estimator(estimator: Any) -> ParsedModel:
    """Return the trees or coefficients of a bare estimator, or refuse it by name."""
    for kind in type(estimator).__mro__:
        if kind.__name__ in READERS:
            return READERS[kind.__name__](estimator)
    raise unsupported(
        estimator, "it is not among the tree ensembles and linear classifiers that it knows"
    )
