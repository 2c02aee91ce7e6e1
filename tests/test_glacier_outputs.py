"""Glacier treats each end of each output's range as a constraint of its own."""

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, minimize
from sklearn.linear_model import LinearRegression

from tscf import Constraints, Glacier

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 20))
WEIGHTS = RNG.normal(size=(20, 8)) + RNG.normal(size=(20, 1))
LINEAR = LinearRegression().fit(X, X @ WEIGHTS)
# No reference series is in so narrow a band.
LOW, HIGH = np.linspace(-1, 1, 8) - 0.1, np.linspace(-1, 1, 8) + 0.1
CLOSEST = {"robustness": 0, "stretch_penalty": 0, "pred_margin_weight": 1}


class Network(torch.nn.Module):
    def forward(self, batch):
        return batch.reshape(len(batch), 20) @ torch.tensor(WEIGHTS).to(batch)


def curved(batch):
    return batch @ WEIGHTS + 0.5 * np.sin(batch[:, :8] + batch[:, 8:16])


def is_in_band(outputs, inset=0.0):
    return ((outputs >= LOW + inset) & (outputs <= HIGH - inset)).all()


def least_distance(x, bounds=None):
    band = LinearConstraint(WEIGHTS.T, LOW - x @ WEIGHTS, HIGH - x @ WEIGHTS)
    found = minimize(lambda d: d @ d, 0 * x, method="SLSQP", bounds=bounds, constraints=band)
    assert found.success
    return np.linalg.norm(found.x)


@pytest.mark.parametrize(
    "model", [LINEAR, Network(), lambda batch: batch @ WEIGHTS], ids=["linear", "torch", "probed"]
)
def test_the_closest_answer_is_as_close_as_slsqp_finds(model):
    explainer = Glacier(model, X, output="values", **CLOSEST)
    for x in X[:3]:
        answer = explainer.explain(x, output_range=(LOW, HIGH)).counterfactual
        assert is_in_band(answer @ WEIGHTS)
        assert np.linalg.norm(answer - x) <= 1.01 * least_distance(x)


def test_it_is_as_close_where_points_are_frozen_or_reach_their_bounds():
    x, limits = X[0], Constraints(window=(2, None), max_change=0.7, lower=-9, upper=9)
    result = Glacier(LINEAR, X, **CLOSEST).explain(x, output_range=(LOW, HIGH), constraints=limits)
    change = result.counterfactual - x
    assert is_in_band(LINEAR.predict([result.counterfactual]))
    assert not change[:2].any() and np.abs(change).max() == pytest.approx(0.7, abs=0.01)
    assert np.linalg.norm(change) <= 1.02 * least_distance(x, [(0, 0)] * 2 + [(-0.7, 0.7)] * 18)


def test_by_default_every_output_of_a_curved_model_is_well_inside():
    results = Glacier(curved, X, output="values").explain_batch(X[:3], output_range=(LOW, HIGH))
    for result in results:
        assert result.is_robust and is_in_band(curved(result.counterfactual[None]), 0.069)


def test_a_robustness_out_of_reach_still_gives_a_valid_answer():
    def model(batch):  # Both outputs are in range only where the first lies between 0 and 0.02.
        return batch[:, :1] * [1, 100]

    explainer = Glacier(model, X, output="values", robustness=0.9)
    result = explainer.explain(X[3], output_range=([0, -20], [2, 2]))
    assert 0 < result.counterfactual[0] < 0.02 and result.valid and not result.is_robust


def test_a_total_is_kept():
    result = Glacier(curved, X, output="values", **CLOSEST).explain(
        X[1], output_range=(LOW, HIGH), constraints=Constraints(keep_total=True)
    )
    assert is_in_band(curved(result.counterfactual[None]))
    assert result.counterfactual.sum() == pytest.approx(X[1].sum())


def test_the_change_keeps_to_the_stretch_that_the_outputs_depend_on():
    series = np.random.default_rng(1).normal(size=(60, 200))

    def model(batch):
        return batch[:, 100:120] @ WEIGHTS + 0.3 * batch.mean(axis=1, keepdims=True)

    result = Glacier(model, series, output="values").explain(series[0], output_range=(LOW, HIGH))
    moved = np.flatnonzero(result.counterfactual != series[0])
    assert is_in_band(model(result.counterfactual[None]))
    assert moved.min() >= 95 and moved.max() < 125


def test_the_rows_stay_within_their_limit():
    explainer = Glacier(Network(), X, output="values", max_model_rows=200, **CLOSEST)
    result = explainer.explain(X[0], output_range=(LOW, HIGH))
    assert is_in_band(result.counterfactual @ WEIGHTS) and result.model_rows <= 200
