"""Two prototypes on one channel. Exact.

The mixes ``x + a * step[i] + b * step[j]`` that cost less than the best so far form a sector of a
disc. Most `sectors`, or their halves, fail the screen. What is left is searched as `polygons`.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.prototype.boxes import narrow
from tscf.explainers.prototype.exact.polygons import make_stack, search_polygon
from tscf.explainers.prototype.exact.sectors import (
    FIRST,
    FIRST_SQUARE,
    INNER,
    SECOND,
    enclose,
    screen,
    screened_points,
    whole_sectors,
)
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel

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
            points = screened_points(problem)
        # Near prototypes are paired first: they give the early mixes that prune the rest.
        n_pairs = 4 * WORK_PER_CALL // (len(problem.forest.feature) + len(problem.x) + 200)
        stop = min(len(order), 2 * start, max(int(np.sqrt(start**2 + 2 * n_pairs)), start + 1))
        second, first = np.nonzero(np.arange(start, stop)[:, None] > np.arange(stop))
        products = (steps[start:stop] @ steps[:stop].T)[second, first]
        gram = np.array([squares[first], products, squares[second + start]]).T[:, None]
        budget = limit - problem.channel_penalty
        sectors = whole_sectors(order[first], order[second + start], gram, budget)
        for halving in range(N_HALVINGS + 1 if len(problem.forest.roots) else 0):
            max_work -= len(sectors) * (len(problem.forest.feature) + 300) // SCREEN_SPEEDUP
            again = halving < N_HALVINGS and len(sectors) < min(8 * n_pairs, MAX_SECTORS)
            sectors = screen(problem, points, sectors, budget, again)
            if not (again and len(sectors)) or deadline.passed:
                break
        sectors = sectors[np.argsort(sectors[:, 0, INNER], kind="stable"), 0]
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
        enclose(sector, corners)
        pair = int(sector[FIRST]), int(sector[SECOND])
        (cost, a, b), open_bound, spent = search_polygon(
            problem, pair, sector[FIRST_SQUARE:], corners, (limit, gap), stack
        )
        if cost < best[0]:
            best, limit = (cost, pair, (a, b)), min(limit, cost * (1 - gap))
        work, unresolved = work + spent, min(unresolved, open_bound)
    return done, work, best, unresolved
