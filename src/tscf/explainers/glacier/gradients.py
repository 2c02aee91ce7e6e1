"""The margin's gradient: by autograd for a torch module, otherwise from one batch of probes."""

from typing import Protocol

import numpy as np
from scipy.linalg.lapack import dtrtrs

from tscf.data.arrays import Floats
from tscf.explainers.glacier.goal import FINEST_PROBE, Goal, Point
from tscf.models.batching import rows_per_call
from tscf.models.model import Classifier

N_PROTOTYPE_DIRECTIONS = 4
# A stepped model is probed this far, as a share of the change so far.
STEPPED_PROBE_SHARE = 0.25
# Its differences are rough, so they are fitted loosely.
SMOOTH_RIDGE, STEPPED_RIDGE = 1e-4, 0.3
# While all probes tie, they are lengthened by this factor.
WIDENING = 4.0
MAX_WIDENINGS = 4
# Points are probed one by one if the estimate misses this share of the gradient's square, and
# that takes no more than so many steps.
MAX_MISSED = 0.15
MAX_SWEEP_STEPS = 26


class Gradient(Protocol):
    """A way to differentiate the margin."""

    # False when another call at the same position would give a much better estimate.
    is_complete: bool

    def __call__(self, position: Floats, max_steps: int) -> tuple[Point, Floats, int]:
        """Return the reading at a position, the gradient there, and the steps that took."""


class Probes:
    """Finite differences along a few directions, so that a step's cost does not grow with length.

    The directions are the last gradient, the ways to the nearest prototypes, the survey's, and
    cosine waves that differ from step to step. The estimate is the smallest update to the last one
    that fits the measurements. A few random directions show how much of the gradient that misses;
    if it is much, the next steps probe the points one by one.
    """

    def __init__(
        self,
        goal: Goal,
        surveyed: Floats,
        prototypes: Floats,
        count: int | None,
        width: float | None,
        rng: np.random.Generator,
    ) -> None:
        self._goal, self._space, self._width, self._rng = goal, goal.space, width, rng
        self._is_free = self._space.lower < self._space.upper
        self._free = np.flatnonzero(self._is_free)
        self._count = min(count or len(self._free), len(self._free))
        self._surveyed, self._prototypes = surveyed, prototypes[:N_PROTOTYPE_DIRECTIONS]
        self._estimate, self._n_waves = np.zeros(len(self._is_free)), 0
        self._n_sweep_steps = -(-len(self._free) // max(self._count, 1))
        self._may_sweep = width == FINEST_PROBE and self._n_sweep_steps <= MAX_SWEEP_STEPS
        self.is_complete = True

    def __call__(self, position: Floats, max_steps: int) -> tuple[Point, Floats, int]:
        length = np.linalg.norm(position if position.any() else self._prototypes[:1])
        width = self._width or STEPPED_PROBE_SHARE * float(length or 1.0)
        sweep = self._n_sweep_steps == 1 or (
            not self.is_complete and self._n_sweep_steps <= max_steps
        )
        self._may_sweep, self.is_complete = self._may_sweep and not sweep, True
        directions = None if sweep else self._directions(position)
        for _ in range(MAX_WIDENINGS + 1):
            if directions is None:
                point, gradient = self._along_axes(position, width)
            else:
                point, gradient = self._along(directions, position, width)
            if gradient.any():
                self._estimate = gradient
                break
            width *= WIDENING
        return point, gradient, self._n_sweep_steps if sweep else 1

    def _along_axes(self, position: Floats, width: float) -> tuple[Point, Floats]:
        space, gradient = self._space, np.zeros(len(position))
        ups, downs = space.clip(position + width), space.clip(position - width)
        if self._goal.smooth:  # One side is enough: the one with more room.
            ups, downs = np.where(ups - position >= 0.5 * (position - downs), ups, downs), position
        size = min(self._count, rows_per_call(len(position)))
        for start in range(0, len(self._free), size):
            axes = self._free[start : start + size]
            values = ups[axes] if self._goal.smooth else np.concatenate([ups[axes], downs[axes]])
            point, margins = self._goal.read_along_axes(
                position, np.resize(axes, len(values)), values
            )
            rises = margins[: len(axes)] - (
                point.margin if self._goal.smooth else margins[len(axes) :]
            )
            gradient[axes] = rises / (ups[axes] - downs[axes])
        return point, gradient

    def _along(self, directions: Floats, position: Floats, width: float) -> tuple[Point, Floats]:
        space, steps = self._space, width * directions
        if self._goal.smooth:
            # From just inside the bounds, a probe may go either way.
            inside = np.minimum(np.maximum(position, space.lower + width), space.upper - width)
            starts = space.clip(inside)[None]
        else:
            starts = space.clip(position - steps)
        ends = space.clip((starts if self._goal.smooth else position) + steps)
        readings = self._goal.read(np.concatenate([position[None], starts, ends]))
        rises = readings.margins[1 + len(starts) :] - readings.margins[1 : 1 + len(starts)]
        if not rises.any():
            return readings.point(0), np.zeros(len(position))
        steps = ends - starts
        gram = steps @ steps.T
        ridge = SMOOTH_RIDGE if self._goal.smooth else STEPPED_RIDGE
        gram.flat[:: len(gram) + 1] += ridge * gram.max()
        factor = np.linalg.cholesky(gram)
        # In order, these are the slopes along the part of each direction that is new.
        news = dtrtrs(factor, rises - steps @ self._estimate, lower=1)[0]
        gradient = self._estimate + dtrtrs(factor, news, lower=1, trans=1)[0] @ steps
        if self._n_checks:
            missed = (news[-self._n_checks :] ** 2).mean() * (len(self._free) - self._count)
            self.is_complete = missed <= MAX_MISSED * (gradient @ gradient)
        return readings.point(0), gradient

    @property
    def _n_checks(self) -> int:
        return self._count // 8 if self._may_sweep else 0

    def _directions(self, position: Floats) -> Floats:
        leading = [row[None] for row in (self._estimate, position) if row.any()]
        # Later steps leave more room for directions not seen yet.
        room = self._count * (2 if leading else 3) // 4 or 1
        others = self._surveyed[:2], self._prototypes - position, self._surveyed[2:room]
        known = np.concatenate([*leading, *others])[:room]
        checks = self._rng.random((self._n_checks, len(position))) - 0.5
        directions = np.concatenate(
            [known, self._waves(self._count - len(known) - len(checks)), checks]
        )
        if len(self._free) < len(position):
            directions *= self._is_free
        lengths = np.sqrt(np.einsum("ij,ij->i", directions, directions))
        return directions / np.maximum(lengths, 1e-300)[:, None]

    def _waves(self, count: int) -> Floats:
        """Return the next cosine waves, slowest first, each over one channel's editable span."""
        n_channels, length = self._space.grid
        free = self._is_free.reshape(n_channels, length)
        channels, times = np.flatnonzero(free.any(axis=1)), np.flatnonzero(free.any(axis=0))
        numbers = (self._n_waves + np.arange(count)) % (len(channels) * len(times))
        self._n_waves += count
        phases = (np.pi * (np.arange(len(times)) + 0.5) / len(times)).astype(np.float32)
        waves = np.zeros((count, n_channels, length))
        frequencies = (numbers[:, None] // len(channels)).astype(np.float32)
        rows = np.arange(count)[:, None], channels[numbers % len(channels), None], times
        waves[rows] = np.cos(frequencies * phases)
        return waves.reshape(count, n_channels * length)


class Autograd:
    """The exact gradient of a torch module, for a search among the points themselves."""

    def __init__(self, goal: Goal, scale: Floats) -> None:
        self._goal, self._scale, self.is_complete = goal, scale, True

    def __call__(self, position: Floats, max_steps: int) -> tuple[Point, Floats, int]:
        goal, classifier = self._goal, self._goal.classifier
        assert classifier.network and classifier.source
        rows = classifier.layout.as_array(goal.space.series(position[None]))
        output, gradient = classifier.network.gradient(rows, classifier.pick, self._output_slopes)
        goal.n_rows += 1
        margins, probabilities = goal.margins(classifier.source.columns(output))
        gradient = np.nan_to_num(classifier.layout.from_model(gradient)[0] * self._scale).ravel()
        return Point(position, margins[0], probabilities[0], margins[0] > 0), gradient, 1

    def _output_slopes(self, output: Floats) -> Floats:
        """Differentiate the margin by the module's few outputs, numerically and in float64."""
        source, flat = self._goal.classifier.source, output.ravel()
        assert source
        size = (
            np.minimum(flat, 1 - flat)
            if source.is_probability
            else np.abs(flat) + source.temperature
        )
        steps = 1e-6 * np.maximum(size, 1e-30)
        margins = self._goal.margins(source.columns(np.vstack([flat, flat + np.diag(steps)])))[0]
        return (margins[1:] - margins[0]) / steps


def has_autograd(classifier: Classifier) -> bool:
    """Tell whether the model is a torch module whose output has a gradient."""
    if classifier.network is None or classifier.source is None:
        return False
    rows = classifier.layout.as_array(classifier.probes[-2:])
    try:
        noise = np.random.default_rng(0).normal
        found = classifier.network.gradient(rows, classifier.pick, lambda o: noise(size=o.shape))
        return bool(found and found[1].any())
    except RuntimeError:  # It detaches its input, or has a step with no derivative.
        return False
