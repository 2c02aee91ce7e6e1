"""Put sets of pieces to the model, within the budget, and keep the best answer so far."""

from typing import NamedTuple

import numpy as np

from tscf.contract.constraint_kinds import KeepTotal
from tscf.data.arrays import Bools, Floats
from tscf.explainers.splice.pieces import PIECE, SIZES, Material, Records, blend, log_cost
from tscf.models.batching import chunks
from tscf.models.targets import BARELY
from tscf.query import Query


class Candidate(NamedTuple):
    """A set of pieces, and how it did."""

    pieces: Records
    robustness: float
    log_cost: float


class Scored(NamedTuple):
    """Sets of pieces, each a row of `sets`, and how the first of them did."""

    pieces: Records
    sets: Bools
    robustness: Floats
    log_costs: Floats

    def candidate(self, row: int) -> Candidate:
        """Return one of those scored."""
        return Candidate(self.pieces[self.sets[row]], self.robustness[row], self.log_costs[row])


class Scorer:
    """`best` is the cheapest candidate that reaches `goal` or else the firmest; `series` is its."""

    def __init__(self, query: Query, material: Material, offsets: bool = False) -> None:
        self._totals = query.constraints.find(KeepTotal) if offsets else None
        self.query, self.material, self.goal = query, material, max(query.required, BARELY)
        self.best, self.series = Candidate(np.zeros(0, PIECE), -np.inf, np.inf), query.x

    @property
    def affordable(self) -> int:
        """How many more series can be scored. The first always is."""
        return max(
            self.query.budget.affordable // self.query.measure_rows,
            int(self.best.robustness == -np.inf),
        )

    @property
    def is_valid(self) -> bool:
        """Whether the best answer meets the target at all."""
        return self.best.robustness > 0

    @property
    def is_firm(self) -> bool:
        """Whether the best answer reaches the goal."""
        return self.best.robustness >= self.goal

    def score(self, pieces: Records, sets: Bools) -> Scored:
        """Score the allowed series nearest to each set's, for as many as the budget allows."""
        robustness, costs, limits = np.zeros(0), np.zeros(0), self.query.constraints
        for rows in chunks(len(sets), self.query.x.size):
            part = sets[rows][: self.affordable]
            if not len(part):
                break
            batch, sums = blend(pieces, part, self.material)
            if self._totals is not None:  # The whole channel makes up for what the pieces add.
                shares = limits.editable / np.maximum(limits.editable.sum(axis=1), 1)[:, None]
                excess = (batch - self.query.x).sum(axis=2, keepdims=True)
                batch = batch - excess * shares * self._totals.channels[:, None]
            batch = batch if limits.is_box else limits.project(batch)
            squares, points, count = (part @ sums[:, SIZES]).T
            reached, cost = self.query.measure(batch), log_cost(squares, points, count)
            if np.isfinite(self.material.tapers[0, 0, 0]):
                # Projecting onto max_points cuts the tapers off, so such a series does not count.
                reached[points > (limits.max_points or np.inf)] = -1e3
            i = np.lexsort((cost, -np.minimum(reached, self.goal)))[0]
            if self._rank(reached[i], cost[i]) < self._rank(*self.best[1:]):
                self.best = Candidate(pieces[part[i]], reached[i], cost[i])
                self.series = batch[i].copy()
            robustness, costs = np.append(robustness, reached), np.append(costs, cost)
            if len(part) < len(sets[rows]):
                break
        return Scored(pieces, sets, robustness, costs)

    def _rank(self, robustness: float, cost: float) -> tuple[float, float]:
        return -min(robustness, self.goal), cost
