"""Small problems, and the explainers that every contract test runs on."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

from tscf import Adjust, Constraints, Counterfactual, Explanation, Glacier, PrototypeMIQP, Splice

UNBOUNDED = Constraints(lower=-np.inf, upper=np.inf)


class Blend(Counterfactual):
    """A user's subclass: the first valid step toward any prototype."""

    def search(self, query):
        shares = np.linspace(0, 1, 21)[1:, None, None, None]
        steps = query.constraints.clip(query.x + shares * (query.prototypes - query.x))
        steps = steps.reshape(-1, *query.x.shape)
        valid = steps[query.is_valid(steps)]
        return valid[((valid - query.x) ** 2).sum(axis=(1, 2)).argmin()] if len(valid) else None


built_in = pytest.mark.parametrize("Explainer", [PrototypeMIQP, Glacier, Splice, Adjust])
every_explainer = pytest.mark.parametrize(
    "Explainer", [PrototypeMIQP, Glacier, Splice, Adjust, Blend]
)


def bumps(n=60, channels=None, length=12, n_classes=2, seed=0, noise=0.4):
    """Return noisy series whose class is where a bump stands; (n, T) unless `channels`."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % n_classes
    centres = (y[:, None] + 0.5) * length / n_classes
    shape = np.exp(-(((np.arange(length) - centres) / (length / 5)) ** 2))
    X = shape[:, None] * rng.uniform(1, 2, (1, channels or 1, 1))
    X = X + rng.normal(0, noise, X.shape)
    return X if channels else X[:, 0], y


def pumps(X):
    """Return two channels as a table indexed by (pump, time), each pump on a day of its own."""
    days = pd.date_range("2024-03-01", periods=len(X), tz="Europe/Rome")
    hours = [pd.date_range(day, periods=X.shape[2], freq="h", name="time") for day in days]
    frames = [pd.DataFrame(x.T, times, ["flow", "heat"]) for x, times in zip(X, hours)]
    return pd.concat(frames, keys=range(100, 100 + len(X)), names=["pump"])


def altered(result, **changes):
    """Return a result with some fields changed, those of its question and findings included."""
    fields = vars(result) | result.question._asdict() | result.findings._asdict() | changes
    del fields["question"], fields["findings"]
    return Explanation.from_flat(**fields)


def answered(x, answer, **fields):
    """Return the valid result that takes a ``(C, T)`` series x to a given answer."""

    def model(batch):
        return (np.nansum(np.abs(batch - answer), axis=(1, 2)) == 0).astype(int)

    result = Blend(model, np.array([x, answer]), constraints=UNBOUNDED).check(x, answer)
    return altered(result, **fields)


def flat(X):
    return np.reshape(X, (len(X), -1))


def forest(X, y, n_trees=15, depth=4, seed=0):
    rows = X if hasattr(X, "columns") else flat(X)
    return RandomForestClassifier(n_trees, max_depth=depth, random_state=seed).fit(rows, y)


def predicted(model, series):
    return model.predict(np.reshape(series, (1, -1)))[0]


def assert_flips(model, result):
    """Check a result against the model itself, also after a float32 round trip."""
    assert result.valid and result.status in ("optimal", "found")
    assert predicted(model, result.original) == result.original_label != result.target
    assert predicted(model, result.counterfactual) == result.label == result.target
    assert predicted(model, result.counterfactual.astype(np.float32)) == result.target


def assert_same(one, other):
    np.testing.assert_array_equal(np.ravel(one.counterfactual), np.ravel(other.counterfactual))
    assert (one.label, one.target, one.status) == (other.label, other.target, other.status)
