"""Linear models on several channels, and with any number of prototypes."""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, highest_cost
from tscf.explainers.prototype.search.convex import cheapest_in_box, polish
from tscf.explainers.prototype.search.rays import nearest_first
from tscf.explainers.prototype.search.settle import settle
from tscf.explainers.prototype.search.sweep import line_cost, resting_cost
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

CLOSED, OPEN, UNDECIDED = 0, 1, 2
MAX_NODES = 2_000
MAX_SWEEPS = 200
N_EXCHANGE_CANDIDATES = 16
MAX_EXCHANGES = 80
RELATIVE_TOLERANCE = 1e-7


class _Lines(NamedTuple):
    """Weight ``a`` on a channel costs ``square * a**2 - 2 * pull * a`` and gains ``gain * a``."""

    square: Floats
    pull: Floats
    cap: Floats
    gain: Floats  # (rivals, channels)
    shortfall: Floats
    fee: float


def search_linear_channels(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    """Find the best single prototype, with a weight for each channel."""
    resting, ceiling, bound = resting_cost(problem), highest_cost(problem), np.inf
    for ray in nearest_first(problem):
        if deadline.passed:
            return Outcome(best, 0.0)
        limit = min(best.cost, ceiling) - resting
        added, weights, open_bound = _choose_channels(problem, problem.ends[ray], limit)
        found = Mix(resting + added, np.array([ray]), weights[None])
        if open_bound < min(added, limit) and weights.any():
            found = cheaper(found, polish(problem._replace(max_prototypes=1), found, deadline))
        best, bound = cheaper(best, found), min(bound, resting + open_bound)
    return Outcome(best, min(bound, best.cost))


def relax_linear(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    """Solve without the prototype limit or the fees, and keep the result if it is allowed."""
    everything = np.ones((len(problem.ends), problem.n_channels), dtype=bool)
    relaxed = cheapest_in_box(problem, (problem.lower, problem.upper), everything, best, deadline)
    if relaxed.bound > highest_cost(problem):
        return Outcome(best, np.inf)
    if len(relaxed.best.prototypes) <= problem.max_prototypes:
        best = cheaper(best, settle(problem, relaxed.best))
    elif problem.n_channels > 1 or problem.max_prototypes > 2:
        best = _exchange(problem, best, relaxed.best, deadline)
    return Outcome(best, relaxed.bound + problem.fee)


def _exchange(problem: Problem, best: Mix, unlimited: Mix, deadline: Deadline) -> Mix:
    """Swap one prototype at a time for another that the unlimited solution uses."""
    start = unlimited.heaviest(problem.max_prototypes)
    current = polish(problem, start, deadline)
    members = start.prototypes.tolist()
    candidates = [*best.prototypes.tolist(), *unlimited.prototypes[:N_EXCHANGE_CANDIDATES].tolist()]
    swaps = [(slot, candidate) for candidate in candidates for slot in range(len(members))]
    for slot, candidate in (2 * swaps)[:MAX_EXCHANGES]:
        if candidate not in members and not deadline.passed:
            swapped = [*members[:slot], candidate, *members[slot + 1 :]]
            evenly = np.tile(unlimited.weights.mean(axis=0), (len(members), 1))
            trial = polish(problem, Mix(np.inf, np.array(swapped), evenly), deadline)
            current, members = (trial, swapped) if trial.cost < current.cost else (current, members)
    return cheaper(best, current)


@kernel
def _choose_channels(problem: Problem, end: Floats, limit: float) -> tuple[float, Floats, float]:
    """Branch on which channels change toward `end`.

    Return the best addition to the cost below `limit`, its weights, and a bound on what is open.
    """
    n_channels, n_rivals = problem.n_channels, len(problem.shortfall)
    length = len(end) // n_channels
    lines = _Lines(
        np.empty(n_channels),
        np.empty(n_channels),
        np.empty(n_channels),
        np.zeros((n_rivals, n_channels)),
        problem.shortfall,
        problem.fee,
    )
    for channel in range(n_channels):
        first, stop = channel * length, (channel + 1) * length
        lines.square[channel], lines.pull[channel], lines.cap[channel] = line_cost(
            problem, end, first, stop
        )
        for rival in range(n_rivals):
            for point in range(first, stop):
                step = end[point] - problem.x[point]
                lines.gain[rival, channel] += problem.slopes[rival, point] * step
    states = np.full((n_channels + 1, n_channels), UNDECIDED if problem.fee > 0 else OPEN)
    bounds, prices = np.full(n_channels + 1, -np.inf), np.zeros(n_rivals)
    weights, best_weights, best, unresolved = (
        np.zeros(n_channels),
        np.zeros(n_channels),
        np.inf,
        np.inf,
    )
    depth = 0
    for _ in range(MAX_NODES):
        state = states[depth]
        bound = max(bounds[depth], _maximise_dual(lines, state, prices, weights, limit))
        channel = -1
        if bound < limit - RELATIVE_TOLERANCE * abs(limit):
            cost = _scale_to_win(lines, weights)
            if cost < limit or best == np.inf:
                best_weights, best = weights.copy(), cost if cost < limit else np.inf
            limit = min(limit, cost)
            if bound < limit - RELATIVE_TOLERANCE * abs(limit):
                channel = _most_profitable(lines, state, prices)
                unresolved = min(unresolved, bound) if channel < 0 else unresolved
        if channel >= 0:
            for other in range(n_channels):
                states[depth + 1, other] = state[other]
            state[channel], states[depth + 1, channel] = CLOSED, OPEN
            bounds[depth] = bounds[depth + 1] = bound
        depth += 1 if channel >= 0 else -1
        if depth < 0:
            break
    for above in range(depth + 1):
        unresolved = min(unresolved, bounds[above])
    return best, best_weights, unresolved


@subroutine
def _respond(lines: _Lines, channel: int, prices: Floats) -> tuple[float, float]:
    """Return an open channel's best weight when gains are paid for, and its net cost."""
    pull = lines.pull[channel]
    for rival in range(len(prices)):
        pull += prices[rival] * lines.gain[rival, channel] / 2
    square = lines.square[channel]
    weight = min(max(pull / square, 0.0), lines.cap[channel]) if square > 0 else 0.0
    return weight, lines.fee + (square * weight - 2 * pull) * weight


@subroutine
def _dual(
    lines: _Lines, state: Ints, prices: Floats, weights: Floats, rival: int
) -> tuple[float, float]:
    """Return the Lagrangian bound and its slope in one price, and fill in the weights behind it."""
    value, slope = 0.0, lines.shortfall[rival]
    for other in range(len(prices)):
        value += prices[other] * lines.shortfall[other]
    for channel in range(len(state)):
        weight, cost = _respond(lines, channel, prices)
        used = state[channel] == OPEN or (state[channel] == UNDECIDED and cost < 0)
        weights[channel] = weight * used
        value, slope = value + cost * used, slope - weights[channel] * lines.gain[rival, channel]
    return value, slope


@subroutine
def _maximise_dual(
    lines: _Lines, state: Ints, prices: Floats, weights: Floats, limit: float
) -> float:
    """Raise the bound one price at a time, until it stalls or reaches `limit`."""
    best = -np.inf
    for _ in range(MAX_SWEEPS if len(prices) > 1 else 1):
        before = best
        for rival in range(len(prices)):
            prices[rival] = low = 0.0
            value, slope = _dual(lines, state, prices, weights, rival)
            high = max(abs(limit - value), 1e-300) / slope if slope > 0 else 0.0
            bracketed = slope <= 0
            for _ in range(300):
                if bracketed and high - low <= 1e-11 * high:
                    break
                prices[rival] = (low + high) / 2 if bracketed else high
                value, slope = _dual(lines, state, prices, weights, rival)
                if value >= limit:
                    prices[rival] = 0.0
                    return value
                if slope > 0:
                    low, high = prices[rival], high if bracketed else 4 * high
                else:
                    high, bracketed = prices[rival], True
            prices[rival] = high
            best = max(best, _dual(lines, state, prices, weights, rival)[0])
        if best - before <= 1e-3 * RELATIVE_TOLERANCE * abs(best):
            break
    return best


@subroutine
def _scale_to_win(lines: _Lines, weights: Floats) -> float:
    """Stretch nearly winning weights a little, in place. Return their cost if they then win."""
    for stretch in (1.0, 1 + 1e-8, 1 + 1e-6, 1 + 1e-4, 1.01):
        cost, beaten = 0.0, True
        for channel in range(len(weights)):
            weights[channel] = weight = min(weights[channel] * stretch, lines.cap[channel])
            cost += lines.fee * (weight > 0)
            cost += (lines.square[channel] * weight - 2 * lines.pull[channel]) * weight
        for rival in range(len(lines.shortfall)):
            gained = 0.0
            for channel in range(len(weights)):
                gained += lines.gain[rival, channel] * weights[channel]
            beaten &= gained >= lines.shortfall[rival]
        if beaten:
            return cost
    return np.inf


@subroutine
def _most_profitable(lines: _Lines, state: Ints, prices: Floats) -> int:
    best, best_cost = -1, np.inf
    for channel in range(len(state)):
        cost = _respond(lines, channel, prices)[1]
        if state[channel] == UNDECIDED and cost < best_cost:
            best, best_cost = channel, cost
    return best
