"""One weight toward one prototype. Exact.

Each *ray*, the line from x to a prototype, is swept for its cheapest feasible point. The best cost
so far cuts the trees down, and most rays then fail the screen without a sweep.
"""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.boxes import ROUNDING, narrow
from tscf.explainers.prototype.exact.screening import LANES, may_be_feasible, tested_points
from tscf.explainers.prototype.exact.sweep import (
    affordable,
    line_cost,
    make_scratch,
    sweep,
)
from tscf.explainers.prototype.problem import Mix, Outcome, Problem
from tscf.utils.deadline import Deadline
from tscf.utils.jit import kernel

# The nearest few set a cost to beat. More find a lower one, but are swept in the whole forest.
N_NEAREST = 8


def search_rays(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    """Return the cheapest feasible point on any ray."""
    order, fixed = problem.nearest_first(), problem.resting_cost() + problem.channel_penalty
    if not len(problem.forest.roots):  # With no trees, a sweep is quicker than the screen.
        best = next(iter(cheapest_rays(problem, order, best.cost, 1.0)), best)
        return Outcome(best, best.cost)
    narrowed, narrowed_at, start = problem, np.inf, 0
    while start < len(order):
        if start and deadline.passed:
            return Outcome(best)
        if best.cost < 0.8 * narrowed_at:
            narrowed, narrowed_at = narrow(narrowed, best.cost), best.cost
        rays = order[start : start + (LANES if best.cost < np.inf else N_NEAREST)]
        start += len(rays)
        if narrowed is not problem:
            rays = rays[_screen(narrowed, rays, best.cost - fixed)]
        best = next(iter(cheapest_rays(narrowed, rays, best.cost, 1.0)), best)
    return Outcome(best, best.cost)


def cheapest_rays(problem: Problem, rays: Ints, limit: float, slack: float) -> list[Mix]:
    """Return the rays' cheapest feasible mixes, cheapest first.

    Each costs less than `limit`, and than `slack` times that of any earlier ray.
    """
    fixed = problem.resting_cost() + problem.channel_penalty
    weights, added = _sweep_rays(problem, rays, limit - fixed, slack)
    ranks = np.argsort(added, kind="stable")[: np.count_nonzero(added < np.inf)]
    weights = np.repeat(weights[:, None], problem.n_channels, axis=1)
    return [Mix(max(fixed + added[i], 0.0), rays[i : i + 1], weights[i : i + 1]) for i in ranks]


@kernel
def _sweep_rays(problem: Problem, rays: Ints, budget: float, slack: float) -> tuple[Floats, Floats]:
    scratch, weights, added = make_scratch(problem.forest), np.empty(len(rays)), np.empty(len(rays))
    for rank in range(len(rays)):
        weights[rank], added[rank] = sweep(problem, problem.prototypes[rays[rank]], budget, scratch)
        budget = min(budget, slack * added[rank])
    return weights, added


@kernel
def _screen(problem: Problem, rays: Ints, budget: float) -> Bools:
    """Tell which rays may be feasible for less than `budget`."""
    x = problem.x
    points = tested_points(problem.forest, len(x))
    lower, upper = np.empty((len(x), LANES)), np.empty((len(x), LANES))
    for lane in range(len(rays)):
        end = problem.prototypes[rays[lane]]
        square, linear, cap = line_cost(problem, end, 0, len(x))
        weight = max(min(cap, affordable(square, linear, budget)), 0.0)
        for point in points:
            reached = x[point] + weight * (end[point] - x[point])
            error = ROUNDING * (abs(x[point]) + abs(reached))
            lower[point, lane] = min(x[point], reached - error)
            upper[point, lane] = max(x[point], reached + error)
    return may_be_feasible(problem.forest, points, lower, upper, len(rays))
