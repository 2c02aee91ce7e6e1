"""The optimisation problem as plain arrays, shared by the search kernels and the Pyomo model.

A series is flat here: point ``p`` is channel ``p // T`` at time ``p % T``.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.models.trees.forest import Forest


class Problem(NamedTuple):
    """Minimise ``fee * channels changed + sum(weight * (change - anchor) ** 2) + offset``.

    Each channel of the counterfactual is a convex mix of `x` and at most `max_prototypes` rows
    of `ends`, within `lower` and `upper`. It wins when each score of `forest` is zero or more and
    ``slopes @ change >= shortfall``. A tree model has no slopes, and a linear model no trees.
    """

    x: Floats
    ends: Floats  # (B, P): where full weight on a prototype takes each point
    lower: Floats
    upper: Floats
    clearance: Floats  # how far to keep from a cut, so that rounding cannot cross it
    weight: Floats
    anchor: Floats  # zero, except along a warping path
    forest: Forest  # scores the target's lead over each rival, less the lead required
    slopes: Floats
    shortfall: Floats
    offset: float
    fee: float
    n_channels: int
    max_prototypes: int
    ties_win: bool = False  # true where a decision threshold counts equality for the target


class Mix(NamedTuple):
    """A solution: rows of `Problem.ends`, and their ``(prototypes, channels)`` weights."""

    cost: float
    prototypes: Ints
    weights: Floats

    def trimmed(self) -> "Mix":
        """Return the mix without unused prototypes, heaviest first."""
        totals = self.weights.sum(axis=1)
        order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
        return Mix(self.cost, self.prototypes[order], self.weights[order])

    def heaviest(self, count: int) -> "Mix":
        """Return at most `count` of the prototypes, as a start that has yet to be scored."""
        whole = self.trimmed()
        return Mix(np.inf, whole.prototypes[:count], whole.weights[:count])


class Outcome(NamedTuple):
    """The best mix found, and a cost that no mix goes below. Either may be infinite."""

    best: Mix
    bound: float

    def is_proved(self, gap: float) -> bool:
        """Tell whether the mix is optimal within a relative `gap`, or none exists."""
        return self.bound >= self.best.cost * (1 - gap)

    def join(self, other: "Outcome") -> "Outcome":
        """Combine two outcomes of the same problem."""
        return Outcome(cheaper(self.best, other.best), max(self.bound, other.bound))


def no_mix(n_channels: int) -> Mix:
    """Return the mix that stands for none found."""
    return Mix(np.inf, np.zeros(0, dtype=np.int64), np.zeros((0, n_channels)))


def cheaper(first: Mix, second: Mix) -> Mix:
    """Return the cheaper mix, or the first of equals."""
    return second if second.cost < first.cost else first


def highest_cost(problem: Problem) -> float:
    """Return a cost that no mix reaches."""
    centre = problem.x + problem.anchor
    lower, upper = hull(problem)
    farthest = np.maximum(upper - centre, centre - lower)
    worst = problem.weight @ farthest**2 + problem.offset + problem.fee * problem.n_channels
    return float(1.01 * worst + np.finfo(float).tiny)


def hull(problem: Problem) -> tuple[Floats, Floats]:
    """Return the range of values that each point can take."""
    lower = np.maximum(np.minimum(problem.ends.min(axis=0), problem.x), problem.lower)
    upper = np.minimum(np.maximum(problem.ends.max(axis=0), problem.x), problem.upper)
    return lower, upper
