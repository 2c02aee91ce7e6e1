"""Search again where noise would undo an answer.

A margin does not cover all noise. A model that reads roughness takes any noisy series for one
class, and one that moves in steps flips as soon as a point falls back over a threshold. So an
answer is tried in a few noisy copies, in one model call. If a copy fails, the search runs again
for the target `UnderNoise`, with three copies of each trial: one with a typical draw that undid the
answer, one with the opposite draw, so that no change can gain by leaning on it, and one in which
each changed point falls back a little toward x.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.noisy import UnderNoise, unless_refused
from tscf.models.targets import ROUNDING
from tscf.query import NOISE, Query, SearchResult

# A lower request is for a close answer, which noise would force far past it.
LEAST_REQUEST = 0.5
# The noisy copies that an answer must survive, and how many failures make it fragile. Fewer
# failures would put up with a larger change for less gain.
N_COPIES, N_FRAGILE = 16, 4
# Such a search sees a draw this much stronger, lets points fall back by this many standard
# deviations of the noise, and asks this robustness of a copy where most fail. More is safer.
NOISE_FACTOR, FALL_BACK, NOISY_ROBUSTNESS = 1.25, 3.0, 0.2
# The most robust prototypes are scored under noise, to choose donors. More choose nearer ones.
N_RESCORED = 32
# With fewer trials than this left in the budget, another search would be cut short.
MIN_TRIALS = 40

ENLARGED = "The change is larger than its robustness needs, so that noise does not undo it."
FRAGILE = f"Noise of {NOISE:.0%} of the spread often undoes it, and no answer was found that holds."

Search = Callable[[Query], SearchResult]


def outlast_noise(search: Search, query: Query) -> SearchResult:
    """Return the answer of `search`, or one that is as robust and that noise undoes less often."""
    found, check_rows = search(query), (1 + N_COPIES) * query.measure_rows
    series, budget = found.counterfactual, query.budget
    if series is None or query.required < LEAST_REQUEST or budget.affordable < check_rows:
        return found
    draws = query.noise(N_COPIES, seed=1)
    is_robust, noisy = _try_noise(query, series, draws)
    if not (is_robust and (n_failed := int(np.sum(noisy <= 0)))):
        return found
    # Each aim is a draw, and the robustness wanted under it. Where few copies fail, that is a
    # typical failure, and their spread allows for the other draws. Where most do, any draw serves.
    order = np.argsort(noisy)
    typical = order[n_failed // 2], noisy.std()
    first = (0, NOISY_ROBUSTNESS) if n_failed > N_COPIES / 2 else typical
    # If that asks too much of a fragile answer, a last search takes the mildest failure.
    aims = [first, (order[n_failed - 1], NOISY_ROBUSTNESS / 4)]
    for row, wanted in aims[: 1 + (n_failed >= N_FRAGILE)]:
        target = _under_noise(query, NOISE_FACTOR * draws[row], max(query.required - wanted, 0.0))
        stricter = replace(query, output_target=target, whole=query.whole or query)
        if budget.affordable < stricter.measure_rows * (MIN_TRIALS + N_RESCORED):
            break
        rescored = np.full(len(query.prototypes), -np.inf)
        rows = np.argsort(-query.prototype_robustness)[:N_RESCORED]
        rescored[rows] = stricter.measure(query.prototypes[rows])
        with budget.keeping_back(check_rows):
            again = search(replace(stricter, prototype_robustness=rescored))
        if again.counterfactual is not None:
            is_robust, noisy = _try_noise(query, again.counterfactual, draws)
            if is_robust and np.count_nonzero(noisy <= 0) < min(n_failed, N_FRAGILE):
                return replace(again, notes=(*again.notes, ENLARGED))
    return replace(found, notes=(*found.notes, FRAGILE)) if n_failed >= N_FRAGILE else found


def _try_noise(query: Query, series: Floats, draws: Floats) -> tuple[bool, Floats]:
    """Tell whether a series is as robust as asked, and return the robustness of its copies."""
    batch = np.vstack([series[None], query.as_readings(series + draws)])
    robustness = unless_refused(query.measure, batch, series[None].repeat(len(batch), axis=0))
    # The median prototype is at exactly 1, which a batch of another size may round down.
    return robustness[0] >= query.required * (1 - ROUNDING), robustness[1:]


def _under_noise(query: Query, draw: Floats, slack: float) -> UnderNoise:
    most = FALL_BACK * NOISE * query.scale
    disturbances: list[Callable[[Floats], Floats]] = [
        lambda batch: query.as_readings(batch + draw),
        lambda batch: query.as_readings(batch - draw),
        lambda batch: query.as_readings(batch - np.clip(batch - query.x, -most, most)),
    ]
    return UnderNoise(query.output_target, disturbances, slack)
