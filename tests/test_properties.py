"""Drawn models, shapes, scales, labels and constraints. `--hypothesis-profile=long` runs 10,000."""

import warnings
from types import SimpleNamespace

import naive
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from made_up import flat, predicted
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from test_readers import FAMILIES, fitted

from tscf import Constraints, Glacier, NoCounterfactualWarning, PrototypeMIQP

LABELS = ([0, 1, 2], [-1, 1, 7], ["1", "2", "3"], ["ant", "bee", "cow"])
KINDS = ("frozen_channels", "window", "editable", "lower", "upper", "direction", "max_change")


@st.composite
def cases(draw, families):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_channels, length = draw(st.sampled_from([1, 1, 2, 3])), draw(st.integers(1, 7))
    n_classes, family = draw(st.integers(2, 3)), draw(st.sampled_from(sorted(families)))
    numbers = np.arange(24) % n_classes
    X = (
        rng.normal(size=(24, n_channels, length))
        + rng.normal(size=(3, n_channels, length))[numbers]
    )
    texture = draw(st.sampled_from(["plain", "plain", "whole", "sparse", "offset"]))
    X = {"plain": X, "whole": X.round(), "sparse": X * (X > 0), "offset": X + 1000}[texture]
    X[:6] += 0.25 * np.arange(6)[:, None, None]  # No class is ever constant.
    scale = 10.0 ** (
        draw(st.integers(-6, 6)) + draw(st.booleans()) * rng.integers(-1, 2, (n_channels, 1))
    )
    X = X * scale
    y = numbers if "xgboost" in family else np.array(draw(st.sampled_from(LABELS)))[numbers]
    with warnings.catch_warnings(action="ignore"):
        steps = [StandardScaler().fit(flat(X))] if draw(st.booleans()) else []
        model = fitted(families[family], steps[0].transform(flat(X)) if steps else flat(X), y)
    x = X[0] if draw(st.booleans()) else (X[0] + 2 * X[n_classes]) / 3
    start = rng.integers(length)
    options = {
        "frozen_channels": [rng.integers(n_channels)] if n_channels > 1 else [],
        "window": (start, rng.integers(start, length) + 1),
        "editable": rng.random(x.shape) < 0.8,
        "lower": np.quantile(X, 0.15, axis=(0, 2))[:, None],
        "upper": np.quantile(X, 0.85, axis=0).max(axis=1, keepdims=True) + scale,
        "direction": rng.choice([-1, 0, 0, 0, 0, 1], x.shape),
        "max_change": rng.uniform(0.5, 3, x.shape) * scale,
    }
    chosen = {
        kind: options[kind] for kind in sorted(draw(st.sets(st.sampled_from(KINDS), max_size=3)))
    }
    model = make_pipeline(*steps, model) if steps else model
    return SimpleNamespace(model=model, X=X, x=x, rules=chosen, rng=rng, scale=np.max(scale))


def editable_points(case):
    editable = np.ones(case.x.shape, dtype=bool) & case.rules.get("editable", True)
    editable[case.rules.get("frozen_channels", [])] = False
    start, stop = case.rules.get("window", (0, case.x.shape[1]))
    editable[:, :start] = editable[:, stop:] = False
    return editable


def obeys(case, series):
    rules, x, change = case.rules, case.x, series - case.x
    both = np.concatenate([case.X, [x]])
    lower = np.minimum(rules.get("lower", both.min(axis=(0, 2))[:, None]), x)
    upper = np.maximum(rules.get("upper", both.max(axis=(0, 2))[:, None]), x)
    fine = (series >= lower) & (series <= upper) & (editable_points(case) | (series == x))
    fine &= (change * rules.get("direction", 0) >= 0) & (
        np.abs(change) <= rules.get("max_change", np.inf)
    )
    return fine.all(axis=(-2, -1))


def checked_result(case, explainer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = explainer.explain(case.x, constraints=Constraints(step=0, **case.rules))
    assert [w.category for w in caught] == [NoCounterfactualWarning] * (not result.valid)
    assert obeys(case, result.counterfactual)
    assert result.label == predicted(case.model, result.counterfactual)
    assert (
        result.valid == (result.label == result.target) == (result.status in ("optimal", "found"))
    )
    assert result.original_label == predicted(case.model, case.x) != result.target
    assert str(result)
    return result


@given(
    cases(FAMILIES),
    st.sampled_from([1, 1, 2, 3, None]),
    st.sampled_from([(0, 1), (0, 1), (0.5, 1), (20, 1), (1, 0)]),
    st.sampled_from(["euclidean"] * 4 + ["dtw"]),
    st.sampled_from(["auto", "auto", "search", "search", "search", "scip"]),
)
def test_prototype_claims_survive_brute_force(case, limit, lambdas, distance, solver):
    lambda_0, lambda_2 = lambdas[0] * case.scale**2, lambdas[1]
    explainer = PrototypeMIQP(
        case.model,
        case.X,
        max_prototypes=limit,
        lambda_0=lambda_0,
        lambda_2=lambda_2,
        distance=distance,
        solver=solver,
        time_limit=2,
    )
    result = checked_result(case, explainer)
    assert "solver_error" not in result.meta
    steps = (case.X[case.model.predict(flat(case.X)) == result.target] - case.x) * editable_points(
        case
    )
    if not len(steps):
        assert result.status == "infeasible"
        return
    mixes = naive.random_mixes(case.x, steps, limit, 3000, case.rng)
    brute = naive.cheapest_accepted(
        case.model, case.x, mixes[obeys(case, mixes)], result.target, lambda_0, lambda_2
    )
    assert result.meta["lower_bound"] <= brute
    assert result.valid or brute == np.inf
    if result.status == "optimal":
        assert result.meta["objective"] <= brute * 1.0011 + 1e-10 * case.scale**2
    if result.valid:
        weights, rows = result.meta["weights"], result.meta["prototypes"]
        assert len(rows) <= (limit or 99) and weights.min() >= 0
        change = np.einsum("bj,bjt->jt", weights, case.X[rows] - case.x) * editable_points(case)
        np.testing.assert_allclose(result.change, change, rtol=0, atol=1e-7 * case.scale)


@given(
    cases(
        FAMILIES | {"svc": SVC(), "1-nn": KNeighborsClassifier(1), "3-nn": KNeighborsClassifier(3)}
    ),
    st.sampled_from(["uniform", "uniform", "local", "global", "unconstrained"]),
    st.sampled_from([50, 4]),
)
def test_glacier_is_valid_whenever_an_allowed_reference_series_is(case, weight_type, count):
    result = checked_result(
        case, Glacier(case.model, case.X, weight_type=weight_type, gradient_subsample=count)
    )
    allowed = np.where(editable_points(case), case.X, case.x)
    usable = (case.model.predict(flat(case.X)) == result.target) & obeys(case, allowed)
    assert result.valid or not (usable & (case.model.predict(flat(allowed)) == result.target)).any()
    assert (
        result.status != "infeasible"
        or not obeys(case, allowed[(allowed != case.x).any(axis=(1, 2))]).any()
    )
    assert np.isfinite(result.meta["final_loss"])
    assert np.isfinite(result.confidence) == result.is_graded
