"""The reader for LightGBM."""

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

# LightGBM reads every value this small as zero.
ZERO = float(np.float32(1e-35))
# The bits of a split's decision_type.
CATEGORICAL, DEFAULT_LEFT, ZERO_IS_MISSING, NAN_IS_MISSING = 1, 2, 4, 8
LOG_OBJECTIVES = ("poisson", "gamma", "tweedie")
LOGIT_OBJECTIVES = ("binary", "cross_entropy", "multiclass", "multiclassova")


def read_lightgbm(model: Any) -> ParsedModel:
    """Read the trees that an estimator's or a native booster's `predict` uses."""
    # The text form is many times quicker to write and to read than dump_model.
    text = getattr(model, "booster_", model).model_to_string()
    header, *entries = map(_fields, text.split("\nend of trees\n")[0].split("\nTree="))
    n_columns = int(header["num_tree_per_iteration"])
    trees = [_tree(model, entry, n % n_columns, n_columns) for n, entry in enumerate(entries)]
    objective, *options = header.get("objective", "custom").split()
    if hasattr(model, "classes_") or objective in LOGIT_OBJECTIVES:
        own_scores = partial(model.predict, raw_score=True)
        return ParsedModel(own_scores, trees, link=None if hasattr(model, "classes_") else "logit")
    if "sqrt" in options or objective == "cross_entropy_lambda":
        raise unsupported(model, f"its objective, {header['objective']}, curves the trees' sum")
    if "average_output" in header:
        trees = [tree._replace(value=tree.value * n_columns / len(trees)) for tree in trees]
    link: Link = "log" if objective in LOG_OBJECTIVES else "identity"
    return ParsedModel(linked(model.predict, link), trees, link=link)


def _fields(section: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in section.split("\n"))


def _tree(model: Any, entry: dict[str, str], column: int, n_columns: int) -> Tree:
    """Return a tree whose splits come first, and then its leaves."""
    leaves = np.array(entry["leaf_value"].split(), float)
    keys = "split_feature", "threshold", "left_child", "right_child", "decision_type"
    table = np.zeros((len(keys), 2 * len(leaves) - 1))
    table[:, : len(leaves) - 1] = np.array([entry[key].split() for key in keys], float)
    feature, threshold, children, kind = table[0], table[1], table[2:4], table[4].astype(int)
    if entry.get("is_linear") == "1":
        raise unsupported(model, "it has linear leaves")
    if (kind & CATEGORICAL).any():
        raise unsupported(model, "it has categorical splits")
    if (kind & ZERO_IS_MISSING).any():
        raise unsupported(model, "it treats zero as missing")
    left, right = np.where(children < 0, len(leaves) - 2 - children, children)
    left[len(leaves) - 1 :] = -1
    threshold[threshold == -ZERO] = np.nextafter(-ZERO, -1.0)
    # A feature that had no gaps in training reads NaN as zero.
    gap_goes_left = np.where(kind & NAN_IS_MISSING, kind & DEFAULT_LEFT > 0, threshold >= 0)
    value = one_column(np.append(np.zeros(len(leaves) - 1), leaves), column, n_columns)
    return Tree(feature, threshold, left, right, gap_goes_left, value)
