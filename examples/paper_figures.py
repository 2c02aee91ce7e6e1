"""Figures 4 to 10 of Carrizosa, Ramírez-Ayerbe and Romero Morales (2023), saved in figures/.

The paper does not say which series it explains, so the curves differ and the findings agree.
NATOPS does not ship with aeon. Without --data-dir, two classes of BasicMotions stand in for it.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from aeon.datasets import load_basic_motions, load_from_ts_file, load_italy_power_demand
from sklearn.ensemble import RandomForestClassifier

from tscf import PrototypeMIQP

PARTS = ("hand tip", "elbow", "wrist", "thumb")
NATOPS = [f"{side} {part} {axis}" for part in PARTS for side in ("left", "right") for axis in "XYZ"]


def paper_forest(train, test):
    """Return the paper's forest, fitted on the training split, and both splits as the data."""
    forest = RandomForestClassifier(200, max_depth=4, random_state=0)
    return forest.fit(train[0].reshape(len(train[0]), -1), train[1]), np.concatenate(
        [train[0], test[0]]
    )


def save(number):
    plt.savefig(f"figures/figure_{number}.png")
    plt.close()


def one_channel(row):
    forest, X = paper_forest(*(load_italy_power_demand(split=split) for split in ("train", "test")))
    limits, costs = range(1, 7), {}
    for number, distance in ((4, "euclidean"), (6, "dtw")):
        results = [
            PrototypeMIQP(
                forest, X, max_prototypes=limit, distance=distance, solver="search"
            ).explain(X[row])
            for limit in limits
        ]
        costs[distance] = [result.meta["objective"] for result in results]
        print(distance, np.round(costs[distance], 3))
        for result, ax in zip(results, plt.subplots(3, figsize=(9, 9), layout="constrained")[1]):
            result.plot(ax)
        save(number)
    for distance, ax in zip(costs, plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")[1]):
        ax.plot(limits, costs[distance], "o-")
        ax.set(xlabel="prototypes allowed", ylabel="cost", title=distance)
    save(5)


def many_channels(splits, classes, names, row):
    forest, X = paper_forest(*((X[np.isin(y, classes)], y[np.isin(y, classes)]) for X, y in splits))
    for limit, number in ((1, 7), (2, 9)):
        options = {"lambda_0": 1, "lambda_2": 0.005, "solver": "search", "channel_names": names}
        result = PrototypeMIQP(forest, X, max_prototypes=limit, **options).explain(X[row])
        print(result)
        panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")[1]
        for ax, series, title in zip(
            panels, (X[row], result.counterfactual), ("original", "counterfactual")
        ):
            ax.plot(series.T, color="lightgrey", lw=0.8)
            for channel in result.meta["changed_channels"]:
                ax.plot(series[channel], label=names[channel])
            ax.set(xlabel="time", title=title)
        panels[1].legend(title="changed")
        save(number)
        result.plot()
        save(number + 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder with NATOPS/NATOPS_{TRAIN,TEST}.ts")
    folder = parser.parse_args().data_dir
    Path("figures").mkdir(exist_ok=True)
    one_channel(row=900)
    if folder:
        files = (str(folder / "NATOPS" / f"NATOPS_{split}.ts") for split in ("TRAIN", "TEST"))
        many_channels(map(load_from_ts_file, files), ["2.0", "3.0"], NATOPS, row=40)
    else:
        motions = (load_basic_motions(split=split) for split in ("train", "test"))
        many_channels(motions, ["running", "badminton"], [f"channel {j}" for j in range(6)], row=0)
