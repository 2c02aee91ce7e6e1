"""Rule out many boxes at once, by a bound on the margins inside each.

margin(series) <= bias + sum over trees of the best leaf that the box reaches
"""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.boxes import restrict
from tscf.models.compiled.forest import LEAF, Forest
from tscf.utils.jit import allocating

# Boxes screened at once. More fill the vector instructions, but together they cross more splits.
LANES = 256


@allocating
def tested_points(forest: Forest, n_points: int) -> Ints:
    """Return the points that some split tests, in order."""
    tested = np.zeros(n_points, np.bool_)
    for point in forest.feature:
        if point != LEAF:
            tested[point] = True
    points, count = np.empty(n_points, np.int64), 0
    for point in range(n_points):
        points[count] = point
        count += tested[point]
    return points[:count]


@allocating
def may_be_feasible(
    forest: Forest, points: Ints, lower: Floats, upper: Floats, n_boxes: int
) -> Bools:
    """Tell, for each box, whether the best leaves within reach make every margin zero or more.

    `lower` and `upper` are ``(P, LANES)``, with a box in each column at the tested `points`.
    """
    least, most = np.empty(len(lower)), np.empty(len(lower))
    for point in points:
        low, high = np.inf, -np.inf
        for box in range(n_boxes):
            low, high = min(low, lower[point, box]), max(high, upper[point, box])
        least[point], most[point] = low, high
    # Together the boxes cross far fewer splits than a ball of their cost does.
    forest = restrict(forest, least, most)
    possible = np.empty(n_boxes, np.bool_)
    total = np.empty(n_boxes)
    depth = deepest = 0
    for node in range(len(forest.feature) - 1, -1, -1):
        depth += 1 if forest.feature[node] == LEAF else -1
        deepest = max(deepest, depth)
    # Deep enough, and mostly untouched: each finished tree leaves the stack below.
    best = np.empty((deepest + 1, n_boxes))
    for box in range(n_boxes):
        possible[box] = True
    for column in range(len(forest.bias)):
        for box in range(n_boxes):
            total[box] = forest.bias[column]
        stop = len(forest.feature)
        for tree in range(len(forest.roots) - 1, -1, -1):
            depth = 0
            for node in range(stop - 1, forest.roots[tree] - 1, -1):
                point, threshold = forest.feature[node], forest.threshold[node]
                if point == LEAF:
                    value = forest.value[node, column]
                    for box in range(n_boxes):
                        best[depth, box] = value
                    depth += 1
                    continue
                depth -= 1
                first, second = best[depth], best[depth - 1]
                for box in range(n_boxes):
                    below, above = first[box], second[box]
                    below = below if lower[point, box] <= threshold else -np.inf
                    above = above if upper[point, box] > threshold else -np.inf
                    second[box] = below if below > above else above
            for box in range(n_boxes):
                total[box] += best[0, box]
            stop = forest.roots[tree]
        n_left = 0
        for box in range(n_boxes):
            possible[box] &= total[box] >= 0
            n_left += possible[box]
        if n_left == 0:
            break
    return possible
