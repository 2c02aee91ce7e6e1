"""The reader for CatBoost."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tscf.data.arrays import Bools
from tscf.models.compiled.readers.parsed import Link, ParsedModel, Tree, linked, unsupported

# Symmetric trees are written out in full. More would take gigabytes, and seconds to read.
MAX_LEAF_VALUES = 2**22


def read_catboost(model: Any) -> ParsedModel:
    """Read a CatBoostClassifier or CatBoostRegressor."""
    if model.get_cat_feature_indices() or model.get_text_feature_indices():
        raise unsupported(model, "it has categorical features")
    scale, bias = model.get_scale_and_bias()
    if int(model.get_tree_leaf_counts().sum()) * np.size(bias) > MAX_LEAF_VALUES:
        raise unsupported(model, f"its trees hold more than {MAX_LEAF_VALUES:,} leaf values")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.json")
        model.save_model(str(path), format="json")
        stored = json.loads(path.read_bytes())
    features = stored["features_info"]["float_features"]
    gap_goes_left = np.array([feature["nan_value_treatment"] != "AsTrue" for feature in features])
    trees = [_symmetric_tree(tree, gap_goes_left) for tree in stored.get("oblivious_trees", ())]
    trees += [_nested_tree(tree, gap_goes_left) for tree in stored.get("trees", ())]
    trees = [tree._replace(value=scale * tree.value) for tree in trees]
    if len(model.classes_):
        return ParsedModel(partial(_margins, model), trees, casts_to_float32=True)
    loss = str(model.get_all_params().get("loss_function"))
    link: Link = "log" if loss.startswith(("Poisson", "Tweedie")) else "identity"
    return ParsedModel(linked(model.predict, link), trees, link=link, casts_to_float32=True)


def _margins(model: Any, features: Any) -> Any:
    scores = model.predict(features, prediction_type="RawFormulaVal")
    threshold = model.get_probability_threshold() if scores.ndim == 1 else 0.5
    return scores - np.log(threshold / (1 - threshold))


def _symmetric_tree(tree: dict[str, Any], gap_goes_left: Bools) -> Tree:
    """Return a tree with one split a level. The last split gives a leaf number's highest bit."""
    splits = (tree["splits"] or [])[::-1]
    n_leaves = 2 ** len(splits)
    leaves = np.reshape(tree["leaf_values"], (n_leaves, -1))
    counts, nodes = 2 ** np.arange(len(splits) + 1), np.arange(2 * n_leaves - 1)
    feature = np.repeat([split["float_feature_index"] for split in splits] + [0], counts)
    threshold = np.repeat([split["border"] for split in splits] + [0.0], counts)
    left = np.where(nodes < n_leaves - 1, 2 * nodes + 1, -1)
    value = np.vstack([np.zeros_like(leaves[1:]), leaves])
    return Tree(feature, threshold, left, left + 1, gap_goes_left[feature], value)


def _nested_tree(root: dict[str, Any], gap_goes_left: Bools) -> Tree:
    nodes, left = [root], []
    for node in nodes:  # Grows as children are met.
        left.append(len(nodes) if "split" in node else -1)
        nodes += [node["left"], node["right"]] if "split" in node else []
    splits = [node.get("split", {"float_feature_index": 0, "border": 0.0}) for node in nodes]
    feature = [split["float_feature_index"] for split in splits]
    blank = np.zeros_like(nodes[-1]["value"])
    value = np.array([node.get("value", blank) for node in nodes], float).reshape(len(nodes), -1)
    threshold = [split["border"] for split in splits]
    return Tree(feature, threshold, left, np.add(left, 1), gap_goes_left[feature], value)
