"""Values on a grid: the answer is the rounded mix, while costs and proofs are about the mix.

A point may keep its own value, or take a multiple of its step within its bounds. It is rounded to
the nearest of those, halves to even. That is monotone, so

    rounded(v) > threshold   <=>   v > the midpoint of the allowed values on either side of it

and a tree on rounded values is a tree on the mix. So is a linear function: it is a sum of stumps,
one for each midpoint.
"""

from typing import NamedTuple

import numpy as np

from tscf.contract.constraint_kinds import Step
from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.margins import Margins
from tscf.models.compiled.forest import LEAF, Forest

# Each is searched like a tree. With more than this the grid is fine, and rounding matters little.
MAX_STUMPS = 20_000


class Grid(NamedTuple):
    """The values that each point of a flat series may take. A step of zero allows any."""

    x: Floats
    lower: Floats
    upper: Floats
    step: Floats
    skipped: Floats  # a multiple that is not allowed, or NaN

    def round(self, series: Floats) -> Floats:
        """Return a series, or a batch, on the grid."""
        if not self.step.any():
            return series
        points, rounded = np.flatnonzero(self.step), series.copy()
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
        # Beside a bound that is off the grid, rounding goes further than half a step.
        bounds = np.array([self.lower, self.upper])
        is_on_grid = (Step(self.x, self.step).nearest(bounds) == bounds).all(axis=0)
        error = self.step * moves / (1 + (is_on_grid & np.isnan(self.skipped)))
        return margins._replace(shortfall=shortfall - slack * np.abs(slopes) @ error)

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
        x, lower, upper, step, skipped = (field[points] for field in self)
        nearest = Step(x, step).nearest

        def down(limit: Floats) -> Floats:
            return nearest(nearest(limit) - step * (nearest(limit) > limit))

        below = down(np.minimum(values, upper))
        above = np.maximum(nearest(down(values) + step), -down(-lower))
        below = np.where(below == skipped, nearest(below - step), below)
        above = np.where(above == skipped, nearest(above + step), above)
        below, above = (
            np.where(below < lower, -np.inf, below),
            np.where(above > upper, np.inf, above),
        )
        below = np.where(x <= values, np.maximum(below, x), below)
        above = np.where(x > values, np.minimum(above, x), above)
        middle = (below + above) / 2
        return (
            below,
            np.where(nearest(middle) == above, np.nextafter(middle, -np.inf), middle),
            above,
        )
