"""Hand a problem to the Pyomo model, and turn the solver's answer into a real win."""

import contextlib
import time
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from tscf.arrays import Floats
from tscf.prototype.convex import polish
from tscf.prototype.deadline import REPAIR_SECONDS, Deadline
from tscf.prototype.forest import reach, restrict
from tscf.prototype.jobs import PYOMO_NAMES, Job, run_job
from tscf.prototype.problem import LEAF, Forest, Mix, Outcome, Problem, cheaper, highest_cost, hull
from tscf.prototype.settle import settle

# Pyomo needs about 300 bytes and, with the handover, 10 microseconds for each.
MAX_COEFFICIENTS = 2_000_000
MAX_REPAIRS = 3
MAX_PROJECTION_WORK = 20_000_000
# Bounds from a solver are lowered by this share, for its feasibility tolerance.
BOUND_TOLERANCE = 1e-5
MIN_SECONDS = 0.5


class Solved(NamedTuple):
    """An outcome, the solver behind it, and what went wrong if it failed."""

    outcome: Outcome
    solver: str = "search"
    error: str = ""


def check_solver(name: str) -> None:
    """Refuse a solver that Pyomo cannot run."""
    if name in ("auto", "search", "scip"):
        return
    import pyomo.environ as pyo

    pyomo_name = PYOMO_NAMES.get(name, name) if isinstance(name, str) else ""
    if pyomo_name not in pyo.SolverFactory or not pyo.SolverFactory(pyomo_name).available(False):
        raise ValueError(
            "solver must be 'auto', 'search', 'scip', 'gurobi' (which needs the gurobi extra) or "
            f"the name of an installed Pyomo solver; got {name!r}, which is not available."
        )


def reachable(problem: Problem, limit: float) -> Problem:
    """Return the problem without the leaves that the hull or the cost `limit` rules out."""
    (near_lower, near_upper), (lower, upper) = reach(problem, limit), hull(problem)
    if limit < np.inf and problem.ends.size * len(problem.x) <= MAX_PROJECTION_WORK:
        near_lower, near_upper = _reach_within_cone(problem, limit, near_lower, near_upper)
    box = np.maximum(lower, near_lower), np.minimum(upper, near_upper)
    return problem._replace(forest=restrict(problem.forest, *box), lower=box[0], upper=box[1])


def _reach_within_cone(
    problem: Problem, limit: float, lower: Floats, upper: Floats
) -> tuple[Floats, Floats]:
    """Shrink `reach`'s box, because a mix cannot spend all of its cost on one point.

    The most it can spend there is given by that point's axis, projected onto the prototypes' cone.
    """
    if problem.anchor.any():
        return lower, upper
    root, length = np.sqrt(problem.weight), len(problem.x) // problem.n_channels
    steps, radius = (problem.ends - problem.x) * root, np.sqrt(max(limit - problem.fee, 0.0))
    lower, upper = lower.copy(), upper.copy()
    for point in np.unique(problem.forest.point[problem.forest.point != LEAF]):
        first = point - point % length
        cone, axis = steps[:, first : first + length].T, np.arange(length) == point % length
        for sign, side in ((-1.0, lower), (1.0, upper)):
            with contextlib.suppress(RuntimeError):  # Without a projection, the box stays.
                missed = nnls(cone, sign * axis)[1]
                farthest = radius * (np.sqrt(max(1 - missed**2, 0.0)) + 1e-6) / root[point]
                if farthest < abs(side[point] - problem.x[point]):
                    side[point] = problem.x[point] + sign * farthest
    return lower, upper


def model_size(problem: Problem) -> int:
    """Return roughly how many coefficients the Pyomo model of a `reachable` problem has."""
    return problem.ends.size + 12 * len(problem.forest.point)


def check_size(problem: Problem) -> None:
    """Refuse a Pyomo model that is too large to build."""
    if model_size(problem) > MAX_COEFFICIENTS:
        raise ValueError(
            f"The Pyomo model would have about {model_size(problem):,} coefficients, and the limit "
            f"is {MAX_COEFFICIENTS:,}. Lower n_candidates, or use solver='search'."
        )


def is_worth_solving(problem: Problem, outcome: Outcome, deadline: Deadline) -> bool:
    """Tell whether a solver has a prospect of closing the gap in the time left."""
    small = reachable(problem, outcome.best.cost)
    if deadline.remaining < MIN_SECONDS or model_size(small) > 2e4 * min(deadline.remaining, 100):
        return False
    return True


def solve_with_pyomo(
    problem: Problem, outcome: Outcome, solver: str, gap: float, deadline: Deadline
) -> Solved:
    """Have a solver find a cheaper mix than the outcome's, or prove that there is none."""
    best, bound = outcome
    limit = best.cost * (1 - gap)
    small = reachable(problem, limit)
    check_size(small)
    cost_unit = (limit if limit < np.inf else 1e-2 * highest_cost(problem)) or 1.0
    job = Job(small, solver, limit, cost_unit, gap / 2, time.time() + deadline.remaining)
    for _ in range(MAX_REPAIRS):
        answer = run_job(job)
        if answer.over_licence:
            raise ValueError(
                "This model is past the size limit of the free Gurobi licence, 200 variables. "
                "Use a full licence, or SCIP, which has no limit: solver='scip'."
            )
        # Leaves are excluded when a repair fails, which proves nothing about them.
        if not job.excluded:
            bound = max(bound, answer.bound * (1 - BOUND_TOLERANCE))
        if answer.weights is None:
            break
        rough = Mix(np.inf, np.arange(len(answer.weights)), answer.weights).trimmed()
        found = _repair(
            problem, rough, _cell(small.forest, answer.leaves, len(problem.x)), deadline
        )
        best = cheaper(best, found)
        if found.cost <= limit * (1 + gap) < np.inf or found.cost < limit:
            break
        if not answer.leaves or deadline.remaining < MIN_SECONDS:
            break
        job = job._replace(excluded=(*job.excluded, answer.leaves))
    return Solved(Outcome(best, bound), answer.solver, answer.error)


def _repair(problem: Problem, rough: Mix, cell: tuple[Floats, Floats], deadline: Deadline) -> Mix:
    """Return a real win near a solver's weights, which may sit a tolerance outside their cell."""
    polished = polish(problem, rough, Deadline(max(deadline.remaining, REPAIR_SECONDS)), cell)
    return cheaper(polished, settle(problem, rough))


def _cell(forest: Forest, leaves: tuple[int, ...], n_points: int) -> tuple[Floats, Floats]:
    """Return the box in which a preorder forest reaches `leaves`, one for each tree."""
    lower, upper = np.full(n_points, -np.inf), np.full(n_points, np.inf)
    for node, leaf in zip(forest.roots, leaves):
        while forest.point[node] != LEAF:
            point, cut = forest.point[node], forest.cut[node]
            if leaf >= forest.children[node, 1]:
                lower[point], node = max(lower[point], cut), forest.children[node, 1]
            else:
                upper[point], node = min(upper[point], cut), forest.children[node, 0]
    return lower, upper
