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
from pathlib import Path
from typing import Any, NamedTuple

from tscf.data.arrays import Floats
from tscf.explainers.prototype.problem import Problem

WORKER = ("-m", "tscf.explainers.prototype.solver.worker")
PYOMO_NAMES = {"scip": "scip_direct", "gurobi": "gurobi_direct"}
# How long past its time limit a solver may take to report, before it is killed.
GRACE_SECONDS = 0.25
# A solver holds the interpreter's lock, so the worker cannot notice that its parent is gone. This
# second process can: its input ends.
GUARD = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 9)"

# By process id, because a forked child must not talk to its parent's workers.
_idle_workers: defaultdict[int, list["_Worker"]] = defaultdict(list)


class Job(NamedTuple):
    """What the solver is asked: to find the cheapest mix that costs at most `limit`."""

    problem: Problem
    solver: str
    limit: float
    gap: float
    end_time: float  # on the clock of `time.time`, which processes share


class Answer(NamedTuple):
    """What a solver reported. Its weights meet the constraints only within its tolerances."""

    solver: str
    bound: float = 0.0
    weights: Floats | None = None
    inside: Floats | None = None  # a series in the cell that it chose
    error: str = ""
    over_licence: bool = False


class _Worker(subprocess.Popen[bytes]):
    """The solver's process, which never outlives this one."""

    def __init__(self) -> None:
        # The working folder may hold anything, such as a signal.py.
        paths = [p for p in sys.path if isinstance(p, str) and Path(p).resolve() != Path.cwd()]
        path = os.pathsep.join([*paths, str(Path(__file__).parents[4])])
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command, environment = [sys.executable, "-P", *WORKER], os.environ | {"PYTHONPATH": path}
        super().__init__(command, stdout=subprocess.PIPE, env=environment, **pipes)
        guard = [sys.executable, "-I", "-S", "-c", GUARD, str(self.pid)]
        self._guard = subprocess.Popen(guard, start_new_session=True, **pipes)

    def stop(self) -> None:
        """End both processes."""
        for process in (self._guard, self):
            process.kill()
            with contextlib.suppress(OSError), process:  # Closes the pipes and waits.
                pass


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
            worker.stop()
    if ended and answers:
        _idle_workers[os.getpid()].append(worker)
        return answers[0]
    error = f"Its process ended with code {worker.returncode}." if ended else ""
    return Answer("scip" if job.solver == "auto" else job.solver, error=error)


def _exchange(worker: _Worker, job: Job, answers: list[Answer]) -> None:
    """Send a job to a worker, and add its answer to `answers` unless it dies first."""
    assert worker.stdin and worker.stdout
    # These mean that the process has died, which `run_job` reports.
    with contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        pickle.dump(job, worker.stdin)
        worker.stdin.flush()
        answers.append(pickle.load(worker.stdout))


def _take_worker() -> _Worker:
    """Return an idle worker that is still alive, or else a new one."""
    with contextlib.suppress(IndexError):
        while (worker := _idle_workers[os.getpid()].pop()).poll() is not None:
            worker.stop()
        return worker
    return _Worker()


@atexit.register
def _stop_idle_workers() -> None:
    """End this process's workers when the interpreter exits."""
    for worker in _idle_workers.pop(os.getpid(), []):
        worker.stop()
