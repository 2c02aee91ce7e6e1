"""Cut one channel into segments at the changepoints of its matrix profile.

Within a pattern, the next window's nearest neighbour is the next after this window's. Where that
breaks, there may be a changepoint; those with the largest jump in mean and spread are taken. This
is NNSegment, from Sivill and Flach, "LIMESegment", AISTATS 2022.
"""

import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tscf.data.arrays import Floats, Ints
from tscf.models.batching import chunks

# stumpy compiles for about 25 s in every process, which shorter series do not repay.
STUMPY_MIN_LENGTH = 100_000
MIN_WINDOW = 3
# Correlations are worked out in blocks this many times smaller than a model call, to fit the cache.
CACHE_FRIENDLY = 16


def segment_edges(series: Floats, n_segments: int, window: int) -> Ints:
    """Return ``0``, at most `n_segments` changepoints, and the length, in order."""
    length, half = len(series), max(window // 2, 1)
    equal = equal_edges(length, n_segments + 1)
    if window < MIN_WINDOW or length < 2 * window or np.ptp(series) == 0:
        return equal
    candidates = np.flatnonzero(np.diff(nearest_windows(series, window)) != 1) + 1
    candidates = candidates[candidates >= half]
    sides = sliding_window_view(series, half)
    before, after = sides[candidates - half], sides[candidates]
    spreads = before.std(axis=1), after.std(axis=1)
    jump = np.abs(after.mean(axis=1) - before.mean(axis=1)) * np.abs(spreads[1] - spreads[0])
    scores = jump / ((spreads[0] + spreads[1]) / 2 + 1e-12 * np.ptp(series))
    chosen: list[int] = []
    for candidate in candidates[np.argsort(-scores, kind="stable")].tolist():
        if all(abs(candidate - other) >= half for other in chosen):
            chosen.append(candidate)
        if len(chosen) == n_segments:
            break
    return np.array([0, *sorted(chosen), length]) if chosen else equal


def equal_edges(length: int, count: int) -> Ints:
    """Return the edges of at most `count` segments of about equal length."""
    return np.unique(np.linspace(0, length, count + 1).round().astype(np.int64))


def nearest_windows(series: Floats, window: int) -> Ints:
    """Return the matrix profile's index: each z-normalised window's nearest other window."""
    series = (series - series.mean()) / np.ptp(series)
    if len(series) >= STUMPY_MIN_LENGTH:
        import stumpy

        with warnings.catch_warnings(action="ignore"):  # It warns of near-identical windows.
            return stumpy.stump(series, window)[:, 1].astype(np.int64)
    windows = sliding_window_view(series, window)
    flat = np.ptp(windows, axis=1) == 0
    centred = (windows - windows.mean(axis=1, keepdims=True)) * ~flat[:, None]
    units = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-300)
    nearest, exclusion = np.empty(len(units), dtype=np.int64), -(-window // 4)
    for rows in chunks(len(units), CACHE_FRIENDLY * len(units)):
        correlations = units[rows] @ units.T
        # As in stumpy, two constant windows match fully, and one constant window matches by half.
        correlations[flat[rows]] = 0.5 + 0.5 * flat
        correlations[:, flat] = 0.5 + 0.5 * flat[rows, None]
        own = np.arange(rows.start, rows.stop)[:, None]
        trivial = np.clip(own + np.arange(-exclusion, exclusion + 1), 0, len(units) - 1)
        np.put_along_axis(correlations, trivial, -np.inf, axis=1)
        nearest[rows] = correlations.argmax(axis=1)
    return nearest


def number_segments(edges_by_channel: list[Ints]) -> Ints:
    """Return a ``(C, T)`` array of segment numbers that run on from channel to channel."""
    lengths = np.concatenate([np.diff(edges) for edges in edges_by_channel])
    return np.repeat(np.arange(len(lengths)), lengths).reshape(len(edges_by_channel), -1)
