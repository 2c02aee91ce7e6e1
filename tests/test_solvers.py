"""The solver runs in its own process, and nothing that it does can cost the search's result."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numba.core.caching
import numpy as np
import pytest
from made_up import assert_flips, bumps, flat, forest
from sklearn.linear_model import LogisticRegression

from tscf import NoCounterfactualWarning, PrototypeMIQP
from tscf.explainers.prototype import strategy
from tscf.explainers.prototype.problem import Outcome, no_mix
from tscf.explainers.prototype.solver import jobs, miqp
from tscf.utils import deadline, jit

X, y = bumps(16, 2, 5, noise=0.8)
MODEL = forest(X, y, 3, 2)


def replace_worker(monkeypatch, code):
    started = []

    def start():
        started.append(jobs._Worker())
        return started[-1]

    monkeypatch.setattr(jobs, "WORKER", ("-c", code))
    monkeypatch.setattr(jobs, "_take_worker", start)
    return started


@pytest.mark.parametrize("solver", ["scip", "gurobi", "scip_persistent"])
@pytest.mark.parametrize(
    "model", [MODEL, LogisticRegression().fit(flat(X), y)], ids=["trees", "linear"]
)
def test_each_solver_reaches_the_optimum_with_no_incumbent(monkeypatch, solver, model):
    expected = PrototypeMIQP(model, X, lambda_0=0.1).explain(X[0])
    monkeypatch.setattr(strategy, "search_one", lambda *_: Outcome(no_mix(2), 0.0))
    result = PrototypeMIQP(model, X, lambda_0=0.1, solver=solver, time_limit=60).explain(X[0])
    assert_flips(model, result)
    assert (result.status, result.meta["solver"]) == ("optimal", solver)
    assert result.meta["objective"] == pytest.approx(expected.meta["objective"], rel=1e-3)


def test_gurobis_size_limit_names_scip(italy):
    model, X = italy
    with pytest.raises(ValueError, match=r"size limit .*SCIP"):
        PrototypeMIQP(model, X, solver="gurobi", time_limit=60).explain(X[100])


def test_a_crash_returns_the_searchs_result_and_says_so(monkeypatch):
    replace_worker(monkeypatch, "import os; os.abort()")
    result = PrototypeMIQP(MODEL, X, solver="scip").explain(X[0])
    assert_flips(MODEL, result)
    assert result.meta["solver"] == "search" and "ended with code" in result.meta["solver_error"]
    assert "solver failed" in str(result)


def test_a_solver_that_hangs_is_killed_at_the_time_limit(monkeypatch):
    started = replace_worker(monkeypatch, "import time; time.sleep(3600)")
    assert_flips(MODEL, PrototypeMIQP(MODEL, X, solver="scip", time_limit=1).explain(X[0]))
    assert started[0].returncode == -signal.SIGKILL


def test_ctrl_c_stops_the_solver_and_leaves_the_explainer_usable(monkeypatch, request):
    # A shell's background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    explainer = PrototypeMIQP(MODEL, X, solver="scip", time_limit=3600)
    with monkeypatch.context() as patch:
        started = replace_worker(patch, "import time; time.sleep(3600)")

        def interrupt():
            while not started:
                time.sleep(0.05)
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            explainer.explain(X[0])
    assert started[0].returncode == -signal.SIGKILL
    assert explainer.explain(X[0]).meta["solver"] == "scip"


@pytest.mark.slow
def test_solves_in_four_threads_do_not_hang():
    explainer = PrototypeMIQP(MODEL, X, max_prototypes=2, solver="scip", time_limit=120)
    with ThreadPoolExecutor(4) as pool:
        assert {result.status for result in pool.map(explainer.explain, X[:4])} == {"optimal"}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"max_prototypes": 2}, {"max_prototypes": None}, {"distance": "dtw"}]
)
def test_running_out_of_time_is_never_infeasible_or_optimal(channels, options):
    X, y = bumps(200, channels, noise=1.0)
    model = forest(X, y, 30, None)
    hurried = PrototypeMIQP(model, X, time_limit=1e-9, **options).explain(X[0])
    assert_flips(model, hurried)
    patient = PrototypeMIQP(model, X, solver="search", **options).explain(X[0])
    assert hurried.status == "found" and hurried.meta["lower_bound"] <= patient.meta["objective"]


def test_no_result_and_no_proof_is_not_found(monkeypatch):
    explainer = PrototypeMIQP(MODEL, X, solver="search")
    monkeypatch.setattr(strategy, "search_one", lambda *_: Outcome(no_mix(2), 0.0))
    assert explainer.explain(X[0]).status == "found"  # By asking the model along a few rays.
    monkeypatch.setattr("tscf.explainers.prototype.explainer.scan", lambda *_: no_mix(2))
    with pytest.warns(NoCounterfactualWarning, match="time_limit"):
        assert explainer.explain(X[0]).status == "not_found"


def test_too_large_a_model_is_refused_or_left_out(monkeypatch):
    monkeypatch.setattr(miqp, "MAX_COEFFICIENTS", 10)
    with pytest.raises(ValueError, match="n_candidates"):
        PrototypeMIQP(MODEL, X).to_pyomo(X[0])
    with pytest.raises(ValueError, match="n_candidates"):
        PrototypeMIQP(MODEL, X, solver="scip").explain(X[0])
    assert PrototypeMIQP(MODEL, X, max_prototypes=3).explain(X[0]).meta["solver"] == "search"
    with pytest.raises(ValueError, match="dtw_window"):
        long = np.random.default_rng(0).normal(size=(4, 30_000))
        PrototypeMIQP(forest(long, [0, 1, 0, 1]), long, distance="dtw")


@pytest.mark.slow
def test_no_kernel_compiles_inside_a_short_time_limit():
    script = """
import itertools, numba.core.event
from made_up import *
from sklearn.linear_model import LogisticRegression
settings = itertools.product((1, 3), (1, 2, 4, None), (0, 1), ("euclidean", "dtw"))
for channels, limit, linear, distance in settings:
    X, y = bumps(channels=channels)
    model = LogisticRegression().fit(flat(X), y) if linear else forest(X, y)
    options = {"max_prototypes": limit, "distance": distance, "time_limit": 4}
    explainer = PrototypeMIQP(model, X, solver="search", **options)
    with numba.core.event.install_recorder("numba:compiler_lock") as recorder:
        explainer.explain(X[0])
    assert not recorder.buffer, (channels, limit, linear, distance)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=os.path.dirname(__file__))


@pytest.mark.parametrize("time_limit", [None, 1e30])
def test_a_solver_runs_with_no_time_limit(time_limit):
    result = PrototypeMIQP(MODEL, X, solver="scip", time_limit=time_limit).explain(X[0])
    assert result.meta["solver"] == "scip" and "solver_error" not in result.meta


def test_the_working_folder_and_odd_entries_of_sys_path_do_not_reach_the_solver(
    monkeypatch, tmp_path
):
    (tmp_path / "signal.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), tmp_path, *sys.path])
    monkeypatch.setattr(jobs, "_idle_workers", {os.getpid(): []})
    result = PrototypeMIQP(MODEL, X, solver="scip", time_limit=60).explain(X[0])
    jobs._stop_idle_workers()
    assert result.meta["solver"] == "scip" and "solver_error" not in result.meta


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def test_a_busy_solver_ends_when_its_parent_is_terminated():
    script = """
import time
from tscf.explainers.prototype.solver import jobs
jobs.WORKER = ("-c", "import time; print('busy', flush=True); time.sleep(3600)")
worker = jobs._Worker()
assert worker.stdout.readline().strip() == b"busy"
print(worker.pid, flush=True)
time.sleep(3600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            pid = int(parent.stdout.readline())
            assert is_running(pid) and parent.poll() is None
        finally:
            parent.terminate()
    for _ in range(600):
        if not is_running(pid):
            return
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    pytest.fail("The solver's process outlived its parent.")


def test_gurobi_that_cannot_start_gives_its_own_reason(monkeypatch):
    import gurobipy

    def refuse(**_):
        raise gurobipy.GurobiError(10009, "License expired")

    monkeypatch.setattr(gurobipy, "Env", refuse)
    with pytest.raises(ValueError, match="License expired"):
        PrototypeMIQP(MODEL, X, solver="gurobi")
    monkeypatch.setitem(sys.modules, "gurobipy", None)
    with pytest.raises(ValueError, match=r"tscf\[gurobi\]"):
        PrototypeMIQP(MODEL, X, solver="gurobi")


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    def refuse(_):
        raise OSError("Read-only file system")

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    assert jit.kernel(lambda value: value + 1)(1) == 2


def test_a_kernels_cache_key_covers_what_it_imports_and_nothing_else(monkeypatch):
    def keys():
        jit._fingerprint.cache_clear()
        modules = (
            "tscf.explainers.prototype.rays",
            "tscf.dtw",
            "tscf.models.compiled.forest",
        )
        return np.array([jit._fingerprint(name) for name in modules])

    before, read = keys(), Path.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read(path) * (1 + (path.stem == "boxes")))
        assert (keys() != before).tolist() == [True, False, False]
    assert (keys() == before).all()


@pytest.mark.parametrize("linear", [False, True])
def test_no_stage_goes_on_once_time_is_up(monkeypatch, linear):
    """Each look at a fake clock takes a second, so the looks after the limit count the overrun."""
    X, y = bumps(200, 40, 4, noise=3.0)
    model = LogisticRegression().fit(flat(X), y) if linear else forest(X, y, 30, None)
    for limit in (30, 100, 300):
        explainer = PrototypeMIQP(model, X, max_prototypes=None, time_limit=limit, solver="search")
        clock = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(deadline, "time", SimpleNamespace(perf_counter=lambda c=clock: next(c)))
            assert_flips(model, explainer.explain(X[0]))
        assert next(clock) < limit + 40
