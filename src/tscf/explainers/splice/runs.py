"""Undo needless runs of change, where rounding or a bound has broken the pieces up.

Each run is undone alone, and the firmest of those series is kept for as long as it meets the goal.
"""

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.changes import number_stretches
from tscf.explainers.splice.candidates import Scorer

# Undoing runs one at a time takes their number squared in rows, so more than this are left.
MAX_RUNS = 24


def undo_spare_runs(found: Scorer) -> Floats:
    """Return the best series found, without the runs that it can spare."""
    query, series = found.query, found.series
    is_split = False
    while True:
        moved = (series != query.x) & query.constraints.editable
        runs = number_stretches(moved | query.gaps)
        numbers = np.unique(runs[moved])
        is_split = is_split or len(numbers) > len(found.best.pieces)
        if not (is_split and 1 < len(numbers) <= min(found.affordable, MAX_RUNS)):
            return series
        trials = query.constraints.project(
            np.where(runs == numbers[:, None, None], query.x, series)
        )
        robustness = query.measure(trials)
        robustness[(trials != query.x).sum(axis=(1, 2)) >= (series != query.x).sum()] = -np.inf
        if robustness.max() < found.goal:
            return series
        series = trials[robustness.argmax()]
