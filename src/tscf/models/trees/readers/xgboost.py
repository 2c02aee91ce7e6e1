"""The reader for XGBoost."""

import json
from functools import partial
from typing import Any

import numpy as np

from tscf.models.trees.readers.parsed import ParsedModel, Tree, one_class_values, unsupported

# XGBoost adds leaves in float32. This covers 100 trees, and the error grows with their root.
FLOAT32_SUM_ERROR = 1e-5


def read_xgboost(model: Any) -> ParsedModel:
    """Read the trees that an XGBClassifier's `predict` uses."""
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise unsupported(model, "its booster is gblinear")
    if model.missing is not None and np.isfinite(model.missing):
        raise unsupported(model, f"it treats the value {model.missing} as missing")
    stored = booster.get("gbtree", booster)["model"]
    n_used = len(stored["trees"])
    if "best_iteration" in learner["attributes"]:
        n_used = stored["iteration_indptr"][int(learner["attributes"]["best_iteration"]) + 1]
    n_groups = max(int(learner["learner_model_param"]["num_class"]), 1)
    # dart scales each tree. XGBoost 3.4 keeps the factors one level lower than 3.2 does.
    factors = booster.get("weight_drop") or stored.get("weight_drop") or [1.0] * n_used
    trees = []
    for tree, group, factor in zip(stored["trees"][:n_used], stored["tree_info"], factors):
        if any(tree["split_type"]):
            raise unsupported(model, "it has categorical splits")
        if int(tree["tree_param"]["size_leaf_vector"]) > 1:
            raise unsupported(model, "its multi_strategy gives each leaf several values")
        # One field holds a split's condition or a leaf's value. The test is a strict "<".
        numbers = np.array(tree["split_conditions"], dtype=np.float32)
        threshold = np.nextafter(numbers, np.float32(-np.inf))
        value = one_class_values(factor * numbers.astype(float), group, n_groups)
        children = tree["left_children"], tree["right_children"]
        trees.append(Tree(tree["split_indices"], threshold, *children, value))
    cut = 0.5 if learner["objective"]["name"] == "binary:logitraw" else 0.0
    rounding = FLOAT32_SUM_ERROR * max(1.0, n_used / n_groups / 100) ** 0.5
    return ParsedModel(
        partial(_margins, model, cut), trees, casts_to_float32=True, rounding=rounding
    )


def _margins(model: Any, cut: float, features: Any) -> Any:
    return model.predict(features, output_margin=True).astype(float) - cut
