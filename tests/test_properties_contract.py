"""Drawn containers, kinds of output, gaps, lengths and limits, for every explainer.

The oracle is the user's own function, on what `to_input` returns.
"""

import warnings

import numpy as np
import obeys
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Blend
from scipy.special import expit, log_softmax

from tscf import Adjust, Constraints, Glacier, NoCounterfactualWarning, Splice

NAMES = obeys.CHANNELS
LAGS = [f"{name}_{time}" for name in NAMES for time in range(10)]
HALF = settings(max_examples=settings.default.max_examples // 2)


def frame(x, day=0):
    times = pd.date_range("2024-01-01", periods=x.shape[1], freq="h") + pd.Timedelta(days=day)
    return pd.DataFrame(x.T, times.rename("time"), NAMES)


def long_table(X):
    return pd.concat({f"p{row}": frame(x, row) for row, x in enumerate(X)}, names=["id"])


def cube(X):
    return xr.DataArray(X, {"sensor": NAMES}, ("pump", "sensor", "time"))


def from_lags(table):
    return np.stack([np.asarray(table[name]) for name in LAGS], axis=1).reshape(-1, 4, 10)


# How to hold a batch; how to take one series, scrambled where it has names; how to read a batch.
CONTAINERS = {
    "array": (np.array, lambda X: X[:1], list),
    "list": (list, lambda X: X[0], list),
    "frames": (
        lambda X: [frame(x, row) for row, x in enumerate(X)],
        lambda X: X[0].iloc[:, ::-1],
        lambda X: [table[NAMES].to_numpy().T for table in X],
    ),
    "long": (
        long_table,
        lambda X: X.loc[["p0"]].iloc[:, ::-1],
        lambda X: [table[NAMES].to_numpy().T for _, table in X.groupby(level=0, sort=False)],
    ),
    "lags": (
        lambda X: pd.DataFrame(np.reshape(X, (len(X), -1)), columns=LAGS),
        lambda X: X.iloc[:1, ::-1],
        from_lags,
    ),
    "polars": (
        lambda X: pl.DataFrame(np.reshape(X, (len(X), -1)), LAGS),
        lambda X: X[:1].select(LAGS[::-1]),
        from_lags,
    ),
    "xarray": (cube, lambda X: X[:1, ::-1], lambda X: X.sel(sensor=NAMES).values),
}
# From a logit to what the model returns, and back to the class or the value.
OUTPUTS = {
    "words": (lambda z: np.where(z > 0, "on", "off"), lambda out: out[0]),
    "flags": (lambda z: z > 0, lambda out: out[0]),
    "logit": (lambda z: z, lambda out: int(out[0] > 0)),
    "probability": (lambda z: expit(z)[:, None], lambda out: int(out[0, 0] > 0.5)),
    "logits": (lambda z: np.c_[-z, z, z**2 - 2], lambda out: out[0].argmax()),
    "log softmax": (lambda z: log_softmax(np.c_[-z, z], axis=1), lambda out: out[0].argmax()),
    "votes": (
        lambda z: np.c_[5 - np.round(5 * expit(z)), np.round(5 * expit(z))] / 5,
        lambda out: out[0].argmax(),
    ),
    "value": (lambda z: 50 + z, lambda out: out[0]),
    "values": (lambda z: np.c_[50 + z, z**2], lambda out: out[0]),
}


@pytest.mark.slow
@HALF
@given(
    st.integers(0, 2**32),
    st.sampled_from([Splice, Adjust, Glacier, Blend]),
    st.sampled_from(sorted(CONTAINERS)),
    st.sampled_from(sorted(OUTPUTS)),
    st.sampled_from(["whole", "gaps", "padding", "lengths"]),
    st.sets(st.sampled_from(obeys.KINDS), max_size=4),
    st.sampled_from([1, 1, 1, 3]),
)
def test_a_valid_answer_is_valid_as_returned(seed, Explainer, held, output, flaw, kinds, k):
    rng = np.random.default_rng(seed)
    X, rules = obeys.sensors(rng), obeys.draw_rules(rng, sorted(kinds), 8)
    lengths = rng.integers(8, 11, len(X))
    if flaw == "gaps":
        X[rng.random(X.shape) < 0.05] = np.nan
    elif flaw != "whole":
        X = np.where(np.arange(10) < lengths[:, None, None], X, np.nan)
    series = np.nan_to_num(X, nan=-99) if flaw == "padding" else X
    if flaw == "lengths" and held in ("list", "frames", "long"):
        series = [x[:, :length] for x, length in zip(X, lengths)]
    hold, take_one, read = CONTAINERS[held]
    slope, (finish, verdict) = rng.normal(size=(4, 10)) * [[1], [1], [1], [0.1]], OUTPUTS[output]
    centre = np.nanmedian(X, axis=0)

    def without_padding(x):
        return np.where(x == -99, np.nan, x)

    def model(batch):
        terms = [
            (without_padding(x) - centre[:, : x.shape[1]]) * slope[:, : x.shape[1]]
            for x in read(batch)
        ]
        return finish(np.array([np.nansum(part) for part in terms]) / 3)

    def as_batch(one):
        return [one] if held in ("list", "frames") else one

    data, wanted = hold(series), {}
    x = take_one(data)
    if output.startswith("value"):
        ends = (None, 49.7) if np.ravel(model(as_batch(x)))[0] > 50 else (50.3, None)
        wanted["output_range"] = ends if output == "value" else tuple([end, None] for end in ends)
    options = {"output": "values"} if wanted else {}
    options["pad_value"] = -99 if flaw == "padding" else "auto"
    explainer = Explainer(model, data, channel_names=NAMES, **options)
    with warnings.catch_warnings(action="ignore", category=NoCounterfactualWarning):
        wanted["constraints"] = Constraints(**rules)
        results = explainer.explain_k(x, k, **wanted) if k > 1 else [explainer.explain(x, **wanted)]
    if not (kinds or Explainer is Blend or (results and results[0].valid)):
        # With nothing ruled out, only a target that no reference series has may be missed.
        with warnings.catch_warnings(action="ignore", category=NoCounterfactualWarning):
            missed = explainer.explain(x, **wanted).target
        assert Explainer in (Splice, Adjust) and missed not in [
            verdict(row[None]) for row in model(data)
        ]
    original = without_padding(read(as_batch(x))[0])
    for result in results:
        back = result.to_input()
        before, after = verdict(model(as_batch(x))), verdict(model(as_batch(back)))
        assert type(back) is type(x) and str(result)
        assert np.array_equal(before, result.original_label) and np.array_equal(after, result.label)
        assert not obeys.broken(rules, X, original, without_padding(read(as_batch(back))[0]))
        if output.startswith("value"):
            assert result.valid == ((ends[0] or 0) <= np.ravel(after)[0] <= (ends[1] or 999))
        else:
            assert result.valid == (after == result.target != before)
