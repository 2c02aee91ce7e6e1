"""The cheapest feasible choice of one interval in each group, by branch and bound.

A node is a range of intervals for each group, and its *corner* is the cheapest interval of each.
If a margin falls short there by ``d``, each better leaf's gain is credited to the moves that the
leaf needs. That bounds the margin by a sum over groups, which leaves a multiple-choice knapsack:

    minimise  sum_g extra cost[g]   such that   sum_g credit[g] >= d

For any price ``u >= 0``, ``u * d - sum_g max(u * credit[g] - extra cost[g])`` bounds its optimum
(Lagrangian relaxation), and the moves that attain it say where to branch. Under a limit on the
groups that move, only that many of the largest terms count. The search is exact.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.models.compiled.forest import LEAF, Forest, forest_scores
from tscf.utils.jit import kernel, subroutine

# Sums of leaf values are exact to far less than this.
GAIN_TOLERANCE = 1e-11
# Bisections of the price at each node. More tighten the bound a little, and slow every node.
N_PRICE_STEPS = 9


class Intervals(NamedTuple):
    """A choice of one interval in each group, such that no score of `forest` is negative."""

    forest: Forest  # tests groups, not points, half-way between two interval numbers
    first: Ints  # group g has the intervals from first[g] up to first[g + 1]
    ideal: Ints  # the cheapest interval of each group after its first; costs rise on both sides
    cost: Floats  # what each interval adds to the cost
    weight: Floats  # the weight at which it does so
    max_moved: int  # the most groups that may leave their first interval; twice all, for no limit


class _Node(NamedTuple):
    """The ranges of the node in hand, and scratch space for bounding it."""

    low: Ints
    high: Ints
    corner: Ints
    credit: Floats  # by interval: the gain credited to moving at least this far from the corner
    pending: Ints  # the walk's stack: node, depth, group, low, high
    pending_cost: Floats
    trail: Ints  # by depth: the group narrowed, and its range before
    credited: Ints  # this tree's credits: group and interval
    amounts: Floats
    options: Floats  # by interval: the credit summed from the corner
    chosen: Ints
    profits: Floats
    optional: Floats  # the profits of the groups that have not moved


@kernel
def branch_and_bound(
    intervals: Intervals, limit: float, max_work: int
) -> tuple[float, Ints, float, int]:
    """Search below `limit`. Return the best cost and choice, a bound, and the work done.

    The cost is infinite if none was found. No feasible choice costs less than the least of the
    cost, the bound and the limit. Work is counted in tree nodes and intervals visited.
    """
    n_groups, n_intervals = len(intervals.ideal), len(intervals.cost)
    size = len(intervals.forest.feature) + 2
    node = _Node(
        intervals.first[:n_groups].copy(),
        intervals.first[1:].copy(),
        np.empty(n_groups, np.int64),
        np.zeros(n_intervals),
        np.empty((size, 5), np.int64),
        np.empty(size),
        np.empty((size, 3), np.int64),
        np.empty((max(size, n_intervals), 2), np.int64),
        np.empty(size),
        np.empty(n_intervals),
        np.empty(n_groups, np.int64),
        np.empty(n_groups),
        np.empty(n_groups),
    )
    # `node.high` is `high`, less what the limit on moved groups rules out.
    low, high, corner, first = node.low, node.high.copy(), node.corner, intervals.first
    for group in range(n_groups):
        high[group] -= 1
    # Each depth keeps its branching group, that group's range before, and the sibling's range.
    path, path_bound = np.empty((n_intervals + 1, 5), np.int64), np.empty(n_intervals + 1)
    at_corner = np.empty((1, n_groups))
    best, best_cost = np.zeros(n_groups, np.int64), np.inf
    depth, work, bound = 0, 0, -np.inf
    while True:
        cost, room, n_moved, optional = 0.0, intervals.max_moved, 0, -1
        for group in range(n_groups):
            room -= low[group] > first[group]
        for group in range(n_groups):
            node.high[group] = high[group] if room or low[group] > first[group] else first[group]
            corner[group] = at_corner[0, group] = cheapest_interval(
                intervals.cost, intervals.ideal[group], low[group], node.high[group]
            )
            cost += intervals.cost[corner[group]]
            n_moved += corner[group] > first[group]
            optional = group if corner[group] > low[group] == first[group] else optional
        group = -1
        if cost < limit and n_moved > intervals.max_moved:  # Along a warping path, moving can pay.
            group, split = optional, first[optional] + 1
        elif cost < limit:
            margins = forest_scores(intervals.forest, at_corner)[0]
            column = 0
            for other in range(len(margins)):
                column = other if margins[other] < margins[column] else column
            if margins[column] >= 0:
                best, best_cost, limit = corner.copy(), cost, cost
            else:
                deficit = -margins[column] - GAIN_TOLERANCE
                most, visited = _credit_leaves(intervals, node, column, limit - cost)
                work += visited + n_intervals // 4 + n_groups
                needed = _knapsack(intervals, node, deficit, limit - cost, room)
                bound = max(bound, cost + needed)
                if most >= deficit and most > 0 and bound < limit:
                    group, split = _choose_branch(node.options, corner, node.chosen, low, node.high)
        if group >= 0:
            path[depth, 0], path[depth, 1], path[depth, 2] = group, low[group], high[group]
            path_bound[depth] = bound
            # The side away from the corner goes first, because that is where it is feasible.
            if split > corner[group]:
                path[depth, 3], path[depth, 4], low[group] = low[group], split - 1, split
            else:
                path[depth, 3], path[depth, 4], high[group] = split, high[group], split - 1
            depth += 1
        else:
            while depth and path[depth - 1, 3] < 0:
                depth -= 1
                low[path[depth, 0]], high[path[depth, 0]] = path[depth, 1], path[depth, 2]
            if depth == 0:
                return best_cost, best, np.inf, work
            last = path[depth - 1]
            low[last[0]], high[last[0]] = last[3], last[4]
            last[3], bound = -1, path_bound[depth - 1]
        if work >= max_work:
            for above in range(depth):
                bound = min(bound, path_bound[above]) if path[above, 3] >= 0 else bound
            return best_cost, best, bound, work


@subroutine
def _credit_leaves(
    intervals: Intervals, node: _Node, column: int, slack: float
) -> tuple[float, int]:
    """Fill `node.credit`. Return the sum of each tree's best gain, and the nodes visited."""
    forest, cost, ideal = intervals.forest, intervals.cost, intervals.ideal
    low, high, corner, pending, trail = node.low, node.high, node.corner, node.pending, node.trail
    credited, amounts, needs, shares = node.credited, node.amounts, node.chosen, node.profits
    most, visited = 0.0, 0
    for root in forest.roots:
        at, depth, spent = root, 0, 0.0
        n_pending = n_credited = 0
        base, best_gain = np.nan, 0.0
        while True:
            # Follow the cheapest intervals down, and leave each affordable other side for later.
            while forest.feature[at] != LEAF:
                visited += 1
                group, split = forest.feature[at], int(forest.threshold[at] + 0.5)
                start, stop = low[group], high[group]
                if start >= split or stop < split:
                    at = forest.children[at, int(start >= split)]
                    continue
                here = cheapest_interval(cost, ideal[group], start, stop)
                side = int(here >= split)
                far_low, far_high = (start, split - 1) if side else (split, stop)
                there = cheapest_interval(cost, ideal[group], far_low, far_high)
                if spent + cost[there] - cost[here] < slack:
                    entry = pending[n_pending]
                    entry[0], entry[1], entry[2] = forest.children[at, 1 - side], depth, group
                    entry[3], entry[4] = far_low, far_high
                    node.pending_cost[n_pending] = spent + cost[there] - cost[here]
                    n_pending += 1
                trail[depth, 0], trail[depth, 1], trail[depth, 2] = group, start, stop
                depth += 1
                low[group], high[group] = (split, stop) if side else (start, split - 1)
                at = forest.children[at, side]
            base = forest.value[at, column] if np.isnan(base) else base
            gain = forest.value[at, column] - base
            best_gain = max(best_gain, gain)

            n_needs, total_share = 0, 0.0
            for step in range(depth if gain > 0 else 0):
                group = trail[step, 0]
                if low[group] <= corner[group] <= high[group]:
                    continue
                repeated = False
                for need in range(n_needs):
                    repeated |= needs[need] == group
                if repeated:
                    continue
                interval = low[group] if low[group] > corner[group] else high[group]
                for earlier in range(n_credited):
                    if credited[earlier, 0] == group and _between(
                        credited[earlier, 1], corner[group], interval
                    ):
                        gain -= amounts[earlier]
                # Dear moves take the credit, so that cheap ones do not look better than they are.
                share = max(cost[interval] - cost[corner[group]], 1e-9 * slack)
                needs[n_needs], shares[n_needs] = group, share
                n_needs, total_share = n_needs + 1, total_share + share
            for need in range(n_needs if gain > 0 else 0):
                group, amount = needs[need], gain * shares[need] / total_share
                interval = low[group] if low[group] > corner[group] else high[group]
                node.credit[interval] += amount
                moved = amount
                for earlier in range(n_credited):
                    # Credit that comes sooner now need not come again further out.
                    further = credited[earlier, 1]
                    if (
                        credited[earlier, 0] == group
                        and further != interval
                        and _between(interval, corner[group], further)
                    ):
                        taken = min(moved, amounts[earlier])
                        amounts[earlier], moved = amounts[earlier] - taken, moved - taken
                        node.credit[further] -= taken
                if n_credited < len(amounts):
                    credited[n_credited, 0], credited[n_credited, 1] = group, interval
                    amounts[n_credited] = amount
                    n_credited += 1
                visited += n_credited // 2

            while depth > (pending[n_pending - 1, 1] if n_pending else 0):
                depth -= 1
                low[trail[depth, 0]], high[trail[depth, 0]] = trail[depth, 1], trail[depth, 2]
            if n_pending == 0:
                break
            n_pending -= 1
            entry = pending[n_pending]
            at, group, spent = entry[0], entry[2], node.pending_cost[n_pending]
            trail[depth, 0], trail[depth, 1], trail[depth, 2] = group, low[group], high[group]
            depth += 1
            low[group], high[group] = entry[3], entry[4]
        most += best_gain
    return most, visited


@subroutine
def _between(interval: int, corner: int, farthest: int) -> bool:
    """Tell whether an interval lies on the way from the corner to `farthest`."""
    return corner < interval <= farthest or farthest <= interval < corner


@subroutine
def _knapsack(intervals: Intervals, node: _Node, deficit: float, slack: float, room: int) -> float:
    """Return a bound on what it costs to collect `deficit` of credit, and clear the credit.

    `node.chosen` is left with intervals that collect it, and `node.options` with their credit.
    """
    cost, corner, chosen, profits = intervals.cost, node.corner, node.chosen, node.profits
    n_groups = len(corner)
    moves, n_moves = node.credited, 0
    for group in range(n_groups):
        node.options[corner[group]] = 0.0
        for step, stop in ((1, node.high[group]), (-1, node.low[group])):
            gained = 0.0
            for interval in range(corner[group] + step, stop + step, step):
                credit, node.credit[interval] = node.credit[interval], 0.0
                gained += credit
                node.options[interval] = gained
                # An interval without credit of its own can still be the cheapest way to collect it.
                if credit > 0 or (gained > 0 and cost[interval] < cost[interval - step]):
                    moves[n_moves, 0], moves[n_moves, 1] = group, interval
                    n_moves += 1
    # Any price of credit gives a bound (Lagrangian duality); bisect on the price's logarithm.
    fair = slack / max(deficit, GAIN_TOLERANCE)
    cheap, dear, price, bound = fair * 2.0**-6, fair * 2.0**10, fair * 2.0**30, 0.0
    for trial in range(N_PRICE_STEPS + 2):
        for group in range(n_groups):
            chosen[group], profits[group] = corner[group], 0.0
        for move in range(n_moves):
            group, interval = moves[move, 0], moves[move, 1]
            profit = price * node.options[interval] - (cost[interval] - cost[corner[group]])
            if profit > profits[group]:
                chosen[group], profits[group] = interval, profit
        if room < n_groups:
            for group in range(n_groups):
                node.optional[group] = profits[group] * (corner[group] == intervals.first[group])
            keep_largest(node.optional, room)
            for group in range(n_groups):
                if corner[group] == intervals.first[group] and not node.optional[group]:
                    chosen[group], profits[group] = corner[group], 0.0
        value, collected = price * deficit, 0.0
        for group in range(n_groups):
            value -= profits[group]
            collected += node.options[chosen[group]]
        bound = max(bound, value - 1e-12 * price * deficit)
        if bound >= slack:
            break
        if trial:
            cheap, dear = (cheap, price) if collected >= deficit else (price, dear)
        price = dear if trial == N_PRICE_STEPS else np.sqrt(cheap) * np.sqrt(dear)
    return bound


@subroutine
def _choose_branch(
    options: Floats, corner: Ints, chosen: Ints, low: Ints, high: Ints
) -> tuple[int, int]:
    """Return a group, and the first interval of the upper part of its range."""
    best, best_interval, best_rank = -1, 0, -1
    for group in range(len(corner)):
        interval, rank = chosen[group], 1
        if interval == corner[group]:  # The relaxation left it alone, so it is a last resort.
            is_up = options[high[group]] >= options[low[group]]
            interval, rank = high[group] if is_up else low[group], 0
        is_better = rank > best_rank or (
            rank == best_rank and options[interval] > options[best_interval]
        )
        if options[interval] > 0 and is_better:
            best, best_interval, best_rank = group, interval, rank
    if best < 0:
        return best, 0
    step = 1 if best_interval > corner[best] else -1
    interval = corner[best] + step
    while options[interval] < 0.5 * options[best_interval]:
        interval += step
    return best, interval if step > 0 else interval + 1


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
