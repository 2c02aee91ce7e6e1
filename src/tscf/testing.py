"""The contract tests, for your own subclass of `Counterfactual`."""

import pickle
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from tscf.base import Counterfactual
from tscf.constraints import Constraints
from tscf.data.arrays import Floats
from tscf.explanation import Explanation, NoCounterfactualWarning

__all__ = ["check_explainer"]

Make = Callable[..., Counterfactual]
LABELS = np.array(["early", "middle", "late"])


def check_explainer(cls: type[Counterfactual], **options: Any) -> None:
    """Run an explainer on small made-up problems, and check what every explainer promises.

    It must find answers that the model's own `predict` accepts, give the same answer however and
    whenever it is asked, change none of its inputs, and claim no false proof.

    Parameters
    ----------
    cls : subclass of Counterfactual
        It is made as ``cls(model, data, **options)``, with a forest or a logistic model.

    Raises
    ------
    AssertionError
        It names the first promise that is broken.

    Examples
    --------
    >>> class Nearest(Counterfactual):
    ...     def search(self, query):
    ...         gaps = ((query.prototypes - query.x) ** 2).sum(axis=(1, 2))
    ...         return query.constraints.clip(query.prototypes[gaps.argmin()])
    >>> check_explainer(Nearest)
    """
    _expect(isinstance(cls, type) and issubclass(cls, Counterfactual), "It must be a subclass.")
    for check in (_finds_answers, _keeps_no_state, _holds_constraints, _alternatives, _edge_cases):
        with warnings.catch_warnings(action="ignore", category=NoCounterfactualWarning):
            try:
                check(partial(cls, **options))
            except AssertionError as error:
                raise AssertionError(f"{cls.__name__}: {error}") from None
            except Exception as error:
                raise AssertionError(f"{cls.__name__} raised {error!r}.") from error


def _finds_answers(make: Make) -> None:
    for n_channels, is_linear in ((1, False), (3, False), (3, True)):
        model, X, y = _problem(n_channels, is_linear)
        kept = X.copy()
        results = [make(model, (X, y)).explain(x) for x in X[:3]]
        _expect(np.array_equal(X, kept), "It wrote to the user's data.")
        for x, result in zip(X, results):
            _expect_true(model, x, result)
        _expect(any(r.valid for r in results), "It found no answer to an easy problem.")


def _keeps_no_state(make: Make) -> None:
    model, X, _ = _problem(2)
    explainer, rows = make(model, X), X[:4]
    alone = [make(model, X).explain(x) for x in rows]
    with ThreadPoolExecutor(2) as pool:
        ways = {
            "after other calls": [explainer.explain(x) for x in rows[::-1]][::-1],
            "in a batch": explainer.explain_batch(rows),
            "in a thread": list(pool.map(explainer.explain, rows)),
            "after pickling": list(map(pickle.loads(cloudpickle.dumps(explainer)).explain, rows)),
        }
    for way, results in ways.items():
        _expect(
            all(np.array_equal(a.counterfactual, b.counterfactual) for a, b in zip(alone, results)),
            f"Its answer differs {way}. Keep no state in search, and draw from query.rng.",
        )


def _holds_constraints(make: Make) -> None:
    model, X, _ = _problem(3)
    explainer, rules = make(model, X), Constraints(frozen_channels=[1], window=(1, 11), upper=2.5)
    for x in X[:3]:
        result = explainer.explain(x, constraints=rules)
        _expect_true(model, x, result)
        moved = result.counterfactual != x
        breaks = moved[1].any() or moved[:, [0, 11]].any()
        breaks |= (result.counterfactual > np.maximum(x, 2.5)).any()
        _expect(not (result.valid and breaks), "A valid answer breaks the constraints.")


def _alternatives(make: Make) -> None:
    model, X, _ = _problem(1)
    results = make(model, X).explain_k(X[0], 3)
    for rank, result in enumerate(results):
        _expect_true(model, X[0], result)
        repeats = (np.array_equal(result.change, other.change) for other in results[:rank])
        _expect(result.valid and not any(repeats), "explain_k must give valid, different answers.")


def _edge_cases(make: Make) -> None:
    model, X, _ = _problem(1)
    labels = model.predict(X[:, 0])
    same = make(model, X).explain(X[0], class_of_interest=labels[0])
    _expect(same.valid and not same.change.any(), "A series in the target class must not change.")
    _expect_true(model, X[0], make(model, X[labels == labels[0]]).explain(X[0]))
    for x in X[:3]:
        # Here a reference series of the target class is itself an allowed answer.
        status = make(model, X).explain(x).status
        _expect(status != "infeasible", "It claims that no answer exists, but one does.")


def _expect_true(model: Any, x: Floats, result: Explanation) -> None:
    """Check all that a result says against the model itself."""
    before, after = model.predict(np.reshape([x, result.counterfactual], (2, -1)))
    _expect(np.array_equal(result.original, x), "The original is not the series given.")
    _expect((result.original_label, result.label) == (before, after), "A label is not the model's.")
    _expect(not result.valid or after == result.target != before, "A valid answer does not flip.")
    _expect(result.valid == (result.status in ("optimal", "found")), "Status and valid disagree.")
    if result.valid and result.objective is not None and result.lower_bound is not None:
        _expect(result.lower_bound <= result.objective, "An answer costs less than its bound.")
    _expect(bool(str(result)), "The result has no words.")


def _expect(holds: Any, message: str) -> None:
    if not holds:  # A plain assert would vanish under python -O.
        raise AssertionError(message)


def _problem(n_channels: int, is_linear: bool = False) -> tuple[Any, Floats, Any]:
    """Return a model, and noisy series whose class is where a bump stands."""
    numbers = np.arange(45) % 3
    bumps = 2 * np.exp(-(((np.arange(12) - 4 * numbers[:, None, None] - 1.5) / 2) ** 2))
    X = bumps + np.random.default_rng(0).normal(0, 0.3, (45, n_channels, 12))
    model = LogisticRegression() if is_linear else RandomForestClassifier(9, random_state=0)
    return model.fit(X.reshape(45, -1), LABELS[numbers]), X, LABELS[numbers]
