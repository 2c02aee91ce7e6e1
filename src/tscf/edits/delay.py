"""How late a series is, in seconds or steps.

Where the target's series are aligned in time, lateness is measured against their mean, for each
channel and for all together. Where they are not, it is measured for one channel against the
channels that it goes with most closely. Both are the peak of a cross-correlation.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import fft

from tscf.data.arrays import Bools, Floats, Ints
from tscf.edits.cycles import line
from tscf.edits.noise import noise_of
from tscf.edits.stretch import replaced
from tscf.edits.traits import Comparison, Examples, Trait
from tscf.edits.words import Record, Words

PRICE = 1.1
# The longest delay as a share of the series, and the fewest steps in which to look for one.
LONGEST, MIN_LENGTH = 0.25, 12
# Two channels go together if their mean correlation reaches this at some lag.
TOGETHER = 0.3
# Partners are chosen from this many series. The cost grows with the square of the channels.
N_PAIRED, MAX_CHANNELS = 8, 32


def traits(case: Comparison) -> Iterator[Trait]:
    n_channels, length = case.x.shape
    if length < MIN_LENGTH:
        return
    aligned = case.is_aligned
    if aligned.any():
        yield _trait(case, "whole", np.ones(n_channels, bool))
    if n_channels > 1 and aligned.any():
        yield _trait(case, "each", aligned)
    if 1 < n_channels <= MAX_CHANNELS and not aligned.all():
        has_partner = case.wanted.get(_partners)[0][0] != np.arange(n_channels)
        # Of two channels, either could be the late one, so the first sets the time.
        has_partner[0] &= not (n_channels == 2 and case.free[1])
        yield _trait(case, "pair", has_partner & ~aligned)


def say(edit: Record, words: Words) -> str:
    shift = edit["after"] - edit["before"]
    what = words.channels.removeprefix(" in ") or "the series"
    against = " against the other channels" * (len(edit["channels"]) < len(words.axes.channels))
    way = "later" if shift > 0 else "earlier"
    return f"move {what} {words.times(abs(shift))} {way}{against}{words.when}"


def _trait(case: Comparison, way: str, channels: Bools) -> Trait:
    def measure(series: Floats) -> Floats:
        return _lags(Examples(series[None]), case.wanted, way)[0] / case.rate

    own = measure(case.x)
    wanted, unwanted = (
        e.get(_lags, case.wanted, way) / case.rate for e in (case.wanted, case.unwanted)
    )
    with_delay = partial(_with_delay, own, case.rate, way != "pair" and not case.is_recording)
    return Trait(
        "delay",
        (own, wanted, unwanted),
        measure,
        with_delay,
        0.6 / case.rate,
        channels=np.flatnonzero(channels).tolist(),
        grouping="together" if way == "whole" else "alone",
    )


def _with_delay(
    own: Floats, rate: float, is_one_shape: bool, series: Floats, delays: Floats
) -> Floats:
    shifts, moved, length = (
        np.round((delays - own) * rate).astype(int),
        series.copy(),
        series.shape[1],
    )
    for shift in set(shifts.clip(-length // 3, length // 3).tolist()) - {0}:
        rows, size = shifts.clip(-length // 3, length // 3) == shift, abs(shift)
        # The steps that come in at one end are taken from elsewhere in the series.
        rolled = series[rows][:, (np.arange(length) - shift).clip(0, length - 1)]
        start, stop = (0, size) if shift > 0 else (length - size, length)
        if is_one_shape:  # Any other stretch may hold the shape again, so the end goes on as noise.
            noise = noise_of(series[rows])
            rolled[:, start:stop] += noise[:, start:stop] - noise[:, [0 if shift > 0 else -1]]
        moved[rows] = (
            rolled
            if is_one_shape
            else replaced(rolled, start, stop, max(min(2 * size, length // 6), 2))[0]
        )
    return moved


def _spectra(examples: Examples) -> Floats:
    swings = examples.series - line(examples.series)
    swings /= np.linalg.norm(swings, axis=2, keepdims=True) + 1e-300
    return np.asarray(fft.rfft(swings, 2 * fft.next_fast_len(swings.shape[2], real=True)))


def _correlations(products: Floats, length: int) -> Floats:
    """Return correlations from the products of spectra, at each lag from the earliest on."""
    reach = int(LONGEST * length)
    return np.asarray(fft.irfft(products)[..., np.arange(-reach, reach + 1)])


def _partners(wanted: Examples) -> tuple[Ints, Floats, Ints]:
    """Return two partners of each channel, the sign of their likeness, and its lag, as (2, C).

    A channel with one partner has it twice, and one with none has itself.
    """
    spectra, length = wanted.get(_spectra)[:N_PAIRED], wanted.series.shape[2]
    found = []
    for channel in range(spectra.shape[1]):
        likeness = _correlations((spectra[:, [channel]] * spectra.conj()).mean(axis=0), length)
        places, sizes = np.abs(likeness).argmax(axis=1), np.abs(likeness).max(axis=1)
        best = [c for c in np.argsort(-sizes) if c != channel and sizes[c] >= TOGETHER]
        pair = np.resize(best[:2] or [channel], 2)
        found.append(
            (pair, np.sign(likeness[pair, places[pair]]), places[pair] - likeness.shape[1] // 2)
        )
    partners, signs, lags = (np.array(each).T for each in zip(*found))
    return partners, signs, lags


def _lags(examples: Examples, wanted: Examples, way: str) -> Floats:
    """Return the ``(n, C)`` steps by which each channel of each series is late."""
    spectra, length = examples.get(_spectra), examples.series.shape[2]
    if way == "pair":
        partners, signs, usual = wanted.get(_partners)
        products = signs[..., None] * spectra[:, None] * spectra[:, partners].conj()
    else:
        products, usual = spectra * wanted.get(_spectra).mean(axis=0).conj(), np.zeros((1, 1), int)
        products = (products.sum(axis=1, keepdims=True) if way == "whole" else products)[:, None]
    likeness = _correlations(products, length)
    lags = np.arange(likeness.shape[3]) - likeness.shape[3] // 2
    # A series with cycles matches at many lags, of which the nearest is meant.
    late = lags[(likeness * (1 - np.abs(lags - usual[..., None]) / length)).argmax(axis=3)] - usual
    # A channel that is on time with either partner is not the late one.
    least = np.take_along_axis(late, np.abs(late).argmin(axis=1, keepdims=True), axis=1)[:, 0]
    return np.broadcast_to(least + usual[0], spectra.shape[:2]).astype(float)
