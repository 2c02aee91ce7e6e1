"""Mixes of several prototypes, by simulated annealing over directions.

A move changes the direction, and a sweep finds its cheapest win, so the search only ever stands on
wins. After each run, a convex programme finds the best mix for the leaves reached.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import narrow
from tscf.explainers.prototype.problem import Mix, Problem, cheaper
from tscf.explainers.prototype.search.convex import polish
from tscf.explainers.prototype.search.rays import cheapest_rays, nearest_first
from tscf.explainers.prototype.search.sweep import make_scratch, resting_cost, sweep
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# Work is counted in tree nodes and points visited, so that a run is the same on any machine.
WORK = 40_000_000
MAX_MOVES = 60_000
MAX_MOVES_PER_WEIGHT = 400
# (runs, temperature) of each round. A round continues from the best results of the one before.
ROUNDS = ((8, 0.03), (4, 0.015), (2, 0.006))
# A run may wander this far above the best cost.
HEADROOM = 1.3
SPARE_SLOTS = 6


def anneal_mixes(
    problem: Problem, best: Mix, seed: int, deadline: Deadline, effort: float
) -> list[Mix]:
    """Return some good mixes, cheapest first. The first is no dearer than `best`.

    If that is no win yet, the search wanders from it until it meets one.
    """
    problem = narrow(problem, HEADROOM * best.cost)
    order = nearest_first(problem)
    size = len(problem.forest.feature) + len(problem.x) * (1 + len(problem.shortfall))
    n_weights = len(order) * problem.n_channels
    n_moves = effort * min(WORK / size, MAX_MOVES, MAX_MOVES_PER_WEIGHT * n_weights)
    starts = [best]
    if problem.n_channels == 1 and best.cost < np.inf:
        starts += cheapest_rays(problem, ROUNDS[0][0] - 1, int(n_moves / 8) + 1, HEADROOM)
    rounds = ROUNDS if effort > 0.2 else ROUNDS[1:2]
    for n_runs, temperature in rounds:
        results = [starts[0]]
        for run in range(n_runs):
            if deadline.passed:
                break
            start = starts[run % len(starts)]
            n_slots = min(problem.max_prototypes, len(start.prototypes) + SPARE_SLOTS)
            moves, seed = int(n_moves / len(rounds) / n_runs), seed + 1
            found = _anneal(problem, start, order, n_slots, (moves, temperature), seed).trimmed()
            results.append(cheaper(found, polish(problem, found, deadline)))
        starts = sorted(results, key=lambda mix: mix.cost)
    return starts


@kernel
def _anneal(
    problem: Problem,
    start: Mix,
    order: Ints,
    n_slots: int,
    schedule: tuple[int, float],
    seed: int,
) -> Mix:
    """Make `schedule`'s number of moves, cooling from its temperature, and return the best mix."""
    np.random.seed(seed)
    x, n_channels, (n_moves, temperature) = problem.x, problem.n_channels, schedule
    length = len(x) // n_channels
    scratch, resting, end = make_scratch(problem.forest), resting_cost(problem), x.copy()
    members, weights = np.full(n_slots, -1), np.zeros((n_slots, n_channels))
    for slot in range(len(start.prototypes)):
        members[slot] = start.prototypes[slot]
        for channel in range(n_channels):
            weights[slot, channel] = start.weights[slot, channel]
    best, cost = start, start.cost
    trial_members, trial, totals = members.copy(), weights.copy(), np.empty(n_channels)
    distance = cost
    for move in range(n_moves):
        _propose(members, weights, trial_members, trial, order)
        n_open, largest = 0, 0.0
        for channel in range(n_channels):
            totals[channel] = 0.0
            for slot in range(n_slots):
                totals[channel] += trial[slot, channel]
            n_open, largest = n_open + (totals[channel] > 0), max(largest, totals[channel])
        if n_open == 0:
            continue
        for channel in range(n_channels):
            first, stop = channel * length, (channel + 1) * length
            reached, origin = end[first:stop], x[first:stop]
            for point in range(length):
                reached[point] = origin[point]
            for slot in range(n_slots):
                if trial[slot, channel] > 0:
                    share = trial[slot, channel] / largest
                    prototype = problem.ends[trial_members[slot], first:stop]
                    for point in range(length):
                        reached[point] += share * (prototype[point] - origin[point])
        # Drawing the acceptance threshold first lets the sweep give up early.
        fixed = resting + problem.fee * n_open
        distance = min(distance, cost - problem.fee * n_open) if cost > fixed else distance
        heat = temperature * distance * 0.05 ** (move / n_moves) if cost < np.inf else 0.0
        weight, added = sweep(
            problem, end, cost - heat * np.log(np.random.random()) - fixed, scratch
        )
        if cost == np.inf or (added < np.inf and weight > 0):
            cost, weight = fixed + added, weight if weight > 0 else 1.0
            for slot in range(n_slots):
                members[slot] = trial_members[slot]
                for channel in range(n_channels):
                    weights[slot, channel] = trial[slot, channel] * weight / largest
            # The start is polished already, so a dearer mix in another cell is worth more.
            if cost < best.cost or 2 * move < n_moves:
                best = Mix(cost, members.copy(), weights.copy())
    return best


@subroutine
def _propose(
    members: Ints,
    weights: Floats,
    new_members: Ints,
    new: Floats,
    order: Ints,
) -> None:
    """Write a random neighbour of a mix into `new_members` and `new`."""
    n_slots, n_channels = weights.shape
    channel, total = np.random.randint(n_channels), 0.0
    for _ in range(3 * n_channels if np.random.random() < 0.9 else 0):  # Mostly an open channel.
        if weights[:, channel].any():
            break
        channel = np.random.randint(n_channels)
    for slot in range(n_slots):
        new_members[slot], total = members[slot], total + weights[slot, channel]
        for other in range(n_channels):
            new[slot, other] = weights[slot, other]
    slot, kind = np.random.randint(n_slots), np.random.random()
    step = (total if total > 0 else weights.max()) * 0.02 ** np.random.random()
    if n_channels > 1 and kind < 0.25:
        factor = 0.0 if kind < 0.03 else np.exp(0.3 * np.random.randn() * np.random.random())
        for other in range(n_slots):
            new[other, channel] *= factor
    elif kind < 0.6 and weights[slot].any():
        new[slot, channel] = max(new[slot, channel] + step * np.random.randn(), 0.0)
    else:
        newcomer = order[int(len(order) * np.random.random() ** 1.5)]
        for other in range(n_slots):
            slot = other if members[other] == newcomer else slot
        # It takes over the slot's weights, or starts small in one channel.
        if members[slot] != newcomer and (not weights[slot].any() or np.random.random() < 0.5):
            for other in range(n_channels):
                new[slot, other] = 0.0
        if members[slot] == newcomer or not new[slot].any():
            new[slot, channel] += step
        new_members[slot] = newcomer
