"""A forest as a function of a few ordered choices.

With a fixed direction for each channel, every split is a threshold on one channel's weight. The
cells between a channel's thresholds are its *levels*. They are numbered through all channels, and
a channel's first level is weight zero.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import restrict
from tscf.explainers.prototype.problem import Problem
from tscf.explainers.prototype.search.sweep import affordable, crossing, line_cost
from tscf.models.trees.forest import LEAF, Forest
from tscf.utils.jit import kernel, subroutine


class Levels(NamedTuple):
    """Choose one level in each group, so that no score of `forest` is negative."""

    forest: Forest  # tests groups, not points, and cuts half-way between two level numbers
    first: Ints  # group g has the levels from first[g] up to first[g + 1]
    ideal: Ints  # the cheapest level of each group after its first; costs rise on both sides
    cost: Floats  # what each level adds to the cost
    weight: Floats  # the weight at which it does so


@kernel
def channel_levels(problem: Problem, end: Floats, budget: float, fee: float) -> Levels:
    """Return the levels from x toward `end` that can be part of a change cheaper than `budget`.

    Each level but a channel's first includes `fee` in its cost.
    """
    x, n_channels = problem.x, problem.n_channels
    length = len(x) // n_channels
    lines = np.empty((n_channels, 3))
    for channel in range(n_channels):
        square, pull, cap = line_cost(problem, end, channel * length, (channel + 1) * length)
        lines[channel, 0], lines[channel, 1], lines[channel, 2] = square, pull, cap
        if pull > 0:  # Along a warping path a channel can give cost back.
            budget += pull * pull / square
    lower, upper = x.copy(), x.copy()
    for channel in range(n_channels):
        cap = min(lines[channel, 2], affordable(lines[channel, 0], lines[channel, 1], budget - fee))
        lines[channel, 2] = cap = max(cap, 0.0)
        for point in range(channel * length, (channel + 1) * length):
            reached = end[point] if cap == 1 else x[point] + cap * (end[point] - x[point])
            lower[point], upper[point] = min(x[point], reached), max(x[point], reached)
    forest = restrict(problem.forest, lower, upper)

    size = len(forest.feature) // 2 + 1
    splits, keys, stops, starts = (
        np.empty(size, np.int64),
        np.empty(size),
        np.empty(size),
        np.empty(size),
    )
    n_splits = 0
    for node in range(len(forest.feature)):
        point, cut = forest.feature[node], forest.threshold[node]
        if point == LEAF:
            continue
        stops[n_splits], starts[n_splits] = crossing(
            x[point], end[point], cut, problem.clearance[point], lines[point // length, 2]
        )
        splits[n_splits], keys[n_splits] = node, 2.0 * (point // length) + starts[n_splits]
        n_splits += 1
        forest.feature[node] = point // length
        if x[point] > cut:
            children = forest.children[node]
            children[0], children[1] = children[1], children[0]
    order = np.argsort(keys[:n_splits])

    first, ideal = np.empty(n_channels + 1, np.int64), np.empty(n_channels, np.int64)
    cost, weight = np.zeros(n_splits + 2 * n_channels), np.zeros(n_splits + 2 * n_channels)
    closes = np.empty(n_splits + 1)
    n_levels = stop = 0
    for channel in range(n_channels):
        square, pull, cap = lines[channel, 0], lines[channel, 1], lines[channel, 2]
        start = stop
        while stop < n_splits and forest.feature[splits[order[stop]]] == channel:
            stop += 1
        closes[stop] = cap
        for rank in range(stop - 1, start - 1, -1):
            closes[rank] = min(closes[rank + 1], stops[order[rank]])
        first[channel] = ideal[channel] = n_levels
        n_levels += 1
        opens = 0.0
        for rank in range(start, stop + 1):
            chosen = min(max(pull / square, opens), closes[rank]) if square > 0 else 0.0
            if chosen > 0 and opens <= closes[rank]:
                weight[n_levels] = chosen
                cost[n_levels] = fee + (square * chosen - 2 * pull) * chosen
                if ideal[channel] == first[channel] or cost[n_levels] < cost[ideal[channel]]:
                    ideal[channel] = n_levels
                n_levels += 1
            if rank < stop:
                opens = max(opens, starts[order[rank]])
                forest.threshold[splits[order[rank]]] = n_levels - 0.5
    first[n_channels] = n_levels
    return Levels(forest, first, ideal, cost[:n_levels], weight[:n_levels])


def point_levels(problem: Problem, lower: Floats, upper: Floats) -> tuple[Levels, Ints, Floats]:
    """Return levels in which each point moves on its own inside a box.

    This relaxes the problem for any number of prototypes, so it gives a lower bound. Also return
    each group's point, and the change at which each level begins.
    """
    forest = restrict(problem.forest, lower, upper)
    splits = np.flatnonzero(forest.feature != LEAF)
    # Complex numbers sort by point and then by cut, many times faster than rows do.
    pairs, pair_of = np.unique(
        forest.feature[splits] + 1j * forest.threshold[splits], return_inverse=True
    )
    points, group_of, counts = np.unique(
        pairs.real.astype(np.int64), return_inverse=True, return_counts=True
    )
    first = np.concatenate([[0], np.cumsum(counts + 1)])
    below = np.arange(len(pairs)) + group_of
    beyond = pairs.imag - problem.x[points[group_of]]
    distance = np.zeros(first[-1])
    distance[np.where(beyond < 0, below, below + 1)] = np.abs(beyond)
    home = first[:-1] + np.bincount(group_of[beyond < 0], minlength=len(points))
    forest.feature[splits], forest.threshold[splits] = group_of[pair_of], below[pair_of] + 0.5
    cost = np.repeat(problem.weight[points], counts + 1) * distance**2
    edges = np.full(first[-1], -np.inf)
    edges[below + 1] = beyond
    return Levels(forest, first, home, cost, distance), points, edges


@subroutine
def cheapest_level(cost: Floats, ideal: int, low: int, high: int) -> int:
    """Return a group's cheapest level from `low` to `high`."""
    nearest = min(max(ideal, low), high)
    return low if cost[low] <= cost[nearest] else nearest
