"""The compiled scorer of additive trees."""

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.trees.nodes import LEAF, Forest
from tscf.utils.jit import kernel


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
