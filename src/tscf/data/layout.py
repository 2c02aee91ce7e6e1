"""Convert between the user's layout of a series and the ``(C, T)`` arrays used inside."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Floats, is_pandas, to_floats


@dataclass(frozen=True, eq=False)
class Axes:
    """The shape in which the user holds one series, and the names along it."""

    shape: tuple[int, ...]
    channels_last: bool
    channels: tuple[Any, ...]
    times: Any

    @property
    def grid(self) -> tuple[int, int]:
        """``(C, T)``."""
        return len(self.channels), len(self.times)

    def to_grid(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return one series in the user's shape as ``(C, T)``."""
        if self.channels_last:
            return np.ascontiguousarray(values.reshape(self.grid[::-1]).T)
        return values.reshape(self.grid)

    def from_grid(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a copy of a ``(C, T)`` array in the user's shape."""
        return np.array(values.T if self.channels_last else values, order="C").reshape(self.shape)

    def by_name(self, values: Any, name: str) -> Any:
        """Order a pandas object's labels like the channels or times that they name."""
        if not is_pandas(values):
            return values
        pairs = (self.times, self.channels) if self.channels_last else (self.channels, self.times)
        for _ in range(values.ndim):
            nested = values.axes[-1].nlevels == 2
            for names in [itertools.product(*pairs)] if nested else pairs:
                values = select_labels(values, names, name)
            values = values.T
        return values

    def broadcast(self, given: Any, name: str) -> NDArray[Any]:
        """Spread a scalar, a value per channel or time, or an array like x, over ``(C, T)``."""
        n_channels, length = self.grid
        values = np.asarray(self.by_name(given, name), dtype=float)
        if values.ndim == 1 and len(values) == n_channels == length > 1 and not self.channels_last:
            raise ValueError(
                f"{name} has {length} values, and x has {length} channels and {length} time "
                f"steps. Give shape ({length}, 1) for channels or (1, {length}) for time."
            )
        if values.ndim == 1 and len(values) in (n_channels, length):
            spread = values[:, None] if len(values) == n_channels else values
            return np.broadcast_to(spread, self.grid)
        natural = self.grid[::-1] if self.channels_last else self.grid
        for shape in (self.shape, (1, *natural)):
            if values.ndim <= len(shape) and all(
                size in (1, full) for size, full in zip(values.shape[::-1], shape[::-1])
            ):
                return self.to_grid(np.broadcast_to(values, shape))
        raise ValueError(
            f"{name} has shape {values.shape}. It must broadcast to x's shape, {self.shape}, or "
            f"hold one value per channel ({n_channels})."
        )


class Series(NamedTuple):
    """One checked series as ``(C, T)``, and how the user held it."""

    values: Floats
    axes: Axes


@dataclass(frozen=True, eq=False)
class Layout:
    """How the reference data is laid out, which is also how the model takes a batch."""

    axes: Axes
    columns: Any = None

    def for_model(self, batch: Floats) -> Any:
        """Return a copy of an ``(n, C, T)`` batch laid out like the data."""
        rows = self.as_array(batch)
        if self.columns is None:
            return rows
        import pandas as pd

        return pd.DataFrame(rows, columns=self.columns, copy=False)

    def as_array(self, batch: Floats) -> Floats:
        """Like `for_model`, without the column names."""
        turned = batch.transpose(0, 2, 1) if self.axes.channels_last else batch
        # A copy, because some models scale their input in place.
        return np.array(turned, order="C").reshape(len(batch), *self.axes.shape)

    def from_model(self, rows: Any) -> Floats:
        """Return a batch that is laid out like the data as ``(n, C, T)``."""
        n_channels, length = self.axes.grid
        values = np.asarray(rows, dtype=float)
        if self.axes.channels_last:
            return np.ascontiguousarray(values.reshape(-1, length, n_channels).transpose(0, 2, 1))
        return values.reshape(-1, n_channels, length)

    def accepted_by(
        self, model: Any, call: Callable[[Any], Any], batch: Floats, name: str
    ) -> "Layout":
        """Return this layout, or the flat one if `model` was fitted on ``C * T`` features."""
        size, names = batch[0].size, getattr(model, "feature_names_in_", None)
        flat = Layout(replace(self.axes, shape=(size,)), names)
        if self.columns is not None:
            return flat if names is None and hasattr(model, "n_features_in_") else self
        if getattr(model, "n_features_in_", None) == size:
            return flat
        errors = []
        for attempt in (self, flat)[: len(self.axes.shape)]:
            try:
                call(attempt.for_model(batch[:2]))
                return attempt
            except Exception as error:  # Only a call shows whether a network takes flat input.
                errors.append(error)
        raise ValueError(
            f"{name} failed on reference series of shape {self.axes.shape}: {errors[0]}"
        ) from errors[0]

    def read_series(self, x: Any, name: str = "x") -> Series:
        """Check one series against the data, matching pandas labels by name."""
        axes = self.axes
        if is_pandas(x):
            x, axes = self._align(x, name)
        values = to_floats(x, name)
        self._check_shape(values.shape, name)
        if values.shape != axes.shape:
            axes = replace(axes, shape=values.shape)
        return Series(axes.to_grid(values), axes)

    def read_batch(self, X: Any) -> list[Series]:
        """Check every series of a batch."""
        if not hasattr(X, "__len__"):
            X = list(X)
        if is_pandas(X) and X.ndim == 2 and self.columns is not None:
            X = select_labels(X, self.columns, "X")
        if not (isinstance(X, list | tuple) and all(np.ndim(row) for row in X[:1])):
            X = to_floats(X, "X")
            if X.size and (X.ndim < 2 or (X.shape == self.axes.shape and self.axes.grid[0] > 1)):
                raise ValueError(f"X has shape {X.shape}, which is one series: call explain.")
        return [self.read_series(row, f"X[{number}]") for number, row in enumerate(X)]

    def _align(self, x: Any, name: str) -> tuple[Any, Axes]:
        n_channels = self.axes.grid[0]
        if x.ndim == 1 or (len(x) == 1 and (n_channels == 1 or self.columns is not None)):
            if self.columns is not None:
                x = select_labels(x, self.columns, name)
            if n_channels > 1 or x.shape[-1] != self.axes.grid[1] or _is_default(x.axes[-1]):
                return x, self.axes
            return x, replace(self.axes, times=x.axes[-1])
        if x.shape[1] == n_channels == 1 and self.columns is not None:
            x = select_labels(x.T, self.columns, name).T
        by_time = self.axes.channels_last or x.shape[1] == n_channels == 1
        table = select_labels(x if by_time else x.T, self.axes.channels, name)
        axes = self.axes
        if table.shape == axes.grid[::-1]:
            if not _is_default(table.columns) and axes.channels == tuple(range(n_channels)):
                axes = replace(axes, channels=tuple(table.columns))
            if not _is_default(table.index):
                axes = replace(axes, times=table.index)
        return table if by_time else table.T, axes

    def _check_shape(self, shape: tuple[int, ...], name: str) -> None:
        n_channels, length = self.axes.grid
        natural = self.axes.grid[::-1] if self.axes.channels_last else self.axes.grid
        found, expected = _squeezed(shape), _squeezed(natural)
        if shape and found in (expected, _squeezed(self.axes.shape)):
            return
        if found == expected[::-1]:
            hint = (
                "It looks transposed: transpose it, or lay out the data that way too and set "
                f"channels_last={not self.axes.channels_last}."
            )
        elif len(found) > len(expected) and found[len(found) - len(expected) :] == expected:
            hint = (
                "It looks like a batch: call explain_batch."
                if name == "x"
                else "It has too many axes."
            )
        else:
            hint = f"They have {n_channels} channel(s) of length {length}."
        raise ValueError(
            f"{name} has shape {shape}, but the reference series have {self.axes.shape}. {hint}"
        )


def select_labels(table: Any, wanted: Any, name: str) -> Any:
    """Order the last axis of a pandas object like `wanted`, where the two share their names."""
    have, wanted = list(table.axes[-1]), list(wanted)
    if have == wanted:
        return table
    known = set(have)
    missing = [label for label in wanted if label not in known]
    named = any(isinstance(label, str | tuple) for label in wanted)
    if not missing and (named or len(have) == len(wanted)):
        return table.loc[wanted] if table.ndim == 1 else table.loc[:, wanted]
    if named and len(missing) < len(wanted):
        raise ValueError(
            f"{name} has {len(have)} labels and the data {len(wanted)}; it lacks {missing[:5]}."
        )
    return table


def _is_default(index: Any) -> bool:
    return index.dtype.kind == "i" and bool((index == np.arange(len(index))).all())


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
