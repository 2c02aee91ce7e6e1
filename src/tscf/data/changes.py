"""Find the stretches and channels that a counterfactual moves."""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints


def stretches(marked: Bools) -> Ints:
    """Return the runs of True in one channel as ``(start, stop)`` rows, `stop` excluded."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)


def stretch_starts(marked: Bools) -> Bools:
    """Mark the first point of each run of True along the last axis."""
    starts = marked.copy()
    starts[..., 1:] &= ~marked[..., :-1]
    return starts


def number_stretches(marked: Bools) -> Ints:
    """Number the runs of a ``(C, T)`` mask from 1, with 0 between them."""
    return stretch_starts(marked).cumsum().reshape(marked.shape) * marked


def channels_by_change(change: Floats) -> Ints:
    """Return the channels of a ``(C, T)`` change that moved, largest Euclidean move first."""
    order = np.argsort(-(change**2).sum(axis=1), kind="stable")
    return order[np.count_nonzero(change[order], axis=1) > 0]
