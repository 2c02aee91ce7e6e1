"""One prototype on one channel, exactly."""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import LANES, may_win, narrow, tested_points
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, no_mix
from tscf.explainers.prototype.search.sweep import (
    affordable,
    line_cost,
    make_scratch,
    resting_cost,
    sweep,
)
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel

# The nearest few set a cost to beat, which prunes the trees for all the others.
N_SCOUTS = 8


def search_rays(problem: Problem, deadline: Deadline, best: Mix | None = None) -> Outcome:
    """Return the cheapest win on the line to any prototype."""
    best = best or no_mix(problem.n_channels)
    order = nearest_first(problem)
    narrowed, narrowed_at = problem, np.inf
    start = 0
    while start < len(order):
        if start and deadline.passed:
            return Outcome(best, 0.0)
        if best.cost < 0.8 * narrowed_at:
            narrowed, narrowed_at = narrow(narrowed, best.cost), best.cost
        rays = order[start : start + (LANES if best.cost < np.inf else N_SCOUTS)]
        start += len(rays)
        if narrowed is not problem:
            rays = _promising(narrowed, rays, best.cost - problem.fee)
        weights, costs = sweep_rays(narrowed, rays, best.cost - problem.fee, 1.0)
        if len(rays) and costs.min() < np.inf:
            best = _ray_mix(problem, rays, weights, costs, int(costs.argmin()))
    return Outcome(best, best.cost)


def cheapest_rays(problem: Problem, count: int, n_tried: int, slack: float) -> list[Mix]:
    """Return up to `count` of the cheapest wins toward the `n_tried` nearest prototypes.

    None costs more than `slack` times the cheapest.
    """
    rays = nearest_first(problem)[:n_tried]
    weights, costs = sweep_rays(problem, rays, np.inf, slack)
    ranks = np.argsort(costs, kind="stable")[:count]
    return [_ray_mix(problem, rays, weights, costs, rank) for rank in ranks if costs[rank] < np.inf]


def _ray_mix(problem: Problem, rays: Ints, weights: Floats, costs: Floats, rank: int) -> Mix:
    """Return one of `sweep_rays`'s results as a mix."""
    return Mix(costs[rank] + problem.fee, rays[rank : rank + 1], np.full((1, 1), weights[rank]))


def nearest_first(problem: Problem) -> Ints:
    """Return the prototypes in order of their distance from x."""
    return np.argsort(_distances(problem), kind="stable")


@kernel
def _distances(problem: Problem) -> Floats:
    distances = np.empty(len(problem.ends))
    for ray in range(len(distances)):
        distances[ray] = line_cost(problem, problem.ends[ray], 0, len(problem.x))[0]
    return distances


@kernel
def sweep_rays(problem: Problem, rays: Ints, limit: float, slack: float) -> tuple[Floats, Floats]:
    """Return each ray's winning weight and its cost without fees.

    A cost is infinite unless it is below `limit`, and below `slack` times every earlier one.
    """
    scratch, resting = make_scratch(problem.forest), resting_cost(problem)
    weights, costs = np.empty(len(rays)), np.empty(len(rays))
    for rank in range(len(rays)):
        weights[rank], added = sweep(problem, problem.ends[rays[rank]], limit - resting, scratch)
        costs[rank] = max(resting + added, 0.0)
        limit = min(limit, slack * costs[rank])
    return weights, costs


@kernel
def _promising(problem: Problem, rays: Ints, limit: float) -> Ints:
    """Drop the rays that cannot win within `limit` even if each tree gave its best leaf."""
    x, budget = problem.x, limit - resting_cost(problem)
    points = tested_points(problem.forest, len(x))
    lower, upper = np.empty((len(x), LANES)), np.empty((len(x), LANES))
    for lane in range(len(rays)):
        end = problem.ends[rays[lane]]
        square, pull, cap = line_cost(problem, end, 0, len(x))
        weight = max(min(cap, affordable(square, pull, budget)), 0.0)
        for point in points:
            reached = x[point] + weight * (end[point] - x[point])
            lower[point, lane] = min(x[point], reached - problem.clearance[point])
            upper[point, lane] = max(x[point], reached + problem.clearance[point])
    possible = may_win(problem.forest, points, lower, upper, len(rays))
    kept, count = np.empty(len(rays), np.int64), 0
    for lane in range(len(rays)):
        kept[count] = rays[lane]
        count += possible[lane]
    return kept[:count]
