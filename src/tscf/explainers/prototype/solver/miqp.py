"""Hand a problem to the Pyomo model, and turn the solver's answer into a real win."""

import time
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, highest_cost
from tscf.explainers.prototype.search.convex import polish
from tscf.explainers.prototype.search.reach import cone_shares, reachable
from tscf.explainers.prototype.search.settle import settle
from tscf.explainers.prototype.solver.jobs import PYOMO_NAMES, Job, run_job
from tscf.models.trees.forest import LEAF, Forest
from tscf.utils.deadline import REPAIR_SECONDS, Deadline

# Pyomo needs about 300 bytes and, with the handover, 10 microseconds for each.
MAX_COEFFICIENTS = 2_000_000
MAX_REPAIRS = 3
COEFFICIENTS_IN_TEN_SECONDS = 200_000
MAX_TESTED_POINTS = 45
FEW_WEIGHTS = 100
FEW_SPLITS = 50
# Bounds from a solver are lowered by this share, for its feasibility tolerance.
BOUND_TOLERANCE = 1e-5
MIN_SECONDS = 0.5
# A solver cannot see a saving below this share of the largest distance.
NEGLIGIBLE = 1e-16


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


def model_size(problem: Problem) -> int:
    """Return roughly how many coefficients the Pyomo model of a `reachable` problem has."""
    return problem.ends.size + 12 * len(problem.forest.feature)


def check_size(problem: Problem) -> None:
    """Refuse a Pyomo model that is too large to build."""
    if model_size(problem) > MAX_COEFFICIENTS:
        raise ValueError(
            f"The Pyomo model would have about {model_size(problem):,} coefficients, and the limit "
            f"is {MAX_COEFFICIENTS:,}. Lower n_candidates, or use solver='search'."
        )


def _is_worth_solving(small: Problem, has_win: bool, seconds: float) -> bool:
    """Tell whether a solver has a prospect of closing the gap in the time left.

    The limits are for ten seconds of SCIP, and `benchmarks/prototype.py` measures both sides.
    """
    patience = seconds / 10
    if seconds < MIN_SECONDS or model_size(small) > min(
        COEFFICIENTS_IN_TEN_SECONDS * patience, MAX_COEFFICIENTS
    ):
        return False
    if not has_win:  # Any answer, or a proof that none exists, is worth the wait.
        return True
    growth, n_splits = max(patience, 1.0) ** 0.5, np.count_nonzero(small.forest.feature != LEAF)
    if len(np.unique(small.forest.feature)) - 1 > MAX_TESTED_POINTS * growth:
        return False
    # A prototype limit has a weak relaxation, which only few weights or few splits make up for.
    return bool(
        small.max_prototypes == len(small.ends)
        or len(small.ends) * small.n_channels <= FEW_WEIGHTS * growth
        or 0 < n_splits <= FEW_SPLITS * growth
    )


def solve_with_pyomo(
    problem: Problem, outcome: Outcome, solver: str, gap: float, deadline: Deadline
) -> Solved:
    """Have a solver find a cheaper mix than the outcome's, or prove that there is none.

    With "auto", the outcome comes straight back unless that has a prospect.
    """
    best, bound = outcome
    limit = best.cost * (1 - gap)
    least = problem.fee + problem.offset  # Every mix pays that much.
    if limit - least <= NEGLIGIBLE * highest_cost(problem._replace(fee=0.0)):
        return Solved(Outcome(best, max(bound, least)))
    small = reachable(problem, limit, cone_shares(problem, limit, deadline))
    if solver == "auto" and not _is_worth_solving(small, limit < np.inf, deadline.remaining):
        return Solved(outcome)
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
        while forest.feature[node] != LEAF:
            point, cut = forest.feature[node], forest.threshold[node]
            if leaf >= forest.children[node, 1]:
                lower[point], node = max(lower[point], cut), forest.children[node, 1]
            else:
                upper[point], node = min(upper[point], cut), forest.children[node, 0]
    return lower, upper
