"""How a user holds one series, and the ``(C, T)`` grid on which everything inside works."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Floats, Ints, is_pandas
from tscf.data.columns import grid_of_columns
from tscf.data.containers import Source, as_pandas
from tscf.data.names import is_default, match


@dataclass(frozen=True, eq=False)
class Axes:
    """The shape in which the user holds one series, and the names along it.

    Where a table's columns spell out channels and times, `positions` is each ``(C, T)`` point's
    column, or -1 if there is none. Such a point reads as zero.
    """

    shape: tuple[int, ...]
    channels_last: bool
    channels: tuple[Any, ...]
    times: Any
    positions: Ints | None = None

    @property
    def grid(self) -> tuple[int, int]:
        """``(C, T)``."""
        return len(self.channels), len(self.times)

    @property
    def array_shape(self) -> tuple[int, int]:
        """``(T, C)`` if channels come last, and otherwise ``(C, T)``."""
        return self.grid[::-1] if self.channels_last else self.grid

    def to_grid(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return one series in the user's shape as ``(C, T)``."""
        return self.to_grids(values[None])[0]

    def from_grid(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a copy of a ``(C, T)`` array in the user's shape."""
        return self.from_grids(values[None])[0]

    def to_grids(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return a batch in the user's shape as ``(n, C, T)``."""
        if self.positions is not None:
            points = rows.reshape(len(rows), -1).take(self.positions, axis=1)
            points[:, self.positions < 0] = 0
            return points
        if self.channels_last:
            return np.ascontiguousarray(rows.reshape(len(rows), *self.grid[::-1]).swapaxes(1, 2))
        return rows.reshape(len(rows), *self.grid)

    def from_grids(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Return a copy of an ``(n, C, T)`` batch in the user's shape."""
        if self.positions is not None:
            points = np.argsort(self.positions, axis=None)[(self.positions < 0).sum() :]
            turned = batch.reshape(len(batch), -1)[:, points]
        else:
            turned = batch.swapaxes(1, 2) if self.channels_last else batch
        return np.array(turned, order="C").reshape(len(batch), *self.shape)

    def channel_number(self, channel: Any, name: str) -> int:
        """Return the position of a channel that is given by name, or else by position."""
        count, is_flag = len(self.channels), isinstance(channel, bool | np.bool_)
        if not is_flag and np.ndim(channel) == 0 and channel in self.channels:
            return self.channels.index(channel)
        if not is_flag and isinstance(channel, Integral) and -count <= int(channel) < count:
            return int(channel) % count
        raise ValueError(
            f"{name} must hold positions below {count} or channel names, "
            f"{list(self.channels)}; got {channel!r}."
        )

    def per_channel(self, given: Any, name: str, default: Any = np.nan) -> Floats:
        """Return one value a channel. Channels that a dict leaves out take the `default`."""
        values = self.broadcast(given, name, np.reshape(default, (-1, 1)), by_channel=True)
        return np.array(values[:, 0])

    def broadcast(
        self, given: Any, name: str, default: Any = np.nan, *, by_channel: bool = False
    ) -> Floats:
        """Spread a scalar, a value per channel or time, or an array like x, over ``(C, T)``.

        Labels are matched by name. Channels that a dict leaves out take the `default`.
        """
        n_channels, length = self.grid
        if isinstance(given, Mapping):
            spread = np.array(np.broadcast_to(default, self.grid), dtype=float)
            for channel, value in given.items():
                if np.shape(value) not in [()] + [(length,)] * (not by_channel):
                    raise ValueError(f"{name}[{channel!r}] has shape {np.shape(value)}.")
                if is_pandas(value):
                    value = self._ordered(value.to_numpy(float)[None], None, value.index, name)
                spread[self.channel_number(channel, name)] = value
            return spread
        values = self._labelled(given, name)
        if values is not None and not (by_channel and values.shape[1] > 1):
            return np.broadcast_to(values, self.grid)
        values = np.asarray(given, dtype=float)
        if by_channel:
            if values.size not in (1, n_channels):
                raise ValueError(f"{name} must be one number, or one for each channel.")
            return np.broadcast_to(values.reshape(-1, 1), self.grid)
        if values.ndim == 1 and len(values) == n_channels == length > 1 and not self.channels_last:
            raise ValueError(
                f"{name} has {length} values, and x has {length} channels and {length} time "
                f"steps. Give shape ({length}, 1) for channels or (1, {length}) for time."
            )
        if values.ndim == 1 and len(values) in (n_channels, length):
            spread = values[:, None] if len(values) == n_channels else values
            return np.broadcast_to(spread, self.grid)
        if _broadcasts(values.shape, self.shape):
            return self.to_grid(np.broadcast_to(values, self.shape))
        if _broadcasts(values.shape, (1, *self.array_shape)):
            spread = np.broadcast_to(values, (1, *self.array_shape))[0]
            return spread.T if self.channels_last else spread
        raise ValueError(
            f"{name} has shape {values.shape}. It must broadcast to x's shape, {self.shape}, or "
            f"hold one value per channel ({n_channels})."
        )

    def _labelled(self, given: Any, name: str) -> Floats | None:
        """Return a labelled object as an array that broadcasts to ``(C, T)``; else None."""
        table = as_pandas(given)
        if table is None:
            return None
        table = table.iloc[0] if table.ndim == 2 and len(table) == 1 < len(self.times) else table
        if all(is_default(labels) for labels in table.axes):
            return None
        values = table.to_numpy(dtype=float)
        if table.ndim == 2:
            turned = self._name_channels(table.columns) or (
                self.channels_last and not self._name_channels(table.index)
            )
            channels, times = table.axes[::-1] if turned else table.axes
            return self._ordered(values.T if turned else values, channels, times, name)
        if spelled := grid_of_columns(table.index, self.channels_last):
            channels, times, positions = spelled
            if self._name_channels(channels):
                return self._ordered(values[positions], channels, times, name)
        if not self._name_channels(table.index) and set(table.index) & set(self.times):
            return self._ordered(values[None], None, table.index, name)
        return self._ordered(values[:, None], table.index, None, name)

    def _name_channels(self, labels: Any) -> bool:
        """Tell whether labels are meant as channels. Integers may be times as well."""
        shared = len(set(labels) & set(self.channels))
        return shared > 0 and (shared == len(labels) or not set(labels) & set(self.times))

    def _ordered(self, values: Floats, channels: Any, times: Any, name: str) -> Floats:
        for axis, (have, wanted) in enumerate([(channels, self.channels), (times, self.times)]):
            if have is None or (axis == 0 and len(have) == 1 and is_default(wanted)):
                continue
            known = set(wanted)
            if not is_default(have) and (unknown := [item for item in have if item not in known]):
                raise ValueError(
                    f"{name} has the label {unknown[0]!r}, which is none of x's channels, "
                    f"{list(self.channels)[:10]}, or times."
                )
            order = match(have, wanted, name, strict=True)
            if order is None and len(have) != len(wanted):
                raise ValueError(f"{name} has {len(have)} labels; it lacks some of {len(wanted)}.")
            values = values if order is None else values.take(order, axis)
        return values


class Series(NamedTuple):
    """One checked series as ``(C, T)``, with NaN at its gaps, and how the user held it."""

    values: Floats
    axes: Axes
    name: Any = None
    source: Source | None = None

    @property
    def reordered(self) -> tuple[bool, bool]:
        """Whether its channels, and its times, came in another order than the data's."""
        cells = self.source and self.source.cells
        if cells is None:
            return False, False
        if self.axes.positions is not None:
            return (bool((np.diff(self.axes.from_grid(cells).ravel()) < 0).any()),) * 2
        return bool((np.diff(cells[:, 0]) < 0).any()), bool((np.diff(cells[0]) < 0).any())


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return len(shape) <= len(full) and all(
        size in (1, wanted) for size, wanted in zip(shape[::-1], full[::-1])
    )
