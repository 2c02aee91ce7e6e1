"""The mean of a channel."""

from collections.abc import Iterator

from tscf.data.arrays import Floats
from tscf.edits.traits import Comparison, Trait
from tscf.edits.words import Record, Words

PRICE = 1.0


def traits(case: Comparison) -> Iterator[Trait]:
    yield Trait("level", case.measured(_mean), _mean, _with_mean, 0.002 * case.scale)


def say(edit: Record, words: Words) -> str:
    return words.moves("the level")


def _mean(series: Floats) -> Floats:
    return series.mean(axis=-1)


def _with_mean(series: Floats, means: Floats) -> Floats:
    return series + (means - _mean(series))[:, None]
