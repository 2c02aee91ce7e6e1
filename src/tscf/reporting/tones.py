"""Tell whether a change without a name is one tone, which no list of stretches would show."""

import numpy as np

from tscf.data.arrays import Floats

# A change is a tone if this share of its energy lies in this share of the frequencies.
MIN_SHARE, NARROW_BAND = 0.7, 0.02
# With fewer swings than this, it is a level, a drift or a few bumps.
MIN_SWINGS = 6


def tone_of(change: Floats) -> float | None:
    """Return the frequency of one channel's change in cycles a step, or None if it has no one."""
    power = np.abs(np.fft.rfft(change / np.abs(change).max())) ** 2
    peak, reach = int(power.argmax()), int(NARROW_BAND * len(power) / 2) + 1
    is_narrow = power[max(peak - reach, 0) : peak + reach + 1].sum() >= MIN_SHARE * power.sum()
    return peak / len(change) if is_narrow and peak >= max(MIN_SWINGS, 2 * reach) else None
