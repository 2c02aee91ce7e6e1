"""The standard deviation of what is left of a channel once its signal is taken out.

Signal is what stands out in a short-time spectrum: a beat at some times, or a tone at some
frequencies. Noise is the floor under it, so this needs no model of the signal.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import uniform_filter

from tscf.data.arrays import Floats
from tscf.edits.traits import Comparison, Trait, quantiles
from tscf.edits.words import Record, Words

PRICE = 1.0
# The steps in one frame of the spectrum. Longer frames suit tones, and shorter ones spikes.
FRAME, MIN_LENGTH = 32, 16
# Up to this many times the floor, all power is noise. Less leaves blips, and more dulls the signal.
HEADROOM = 2.5


def traits(case: Comparison) -> Iterator[Trait]:
    if case.x.shape[1] < MIN_LENGTH:
        return
    fresh = case.rng.standard_normal(case.x.shape)

    def with_noise(series: Floats, sizes: Floats) -> Floats:
        noise, present = case.of(noise_of, series), case.of(size_of_noise, series)
        less = (1 - sizes / (present + 1e-300)).clip(min=0)[:, None] * noise
        # Scaling the noise up would bring out the traces of signal that are in it.
        return series - less + np.sqrt((sizes**2 - present**2).clip(min=0))[:, None] * fresh

    values = case.measured(size_of_noise)
    yield Trait("noise", values, size_of_noise, with_noise, 0.002 * case.scale, is_size=True)


def say(edit: Record, words: Words) -> str:
    return words.moves("the noise")


def size_of_noise(series: Floats) -> Floats:
    """Return the standard deviation of each channel's noise."""
    return np.sqrt(_floor(series, np.abs(_spectra(series)[0]) ** 2))


def noise_of(series: Floats) -> Floats:
    """Return the noise in each channel of a ``(C, T)`` series; zero if it is too short to tell."""
    if (length := series.shape[1]) < MIN_LENGTH:
        return np.zeros(series.shape)
    spectra, window = _spectra(series)
    power, hop = np.abs(spectra) ** 2, len(window) // 4
    local = np.abs(uniform_filter(power, (1, 3, 3))) + 1e-300
    gains = np.minimum(HEADROOM * _floor(series, power)[:, None, None], local) / local
    frames = fft.irfft(spectra * gains**1.5, len(window)) * window / 4
    quarters = frames.reshape(len(series), -1, 4, hop)
    added = sum(np.roll(quarters[:, :, part], part, axis=1) for part in range(4))
    return np.reshape(added * len(window), (len(series), -1))[:, len(window) :][:, :length]


def _spectra(series: Floats) -> tuple[Floats, Floats]:
    """Return the spectra of frames that overlap by three quarters, and their window."""
    size = min(FRAME, series.shape[-1] // 16 * 8)
    window = np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2
    window /= np.linalg.norm(window)
    centred = series - series.mean(axis=-1, keepdims=True)
    padded = np.pad(centred, [(0, 0)] * (series.ndim - 1) + [(size, 2 * size)], mode="reflect")
    frames = sliding_window_view(padded, size, axis=-1)[..., :: size // 4, :]
    return fft.rfft(frames * window), window


def _floor(series: Floats, power: Floats) -> Floats:
    # The median over time passes over events, and the quantile over frequencies over tones.
    steady = quantiles(np.moveaxis(power[..., 3:-5, 1:-1], -2, 0), 0.5)[0] / np.log(2)
    # Where spikes are in every frame, the steps between them show the noise better.
    typical_step = quantiles(np.moveaxis(np.abs(np.diff(series)), -1, 0), 0.5)[0]
    floor = quantiles(np.moveaxis(steady, -1, 0), 0.45)[0]
    return np.where(typical_step > 0, np.minimum(floor, 1.2 * typical_step**2), floor)
