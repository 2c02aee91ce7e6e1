"""Glacier's stages, in order: reach the goal, lower the cost, and finish.

Without a price on stretches this solves the paper's problem: Adam descends among the points
themselves, and `refine` makes the change short and sparse. Such a change leans on what is peculiar
to one fit of the model. With a price, Adam descends only along the ways to the nearest prototypes,
and `reshape` keeps a few stretches of the result. Every stage ends when the budget does.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tscf.contract.constraint_set import Limits
from tscf.data.arrays import Floats
from tscf.explainers.glacier import restarts
from tscf.explainers.glacier.descent import descend
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective
from tscf.explainers.glacier.prune import prune
from tscf.explainers.glacier.refine import pull_back, refine
from tscf.explainers.glacier.spaces import PointSpace, Space, SpanSpace
from tscf.explainers.glacier.splits import cross_splits, has_trees, split_importance
from tscf.explainers.glacier.stretches import blend_width, importance, reshape
from tscf.explainers.glacier.support import best_support
from tscf.models.batching import rows_per_call
from tscf.query import Query

# Rounds of `reshape` go on until this many in a row save less than this share of the cost. More
# rounds spend rows on distance, and fit the one model more closely.
MAX_ROUNDS, PATIENCE, MIN_PROGRESS = 8, 3, 0.02
# Rows that earlier stages leave for the line search and the pruning, and that a round takes beside
# its probes.
LAST_ROWS, ROUND_ROWS = 8, 8
# With fewer rows than this, a descent may not arrive, and it must leave some to later stages.
SMALL_BUDGET = 200
# The prototypes whose mean is followed first. More are smoother, and less like x.
N_AVERAGED = 6
# Rounds spent on the problem without its other constraints, and the multiples of that answer which
# are then moved onto them. More of either meet tight limits more often, and more slowly.
RELAXED_ROUNDS, LENGTHS = 3, np.array([[1.0], [1.2], [1.5], [2.0], [3.0], [6.0]])
# The pieces of that answer that are weighed, to choose the points. More choose more finely.
N_WEIGHED = 48


class Options(NamedTuple):
    """The explainer's settings that a search reads. `probe_width` is None unless it is smooth."""

    learning_rate: float
    max_iter: int
    gradient_subsample: int | None
    probe_width: float | None


class Search:
    """The search for one series.

    Parameters
    ----------
    prototypes : ndarray of shape (n, C, T)
        The ones to start from and to follow, best first.
    known_directions : callable
        Returns the directions of `ProbeBasis`, which most searches never need.
    """

    def __init__(
        self,
        query: Query,
        space: Space,
        options: Options,
        prototypes: Floats,
        known_directions: Callable[[], Floats],
    ) -> None:
        self.objective = Objective(query, space, options.probe_width is not None)
        self._space, self._options, self._known_directions = space, options, known_directions
        self._prototypes, self._nearest = prototypes, space.toward(prototypes)
        if query.output_target.is_graded and space.stretch_penalty and len(prototypes) > 2:
            # Where series are aligned, a mean is closer than any one of them, and as firm.
            self._nearest = np.vstack([self._nearest[:N_AVERAGED].mean(axis=0), self._nearest])
        self._spent, self._has_crossed = 0, False
        self._gradients: Gradients | None = None

    @property
    def n_iterations(self) -> int:
        """The gradients taken so far, of which a round of `reshape` takes one."""
        return self._spent + (self._gradients.n_iterations if self._gradients else 0)

    def reach_goal(self) -> None:
        """Try each way to a feasible position in turn, until one arrives."""
        objective, space = self.objective, self._space
        if not objective.is_met:
            self._start()
        if not (objective.is_met or space.query.constraints.is_box) and isinstance(
            space, PointSpace
        ):
            with objective.stage(2 * LAST_ROWS):
                if self._follow_relaxed(space):
                    return
        self._persist()

    def retarget(self, query: Query) -> None:
        """Go on from the incumbent, toward an easier goal."""
        best, self._spent, self._gradients = self.objective.best, self.n_iterations, None
        self.objective = Objective(query, self._space, self.objective.is_smooth)
        self.objective.best = best._replace(measure=-np.inf)
        with self.objective.stage():
            self.objective.offer(best.position[None])
        self.reach_goal()

    def improve(self, overshoot: float) -> None:
        """Lower the cost of a feasible incumbent. A smooth measure ends within `overshoot`."""
        objective = self.objective
        with objective.stage(LAST_ROWS):
            if self._space.stretch_penalty:
                self._reshape(MAX_ROUNDS)
            elif not self._has_crossed:
                refine(objective, self._point_gradients())
        with objective.stage():
            pull_back(objective, overshoot)
            while self._space.stretch_penalty and prune(objective):
                pull_back(objective, overshoot)

    def best_series(self) -> Floats:
        """Return the incumbent or, if the budget ended before any was valid, a prototype."""
        if self.objective.best.measure <= 0 and self.objective.affordable <= LAST_ROWS:
            allowed = self._prototypes[self._space.query.constraints.allows(self._prototypes)]
            return allowed[0] if len(allowed) else self.objective.best.series
        return self.objective.best.series

    def _start(self) -> None:
        """Take the ways to a feasible position that usually arrive."""
        objective, space = self.objective, self._space
        has_price = space.stretch_penalty > 0
        # A piecewise constant model is flat at x, and a descent may not fit a small budget.
        if has_price or not objective.is_smooth or objective.affordable < SMALL_BUDGET:
            with objective.stage():
                restarts.along_lines(objective, self._nearest, coarse=has_price)
        if objective.is_smooth and has_price and len(self._nearest):
            self._descend_in_span()
        elif objective.is_smooth:
            self._descend()
        # Single points are peculiar to one fit, so an answer that is to last does without them.
        may_cross = isinstance(space, PointSpace) and not (has_price and objective.query.required)
        if may_cross and has_trees(objective.query):
            cost = objective.cost
            with objective.stage(LAST_ROWS):
                cross_splits(objective, self._pace if has_price else np.inf)
            self._has_crossed = objective.cost < cost

    def _persist(self) -> None:
        """Take the slower ways, unless the goal is met."""
        if not self.objective.is_met and self._gradients is None:
            self._descend()
        if not self.objective.is_met:
            with self.objective.stage(LAST_ROWS):
                restarts.restart(self.objective, self._point_gradients(), self._nearest)

    def _descend(self) -> None:
        with self.objective.stage(2 * LAST_ROWS):
            descend(self.objective, self._point_gradients(), self._options.learning_rate)

    def _descend_in_span(self) -> None:
        """Solve the problem among the mixes of the ways to the prototypes."""
        span = SpanSpace(self._space, self._nearest)
        inner = Objective(replace(self.objective.query, constraints=span.relaxed), span, True)
        gradients = self._new_gradients(inner, np.zeros((0, len(span.lower))))
        with inner.stage(min(inner.query.budget.affordable // 2, SMALL_BUDGET)):
            descend(inner, gradients, self._options.learning_rate)
            if inner.is_met:
                refine(inner, gradients)
        self._spent += gradients.n_iterations
        # Moving it onto further constraints may take some of its gain.
        lengths = LENGTHS[: 1 if self._space.query.constraints.is_box else 3]
        with self.objective.stage():
            self.objective.offer(lengths * self._space.toward(inner.best.series[None]))

    def _follow_relaxed(self, space: PointSpace) -> bool:
        """Solve the problem within the box alone, and look for an allowed answer like that one.

        Where changes are counted, that takes a search of the best points. Tell whether that
        found a valid answer.
        """
        limits, relaxed = space.query.constraints, self._under(space, space.relaxed)
        relaxed._start()
        guide = relaxed.objective
        if guide.best.measure <= guide.at_x:
            return False
        guide.accept(guide.best)
        relaxed._reshape(RELAXED_ROUNDS)
        self._spent += relaxed.n_iterations
        candidates = np.vstack([LENGTHS * guide.best.position, self._nearest[:2]])
        if not (limits.max_channels or limits.max_stretches or limits.max_points):
            self.objective.offer(candidates)
            return False
        for weights in self._importances(guide):
            support = best_support(weights * (limits.lower < limits.upper), limits)
            narrow = self._under(space, limits.freeze(space.query.x, ~support))
            if narrow._space.upper.any() or narrow._space.lower.any():
                narrow.objective.offer(candidates)
                narrow._persist()
                self._spent += narrow.n_iterations
                self.objective.consider(*(np.array([part]) for part in narrow.objective.best))
            if self.objective.best.measure > 0:
                return True
        return False

    def _importances(self, guide: Objective) -> Iterator[Floats]:
        """Yield guesses at how much each point matters, the likeliest first."""
        if has_trees(guide.query):
            yield split_importance(guide)
        if guide.query.output_target.is_graded:
            yield importance(guide, N_WEIGHED)
        yield self._basis[1].reshape(guide.space.grid) ** 2
        if guide.is_smooth:
            yield np.abs(self._point_gradients().at(guide.best.position)).reshape(guide.space.grid)

    def _reshape(self, n_rounds: int) -> None:
        objective, ways, n_failures = self.objective, self._nearest, 0
        width = blend_width(self._pace, self._space.grid[1])
        most = self._options.gradient_subsample or max(rows_per_call(len(self._space.lower)), 50)
        for number in range(min(n_rounds, self._options.max_iter - self.n_iterations)):
            # A small budget is shared between two rounds.
            rows = objective.affordable // (2 if objective.affordable > 50 else 1) - ROUND_ROWS
            n_probes = most if has_trees(objective.query) else min(most, rows)
            if n_failures == PATIENCE or rows < 2:
                return
            cost, self._spent = objective.cost, self._spent + 1
            donor = ways[number % len(ways)] if len(ways) else 1.5 * objective.best.position
            reshape(objective, donor, max(n_probes // 2, 1), width)
            n_failures = n_failures + 1 if objective.cost > (1 - MIN_PROGRESS) * cost else 0

    def _under(self, space: PointSpace, limits: Limits) -> "Search":
        """Return a search for the same goal under other limits."""
        query = replace(self.objective.query, constraints=limits)
        options = self._options._replace(max_iter=self._options.max_iter - self.n_iterations)
        return Search(query, space.under(limits), options, self._prototypes, self._known_directions)

    def _new_gradients(self, objective: Objective, basis: Floats) -> Gradients:
        _, max_iter, count, width = self._options
        count = min(count or len(objective.space.lower), max(objective.affordable // 3, 1))
        return Gradients(objective, basis, count, width, max_iter - self.n_iterations)

    def _point_gradients(self) -> Gradients:
        self._gradients = self._gradients or self._new_gradients(self.objective, self._basis)
        return self._gradients

    @cached_property
    def _basis(self) -> Floats:
        """The directions to probe, of which the first two lead from one class to the other."""
        if not isinstance(self._space, PointSpace):
            return self._nearest
        known = self._known_directions()
        return np.concatenate([known[:2], self._nearest[:1], known[2:]])

    @cached_property
    def _pace(self) -> float:
        """The mean difference between neighbouring steps of x and the prototypes, in spreads."""
        series = np.concatenate([self._space.query.x[None], self._prototypes]) / self._space.scale
        editable = self._space.query.constraints.editable
        steps = np.diff(series)[:, editable[:, 1:] & editable[:, :-1]]
        return float(np.abs(steps).mean()) if steps.size else np.inf
