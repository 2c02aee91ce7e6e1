"""Propose edits to a set of pieces, and combine those that the model has scored.

An edit puts in one piece, which may be empty, and takes out the pieces that it replaces. `progress`
is 0 at x and 1 where an answer is as firm as asked. Each proposal is a random piece, or a random
variant of a present one, improved by hill climbing on

    log cost - price * log progress

with progress guessed by the surrogate. Combining is a knapsack problem: if gains add up, which
edits reach each level of progress at least cost? Dynamic programming over the levels answers it.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.splice.pieces import (
    COUNT,
    LINEAR,
    POINTS,
    SQUARES,
    STUMPS,
    Material,
    Records,
    apply,
    log_cost,
    overlap,
    trim,
)
from tscf.utils.jit import kernel, subroutine

# The share of donors that are tried at another time. Aligned series gain nothing from those.
SHIFTED = 0.4
# The levels of progress, of which those nearest 1 are FINEST apart and the rest ever wider.
N_LEVELS, FINEST = 48, 0.03
START, STOP, SLIDE, SHIFT, WEIGHT, DONOR = range(6)


@subroutine
def vary(piece: Any, kind: int, draws: Floats, shortest: int, material: Material) -> None:
    """Change one thing about a piece, by three uniform `draws`."""
    length, width = material.points.shape[1], material.donors.shape[2]
    size = 2 * draws[0] - 1
    steps = int(size * abs(size) * 0.6 * (piece.stop - piece.start) + (1 if size > 0 else -1))
    if kind in (START, SLIDE):
        piece.start += steps
    if kind in (STOP, SLIDE):
        piece.stop += steps
    if kind == SHIFT:
        piece.shift += int(steps / 3 + (1 if size > 0 else -1))
    if kind == WEIGHT:
        piece.weight = min(1.0, piece.weight * (1 + 0.4 * size))
    if kind >= DONOR:
        piece.donor = int(draws[1] * len(material.donors))
        piece.shift = int(size * size * size * width) if draws[2] < SHIFTED else 0
    piece.start = min(max(piece.start, 0), length - shortest)
    piece.stop = min(max(piece.stop, piece.start + shortest), length)
    piece.shift = max(min(piece.shift, width - piece.stop), -piece.start)
    trim(piece, material)


@subroutine
def merit(
    squares: float, points: float, count: float, progress: float, price: float, most: Floats
) -> float:
    """Return what the search minimises; infinity for too many points or pieces, or for none."""
    if count < 0.5 or points > most[0] or count > most[1]:
        return np.inf
    return log_cost(squares, points, count) - price * np.log(max(progress, 1e-6))


@kernel
def climb(
    proposals: Records,
    parents: Ints,
    prices: Floats,
    efforts: Floats,
    draws: Floats,
    present: Records,
    worth: Floats,
    totals: Floats,
    weights: Floats,
    shortest: int,
    most: Floats,
    material: Material,
    scratch: Floats,
) -> None:
    """Vary each proposal once, then keep what improves it until its effort in points is spent.

    A proposal replaces its parent, if any, and the `present` pieces that it overlaps. `worth` has
    the squares, points, count and guessed gain of each of those, and `totals` the same for them
    all, with their measured progress. The last proposal and the last row of `worth` are scratch.
    """
    sums = worth[-1]
    for i in range(len(parents)):
        least, effort = np.inf, efforts[i]
        for step in range(draws.shape[1]):
            proposals[-1] = proposals[i]
            trial = proposals[-1]
            kind = DONOR if step == 0 and parents[i] < 0 else int(draws[i, step, 3] * 7)
            vary(trial, kind, draws[i, step], shortest, material)
            apply(trial, material, scratch, sums)
            squares, points = totals[0] + sums[SQUARES], totals[1] + sums[POINTS]
            count = totals[2] + sums[COUNT]
            progress = totals[3] + weights[0] * sums[STUMPS] + weights[1] * sums[LINEAR]
            for j in range(len(present)):
                if j == parents[i] or overlap(trial, present[j]):
                    squares, points = squares - worth[j, 0], points - worth[j, 1]
                    count, progress = count - worth[j, 2], progress - worth[j, 3]
            value = merit(squares, points, count, progress, prices[i], most)
            if step == 0 or (value < least and sums[COUNT] > 0):
                least, proposals[i] = value if sums[COUNT] > 0 else np.inf, trial
            effort -= sums[POINTS] + len(present)
            if effort <= 0 and least < np.inf:
                break


@kernel
def knapsack(
    changes: Floats, clashes: Bools, price: float, most: Floats, totals: Floats, taken: Bools
) -> None:
    """Put the cheapest edits that reach level k in row k of `taken`, and their sums in `totals`.

    `changes` has what each edit adds to the squares, points, count and progress. The last row of
    `totals` starts with those of the present pieces, and the others with NaN.
    """
    least = np.full(N_LEVELS, np.inf)
    for i in range(len(changes)):
        for k in range(N_LEVELS + 1):
            squares, points = totals[k, 0] + changes[i, 0], totals[k, 1] + changes[i, 1]
            count, progress = totals[k, 2] + changes[i, 2], totals[k, 3] + changes[i, 3]
            if progress != progress:
                continue
            level = int(min(max(level_of(progress) + N_LEVELS // 2, 0), N_LEVELS - 1))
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
def level_of(progress: Any) -> Any:
    """Return how many levels a progress lies above 1."""
    return 4 * np.arcsinh((progress - 1) / (4 * FINEST))
