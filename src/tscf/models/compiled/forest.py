"""The compiled scorer of additive trees.

One walk down a tree waits for each comparison before it can load the next node. So a block of
series goes down each tree together, a level at a time and without branches, which lets the
processor overlap their steps. Leaves are added in the order of the trees.
"""

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.compiled.nodes import LEAF, Forest
from tscf.utils.jit import kernel

# More series share the loading of a tree, and fewer stay in the cache from one tree to the next.
BLOCK = 512


@kernel
def forest_scores(forest: Forest, series: Floats) -> Floats:
    """Return the scores of each row of `series`; NaN if one of its paths tests a NaN."""
    roots, feature, threshold, children, value, bias = forest
    scores = np.empty((len(series), len(bias)))
    for place in range(len(series)):
        for column in range(len(bias)):
            scores[place, column] = bias[column]
    # Unsigned indices spare Numba's test for negative ones.
    work = np.empty((3, len(series)), np.uint64)
    nodes, rows, reached = work[0], work[1], work[2]
    for start in range(0, len(series), BLOCK):
        size = BLOCK if start + BLOCK < len(series) else len(series) - start
        for root in roots:
            for place in range(size):
                row = np.uint64(start + place)
                nodes[place], rows[place], reached[row] = root, row, root
            n_walking = size * (feature[root] != LEAF)
            while n_walking:
                kept = np.uint64(0)
                for place in range(n_walking):
                    node, row = nodes[np.uint64(place)], rows[np.uint64(place)]
                    point = series[row, np.uint64(feature[node])]
                    if point != point:
                        for column in range(len(bias)):
                            scores[row, column] = point
                    node = np.uint64(children[node, np.uint64(point > threshold[node])])
                    nodes[kept], rows[kept], reached[row] = node, row, node
                    kept += np.uint64(feature[node] != LEAF)
                n_walking = int(kept)
            for column in range(len(bias)):
                for place in range(size):
                    row = np.uint64(start + place)
                    scores[row, column] += value[reached[row], column]
    return scores
