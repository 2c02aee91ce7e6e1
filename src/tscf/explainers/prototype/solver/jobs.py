"""Run a solver in another process, so that a crash, a hang or Ctrl-C costs only that process."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from tscf.data.arrays import Floats
from tscf.explainers.prototype.problem import Problem

PYOMO_NAMES = {"scip": "scip_direct", "gurobi": "gurobi_direct"}
# How long past its time limit a solver may take to report, before it is killed.
GRACE_SECONDS = 0.25

# By process id, because a forked child must not talk to its parent's workers.
_idle_workers: defaultdict[int, list[subprocess.Popen[bytes]]] = defaultdict(list)


class Job(NamedTuple):
    """Find the cheapest mix that costs at most `limit`."""

    problem: Problem
    solver: str
    limit: float
    cost_unit: float
    gap: float
    end_time: float  # on the clock of `time.time`, which processes share
    excluded: tuple[tuple[int, ...], ...] = ()  # sets of leaves not to reach together


class Answer(NamedTuple):
    """What a solver reported. Its weights meet the constraints only within its tolerances."""

    solver: str
    bound: float = 0.0
    weights: Floats | None = None
    leaves: tuple[int, ...] = ()
    error: str = ""
    over_licence: bool = False


def run_job(job: Job) -> Answer:
    """Return the solver's answer, or an empty one soon after the job's end time."""
    worker = _take_worker()
    answers: list[Answer] = []
    exchange = threading.Thread(target=_exchange, args=(worker, job, answers), daemon=True)
    try:
        exchange.start()
        # Short waits, because a blocked read would not notice Ctrl-C.
        while exchange.is_alive() and time.time() < job.end_time + GRACE_SECONDS:
            exchange.join(0.05)
    finally:
        ended = not exchange.is_alive()
        if not (ended and answers):
            _stop(worker)
    if ended and answers:
        _idle_workers[os.getpid()].append(worker)
        return answers[0]
    error = f"Its process ended with code {worker.returncode}." if ended else ""
    return Answer("scip" if job.solver == "auto" else job.solver, error=error)


def _exchange(worker: subprocess.Popen[bytes], job: Job, answers: list[Answer]) -> None:
    assert worker.stdin and worker.stdout
    with contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        pickle.dump(job, worker.stdin)
        worker.stdin.flush()
        answers.append(pickle.load(worker.stdout))


def _take_worker() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (worker := _idle_workers[os.getpid()].pop()).poll() is not None:
            _stop(worker)
        return worker
    return subprocess.Popen(
        [sys.executable, "-m", "tscf.explainers.prototype.solver.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    with contextlib.suppress(OSError), worker:  # Closes the pipes and waits.
        pass


@atexit.register
def _stop_idle_workers() -> None:
    for worker in _idle_workers.pop(os.getpid(), []):
        _stop(worker)
