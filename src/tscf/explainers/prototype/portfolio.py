"""Choose and chain the searches for a problem. Each starts from the best mix so far.

One prototype is solved exactly: along its ray for one channel, and by branch and bound for several.
For more, a linear model's relaxation or the likeliest assignments give a start, the exact searches
over pairs or sets of channels try for a proof, and annealing lowers the cost where none came. A
bound comes last, and each step runs only while ``cost - bound > gap * cost``.
"""

import functools

import numpy as np

from tscf.dtw import dtw_distance, dtw_path
from tscf.explainers.prototype.annealing import FEW_PROTOTYPES, anneal
from tscf.explainers.prototype.bounds import (
    cone_shares,
    distance_bound,
    relaxed_bound,
    search_channel_sets,
)
from tscf.explainers.prototype.boxes import cell_of, restrict
from tscf.explainers.prototype.channels import ChannelSearch, descend, promising_assignments
from tscf.explainers.prototype.grid import Grid, search_rounded
from tscf.explainers.prototype.linear import search_linear_channels, search_linear_mixes
from tscf.explainers.prototype.pairs import search_pairs, search_sectors
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, no_margins, no_mix
from tscf.explainers.prototype.qp import polish, repair
from tscf.explainers.prototype.rays import cheapest_rays, search_rays
from tscf.models.compiled.forest import LEAF, Forest
from tscf.utils.deadline import Deadline

# Work is counted in tree nodes visited, so that a search ends at the same point on any machine.
# More of it proves more, and makes the calls that stay unproved slower.
FIRST_CHANNELS_WORK, CHANNELS_WORK, ASSIGNMENTS_WORK = 2_000_000, 50_000_000, 5_000_000
START_PAIRS_WORK, FIRST_PAIRS_WORK, PAIRS_WORK = 4_000_000, 90_000_000, 600_000_000
SECTORS_A_SET = 100_000


def search_one(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    """Search the mixes of one prototype, and return a bound that is for those alone."""
    if problem.n_channels == 1:
        return search_rays(problem, best, deadline)
    if len(problem.shortfall) and len(problem.forest.bias):
        return _search_both_kinds(problem._replace(max_prototypes=1), best, deadline)
    if len(problem.shortfall):
        return search_linear_channels(problem, best, deadline)
    assignments = np.repeat(problem.nearest_first()[:, None], problem.n_channels, axis=1)
    search = ChannelSearch(problem, assignments, best)
    if not search.run(FIRST_CHANNELS_WORK, deadline).is_proved(0.0):
        descend(search, deadline)
    return search.run(CHANNELS_WORK, deadline)


def search_several(
    problem: Problem, best: Mix, gap: float, seed: int, deadline: Deadline
) -> Outcome:
    """Search the mixes of up to `max_prototypes`, to within a relative `gap`."""
    is_linear, is_warped = len(problem.shortfall) > 0, problem.anchor.any()
    has_pairs = problem.n_channels == 1 and not is_warped
    pairs_prove = has_pairs and problem.max_prototypes == 2
    outcome = search_linear_mixes(problem, best, deadline) if is_linear else Outcome(best)

    def is_open() -> bool:
        return not (outcome.is_proved(gap) or deadline.passed)

    if problem.n_channels > 1 and not is_linear and is_open():
        search = ChannelSearch(problem, promising_assignments(problem, best, deadline), best)
        outcome = Outcome(search.run(ASSIGNMENTS_WORK, deadline).best)
    has_sets = problem.n_channels > 1 and problem.counts_channels and not (is_linear or is_warped)
    bounded_at = np.nan
    if has_sets and problem.max_prototypes == 2 and is_open():  # This mostly ends in a proof.
        outcome = outcome.join(bound_trees(problem, outcome.best, gap, SECTORS_A_SET, deadline))
        bounded_at = outcome.best.cost
    if has_pairs and is_open():
        work = FIRST_PAIRS_WORK if problem.max_prototypes <= FEW_PROTOTYPES else START_PAIRS_WORK
        pairs = search_pairs(problem, outcome.best, gap, work, deadline)
        outcome = outcome.join(pairs if pairs_prove else Outcome(pairs.best))
    is_convex = not (
        len(problem.forest.bias) or (problem.counts_channels and problem.n_channels > 1)
    )
    if is_open() and (not is_convex or outcome.best.cost == np.inf):
        outcome = outcome.join(Outcome(anneal(problem, outcome.best, seed, deadline)))
    if len(problem.forest.bias) and not is_warped and outcome.best.cost != bounded_at and is_open():
        outcome = outcome.join(bound_trees(problem, outcome.best, gap, SECTORS_A_SET, deadline))
    if pairs_prove and is_open():  # Annealing has given it a lower cost to beat.
        outcome = outcome.join(search_pairs(problem, outcome.best, gap, PAIRS_WORK, deadline))
    return outcome


def bound_trees(
    problem: Problem, best: Mix, gap: float, max_sectors: float, deadline: Deadline
) -> Outcome:
    """Bound the mixes of several prototypes, by sets of channels where those are counted."""
    if problem.n_channels > 1 and problem.counts_channels and not len(problem.shortfall):
        return search_channel_sets(problem, best, gap, max_sectors, deadline)
    shares, penalty = cone_shares(problem, best.cost, deadline), problem.channel_penalty
    return Outcome(best, penalty + distance_bound(problem, best.cost - penalty, shares, deadline))


def _search_both_kinds(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    """Search under trees and linear models, each of which alone gives a bound and a start."""
    outcome, none = Outcome(best), no_margins(len(problem.x))
    trees_only = problem._replace(slopes=none.slopes, shortfall=none.shortfall)
    for part in (problem._replace(forest=none.forest), trees_only):
        mix, bound, *_ = search_one(part, best, deadline)
        if mix.cost < np.inf:
            mix = cheaper(repair(problem, mix, problem.is_feasible), polish(problem, mix, deadline))
        outcome = outcome.join(Outcome(mix, bound))
    if outcome.is_proved(1e-5):
        return outcome
    if problem.max_channels == problem.n_channels:  # One weight for all channels is a start too.
        for ray in cheapest_rays(problem, problem.nearest_first(), np.inf, 1.0)[:1]:
            outcome = outcome.join(Outcome(repair(problem, ray, problem.is_feasible)))
    return outcome.join(Outcome(anneal(problem, outcome.best, 0, deadline)))


@functools.cache
def warm_up(
    has_trees: bool,
    is_linear: bool,
    n_channels: int,
    max_prototypes: int,
    is_warped: bool,
    is_hurried: bool,
    on_grid: bool = False,
) -> None:
    """Compile or load the kernels that such a problem needs, outside any time limit.

    It runs each search on a toy problem. Unless the time limit `is_hurried`, kernels that most
    calls never need wait for one that does.
    """
    ones, forever = np.ones(2 * n_channels), Deadline(np.inf)
    splits = np.array([0, LEAF, LEAF]), np.array([0.5, 0, 0]), np.array([[1, 2]] * 3)
    stump = Forest(np.array([0]), *splits, np.array([[0.0], [0], [2]]), -ones[:1])
    prototypes = np.tile([[1.0, 1.0], [1.0, -1.0], [1.0, 0.5]], (4, n_channels))
    forest = stump if has_trees else no_margins(0).forest
    margins = forest, np.eye(int(is_linear), len(ones)), np.full(int(is_linear), 0.1)
    box = 0 * ones, prototypes, -ones, ones, ones, 0 * ones
    problem = Problem(*box, *margins, 0.0, 0.0, n_channels, max_prototypes, n_channels)
    best = search_one(problem, no_mix(n_channels), forever).best
    restrict(stump, -ones, ones)
    if is_hurried:
        cell_of(stump, ones)
    problem.is_feasible(ones)
    if on_grid:
        grid = Grid(0 * ones, -ones, ones, ones / 4, np.nan * ones)
        grid.round(ones)
        search_rounded(problem, grid, np.inf, forever)
    if n_channels > 1 and has_trees and is_hurried:
        descend(ChannelSearch(problem, np.zeros((1, n_channels), int), best), forever)
    if n_channels > 1 and has_trees and is_linear:
        cheapest_rays(problem, np.arange(1), np.inf, 1.0)
    if max_prototypes > 2 - is_hurried or (n_channels > 1 and has_trees and is_linear):
        anneal(problem, best, 0, forever)
    if max_prototypes > 1:
        if n_channels == 1:
            search_pairs(problem, best, 1e-3, np.inf, forever)
        if has_trees:
            relaxed_bound(problem, best.cost)
        if has_trees and n_channels > 1 and max_prototypes == 2:
            search_sectors(problem, 1.0, 0.1, 1, forever)
    for function in (dtw_path, dtw_distance) * is_warped:
        function(ones[None], ones[None])
