"""In a batch, the searches share their model calls, and each keeps its own budget and failure."""

import threading
import time

import numpy as np
import pytest
import sklearn
from made_up import Blend, assert_same, bumps
from scipy.special import expit

from tscf import Glacier, NoCounterfactualWarning, Splice
from tscf.models import batching

X, y = bumps(64, length=24)
SLOPES = X[y == 1].mean(axis=0) - X[y == 0].mean(axis=0)


class Counted:
    """A model whose arithmetic is the same in any batch."""

    def __init__(self):
        self.sizes, self.threads = [], set()

    def __call__(self, batch):
        self.sizes.append(len(batch))
        self.threads.add(threading.current_thread())
        return expit((np.tanh(batch - X.mean(axis=0)) * SLOPES).sum(axis=1))


class Bisecting(Blend):
    """A subclass that asks for one row at a time."""

    def search(self, query):
        low, high = query.x, query.prototypes[0]
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (low, middle) if query.is_valid(middle)[0] else (middle, high)
        return high


@pytest.mark.parametrize("Explainer", [Splice, Glacier, Bisecting])
def test_a_batch_takes_few_calls_and_gives_the_answers_of_explain(Explainer):
    model = Counted()
    explainer = Explainer(model, X)
    model.sizes.clear()
    results = explainer.explain_batch(X)
    assert len(model.sizes) <= 2 * len(X) and model.threads == {threading.current_thread()}
    assert sum(result.model_rows for result in results) == sum(model.sizes)
    for x, result in zip(X[:6], results):
        alone = explainer.explain(x)
        assert_same(result, alone)
        assert (result.model_rows, result.noise_survival) == (
            alone.model_rows,
            alone.noise_survival,
        )


def test_gradients_are_joined_too():
    torch = pytest.importorskip("torch")
    network, sizes = torch.nn.Linear(24, 1).double(), []
    network.weight.data[:] = torch.tensor(SLOPES)
    network.bias.data[:] = -X.mean(axis=0) @ SLOPES
    network.register_forward_pre_hook(
        lambda _, rows: sizes.append(rows[0].requires_grad * len(rows[0]))
    )
    explainer = Glacier(network, X, tau=0.5, stretch_penalty=0)
    results = explainer.explain_batch(X[:16])
    assert max(sizes) == 16
    for x, result in zip(X[:4], results):
        np.testing.assert_allclose(result.change, explainer.explain(x).change, atol=1e-3)


def test_each_row_keeps_its_own_limit_on_rows():
    results = Splice(Counted(), X, max_model_rows=60).explain_batch(X[:12])
    assert all(result.valid and 30 < result.model_rows <= 60 for result in results)


def test_a_row_is_not_charged_for_the_time_of_others(monkeypatch):
    clock = [0.0]

    class Thinking(Bisecting):
        def search(self, query):
            query.is_valid(query.prototypes[0])
            clock[0] += 3
            return super().search(query)

    explainer = Thinking(Counted(), X)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert [result.seconds for result in explainer.explain_batch(X[:10])] == [3] * 10


def test_a_failure_in_a_joined_call_is_the_row_s_that_caused_it():
    class Reckless(Bisecting):
        def search(self, query):
            query.margin(query.x + 1e3 * np.array_equal(query.x[0], X[5]))
            if np.array_equal(query.x[0], X[9]):
                raise KeyError("its own")
            return super().search(query)

    def fragile(batch):
        if batch.max() > 500:
            raise OverflowError("the model's")
        return Counted()(batch)

    with pytest.warns(NoCounterfactualWarning, match="2 of 12"):
        results = Reckless(fragile, X).explain_batch(X[:12])
    errors = {row: result.meta["error"] for row, result in enumerate(results) if not result.valid}
    assert errors == {5: "OverflowError: the model's", 9: "KeyError: 'its own'"}


@pytest.mark.parametrize("where", ["model", "search"])
def test_ctrl_c_ends_every_search(where):
    model, threads = Counted(), set()

    def interrupted(batch):
        if where == "model" and threads and len(model.sizes) > 3:
            raise KeyboardInterrupt
        return model(batch)

    class Watched(Bisecting):
        def search(self, query):
            threads.add(threading.current_thread())
            if where == "search" and len(threads) == 8:
                raise KeyboardInterrupt
            return super().search(query)

    explainer = Watched(interrupted, X)
    model.sizes.clear()
    with pytest.raises(KeyboardInterrupt):
        explainer.explain_batch(X[:8])
    for thread in threads:
        thread.join(10)
    assert len(threads) == 8 and not any(thread.is_alive() for thread in threads)
    assert len(model.sizes) <= 4


def test_a_search_that_holds_a_lock_does_not_hang_the_batch():
    lock = threading.Lock()

    class Locking(Bisecting):
        def search(self, query):
            with lock:
                return super().search(query)

    assert all(result.valid for result in Locking(Counted(), X).explain_batch(X[:3]))


def test_memory_limits_how_many_searches_are_under_way(monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEARCH_BYTES", 5 * batching.SEARCH_ROWS * X[0].nbytes)
    under_way, most = set(), []

    class Watched(Bisecting):
        def search(self, query):
            under_way.add(id(query))
            most.append(len(under_way))
            answer = super().search(query)
            under_way.remove(id(query))
            return answer

    assert len(Watched(Counted(), X).explain_batch(X[:20])) == 20 and max(most) == 5


def test_a_search_sees_the_callers_settings():
    seen = []

    class Looking(Bisecting):
        def search(self, query):
            seen.append((sklearn.get_config()["assume_finite"], np.geterr()["under"]))
            return super().search(query)

    explainer = Looking(Counted(), X)
    with sklearn.config_context(assume_finite=True), np.errstate(under="warn"):
        explainer.explain_batch(X[:2])
    assert seen == [(True, "warn")] * 2


def test_series_of_unequal_length_share_calls():
    data, sizes = [x[: 16 + row % 8] for row, x in enumerate(X)], []

    def model(batch):
        sizes.append(len({len(x) for x in batch}))
        return np.array([x[:12].mean() - x[12:].mean() for x in batch])

    explainer = Bisecting(model, data)
    sizes.clear()
    results = explainer.explain_batch(data[:8])
    assert len(sizes) < 20 and max(sizes) == 8
    for x, result in zip(data, results):
        assert_same(result, explainer.explain(x))
