"""How to probe a model that gives no gradient: how far, and along which directions.

A model fitted to the reference data responds mostly within their span. With the centred data
``Z = U @ diag(s) @ V``, the rows of ``V`` are worth probing, and best of all is the slope of a
linear fit to the measure ``m`` of each series: ``(m @ U * s / (s**2 + ridge)) @ V``.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.models.evaluator import Evaluator
from tscf.models.model import Model

# The most reference series and components. More are slower, and rarely needed.
MAX_SAMPLE, MAX_COMPONENTS = 200, 64
# No ridge recovers a linear model exactly, and some suits any other. In mean squared lengths.
RIDGES = np.array([[0.0], [0.3]])
# Probe lengths in standard deviations. The long one passes over small steps, as ROCKET has.
PROBE_WIDTHS = (0.01, 0.3)
# A model is smooth if, on this share of the lines tried, it bends by less than this share of its
# rise. A looser test sends a forest down a descent that stalls.
MIN_STRAIGHT, MAX_BEND, N_LINES = 0.6, 0.15, 8


class ProbeBasis:
    """The principal components of some `rows` of the reference series, in units of `scale`."""

    def __init__(self, series: Floats, rows: Ints, scale: Floats) -> None:
        self._rows = slice(None, None, -(-len(rows) // MAX_SAMPLE))
        sample = series[rows[self._rows]] / scale
        centred = (sample - sample.mean(axis=0)).reshape(len(sample), -1)
        # scikit-learn's PCA takes several times as long where there are more points than series.
        variances, mixes = np.linalg.eigh(centred @ centred.T)
        kept = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1]
        self._lengths, self._mixes = np.sqrt(variances[kept]), mixes[:, kept]
        self._components = (self._mixes / self._lengths).T @ centred
        self._ridges = RIDGES * variances.mean()
        self._raw_fit = np.zeros((0, *centred.shape))
        if np.ptp(scale):  # A model of the raw values responds within their span, which differs.
            units = np.repeat(scale / scale.max(), series.shape[2])
            raw = centred * units
            self._raw_fit = (np.linalg.pinv(raw @ raw.T, hermitian=True) @ raw * units)[None]

    def directions(self, measures: Floats) -> Floats:
        """Return the slopes fitted to each series' measure, and then the components."""
        gains = self._lengths / (self._lengths**2 + self._ridges)
        measures = measures[self._rows].clip(-1e6, 1e6)
        slopes = (measures @ self._mixes * gains) @ self._components
        return np.concatenate([slopes, measures @ self._raw_fit, self._components[:MAX_COMPONENTS]])


def probe_width(model: Model, scale: Floats) -> float | None:
    """Return a length over which the scores are nearly straight; None if they move in steps."""
    if model.compiled is not None:
        return None if model.compiled.coefficients is None else PROBE_WIDTHS[0]
    if not model.is_graded:
        return None
    exact = Evaluator(model).gradient(model.probes[-1], lambda outputs: outputs[:, 0])
    if exact is not None and exact[1].any():
        return PROBE_WIDTHS[0]
    # The last probes lie between reference series, where scores rarely saturate.
    starts = model.probes[len(model.probes) // 2 :][:N_LINES]
    steps = (np.roll(starts, 1, axis=0) - starts) / scale
    steps[~steps.any(axis=(1, 2))] = 1.0
    steps *= scale / np.sqrt((steps**2).sum(axis=(1, 2), keepdims=True))
    for width in PROBE_WIDTHS:
        scores = model.scores(np.concatenate([starts + k * width * steps for k in range(3)]))
        if model.saturates:
            scores = np.diff(np.log(np.maximum(scores, 1e-300)))
        first, middle, last = scores.reshape(3, len(starts), -1)
        rise, bend = (np.abs(v).sum(axis=1) for v in (last - first, last - 2 * middle + first))
        is_flat_end = model.saturates & (np.abs(first).max(axis=1) > 25)
        straight = (bend < MAX_BEND * rise)[~is_flat_end]
        if straight.any() and straight.mean() >= MIN_STRAIGHT:
            return width
    return None
