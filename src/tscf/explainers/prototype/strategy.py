"""From a relaxed problem to a mix that the models accept, with a bound that stays true.

The search runs first, and the Pyomo model may close its gap. If `predict` then refuses the
optimum, which is a tie, that cell is cut off and the problem is solved again. If the optimum does
not survive float32, the cautious problem gives the answer, and the bound stays the relaxed one's.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.explainers.prototype.boxes import ball_box, exclude_cell
from tscf.explainers.prototype.build_problem import with_margins
from tscf.explainers.prototype.exact.qp import polish
from tscf.explainers.prototype.exact.rounded_linear import search_rounded_linear
from tscf.explainers.prototype.heuristic import warping
from tscf.explainers.prototype.margins import CAUTIOUS, RELAXED
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, no_mix
from tscf.explainers.prototype.repair import repair
from tscf.explainers.prototype.search import bound_trees, search_one, search_several
from tscf.explainers.prototype.solver.miqp import solve_with_pyomo
from tscf.explainers.prototype.verification import Verifier
from tscf.utils.deadline import REPAIR_SECONDS, Deadline

# The part of the gap that a search may leave. The rest pays for moving off the cell's edge.
SEARCH_GAP_SHARE = 0.8
# Of the time, for the best single prototype where that is only a start. It rarely needs as much.
START_SHARE = 0.3
# Each refused tie costs one more solve. After this many, the proof is given up.
MAX_TIES = 8
# Kept from the walls of a cell, as a share of the values there: a few steps of float32.
FLOAT32_CLEARANCE = 4e-7
ONLY_FLOAT64 = "No mix was found that is sure to hold in float32; keep this one in float64."


@dataclass(frozen=True)
class Strategy:
    """The settings and the clock of one call."""

    solver: str
    gap: float
    seed: int
    deadline: Deadline
    verifier: Verifier
    refused: list[Floats] = field(default_factory=list)  # a series in each cell that was cut off
    notes: list[str] = field(default_factory=list)

    def solve(self, problem: Problem, needs_proof: bool = True) -> Outcome:
        """Solve for the Euclidean cost."""
        outcome = Outcome(no_mix(problem.n_channels))
        for _ in range(MAX_TIES):
            found = self._minimise(problem, outcome.best, needs_proof)
            outcome = outcome.join(found._replace(best=self._repair(problem, found.best)))
            if self._is_near(outcome.best, found.best) or outcome.is_proved(0.99 * self.gap):
                return outcome
            inside = repair(problem, found.best, problem.is_feasible, self._spare)
            series = problem.series(inside)
            is_tie = inside.cost < np.inf and not self.verifier.accepts(series)
            is_trees = all(each.model.coefficients is None for each in self.verifier.requirements)
            if not (is_tie and is_trees) or self.deadline.passed:
                break
            problem = exclude_cell(problem, series)
            self.refused.append(series)
        best = self._solve_cautiously(problem, outcome.best)
        outcome = outcome._replace(best=best)
        if len(problem.shortfall) and self.verifier.grid.step.any() and outcome.bound < np.inf:
            outcome = outcome.join(self._solve_nearby(problem, best, needs_proof))
        if outcome.best.cost == np.inf:
            best = repair(problem, found.best, self.verifier.accepts, self._spare)
            self.notes.extend([ONLY_FLOAT64] * (best.cost < np.inf))
        return outcome.join(Outcome(best))

    def solve_free_first(self, problem: Problem, is_free: Bools) -> Outcome:
        """Solve, unless the channels that cost nothing suffice, which the tie-break could miss."""
        if is_free.any() and not problem.channel_penalty:
            free = self._solve_on(problem, is_free, no_mix(problem.n_channels))
            if free.cost < np.inf:
                return Outcome(free)
        return self.solve(problem)

    def solve_warped(self, problem: Problem, window: int | None) -> tuple[Outcome, int]:
        """Solve for the DTW cost, and count the iterations. One prototype's result is a start."""
        euclidean = self.solve(problem, needs_proof=False)
        if euclidean.best.cost == np.inf:
            return euclidean._replace(bound=np.inf if euclidean.bound == np.inf else 0.0), 0
        if problem.max_prototypes > 1:
            starts = [self.solve_warped(problem._replace(max_prototypes=1), window)[0].best]
        else:
            rays = warping.low_dtw_rays(problem, window, self.deadline)
            starts = [self._repair(problem, ray) for ray in rays]
        steps = [euclidean]

        def step(along_path: Problem, start: Mix) -> Mix:
            steps.append(self._minimise(along_path, start, False))
            return start if steps[-1].best is start else self._repair(along_path, steps[-1].best)

        starts = [euclidean.best, *starts]
        best, count = warping.alternate(problem, starts, step, window, self.deadline)
        return euclidean.join(steps[-1])._replace(best=best, bound=0.0), count

    def _solve_cautiously(self, problem: Problem, best: Mix) -> Mix:
        """Return a mix no dearer than `best`, from problems that leave room for all rounding."""
        requirements, grid = self.verifier.requirements, self.verifier.grid
        cautious = with_margins(problem, requirements, grid, CAUTIOUS, 0)
        best = cheaper(best, self._repair(cautious, self._minimise(cautious, best, False).best))
        if len(problem.shortfall) and grid.step.any():
            # A grid blurs a linear margin. Leave its channels alone, or else allow for the worst.
            off_grid = problem.by_channel(grid.step).max(axis=1) == 0
            best = cheaper(best, self._solve_on(cautious, off_grid, best))
            worst = with_margins(problem, requirements, grid, CAUTIOUS, -1)
            best = cheaper(best, self._repair(worst, self._minimise(worst, best, False).best))
        return best

    def _solve_nearby(self, problem: Problem, best: Mix, needs_proof: bool) -> Outcome:
        """Within the cost of `best`, a grid may have few enough values to be searched exactly."""
        lower, upper = ball_box(problem, best.cost)
        near = problem._replace(lower=lower, upper=upper)
        requirements, grid = self.verifier.requirements, self.verifier.grid
        near = with_margins(near, requirements, grid, RELAXED, 0)
        if self.deadline.passed or (len(near.shortfall) and len(near.forest.bias)):
            return Outcome(best)
        if not len(near.shortfall):
            found = self.solve(near, needs_proof)
        elif stumps := grid.stumps(near.slopes, near.shortfall, near.hull()):
            on_grid = near.by_channel(grid.step).max(axis=1) > 0
            mix, bound, *_ = search_rounded_linear(near, stumps, on_grid, best, self.deadline)
            found = Outcome(self._repair(problem, mix), bound if near.max_prototypes == 1 else 0.0)
        else:
            return Outcome(best)
        return found._replace(best=cheaper(best, found.best), bound=min(found.bound, best.cost))

    def _solve_on(self, problem: Problem, channels: Bools, best: Mix) -> Mix:
        """Return an accepted mix that changes only some channels, if one beats `best`."""
        moves = np.repeat(channels, len(problem.x) // problem.n_channels)
        part = problem._replace(prototypes=np.where(moves, problem.prototypes, problem.x))
        mix = self._minimise(part, best, False).best
        mix = no_mix(len(channels)) if mix is best else self._repair(part, mix)
        return mix._replace(weights=mix.weights * channels)

    def _minimise(self, problem: Problem, best: Mix, needs_proof: bool) -> Outcome:
        """Search, then run the Pyomo model: always if it is named, and for "auto" if needed."""
        gap = SEARCH_GAP_SHARE * self.gap
        outcome = Outcome(best)
        if problem.max_prototypes == 1 or not problem.anchor.any():
            share = 1.0 if problem.max_prototypes == 1 else START_SHARE
            outcome = search_one(problem, best, Deadline(share * self.deadline.remaining))
        if problem.max_prototypes > 1:
            outcome = search_several(problem, outcome.best, gap, self.seed, self.deadline)
        is_wanted = (needs_proof or outcome.best.cost == np.inf) and not outcome.is_proved(gap)
        if self.solver == "search" or self.deadline.passed:
            return outcome
        if self.solver == "auto" and not is_wanted:
            return outcome
        solved = solve_with_pyomo(problem, outcome.best, self.solver, gap, self.deadline)
        outcome = outcome.join(solved)
        has_pairs = (
            problem.max_prototypes == 2 and problem.counts_channels and problem.n_channels > 1
        )
        if has_pairs and is_wanted and not (outcome.is_proved(gap) or problem.anchor.any()):
            # The search had only a little work for each set of channels; now it has the time left.
            outcome = outcome.join(bound_trees(problem, outcome.best, gap, np.inf, self.deadline))
        return outcome

    def _repair(self, problem: Problem, mix: Mix) -> Mix:
        """Return a mix near this one that the models accept, in float32 too."""
        if mix.cost == np.inf:
            return mix
        accepts = partial(self.verifier.accepts, in_float32=True)
        best = repair(problem, mix, accepts, self._spare)
        if mix.weights.size > 1 and not self._is_near(best, mix):
            # One factor for all weights cannot back away from two opposite walls.
            same = problem._replace(max_prototypes=len(mix.prototypes), clearance=FLOAT32_CLEARANCE)
            best = cheaper(
                best, repair(problem, polish(same, mix, Deadline(REPAIR_SECONDS)), accepts)
            )
        return best

    def _is_near(self, repaired: Mix, mix: Mix) -> bool:
        return repaired.cost <= mix.cost * (1 + (1 - SEARCH_GAP_SHARE) * self.gap / 2)

    @property
    def _spare(self) -> float:
        return min(self.gap, 1e-3) / 100
