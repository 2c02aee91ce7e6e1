"""Choose where to change a series, under limits on channels, stretches and points.

Moving a candidate onto such limits one after the other can leave next to nothing of it. So the
search picks the points first: ``k`` windows that share the allowed points equally, taken greedily
by the importance in them, for the ``k`` that holds most.
"""

import numpy as np

from tscf.contract.constraint_set import Limits
from tscf.data.arrays import Bools, Floats

# The most windows tried. More suit scattered causes, and take longer.
MAX_WINDOWS = 8


def best_support(importance: Floats, limits: Limits) -> Bools:
    """Mark as much ``(C, T)`` importance as a change within the `limits` could cover."""
    n_channels = limits.max_channels or len(importance)
    kept = np.argsort(np.argsort(-importance.sum(axis=1)))[:, None] < n_channels
    return _windows(importance * kept, limits) & kept


def _windows(importance: Floats, limits: Limits) -> Bools:
    n_points, length = limits.max_points or importance.size, importance.shape[1]
    if limits.max_stretches is None:
        ranks = np.argsort(np.argsort(-importance, axis=None))
        return ranks.reshape(importance.shape) < n_points
    supports = []
    for count in range(1, min(limits.max_stretches, n_points, MAX_WINDOWS) + 1):
        width, support = min(n_points // count, length), np.zeros(importance.shape, dtype=bool)
        for _ in range(count):
            totals = np.pad(importance * ~support, ((0, 0), (1, 0))).cumsum(axis=1)
            sums = totals[:, width:] - totals[:, :-width]
            channel, start = np.unravel_index(sums.argmax(), sums.shape)
            support[channel, start : start + width] = True
        supports.append(support)
    return max(supports, key=lambda support: importance[support].sum())
