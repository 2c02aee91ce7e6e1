"""Turn a mix into a series, and move it off the edge of its cell."""

import numpy as np

from tscf.arrays import Floats, Ints
from tscf.jit import kernel
from tscf.prototype.forest import wins
from tscf.prototype.problem import Mix, Problem
from tscf.prototype.sweep import line_cost

# Weights that add up to within this of one leave nothing of x.
FULL_WEIGHT_TOLERANCE = 1e-12
# Added to each changed channel's total weight, in the order tried. The first few are taken
# whenever they are cheap: they also cover a scaler that works in float32.
FREE_NUDGES = (1e-5, 1e-6, 1e-7, 1e-9)
NEEDED_NUDGES = (0.0, *(sign * 2.0**power for power in range(-40, 0) for sign in (1, -1)))


@kernel
def mix_series(problem: Problem, prototypes: Ints, weights: Floats) -> Floats:
    """Return the flat series for a mix. A point that no prototype moves is x's, bit for bit."""
    x, length = problem.x, len(problem.x) // problem.n_channels
    series = x.copy()
    for channel in range(problem.n_channels):
        total, heaviest = 0.0, 0
        for slot in range(len(prototypes)):
            total += weights[slot, channel]
            heaviest = slot if weights[slot, channel] > weights[heaviest, channel] else heaviest
        if total == 0:
            continue
        # At full weight, start from a prototype: values that all share then come out exactly.
        origin = problem.ends[prototypes[heaviest]] if total > 1 - FULL_WEIGHT_TOLERANCE else x
        for point in range(channel * length, (channel + 1) * length):
            step = 0.0
            for slot in range(len(prototypes)):
                end = problem.ends[prototypes[slot], point]
                step += weights[slot, channel] * (end - origin[point])
            series[point] = min(
                max(origin[point] + step, problem.lower[point]), problem.upper[point]
            )
    return series


@kernel
def series_cost(problem: Problem, series: Floats) -> float:
    """Return the objective at a flat series."""
    cost, length = problem.offset, len(series) // problem.n_channels
    for channel in range(problem.n_channels):
        changed = False
        for point in range(channel * length, (channel + 1) * length):
            change = series[point] - problem.x[point]
            changed |= change != 0
            cost += problem.weight[point] * (change - problem.anchor[point]) ** 2
        cost += problem.fee * changed
    return cost


def settle(problem: Problem, mix: Mix, allowance: float) -> tuple[Mix, bool]:
    """Return a nearby mix that wins, and whether it also wins after rounding to float32.

    A relative `allowance` of the cost may be spent on a safety margin. The cost is infinite if
    nothing nearby wins.
    """
    totals = mix.weights.sum(axis=0)
    shares = mix.weights / np.where(totals > 0, totals, 1.0)
    caps = _caps(problem, mix.prototypes, shares) * (totals > 0)
    plain = mix._replace(cost=np.inf)
    ceiling = mix.cost + allowance * (mix.cost - problem.fee * np.count_nonzero(totals))
    for tried, nudge in enumerate(FREE_NUDGES + NEEDED_NUDGES):
        weights = shares * np.minimum(np.maximum(totals + nudge, 0.0), caps)
        series = mix_series(problem, mix.prototypes, weights)
        nudged = Mix(series_cost(problem, series), mix.prototypes, weights)
        if (tried < len(FREE_NUDGES) and nudged.cost > ceiling) or not wins(problem, series):
            continue
        with np.errstate(over="ignore"):
            if wins(problem, series.astype(np.float32).astype(np.float64)):
                return nudged, True
        plain = nudged if plain.cost == np.inf else plain
    return plain, False


@kernel
def _caps(problem: Problem, prototypes: Ints, shares: Floats) -> Floats:
    """Return the largest total weight that keeps each channel within its bounds."""
    x, length = problem.x, len(problem.x) // problem.n_channels
    end, caps = x.copy(), np.empty(problem.n_channels)
    for channel in range(problem.n_channels):
        first, stop = channel * length, (channel + 1) * length
        for point in range(first, stop):
            for slot in range(len(prototypes)):
                end[point] += shares[slot, channel] * (
                    problem.ends[prototypes[slot], point] - x[point]
                )
            # A mix that runs along a bound may overstep it by rounding; the clip absorbs that.
            inside = min(max(end[point], problem.lower[point]), problem.upper[point])
            if abs(end[point] - inside) <= 100 * problem.clearance[point]:
                end[point] = inside
        caps[channel] = line_cost(problem, end, first, stop)[2]
    return caps
