"""The optimisation problem as plain arrays, shared by the search kernels and the Pyomo model.

Throughout this package a series is flat: point ``p`` is channel ``p // T`` at time ``p % T``.
"""

import functools
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.models.compiled.forest import forest_scores
from tscf.models.compiled.nodes import Forest, join_forests

# Weights that add up to within this of one leave nothing of x.
FULL_WEIGHT_TOLERANCE = 1e-12


class Problem(NamedTuple):
    """Minimise ``channel_penalty * channels changed + sum(weight * (change - anchor) ** 2)``.

    Each channel of the counterfactual is a convex mix of `x` and at most `max_prototypes` rows
    of `prototypes`, within `lower` and `upper`, and at most `max_channels` change. It is
    *feasible* when no *margin* is negative: neither a score of `forest`, nor an entry of
    ``slopes @ change - shortfall``.
    """

    x: Floats
    prototypes: Floats  # (B, P): where full weight on a prototype takes each point
    lower: Floats
    upper: Floats
    weight: Floats
    anchor: Floats  # zero, except along a warping path
    forest: Forest
    slopes: Floats
    shortfall: Floats
    offset: float  # a constant added to the cost
    channel_penalty: float
    n_channels: int
    max_prototypes: int
    max_channels: int
    clearance: float = 0.0  # kept from each threshold, as a share of the values there

    @property
    def counts_channels(self) -> bool:
        """Whether it matters how many channels change."""
        return self.channel_penalty > 0 or self.max_channels < self.n_channels

    def by_channel(self, values: Floats) -> Floats:
        """Return flat series as ``(..., C, T)``."""
        return values.reshape(*values.shape[:-1], self.n_channels, len(self.x) // self.n_channels)

    def series(self, mix: "Mix") -> Floats:
        """Return the series for a mix. A point that no prototype moves is x's, bit for bit."""
        origin, used = self.by_channel(self.x), self.by_channel(self.prototypes[mix.prototypes])
        is_full = mix.weights.sum(axis=0) > 1 - FULL_WEIGHT_TOLERANCE
        if is_full.any():  # Starting from a prototype, values that all share come out exactly.
            heaviest = used[mix.weights.argmax(axis=0), np.arange(self.n_channels)]
            origin = np.where(is_full[:, None], heaviest, origin)
        series = origin + np.einsum("bj,bjt->jt", mix.weights, used - origin)
        return np.minimum(np.maximum(series.ravel(), self.lower), self.upper)

    def cost(self, series: Floats) -> float:
        """Return the objective at a series."""
        change = series - self.x
        n_changed = np.count_nonzero(self.by_channel(change).any(axis=1))
        distance = self.weight @ (change - self.anchor) ** 2 + self.offset
        return float(self.channel_penalty * n_changed + distance)

    def is_feasible(self, series: Floats) -> bool:
        """Tell whether no margin is negative at a series."""
        is_short = (self.slopes @ (series - self.x) < self.shortfall).any()
        return not (is_short or (forest_scores(self.forest, series[None]) < 0).any())

    def resting_cost(self) -> float:
        """Return the cost of x itself, which is zero except along a warping path."""
        return float(self.weight @ self.anchor**2 + self.offset)

    def highest_cost(self) -> float:
        """Return a cost that no mix reaches."""
        centre, (lower, upper) = self.x + self.anchor, self.hull()
        distance = self.weight @ np.maximum(upper - centre, centre - lower) ** 2 + self.offset
        return float(1.01 * (distance + self.channel_penalty * self.n_channels) + 1e-300)

    def hull(self) -> tuple[Floats, Floats]:
        """Return the range of values that each point can take."""
        lower = np.maximum(np.minimum(self.prototypes.min(axis=0), self.x), self.lower)
        return lower, np.minimum(np.maximum(self.prototypes.max(axis=0), self.x), self.upper)

    def distances(self) -> Floats:
        """Return each prototype's weighted squared distance from x."""
        steps = self.prototypes - self.x
        return np.square(steps, out=steps) @ self.weight

    def nearest_first(self) -> Ints:
        """Return the prototypes in order of their distance from x."""
        return np.argsort(self.distances(), kind="stable")


class Mix(NamedTuple):
    """Some rows of `Problem.prototypes`, with a weight for each of them in each channel."""

    cost: float  # infinite unless the mix is known to be feasible
    prototypes: Ints
    weights: Floats

    def trimmed(self, count: int | None = None) -> "Mix":
        """Return the mix with its heaviest `count` prototypes first, and no unused ones."""
        totals = self.weights.sum(axis=1)
        order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)][:count]
        return Mix(self.cost, self.prototypes[order], self.weights[order])

    def limited(self, problem: Problem, preferred: "Mix") -> "Mix":
        """Return the mix on `max_channels` channels: `preferred`'s, then the most changed."""
        change = problem.by_channel((problem.series(self) - problem.x) ** 2 * problem.weight)
        order = np.lexsort((-change.sum(axis=1), ~preferred.weights.any(axis=0)))
        return self._replace(weights=self.weights * (np.argsort(order) < problem.max_channels))


class Outcome(NamedTuple):
    """What every search returns: its best mix, and a cost that no mix goes below.

    The mix's cost is infinite if none was found, and the bound is infinite if none exists.
    """

    best: Mix
    bound: float = 0.0
    solver: str = "search"
    error: str = ""  # why a solver failed

    def is_proved(self, gap: float) -> bool:
        """Tell whether the mix is optimal within a relative `gap`, or none exists."""
        return self.bound >= self.best.cost * (1 - gap)

    def join(self, later: "Outcome") -> "Outcome":
        """Return the better mix and the better bound of two outcomes of the same problem."""
        solver = self.solver if later.solver == "search" else later.solver
        best, bound = cheaper(self.best, later.best), max(self.bound, later.bound)
        return Outcome(best, bound, solver, later.error or self.error)


def no_mix(n_channels: int) -> Mix:
    """Return the mix that stands for none found."""
    return Mix(np.inf, np.zeros(0, dtype=np.int64), np.zeros((0, n_channels)))


def cheaper(first: Mix, second: Mix) -> Mix:
    """Return the cheaper mix, or the first of equals."""
    return second if second.cost < first.cost else first


class Margins(NamedTuple):
    """The three fields of `Problem` that say which series are feasible."""

    forest: Forest
    slopes: Floats
    shortfall: Floats


@functools.cache
def no_margins(n_points: int) -> Margins:
    """Return the margins under which every series is feasible."""
    nodes, none = np.zeros(0, np.int64), np.zeros(0)
    forest = Forest(nodes, nodes, none, nodes.reshape(0, 2), none.reshape(0, 0), none)
    return Margins(forest, none.reshape(0, n_points), none)


def join_margins(parts: list[Margins]) -> Margins:
    """Return the margins that hold where all the parts' do."""
    if len(parts) == 1:
        return parts[0]
    from scipy.linalg import block_diag

    forests, slopes, shortfalls = zip(*parts)
    forest = join_forests(
        forests,
        block_diag(*(forest.value for forest in forests)),
        np.concatenate([forest.bias for forest in forests]),
    )
    return Margins(forest, np.concatenate(slopes), np.concatenate(shortfalls))
