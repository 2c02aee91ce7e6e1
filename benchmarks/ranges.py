"""Output ranges: regressors, a forecaster, and anomaly detectors with a planted anomaly."""

import warnings

import numpy as np
from common import arguments, flat, load, show
from lasting import add_explainer_options, build, cpu_time, standardised
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import LocalOutlierFactor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

ANOMALY_SETS = ("ECG200", "GunPoint", "NATOPS")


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


if __name__ == "__main__":
    sections = {section.__name__: section for section in (regression, anomalies)}
    parser = arguments(__doc__, list(sections))
    add_explainer_options(parser)
    chosen = parser.parse_args()
    warnings.simplefilter("ignore")
    for section in chosen.only:
        sections[section](chosen)
