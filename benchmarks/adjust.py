"""Does Adjust name the cause, and could its answers be real recordings? Splice is the baseline."""

import itertools
import time
import warnings
from argparse import Namespace
from collections import Counter
from pathlib import Path

import lasting
import numpy as np
import pandas as pd
import recordings
from common import arguments, show
from recording_models import MODELS, fitted, predict

import tscf

N_SEEDS, N_TRAIN, CHANNEL = 3, 240, 1
# The model is trained on the first cause alone. In the reference data, the second differs too.
PAIRS = [
    *(("level", "band"), ("band", "level"), ("amplitude", "trend"), ("trend", "noise")),
    *(("noise", "level"), ("rate", "level"), ("cycle", "trend"), ("delay", "band")),
]
ALIGNED_SETS = ("ECG200", "GunPoint", "ArrowHead", "BasicMotions", "RacketSports", "TwoLeadECG")
TUNING_PATIENTS = (100, 103, 106, 112, 116, 121, 205, 209, 215, 220, 109, 118, 201, 212)


def answers(options, explainer, model, data, questions, **more):
    """Return the answer to each (series, target), and the processor time that each took."""
    made = getattr(tscf, explainer)(model, data, time_limit=None, **more)
    results, seconds = [], []
    for series, target in questions[: options.n]:
        started = time.process_time()
        results.append(made.explain(series, class_of_interest=target))
        seconds.append(time.process_time() - started)
        if options.verbose > 1:
            print(results[-1])
    return results, np.array(seconds)


def models_for(options, kind, X, y, name):
    return [fitted(kind, X, y, seed, name, options.cache) for seed in range(N_SEEDS)]


def rows_for(results, seconds, others, judges, predict=predict, **about):
    """Return a row for each answer: its cost, whether other seeds agree, and each judge's view."""
    series = np.array([result.counterfactual for result in results])
    targets = np.array([result.target for result in results])
    holds = np.mean([predict(model, series) == targets for model in others], axis=0)
    return [
        about
        | {name: float(result.valid and judge(result)) for name, judge in judges.items()}
        | {"valid": result.valid, "robust": result.valid and result.is_robust}
        | {"other seeds": hold * result.valid, "rows": result.model_rows}
        | {"edits": len(result.edits or result.pieces), "seconds": spent}
        | {"kinds": "+".join(edit["kind"] for edit in result.edits)}
        for result, hold, spent in zip(results, holds, seconds)
    ]


def summary(options, title, rows, *groupings):
    table = pd.DataFrame(rows)
    for keys in groupings:
        groups = table.groupby(keys, sort=False)
        means = groups.mean(numeric_only=True).assign(n=groups.size(), rows=groups["rows"].median())
        if options.verbose:
            means["kinds"] = groups["kinds"].agg(lambda kinds: Counter(kinds).most_common(4))
        show(title, means.reset_index())


def bases_for(options, cause, number):
    bases = recordings.HELD_OUT if options.held_out else recordings.TUNING
    bases = [base for base in bases if recordings.can_plant(cause, base)]
    return [bases[(number + step) % len(bases)] for step in range(2)]


def names(edit, cause):
    is_of_time = cause in ("rate", "regularity")
    return edit["kind"] == cause and (is_of_time or edit["channels"] == [CHANNEL])


def planted(options):
    rows = []
    for number, cause in enumerate(recordings.CAUSES):
        for base in bases_for(options, cause, number) if cause in options.causes else ():
            X, y = recordings.planted(base, (cause,), N_TRAIN, 0)
            fresh, truth = recordings.planted(base, (cause,), 60, 1 + options.held_out)
            for kind in options.models:
                model, *others = models_for(options, kind, X, y, f"{base}-{cause}")
                is_right = predict(model, fresh) == truth
                if is_right.mean() < 0.9:
                    print(f"Left out: {kind} gets {is_right.mean():.0%} of {cause} on {base}.")
                    continue
                # A cause is mostly taken away, and now and then put in.
                picked = np.flatnonzero(is_right & ((truth == 1) | (np.arange(60) % 6 == 0)))
                questions = [(fresh[row], 1 - truth[row]) for row in picked]
                judges = {"named": lambda r, cause=cause: names(r.edits[0], cause)}
                for explainer in options.explainers:
                    found = answers(options, explainer, model, (X, y), questions)
                    about = {"explainer": explainer, "cause": cause, "base": base, "model": kind}
                    rows += rows_for(
                        *found, others, judges if explainer == "Adjust" else {}, **about
                    )
    detail = ["explainer", "cause"] + ["base", "model"] * bool(options.verbose)
    summary(options, "A planted cause", rows, detail, ["explainer", "model"], ["explainer"])


def two_traits(options):
    rows = []
    for used, unused in PAIRS:
        base = bases_for(options, used, recordings.CAUSES.index(used))[0]
        rng, y = np.random.default_rng(3), np.arange(N_TRAIN) % 2
        # The other trait comes at random in training, so the model learns to ignore it.
        train = np.array(
            [recordings.recording(rng, base, (used,) * k + (unused,) * rng.integers(2)) for k in y]
        )
        data = recordings.planted(base, (used, unused), N_TRAIN, 4)
        fresh, truth = recordings.planted(base, (used, unused), 60, 5 + options.held_out)
        for kind in options.models:
            model, *others = models_for(options, kind, train, y, f"{base}-{used}-{unused}")
            if (is_right := predict(model, fresh) == truth).mean() < 0.9:
                print(f"Left out: {kind} gets {is_right.mean():.0%} of {used} on {base}.")
                continue
            questions = [(series, 0) for series in fresh[is_right & (truth == 1)]]
            judges = {"only that": lambda r, used=used: {e["kind"] for e in r.edits} == {used}}
            judges["not the other"] = lambda r, u=unused: u not in {e["kind"] for e in r.edits}
            found = answers(options, "Adjust", model, data, questions)
            rows += rows_for(*found, others, judges, used=used, unused=unused, model=kind, all="")
    summary(options, "Two traits differ", rows, ["used", "unused"], ["model"], ["all"])


def compare(options, name, data, fresh, truth, target, judges, labels=None, **more):
    """Explain fresh series with each model and explainer, and show what the judges say."""
    rows, kept = [], {}
    for kind in options.models:
        model, *others = models_for(options, kind, *data, name)
        predicted = predict(model, fresh)
        print(f"{kind} gets {np.mean(predicted == truth):.0%} of {name}.")
        if np.mean(predicted == truth) < 0.8:
            continue
        picked = np.flatnonzero((predicted == truth) & (truth != target))
        questions = [(fresh[row], target) for row in picked]
        for explainer in options.explainers:
            extra = more if explainer == "Adjust" else {}
            results, seconds = answers(options, explainer, model, data, questions, **extra)
            found = rows_for(results, seconds, others, judges, explainer=explainer, model=kind)
            for row, label in zip(found, truth[picked]):
                rows.append(row | {"from": str(label if labels is None else labels[label])})
            kept[explainer, kind] = results
    detail = [["explainer", "from"]] * bool(options.verbose and labels is not None)
    summary(options, name, rows, *detail, ["explainer", "model"], ["explainer"])
    if options.pictures and target is not None:
        for (explainer, kind), results in kept.items():
            path = options.pictures / f"{name}-{explainer}-{kind}.png"
            line_up(results, fresh[truth == target], path)


def line_up(results, real, path):
    """Draw answers among real series in a random order, and write which is which beside it."""
    import matplotlib.pyplot as plt

    rng = np.random.default_rng(0)
    series = [result.counterfactual for result in results[:10]]
    series += list(real[rng.permutation(len(real))[:6]])
    figure, panels = plt.subplots(8, 2, figsize=(16, 12), sharey=True, layout="constrained")
    key = []
    for number, (panel, row) in enumerate(zip(panels.ravel(), rng.permutation(len(series)))):
        panel.plot(series[row][len(series[row]) // 2], linewidth=0.7)
        panel.set(xticks=[], ylabel=number)
        key.append(f"{number}: {results[row] if row < len(results[:10]) else 'real'}")
    figure.savefig(path, dpi=90)
    plt.close(figure)
    path.with_suffix(".txt").write_text("\n".join(key))


def ecg(options):
    X, fresh = recordings.ecgs(360, 0)[0], recordings.ecgs(120, 1 + options.held_out)[0]
    y = np.arange(360) % len(recordings.CONDITIONS)
    judges = {"believable": lambda r: recordings.is_believable_ecg(r.counterfactual)}
    more = {"labels": recordings.CONDITIONS, "sampling_rate": recordings.ECG_RATE}
    compare(options, "ecg", (X, y), fresh, y[:120], 0, judges, **more)


def strips(options):
    X, labels, patients = recordings.strips(options.data_dir)
    labels, y = np.unique(labels, return_inverse=True)
    is_fresh = np.arange(len(X)) % 3 == 0
    asked = np.flatnonzero(is_fresh & (np.isin(patients, TUNING_PATIENTS) != options.held_out))
    asked = np.random.default_rng(0).permutation(asked)
    rate, normal = recordings.STRIP_RATE, list(labels).index("normal")
    judges = {"passes": lambda r: recordings.is_believable_strip(r.counterfactual[0], rate)}
    data = X[~is_fresh], y[~is_fresh]
    compare(options, "strips", data, X[asked], y[asked], normal, judges, labels, sampling_rate=rate)


def freq_shapes(options):
    judges = {"rule agrees": lambda r: recordings.freq_shapes_rule(r.counterfactual) == r.target}
    fresh = recordings.freq_shapes(100, 1 + options.held_out)
    compare(options, "freq_shapes", recordings.freq_shapes(400, 0), *fresh, None, judges)


def tones(options):
    def share(result):
        change = result.counterfactual - result.original
        return recordings.share_on_tones(change, result.original_label, result.target)

    fresh = recordings.tones(96, 1 + options.held_out)
    compare(
        options, "tones", recordings.tones(1600, 0), *fresh, None, {"energy on the tone": share}
    )


def bearings(options):
    X, labels = recordings.bearings(options.data_dir)
    labels, y = np.unique(labels, return_inverse=True)
    cut, normal, rate = 3 * len(X) // 4, list(labels).index("normal"), recordings.BEARING_RATE
    data, fresh = (X[:cut], y[:cut]), (X[cut + 8 :], y[cut + 8 :])
    compare(options, "bearings", data, *fresh, normal, {}, labels, sampling_rate=rate)


def electricity(options):
    X, labels = recordings.electricity_weeks(options.data_dir)
    labels, y = np.unique(labels, return_inverse=True)
    cut, order = 2 * len(X) // 3, np.random.default_rng(0).permutation(len(X) // 3 - 8)
    data, fresh = (X[:cut], y[:cut]), (X[cut + 8 :][order], y[cut + 8 :][order])
    compare(options, "electricity", data, *fresh, 0, {}, labels, sampling_rate=1 / 3600)


def aligned(options):
    """Compare on the cells of `lasting.py`, with its models."""
    rows = []
    for name, kind in itertools.product(options.sets, options.aligned_models):
        cell = lasting.cell(name, kind, Namespace(**vars(options), seed=0, series=options.n))
        (model, *others), X, y = cell.models, cell.X, cell.y
        questions = list(zip(cell.series, cell.targets))
        for explainer in options.explainers:
            answers(options, explainer, model, (X, y), questions[:1])  # This compiles and loads.
            found = answers(options, explainer, model, (X, y), questions)
            about = {"explainer": explainer, "set": name, "model": kind}
            rows += rows_for(*found, others, {}, lasting.predict, **about)
    summary(options, "Aligned", rows, ["set", "explainer"], ["model", "explainer"], ["explainer"])


def lengths(options):
    """Time a hum among cycles as the series grows, under a model that costs little."""
    rows = []
    for length in (1_000, 10_000, 100_000):
        X, y = recordings.planted("machine", ("band",), 24, 0, length)
        wave = np.exp(0.4613j * np.pi * np.arange(length)) * 2 / length

        def hums(batch, wave=wave):
            return 40 * (np.abs(batch[:, CHANNEL] @ wave) - 0.1)

        for explainer in options.explainers:
            questions = [(series, 0) for series in X[1:9:2]]
            results, seconds = answers(options, explainer, hums, (X, y), questions, output="logits")
            rows.append(
                {"steps": length, "explainer": explainer, "first (s)": seconds[0]}
                | {"later (s)": np.median(seconds[1:]), "rows": results[-1].model_rows}
                | {"kinds": {edit["kind"] for result in results for edit in result.edits}}
            )
    show("Long series", rows)


SECTIONS = {
    section.__name__: section
    for section in (
        planted,
        two_traits,
        ecg,
        strips,
        freq_shapes,
        tones,
        bearings,
        electricity,
        aligned,
        lengths,
    )
}

if __name__ == "__main__":
    parser = arguments(__doc__, tuple(SECTIONS))
    parser.add_argument("--cache", type=Path, help="a folder for the fitted models")
    parser.add_argument("--pictures", type=Path, help="a folder for answers among real series")
    parser.add_argument("--held-out", action="store_true", help="the bases and patients kept aside")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--explainers", nargs="+", default=["Adjust", "Splice"])
    parser.add_argument("--sets", nargs="+", default=ALIGNED_SETS)
    parser.add_argument("--aligned-models", nargs="+", default=["forest", "CNN", "MiniRocket"])
    parser.add_argument("--causes", nargs="+", default=recordings.CAUSES)
    parser.add_argument("-n", type=int, default=10, help="the series to explain in each cell")
    parser.add_argument("-v", "--verbose", action="count", default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tscf.NoCounterfactualWarning)
    for name in options.only:
        SECTIONS[name](options)
