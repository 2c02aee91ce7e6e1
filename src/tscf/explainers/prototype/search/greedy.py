"""Good wins over levels, fast and without a proof: greedy moves, then ruin and repair."""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.search.levels import Levels
from tscf.models.trees.forest import LEAF
from tscf.utils.jit import kernel, subroutine

# A repair that has grown this much dearer than the best win rarely trims back below it.
GIVE_UP_FACTOR = 1.5


@kernel
def local_search(
    levels: Levels, start: Floats, limit: float, max_work: int, seed: int
) -> tuple[float, Ints, int]:
    """Return the cost and levels of the best win found from the weights `start`, and the work.

    The cost is infinite if there is none. With no work to spend, this is one greedy pass.
    """
    np.random.seed(seed)
    n_groups = len(levels.ideal)
    best = levels.first[:n_groups].copy()
    for group in range(n_groups):
        while best[group] + 1 < levels.first[group + 1] and (
            levels.weight[best[group] + 1] <= start[group]
        ):
            best[group] += 1
    table = np.empty((len(levels.cost) + 1, len(levels.forest.bias)))
    pending = np.empty((len(levels.forest.feature) + 1, 4), np.int64)
    best_cost, work = _repair(levels, best, -1, limit, table, pending)
    current, current_cost = best.copy(), best_cost
    while work < max_work and best_cost < np.inf:
        trial, barred = current.copy(), -1
        for _ in range(np.random.randint(1, 4)):
            group = np.random.randint(n_groups)
            low, high = levels.first[group], levels.first[group + 1]
            if trial[group] > low and np.random.random() < 0.7:
                high, barred = low + 1 + (trial[group] - low) // 2, group
            elif np.random.random() < 0.7:
                continue
            trial[group] = np.random.randint(low, high)
        cost, spent = _repair(levels, trial, barred, best_cost, table, pending)
        work += spent
        if cost <= current_cost + 0.02 * abs(best_cost) and cost <= best_cost + 0.05 * abs(
            best_cost
        ):
            current, current_cost = trial, cost
        if cost < best_cost:
            best, best_cost = trial, cost
    return best_cost, best, work


@subroutine
def _repair(
    levels: Levels, chosen: Ints, barred: int, limit: float, table: Floats, pending: Ints
) -> tuple[float, int]:
    """Move one group at a time until `chosen` wins, then for as long as it gets cheaper."""
    cost, first, work = levels.cost, levels.first, 0
    leads = np.empty(table.shape[1])
    for _ in range(10 * len(chosen) + 50):
        work += profile(levels, chosen, leads, table, pending) + table.size // 2
        total = shortfall = 0.0
        for level in chosen:
            total += cost[level]
        for lead in leads:
            shortfall += max(-lead, 0.0)
        if shortfall > 0 and total > limit + (GIVE_UP_FACTOR - 1) * abs(limit):
            break
        best_group, best_level, best_rate = -1, 0, np.inf
        for group in range(len(chosen)):
            for level in range(first[group], first[group + 1]):
                left = 0.0
                for rival in range(len(leads)):
                    left += max(-leads[rival] - table[level, rival], 0.0)
                extra = cost[level] - cost[chosen[group]]
                if extra < 0 and left <= shortfall:
                    rate = extra
                elif left < shortfall - 1e-12 and group != barred:
                    rate = extra / (shortfall - left)
                else:
                    continue
                if rate < best_rate:
                    best_group, best_level, best_rate = group, level, rate
        if best_group < 0:
            return total if shortfall == 0 else np.inf, work
        chosen[best_group] = best_level
    return np.inf, work


@subroutine
def profile(levels: Levels, chosen: Ints, leads: Floats, table: Floats, pending: Ints) -> int:
    """Fill in the leads at `chosen`, and by how much moving one group to each level shifts them."""
    forest, first = levels.forest, levels.first
    table[:] = 0.0
    for rival in range(len(leads)):
        leads[rival] = forest.bias[rival]
    visited = 0
    for root in forest.roots:
        home, n_pending = root, 0
        while forest.feature[home] != LEAF:
            group, split = forest.feature[home], int(forest.threshold[home] + 0.5)
            side = int(chosen[group] >= split)
            low, high = first[group], first[group + 1]
            for above in range(n_pending):  # Levels that left the path higher up are dealt with.
                if pending[above, 1] == group:
                    low = max(low, pending[above, 3]) if pending[above, 3] <= chosen[group] else low
                    high = (
                        min(high, pending[above, 2]) if pending[above, 2] > chosen[group] else high
                    )
            low, high = (low, min(high, split)) if side else (max(low, split), high)
            if low < high:
                entry = pending[n_pending]
                entry[0], entry[1], entry[2], entry[3] = (
                    forest.children[home, 1 - side],
                    group,
                    low,
                    high,
                )
                n_pending += 1
            home = forest.children[home, side]
        for rival in range(len(leads)):
            leads[rival] += forest.value[home, rival]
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
                    entry = pending[n_pending]
                    entry[0], entry[1], entry[2], entry[3] = (
                        forest.children[at, 1],
                        group,
                        split,
                        high,
                    )
                    n_pending, high = n_pending + 1, split
                at = forest.children[at, int(low >= split)]
            visited += 2 + len(leads) // 2
            for rival in range(len(leads)):
                gain = forest.value[at, rival] - forest.value[home, rival]
                table[low, rival] += gain
                table[high, rival] -= gain
    for level in range(1, len(table)):
        for rival in range(len(leads)):
            table[level, rival] += table[level - 1, rival]
    return visited


@kernel
def solo_profits(levels: Levels, price: float) -> Floats:
    """Return the most that each group earns alone, where a unit of shortfall is worth `price`."""
    n_groups = len(levels.ideal)
    leads = np.empty(len(levels.forest.bias))
    table = np.empty((len(levels.cost) + 1, len(leads)))
    pending = np.empty((len(levels.forest.feature) + 1, 4), np.int64)
    profile(levels, levels.first[:n_groups].copy(), leads, table, pending)
    profits = np.zeros(n_groups)
    for group in range(n_groups):
        for level in range(levels.first[group], levels.first[group + 1]):
            gained = 0.0
            for rival in range(len(leads)):
                gained += min(leads[rival] + table[level, rival], 0.0) - min(leads[rival], 0.0)
            profits[group] = max(profits[group], price * gained - levels.cost[level])
    return profits
