"""Many prototypes on one channel, by annealing over the thresholds that hold the mix.

An optimal mix is the shortest one that passes a few thresholds: its *active set* A.

    minimise  |change|**2  subject to  x[p] + change[p] lies past threshold[p],  for p in A

A move drops some of A, then adds those that remove most shortfall for their likely cost,
refitting the mix each time, until it is feasible again. That makes trades between points which no
small step in the weights can. Changes are in units where cost is squared length.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import narrow
from tscf.explainers.prototype.exact.intervals import Intervals, point_intervals
from tscf.explainers.prototype.exact.qp import polish
from tscf.explainers.prototype.heuristic import nnls
from tscf.explainers.prototype.heuristic.annealing import HEADROOM
from tscf.explainers.prototype.heuristic.greedy import single_moves
from tscf.explainers.prototype.heuristic.nnls import Cone, Fit
from tscf.explainers.prototype.problem import Mix, Problem, cheaper
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# Prototypes considered, and their values in all. More are slower in every refit.
MAX_POOL, MAX_CONE_SIZE = 1000, 2_000_000
# Optimal mixes use about ten prototypes, and a refit grows with the cube of their number.
MAX_MEMBERS = 20
# Tree nodes and prototypes visited, so that a run is the same on any machine. More work gives
# cheaper mixes, with fast falling returns; several short runs beat one long one.
WORK, MAX_MOVES, N_RUNS = 6_500_000, 2_400, 6
# A move is given up after adding this many thresholds.
MAX_ADDITIONS = 12
# Higher values reach further from the current mix, and are accepted less often.
TEMPERATURE, PUSH_CHANCE, RELEASE_AGAIN_CHANCE = 0.04, 0.65, 0.5
# Moving one point drags others along. A move's cost is guessed as this multiple of its square,
# times a random factor with this logarithmic spread.
DRAG, LUCK = 6.0, 1.0
# The share by which the mix clears its threshold.
OVERSHOOT = 1e-5


class _Grid(NamedTuple):
    """The trees' thresholds, in units where cost is squared length."""

    intervals: Intervals
    points: Ints  # each group's point
    edges: Floats  # the change at which each interval begins; one more ends the last


def anneal_active_sets(problem: Problem, starts: list[Mix], seed: int, deadline: Deadline) -> Mix:
    """Return a mix no dearer than the first of `starts`, for a tree model."""
    best, root = starts[0], np.sqrt(problem.weight)
    near = narrow(problem, HEADROOM * best.cost)
    pool = problem.nearest_first()[np.count_nonzero(problem.distances() == 0) :]
    pool = pool[: min(MAX_POOL, MAX_CONE_SIZE // len(root))]
    steps = (problem.prototypes[pool] - problem.x) * root
    rows = np.vstack([steps.T, np.ones(len(pool))]) / np.linalg.norm(steps, axis=1)
    lower, upper = ((end - problem.x) * root for end in (problem.lower, problem.upper))
    gram = rows[:-1].T @ rows[:-1]
    cone = Cone(np.ascontiguousarray(rows), gram, np.append(lower, 0.0), np.append(upper, 1.0))
    intervals, points, edges = point_intervals(near, *near.hull())
    edges = np.append(edges * np.repeat(root[points], np.diff(intervals.first)), -np.inf)
    grid, n_slots = _Grid(intervals, points, edges), min(problem.max_prototypes, MAX_MEMBERS) + 1
    size = len(intervals.forest.feature) + 2 * len(pool) + 4 * len(root) + n_slots**2
    n_moves = min(WORK // size, MAX_MOVES, 20 * len(edges)) // N_RUNS + 1
    for run in range(N_RUNS if len(points) and len(pool) else 0):
        if deadline.passed:
            break
        start = starts[run] if run < min(len(starts), N_RUNS - 1) else best
        change = (problem.series(start) - problem.x) * root
        square, fit = _anneal(cone, grid, change, n_slots, n_moves, seed + run)
        if problem.channel_penalty + square < best.cost:
            members = fit.members[: fit.sizes[1]]
            weights = np.bincount(members, fit.weights[: len(members)], len(pool)) * rows[-1]
            rough = Mix(np.inf, pool, weights[:, None]).trimmed()
            inside = problem.x + fit.change[:-1] / root
            best = cheaper(best, polish(near, rough, deadline, inside))
    return best


@kernel
def _anneal(
    cone: Cone, grid: _Grid, start: Floats, n_slots: int, n_moves: int, seed: int
) -> tuple[float, Fit]:
    """Anneal from a feasible change, and return the best squared length and its fit."""
    np.random.seed(seed)
    fit, trial = nnls.empty_fit(cone, n_slots), nnls.empty_fit(cone, n_slots)
    best = nnls.empty_fit(cone, n_slots)
    chosen, typical = np.empty(len(grid.points), np.int64), 0.0
    for step in start:
        typical += step * step
    _locate(grid, start, chosen)
    for group in range(len(chosen)):
        for side in (1.0, -1.0):
            target = _target(grid, chosen[group], side)
            if abs(start[grid.points[group]] - target) < 1e-3 * np.sqrt(typical):
                nnls.activate(fit, grid.points[group], target, side)
    square, best_square, barred = np.inf, np.inf, np.empty(len(cone.rows))
    for move in range(n_moves):
        nnls.copy_fit(fit, trial)
        barred[:] = np.nan
        if move:
            _shake(grid, trial, chosen, barred)
        heat = TEMPERATURE * typical * 0.2 ** (move / n_moves)
        ceiling = square - heat * np.log(np.random.random())
        for _ in range(MAX_ADDITIONS if square < np.inf else 2 * MAX_ADDITIONS):
            fitted = nnls.refit(cone, trial, np.sqrt(typical))
            if not fitted < ceiling:
                break
            _locate(grid, trial.change, chosen)
            shortfall, after, _ = single_moves(grid.intervals, chosen)
            if shortfall == 0:
                square = fitted
                nnls.copy_fit(trial, fit)
                if square < best_square:
                    best_square = square
                    nnls.copy_fit(trial, best)
                break
            if not _add_best_threshold(grid, trial, chosen, shortfall, after, barred):
                break
    return best_square, best


@subroutine
def _shake(grid: _Grid, fit: Fit, chosen: Ints, barred: Floats) -> None:
    """Drop some thresholds and bar their return; sometimes push another point further first."""
    pushed = -1
    if np.random.random() < PUSH_CHANCE:
        _locate(grid, fit.change, chosen)
        group = np.random.randint(len(chosen))
        pushed = grid.points[group]
        side = 1.0 if fit.change[pushed] > 0 else -1.0
        interval = chosen[group] + int(side) * np.random.randint(1, 4)
        if grid.intervals.first[group] <= interval < grid.intervals.first[group + 1]:
            nnls.activate(fit, pushed, _target(grid, interval, side), side)
    while fit.sizes[0]:
        slot = np.random.randint(fit.sizes[0])
        if fit.points[slot] != pushed:
            barred[fit.points[slot]] = fit.targets[slot]
            nnls.release(fit, slot)
        if np.random.random() > RELEASE_AGAIN_CHANCE:
            break


@subroutine
def _locate(grid: _Grid, change: Floats, chosen: Ints) -> None:
    """Fill in the interval that each group's point has reached."""
    for group in range(len(chosen)):
        low, high = grid.intervals.first[group], grid.intervals.first[group + 1] - 1
        while low < high:
            middle = (low + high + 1) // 2
            above = change[grid.points[group]] > grid.edges[middle]
            low, high = (middle, high) if above else (low, middle - 1)
        chosen[group] = low


@subroutine
def _target(grid: _Grid, interval: int, side: float) -> float:
    """Return a value just inside an interval's lower end if `side` is 1, or its upper end if -1."""
    begins, ends = grid.edges[interval], grid.edges[interval + 1]
    ends = np.inf if ends == -np.inf else ends
    edge = begins if side > 0 else ends
    return edge + side * min(OVERSHOOT * abs(edge) + 1e-300, (ends - begins) / 2)


@subroutine
def _add_best_threshold(
    grid: _Grid, fit: Fit, chosen: Ints, shortfall: float, after: Floats, barred: Floats
) -> bool:
    """Add the threshold that removes most shortfall for its likely cost, short of `barred`."""
    best_rate, best_point, best_target, best_side = np.inf, -1, 0.0, 0.0
    for group in range(len(chosen)):
        point, force = grid.points[group], 0.0
        for slot in range(fit.sizes[0]):
            force = fit.forces[slot] if fit.points[slot] == point else force
        luck = np.exp(LUCK * np.random.randn())
        for interval in range(grid.intervals.first[group], grid.intervals.first[group + 1]):
            gain = shortfall - after[interval]
            if gain <= 1e-12:
                continue
            side = 1.0 if interval > chosen[group] else -1.0
            target = _target(grid, interval, side)
            step = target - fit.change[point]
            rate = luck * (DRAG * step * step + max(2 * force * step, 0.0)) / gain
            if rate < best_rate and not side * (target - barred[point]) >= 0:
                best_rate, best_point, best_target, best_side = rate, point, target, side
    if best_point >= 0:
        nnls.activate(fit, best_point, best_target, best_side)
    return best_point >= 0
