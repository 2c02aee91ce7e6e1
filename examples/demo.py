"""Train the paper's forest on ItalyPowerDemand, and prove a closest counterfactual."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from aeon.datasets import load_italy_power_demand
from sklearn.ensemble import RandomForestClassifier

from tscf import PrototypeMIQP

SEASONS = {"1": "winter", "2": "summer"}

X_train, y_train = load_italy_power_demand(split="train", return_type="numpy2d")
X_test, _ = load_italy_power_demand(split="test", return_type="numpy2d")
forest = RandomForestClassifier(200, max_depth=4, random_state=0)
forest.fit(X_train, [SEASONS[label] for label in y_train])

days = np.concatenate([X_train, X_test])
result = PrototypeMIQP(forest, days).explain(days[300])
print(result)

Path("figures").mkdir(exist_ok=True)
result.plot().set(xlabel="hour", ylabel="power demand (normalised)")
plt.savefig("figures/demo.png", dpi=110)
print("The picture is in figures/demo.png.")
