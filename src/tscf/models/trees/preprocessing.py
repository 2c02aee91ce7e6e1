"""Take the wrappers off a model, and measure what its preprocessing does to each point."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.data.layout import Layout
from tscf.models.batching import call_in_chunks, chunks
from tscf.models.trees.readers.parsed import unsupported

# Loose enough for a step that works in float32.
AFFINE_TOLERANCE = 1e-5
# Probes go this many ranges beyond the data, where any clipping or curving shows.
FAR = 100.0
# More rows would make the median slower and no more ordinary.
CENTRE_ROWS = 64
_SIGN_BIT = np.int64(-(2**63))


class Unwrapped(NamedTuple):
    """A bare estimator, the steps before it, and the wrapper that moves its threshold, if any."""

    estimator: Any
    steps: list[Any]
    thresholded: Any


def unwrap(model: Any) -> Unwrapped:
    """Look through pipelines, fitted searches and decision thresholds."""
    steps: list[Any] = []
    thresholded = None
    while True:
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if "Pipeline" in kinds:
            steps += [step for _, step in model.steps[:-1] if hasattr(step, "transform")]
            model = model.steps[-1][1]
        elif "BaseThresholdClassifier" in kinds:
            thresholded, model = model, getattr(model, "estimator_", model.estimator)
        elif "FrozenEstimator" in kinds:
            model = model.estimator
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        else:
            return Unwrapped(model, steps, thresholded)


class Preprocessing:
    """The affine map from a flat series to an estimator's features, found by probing it."""

    def __init__(self, steps: list[Any], layout: Layout, reference: Floats) -> None:
        self._steps, self._layout = steps, layout
        # The median stays among ordinary values, however far an outlier lies.
        self._centre = np.median(reference[:: len(reference) // CENTRE_ROWS + 1], axis=0)
        self._span = np.ptp(reference, axis=0) + 1e-3 * np.abs(self._centre)
        self._span[self._span == 0] = 1.0
        for count in range(1, len(steps) + 1):
            if not self._is_affine(count):
                raise unsupported(steps[count - 1], "it clips or is otherwise not a linear step")
        self._origin = self.features(self._centre[None])[0]
        self._source, self._slope = self._find_sources()

    def estimator_input(self, series: Floats, n_steps: int | None = None) -> Any:
        """Return what the estimator itself receives for flat series."""
        rows = self._layout.for_model(series.reshape(len(series), *self._layout.axes.grid))
        for step in self._steps[:n_steps]:
            rows = step.transform(rows)
        return rows

    def features(self, series: Floats, n_steps: int | None = None) -> Floats:
        """Return `estimator_input` as a flat float array."""

        def transform(part: Floats) -> Floats:
            rows = self.estimator_input(part, n_steps)
            rows = rows.toarray() if hasattr(rows, "toarray") else rows
            return np.asarray(rows, dtype=float).reshape(len(part), -1)

        return call_in_chunks(transform, series)

    def pull_back_weights(self, weights: Floats) -> Floats:
        """Return the weights on points that match ``(classes, features)`` weights on features."""
        n_points = len(self._centre)
        if self._source is not None:
            return np.array(
                [np.bincount(self._source, row * self._slope, n_points) for row in weights]
            )
        pulled = np.empty((len(weights), n_points))
        for points in chunks(n_points, n_points):
            steps = np.eye(points.stop - points.start, n_points, points.start) * self._span
            pulled[:, points] = weights @ (self.features(self._centre + steps) - self._origin).T
        return pulled / self._span

    def pull_back_splits(
        self, features: Ints, thresholds: Floats, dtype: type
    ) -> tuple[Ints, Floats, Bools]:
        """Return each split's point, its exact threshold on that point, and whether its sides swap.

        They hold for series of `dtype`, because scalers compute in their input's precision.
        """
        if self._source is None:
            mixing = next(
                step
                for count, step in enumerate(self._steps, 1)
                if self._find_sources(count)[0] is None
            )
            raise unsupported(mixing, "it mixes several points into one feature of a tree")
        points, slope = self._source[features], self._slope[features]
        if not self._steps:
            return points, thresholds, slope < 0
        with np.errstate(all="ignore"):
            guess = self._centre[points] + (thresholds - self._origin[features]) / slope
        guess[slope == 0] = np.where(self._origin[features] <= thresholds, np.inf, -np.inf)[
            slope == 0
        ]
        near = np.abs(guess) < 1e30
        splits, split_of = np.unique(
            np.column_stack([points, features, thresholds, guess])[near],
            axis=0,
            return_inverse=True,
        )
        if len(splits):
            guess[near] = self._bisect(splits, dtype)[split_of.ravel()]  # 2-D in NumPy 2.0.0
        return points, guess, slope < 0

    def _bisect(self, splits: Floats, dtype: type) -> Floats:
        """Find, through the real steps, the last float before each feature's threshold."""
        (points, features), (thresholds, guess) = splits[:, :2].T.astype(int), splits[:, 2:].T
        # Splits on different points share a row of the probe.
        rows = np.arange(len(points)) - np.searchsorted(points, points)
        probe: Floats = np.tile(self._centre, (rows.max() + 1, 1)).astype(dtype)
        width = AFFINE_TOLERANCE * (np.abs(guess) + (np.abs(self._centre) + self._span)[points])
        low, high = _ranks((guess - width).view(np.int64)), _ranks((guess + width).view(np.int64))
        while (low + 1 < high).any():
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            probe[rows, points] = _ranks(middle).view(np.float64)
            before = (self.features(probe)[rows, features] <= thresholds) == (
                self._slope[features] > 0
            )
            low, high = np.where(before, middle, low), np.where(before, high, middle)
        return _ranks(low).view(np.float64)

    def _is_affine(self, n_steps: int) -> bool:
        rng = np.random.default_rng(0)
        steps = rng.uniform(-0.5, 0.5, (2, len(self._span))) * self._span
        shares = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [-1, 0.5], [FAR, 0], [-FAR, FAR]])
        try:
            with warnings.catch_warnings(action="ignore"):
                found = self.features(self._centre + shares @ steps, n_steps)
        except ValueError:  # An affine step takes any finite input.
            return False
        expected = found[0] + shares @ (found[1:3] - found[0])
        size = np.abs(found[:3]).max(axis=0) * (1 + np.abs(shares).sum(axis=1, keepdims=True))
        return bool((np.abs(found - expected) <= AFFINE_TOLERANCE * size + 1e-9 * size.max()).all())

    def _find_sources(self, n_steps: int | None = None) -> tuple[Any, Any]:
        """Return the point behind each feature and its slope, or None if features mix points."""
        n_points = len(self._centre)
        # A feature follows exactly those probes that move its point, which spells out its number.
        bits = (np.arange(n_points) >> np.arange(n_points.bit_length())[:, None]) & 1
        trial = np.random.default_rng(0).uniform(0.5, 1.0, n_points)
        moves = np.vstack([np.zeros(n_points), np.ones(n_points), trial, bits])
        found = self.features(self._centre + moves * self._span, n_steps)
        shifts = found[1:] - found[0]
        followed = np.abs(shifts[2:]) > 0.5 * np.abs(shifts[0])
        source = np.minimum((1 << np.arange(len(bits))) @ followed, n_points - 1)
        expected = moves[1:, source] * shifts[0]
        if (np.abs(shifts - expected) > 100 * AFFINE_TOLERANCE * np.abs(shifts[0])).any():
            return None, None
        return source, shifts[0] / self._span[source]


def _ranks(bits: Ints) -> Ints:
    """Map the bits of floats to integers in the same order, or back."""
    return np.where(bits < 0, _SIGN_BIT - bits, bits)
