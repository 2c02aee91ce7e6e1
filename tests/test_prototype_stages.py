"""Each heuristic stage lowers the cost by over 2% somewhere, so a broken one is noticed."""

import numpy as np
import pytest
from made_up import bumps, flat, forest
from prototype import STAGES, switched_off
from sklearn.linear_model import LogisticRegression

from tscf import PrototypeMIQP
from tscf.explainers.prototype import search

CASES = {
    "greedy descent": (30, {}),
    "assignments": (6, {"max_prototypes": 3}),
    "annealing": (2, {"max_prototypes": 3}),
    "active sets": (1, {"max_prototypes": None}),
    "pairs as a start": (1, {"max_prototypes": 3}),
    "exchange": (4, {"max_prototypes": 3}),
    "more starts for DTW": (1, {"distance": "dtw"}),
}


@pytest.mark.parametrize("stage", STAGES)
def test_the_cost_rises_without_each_stage(stage, monkeypatch):
    channels, settings = CASES[stage]
    X, y = bumps(100, channels, 16, noise=0.3 if "DTW" in stage else 1.5)
    model = LogisticRegression().fit(flat(X), y) if stage == "exchange" else forest(X, y, 25)
    # A problem this small needs a stage only when the later ones have less work too.
    if stage == "greedy descent":
        monkeypatch.setattr(search, "FIRST_CHANNELS_WORK", 0)
        monkeypatch.setattr(search, "CHANNELS_WORK", 0)
    if stage in ("pairs as a start", "assignments"):
        monkeypatch.setattr("tscf.explainers.prototype.heuristic.annealing.MAX_MOVES", 1000)
    explainer = PrototypeMIQP(model, X, solver="search", time_limit=None, **settings)
    costs = [result.objective for result in explainer.explain_batch(X[:4])]
    with switched_off(stage):
        without = [result.objective for result in explainer.explain_batch(X[:4])]
    assert np.log(np.divide(without, costs)).mean() > np.log(1.02)
