"""Find a feasible position where the descent does not, or else the most robust one.

A prototype is feasible unless the constraints rule it out, or more is asked than it has. Then the
search restarts from ever less likely places, and last climbs by random moves::

    maximise  robustness(x + change)  within the constraints,  until it reaches what is required
"""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective
from tscf.models.batching import chunks, rows_per_call

# How far along a line to look, and along how many lines. More cost rows, and start closer. At
# exactly one half, a nearest-neighbour model ties.
SHARES, COARSE_SHARES = (1.0, 0.51, 0.75, 0.25, 0.62, 0.37, 0.87, 0.12, 0.05), (1.0, 0.7)
N_LINES = 6
# Each section finds the boundary eight times more closely, so that weaker points show.
N_SECTIONS = 5
# Steps toward a corner of the box, and their lengths. More come closer to a smooth model's top.
MAX_CORNERS, CORNER_SHARES = 8, 3.0 ** -np.arange(5)[:, None]
# Random positions in a batch of guesses and in a round of the climb, and the most rounds in all and
# without progress. More find rarer answers, and fail more slowly.
N_GUESSES, N_MOVES, MAX_CLIMBS, PATIENCE = 256, 96, 60, 4
# A smooth model must rise by this share in a round. Less climbs higher, for longer.
MIN_PROGRESS = 0.05


def along_lines(objective: Objective, ends: Floats, coarse: bool = False) -> None:
    """Try positions on the lines from x to the first few `ends`, the likeliest first."""
    shares = np.array(COARSE_SHARES if coarse else SHARES)[:, None, None]
    # This takes at most a twelfth of a small budget.
    ends = ends[: np.clip(objective.affordable // (12 * len(shares)), 1, N_LINES)]
    if len(ends):
        objective.offer((shares * ends).reshape(-1, ends.shape[1]))


def restart(objective: Objective, gradients: Gradients, ways: Floats) -> None:
    """Look anywhere for a feasible position, and first at the ends of the `ways` to prototypes."""
    for ends in _starts(objective, ways):
        if len(ends) and objective.offer(ends).max() >= objective.required:
            return along_lines(objective, objective.best.position[None])
    # Adam nears the top of a smooth model slowly. Frank-Wolfe steps aim at a corner of the box.
    for _ in range(MAX_CORNERS * objective.is_smooth):
        position, _, before = objective.best
        corner = objective.space.clip(position + 100 * np.sign(gradients.at(position)))
        objective.offer(position + CORNER_SHARES * (corner - position))
        if objective.is_met or objective.best.robustness <= before + 1e-5:
            break
    is_top = objective.is_smooth and objective.best.robustness > 0
    if objective.query.output_target.is_graded and not is_top:
        _climb(objective)


def _starts(objective: Objective, ways: Floats) -> Iterator[Floats]:
    """Yield batches of positions. The later ones look like nothing real, so any answer ends it."""
    space, query = objective.space, objective.query
    yield ways
    if len(ways) and not query.output_target.is_graded and objective.best.robustness <= 0:
        signs = _normal_signs(objective) * query.scale
        yield space.toward(query.x + np.array([0.25, 1.0, 4.0, 100.0])[:, None, None] * signs)
    for rows in chunks(len(query.prototypes), query.x.size):
        if objective.best.robustness <= 0:
            yield space.toward(query.prototypes[rows])
    count = min(N_GUESSES, rows_per_call(query.x.size))
    for spread in (1.0, 3.0, 10.0, 100.0) if objective.best.robustness <= 0 else ():
        # These are shifts, random walks and noise.
        noise = query.rng.normal(size=(count, *space.grid))
        noise[::3] = noise[::3, :, :1]
        noise[1::3] = noise[1::3].cumsum(axis=2) / np.sqrt(space.grid[1]) + noise[1::3, :, :1]
        noise[:2] = np.array([1.0, -1.0])[:count, None, None]
        yield spread * noise.reshape(count, -1)


def _normal_signs(objective: Objective) -> Floats:
    """Return, from labels alone, which way each point moves x toward the target.

    Right on the boundary, between x and a prototype, a nudge decides the label. This is the idea
    of HopSkipJump (Chen, Jordan and Wainwright, arXiv:1904.02144), with blocks for directions.
    """
    query, free = objective.query, objective.query.constraints.editable
    is_met, spare = query.output_target.is_met, objective.affordable // 3 - N_SECTIONS * 7
    if (count := min(N_GUESSES, rows_per_call(2 * free.size), free.sum(), spare)) < 1:
        return np.zeros(free.shape)
    ends = np.array([query.x, query.prototypes[query.prototype_robustness.argmax()]])
    for _ in range(N_SECTIONS):
        line = np.linspace(ends[0], ends[1], 9)
        ends = line[np.append(is_met(line[1:-1]), True).argmax() :][:2]
    block_of = np.where(free, (free.cumsum().reshape(free.shape) - 1) * count // free.sum(), -1)
    nudges = 0.1 * query.scale * (block_of == np.arange(count)[:, None, None])
    ups, downs = is_met(ends[0] + np.concatenate([nudges, -nudges])).reshape(2, -1)
    return np.where(free, (1.0 * ups - downs)[block_of], 0.0)


def _climb(objective: Objective) -> None:
    """Raise robustness by moving random stretches, and then the best of them together.

    An answer that is valid already only moves toward prototypes, if it is to look like the data.
    """
    space, query, rng, n_failures = objective.space, objective.query, objective.query.rng, 0
    free = np.flatnonzero(space.lower < space.upper)
    count = min(N_MOVES, rows_per_call(len(space.lower)))
    donors = space.toward(query.prototypes[np.argsort(-query.prototype_robustness)[:count]])
    follows = bool(space.stretch_penalty and len(donors) and objective.best.robustness > 0)
    for _ in range(MAX_CLIMBS):
        if objective.is_met or n_failures == PATIENCE:
            return
        position, _, before = objective.best
        lengths = (len(free) / 2 + 1) ** rng.random((count, 1))
        offsets = np.abs(np.arange(len(free)) - rng.integers(len(free), size=(count, 1))) / lengths
        shares = np.zeros((count, len(position)))
        shares[:, free] = np.clip(2 - 2 * offsets, 0, 1) if follows else offsets <= 0.5
        shifts = rng.choice([-1, 1], (count, 1)) * 4.0 ** rng.uniform(-1, 1, (count, 1))
        ends = rng.choice(donors, count) if follows else position + shifts
        gains = objective.offer(position + shares * (ends - position)) - before
        order = np.argsort(-gains / np.sqrt(lengths[:, 0]))[: np.count_nonzero(gains > 0)]
        combined = [position]
        for row in order[: count // 6]:
            combined.append(combined[-1] + shares[row] * (ends[row] - combined[-1]))
        if len(combined) > 2:
            objective.offer(np.array(combined[2:]))
        # A smooth model always rises a little.
        enough = MIN_PROGRESS * abs(before) * objective.is_smooth
        n_failures = 0 if objective.best.robustness > before + enough else n_failures + 1
