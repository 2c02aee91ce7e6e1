"""Kernels that score a forest at a point or over a box, and cut it down to a box."""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.problem import Problem
from tscf.models.trees.forest import LEAF, Forest, forest_scores
from tscf.utils.jit import kernel, subroutine

# Boxes screened at once. Each split then becomes a few vector instructions.
LANES = 256


@kernel
def wins(problem: Problem, series: Floats) -> bool:
    """Tell whether the target has the required lead at one flat series."""
    for rival in range(len(problem.shortfall)):
        gain = 0.0
        for point in range(len(series)):
            gain += problem.slopes[rival, point] * (series[point] - problem.x[point])
        if gain < problem.shortfall[rival]:
            return False
    return none_negative(forest_scores(problem.forest, series.reshape(1, -1))[0])


@subroutine
def none_negative(leads: Floats) -> bool:
    """Tell whether every rival is beaten."""
    for lead in leads:  # noqa: SIM110 (Numba has no generator expressions)
        if lead < 0:
            return False
    return True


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
                point, cut = forest.feature[node], forest.threshold[node]
                if lower[point] <= cut < upper[point]:
                    break
                node = forest.children[node, int(lower[point] > cut)]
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
    points, cuts = np.empty(n_nodes, np.int64), np.empty(n_nodes)
    value = np.empty((n_nodes, len(bias)))
    for node in range(n_nodes):
        points[node], cuts[node] = forest.feature[origin[node]], forest.threshold[origin[node]]
        for column in range(len(bias)):
            value[node, column] = forest.value[origin[node], column]
    return Forest(roots[:n_trees], points, cuts, children[:n_nodes], value, bias)


def narrow(problem: Problem, limit: float) -> Problem:
    """Return the problem without the splits that no mix cheaper than `limit` can cross."""
    return problem._replace(forest=restrict(problem.forest, *ball_box(problem, limit)))


def ball_box(problem: Problem, limit: float) -> tuple[Floats, Floats]:
    """Return a box that holds x and every allowed series cheaper than `limit`."""
    radius = np.sqrt(max(limit - problem.fee - problem.offset, 0.0) / problem.weight)
    centre, radius = problem.x + problem.anchor, radius + problem.clearance
    lower = np.minimum(np.maximum(centre - radius, problem.lower), problem.x)
    return lower, np.maximum(np.minimum(centre + radius, problem.upper), problem.x)


@subroutine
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


@subroutine
def may_win(forest: Forest, points: Ints, lower: Floats, upper: Floats, n_boxes: int) -> Bools:
    """Tell, for each box, whether each tree's best reachable leaf adds up to a win.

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
    for rival in range(len(forest.bias)):
        for box in range(n_boxes):
            total[box] = forest.bias[rival]
        stop = len(forest.feature)
        for tree in range(len(forest.roots) - 1, -1, -1):
            depth = 0
            for node in range(stop - 1, forest.roots[tree] - 1, -1):
                point, cut = forest.feature[node], forest.threshold[node]
                if point == LEAF:
                    value = forest.value[node, rival]
                    for box in range(n_boxes):
                        best[depth, box] = value
                    depth += 1
                    continue
                depth -= 1
                first, second = best[depth], best[depth - 1]
                for box in range(n_boxes):
                    below, above = first[box], second[box]
                    below = below if lower[point, box] <= cut else -np.inf
                    above = above if upper[point, box] > cut else -np.inf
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


@kernel
def cell_of(forest: Forest, series: Floats) -> tuple[Floats, Floats]:
    """Return the box round `series` in which every tree stays in the same leaf."""
    lower, upper = np.full(len(series), -np.inf), np.full(len(series), np.inf)
    for node in forest.roots:
        while forest.feature[node] != LEAF:
            point, cut = forest.feature[node], forest.threshold[node]
            if series[point] > cut:
                lower[point], node = max(lower[point], cut), forest.children[node, 1]
            else:
                upper[point], node = min(upper[point], cut), forest.children[node, 0]
    return lower, upper
