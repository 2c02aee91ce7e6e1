"""A few prototypes for a linear model, by exchange.

Start from the heaviest prototypes of the optimum that has no limit. Swap one at a time for another
that it uses, solve the quadratic programme for that set, and keep the swap if it is cheaper.
"""

import numpy as np

from tscf.explainers.prototype.exact.qp import polish
from tscf.explainers.prototype.problem import Mix, Problem, cheaper
from tscf.utils.deadline import Deadline

# Each exchange is one quadratic programme, and lighter prototypes rarely help.
N_CANDIDATES, MAX_EXCHANGES = 16, 80


def exchange(problem: Problem, best: Mix, unlimited: Mix, deadline: Deadline) -> Mix:
    """Return a mix no dearer than `best`, within the limit on prototypes."""
    start = unlimited.trimmed(problem.max_prototypes)
    current, members = polish(problem, start, deadline), start.prototypes.tolist()
    candidates = [*best.prototypes.tolist(), *unlimited.prototypes[:N_CANDIDATES].tolist()]
    swaps = [(slot, candidate) for candidate in candidates for slot in range(len(members))]
    evenly = np.tile(unlimited.weights.mean(axis=0), (len(members), 1))
    for slot, candidate in (2 * swaps)[:MAX_EXCHANGES]:
        if candidate not in members and not deadline.passed:
            swapped = [*members[:slot], candidate, *members[slot + 1 :]]
            trial = polish(problem, Mix(np.inf, np.array(swapped), evenly), deadline)
            current, members = (trial, swapped) if trial.cost < current.cost else (current, members)
    return cheaper(best, current)
