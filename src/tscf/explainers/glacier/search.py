"""The whole search: descend, restart from a reference series if need be, tighten, and confirm."""

from collections.abc import Iterator

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.descent import Descent
from tscf.explainers.glacier.goal import Goal, Point
from tscf.explainers.glacier.refine import tighten
from tscf.models.batching import chunks, rows_per_call
from tscf.query import Query

N_NEAREST = 6
N_WILD_GUESSES = 256
MAX_CLIMBS = 60
CLIMBING_PATIENCE = 6
# How far toward a prototype to look for the first valid point.
SHARES = (0.05, 0.12, 0.25, 0.37, 0.5, 0.62, 0.75, 0.87)
STRETCHES = 1 + 2.0 ** np.arange(-12, 2)


def reach_goal(
    descent: Descent, query: Query, nearest: Floats, tolerance: float
) -> tuple[Point, Point]:
    """Return the reading at x, and the best point. This may lower the goal's `tau` to zero."""
    goal = descent.goal
    origin, point = _first_valid(descent, query, nearest)
    if point.valid:
        point = tighten(descent, origin, point, tolerance)
        as_is, firmly = goal.confirms(point.position[None])
        if as_is[0] or goal.asks_for_labels or goal.classifier.source is None:
            return origin, point if firmly[0] else _clear_of_rounding(goal, point)
        goal.asks_for_labels = True  # The scores misled, so from now on `predict` has the word.
    elif goal.tau > 0 and goal.classifier.source is not None:
        goal.tau = 0.0  # The label alone still makes a counterfactual.
    else:
        return origin, point
    return reach_goal(descent, query, nearest, tolerance)


def _first_valid(descent: Descent, query: Query, nearest: Floats) -> tuple[Point, Point]:
    goal = descent.goal
    if not goal.smooth and len(nearest):
        # Far from its edge a stepped model is flat, so a descent from x would stall at once.
        readings = goal.read(np.concatenate([0 * nearest[:1], _steps_toward(nearest)]))
        if readings.valid.any():
            return readings.point(0), goal.cheapest(readings)
    origin, point = descent.run()
    point = point if point.valid else _restart(goal, query, nearest) or point
    is_graded = not goal.smooth and goal.classifier.source is not None
    return origin, _climb(goal, query, point) if is_graded and not point.valid else point


def _restart(goal: Goal, query: Query, nearest: Floats) -> Point | None:
    """Return a valid point on the way to a prototype or, failing that, anywhere at all.

    A prototype is valid by definition, unless the constraints or `tau` rule it out.
    """
    for ends in _far_positions(goal, query, nearest):
        rows = np.flatnonzero(goal.read(ends).valid)
        if len(rows):
            ends = ends[rows[np.argsort(goal.space.cost(ends[rows]), kind="stable")[:N_NEAREST]]]
            readings = goal.read(_steps_toward(ends))
            return goal.cheapest(readings) if readings.valid.any() else None
    return None


def _steps_toward(ends: Floats) -> Floats:
    return np.concatenate([ends, *(share * ends for share in SHARES)])


def _climb(goal: Goal, query: Query, point: Point) -> Point:
    """Raise a stepped model's margin by moving random stretches, keeping each batch's best."""
    space, rng, size = goal.space, query.rng, len(point.position)
    count, coordinates = min(N_WILD_GUESSES // 2, rows_per_call(size)), np.arange(size)
    n_failures = 0
    for _ in range(MAX_CLIMBS):
        starts = rng.integers(size, size=(count, 1))
        lengths = (size / 2 + 1) ** rng.random((count, 1))
        moved = np.abs(coordinates - starts) <= lengths / 2
        shifts = rng.normal(size=(count, 1)) * 4.0 ** rng.uniform(-1, 1, (count, 1))
        readings = goal.read(space.clip(point.position + moved * shifts))
        if readings.valid.any():
            return goal.cheapest(readings)
        best = readings.point(readings.margins.argmax())
        n_failures = 0 if best.margin > point.margin else n_failures + 1
        point = point if n_failures else best
        if n_failures == CLIMBING_PATIENCE:
            break
    return point


def _clear_of_rounding(goal: Goal, point: Point) -> Point:
    """Stretch the change until it survives rounding, if that can be had."""
    readings = goal.read(goal.space.clip(STRETCHES[:, None] * point.position))
    holds = readings.valid & goal.confirms(readings.positions)[1]
    return readings.point(holds.argmax()) if holds.any() else point


def _far_positions(goal: Goal, query: Query, nearest: Floats) -> Iterator[Floats]:
    space, size = goal.space, query.x.size
    if len(nearest):
        yield nearest
    for factor in (1.0, 2.0, 5.0):
        for rows in chunks(len(query.prototypes), size):
            yield space.clip(factor * space.toward(query.prototypes[rows]))
    # Shifts, walks and noise, out to the corners of the box.
    n_channels, length = space.grid
    count = min(N_WILD_GUESSES, rows_per_call(size))
    for spread in (1.0, 3.0, 10.0, 100.0):
        noise = query.rng.normal(size=(count, n_channels, length))
        noise[::3] = noise[::3, :, :1]
        noise[1::3] = noise[1::3].cumsum(axis=2) / np.sqrt(length) + noise[1::3, :, :1]
        noise[:2] = np.array([1.0, -1.0])[:count, None, None]
        yield space.clip(spread * noise.reshape(count, -1))
