"""The cheapest mix inside one box, which is a convex quadratic programme.

    minimise  |D' w - anchor|**2   such that   w >= 0,  sum(w) <= 1 in each channel,
                                               lower <= D' w <= upper,  slopes D' w >= shortfall

Constraints become heavily weighted rows of a non-negative least-squares problem (Lawson and
Hanson, 1974, chapter 22). Weights and rows join it only when they are needed, so its size does not
grow with the number of prototypes. The rows' residuals are multipliers, which give a dual bound.

An optimum lies on the edge of its cell, where rounding decides. `repair` moves it off that edge: it
multiplies every weight by one factor, the nearest to 1 at which the series is accepted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import nnls

from tscf.data.arrays import Bools, Floats
from tscf.explainers.prototype.boxes import ROUNDING, cell_of
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, no_mix
from tscf.utils.deadline import Deadline

# A constraint is then broken by about 1e-10 of its size, and its multiplier keeps six digits.
PENALTY = 1e5
# Kept from each wall, as a share of the channel's change: enough to cover that.
WALL_SHARE = 1e-7
# A round's time grows with the cube of its columns. Fewer new ones a round need more rounds.
MAX_ROUNDS, MAX_COLUMNS, NEW_COLUMNS_PER_CHANNEL = 40, 600, 6
# In the order tried. Each doubling is then halved this often, which leaves 2% of the move.
FACTORS = (1.0, *(1 + sign * 2.0**power for power in range(-50, 0, 2) for sign in (1, -1)), 2.0)
N_BISECTIONS = 8
# A mix that runs along a bound may overstep it by this share; the clip absorbs that.
OVERSTEP = 1e-9


def polish(problem: Problem, mix: Mix, deadline: Deadline, inside: Floats | None = None) -> Mix:
    """Return the cheapest mix that changes the same channels, in its cell or that of `inside`.

    Other prototypes join as far as the problem allows. The cost is infinite if none is feasible.
    """
    series = problem.series(mix)
    lower, upper, _ = cell_of(problem.forest, series if inside is None else inside)
    moved = problem.by_channel(np.abs(series - problem.x))
    margin = WALL_SHARE * np.repeat(moved.max(axis=1), moved.shape[1])
    margin += (problem.clearance + ROUNDING) * np.abs(series)
    tight = problem._replace(shortfall=problem.shortfall + np.abs(problem.slopes) @ margin)
    margin = np.minimum(margin, (upper - lower) / 4)
    # Where x itself sits closer to a threshold than that, it may stay.
    lower = np.where(lower < problem.x, np.minimum(lower + margin, problem.x), lower + margin)
    upper = np.where(upper >= problem.x, np.maximum(upper - margin, problem.x), upper - margin)
    channels = mix.weights.any(axis=0) | (not problem.counts_channels)
    allowed = np.tile(channels, (len(problem.prototypes), 1))
    found = mix
    if problem.max_prototypes > len(mix.prototypes):
        found = cheapest_in_box(tight, (lower, upper), allowed, mix, deadline).best
    if found is mix or len(found.prototypes) > problem.max_prototypes:
        kept = found.trimmed(problem.max_prototypes)
        allowed &= np.isin(np.arange(len(allowed)), kept.prototypes)[:, None]
        found = cheapest_in_box(tight, (lower, upper), allowed, kept, deadline).best
    return repair(problem, found, problem.is_feasible)


def cheapest_in_box(
    problem: Problem, box: tuple[Floats, Floats], allowed: Bools, start: Mix, deadline: Deadline
) -> Outcome:
    """Minimise the cost, penalties aside, over the `allowed` weights and with no prototype limit.

    The mix is not checked: it breaks the constraints if they cannot be met. The bound is true.
    """
    n_channels, x = problem.n_channels, problem.x
    root = np.sqrt(problem.weight)
    steps = ((problem.prototypes - x) * root).reshape(len(problem.prototypes), n_channels, -1)
    lengths = np.sqrt(np.einsum("bjt,bjt->bj", steps, steps))
    if not lengths.any():
        return Outcome(no_mix(n_channels))
    # The penalty works best where the answer's length is about one, whatever the others' are.
    unit = np.linalg.norm((problem.series(start) - x) * root) or np.median(lengths[lengths > 0])
    steps, allowed = steps / unit, allowed & (lengths > 0)
    lengths = np.where(allowed, lengths / unit, 1.0)
    anchor = (problem.anchor * root / unit).reshape(n_channels, -1)
    lower = ((np.maximum(box[0], problem.lower) - x) * root / unit).reshape(n_channels, -1)
    upper = ((np.minimum(box[1], problem.upper) - x) * root / unit).reshape(n_channels, -1)
    slopes = problem.slopes * unit / root
    norms = np.linalg.norm(slopes, axis=1)
    norms = np.where(norms > 0, norms, np.abs(problem.shortfall) + np.finfo(float).tiny)
    slopes = (slopes / norms[:, None]).reshape(len(slopes), *anchor.shape)
    needed = problem.shortfall / norms
    gains = np.einsum("rjt,bjt->rbj", slopes, steps)

    weights = np.zeros(allowed.shape)
    weights[start.prototypes] = start.weights
    working, change, bound = allowed & (weights > 0), np.zeros(anchor.shape), 0.0
    at_lower, at_upper = lower > 0, upper < 0
    for _ in range(MAX_ROUNDS):
        prototype, channel = np.nonzero(working)
        if len(prototype) > MAX_COLUMNS or deadline.passed:
            break
        columns, in_channel = steps[prototype, channel], channel == np.arange(n_channels)[:, None]
        (low_j, low_t), (up_j, up_t) = np.nonzero(at_lower), np.nonzero(at_upper)
        rows = np.vstack(
            [
                in_channel,
                -gains[:, prototype, channel],
                -columns.T[low_t] * in_channel[low_j],
                columns.T[up_t] * in_channel[up_j],
            ]
        )
        most = np.concatenate([np.ones(n_channels), -needed, -lower[at_lower], upper[at_upper]])
        if len(rows) > 2 * MAX_COLUMNS:
            break
        size = lengths[prototype, channel]
        values = _least_squares(columns / size[:, None], in_channel, anchor, rows / size, most)
        values /= size
        weights[:] = 0.0
        weights[prototype, channel] = values
        change = in_channel @ (values[:, None] * columns)

        # The multipliers give the Lagrangian, whose slopes price the weights left out.
        excess = rows @ values - most
        prices = 2 * PENALTY**2 * np.maximum(excess, 0.0)
        on_sum, on_gain, on_lower, on_upper = np.split(
            prices, np.cumsum([n_channels, len(needed), len(low_j)])
        )
        linear = 2 * (change - anchor) - np.tensordot(on_gain, slopes, 1)
        linear[at_lower] -= on_lower
        linear[at_upper] += on_upper
        slope = np.where(allowed, np.einsum("bjt,jt->bj", steps, linear), 0.0)
        square = ((change - anchor) ** 2).sum()
        descent = np.minimum(slope.min(axis=0), 0.0).sum() - (slope * weights).sum()
        bound = max(bound, square + prices[n_channels:] @ excess[n_channels:] + descent)

        promise = np.where(allowed & ~working, (slope + on_sum) / lengths, 0.0)
        ranked = np.argsort(promise, axis=0)[:NEW_COLUMNS_PER_CHANNEL]
        joining = np.zeros_like(working)
        np.put_along_axis(joining, ranked, True, axis=0)
        joining &= promise < -1e-5 * np.abs(linear).max()
        below, above = (change < lower) & ~at_lower, (change > upper) & ~at_upper
        room = MAX_COLUMNS - np.count_nonzero(weights)
        if joining.sum() > room:
            joining &= promise < np.partition(promise[joining], room)[room]
        if not (joining.any() or below.any() or above.any()):
            break
        idle = (weights == 0) & joining.any()
        idle &= (slope + on_sum > 0) | (working.sum() + joining.sum() > MAX_COLUMNS)
        working = (working & ~idle) | joining
        at_lower, at_upper = at_lower | below, at_upper | above
    weights /= np.maximum(weights.sum(axis=0), 1.0)
    cost = unit**2 * ((change - anchor) ** 2).sum() + problem.offset
    cost += problem.channel_penalty * weights.any(axis=0).sum()
    mix = Mix(cost, np.arange(len(weights)), weights).trimmed()
    return Outcome(mix, float(unit**2 * bound + problem.offset))


def _least_squares(
    columns: Floats, in_channel: Bools, anchor: Floats, rows: Floats, most: Floats
) -> Floats:
    """Minimise ``|change - anchor|**2 + PENALTY**2 * |max(rows @ values - most, 0)|**2``."""
    n_columns, n_rows = len(columns), len(rows)
    if not n_columns:
        return np.zeros(0)
    matrix, target = np.zeros((n_rows + n_columns,) * 2), np.zeros(n_rows + n_columns)
    matrix[:n_rows] = PENALTY * np.hstack([rows, np.eye(n_rows)])
    target[:n_rows] = PENALTY * most
    for channel in np.flatnonzero(in_channel.any(axis=1)):
        members = np.flatnonzero(in_channel[channel])
        # The triangular factor has the same least squares in far fewer rows.
        factor: Any = np.linalg.qr(np.vstack([columns[members], anchor[channel]]).T, mode="r")
        factor = factor[: len(members)]
        matrix[np.ix_(n_rows + members[: len(factor)], members)] = factor[:, :-1]
        target[n_rows + members[: len(factor)]] = factor[:, -1]
    try:
        return nnls(matrix, target, maxiter=20 * len(target))[0][:n_columns]
    except RuntimeError:  # Degenerate rows can make it cycle. Zero weights still give a true bound.
        return np.zeros(n_columns)


def repair(
    problem: Problem, mix: Mix, accepts: Callable[[Floats], bool], spare: float = 0, held: Any = 0
) -> Mix:
    """Return the nearest multiple of a mix that `accepts` takes, or one of infinite cost.

    Growing it by the share `spare` is tried first, for safety, even where there is no need. The
    channels that are marked as `held` keep their weights.
    """
    largest = largest_factors(problem, mix)

    def scaled(factor: float) -> Mix:
        trial = mix._replace(weights=mix.weights * np.where(held, 1, np.minimum(factor, largest)))
        series = problem.series(trial)
        return trial._replace(cost=problem.cost(series) if accepts(series) else np.inf)

    for factor in (1 + spare, *FACTORS)[not spare :]:
        if (best := scaled(factor)).cost < np.inf:
            refused = 1 + (factor - 1) / 4
            for _ in range(N_BISECTIONS * (factor - 1 > max(2 * spare, 1e-7))):
                middle = (refused + factor) / 2
                if (trial := scaled(middle)).cost < np.inf:
                    best, factor = trial, middle
                else:
                    refused = middle
            break
    return best.trimmed()


def largest_factors(problem: Problem, mix: Mix) -> Floats:
    """Return by how much each channel's weights may be multiplied, within its bounds."""
    used, largest = problem.prototypes[mix.prototypes], 1 / np.maximum(mix.weights.sum(axis=0), 0.5)
    if ((used >= problem.lower) & (used <= problem.upper)).all():
        return largest
    steps = problem.by_channel(used - problem.x)
    change = np.einsum("bj,bjt->jt", mix.weights, steps).ravel()
    noise = OVERSTEP * np.einsum("bj,bjt->jt", mix.weights, np.abs(steps)).ravel()
    room = np.where(change > 0, problem.upper - problem.x, problem.x - problem.lower) + noise
    with np.errstate(all="ignore"):
        factors = problem.by_channel(np.where(change == 0, np.inf, room / np.abs(change)))
        return np.minimum(factors.min(axis=1), largest)
