"""Does one change for a group name what the model relies on, and is its coverage true?

The judges are the model's own predictions on fresh series, and the shortcut that was planted.
"""

import time
import warnings

import numpy as np
import pandas as pd
from common import arguments, flat, load, show
from recording_models import fitted, predict
from recordings import HELD_OUT, LENGTH, RATE, SHAPES, TUNING, recording
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import tscf

SHORTCUTS = ("offset", "hum", "noise", "edge", "marker")
# The real cause is in this share of class 1, and in the rest of class 0. A shortcut is in all.
AGREEMENT = 0.8
# A model has learned from the shortcut, has seen it in both classes alike, or cannot see it.
WAYS = ("uses", "unrelated", "blind")
N_TRAIN, N_GROUP, N_FRESH = 240, 200, 300


class Problem:
    """A real cause in one channel, and a shortcut in another."""

    def __init__(self, base, shortcut, seed):
        rng = np.random.default_rng([seed, *f"{base} {shortcut}".encode()])
        self.base, self.shortcut, self.rng = base, shortcut, rng
        self.channel, self.other = rng.permutation(3)[:2].tolist()
        self.cause = rng.choice(["amplitude", "trend", *["rate", "cycle"] * (base in SHAPES)])
        self.hertz, self.step = rng.uniform(17, 42), int(rng.integers(40, LENGTH - 40))
        self.steps = (0, 12) if shortcut == "edge" else (self.step, self.step + 6)

    def series(self, has_cause, has_shortcut):
        rng, steps = self.rng, np.arange(LENGTH)
        series = recording(rng, self.base, (self.cause,) * int(has_cause), self.other)
        added = {
            "offset": 0.9,
            "hum": 0.25 * np.sin(2 * np.pi * (self.hertz * steps / RATE + rng.random())),
            "noise": 0.25 * rng.normal(size=LENGTH),
            "edge": 4 * np.exp(-steps / 6),
            "marker": 3.5 * ((steps >= self.step) & (steps < self.step + 6)),
        }[self.shortcut]
        series[self.channel] += has_shortcut * rng.uniform(0.8, 1.2) * added
        return series

    def draw(self, y, is_telling=True):
        """Return series of these classes. Unless `is_telling`, the shortcut comes at random."""
        has_cause = y == (self.rng.random(len(y)) < AGREEMENT)
        has_shortcut = y if is_telling else self.rng.random(len(y)) < 0.5
        return np.array([self.series(*pair) for pair in zip(has_cause, has_shortcut)])

    def is_named(self, edit, alone=False):
        """Tell whether an edit is of the shortcut, in its channel and, if `alone`, no other."""
        if self.channel not in edit["channels"] or (alone and len(edit["channels"]) > 1):
            return False
        if self.shortcut == "hum":
            low, high = edit.get("band", (0, 0))
            return low - 0.3 <= self.hertz <= high + 0.3 and high - low < 5
        if self.shortcut in ("edge", "marker"):
            is_there = edit["start"] < self.steps[1] and edit["stop"] > self.steps[0]
            return edit["kind"] == "stretch" and is_there and edit["stop"] - edit["start"] < 60
        return edit["kind"] == {"offset": "level", "noise": "noise"}[self.shortcut]


def audits(options):
    """Yield a row for each problem and model, in each of the `WAYS`."""
    y, sick = np.arange(N_TRAIN) % 2, np.ones(N_GROUP + N_FRESH, int)
    for base in options.bases:
        for shortcut in options.shortcuts:
            problem = Problem(base, shortcut, options.seed)
            X, unrelated, later = problem.draw(y), problem.draw(y, False), problem.draw(sick)
            for kind in options.models:
                for way in options.ways:
                    name, train = (
                        f"{base}-{shortcut}-{way == 'uses'}",
                        X if way == "uses" else unrelated,
                    )
                    model = fitted(kind, train, y, options.seed, name, options.cache)
                    model = blinded(model, problem) if way == "blind" else model
                    adjust = tscf.Adjust(model, (X, y), sampling_rate=RATE, time_limit=None)
                    group = adjust.explain_group(later[:N_GROUP], class_of_interest=0)
                    if options.verbose:
                        print(f"\n{name} {kind} {problem.cause} in {problem.other},", end=" ")
                        print(f"shortcut in {problem.channel}\n{group}", flush=True)
                    row = {"shortcut": shortcut, "model": kind, "way": way}
                    yield row | judged(problem, model, group, later[N_GROUP:])


def blinded(model, problem):
    """Return a model that gets the plain channel in place of the one with the shortcut."""
    channels = [3 - c - problem.other if c == problem.channel else c for c in range(3)]
    if hasattr(model, "predict"):
        return make_pipeline(FunctionTransformer(lambda batch: batch[:, channels]), model)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0][:, channels])
    return model


def judged(problem, model, group, fresh):
    fresh = fresh[predict(model, fresh) != 0]
    shares = [np.mean(predict(model, change.apply(fresh)) == 0) for change in group.changes]
    edits = [edit for change in group.changes for edit in change.edits]
    return {
        "first": bool(edits) and problem.is_named(edits[0], alone=True),
        "anywhere": any(map(problem.is_named, edits)),
        "fresh": shares[0] if shares else 0.0,
        "inside": [c.interval[0] <= s <= c.interval[1] for c, s in zip(group.changes, shares)],
    }


def shortcuts(options):
    rows = list(audits(options))
    cells = pd.DataFrame(rows).groupby(["way", "shortcut", "model"], sort=False)
    table = cells.agg(
        problems=("first", "size"),
        named_first=("first", "sum"),
        named_at_all=("anywhere", "sum"),
        serves_90=("fresh", lambda shares: (shares >= 0.9).sum()),
        least_served=("fresh", "min"),
    )
    show("Planted shortcuts", table.sort_index().reset_index())
    inside = [each for row in rows for each in row["inside"]]
    print(f"The share on fresh series is in the interval for {sum(inside)} of {len(inside)}.")


def intervals(options):
    """Draw many small groups for a model that no change serves wholly, and many fresh series."""
    rng, table = np.random.default_rng(options.seed), []

    def draw(n):
        return rng.normal(0, 1, (n, 4, 1)) + rng.normal(0, 0.3, (n, 4, 12))

    def model(batch):
        return (batch.mean(axis=2) @ [1.0, 0.9, 0.8, 0.7] > -1.0).astype(int)

    adjust = tscf.Adjust(model, draw(200), edits="level", time_limit=None)
    rules, fresh = tscf.Constraints(channels=[0, 1]), draw(2500)
    fresh = fresh[model(fresh) == 1]
    for size in (30, 150):
        rows = []
        for _ in range(options.repeats):
            group = adjust.explain_group(draw(size), class_of_interest=0, constraints=rules)
            for change in group.changes[:1]:
                share, (low, high) = np.mean(model(change.apply(fresh)) == 0), change.interval
                rows.append((low <= share <= high, change.coverage, share, high - low))
        names = "inside", "stated", "fresh", "width"
        table.append({"series": size, "groups": len(rows), **dict(zip(names, np.mean(rows, 0)))})
    show(f"The 95% interval, against {len(fresh)} fresh series", table)


def aligned(options):
    """Compare with the mean of Splice's answers, at the size of either."""
    table = []
    for name in options.sets:
        X, y, X_test, _ = load(name, options.data_dir)
        rows = []
        for seed in range(options.seed, options.seed + options.forests):
            forest = RandomForestClassifier(100, random_state=seed).fit(flat(X), y)
            for target in forest.classes_[:2]:
                rest = X_test[forest.predict(flat(X_test)) != target]
                known, fresh = np.array_split(np.random.default_rng(seed).permutation(rest), 2)
                rows.append(compared(forest, (X, y), known[:100], fresh, target))
        names = "L2", "Splice's L2", "ours", "mean", "ours at Splice's", "mean at Splice's"
        table.append({"set": name, **dict(zip(names, np.mean(rows, axis=0)))})
    show("The share of fresh series that one change flips", table)


def compared(forest, data, known, fresh, target):
    asked = {"class_of_interest": target}
    answers = tscf.Splice(forest, data, time_limit=None).explain_batch(known[:40], **asked)
    singles = np.array([answer.change for answer in answers])
    group = tscf.Adjust(forest, data, time_limit=None).explain_group(known, max_changes=1, **asked)
    ours = group.changes[0].apply(fresh) - fresh if group.changes else 0 * fresh
    sizes = [size_of(ours), size_of(singles)]
    return sizes + [
        np.mean(forest.predict(flat(fresh + change * size / (size_of(change) or 1))) == target)
        for size in sizes
        for change in (ours, singles.mean(axis=0)[None])
    ]


def size_of(changes):
    return np.linalg.norm(flat(changes), axis=1).mean()


def speed(options):
    problem, y, table = Problem("beats", "hum", options.seed), np.arange(N_TRAIN) % 2, []
    X, sick = problem.draw(y), problem.draw(np.ones(1000, int))
    cases = {
        f"hum, {kind}": (fitted(kind, X, y, options.seed, "speed", options.cache), X, y, sick, 0)
        for kind in options.models
    }
    X, y, X_test, _ = load("TwoLeadECG", options.data_dir)
    forest = RandomForestClassifier(100, random_state=options.seed).fit(flat(X), y)
    cases["TwoLeadECG, forest"] = forest, X, y, X_test[:1000], y[0]
    for name, (model, X, y, group, target) in cases.items():
        adjust, row = tscf.Adjust(model, (X, y), time_limit=None), {"problem": name}
        adjust.explain_batch(group[:8], class_of_interest=target)
        for method in (adjust.explain_group, adjust.explain_batch):
            started = time.process_time()
            method(group, class_of_interest=target)
            row[method.__name__] = time.process_time() - started
        table.append(row)
    show("Seconds of processor time for 1,000 series", table)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (shortcuts, intervals, aligned, speed)}
    parser = arguments(__doc__, list(sections))
    parser.add_argument("--bases", nargs="+", default=TUNING + HELD_OUT)
    parser.add_argument("--shortcuts", nargs="+", default=SHORTCUTS, choices=SHORTCUTS)
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--models", nargs="+", default=("CNN", "MiniRocket"))
    parser.add_argument("--sets", nargs="+", default=("ECG200", "GunPoint", "TwoLeadECG"))
    parser.add_argument("--forests", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", help="a folder for fitted models")
    parser.add_argument("--verbose", action="store_true", help="print each group")
    chosen = parser.parse_args()
    warnings.simplefilter("ignore")
    for section in chosen.only:
        sections[section](chosen)
