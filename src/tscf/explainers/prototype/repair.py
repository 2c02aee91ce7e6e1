"""Move a mix off the edge of its cell, where optima lie and where rounding decides.

Every weight is multiplied by one factor, the nearest to 1 at which the series is accepted.
"""

from collections.abc import Callable

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.prototype.problem import Mix, Problem

# In the order tried. Each doubling is then halved this often, which leaves 2% of the move.
FACTORS = (1.0, *(1 + sign * 2.0**power for power in range(-50, 0, 2) for sign in (1, -1)), 2.0)
N_BISECTIONS = 8
# A mix that runs along a bound may overstep it by this share; the clip absorbs that.
OVERSTEP = 1e-9


def repair(
    problem: Problem, mix: Mix, accepts: Callable[[Floats], bool], spare: float = 0.0
) -> Mix:
    """Return the nearest multiple of a mix that `accepts` takes, or one of infinite cost.

    Growing it by the share `spare` is tried first, for safety, even where there is no need.
    """
    largest = largest_factors(problem, mix)

    def scaled(factor: float) -> Mix:
        trial = mix._replace(weights=mix.weights * np.minimum(factor, largest))
        series = problem.series(trial)
        return trial._replace(cost=problem.cost(series) if accepts(series) else np.inf)

    for factor in (1 + spare, *FACTORS)[not spare :]:
        if (best := scaled(factor)).cost < np.inf:
            refused = 1 + (factor - 1) / 4
            for _ in range(N_BISECTIONS * (factor - 1 > max(2 * spare, 1e-7))):
                middle = (refused + factor) / 2
                if (trial := scaled(middle)).cost < np.inf:
                    best, factor = trial, middle
                else:
                    refused = middle
            break
    return best.trimmed()


def largest_factors(problem: Problem, mix: Mix) -> Floats:
    """Return by how much each channel's weights may be multiplied, within its bounds."""
    used, largest = problem.prototypes[mix.prototypes], 1 / np.maximum(mix.weights.sum(axis=0), 0.5)
    if ((used >= problem.lower) & (used <= problem.upper)).all():
        return largest
    steps = problem.by_channel(used - problem.x)
    change = np.einsum("bj,bjt->jt", mix.weights, steps).ravel()
    noise = OVERSTEP * np.einsum("bj,bjt->jt", mix.weights, np.abs(steps)).ravel()
    room = np.where(change > 0, problem.upper - problem.x, problem.x - problem.lower) + noise
    with np.errstate(all="ignore"):
        factors = problem.by_channel(np.where(change == 0, np.inf, room / np.abs(change)))
        return np.minimum(factors.min(axis=1), largest)
