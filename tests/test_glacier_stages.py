"""Each heuristic stage of Glacier pays for itself: without it, some figure is clearly worse."""

from functools import cache

import numpy as np
import pytest
from made_up import bumps, flat, forest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from tscf import Glacier
from tscf.explainers.glacier import descent, explainer, probe_basis, proximal, refine, search


@cache
def problem(kind):
    """Return a model and its data, whose second channel has the larger spread."""
    X, y = bumps(40, channels=2, length=90, noise=0.6)
    X = X * [[1], [3.5]]
    if kind == "forest":
        return forest(X, y, 30), X
    if kind == "votes":  # A forest that cannot be read.
        trees = forest(X, y, 30)
        return lambda batch: trees.predict_proba(flat(batch)), X
    if kind == "even":
        return lambda batch: batch[:, :, :20].sum(axis=(1, 2)) - 45, X
    if kind == "curved":
        return SVC(gamma=2 / flat(X).var(axis=0).sum()).fit(flat(X), y), X
    X, y = bumps(150, length=200, noise=1)
    if kind == "cornered":
        return lambda batch: 2 - np.abs(batch - X[1]).max(axis=1), X
    if kind == "hidden":  # It responds along the data's lesser components.
        slope = np.random.default_rng(0).normal(size=150) @ X / 12
        return lambda batch: batch @ slope - 5, X
    linear = LogisticRegression().fit(X, y)
    return lambda batch: linear.decision_function(batch), X


def figures(kind):
    model, X = problem(kind)
    results = Glacier(
        model, X, tau=0.5, stretch_penalty=0, learning_rate=0.1 if kind == "hidden" else 0.01
    ).explain_batch(X[:6])
    assert all(result.valid for result in results)
    return {
        "distance": sum(np.linalg.norm(result.change) for result in results),
        "roughness": sum(np.abs(np.diff(result.change)).sum() for result in results),
        "rows": sum(result.meta["n_model_rows"] for result in results),
    }


def skip(*_):
    return False


@pytest.mark.parametrize(
    ("module", "name", "off", "kind", "figure"),
    [
        (refine, "_solve_as_linear", skip, "linear", "rows"),
        (refine, "_turn", skip, "votes", "distance"),
        (refine, "_undo_pieces", skip, "votes", "distance"),
        (search, "cross_splits", skip, "forest", "distance"),
        (search, "pull_back", skip, "cornered", "distance"),
        (explainer, "shared_units", np.copy, "even", "distance"),
        (descent, "STRAIGHTNESS", 0, "linear", "rows"),
        (probe_basis, "RIDGES", np.full((2, 1), np.inf), "hidden", "rows"),
        (probe_basis, "MAX_COMPONENTS", 0, "curved", "rows"),
        (proximal, "EVENNESS", 0, "linear", "roughness"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stage_is_worth_its_lines(monkeypatch, module, name, off, kind, figure):
    with_it = figures(kind)[figure]
    monkeypatch.setattr(module, name, off)
    assert figures(kind)[figure] > 1.02 * with_it


def test_a_linear_model_of_raw_channels_takes_one_batch_of_probes():
    X, y = bumps(30, channels=3, length=100, noise=3)
    X = X * [[1], [5], [25]]
    linear = LogisticRegression(C=1e-3).fit(flat(X), y)
    options = {"tau": 0.5, "stretch_penalty": 0, "learning_rate": 0.1}
    result = Glacier(lambda batch: linear.decision_function(flat(batch)), X, **options).explain(
        X[0]
    )
    assert result.valid and result.meta["n_model_rows"] < 80
