"""The slope of a channel's straight line, in its units for each second or step."""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats
from tscf.edits.cycles import slope
from tscf.edits.traits import Comparison, Trait
from tscf.edits.words import UNITS, Record, Words

PRICE = 1.0


def traits(case: Comparison) -> Iterator[Trait]:
    if (length := case.x.shape[1]) < 3:
        return

    def measure(series: Floats) -> Floats:
        return slope(series) * case.rate

    def with_slope(series: Floats, slopes: Floats) -> Floats:
        return series + (slopes / case.rate - slope(series))[:, None] * (
            np.arange(length) - (length - 1) / 2
        )

    own, wanted, unwanted = (slopes * case.rate for slopes in case.measured(slope))
    resolution = 0.005 * case.scale * case.rate / length
    yield Trait("trend", (own, wanted, unwanted), measure, with_slope, resolution)


def say(edit: Record, words: Words) -> str:
    if not words.rate:
        return words.moves("the trend", " a step")
    seconds = (edit["stop"] - edit["start"]) / words.rate
    name, size = next(((n, s) for n, s, least in UNITS if seconds >= least), ("s", 1))
    unit = {"days": " a day", "h": " an hour", "min": " a minute", "s": " a second"}[name]
    return words.moves("the trend", unit, size)
