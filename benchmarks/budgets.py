"""What an explainer for any model spends, and what it gives under a limit or from labels alone."""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import show, timed
from lasting import (
    build,
    cell,
    cpu_time,
    explainer_arguments,
    geometric_mean,
    measure,
    predict,
    probabilities,
    standardised,
    unit,
)

FIRST_RESULT = """
import time, numpy as np, tscf
from sklearn.ensemble import RandomForestClassifier
X, y = np.random.default_rng(0).normal(size=(60, 3, 50)), np.arange(60) % 2
X[y == 1, 1, 20:30] += 1
model = RandomForestClassifier(random_state=0).fit(X.reshape(60, -1), y)
Explainer, started = tscf.{explainer}, time.process_time()
assert Explainer(model, X).explain(X[0]).valid
print(time.process_time() - started)
"""


def cells(options, kind):
    return [cell(name, kind, options) for name in options.sets]


def explained(asked, options, model=None, **changes):
    explainer = build(options, model or asked.models[0], (asked.X, asked.y), **changes)
    return explainer.explain_batch(asked.series, class_of_interest=asked.targets)


def lengths(results):
    return np.array([np.linalg.norm(result.change) for result in results])


def rows(options):
    table = []
    for kind in options.models:
        full, short = (
            [
                r
                for one in cells(options, kind)
                for r in explained(one, options, max_model_rows=most)
            ]
            for most in (None, 100)
        )
        table.append(
            {
                "model": kind,
                "valid": np.mean([result.valid for result in short]),
                "most rows": max(result.model_rows for result in short),
                "L2 over the full search's": geometric_mean(lengths(short) / lengths(full)),
                "its rows": np.median([result.model_rows for result in full]),
            }
        )
    show("max_model_rows=100", table)


def labels(options):
    table = []
    for kind in options.models:
        parts = []
        for one in cells(options, kind):
            found = explained(one, options, partial(predict, one.models[0]))
            answers = iter(found)
            part = measure(one, lambda *_, answers=answers: next(answers).counterfactual)
            part["L2"] /= lengths(explained(one, options))
            parts.append(part.assign(rows=[result.model_rows for result in found]))
        part = pd.concat(parts)
        table.append(
            {"model": kind, **part[["valid", "seeds", "noise", "stretches", "rows"]].mean()}
            | {"L2 over that with scores": geometric_mean(part.L2)}
        )
    show("From labels alone", table)


def calls(options):
    """Count what each search asks of a model that is not compiled, and what a batch of 64 does."""
    table = []
    for kind in options.models:
        alone, together = [], []
        for one in cells(options, kind):
            sizes, series = [], np.resize(one.series, (64, *one.series.shape[1:]))
            explainer = build(options, counting(one.models[0], sizes), (one.X, one.y))
            for x, target in zip(one.series, one.targets):
                sizes.clear()
                explainer.explain(x, class_of_interest=target)
                alone.append((len(sizes), sum(sizes)))
            sizes.clear()
            explainer.explain_batch(series, class_of_interest=np.resize(one.targets, 64))
            together.append(len(sizes) / 64)
        counts, n_rows = np.transpose(alone)
        table.append(
            {"model": kind, "series": len(alone), "calls": np.median(counts), "most": counts.max()}
            | {"rows": np.median(n_rows), "most rows": n_rows.max()}
            | {"calls a series in a batch": np.mean(together), "at worst": max(together)}
        )
    show("Model calls for one series: medians, and the most", table)


def counting(model, sizes):
    """Return the model with a note of each batch's size. Trees in a function are not compiled."""
    if hasattr(model, "register_forward_pre_hook"):
        model.register_forward_pre_hook(lambda _, batch: sizes.append(len(batch[0])))
        return model

    def scores(batch):
        sizes.append(len(batch))
        if hasattr(model, "pipeline_"):  # MiniRocket's own probabilities are 0 or 1.
            return model.pipeline_.decision_function(batch)
        return probabilities(model, batch)

    return scores


def units(options):
    table = []
    for name, one in zip(options.sets, cells(options, "forest")):
        explainer = build(options, one.models[0], (one.X, one.y))
        explainer.explain(one.series[0])
        each = [cpu_time(partial(explainer.explain, x))[1] for x in one.series]
        batch = cpu_time(partial(explainer.explain_batch, one.series.repeat(4, axis=0)))[1]
        single = unit(one.models[0], one.series[0])
        table.append(
            {"data": name, "points": one.X[0].size, "explain": np.median(each) / single}
            | {"a row in a batch": batch / (4 * len(one.series)) / single}
        )
    show("On a default forest, in single-row predict calls", table)


def slow(options):
    from aeon.classification.distance_based import KNeighborsTimeSeriesClassifier
    from aeon.classification.feature_based import Catch22Classifier

    X, y, X_test, _ = standardised("Lightning2", options.data_dir)
    table = []
    for kind, unfitted in {
        "catch22": Catch22Classifier(random_state=0),
        "1-NN with DTW": KNeighborsTimeSeriesClassifier(distance="dtw"),
    }.items():
        model = unfitted.fit(X, y)
        explainer, setup = timed(partial(build, options, model, (X, y), time_limit=5))
        runs = [timed(partial(explainer.explain, x)) for x in X_test[:3]]
        table.append(
            {
                "model": kind,
                "one predict, s": timed(partial(model.predict, X[:1]), 3)[1],
                "constructor, s": setup,
                "slowest explain, s": max(seconds for _, seconds in runs),
                "valid": np.mean([result.valid for result, _ in runs]),
                "rows": np.mean([result.model_rows for result, _ in runs]),
                "points": np.mean([result.change != 0 for result, _ in runs]),
            }
        )
    show("time_limit=5, on Lightning2", table)


def first(options):
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", FIRST_RESULT.format(explainer=options.explainer)]
        seconds = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": empty})
    print(f"\nFirst result with an empty Numba cache, after the imports: {float(seconds):.2f} s")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (rows, labels, calls, units, slow, first)}
    chosen = explainer_arguments(__doc__, list(sections)).parse_args()
    warnings.simplefilter("ignore")
    for section in chosen.only:
        sections[section](chosen)
