"""Have a solver close the gap that the search left, and turn its answer into a feasible mix."""

import time

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.prototype.bounds import cone_shares, reachable
from tscf.explainers.prototype.boxes import cell_of, exclude_cell
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.explainers.prototype.qp import polish, repair
from tscf.explainers.prototype.solver.jobs import PYOMO_NAMES, Job, run_job
from tscf.models.compiled.forest import LEAF, forest_scores
from tscf.utils.deadline import REPAIR_SECONDS, Deadline

# Pyomo needs about 300 bytes and, with passing it to the solver, 10 microseconds for each.
MAX_COEFFICIENTS = 2_000_000
# A solver is asked again if its cell holds no feasible mix, or its gap is still open.
MAX_SOLVES = 4
# What SCIP tends to finish in ten seconds. Higher limits prove a few more, and keep many more
# callers waiting for nothing.
COEFFICIENTS_IN_TEN_SECONDS, MAX_TESTED_POINTS, FEW_WEIGHTS, FEW_SPLITS = 200_000, 45, 100, 50
# Starting the solver's process takes about this long.
MIN_SECONDS = 0.5


def check_solver(name: str) -> None:
    """Refuse a solver that Pyomo cannot run."""
    if name in ("auto", "search", "scip"):
        return
    if name == "gurobi":
        return _check_gurobi()
    import pyomo.environ as pyo

    pyomo_name = PYOMO_NAMES.get(name, name) if isinstance(name, str) else ""
    if pyomo_name not in pyo.SolverFactory or not pyo.SolverFactory(pyomo_name).available(False):
        raise ValueError(
            "solver must be 'auto', 'search', 'scip', 'gurobi' or the name of an installed Pyomo "
            f"solver; got {name!r}, which is not available."
        )


def _check_gurobi() -> None:
    """Refuse Gurobi unless it is installed and can start."""
    try:
        import gurobipy
    except ImportError:
        raise ValueError("solver='gurobi' needs gurobipy: pip install 'tscf[gurobi]'.") from None
    try:
        gurobipy.Env(params={"OutputFlag": 0}).dispose()
    except gurobipy.GurobiError as error:
        raise ValueError(f"solver='gurobi' cannot start: {error}. Use solver='scip'.") from None


def model_size(problem: Problem) -> int:
    """Return roughly how many coefficients the Pyomo model of a `reachable` problem has."""
    return problem.prototypes.size + 12 * len(problem.forest.feature)


def check_size(problem: Problem) -> None:
    """Refuse a Pyomo model that is too large to build."""
    if model_size(problem) > MAX_COEFFICIENTS:
        raise ValueError(
            f"The Pyomo model would have about {model_size(problem):,} coefficients, and the limit "
            f"is {MAX_COEFFICIENTS:,}. Lower n_candidates, or use solver='search'."
        )


def _is_worth_solving(small: Problem, has_mix: bool, seconds: float) -> bool:
    """Tell whether a solver has a prospect of closing the gap in the time left.

    The limits are for ten seconds of SCIP, and `benchmarks/prototype.py` measures both sides.
    """
    patience = seconds / 10
    if seconds < MIN_SECONDS or model_size(small) > min(
        COEFFICIENTS_IN_TEN_SECONDS * patience, MAX_COEFFICIENTS
    ):
        return False
    if not has_mix:  # Any answer, or a proof that none exists, is worth the wait.
        return True
    growth, n_splits = max(patience, 1.0) ** 0.5, np.count_nonzero(small.forest.feature != LEAF)
    if len(np.unique(small.forest.feature)) - 1 > MAX_TESTED_POINTS * growth:
        return False
    # A prototype limit has a weak relaxation, which only few weights or few splits make up for.
    return bool(
        small.max_prototypes == len(small.prototypes)
        or len(small.prototypes) * small.n_channels <= FEW_WEIGHTS * growth
        or 0 < n_splits <= FEW_SPLITS * growth
    )


def solve_with_pyomo(
    problem: Problem, best: Mix, solver: str, gap: float, deadline: Deadline
) -> Outcome:
    """Have a solver find a mix that is cheaper than `best`, or prove that there is none.

    With "auto", nothing is done unless that has a prospect.
    """
    outcome = Outcome(best, problem.channel_penalty + problem.offset)  # Every mix pays that much.
    if outcome.is_proved(gap):
        return outcome
    shares, is_whole = cone_shares(problem, best.cost, deadline), True
    for _ in range(MAX_SOLVES):
        limit = outcome.best.cost * (1 - 0.9 * gap)
        small = reachable(problem, limit, shares)
        if solver == "auto" and not _is_worth_solving(small, limit < np.inf, deadline.remaining):
            break
        check_size(small)
        answer = run_job(Job(small, solver, limit, gap / 2, time.time() + deadline.remaining))
        if answer.over_licence:
            raise ValueError(
                "This model is past the size limit of the free Gurobi licence, 200 variables. "
                "Use a full licence, or SCIP, which has no limit: solver='scip'."
            )
        name = "search" if answer.error else answer.solver
        outcome = outcome.join(Outcome(best, answer.bound * is_whole, name, answer.error))
        if answer.weights is None or answer.inside is None:
            break
        # The weights may sit a tolerance outside their cell.
        rough = Mix(np.inf, np.arange(len(answer.weights)), answer.weights).trimmed()
        inside = np.clip(problem.series(rough), *_walls(small, answer.inside))
        found = polish(problem, rough, Deadline(max(deadline.remaining, REPAIR_SECONDS)), inside)
        found = cheaper(found, repair(problem, rough, problem.is_feasible))
        outcome = outcome.join(Outcome(found))
        if outcome.is_proved(gap) or deadline.remaining < MIN_SECONDS:
            break
        if not found.cost < limit:
            if not len(small.forest.roots) or found.cost <= limit * (1 + 2 * gap) < np.inf:
                break
            # That no mix was found in a feasible cell proves nothing about it.
            is_whole &= bool((forest_scores(problem.forest, inside[None]) < 0).any())
            problem = exclude_cell(problem, inside)
    return outcome


def _walls(small: Problem, inside: Floats) -> tuple[Floats, Floats]:
    """Return the least and the most that each point may be in the cell round `inside`."""
    lower, upper, _ = cell_of(small.forest, inside)
    return np.maximum(np.nextafter(lower, np.inf), small.lower), np.minimum(upper, small.upper)
