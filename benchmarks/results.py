"""What `shape_score` sees, and how long saving, loading and reporting take."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, flat, load, show
from sklearn.ensemble import RandomForestClassifier

import tscf
from tscf.metrics import evaluate

SETS = (
    "ECG200",
    "TwoLeadECG",
    "GunPoint",
    "ItalyPowerDemand",
    "NATOPS",
    "Lightning2",
    "BasicMotions",
)
# The shape score was tuned on the sets above.
HELD_OUT = ("ArrowHead", "RacketSports")


def changes(x, X, rng):
    """Return a real stretch, a spike and a jitter, each in the same sixth of one channel."""
    channel, length = rng.integers(len(x)), max(6, x.shape[1] // 6)
    start, spread = rng.integers(x.shape[1] - length), X[:, channel].std()
    place = np.s_[channel, start : start + length]
    found = {name: np.zeros(x.shape) for name in ("real", "spike", "jitter")}
    taper = np.minimum(1, 1.5 * np.hanning(length + 2)[1:-1])
    found["real"][place] = taper * (X[rng.integers(len(X))] - x)[place]
    found["spike"][channel, start + length // 2] = rng.choice([-2, 2]) * spread
    found["jitter"][place] = rng.normal(0, 0.3 * spread, length)
    return found


def shapes(data_dir):
    rows = []
    for name in SETS + HELD_OUT:
        X, y, tests, _ = load(name, data_dir)
        model = RandomForestClassifier(10, random_state=0).fit(flat(X), y)
        result, rng = tscf.Splice(model, X).explain(tests[0]), np.random.default_rng(1)
        cases = [(x, changes(x, X, rng)) for x in tests[:40]]
        tables = {
            kind: evaluate(
                [replace(result, original=x, counterfactual=x + c[kind]) for x, c in cases], X
            )
            for kind in cases[0][1]
        }
        row = {"set": name} | {kind: t["shape_score"].median() for kind, t in tables.items()}
        for column in ("shape_score", "outlier_score"):
            for kind in ("spike", "jitter"):
                pairs = np.greater.outer(*(tables[k][column].to_numpy() for k in (kind, "real")))
                row[f"{kind} over real, {column}"] = pairs.mean()
        rows.append(row)
    show("Median shape_score, and the share of pairs in which the fault scores higher", rows)


def files(data_dir):
    X, y, _, _ = load("ECG200", data_dir)
    model, rng = RandomForestClassifier(random_state=0).fit(flat(X), y), np.random.default_rng(0)
    X = X[np.arange(2_000) % len(X), 0] + rng.normal(0, 0.05, (2_000, X.shape[2]))
    times = pd.date_range("2024-01-01", periods=X.size, freq="s", tz="Europe/Rome")
    index = pd.MultiIndex.from_arrays(
        [np.repeat(range(len(X)), X.shape[1]), times], names=["id", "time"]
    )
    rows = []
    for name, batch in {"array": X, "long table": pd.DataFrame({"ecg": X.ravel()}, index)}.items():
        explainer = tscf.Splice(model, batch[: len(batch) // 20], max_model_rows=100)
        results = explainer.explain_batch(batch)
        with tempfile.TemporaryDirectory() as folder:
            saved, page = Path(folder) / "results.json", Path(folder) / "report.html"
            row = {"input": name, "save, s": cpu(tscf.save, results, saved)}
            row |= {"load, s": cpu(tscf.load, saved), "file, MB": saved.stat().st_size / 1e6}
            row["report of 1,000, s"] = cpu(tscf.report, results[:1000], page)
            rows.append(row | {"page, MB": page.stat().st_size / 1e6})
    show("2,000 results of 96 points, in processor time", rows)


def cpu(function, *args):
    started = time.process_time()
    function(*args)
    return time.process_time() - started


if __name__ == "__main__":
    sections = {"shapes": shapes, "files": files}
    options = arguments(__doc__, list(sections)).parse_args()
    for section in options.only:
        sections[section](options.data_dir)
