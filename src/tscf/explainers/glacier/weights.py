"""Step weights from importance: 0 on the stretches that may change freely, and 1 elsewhere.

Local importance is LIMESegment (Sivill and Flach, AISTATS 2022): swap random segments of one
series for a background, and fit the score to which were kept, by weighted ridge regression. Global
importance is how far the model's output moves when an interval is shuffled between series.
"""

import itertools
from collections.abc import Callable

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.glacier.segments import equal_edges, number_segments
from tscf.models.batching import chunks

# The paper's settings: the share of segments that is freed, and the global intervals a channel.
FREED_SHARE, N_INTERVALS = 0.25, 10
# A longer window tells frequencies apart better, and times worse.
MIN_STFT_WINDOW, MAX_STFT_WINDOW = 4, 40
# More samples rank the intervals more surely, and cost model rows.
MAX_PERMUTED_SERIES, MAX_PERMUTED_ROWS = 100, 20_000

Scorer = Callable[[Floats], Floats]


def local_importance(
    segment_of: Ints,
    x: Floats,
    prototypes: Floats,
    score: Scorer,
    n_perturbations: int,
    rng: np.random.Generator,
) -> Floats:
    """Return how much each segment of `x` adds to `score`, by segment-LIME.

    Segments are swapped for the STFT background, which shows what `x` has that holds it in its
    class, and for the first prototype, which shows what it lacks.
    """
    from sklearn.linear_model import Ridge

    backgrounds = [np.array([stft_background(row) for row in x]), *prototypes[:1]]
    count = segment_of.max() + 1
    n_samples = n_perturbations // len(backgrounds)
    kept = rng.random((n_samples, count)) < 0.5
    scores = np.zeros(n_samples)
    for background, rows in itertools.product(backgrounds, chunks(n_samples, x.size)):
        scores[rows] += score(np.where(kept[rows][:, segment_of], x, background))
    distance = np.sqrt((~kept).sum(axis=1))
    closeness = np.exp(-np.abs(distance - distance.mean()) / (distance.std() or 1.0))
    return Ridge().fit(kept, scores, sample_weight=closeness).coef_


def global_importance(
    reference: Floats, outputs: Scorer, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return each point's interval, and how far shuffling it moves the model's `outputs`."""
    n_channels, length = reference.shape[1:]
    interval_of = number_segments([equal_edges(length, N_INTERVALS)] * n_channels)
    count = interval_of.max() + 1
    # The cost is bounded in values as well as in rows, for many long channels.
    n_rows = min(MAX_PERMUTED_ROWS, 10_000 * MAX_PERMUTED_ROWS // reference[0].size)
    rows = rng.permutation(len(reference))[: min(max(n_rows // count, 8), MAX_PERMUTED_SERIES)]
    sample = reference[rows]
    donors, baseline = np.roll(sample, 1, axis=0), outputs(sample)
    moves = [
        np.abs(baseline - outputs(np.where(interval_of == interval, donors, sample))).mean()
        for interval in range(count)
    ]
    return interval_of, np.array(moves)


def free_top_quarter(segment_of: Ints, importance: Floats) -> Floats:
    """Return step weights that are zero on the most important quarter of the segments."""
    freed = np.argsort(-importance, kind="stable")[: int(np.ceil(FREED_SHARE * len(importance)))]
    return np.where(np.isin(segment_of, freed), 0.0, 1.0)


def stft_background(series: Floats) -> Floats:
    """Return the series' steadiest frequency, which stands in for a segment that is taken out."""
    from scipy.signal import ShortTimeFFT
    from scipy.signal.windows import hann

    window = min(MAX_STFT_WINDOW, len(series))
    if window < MIN_STFT_WINDOW:
        return np.full(len(series), series.mean())
    transform = ShortTimeFFT(hann(window, sym=False), hop=window // 2, fs=1.0)
    spectrum = transform.stft(series, padding="even")
    size = np.abs(spectrum)
    steadiness = size.mean(axis=1) / (size.std(axis=1) + 1e-9 * size.max() + 1e-300)
    spectrum[np.arange(len(spectrum)) != steadiness.argmax()] = 0
    return transform.istft(spectrum, k1=len(series))
