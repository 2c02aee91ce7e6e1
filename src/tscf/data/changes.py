"""Find the stretches and channels that a counterfactual moves."""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints


def stretches(marked: Bools) -> Ints:
    """Return the runs of True in one channel as ``(start, stop)`` rows, `stop` excluded."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)


def channels_by_change(change: Floats) -> Ints:
    """Return the channels of a ``(C, T)`` change that moved, largest Euclidean move first."""
    order = np.argsort(-(change**2).sum(axis=1), kind="stable")
    return order[np.count_nonzero(change[order], axis=1) > 0]
