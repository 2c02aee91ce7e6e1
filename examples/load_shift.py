"""Shift electricity load within a day, keeping the total and leaving the morning as it was."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from aeon.datasets import load_italy_power_demand
from sklearn.ensemble import RandomForestClassifier

from tscf import Constraints, Splice

X, _ = load_italy_power_demand(return_type="numpy2d")
days = pd.DataFrame(X, columns=[f"{hour:02}:00" for hour in range(24)]).rename_axis("day")
tariff = (days.loc[:, "18:00":"21:00"].mean(axis=1) > 0.6).map({True: "peak", False: "normal"})
model = RandomForestClassifier(random_state=0).fit(days[:900], tariff[:900])

today = days[900:][tariff[900:] == "peak"].iloc[0]
only_shifts = Constraints(window=("12:00", None), keep_total=True)
result = Splice(model, days[:900]).explain(today, constraints=only_shifts)
print(result)
print(f"The day's total moves by {abs(result.to_input().sum() - today.sum()):.6f}.")

Path("figures").mkdir(exist_ok=True)
result.plot()
plt.savefig("figures/load_shift.png")
