"""The spectrum, the median cycle and long series, in matplotlib and in the report alike."""

import re
from xml.etree import ElementTree

import matplotlib.colors
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Blend, altered, answered

import tscf
from tscf.metrics import rank_changes
from tscf.plotting import plot_change_map
from tscf.reporting import scene, svg

RATE = 250
SECONDS = np.arange(2500) / RATE
NOISE = np.random.default_rng(0).normal(0, 0.01, (2, 2500))
HUM = 0.04 * np.sin(2 * np.pi * 50 * SECONDS)


def beats(t_wave=0.3, period=0.8):
    lag = (SECONDS + 0.1) % period - 0.3
    return np.exp(-((lag / 0.015) ** 2)) + t_wave * np.exp(-(((lag - 0.25) / 0.05) ** 2)) + NOISE


def edit(kind, channels, before, after, start=0, stop=2500, **more):
    traits = {"before": before, "after": after, "by_channel": [[before, after]] * len(channels)}
    return {"kind": kind, "channels": channels, "start": start, "stop": stop} | traits | more


BAND = edit("band", [1], 0.04, 0.0, band=(49.8, 50.2))
HUMMING = answered(beats() + np.outer([0, 1], HUM), beats(), edits=(BAND,), sampling_rate=RATE)
CYCLE = edit("cycle", [0, 1], 0.3, 0.1, part=(0.15, 0.35), n_cycles=12, period=0.8)
CYCLE |= {"lobes": [(0.15, 0.35, 1)], "anchor": "peak", "anchor_step": 0}
FLATTENED = answered(beats(), beats(0.1), edits=(CYCLE,), sampling_rate=RATE)


def curves(ax):
    """Return the places along the axis, the answer and the original."""
    return ax.lines[-1].get_xdata(), ax.lines[-2].get_ydata(), ax.lines[-1].get_ydata()


def shaded(ax, label):
    places = next(c for c in ax.collections if c.get_label() == label).get_paths()[0].vertices
    return places[:, 0].min(), places[:, 0].max()


def pixels(ax, colour):
    """Return the share of an Axes that has a colour."""
    ax.figure.canvas.draw()
    image, (left, bottom, right, top) = np.array(ax.figure.canvas.buffer_rgba()), ax.bbox.extents
    inside = image[::-1][int(bottom) : int(top), int(left) : int(right), :3] / 255
    return (np.abs(inside - matplotlib.colors.to_rgb(colour)).max(axis=2) < 0.15).mean()


def test_edits_are_said_in_a_few_lines_and_survive_a_file(tmp_path):
    result = altered(FLATTENED, original_confidence=0.03, confidence=0.95, is_graded=True)
    lines = str(result).splitlines()
    assert lines[1::2] == ["One edit is enough:", "The probability of 1 goes from 0.03 to 0.95."]
    assert len(lines) == 4 and lines[2].startswith("  in all 12 cycles, from 0.15 to 0.35 s after")
    short = altered(result, edits=(BAND, CYCLE), robustness=0.2, required_robustness=0.6)
    assert "Two edits are enough:" in str(short) and "0.4 short of the 0.6" in str(short)
    assert "The best attempt makes one edit:" in str(altered(result, status="not_found"))
    tscf.save(short, tmp_path / "edits.json")
    loaded = tscf.load(tmp_path / "edits.json")
    assert (str(loaded), loaded.edits, loaded.sampling_rate) == (str(short), short.edits, RATE)
    tscf.report(loaded, tmp_path / "edits.html")
    page = (tmp_path / "edits.html").read_text()
    assert "<td>band 49.8 to 50.2 Hz</td>" in page and "<td>from 0.3 to 0.1</td>" in page


def test_a_tone_without_a_name_is_said_by_its_frequency():
    words = str(answered(beats()[:1], beats()[:1] + HUM, sampling_rate=RATE))
    assert "mostly at 50 Hz" in words and words.count(" over ") == 1
    assert "mostly at" not in str(answered(beats(), beats() + NOISE[::-1]))


def test_a_band_is_seen_in_the_spectrum_at_its_own_amplitude():
    ax = HUMMING.plot()
    hertz, after, before = curves(ax)
    assert ax.get_xlabel() == "frequency (Hz)" and ax.get_ylabel().startswith("channel 1")
    assert hertz[(before - after).argmax()] == pytest.approx(50, abs=0.2) and hertz[-1] == RATE / 2
    assert (before - after).max() == pytest.approx(0.04, rel=0.15)
    assert shaded(ax, "edited band") == pytest.approx((49.8, 50.2), abs=0.3)


def test_a_part_of_every_cycle_is_seen_in_the_median_cycle():
    panels = FLATTENED.plot()
    lags, after, before = curves(panels[-1])
    assert len(panels) == 2 and panels[-1].get_xlabel() == "time after the peak (s)"
    assert lags[before.argmax()] == 0 and np.ptp(lags) == pytest.approx(0.8, abs=0.01)
    assert lags[(before - after).argmax()] == pytest.approx(0.25, abs=0.02)
    assert (before - after).max() == pytest.approx(0.2, abs=0.01)
    assert shaded(panels[0], "edited part") == pytest.approx((0.15, 0.35), abs=0.01)


@pytest.mark.parametrize(
    "change, said",
    [
        (HUM, "frequency (cycles per step)"),
        (beats(0.1) - beats(), "time after the peak (steps)"),
        (0.2, "step"),
        (SECONDS / 50, "step"),
        (NOISE[::-1], "step"),
        (HUM * (SECONDS < 2), "step"),
    ],
    ids=["tone", "every cycle", "level", "trend", "noise", "burst"],
)
def test_a_change_without_a_name_gets_the_view_that_shows_it(change, said):
    assert np.ravel(answered(beats(), beats() + change).plot())[1].get_xlabel() == said


def test_each_edit_has_its_own_view_and_any_view_can_be_asked_for():
    level = edit("level", [0], 0.0, 0.5)
    answer = beats() + np.array([[0.5], [0]])
    result = answered(HUMMING.original, answer, edits=(BAND, level), sampling_rate=RATE)
    shown = [(ax.get_ylabel()[:9], ax.get_xlabel()) for ax in result.plot()]
    assert shown == [("channel 1", "frequency (Hz)"), ("channel 0", "time (s)")]
    for view, said in (("series", "time (s)"), ("spectrum", "Hz"), ("cycle", "peak (s)")):
        assert said in result.plot(view=view)[-1].get_xlabel()
        assert said in result.plot(plt.subplots()[1], view=view).get_xlabel()
    with pytest.raises(ValueError, match="view must be"):
        result.plot(view="waterfall")
    with pytest.raises(ValueError, match="no cycles"):
        answered(NOISE, NOISE + 1).plot(view="cycle")


@pytest.mark.parametrize("gap, said, top", [("4ms", "Hz", 125), ("h", "cycles per day", 12)])
def test_an_even_time_index_gives_the_frequencies_their_unit(gap, said, top):
    x = pd.Series(beats()[0], pd.date_range("2024", periods=2500, freq=gap, tz="Europe/Rome"))
    ax = Blend(lambda batch: batch[:, 1] > 0.03, beats()).check(x, x + HUM).plot(view="spectrum")
    assert ax.get_xlabel() == f"frequency ({said})" and curves(ax)[0][-1] == pytest.approx(top)


def test_a_daily_cycle_is_drawn_by_the_clock():
    hours = pd.date_range("2024-01-01 05:00", periods=168, freq="h")
    x = pd.Series(np.exp(-(((hours.hour - 18) / 3) ** 2)) + NOISE[0, :168], hours)
    explainer = Blend(lambda batch: batch[:, 1] > 0.03, beats()[:, :168])
    ax = explainer.check(x, x + 0.2 * (hours.hour == 12)).plot(view="cycle")
    places, after, before = curves(ax)
    clocks = dict(zip(ax.get_xticks(), (text.get_text() for text in ax.get_xticklabels())))
    first = int(clocks[0][:2])
    assert [(first + places[line.argmax()]) % 24 for line in (before, after - before)] == [18, 12]


def test_events_at_other_times_in_each_series_are_one_stretch():
    rng, x = np.random.default_rng(0), NOISE[:1]
    events = [(SECONDS + rng.random()) % rng.uniform(0.7, 1) < 0.03 for _ in range(10)]
    table = rank_changes([answered(x, x + marked) for marked in events])
    assert len(table) == 1 and table["last"][0] - table["first"][0] > 1500


def test_adjust_names_a_hum_in_words_picture_and_table():
    def model(batch):
        return 1 / (1 + np.exp(5 - np.abs(np.fft.rfft(batch)[:, 500]) / 5))

    rng = np.random.default_rng(0)
    X = np.array([np.roll(beats()[0] + HUM * (n % 2), rng.integers(2500)) for n in range(20)])
    X += rng.normal(0, 0.01, X.shape)
    results = tscf.Adjust(model, X, sampling_rate=RATE).explain_batch(X[1:6:2])
    assert "50 Hz" in str(results[0]) and results[0].plot().get_xlabel() == "frequency (Hz)"
    assert rank_changes(results)[["edit", "share", "up"]].values.tolist() == [["band 50 Hz", 1, 0]]


def test_beats_at_another_rate_are_not_drawn_among_the_old_ones():
    slower = edit("rate", [0], 1.25, 1.0)
    result = answered(beats()[:1], beats(period=1)[:1], edits=(slower,), sampling_rate=RATE)
    before, after = result.plot()
    assert not pixels(before, scene.COUNTERFACTUAL) and pixels(after, scene.COUNTERFACTUAL)
    np.testing.assert_array_equal(curves(after)[1], result.counterfactual[0])
    assert before.get_ylim() == after.get_ylim()
    lags, answer, original = curves(result.plot(view="cycle"))
    assert np.ptp(lags[np.isfinite(answer)]) == pytest.approx(1, abs=0.01)
    assert np.ptp(lags[np.isfinite(original)]) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("length", [2000, 100_000])
def test_a_long_series_is_no_black_block_and_its_change_gets_a_close_up(length):
    x = np.random.default_rng(0).normal(size=(1, length))
    answer, start = x.copy(), 3 * length // 4
    answer[0, start : start + 30] *= 0.1
    whole, close_up = answered(x, answer).plot()
    assert whole.get_xlim() == pytest.approx((0, length), abs=length / 200)
    assert pixels(whole, scene.ORIGINAL) < 0.05 and pixels(whole, scene.COUNTERFACTUAL) > 0
    steps, after, before = curves(close_up)
    steps = steps.astype(int)
    assert steps[0] <= start and start + 29 <= steps[-1] and len(steps) < 300
    np.testing.assert_array_equal([after, before], [answer[0, steps], x[0, steps]])


def test_a_busy_channel_is_no_black_block_beside_a_smooth_one():
    x = np.array([SECONDS, NOISE[0]])
    _, busy, close_up = answered(x, x + np.array([[5], [0.001]])).plot(view="series")
    assert pixels(busy, scene.ORIGINAL) < 0.05 and close_up.get_ylabel() == "channel 1\nclose-up"


def test_the_original_never_hides_the_answer():
    x = np.sin(np.arange(300.0))[None]
    ax = answered(x, 0.98 * x).plot(view="series")
    assert pixels(ax, scene.COUNTERFACTUAL) > pixels(ax, scene.ORIGINAL)


@pytest.mark.parametrize(
    "result", [HUMMING, FLATTENED, answered(NOISE, 2 * NOISE)], ids=["band", "cycle", "long"]
)
def test_the_report_draws_the_same_panels(result):
    drawn = re.findall("<svg.*?</svg>", svg.picture(result))
    for ax, text in zip(np.ravel(result.plot()), drawn, strict=True):
        panel = ElementTree.fromstring(text)
        name = ax.get_ylabel().replace("\n", ", ") + " (log scale)" * (ax.get_yscale() == "log")
        assert {name, ax.get_xlabel()} - {""} <= {*panel.itertext()}
        colours = [path.get("stroke") for path in panel.iter("path")]
        assert colours.index(scene.ORIGINAL) < colours.index(scene.COUNTERFACTUAL)


def test_a_tick_of_the_report_stands_at_its_frequency():
    panel = ElementTree.fromstring(re.search("<svg.*?</svg>", svg.picture(HUMMING))[0])
    ticks = {text.text: float(text.get("x", 0)) for text in panel.iter("text")}
    band = next(rect for rect in panel.iter("rect") if rect.get("fill") == scene.COUNTERFACTUAL)
    middle = float(band.get("x")) + float(band.get("width")) / 2
    assert middle == pytest.approx((ticks["40"] + ticks["60"]) / 2, abs=1.5)


def test_a_change_that_swings_does_not_fade_from_the_map():
    change = np.zeros((2, 2500))
    change[0, 500:600], change[1, 100:200] = 1, 0.2
    swings = [answered(beats(), beats() + change * np.array([[way], [1]])) for way in (1, -1)]
    swings[1] = altered(swings[1], scale=swings[0].scale)
    net, grey = (mesh.get_array() for mesh in plot_change_map(swings).collections)
    assert np.flatnonzero(net[2]).tolist() == [*range(100, 200)] and np.allclose(net[1], 0)
    assert np.argwhere(~grey.mask).tolist() == [[1, step] for step in range(500, 600)]


def test_a_batch_reports_named_edits_as_such_and_no_stretches_for_them():
    other = altered(HUMMING, edits=(BAND | {"band": (59.8, 60.2)},))
    near = altered(HUMMING, edits=(BAND | {"band": (49.9, 50.3), "by_channel": [[0.07, 0.0]]},))
    answer = beats()
    answer[0, 100:140] += 1
    piece = edit("stretch", [0], 0.0, 1.0, 100, 140, row=None, source_start=0)
    both = answered(HUMMING.original, answer, edits=(BAND, piece), sampling_rate=RATE)
    results = [HUMMING, near, both, other]
    table = rank_changes(results)
    assert table[["channel", "first", "last", "share", "up"]].values.tolist() == [
        [1, 0, 2499, 0.75, 0],
        [1, 0, 2499, 0.25, 0],
        [0, 100, 139, 0.25, 1],
    ]
    assert [name.split()[0] for name in table["edit"]] == ["band", "band", "stretch"]
    assert table["before"][0] == pytest.approx(0.05) and table["channel_share"][0] == 1
    ax = plot_change_map(results)
    labels = [f"channel 1: {name} ({share:.0%})" for name, share in table[["edit", "share"]].values]
    assert [t.get_text() for t in ax.get_yticklabels()] == [*labels[:2], "channel 0: stretches"]
    rows = ax.collections[0].get_array()
    assert (rows[1] == -0.75).all() and np.flatnonzero(rows[3]).tolist() == [*range(100, 140)]


@settings(max_examples=40)
@given(st.data())
def test_any_result_can_be_drawn_in_the_report(data):
    """Lengths on both sides of each limit, with gaps, flat channels and changes of one point."""
    length = data.draw(st.sampled_from([1, 2, 5, 17, 199, 200, 599, 600, 601, 3001]))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    shapes = [np.zeros(length), np.sin(np.arange(length) / 3), rng.normal(size=length)]
    size = data.draw(st.sampled_from([1e-9, 1, 1e12]))
    x, change = (
        size * np.array([shapes[data.draw(st.integers(0, 2))] for _ in "ab"]) for _ in "xc"
    )
    start, stop = sorted(data.draw(st.integers(0, length)) for _ in "ab")
    change[:, :start], change[0, -1] = 0, size
    result = answered(x, x + change)
    missing = np.zeros(x.shape, dtype=bool)
    missing[data.draw(st.integers(0, 1)), start // 2 : stop // 2] = True
    edits = data.draw(st.sampled_from([(), (BAND,), (CYCLE, edit("rate", [0, 1], 1.0, 2.0))]))
    result = altered(result, missing=missing, edits=edits, sampling_rate=RATE)
    drawn = svg.picture(result)
    assert "<path" in drawn and not re.search(r"\b(nan|inf)\b", drawn + str(result))
