"""What Glacier aims at, and what it claims, where the model's boundary or tau is unusual."""

import numpy as np
import pytest
from made_up import assert_flips, bumps, forest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier

from tscf import Constraints, Glacier, NoCounterfactualWarning
from tscf.explainers.glacier import restarts

X, y = bumps(100, length=40, noise=1.0)


@pytest.mark.parametrize("linear", [True, False])
def test_a_tau_out_of_reach_gives_the_best_that_can_be_reached(linear):
    model = LogisticRegression(C=0.004).fit(X, y) if linear else forest(X, y, 50)
    limits = Constraints(window=(18, 36))
    for x in X[:4:2]:
        low, high = (
            Glacier(model, X, tau=tau, constraints=limits).explain(x) for tau in (0.55, 0.99)
        )
        assert_flips(model, high)
        assert low.meta["converged"] and not high.meta["converged"]
        assert high.confidence > low.confidence and "out of reach" in high.notes[0]
        if linear:
            corner = x.copy()
            corner[18:36] = np.where(model.coef_[0, 18:36] > 0, X.max(), X.min())
            assert high.confidence >= model.predict_proba([corner])[0, 1] - 0.005


@pytest.mark.parametrize("penalty", [0, 0.07])
def test_the_climb_gets_higher_than_any_restart(monkeypatch, penalty):
    def reached():
        limits = Constraints(window=(18, 36))
        options = {"robustness": 5, "stretch_penalty": penalty, "constraints": limits}
        explainer = Glacier(lambda batch: model.predict_proba(batch), X, **options)
        with pytest.warns(NoCounterfactualWarning):  # One of these has no answer.
            return sum(result.robustness for result in explainer.explain_batch(X[:12:2]))

    model = forest(X, y, 50, depth=None)
    with_it = reached()
    monkeypatch.setattr(restarts, "_climb", lambda _: None)
    assert with_it > 1.02 * reached()


def test_labels_alone_never_reach_a_tau_above_the_boundary():
    model = KNeighborsClassifier(1).fit(X, y)
    result = Glacier(model, X, tau=0.99).explain(X[0])
    assert_flips(model, result)
    assert not result.meta["converged"] and np.isnan(result.meta["final_target_prob"])
    assert "labels only" in str(result)
    assert Glacier(model, X, tau=0.5).explain(X[0]).meta["converged"]


def test_labels_alone_under_a_limit_find_the_corner_that_flips():
    rng = np.random.default_rng(0)
    slope, data = rng.normal(size=40), rng.normal(size=(200, 40))
    model = LogisticRegression().fit(data, data @ slope > 0)
    # The best corner of the box gains a twentieth more than these series need.
    gaps = np.abs(model.decision_function(data[:10])) / np.abs(model.coef_).sum()
    explainer = Glacier(model.predict, data)
    for x, gap in zip(data, gaps):
        assert_flips(
            model,
            explainer.explain(x, constraints=Constraints(lower=-9, upper=9, max_change=1.05 * gap)),
        )


@pytest.mark.parametrize("linear", [True, False])
def test_a_moved_threshold_is_the_boundary(linear):
    data, labels = bumps(100, length=40, noise=0.1, seed=1)
    inner = LogisticRegression(C=100) if linear else forest(data, labels, 50)
    model = FixedThresholdClassifier(inner, threshold=0.1).fit(data, labels)
    # No series here, and no midpoint of two, scores between 0.1 and 0.5.
    result = Glacier(model, data[:2] * [[1], [1.3]], tau=0.1).explain(data[0])
    assert_flips(model, result)
    assert result.meta["converged"] and 0.1 <= result.confidence < 0.13


def test_a_failure_names_what_to_change():
    model, limits = LogisticRegression().fit(X, y), Constraints(max_change=1e-3)
    for options, cause in (({}, "range.$"), ({"max_model_rows": 30}, "max_model_rows")):
        with pytest.warns(NoCounterfactualWarning, match=cause):
            Glacier(model, X, constraints=limits, **options).explain(X[0])
    with pytest.warns(NoCounterfactualWarning, match="No reference series"):
        Glacier(model, X[model.predict(X) == 0], constraints=limits).explain(X[0])
