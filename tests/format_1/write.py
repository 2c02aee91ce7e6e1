"""How corpus.zip was written, with the source of release 0.2.0 and tests/ on the path.

Never write its files anew: they stand for those that users have kept. Beside each is what that
release gave for it: after loading it or, where it could not load its own file, before saving.
"""

import datetime as dt
import decimal
import enum
import json
import sys
import tempfile
import uuid
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
import xarray as xr
from fingerprints import fingerprint, fingerprint_of_result
from made_up import Blend, bumps, flat, forest, pumps
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from test_storage import plain_values

import tscf

X, y = bumps(20, channels=2, length=6)
ROWS, NAMED, TABLE = X[:, 0], np.array(["ok", "worn"])[y], pumps(X)
MODEL, LINE = forest(X, NAMED, 5), LogisticRegression().fit(ROWS, y)
FRAME = TABLE.loc[100]
COLUMNS = {name: FRAME[name].to_numpy() for name in FRAME}
DAYS = pd.date_range("2024-03-01", periods=6)


def explainers():
    for kind in (tscf.Splice, tscf.Glacier, tscf.PrototypeMIQP, Blend):
        frozen = tscf.Constraints(max_change=0)
        yield (
            kind.__name__,
            kind(MODEL, TABLE).explain_batch(
                TABLE[:18], constraints=[None, frozen, tscf.Constraints(window=(1, 5))]
            ),
        )
        yield f"{kind.__name__} k", kind(LINE, ROWS).explain_k(ROWS[0], 2)
        values = pd.DataFrame(ROWS[:, 2:4], columns=["noon", "dusk"])
        for name, truth, ends in (
            ("value", values["noon"], (None, -0.1)),
            ("values", values, ([-np.inf, -5], [-0.1, None])),
        ):
            explainer = kind(LinearRegression().fit(ROWS, truth), (ROWS, truth))
            yield f"{kind.__name__} {name}", explainer.explain(ROWS[0], output_range=ends)
    yield "weights", tscf.Glacier(LINE, ROWS, weight_type="global").explain(ROWS[0])
    yield "dtw", tscf.PrototypeMIQP(LINE, ROWS, distance="dtw").explain(ROWS[0])
    yield "scores", tscf.Splice(LinearSVC().fit(ROWS, y), ROWS).explain(ROWS[0])
    yield "labels", tscf.Splice(lambda batch: LINE.predict(batch), ROWS).explain(ROWS[0])
    yield "two models", tscf.Splice(MODEL, X, also_valid_for=[forest(X, NAMED)]).explain(X[0])
    yield "checked", Blend(LINE, ROWS).check(ROWS[0], ROWS[0] + 0.01)
    yield "no change", Blend(LINE, ROWS).explain(ROWS[0], class_of_interest=0)
    yield "none", []

    class Broken(Blend):
        def search(self, query):
            raise RuntimeError("sensor overflow")

    yield "raised", Broken(MODEL, TABLE).explain_batch(TABLE[:6])


def collections():
    def first(batch):
        return [int(np.nanmean(np.ravel(series)[:3]) < 0.7) for series in batch]

    wide = pd.DataFrame(ROWS, pd.Index([f"p{n}" for n in range(20)], name="unique_id"))
    wide = wide.add_prefix("t")
    lags = pd.DataFrame(flat(X), columns=[f"{c}_lag{5 - t}" for c in "ab" for t in range(6)])
    levels = lags.set_axis(pd.MultiIndex.from_product([["a", "b"], range(6)]), axis=1)
    lags = lags.drop(columns="b_lag5")
    for name, table in (("wide", wide), ("lags", lags), ("two levels", levels)):
        explainer = tscf.Splice(LogisticRegression().fit(table, y), table)
        yield name, [explainer.explain(table.iloc[0]), *explainer.explain_batch(table[:1])]
    for name, table in (("polars", pl.from_pandas(wide)), ("arrow", pa.table(dict(wide.items())))):
        yield f"wide {name}", tscf.Splice(LINE, table).explain_batch(table[:1])
    cube = xr.DataArray(X, {"unit": range(5, 25), "time": DAYS}, ("unit", "channel", "time"))
    frames = [TABLE.loc[100 + n] for n in range(20)]
    nested = pd.DataFrame({c: [f[c].reset_index(drop=True) for f in frames] for c in FRAME})
    kinds = TABLE.set_axis(TABLE.index.set_levels(pd.CategoricalIndex(range(20)), level=0))
    for name, data in (
        *(("cube", cube), ("cubes", cube.to_dataset("channel")), ("frames", frames)),
        *(("nested table", nested), ("by id", dict(zip("abcdefghijklmnopqrst", frames)))),
        ("categorical ids", kinds),
    ):
        yield name, tscf.Splice(MODEL, data).explain_batch(data)[:1]
    yield "long series", tscf.Splice(LINE, TABLE["flow"]).explain_batch(TABLE["flow"][:6])
    turned = X.swapaxes(1, 2)
    yield "turned", tscf.Splice(forest(turned, y), turned, channels_last=True).explain(turned[0])
    ragged = [row[: 4 + n % 3] for n, row in enumerate(ROWS)]
    yield "ragged", tscf.Splice(first, ragged).explain_batch(ragged[:2])
    padded = ROWS.copy()
    padded[::2, 4:], padded[0, 1] = -99, np.nan
    yield "padded", tscf.Splice(first, padded, pad_value=-99).explain(padded[0])


def containers():
    def arrow(values, kind):
        return pd.array(values * 6, pd.ArrowDtype(kind))

    noon = dt.datetime(2024, 1, 2, 12)
    notes = {
        "text": "fine",
        "category": pd.Categorical(list("aabbcc"), list("abcd"), ordered=True),
        "nullable": pd.array([1, None] * 3),
        "periods": DAYS.to_period("D"),
        "intervals": pd.interval_range(0, 6),
        "sparse": pd.arrays.SparseArray([0.0, 1.0] * 3, fill_value=0.0),
        "decimal": arrow([decimal.Decimal("1.5")], pa.decimal128(4, 1)),
        "wide decimal": arrow([decimal.Decimal("1.5")], pa.decimal256(44, 1)),
        "dictionary": arrow(["u"], pa.dictionary(pa.int8(), pa.string())),
        "string": arrow(["u"], pa.string()),
        "list": arrow([[1, 2]], pa.list_(pa.int64())),
        "struct": arrow([{"a": 1}], pa.struct([("a", pa.int64())])),
        "binary": arrow([b"ab"], pa.binary(2)),
        "stamp": arrow([noon], pa.timestamp("s", "UTC")),
        "duration": arrow([dt.timedelta(1)], pa.duration("s")),
        "clock": arrow([noon.time()], pa.time64("us")),
        "null": arrow([None], pa.null()),
    }
    polars_notes = {
        "text": pl.lit("a"),
        "null": pl.lit(None),
        "category": pl.lit("a", pl.Categorical),
        "stamp": pl.lit(noon).dt.replace_time_zone("Europe/Rome"),
        "decimal": pl.lit(decimal.Decimal("1.5")),
        "list": pl.lit([1, 2]),
    }
    naive = FRAME.tz_localize(None)
    held = {
        "float32": X[0].astype(np.float32),
        "integers": X[0].round().astype(int),
        "leading axis": X[:1],
        "list": X[0].tolist(),
        "tuple": tuple(X[0].tolist()),
        "masked": np.ma.array(X[0], mask=False),
        "tensor": torch.tensor(X[0], dtype=torch.float32),
        "half tensor": torch.tensor(X[0], dtype=torch.bfloat16),
        "frame": FRAME.astype({"flow": "Float64", "heat": "float32"})[["heat", "flow"]],
        "frame by channel": FRAME.T,
        "long": TABLE.loc[[100]],
        "dict": COLUMNS,
        "channels": [FRAME["flow"], FRAME["heat"]],
        "nested": pd.DataFrame({name: [FRAME[name].reset_index(drop=True)] for name in FRAME}),
        "nested row": pd.Series({name: FRAME[name].to_numpy() for name in FRAME}),
        "polars": pl.DataFrame(COLUMNS).cast({"flow": pl.Float32}),
        "arrow": pa.table(COLUMNS),
        "arrow note": pa.table(COLUMNS | {"note": [None, "a"] * 3, "day": DAYS}),
        "data array": xr.DataArray(naive, dims=("time", "channel"), attrs={"a": 1}, name="x"),
        "dataset": naive.to_xarray().assign_coords(site="north"),
    }
    held |= {f"note {name}": FRAME.assign(note=note) for name, note in notes.items()}
    held |= {
        f"polars {n}": pl.DataFrame(COLUMNS).with_columns(n=c) for n, c in polars_notes.items()
    }
    explainer = tscf.Splice(MODEL, X, channel_names=list(FRAME))
    for name, x in held.items():
        yield f"x {name}", explainer.explain(x)
    for name, times in {
        "periods": DAYS.to_period("D"),
        "durations": DAYS - DAYS[0],
        "dates": pd.Index(DAYS.date),
        "offset": DAYS.tz_localize("+05:30"),
        "dateutil": DAYS.tz_localize("dateutil/Europe/Rome"),
        "workdays": pd.bdate_range("2024", periods=6, freq="C", holidays=["2024-01-03"]),
        "arrow": DAYS.astype("timestamp[ns][pyarrow]"),
        "floats": pd.Index(np.arange(6) / 4, name="second"),
        "text": pd.Index(list("abcdef")),
    }.items():
        yield f"times {name}", tscf.Splice(LINE, ROWS).explain(pd.Series(ROWS[0], times, name="a"))


def values():
    result = Blend(LINE, ROWS).explain(ROWS[0])
    more = [frozenset([1]), slice(1, None), range(10**12), np.longdouble(1), FRAME["flow"]]
    more += [np.zeros(2, "i4,f8"), np.array(["a"], "T"), np.datetime64("2021"), LinearRegression()]
    more += [pd.array([0.5]), pd.Series([0.5]).array, pl.DataFrame(COLUMNS), torch.ones(2)]
    more += [naive := FRAME.tz_localize(None).to_xarray(), naive["flow"]]
    yield "values", replace(result, meta=dict(enumerate(plain_values()[1] + more)))
    state = enum.Enum("State", "OK WORN")
    for name, labels in {
        "flags": [False, True],
        "bytes": [b"a", b"b"],
        "floats": [0.5, 2.0],
    }.items():
        yield (
            f"labels {name}",
            replace(
                result,
                classes=tuple(labels),
                original_label=labels[0],
                label=labels[1],
                target=labels[1],
            ),
        )
    for number, name in enumerate([("a", 1), uuid.UUID(int=7), DAYS[0], state.OK]):
        yield f"name {number}", replace(result, name=name)


def container_of(result):
    try:
        return fingerprint(result.to_input())
    except Exception as error:
        print(f"0.2.0 cannot rebuild a container: {error!r}")
        return None


def write(path):
    scratch = Path(tempfile.mkdtemp(), "results.json")
    with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        corpus = {}
        for group in (explainers, collections, containers, values):
            for name, results in group():
                tscf.save(results, scratch)
                try:
                    results, opened = tscf.load(scratch), True
                except Exception as error:
                    opened = False
                    print(f"0.2.0 cannot load {name}: {error!r}")
                batch = results if isinstance(results, list) else [results]
                survivals = [str(result.noise_survival.get()) for result in batch]
                corpus[name] = {
                    "file": scratch.read_text(),
                    "opened": opened,
                    "is_list": isinstance(results, list),
                    "results": list(map(fingerprint_of_result, batch)),
                    "to_input": list(map(container_of, batch)),
                    "noise_survival": survivals,
                }
        archive.writestr("corpus.json", json.dumps(corpus))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(sys.argv[1])
