"""Output ranges: whether they are met and last, and what is left of a planted fault."""

import itertools
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from common import arguments, flat, load, show
from lasting import add_explainer_options, build, cpu_time, standardised
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import LocalOutlierFactor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from tscf import Sliding

ANOMALY_SETS = ("ECG200", "GunPoint", "NATOPS")
SENSORS = [f"s{n}" for n in (2, 3, 4, 7, 8, 9, 11, 12, 13, 14, 15, 17, 20, 21)]
N_SEEDS = 5
# The anomalies that the Numenta Anomaly Benchmark labels in the machine's temperature.
LABELLED = [
    ("2013-12-10", "2013-12-12"),
    ("2013-12-15", "2013-12-17"),
    ("2014-01-27", "2014-01-29"),
    ("2014-02-07", "2014-02-09"),
]
FAULTS, WINDOW = ("spike", "dropout", "stuck", "two faults"), 48


def regression_problems(data_dir):
    for name in ("Covid3Month", "CardanoSentiment"):
        X, y, X_test, _ = load(name, data_dir)
        yield name, X, y.astype(float), X_test
    X_test, _, X, _ = load("ItalyPowerDemand", data_dir)
    yield "ItalyPowerDemand's evening", X[:300, :, :18], X[:300, 0, 18:], X_test[:, :, :18]


def regression(options):
    rows = []
    for name, X, y, X_test in regression_problems(options.data_dir):
        for kind, unfitted in {
            "forest": RandomForestRegressor(random_state=0),
            "ridge": make_pipeline(StandardScaler(), Ridge()),
            "MLP": make_pipeline(StandardScaler(), MLPRegressor(max_iter=500, random_state=0)),
        }.items():
            model = unfitted.fit(flat(X), y)
            explainer, outputs = build(options, model, (X, y)), model.predict(flat(X))
            rng, outcomes = np.random.default_rng(options.seed), []
            for x in rng.permutation(X_test)[: options.series]:
                # A ceiling, a floor and a narrow band, each of which one reference series meets.
                aim, width = outputs[rng.integers(len(X))], 0.1 * outputs.std(axis=0)
                for low, high in (
                    (None, aim + width),
                    (aim - width, None),
                    (aim - width, aim + width),
                ):
                    result, seconds = cpu_time(
                        lambda e=explainer, x=x, ends=(low, high): e.explain(x, output_range=ends)
                    )
                    value = model.predict(flat(result.counterfactual[None]))[0]
                    inside = (low is None or np.all(value >= low)) and (
                        high is None or np.all(value <= high)
                    )
                    if result.status != "optimal":
                        outcomes.append((inside, (result.change != 0).mean(), 1e3 * seconds))
            valid, points, ms = np.transpose(outcomes)
            rows.append(
                {"data": name, "model": kind, "asked": len(valid), "valid": valid.mean()}
                | {"points": points.mean(), "ms": np.median(ms)}
            )
    show(f"{options.explainer}: ranges that hold a reference series, but not x", rows)


def detectors(X):
    """Yield each detector's name, its score of normality, and the least score that is normal."""
    for name, unfitted in {
        "IsolationForest": IsolationForest(contamination=0.1, random_state=0),
        "OneClassSVM": OneClassSVM(nu=0.1),
        "LocalOutlierFactor": LocalOutlierFactor(
            min(20, len(X) // 2), novelty=True, contamination=0.1
        ),
    }.items():
        model = unfitted.fit(flat(X))
        yield name, lambda batch, model=model: model.decision_function(flat(batch)), 0.0
    pca = PCA(5, random_state=0).fit(flat(X))

    def score(batch):
        return -((pca.inverse_transform(pca.transform(flat(batch))) - flat(batch)) ** 2).mean(
            axis=1
        )

    yield "reconstruction error", score, np.quantile(score(X), 0.1)


def with_anomaly(kind, x, spread, rng):
    """Return x with an anomaly in one channel, and a mask of where."""
    length = x.shape[1]
    channel, width = rng.integers(len(x)), 3 if kind == "spike" else length // 5
    start, changed = rng.integers(1, length - width), x.copy()
    part = changed[channel, start : start + width]
    if kind == "flat stretch":
        part[:] = x[channel, start - 1]
    else:
        part += rng.choice([-1, 1]) * spread[channel] * (6 if kind == "spike" else 3)
    return changed, changed != x


def anomalies(options):
    outcomes = {}
    for name in ANOMALY_SETS:
        X, y, X_test, y_test = standardised(name, options.data_dir)
        X, y = np.concatenate([X, X_test]), np.concatenate([y, y_test])
        normal = np.random.default_rng(options.seed).permutation(X[y == np.bincount(y).argmax()])
        X, X_test = np.split(normal, [len(normal) * 3 // 4])
        for detector, score, least in detectors(X):
            explainer = build(options, score, X, output="values")
            rng, passed = np.random.default_rng(options.seed), X_test[score(X_test) >= least]
            for kind in ("spike", "level shift", "flat stretch"):
                drawn = rng.choice(passed, 20 * options.series) if len(passed) else []
                cases = [with_anomaly(kind, x, X.std(axis=(0, 2)), rng) for x in drawn]
                flagged = score(np.array([x for x, _ in cases])) < least if cases else []
                for row in np.flatnonzero(flagged)[: options.series]:
                    x, planted = cases[row]
                    result = explainer.explain(x, output_range=(least, None))
                    size, valid = (
                        np.abs(result.change),
                        score(result.counterfactual[None])[0] >= least,
                    )
                    outcomes.setdefault((detector, kind), []).append(
                        (valid, size[planted].sum() / size.sum())
                    )
    rows = [
        {"detector": detector, "anomaly": kind, "flagged": len(found)}
        | dict(zip(("valid", "L1 on it"), np.mean(found, axis=0)))
        for (detector, kind), found in outcomes.items()
    ]
    show(
        f"{options.explainer}: an anomaly put into real series, with only normal ones as data", rows
    )


def remaining_life(options):
    """Return windows of 30 cycles with their life, and those of other engines, to gain 30 more."""
    engines = [g[SENSORS].to_numpy() for _, g in read(options, "turbofan").groupby("unit")]
    windows = [sliding_window_view(engine, 30, axis=0)[::4] for engine in engines]
    lives = [np.minimum(np.arange(len(engine) - 30, -1, -4), 125.0) for engine in engines]
    order = np.roll(np.arange(50), 25 * options.held_out)
    X, y, X_test, y_test = (
        np.concatenate([each[n] for n in part])
        for part in (order[:40], order[40:])
        for each in (windows, lives)
    )
    return X, y, X_test[y_test < 60], {"output_range": lambda now: (now + 30, None)}


def forecast_mean(options):
    """Return two days of demand and temperature with the next 12 hours, to cut their mean by 8%."""
    values = read(options, "victoria_electricity")[["Demand", "Temperature"]].to_numpy()
    year = values[17544:] if options.held_out else values[:8784]
    windows = sliding_window_view(year, 60, axis=0)[::7]
    is_test = np.arange(len(windows)) // 24 % 5 == 0
    X, y = windows[..., :48], windows[:, 0, 48:]
    is_high = y.mean(axis=1) > np.median(y)
    asked = {"output_range": lambda now: (None, 0.92 * now.mean()), "aggregate": "mean"}
    return X[~is_test], y[~is_test], X[is_test & is_high], asked


def read(options, name):
    return pd.read_csv(options.data_dir / f"{name}.csv")


def fitted_regressors(kind, X, y):
    def unfitted(seed):
        if kind == "forest":
            return RandomForestRegressor(50, max_features="sqrt", random_state=seed)
        network = MLPRegressor(hidden_layer_sizes=(64,), early_stopping=True, random_state=seed)
        return TransformedTargetRegressor(
            make_pipeline(StandardScaler(), network), transformer=StandardScaler()
        )

    return [unfitted(seed).fit(flat(X), y) for seed in range(N_SEEDS)]


def seeds(options):
    rows, fit = [], joblib.Memory(options.cache, verbose=0).cache(fitted_regressors)
    for problem, kind in itertools.product((remaining_life, forecast_mean), ("forest", "MLP")):
        X, y, X_test, asked = problem(options)
        models = fit(kind, X, y)
        explainer = build(options, models[0], X if options.no_y else (X, y))
        series = np.random.default_rng(options.seed).permutation(X_test)[: options.series]
        results, seconds = cpu_time(lambda: [explainer.explain(x, **asked) for x in series])  # noqa: B023
        answers = np.array([result.counterfactual for result in results])
        before, *after = (
            model.predict(flat(batch)).reshape(len(batch), -1).mean(axis=1)
            for model, batch in [(models[0], series), *((model, answers) for model in models)]
        )
        limits = np.array([np.ravel(r.target[r.target[0] is None])[0] for r in results])
        past = (np.array(after) - limits) / (limits - before)
        rows.append(
            {"data": problem.__name__, "model": kind, "valid": np.mean(past[0] >= 0)}
            | {"holds": np.mean(past[1:] >= 0), "past the limit": np.median(past[0])}
            | {"under other seeds": np.median(past[1:]), "points": np.mean(answers != series)}
            | {"ms": 1e3 * seconds / len(series)}
        )
    show(f"{options.explainer}: other seeds; 'past' is a share of the way to the limit", rows)


def normal_streams(options):
    """Yield each stream's name, its normal stretches to fit on, and those to put faults in."""
    table = read(options, "machine_temperature")
    days = table.timestamp.str[:10]
    is_odd = np.any([days.between(*ends) for ends in LABELLED], axis=0)
    parts = [part.to_numpy() for _, part in table.value[~is_odd].groupby(is_odd.cumsum()[~is_odd])]
    weeks = [week for part in parts for week in np.array_split(part, -(-len(part) // 2016))]
    tested = weeks[1 + options.held_out :: 3]
    yield "temperature", [week for week in weeks if not any(week is t for t in tested)], tested
    if options.held_out:
        demand = read(options, "victoria_electricity").Demand.to_numpy()
        yield "demand", [demand[:8784]], [demand[8784:17544]]


def window_detectors(X):
    """Yield each detector's name, the detector, what to ask of it, and its alarms."""
    from pyod.models.knn import KNN

    mean, spread, pca = X.mean(), X.std(), PCA(6, random_state=0).fit(X)
    network = MLPRegressor(hidden_layer_sizes=(32, 6, 32), max_iter=150, random_state=0)
    network.fit((X - mean) / spread, (X - mean) / spread)
    for name, rebuilt in {
        "PCA": lambda batch: pca.inverse_transform(pca.transform(batch)),
        "autoencoder": lambda batch: network.predict((batch - mean) / spread) * spread + mean,
    }.items():

        def error(batch, rebuilt=rebuilt):
            return ((batch - rebuilt(batch)) ** 2).mean(axis=1)

        limit = np.quantile(error(X), 0.99)
        yield name, error, {"output_range": (None, limit)}, lambda b, e=error, t=limit: e(b) > t
    detector = KNN(contamination=0.01).fit(X)
    yield "PyOD's KNN", detector, {}, lambda batch: detector.predict(batch) == 1


def with_fault(kind, clean, spread, rng):
    """Return a window with a fault in it. Two faults are a spike and a dropout."""
    x, half = clean.copy(), len(clean) // 2
    if kind == "two faults":
        halves = zip(rng.permutation(["spike", "dropout"]), np.split(x, [half]))
        return np.concatenate([with_fault(*each, spread, rng) for each in halves])
    width = rng.integers(*{"spike": (1, 4), "dropout": (4, 11), "stuck": (10, 21)}[kind])
    start = rng.integers(2, len(x) - width - 1)
    part = x[start : start + width]
    if kind == "spike":
        part += rng.choice([-1, 1]) * rng.uniform(3, 6) * spread
    else:
        part[:] = 0 if kind == "dropout" else x[start - 1]
    return x


def repair_figures(clean, x, answer):
    """Return the share of a fault's L1 size that is left, and of the L1 change that is on it."""
    is_fault, steps, change = x != clean, np.arange(len(x)), np.abs(answer - x)
    line = np.interp(steps, steps[~is_fault], x[~is_fault])
    size, left, by_line = (np.abs(each - clean)[is_fault].sum() for each in (x, answer, line))
    return {
        "left": left / size,
        "on it": change[is_fault].sum() / (change.sum() or 1),
        "left by a line": by_line / size,
    }


def faults(options, pictures=None):
    """Put faults into normal windows, and repair those that the detector flags."""
    rows = []
    for stream, fitting, tested in normal_streams(options):
        X, X_test = (
            np.concatenate([sliding_window_view(part, WINDOW)[::7] for part in parts])
            for parts in (fitting, tested)
        )
        for name, model, asked, alarms in window_detectors(X):
            explainer = build(options, model, X, **{"output": "values"} if asked else {})
            rng = np.random.default_rng(options.seed)
            for kind in FAULTS:
                clean = rng.choice(X_test[~alarms(X_test)], 200 * options.series)
                faulty = np.array([with_fault(kind, x, X.std(), rng) for x in clean])
                for row in np.flatnonzero(alarms(faulty))[: options.series]:
                    answer = explainer.explain(faulty[row], **asked).counterfactual.ravel()
                    rows.append(
                        {"stream": stream, "detector": name, "fault": kind}
                        | {"valid": not alarms(answer[None])[0]}
                        | repair_figures(clean[row], faulty[row], answer)
                    )
                    if pictures is not None:
                        pictures.append((rows[-1], clean[row], faulty[row], answer))
    show_faults(f"{options.explainer}: faults in windows of a real stream", rows)


def streams(options, pictures=None):
    """Put the same faults into a longer stream that has no alarm, and repair it whole."""
    rows, length = [], 6 * WINDOW
    for stream, fitting, tested in normal_streams(options):
        X = np.concatenate([sliding_window_view(part, WINDOW)[::7] for part in fitting])
        parts = np.concatenate([sliding_window_view(part, length)[::WINDOW] for part in tested])
        for name, model, asked, alarms in window_detectors(X):
            sliding, rng = Sliding(model, WINDOW), np.random.default_rng(options.seed)
            explainer = build(options, sliding, fitting, **{"output": "values"} if asked else {})
            quiet = [part for part in parts if not alarms(sliding_window_view(part, WINDOW)).any()]
            for kind in FAULTS:
                n_before = len(rows)
                for clean in rng.choice(quiet, 30 * options.series):
                    x, place = clean.copy(), slice(length // 2, length // 2 + WINDOW)
                    x[place] = with_fault(kind, clean[place], X.std(), rng)
                    if not alarms(sliding_window_view(x, WINDOW)).any():
                        continue
                    answer = explainer.explain(x, **asked).counterfactual.ravel()
                    rows.append(
                        {"stream": stream, "detector": name, "fault": kind}
                        | {"valid": not alarms(sliding_window_view(answer, WINDOW)).any()}
                        | repair_figures(clean, x, answer)
                    )
                    if pictures is not None:
                        pictures.append((rows[-1], clean, x, answer))
                    if len(rows) == n_before + options.series:
                        break
    show_faults(f"{options.explainer}: faults in a whole stream, under Sliding", rows)


def show_faults(title, rows):
    groups = pd.DataFrame(rows).groupby(["stream", "detector", "fault"], sort=False)
    show(title, groups.mean().assign(n=groups.size()).reset_index())


if __name__ == "__main__":
    sections = {
        section.__name__: section for section in (regression, anomalies, seeds, faults, streams)
    }
    parser = arguments(__doc__, list(sections))
    parser.add_argument("--cache", type=Path, help="a folder for fitted models")
    parser.add_argument("--held-out", action="store_true", help="use data that tuned nothing")
    parser.add_argument("--no-y", action="store_true", help="keep y from the explainer")
    add_explainer_options(parser)
    chosen = parser.parse_args()
    warnings.simplefilter("ignore")
    for section in chosen.only:
        sections[section](chosen)
