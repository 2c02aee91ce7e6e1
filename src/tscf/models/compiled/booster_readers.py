"""Readers for XGBoost, LightGBM and CatBoost.

Each lists the objectives that it understands, by the link between the trees' sum and the output of
`predict`. Any other objective may bend that sum in an unknown way, so it is refused.
"""

import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tscf.data.arrays import Bools
from tscf.models.compiled.parsed import Link, ParsedModel, Tree, linked, one_column
from tscf.models.compiled.refusal import kind_of, named, unsupported

XGBOOST_MODELS = named(
    "xgboost", "Booster XGBClassifier XGBRegressor XGBRanker XGBRFClassifier XGBRFRegressor"
)
XGBOOST_OBJECTIVES: dict[Link, str] = {
    "identity": """reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror
        reg:quantileerror binary:logitraw rank:ndcg rank:map rank:pairwise""",
    "log": "count:poisson reg:gamma reg:tweedie survival:aft survival:cox",
    "logit": "binary:logistic binary:hinge reg:logistic multi:softprob multi:softmax",
}
LIGHTGBM_MODELS = named("lightgbm", "Booster LGBMModel LGBMClassifier LGBMRegressor LGBMRanker")
LIGHTGBM_OBJECTIVES: dict[Link, str] = {
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
    "log": "poisson gamma tweedie",
    "logit": "binary cross_entropy multiclass multiclassova",
}
CATBOOST_MODELS = named("catboost", "CatBoost CatBoostClassifier CatBoostRegressor")
CATBOOST_OBJECTIVES: dict[Link, str] = {
    "identity": """RMSE MAE MAPE Quantile MultiQuantile Expectile Huber Lq LogCosh MultiRMSE
        MultiRMSEWithMissingValues PythonUserDefinedPerObject""",
    "log": "Poisson Tweedie",
    "logit": "Logloss CrossEntropy Focal MultiClass MultiClassOneVsAll",
}
# LightGBM reads every value this small as zero.
ZERO = float(np.float32(1e-35))
# The bits of a LightGBM split's decision_type that say what it does with a gap. No other is read.
DEFAULT_LEFT, NAN_IS_MISSING = 2, 8
# CatBoost's symmetric trees are written out in full. More would take gigabytes to read.
MAX_LEAF_VALUES = 2**22


def _link(model: Any, objective: str, known: dict[Link, str], has_classes: bool) -> Link:
    """Return the link of a listed objective. A classifier's must be one that gives log-odds."""
    for link, objectives in known.items():
        if objective in objectives.split() and (link == "logit" or not has_classes):
            return link
    raise unsupported(model, f"its objective, {objective}, is not known to follow the trees' sum")


def read_xgboost(model: Any) -> ParsedModel:
    """Read the trees that an estimator's `predict` uses, or all of a native booster's."""
    is_native = not hasattr(model, "get_booster")
    learner = json.loads((model if is_native else model.get_booster()).save_raw("json"))["learner"]
    booster, objective = learner["gradient_booster"], learner["objective"]["name"]
    if booster["name"] not in ("gbtree", "dart"):
        raise unsupported(model, f"its booster is {booster['name']}")
    # A classifier takes raw scores for probabilities, and so cuts them at one half.
    has_classes, cut = hasattr(model, "classes_"), 0.5 * (objective == "binary:logitraw")
    link = _link(model, objective, XGBOOST_OBJECTIVES, has_classes and not cut)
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
    own_scores = linked(model.inplace_predict if is_native else model.predict, link)
    if has_classes or link == "logit":
        own_scores = partial(_xgboost_margins, model, cut)
    given = None if has_classes else link
    return ParsedModel(own_scores, trees, link=given, casts_to_float32=True, adds_in_float32=True)


def _xgboost_margins(model: Any, cut: float, features: Any) -> Any:
    """Return the raw scores, less the `cut` at which a classifier changes its label."""
    if hasattr(model, "inplace_predict"):
        return model.inplace_predict(features, predict_type="margin")
    return model.predict(features, output_margin=True).astype(float) - cut


def read_lightgbm(model: Any) -> ParsedModel:
    """Read the trees that an estimator's or a native booster's `predict` uses."""
    # The text form is many times quicker to write and to read than dump_model.
    text = getattr(model, "booster_", model).model_to_string()
    header, *entries = map(_fields, text.split("\nend of trees\n")[0].split("\nTree="))
    n_columns = int(header["num_tree_per_iteration"])
    trees = [_lightgbm_tree(model, e, n % n_columns, n_columns) for n, e in enumerate(entries)]
    # These two options leave the boundary where it is. Any other stays in the name, unlisted.
    objective = re.sub(r" (sigmoid|num_class):\S+", "", header.get("objective", "custom"))
    has_classes = hasattr(model, "classes_")
    if (link := _link(model, objective, LIGHTGBM_OBJECTIVES, has_classes)) == "logit":
        own_scores = partial(model.predict, raw_score=True)
        return ParsedModel(own_scores, trees, link=None if has_classes else link)
    if "average_output" in header:
        trees = [tree._replace(value=tree.value * n_columns / len(trees)) for tree in trees]
    return ParsedModel(linked(model.predict, link), trees, link=link)


def _fields(section: str) -> dict[str, str]:
    """Return the ``key=value`` lines of one section of LightGBM's text form."""
    return dict(line.partition("=")[::2] for line in section.split("\n"))


def _lightgbm_tree(model: Any, entry: dict[str, str], column: int, n_columns: int) -> Tree:
    """Return a tree whose splits come first, and then its leaves."""
    leaves = np.array(entry["leaf_value"].split(), float)
    keys = "split_feature", "threshold", "left_child", "right_child", "decision_type"
    table = np.zeros((len(keys), 2 * len(leaves) - 1))
    table[:, : len(leaves) - 1] = np.array([entry[key].split() for key in keys], float)
    feature, threshold, children, kind = table[0], table[1], table[2:4], table[4].astype(int)
    if entry.get("is_linear", "0") != "0":
        raise unsupported(model, "it has linear leaves")
    if (kind & ~(DEFAULT_LEFT | NAN_IS_MISSING)).any():
        raise unsupported(model, "it has categorical splits, or treats zero as missing")
    left, right = np.where(children < 0, len(leaves) - 2 - children, children)
    left[len(leaves) - 1 :] = -1
    threshold[threshold == -ZERO] = np.nextafter(-ZERO, -1.0)
    # A feature that had no gaps in training reads NaN as zero.
    gap_goes_left = np.where(kind & NAN_IS_MISSING, kind & DEFAULT_LEFT > 0, threshold >= 0)
    value = one_column(np.append(np.zeros(len(leaves) - 1), leaves), column, n_columns)
    return Tree(feature, threshold, left, right, gap_goes_left, value)


def read_catboost(model: Any) -> ParsedModel:
    """Read a CatBoost classifier or regressor, or a plain `CatBoost`, which gives raw scores."""
    kind = kind_of(model, CATBOOST_MODELS)
    has_classes = kind == "catboost.CatBoostClassifier"
    objective = str(model.get_all_params().get("loss_function")).partition(":")[0]
    link = _link(model, objective, CATBOOST_OBJECTIVES, has_classes)
    scale, bias = model.get_scale_and_bias()
    if int(model.get_tree_leaf_counts().sum()) * np.size(bias) > MAX_LEAF_VALUES:
        raise unsupported(model, f"its trees hold more than {MAX_LEAF_VALUES:,} leaf values")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.json")
        model.save_model(str(path), format="json")
        stored = json.loads(path.read_bytes())
    if set(stored["features_info"]) != {"float_features"}:
        raise unsupported(model, "it has categorical, text or embedding features")
    # Features that no split uses may have been dropped, so the list can have holes.
    features = stored["features_info"]["float_features"]
    gap_goes_left = np.ones(features[-1]["feature_index"] + 1, bool)
    for feature in features:
        gap_goes_left[feature["feature_index"]] = feature["nan_value_treatment"] != "AsTrue"
    trees = [_symmetric_tree(tree, gap_goes_left) for tree in stored.get("oblivious_trees", ())]
    trees += [_nested_tree(tree, gap_goes_left) for tree in stored.get("trees", ())]
    trees = [tree._replace(value=scale * tree.value) for tree in trees]
    if has_classes:
        return ParsedModel(partial(_catboost_margins, model), trees, casts_to_float32=True)
    link = link if kind == "catboost.CatBoostRegressor" else "identity"
    return ParsedModel(linked(model.predict, link), trees, link=link, casts_to_float32=True)


def _catboost_margins(model: Any, features: Any) -> Any:
    """Return a classifier's raw scores, less the log-odds at which it changes its label."""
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
    """Return a CatBoost tree that is stored node by node, as the other grow policies do."""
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


BOOSTER_READERS = {
    **dict.fromkeys(XGBOOST_MODELS, read_xgboost),
    **dict.fromkeys(LIGHTGBM_MODELS, read_lightgbm),
    **dict.fromkeys(CATBOOST_MODELS, read_catboost),
}
