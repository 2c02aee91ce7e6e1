"""How many cycles come in a second or a step. Each cycle keeps its shape."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d, median_filter

from tscf.data.arrays import Floats
from tscf.edits.cycles import Cycles, baseline, continued, lay_out
from tscf.edits.noise import noise_of
from tscf.edits.traits import Comparison, Trait, of_cycles
from tscf.edits.words import Record, Words, from_to, number

PRICE = 1.1
# A steady tone, such as a hum, is this many times as large as the frequencies round it.
TONE = 6.0


def traits(case: Comparison) -> Iterator[Trait]:
    for cycles in case.rhythms:
        (own, wanted, unwanted), measure = of_cycles(case, cycles, pace_of)
        yield Trait(
            "rate",
            (own * case.rate, wanted * case.rate, unwanted * case.rate),
            lambda series, measure=measure: measure(series) * case.rate,  # type: ignore[misc]
            partial(_with_rate, case, cycles),
            0.005 * own * case.rate,
            is_size=True,
            channels=cycles.channels,
            grouping="together",
        )


def say(edit: Record, words: Words) -> str:
    before, after = edit["before"], edit["after"]
    lead = f"{'raise' if after > before else 'slow'} the rate{words.where}"
    if not words.rate or max(before, after) < 0.05:
        return f"{lead} from a cycle every {words.times(1 / before)} to {words.times(1 / after)}"
    hertz = f"from {number(before)} to {number(after)} Hz"
    if max(before, after) > 5:
        return f"{lead} {hertz}"
    return f"{lead} {from_to(60 * before, 60 * after)} a minute ({hertz.removeprefix('from ')})"


def even_gaps(cycles: Cycles) -> Floats:
    """Return the steps between anchors, with one that a steady rhythm skipped cut up."""
    gaps = np.diff(cycles.times)
    is_steady = np.median(np.abs(gaps / cycles.period - 1)) < 0.06
    counts = np.maximum(is_steady * (gaps / cycles.period + 0.25), 1).astype(int)
    return np.repeat(gaps / counts, counts)


def pace_of(cycles: Cycles) -> float:
    """Return the cycles in a step."""
    return float(1 / even_gaps(cycles).mean())


def with_gaps(case: Comparison, series: Floats, cycles: Cycles, gaps: Floats) -> Floats:
    """Return a series whose cycles take these `gaps` in turn. Its baseline and noise stay."""
    length, (first, last), period = series.shape[1], cycles.anchors[[0, -1]], float(gaps.mean())
    if case.is_whole:
        anchors = np.append(
            first * period * pace_of(cycles), np.resize(gaps, int(length / period) + 2)
        ).cumsum()
        anchors, shares = anchors[: np.searchsorted(anchors, length) + 1], np.ones(length)
    else:  # The series goes on beyond this part, so its first and last cycles stay in place.
        ends = np.append(0, np.resize(gaps, max(round((last - first) / period), 1))).cumsum()
        anchors, steps = first + ends * (last - first) / ends[-1], np.arange(length)
        shares = (np.minimum(steps - first, last - steps) * 4 / cycles.period).clip(0, 1)
    anchors = continued(anchors, period, length)
    # A sharp peak would be dulled between two steps.
    anchors = np.unique(anchors.round()) if cycles.is_sharp else anchors
    swings = series - case.of(_staying, series, cycles)
    return series + shares * (lay_out(swings, cycles, anchors, length) - swings)


def _with_rate(case: Comparison, cycles: Cycles, series: Floats, rates: Floats) -> Floats:
    cycles = case.of(cycles.followed_into, series)
    factor = pace_of(cycles) * case.rate / rates[cycles.channels[0]]
    return with_gaps(case, series, cycles, even_gaps(cycles) * factor)


def _staying(series: Floats, cycles: Cycles) -> Floats:
    """Return what does not keep time with the cycles: the baseline, steady tones and noise."""
    rest = cycles.rest(series)
    spectrum = fft.rfft(rest)
    is_peak = np.abs(spectrum) > TONE * median_filter(np.abs(spectrum), (1, 25))
    tones = fft.irfft(spectrum * maximum_filter1d(is_peak, 7), rest.shape[1])
    return baseline(series, cycles.period) + tones + noise_of(rest - tones)
