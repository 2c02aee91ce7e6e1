"""Find a cheap set of pieces that is as firm as asked, by large-neighbourhood search.

    minimise cost(pieces)  subject to  robustness(project(blend(x, pieces))) >= required

1. Score whole donors, which gives a valid answer at once, and some of their channels.
2. In each round, score single edits in one batch and their best combinations in another, and move
   to the best of all. Until some answer is firm enough, only robustness counts.
3. Scale the weights down, and take out pieces for as long as the answer stays firm.

The best answer is kept throughout, so the search can stop at any time. The idea of following a real
series of the other class over one window is from Delaney, Greene and Keane (2021), "Instance-based
counterfactual explanations for time series classification".
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.explainers.splice import edits
from tscf.explainers.splice.pieces import (
    COUNT,
    LINEAR,
    PIECE,
    POINTS,
    SQUARES,
    STUMPS,
    Material,
    Records,
    blend,
    log_cost,
    overlap,
)
from tscf.explainers.splice.surrogate import Fit
from tscf.models.batching import chunks
from tscf.query import Query
from tscf.targets import BARELY

N_WHOLE_DONORS = 3
N_ROUNDS, N_EDITS, N_COMBINATIONS = 6, 48, 12
N_DROPS = 12
BIG_STEP = 0.3
N_STALLS, MAX_ROUNDS = 3, 40
FRESH = 0.5
UNCLIMBED, EFFORT, MAX_STEPS = 0.3, 2000, 64
PRICES, FIRST_PRICES, REACHING_PRICES = (2.0, 6.0), (2.0, 2.5), (4.0, 40.0)
SHORTFALL = 8.0
TRUST = 0.7
SHORTEST, SHORTEST_SHARE = 4, 0.03
AIM = 0.3


class Candidate(NamedTuple):
    """A set of pieces, the allowed series that it makes, and how that did."""

    pieces: Records
    series: Floats
    robustness: float
    log_cost: float


class Search:
    """One search. `best` is the cheapest candidate that is firm enough, or else the firmest."""

    def __init__(self, query: Query, material: Material, nearest: Floats) -> None:
        self.nearest = nearest
        self.query, self.material, self.fit = query, material, Fit()
        self.goal, limits = max(query.required, BARELY), query.constraints
        self.best = self.present = Candidate(np.zeros(0, PIECE), query.x, -np.inf, np.inf)
        self.most = np.array([limits.max_points or np.inf, limits.max_stretches or np.inf], float)
        length = query.x.shape[1]
        self.shortest = int(
            min(max(SHORTEST, SHORTEST_SHARE * length), length, self.most[0] / 2 + 0.5)
        )
        # From labels alone, a series is also tried scaled back and under noise.
        self.rows_each = sum(
            (1 + part.model.follows_predict) * (1 if part.is_graded or not query.required else 4)
            for part in query.goal.parts
        )

    def run(self) -> Candidate:
        """Return the best candidate that the budget allows."""
        self._start()
        rounds_left, stalls = N_ROUNDS, 0
        for _ in range(MAX_ROUNDS):
            before = self.best
            if not rounds_left or not self._round(rounds_left):
                break
            if before.robustness >= self.goal:
                rounds_left -= before.log_cost - self.best.log_cost < BIG_STEP
                continue
            is_gain = self.best.robustness - before.robustness > 0.02 * (
                self.goal - before.robustness
            )
            stalls = 0 if is_gain else stalls + 1
            if stalls == N_STALLS:
                if self.best.robustness <= 0:
                    break
                self.goal, self.present = self.best.robustness, self.best
        if self.best.robustness > 0:
            self.goal = min(self.goal, self.best.robustness)
            self._shrink()
            self._prune()
        return self.best

    @property
    def _affordable(self) -> int:
        return self.query.budget.affordable // self.rows_each

    def _progress(self, robustness: Floats | float) -> Floats:
        return np.maximum(1 + (robustness - self.goal) / max(self.goal - self.at_x, 0.02), -1.0)

    def _blend(self, pieces: Records, sets: Bools | None = None) -> tuple[Floats, Floats]:
        """Return the series that the `sets` of pieces make, and each piece's sums."""
        sets = np.zeros((0, len(pieces)), bool) if sets is None else np.ascontiguousarray(sets)
        batch, sums = np.repeat(self.query.x[None], len(sets) + 1, 0), np.empty((len(pieces), 5))
        blend(pieces, sets, self.material, batch, sums)
        return batch[:-1], sums

    def _score(self, pieces: Records, sets: Bools) -> tuple[Floats, Floats]:
        """Return the robustness and the log cost of the first `sets`, as many as are affordable."""
        robustness, costs, limits = np.zeros(0), np.zeros(0), self.query.constraints
        for rows in chunks(len(sets), self.query.x.size):
            part = sets[rows][: self._affordable]
            if not len(part):
                break
            batch, sums = self._blend(pieces, part)
            batch = batch if limits.is_box else limits.project(batch)
            reached, cost = self.query.measure(batch), log_cost(*(part @ sums[:, :3]).T)
            i = np.lexsort((cost, -np.minimum(reached, self.goal)))[0]
            if self._rank(reached[i], cost[i]) < self._rank(*self.best[2:]):
                self.best = Candidate(pieces[part[i]], batch[i].copy(), reached[i], cost[i])
            robustness, costs = np.append(robustness, reached), np.append(costs, cost)
        return robustness, costs

    def _rank(self, robustness: float, cost: float) -> tuple[float, float]:
        return -min(robustness, self.goal), cost

    def _move(
        self, pieces: Records, sets: Bools, robustness: Floats, costs: Floats, price: float
    ) -> None:
        """Make the best of some scored sets the present one, unless that is better still."""
        reached = np.append(robustness, self.present.robustness)
        shortfall = -np.log(self._progress(reached).clip(1e-9, 1))
        i = (np.append(costs, self.present.log_cost) + price * shortfall).argmin()
        if i < len(costs):
            self.present = Candidate(pieces[sets[i]], self.query.x, reached[i], costs[i])

    def _start(self) -> None:
        """Score x, whole donors and their most promising channels; then pieces on their own."""
        query, points, stumps = self.query, self.material.points, self.material.stumps
        pieces = self._whole_donors()
        first = np.array([pieces["donor"] == 0, np.zeros(len(pieces), bool)])
        found = self._score(pieces, first)[0]
        self.at_x = found[1] if len(found) > 1 else -1.0
        promise = np.maximum(stumps.max(axis=2), 0)
        exact = query.gradient((query.x + self.nearest) / 2) if self._affordable else None
        if exact is not None:
            points["slope"] = exact[1]
            promise = np.abs(exact[1] * (self.nearest - query.x))
        promise = promise * query.constraints.editable
        self.chances = np.cumsum(
            promise / (promise.sum() or 1)
            + 0.3 * query.constraints.editable / query.constraints.editable.sum()
        )
        sums = self._blend(pieces)[1]
        order = np.argsort(
            -sums[:, STUMPS if exact is None else LINEAR] / np.sqrt(sums[:, SQUARES] + 1e-300)
        )
        pieces, parts = pieces[order], []
        for donor in np.unique(pieces["donor"]):
            own = pieces["donor"] == donor
            parts += [
                own & (own.cumsum() <= count)
                for count in 4 ** np.arange(int(np.log2(own.sum() * 4 - 1) // 2), -1, -1)
            ]
        sets = np.array(parts, bool).reshape(len(parts), len(pieces))[: self._affordable // 6]
        robustness, costs = self._score(pieces, sets)
        self.present = Candidate(pieces[:0], query.x, self.at_x, np.inf)
        n_edits = min(N_EDITS, self._affordable // 8)
        tried = self._propose(n_edits // 2, FIRST_PRICES)
        gains = self._progress(self._score(tried, np.eye(len(tried), dtype=bool))[0])
        self.fit.add(self._blend(tried)[1][: len(gains), STUMPS:], gains)
        self._round(N_ROUNDS)
        self._move(pieces, sets, robustness, costs, SHORTFALL)
        if not len(self.present.pieces) or self.present.robustness <= self.at_x:
            self.present = self.best

    def _whole_donors(self) -> Records:
        """Return a piece for each run of points that one of the first donors can replace."""
        points, channels, donors = self.material[:3]
        length = min(points.shape[1], donors.shape[2])
        shut = np.isnan(donors[:N_WHOLE_DONORS, :, :length]) | (points["is_open"][:, :length] == 0)
        for c in np.flatnonzero(channels["leader"] != np.arange(len(channels))):
            shut[:, channels["leader"][c]] |= shut[:, c]
        shut[:, channels["leader"] != np.arange(len(channels))] = True
        donor, channel, edges = np.nonzero(np.diff(shut, prepend=True, append=True))
        pieces = np.zeros(len(edges) // 2, PIECE)
        pieces["donor"], pieces["channel"], pieces["weight"] = donor[::2], channel[::2], 1.0
        pieces["start"], pieces["stop"] = edges[::2], edges[1::2]
        return pieces

    def _propose(self, count: int, prices: tuple[float, float]) -> Records:
        """Return pieces to put in. `self.parents` has the one that each replaces, or -1."""
        rng, present, length = self.query.rng, self.present.pieces, self.query.x.shape[1]
        place, size, weight, parent, price, effort, is_climbed = rng.random((7, count))
        new = np.zeros(count + 1, PIECE)
        channel, middle = np.divmod(np.searchsorted(self.chances, place * self.chances[-1]), length)
        lengths = (self.shortest * (min(length, self.most[0]) / self.shortest) ** size**0.7).astype(
            int
        )
        new["channel"][:-1] = self.material.channels["leader"][channel]
        new["start"][:-1] = starts = np.clip(middle - lengths // 2, 0, length - lengths)
        new["stop"][:-1], new["weight"][:-1] = starts + lengths, np.minimum(0.4 + weight, 1)
        parents, sums = np.full(count, -1), self._blend(present)[1]
        totals = np.append(sums[:, :3].sum(axis=0), self._progress(self.present.robustness))
        if len(present):
            n_fresh = int(FRESH * count)
            is_full = totals[POINTS] + self.shortest > self.most[0] or totals[COUNT] >= self.most[1]
            first = 0 if is_full else n_fresh
            parents[first:] = parent[first:] * len(present)
            new[n_fresh:-1] = present[parents[n_fresh:]]
        worth = np.zeros((len(present) + 1, 5))
        worth[:-1, :3], worth[:-1, 3] = sums[:, :3], sums[:, STUMPS:] @ self.fit.weights
        edits.climb(
            new,
            parents,
            prices[0] * (prices[1] / prices[0]) ** price,
            EFFORT * effort * (is_climbed > UNCLIMBED) * self.fit.weights.any(),
            rng.random((count, MAX_STEPS, 4)),
            present,
            worth,
            totals,
            self.fit.weights,
            self.shortest,
            self.most,
            self.material,
            self.query.x.copy(),
        )
        self.parents = parents
        return new[:-1]

    def _round(self, rounds_left: int) -> bool:
        """Score edits and their combinations, and move to the best. Tell if there was room."""
        query, present = self.query, self.present.pieces
        share = min(
            1.0,
            (self._affordable - 2 * len(present) ** 0.5 - 6)
            / (N_EDITS + N_COMBINATIONS)
            / min(rounds_left, 4),
        )
        n_edits, n_combinations = int(share * N_EDITS), int(share * N_COMBINATIONS + 1)
        if n_edits < 2:
            return False
        is_reaching = self.best.robustness < self.goal
        if len(present) and query.goal.parts[0].model.network is not None:
            exact = query.gradient(
                (query.x + self._blend(present, np.ones((1, len(present)), bool))[0][0]) / 2
            )
            self.material.points["slope"] = (
                self.material.points["slope"] if exact is None else exact[1]
            )
        new = self._propose(
            n_edits, REACHING_PRICES if is_reaching else PRICES if len(present) else FIRST_PRICES
        )
        gone = overlap(new[:, None], present) | (self.parents[:, None] == np.arange(len(present)))
        if len(present) > 1:
            n_drops = min(len(present), N_DROPS, n_edits)
            groups = query.rng.permutation(len(present)) % n_drops
            gone = np.vstack([groups == np.arange(n_drops)[:, None], gone])
            new = np.concatenate([np.zeros(n_drops, PIECE), new], dtype=PIECE)
        pieces = np.concatenate([present, new], dtype=PIECE)
        sums, is_piece = self._blend(pieces)[1], new["start"] < new["stop"]
        changes = sums[len(present) :] - gone @ sums[: len(present)]

        def after(taken: Bools) -> Bools:
            return np.hstack([~(taken @ gone), taken & is_piece])

        singles = np.hstack([~gone, np.diag(is_piece)])
        robustness, costs = self._score(pieces, singles)
        n, progress = len(costs), self._progress(self.present.robustness)
        gains = self._progress(robustness) - progress
        self.fit.add(changes[:n, STUMPS:], gains)
        gains += (
            TRUST
            * self.fit.explained
            * (changes[:n, STUMPS:] @ self.fit.weights - gains)
            * (not is_reaching)
        )
        clashes = overlap(new[:, None], new) | (gone @ gone.T) | np.eye(len(new), dtype=bool)
        totals, taken = (
            np.full((edits.N_LEVELS + 1, 4), np.nan),
            np.zeros((edits.N_LEVELS + 1, len(new)), bool),
        )
        totals[-1] = *sums[: len(present), :3].sum(axis=0), progress
        edits.knapsack(
            np.column_stack([changes[:n, :3], gains]),
            clashes,
            50.0 if is_reaching else 2.0,
            self.most,
            totals,
            taken,
        )
        levels = np.flatnonzero(taken.sum(axis=1) > 1)
        levels = levels[
            np.argsort(np.abs(edits.level_of(totals[levels, 3]) - AIM * n_combinations))
        ]
        combined = after(taken[levels[:n_combinations]])
        more = self._score(pieces, combined)
        price = 1e6 if self.best.robustness < self.goal else SHORTFALL * (1 + 1 / rounds_left)
        self._move(pieces, singles, robustness, costs, price)
        self._move(pieces, combined, *more, price)
        return True

    def _shrink(self) -> None:
        """Scale all weights by one factor, on a coarse grid and then a fine one."""
        for pieces, factors in (
            (self.present.pieces, np.geomspace(1.02, 1.4, 4)),
            (None, np.linspace(0.93, 0.5, 7)),
            (None, np.linspace(0.94, 0.99, 6)),
        ):
            pieces = self.best.pieces if pieces is None else pieces
            scaled = np.tile(pieces, len(factors))
            scaled["weight"] = np.minimum(scaled["weight"] * factors.repeat(len(pieces)), 1)
            sets = np.eye(len(factors), dtype=bool).repeat(len(pieces), axis=1)
            self._score(scaled, sets[: max(self._affordable - len(pieces), 0)])

    def _prune(self) -> None:
        """Take out pieces until each one that is left is needed."""
        while len(pieces := self.best.pieces) > 1:
            without = ~np.eye(len(pieces), dtype=bool)
            robustness = self._score(pieces, without)[0]
            spare = np.argsort(-robustness)[: (robustness >= self.goal).sum()]
            self._score(pieces, np.logical_and.accumulate(without[spare])[1:])
            if self.best.pieces is pieces:
                break
