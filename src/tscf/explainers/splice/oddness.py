"""Make it cheap to change x where it is unlike any real series.

A detector's score can often be mended anywhere, by making an innocent stretch more average. To put
the change on the spike, shift or stuck stretch instead, a point's squared change is priced at

    1 / (1 + (z / ODD) ** POWER)

where z is how many standard deviations its level, or its log roughness, lies from the data's there.
"""

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from tscf.data.arrays import Floats

# A lower ODD finds fainter anomalies, but bends the cost of ordinary series too.
ODD, POWER = 2.5, 14
# The least deviation, so that a point where all series agree is not odd for a trifle: of the level
# in channel spreads, and of the log roughness.
LEVEL_FLOOR, ROUGHNESS_FLOOR = 0.1, 0.3
# The steps over which roughness is averaged, and oddness spread so that a taper is cheap too.
ROUGHNESS_STEPS, ODD_STEPS = 3, 5


def prices(x: Floats, real: Floats, scale: Floats) -> Floats:
    """Return the price of a squared change at each point of x, given some `real` series."""
    levels = np.concatenate([x[None], real]) / scale
    steps = np.abs(np.diff(levels, prepend=levels[..., :1]))
    roughness = np.log(
        np.abs(uniform_filter1d(steps, ROUGHNESS_STEPS))
        + 0.01 * steps.mean(axis=(0, 2))[:, None]
        + 1e-300
    )
    z = np.maximum(_deviation(levels, LEVEL_FLOOR), _deviation(roughness, ROUGHNESS_FLOOR))
    return 1 / (1 + np.minimum(maximum_filter1d(z, ODD_STEPS) / ODD, 4) ** POWER) / scale**2


def _deviation(values: Floats, floor: float) -> Floats:
    return np.abs(values[0] - values[1:].mean(axis=0)) / (values[1:].std(axis=0) + floor)
