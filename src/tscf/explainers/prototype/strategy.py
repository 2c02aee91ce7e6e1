"""From a relaxed problem to a mix that the models accept, with a bound that stays true.

The search runs first, and the Pyomo model may close its gap. If `predict` then refuses the
optimum, which is a tie, that cell is cut off and the problem is solved again. If the optimum does
not survive float32, the cautious problem gives the answer, and the bound stays the relaxed one's.
On a grid, all this prices the mix, so one more search then prices the rounded series.
"""

from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.explainers.prototype import warping
from tscf.explainers.prototype.boxes import exclude_cell
from tscf.explainers.prototype.grid import search_rounded
from tscf.explainers.prototype.portfolio import bound_trees, search_one, search_several
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, no_mix
from tscf.explainers.prototype.qp import polish, repair
from tscf.explainers.prototype.requirements import CAUTIOUS, RELAXED, Verifier
from tscf.explainers.prototype.solver.miqp import solve_with_pyomo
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
    """The way from a problem to an accepted mix, for one call.

    Attributes
    ----------
    solver, gap
        The explainer's options.
    seed : int
        Makes the annealing repeatable.
    deadline : Deadline
        When to return the best mix so far.
    verifier : Verifier
        Gives the margins, and has the last word on each mix.
    refused : list of ndarray
        A series in each cell that was cut off, because `predict` refused its tie.
    notes : list of str
        What the user should know about the answer.
    """

    solver: str
    gap: float
    seed: int
    deadline: Deadline
    verifier: Verifier
    refused: list[Floats] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def solve(self, problem: Problem, needs_proof: bool = True) -> Outcome:
        """Return the accepted mix of least Euclidean cost, before any rounding, and a bound."""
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
        if (best := self._solve_cautiously(problem, outcome.best)).cost == np.inf:
            best = repair(problem, found.best, self.verifier.accepts, self._spare)
            self.notes.extend([ONLY_FLOAT64] * (best.cost < np.inf))
        return outcome.join(Outcome(best))

    def solve_euclidean(self, problem: Problem, is_free: Bools) -> Outcome:
        """Solve for the Euclidean cost of the answer as it is returned.

        The channels that cost nothing are tried alone first, which their tie-break could miss.
        """
        if is_free.any() and not problem.channel_penalty:
            free = self._solve_on(problem, is_free, no_mix(problem.n_channels))
            if free.cost < np.inf:
                return Outcome(free)
        on_grid = self.verifier.grid.step.any()
        outcome = self.solve(problem, needs_proof=not on_grid)
        if on_grid and outcome.bound < np.inf:
            return self._solve_rounded(problem, outcome)
        return outcome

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
        cautious, grid = self.verifier.with_margins(problem, CAUTIOUS, 0), self.verifier.grid
        best = cheaper(best, self._repair(cautious, self._minimise(cautious, best, False).best))
        if len(problem.shortfall) and grid.step.any():
            # A grid blurs a linear margin. Leave its channels alone, or else allow for the worst.
            off_grid = problem.by_channel(grid.step).max(axis=1) == 0
            best = cheaper(best, self._solve_on(cautious, off_grid, best))
            worst = self.verifier.with_margins(problem, CAUTIOUS, -1)
            best = cheaper(best, self._repair(worst, self._minimise(worst, best, False).best))
        return best

    def _solve_rounded(self, problem: Problem, unrounded: Outcome) -> Outcome:
        """Turn an outcome for the mix into one for the rounded series, and try to improve it."""
        grid, accepts = self.verifier.grid, partial(self.verifier.accepts, in_float32=True)
        best = grid.priced(problem, unrounded.best)
        outcome = unrounded._replace(
            best=best, bound=grid.shifted_cost(problem, unrounded.bound, -1)
        )
        if self.deadline.passed:
            return outcome
        near = self.verifier.with_margins(grid.nearby(problem, best.cost), RELAXED, 0)
        near = reduce(exclude_cell, self.refused, near)
        mix, bound, *_ = search_rounded(near, grid, best.cost * (1 - 1e-9), self.deadline)
        # Scaling a weight on the grid can round one more point away, so that is the last resort.
        for held in (problem.by_channel(grid.step).any(axis=1), False):
            if mix.cost < np.inf and not self._is_near(best, mix):
                repaired = repair(problem, mix, accepts, self._spare * np.any(held), held)
                best = cheaper(best, grid.priced(problem, repaired))
        return outcome.join(Outcome(best, bound if problem.max_prototypes == 1 else 0.0))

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
        """Tell whether a repair cost so little that the mix's proof still holds for it."""
        return repaired.cost <= mix.cost * (1 + (1 - SEARCH_GAP_SHARE) * self.gap / 2)

    @property
    def _spare(self) -> float:
        """The share by which a mix is grown for safety, which is far inside the gap."""
        return min(self.gap, 1e-3) / 100
