"""Where the search moves: among the points, along a few directions, or in an autoencoder's code.

Either way a position is a flat vector, zero at x, and one unit is one standard deviation. Feasible
positions are ranked by the cost of their change ``d``, of ``N`` points in series of length ``T``::

    (|d|_2 + (|penalty * d|_1 + roughness * total_variation(d)) / sqrt(N))
    * (1 + stretch_penalty) ** (stretches + POINTS_PRICE * changed points / T)
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from tscf.contract.constraint_kinds import Box, Derived
from tscf.contract.constraint_set import Limits
from tscf.data.arrays import Floats
from tscf.data.changes import stretch_starts
from tscf.explainers.glacier.autoencoder import Autoencoder
from tscf.explainers.glacier.proximal import sparse_direction
from tscf.query import Query

# The weight of roughness in the cost, relative to the L1 term's. More is smoother and longer.
ROUGHNESS_SHARE = 0.3
# A change as long as the series counts as this many more stretches. More is shorter, and higher.
POINTS_PRICE = 3.0
# Channels share a unit while their spreads differ by at most the first factor from one to the
# next, and by the second in all. Wider limits let a channel of small values change unnoticed.
UNIT_GAP, UNIT_RANGE = 4.0, 16.0


def shared_units(spread: Floats) -> Floats:
    """Return each channel's ``(C, 1)`` unit: its spread, pooled with others of like size.

    Those probably share a physical unit, in which users will measure the distance.
    """
    order = np.argsort(spread[:, 0])
    ranked, units = spread[order, 0], np.empty_like(spread)
    for group in np.split(order, np.flatnonzero(ranked[1:] > UNIT_GAP * ranked[:-1]) + 1):
        alike = spread[group].max() <= UNIT_RANGE * spread[group].min()
        units[group] = np.sqrt((spread[group] ** 2).mean()) if alike else spread[group]
    return units


class Space(ABC):
    """The positions that a search may take for one query.

    Attributes
    ----------
    lower, upper : ndarray
        The box that positions stay in.
    penalty : ndarray
        The L1 term's slope on each coordinate, where the measure's typical slope is one.
    grid : (int, int)
        The shape in which neighbouring coordinates belong together.
    """

    lower: Floats
    upper: Floats
    penalty: Floats
    grid: tuple[int, ...]
    stretch_penalty = 0.0

    def __init__(self, query: Query, scale: Floats, point_penalty: Floats) -> None:
        self.query, self.scale, self.point_penalty = query, scale, point_penalty
        self._x, self._limits = query.x, query.constraints
        # Rounding or counting would hide what a small move does.
        rules = tuple(rule for rule in self._limits.rules if isinstance(rule, Box | Derived))
        self.relaxed = replace(self._limits, rules=rules)

    @property
    def most_moved(self) -> int:
        """How many coordinates a change should move: half, unless the L1 term is weak."""
        size = len(self.penalty)
        return max(size // 2, 1) if self.penalty.max() >= 1 and size > 2 else size

    def clip(self, positions: Floats) -> Floats:
        """Return the nearest allowed positions."""
        clipped = np.maximum(positions, self.lower)
        return np.minimum(clipped, self.upper, out=clipped)

    def series(self, positions: Floats) -> Floats:
        """Return the ``(n, C, T)`` series at `positions`, in the box but perhaps not allowed."""
        return self.relaxed.project(self._x + self._changes(positions) * self.scale)

    def allowed(self, positions: Floats) -> tuple[Floats, Floats]:
        """Return nearby positions, and their series, which obey all constraints."""
        positions = self.clip(positions)
        return positions, self._limits.project(self._x + self._changes(positions) * self.scale)

    def exact_gradient(self, position: Floats) -> Floats | None:
        """Return the measure's gradient by each point, if the model gives it."""
        found = self.query.gradient(self.series(position[None])[0]) if self.relaxed.is_box else None
        return None if found is None else (found[1] * self.scale).ravel()

    def stretch_factor(self, changes: Floats) -> Floats:
        """Return the factor by which the stretches of ``(n, C, T)`` changes raise their cost."""
        moved = changes != 0
        n_points, n_stretches = moved.sum(axis=(1, 2)), stretch_starts(moved).sum(axis=(1, 2))
        count = n_stretches + POINTS_PRICE * n_points / moved.shape[2]
        return np.exp(np.minimum(count * np.log1p(self.stretch_penalty), 200))

    def cost(self, positions: Floats) -> Floats:
        """Return what ranks valid positions."""
        changes = self._changes(positions)
        weighted = (np.abs(changes) * self.point_penalty).sum(axis=(1, 2))
        if not self.stretch_penalty:  # With one, the change is as rough as the data.
            rough = np.abs(changes[:, :, 1:] - changes[:, :, :-1]).sum(axis=(1, 2))
            weighted += ROUGHNESS_SHARE * min(self.point_penalty.max(), 1.0) * rough
        size = np.sqrt((changes**2).sum(axis=(1, 2))) + weighted / np.sqrt(self._x.size)
        return size * self.stretch_factor(changes) if self.stretch_penalty else size

    @abstractmethod
    def toward(self, series: Floats) -> Floats:
        """Return the positions that come closest to ``(n, C, T)`` series."""

    @abstractmethod
    def direction(self, gradient: Floats) -> Floats:
        """Return the direction from x that gains most for its cost."""

    @abstractmethod
    def _changes(self, positions: Floats) -> Floats:
        """Return ``(n, C, T)`` changes in standard deviations."""


class PointSpace(Space):
    """One coordinate for each point."""

    def __init__(
        self, query: Query, scale: Floats, point_penalty: Floats, stretch_penalty: float
    ) -> None:
        super().__init__(query, scale, point_penalty)
        self.stretch_penalty = stretch_penalty
        self.lower = ((self._limits.lower - query.x) / scale).ravel()
        self.upper = ((self._limits.upper - query.x) / scale).ravel()
        self.penalty, self.grid = point_penalty.ravel(), query.x.shape

    def under(self, limits: Limits) -> "PointSpace":
        """Return the same space under other limits."""
        query = replace(self.query, constraints=limits)
        return PointSpace(query, self.scale, self.point_penalty, self.stretch_penalty)

    def allowed(self, positions: Floats) -> tuple[Floats, Floats]:
        positions, series = super().allowed(positions)
        return positions if self._limits.is_box else self.toward(series), series

    def toward(self, series: Floats) -> Floats:
        return self.clip(((series - self._x) / self.scale).reshape(len(series), self._x.size))

    def direction(self, gradient: Floats) -> Floats:
        usable = np.where(gradient > 0, self.upper, self.lower) != 0
        return sparse_direction((gradient * usable).reshape(self.grid), self.point_penalty).ravel()

    def _changes(self, positions: Floats) -> Floats:
        return positions.reshape(len(positions), *self.grid)


class _Subspace(Space):
    """Unbounded coordinates along a few `_axes`, turned and scaled so that each costs the same."""

    _axes: Floats

    def direction(self, gradient: Floats) -> Floats:
        return gradient

    def _set_axes(self, axes: Floats) -> None:
        self._axes = axes
        # Heavily weighted points make the directions that move them look long.
        moves = self._changes(np.eye(len(axes))) * np.sqrt(1 + 4 * self.point_penalty)
        turns, lengths, _ = np.linalg.svd(moves.reshape(len(moves), -1), full_matrices=False)
        kept = lengths > max(1e-4 * lengths[0], 1e-12)
        kept[0], lengths[0] = True, lengths[0] or 1.0
        self._axes = (turns[:, kept] / lengths[kept]).T @ axes
        self.upper = np.full(len(self._axes), np.inf)
        self.lower, self.penalty = -self.upper, np.zeros(len(self._axes))
        self.grid = (len(self._axes), 1)


class SpanSpace(_Subspace):
    """The linear mixes of some `ways`, which are positions among the `points`, within the box."""

    def __init__(self, points: Space, ways: Floats) -> None:
        query = replace(points.query, constraints=points.relaxed)
        super().__init__(query, points.scale, points.point_penalty)
        self._set_axes(ways)

    def exact_gradient(self, position: Floats) -> Floats | None:
        gradient = super().exact_gradient(position)
        return None if gradient is None else self._axes @ gradient

    def toward(self, series: Floats) -> Floats:
        return ((series - self._x) / self.scale).reshape(len(series), -1) @ np.linalg.pinv(
            self._axes
        )

    def _changes(self, positions: Floats) -> Floats:
        return (positions @ self._axes).reshape(len(positions), *self._x.shape)


class LatentSpace(_Subspace):
    """Coordinates along an autoencoder's code.

    Only the decoded *difference* is applied to x, so reconstruction error is no part of a change.
    """

    def __init__(
        self, query: Query, scale: Floats, point_penalty: Floats, autoencoder: Autoencoder
    ) -> None:
        super().__init__(query, scale, point_penalty)
        self._autoencoder, self._code = autoencoder, autoencoder.encode(query.x[None])
        self._decoded = autoencoder.decode(self._code)
        self._set_axes(np.diag(0.1 * autoencoder.spread))

    def exact_gradient(self, position: Floats) -> None:
        return None

    def toward(self, series: Floats) -> Floats:
        if not len(series):
            return np.zeros((0, len(self._axes)))
        return (self._autoencoder.encode(series) - self._code) @ np.linalg.pinv(self._axes)

    def _changes(self, positions: Floats) -> Floats:
        decoded = self._autoencoder.decode(self._code + positions @ self._axes)
        moved = (decoded - self._decoded) / self.scale * self._limits.editable
        return np.nan_to_num(moved) * np.any(positions[:, :, None], axis=1, keepdims=True)
