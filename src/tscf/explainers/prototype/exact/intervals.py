"""A forest as a function of a few ordered choices.

With a fixed direction for each channel, every split is a threshold on one channel's weight:

    x[p] + a * step[p] > threshold   <=>   a > (threshold - x[p]) / step[p]   (step[p] > 0)

The *intervals* between those thresholds are all that the trees can tell apart, and each is worth
its cheapest weight. They are numbered through all channels, and a channel's first is weight zero.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import restrict
from tscf.explainers.prototype.exact.sweep import affordable, crossing, line_cost, sort_into
from tscf.explainers.prototype.problem import Problem
from tscf.models.compiled.forest import LEAF, Forest
from tscf.utils.jit import kernel, subroutine


class Intervals(NamedTuple):
    """Choose one interval in each group, so that no score of `forest` is negative."""

    forest: Forest  # tests groups, not points, half-way between two interval numbers
    first: Ints  # group g has the intervals from first[g] up to first[g + 1]
    ideal: Ints  # the cheapest interval of each group after its first; costs rise on both sides
    cost: Floats  # what each interval adds to the cost
    weight: Floats  # the weight at which it does so
    max_moved: int  # the most groups that may leave their first interval; twice all, for no limit


@kernel
def channel_intervals(problem: Problem, end: Floats, budget: float) -> Intervals:
    """Return the intervals from x toward `end` that can be part of a change cheaper than `budget`.

    Each interval but a channel's first includes the channel penalty in its cost.
    """
    x, n_channels, penalty = problem.x, problem.n_channels, problem.channel_penalty
    length = len(x) // n_channels
    lines = np.empty((n_channels, 3))
    for channel in range(n_channels):
        square, linear, cap = line_cost(problem, end, channel * length, (channel + 1) * length)
        lines[channel, 0], lines[channel, 1], lines[channel, 2] = square, linear, cap
        if linear > 0:  # Along a warping path a channel can give cost back.
            budget += linear * linear / square
    lower, upper = x.copy(), x.copy()
    for channel in range(n_channels):
        cap = min(
            lines[channel, 2], affordable(lines[channel, 0], lines[channel, 1], budget - penalty)
        )
        lines[channel, 2] = cap = max(cap, 0.0)
        for point in range(channel * length, (channel + 1) * length):
            reached = end[point] if cap == 1 else x[point] + cap * (end[point] - x[point])
            lower[point], upper[point] = min(x[point], reached), max(x[point], reached)
    forest = restrict(problem.forest, lower, upper)

    size, first = len(forest.feature) // 2 + 1, np.zeros(n_channels + 1, np.int64)
    splits, stops, starts = np.empty(size, np.int64), np.empty(size), np.empty(size)
    n_splits = 0
    for node in range(len(forest.feature)):
        point, threshold = forest.feature[node], forest.threshold[node]
        if point == LEAF:
            continue
        stops[n_splits], starts[n_splits] = crossing(
            x[point], end[point], threshold, problem.clearance
        )
        splits[n_splits], forest.feature[node] = node, point // length
        first[point // length + 1] += 1
        n_splits += 1
        if x[point] > threshold:
            children = forest.children[node]
            children[0], children[1] = children[1], children[0]
    # By weight, and then by channel with a counting sort.
    order, by_weight = np.empty(n_splits, np.int64), np.empty(n_splits, np.int64)
    sort_into(by_weight, starts)
    for channel in range(n_channels):
        first[channel + 1] += first[channel]
    for split in by_weight:
        channel = forest.feature[splits[split]]
        order[first[channel]] = split
        first[channel] += 1

    ideal = np.empty(n_channels, np.int64)
    cost, weight = np.zeros(n_splits + 2 * n_channels), np.zeros(n_splits + 2 * n_channels)
    closes = np.empty(n_splits + 1)
    n_intervals = stop = 0
    for channel in range(n_channels):
        square, linear, cap = lines[channel, 0], lines[channel, 1], lines[channel, 2]
        start, stop = stop, first[channel]
        closes[stop] = cap
        for rank in range(stop - 1, start - 1, -1):
            closes[rank] = min(closes[rank + 1], stops[order[rank]])
        first[channel] = ideal[channel] = n_intervals
        n_intervals += 1
        opens = 0.0
        for rank in range(start, stop + 1):
            chosen = min(max(linear / square, opens), closes[rank]) if square > 0 else 0.0
            if chosen > 0 and opens <= closes[rank]:
                weight[n_intervals] = chosen
                cost[n_intervals] = penalty + (square * chosen - 2 * linear) * chosen
                if ideal[channel] == first[channel] or cost[n_intervals] < cost[ideal[channel]]:
                    ideal[channel] = n_intervals
                n_intervals += 1
            if rank < stop:
                opens = max(opens, starts[order[rank]])
                forest.threshold[splits[order[rank]]] = n_intervals - 0.5
    first[n_channels] = n_intervals
    most = problem.max_channels if problem.max_channels < n_channels else 2 * n_channels
    return Intervals(forest, first, ideal, cost[:n_intervals], weight[:n_intervals], most)


def point_intervals(
    problem: Problem, lower: Floats, upper: Floats
) -> tuple[Intervals, Ints, Floats]:
    """Return intervals in which each point moves on its own inside a box.

    This relaxes the problem for any number of prototypes, so it gives a lower bound. Also return
    each group's point, and the change at which each interval begins.
    """
    forest = restrict(problem.forest, lower, upper)
    splits = np.flatnonzero(forest.feature != LEAF)
    # Complex numbers sort by point and then by threshold, many times faster than rows do.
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
    return Intervals(forest, first, home, cost, distance, 2 * len(first)), points, edges


@subroutine
def cheapest_interval(cost: Floats, ideal: int, low: int, high: int) -> int:
    """Return a group's cheapest interval from `low` to `high`."""
    nearest = min(max(ideal, low), high)
    return low if cost[low] <= cost[nearest] else nearest


@subroutine
def keep_largest(profits: Floats, count: int) -> None:
    """Set all but the `count` largest of some non-negative profits to zero."""
    if count >= len(profits):
        return
    for _ in range(count):  # Those to keep are marked by their sign.
        best = 0
        for index in range(len(profits)):
            best = index if profits[index] > profits[best] else best
        profits[best] = -abs(profits[best])
    for index in range(len(profits)):
        profits[index] = max(-profits[index], 0.0)
