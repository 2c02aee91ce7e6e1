"""A batch job: explain a table of days under a tuned pipeline, keeping each morning fixed."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from aeon.datasets import load_italy_power_demand
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tscf import Constraints, PrototypeMIQP
from tscf.metrics import evaluate
from tscf.plotting import plot_change_map

X, y = load_italy_power_demand(return_type="numpy2d")
days = pd.DataFrame(X, columns=[f"{hour:02}:00" for hour in range(24)])
history, today = days[:900], days[900:]

steps = make_pipeline(StandardScaler(), HistGradientBoostingClassifier(max_iter=30))
model = GridSearchCV(steps, {"histgradientboostingclassifier__max_depth": [2, 4]}, cv=3)
model.fit(history, y[:900])

explainer = PrototypeMIQP(model, history, constraints=Constraints(window=(12, 24)), taper=2)
results = explainer.explain_batch(today)

table = evaluate(results, data=(history, y[:900]))
print(table["status"].value_counts())
print(table[["l2", "points_changed", "outlier_score", "seconds"]].describe())

Path("figures").mkdir(exist_ok=True)
plot_change_map(results)
plt.savefig("figures/change_map.png")
