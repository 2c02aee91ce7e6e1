"""Choose and chain the searches for a problem. Each starts from the best mix so far.

One prototype is solved exactly: along its ray for one channel, and by branch and bound for several.
For more, a linear model's relaxation or the likeliest assignments give a start, the exact searches
over pairs or sets of channels try for a proof, and annealing lowers the cost where none came. A
bound comes last, and each step runs only while ``cost - bound > gap * cost``.
"""

import numpy as np

from tscf.explainers.prototype.exact.bounds import cone_shares, distance_bound
from tscf.explainers.prototype.exact.channel_sets import search_channel_sets
from tscf.explainers.prototype.exact.channels import ChannelSearch
from tscf.explainers.prototype.exact.linear import relax_linear, search_linear_channels
from tscf.explainers.prototype.exact.pairs import search_pairs
from tscf.explainers.prototype.exact.qp import polish
from tscf.explainers.prototype.exact.rays import cheapest_rays, search_rays
from tscf.explainers.prototype.heuristic.active_set import anneal_active_sets
from tscf.explainers.prototype.heuristic.annealing import anneal_mixes
from tscf.explainers.prototype.heuristic.exchange import exchange
from tscf.explainers.prototype.heuristic.greedy import descend, promising_assignments
from tscf.explainers.prototype.margins import no_margins
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, cheaper
from tscf.explainers.prototype.repair import repair
from tscf.utils.deadline import REPAIR_SECONDS, Deadline

# Work is counted in tree nodes visited, so that a search ends at the same point on any machine.
# More of it proves more, and makes the calls that stay unproved slower.
FIRST_CHANNELS_WORK, CHANNELS_WORK, ASSIGNMENTS_WORK = 2_000_000, 50_000_000, 5_000_000
START_PAIRS_WORK, FIRST_PAIRS_WORK, PAIRS_WORK = 4_000_000, 90_000_000, 600_000_000
SECTORS_A_SET = 100_000
# Up to this limit, which prototypes to use matters most; beyond it, which thresholds to cross.
FEW_PROTOTYPES = 5


def search_one(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    """Search the mixes of one prototype; the bound is for those alone."""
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
    outcome = _search_linear(problem, best, deadline) if is_linear else Outcome(best)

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
    """Trees and linear models together: each kind alone gives a bound, and a mix to start from."""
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
        rays = cheapest_rays(problem, problem.nearest_first(), np.inf, 1.0)[:1]
        outcome = (
            outcome.join(Outcome(repair(problem, rays[0], problem.is_feasible)))
            if rays
            else outcome
        )
    return outcome.join(Outcome(anneal(problem, outcome.best, 0, deadline)))


def _search_linear(problem: Problem, best: Mix, deadline: Deadline) -> Outcome:
    unlimited, bound, *_ = relax_linear(problem, best, deadline)
    unlimited = unlimited.limited(problem, best).trimmed()
    if bound < np.inf and len(unlimited.prototypes) <= problem.max_prototypes:
        best = cheaper(best, polish(problem, unlimited, Deadline(REPAIR_SECONDS)))
        best = cheaper(best, repair(problem, unlimited, problem.is_feasible))
    elif bound < np.inf and (problem.n_channels > 1 or problem.max_prototypes > 2):
        best = exchange(problem, best, unlimited, deadline)
    return Outcome(best, bound)


def anneal(problem: Problem, best: Mix, seed: int, deadline: Deadline) -> Mix:
    """Return a mix no dearer than `best`, from the annealers that suit the problem."""
    start = best
    if best.cost == np.inf:  # Constraints can rule out each prototype alone, and still allow a mix.
        nearest = problem.nearest_first()[: min(problem.max_prototypes, FEW_PROTOTYPES)]
        weights = np.full((len(nearest), problem.n_channels), 0.5 / len(nearest))
        start = Mix(np.inf, nearest, weights).limited(problem, best)
    is_warped = problem.anchor.any()  # Then this is one of several steps, and gets less effort.
    has_many = problem.n_channels == 1 and problem.max_prototypes > FEW_PROTOTYPES
    if has_many and not (is_warped or len(problem.shortfall)):
        starts = anneal_mixes(problem, start, seed, deadline, 0.05)
        return cheaper(best, anneal_active_sets(problem, starts, seed, deadline))
    return cheaper(best, anneal_mixes(problem, start, seed, deadline, 0.5 / (1 + is_warped))[0])
