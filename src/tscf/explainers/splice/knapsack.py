"""Combine edits: if their gains add up, which reach each level of progress at least cost?

    minimise  log_cost(sums over S)  subject to  sum of gains over S >= level,  no two in S clash

That is a knapsack problem with conflicts. Dynamic programming keeps one set of edits for each level
and offers it each edit in turn. The cost is no sum and edits clash, so this is a heuristic.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.explainers.splice.pieces import merit
from tscf.utils.jit import kernel, subroutine

# The levels of progress. Those nearest 1 are FINEST apart, and the rest ever wider. More
# levels offer more combinations near the goal, and take longer to fill.
N_LEVELS, FINEST = 48, 0.03


def combine(
    start: Floats, changes: Floats, clashes: Bools, count: int, price: float, most: Floats
) -> Bools:
    """Mark the edits of up to `count` combinations, those nearest a progress of 1 first.

    `start` has the present pieces' squares, points, count and progress, and `changes` what each
    edit adds to them.
    """
    totals, taken = np.full((N_LEVELS + 1, 4), np.nan), np.zeros((N_LEVELS + 1, len(changes)), bool)
    totals[-1] = start
    _fill(changes, clashes, price, most, np.full(N_LEVELS, np.inf), totals, taken)
    levels = np.flatnonzero(taken.any(axis=1))
    # Gains add up to less than their sum more often than to more, so the aim is above 1.
    return taken[levels[np.argsort(np.abs(_level(totals[levels, 3]) - count / 4))[:count]]]


@kernel
def _fill(
    changes: Floats,
    clashes: Bools,
    price: float,
    most: Floats,
    least: Floats,
    totals: Floats,
    taken: Bools,
) -> None:
    """Put each level's best edits in `taken`, their sums in `totals`, the merit in `least`."""
    for i in range(len(changes)):
        for k in range(N_LEVELS + 1):
            squares, points = totals[k, 0] + changes[i, 0], totals[k, 1] + changes[i, 1]
            count, progress = totals[k, 2] + changes[i, 2], totals[k, 3] + changes[i, 3]
            if progress != progress:
                continue
            level = int(min(max(_level(progress) + N_LEVELS // 2, 0), N_LEVELS - 1))
            value = merit(squares, points, count, progress, price, most)
            for j in range(i + 1 if value < least[level] else 0):
                if taken[k, j] and clashes[i, j]:
                    value = np.inf
            if value < least[level]:
                least[level], totals[level, 0], totals[level, 1] = value, squares, points
                totals[level, 2], totals[level, 3] = count, progress
                for j in range(i + 1):
                    taken[level, j] = taken[k, j] or j == i


@subroutine
def _level(progress: Any) -> Any:
    """Return how many levels a progress lies above 1."""
    return 4 * np.arcsinh((progress - 1) / (4 * FINEST))
