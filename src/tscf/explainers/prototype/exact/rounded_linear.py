"""One prototype, for a linear model with some channels on a grid and some not. Exact.

A channel on the grid offers a few choices of weight, each with its cost and its gain after
rounding. Their combinations are listed, cheapest first. For each, what is left of the shortfall is
a problem of `linear` in the other channels.
"""

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.exact.intervals import Intervals, channel_intervals
from tscf.explainers.prototype.exact.linear import choose_channels
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.models.compiled.forest import Forest, forest_scores
from tscf.utils.deadline import Deadline

# For each prototype. Dearer combinations stay open, and each of these takes about 30 microseconds.
MAX_COMBINATIONS = 1000


def search_rounded_linear(
    problem: Problem, stumps: Forest, on_grid: Bools, best: Mix, deadline: Deadline
) -> Outcome:
    """Search all single prototypes. `stumps` has the margins as only the grid's channels move."""
    trees, bound = problem._replace(forest=stumps), np.inf
    is_rounded, ceiling = np.repeat(on_grid, len(problem.x) // len(on_grid)), problem.highest_cost()
    for ray in problem.nearest_first():
        if deadline.passed:
            return Outcome(best)
        rounded, plain = np.where([is_rounded, ~is_rounded], problem.prototypes[ray], problem.x)
        intervals = channel_intervals(trees, rounded, min(best.cost, ceiling))
        choices, cutoff = _combinations(intervals, on_grid, min(best.cost, ceiling))
        bound = min(bound, cutoff)
        for chosen, margins in zip(choices, forest_scores(intervals.forest, choices.astype(float))):
            spent, weights = intervals.cost[chosen].sum(), intervals.weight[chosen]
            if (limit := min(best.cost, ceiling) - spent) <= 0:
                break
            left = problem.max_channels - int(np.count_nonzero(weights))
            rest = problem._replace(shortfall=-margins, max_channels=left)
            added, open_bound, found = choose_channels(rest, plain, limit)
            best = cheaper(best, Mix(spent + added, np.array([ray]), weights + found[:1]))
            bound = min(bound, spent + open_bound)
    return Outcome(best, min(bound, best.cost))


def _combinations(intervals: Intervals, on_grid: Bools, limit: float) -> tuple[Ints, float]:
    """Return the choices that cost less than `limit`, cheapest first, and where the list ends."""
    first, cutoff = intervals.first, np.inf
    choices = first[None, :-1]
    for channel in np.flatnonzero(on_grid):
        options = np.arange(first[channel], first[channel + 1])
        choices = np.repeat(choices, len(options), axis=0)
        choices[:, channel] = np.resize(options, len(choices))
        costs: Floats = intervals.cost[choices].sum(axis=1)
        order = np.argsort(costs, kind="stable")[: np.count_nonzero(costs < limit)]
        order = order[(choices[order] > first[:-1]).sum(axis=1) <= intervals.max_moved]
        if len(intervals.forest.bias) == 1 and intervals.max_moved > len(on_grid) and len(order):
            # With one margin, a dearer choice is of use only if it gains more.
            margins = forest_scores(intervals.forest, choices[order].astype(float))[:, 0]
            order = order[np.diff(np.maximum.accumulate(margins), prepend=-np.inf) > 0]
        cutoff = costs[order[MAX_COMBINATIONS:]].min(initial=cutoff)
        choices = choices[order[:MAX_COMBINATIONS]]
    return choices, cutoff
