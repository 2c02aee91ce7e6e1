"""Decide what solves a problem: the search, then perhaps the Pyomo model; for DTW, repeatedly."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Ints
from tscf.explainers.prototype import warping
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, no_mix
from tscf.explainers.prototype.search.rays import cheapest_rays
from tscf.explainers.prototype.search.stages import (
    SEARCH_GAP_SHARE,
    finish,
    search_one,
    search_several,
)
from tscf.explainers.prototype.solver.miqp import solve_with_pyomo
from tscf.utils.deadline import Deadline

# DTW also starts from the few rays with the lowest true cost, among as many as this affords.
N_EXTRA_STARTS = 3
MAX_RAYS_MEASURED = 48
MAX_CELLS_MEASURED = 5_000_000


class Solution(NamedTuple):
    """An outcome and how it came about. Only DTW has a path."""

    outcome: Outcome
    solver: str
    error: str
    path: Ints | None = None
    n_iterations: int = 0


@dataclass
class Strategy:
    """The settings and the clock of one call."""

    solver: str
    gap: float
    seed: int
    deadline: Deadline
    rounded: Problem  # the problem as the model sees it in float32
    _used: str = "search"
    _error: str = ""

    def solve(self, problem: Problem) -> Solution:
        """Solve for the Euclidean cost."""
        single = search_one(problem, self.deadline)
        outcome = self._prove(problem, self._widen(problem, single), True)
        best = self._finish(problem, outcome.best)
        if outcome.best is not single.best:  # The move off the edge must not undo a small gain.
            best = cheaper(best, self._finish(problem, single.best))
        return Solution(Outcome(best, outcome.bound), self._used, self._error)

    def solve_warped(self, problem: Problem, window: int | None) -> Solution:
        """Solve for the DTW cost, with one prototype first and then with all that are allowed."""
        single = search_one(problem, self.deadline)
        euclidean = self._widen(problem, single)
        euclidean = self._prove(problem, euclidean, euclidean.best.cost == np.inf)
        starts = self._measured(problem, [euclidean.best], window)
        if single.best.cost < np.inf:
            alone = problem._replace(max_prototypes=1)
            seeds = [single.best] if problem.max_prototypes > 1 else []
            extra = self._measured(alone, seeds + self._low_dtw_rays(alone, window), window)
            if seeds and extra:
                extra = [warping.alternate(alone, extra, self._step, window, self.deadline)]
            starts += extra
        if not starts:
            bound = np.inf if euclidean.bound == np.inf else problem.fee
            return Solution(Outcome(no_mix(problem.n_channels), bound), self._used, self._error)
        result = warping.alternate(problem, starts, self._step, window, self.deadline)
        outcome = Outcome(result.mix, problem.fee)
        return Solution(outcome, self._used, self._error, result.path, result.n_iterations)

    def _measured(
        self, problem: Problem, mixes: list[Mix], window: int | None
    ) -> list[warping.Warped]:
        """Return those of the mixes that really win, each at its true DTW cost."""
        finished = (self._finish(problem, mix) for mix in mixes)
        return [warping.measure(problem, mix, window) for mix in finished if mix.cost < np.inf]

    def _step(self, problem: Problem, start: Mix) -> Mix:
        """Solve along one warping path."""
        if problem.max_prototypes == 1:
            outcome = search_one(problem, self.deadline, start)
        else:
            outcome = search_several(problem, start, self.gap, self.seed, self.deadline)
        best = self._prove(problem, outcome, False).best
        return start if best is start else self._finish(problem, best)

    def _low_dtw_rays(self, problem: Problem, window: int | None) -> list[Mix]:
        count = min(MAX_RAYS_MEASURED, MAX_CELLS_MEASURED // len(problem.x) ** 2)
        if problem.n_channels > 1 or not count or self.deadline.passed:
            return []
        rays = cheapest_rays(problem, count, 4 * count, 3.0)
        rays.sort(key=lambda mix: warping.measure(problem, mix, window).mix.cost)
        return rays[:N_EXTRA_STARTS]

    def _widen(self, problem: Problem, single: Outcome) -> Outcome:
        if problem.max_prototypes == 1:
            return single
        return search_several(problem, single.best, self.gap, self.seed, self.deadline)

    def _prove(self, problem: Problem, outcome: Outcome, wanted_by_auto: bool) -> Outcome:
        """Run the Pyomo model: always for a named solver, and for "auto" if a gap is left."""
        needless = self.solver == "auto" and (
            not wanted_by_auto or outcome.is_proved(0.9 * self.gap)
        )
        if self.solver == "search" or needless or self.deadline.passed:
            return outcome
        gap = SEARCH_GAP_SHARE * self.gap
        outcome, solver, error = solve_with_pyomo(problem, outcome, self.solver, gap, self.deadline)
        self._used, self._error = "search" if error else solver, error or self._error
        return outcome

    def _finish(self, problem: Problem, mix: Mix) -> Mix:
        return finish(problem, self.rounded, mix, self.gap)
