"""Reshape a feasible change into a few stretches that follow real series.

Each round cuts the changed points into pieces, and finds for each piece ``j`` what two moves
gain: back to x, and on to a prototype. Taking gains as additive, and linear along a move, it picks
one option ``o`` for each piece (undo, keep, follow the prototype, or half of either) to::

    maximise  sum_j (mu * gain[o, j] - cost[o, j]) - price * number of stretches

That is a shortest path, solved by the Viterbi algorithm, for a range of Lagrange multipliers
``mu``. The model then judges the choices that should land nearest the required robustness, so a
round takes two model calls. Options are blended over a few steps, so that no seam shows. As the
change shrinks, the pieces get finer: the first round may choose among groups of channels, and the
last among single steps.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from tscf.contract.constraint_set import Limits
from tscf.data.arrays import Bools, Floats, Ints
from tscf.data.changes import stretch_starts
from tscf.explainers.glacier.objective import POINTS_PRICE, Objective
from tscf.explainers.glacier.splits import has_trees, split_gains, split_importance

# Multipliers, relative to the present cost of each unit of robustness.
MULTIPLIERS = np.geomspace(0.15, 12, 20)[:, None, None]
# The choices that a round puts to the model. Each is also tried at two lengths, which cost at most
# these shares of the present cost. More of either are rows spent against distance.
N_CHOICES = 6
COSTS, MAX_LENGTHS = np.array([[[0.85]], [[0.96]]]), np.array([[[0.88]], [[1.3]]])
# A blend takes the steps in which the data moves by this many spreads, within this share of the
# length. Longer blends are harder to see, and change more points.
BLEND_SPREADS, MAX_BLEND_SHARE = 1.0, 0.04
# What half of each move is taken to gain. Models saturate toward the target, so undoing half loses
# less than half. Higher values give longer answers on forests.
HALF_GAINS = np.array([[0.4], [0.35]])
# To choose where to change, this many pieces are weighed and at most this many windows are tried.
# More suit scattered causes, and take longer.
N_WEIGHED, MAX_WINDOWS = 48, 8


class Pieces(NamedTuple):
    """A partition of some points, in the order of channels and time."""

    number_of: Ints  # (C, T); the points left out have the number after the last
    n_stretches: Ints  # for each piece, in how many stretches it lies
    continues: Bools  # and whether it goes on from the piece before


def reshape(objective: Objective, donor: Floats, n_pieces: int, pace: float) -> None:
    """Run one round, in which the change may move toward the position `donor`.

    `pace` is how many spreads the data moves in a step, which sets the length of a blend.
    """
    space, position = objective.space, objective.best.position
    steps = min(BLEND_SPREADS / (pace + 1e-12), MAX_BLEND_SHARE * space.grid[1] + 1)
    width = 2 * int(steps / 2) + 1
    change, free = position.reshape(space.grid), (space.lower < space.upper).reshape(space.grid)
    pieces = cut(maximum_filter1d(change != 0, width + 2) & free, n_pieces, width / 2)
    count = len(pieces.continues)
    ends = np.array([0 * change, donor.reshape(space.grid)])
    gains = _gains(objective, pieces, ends - change, width)
    options = np.concatenate([ends, [change], (ends + change) / 2])
    gains = np.concatenate([gains, np.zeros((1, count)), HALF_GAINS * gains])
    choices = _choose(objective, pieces, options, gains)
    if not len(choices):
        return
    option_of = np.pad(choices, ((0, 0), (0, 1)))[:, pieces.number_of]
    changes = sum(_blended(option_of == o, width) * options[o] for o in range(1, len(options)))
    candidates = np.reshape(changes, (len(choices), -1))
    lengths = COSTS * objective.cost / np.maximum(space.cost(candidates), 1e-100)[:, None]
    if objective.query.output_target.is_graded:  # Scores foretell the length, and labels do not.
        lengths = np.minimum(lengths, MAX_LENGTHS)
    objective.offer(np.concatenate([candidates, *(lengths * candidates)]))


def importance(objective: Objective) -> list[Floats]:
    """Return some ``(C, T)`` guesses at how much each point adds to the best position's gain."""
    if not objective.query.output_target.is_graded:
        return []
    change = objective.best.position.reshape(objective.space.grid)
    pieces = cut(change != 0, N_WEIGHED, 1)
    losses = np.maximum(-_gains(objective, pieces, -change[None], 1)[0], 0)
    sizes = np.bincount(pieces.number_of.ravel())[: len(losses)]
    shares = np.append(losses / sizes / (losses.sum() + 1e-100), 0)[pieces.number_of]
    shares += 0.25 * change**2 / (change**2).sum()
    return [shares, split_importance(objective)] if has_trees(objective) else [shares]


def best_support(importance: Floats, limits: Limits) -> Bools:
    """Mark as much ``(C, T)`` importance as limits on channels, stretches and points allow.

    Moving a candidate onto such limits one after the other can leave next to nothing of it. So this
    picks ``k`` windows that share the allowed points equally, greedily by the importance in them,
    for the ``k`` that holds most.
    """
    n_points, length = limits.max_points or importance.size, importance.shape[1]
    kept = np.argsort(np.argsort(-importance.sum(axis=1))) < (limits.max_channels or np.inf)
    importance, supports = importance * kept[:, None], []
    for count in range(1, min(limits.max_stretches or 0, n_points, MAX_WINDOWS) + 1):
        width, support = min(n_points // count, length), np.zeros(importance.shape, dtype=bool)
        for _ in range(count):
            totals = np.pad(importance * ~support, ((0, 0), (1, 0))).cumsum(axis=1)
            sums = totals[:, width:] - totals[:, :-width]
            channel, start = np.unravel_index(sums.argmax(), sums.shape)
            support[channel, start : start + width] = True
        supports.append(support)
    largest = np.argsort(np.argsort(-importance, axis=None)).reshape(importance.shape) < n_points
    return max(supports or [largest], key=lambda each: importance[each].sum()) & kept[:, None]


def cut(marked: Bools, count: int, min_length: float) -> Pieces:
    """Cut the marked points into about `count` pieces: parts of a run, or several whole runs."""
    starts = stretch_starts(marked)[marked]
    run_of = np.cumsum(starts) - 1
    lengths = np.bincount(run_of)
    n_parts = np.maximum(lengths // max(len(run_of) / count, min_length, 1), 1).astype(int)
    within = np.arange(len(run_of)) - (np.cumsum(lengths) - lengths)[run_of]
    numbers = (np.cumsum(n_parts) - n_parts)[run_of] + within * n_parts[run_of] // lengths[run_of]
    if n_parts.sum() > count:  # There are too many runs, so neighbours share a piece.
        numbers = numbers * count // n_parts.sum()
    number_of = np.full(marked.shape, numbers[-1] + 1)
    number_of[marked] = numbers
    continues = ~starts[np.flatnonzero(np.diff(numbers, prepend=-1))]
    return Pieces(number_of, np.bincount(numbers, starts).astype(int) + continues, continues)


def best_runs(values: Floats, continues: Bools, price: float) -> Bools:
    """Mark, in each row, the pieces whose values less a `price` for each run add up to most."""
    on, off, paths = np.full(len(values), -np.inf), np.zeros(len(values)), []
    for column, may_continue in zip(values.T, continues):
        best = np.maximum(on, off)
        extends = (on >= best - price) & may_continue
        paths.append((on > off, extends))
        on, off = np.where(extends, on, best - price) + column, best
    kept, is_on = np.zeros(values.shape, dtype=bool), on > off
    for number, (was_better_on, extends) in reversed(list(enumerate(paths))):
        kept[:, number], is_on = is_on, was_better_on | (is_on & extends)
    return kept


def _gains(objective: Objective, pieces: Pieces, moves: Floats, width: int) -> Floats:
    """Return what robustness gains from each of some ``(C, T)`` moves, on each piece alone.

    Compiled trees tell that at no rows. Other models are probed, even those with an exact
    gradient: over moves this long, secants give a network's answers a fifth less L2.
    """
    (position, series, robustness), count = objective.best, len(pieces.continues)
    shares = _blended(pieces.number_of == np.arange(count)[:, None, None], width)
    if has_trees(objective):
        points, needed, gains = split_gains(objective, series)
        moved = shares.reshape(count, -1)[:, points] * moves.reshape(len(moves), 1, -1)[..., points]
        return (moved / needed >= 1) @ gains
    probes = position + (shares * moves[:, None]).reshape(-1, len(position))
    return objective.probe(probes).reshape(-1, count) - robustness


def _choose(objective: Objective, pieces: Pieces, options: Floats, gains: Floats) -> Ints:
    """Return a few rows of options, one for each piece, that should be just about feasible."""
    space, (position, _, robustness) = objective.space, objective.best
    count, options = len(pieces.continues), options.reshape(len(options), -1)
    # The cost, linearised at the best position, before its factor for stretches.
    size = objective.cost / space.stretch_factor(position.reshape(1, *space.grid))[0]
    price = size * np.log1p(space.stretch_penalty)
    by_point = options**2 / (2 * np.linalg.norm(position))
    by_point += space.penalty * np.abs(options) / np.sqrt(len(position))
    by_point += price * POINTS_PRICE / space.grid[1] * (options != 0)
    costs = np.array([np.bincount(pieces.number_of.ravel(), row)[:count] for row in by_point])
    rate = (size + price * pieces.n_stretches.sum()) / (robustness - objective.at_x)
    values = MULTIPLIERS * rate * (gains - gains[0]) - costs
    worth = values[:, 1:].max(axis=1) - price * (pieces.n_stretches - 1)
    choices = (1 + values[:, 1:].argmax(axis=1)) * best_runs(worth, pieces.continues, price)
    choices = choices[np.diff(choices, axis=0, prepend=0).any(axis=1) & choices.any(axis=1)]
    misses = robustness + gains[choices, np.arange(count)].sum(axis=1) - objective.required
    return choices[np.argsort(np.abs(misses), kind="stable")[: min(N_CHOICES, 2 + count // 4)]]


def _blended(marked: Bools, width: int) -> Floats:
    """Return weights that ramp from 0 to 1 across each edge of the marked points."""
    return uniform_filter1d(marked, width, output=float, mode="nearest").round(12)
