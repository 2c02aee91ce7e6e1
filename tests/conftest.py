import os

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.ensemble import RandomForestClassifier

matplotlib.use("agg")
os.environ["KERAS_BACKEND"] = "torch"

settings.register_profile(
    "quick",
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def italy():
    """The paper's forest, and all of ItalyPowerDemand."""
    from aeon.datasets import load_italy_power_demand

    X, y = load_italy_power_demand(split="train", return_type="numpy2d")
    more = load_italy_power_demand(split="test", return_type="numpy2d")[0]
    forest = RandomForestClassifier(200, max_depth=4, random_state=0).fit(X, y)
    return forest, np.concatenate([X, more])
