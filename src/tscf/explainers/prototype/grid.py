"""Values on a grid, where the answer is the rounded mix and so is the series that is priced.

A point may keep its own value, or take a multiple of its step within its bounds. It is rounded to
the nearest of those, halves to even. That is monotone, so

    rounded(v) > threshold   <=>   v > the midpoint of the allowed values on either side of it

and a tree on rounded values is a tree on the mix. So is a linear function: it is a sum of stumps,
one for each midpoint. The other searches can therefore tell which mixes are feasible, but they
price the mix itself. `search_rounded` prices its rounding, exactly, for one prototype: toward that,
no point ever turns back, so the first weight of each interval is still its cheapest.
"""

from typing import Any, NamedTuple

import numpy as np

from tscf.contract.constraint_kinds import NoPadding, Step
from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.boxes import ball_box
from tscf.explainers.prototype.branching import Intervals, branch_and_bound
from tscf.explainers.prototype.channels import channel_intervals
from tscf.explainers.prototype.linear import choose_channels
from tscf.explainers.prototype.problem import Margins, Mix, Outcome, Problem, cheaper, no_mix
from tscf.explainers.prototype.rays import cheapest_rays
from tscf.models.compiled.forest import forest_scores
from tscf.models.compiled.nodes import LEAF, Forest
from tscf.query import Query
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# Each is searched like a tree. With more than this the grid is fine, and rounding matters little.
MAX_STUMPS = 20_000
# For each prototype. Dearer combinations stay open, and each of these takes about 30 microseconds.
MAX_COMBINATIONS = 1000
# Tree nodes visited in the branch and bound, over all prototypes. More prove more, and take longer.
ROUNDED_WORK = 50_000_000
# Rounding can leave a weight just short of the midpoint that it should cross. These make up for it.
NUDGES = 1 + np.array([0.0, 4e-16, 1e-15, 1e-12])


class Grid(NamedTuple):
    """The values that each point of a flat series may take. A step of zero allows any."""

    x: Floats
    lower: Floats
    upper: Floats
    step: Floats
    skipped: Floats  # a multiple that is not allowed, or NaN

    @classmethod
    def of(cls, query: Query) -> "Grid":
        """Return the values that a query's constraints allow."""
        limits = query.constraints
        step = np.where(limits.lower < limits.upper, limits.step, 0.0)
        # With several channels, a step is padding only if all hold that value. That is seen later.
        padding = limits.find(NoPadding) if len(step) == 1 and not limits.is_box else None
        skipped = np.full(step.shape, padding.value if padding else np.nan)
        return cls(*(a.flatten() for a in (query.x, limits.lower, limits.upper, step, skipped)))

    def error(self) -> Floats:
        """Return how far rounding can move each point.

        That is half a step, and more beside a bound that is off the grid or a skipped value.
        """
        bounds = np.array([self.lower, self.upper])
        is_off = (Step(self.x, self.step).nearest(bounds) != bounds).any(axis=0)
        return self.step / 2 * (1 + is_off) * (2 - np.isnan(self.skipped))

    def priced(self, problem: Problem, mix: Mix) -> Mix:
        """Return a feasible mix at the cost of its rounded series."""
        if mix.cost == np.inf:
            return mix
        return mix._replace(cost=problem.cost(self.round(problem.series(mix))))

    def shifted_cost(self, problem: Problem, cost: float, sign: int) -> float:
        """Return how far up (`sign` 1) or down (-1) rounding or its undoing can take a cost."""
        distance = np.sqrt(max(cost - problem.channel_penalty, 0.0))
        distance += sign * np.sqrt(problem.weight @ self.error() ** 2)
        return float(problem.channel_penalty + max(distance, 0.0) ** 2)

    def nearby(self, problem: Problem, cost: float) -> Problem:
        """Return the problem within bounds that hold every mix whose rounding costs less."""
        (lower, upper), error = ball_box(problem, cost), self.error()
        lower, upper = np.maximum(lower - error, self.lower), np.minimum(upper + error, self.upper)
        return problem._replace(lower=lower, upper=upper)

    def round(self, series: Floats) -> Floats:
        """Return a series, or a batch, on the grid."""
        if not self.step.any():
            return series
        points, rounded = np.flatnonzero(self.step), series.copy()
        ends = np.array([self.x, self.lower, self.upper])[:, points]
        is_whole = (self.step[points] == 1).all() and (ends == ends.round()).all()
        if is_whole and np.isnan(self.skipped).all():  # The usual case, and far quicker.
            return np.where(self.step > 0, series.round() + 0.0, series)
        below, middle, above = self._around(series[..., points], points)
        rounded[..., points] = np.where(series[..., points] > middle, above, below)
        return rounded

    def on_mix(self, margins: Margins, hull: tuple[Floats, Floats], slack: int) -> Margins:
        """Return margins of the mix for those of the rounded series, over the `hull` of the mixes.

        They are exact unless a linear margin has too many stumps, or has points off the grid too.
        Then rounding is taken to help all it can if `slack` is 1, and to harm if it is -1.
        """
        if not self.step.any():
            return margins
        forest, slopes, shortfall = margins
        moves = (hull[0] < hull[1]) & slopes.any(axis=0)
        if not len(shortfall):
            points, threshold = forest.feature, forest.threshold.copy()
            crosses = (self.lower[points] <= threshold) & (threshold < self.upper[points])
            splits = np.flatnonzero((points != LEAF) & (self.step[points] > 0) & crosses)
            threshold[splits] = self._around(threshold[splits], points[splits])[1]
            return margins._replace(forest=forest._replace(threshold=threshold))
        if self.step[moves].all() and (stumps := self.stumps(slopes, shortfall, hull)):
            return Margins(stumps, slopes[:0], shortfall[:0])
        return margins._replace(shortfall=shortfall - slack * np.abs(slopes * moves) @ self.error())

    def stumps(
        self, slopes: Floats, shortfall: Floats, hull: tuple[Floats, Floats]
    ) -> Forest | None:
        """Return linear margins as trees, with only the grid's points moving; None if too many."""
        points = np.flatnonzero((hull[0] < hull[1]) & slopes.any(axis=0) & (self.step > 0))
        counts = np.ceil((hull[1] - hull[0])[points] / self.step[points]) + 3
        if counts.sum() > MAX_STUMPS:
            return None
        counts, lowest = counts.astype(int), hull[0]
        ranks = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        tested = np.repeat(points, counts)
        values = (np.floor(lowest[tested] / self.step[tested]) + ranks) * self.step[tested]
        values = Step(values, self.step[tested]).nearest(values)
        tested, values = np.append(tested, points), np.append(values, self.x[points])
        below, middle, above = self._around(values, tested)
        kept = np.flatnonzero(np.isfinite(above - below))
        kept = kept[np.unique(tested[kept] + 1j * below[kept], return_index=True)[1]]
        tested, middle, n_stumps = tested[kept], middle[kept], len(kept)
        gains = slopes.T[tested] * (above[kept] - below[kept])[:, None]
        is_ahead = (below[kept] >= self.x[tested])[:, None]
        value = np.stack([0 * gains, -gains * ~is_ahead, gains * is_ahead], axis=1)
        roots = 3 * np.arange(n_stumps)
        return Forest(
            roots,
            np.where(np.arange(3) == 0, tested[:, None], LEAF).ravel(),
            np.repeat(middle, 3),
            np.repeat(roots, 3)[:, None] + np.array([1, 2]),
            value.reshape(3 * n_stumps, len(shortfall)),
            -shortfall,
        )

    def _around(self, values: Floats, points: Ints) -> tuple[Floats, Floats, Floats]:
        """Return the last allowed value up to each, the last that rounds to it, and the next."""
        rows = np.array(np.atleast_2d(values), dtype=float, order="C")
        below, middle, above = _cells(self, rows, points).reshape(3, *values.shape)
        return below, middle, above


@subroutine
def _multiple(value: float, step: float) -> float:
    """Return the nearest multiple of a step, to the bit as `Step.nearest` does for arrays."""
    count = np.rint(value / step)
    return float((count / (1 / step) if step < 1 else count * step) + 0.0)


@subroutine
def _multiple_below(value: float, step: float) -> float:
    nearest = _multiple(value, step)
    return _multiple(nearest - step, step) if nearest > value else nearest


@subroutine
def _cell(grid: Grid, point: int, value: float) -> tuple[float, float, float]:
    """Return a point's last allowed value up to `value`, the last that rounds to it, and the next.

    All three are the same for any value from the first up to, but not including, the third.
    """
    x, lower, upper, step = grid.x[point], grid.lower[point], grid.upper[point], grid.step[point]
    below = _multiple_below(min(value, upper), step)
    above = max(
        _multiple(_multiple_below(value, step) + step, step), -_multiple_below(-lower, step)
    )
    below = _multiple(below - step, step) if below == grid.skipped[point] else below
    above = _multiple(above + step, step) if above == grid.skipped[point] else above
    below, above = -np.inf if below < lower else below, np.inf if above > upper else above
    below, above = (max(below, x), above) if x <= value else (below, min(above, x))
    middle = (below + above) / 2
    if _multiple(middle, step) == above:
        middle = np.nextafter(middle, -np.inf)
    return below, middle, above


@kernel
def _cells(grid: Grid, rows: Floats, points: Ints) -> Floats:
    """Return `_cell` for rows of values at some points, as ``(3, rows, points)``."""
    cells = np.empty((3, len(rows), len(points)))
    for row in range(len(rows)):
        for column in range(len(points)):
            cell = _cell(grid, points[column], rows[row, column])
            cells[0, row, column], cells[1, row, column], cells[2, row, column] = cell
    return cells


@kernel
def _rounded_costs(
    problem: Problem, grid: Grid, end: Floats, first: Ints, weights: Floats
) -> Floats:
    """Return each channel's squared distance from x once rounded, at each of its `weights`.

    A channel's weights begin at its entry in `first`. They mostly rise, so a point's cell seldom
    changes from one to the next.
    """
    costs, length = np.zeros(len(weights)), len(end) // problem.n_channels
    for point in range(len(end)):
        x, lower, upper = problem.x[point], problem.lower[point], problem.upper[point]
        stride, price, is_free = end[point] - x, problem.weight[point], grid.step[point] == 0
        below = middle = above = np.inf
        for rank in range(first[point // length], first[point // length + 1]):
            value = min(max(x + weights[rank] * stride, lower), upper)
            if not is_free:
                if not below <= value < above:
                    below, middle, above = _cell(grid, point, value)
                value = above if value > middle else below
            costs[rank] += (value - x) ** 2 * price
    return costs


def search_rounded(problem: Problem, grid: Grid, limit: float, deadline: Deadline) -> Outcome:
    """Search all single prototypes for a mix whose rounded series costs less than `limit`.

    The problem's margins are those of `Grid.on_mix`, with no slack. Linear ones are left only where
    some channels are off the grid. Then the other channels' combinations are listed, cheapest
    first, and what each leaves of the shortfall is a problem of `linear`.
    """
    best, trees, is_linear = no_mix(problem.n_channels), problem, len(problem.shortfall) > 0
    on_grid: Any = problem.by_channel(grid.step).any(axis=1)
    if is_linear:
        stumps = grid.stumps(problem.slopes, problem.shortfall, problem.hull())
        if stumps is None or len(problem.forest.bias):
            return Outcome(best)
        trees = problem._replace(forest=stumps)
    if problem.n_channels == 1:
        return _search_rays(problem, grid, limit)
    is_cut = np.repeat(on_grid | (not is_linear), len(problem.x) // len(on_grid))
    ceiling = grid.shifted_cost(problem, problem.highest_cost(), 1)
    bound, work = limit, ROUNDED_WORK // len(problem.prototypes)
    for ray in problem.nearest_first():
        if deadline.passed:
            return Outcome(best)
        end, plain = np.where([is_cut, ~is_cut], problem.prototypes[ray], problem.x)
        budget = min(limit, best.cost, ceiling)
        intervals = channel_intervals(trees, end, grid.shifted_cost(problem, budget, 1))
        # Most prototypes fail even if rounding helps all it can, which is far quicker to price.
        hopeful = _at_least(intervals, problem, grid)
        if not is_linear and min(branch_and_bound(hopeful, budget, work // 100)[::2]) == np.inf:
            continue
        intervals = _as_rounded(intervals, problem, grid, end)
        if not is_linear:
            cost, chosen, open_bound, _ = branch_and_bound(intervals, budget, work)
            best = cheaper(best, Mix(cost, np.array([ray]), intervals.weight[chosen][None]))
            bound = min(bound, open_bound)
            continue
        choices, cutoff = _combinations(intervals, on_grid, budget)
        bound = min(bound, cutoff)
        for chosen, margins in zip(choices, forest_scores(intervals.forest, choices.astype(float))):
            spent, weights = intervals.cost[chosen].sum(), intervals.weight[chosen]
            if (left := min(best.cost, budget) - spent) <= 0:
                break
            room = problem.max_channels - int(np.count_nonzero(weights))
            rest = problem._replace(shortfall=-margins, max_channels=room)
            added, open_bound, found = choose_channels(rest, plain, left)
            best = cheaper(best, Mix(spent + added, np.array([ray]), weights + found[:1]))
            bound = min(bound, spent + open_bound)
    return Outcome(best, min(bound, best.cost))


def _search_rays(problem: Problem, grid: Grid, limit: float) -> Outcome:
    """On one channel, price the first feasible point of each ray."""
    best, rows = no_mix(1), np.arange(len(problem.prototypes))
    if not (rays := cheapest_rays(problem, rows, grid.shifted_cost(problem, limit, 1), np.inf)):
        return Outcome(best, limit)
    rows, weights = (np.ravel([ray[field] for ray in rays]) for field in (1, 2))
    steps = problem.prototypes[rows] - problem.x
    nudged, is_short = weights.copy(), np.ones(len(rows), bool)
    for nudge in NUDGES:
        nudged[is_short] = np.minimum(weights[is_short] * nudge, 1.0)
        mixes = np.clip(problem.x + nudged[:, None] * steps, problem.lower, problem.upper)
        is_short[:] = (forest_scores(problem.forest, mixes) < 0).any(axis=1)
        if not is_short.any():
            break
    # A cell that no weight hits in floating point gives no answer, but it still limits the bound.
    mixes[is_short] = problem.x + weights[is_short, None] / NUDGES[-1] * steps[is_short]
    costs = problem.channel_penalty + (grid.round(mixes) - problem.x) ** 2 @ problem.weight
    if not is_short[rank := np.where(is_short, np.inf, costs).argmin()]:
        best = Mix(costs[rank], rows[[rank]], nudged[[rank], None])
    return Outcome(best, min(costs.min(), limit))


def _at_least(intervals: Intervals, problem: Problem, grid: Grid) -> Intervals:
    """Return the intervals at costs that their rounded series do not go below."""
    reach = np.sqrt(problem.by_channel(problem.weight * grid.error() ** 2).sum(axis=1))
    penalty = problem.channel_penalty * (intervals.weight > 0)
    length = np.sqrt(np.abs(intervals.cost - penalty)) - reach.repeat(np.diff(intervals.first))
    return intervals._replace(cost=penalty + np.maximum(length, 0.0) ** 2)


def _as_rounded(intervals: Intervals, problem: Problem, grid: Grid, end: Floats) -> Intervals:
    """Return the intervals toward `end` at the cost of their rounded series."""
    channel = np.repeat(np.arange(problem.n_channels), np.diff(intervals.first))
    rank = np.arange(len(channel)) - intervals.first[channel]
    weights = np.minimum(np.outer([1 / NUDGES[-1], 1.0, NUDGES[2]], intervals.weight), 1.0)
    before, at, after = (_rounded_costs(problem, grid, end, intervals.first, w) for w in weights)
    # Each interval begins where some point is rounded further, so one that costs no more is short.
    is_short = (rank > 0) & (at <= np.maximum(before, np.roll(at, 1)))
    cost = np.where(is_short, after, at) + problem.channel_penalty * (rank > 0)
    return intervals._replace(cost=cost, weight=np.where(is_short, weights[2], weights[1]))


def _combinations(intervals: Intervals, on_grid: Bools, limit: float) -> tuple[Ints, float]:
    """Return the choices that cost less than `limit`, cheapest first, and where the list ends."""
    first, cutoff = intervals.first, np.inf
    choices = first[None, :-1]
    for channel in np.flatnonzero(on_grid):
        options = np.arange(first[channel], first[channel + 1])
        choices = np.repeat(choices, len(options), axis=0)
        choices[:, channel] = np.resize(options, len(choices))
        costs: Floats = intervals.cost[choices].sum(axis=1)
        order = np.argsort(costs, kind="stable")[: np.count_nonzero(costs < limit)]
        order = order[(choices[order] > first[:-1]).sum(axis=1) <= intervals.max_moved]
        if len(intervals.forest.bias) == 1 and intervals.max_moved > len(on_grid) and len(order):
            # With one margin, a dearer choice is of use only if it gains more.
            margins = forest_scores(intervals.forest, choices[order].astype(float))[:, 0]
            order = order[np.diff(np.maximum.accumulate(margins), prepend=-np.inf) > 0]
        cutoff = costs[order[MAX_COMBINATIONS:]].min(initial=cutoff)
        choices = choices[order[:MAX_COMBINATIONS]]
    return choices, cutoff
