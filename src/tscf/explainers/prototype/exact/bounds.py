"""A lower bound for trees and any number of prototypes, from how far each point can move.

A change of length ``r`` inside the prototypes' cone moves point ``p`` by at most ``r`` times the
length of that point's axis once projected onto the cone. Letting each point move on its own within
that reach is a relaxation, which `branching` solves. Where it is infeasible, ``r**2`` is a bound.
"""

import contextlib

import numpy as np
from scipy.optimize import nnls

from tscf.data.arrays import Floats
from tscf.explainers.prototype.boxes import ROUNDING, ball_box, restrict
from tscf.explainers.prototype.exact.branching import branch_and_bound
from tscf.explainers.prototype.exact.intervals import point_intervals
from tscf.explainers.prototype.problem import Problem
from tscf.models.compiled.forest import LEAF
from tscf.utils.deadline import Deadline

# Each trades the tightness of the bound against its time, about 0.1 s in all.
MAX_PROJECTION_WORK = 150_000_000
BOUND_WORK = 1_000_000
N_BISECTIONS = 6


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
