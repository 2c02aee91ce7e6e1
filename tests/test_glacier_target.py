"""What Glacier aims at, and what it claims, where the model's boundary or tau is unusual."""

import numpy as np
import pytest
from made_up import assert_flips, bumps, forest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from tscf import Constraints, Glacier, NoCounterfactualWarning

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
    for options, cause in (
        ({}, "constraints: max_change"),
        ({"max_model_rows": 30}, "max_model_rows"),
    ):
        with pytest.warns(NoCounterfactualWarning, match=cause):
            Glacier(model, X, constraints=limits, **options).explain(X[0])
    with pytest.warns(NoCounterfactualWarning, match="No reference series"):
        Glacier(model, X[model.predict(X) == 0], constraints=limits).explain(X[0])


def test_a_failure_blames_no_constraint_that_nobody_set():
    with pytest.warns(NoCounterfactualWarning):
        result = Glacier(lambda batch: batch[:, 0] - 50, X).explain(X[0])
    assert "constraint" not in result.meta["reason"] and "data's range" in result.meta["reason"]


@pytest.mark.parametrize("robustness", [0.9, 0.7])
def test_tau_with_a_robustness_is_an_error(robustness):
    with pytest.raises(ValueError, match="tau and robustness"):
        Glacier(LogisticRegression().fit(X, y), X, tau=0.5, robustness=robustness)


@pytest.mark.parametrize("is_logit", [True, False])
def test_tau_is_about_the_plain_sigmoid_of_a_logit_and_a_scaled_one_of_other_scores(is_logit):
    fitted = LinearSVC(C=0.01).fit(X, y)
    model = (lambda batch: fitted.decision_function(batch)) if is_logit else fitted
    result = Glacier(model, X, tau=0.8, stretch_penalty=0).explain(X[0])
    divisor = 1 if is_logit else np.median(np.abs(fitted.decision_function(X))) / np.log(9)
    probability = expit(fitted.decision_function([result.counterfactual])[0] / divisor)
    assert result.meta["converged"] and 0.8 <= result.meta["final_target_prob"] <= 0.81
    assert result.meta["final_target_prob"] == pytest.approx(probability, abs=0.03)
