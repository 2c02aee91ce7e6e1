"""Trees on several channels, where each channel follows one given prototype. Exact.

An *assignment* names a prototype for each channel, so that only a weight for each is left to
choose. `intervals` makes that choice discrete, and `branching` solves it. Assignments take turns,
with ever more work, so that a cheap mix from an easy one prunes the hard ones.
"""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import narrow
from tscf.explainers.prototype.exact.branching import branch_and_bound
from tscf.explainers.prototype.exact.intervals import Intervals, channel_intervals
from tscf.explainers.prototype.problem import Mix, Outcome, Problem
from tscf.utils.deadline import Deadline

# Tree nodes visited in an assignment's first turn, and in its longest. A turn starts afresh, so
# short ones repeat work; long ones keep the others, and the deadline, waiting.
FIRST_TURN, LONGEST_TURN = 125_000, 32_000_000


class ChannelSearch:
    """A search over some assignments that can be stopped, offered a mix, and resumed."""

    def __init__(self, problem: Problem, assignments: Ints, best: Mix) -> None:
        self.problem, self.assignments, self.best = narrow(problem, best.cost), assignments, best
        self._resting, self._ceiling = problem.resting_cost(), problem.highest_cost()
        self._bounds = np.zeros(len(assignments))
        self._turns = self._take_turns()

    @property
    def budget(self) -> float:
        """What a change may add to the cost of x, and still be an improvement."""
        return min(self.best.cost, self._ceiling) - self._resting

    def run(self, max_work: int, deadline: Deadline) -> Outcome:
        """Go on for about `max_work`. The bound is for these assignments alone."""
        while max_work >= 0 and not deadline.passed:
            work = next(self._turns, None)
            if work is None:
                return Outcome(self.best, self.best.cost)
            max_work -= work
        return Outcome(self.best, self._bounds.min(initial=self.best.cost))

    def intervals(self, assignment: Ints, budget: float) -> Intervals:
        """Return the choices along an assignment that add less than `budget`."""
        problem = self.problem
        end = problem.by_channel(problem.prototypes)[assignment, np.arange(problem.n_channels)]
        return channel_intervals(problem, end.ravel(), float(budget))

    def offer(self, assignment: Ints, weights: Floats, added: float) -> None:
        """Keep a feasible mix, if it is the best so far."""
        if self._resting + added < self.best.cost:
            prototypes = np.unique(assignment)
            table = (prototypes[:, None] == assignment) * weights
            self.best = Mix(self._resting + added, prototypes, table).trimmed()

    def _take_turns(self) -> Iterator[int]:
        bounds, turn = self._bounds, FIRST_TURN
        while len(left := np.flatnonzero(bounds < min(self.best.cost, self._ceiling))):
            for rank in left:
                intervals = self.intervals(self.assignments[rank], self.budget)
                added, chosen, bound, work = branch_and_bound(intervals, self.budget, turn)
                self.offer(self.assignments[rank], intervals.weight[chosen], added)
                bounds[rank] = max(bounds[rank], self._resting + bound)
                yield work + len(intervals.forest.feature) + len(self.problem.x) // 2
            turn = min(4 * turn, LONGEST_TURN)
