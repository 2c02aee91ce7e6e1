"""Get from x to a feasible position, by Adam on the paper's loss.

::

    minimise  w * (tau - P)**2 + (1 - w) * mean(step_weights * |change|)

Short of the goal, the first term's gradient points the same way as the measure's. It is normalised,
so that `w` means the same for any model. The second term is a proximal step, which leaves a point
whose gradient is too small at exactly zero. Each step is tried at several lengths in one batch.

Wang et al., "Glacier: guided locally constrained counterfactual explanations for time series
classification", doi:10.1007/s10994-023-06502-x. Kingma and Ba, "Adam: a method for stochastic
optimization", arXiv:1412.6980.
"""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective
from tscf.explainers.glacier.proximal import soft_threshold

# Adam's usual decay rates. Gradients are scaled to a mean of 1, and a smaller EPSILON would give
# points with next to none a full step.
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-3
# The first step's greatest length, in learning rates; the limit then grows fourfold a step. More
# saves gradients on a straight model, and overshoots on a curved one.
FIRST_LENGTH, MAX_LENGTH = 128.0, 1e12
# Multiples of the length at which the measure, taken as linear, becomes feasible.
AROUND_ESTIMATE = np.array([0.5, 1.05, 2.0])
# The descent stalls after this many steps in a row that close less than this share of the gap.
# More patience spends gradients where a restart would be cheaper.
PATIENCE, MIN_PROGRESS = 3, 0.02
# A gradient is reused if it predicted each rise to this share. More saves rows, but aims worse.
STRAIGHTNESS = 0.1


class _Adam:
    """Adam's running moments."""

    def __init__(self, learning_rate: float) -> None:
        self.momentum: Floats | float = 0.0
        self._square: Floats | float = 0.0
        self._learning_rate, self._count = learning_rate, 0

    def step(self, gradient: Floats) -> tuple[Floats, Floats]:
        """Return the next step uphill, and each coordinate's own learning rate."""
        self._count += 1
        self.momentum = BETA_1 * self.momentum + (1 - BETA_1) * gradient
        self._square = BETA_2 * self._square + (1 - BETA_2) * gradient**2
        rate = self._learning_rate / (np.sqrt(self._square / (1 - BETA_2**self._count)) + EPSILON)
        return rate * self.momentum / (1 - BETA_1**self._count), rate


def descend(objective: Objective, gradients: Gradients, learning_rate: float) -> None:
    """Step from x until a position is feasible, the steps stall, or the gradients run out."""
    space, adam = objective.space, _Adam(learning_rate)
    position, gained = np.zeros(len(space.lower)), 0.0
    penalty, limit, n_failures = space.penalty, FIRST_LENGTH, 0
    while n_failures < PATIENCE:
        gradient = gradients.at(position)
        is_blocked = np.where(gradient > 0, space.upper, space.lower) == position
        uphill = np.where(is_blocked, 0.0, gradient)
        if not uphill.any():
            return
        step, rate = adam.step(uphill / np.abs(uphill[uphill != 0]).mean())
        # Where the L1 term would hold every point back, it gives way.
        threshold = rate * penalty
        threshold *= min(1.0, 0.8 * (np.abs(step) / np.maximum(threshold, 1e-300)).max())
        gap = objective.required - objective.at_x - gained
        slope = float(gradient @ soft_threshold(step, threshold))
        estimate = gap / slope if gap < limit * slope else limit
        lengths = np.minimum(estimate * AROUND_ESTIMATE, limit)[:, None]
        moves = space.clip(soft_threshold(position + lengths * step, lengths * threshold))
        measures = objective.offer(moves)
        rises = measures - objective.at_x - gained
        if measures.max() >= objective.required:
            expected = (moves - position) @ gradient
            if (np.abs(rises - expected) < STRAIGHTNESS * expected).all():
                gradients.reuse(gradient)
            return
        if rises.max() > MIN_PROGRESS * min(gap, limit * slope):
            n_failures = 0
        else:
            adam.momentum, penalty, n_failures = 0.0, penalty / 4, n_failures + 1
        if rises.max() > 0:
            position, gained = moves[rises.argmax()], gained + rises.max()
        limit = min(4 * limit, MAX_LENGTH)
