"""Make a valid point closer and sparser, without ever giving up validity."""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.descent import Descent
from tscf.explainers.glacier.goal import Goal, Point

# A round must lower the cost by this share for another to follow.
MIN_PROGRESS = 0.03
MAX_SMOOTH_ROUNDS = 4
MAX_STEPPED_ROUNDS = 4
N_PIECES = 24
N_DEPTHS = 8
MAX_LINE_SEARCHES = 8
# A stepped model has no probability to aim at, so its edge is found to this share of the change.
STEPPED_RESOLUTION = 0.01
NEAR_ONE = np.array([0.96, 1.003, 1.035, 1.15])
# How far to turn toward a new direction, and at which shares of the present cost to try that.
SMOOTH_TURNS = (0.5, 0.25), (0.75, 0.88, 0.96)
STEPPED_TURNS = (1, 0.6, 0.35, 0.15), (0.3, 0.5, 0.65, 0.8, 0.9, 0.96)
UNDO_COSTS = (0.5, 0.7, 0.85, 0.96)


def tighten(descent: Descent, origin: Point, point: Point, tolerance: float) -> Point:
    """Return a valid point that costs no more than `point`, at the goal's edge."""
    goal, space = descent.goal, descent.goal.space
    may_jump = True
    for _ in range(MAX_SMOOTH_ROUNDS if goal.smooth else MAX_STEPPED_ROUNDS):
        before, gradient = point, descent.gradient_at(point)
        direction = None if gradient is None else space.direction(gradient)
        if gradient is not None and direction is not None and direction.any():
            if goal.smooth and may_jump:
                point, as_if_linear = _jump(goal, point, gradient, direction)
                if as_if_linear:
                    break
                may_jump = point is not before
            if point is before:
                point = _turn(goal, point, direction)
        if not goal.smooth:
            point = _undo_pieces(goal, point)
        costs = space.cost(np.array([point.position, before.position]))
        if costs[0] > (1 - MIN_PROGRESS) * costs[1]:
            break
    if goal.smooth and np.count_nonzero(point.position) > space.most_moved:
        point = _undo_pieces(goal, point)
    return _pull_back(goal, origin, point, tolerance)


def _jump(goal: Goal, point: Point, gradient: Floats, direction: Floats) -> tuple[Point, bool]:
    """Try the point along `direction` that would just be valid if the margin were linear.

    Also tell whether it behaved so, in which case another round would find nothing.
    """
    gain = float(gradient @ point.position)
    needed = gain - (0.0 if goal.asks_for_labels else point.margin)
    if needed <= 0:  # The margin bends too much between here and x to say where its edge is.
        needed = 0.7 * abs(gain)
    aimed = _scaled_to_gain(goal, direction, gradient, needed)
    readings = goal.read(goal.space.clip(NEAR_ONE[:, None] * aimed))
    return goal.cheapest(readings, point), bool(readings.valid[2] and not readings.valid[0])


def _scaled_to_gain(goal: Goal, direction: Floats, gradient: Floats, needed: float) -> Floats:
    """Stretch a direction until it gains `needed`, allowing for the points that meet a bound."""
    factor = needed / max(float(gradient @ direction), 1e-100)
    for _ in range(8):
        position = goal.space.clip(factor * direction)
        moving = (gradient * direction) @ (position == factor * direction)
        missing = needed - gradient @ position
        if missing <= 1e-6 * needed or moving <= 0:
            break
        factor += missing / moving
    return factor * direction


def _turn(goal: Goal, point: Point, direction: Floats) -> Point:
    """Turn the change part of the way toward `direction`, by several amounts."""
    position, (turns, costs) = point.position, SMOOTH_TURNS if goal.smooth else STEPPED_TURNS
    aimed = direction * (np.linalg.norm(position) / np.linalg.norm(direction))
    turned = np.array([share * aimed + (1 - share) * position for share in turns])
    if goal.smooth:  # Two sparse changes add up to a dense one, so its smallest moves go.
        smallest = np.argsort(np.abs(turned), axis=1)[:, : len(position) - goal.space.most_moved]
        np.put_along_axis(turned, smallest, 0.0, axis=1)
    return _try(goal, point, _at_costs(goal, point, turned, costs))


def _undo_pieces(goal: Goal, point: Point) -> Point:
    """Undo the stretches that add least to the margin, and stretch the rest to make up for it."""
    position, space = point.position, goal.space
    moved = np.flatnonzero(position)
    if len(moved) < 2:
        return point
    # Pieces hold equal shares of the change, so a large one is examined more finely.
    running = np.cumsum(np.abs(position[moved]))
    numbers = np.minimum(running * N_PIECES / running[-1], N_PIECES - 1).astype(int)
    numbers = np.unique(numbers if len(moved) > N_PIECES else moved, return_inverse=True)[1]
    pieces = np.zeros((numbers[-1] + 1, len(position)))
    pieces[numbers, moved] = position[moved]
    # Labels alone show nothing at the very edge, where every piece is needed.
    slack = 1.15 if goal.classifier.source is None else 1.0
    readings = goal.read(
        space.clip(np.concatenate([slack * (position - pieces), position + pieces]))
    )
    without, doubled = readings.margins.reshape(2, -1)
    worth = point.margin - without + 0.5 * (doubled - point.margin)
    order = np.argsort(-(worth + 1e-9) / (space.cost(pieces) ** 2 + 1e-200), kind="stable")
    kept = np.cumsum(pieces[order], axis=0)
    kept = kept[np.unique(np.linspace(0, len(kept) - 1, N_DEPTHS).round().astype(int))]
    trials = np.concatenate([kept, _at_costs(goal, point, kept, UNDO_COSTS)])
    return _try(goal, goal.cheapest(readings, point), trials)


def _at_costs(goal: Goal, point: Point, directions: Floats, shares: tuple[float, ...]) -> Floats:
    """Return each direction at lengths that cost these shares of `point`'s cost."""
    costs = goal.space.cost(np.concatenate([point.position[None], directions]))
    factors = np.outer(shares, costs[0] / np.maximum(costs[1:], 1e-100))
    return (factors[:, :, None] * directions).reshape(-1, directions.shape[1])


def _try(goal: Goal, point: Point, trials: Floats) -> Point:
    return goal.cheapest(goal.read(goal.space.clip(trials)), point)


def _pull_back(goal: Goal, origin: Point, point: Point, tolerance: float) -> Point:
    """Search back along the line to x, in batches, until `point` barely overshoots the goal."""
    end, low, high, low_margin = point.position, 0.0, 1.0, origin.margin
    for _ in range(MAX_LINE_SEARCHES):
        if goal.smooth and low_margin < 0 < point.margin:
            overshoot = min(abs(point.probability - goal.tau), point.margin / 4)
            if overshoot**2 <= tolerance and point.margin <= 0.02 * (point.margin - origin.margin):
                break
            root = low_margin / (low_margin - point.margin)
            shares = np.array([0.7 * root, *(root + (1 - root) * np.array([0.002, 0.05, 0.4]))])
        elif high - low > 2 * STEPPED_RESOLUTION * high:
            # Closely spaced near the point, where the edge most likely is.
            shares = 1 - np.linspace(0.95, 0.08, 16) ** 2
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
