"""The cheapest win on the straight line from x to one end point.

Along ``x + a * (end - x)`` a forest is piecewise constant. Each tree is walked once, each change
of leaf becomes an event, and the sorted events give the score in every cell of the line.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import none_negative
from tscf.explainers.prototype.problem import Problem
from tscf.models.trees.forest import LEAF, Forest
from tscf.utils.jit import kernel, subroutine


class Scratch(NamedTuple):
    """Arrays that `sweep` reuses from call to call."""

    stops: Floats  # where the old leaf ends
    starts: Floats  # where the new leaf begins
    leaves: Ints  # (events, 2): the old leaf and the new
    nodes: Ints
    spans: Floats
    leads: Floats  # (3, rivals): at x, the best in this tree, the best in all trees


@subroutine
def make_scratch(forest: Forest) -> Scratch:
    """Return scratch space that fits `forest`."""
    size = len(forest.feature) + 1
    return Scratch(
        np.empty(size),
        np.empty(size),
        np.empty((size, 2), np.int64),
        np.empty(size, np.int64),
        np.empty((size, 2)),
        np.empty((3, len(forest.bias))),
    )


@subroutine
def crossing(
    start: float, end: float, cut: float, clearance: float, cap: float
) -> tuple[float, float]:
    """Return the last weight safely before a cut that the line crosses, and the first after it."""
    step = end - start
    margin = clearance if step > 0 else -clearance
    # The line's ends are exact, so they count as safe: a zero may lie 1e-35 from a cut.
    last = cap if (start + cap * step > cut) != (start > cut) else 1.0
    return max((cut - margin - start) / step, 0.0), min((cut + margin - start) / step, last)


@subroutine
def line_cost(problem: Problem, end: Floats, first: int, stop: int) -> tuple[float, float, float]:
    """Return ``(square, pull, cap)`` for the points from `first` to `stop`.

    Weight ``a`` adds ``square * a**2 - 2 * pull * a`` to the cost, and is allowed up to `cap`.
    """
    square, pull, cap = 0.0, 0.0, 1.0
    for point in range(first, stop):
        step = end[point] - problem.x[point]
        square += problem.weight[point] * step * step
        pull += problem.weight[point] * step * problem.anchor[point]
        if end[point] > problem.upper[point]:
            cap = min(cap, (problem.upper[point] - problem.x[point]) / step)
        elif end[point] < problem.lower[point]:
            cap = min(cap, (problem.lower[point] - problem.x[point]) / step)
    return square, pull, cap


@kernel
def resting_cost(problem: Problem) -> float:
    """Return the cost of x itself, which is zero except along a warping path."""
    cost = problem.offset
    for point in range(len(problem.x)):
        cost += problem.weight[point] * problem.anchor[point] ** 2
    return cost


@subroutine
def affordable(square: float, pull: float, budget: float) -> float:
    """Return the largest weight that adds no more than `budget`; negative if there is none."""
    discriminant = pull * pull + square * budget
    return (pull + np.sqrt(discriminant)) / square if square > 0 and discriminant >= 0 else -1.0


@subroutine
def sweep(problem: Problem, end: Floats, budget: float, scratch: Scratch) -> tuple[float, float]:
    """Return the cheapest winning weight and what it adds to the cost, fees aside.

    The addition is infinite unless it is below `budget`.
    """
    square, pull, cap = line_cost(problem, end, 0, len(end))
    low, high = 0.0, min(cap, affordable(square, pull, budget))
    for rival in range(len(problem.shortfall)):
        slope = 0.0
        for point in range(len(end)):
            slope += problem.slopes[rival, point] * (end[point] - problem.x[point])
        if slope > 0:
            low = max(low, problem.shortfall[rival] / slope)
        elif problem.shortfall[rival] > 0:
            return 0.0, np.inf
        elif slope < 0:
            high = min(high, problem.shortfall[rival] / slope)
    if not low <= high:
        return 0.0, np.inf
    n_events, high = _collect_events(problem, end, high, scratch)
    if not none_negative(scratch.leads[2]):
        return 0.0, np.inf

    order = np.argsort(scratch.starts[:n_events])
    # A cell ends where the first of the later events begins to act.
    closes = scratch.spans
    closes[n_events, 0] = high
    for rank in range(n_events - 1, -1, -1):
        closes[rank, 0] = min(closes[rank + 1, 0], scratch.stops[order[rank]])
    leads, value = scratch.leads[0], problem.forest.value
    ideal, best_weight, best = pull / square, 0.0, budget
    for rank in range(n_events + 1):
        if low <= closes[rank, 0] and none_negative(leads):
            weight = min(max(ideal, low), closes[rank, 0])
            added = (square * weight - 2 * pull) * weight
            if added < best:
                best_weight, best = weight, added
            if weight >= ideal:
                break
        if rank < n_events:
            event = order[rank]
            low = max(low, scratch.starts[event])
            old, new = scratch.leaves[event, 0], scratch.leaves[event, 1]
            for rival in range(len(leads)):
                leads[rival] += value[new, rival] - value[old, rival]
    return best_weight, best if best < budget else np.inf


@subroutine
def _collect_events(
    problem: Problem, end: Floats, high: float, scratch: Scratch
) -> tuple[int, float]:
    """Fill `scratch` for weights up to `high`. Return the event count and the last safe weight."""
    forest, x, leads = problem.forest, problem.x, scratch.leads
    for rival in range(len(forest.bias)):
        leads[0, rival] = leads[2, rival] = forest.bias[rival]
    n_events = 0
    for root in forest.roots:
        scratch.nodes[0], scratch.spans[0, 0], scratch.spans[0, 1] = root, 0.0, high
        n_pending, previous, previous_stop = 1, LEAF, 0.0
        while n_pending:
            n_pending -= 1
            node = scratch.nodes[n_pending]
            start, stop = scratch.spans[n_pending, 0], scratch.spans[n_pending, 1]
            while forest.feature[node] != LEAF and start <= stop:
                point, cut = forest.feature[node], forest.threshold[node]
                side = int(x[point] > cut)
                if side != int(end[point] > cut):
                    before, after = crossing(
                        x[point], end[point], cut, problem.clearance[point], high
                    )
                    if after <= stop:
                        scratch.nodes[n_pending] = forest.children[node, 1 - side]
                        scratch.spans[n_pending, 0] = max(start, after)
                        scratch.spans[n_pending, 1] = stop
                        n_pending += 1
                    stop = min(stop, before)
                node = forest.children[node, side]
            if start > stop:
                continue
            for rival in range(len(forest.bias)):
                value = forest.value[node, rival]
                if previous == LEAF:
                    leads[0, rival] += value
                leads[1, rival] = value if previous == LEAF else max(leads[1, rival], value)
            if previous != LEAF:
                scratch.stops[n_events], scratch.starts[n_events] = previous_stop, start
                scratch.leaves[n_events, 0], scratch.leaves[n_events, 1] = previous, node
                n_events += 1
            previous, previous_stop = node, stop
        high = min(high, previous_stop)
        for rival in range(len(forest.bias)):
            leads[2, rival] += leads[1, rival]
    return n_events, high
