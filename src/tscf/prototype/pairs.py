"""Two prototypes on one channel, exactly.

The mixes of a pair that are cheap enough to matter form a sector of a disc. Most sectors fail a
screen that gives each tree its best reachable leaf. The rest are cut along the trees' thresholds
into convex polygons, until each wins at its cheapest point or cannot win.
"""

from typing import NamedTuple

import numpy as np

from tscf.arrays import Floats, Ints
from tscf.jit import kernel
from tscf.prototype.deadline import Deadline
from tscf.prototype.forest import LANES, may_win, narrow, tested_points
from tscf.prototype.polygons import MAX_VERTICES, make_stack, search_polygon
from tscf.prototype.problem import Mix, Outcome, Problem, highest_cost
from tscf.prototype.rays import nearest_first

# A sector that passes the screen is halved and screened again, this many times.
N_HALVINGS = 3
# Work is counted in tree nodes visited; the screen visits this many boxes for the price of one.
SCREEN_SPEEDUP = 30
WORK_PER_CALL = 3_000_000


class Sectors(NamedTuple):
    """For each, a pair and the range of the second prototype's share of the direction."""

    pair: Ints  # (n, 2)
    shares: Floats  # (n, 2)
    gram: Floats  # (n, 3): the first direction's square, their product, the second's square


def search_pairs(
    problem: Problem, best: Mix, gap: float, max_work: float, deadline: Deadline
) -> Outcome:
    """Search all pairs of prototypes, which proves the result unless time or work runs out."""
    order = nearest_first(problem)
    steps = (problem.ends[order] - problem.x) * np.sqrt(problem.weight)
    squares = np.einsum("bp,bp->b", steps, steps)
    order, steps, squares = order[squares > 0], steps[squares > 0], squares[squares > 0]
    ceiling, unresolved = highest_cost(problem), np.inf
    narrowed_at, start = np.inf, 1
    while start < len(order):
        limit = min(best.cost * (1 - gap), ceiling)
        if limit < 0.95 * narrowed_at:
            problem, narrowed_at = narrow(problem, limit), limit
        # Near prototypes are paired first: they give the early wins that prune the rest.
        n_pairs = WORK_PER_CALL * 4 // (len(problem.forest.point) + len(problem.x) + 200)
        stop = min(len(order), 2 * start, max(int(np.sqrt(start**2 + 2 * n_pairs)), start + 1))
        second, first = np.nonzero(np.arange(start, stop)[:, None] > np.arange(stop))
        products = (steps[start:stop] @ steps[:stop].T)[second, first]
        sectors = Sectors(
            np.column_stack([order[first], order[second + start]]),
            np.tile([0.0, 1.0], (len(first), 1)),
            np.column_stack([squares[first], products, squares[second + start]]),
        )
        for halving in range(N_HALVINGS + 1 if len(problem.forest.roots) else 0):
            max_work -= len(sectors.pair) * len(problem.forest.point) // SCREEN_SPEEDUP
            sectors = _screen(problem, sectors, limit - problem.fee, halving < N_HALVINGS)
        done = 0
        while done < len(sectors.pair):
            if max_work < 0 or deadline.passed:
                return Outcome(best, 0.0)
            limit = min(best.cost * (1 - gap), ceiling)
            done, work, found, open_bound = _search_sectors(problem, sectors, done, limit, gap)
            best = found.trimmed() if found.cost < best.cost else best
            max_work, unresolved = max_work - work, min(unresolved, open_bound)
        start = stop
        if start < len(order) and (max_work < 0 or deadline.passed):
            return Outcome(best, 0.0)
    return Outcome(best, min(best.cost * (1 - gap), unresolved))


@kernel
def _enclose(sectors: Sectors, index: int, budget: float) -> tuple[float, float, float, float]:
    """Return two pairs of weights which, with the origin, span a triangle round the sector."""
    first, product, second = sectors.gram[index, 0], sectors.gram[index, 1], sectors.gram[index, 2]
    low, high = sectors.shares[index, 0], sectors.shares[index, 1]
    # Shares mix the two unit directions, so halving them nearly halves the angle.
    a0, b0 = (1 - low) / np.sqrt(first), low / np.sqrt(second)
    a1, b1 = (1 - high) / np.sqrt(first), high / np.sqrt(second)
    length0 = np.sqrt(max(a0 * a0 * first + 2 * a0 * b0 * product + b0 * b0 * second, 0.0))
    length1 = np.sqrt(max(a1 * a1 * first + 2 * a1 * b1 * product + b1 * b1 * second, 0.0))
    cosine = (a0 * a1 * first + (a0 * b1 + a1 * b0) * product + b0 * b1 * second) / (
        length0 * length1
    )
    radius = np.sqrt(budget / ((1 + cosine) / 2)) * (1 + 1e-9)
    scale0, scale1 = radius / length0, radius / length1
    hull0, hull1 = 1 / (a0 + b0), 1 / (a1 + b1)
    reliable = cosine > -0.99 and min(length0, length1) > 1e-3
    if not (reliable and scale0 * scale1 < hull0 * hull1):
        scale0, scale1 = hull0, hull1
    return a0 * scale0, b0 * scale0, a1 * scale1, b1 * scale1


@kernel
def _screen(problem: Problem, sectors: Sectors, budget: float, halve: bool) -> Sectors:
    """Return the sectors that may hold a win, each in two halves if `halve`."""
    x, count = problem.x, len(sectors.pair)
    points = tested_points(problem.forest, len(x))
    lower, upper = np.empty((len(x), LANES)), np.empty((len(x), LANES))
    kept = Sectors(
        np.empty((2 * count, 2), np.int64), np.empty((2 * count, 2)), np.empty((2 * count, 3))
    )
    n_kept = 0
    for start in range(0, count, LANES):
        n_lanes = min(LANES, count - start)
        for lane in range(n_lanes):
            a0, b0, a1, b1 = _enclose(sectors, start + lane, max(budget, 0.0))
            one, other = sectors.pair[start + lane, 0], sectors.pair[start + lane, 1]
            for point in points:
                first = problem.ends[one, point] - x[point]
                second = problem.ends[other, point] - x[point]
                corner0, corner1 = a0 * first + b0 * second, a1 * first + b1 * second
                clearance = problem.clearance[point]
                lower[point, lane] = x[point] + min(min(corner0, corner1) - clearance, 0.0)
                upper[point, lane] = x[point] + max(max(corner0, corner1) + clearance, 0.0)
        possible = may_win(problem.forest, lower, upper, n_lanes)
        for index in range(start, start + n_lanes):
            for half in range((1 + halve) * possible[index - start]):
                for column in range(2):
                    kept.pair[n_kept, column] = sectors.pair[index, column]
                    kept.shares[n_kept, column] = sectors.shares[index, column]
                for column in range(3):
                    kept.gram[n_kept, column] = sectors.gram[index, column]
                if halve:
                    kept.shares[n_kept, half] = (
                        sectors.shares[index, 0] + sectors.shares[index, 1]
                    ) / 2
                n_kept += 1
    return Sectors(kept.pair[:n_kept], kept.shares[:n_kept], kept.gram[:n_kept])


@kernel
def _search_sectors(
    problem: Problem, sectors: Sectors, start: int, limit: float, gap: float
) -> tuple[int, int, Mix, float]:
    """Search sectors from `start` for a while.

    Return where to go on, the work done, the best win, and a bound on what stayed unresolved.
    """
    stack = make_stack(problem)
    best, unresolved = Mix(np.inf, sectors.pair[start], np.zeros((2, 1))), np.inf
    triangle = np.zeros((MAX_VERTICES, 2))
    work = 0
    while start < len(sectors.pair) and work < WORK_PER_CALL:
        corners = _enclose(sectors, start, max(limit - problem.fee, 0.0))
        triangle[1, 0], triangle[1, 1], triangle[2, 0], triangle[2, 1] = corners
        found, open_bound, spent = search_polygon(
            problem, sectors.pair[start], sectors.gram[start], triangle, (limit, gap), stack
        )
        if found.cost < best.cost:
            best, limit = found, found.cost * (1 - gap)
        start, work, unresolved = start + 1, work + spent, min(unresolved, open_bound)
    return start, work, best, unresolved
