"""Branch and bound over levels.

A node is a range of levels for each group, and its *corner* is the cheapest level of each. If the
corner loses, each better leaf's gain is credited to the moves that the leaf needs. That bounds the
score by a sum over groups, and a knapsack relaxation then bounds the cost of winning.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.search.levels import Levels, cheapest_level
from tscf.models.trees.forest import LEAF, forest_scores
from tscf.utils.jit import kernel, subroutine

# Sums of leaf values are exact to far less than this.
GAIN_TOLERANCE = 1e-11
N_PRICE_STEPS = 9


class _Node(NamedTuple):
    """The ranges of the node in hand, and scratch space for bounding it."""

    low: Ints
    high: Ints
    corner: Ints
    credit: Floats  # by level: the gain credited to moving at least this far from the corner
    pending: Ints  # the walk's stack: node, depth, group, low, high
    pending_cost: Floats
    trail: Ints  # by depth: the group narrowed, and its range before
    credited: Ints  # this tree's credits: group and level
    amounts: Floats
    options: Floats  # by level: the credit summed from the corner
    chosen: Ints
    profits: Floats


class Verdict(NamedTuple):
    """What `branch_and_bound` found and proved."""

    cost: float  # infinite unless a win below the limit was found
    chosen: Ints
    bound: float  # no win costs less than the least of this, `cost` and the limit
    work: int


@kernel
def branch_and_bound(levels: Levels, limit: float, max_work: int) -> Verdict:
    """Search for the cheapest win below `limit`.

    Work is counted in tree nodes and levels visited.
    """
    n_groups, n_levels, size = len(levels.ideal), len(levels.cost), len(levels.forest.feature) + 2
    node = _Node(
        levels.first[:n_groups].copy(),
        levels.first[1:] - 1,
        np.empty(n_groups, np.int64),
        np.zeros(n_levels),
        np.empty((size, 5), np.int64),
        np.empty(size),
        np.empty((size, 3), np.int64),
        np.empty((size, 2), np.int64),
        np.empty(size),
        np.empty(n_levels),
        np.empty(n_groups, np.int64),
        np.empty(n_groups),
    )
    low, high, corner = node.low, node.high, node.corner
    # Each depth keeps its branching group, that group's range before, and the sibling's range.
    path, path_bound = np.empty((n_levels + 1, 5), np.int64), np.empty(n_levels + 1)
    at_corner = np.empty((1, n_groups))
    best, best_cost = np.zeros(n_groups, np.int64), np.inf
    depth, work, bound = 0, 0, -np.inf
    while True:
        cost = 0.0
        for group in range(n_groups):
            corner[group] = cheapest_level(
                levels.cost, levels.ideal[group], low[group], high[group]
            )
            at_corner[0, group] = corner[group]
            cost += levels.cost[corner[group]]
        group = -1
        if cost < limit:
            leads = forest_scores(levels.forest, at_corner)[0]
            rival = 0
            for other in range(len(leads)):
                rival = other if leads[other] < leads[rival] else rival
            if leads[rival] >= 0:
                best, best_cost, limit = corner.copy(), cost, cost
            else:
                deficit = -leads[rival] - GAIN_TOLERANCE
                most, visited = _credit_leaves(levels, node, rival, limit - cost)
                work += visited + n_levels // 4 + n_groups
                needed = _knapsack(levels, node, deficit, limit - cost)
                bound = max(bound, cost + needed)
                if most >= deficit and most > 0 and bound < limit:
                    group, split = _choose_branch(node)
        if group >= 0:
            path[depth, 0], path[depth, 1], path[depth, 2] = group, low[group], high[group]
            path_bound[depth] = bound
            # The side away from the corner goes first, because that is where wins are.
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
                return Verdict(best_cost, best, np.inf, work)
            last = path[depth - 1]
            low[last[0]], high[last[0]], last[3], bound = (
                last[3],
                last[4],
                -1,
                path_bound[depth - 1],
            )
        if work >= max_work:
            for above in range(depth):
                bound = min(bound, path_bound[above]) if path[above, 3] >= 0 else bound
            return Verdict(best_cost, best, bound, work)


@subroutine
def _credit_leaves(levels: Levels, node: _Node, rival: int, slack: float) -> tuple[float, int]:
    """Fill `node.credit`. Return the sum of each tree's best gain, and the nodes visited."""
    forest, cost, ideal = levels.forest, levels.cost, levels.ideal
    low, high, corner, pending, trail = node.low, node.high, node.corner, node.pending, node.trail
    credited, amounts, needs, shares = node.credited, node.amounts, node.chosen, node.profits
    most, visited = 0.0, 0
    for root in forest.roots:
        at, depth, spent = root, 0, 0.0
        n_pending = n_credited = 0
        base, best_gain = np.nan, 0.0
        while True:
            # Follow the cheapest levels down, and leave each affordable other side for later.
            while forest.feature[at] != LEAF:
                visited += 1
                group, split = forest.feature[at], int(forest.threshold[at] + 0.5)
                start, stop = low[group], high[group]
                if start >= split or stop < split:
                    at = forest.children[at, int(start >= split)]
                    continue
                here = cheapest_level(cost, ideal[group], start, stop)
                side = int(here >= split)
                far_low, far_high = (start, split - 1) if side else (split, stop)
                there = cheapest_level(cost, ideal[group], far_low, far_high)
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
            base = forest.value[at, rival] if np.isnan(base) else base
            gain = forest.value[at, rival] - base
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
                level = low[group] if low[group] > corner[group] else high[group]
                for earlier in range(n_credited):
                    if credited[earlier, 0] == group and _between(
                        credited[earlier, 1], corner[group], level
                    ):
                        gain -= amounts[earlier]
                # Dear moves take the credit, so that cheap ones do not look better than they are.
                share = max(cost[level] - cost[corner[group]], 1e-9 * slack)
                needs[n_needs], shares[n_needs] = group, share
                n_needs, total_share = n_needs + 1, total_share + share
            for need in range(n_needs if gain > 0 else 0):
                group, amount = needs[need], gain * shares[need] / total_share
                level = low[group] if low[group] > corner[group] else high[group]
                node.credit[level] += amount
                moved = amount
                for earlier in range(n_credited):
                    # Credit that comes sooner now need not come again further out.
                    further = credited[earlier, 1]
                    if (
                        credited[earlier, 0] == group
                        and further != level
                        and _between(level, corner[group], further)
                    ):
                        taken = min(moved, amounts[earlier])
                        amounts[earlier], moved = amounts[earlier] - taken, moved - taken
                        node.credit[further] -= taken
                if n_credited < len(amounts):
                    credited[n_credited, 0], credited[n_credited, 1] = group, level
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
def _between(level: int, corner: int, farthest: int) -> bool:
    return corner < level <= farthest or farthest <= level < corner


@subroutine
def _knapsack(levels: Levels, node: _Node, deficit: float, slack: float) -> float:
    """Return a bound on what it costs to collect `deficit` of credit, and clear the credit.

    `node.chosen` is left with levels that collect it, and `node.options` with their credit.
    """
    cost, corner, chosen, profits = levels.cost, node.corner, node.chosen, node.profits
    n_groups = len(corner)
    moves, n_moves = node.credited, 0
    for group in range(n_groups):
        node.options[corner[group]] = 0.0
        for step, stop in ((1, node.high[group]), (-1, node.low[group])):
            gained = 0.0
            for level in range(corner[group] + step, stop + step, step):
                credit, node.credit[level] = node.credit[level], 0.0
                gained += credit
                node.options[level] = gained
                # A level without credit of its own can still be the cheapest way to collect it.
                if credit > 0 or (gained > 0 and cost[level] < cost[level - step]):
                    if n_moves == len(moves):
                        moves = np.concatenate((moves, moves))
                    moves[n_moves, 0], moves[n_moves, 1] = group, level
                    n_moves += 1
    # Any price of credit gives a bound (Lagrangian duality); bisect on the price's logarithm.
    fair = slack / max(deficit, GAIN_TOLERANCE)
    cheap, dear, price, bound = fair * 2.0**-6, fair * 2.0**10, fair * 2.0**30, 0.0
    for trial in range(N_PRICE_STEPS + 2):
        for group in range(n_groups):
            chosen[group], profits[group] = corner[group], 0.0
        for move in range(n_moves):
            group, level = moves[move, 0], moves[move, 1]
            profit = price * node.options[level] - (cost[level] - cost[corner[group]])
            if profit > profits[group]:
                chosen[group], profits[group] = level, profit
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
def _choose_branch(node: _Node) -> tuple[int, int]:
    """Return a group, and the first level of the upper part of its range."""
    options, corner = node.options, node.corner
    best, best_level, best_rank = -1, 0, (-1, 0.0)
    for group in range(len(corner)):
        level, rank = node.chosen[group], 1
        if level == corner[group]:  # The relaxation left it alone, so it is a last resort.
            ends = node.low[group], node.high[group]
            level, rank = ends[int(options[ends[1]] >= options[ends[0]])], 0
        if options[level] > 0 and (rank, options[level]) > best_rank:
            best, best_level, best_rank = group, level, (rank, options[level])
    if best < 0:
        return best, 0
    step = 1 if best_level > corner[best] else -1
    level = corner[best] + step
    while options[level] < 0.5 * options[best_level]:
        level += step
    return best, level if step > 0 else level + 1
