"""Get from x to a valid position, by Adam on the paper's loss."""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.goal import Goal, Point
from tscf.explainers.glacier.gradients import Gradient
from tscf.explainers.glacier.proximal import soft_threshold

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-3
# One Adam step may be stretched to this many learning rates; the limit grows fourfold a step.
FIRST_STRETCH = 128.0
MAX_STRETCH = 1e12
# Multiples of the stretch at which the margin, taken as linear, reaches zero.
AROUND_ESTIMATE = np.array([0.5, 1.05, 2.0])
# Shares of the longest stretch, for when the margin gives no estimate.
LADDER = 4.0 ** np.arange(-4, 1)
# The descent has stalled after this many steps in a row that close less than this share.
PATIENCE, MIN_PROGRESS = 3, 0.02
# A margin counts as straight while the gradient foretells each rise to within this share.
STRAIGHTNESS = 0.1


class _Adam:
    """The running moments of Kingma and Ba's Adam."""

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


class Descent:
    """Adam on ``w * (tau - P)**2 + (1 - w) * mean(step_weights * |change|)``.

    Short of the goal, the first term's gradient points the same way as the margin's. It is
    normalised so that `w` means the same for any model. The second term is a proximal step, which
    leaves the points that do not pay their way at exactly zero.
    """

    def __init__(self, goal: Goal, gradient: Gradient, learning_rate: float, max_iter: int) -> None:
        self.goal, self.learning_rate, self.max_iter = goal, learning_rate, max_iter
        self.n_iterations, self._gradient = 0, gradient
        # The last gradient, if the step taken along it showed the margin to be straight.
        self._lasting: Floats | None = None

    def gradient_at(self, point: Point) -> Floats | None:
        """Return the gradient at a point of the tightening, or None once `max_iter` is spent."""
        gradient, self._lasting = self._lasting, None
        if gradient is None and self.n_iterations < self.max_iter:
            return self._differentiate(point.position)[1]
        return gradient

    def _differentiate(self, position: Floats) -> tuple[Point, Floats]:
        """Return the reading and the gradient at a position, and count the iterations spent."""
        point, gradient, n_steps = self._gradient(position, self.max_iter - self.n_iterations)
        self.n_iterations = min(self.n_iterations + n_steps, self.max_iter)
        return point, gradient

    def run(self) -> tuple[Point, Point]:
        """Return the reading at x, and the first valid point or else the best one."""
        space = self.goal.space
        origin, gradient = self._differentiate(np.zeros(len(space.lower)))
        best = point = origin
        adam = _Adam(self.learning_rate)
        penalty, reach, n_failures = space.penalty, FIRST_STRETCH, 0
        while not best.valid:
            blocked = np.where(gradient > 0, space.upper, space.lower) == point.position
            pull = np.where(blocked, 0.0, gradient)
            if not pull.any():
                break
            step, rate = adam.step(pull / np.abs(pull[pull != 0]).mean())
            # Where the L1 term would hold every point back, it gives way.
            hold = rate * penalty
            hold *= min(1.0, 0.8 * (np.abs(step) / np.maximum(hold, 1e-300)).max())
            point = self._take(point, gradient, self._moves(point, gradient, step, hold, reach))
            enough = MIN_PROGRESS * min(abs(best.margin), reach * self.learning_rate)
            if point.valid or point.margin > best.margin + enough:
                n_failures = 0
            else:
                adam.momentum, penalty, n_failures = 0.0, penalty / 4, n_failures + 1
            best = point = point if point.valid or point.margin > best.margin else best
            if best.valid or n_failures == PATIENCE or self.n_iterations >= self.max_iter:
                break
            reach = min(4 * reach, MAX_STRETCH)
            gradient = self._differentiate(point.position)[1]
        return origin, best

    def _take(self, point: Point, gradient: Floats, moves: Floats) -> Point:
        """Return the first valid move or else the best, and note if the gradient foretold them."""
        readings = self.goal.read(moves)
        expected = (moves - point.position) @ gradient
        surprise = np.abs(readings.margins - point.margin - expected)
        straight = self._gradient.is_complete and (surprise < STRAIGHTNESS * expected).all()
        self._lasting = gradient if straight else None
        ranking = readings.valid if readings.valid.any() else readings.margins
        return readings.point(ranking.argmax())

    def _moves(
        self, point: Point, gradient: Floats, step: Floats, hold: Floats, reach: float
    ) -> Floats:
        """Return the proximal Adam step at a few lengths, shortest first."""

        def stretched(stretches: Floats) -> Floats:
            moved = point.position + stretches[:, None] * step
            return self.goal.space.clip(soft_threshold(moved, stretches[:, None] * hold))

        slope = gradient @ soft_threshold(step, hold)
        stretches = reach * LADDER
        if point.margin < 0 < slope:
            estimate = min(-point.margin / slope, reach)
            stretches = np.minimum(estimate * AROUND_ESTIMATE, reach)
        return stretched(stretches)
