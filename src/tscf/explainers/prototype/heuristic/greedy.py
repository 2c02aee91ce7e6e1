"""Trees on several channels, greedily: a first feasible mix, and which prototypes to combine.

One walk through the trees gives the margins after moving any one channel to any interval. The
move with the highest ``shortfall removed / cost added`` is made, until no shortfall is left; then
moves that save.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.exact.channels import ChannelSearch
from tscf.explainers.prototype.exact.intervals import Intervals, channel_intervals
from tscf.explainers.prototype.problem import Mix, Problem
from tscf.models.compiled.forest import LEAF
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# In tree nodes visited. More tries more prototypes, and leaves less time for the proof.
DESCENT_WORK, PROFIT_WORK = 100_000_000, 20_000_000
# What NumPy's part of one move costs, in those units.
MOVE_WORK = 4_000
# A descent may overspend by this factor; one that goes further rarely saves it back.
OVERSPEND = 1.5
# More assignments find a better one a little more often, and each takes a branch and bound.
N_ASSIGNMENTS = 48


def descend(search: ChannelSearch, deadline: Deadline) -> None:
    """Offer the search a greedy mix along its first assignments."""
    work = 0
    for assignment in search.assignments:
        intervals = search.intervals(assignment, OVERSPEND * abs(search.budget))
        # From x, greedy moves can stall on a plateau; from the far end they only save.
        near, far = intervals.first[:-1].copy(), intervals.first[1:] - 1
        if intervals.max_moved < len(far):
            ranks = np.argsort(np.argsort(single_moves(intervals, near)[1][far]))
            far = np.where(ranks < intervals.max_moved, far, near)
        for chosen in (near, far):
            added, spent = _descend(intervals, chosen, search.budget, deadline)
            search.offer(assignment, intervals.weight[chosen], added)
            work += spent
            if search.best.cost < np.inf:
                break
        if deadline.passed or (work > DESCENT_WORK and search.best.cost < np.inf):
            break


def promising_assignments(problem: Problem, best: Mix, deadline: Deadline) -> Ints:
    """Return assignments of `max_prototypes` prototypes, each to the channels that it helps most.

    A channel's profit under a prototype is the most that it earns alone, if shortfall has the
    price at which removing it all would be worth twice the best cost.
    """
    limit, n_channels = min(best.cost, problem.highest_cost()), problem.n_channels
    free, earned = problem._replace(channel_penalty=0.0), []
    rays = problem.nearest_first()[
        : PROFIT_WORK // (len(problem.forest.feature) + len(problem.x)) + 2
    ]
    for ray in rays:
        intervals = channel_intervals(free, problem.prototypes[ray], limit)
        shortfall, after, _ = single_moves(intervals, intervals.first[:-1])
        profit = 2 * limit * (1 - after / (shortfall or 1.0)) - intervals.cost
        earned.append(np.maximum.reduceat(profit, intervals.first[:-1]))
        if deadline.passed:
            break
    # With a penalty, only as many channels count as the best mix pays for.
    n_paid = int(min(limit / (problem.channel_penalty or limit / n_channels), problem.max_channels))
    profits, assignments = np.array(earned), []
    for seed in np.argsort(-np.sort(profits)[:, -n_paid:].sum(axis=1))[:N_ASSIGNMENTS]:
        members = [seed]
        while len(members) < min(problem.max_prototypes, n_channels):
            joint = np.maximum(profits, profits[members].max(axis=0))
            members.append(np.sort(joint)[:, -n_paid:].sum(axis=1).argmax())
            if members[-1] in members[:-1]:
                break
        assignments.append(tuple(rays[np.array(members)[profits[members].argmax(axis=0)]]))
        if deadline.passed:
            break
    return np.array(list(dict.fromkeys(assignments)))


def _descend(
    intervals: Intervals, chosen: Ints, budget: float, deadline: Deadline
) -> tuple[float, int]:
    """Move `chosen`, in place. Return its cost, which is infinite unless feasible, and the work."""
    cost, work = intervals.cost, 0
    group_of = np.repeat(np.arange(len(chosen)), np.diff(intervals.first))
    for _ in range(10 * len(chosen) + 50):
        shortfall, after, visited = single_moves(intervals, chosen)
        total, work = cost[chosen].sum(), work + visited + MOVE_WORK
        extra, gain = cost - cost[chosen][group_of], shortfall - after
        rate = np.divide(extra, gain, out=np.full(len(cost), np.inf), where=gain > 1e-12)
        rate = np.where((extra < 0) & (gain >= 0), extra, rate)
        if np.count_nonzero(is_moved := chosen > intervals.first[:-1]) == intervals.max_moved:
            rate[~is_moved[group_of]] = np.inf
        is_too_dear = shortfall > 0 and total > budget + (OVERSPEND - 1) * abs(budget)
        if rate.min() == np.inf or is_too_dear or (shortfall == 0 and deadline.passed):
            return total if shortfall == 0 else np.inf, work
        chosen[group_of[rate.argmin()]] = rate.argmin()
    return np.inf, work


@kernel
def single_moves(intervals: Intervals, chosen: Ints) -> tuple[float, Floats, int]:
    """Return the shortfall at `chosen`, that after moving one group to each interval, and the work.

    The shortfall is the sum of the margins' negative parts.
    """
    forest, first = intervals.forest, intervals.first
    margins, pending = forest.bias.copy(), np.empty((len(forest.feature) + 1, 4), np.int64)
    table, visited = np.zeros((len(intervals.cost) + 1, len(margins))), 0
    for root in forest.roots:
        home, n_pending = root, 0
        while forest.feature[home] != LEAF:
            group, split = forest.feature[home], int(forest.threshold[home] + 0.5)
            side = int(chosen[group] >= split)
            low, high = first[group], first[group + 1]
            for above in range(n_pending):  # Intervals that left the path higher up are dealt with.
                if pending[above, 1] == group:
                    low = max(low, pending[above, 3]) if pending[above, 3] <= chosen[group] else low
                    high = (
                        min(high, pending[above, 2]) if pending[above, 2] > chosen[group] else high
                    )
            low, high = (low, min(high, split)) if side else (max(low, split), high)
            if low < high:
                _push(pending[n_pending], forest.children[home, 1 - side], group, low, high)
                n_pending += 1
            home = forest.children[home, side]
        for column in range(len(margins)):
            margins[column] += forest.value[home, column]
        while n_pending:
            n_pending -= 1
            entry = pending[n_pending]
            at, group, low, high = entry[0], entry[1], entry[2], entry[3]
            while forest.feature[at] != LEAF:
                visited += 1
                split = int(forest.threshold[at] + 0.5)
                if forest.feature[at] != group:
                    at = forest.children[at, int(chosen[forest.feature[at]] >= split)]
                    continue
                if low < split < high:
                    _push(pending[n_pending], forest.children[at, 1], group, split, high)
                    n_pending, high = n_pending + 1, split
                at = forest.children[at, int(low >= split)]
            visited += 2 + len(margins) // 2
            for column in range(len(margins)):
                gain = forest.value[at, column] - forest.value[home, column]
                table[low, column] += gain
                table[high, column] -= gain
    shortfall, after = 0.0, np.zeros(len(intervals.cost))
    for column in range(len(margins)):
        shortfall, shift = shortfall + max(-margins[column], 0.0), 0.0
        for interval in range(len(after)):
            shift += table[interval, column]
            after[interval] += max(-margins[column] - shift, 0.0)
    return shortfall, after, visited + table.size


@subroutine
def _push(entry: Ints, node: int, group: int, low: int, high: int) -> None:
    entry[0], entry[1], entry[2], entry[3] = node, group, low, high
