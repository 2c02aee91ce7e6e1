"""Measure explanations, one row each."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from tscf.data.arrays import Floats
from tscf.data.changes import stretches
from tscf.data.labels import matching_labels
from tscf.data.reference import read_reference
from tscf.dtw import dtw_distance
from tscf.explanation import Explanation

__all__ = ["evaluate"]

N_SEGMENTS = 10
N_NEIGHBOURS = 20
# DTW is left out beyond this many cells times channels, about ten seconds for one series.
MAX_DTW_WORK = 10**10

_CHANGE_COLUMNS = (
    *("l1", "l2", "linf", "dtw"),
    *("points_changed", "channels_changed", "segments_changed", "roughness"),
)


def evaluate(explanations: Explanation | Iterable[Explanation], data: Any = None) -> pd.DataFrame:
    """Return a table with one row for each explanation.

    Parameters
    ----------
    explanations : Explanation or iterable of them
    data : X or (X, y), optional
        Reference series laid out as the explainer's were, for plausibility.

    Returns
    -------
    pandas.DataFrame
        For a search that failed, every measure of the change is missing, not small.

        ======================= ==================================================================
        valid, status           As in the explanation; also `original_label` and `target`
        l1, l2, linf            Norms of the change
        dtw                     `tscf.dtw.dtw_distance` to the original: a sum of squares
        points_changed          The share of points that changed
        channels_changed        The share of channels
        segments_changed        The share of segments, where each channel has ten of equal length
        stretches               The number of unbroken changed stretches
        roughness               The total variation of the change
        target_distance         Euclidean, to the nearest series whose y is the target. Needs y
        outlier_score           The local outlier factor among those series or, without y, among
                                all. About 1 is typical, and more is odd
        confidence              The target's probability
        seconds                 The time taken
        ======================= ==================================================================
    """
    results = [explanations] if isinstance(explanations, Explanation) else list(explanations)
    for result in results:
        if not isinstance(result, Explanation):
            raise TypeError(
                f"explanations must hold Explanation objects; got {type(result).__name__}."
            )
    question = ("valid", "status", "original_label", "target")
    table = pd.DataFrame({name: [getattr(result, name) for result in results] for name in question})
    columns = [*_CHANGE_COLUMNS, "stretches"]
    measures = [_measure_change(r) if r.valid else [np.nan] * len(columns) for r in results]
    table[columns] = np.reshape(measures, (len(results), len(columns)))
    table[["target_distance", "outlier_score"]] = _plausibility(results, data)
    table["confidence"] = [result.confidence for result in results]
    table["seconds"] = [result.seconds for result in results]
    return table


def _measure_change(result: Explanation) -> list[float]:
    change = result.change
    changed, length = change != 0, change.shape[1]
    starts = np.unique(np.arange(N_SEGMENTS) * length // N_SEGMENTS)
    pair = result.axes.to_grid(result.counterfactual), result.axes.to_grid(result.original)
    return [
        np.abs(change).sum(),
        np.sqrt((change**2).sum()),
        np.abs(change).max(),
        dtw_distance(*pair) if change.size * length <= MAX_DTW_WORK else np.nan,
        changed.mean(),
        changed.any(axis=1).mean(),
        np.logical_or.reduceat(changed, starts, axis=1).mean(),
        np.abs(np.diff(change)).sum(),
        sum(len(stretches(row)) for row in changed),
    ]


def _plausibility(results: list[Explanation], data: Any) -> Floats:
    from sklearn.neighbors import LocalOutlierFactor

    scores = np.full((len(results), 2), np.nan)
    if data is None or not results:
        return scores
    axes = results[0].axes
    layout = read_reference(data, axes.channels_last)
    series, y = layout.series, layout.y
    for axis, have, wanted in (
        (1, layout.axes.channels, axes.channels),
        (2, layout.axes.times, axes.times),
    ):
        if set(have) == set(wanted) and len(set(have)) == len(have):
            series = series.take(pd.Index(have).get_indexer(wanted), axis=axis)
    if any(result.axes.grid != series.shape[1:] for result in results):
        raise ValueError(
            f"data has (channels, length) {series.shape[1:]}, but the explanations have "
            f"{sorted({result.axes.grid for result in results})}."
        )
    # Distances are taken about the mean and in one unit, which keeps their precision at any scale.
    centre, unit = series.mean(axis=0), series.std(axis=0).max() or 1.0
    flat = ((series - centre) / unit).reshape(len(series), -1)
    groups: dict[Any, list[int]] = {}
    for row, result in enumerate(results):
        if result.valid:
            groups.setdefault(None if y is None else result.target, []).append(row)
    for target, rows in groups.items():
        peers = (
            flat if y is None else flat[np.isin(y, matching_labels(target, np.unique(y).tolist()))]
        )
        found = np.array([results[row].axes.to_grid(results[row].counterfactual) for row in rows])
        found = ((found - centre) / unit).reshape(len(rows), -1)
        if len(peers) == 1:
            scores[rows, 0] = unit * np.linalg.norm(found - peers, axis=1)
        elif len(peers):
            model = LocalOutlierFactor(min(N_NEIGHBOURS, len(peers) - 1), novelty=True).fit(peers)
            nearest = model.kneighbors(found, 1, return_distance=False)[:, 0]
            scores[rows, 0] = unit * np.linalg.norm(found - peers[nearest], axis=1)
            scores[rows, 1] = -model.score_samples(found)
    scores[:, 0] = np.nan if y is None else scores[:, 0]
    return scores
