"""Whatever holds the data, a result keeps only x and what its answer follows."""

import base64
import gc
import json
import pickle
import re
import types

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from made_up import bumps, forest
from test_format_1 import loaded

import tscf

X, y = bumps(24, channels=2, length=8)
IDS = [f"PATIENT{row:02}" for row in range(24)]
MODEL = forest(X, y)
# Each patient is recorded in a year of their own.
TIMES = [pd.date_range(str(2000 + row), periods=8, freq="h", name="time") for row in range(24)]
FRAMES = [pd.DataFrame(x.T, times, ["hr", "bp"]) for x, times in zip(X, TIMES)]
LONG = pd.concat(FRAMES, keys=IDS, names=["patient"])
WIDE = pd.DataFrame(X.reshape(24, -1), IDS, [f"{c}_t{t}" for c in ("hr", "bp") for t in range(8)])
CUBE = xr.DataArray(X, {"patient": IDS, "channel": ["hr", "bp"]}, ("patient", "channel", "time"))
COLLECTIONS = {
    "array": X,
    "long": LONG,
    "long by category": LONG.set_axis(LONG.index.set_levels(pd.CategoricalIndex(IDS), level=0)),
    "wide": WIDE,
    "wide by category": WIDE.set_axis(pd.CategoricalIndex(IDS)),
    "wide by two keys": WIDE.set_axis(pd.MultiIndex.from_arrays([IDS, y])),
    "polars": pl.from_pandas(WIDE),
    "frames": FRAMES,
    "dict": dict(zip(IDS, FRAMES)),
    "nested": pd.DataFrame({c: [frame[c] for frame in FRAMES] for c in ("hr", "bp")}, IDS),
    "data array": CUBE.assign_coords(ward=("patient", IDS)),
    "dataset": CUBE.to_dataset("channel"),
}


def saved(result, folder):
    """Return the bytes of a result's file, with its arrays decoded."""
    tscf.save(result, folder / "kept.json")
    text = (folder / "kept.json").read_bytes()
    arrays = [node["array"][2] for node in json.loads(text)["content"]["shared"] if "array" in node]
    return b"".join([text, *map(base64.b64decode, arrays)])


def alive(result):
    """Return the bytes of every array that a result keeps in memory, those under a view too."""
    found, waiting, seen = [], [result], {}
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        seen[id(item)] = item
        if isinstance(item, np.ndarray):
            found.append(item.tobytes())
            waiting.append(item.base)
        waiting += gc.get_referents(item)
    return b"".join(found)


def rows_in(content):
    """Return the rows whose id is there, and for each row the count of its values that are."""
    ids = re.findall(r"PATIENT(\d\d)", content.replace(b"\0", b"").decode("latin1"))
    counts = np.reshape([value.tobytes() in content for value in X.ravel()], (24, -1)).sum(axis=1)
    return set(map(int, ids)), counts


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("name", COLLECTIONS)
def test_no_other_row_is_in_a_file_a_pickle_or_memory(name, tmp_path):
    data = COLLECTIONS[name]
    explainer = tscf.Splice(MODEL, (data, y), channels_last=False, max_model_rows=150)
    result = explainer.explain_batch(data)[5]
    expected = np.bincount([5], [X[5].size], 24)
    for piece in result.pieces:
        expected[piece.row] += piece.stop - piece.start
    allowed = {5, *(piece.row for piece in result.pieces)}
    for content in (saved(result, tmp_path), pickle.dumps(result), alive(result)):
        ids, counts = rows_in(content)
        assert ids <= allowed and counts[5] == X[5].size and (counts <= expected).all()
    content = saved(result, tmp_path) + pickle.dumps(result)
    assert {row for row, times in enumerate(TIMES) if times.asi8[3].tobytes() in content} <= allowed


def test_saving_a_file_of_format_1_again_drops_what_it_should_not_hold(tmp_path):
    (result,) = loaded("x note text", tmp_path)
    assert "fine" in (tmp_path / "results.json").read_text() and "note" in result.to_input()
    assert b"fine" not in saved(result, tmp_path) + pickle.dumps(result)
