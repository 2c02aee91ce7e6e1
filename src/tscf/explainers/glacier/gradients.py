"""The measure's gradient: exact where the model gives it, and otherwise by finite differences.

Differences are taken along a few directions, the rows of ``S``, so that the rows spent on a
gradient do not grow with the series. With ``r`` the rises along them, the new estimate is the
smallest update to the last that fits them (a multi-secant Broyden update, with a ridge)::

    g <- g + S.T @ inv(S @ S.T + ridge * I) @ (r - S @ g)

The directions are the last estimate, the change so far, those of `probe_basis`, and cosine waves.
A few random ones show how much of the gradient these miss. If that is much, the next gradient
probes the points one by one.
"""

import numpy as np
from scipy.linalg.lapack import dtrtrs

from tscf.data.arrays import Floats
from tscf.explainers.glacier.objective import Objective, OutOfBudgetError
from tscf.explainers.glacier.probe_basis import PROBE_WIDTHS
from tscf.models.batching import rows_per_call

# A piecewise constant model is probed this far, as a share of the change so far. Shorter probes
# cross no step, and longer ones blur where the steps are.
WIDE_PROBE_SHARE = 0.25
# Its differences are noisy, so they are fitted loosely. A smooth model's are fitted closely.
WIDE_RIDGE, SMOOTH_RIDGE = 0.3, 1e-4
# Points are probed one by one if the estimate misses this share of the gradient's square, and that
# takes at most so many batches. Both trade rows against distance.
MAX_MISSED, MAX_SWEEP_BATCHES = 0.15, 26


class Gradients:
    """Differentiates the measure for one search. Each batch of probes counts as an iteration.

    Parameters
    ----------
    basis : ndarray of shape (m, size)
        Directions worth probing, best first.
    count : int
        The most directions in one batch.
    width : float or None
        The length of a probe; None for a piecewise constant model.
    """

    def __init__(
        self,
        objective: Objective,
        basis: Floats,
        count: int,
        width: float | None,
        max_iter: int,
    ) -> None:
        self._objective, self._space = objective, objective.space
        self._basis, self._width, self._max_iter = basis, width, max_iter
        self._is_free = self._space.lower < self._space.upper
        self._free = np.flatnonzero(self._is_free)
        self._count = min(count, len(self._free))
        self._n_sweep_batches = -(-len(self._free) // self._count)
        self._may_sweep = width == PROBE_WIDTHS[0] and self._n_sweep_batches <= MAX_SWEEP_BATCHES
        self._estimate, self._is_complete = np.zeros(len(self._is_free)), True
        self._reused: Floats | None = None
        self.n_iterations = self._n_waves = 0

    def reuse(self, gradient: Floats) -> None:
        """Give this gradient again at the next call, unless another estimate would be better."""
        self._reused = gradient if self._is_complete else None

    def at(self, position: Floats) -> Floats:
        """Return the gradient at a position, or zeros once `max_iter` is spent."""
        gradient, self._reused = self._reused, None
        spare = self._max_iter - self.n_iterations
        if gradient is not None or spare <= 0:
            return 0 * self._estimate if gradient is None else gradient
        if not self._objective.affordable:
            raise OutOfBudgetError
        self.n_iterations += 1
        gradient = self._space.exact_gradient(position)
        if gradient is not None and gradient.any():
            return gradient
        width = self._width or WIDE_PROBE_SHARE * float(np.linalg.norm(position) or 4.0)
        spare = min(spare, self._objective.affordable // (self._count + 1))
        if self._n_sweep_batches <= (1 if self._is_complete else max(spare, 1)):
            self._may_sweep, self._is_complete = False, True
            self._estimate = self._along_axes(position, width)
            return self._estimate
        return self._along(self._directions(position), position, width)

    def _along_axes(self, position: Floats, width: float) -> Floats:
        gradient = np.zeros(len(position))
        ups, downs = self._space.clip(position + width), self._space.clip(position - width)
        if self._width:  # One side is enough: the one with more room.
            ups, downs = np.where(ups - position >= 0.5 * (position - downs), ups, downs), position
        size = min(self._count, rows_per_call(len(position)))
        for axes in np.split(self._free, range(size, len(self._free), size)):
            rows = np.arange(len(axes))
            positions = np.tile(position, (len(axes) + (1 if self._width else len(axes)), 1))
            positions[rows, axes] = ups[axes]
            if not self._width:
                positions[len(axes) + rows, axes] = downs[axes]
            measures = self._objective.probe(positions)
            gradient[axes] = (measures[rows] - measures[len(axes) :]) / (ups - downs)[axes]
        self.n_iterations += self._n_sweep_batches - 1
        return gradient

    def _along(self, directions: Floats, position: Floats, width: float) -> Floats:
        space, steps = self._space, width * directions
        if self._width:  # From just inside the bounds, a probe may go either way.
            position = np.minimum(np.maximum(position, space.lower + width), space.upper - width)
            position = space.clip(position)
        starts = position[None] if self._width else space.clip(position - steps)
        ends = space.clip(position + steps)
        measures = self._objective.probe(np.concatenate([starts, ends]))
        rises, steps = measures[len(starts) :] - measures[: len(starts)], ends - starts
        if not (rises.any() and steps.any()):
            return 0 * self._estimate
        gram = steps @ steps.T
        gram.flat[:: len(gram) + 1] += (SMOOTH_RIDGE if self._width else WIDE_RIDGE) * gram.max()
        factor = np.linalg.cholesky(gram)
        # In order, these are the slopes along the part of each direction that is new.
        slopes = dtrtrs(factor, rises - steps @ self._estimate, lower=1)[0]
        self._estimate = self._estimate + dtrtrs(factor, slopes, lower=1, trans=1)[0] @ steps
        if self._n_random:
            missed = (slopes[-self._n_random :] ** 2).mean() * (len(self._free) - self._count)
            self._is_complete = missed <= MAX_MISSED * (self._estimate @ self._estimate)
        return self._estimate

    @property
    def _n_random(self) -> int:
        return self._count // 8 if self._may_sweep else 0

    def _directions(self, position: Floats) -> Floats:
        leading = [row[None] for row in (self._estimate, position) if row.any()]
        # Later batches leave more room for directions not seen yet.
        room = self._count * (2 if leading else 3) // 4 or 1
        known = np.concatenate([*leading, self._basis[:room]])[:room]
        random = self._objective.query.rng.random((self._n_random, len(position))) - 0.5
        waves = self._waves(self._count - len(known) - len(random))
        directions = np.concatenate([known, waves, random]) * self._is_free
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
