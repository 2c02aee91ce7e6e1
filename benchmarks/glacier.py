"""Glacier on the paper's problem beside tscf-eval, on many channels, under limits, and by stage."""

import os
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
from common import arguments, flat, load, show
from lasting import cpu_time, geometric_mean
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from tscf import Constraints, Glacier, PrototypeMIQP
from tscf.explainers.glacier import descent, gradients, restarts, search

DATA_SETS = ("ItalyPowerDemand", "ECG200", "GunPoint", "Lightning2", "RacketSports", "BasicMotions")
PAPER = {"tau": 0.5, "stretch_penalty": 0}
SMALL_CHANGE = Constraints(max_change=0.5)


def timed(call, repeats=1):
    """Return the call's result and its median CPU time, which other work disturbs least."""
    results, times = zip(*(cpu_time(call) for _ in range(repeats)))
    return results[0], np.median(times)


class Flat:
    """A model of flat features that also takes (n, C, T) batches, as the peer sends them."""

    def __init__(self, model):
        self.classes_ = model.classes_
        for name in ("predict", "predict_proba", "decision_function"):
            if hasattr(model, name):
                call = getattr(model, name)
                setattr(self, name, lambda X, call=call: call(flat(np.asarray(X))))


def smooth_models():
    return {
        "logistic": LogisticRegression(max_iter=2000),
        "RBF SVC": SVC(),
        "MLP": MLPClassifier(max_iter=1000, random_state=0),
    }


def piecewise_models():
    from aeon.classification.convolution_based import MiniRocketClassifier
    from aeon.classification.interval_based import TimeSeriesForestClassifier

    return {
        "forest": RandomForestClassifier(random_state=0),
        "MiniRocket": MiniRocketClassifier(random_state=0),
        "interval forest": TimeSeriesForestClassifier(n_estimators=50, random_state=0),
    }


def cell(name, model, options):
    """Return the fitted model as all explainers get it, their data, and the test series."""
    X, y, X_test, _ = load(name, options.data_dir)
    y = np.unique(y, return_inverse=True)[1]
    if type(model).__module__.startswith("sklearn"):
        model = model.fit(flat(X), y)
        if X.shape[1] == 1:
            X, X_test = flat(X), flat(X_test)
        else:
            model = Flat(model)
    else:
        model = model.fit(X, y)
    rows = np.random.default_rng(options.seed).permutation(len(X_test))[: options.series]
    return model, (X, y), X_test[rows]


def run(explainer, model, series, warm_up=True, repeats=1):
    """Return each series' change, whether the model's label changed, and the time."""
    if warm_up:
        explainer.explain(series[0])
    outcomes = [timed(lambda x=x: explainer.explain(x), repeats) for x in series]
    found = np.array([np.reshape(next(iter(result)), series[0].shape) for result, _ in outcomes])
    valid = model.predict(found) != model.predict(series)
    changes = (found - series).reshape(len(series), -1, series.shape[-1])
    return changes, valid, np.array([seconds for _, seconds in outcomes])


def ratio(size, ours, theirs):
    both = ours[1] & theirs[1]
    ratios = [size(a) / size(b) for a, b in zip(ours[0][both], theirs[0][both])]
    return np.median(ratios) if ratios else np.nan


def l1(change):
    return np.abs(change).sum()


def roughness(change):
    return np.abs(np.diff(change)).sum()


def smooth(options):
    from tscf_eval.counterfactuals import Glacier as Peer

    rows = []
    for name in options.sets:
        for kind, unfitted in smooth_models().items():
            model, data, series = cell(name, unfitted, options)
            ours = run(Glacier(model, data, **PAPER), model, series, repeats=3)
            peer = run(Peer(model, data), model, series)
            rows.append(
                {
                    "data": name,
                    "model": kind,
                    "valid": ours[1].mean(),
                    "peer valid": peer[1].mean(),
                    "ms": 1e3 * np.median(ours[2]),
                    "times faster": np.median(peer[2]) / np.median(ours[2]),
                    "L1": ratio(l1, ours, peer),
                    "L2": ratio(np.linalg.norm, ours, peer),
                    "roughness": ratio(roughness, ours, peer),
                    "changed": np.median((ours[0] != 0).mean(axis=(1, 2))),
                }
            )
    show("Smooth models: ratios to the peer's Glacier", rows)
    speedups = [row["times faster"] for row in rows]
    print(f"Geometric mean: {np.exp(np.log(speedups).mean()):.1f} times faster")


def piecewise(options):
    from tscf_eval.counterfactuals import Glacier as Peer
    from tscf_eval.counterfactuals import NativeGuide

    rows = []
    for name in options.sets:
        for kind, unfitted in piecewise_models().items():
            model, data, series = cell(name, unfitted, options)
            ours = run(Glacier(model, data, **PAPER), model, series)
            guide = run(NativeGuide(model, data), model, series)
            peer = run(Peer(model, data), model, series[: options.peer_series], warm_up=False)
            rows.append(
                {
                    "data": name,
                    "model": kind,
                    "valid": ours[1].mean(),
                    "peer valid": peer[1].mean(),
                    "guide valid": guide[1].mean(),
                    "ms": 1e3 * np.median(ours[2]),
                    "times faster": np.median(peer[2]) / np.median(ours[2]),
                    "L2 to guide": ratio(np.linalg.norm, ours, guide),
                    "changed": np.median((ours[0] != 0).mean(axis=(1, 2))),
                }
            )
            print(rows[-1], file=sys.stderr, flush=True)
    show("Stepped models: time against the peer's Glacier, distance against NativeGuide", rows)


def autograd(options):
    import torch
    from torch import nn

    rows = []
    for name in options.sets:
        X, y, X_test, _ = load(name, options.data_dir)
        classes, y = np.unique(y, return_inverse=True)
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv1d(X.shape[1], 64, 7, padding="same"), nn.BatchNorm1d(64), nn.ReLU()),
            *(nn.Conv1d(64, 128, 5, padding="same"), nn.BatchNorm1d(128), nn.ReLU()),
            *(nn.Conv1d(128, 64, 3, padding="same"), nn.BatchNorm1d(64), nn.ReLU()),
            *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, len(classes))),
        )
        optimiser = torch.optim.Adam(network.parameters(), 3e-3)
        for _ in range(60):
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                network(torch.tensor(X).float()), torch.tensor(y)
            ).backward()
            optimiser.step()
        network.eval()

        def as_function(batch, network=network):
            with torch.no_grad():
                return network(torch.tensor(batch).float()).numpy()

        row = {"data": name}
        for label, model in (("autograd", network), ("differences", as_function)):
            explainer = Glacier(model, X, **PAPER)
            runs = [
                timed(lambda x=x, e=explainer: e.explain(x), 3) for x in X_test[: options.series]
            ]
            row[f"{label} valid"] = np.mean([result.valid for result, _ in runs])
            row[f"{label} ms"] = 1e3 * np.median([seconds for _, seconds in runs])
        rows.append(row | {"times faster": row["differences ms"] / row["autograd ms"]})
    show("A three-layer torch CNN", rows)


def one_window(seed, length=150):
    """Return noisy waves whose class is a bump in one window, and that window."""
    rng = np.random.default_rng(seed)
    start = rng.integers(10, length - 40)
    window, y = slice(start, start + 25), np.arange(240) % 2
    waves = np.sin(np.arange(length) / 6 + rng.uniform(0, 2 * np.pi, (len(y), 1)))
    X = 0.5 * waves + rng.normal(0, 0.2, waves.shape)
    X[y == 1, window] += 2 * np.hanning(25)
    return X, y, window


def local(options):
    rows = []
    for kind, model in (
        smooth_models() | {"forest": RandomForestClassifier(random_state=0)}
    ).items():
        shares = {0: [], 1: []}
        for seed in range(options.seed, options.seed + 3):
            X, y, window = one_window(seed)
            explainer = Glacier(model.fit(X[:200], y[:200]), X[:200], weight_type="local", **PAPER)
            for x, label in zip(X[200:210], y[200:210]):
                size = np.abs(explainer.explain(x).change[0])
                shares[label].append(size[window].sum() / size.sum())
        rows.append(
            {
                "model": kind,
                "removing the bump": np.median(shares[1]),
                "adding it": np.median(shares[0]),
            }
        )
    show("Local weights: the share of the L1 change inside the window", rows)
    script = (
        "import time, glacier, {module} as m; X, y, _ = glacier.one_window(0)\n"
        "model = glacier.LogisticRegression().fit(X, y); started = time.perf_counter()\n"
        "m.Glacier(model, (X, y), weight_type='local').explain(X[1])\n"
        "print(time.perf_counter() - started)"
    )
    for module in ("tscf", "tscf_eval.counterfactuals"):
        command = [sys.executable, "-c", script.format(module=module)]
        seconds = float(subprocess.check_output(command, cwd=os.path.dirname(__file__)))
        print(f"First local call in a new process, {module}: {seconds:.2f} s")


def channels(options):
    rng = np.random.default_rng(options.seed)
    X, y = rng.normal(size=(200 + options.series, 500, 20)), np.arange(200 + options.series) % 2
    X[y == 1, rng.integers(500), 5:15] += 2
    X, series, rows = X[:200], X[200:], []
    model = RandomForestClassifier(random_state=0).fit(flat(X), y[:200])
    for robustness in (0.0, 0.5):
        mixes = PrototypeMIQP(model, X, robustness=robustness, time_limit=2).explain_batch(series)
        for chosen in ({}, {"stretch_penalty": 0}):
            explainer = Glacier(model, X, robustness=robustness, **chosen)
            pairs = [(r.change, m.change) for r, m in zip(explainer.explain_batch(series), mixes)]
            ratios = [np.linalg.norm(ours) / np.linalg.norm(mix) for ours, mix in pairs]
            counts = np.median([[change.any(axis=1).sum() for change in p] for p in pairs], axis=0)
            rows.append(
                {"robustness": robustness, "stretch_penalty": explainer.stretch_penalty}
                | {"L2 over the mix's": np.median(ratios), "worst": max(ratios)}
                | {"channels": counts[0], "the mix's": counts[1]}
            )
    show("A forest of 500 channels where one matters: medians, against one prototype's mix", rows)


def planted_problems(seed):
    """Yield a model, its data, a series, and limits that only just allow a known answer."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 4, 40))
    X = (X + np.roll(X, 1, axis=2) + np.roll(X, 2, axis=2)) / 1.7
    X, unit = (np.round(2 * X + 10), 1.0) if seed % 3 == 2 else (X, 0.5)
    effect, channel, start = np.zeros((4, 40)), rng.integers(4), rng.integers(2, 26)
    effect[channel, start : start + 10] = [1] * 5 + [-1] * 5
    y = flat(X) @ effect.ravel() > 0
    models = {
        "logistic": LogisticRegression(),
        "RBF SVC": SVC(),
        "forest": RandomForestClassifier(50, random_state=0),
        "labels alone": LogisticRegression(),
    }
    for kind, model in models.items():
        model.fit(flat(X), y)
        given = (lambda batch, m=model: m.predict(flat(batch))) if "labels" in kind else model
        explainer, sizes = Glacier(given, X), unit * np.arange(1, 5)
        for x in X[~model.predict(flat(X))][:2]:
            answers = x + sizes[:, None, None] * effect
            inside = (answers >= X.min(axis=(0, 2))[:, None]) & (
                answers <= X.max(axis=(0, 2))[:, None]
            )
            for first in np.flatnonzero(model.predict(flat(answers)) & inside.all(axis=(1, 2)))[:1]:
                limits = {
                    "max_channels": 1,
                    "max_stretches": 1,
                    "max_points": 10,
                    "keep_total": True,
                }
                limits["max_rate"] = np.abs(np.diff(answers[first])).max() + 1e-9
                yield kind, explainer, x, limits | {"max_change": sizes[first] + 1e-9}


def limits(options):
    def spent(explainer, x, **fields):
        result, seconds = timed(lambda: explainer.explain(x, constraints=Constraints(**fields)))
        return result.valid, seconds

    outcomes = {}
    for seed in range(options.seed, options.seed + 2 * options.series):
        for kind, explainer, x, fields in planted_problems(seed):
            free = min(spent(explainer, x)[1] for _ in range(2))
            cases = [("each alone", {name: value}) for name, value in fields.items()]
            for name, chosen in [*cases, ("all together", fields)]:
                valid, seconds = spent(explainer, x, **chosen)
                outcomes.setdefault((name, kind), []).append((valid, seconds / free))
    rows = [
        {"limits": name, "model": kind, "cases": len(found)}
        | {"valid": np.mean(found, axis=0)[0], "time": np.median(found, axis=0)[1]}
        for (name, kind), found in sorted(outcomes.items())
    ]
    show("A small planted change in noise: the median time is over that with no limit", rows)


def stage_problems(options):
    """Yield each kind of question on which some stage matters, as an explainer and its call."""
    for name in options.sets:
        mlp, data, series = cell(name, smooth_models()["MLP"], options)
        trees = cell(name, RandomForestClassifier(30, random_state=0), options)[0]
        few_points = Constraints(max_points=series[0].size // 12)
        explainers = {
            "smooth": Glacier(mlp, data),
            "smooth, paper": Glacier(mlp, data, **PAPER),
            "kernel, paper": Glacier(cell(name, SVC(), options)[0], data, **PAPER),
            "forest": Glacier(trees, data),
            "forest, paper": Glacier(trees, data, **PAPER),
            "votes, paper": Glacier(trees.predict_proba, data, **PAPER),
            "forest, few points": Glacier(trees, data, constraints=few_points),
            "labels, small change": Glacier(mlp.predict, data, constraints=SMALL_CHANGE),
        }
        for kind, explainer in explainers.items():
            yield from ((kind, explainer, x) for x in series)


def skip(*_):
    return False


# Each stage, what switches it off, and the kind of question on which that shows.
STAGES = {
    "Adam among the prototypes": (search.Search, "_descend_in_span", skip, "smooth"),
    "rounds of reshaping": (search.Search, "_reshape", skip, "forest"),
    "the mean of prototypes": (search, "N_AVERAGED", 1, "forest"),
    "crossing splits": (search, "cross_splits", skip, "forest, paper"),
    "the line search": (search, "pull_back", skip, "votes, paper"),
    "turning": (descent, "_turn", skip, "votes, paper"),
    "undoing pieces": (descent, "reshape", skip, "votes, paper"),
    "the linear solution": (descent, "_solve_as_linear", skip, "smooth, paper"),
    "reusing a gradient": (descent, "STRAIGHTNESS", 0, "smooth, paper"),
    "evenness": (descent, "EVENNESS", 0, "smooth, paper"),
    "principal components": (gradients, "MAX_COMPONENTS", 0, "kernel, paper"),
    "the relaxed problem": (search.Search, "_follow_relaxed", skip, "forest, few points"),
    "the climb": (restarts, "_climb", skip, "forest, few points"),
    "restarts": (search, "restart", skip, "labels, small change"),
}


def stages(options):
    def outcomes(kind):
        results = [explainer.explain(x) for each, explainer, x in problems if each == kind]
        return np.array(
            [
                [r.valid, r.is_robust, np.linalg.norm(r.change), roughness(r.change), r.model_rows]
                for r in results
            ]
        )

    problems, rows = list(stage_problems(options)), []
    whole = {kind: outcomes(kind) for kind in {kind for kind, *_ in problems}}
    for name, (owner, attribute, off, kind) in STAGES.items():
        with mock.patch.object(owner, attribute, off):
            without = outcomes(kind)
        both = without[:, 0] * whole[kind][:, 0] > 0
        ratios = map(geometric_mean, (without / whole[kind])[both, 2:].T)
        counts = (f"{whole[kind][:, i].sum():g} to {without[:, i].sum():g}" for i in (0, 1))
        rows.append(
            {"without": name, "question": kind, "cases": len(both)}
            | dict(zip(("valid", "robust", "L2", "roughness", "rows"), (*counts, *ratios)))
        )
    show("Without one stage: counts, and geometric means of ratios to the whole search", rows)


if __name__ == "__main__":
    parts = smooth, piecewise, autograd, local, channels, limits, stages
    sections = {section.__name__: section for section in parts}
    parser = arguments(__doc__, list(sections))
    parser.add_argument("--sets", nargs="+", default=DATA_SETS)
    parser.add_argument("--series", type=int, default=10)
    parser.add_argument(
        "--peer-series", type=int, default=3, help="on piecewise constant models it is slow"
    )
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    warnings.simplefilter("ignore")
    for section in chosen.only:
        sections[section](chosen)
