"""Where the search moves: among the points themselves, or in an autoencoder's code.

Either way a position is a flat vector, zero at x, and one unit is one standard deviation. Feasible
positions are ranked by the cost of their change ``d``, of ``N`` points::

    |d|_2 + (|penalty * d|_1 + roughness * total_variation(d)) / sqrt(N)
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.reference import Reference
from tscf.explainers.glacier.proximal import sparse_direction
from tscf.models.batching import call_in_chunks
from tscf.models.declared import is_torch_module
from tscf.models.layouts import find_layout
from tscf.models.networks import TorchNetwork
from tscf.query import Query

# The weight of roughness in the cost, relative to the L1 term's. More is smoother and longer.
ROUGHNESS_SHARE = 0.3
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

    def __init__(self, query: Query, scale: Floats, point_penalty: Floats) -> None:
        self._x, self._limits, self._scale = query.x, query.constraints, scale
        self._point_penalty = point_penalty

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
        """Return the ``(n, C, T)`` series at `positions`. They obey the constraints exactly."""
        return self._limits.project(self._x + self._changes(positions) * self._scale)

    def exact_gradient(self, position: Floats) -> Floats | None:
        """Return the measure's gradient at a position, if the model gives it."""
        return None

    def cost(self, positions: Floats) -> Floats:
        """Return what ranks valid positions: length, plus the L1 term and a little roughness."""
        changes = self._changes(positions)
        weighted = (np.abs(changes) * self._point_penalty).sum(axis=(1, 2))
        rough = np.abs(changes[:, :, 1:] - changes[:, :, :-1]).sum(axis=(1, 2))
        weighted += ROUGHNESS_SHARE * min(self._point_penalty.max(), 1.0) * rough
        return np.sqrt((changes**2).sum(axis=(1, 2))) + weighted / np.sqrt(self._x.size)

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

    def __init__(self, query: Query, scale: Floats, point_penalty: Floats) -> None:
        super().__init__(query, scale, point_penalty)
        self.lower = ((self._limits.lower - query.x) / scale).ravel()
        self.upper = ((self._limits.upper - query.x) / scale).ravel()
        self.penalty, self.grid = point_penalty.ravel(), query.x.shape
        self._gradient = query.gradient

    def exact_gradient(self, position: Floats) -> Floats | None:
        found = self._gradient(self.series(position[None])[0])
        return None if found is None else (found[1] * self._scale).ravel()

    def toward(self, series: Floats) -> Floats:
        return self.clip(((series - self._x) / self._scale).reshape(len(series), self._x.size))

    def direction(self, gradient: Floats) -> Floats:
        usable = np.where(gradient > 0, self.upper, self.lower) != 0
        return sparse_direction((gradient * usable).reshape(self.grid), self._point_penalty).ravel()

    def _changes(self, positions: Floats) -> Floats:
        return positions.reshape(len(positions), *self.grid)


class Autoencoder:
    """A user's autoencoder, as functions between ``(n, C, T)`` batches and flat codes."""

    def __init__(self, model: Any, reference: Reference, sample: Floats) -> None:
        pairs = [("transform", "inverse_transform"), ("encode", "decode")]
        names = next((pair for pair in pairs if all(hasattr(model, name) for name in pair)), None)
        if names is None:
            raise TypeError(
                "autoencoder must have transform and inverse_transform, or encode and decode; "
                f"got {type(model).__name__}."
            )
        self._encode, self._decode = (
            TorchNetwork(model, name) if is_torch_module(model) else getattr(model, name)
            for name in names
        )
        self._layout = find_layout(model, self._encode, reference, "autoencoder")
        self._code_shape = np.shape(self._encode(self._layout.for_model(sample[:1])))[1:]
        spread = self.encode(sample).std(axis=0)
        self.spread = np.where(spread > 1e-6 * spread.max(), spread, spread.max() or 1.0)

    def encode(self, batch: Floats) -> Floats:
        """Return one flat code for each series."""
        codes = call_in_chunks(
            lambda part: np.asarray(self._encode(self._layout.for_model(part))), batch
        )
        return codes.reshape(len(batch), -1).astype(float)

    def decode(self, codes: Floats) -> Floats:
        """Return the ``(n, C, T)`` series for flat codes."""
        return self._layout.from_model(self._decode(codes.reshape(len(codes), *self._code_shape)))


class LatentSpace(Space):
    """Coordinates along the code, scaled so that each costs the same near x.

    Only the decoded *difference* is applied to x, so reconstruction error is no part of a change.
    """

    def __init__(
        self, query: Query, scale: Floats, point_penalty: Floats, autoencoder: Autoencoder
    ) -> None:
        super().__init__(query, scale, point_penalty)
        self._autoencoder, self._code = autoencoder, autoencoder.encode(query.x[None])
        self._decoded = autoencoder.decode(self._code)
        self._axes = np.diag(0.1 * autoencoder.spread)
        # Heavily weighted points make the directions that move them look long.
        moves = self._changes(np.eye(len(self._axes))) * np.sqrt(1 + 4 * point_penalty)
        turns, lengths, _ = np.linalg.svd(moves.reshape(len(moves), -1), full_matrices=False)
        kept = lengths > max(1e-4 * lengths[0], 1e-12)
        kept[0], lengths[0] = True, lengths[0] or 1.0
        self._axes = (turns[:, kept] / lengths[kept]).T @ self._axes
        self.upper = np.full(len(self._axes), np.inf)
        self.lower, self.penalty = -self.upper, np.zeros(len(self._axes))
        self.grid = (len(self._axes), 1)

    def toward(self, series: Floats) -> Floats:
        if not len(series):
            return np.zeros((0, len(self._axes)))
        return (self._autoencoder.encode(series) - self._code) @ np.linalg.pinv(self._axes)

    def direction(self, gradient: Floats) -> Floats:
        return gradient

    def _changes(self, positions: Floats) -> Floats:
        decoded = self._autoencoder.decode(self._code + positions @ self._axes)
        moved = (decoded - self._decoded) / self._scale * self._limits.editable
        return np.nan_to_num(moved) * np.any(positions[:, :, None], axis=1, keepdims=True)
