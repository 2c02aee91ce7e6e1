"""The paper's search: Adam on its loss, and then steps that shorten the change.

::

    minimise  w * (tau - P)**2 + (1 - w) * mean(step_weights * |change|)

`descend` goes from x to a feasible position. Short of that, the first term's gradient points the
same way as that of robustness. It is normalised, so that `w` means the same for any model. The
second term is a proximal step, which leaves a point whose gradient is too small at exactly zero.
Each step is tried at several lengths in one batch.

`refine` then lowers the cost, and the change stays feasible throughout. If robustness were linear,
with gradient ``g``, the cheapest change would lie along the ``d`` that solves the fused lasso::

    minimise  |d - g|**2 / 2 + evenness * total_variation(d) + |penalty * d|_1

Each round tries that. Where the model curves, it turns the change part of the way toward ``d``
instead. Where it moves in steps, it also undoes the pieces that add least. `pull_back`, a line
search toward x, ends the work.

References
----------
Wang, Samsten, Miliou, Mochaourab and Papapetrou, "Glacier: guided locally constrained
counterfactual explanations for time series classification", doi:10.1007/s10994-023-06502-x.
Kingma and Ba, "Adam: a method for stochastic optimization", arXiv:1412.6980.
Friedman, Hastie, Höfling and Tibshirani, "Pathwise coordinate optimization", Annals of Applied
Statistics 1(2), 2007.
"""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective, Space
from tscf.explainers.glacier.stretches import reshape

# Adam's usual decay rates. Gradients are scaled to a mean of 1, and a smaller EPSILON would give
# points with next to none a full step.
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-3
# The first step's greatest length, in learning rates; the limit then grows fourfold a step. More
# saves gradients on a straight model, and overshoots on a curved one.
FIRST_LENGTH = 128.0
# A step or a round makes progress if it gains this share, and the descent stalls after this many
# steps in a row without. Once an answer is valid, it takes only so many steps toward more
# robustness. More patience spends model calls on little.
MIN_PROGRESS, PATIENCE, MAX_VALID_STEPS = 0.05, 3, 7
# A gradient is reused if it predicted each rise to this share. More saves rows, but aims worse.
STRAIGHTNESS = 0.2
# The most rounds of `refine` and of `pull_back`, and the share of the change by which the latter
# may overshoot. All trade model calls against distance.
MAX_ROUNDS, MAX_LINE_SEARCHES, RESOLUTION = 4, 8, 0.02
# Multiples of the length at which a linear model would just be feasible: for a step of Adam, and
# for `refine`. Closer ones overshoot less, and miss more often.
STEP_LENGTHS = np.array([[0.5], [1.05], [2.0]])
NEAR_ONE = np.array([[0.96], [1.003], [1.035], [1.15]])
# How far to turn toward a new direction, and at which shares of the present cost to try that.
SMOOTH_TURNS = (0.5, 0.25), (0.75, 0.88, 0.96)
WIDE_TURNS = (1, 0.6, 0.35, 0.15), (0.3, 0.5, 0.65, 0.8, 0.9, 0.96)
# On a model that moves in steps, each round also undoes or doubles this many pieces.
N_PIECES = 32
# The weight of total variation, relative to the gradient's mean size, and the part of the threshold
# that a kept point loses. They buy a smoother and a sparser change with a longer one.
EVENNESS, SHRINKAGE = 0.25, 0.1


def descend(objective: Objective, gradients: Gradients, learning_rate: float) -> None:
    """Step from x until a position is feasible, the steps stall, or the gradients run out."""
    space, limit, boost, gained = objective.space, FIRST_LENGTH, 1.0, 0.0
    position = momentum = square = np.zeros(len(space.lower))
    penalty, n_steps, n_valid, n_failures = space.penalty, 0, 0, 0
    while n_failures < PATIENCE and n_valid < MAX_VALID_STEPS:
        n_valid += objective.best.robustness > 0
        gradient, n_steps = gradients.at(position), n_steps + 1
        has_room = np.where(gradient > 0, space.upper, space.lower) != position
        if not (uphill := gradient * has_room).any():
            return
        uphill /= np.abs(uphill[uphill != 0]).mean()
        momentum = BETA_1 * momentum + (1 - BETA_1) * uphill
        square = BETA_2 * square + (1 - BETA_2) * uphill**2
        rate = learning_rate / (np.sqrt(square / (1 - BETA_2**n_steps)) + EPSILON)
        step, threshold = rate * momentum / (1 - BETA_1**n_steps), rate * penalty * has_room
        # Where the L1 term would hold every point back, it gives way.
        threshold *= min(1.0, 0.8 * (np.abs(step) / np.maximum(threshold, 1e-300)).max())
        gap = objective.required - objective.at_x - gained
        slope = float(gradient @ _soft_threshold(step, threshold))
        estimate = boost * gap / slope if gap < limit * slope else limit
        lengths = np.minimum(STEP_LENGTHS * estimate, limit)
        moves = space.clip(_soft_threshold(position + lengths * step, lengths * threshold))
        rises = objective.offer(moves) - objective.at_x - gained
        if rises.max() >= gap:
            expected = (moves - position) @ gradient
            if (np.abs(rises - expected) < STRAIGHTNESS * expected).all():
                gradients.reuse(gradient)
            return
        if rises.max() > MIN_PROGRESS * max(min(gap, limit * slope), 0.0):
            n_failures = 0
        else:
            momentum, penalty, n_failures = 0 * momentum, penalty / 4, n_failures + 1
        if rises.max() > 0:
            position, gained = moves[rises.argmax()], gained + rises.max()
        # Curves and constraints take some of each step's gain, so the best length carries over.
        boost = max(boost * lengths[rises.argmax(), 0] / estimate, 1.0)
        limit = min(4 * limit, 1e12) if rises.max() > 0 else lengths.min() / 4


def refine(objective: Objective, gradients: Gradients) -> None:
    """Make a feasible change closer and sparser."""
    may_be_linear = objective.is_smooth
    for _ in range(MAX_ROUNDS):
        cost, gradient = objective.cost, gradients.at(objective.best.position)
        direction = _sparse_direction(gradient, objective.space)
        if direction.any():
            if may_be_linear and _solve_as_linear(objective, gradient, direction):
                return
            if objective.cost == cost:
                may_be_linear = False
                _turn(objective, direction)
        if not objective.is_smooth:
            reshape(objective, 2 * objective.best.position, N_PIECES, np.inf)
        if objective.cost > (1 - MIN_PROGRESS) * cost:
            return


def pull_back(objective: Objective, overshoot: float) -> None:
    """Search back along the line to x, until a smooth model has at most `overshoot` to spare."""
    end, low, high = objective.best.position, 0.0, 1.0
    below, above = np.array([objective.at_x, objective.best.robustness]) - objective.required
    overshoot = min(overshoot, RESOLUTION * (above - below))
    rise = np.inf
    for _ in range(MAX_LINE_SEARCHES):
        is_wide = high - low > RESOLUTION * high
        # A rise that does not shrink with its interval is a step, which no search could refine.
        is_step, rise = above - below > rise / 2 and not is_wide, above - below
        if objective.is_smooth and above > overshoot and not is_step:
            root = below / (below - above)
            shares = np.array([0.7 * root, *(root + (1 - root) * np.array([0.002, 0.05, 0.4]))])
        elif not objective.is_smooth and is_wide:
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
    """Try where a linear model would just be feasible, and tell whether the model behaved so."""
    gain = gradient @ objective.best.position
    needed = gain - (objective.best.robustness - objective.required)
    if needed <= 0:  # The model bends too much between here and x to say where that is.
        needed = 0.7 * abs(gain)
    aimed = direction * (needed / max(float(gradient @ direction), 1e-100))
    is_feasible = objective.offer(NEAR_ONE * aimed) >= objective.required
    return bool(is_feasible[2] and not is_feasible[0])


def _turn(objective: Objective, direction: Floats) -> None:
    """Turn the change part of the way toward `direction`, by several amounts."""
    space, position = objective.space, objective.best.position
    turns, costs = SMOOTH_TURNS if objective.is_smooth else WIDE_TURNS
    aimed = direction * (np.linalg.norm(position) / np.linalg.norm(direction))
    turned = position + np.outer(turns, aimed - position)
    if objective.is_smooth and space.penalty.max() >= 1 and len(position) > 2:
        # Two sparse changes add up to a dense one, so the smaller half of its moves goes.
        smallest = np.argsort(np.abs(turned), axis=1)[:, : (len(position) + 1) // 2]
        np.put_along_axis(turned, smallest, 0.0, axis=1)
    lengths = np.outer(costs, objective.cost / np.maximum(space.cost(turned), 1e-100))
    objective.offer((lengths[:, :, None] * turned).reshape(lengths.size, -1))


def _soft_threshold(values: Floats, threshold: Floats) -> Floats:
    """Return the proximal step of a weighted L1 norm."""
    return values - np.minimum(np.maximum(values, -threshold), threshold)


def _sparse_direction(gradient: Floats, space: Space) -> Floats:
    """Return the way from x that gains most for its cost, moving few points and evenly.

    A point moves only if its gradient beats its penalty times a typical gradient.
    """
    gradient = gradient * (np.where(gradient > 0, space.upper, space.lower) != 0)
    usable, count = gradient != 0, np.count_nonzero(gradient)
    if not (space.penalty.any() and count):
        return gradient
    weight = EVENNESS * np.abs(gradient).sum() / count
    even = flatten_variation(gradient.reshape(space.grid), weight).ravel() * usable
    size = np.abs(even)
    middle = np.partition(size[usable], (count - 1) // 2)[(count - 1) // 2]
    # Beside dearer points, even a free one needs a gradient worth moving for.
    penalty = np.maximum(space.penalty, min(space.penalty.max(), 1.0))
    threshold = max(size.sum() / count, middle * (1 + 1e-9)) * penalty
    # However high the penalty, the best point moves.
    threshold *= min(1.0, 0.999 * (size / np.maximum(threshold, 1e-200)).max())
    return (size > threshold) * (even - np.sign(even) * SHRINKAGE * threshold)


def flatten_variation(values: Floats, weight: float, n_steps: int = 8) -> Floats:
    """Approach the minimiser of ``|result - values|**2 / 2 + weight * total variation``.

    This is projected gradient descent on the dual: neighbours pass value to each other, up to
    `weight` across each gap.
    """
    flow, result = np.zeros((len(values), values.shape[1] + 1)), values
    inner = flow[:, 1:-1]
    for _ in range(n_steps):
        inner += 0.4 * (result[:, 1:] - result[:, :-1])
        np.minimum(np.maximum(inner, -weight, out=inner), weight, out=inner)
        result = values + flow[:, 1:] - flow[:, :-1]
    return result
