"""The reader for LightGBM."""

from functools import partial
from typing import Any

import numpy as np

from tscf.models.trees.readers.parsed import ParsedModel, Tree, one_class_values, unsupported

# LightGBM reads every value this small as zero.
ZERO = float(np.float32(1e-35))


def read_lightgbm(model: Any) -> ParsedModel:
    """Read the trees that an LGBMClassifier's `predict` uses."""
    stored = model.booster_.dump_model()
    n_groups = stored["num_tree_per_iteration"]
    trees = [
        _tree(model, entry["tree_structure"], number % n_groups, n_groups)
        for number, entry in enumerate(stored["tree_info"])
    ]
    return ParsedModel(partial(model.predict, raw_score=True), trees)


def _tree(model: Any, root: dict[str, Any], group: int, n_groups: int) -> Tree:
    nodes, left = [root], []
    for node in nodes:  # Grows as children are met.
        if node.get("leaf_coeff") is not None:
            raise unsupported(model, "it has linear leaves")
        if node.get("decision_type") == "==":
            raise unsupported(model, "it has categorical splits")
        if node.get("missing_type") == "Zero":
            raise unsupported(model, "it treats zero as missing")
        left.append(len(nodes) if "left_child" in node else -1)
        nodes += [node["left_child"], node["right_child"]] if "left_child" in node else []
    threshold = np.array([node.get("threshold", 0.0) for node in nodes], dtype=float)
    threshold[threshold == -ZERO] = np.nextafter(-ZERO, -1.0)
    value = one_class_values([node.get("leaf_value", 0.0) for node in nodes], group, n_groups)
    features = [node.get("split_feature", 0) for node in nodes]
    return Tree(features, threshold, left, np.add(left, 1), value)
