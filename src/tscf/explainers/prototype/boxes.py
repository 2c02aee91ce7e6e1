"""A forest inside a box: cutting it down to one, and the cell round a series.

A *cell* is a box in which every tree stays in one leaf.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.problem import Problem
from tscf.models.compiled.forest import LEAF, Forest
from tscf.utils.jit import kernel

# Boxes grow by this share of their values, so that rounding leaves no mix outside.
ROUNDING = 1e-14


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
        points[node], thresholds[node] = (
            forest.feature[origin[node]],
            forest.threshold[origin[node]],
        )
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
