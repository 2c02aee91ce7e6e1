"""Pose a query as a `Problem`."""

from dataclasses import dataclass

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.problem import Problem
from tscf.models.trees.forest import Forest
from tscf.models.trees.reading import ScoreModel
from tscf.query import Query

# Stands in for a weight of zero, relative to the largest cost, so that ties go to the closest.
TIE_BREAK = 1e-9
# How far below a threshold a sum of leaves that equals it can come out.
SUM_ERROR = 1e-13


@dataclass(frozen=True)
class Posing:
    """The parts of the problem that are the same for every query."""

    model: ScoreModel
    fee: float
    channel_weights: Floats  # lambda_2 included
    spread: Floats  # each channel's range in the data, (C, 1)
    margin: float
    max_prototypes: int | None
    n_candidates: int | None
    taper: int

    def pose(self, query: Query) -> tuple[Problem, Ints]:
        """Return the problem, and the row in the data of each of its prototypes."""
        n_channels, length = query.x.shape
        x = query.x.ravel().copy()
        ends, rows = query.prototypes.reshape(-1, len(x)), query.prototype_rows
        if query.constraints.editable.all():
            ends = ends.copy()
        else:
            share = _ramp(query.constraints.editable, self.taper).ravel()
            ends = np.where(share == 1, ends, x + share * (ends - x))
        weight = np.repeat(self.channel_weights, length)
        if not weight.all():
            squares = ((ends - x) ** 2).max(axis=0)
            tiny = TIE_BREAK * ((self.fee + weight @ squares) or 1.0) / (squares.sum() or 1.0)
            weight = np.where(weight > 0, weight, tiny)
        if self.n_candidates is not None and self.n_candidates < len(ends):
            nearest = np.argsort((ends - x) ** 2 @ weight, kind="stable")[: self.n_candidates]
            ends, rows = ends[nearest], rows[nearest]
        ties_win = self.model.exact.any() and self.model.tie_order[0] == query.target_number
        ties_win = bool(ties_win and not self.margin and not self.model.is_probability)
        required = -SUM_ERROR if ties_win else self.margin + self.model.error(x[None])[0]
        forest, slopes, shortfall = self._leads(x, query.target_number, required)
        problem = Problem(
            x=x,
            ends=ends,
            lower=query.constraints.lower.ravel().copy(),
            upper=query.constraints.upper.ravel().copy(),
            clearance=(1e-11 * self.spread + 4e-15 * np.abs(query.x)).ravel(),
            weight=weight,
            anchor=np.zeros(len(x)),
            forest=forest,
            slopes=slopes,
            shortfall=shortfall,
            offset=0.0,
            fee=self.fee,
            n_channels=n_channels,
            max_prototypes=min(self.max_prototypes or len(ends), len(ends)),
            ties_win=ties_win,
        )
        return problem, rows

    def in_float32(self, problem: Problem) -> Problem:
        """Return the problem as the model sees it when a series is held in float32."""
        return problem._replace(
            forest=problem.forest._replace(threshold=self.model.float32_threshold),
            shortfall=problem.shortfall + self.model.float32_error @ np.abs(problem.x),
        )

    def with_ties(self, problem: Problem) -> Problem:
        """Return the problem in which a tie counts as a win."""
        bias = problem.forest.bias + 2 * self.model.rounding
        return problem._replace(forest=problem.forest._replace(bias=bias))

    def _leads(self, x: Floats, target: int, required: float) -> tuple[Forest, Floats, Floats]:
        """Turn class scores into the target's lead over each rival, less the lead required."""
        forest, coefficients = self.model.forest, self.model.coefficients
        rivals = [number for number in range(len(forest.bias)) if number != target]
        bias = forest.bias[target] - forest.bias[rivals] - required
        value = forest.value[:, target, None] - forest.value.take(rivals, axis=1)
        if coefficients is None:
            return forest._replace(value=value, bias=bias), np.zeros((0, len(x))), np.zeros(0)
        slopes = np.ascontiguousarray(coefficients[target] - coefficients[rivals])
        return forest._replace(value=value, bias=np.zeros(len(rivals))), slopes, -bias - slopes @ x


def _ramp(editable: Bools, taper: int) -> Floats:
    """Return the share of a change that each point takes: none if frozen, rising beside that."""
    times = np.arange(editable.shape[1])
    before = np.maximum.accumulate(np.where(editable, -np.inf, times), axis=1)
    after = np.minimum.accumulate(np.where(editable, np.inf, times)[:, ::-1], axis=1)[:, ::-1]
    return np.minimum(np.minimum(times - before, after - times) / (taper + 1), 1.0)
