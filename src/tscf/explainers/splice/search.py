"""Find a cheap set of pieces that is as firm as asked, by local search over batches of edits.

    minimise cost(pieces)  subject to  robustness(project(blend(x, pieces))) >= required

1. Score a whole donor, which gives a valid answer at once.
2. In each round, score single edits in one batch and their best combinations in another, and move
   to the best of all. Until some answer is firm enough, only robustness counts. If that stalls, the
   firmest answer sets the goal.
3. Scale the weights down, and take out pieces for as long as the answer stays firm.

Progress is robustness on a scale from 0 at x to 1 at the goal, or at a nearer aim while that is far
off. The best answer is kept throughout, so the search can stop at any time.
"""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.splice.candidates import Candidate, Scored, Scorer
from tscf.explainers.splice.edits import Editor
from tscf.explainers.splice.knapsack import combine
from tscf.explainers.splice.pieces import (
    LINEAR,
    SIZES,
    SQUARES,
    STUMPS,
    TERMS,
    Material,
    Records,
    describe,
    overlap,
    whole_donors,
)
from tscf.explainers.splice.surrogate import Fit
from tscf.query import Query

# Twice the edits or rounds lower the cost by a tenth, and fit the answer closer to this one model.
N_ROUNDS, N_EDITS, N_COMBINATIONS = 6, 48, 12
# More pieces than this are taken out in groups, so that many channels need few rows.
N_DROPS = 12
# A round that lowers the log cost by this much is not counted, up to MAX_ROUNDS in all. A lower
# step spends more rows on an answer that is still far from its best.
BIG_STEP, MAX_ROUNDS = 0.3, 30
# Reaching for the goal ends after this many rounds that close less than this share of the way.
# More patience gets firmer under tight limits, and takes longer to give up.
N_STALLS, STALL = 3, 0.02
# The most robustness sought beyond the best so far, so that a far goal does not blur small gains.
STRIDE = 0.25
# Prices of log progress in log cost: for the first pieces, for later edits, and while reaching.
# Higher prices favour edits that gain robustness over those that save cost.
FIRST_PRICES, PRICES, REACHING_PRICES = (1.5, 3.0), (2.0, 6.0), (4.0, 40.0)
# The price of falling short. Lower ones cross to better answers, but may not get back to the goal.
SHORTFALL = 14.0
# How far a measured gain is drawn toward a perfect surrogate's. More outlasts more, and costs more.
TRUST = 0.7
# Shares to take off all weights, the most telling first, in case the budget ends.
CUTS = np.array([16, 35, 6, 25, 50, 10, 3, 20, 42, 13, 65]) / 100


class Search:
    """One search. `nearest` is the first donor, on the steps of x.

    With `offsets`, a total is kept by moving its whole channel, and not only the pieces.
    """

    def __init__(self, query: Query, material: Material, nearest: Floats, offsets: bool) -> None:
        self.query, self.material, self.fit = query, material, Fit()
        self.scorer, self.wholes = Scorer(query, material, offsets), whole_donors(material, 2)
        first = self.scorer.score(self.wholes, self.wholes["donor"] == [[0], [-1]]).robustness
        self.at_x = first[1] if len(first) > 1 else -1.0
        self.present, self.aim = Candidate(self.wholes[:0], self.at_x, np.inf), self._next_aim()
        exact = query.gradient((query.x + nearest) / 2) if self.scorer.affordable else None
        if exact is None:
            self.term, promise = STUMPS, material.stumps.max(axis=2).clip(0)
        else:
            material.points["slope"] = exact[1]
            self.term, promise = LINEAR, np.abs(exact[1] * (nearest - query.x))
        self.editor = Editor(query, material, promise)

    def run(self) -> Scorer:
        """Search for as long as it pays and the budget allows."""
        scorer, rounds_left, stalls = self.scorer, N_ROUNDS, 0
        self._start()
        for _ in range(MAX_ROUNDS):
            before, was_firm = scorer.best, scorer.is_firm
            if not rounds_left or not self._round(rounds_left):
                break
            if was_firm:
                rounds_left -= bool(before.log_cost - scorer.best.log_cost < BIG_STEP)
                continue
            gain = scorer.best.robustness - before.robustness
            stalls = 0 if gain > STALL * (self.aim - before.robustness) else stalls + 1
            if stalls == N_STALLS:
                if not scorer.is_valid:
                    break
                scorer.goal, self.present = scorer.best.robustness, scorer.best
                rounds_left = 2  # The firmest answer has little to spare.
        if scorer.is_valid:
            scorer.goal = min(scorer.goal, scorer.best.robustness)
            self._scale_weights(CUTS)
            self._scale_weights(CUTS[:6] / 10)
            self._prune()
        return scorer

    def _start(self) -> None:
        """Start from the best of whole donors, their likeliest channels, and pieces added to x."""
        scorer, sums = self.scorer, describe(self.wholes, self.material)
        pieces = self.wholes[np.argsort(-sums[:, self.term] / np.sqrt(sums[:, SQUARES] + 1e-300))]
        own = pieces["donor"] == [[0], [1]]
        counts = np.unique(np.ceil(own.sum(axis=1).max() / 4.0 ** np.arange(8)))[::-1]
        sets = np.concatenate(own & (own.cumsum(axis=1) <= counts[:, None, None]))
        donors = scorer.score(pieces, sets[: 1 + scorer.affordable // 12])
        # Random pieces, each on its own, give the surrogate its first weights.
        count = min(N_EDITS // 2, scorer.affordable // 10)
        probes = self.editor.propose(pieces[:0], 0.0, count, 0, PRICES, self.fit)[0]
        gains = self._progress(scorer.score(probes, np.eye(count, dtype=bool)).robustness)
        self.fit.add(describe(probes[: len(gains)], self.material)[:, TERMS], gains)
        self._round(N_ROUNDS)
        self._move(donors)
        if not scorer.is_firm:  # Under limits, any other donor may be the one that fits.
            numbers = np.arange(len(self.material.donors))[: scorer.affordable // 4]
            pieces = whole_donors(self.material, len(numbers))
            self._move(scorer.score(pieces, pieces["donor"] == numbers[2:, None]))
        if self.present.robustness <= self.at_x:
            self.present = scorer.best

    def _round(self, rounds_left: int) -> bool:
        """Score edits and their combinations, and move to the best. Tell if the budget allowed."""
        scorer, present, is_firm = self.scorer, self.present.pieces, self.scorer.is_firm
        # A short budget is spread over a few rounds, and some of it is left for the last step.
        spare = scorer.affordable - min(10, scorer.affordable // 3)
        rows = spare // max(1, min(rounds_left, 5, spare // 6))
        if rows < 2:
            return False
        n_combinations, n_drops = min(N_COMBINATIONS, 1 + rows // 3), min(N_DROPS, 1 + rows // 2)
        self.aim = self._next_aim()
        progress = float(self._progress(self.present.robustness))
        prices = REACHING_PRICES if not is_firm else PRICES if len(present) else FIRST_PRICES
        new, gone = self.editor.propose(present, progress, N_EDITS, n_drops, prices, self.fit)
        pieces = np.concatenate([present, new], dtype=new.dtype)
        sums, is_piece = describe(pieces, self.material), new["start"] < new["stop"]
        own = sums[: len(present)]
        changes = sums[len(present) :] - gone @ own
        alone = np.hstack([~gone, np.diag(is_piece)])
        singles = scorer.score(pieces, alone[: rows - n_combinations])
        measured = self._progress(singles.robustness) - progress
        self.fit.add(changes[: len(measured), TERMS], measured)
        trust = TRUST if is_firm and self.query.required else 0.0
        gains = self.fit.estimate(changes[:, TERMS], measured, trust)
        taken = combine(
            np.append(own[:, SIZES].sum(axis=0), progress),
            np.column_stack([changes[:, SIZES], gains]),
            overlap(new[:, None], new) | (gone @ gone.T) | np.eye(len(new), dtype=bool),
            n_combinations,
            prices[0] if is_firm else prices[1],
            self.editor.most,
        )
        self._move(singles)
        self._move(scorer.score(pieces, np.hstack([~(taken @ gone), taken & is_piece])))
        return True

    def _move(self, scored: Scored) -> None:
        """Make the best of some candidates the present one, unless that is better still."""
        robustness = np.append(scored.robustness, self.present.robustness)
        shortfall = -SHORTFALL * np.log(np.clip(self._progress(robustness), 1e-9, 1))
        merits = np.append(scored.log_costs, self.present.log_cost) + shortfall
        row = int(merits.argmin() if self.scorer.is_firm else np.lexsort((merits, -robustness))[0])
        if row < len(scored.robustness):
            self.present = scored.candidate(row)

    def _progress(self, robustness: Floats | float) -> Floats:
        return np.maximum(1 + (robustness - self.aim) / max(self.aim - self.at_x, 0.02), -1.0)

    def _next_aim(self) -> float:
        return min(self.scorer.goal, max(self.scorer.best.robustness, 0.0) + STRIDE)

    def _scale_weights(self, cuts: Floats) -> None:
        pieces = self.scorer.best.pieces
        factors = 1 - cuts[: max(self.scorer.affordable - len(pieces) - 2, 3)]
        scaled: Records = np.tile(pieces, len(factors))
        scaled["weight"] *= factors.repeat(len(pieces))
        self.scorer.score(scaled, np.eye(len(factors), dtype=bool).repeat(len(pieces), axis=1))

    def _prune(self) -> None:
        """Take out pieces until each one that is left is needed."""
        while len(pieces := self.scorer.best.pieces) > 1:
            without = ~np.eye(len(pieces), dtype=bool)
            robustness = self.scorer.score(pieces, without).robustness
            spare = np.argsort(-robustness)[: (robustness >= self.scorer.goal).sum()]
            self.scorer.score(pieces, np.logical_and.accumulate(without[spare])[1:])
            if self.scorer.best.pieces is pieces:
                break
