"""How many cycles come in a second or a step. Each cycle keeps its shape."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tscf.data.arrays import Floats
from tscf.edits.cycles import Cycles, baseline, continued, lay_out
from tscf.edits.noise import noise_of
from tscf.edits.traits import Comparison, Trait, of_cycles
from tscf.edits.words import Record, Words, from_to, number

PRICE = 1.1


def traits(case: Comparison) -> Iterator[Trait]:
    for cycles in case.rhythms:
        (own, wanted, unwanted), measure = of_cycles(case, cycles, _rate)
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
    """Return the steps between anchors, with a gap that has room for several cycles cut up."""
    gaps = np.diff(cycles.times)
    counts = np.maximum(gaps / cycles.period + 0.25, 1).astype(int)
    return np.repeat(gaps / counts, counts)


def retimed(case: Comparison, series: Floats, cycles: Cycles, anchors: Floats) -> Floats:
    """Return a series with its cycles at other `anchors`, and its baseline and noise in place."""
    length = series.shape[1]
    anchors = continued(anchors, float(np.median(np.diff(anchors))), length)
    # A sharp peak would be dulled between two steps.
    anchors = np.unique(anchors.round()) if cycles.slack.min() < 0.5 else anchors
    staying = case.of(_staying, series, cycles)
    return staying + lay_out(series - staying, cycles, anchors, length)


def _staying(series: Floats, cycles: Cycles) -> Floats:
    return baseline(series, cycles.period) + noise_of(cycles.rest(series))


def _rate(cycles: Cycles) -> float:
    return float(1 / even_gaps(cycles).mean())


def _with_rate(case: Comparison, cycles: Cycles, series: Floats, rates: Floats) -> Floats:
    cycles, length = case.of(cycles.followed_into, series), series.shape[1]
    factor = _rate(cycles) * case.rate / rates[cycles.channels[0]]
    gaps, (first, last) = even_gaps(cycles) * factor, cycles.anchors[[0, -1]]
    if case.is_whole:
        gaps = np.resize(gaps, int(length / gaps.mean()) + 2)
        anchors = first * factor + np.append(0, gaps.cumsum())
        return retimed(
            case, series, cycles, anchors[: max(np.searchsorted(anchors, length) + 1, 2)]
        )
    # The series goes on beyond this part, so the first and the last cycle stay where they are.
    gaps = np.resize(gaps, max(round((last - first) / gaps.mean()), 1))
    return between_ends(case, series, cycles, gaps)


def between_ends(case: Comparison, series: Floats, cycles: Cycles, gaps: Floats) -> Floats:
    """Return a series with `gaps` in these proportions from its first anchor to its last."""
    first, last = cycles.anchors[[0, -1]]
    anchors = first + np.append(0, gaps.cumsum()) * (last - first) / gaps.sum()
    steps = np.arange(series.shape[1])
    inside = np.minimum(steps - first, last - steps) / (0.25 * cycles.period)
    return series + inside.clip(0, 1) * (retimed(case, series, cycles, anchors) - series)
