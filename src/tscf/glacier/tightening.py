"""Make a valid point closer and sparser, without ever giving up validity."""

import numpy as np

from tscf.arrays import Floats
from tscf.glacier.descent import Descent
from tscf.glacier.goal import Goal, Point, Readings

# A round must lower the cost by this share for another to follow.
MIN_PROGRESS = 0.03
MAX_SMOOTH_ROUNDS = 4
MAX_STEPPED_ROUNDS = 5
MAX_PIECES = 24
MAX_LINE_SEARCHES = 8
# A stepped model has no probability to aim at, so its edge is found to this share of the change.
STEPPED_RESOLUTION = 0.01
NEAR_ONE = np.array([0.96, 0.985, 1.002, 1.015, 1.04, 1.1, 1.25])


def tighten(
    descent: Descent, origin: Point, point: Point, tolerance: float, max_pieces: int
) -> Point:
    """Return a valid point that costs no more than `point`, at the goal's edge."""
    goal, space = descent.goal, descent.goal.space
    point = _pull_back(goal, origin, point, tolerance, 1) if not goal.smooth else point
    for _ in range(MAX_SMOOTH_ROUNDS if goal.smooth else MAX_STEPPED_ROUNDS):
        before = space.cost(point.position[None])[0]
        if not goal.smooth:
            point = _undo_pieces(goal, point, max_pieces)
        gradient, descent.lasting_gradient = descent.lasting_gradient, None
        if gradient is None and descent.n_iterations < descent.max_iter:
            gradient = descent.differentiate(point.position)[1]
        if gradient is not None:
            point, settled = _reshape(goal, point, gradient)
            if settled:
                break
        if space.cost(point.position[None])[0] > (1 - MIN_PROGRESS) * before:
            break
    if space.penalty.any() and np.count_nonzero(point.position) > len(point.position) / 2:
        point = _undo_pieces(goal, point, max_pieces)
    return _pull_back(goal, origin, point, tolerance, MAX_LINE_SEARCHES)


def _reshape(goal: Goal, point: Point, gradient: Floats) -> tuple[Point, bool]:
    """Turn the change toward the best direction for this gradient.

    Also tell whether the margin behaved as if linear, so that another round would find nothing.
    """
    space, position = goal.space, point.position
    direction = space.direction(gradient)
    if not direction.any():
        return point, goal.smooth
    if not goal.smooth:
        aimed = direction * (np.linalg.norm(position) / np.linalg.norm(direction))
        turned = np.array(
            [share * aimed + (1 - share) * position for share in (1, 0.6, 0.35, 0.15)]
        )
        return _cheapest(
            goal, point, _at_costs(goal, point, turned, (0.5, 0.65, 0.8, 0.9, 0.96))
        ), False
    needed = gradient @ position - (0.0 if goal.asks_for_labels else point.margin)
    if needed <= 0:  # The margin bends too much between here and x to say where its edge is.
        needed = 0.7 * abs(gradient @ position)
    aimed = _scaled_to_gain(goal, direction, gradient, needed)
    readings = goal.read(space.clip(NEAR_ONE[:, None] * aimed))
    better = _cheapest_of(goal, point, readings)
    if readings.valid[4] and not readings.valid[0]:
        return better, True
    if better is point:
        halfway = np.array([(aimed + position) / 2, (aimed + 3 * position) / 4])
        better = _cheapest(goal, point, _at_costs(goal, point, halfway, (0.7, 0.85, 0.93, 0.98)))
    return better, False


def _scaled_to_gain(goal: Goal, direction: Floats, gradient: Floats, needed: float) -> Floats:
    """Stretch a direction until it gains `needed`, allowing for the points that meet a bound."""
    factor = needed / max(gradient @ direction, 1e-300)
    for _ in range(8):
        position = goal.space.clip(factor * direction)
        moving = (gradient * direction) @ (position == factor * direction)
        missing = needed - gradient @ position
        if missing <= 1e-6 * needed or moving <= 0:
            break
        factor += missing / moving
    return factor * direction


def _undo_pieces(goal: Goal, point: Point, max_pieces: int) -> Point:
    """Undo the stretches that add least to the margin, and stretch the rest to make up for it."""
    position = point.position
    moved = np.flatnonzero(position)
    count = min(len(moved), max_pieces, MAX_PIECES)
    if count < 2:
        return point
    # Pieces hold equal shares of the change, so a large one is examined more finely.
    running = np.cumsum(np.abs(position[moved]))
    numbers = (
        np.arange(count)
        if count == len(moved)
        else (running * count / running[-1] - 0.5).astype(int)
    )
    pieces = np.zeros((count, len(position)))
    pieces[numbers, moved] = position[moved]
    pieces = pieces[pieces.any(axis=1)]
    # Labels alone show nothing at the very edge, where every piece is needed.
    start = position * (1.15 if goal.classifier.source is None else 1.0)
    readings = goal.read(
        goal.space.clip(
            np.concatenate(
                [start - pieces * (start[moved[0]] / position[moved[0]]), position + pieces]
            )
        )
    )
    without, doubled = readings.margins.reshape(2, -1)
    worth = (point.margin - without + 0.5 * (doubled - point.margin) + 1e-9) / goal.space.cost(
        pieces
    ) ** 2
    order = np.argsort(worth, kind="stable")
    kept = np.cumsum(pieces[order[::-1]], axis=0)[:-1]
    kept = (
        kept[np.unique(np.linspace(0, len(kept) - 1, 8).round().astype(int))] if len(kept) else kept
    )
    if not len(kept):
        return point
    trials = np.concatenate([kept, _at_costs(goal, point, kept, (0.6, 0.75, 0.87, 0.97))])
    return _cheapest(goal, _cheapest_of(goal, point, readings), trials)


def _at_costs(goal: Goal, point: Point, directions: Floats, shares: tuple[float, ...]) -> Floats:
    """Return each direction at lengths that cost these shares of `point`'s cost."""
    costs = goal.space.cost(np.concatenate([point.position[None], directions]))
    factors = np.outer(shares, costs[0] / np.maximum(costs[1:], 1e-300))
    return (factors[:, :, None] * directions).reshape(-1, directions.shape[1])


def _cheapest(goal: Goal, point: Point, trials: Floats) -> Point:
    return _cheapest_of(goal, point, goal.read(goal.space.clip(trials)))


def _cheapest_of(goal: Goal, point: Point, readings: Readings) -> Point:
    rows = np.flatnonzero(readings.valid)
    if not len(rows):
        return point
    best = goal.space.cost(
        np.concatenate([point.position[None], readings.positions[rows]])
    ).argmin()
    return readings.point(rows[best - 1]) if best else point


def _pull_back(
    goal: Goal, origin: Point, point: Point, tolerance: float, max_searches: int
) -> Point:
    """Search back along the line to x, in batches, until `point` barely overshoots the goal."""
    end, low, high, low_margin = point.position, 0.0, 1.0, origin.margin
    for _ in range(max_searches):
        by_margin = goal.smooth and low_margin < 0 < point.margin
        if by_margin:
            overshoot = min(abs(point.probability - goal.tau), point.margin / 4)
            if overshoot**2 <= tolerance and point.margin <= 0.02 * (point.margin - origin.margin):
                break
            root = low_margin / (low_margin - point.margin)
            shares = np.array([0.7 * root, *(root + (1 - root) * np.array([0.002, 0.05, 0.4]))])
        elif high - low > STEPPED_RESOLUTION * high:
            shares = np.arange(1, 12) / 12
        else:
            break
        shares = low + (high - low) * shares
        readings = goal.read(shares[:, None] * end)
        first = int(readings.valid.argmax()) if readings.valid.any() else len(shares)
        if first < len(shares):
            point, high = readings.point(first), shares[first]
        if first:
            low, low_margin = shares[first - 1], readings.margins[first - 1]
    return point
