"""The problem that every stage works on, and the best answer to it so far.

::

    minimise  cost(change)  subject to  measure(x + change) >= required,  and the constraints

`measure` is the query's: positive where the wish is met, and larger where it is met more firmly.
A position that meets the inequality is feasible. Until one is known, the firmest is the best.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.spaces import Space
from tscf.models.batching import chunks
from tscf.query import Query


class Point(NamedTuple):
    """A position, the allowed series there, and its measure."""

    position: Floats
    series: Floats
    measure: float


class OutOfBudgetError(Exception):
    """The time or the rows left do not cover a batch. This ends a stage, and never the search."""


class Objective:
    """Puts positions to the model, and remembers the best.

    Attributes
    ----------
    is_smooth : bool
        False for a model that is piecewise constant, such as a forest.
    best : Point
        The incumbent, and `cost` its cost if it is feasible.
    required : float
        The least measure that is feasible. It is above zero.
    """

    def __init__(self, query: Query, space: Space, is_smooth: bool) -> None:
        self.query, self.space, self.is_smooth = query, space, is_smooth
        self.required = max(query.required, np.finfo(float).tiny)
        self.best, self.cost = Point(np.zeros(len(space.lower)), query.x, -np.inf), np.inf
        self._at_x: float | None = None
        self._reserved = 0

    @property
    def is_met(self) -> bool:
        """Whether the incumbent is feasible."""
        return self.best.measure >= self.required

    @property
    def at_x(self) -> float:
        """The measure of x itself, which the first batch takes along."""
        if self._at_x is None:
            self._measure(self.query.x[None][:0])
        return float(self._at_x or 0.0)

    @property
    def affordable(self) -> int:
        """How many more positions this stage may measure."""
        rows = self.query.budget.affordable - self._reserved
        return max(rows // self.query.measure_rows - (self._at_x is None), 0)

    @contextmanager
    def stage(self, reserved: int = 0) -> Iterator[None]:
        """Run a stage until it ends, or until only `reserved` rows are left for later ones."""
        self._reserved = reserved
        with suppress(OutOfBudgetError):
            yield

    def probe(self, positions: Floats) -> Floats:
        """Return the measure at positions that are no candidates, and so need not be allowed."""
        if len(positions) > self.affordable:
            raise OutOfBudgetError
        parts = chunks(len(positions), self.query.x.size)
        return np.concatenate([self._measure(self.space.series(positions[p])) for p in parts])

    def offer(self, positions: Floats) -> Floats:
        """Return the measure at candidates, and make the best the incumbent if it is better.

        Each is first moved onto the constraints. Those past the budget measure minus infinity.
        """
        if not self.affordable:
            raise OutOfBudgetError
        measures = np.full(len(positions), -np.inf)
        for rows in chunks(min(len(positions), self.affordable), self.query.x.size):
            allowed, series = self.space.allowed(positions[rows])
            measures[rows] = self._measure(series)
            self.consider(allowed, series, measures[rows])
        return measures

    def consider(self, positions: Floats, series: Floats, measures: Floats) -> None:
        """Make the best of some measured and allowed candidates the incumbent, if it is better."""
        # x itself is no candidate, though rounding may put it a hair above its own measure.
        measures = np.where(positions.any(axis=1), measures, -np.inf)
        rows = np.flatnonzero(measures >= self.required)
        if len(rows):
            costs = self.space.cost(positions[rows])
            if costs.min() < self.cost:
                row, self.cost = rows[costs.argmin()], costs.min()
                self.best = Point(positions[row], series[row], measures[row])
        elif measures.max() > self.best.measure and not self.is_met:
            row = measures.argmax()
            self.best = Point(positions[row], series[row], measures[row])

    def accept(self, point: Point) -> None:
        """Make a valid point the incumbent, and require no more than it reaches."""
        self.best, self.required = point, min(self.required, point.measure)
        self.cost = self.space.cost(point.position[None])[0]

    def _measure(self, series: Floats) -> Floats:
        if self._at_x is not None:
            return self.query.measure(series)
        measures = self.query.measure(np.concatenate([series, self.query.x[None]]))
        self._at_x = measures[-1]
        # x is known to miss the goal, even where scores that mislead say otherwise.
        self.required = max(self.required, measures[-1] + 1e-9 * abs(measures[-1]))
        return measures[:-1]
