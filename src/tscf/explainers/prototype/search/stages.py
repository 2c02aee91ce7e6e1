"""Choose and chain the search stages for a problem. Each stage starts from the best mix so far."""

import functools

import numpy as np

from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper, no_mix
from tscf.explainers.prototype.search.annealing import anneal_mixes
from tscf.explainers.prototype.search.channels import ChannelSearch
from tscf.explainers.prototype.search.convex import polish
from tscf.explainers.prototype.search.linear import relax_linear, search_linear_channels
from tscf.explainers.prototype.search.pairs import search_pairs
from tscf.explainers.prototype.search.pins import trade_thresholds
from tscf.explainers.prototype.search.rays import nearest_first, search_rays
from tscf.explainers.prototype.search.reach import free_points_bound
from tscf.explainers.prototype.search.settle import settle, settle_for_float32
from tscf.models.trees.forest import Forest
from tscf.utils.deadline import REPAIR_SECONDS, Deadline

FEW_PROTOTYPES = 5
# Pairs get a short try first. If that does not end, annealing gives the long one a better start.
FIRST_PAIRS_WORK = 90_000_000
PAIRS_WORK = 600_000_000
# Where many prototypes are allowed, the best pair is only a start.
GLANCE_WORK = 4_000_000
# The part of the gap that a search may leave. The rest pays for moving off the cell's edge.
SEARCH_GAP_SHARE = 0.8


def search_one(problem: Problem, deadline: Deadline, best: Mix | None = None) -> Outcome:
    """Search the mixes of one prototype; the bound is for those alone."""
    if problem.n_channels == 1:
        return search_rays(problem, deadline, best)
    best = best or no_mix(problem.n_channels)
    if len(problem.shortfall):
        return search_linear_channels(problem, best, deadline)
    return ChannelSearch(problem, best, deadline).one_prototype()


def search_several(
    problem: Problem, best: Mix, gap: float, seed: int, deadline: Deadline
) -> Outcome:
    """Search the mixes of up to `max_prototypes`, starting from `best`."""
    one_channel, is_warped = problem.n_channels == 1, bool(problem.anchor.any())
    outcome = Outcome(best, 0.0)
    if len(problem.shortfall):
        outcome = relax_linear(problem, best, deadline)
        if outcome.is_proved(SEARCH_GAP_SHARE * gap):
            return outcome
        best = outcome.best
    elif not one_channel:
        best = ChannelSearch(problem, best, deadline).blend_prototypes()
    pair_gap, pairs_prove = SEARCH_GAP_SHARE * gap, False
    if one_channel and not is_warped:
        pairs_prove = problem.max_prototypes == 2
        work = FIRST_PAIRS_WORK if problem.max_prototypes <= FEW_PROTOTYPES else GLANCE_WORK
        pairs = search_pairs(problem, best, pair_gap, work, deadline)
        best = pairs.best
        if pairs_prove and pairs.is_proved(gap):
            return outcome.join(pairs)
    best = cheaper(best, _anneal(problem, best, seed, deadline))
    outcome = Outcome(best, outcome.bound)
    if not (len(problem.shortfall) or is_warped or deadline.passed):
        outcome = outcome.join(Outcome(best, free_points_bound(problem, best.cost, deadline)))
    if pairs_prove and not (outcome.is_proved(pair_gap) or deadline.passed):
        outcome = outcome.join(search_pairs(problem, best, pair_gap, PAIRS_WORK, deadline))
    return outcome


def _anneal(problem: Problem, best: Mix, seed: int, deadline: Deadline) -> Mix:
    if best.cost == np.inf:  # Constraints can rule out each prototype alone, and still allow a mix.
        nearest = nearest_first(problem)[: min(problem.max_prototypes, FEW_PROTOTYPES)]
        best = Mix(np.inf, nearest, np.full((len(nearest), problem.n_channels), 0.5 / len(nearest)))
    if problem.anchor.any():  # One of several steps, each along its own warping path.
        return anneal_mixes(problem, best, seed, deadline, 0.25)[0]
    if len(problem.shortfall):
        return anneal_mixes(problem, best, seed, deadline, 0.5)[0]
    # Under a tight limit, which prototypes to use matters most; otherwise, which thresholds.
    effort = 0.5 if problem.max_prototypes <= FEW_PROTOTYPES or problem.n_channels > 1 else 0.05
    starts = anneal_mixes(problem, best, seed, deadline, effort)
    return trade_thresholds(problem, starts, seed, deadline)


def finish(problem: Problem, rounded: Problem, mix: Mix, gap: float) -> Mix:
    """Move a mix inside its cell, so that it also wins in float32 wherever that can be had."""
    if mix.cost == np.inf:
        return mix
    allowance = (1 - SEARCH_GAP_SHARE) * gap / 2
    best = settle_for_float32(problem, rounded, mix, allowance)
    if mix.weights.size > 1 and best.cost > mix.cost * (1 + 2 * allowance):
        # One nudge for all weights cannot back away from two opposite walls.
        same_prototypes = problem._replace(max_prototypes=len(mix.prototypes))
        polished = polish(same_prototypes, mix, Deadline(REPAIR_SECONDS))
        if polished.cost < np.inf:
            best = cheaper(best, settle_for_float32(problem, rounded, polished, allowance))
            mix = polished if settle(problem, mix).cost == np.inf else mix
    return best if best.cost < np.inf else settle(problem, mix)


@functools.cache
def compile_kernels(is_linear: bool, n_channels: int, max_prototypes: int) -> None:
    """Solve a toy problem, so that compiling or loading kernels never eats a call's time limit."""
    size = 2 * n_channels
    x, ones = np.zeros(size), np.ones(size)
    stump = Forest(
        np.array([0]),
        np.array([0, -1, -1]),
        np.array([0.5, 0, 0]),
        np.array([[1, 2], [-1, -1], [-1, -1]]),
        np.array([[0.0], [0.0], [2.0]]),
        np.array([-1.0]),
    )
    ends = np.tile([[1.0, 1.0], [1.0, -1.0], [1.0, 0.5]], (4, n_channels))
    rows = np.eye(int(is_linear), size), np.full(int(is_linear), 0.1)
    problem = Problem(
        x,
        ends,
        -ones,
        ones,
        1e-9 * ones,
        ones,
        x,
        stump,
        *rows,
        0.0,
        0.0,
        n_channels,
        max_prototypes,
    )
    forever = Deadline(np.inf)
    best = search_one(problem, forever).best
    if max_prototypes > 1:
        if n_channels == 1:
            search_pairs(problem, best, 1e-3, PAIRS_WORK, forever)
        _anneal(problem, best, 0, forever)
        if not is_linear:
            free_points_bound(problem, best.cost, forever)
        if n_channels > 1 and not is_linear:
            ChannelSearch(problem, best, forever).blend_prototypes()
    best = finish(problem, problem, best, 1e-3)
    if n_channels > 1:
        polish(problem, best, forever)
