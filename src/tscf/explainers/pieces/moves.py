"""Propose moves on a set of pieces, and combine them.

A move puts in one piece, which may be empty, and takes out those that it replaces. The piece is a
random one, or a random variant of a present one. Some are then improved by hill climbing on

    log cost - price * log progress

where progress is 0 at x and 1 at the robustness asked for, and the surrogate guesses it. Each climb
has a price of its own, so that some moves gain progress and others save cost.

If the gains of moves add up, the cheapest set S of them that reaches a level of progress solves

    minimise  log_cost(sums over S)  subject to  sum of gains over S >= level,  no two in S clash

That is a knapsack problem with conflicts. Dynamic programming keeps one set of moves for each level
and offers it each move in turn. The cost is no sum and moves clash, so this is a heuristic.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.pieces.blending import (
    COUNT,
    LINEAR,
    PEAK,
    PIECE,
    POINTS,
    SIZES,
    SQUARES,
    STUMPS,
    TERMS,
    Material,
    Records,
    apply,
    describe,
    fits_worse,
    merit,
    overlap,
    trim,
    widen,
)
from tscf.explainers.pieces.surrogate import Fit
from tscf.query import Query
from tscf.utils.jit import kernel, subroutine

# The fewest points in a piece, and their share of the length. Shorter ones look like glitches.
# For a range one point will do, since a single day's price may be all that is wrong.
SHORTEST, SHORTEST_SHARE = 4, 0.03
# The shares of moves that are new pieces; that are climbed, if the surrogate is perfect; and whose
# donor is tried at another time. What is not climbed finds what the surrogate cannot see.
FRESH, CLIMBED, SHIFTED = 0.4, 0.7, 0.4
# New pieces go to promising points, with weight 1; to odd ones, with a weight that nears 1 once
# their oddness sums to more than FAINT; and to all points alike, with weight UNIFORM.
FAINT, UNIFORM = 50.0, 0.3
# The most points that one climb visits, and its most steps. More only fits the surrogate's errors.
EFFORT, MAX_STEPS = 2000, 48
# The knapsack's levels of progress. Those nearest 1 are FINEST apart, and the rest ever wider.
# More levels offer more combinations near the aim, and take longer to fill.
N_LEVELS, FINEST = 48, 0.03

START, STOP, NARROW, SHIFT, WEIGHT, DONOR = range(6)
VARIATIONS = np.array([START, STOP, NARROW, NARROW, SHIFT, WEIGHT, DONOR, DONOR])


class Proposer:
    """Proposes moves for one query. New pieces go mostly where the ``(C, T)`` `promise` is high."""

    def __init__(self, query: Query, material: Material, promise: Floats) -> None:
        limits, length = query.constraints, query.x.shape[1]
        self.rng, self.material = query.rng, material
        self.most = np.array([limits.max_points or np.inf, limits.max_stretches or np.inf], float)
        self.longest = int(min(length, self.most[0]))
        fewest = 1 if query.is_range else SHORTEST
        self.shortest = int(min(max(fewest, SHORTEST_SHARE * length), (self.longest + 1) // 2))
        oddness = -np.log(material.points["price"] * query.scale**2).clip(max=0)
        is_free = limits.editable
        promise, oddness = promise * is_free, oddness * is_free
        self.chances = np.cumsum(
            promise / (promise.sum() or 1)
            + oddness / (oddness.sum() + FAINT)
            + UNIFORM * is_free / is_free.sum()
        )

    def propose(
        self,
        present: Records,
        progress: float,
        count: int,
        n_drops: int,
        prices: tuple[float, float],
        fit: Fit,
    ) -> tuple[Records, Bools]:
        """Return each move's piece, and a mask of the `present` ones that it takes out.

        Up to `n_drops` moves that only take out a group of pieces come first, and then `count`
        others.
        """
        kind, parent, price, effort, climbed = self.rng.random((5, count))
        worth = describe(present, self.material)
        worth[:, STUMPS] = worth[:, TERMS] @ fit.weights
        totals = np.append(worth[:, SIZES].sum(axis=0), progress)
        new = self._random_pieces(count + 1)
        is_variant = (kind >= FRESH) & (len(present) > 0)
        is_full = totals[POINTS] + self.shortest > self.most[0] or totals[COUNT] >= self.most[1]
        parents = np.where(is_variant | is_full, parent * len(present), -1).astype(int)
        new[:-1][is_variant] = present[parents[is_variant]]
        draws = self.rng.random((count, MAX_STEPS, 4))
        draws[:, :, 3] = VARIATIONS[(draws[:, :, 3] * len(VARIATIONS)).astype(int)]
        draws[~is_variant, 0, 3] = DONOR  # The first step of a new piece draws its donor.
        _climb(
            new,
            parents,
            prices[0] * (prices[1] / prices[0]) ** price,
            EFFORT * effort * (climbed < CLIMBED * fit.explained),
            draws,
            present,
            np.vstack([worth, np.zeros(PEAK + 1)]),
            totals,
            fit.weights,
            self.shortest,
            self.most,
            self.material,
            np.empty(self.material.points.shape),
        )
        gone = overlap(new[:-1, None], present) | (parents[:, None] == np.arange(len(present)))
        n_drops = min(len(present), n_drops) if len(present) > 1 else 0
        drops = self.rng.permutation(len(present)) % max(n_drops, 1) == np.arange(n_drops)[:, None]
        empty = np.zeros(n_drops, PIECE)
        return np.concatenate([empty, new[:-1]], dtype=PIECE), np.vstack([drops, gone])

    def _random_pieces(self, count: int) -> Records:
        (place, size, weight), length = self.rng.random((3, count)), self.material.points.shape[1]
        channel, middle = np.divmod(np.searchsorted(self.chances, place * self.chances[-1]), length)
        # Lengths are about uniform on a log scale, and over a third of the weights are 1.
        lengths = (self.shortest * (self.longest / self.shortest) ** size**0.7).astype(int)
        pieces = np.zeros(count, PIECE)
        pieces["channel"] = self.material.channels["leader"][channel]
        pieces["start"] = starts = np.clip(middle - lengths // 2, 0, length - lengths)
        pieces["stop"], pieces["weight"] = starts + lengths, np.minimum(0.4 + weight, 1)
        return pieces


@subroutine
def _vary(piece: Any, kind: int, draws: Floats, shortest: int, material: Material) -> None:
    """Change one thing about a piece, by three uniform `draws`."""
    length, width = material.points.shape[1], material.donors.shape[2]
    size = 2 * draws[0] - 1
    steps = int(size * abs(size) * 0.6 * (piece.stop - piece.start) + (1 if size > 0 else -1))
    if kind == START:
        piece.start += steps
    if kind == STOP:
        piece.stop += steps
    if kind == NARROW:
        cut = int(0.7 * draws[0] * (piece.stop - piece.start)) + 1
        from_start = int(draws[1] * (cut + 1))
        piece.start, piece.stop = piece.start + from_start, piece.stop - cut + from_start
        piece.weight = min(1.0, piece.weight * (1 + draws[0] * draws[2]))
    if kind == SHIFT:
        piece.shift += int(steps / 3 + (1 if size > 0 else -1))
    if kind == WEIGHT:
        piece.weight = min(1.0, piece.weight * (1 + 0.4 * size))
    if kind == DONOR:
        piece.donor = int(draws[1] * len(material.donors))
        piece.shift = int(size * size * size * width) if draws[2] < SHIFTED else 0
    piece.start = min(max(piece.start, 0), length - shortest)
    piece.stop = min(max(piece.stop, piece.start + shortest), length)
    channel = material.channels[piece.channel]
    if channel["stop"] > 0:
        piece.start, piece.stop, piece.shift = channel["start"], channel["stop"], 0
    widen(piece, material)
    piece.shift = max(min(piece.shift, width - piece.stop), -piece.start)
    if piece.shift and (material.is_warped or fits_worse(piece, material)):
        piece.shift = 0
    trim(piece, material)


@kernel
def _climb(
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
            _vary(trial, int(draws[i, step, 3]), draws[i, step], shortest, material)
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


def combine(
    start: Floats, changes: Floats, clashes: Bools, count: int, price: float, most: Floats
) -> Bools:
    """Mark the moves of up to `count` combinations, those nearest a progress of 1 first.

    `start` has the present pieces' squares, points, count and progress, and `changes` what each
    move adds to them.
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
    """Put each level's best moves in `taken`, their sums in `totals`, the merit in `least`."""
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
