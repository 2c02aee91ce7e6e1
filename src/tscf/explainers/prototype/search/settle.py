"""Turn a mix into a series, and move it off the edge of its cell."""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import wins
from tscf.explainers.prototype.problem import Mix, Problem
from tscf.explainers.prototype.search.sweep import line_cost
from tscf.utils.jit import kernel

# Weights that add up to within this of one leave nothing of x.
FULL_WEIGHT_TOLERANCE = 1e-12
# In the order tried. A spare nudge is taken if it is cheap, even where none is needed.
SPARE_NUDGES = (1e-5, 1e-6, 1e-7, 1e-9)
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


def settle(problem: Problem, mix: Mix) -> Mix:
    """Return the nearest mix that really wins, or one of infinite cost."""
    return next(_nudged_wins(problem, mix, NEEDED_NUDGES), (mix._replace(cost=np.inf),))[
        0
    ].trimmed()


def settle_for_float32(problem: Problem, rounded: Problem, mix: Mix, allowance: float) -> Mix:
    """Like `settle`, but the series must also win the `rounded` problem as float32.

    A relative `allowance` of the cost may be spent on a margin of safety.
    """
    fees = problem.fee * np.count_nonzero(mix.weights.any(axis=0))
    for nudges, ceiling in (
        (SPARE_NUDGES, mix.cost + allowance * (mix.cost - fees)),
        (NEEDED_NUDGES, np.inf),
    ):
        for nudged, series in _nudged_wins(problem, mix, nudges):
            with np.errstate(over="ignore"):
                narrow = series.astype(np.float32)
            # Some models compute in their input's precision, and a user may cast it back first.
            if nudged.cost <= ceiling and all(
                wins(view, narrow.astype(float)) for view in (rounded, problem)
            ):
                return nudged.trimmed()
    return mix._replace(cost=np.inf)


def _nudged_wins(
    problem: Problem, mix: Mix, nudges: tuple[float, ...]
) -> Iterator[tuple[Mix, Floats]]:
    """Add each nudge to every changed channel's total weight, and yield the wins among them."""
    totals = mix.weights.sum(axis=0)
    shares = mix.weights / np.where(totals > 0, totals, 1.0)
    caps = _caps(problem, mix.prototypes, shares) * (totals > 0)
    for nudge in nudges:
        weights = shares * np.minimum(np.maximum(totals + nudge, 0.0), caps)
        series = mix_series(problem, mix.prototypes, weights)
        if wins(problem, series):
            yield Mix(series_cost(problem, series), mix.prototypes, weights), series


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
