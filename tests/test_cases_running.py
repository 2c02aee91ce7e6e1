"""A result holds nothing private, and running leaves the model and the terminal as they were."""

import base64
import decimal
import json
import pickle
import re
import signal
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from ways_out import long_table, noise, sigmoid

import tscf
from tscf import Constraints, Glacier, PrototypeMIQP, Splice

pytestmark = pytest.mark.filterwarnings("ignore::tscf.NoCounterfactualWarning")

Y = np.arange(40) % 2
SERIES = 0.3 * noise(40, 2, 10)
SERIES[:, 0] += Y[:, None]
IDS = [f"PATIENT{number:03}" for number in range(40)]
X = noise(40, 6)


def by_mean(table):
    """A model of a long table, which reads its first channel."""
    return sigmoid(8 * table["hr"].to_numpy().reshape(-1, 10).mean(axis=1) - 4)


@pytest.fixture(params=["file", "pickle"])
def kept(request, tmp_path):
    """A function that keeps a result, and returns every byte that a reader could get from it."""

    def in_a_file(result):
        tscf.save(result, tmp_path / "result.json")
        text = (tmp_path / "result.json").read_bytes()
        encoded = re.findall(rb'"([A-Za-z0-9+/]{10,}={0,2})"', text)
        decoded = [base64.b64decode(part) for part in encoded if len(part) % 4 == 0]
        return b"".join([text, *decoded, pickle.dumps(tscf.load(tmp_path / "result.json"))])

    return in_a_file if request.param == "file" else pickle.dumps


def holds_text(content, text):
    return text.encode() in content or text.encode("utf-32-le") in content


def holds_values(content, values):
    """Tell whether most values are there; a few may be, as the ends of a channel's range."""
    return np.mean([value.tobytes() in content for value in values.ravel()]) > 0.5


@pytest.mark.parametrize("index", ["text", "objects", "categories"])
def test_only_the_ids_of_x_and_of_what_it_follows_are_kept(index, kept):
    ids = pd.Index(IDS, dtype={"text": None, "objects": object, "categories": "category"}[index])
    table = long_table(SERIES, ["hr", "bp"], ids)
    result = Splice(by_mean, table).explain(table.loc[[IDS[7]]])
    content = kept(result)
    found = {row for row, name in enumerate(IDS) if holds_text(content, name)}
    assert 7 in found and found <= {7, *result.meta["prototypes"]}


@pytest.mark.parametrize("container", ["long", "wide", "frames"])
def test_no_unrelated_series_is_kept(container, kept):
    model = LogisticRegression().fit(SERIES[:, 0], Y)
    if container == "long":
        data = long_table(SERIES[:, :1], ["hr"])
        x = data.loc[[6]]
    elif container == "wide":
        data = pd.DataFrame(SERIES[:, 0])
        x = data.loc[6]
    else:
        data = [pd.DataFrame({"hr": series[0]}) for series in SERIES]
        x = data[6]
    result = Splice(model, data).explain(x)
    content = kept(result)
    found = {row for row in range(40) if holds_values(content, SERIES[row, 0])}
    assert 6 in found and found <= {6, *result.meta["prototypes"]}


def test_only_the_channels_that_an_answer_follows_are_kept(kept):
    table = long_table(SERIES, ["hr", "bp"])
    frozen = Constraints(frozen_channels=["bp"])
    result = Splice(by_mean, table).explain(table.loc[[6]], constraints=frozen)
    content = kept(result)
    assert result.valid
    assert [row for row in range(40) if holds_values(content, SERIES[row, 1])] == [6]


@pytest.mark.parametrize("container", ["wide", "long", "polars"])
def test_a_column_that_the_model_never_saw_is_not_kept(container, kept):
    if container == "long":
        data = long_table(SERIES, ["hr", "bp"])
        model, x = by_mean, data.loc[[6]]
    else:
        data = pd.DataFrame(SERIES[:, 0]).add_prefix("t")
        model, x = LogisticRegression().fit(data, Y), data[6:7]
    x = x.assign(remark="in confidence")
    if container == "polars":
        x = pytest.importorskip("polars").from_pandas(x)
    result = Splice(model, data).explain(x)
    assert not holds_text(kept(result), "in confidence")
    assert set(result.to_input()["remark"]) == {"in confidence"}


@pytest.mark.parametrize("kind", ["decimal", "dictionary", "list"])
def test_a_result_with_an_arrow_column_loads(kind, tmp_path):
    pa = pytest.importorskip("pyarrow")
    value, arrow_type = {
        "decimal": (decimal.Decimal("2.25"), pa.decimal128(6, 2)),
        "dictionary": ("ward 3", pa.dictionary(pa.int8(), pa.string())),
        "list": ([1, 2], pa.list_(pa.int64())),
    }[kind]
    table = long_table(SERIES, ["hr", "bp"])
    x = table.loc[[0]].assign(extra=pd.array([value] * 10, pd.ArrowDtype(arrow_type)))
    result = Splice(by_mean, table).explain(x)
    tscf.save(result, tmp_path / "result.json")
    loaded = tscf.load(tmp_path / "result.json")
    assert str(loaded) == str(result)
    assert loaded.to_input()[["hr", "bp"]].equals(result.to_input()[["hr", "bp"]])


# No machine has this much memory, so an attempt to fill it fails at once.
HUGE_INDEX = {"range_index": [0, 10**16, 1, None]}
ONE_NUMBER = {"number": ["<f8", 1.0]}


@pytest.mark.parametrize(
    "node",
    [
        {"series": [ONE_NUMBER, HUGE_INDEX, None]},
        {"frame": [ONE_NUMBER, HUGE_INDEX, {"range_index": [0, 1, 1, None]}]},
        {"masked": [HUGE_INDEX, False]},
    ],
    ids=lambda node: next(iter(node)),
)
def test_a_small_file_that_declares_a_huge_array_is_refused(node, tmp_path):
    file = json.loads(Path(__file__).with_name("format_1").joinpath("first.json").read_text())
    file["content"]["results"][0]["counterfactual"] = node
    file["crc32"] = zlib.crc32(json.dumps(file["content"], separators=(",", ":")).encode())
    (tmp_path / "huge.json").write_text(json.dumps(file))
    with pytest.raises(ValueError) as refusal:
        tscf.load(tmp_path / "huge.json")
    assert "checksum" not in str(refusal.value)


@pytest.mark.parametrize("wrapper", [None, SystemError, RuntimeError])
def test_ctrl_c_stops_a_batch(wrapper, request):
    # A shell's background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    calls_left = np.inf

    def model(batch):
        nonlocal calls_left
        calls_left -= 1
        if calls_left == 0:
            # Compiled code, Numba's included, turns an interrupt into an error of its own.
            try:
                signal.raise_signal(signal.SIGINT)
                raise KeyboardInterrupt  # Only the main thread gets the signal's own.
            except KeyboardInterrupt as interrupt:
                if wrapper is None:
                    raise
                raise wrapper("returned a result with an exception set") from interrupt
        return sigmoid(batch.sum(axis=1))

    explainer = Splice(model, X)
    calls_left = 4
    with pytest.raises(KeyboardInterrupt):
        explainer.explain_batch(X[:6])
    assert explainer.explain(X[0]).valid


@pytest.mark.parametrize("short_row", [0, 2])
def test_a_series_that_ends_before_the_window_fails_alone(short_row):
    def model(table):
        return sigmoid(4 * table["level"].groupby(level=0).last().to_numpy())

    lengths = [6, 7, 8, 6]
    lengths[short_row] = 2
    frames = {
        row: pd.DataFrame({"level": (-1) ** row + 0.1 * noise(n, seed=row)}, np.arange(n) / 2)
        for row, n in enumerate(lengths)
    }
    table = pd.concat(frames)
    results = Splice(model, table).explain_batch(table, constraints=Constraints(window=(1.2, None)))
    assert [result.valid for result in results] == [row != short_row for row in range(4)]
    assert "window" in results[short_row].meta["reason"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_a_network_prepared_for_quantisation_is_left_as_it_was(Explainer):
    torch = pytest.importorskip("torch")
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.manual_seed(0)
    network = quantization.QuantWrapper(torch.nn.Sequential(torch.nn.Linear(6, 2, bias=False)))
    network.qconfig = quantization.get_default_qat_qconfig()
    network = quantization.prepare_qat(network)
    network(torch.tensor(X[:10]).float())
    before = {name: value.clone() for name, value in network.state_dict().items()}
    assert Explainer(network, X).explain(X[0]).valid
    after = network.state_dict()
    assert [name for name in before if not torch.equal(before[name], after[name])] == []


def test_gradients_stay_exact_under_torchs_fp32_precision(request):
    torch = pytest.importorskip("torch", minversion="2.9")
    gradients = []

    class Watched(torch.nn.Module):
        def forward(self, batch):
            score = batch.sum(dim=1)
            if score.requires_grad:
                score.register_hook(gradients.append)
            return torch.stack([-score, score], dim=1)

    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    assert Glacier(Watched(), X).explain(X[0]).valid
    assert gradients and conv.fp32_precision == "ieee"


@pytest.mark.parametrize("place", ["class", "channel", "id", "time", "id name"])
@pytest.mark.parametrize("escape", ["\x1b[2J", "\x9b2J\r\x07"], ids=["escape", "others"])
def test_control_characters_in_a_label_are_shown_as_text(place, escape):
    def mark(label, at):
        return f"{label}{escape}mark" if place == at else label

    table = long_table(
        SERIES[:, :1],
        [mark("hr", "channel")],
        [mark(name, "id") for name in IDS],
        [mark(letter, "time") for letter in "abcdefghij"],
        (mark("patient", "id name"), "time"),
    )
    model = LogisticRegression().fit(SERIES[:, 0], np.array([mark("ill", "class"), "well"])[Y])
    explainer = PrototypeMIQP(model, table)
    result = explainer.explain(table[:10])
    shown = f"{result}\n{result!r}"
    assert "mark" in shown
    assert not set(shown) & set("\x1b\x9b\r\x07")
    assert not set(explainer.reading) & set("\x1b\x9b\r\x07")
