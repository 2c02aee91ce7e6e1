"""Lower the cost of a feasible change, which stays feasible throughout.

If the measure were linear, with gradient ``g``, the cheapest change would lie along the proximal
direction ``d`` of ``g``, at the length where ``g @ d`` makes up what x lacks. Each round tries
that. Where the model curves, it turns the change part of the way toward ``d`` instead. Where the
model is piecewise constant, it also undoes the pieces that add least. A line search toward x ends
the work.
"""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective

# The most rounds, and the share of the cost that one must save for another to follow. The other
# counts here are also rows spent against distance.
MAX_ROUNDS, MIN_PROGRESS = 4, 0.03
N_PIECES, N_DEPTHS, MAX_LINE_SEARCHES = 24, 8, 8
# The line search ends within this share of the change from the boundary. Less costs rows.
RESOLUTION = 0.02
# Multiples of the linear model's length. Closer ones overshoot less, and miss the goal more often.
NEAR_ONE = np.array([0.96, 1.003, 1.035, 1.15])
# How far to turn toward a new direction, and at which shares of the present cost to try that.
SMOOTH_TURNS = (0.5, 0.25), (0.75, 0.88, 0.96)
WIDE_TURNS = (1, 0.6, 0.35, 0.15), (0.3, 0.5, 0.65, 0.8, 0.9, 0.96)
UNDO_COSTS = (0.5, 0.7, 0.85, 0.96)


def refine(objective: Objective, gradients: Gradients) -> None:
    """Make the incumbent closer and sparser."""
    may_be_linear = objective.is_smooth
    for _ in range(MAX_ROUNDS):
        cost, gradient = objective.cost, gradients.at(objective.best.position)
        direction = objective.space.direction(gradient)
        if direction.any():
            if may_be_linear and _solve_as_linear(objective, gradient, direction):
                return
            if objective.cost == cost:
                may_be_linear = False
                _turn(objective, direction)
        if not objective.is_smooth:
            _undo_pieces(objective)
        if objective.cost > (1 - MIN_PROGRESS) * cost:
            return


def pull_back(objective: Objective, overshoot: float) -> None:
    """Search back along the line to x. A smooth measure ends within `overshoot` of the goal."""
    end, low, high = objective.best.position, 0.0, 1.0
    below, above = objective.at_x - objective.required, objective.best.measure - objective.required
    overshoot = min(overshoot, RESOLUTION * (above - below))
    for _ in range(MAX_LINE_SEARCHES):
        if objective.is_smooth and above > overshoot:
            root = below / (below - above)
            shares = np.array([0.7 * root, *(root + (1 - root) * np.array([0.002, 0.05, 0.4]))])
        elif not objective.is_smooth and high - low > RESOLUTION * high:
            # Closely spaced near the far end, where the boundary most likely is.
            count = np.clip(objective.affordable // 2, 1, 16)
            shares = 1 - (np.arange(count, 0, -1) + 0.3) ** 2 / (18 * (count + 1))
        else:
            return
        shares = low + (high - low) * shares
        margins = objective.offer(shares[:, None] * end) - objective.required
        if np.isinf(margins).any():  # The budget is spent.
            return
        first = int(np.append(margins >= 0, True).argmax())
        if first < len(shares):
            high, above = shares[first], margins[first]
        if first:
            low, below = shares[first - 1], margins[first - 1]


def _solve_as_linear(objective: Objective, gradient: Floats, direction: Floats) -> bool:
    """Try where a linear measure would just be feasible, and tell whether it behaved so."""
    gain = gradient @ objective.best.position
    needed = gain - (objective.best.measure - objective.required)
    if needed <= 0:  # The measure bends too much between here and x to say where that is.
        needed = 0.7 * abs(gain)
    aimed = direction * (needed / max(float(gradient @ direction), 1e-100))
    is_feasible = objective.offer(NEAR_ONE[:, None] * aimed) >= objective.required
    return bool(is_feasible[2] and not is_feasible[0])


def _turn(objective: Objective, direction: Floats) -> None:
    """Turn the change part of the way toward `direction`, by several amounts."""
    position = objective.best.position
    turns, costs = SMOOTH_TURNS if objective.is_smooth else WIDE_TURNS
    aimed = direction * (np.linalg.norm(position) / np.linalg.norm(direction))
    turned = np.array([share * aimed + (1 - share) * position for share in turns])
    if objective.is_smooth:  # Two sparse changes add up to a dense one, so its smallest moves go.
        n_zeros = len(position) - objective.space.most_moved
        np.put_along_axis(turned, np.argsort(np.abs(turned), axis=1)[:, :n_zeros], 0.0, axis=1)
    objective.offer(_at_costs(objective, turned, costs))


def _undo_pieces(objective: Objective) -> None:
    """Undo the pieces that add least to the measure, and lengthen the rest to make up for it."""
    position, _, measure = objective.best
    moved = np.flatnonzero(position)
    # Pieces hold equal shares of the change, so a large one is examined more finely.
    running = np.cumsum(np.abs(position[moved]))
    numbers = np.minimum(running * N_PIECES / running[-1], N_PIECES - 1).astype(int)
    numbers = np.unique(numbers if len(moved) > N_PIECES else moved, return_inverse=True)[1]
    pieces = np.zeros((numbers[-1] + 1, len(position)))
    pieces[numbers, moved] = position[moved]
    # Labels alone show nothing at the very boundary, where every piece is needed.
    slack = 1.0 if objective.query.output_target.is_graded else 1.15
    trials = np.concatenate([slack * (position - pieces), position + pieces])
    if len(trials) > objective.affordable:
        return
    without, doubled = objective.offer(trials).reshape(2, -1)
    worth = measure - without + 0.5 * (doubled - measure)
    order = np.argsort(
        -(worth + 1e-9) / (objective.space.cost(pieces) ** 2 + 1e-200), kind="stable"
    )
    kept = np.cumsum(pieces[order], axis=0)
    kept = kept[np.unique(np.linspace(0, len(kept) - 1, N_DEPTHS).round().astype(int))]
    objective.offer(np.concatenate([kept, _at_costs(objective, kept, UNDO_COSTS)]))


def _at_costs(objective: Objective, directions: Floats, shares: tuple[float, ...]) -> Floats:
    """Return each direction at lengths that cost these shares of the incumbent's cost."""
    lengths = objective.cost / np.maximum(objective.space.cost(directions), 1e-100)
    return (np.outer(shares, lengths)[:, :, None] * directions).reshape(-1, directions.shape[1])
