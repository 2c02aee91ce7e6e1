"""What a forest can score inside a box, which is a range of values for each point.

`restrict` cuts the trees down to the splits that cross a box. A *cell* is a box in which every tree
stays in one leaf. The *screen* rules out many boxes at once, because inside each of them

    margin(series) <= bias + sum over trees of the best leaf that the box reaches
"""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.problem import Problem
from tscf.models.compiled.forest import LEAF, Forest
from tscf.utils.jit import allocating, kernel

# Boxes grow by this share of their values, so that rounding leaves no mix outside.
ROUNDING = 1e-14
# Boxes screened at once. More fill the vector instructions, but together they cross more splits.
LANES = 256


@kernel
def restrict(forest: Forest, lower: Floats, upper: Floats) -> Forest:
    """Return a forest with the same scores inside a box, and only the splits that cross it.

    Its nodes are in preorder, tree after tree.
    """
    size = len(forest.feature)
    roots, origin = np.empty(len(forest.roots), np.int64), np.empty(size, np.int64)
    children = np.empty((size, 2), np.int64)
    pending = np.empty((size + 1, 2), np.int64)
    bias = forest.bias.copy()
    n_trees = n_nodes = 0
    for root in forest.roots:
        pending[0, 0], pending[0, 1] = root, -1
        n_pending, first = 1, n_nodes
        while n_pending:
            n_pending -= 1
            node, slot = pending[n_pending, 0], pending[n_pending, 1]
            while forest.feature[node] != LEAF:
                point, threshold = forest.feature[node], forest.threshold[node]
                if lower[point] <= threshold < upper[point]:
                    break
                node = forest.children[node, int(lower[point] > threshold)]
            origin[n_nodes] = node
            children[n_nodes, 0] = children[n_nodes, 1] = LEAF
            if slot >= 0:
                children[slot // 2, slot % 2] = n_nodes
            if forest.feature[node] != LEAF:
                for side in (1, 0):
                    pending[n_pending, 0] = forest.children[node, side]
                    pending[n_pending, 1] = 2 * n_nodes + side
                    n_pending += 1
            n_nodes += 1
        if n_nodes == first + 1:
            n_nodes = first
            for column in range(len(bias)):
                bias[column] += forest.value[origin[first], column]
        else:
            roots[n_trees] = first
            n_trees += 1
    points, thresholds = np.empty(n_nodes, np.int64), np.empty(n_nodes)
    value = np.empty((n_nodes, len(bias)))
    for node in range(n_nodes):
        points[node] = forest.feature[origin[node]]
        thresholds[node] = forest.threshold[origin[node]]
        for column in range(len(bias)):
            value[node, column] = forest.value[origin[node], column]
    return Forest(roots[:n_trees], points, thresholds, children[:n_nodes], value, bias)


def narrow(problem: Problem, limit: float) -> Problem:
    """Return the problem without the splits that no mix cheaper than `limit` can cross."""
    return problem._replace(forest=restrict(problem.forest, *ball_box(problem, limit)))


def ball_box(problem: Problem, limit: float) -> tuple[Floats, Floats]:
    """Return a box that holds x and every allowed series cheaper than `limit`."""
    radius = np.sqrt(max(limit - problem.channel_penalty - problem.offset, 0.0) / problem.weight)
    centre, radius = problem.x + problem.anchor, radius + ROUNDING * (radius + np.abs(problem.x))
    lower = np.minimum(np.maximum(centre - radius, problem.lower), problem.x)
    return lower, np.maximum(np.minimum(centre + radius, problem.upper), problem.x)


@kernel
def cell_of(forest: Forest, series: Floats) -> tuple[Floats, Floats, Ints]:
    """Return the lower and upper walls of the cell round `series`, and its leaves."""
    lower, upper, leaves = series.copy(), series.copy(), forest.roots.copy()
    for point in range(len(series)):
        lower[point], upper[point] = -np.inf, np.inf
    for tree, node in enumerate(forest.roots):
        while forest.feature[node] != LEAF:
            point, threshold = forest.feature[node], forest.threshold[node]
            if series[point] > threshold:
                lower[point], node = max(lower[point], threshold), forest.children[node, 1]
            else:
                upper[point], node = min(upper[point], threshold), forest.children[node, 0]
        leaves[tree] = node
    return lower, upper, leaves


def exclude_cell(problem: Problem, series: Floats) -> Problem:
    """Add a margin that is negative in the cell round `series` alone: a no-good cut."""
    forest = problem.forest
    value = np.column_stack([forest.value, np.zeros(len(forest.value))])
    value[cell_of(forest, series)[2], -1] = -1.0
    bias = np.append(forest.bias, len(forest.roots) - 0.5)
    return problem._replace(forest=forest._replace(value=value, bias=bias))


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
