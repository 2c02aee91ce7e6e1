"""Additive trees as flat arrays, and their compiled scorer."""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.utils.jit import kernel

LEAF = -1


class Forest(NamedTuple):
    """Additive trees. The scores are `bias` plus the `value` of the leaf reached in each tree."""

    roots: Ints
    feature: Ints  # the point that a node tests, or LEAF
    threshold: Floats  # the largest float64 that goes to the first child
    children: Ints  # (nodes, 2)
    value: Floats  # (nodes, scores)
    bias: Floats


@kernel
def forest_scores(forest: Forest, series: Floats) -> Floats:
    """Return the scores of each row of `series`."""
    scores = np.empty((len(series), len(forest.bias)))
    for row in range(len(series)):
        for column in range(len(forest.bias)):
            scores[row, column] = forest.bias[column]
    for root in forest.roots:
        for row in range(len(series)):
            node = root
            while forest.feature[node] != LEAF:
                goes_right = series[row, forest.feature[node]] > forest.threshold[node]
                node = forest.children[node, int(goes_right)]
            for column in range(len(forest.bias)):
                scores[row, column] += forest.value[node, column]
    return scores
