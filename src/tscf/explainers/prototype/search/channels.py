"""A weight for each channel of a tree model, along directions that stay fixed."""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.forest import narrow
from tscf.explainers.prototype.problem import Mix, Outcome, Problem, highest_cost
from tscf.explainers.prototype.search.branching import branch_and_bound
from tscf.explainers.prototype.search.greedy import local_search, solo_profits
from tscf.explainers.prototype.search.levels import Levels, channel_levels
from tscf.explainers.prototype.search.rays import nearest_first
from tscf.explainers.prototype.search.sweep import resting_cost
from tscf.models.trees.forest import forest_scores
from tscf.utils.deadline import Deadline

# Work is counted in tree nodes visited, so that a search ends at the same point on any machine.
FIRST_PROOF_WORK = 2_000_000
GREEDY_WORK = 8_000_000
LOCAL_SEARCH_WORK = 12_000_000
PROOF_WORK = 40_000_000
N_SCOUTS = 3
N_FINALISTS = 8
N_BLENDS = 48


class ChannelSearch:
    """The best mix so far, and the ways to improve it.

    A *route* names one prototype for each channel.
    """

    def __init__(self, problem: Problem, best: Mix, deadline: Deadline) -> None:
        self.problem, self.best, self.deadline = narrow(problem, best.cost), best, deadline
        self._resting, self._ceiling = resting_cost(problem), highest_cost(problem)
        self._bounds = np.zeros(1)  # on the cost along each route

    def one_prototype(self) -> Outcome:
        """Search all single prototypes. The bound is exact unless the work runs out."""
        n_channels = self.problem.n_channels
        routes = np.repeat(nearest_first(self.problem)[:, None], n_channels, axis=1)
        self._greedy(routes[:N_SCOUTS], GREEDY_WORK)
        proof = self._proof(routes)
        if self._advance(proof, FIRST_PROOF_WORK):
            return Outcome(self.best, self.best.cost)
        self._improve(routes, 1.0)
        if self._advance(proof, PROOF_WORK):
            return Outcome(self.best, self.best.cost)
        return Outcome(self.best, min(self.best.cost, self._bounds.min()))

    def blend_prototypes(self) -> Mix:
        """Let each channel follow its own prototype, from the sets that promise most."""
        routes = self._promising_routes()
        if len(routes):
            self._improve(routes, 0.3)
            self._advance(self._proof(routes), PROOF_WORK // 8)
        return self.best

    def _improve(self, routes: Ints, effort: float) -> None:
        """Try every route greedily, then give ever more work to ever fewer of the best."""
        ranked = self._greedy(routes, int(effort * GREEDY_WORK))[:N_FINALISTS]
        for round_number in range(3):
            work = int(effort * LOCAL_SEARCH_WORK) // (3 * max(len(ranked), 1))
            tried = [self._descend(*entry[1:], work, round_number)[0] for entry in ranked]
            ranked = sorted(tried, key=lambda entry: entry[0])[: (len(ranked) + 1) // 2]

    def _greedy(self, routes: Ints, max_work: int) -> list[tuple[float, Ints, Floats]]:
        tried, n_channels = [], self.problem.n_channels
        for route in routes:
            # From x, greedy moves can stall on a plateau; from the far end they only trim.
            for start in (0.0, 1.0):
                entry, work = self._descend(route, np.full(n_channels, start), 0, 0)
                max_work -= work
                if entry[0] < np.inf or self.best.cost < np.inf:
                    break
            tried += [entry] if entry[0] < np.inf else []
            if self.deadline.passed or (max_work < 0 and self.best.cost < np.inf):
                break
        return sorted(tried, key=lambda entry: entry[0])

    def _descend(
        self, route: Ints, start: Floats, max_work: int, seed: int
    ) -> tuple[tuple[float, Ints, Floats], int]:
        budget = self._limit - self._resting
        levels = self._levels(route, 1.5 * abs(budget), self.problem.fee)
        max_work = 0 if self.deadline.passed else max_work
        added, chosen, work = local_search(levels, start, budget, max_work, seed)
        self._offer(route, levels.weight[chosen], added)
        return (added, route, levels.weight[chosen]), work + len(levels.forest.feature)

    def _advance(self, proof: Iterator[int], max_work: int) -> bool:
        """Run a proof on for about `max_work`, and tell whether it ended."""
        for work in proof:
            max_work -= work
            if max_work < 0 or self.deadline.passed:
                return False
        return True

    def _proof(self, routes: Ints) -> Iterator[int]:
        """Raise `_bounds` in steps, yielding the work done, until none is below the best cost.

        Routes that outlast their share of work are tried again, with more.
        """
        self._bounds = bounds = np.zeros(len(routes))
        share = FIRST_PROOF_WORK // 16
        while bounds.min() < self._limit:
            for rank in np.flatnonzero(bounds < self._limit):
                budget = self._limit - self._resting
                levels = self._levels(routes[rank], budget, self.problem.fee)
                verdict = branch_and_bound(levels, budget, share)
                self._offer(routes[rank], levels.weight[verdict.chosen], verdict.cost)
                bounds[rank] = max(bounds[rank], self._resting + verdict.bound)
                yield verdict.work + len(levels.forest.feature) + len(self.problem.x) // 2
            share = min(4 * share, PROOF_WORK)

    def _promising_routes(self) -> Ints:
        problem, n_channels = self.problem, self.problem.n_channels
        leads = forest_scores(problem.forest, problem.x[None].copy())[0]
        price = 2 * self._limit / max(np.maximum(-leads, 0).sum(), 1e-12)
        affordable = GREEDY_WORK // (len(problem.forest.feature) + len(problem.x))
        rays = nearest_first(problem)[: max(affordable, 2)]
        profits = np.array(
            [
                solo_profits(self._levels(np.full(n_channels, ray), self._limit, 0.0), price)
                for ray in rays
            ]
        )
        # With a fee, only as many channels count as the best mix pays for.
        n_paid = int(min(self._limit / problem.fee, n_channels)) if problem.fee else n_channels
        routes = []
        for seed in np.argsort(-np.sort(profits)[:, -n_paid:].sum(axis=1))[:N_BLENDS]:
            members = [seed]
            for _ in range(min(problem.max_prototypes, n_channels) - 1):
                joint = np.maximum(profits, profits[members].max(axis=0))
                members.append(np.sort(joint)[:, -n_paid:].sum(axis=1).argmax())
            routes.append(tuple(rays[np.array(members)[profits[members].argmax(axis=0)]]))
        return np.array(list(dict.fromkeys(routes)))

    @property
    def _limit(self) -> float:
        return min(self.best.cost, self._ceiling)

    def _levels(self, route: Ints, budget: float, fee: float) -> Levels:
        ends = self.problem.ends.reshape(len(self.problem.ends), len(route), -1)
        end = ends[route, np.arange(len(route))].ravel()
        return channel_levels(self.problem, end, float(budget), float(fee))

    def _offer(self, route: Ints, weights: Floats, added: float) -> None:
        if self._resting + added < self.best.cost:
            prototypes = np.unique(route)
            table = (prototypes[:, None] == route) * weights
            self.best = Mix(self._resting + added, prototypes, table).trimmed()
