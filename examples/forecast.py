"""What would have kept this evening's forecast under a limit?"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from aeon.datasets import load_italy_power_demand
from sklearn.ensemble import RandomForestRegressor

from tscf import PrototypeMIQP, Splice

X, _ = load_italy_power_demand(return_type="numpy2d")
load = pd.DataFrame(X, columns=[f"{hour:02}:00" for hour in range(24)]).rename_axis("day")
day, evening = load.loc[:, :"17:00"], load.loc[:, "18:00":]
forecaster = RandomForestRegressor(50, min_samples_leaf=3, random_state=0)
forecaster.fit(day[:500], evening[:500])

busiest = day[500:].iloc[forecaster.predict(day[500:]).max(axis=1).argmax()]
for Explainer in (PrototypeMIQP, Splice):
    explainer = Explainer(forecaster, (day[:500], evening[:500]))
    result = explainer.explain(busiest, output_range=(None, 1.0))
    print(result, end="\n\n")

Path("figures").mkdir(exist_ok=True)
result.plot()
plt.savefig("figures/forecast.png")
