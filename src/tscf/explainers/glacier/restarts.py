"""Find a feasible position where the descent does not, or else the firmest one.

A prototype is feasible unless the constraints rule it out, or more is asked than it has. Then the
search restarts from ever less likely places, and last climbs by random moves:

    maximise  measure(x + change)  within the constraints,  until it reaches what is required
"""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective
from tscf.models.batching import chunks, rows_per_call

# How far along a line to look. More shares cost rows, and start closer. At exactly one half, a
# nearest-neighbour model ties.
SHARES, COARSE_SHARES = (1.0, 0.51, 0.75, 0.25, 0.62, 0.37, 0.87, 0.12, 0.05), (1.0, 0.7)
# The prototypes whose lines are tried. More start closer, and cost rows.
N_LINES = 6
# Each section finds the boundary eight times more closely, so that weaker points show.
N_SECTIONS = 5
# Steps toward a corner, and their lengths. More come closer to the top, where the goal is above it.
MAX_CORNERS, CORNER_SHARES = 8, 3.0 ** -np.arange(N_SECTIONS)[:, None]
# Random positions a batch, and batches in a climb. More find rarer answers, and fail more slowly.
N_GUESSES, N_MOVES, N_COMBINED, MAX_CLIMBS, CLIMBING_PATIENCE = 256, 96, 16, 60, 4
# A smooth measure must rise by this share in a batch. Less climbs higher, for longer.
MIN_PROGRESS = 0.05


def along_lines(objective: Objective, ends: Floats, coarse: bool = False) -> None:
    """Try positions on the lines from x to the first few `ends`, the likeliest first."""
    shares = np.array(COARSE_SHARES if coarse else SHARES)[:, None, None]
    # A twelfth of a small budget.
    ends = ends[: np.clip(objective.affordable // (12 * len(shares)), 1, N_LINES)]
    if len(ends):
        objective.offer((shares * ends).reshape(-1, ends.shape[1]))


def restart(objective: Objective, gradients: Gradients, nearest: Floats) -> None:
    """Look anywhere for a feasible position."""
    for ends in _restarts(objective, nearest):
        if len(ends) and objective.offer(ends).max() >= objective.required:
            return along_lines(objective, objective.best.position[None])
    if objective.query.output_target.is_graded and not objective.is_smooth:
        _climb(objective)
    elif objective.is_smooth:
        _to_the_top(objective, gradients)
        # The gradient knows of no constraint but the box.
        if objective.best.measure <= 0 and not objective.query.constraints.is_box:
            _climb(objective)


def _to_the_top(objective: Objective, gradients: Gradients) -> None:
    """Raise a smooth measure by Frank-Wolfe steps: toward the box's corner along the gradient."""
    space = objective.space
    for _ in range(MAX_CORNERS):
        position, _, before = objective.best
        corner = space.clip(position + 100 * np.sign(gradients.at(position)))
        objective.offer(position + CORNER_SHARES * (corner - position))
        if objective.is_met or objective.best.measure <= before + 1e-5:
            return


def _restarts(objective: Objective, nearest: Floats) -> Iterator[Floats]:
    space, query = objective.space, objective.query
    yield nearest
    if space.stretch_penalty and objective.best.measure > 0 and not objective.is_smooth:
        return  # The rest look less like the data than what a climb finds.
    if len(nearest) and not query.output_target.is_graded and objective.best.measure <= 0:
        signs = _normal_signs(objective) * query.scale
        yield space.toward(query.x + np.array([0.25, 1.0, 4.0, 100.0])[:, None, None] * signs)
    for factor in (1.0, 2.0, 5.0) if objective.best.measure <= 0 else ():
        for rows in chunks(len(query.prototypes), query.x.size):
            yield factor * space.toward(query.prototypes[rows])
    # Shifts, walks and noise. These look like nothing real, so any valid answer is better.
    count = min(N_GUESSES, rows_per_call(query.x.size))
    for spread in (1.0, 3.0, 10.0, 100.0) if objective.best.measure <= 0 else ():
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
    spare = objective.affordable // 3 - N_SECTIONS * 7
    count = min(N_GUESSES, rows_per_call(2 * free.size), free.sum(), spare)
    if count < 1:
        return np.zeros(free.shape)
    ends = np.array([query.x, query.prototypes[query.prototype_robustness.argmax()]])
    for _ in range(N_SECTIONS):
        line = np.linspace(ends[0], ends[1], 9)
        first = np.append(query.output_target.is_met(line[1:-1]), True).argmax()
        ends = line[first : first + 2]
    block_of = np.where(free, (free.cumsum().reshape(free.shape) - 1) * count // free.sum(), -1)
    nudges = 0.1 * query.scale * (block_of == np.arange(count)[:, None, None])
    ups, downs = query.output_target.is_met(ends[0] + np.concatenate([nudges, -nudges])).reshape(
        2, -1
    )
    return free * (1.0 * ups - downs)[block_of]


def _climb(objective: Objective) -> None:
    """Raise the measure by moving random stretches, and then the best of them together.

    An answer that is valid already only moves toward prototypes, if it is to look like the data.
    """
    space, query, n_failures = objective.space, objective.query, 0
    free = np.flatnonzero(space.lower < space.upper)
    count = min(N_MOVES, rows_per_call(len(space.lower)))
    firmest = space.toward(query.prototypes[np.argsort(-query.prototype_robustness)[:count]])
    follows = bool(space.stretch_penalty and len(firmest) and objective.best.measure > 0)
    position, _, measure = objective.best
    if follows:  # This start does not depend on what is asked, and so neither does the top.
        measures = objective.offer(firmest)
        position, measure = firmest[measures.argmax()], measures.max()
    for _ in range(MAX_CLIMBS):
        if objective.is_met or n_failures == CLIMBING_PATIENCE:
            return
        lengths = (len(free) / 2 + 1) ** query.rng.random((count, 1))
        offsets = np.abs(np.arange(len(free)) - query.rng.integers(len(free), size=(count, 1)))
        shares = np.zeros((count, len(position)))
        shares[:, free] = (
            np.clip(2 - 2 * offsets / lengths, 0, 1) if follows else offsets <= lengths / 2
        )
        if follows:
            ends = firmest[query.rng.integers(len(firmest), size=count)]
        else:
            ends = position + query.rng.choice([-1, 1], (count, 1)) * 4.0 ** query.rng.uniform(
                -1, 1, (count, 1)
            )
        trials = space.clip(position + shares * (ends - position))
        measures = objective.offer(trials)
        order = np.argsort((measure - measures) / np.sqrt(lengths[:, 0]))
        order = order[: min(np.count_nonzero(measures > measure), N_COMBINED)]
        if len(order) > 1:
            combined = np.tile(position, (len(order), 1))
            for rank, row in enumerate(order):
                combined[rank:] += shares[row] * (ends[row] - combined[rank])
            trials, measures = (
                np.vstack([trials, space.clip(combined)]),
                np.append(measures, objective.offer(combined)),
            )
        # A smooth measure always rises a little.
        enough = MIN_PROGRESS * abs(measure) * objective.is_smooth
        n_failures = 0 if measures.max() > measure + enough else n_failures + 1
        if measures.max() > measure:
            position, measure = trials[measures.argmax()], measures.max()
