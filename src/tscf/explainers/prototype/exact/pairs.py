"""Two prototypes on one channel. Exact.

The mixes ``x + a * step[i] + b * step[j]`` that cost less than the best so far form a sector of a
disc. Most sectors, or their halves, fail the screen. What is left is searched as `polygons`.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.prototype.boxes import ROUNDING, narrow
from tscf.explainers.prototype.exact.polygons import make_stack, search_polygon
from tscf.explainers.prototype.exact.screening import LANES, may_be_feasible, tested_points
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# A sector is a row of these. Its shares are the second prototype's part of the direction, and its
# radii are roots of cost. The last three are the inner products of the two directions.
FIRST, SECOND, LOW_SHARE, HIGH_SHARE, INNER, OUTER, FIRST_SQUARE, PRODUCT, SECOND_SQUARE = range(9)

# A sector that passes the screen is halved and screened again, which is far cheaper than a
# polygon but takes memory.
N_HALVINGS = 9
MAX_SECTORS = 100_000
# Work is counted in tree nodes visited; the screen visits this many boxes for the price of one.
SCREEN_SPEEDUP = 40
# Between two looks at the clock.
WORK_PER_CALL = 3_000_000


def search_pairs(
    problem: Problem, best: Mix, gap: float, max_work: float, deadline: Deadline
) -> Outcome:
    """Search all pairs of prototypes, which proves the result unless time or work runs out."""
    order = problem.nearest_first()
    steps = (problem.prototypes[order] - problem.x) * np.sqrt(problem.weight)
    squares = np.einsum("bp,bp->b", steps, steps)
    order, steps, squares = order[squares > 0], steps[squares > 0], squares[squares > 0]
    ceiling, unresolved = problem.highest_cost(), np.inf
    narrowed_at, start = np.inf, 1
    while start < len(order):
        limit = min(best.cost * (1 - gap), ceiling)
        if limit <= problem.channel_penalty:
            break
        if limit < 0.95 * narrowed_at:
            problem, narrowed_at = narrow(problem, limit), limit
        # Near prototypes are paired first: they give the early mixes that prune the rest.
        n_pairs = 4 * WORK_PER_CALL // (len(problem.forest.feature) + len(problem.x) + 200)
        stop = min(len(order), 2 * start, max(int(np.sqrt(start**2 + 2 * n_pairs)), start + 1))
        second, first = np.nonzero(np.arange(start, stop)[:, None] > np.arange(stop))
        sectors = np.zeros((len(first), 9))
        sectors[:, PRODUCT] = (steps[start:stop] @ steps[:stop].T)[second, first]
        sectors[:, FIRST], sectors[:, SECOND] = order[first], order[second + start]
        sectors[:, FIRST_SQUARE] = squares[first]
        sectors[:, SECOND_SQUARE] = squares[second + start]
        sectors[:, HIGH_SHARE], sectors[:, OUTER] = 1.0, np.sqrt(limit - problem.channel_penalty)
        for halving in range(N_HALVINGS + 1 if len(problem.forest.roots) else 0):
            max_work -= len(sectors) * (len(problem.forest.feature) + 300) // SCREEN_SPEEDUP
            again = halving < N_HALVINGS and len(sectors) < min(8 * n_pairs, MAX_SECTORS)
            sectors = _screen(problem, sectors, again)
            if not (again and len(sectors)) or deadline.passed:
                break
        sectors = sectors[np.argsort(sectors[:, INNER], kind="stable")]
        while len(sectors):
            if max_work < 0 or deadline.passed:
                return Outcome(best)
            limit = min(best.cost * (1 - gap), ceiling)
            done, work, (cost, pair, weights), open_bound = _search_sectors(
                problem, sectors, limit, gap
            )
            best = cheaper(best, Mix(cost, np.array(pair), np.array(weights)[:, None]).trimmed())
            sectors, max_work = sectors[done:], max_work - work
            unresolved = min(unresolved, open_bound)
        start = stop
        if start < len(order) and (max_work < 0 or deadline.passed):
            return Outcome(best)
    return Outcome(best, min(best.cost * (1 - gap), unresolved))


@subroutine
def _enclose(sector: Floats, corners: Floats) -> float:
    """Write the weights of four points whose hull holds the sector. Return its outer chord.

    The first two lie on its edges at the inner radius, and the others on them beyond the outer.
    """
    first, product, second = sector[FIRST_SQUARE], sector[PRODUCT], sector[SECOND_SQUARE]
    low, high = sector[LOW_SHARE], sector[HIGH_SHARE]
    # Shares mix the two unit directions, so halving them nearly halves the angle.
    a0, b0 = (1 - low) / np.sqrt(first), low / np.sqrt(second)
    a1, b1 = (1 - high) / np.sqrt(first), high / np.sqrt(second)
    length0 = np.sqrt(max(a0 * a0 * first + 2 * a0 * b0 * product + b0 * b0 * second, 0.0))
    length1 = np.sqrt(max(a1 * a1 * first + 2 * a1 * b1 * product + b1 * b1 * second, 0.0))
    cosine = a0 * a1 * first + (a0 * b1 + a1 * b0) * product + b0 * b1 * second
    cosine /= length0 * length1
    inner, outer = sector[INNER], sector[OUTER] * (1 + 1e-9) / np.sqrt((1 + cosine) / 2)
    near0, near1, far0, far1 = inner / length0, inner / length1, outer / length0, outer / length1
    full0, full1 = 1 / (a0 + b0), 1 / (a1 + b1)
    if not (cosine > -0.99 and min(length0, length1) > 1e-3):  # Nearly opposite directions.
        near0, near1, far0, far1, cosine = 0.0, 0.0, full0, full1, -1.0
    elif far0 * far1 > full0 * full1:
        far0, far1 = full0, full1
    corners[0, 0], corners[0, 1] = a0 * near0, b0 * near0
    corners[1, 0], corners[1, 1] = a1 * near1, b1 * near1
    corners[2, 0], corners[2, 1] = a1 * far1, b1 * far1
    corners[3, 0], corners[3, 1] = a0 * far0, b0 * far0
    return sector[OUTER] * np.sqrt(max(2 - 2 * cosine, 0.0))


@kernel
def _screen(problem: Problem, sectors: Floats, halve: bool) -> Floats:
    """Return the sectors that may be feasible, each cut across its longer side if `halve`."""
    x, ends = problem.x, problem.prototypes
    points = tested_points(problem.forest, len(x))
    lower, upper = np.empty((len(x), LANES)), np.empty((len(x), LANES))
    kept, corners, chords = np.empty((2 * len(sectors), 9)), np.empty((4, 2)), np.empty(LANES)
    n_kept = 0
    for start in range(0, len(sectors), LANES):
        n_lanes = min(LANES, len(sectors) - start)
        for lane in range(n_lanes):
            chords[lane] = _enclose(sectors[start + lane], corners)
            one, other = int(sectors[start + lane, FIRST]), int(sectors[start + lane, SECOND])
            for point in points:
                first, second = ends[one, point] - x[point], ends[other, point] - x[point]
                least = most = corners[0, 0] * first + corners[0, 1] * second
                for corner in range(1, 4):
                    step = corners[corner, 0] * first + corners[corner, 1] * second
                    least, most = min(least, step), max(most, step)
                error = ROUNDING * (abs(x[point]) + abs(least) + abs(most))
                lower[point, lane] = x[point] + least - error
                upper[point, lane] = x[point] + most + error
        possible = may_be_feasible(problem.forest, points, lower, upper, n_lanes)
        for lane in range(n_lanes):
            sector = sectors[start + lane]
            for half in range((1 + halve) * possible[lane]):
                for field in range(9):
                    kept[n_kept, field] = sector[field]
                if halve:
                    side = LOW_SHARE if chords[lane] > sector[OUTER] - sector[INNER] else INNER
                    kept[n_kept, side + half] = (sector[side] + sector[side + 1]) / 2
                n_kept += 1
    return kept[:n_kept]


@kernel
def _search_sectors(
    problem: Problem, sectors: Floats, limit: float, gap: float
) -> tuple[int, int, Any, float]:
    """Search the first sectors for a while.

    Return how many are done, the work, the best mix, and a bound on what stayed unresolved.
    """
    stack, corners = make_stack(problem), np.empty((4, 2))
    best, unresolved = (np.inf, (0, 0), (0.0, 0.0)), np.inf
    done = work = 0
    while done < len(sectors) and work < WORK_PER_CALL:
        sector, done = sectors[done], done + 1
        if problem.channel_penalty + sector[INNER] ** 2 >= limit:
            continue
        _enclose(sector, corners)
        pair = int(sector[FIRST]), int(sector[SECOND])
        (cost, a, b), open_bound, spent = search_polygon(
            problem, pair, sector[FIRST_SQUARE:], corners, (limit, gap), stack
        )
        if cost < best[0]:
            best, limit = (cost, pair, (a, b)), min(limit, cost * (1 - gap))
        work, unresolved = work + spent, min(unresolved, open_bound)
    return done, work, best, unresolved
