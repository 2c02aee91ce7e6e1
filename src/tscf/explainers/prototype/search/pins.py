"""Mixes of many prototypes, by annealing over the thresholds that hold them.

An optimal mix is the cheapest one that passes a few thresholds. A move takes away some of
these *pins*, then pins the thresholds that gain most for their cost, refitting the mix each time,
until it wins again. That makes trades between points which no small step in the weights can.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import cell_of, narrow, none_negative
from tscf.explainers.prototype.problem import Mix, Problem, cheaper, hull
from tscf.explainers.prototype.search.annealing import HEADROOM
from tscf.explainers.prototype.search.convex import polish
from tscf.explainers.prototype.search.fitting import (
    Cone,
    Fit,
    copy_fit,
    empty_fit,
    pin,
    refit,
    unpin,
)
from tscf.explainers.prototype.search.greedy import profile
from tscf.explainers.prototype.search.levels import Levels, point_levels
from tscf.explainers.prototype.search.rays import nearest_first
from tscf.explainers.prototype.search.settle import mix_series
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

MAX_POOL = 1000
MAX_CONE_SIZE = 2_000_000
MAX_MEMBERS = 20
MAX_REPAIRS = 12
N_RUNS = 6
# Work is counted in tree nodes and prototypes visited, so a run is the same on any machine.
WORK = 6_500_000
MAX_MOVES = 2_400
TEMPERATURE = 0.04
PUSH_CHANCE = 0.65
UNPIN_AGAIN_CHANCE = 0.5
# Moving one point drags others along. A move's cost is guessed as this multiple of its square,
# times a random factor with this logarithmic spread.
DRAG, LUCK = 6.0, 1.0
# The share by which a pin clears its threshold.
OVERSHOOT = 1e-5


class _Board(NamedTuple):
    """The trees' thresholds, in units where cost is squared length."""

    levels: Levels
    points: Ints  # each group's point
    edges: Floats  # the change at which each level begins; one more ends the last


def trade_thresholds(problem: Problem, starts: list[Mix], seed: int, deadline: Deadline) -> Mix:
    """Return a mix no dearer than the first of `starts`, for a tree model."""
    best, root, n_channels = starts[0], np.sqrt(problem.weight), problem.n_channels
    near = narrow(problem, HEADROOM * best.cost)
    pool, channels = nearest_first(problem), np.arange(n_channels)
    n_slots = min(problem.max_prototypes * n_channels, MAX_MEMBERS * min(n_channels, 3)) + 1
    if n_channels > 1:
        # A fit counts neither prototypes across channels nor fees, so those stay as they are.
        pool = best.prototypes if problem.max_prototypes < len(pool) else pool
        channels = np.flatnonzero(best.weights.any(axis=0)) if problem.fee else channels
        starts = [best]
    pool = pool[: min(MAX_POOL, MAX_CONE_SIZE // len(root)) // len(channels)]
    cone = _cone(problem, root, pool, channels) if len(pool) else None
    if cone is None or not len(cone.prototypes):
        return best
    in_use = np.repeat(np.isin(np.arange(n_channels), channels), len(root) // n_channels)
    levels, points, edges = point_levels(
        near, *(np.where(in_use, end, near.x) for end in hull(near))
    )
    edges = np.append(edges * np.repeat(root[points], np.diff(levels.first)), -np.inf)
    board = _Board(levels, points, edges)
    size = len(levels.forest.feature) + 2 * len(cone.prototypes) + 4 * len(root) + n_slots**2
    work = WORK if n_channels == 1 else WORK // 2
    n_moves = min(work // size, MAX_MOVES, 20 * len(edges)) // N_RUNS + 1
    for run in range(N_RUNS if len(points) else 0):
        if deadline.passed:
            break
        start = starts[run] if run < min(len(starts), N_RUNS - 1) else best
        change = (mix_series(problem, start.prototypes, start.weights) - problem.x) * root
        square, fit = _anneal(cone, board, change, n_slots, n_moves, seed + run)
        if problem.fee * len(channels) + square < best.cost:
            members = fit.members[: fit.sizes[1]]
            weights = np.zeros((len(problem.ends), n_channels))
            shares = fit.weights[: len(members)] * cone.rows[len(root) :, members]
            np.add.at(weights, cone.prototypes[members], shares.T)
            rough = Mix(np.inf, np.arange(len(weights)), weights).trimmed()
            cell = cell_of(near.forest, problem.x + fit.change[: len(root)] / root)
            best = cheaper(best, polish(problem, rough, deadline, cell))
    return best


def _cone(problem: Problem, root: Floats, pool: Ints, channels: Ints) -> Cone:
    """Return one direction for each of these prototypes in each of these channels."""
    own = np.repeat(np.arange(problem.n_channels) == channels[:, None], len(pool), axis=0)
    prototypes = np.tile(pool, len(channels))
    whole = ((problem.ends[pool] - problem.x) * root).reshape(len(pool), problem.n_channels, -1)
    steps = whole[:, channels].swapaxes(0, 1).reshape(len(own), -1)
    lengths = np.linalg.norm(steps, axis=1)
    kept = lengths > 0
    units, totals = steps[kept].T / lengths[kept], own[kept].T / lengths[kept]
    # Directions in different channels share no point, so only their own rows are filled.
    rows = np.zeros((len(root) + len(totals), len(totals.T)))
    np.multiply(
        units, totals[:, None] > 0, out=rows[: len(root)].reshape(len(totals), *units.shape)
    )
    rows[len(root) :] = totals
    gram = units.T @ units
    gram *= own[kept] @ own[kept].T
    lower = np.append((problem.lower - problem.x) * root, np.zeros(problem.n_channels))
    upper = np.append((problem.upper - problem.x) * root, np.ones(problem.n_channels))
    return Cone(prototypes[kept], rows, gram, lower, upper)


@kernel
def _anneal(
    cone: Cone, board: _Board, start: Floats, n_slots: int, n_moves: int, seed: int
) -> tuple[float, Fit]:
    """Anneal from a winning change, and return the best squared length and its fit."""
    np.random.seed(seed)
    levels = board.levels
    fit, trial, best = empty_fit(cone, n_slots), empty_fit(cone, n_slots), empty_fit(cone, n_slots)
    chosen, leads = np.empty(len(board.points), np.int64), np.empty(len(levels.forest.bias))
    table = np.empty((len(levels.cost) + 1, len(leads)))
    pending = np.empty((len(levels.forest.feature) + 1, 4), np.int64)
    typical = 0.0
    for step in start:
        typical += step * step
    _locate(board, start, chosen)
    for group in range(len(chosen)):
        for side in (1.0, -1.0):
            target = _target(board, chosen[group], side)
            if abs(start[board.points[group]] - target) < 1e-3 * np.sqrt(typical):
                pin(fit, board.points[group], target, side)
    square, best_square, barred = np.inf, np.inf, np.empty(len(cone.rows))
    for move in range(n_moves):
        copy_fit(fit, trial)
        barred[:] = np.nan
        if move:
            _shake(board, trial, chosen, barred)
        heat = TEMPERATURE * typical * 0.2 ** (move / n_moves)
        ceiling = square - heat * np.log(np.random.random())
        for _ in range(MAX_REPAIRS if square < np.inf else 2 * MAX_REPAIRS):
            fitted = refit(cone, trial, np.sqrt(typical))
            if not fitted < ceiling:
                break
            _locate(board, trial.change, chosen)
            profile(levels, chosen, leads, table, pending)
            if none_negative(leads):
                square = fitted
                copy_fit(trial, fit)
                if square < best_square:
                    best_square = square
                    copy_fit(trial, best)
                break
            if not _pin_best_threshold(board, trial, chosen, leads, table, barred):
                break
    return best_square, best


@subroutine
def _shake(board: _Board, fit: Fit, chosen: Ints, barred: Floats) -> None:
    """Take some pins away and bar their return; sometimes push another point further first."""
    pushed = -1
    if np.random.random() < PUSH_CHANCE:
        _locate(board, fit.change, chosen)
        group = np.random.randint(len(chosen))
        pushed = board.points[group]
        side = 1.0 if fit.change[pushed] > 0 else -1.0
        level = chosen[group] + int(side) * np.random.randint(1, 4)
        if board.levels.first[group] <= level < board.levels.first[group + 1]:
            pin(fit, pushed, _target(board, level, side), side)
    while fit.sizes[0]:
        slot = np.random.randint(fit.sizes[0])
        if fit.points[slot] != pushed:
            barred[fit.points[slot]] = fit.targets[slot]
            unpin(fit, slot)
        if np.random.random() > UNPIN_AGAIN_CHANCE:
            break


@subroutine
def _locate(board: _Board, change: Floats, chosen: Ints) -> None:
    """Fill in the level that each group's point has reached."""
    for group in range(len(chosen)):
        low, high = board.levels.first[group], board.levels.first[group + 1] - 1
        while low < high:
            middle = (low + high + 1) // 2
            above = change[board.points[group]] > board.edges[middle]
            low, high = (middle, high) if above else (low, middle - 1)
        chosen[group] = low


@subroutine
def _target(board: _Board, level: int, side: float) -> float:
    """Return a value just inside a level's lower end if `side` is 1, or its upper end if -1."""
    begins, ends = board.edges[level], board.edges[level + 1]
    ends = np.inf if ends == -np.inf else ends
    edge = begins if side > 0 else ends
    return edge + side * min(OVERSHOOT * abs(edge) + 1e-300, (ends - begins) / 2)


@subroutine
def _pin_best_threshold(
    board: _Board, fit: Fit, chosen: Ints, leads: Floats, table: Floats, barred: Floats
) -> bool:
    """Pin the threshold that cuts the shortfall most for its likely cost, short of `barred`."""
    shortfall = 0.0
    for lead in leads:
        shortfall += max(-lead, 0.0)
    best_rate, best_point, best_target, best_side = np.inf, -1, 0.0, 0.0
    for group in range(len(chosen)):
        point, force = board.points[group], 0.0
        for slot in range(fit.sizes[0]):
            force = fit.forces[slot] if fit.points[slot] == point else force
        luck = np.exp(LUCK * np.random.randn())
        for level in range(board.levels.first[group], board.levels.first[group + 1]):
            gain = shortfall
            for rival in range(len(leads)):
                gain -= max(-leads[rival] - table[level, rival], 0.0)
            if gain <= 1e-12:
                continue
            side = 1.0 if level > chosen[group] else -1.0
            target = _target(board, level, side)
            step = target - fit.change[point]
            rate = luck * (DRAG * step * step + max(2 * force * step, 0.0)) / gain
            if rate < best_rate and not side * (target - barred[point]) >= 0:
                best_rate, best_point, best_target, best_side = rate, point, target, side
    if best_point >= 0:
        pin(fit, best_point, best_target, best_side)
    return best_point >= 0
