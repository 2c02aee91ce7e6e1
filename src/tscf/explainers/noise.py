"""Search again where noise would undo an answer.

A margin does not cover all noise. A model that reads roughness takes any noisy series for one
class, and one that moves in steps flips as soon as a point falls back over a threshold. So an
answer is tried under noise, and if a copy fails, the search is run for a stricter measure:

    min(robustness(y),  slack + robustness(y + e)  for e in (draw, -draw, -shrink))

`draw` is a typical noise that undid the answer. With both of its signs, no change can gain by
leaning on it. `shrink` takes each changed point a little toward x. `slack` is the robustness
required, less the copies' standard deviation, which allows for the draws that were not chosen.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.models.predictor import came_from_model
from tscf.models.targets import Target
from tscf.query import NOISE, Query, SearchResult

# A lower request is for a close answer, which noise would force far past it.
LEAST_REQUEST = 0.5
# Noisy copies that an answer must survive, and how much stronger `draw` is than their noise. More
# of either makes answers safer, and larger.
N_COPIES, NOISE_FACTOR = 16, 1.25
# How far a changed point must be able to fall back, in standard deviations of the noise.
SHRINK = 3.0
# The firmest prototypes are measured under noise, to choose donors. More choose nearer ones.
N_MEASURED = 32
# This many failed copies make an answer fragile. Fewer would put up with a larger change for less.
MANY = N_COPIES // 4
# The robustness sought under noise, where most copies fail. More is safer, and larger.
NOISY_ROBUSTNESS = 0.2
N_VARIANTS = 4  # The series itself, and its three perturbations.
ENLARGED = "The change is larger than its robustness needs, so that noise does not undo it."
FRAGILE = f"Noise of {NOISE:.0%} of the spread often undoes it, and no answer was found that holds."
# With fewer rows than this left, another search would be cut short.
MIN_ROWS = 40

Search = Callable[[Query], SearchResult]

log = logging.getLogger(__name__)


class UnderNoise(Target):
    """A query's target, by the stricter measure above."""

    def __init__(self, query: Query, draw: Floats, slack: float) -> None:
        self._query, self._goal, self._draw, self._slack = query, query.output_target, draw, slack
        self.label, self.is_graded, self.reference = (
            query.output_target.label,
            True,
            query.output_target.reference,
        )
        self.parts = N_VARIANTS * query.output_target.parts  # Searches count their rows by these.

    def robustness(self, batch: Floats) -> Floats:
        values = self._goal.robustness(self._variants(batch)).reshape(N_VARIANTS, -1)
        return np.minimum(values[0], self._slack + values[1:].min(axis=0))

    def margin(self, batch: Floats, required: float = 0.0) -> Floats:
        return self.robustness(batch) - required

    def is_met(self, batch: Floats) -> Bools:
        return self._goal.is_met(batch)

    def gradient(self, series: Floats) -> tuple[float, Floats] | None:
        found = [self._goal.gradient(variant) for variant in self._variants(series[None])]
        pairs = [(f[0] + self._slack * bool(i), f[1]) for i, f in enumerate(found) if f]
        return min(pairs, key=lambda pair: pair[0], default=None)

    def _variants(self, batch: Floats) -> Floats:
        most = SHRINK * NOISE * self._query.scale
        shrink = np.clip(batch - self._query.x, -most, most)
        noisy = np.concatenate([batch + self._draw, batch - self._draw, batch - shrink])
        return np.concatenate([batch, self._query.as_readings(noisy)])


def outlast_noise(search: Search, query: Query, found: SearchResult) -> SearchResult:
    """Return `found`, which is as firm as asked, or an answer as firm that noise undoes less."""
    # From labels alone, the measure has noise in it already.
    if query.required < LEAST_REQUEST or not query.output_target.is_graded:
        return found
    try:
        return _outlast_noise(search, query, found)
    except Exception as error:
        # It has taken every blend so far, so it is the noise that it refuses.
        if not came_from_model(error):
            raise
        log.info("The model refuses noisy series, so the answer is not tried under noise.")
        return found


def _outlast_noise(search: Search, query: Query, found: SearchResult) -> SearchResult:
    budget, check_rows = query.budget, (N_COPIES + 1) * query.measure_rows
    if found.counterfactual is None or budget.affordable < check_rows:
        return found
    draws = query.noise(N_COPIES, seed=1)
    before = query.measure(query.as_readings(found.counterfactual + draws))
    if not (n_failed := np.count_nonzero(before <= 0)):
        return found
    typical = draws[np.argsort(before)[n_failed // 2]]
    aims = [(query.required, typical, max(query.required - before.std(), 0.0))]
    if n_failed > N_COPIES / 2:
        # Noise needs more than was asked. One answer then serves all lower requests alike.
        aims.insert(0, (NOISY_ROBUSTNESS, draws[0], 0.0))
    for required, draw, slack in aims:
        if budget.affordable < N_VARIANTS * query.measure_rows * (MIN_ROWS + N_MEASURED):
            break
        with budget.keeping_back(check_rows):
            again = search(
                _stricter(query, UnderNoise(query, NOISE_FACTOR * draw, slack), required)
            )
        if (series := again.counterfactual) is not None:
            after = query.measure(np.vstack([series[None], query.as_readings(series + draws)]))
            # A larger change must be worth it, so most copies have to hold.
            if after[0] >= query.required and (after[1:] <= 0).sum() < min(n_failed, MANY):
                return replace(again, notes=(*again.notes, ENLARGED))
    return replace(found, notes=(*found.notes, FRAGILE)) if n_failed >= MANY else found


def _stricter(query: Query, goal: UnderNoise, required: float) -> Query:
    firmness = np.full(len(query.prototypes), -np.inf)
    if len(rows := np.argsort(-query.prototype_robustness)[:N_MEASURED]):
        firmness[rows] = goal.robustness(query.prototypes[rows])
    whole = query.whole or query
    return replace(
        query, output_target=goal, required=required, prototype_robustness=firmness, whole=whole
    )
