"""The problem that every stage works on, and the best answer to it so far.

::

    minimise  cost(change)  subject to  measure(x + change) >= required,  and the constraints

`measure` is the query's: positive where the wish is met, and larger where it is met more firmly.
A position that meets the inequality is feasible. Until one is known, the firmest is the best.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.spaces import Space
from tscf.models.batching import chunks
from tscf.query import Query


class Point(NamedTuple):
    """A position, and its measure."""

    position: Floats
    measure: float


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
        self.best, self.cost = Point(np.zeros(len(space.lower)), -np.inf), np.inf
        self._at_x: float | None = None

    @property
    def at_x(self) -> float:
        """The measure of x itself, which the first batch takes along."""
        if self._at_x is None:
            self.probe(self.best.position[None][:0])
        return float(self._at_x or 0.0)

    @property
    def is_met(self) -> bool:
        """Whether the incumbent is feasible."""
        return self.best.measure >= self.required

    def probe(self, positions: Floats) -> Floats:
        """Return the measure at positions that are no candidates."""
        count = len(positions)
        if self._at_x is None:
            positions = np.concatenate([positions, np.zeros((1, positions.shape[1]))])
        parts = chunks(len(positions), self.query.x.size)
        measures = np.concatenate(
            [self.query.measure(self.space.series(positions[p])) for p in parts]
        )
        self._at_x = measures[-1] if self._at_x is None else self._at_x
        return measures[:count]

    def offer(self, positions: Floats) -> Floats:
        """Return the measure at candidates, and make the best the incumbent if it is better."""
        positions = self.space.clip(positions)
        measures = self.probe(positions)
        rows = np.flatnonzero(measures >= self.required)
        if len(rows):
            costs = self.space.cost(positions[rows])
            if costs.min() < self.cost:
                row, self.cost = rows[costs.argmin()], costs.min()
                self.best = Point(positions[row], measures[row])
        elif measures.max() > self.best.measure and not self.is_met:
            self.best = Point(positions[measures.argmax()], measures.max())
        return measures
