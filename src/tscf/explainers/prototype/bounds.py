"""Lower bounds for trees and several prototypes, from how far each point can move.

A change of length ``r`` inside the prototypes' cone moves point ``p`` by at most ``r`` times the
length of that point's axis once projected onto the cone. Letting each point move on its own within
that reach is a relaxation, which `branching` solves. Where it is infeasible, ``r**2`` is a bound.

Where few channels may change, there is one smaller problem for each set of them. With a penalty
``q`` for each channel, a mix that beats the cost ``c`` changes ``k < c / q`` channels, and has
``c - k * q`` left for distance. Most sets fall short even with each tree's best leaf, or under the
relaxation. The few that remain have no penalty, and `pairs` can finish them for two prototypes.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import nnls

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import ROUNDING, ball_box, restrict
from tscf.explainers.prototype.branching import Intervals, branch_and_bound
from tscf.explainers.prototype.pairs import search_sectors
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.explainers.prototype.qp import polish
from tscf.models.compiled.forest import LEAF
from tscf.utils.deadline import Deadline

# Each trades the tightness of the bound against its time, about 0.1 s in all.
MAX_PROJECTION_WORK = 150_000_000
BOUND_WORK = 1_000_000
N_BISECTIONS = 6
# Tree nodes and points visited in screening all sets of one size, and in bounding those that
# pass. More bounds problems with more channels, and makes those that stay unproved slower.
SCREENING_WORK, BOUNDS_WORK = 9_000_000, 4_000_000
# The sectors of more channels, or the pairs of more prototypes, are too many to finish.
MAX_SET_SIZE, MAX_PAIRS = 2, 200_000
# On two channels that is also so where the gap is less than this share of the distance.
MIN_SLACK = 0.05


def reachable(problem: Problem, limit: float, shares: Floats | None = None) -> Problem:
    """Return the problem without the values and leaves that no mix within `limit` can reach.

    `shares`, from `cone_shares`, narrows it further.
    """
    (near_lower, near_upper), (lower, upper) = ball_box(problem, limit), problem.hull()
    if limit < np.inf and shares is not None and not problem.anchor.any():
        radius = np.sqrt(max(limit - problem.channel_penalty, 0.0) / problem.weight)
        radius += ROUNDING * np.abs(problem.x)
        near_lower, near_upper = problem.x + np.array([[-1], [1]]) * shares * radius
    lower, upper = np.maximum(lower, near_lower), np.minimum(upper, near_upper)
    return problem._replace(forest=restrict(problem.forest, lower, upper), lower=lower, upper=upper)


def cone_shares(problem: Problem, limit: float, deadline: Deadline) -> Floats:
    """Return the most of its length that a mix can spend on each point, downward and upward.

    That is the length of the point's axis once projected onto the prototypes' cone. It is worked
    out for the points that the trees test within `limit`, and left at one where that takes long.
    """
    shares, length = np.ones((2, len(problem.x))), len(problem.x) // problem.n_channels
    if problem.anchor.any():  # `reachable` has no use for them along a warping path.
        return shares
    tested = np.unique(restrict(problem.forest, *ball_box(problem, limit)).feature)
    if len(tested) * len(problem.prototypes) * length * min(length, 30) > MAX_PROJECTION_WORK:
        return shares
    steps = (problem.prototypes - problem.x) * np.sqrt(problem.weight)
    for point in tested[tested != LEAF]:
        if deadline.passed:
            break
        first = point - point % length
        cone, axis = steps[:, first : first + length].T, np.arange(length) == point % length
        cone = cone / np.maximum(np.linalg.norm(cone, axis=0), 1e-300)
        for side, sign in enumerate((-1.0, 1.0)):
            with contextlib.suppress(RuntimeError):  # Without a projection, the share stays one.
                projection = cone @ nnls(cone, sign * axis)[0]
                if ((sign * axis - projection) @ cone).max() < 1e-10:  # Only the optimum bounds.
                    shares[side, point] = np.linalg.norm(projection) + 1e-6
    return shares


def distance_bound(problem: Problem, budget: float, shares: Floats, deadline: Deadline) -> float:
    """Return a bound, up to `budget`, on the distance of any feasible mix."""
    free = problem._replace(channel_penalty=0.0)
    low, high = 0.0, np.sqrt(max(min(budget, free.highest_cost()), 0.0))
    for step in range(N_BISECTIONS + 1):
        if deadline.passed:
            break
        radius = (low + high) / 2 if step else high
        proved = relaxed_bound(reachable(free, radius**2, shares), radius**2)
        if proved == radius**2 and not step:
            return budget
        low, high = max(low, np.sqrt(max(proved, 0.0))), high if proved == radius**2 else radius
    return float(low**2)


def relaxed_bound(near: Problem, budget: float, max_work: int = BOUND_WORK) -> float:
    """Return a bound, up to `budget`, on the distance in a `reachable` problem."""
    intervals = point_intervals(near, near.lower, near.upper)[0]
    cost, _, bound, _ = branch_and_bound(intervals, budget, max_work)
    return min(bound, cost, budget)


def point_intervals(problem: Problem, lower: Floats, upper: Floats) -> tuple[Intervals, Ints, Any]:
    """Return the choices of the relaxation in which each point moves on its own inside a box.

    Also return each group's point, and the change at which each interval begins.
    """
    forest = restrict(problem.forest, lower, upper)
    splits = np.flatnonzero(forest.feature != LEAF)
    # Complex numbers sort by point and then by threshold, many times faster than rows do.
    pairs, pair_of = np.unique(
        forest.feature[splits] + 1j * forest.threshold[splits], return_inverse=True
    )
    points, group_of, counts = np.unique(
        pairs.real.astype(np.int64), return_inverse=True, return_counts=True
    )
    first = np.concatenate([[0], np.cumsum(counts + 1)])
    below = np.arange(len(pairs)) + group_of
    beyond = pairs.imag - problem.x[points[group_of]]
    distance = np.zeros(first[-1])
    distance[np.where(beyond < 0, below, below + 1)] = np.abs(beyond)
    home = first[:-1] + np.bincount(group_of[beyond < 0], minlength=len(points))
    forest.feature[splits], forest.threshold[splits] = group_of[pair_of], below[pair_of] + 0.5
    cost = np.repeat(problem.weight[points], counts + 1) * distance**2
    edges = np.full(first[-1], -np.inf)
    edges[below + 1] = beyond
    return Intervals(forest, first, home, cost, distance, 2 * len(first)), points, edges


def search_channel_sets(
    problem: Problem, best: Mix, gap: float, max_sectors: float, deadline: Deadline
) -> Outcome:
    """Search the sets of channels, smallest first, and screen at most `max_sectors` for each.

    With no such limit, sets that have no prospect of being finished are left out.
    """
    shares, ceiling = cone_shares(problem, best.cost, deadline), problem.highest_cost()
    distance = distance_bound(problem, best.cost - problem.channel_penalty, shares, deadline)
    bound, size = np.inf, len(problem.x) + len(problem.forest.feature)
    has_pairs = problem.max_prototypes == 2 and len(problem.prototypes) ** 2 < 2 * MAX_PAIRS
    for count in range(1, problem.max_channels + 1):
        paid = count * problem.channel_penalty
        if (budget := min(best.cost * (1 - gap), ceiling) - paid) <= distance:
            break
        near = reachable(problem._replace(channel_penalty=0.0), budget, shares)
        if deadline.passed or math.comb(problem.n_channels, count) * size > SCREENING_WORK:
            return Outcome(best, min(bound, paid + distance))
        sets = _possible_sets(near, count)
        if count > MAX_SET_SIZE and next(sets, None) is not None:
            return Outcome(best, min(bound, paid + distance))
        for channels in (listed := list(sets)):
            least = distance
            if not deadline.passed:
                work = BOUNDS_WORK // len(listed)
                least = max(least, relaxed_bound(_only(near, channels), budget, work))
            slack = gap * min(best.cost, ceiling)
            has_prospect = max_sectors < np.inf or count == 1 or slack > MIN_SLACK * budget
            if has_pairs and has_prospect and least < budget and not deadline.passed:
                only = _only(problem, channels)
                mix, proved, *_ = search_sectors(only, budget, 0.9 * slack, max_sectors, deadline)
                least = max(least, proved)
                if mix.cost < np.inf:
                    mix = mix._replace(weights=mix.weights @ np.eye(near.n_channels)[channels])
                    mix = mix._replace(cost=problem.cost(problem.series(mix)))
                    best = cheaper(best, cheaper(mix, polish(problem, mix, deadline)))
            budget = min(best.cost * (1 - gap), ceiling) - paid
            bound = min(bound, paid + least if least < budget else np.inf)
    return Outcome(best, min(bound, best.cost * (1 - gap)))


def _possible_sets(near: Problem, count: int) -> Iterator[Ints]:
    """Yield the sets of channels with which each tree's best leaf adds up to enough."""
    for channels in map(np.array, itertools.combinations(range(near.n_channels), count)):
        forest = restrict(near.forest, *_box(near, channels))
        values = np.where(forest.feature[:, None] == LEAF, forest.value, -np.inf)
        if (forest.bias + np.maximum.reduceat(values, forest.roots).sum(axis=0) >= 0).all():
            yield channels


def _box(problem: Problem, channels: Ints) -> Floats:
    """Return the lower and upper ends of the box in which only these channels move."""
    box = problem.by_channel(np.array([problem.x, problem.x]))
    box[:, channels] = problem.by_channel(np.array([problem.lower, problem.upper]))[:, channels]
    return box.reshape(2, -1)


def _only(problem: Problem, channels: Ints) -> Problem:
    """Return the problem of some channels, with the others fixed at x and no penalty."""
    points = np.arange(len(problem.x)).reshape(problem.n_channels, -1)[channels].ravel()
    forest = restrict(problem.forest, *_box(problem, channels))
    feature = np.where(forest.feature == LEAF, LEAF, np.searchsorted(points, forest.feature))
    fields = ("x", "prototypes", "lower", "upper", "weight", "anchor", "slopes")
    return problem._replace(
        **{name: getattr(problem, name).take(points, axis=-1) for name in fields},
        forest=forest._replace(feature=feature),
        channel_penalty=0.0,
        n_channels=len(channels),
        max_channels=len(channels),
    )
