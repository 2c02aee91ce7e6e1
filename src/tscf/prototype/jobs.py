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

from tscf.arrays import Floats
from tscf.prototype.problem import Problem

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
    assert worker.stdin and worker.stdout
    seconds = min(job.end_time - time.time() + GRACE_SECONDS, threading.TIMEOUT_MAX)
    alarm = threading.Timer(seconds, worker.kill)
    alarm.start()
    try:
        pickle.dump(job, worker.stdin)
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        _stop(worker)
        crashed = time.time() < job.end_time
        error = f"Its process ended with code {worker.returncode}." if crashed else ""
        return Answer("scip" if job.solver == "auto" else job.solver, error=error)
    except BaseException:
        _stop(worker)
        raise
    finally:
        alarm.cancel()
    _idle_workers[os.getpid()].append(worker)
    return answer


def _take_worker() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (worker := _idle_workers[os.getpid()].pop()).poll() is not None:
            _stop(worker)
        return worker
    return subprocess.Popen(
        [sys.executable, "-m", "tscf.prototype.worker"],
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
