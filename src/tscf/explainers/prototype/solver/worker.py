"""The process in which Pyomo and the solver run. It answers pickled jobs until its input ends."""

import logging
import os
import pickle
import signal
import time
from typing import Any

import numpy as np
import pyomo.environ as pyo
import pyscipopt
from pyomo.contrib.solver.common.base import Availability
from pyomo.contrib.solver.common.factory import SolverFactory

from tscf.explainers.prototype.solver.formulation import build_model
from tscf.explainers.prototype.solver.jobs import PYOMO_NAMES, Answer, Job

# Passing a model to a solver takes about this multiple of the time spent building it.
TRANSFER_FACTOR = 3.0
# Solvers refuse a time limit that is infinite.
MAX_SECONDS = 1e9
# Bounds are lowered by this much of the scaled objective, for a solver's own tolerances.
BOUND_TOLERANCE = 1e-5
GUROBI_SIZE_ERROR = 10010
SCIP_OPTIONS = {
    "nlp/disable": True,  # The NLP solver in SCIP's wheel can abort the process.
    "misc/allowstrongdualreds": False,  # With probing, they can call a feasible model infeasible.
    "display/verblevel": 0,  # With its log on, Pyomo's interface can hang.
}


def solve(job: Job) -> Answer:
    """Build and solve the job's model."""
    started = time.time()
    name = _default_solver() if job.solver == "auto" else job.solver
    model = build_model(job.problem, job.limit)
    now = time.time()
    seconds = min(job.end_time - now, MAX_SECONDS) - TRANSFER_FACTOR * (now - started)
    if seconds <= 0:
        return Answer(name)
    solver = pyo.SolverFactory(PYOMO_NAMES.get(name, name))
    options: dict[str, Any] = {}
    if name.startswith("scip"):
        options = SCIP_OPTIONS | {"limits/gap": job.gap}
        options |= _scip_proof_options() if job.limit < np.inf else {}
    elif name.startswith("gurobi"):
        options = {"MIPGap": job.gap, "TimeLimit": seconds}
    if hasattr(solver, "set_instance"):
        solver.set_instance(model)
    results = solver.solve(model, timelimit=seconds, options=options, load_solutions=False)

    ending = results.solver.termination_condition
    if ending in (ending.infeasible, ending.infeasibleOrUnbounded):
        return Answer(name, job.limit * (1 - BOUND_TOLERANCE))
    if ending not in (ending.optimal, ending.maxTimeLimit, ending.feasible):
        return Answer(name, error=f"{name} stopped with status {ending}.")
    bound = results.problem.lower_bound
    bound = (bound - BOUND_TOLERANCE) * model.cost_unit if bound and np.isfinite(bound) else 0.0
    bound = float(np.clip(bound, 0.0, job.limit))
    if not len(results.solution):
        return Answer(name, bound)
    model.solutions.load_from(results)
    weights = np.array([alpha.value or 0.0 for alpha in model.alpha.values()])
    weights = weights.reshape(model.shrink.shape) * model.shrink
    # A binary that is zero within tolerance still lets a trace of weight through.
    weights *= np.round([flag.value or 0 for flag in model.changed.values()])
    if hasattr(model, "used"):
        weights *= np.round([[flag.value or 0] for flag in model.used.values()])
    x, inside = job.problem.x, job.problem.x.copy()
    for (point, threshold), flag in model.flags.items():  # Each point's come nearest first.
        if (flag.value or 0) > 0.5:
            inside[point] = np.nextafter(threshold, np.inf) if threshold >= x[point] else threshold
    return Answer(name, bound, np.maximum(weights, 0.0), inside)


def _scip_proof_options() -> dict[str, Any]:
    """Return the options that spend SCIP's time on the proof, since the search has a solution."""
    plain, tuned = pyscipopt.Model(), pyscipopt.Model()
    tuned.setHeuristics(pyscipopt.SCIP_PARAMSETTING.OFF)
    tuned.setSeparating(pyscipopt.SCIP_PARAMSETTING.FAST)
    tuned.setPresolve(pyscipopt.SCIP_PARAMSETTING.FAST)
    return dict(tuned.getParams().items() - plain.getParams().items())


def _default_solver() -> str:
    """Return Gurobi if it has a full licence, and otherwise SCIP."""
    licence = SolverFactory("gurobi_persistent").available()
    return "gurobi" if licence == Availability.FullLicense else "scip"


def main() -> None:
    """Serve jobs from standard input."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    logging.disable(logging.WARNING)
    # Solvers print to standard output, so answers go through a private copy of it.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    jobs = os.fdopen(0, "rb")
    while jobs.peek(1):
        job = pickle.load(jobs)
        try:
            answer = solve(job)
        except Exception as error:
            too_large = getattr(error, "errno", None) == GUROBI_SIZE_ERROR
            answer = Answer(
                job.solver, error=f"{type(error).__name__}: {error}", over_licence=too_large
            )
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
