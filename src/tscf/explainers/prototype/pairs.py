"""Mixes of two prototypes, as sectors of a disc. Both searches are exact if they finish.

In a channel, the mixes ``x + a * step[i] + b * step[j]`` lie in a plane where cost is squared
radius, so those that beat the best so far form a sector. A product of sectors, one from each
channel, bounds every point's value, so it can be screened. Most sectors, or their halves, fail.

On one channel, `search_pairs` hands what is left to `polygons`. On several, `search_sectors` goes
on halving, which is a branch and bound with ``sum(inner radius ** 2)`` as the bound.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import LANES, ROUNDING, may_be_feasible, narrow
from tscf.explainers.prototype.polygons import make_stack, search_polygon
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, no_mix
from tscf.models.compiled.forest import LEAF, forest_scores
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# A sector that passes the screen is halved and screened again, which is far cheaper than a
# polygon but takes memory.
N_HALVINGS = 9
MAX_SECTORS = 100_000
# Work is counted in tree nodes visited; the screen visits this many boxes for the price of one.
SCREEN_SPEEDUP = 40
# Between two looks at the clock.
WORK_PER_CALL = 3_000_000
# A sector is a row of these. Its shares are the second prototype's part of the direction, and its
# radii are roots of cost. The last three are the inner products of the two directions.
FIRST, SECOND, LOW_SHARE, HIGH_SHARE, INNER, OUTER, FIRST_SQUARE, PRODUCT, SECOND_SQUARE = range(9)

# Products screened in one call. More spread the cost of the call, and fall out of the cache.
BATCH = 4096
# The middles of this many of each batch are scored. More find a cheaper mix sooner.
N_MIDDLES = 32
# What has been halved this often for each channel is a sliver, and is left open.
MAX_HALVINGS = 30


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
            done, work, (cost, pair, weights), open_bound = _search_polygons(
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
def _search_polygons(
    problem: Problem, sectors: Floats, limit: float, gap: float
) -> tuple[int, int, Any, float]:
    """Search the first sectors as polygons, until it is time to look at the clock.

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


def whole_sectors(first: Ints, second: Ints, gram: Floats, budget: float) -> Floats:
    """Return ``(pairs, C, 9)`` sectors out to `budget`, given ``(pairs, C, 3)`` inner products."""
    sectors = np.zeros((*gram.shape[:2], 9))
    sectors[..., FIRST], sectors[..., SECOND] = first[:, None], second[:, None]
    sectors[..., HIGH_SHARE], sectors[..., OUTER] = 1.0, np.sqrt(budget)
    sectors[..., FIRST_SQUARE:] = gram
    return sectors


def screened_points(problem: Problem) -> Ints:
    """Return the points that a tree tests, or that a prototype takes out of bounds."""
    prototypes = problem.prototypes
    matters = (prototypes.min(axis=0) < problem.lower) | (prototypes.max(axis=0) > problem.upper)
    matters[problem.forest.feature[problem.forest.feature != LEAF]] = True
    return np.flatnonzero(matters)


def search_sectors(
    problem: Problem, budget: float, slack: float, max_sectors: float, deadline: Deadline
) -> Outcome:
    """Search all pairs for a distance below `budget`; each later mix must save `slack` more.

    No polygon finishes a sector here, so this suits a few channels and a generous slack.
    """
    problem, order = narrow(problem, budget), problem.nearest_first()
    steps = problem.by_channel((problem.prototypes[order] - problem.x) * np.sqrt(problem.weight))
    products = np.einsum("bjt,cjt->bcj", steps, steps)
    second, first = np.tril_indices(len(order), -1)
    gram = np.stack([products[first, first], products[first, second], products[second, second]], 2)
    # A prototype that leaves a channel as it is takes its partner's place there.
    gram = np.where(
        gram[..., ::2].all(axis=2, keepdims=True), gram, gram.max(axis=2, keepdims=True)
    )
    sectors = whole_sectors(order[first], order[second], gram + (gram[..., :1] == 0), budget)
    is_still = np.diagonal(products).T == 0
    sectors[..., FIRST] = np.where(is_still[first], sectors[..., SECOND], sectors[..., FIRST])
    sectors[..., SECOND] = np.where(is_still[second], sectors[..., FIRST], sectors[..., SECOND])
    points = screened_points(problem)
    stack, best, bound = [(0, sectors)], no_mix(problem.n_channels), np.inf
    while stack and budget > 0 and max_sectors > 0 and not deadline.passed:
        depth, sectors = stack.pop()
        stack += [(depth, sectors[BATCH:])] * (len(sectors) > BATCH)
        max_sectors -= min(len(sectors), BATCH) + BATCH // 8
        if len(halves := screen(problem, points, sectors[:BATCH], budget, True)):
            found = _best_middle(problem, halves[:: len(halves) // N_MIDDLES + 1])
            if found.cost < min(best.cost, budget + slack):
                best, budget = found, min(budget, found.cost - slack)
            if depth < MAX_HALVINGS * problem.n_channels:
                stack.append((depth + 1, halves))
            else:
                bound = min(bound, _least_cost(halves))
    return Outcome(best, min(bound, budget, *(_least_cost(sectors) for _, sectors in stack)))


def _least_cost(sectors: Floats) -> float:
    """Return a distance that no mix in these products of sectors goes below."""
    return float((sectors[..., INNER] ** 2).sum(axis=1).min())


def _best_middle(problem: Problem, sectors: Floats) -> Mix:
    """Return the cheapest feasible mix among the sectors' middles."""
    share = sectors[..., LOW_SHARE : HIGH_SHARE + 1].mean(axis=2)
    weights = np.stack([1 - share, share], 2) / np.sqrt(sectors[..., FIRST_SQUARE::2])
    pairs, channels = sectors[..., :2].astype(int), np.arange(problem.n_channels)
    steps = problem.by_channel(problem.prototypes)[pairs, channels[:, None]]
    change = np.einsum("njb,njbt->njt", weights, steps - problem.by_channel(problem.x)[:, None])
    length = np.sqrt((change**2 * problem.by_channel(problem.weight)).sum(axis=2))
    radius = sectors[..., INNER : OUTER + 1].mean(axis=2)
    factor = np.minimum(radius / np.maximum(length, 1e-150), 1 / weights.sum(axis=2))
    series = problem.x + (change * factor[..., None]).reshape(len(sectors), -1)
    is_feasible = (forest_scores(problem.forest, series) >= 0).all(axis=1)
    is_feasible &= ((series >= problem.lower) & (series <= problem.upper)).all(axis=1)
    if not is_feasible.any():
        return no_mix(problem.n_channels)
    row = np.where(is_feasible, ((factor * length) ** 2).sum(axis=1), np.inf).argmin()
    members = np.unique(pairs[row])
    table = ((pairs[row] == members[:, None, None]) * weights[row]).sum(axis=2) * factor[row]
    return Mix(problem.cost(series[row]), members, table)


@subroutine
def enclose(sector: Floats, corners: Floats) -> float:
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
def screen(problem: Problem, points: Ints, sectors: Floats, budget: float, halve: bool) -> Floats:
    """Return the products that may be feasible within `budget`, cut in two if `halve`.

    The cut goes across the longest side of any channel's sector.
    """
    x, prototypes, n_channels = problem.x, problem.prototypes, problem.n_channels
    length = len(x) // n_channels
    lower, upper = np.empty((len(x), LANES)), np.empty((len(x), LANES))
    kept, lanes = np.empty((2 * len(sectors), n_channels, 9)), np.empty((LANES, n_channels, 9))
    corners, sides = np.empty((4, 2)), np.empty((LANES, 2), np.int64)
    n_kept = n_lanes = 0
    for row in range(len(sectors)):
        left, longest, rank = budget, -1.0, 0
        for channel in range(n_channels):
            left -= sectors[row, channel, INNER] ** 2
        is_allowed = left > 0
        for channel in range(n_channels * is_allowed):
            sector = lanes[n_lanes, channel]
            for field in range(9):
                sector[field] = sectors[row, channel, field]
            sector[OUTER] = min(sector[OUTER], np.sqrt(left + sector[INNER] ** 2))
            chord, depth = enclose(sector, corners), sector[OUTER] - sector[INNER]
            if max(chord, depth) > longest:
                longest, sides[n_lanes, 0] = max(chord, depth), channel
                sides[n_lanes, 1] = LOW_SHARE if chord > depth else INNER
            is_allowed &= min(corners[0, 0] + corners[0, 1], corners[1, 0] + corners[1, 1]) <= 1
            one, other = int(sector[FIRST]), int(sector[SECOND])
            while rank < len(points) and points[rank] < (channel + 1) * length:
                point, rank = points[rank], rank + 1
                first = prototypes[one, point] - x[point]
                second = prototypes[other, point] - x[point]
                least = most = corners[0, 0] * first + corners[0, 1] * second
                for corner in range(1, 4):
                    step = corners[corner, 0] * first + corners[corner, 1] * second
                    least, most = min(least, step), max(most, step)
                error = ROUNDING * (abs(x[point]) + abs(least) + abs(most))
                lower[point, n_lanes] = x[point] + least - error
                upper[point, n_lanes] = x[point] + most + error
                is_allowed &= lower[point, n_lanes] <= problem.upper[point]
                is_allowed &= upper[point, n_lanes] >= problem.lower[point]
        n_lanes += is_allowed
        if n_lanes == LANES or (n_lanes and row == len(sectors) - 1):
            possible = may_be_feasible(problem.forest, points, lower, upper, n_lanes)
            for lane in range(n_lanes):
                for half in range((1 + halve) * possible[lane]):
                    for channel in range(n_channels):
                        for field in range(9):
                            kept[n_kept, channel, field] = lanes[lane, channel, field]
                    if halve:
                        sector, side = kept[n_kept, sides[lane, 0]], sides[lane, 1]
                        sector[side + half] = (sector[side] + sector[side + 1]) / 2
                    n_kept += 1
            n_lanes = 0
    return kept[:n_kept]
