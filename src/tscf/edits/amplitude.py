"""The size of a channel's swings: its standard deviation about its straight line."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tscf.data.arrays import Floats
from tscf.edits.cycles import line
from tscf.edits.noise import noise_of
from tscf.edits.traits import Comparison, Trait
from tscf.edits.words import Record, Words

PRICE = 1.0


def traits(case: Comparison) -> Iterator[Trait]:
    if case.x.shape[1] >= 4:
        values = case.measured(_size)
        yield Trait(
            "amplitude", values, _size, partial(_with_size, case), 0.002 * case.scale, is_size=True
        )


def say(edit: Record, words: Words) -> str:
    return words.moves("the amplitude (standard deviation)")


def _size(series: Floats) -> Floats:
    return (series - line(series)).std(axis=-1)


def _with_size(case: Comparison, series: Floats, sizes: Floats) -> Floats:
    """Scale the swings and leave the noise, unless the noise is most of what there is."""
    swings, noise = series - line(series), case.of(noise_of, series)
    is_signal = noise.std(axis=1) < 0.7 * np.minimum(sizes, swings.std(axis=1))
    noise = (noise - line(noise)) * is_signal[:, None]
    signal = swings - noise
    power, shared = (signal**2).mean(axis=1) + 1e-300, (signal * noise).mean(axis=1)
    gains = (np.sqrt(shared**2 + power * (sizes**2 - noise.var(axis=1))) - shared) / power
    # What rounding leaves in a straight channel is not to be blown up.
    return series + (gains.clip(max=1e3) - 1)[:, None] * signal
