"""Time and peak memory of each feature, at a usual size and at ten times each dimension.

The data is made up, so this needs no download. Memory is the peak that Python and NumPy trace
beyond the data and the model; the two largest cases also report the whole process's growth.
"""

import argparse
import functools
import io
import re
import resource
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from common import flat, show, timed
from lightgbm import LGBMClassifier
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

import tscf
from tscf import Adjust, Constraints, Glacier, PrototypeMIQP, Splice
from tscf.metrics import evaluate
from tscf.plotting import plot_change_map

USUAL = {"length": 100, "channels": 1, "series": 200, "trees": 100}
LARGEST = {
    "long": {"length": 1000, "channels": 1, "series": 10_000, "trees": 500},
    "wide": {"length": 500, "channels": 100, "series": 200, "trees": 100},
}
MODELS = {
    "forest": lambda trees: RandomForestClassifier(trees, random_state=0),
    "xgboost": lambda trees: XGBClassifier(n_estimators=trees, max_bin=32),
    "lightgbm": lambda trees: LGBMClassifier(n_estimators=trees, max_bin=32, verbose=-1),
    "histogram boosting": lambda trees: HistGradientBoostingClassifier(max_iter=trees, max_bins=32),
    "regression forest": lambda trees: RandomForestRegressor(
        trees, max_features="sqrt", random_state=0
    ),
    "logistic": lambda trees: LogisticRegression(max_iter=300),
    "MLP": lambda trees: MLPClassifier(max_iter=60, random_state=0),
}


@functools.cache
def problem(kind, length, channels, series, trees):
    """Return a fitted model, noisy waves whose class shifts one stretch, and new series."""
    rng = np.random.default_rng(0)
    y, times = np.arange(series + 10) % 2, np.linspace(0, 1, length)
    waves = np.sin(np.pi * np.arange(1, 9)[:, None] * times) / np.arange(1, 9)[:, None]
    X = rng.normal(size=(len(y), channels, 8)) @ waves
    X += rng.normal(0, 0.2, X.shape)
    X[:, : max(1, channels // 5)] += 1.5 * y[:, None, None] * np.exp(-(((times - 0.6) / 0.1) ** 2))
    model = MODELS[kind](trees)
    if kind.endswith("forest"):
        model.set_params(max_samples=min(series, 2000), n_jobs=2).fit(flat(X[:series]), y[:series])
        return model.set_params(n_jobs=None), X[:series], y[:series], X[series:]
    return model.fit(flat(X[:series]), y[:series]), X[:series], y[:series], X[series:]


def explaining(
    Explainer, call=lambda explainer, new: [explainer.explain(x) for x in new[:3]], **options
):
    def prepare(model, X, y, new):
        settings = {key: value(X) if callable(value) else value for key, value in options.items()}
        explainer = Explainer(model, X, **settings)
        return lambda: call(explainer, new)

    return prepare


def presenting(present):
    def prepare(model, X, y, new):
        results = Glacier(model, X).explain_batch(new)
        return lambda: present(results, (X, y))

    return prepare


def drawn(axes):
    np.ravel(axes)[0].figure.savefig(io.BytesIO())
    plt.close("all")


def late_window(X):
    return Constraints(window=(X.shape[2] // 3, X.shape[2]), max_change=2.0)


def limited(name):
    """Return constraints with one further limit, in proportion to the data."""
    return lambda X: Constraints(
        **{
            name: {
                "max_channels": 1 + X.shape[1] // 5,
                "max_stretches": 1 + X.shape[1] // 5,
                "max_points": X[0].size // 8,
                "step": 0.25,
                "max_rate": 0.3,
                "keep_total": True,
                "derive": {2: lambda series: 0.1 * series[0] * series[1]},
                "linked_channels": [[0, 1]],
            }[name]
        }
    )


def in_range(explainer, new):
    return [explainer.explain(x, output_range=(0.7, None)) for x in new[:6:2]]


def with_gaps(Explainer):
    def prepare(model, X, y, new):
        gaps = np.random.default_rng(0).random(X.shape) < 0.05
        X, new = np.where(gaps, np.nan, X), np.where(gaps[: len(new)], np.nan, new)
        return explaining(Explainer)(model, X, y, new)

    return prepare


def with_lengths(Explainer):
    def bump(batch):
        return [x[0, int(0.5 * x.shape[1]) : int(0.7 * x.shape[1])].mean() - 0.5 for x in batch]

    def prepare(model, X, y, new):
        X, new = ([x[:, : x.shape[1] - row % 9] for row, x in enumerate(part)] for part in (X, new))
        return explaining(Explainer)(bump, X, y, new)

    return prepare


def with_a_second_model(Explainer):
    return lambda model, X, y, new: explaining(Explainer, also_valid_for=[model])(model, X, y, new)


def frames(X):
    times = pd.date_range("2024", periods=X.shape[2], freq="min")
    return [pd.DataFrame(x.T, times + pd.Timedelta(days=row)) for row, x in enumerate(X)]


def lag_names(X):
    return [f"sensor{c}_t{t}" for c in range(X.shape[1]) for t in range(X.shape[2])]


CONTAINERS = {
    "long table": lambda X: pd.concat(dict(enumerate(frames(X)))),
    "list of frames": lambda X: [frame.T for frame in frames(X)],
    "lag columns": lambda X: pd.DataFrame(flat(X), columns=lag_names(X)),
    "polars": lambda X: pl.DataFrame(flat(X), lag_names(X), orient="row"),
    "xarray": lambda X: xr.DataArray(X, dims=("pump", "sensor", "time")),
    "array": lambda X: X,
}


def held_as(container):
    """Read the data, explain a batch, and hand each answer back."""

    def prepare(model, X, y, new):
        data, batch = CONTAINERS[container](X), CONTAINERS[container](new)
        # Without labels, nothing shows in which order the model takes channels and steps.
        data = (data, y) if container in ("long table", "list of frames") else data
        return lambda: [r.to_input() for r in PrototypeMIQP(model, data).explain_batch(batch)]

    return prepare


def written(write, read=None):
    def present(results, data):
        with tempfile.TemporaryDirectory() as folder:
            write(results, Path(folder, "results"))
            return read and read(Path(folder, "results"))

    return presenting(present)


EXPLAINERS = {"Splice": Splice, "Glacier": Glacier, "MIQP": PrototypeMIQP}
LIMITS = ("max_channels", "max_stretches", "max_points", "step", "max_rate", "keep_total")
LIMITS += ("derive", "linked_channels")
searching = functools.partial(explaining, PrototypeMIQP, solver="search")
FEATURES = {
    **{
        f"MIQP, {kind}": (kind, searching())
        for kind in MODELS
        if kind not in ("MLP", "regression forest")
    },
    "MIQP, constructor": ("forest", lambda model, X, y, new: lambda: PrototypeMIQP(model, X)),
    "MIQP, lambda_0": ("forest", searching(lambda_0=10)),
    "MIQP, DTW": ("forest", searching(distance="dtw")),
    "MIQP, 2 prototypes": ("forest", searching(max_prototypes=2)),
    "MIQP, any number": ("forest", searching(max_prototypes=None)),
    "MIQP, any number, logistic": ("logistic", searching(max_prototypes=None)),
    "MIQP, constraints": ("forest", searching(constraints=late_window)),
    "MIQP, explain_k": ("forest", searching(lambda explainer, new: explainer.explain_k(new[0]))),
    "MIQP, explain_batch": ("forest", searching(PrototypeMIQP.explain_batch)),
    **{f"Glacier, {kind}": (kind, explaining(Glacier)) for kind in ("forest", "logistic", "MLP")},
    "Glacier, constructor": ("forest", lambda model, X, y, new: lambda: Glacier(model, X)),
    "Glacier, local": ("logistic", explaining(Glacier, weight_type="local")),
    "Glacier, global": (
        "logistic",
        lambda model, X, y, new: lambda: Glacier(model, X, weight_type="global").explain(new[0]),
    ),
    "Glacier, unconstrained": ("logistic", explaining(Glacier, weight_type="unconstrained")),
    "Glacier, latent": (
        "logistic",
        explaining(Glacier, autoencoder=lambda X: PCA(16).fit(flat(X))),
    ),
    "Glacier, constraints": ("logistic", explaining(Glacier, constraints=late_window)),
    "Glacier, explain_k": (
        "logistic",
        explaining(Glacier, lambda explainer, new: explainer.explain_k(new[0])),
    ),
    "Glacier, explain_batch": ("logistic", explaining(Glacier, Glacier.explain_batch)),
    **{f"Splice, {kind}": (kind, explaining(Splice)) for kind in ("forest", "logistic", "MLP")},
    "Splice, labels alone": (
        "logistic",
        lambda model, *data: explaining(Splice)(model.predict, *data),
    ),
    "Splice, constructor": ("forest", lambda model, X, y, new: lambda: Splice(model, X)),
    "Splice, explain_k": (
        "logistic",
        explaining(Splice, lambda explainer, new: explainer.explain_k(new[0])),
    ),
    "Splice, explain_batch": ("logistic", explaining(Splice, Splice.explain_batch)),
    **{f"Adjust, {kind}": (kind, explaining(Adjust)) for kind in ("forest", "logistic", "MLP")},
    "MIQP, robustness": ("forest", searching(robustness=0.5)),
    **{
        f"{name}, also_valid_for": ("forest", with_a_second_model(E))
        for name, E in EXPLAINERS.items()
    },
    **{
        f"{name}, range": ("regression forest", explaining(E, in_range))
        for name, E in EXPLAINERS.items()
    },
    **{f"{name}, gaps": ("forest", with_gaps(E)) for name, E in EXPLAINERS.items()},
    "Splice, unequal lengths": ("logistic", with_lengths(Splice)),
    "Glacier, unequal lengths": ("logistic", with_lengths(Glacier)),
    **{
        f"{name}, {limit}": ("logistic", explaining(E, constraints=limited(limit)), 3)
        for name, E in EXPLAINERS.items()
        for limit in LIMITS
        if limit not in E.refuses
    },
    **{f"data as {name}": ("logistic", held_as(name), 3) for name in CONTAINERS},
    "save and load": (
        "logistic",
        written(lambda *given: tscf.save(*given), lambda path: tscf.load(path)),
    ),
    "report": ("logistic", written(lambda *given: tscf.report(*given))),
    "plot": ("logistic", presenting(lambda results, data: drawn(results[0].plot()))),
    "change map": ("logistic", presenting(lambda results, data: drawn(plot_change_map(results)))),
    "metrics": ("logistic", presenting(evaluate)),
}


def measure(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = timed(call)[1]
    return min(seconds, timed(call, 3)[1]) if seconds < 0.3 else seconds, peak


def grid(pattern):
    lines = []
    for name, (kind, prepare, *channels) in FEATURES.items():
        if not re.search(pattern, name):
            continue
        size = USUAL | dict(zip(["channels"], channels))
        prepare(*problem(kind, **size))()
        seconds, peak = measure(prepare(*problem(kind, **size)))
        line = {"feature": name, "ms": 1e3 * seconds, "MB": peak / 1e6}
        for dimension, usual in size.items():
            if dimension == "trees" and kind in ("logistic", "MLP"):
                line[dimension] = "-"
                continue
            larger = measure(prepare(*problem(kind, **size | {dimension: 10 * usual})))
            line[dimension] = f"{larger[0] / seconds:.1f} / {larger[1] / peak:.1f}"
        lines.append(line)
        print(line, file=sys.stderr, flush=True)
    show("At the usual size; then time / memory at ten times each dimension, as multiples", lines)


def largest(case):
    """Run one large case in this process, under a cap of 8 GB of address space."""
    resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, 8 * 2**30))
    model, X, _, new = problem("forest", **LARGEST[case])
    before, lines = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for Explainer in (PrototypeMIQP, Glacier, Splice):
        explainer, building = timed(lambda E=Explainer: E(model, X))
        results = [explainer.explain(x) for x in new[:4]]
        lines.append(
            {
                "explainer": Explainer.__name__,
                "constructor s": building,
                "explain s": np.median([result.seconds for result in results]),
                "valid": sum(result.valid for result in results),
                "optimal": sum(result.status == "optimal" for result in results),
                "peak growth MB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
                / 1024,
            }
        )
    show(f"{LARGEST[case]}, four series", lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", help="run only the features whose name matches this")
    parser.add_argument("--largest", choices=LARGEST, help="run only this large case")
    options = parser.parse_args()
    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    if options.largest:
        largest(options.largest)
    else:
        # These go first, since a new process starts from its parent's peak memory.
        for case in LARGEST if options.features is None else ():
            subprocess.run([sys.executable, __file__, "--largest", case], check=True)
        grid(options.features or "")
