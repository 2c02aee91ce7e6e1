"""Trees on several channels, where few may change: one smaller problem for each set of channels.

With a penalty ``p`` for each channel, a mix that beats the cost ``c`` changes ``k < c / p`` of
them, and has ``c - k * p`` left for distance. Most sets of ``k`` channels fall short even with each
tree's best leaf, or with each point moving on its own. The few that remain are problems with no
penalty, which `sectors` can finish for two prototypes. The least of their bounds holds for all.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import restrict
from tscf.explainers.prototype.exact.bounds import (
    cone_shares,
    distance_bound,
    reachable,
    relaxed_bound,
)
from tscf.explainers.prototype.exact.qp import polish
from tscf.explainers.prototype.exact.sectors import search_sectors
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.models.compiled.forest import LEAF
from tscf.utils.deadline import Deadline

# Tree nodes and points visited in screening all sets of one size, and in bounding those that
# pass. More bounds problems with more channels, and makes those that stay unproved slower.
SCREENING_WORK, BOUNDS_WORK = 9_000_000, 4_000_000
# The sectors of more channels, or the pairs of more prototypes, are too many to finish.
MAX_SET_SIZE, MAX_PAIRS = 2, 200_000
# On two channels that is also so where the gap is less than this share of the distance.
MIN_SLACK = 0.05


def search_channel_sets(
    problem: Problem, best: Mix, gap: float, max_sectors: float, deadline: Deadline
) -> Outcome:
    """Go through the sets, smallest first, screening `max_sectors` for each at most.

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
                least, weights = (
                    max(least, proved),
                    np.zeros((len(mix.prototypes), near.n_channels)),
                )
                weights[:, channels] = mix.weights
                if mix.cost < np.inf:
                    mix = mix._replace(weights=weights)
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
