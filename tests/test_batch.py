import io
import sys
import time

import joblib
import numpy as np
import pytest
import sklearn
from made_up import Blend, assert_same, bumps, every_explainer, forest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from tscf import Constraints, Glacier, NoCounterfactualWarning, PrototypeMIQP
from tscf.models import batching
from tscf.utils import progress as progress_module

X, y = bumps()
MODEL = forest(X, y)


@every_explainer
@pytest.mark.parametrize("n_jobs", [None, 2])
def test_results_are_in_order_and_equal_to_single_calls(Explainer, n_jobs):
    explainer = Explainer(MODEL, X)
    results = explainer.explain_batch(X[:13], n_jobs=n_jobs)
    assert [result.target for result in results[:3]] == [1, 0, 1]
    for x, result in zip(X[:13], results, strict=True):
        assert_same(result, explainer.explain(x))


@every_explainer
def test_one_target_or_one_for_each_row(Explainer):
    X, y = bumps(n_classes=3)
    explainer = Explainer(forest(X, y), X)
    assert [r.label for r in explainer.explain_batch(X[:3], class_of_interest="2")] == [2, 2, 2]
    assert [r.label for r in explainer.explain_batch(X[:3], class_of_interest=y[1:4])] == [1, 2, 0]
    assert explainer.explain_batch([]) == explainer.explain_batch(X[:0]) == []
    with pytest.raises(ValueError, match="each of the 3 rows; got 2"):
        explainer.explain_batch(X[:3], class_of_interest=[1, 2])
    with pytest.raises(ValueError, match="window"):
        explainer.explain_batch(X[:3], constraints=Constraints(window=(0, 99)))


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_a_row_that_makes_the_model_raise_loses_no_other(n_jobs):
    def fragile(batch):
        if batch.max() > 50:
            raise RuntimeError("sensor overflow")
        return MODEL.predict_proba(batch)

    batch = X[:8].copy()
    batch[5, 0] = 99
    with pytest.warns(NoCounterfactualWarning, match=r"1 of 8 .*rows 5.*sensor overflow") as caught:
        results = Glacier(fragile, X).explain_batch(batch, n_jobs=n_jobs)
    assert len(caught) == 1
    assert [result.valid for result in results] == [row != 5 for row in range(8)]
    assert results[5].meta["error"] == "RuntimeError: sensor overflow"
    assert "sensor overflow" in str(results[5]) and results[5].plot()


def test_model_calls_are_shared_between_rows(monkeypatch):
    explainer, sizes = PrototypeMIQP(MODEL, X), []
    monkeypatch.setattr(
        explainer._context.model,
        "call",
        lambda rows: (sizes.append(len(rows)), MODEL.predict(rows))[1],
    )
    explainer.explain(X[0])
    assert sizes == [7]  # x, the answer, and five mixes that the proof rules out.
    explainer.explain_batch(X)
    assert len(sizes) < 12


def test_model_calls_keep_to_the_memory_budget(monkeypatch):
    monkeypatch.setattr(batching, "MAX_CALL_BYTES", 7 * X[0].nbytes)
    model, sizes = LogisticRegression().fit(X, y), []

    def recording(batch):
        sizes.append(len(batch))
        return model.predict_proba(batch)

    assert all(r.valid for r in Glacier(recording, X, weight_type="local").explain_batch(X[:20]))
    assert max(sizes) == 7


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [
        (Terminal, "auto", True),
        (io.StringIO, "auto", False),
        (io.StringIO, True, True),
        (Terminal, False, False),
    ],
)
def test_the_bar_shows_in_a_terminal_and_not_in_a_log(monkeypatch, stream, progress, shown):
    monkeypatch.setattr(progress_module, "QUIET_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys, "stderr", stream())
    PrototypeMIQP(MODEL, X).explain_batch(X[:5], progress=progress)
    assert ("5/5" in sys.stderr.getvalue()) == shown


@pytest.mark.slow
def test_dask_gets_the_model_and_data_once_for_each_worker(tmp_path):
    from distributed import Client, LocalCluster

    class Counted(PrototypeMIQP):
        def __setstate__(self, state):
            with open(tmp_path / "unpickled", "a") as log:
                log.write("x")
            self.__dict__.update(state)

    data = np.tile(X, (40, 1))
    explainer = Counted(MODEL, data)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        scatter, sent = client.scatter, []
        client.scatter = lambda item, **options: (sent.append(item), scatter(item, **options))[1]
        results = explainer.explain_batch(X, n_jobs=-1)
    assert sum(getattr(item, "nbytes", 0) > data.nbytes for item in sent) == 1
    assert 1 <= len((tmp_path / "unpickled").read_text()) <= 2
    for x, result in zip(X, results, strict=True):
        assert_same(result, explainer.explain(x))


def by_name(table):
    return table.rename(columns=str.upper)[["X0", "X1", "X9"]]


def test_workers_get_scikit_learns_config():
    with sklearn.config_context(transform_output="pandas"):
        steps = StandardScaler(), FunctionTransformer(by_name), LogisticRegression()
        results = Blend(make_pipeline(*steps).fit(X, y), X).explain_batch(X[:4], n_jobs=2)
    assert all(result.valid for result in results)


def test_the_multiprocessing_backend_works_and_carries_lambdas():
    X = bumps(channels=2)[0]
    rules = Constraints(derive={1: lambda series: 0.01 * series[0]})
    explainer = Blend(lambda batch: batch[:, 0, 9] - batch[:, 0, 3], X, constraints=rules)
    with joblib.parallel_config(backend="multiprocessing"):
        results = explainer.explain_batch(X[:4], n_jobs=2)
    for x, result in zip(X, results):
        assert_same(result, explainer.explain(x))
    assert results[0].noise_survival > 0


def test_one_long_call_shows_progress_too(monkeypatch):
    class Waiting(Blend):
        def search(self, query):
            for _ in range(2000):
                if "Searching" in sys.stderr.getvalue():
                    return super().search(query)
                time.sleep(0.005)

    monkeypatch.setattr(progress_module, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress_module, "REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert Waiting(MODEL, X).explain(X[0]).valid
