"""A feasible mix from the models' own answers alone, where their copies cannot give one.

That is so for a further model that cannot be read. Evenly spaced mixes toward a few prototypes are
put to the models in one batch, and then ever finer ones just short of the cheapest that passed.
"""

import numpy as np

from tscf.data.arrays import Ints
from tscf.explainers.prototype.problem import Mix, Problem, no_mix
from tscf.explainers.prototype.qp import largest_factors
from tscf.explainers.prototype.requirements import Verifier
from tscf.utils.deadline import Deadline

# Each mix is a row of every model. More find a closer answer, and a slow model takes longer.
N_DIRECTIONS, N_STEPS, N_REFINEMENTS = 16, 8, 3


def scan(problem: Problem, start: Mix, order: Ints, verifier: Verifier, deadline: Deadline) -> Mix:
    """Return the cheapest accepted mix along `start` or toward the first prototypes in `order`."""
    directions = [start] if start.weights.any() else []
    for ray in order[:N_DIRECTIONS]:
        weights = np.ones((1, problem.n_channels))
        directions.append(Mix(np.inf, np.array([ray]), weights).limited(problem, start))
    directions = [mix._replace(weights=mix.weights / mix.weights.max()) for mix in directions]
    best, high, width = no_mix(problem.n_channels), 1.0, 1.0
    for _ in range(1 + N_REFINEMENTS):
        factors = high - width * np.arange(N_STEPS) / N_STEPS
        tried = [
            (mix._replace(weights=mix.weights * np.minimum(factor, largest)), mix, factor)
            for mix, largest in ((mix, largest_factors(problem, mix)) for mix in directions)
            for factor in factors
        ]
        batch = np.array([problem.series(trial) for trial, *_ in tried])
        for rank in np.flatnonzero(verifier.ask_all(batch)):
            trial, direction, factor = tried[rank]
            if (cost := problem.cost(verifier.grid.round(batch[rank]))) < best.cost:
                best, directions, high = trial._replace(cost=cost), [direction], factor
        if best.cost == np.inf or deadline.passed:
            break
        width /= N_STEPS
    return best.trimmed()
