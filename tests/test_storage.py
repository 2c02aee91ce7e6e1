"""`save`, `load` and `to_dict`."""

import dataclasses
import datetime as dt
import decimal
import json
import os
import pickle
import re
import sys
import uuid
import zlib
from dataclasses import replace
from pathlib import Path
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from made_up import Blend, bumps, every_explainer, forest, pumps
from sklearn.linear_model import LinearRegression

import tscf
from tscf.metrics import evaluate
from tscf.utils.indexes import own_labels

X, y = bumps(channels=2)
NAMED = np.array(["ok", "worn"])[y]
MODEL, TABLE = forest(X, NAMED), pumps(X)
RESULT = Blend(MODEL, X).explain(X[0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


def again(results, path):
    tscf.save(results, path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    return tscf.load(path)


def rewritten(result, path, change):
    """Save a result, and change the content of its file so that the checksum still holds."""
    tscf.save(result, path)
    file = json.loads(path.read_text())
    change(file["content"])
    file["crc32"] = zlib.crc32(json.dumps(file["content"], separators=(",", ":")).encode())
    path.write_text(json.dumps(file))


def assert_identical(one, other):
    """Compare types and values all the way down, and arrays bit for bit."""
    assert type(one) is type(other)
    if isinstance(one, pd.Index):
        pd.testing.assert_index_equal(one, other, exact="equiv")
    elif isinstance(one, pd.DataFrame):
        pd.testing.assert_frame_equal(one, other, check_exact=True)
    elif isinstance(one, pd.Series):
        pd.testing.assert_series_equal(one, other, check_exact=True)
    elif isinstance(one, xr.DataArray | xr.Dataset):
        xr.testing.assert_identical(one, other)
    elif isinstance(one, pl.DataFrame | pa.Table):
        assert one.equals(other) and one.schema == other.schema
    elif isinstance(one, np.ndarray | np.generic) and one.dtype != object:
        assert (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    elif isinstance(one, list | tuple | np.ndarray):
        for pair in zip(one, other, strict=True):
            assert_identical(*pair)
    elif isinstance(one, dict):
        assert_identical(list(one.items()), list(other.items()))
    elif dataclasses.is_dataclass(one):
        for field in dataclasses.fields(one):
            assert_identical(getattr(one, field.name), getattr(other, field.name))
    else:
        assert repr(one) == repr(other)


@every_explainer
def test_results_come_back_as_they_were_and_work_without_the_model(Explainer, path):
    explainer, frozen = Explainer(MODEL, (TABLE, NAMED)), tscf.Constraints(max_change=0)
    with pytest.warns(tscf.NoCounterfactualWarning):
        results = explainer.explain_batch(TABLE[:36], constraints=[None, frozen, None])
    loaded = again(results, path)
    assert_identical(results, loaded)
    assert [str(result) for result in loaded] == [str(result) for result in results]
    tables = [evaluate(batch, (TABLE, NAMED), models=[MODEL]) for batch in (results, loaded)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert tables[1]["noise_survival"].notna().tolist() == [True, False, True]
    assert np.ravel(loaded[0].plot())[0].lines
    for result in results:
        plain = result.to_dict()
        assert json.loads(json.dumps(plain, allow_nan=False)) == plain


def test_one_result_is_one_and_a_list_is_a_list(path):
    assert isinstance(again(RESULT, path), tscf.Explanation) and again([], path) == []
    first, second = again(iter([RESULT, RESULT]), path)
    first.counterfactual[:] = 0
    assert_identical(second, RESULT)


def plain_values():
    days = pd.date_range("2021-10-31", periods=5, freq="h", tz="Europe/Rome", name="t", unit="ns")
    bits = np.array([0x7FF8000000000123, 1, 1 << 63], np.uint64).view(float)
    return days, [
        *(bits, np.array([np.inf, -np.inf], np.float32), np.zeros((0, 3), ">i2"), np.array(True)),
        *(np.array(["a", "bc"]), np.array([1, "a", None], object), np.arange(3).astype("M8[D]")),
        *(np.eye(3, dtype=bool), np.arange(6).reshape(2, 3).T, np.ma.array([1, 2], mask=[0, 1])),
        *(np.float32(0.1), np.float64("nan"), np.uint64(2**63), np.True_, np.str_("a")),
        *(float("nan"), -float("inf"), -0.0, 1.0, 1, True, 2**70, 1j, b"\xff", "\ud800é", None),
        *((1, (2, [3])), {1: {(2, 3): "a"}}, {"shared": 0}, {"float": "nan"}, {1}, range(3)),
        *(decimal.Decimal("1.10"), uuid.UUID(int=7), Path("a/b"), pd.NA, pd.NaT, pd.Interval(0, 1)),
        *(dt.date(2021, 1, 2), dt.time(3, 4), dt.timedelta(-1, 2, 3), dt.datetime(2021, 1, 2, 3)),
        dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Rome")),
        *(days[3] + pd.Timedelta(1), pd.Timestamp("2021-01-02 03:04+05:30"), pd.Timestamp(0)),
        *(pd.Timedelta("3s"), pd.Period("2021Q3"), days, days.tz_convert("UTC"), days - days[0]),
        *(days.astype("timestamp[ns, tz=Europe/Rome][pyarrow]"), pd.RangeIndex(9, 0, -2)),
        *(pd.period_range("2021", periods=2, freq="M"), pd.CategoricalIndex(["b", "a", "b"])),
        *(pd.Index(["a", "b"]), pd.Index(["a"], object), pd.interval_range(0, 2), TABLE.index[:3]),
        pd.Index([dt.date(2021, 1, 2)], "date32[pyarrow]"),
        pd.DataFrame({"a": pd.array([1, None]), "b": ["x", "y"], 3: [0.5, 1]}),
    ]


def test_values_keep_their_types(path):
    days, values = plain_values()
    for value in values:
        assert_identical(again(replace(RESULT, meta={"value": value}), path).meta["value"], value)
    other = days.tz_convert(dateutil.tz.gettz("Europe/Rome"))
    assert list(map(str, again(replace(RESULT, name=other), path).name)) == list(map(str, days))
    json.dumps(replace(RESULT, meta=dict(enumerate(values))).to_dict(), allow_nan=False)


def test_an_object_is_saved_as_text_with_a_warning(path):
    with pytest.warns(UserWarning, match="LinearRegression are no plain data"):
        loaded = again(replace(RESULT, meta={"fit": LinearRegression()}), path)
    assert loaded.meta == {"fit": "LinearRegression()"}


FRAME = TABLE.loc[100]
COLUMNS = {name: FRAME[name].to_numpy() for name in FRAME}
HOLDERS = {
    "float32": X[0].astype(np.float32),
    "list": X[0].tolist(),
    "masked": np.ma.array(X[0], mask=False),
    "frame": FRAME.astype({"flow": "Float64"})[["heat", "flow"]],
    "long": TABLE.loc[[100]],
    "dict": COLUMNS,
    "channels": [FRAME["flow"], FRAME["heat"]],
    "nested": pd.DataFrame({name: [FRAME[name].reset_index(drop=True)] for name in FRAME}),
    "polars": pl.DataFrame(COLUMNS).with_columns(pl.col("flow").cast(pl.Float32)),
    "arrow": pa.table(COLUMNS),
    "data array": xr.DataArray(FRAME.tz_localize(None), dims=("time", "channel"), attrs={"a": 1}),
    "dataset": FRAME.tz_localize(None).to_xarray(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_loaded_result_rebuilds_the_container(holder, path):
    result = Blend(MODEL, X, channel_names=list(FRAME)).explain(HOLDERS[holder])
    assert result.change.any()
    assert_identical(again(result, path).to_input(), result.to_input())


def test_a_tensor_comes_back(path):
    torch = pytest.importorskip("torch")
    result = Blend(MODEL, X).explain(torch.tensor(X[0], dtype=torch.float32))
    torch.testing.assert_close(again(result, path).to_input(), result.to_input(), rtol=0, atol=0)


def test_without_the_containers_library_the_answer_is_an_array(path, monkeypatch):
    result = Blend(MODEL, X, channel_names=list(FRAME)).explain(HOLDERS["dataset"])
    tscf.save(result, path)
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert_identical(tscf.load(path).to_input(), result.counterfactual)


def test_to_dict_is_plain():
    rows = X[:, 0]
    x = pd.Series(rows[0], FRAME.index, name="a")
    explainer = tscf.Splice(LinearRegression().fit(rows, rows[:, 3]), rows)
    result = explainer.explain(x, output_range=(-np.inf, 0.5))
    plain = result.to_dict()
    assert (
        plain["format_version"] == 1 and plain["counterfactual"] == result.counterfactual.tolist()
    )
    assert (plain["target"], plain["confidence"]) == (["-Infinity", 0.5], None)
    assert plain["times"][1] == "2024-03-01T01:00:00+01:00" and plain["words"] == str(result)
    assert plain["pieces"][0]["row"] == plain["donors"][0]["row"] == result.pieces[0].row


def test_a_failed_write_leaves_the_old_file_whole(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    tscf.save(RESULT, path)
    with pytest.raises(TypeError, match="Explanation"):
        tscf.save([RESULT, "other"], path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        tscf.save([], path)
    assert list(path.parent.iterdir()) == [path]
    assert_identical(tscf.load(path), RESULT)


def test_damaged_newer_and_foreign_files_say_so(path):
    tscf.save(RESULT, path)
    good = path.read_bytes()
    for place in range(0, len(good) - 1, 23):
        if re.search(rb"\.\d{14,}$", good[:place]):
            continue  # A float's last digit may change without changing its value.
        for data in (good[:place], good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :]):
            path.write_bytes(data)
            with pytest.raises(ValueError, match="damaged"):
                tscf.load(path)
    for change, said in (({"format_version": 3}, "newer"), ({"format": 0}, "not written by")):
        path.write_text(json.dumps(json.loads(good) | change))
        with pytest.raises(ValueError, match=said):
            tscf.load(path)
    path.write_text(json.dumps(json.loads(good), indent=2))
    assert_identical(tscf.load(path), RESULT)


@pytest.mark.parametrize(
    "node",
    [
        {"eval": ["1"]},
        {"array": ["O", [1], "AAAAAAAAAAA="]},
        {"table": ["os", [], []]},
        {"shared": -999},
    ],
)
def test_only_the_known_tags_are_built(node, path):
    rewritten(RESULT, path, lambda content: content["results"].update(name=node))
    with pytest.raises(ValueError, match=r"damaged(?!.*checksum)"):
        tscf.load(path)


HUGE = {"range": [0, 10**15, 1]}


@pytest.mark.parametrize(
    "node",
    [
        {"array": ["<f8", [10**15], ""]},
        {"array": ["<f8", [10**15, 0], ""]},
        {"objects": [[1], HUGE]},
        {"masked": [HUGE, False]},
        {"extension": [HUGE, "Int64"]},
        {"set": [{"shared": -1}]},
        {"number": ["V1", 10**15]},
        {"series": [{"number": ["<f8", 1.0]}, {"range_index": [0, 10**15, 1, None]}, None]},
    ],
)
def test_a_small_file_that_declares_a_huge_value_is_refused(node, path):
    def change(content):
        content["results"]["meta"] = node
        for _ in range(60):  # Each of these holds the one before it twice.
            content["shared"].append({"tuple": [{"shared": len(content["shared"]) - 1}] * 2})

    rewritten(RESULT, path, change)
    with pytest.raises(
        ValueError, match=r"far more data than it holds|no type of number|cannot reshape"
    ):
        tscf.load(path)


def test_fields_of_a_later_release_are_passed_over(path):
    def change(content):
        result, later = content["results"], {"later": {"unknown tag": [1]}}
        tables = [record for table in content["tables"].values() for record in table]
        for record in (content, content["tables"], result, *result["donors"], *tables):
            record |= later

    result = tscf.Splice(MODEL, (TABLE, NAMED)).explain(FRAME)
    rewritten(result, path, change)
    assert_identical(tscf.load(path), result)


def test_every_field_is_saved_under_its_name(path):
    tscf.save(RESULT, path)
    fields = {*vars(RESULT), *RESULT.question._fields, *RESULT.findings._fields}
    assert fields - set(json.loads(path.read_text())["content"]["results"]) == {
        "question",
        "findings",
    }


@pytest.mark.parametrize(
    "kind", [None, object, "category", pd.ArrowDtype(pa.dictionary("int8", "string"))]
)
def test_an_index_is_kept_without_the_labels_of_other_rows(kind, path):
    ids = pd.Index([f"id{number:02}" for number in range(20)], kind)
    for index in (ids[7:8], pd.MultiIndex.from_product([ids, range(2)])[14:16]):
        assert again(replace(RESULT, name=index), path).name.tolist() == index.tolist()
        for content in (path.read_bytes(), pickle.dumps(own_labels(index))):
            assert set(re.findall(rb"id\d\d", content)) == {b"id07"}


def test_a_donor_keeps_only_what_the_answer_follows():
    rules = tscf.Constraints(frozen_channels=[0], window=(1, 11))
    for Explainer in (tscf.Splice, tscf.PrototypeMIQP):
        result = Explainer(forest(X * [[0], [1]], y), X).explain(X[0], constraints=rules)
        content = pickle.dumps(result)
        kept = np.reshape([value.tobytes() in content for value in X[1:].ravel()], X[1:].shape)
        assert kept.any() and not kept[:, 0].any()
        assert kept.sum() <= len(result.donors) * np.count_nonzero(result.change)


def test_what_results_have_in_common_is_written_once(path):
    sizes = []
    for count in (1, 11):
        tscf.save(Blend(MODEL, (TABLE, NAMED)).explain_batch([FRAME] * count), path)
        sizes.append(len(json.loads(path.read_text())["content"]["shared"]))
    assert sizes[0] == sizes[1]


def test_a_file_of_format_1_opens():
    """Never write that file anew: it stands for those that users have kept."""
    pump, forecast, failed, holder = tscf.load(Path(__file__).parent / "format_1/first.json")
    assert (pump.name, pump.id_name, pump.label, pump.method) == (100, "pump", "worn", "Splice")
    assert pump.axes.times[1] == pd.Timestamp("2024-03-01 01:00", tz="Europe/Rome")
    np.testing.assert_allclose(pump.original, TABLE.loc[100], rtol=1e-12)
    assert_identical(pump.to_input().to_numpy(), pump.counterfactual)
    assert list(pump.to_input().index) == list(TABLE.index[:12]) and "follows pump" in str(pump)
    assert forecast.target == (None, [0.5, np.inf]) and forecast.output_names == ("a", "b")
    assert forecast.status == "optimal" and forecast.plot()[-1].get_ylabel() == "prediction"
    assert evaluate([pump, failed], TABLE)["noise_survival"].fillna(-1).tolist() == [1, -1]
    for kept, value in zip(holder.meta["values"], plain_values()[1], strict=True):
        if not isinstance(value, pd.Index | pd.DataFrame | pd.Timedelta | pd.Timestamp):
            assert_identical(kept, value)
        else:  # Their default units and text types differ between releases of pandas.
            assert str(np.array(kept, object).tolist()) == str(np.array(value, object).tolist())
    assert [type(kept) for kept in holder.meta["holders"]] == list(map(type, HOLDERS.values()))


def test_a_file_of_format_2_opens(path):
    """Never write that file anew. It fails if a field is renamed or changes its meaning."""
    kept = Path(__file__).with_name("format_2.json")
    pump, forecast, level = results = tscf.load(kept)
    table = pumps(bumps(20, channels=2, length=6)[0]).loc[[100]]
    assert list(pump.to_input().index) == list(table.index) and pump.id_name == "pump"
    np.testing.assert_allclose(pump.original, table, rtol=1e-12)
    assert (
        f"follows pump {100 + pump.pieces[0].row}" in str(pump)
        and len(np.ravel(pump.plot())[0].lines) == 3
    )
    assert forecast.to_input().dtypes.to_dict() == {f"t{step}": "float32" for step in range(6)}
    assert "noon goes from" in str(forecast) and "from 0.5 to 1.5" in str(level)
    tscf.save(results, path)
    before, after = (json.loads(file.read_text())["content"] for file in (kept, path))
    assert set(before["results"][0]) <= set(after["results"][0])
    for name, records in before["tables"].items():
        assert set(records[0]) <= set(after["tables"][name][0])
