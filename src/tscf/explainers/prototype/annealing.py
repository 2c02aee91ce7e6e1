"""Mixes of several prototypes, by simulated annealing over directions.

A move changes the weights' proportions, and a sweep finds the cheapest feasible point in that
direction, so the search only ever stands on feasible mixes. It accepts a rise ``d`` in cost with
probability ``exp(-d / heat)`` (Kirkpatrick, Gelatt and Vecchi, 1983). After each run, a quadratic
programme finds the best mix in the cell reached. With many prototypes on one channel, a short
round only gives `active_sets` its starts.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.active_sets import anneal_active_sets
from tscf.explainers.prototype.boxes import narrow
from tscf.explainers.prototype.problem import Mix, Problem, cheaper
from tscf.explainers.prototype.qp import polish
from tscf.explainers.prototype.rays import make_scratch, sweep
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# Tree nodes and points visited, so that a run is the same on any machine. More moves give
# cheaper mixes, with fast falling returns; a small problem needs only so many.
WORK, MAX_MOVES, MAX_MOVES_PER_WEIGHT = 20_000_000, 30_000, 200
# Up to this limit, which prototypes to use matters most; beyond it, which thresholds to cross.
FEW_PROTOTYPES = 5
# (runs, temperature) of each round. A round continues from the best results of the one before.
ROUNDS, START_ROUNDS = ((8, 0.12), (4, 0.03), (2, 0.006)), ((4, 0.015),)
# A run may wander this far above the best cost. Further leaves more of the trees to sweep.
HEADROOM = 1.6
# Prototypes that may join in one run. Each makes a move slower, and a useful one rarer.
SPARE_SLOTS = 6


def anneal(problem: Problem, best: Mix, seed: int, deadline: Deadline) -> Mix:
    """Return a mix no dearer than `best`.

    If that is not feasible, the search wanders from the nearest prototypes until it meets a mix
    that is. Constraints can rule out each prototype alone, and still allow a mix.
    """
    problem = narrow(problem, HEADROOM * best.cost)
    order, starts, resting = problem.nearest_first(), [best], problem.resting_cost()
    if best.cost == np.inf:
        nearest = order[: min(problem.max_prototypes, FEW_PROTOTYPES)]
        weights = np.full((len(nearest), problem.n_channels), 0.5 / len(nearest))
        starts = [Mix(np.inf, nearest, weights).limited(problem, best)]
    size = len(problem.forest.feature) + len(problem.x) * (1 + len(problem.shortfall))
    n_moves = min(WORK / size, MAX_MOVES, MAX_MOVES_PER_WEIGHT * len(order) * problem.n_channels)
    is_warped = problem.anchor.any()  # Then this is only one of several steps.
    has_many = problem.n_channels == 1 and problem.max_prototypes > FEW_PROTOTYPES
    is_start = has_many and not (is_warped or len(problem.shortfall))
    rounds = START_ROUNDS if is_start else ROUNDS
    n_moves /= 10 if is_start else 1 + is_warped
    for n_runs, temperature in rounds:
        results, schedule = [starts[0]], (int(n_moves / len(rounds) / n_runs), temperature, resting)
        for run in range(n_runs):
            if deadline.passed:
                break
            start, seed = starts[run % len(starts)], seed + 1
            n_slots = min(problem.max_prototypes, len(start.prototypes) + SPARE_SLOTS)
            found = _anneal(problem, start, order, n_slots, schedule, seed).trimmed()
            results.append(cheaper(found, polish(problem, found, deadline)))
        starts = sorted(results, key=lambda mix: mix.cost)
    found = anneal_active_sets(problem, starts, seed, deadline) if is_start else starts[0]
    return cheaper(best, found)


@kernel
def _anneal(
    problem: Problem,
    start: Mix,
    order: Ints,
    n_slots: int,
    schedule: tuple[int, float, float],
    seed: int,
) -> Mix:
    """Make `schedule`'s number of moves, and return the best mix.

    The schedule also has the first temperature, and the cost of x itself.
    """
    np.random.seed(seed)
    x, n_channels, (n_moves, temperature, resting) = problem.x, problem.n_channels, schedule
    length = len(x) // n_channels
    scratch, end = make_scratch(problem.forest), x.copy()
    members, weights = np.empty(n_slots, np.int64), np.zeros((n_slots, n_channels))
    for slot in range(n_slots):
        members[slot] = -1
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
        if not 0 < n_open <= problem.max_channels:
            continue
        for channel in range(n_channels):
            first, stop = channel * length, (channel + 1) * length
            reached, origin = end[first:stop], x[first:stop]
            for point in range(length):
                reached[point] = origin[point]
            for slot in range(n_slots):
                if trial[slot, channel] > 0:
                    share = trial[slot, channel] / largest
                    prototype = problem.prototypes[trial_members[slot], first:stop]
                    for point in range(length):
                        reached[point] += share * (prototype[point] - origin[point])
        # Drawing the acceptance threshold first lets the sweep give up early.
        fixed = resting + problem.channel_penalty * n_open
        if cost > fixed:
            distance = min(distance, cost - problem.channel_penalty * n_open)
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
def _propose(members: Ints, weights: Floats, new_members: Ints, new: Floats, order: Ints) -> None:
    """Write a random neighbour of a mix into `new_members` and `new`."""
    n_slots, n_channels = weights.shape
    channel, total, largest = np.random.randint(0, n_channels), 0.0, 0.0
    for _ in range(3 * n_channels if np.random.random() < 0.9 else 0):  # Mostly an open channel.
        for slot in range(n_slots):
            total += weights[slot, channel]
        if total > 0:
            break
        channel = np.random.randint(0, n_channels)
    total = 0.0
    for slot in range(n_slots):
        new_members[slot], total = members[slot], total + weights[slot, channel]
        for other in range(n_channels):
            new[slot, other], largest = weights[slot, other], max(largest, weights[slot, other])
    slot, kind = np.random.randint(0, n_slots), np.random.random()
    step = (total if total > 0 else largest) * 0.02 ** np.random.random()
    if n_channels > 1 and kind < 0.25:
        factor = 0.0 if kind < 0.03 else np.exp(0.3 * np.random.randn() * np.random.random())
        for other in range(n_slots):
            new[other, channel] *= factor
    elif kind < 0.6 and _any(weights[slot]):
        new[slot, channel] = max(new[slot, channel] + step * np.random.randn(), 0.0)
    else:
        newcomer = order[int(len(order) * np.random.random() ** 1.5)]
        for other in range(n_slots):
            slot = other if members[other] == newcomer else slot
        # It takes over the slot's weights, or starts small in one channel.
        if members[slot] != newcomer and (not _any(weights[slot]) or np.random.random() < 0.5):
            for other in range(n_channels):
                new[slot, other] = 0.0
        if members[slot] == newcomer or not _any(new[slot]):
            new[slot, channel] += step
        new_members[slot] = newcomer


@subroutine
def _any(weights: Floats) -> bool:
    """Tell whether a prototype has weight in any channel."""
    for weight in weights:  # noqa: SIM110 (Numba has no generator expressions)
        if weight > 0:
            return True
    return False
