"""How a user holds one series, and the ``(C, T)`` grid on which everything inside works."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Ints


@dataclass(frozen=True, eq=False)
class Axes:
    """The shape in which the user holds one series, and the names along it.

    Attributes
    ----------
    shape : tuple of int
    channels_last : bool
        Whether that shape has time before the channels.
    channels, times
        The labels of the ``(C, T)`` grid.
    positions : ndarray of shape (C, T), or None
        For a row of a wide table, each point's column. A point that has none is -1, and reads as 0.
    columns : pandas.Index or None
        The names of that table's columns.
    """

    shape: tuple[int, ...]
    channels_last: bool
    channels: tuple[Any, ...]
    times: Any
    positions: Ints | None = None
    columns: Any = None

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
