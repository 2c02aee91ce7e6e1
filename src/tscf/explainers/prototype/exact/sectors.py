"""The mixes of two prototypes as sectors of a disc, one for each channel.

In a channel, the mixes ``x + a * step[i] + b * step[j]`` lie in a plane where cost is squared
radius. A product of sectors, one from each channel, bounds every point's value, so it can be
screened. Halving what passes is a branch and bound with ``sum(inner radius ** 2)`` as the bound.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import ROUNDING, narrow
from tscf.explainers.prototype.exact.screening import LANES, may_be_feasible
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, no_mix
from tscf.models.compiled.forest import LEAF, forest_scores
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel, subroutine

# A sector is a row of these. Its shares are the second prototype's part of the direction, and its
# radii are roots of cost. The last three are the inner products of the two directions.
FIRST, SECOND, LOW_SHARE, HIGH_SHARE, INNER, OUTER, FIRST_SQUARE, PRODUCT, SECOND_SQUARE = range(9)

# Products screened in one call. More spread the cost of the call, and fall out of the cache.
BATCH = 4096
# The middles of this many of each batch are scored. More find a cheaper mix sooner.
N_MIDDLES = 32
# What has been halved this often for each channel is a sliver, and is left open.
MAX_HALVINGS = 30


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
                first, second = (
                    prototypes[one, point] - x[point],
                    prototypes[other, point] - x[point],
                )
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
