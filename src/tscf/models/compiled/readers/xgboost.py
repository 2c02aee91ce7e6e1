"""The reader for XGBoost."""

import json
from functools import partial
from typing import Any

import numpy as np

from tscf.models.compiled.readers.parsed import (
    Link,
    ParsedModel,
    Tree,
    linked,
    one_column,
    unsupported,
)

LOG_OBJECTIVES = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox")
LOGIT_OBJECTIVES = ("binary:logistic", "binary:hinge", "reg:logistic", "multi:")


def read_xgboost(model: Any) -> ParsedModel:
    """Read the trees that an estimator's `predict` uses, or all of a native booster's."""
    is_native = not hasattr(model, "get_booster")
    learner = json.loads((model if is_native else model.get_booster()).save_raw("json"))["learner"]
    booster, objective = learner["gradient_booster"], learner["objective"]["name"]
    if booster["name"] == "gblinear":
        raise unsupported(model, "its booster is gblinear")
    if not is_native and model.missing is not None and np.isfinite(model.missing):
        raise unsupported(model, f"it treats the value {model.missing} as missing")
    stored = booster.get("gbtree", booster)["model"]
    n_used = len(stored["trees"])
    if "best_iteration" in learner["attributes"] and not is_native:
        n_used = stored["iteration_indptr"][int(learner["attributes"]["best_iteration"]) + 1]
    n_columns = max(int(learner["learner_model_param"][key]) for key in ("num_class", "num_target"))
    # dart scales each tree. XGBoost 3.4 keeps the factors one level lower than 3.2 does.
    factors = booster.get("weight_drop") or stored.get("weight_drop") or [1.0] * n_used
    trees = []
    for tree, column, factor in zip(stored["trees"][:n_used], stored["tree_info"], factors):
        if any(tree["split_type"]):
            raise unsupported(model, "it has categorical splits")
        if int(tree["tree_param"]["size_leaf_vector"]) > 1:
            raise unsupported(model, "its multi_strategy gives each leaf several values")
        # One field holds a split's condition or a leaf's value. The test is a strict "<".
        numbers = np.array(tree["split_conditions"], dtype=np.float32)
        threshold = np.nextafter(numbers, np.float32(-np.inf))
        value = one_column(factor * numbers.astype(float), column, n_columns)
        branches = tree["left_children"], tree["right_children"], tree["default_left"]
        trees.append(Tree(tree["split_indices"], threshold, *branches, value))

    parsed = partial(
        ParsedModel,
        trees=trees,
        casts_to_float32=True,
        adds_in_float32=True,
        skips_sparse_zeros=True,
    )
    if hasattr(model, "classes_"):
        return parsed(partial(_margins, model, 0.5 * (objective == "binary:logitraw")))
    if objective.startswith(LOGIT_OBJECTIVES):
        return parsed(partial(_margins, model, 0.0), link="logit")
    link: Link = "log" if objective in LOG_OBJECTIVES else "identity"
    return parsed(linked(model.inplace_predict if is_native else model.predict, link), link=link)


def _margins(model: Any, cut: float, features: Any) -> Any:
    if hasattr(model, "inplace_predict"):
        return model.inplace_predict(features, predict_type="margin")
    return model.predict(features, output_margin=True).astype(float) - cut
