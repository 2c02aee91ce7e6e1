"""What a counterfactual may change, as the user states it and as a box round one series."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tscf.data.arrays import Bools, Floats, is_pandas, read_only
from tscf.data.layout import Axes, Series


@dataclass(frozen=True, eq=False)
class Limits:
    """Constraints resolved for one series. Every array is ``(C, T)``.

    Attributes
    ----------
    lower, upper : ndarray
        The interval that each point must stay in. It holds the point's own value, and nothing
        else where the point is frozen.
    editable : ndarray of bool
        False where a point is frozen.
    """

    lower: Floats
    upper: Floats
    editable: Bools

    def clip(self, batch: Floats) -> Floats:
        """Return the nearest allowed version of a series or a batch."""
        clipped = np.maximum(batch, self.lower)
        return np.minimum(clipped, self.upper, out=clipped)

    def allows(self, batch: Floats) -> Bools:
        """Tell, for each series, whether it obeys the constraints."""
        return np.asarray(((batch >= self.lower) & (batch <= self.upper)).all(axis=(-2, -1)))

    def freeze(self, x: Floats, frozen: Bools) -> "Limits":
        """Return these limits with the `frozen` points fixed at `x` as well."""
        return replace(
            self,
            lower=np.where(frozen, x, self.lower),
            upper=np.where(frozen, x, self.upper),
            editable=self.editable & ~frozen,
        )


@dataclass(frozen=True, eq=False)
class Constraints:
    """What a counterfactual may change.

    Each array broadcasts to ``x``, or holds one value per channel.

    Parameters
    ----------
    frozen_channels : sequence of int or str
        Channels that may not change, by position or by name.
    window : (start, stop), optional
        The only stretch that may change, in positions. `stop` is excluded; None is an open end.
    editable : array of bool, optional
        False where a point may not change.
    lower, upper : float or array, optional
        Bounds on the values. By default each channel stays in the range of the reference data
        and ``x``; an infinite bound lifts that. A point that starts outside its bounds may stay
        there, but never moves further out.
    direction : {1, 0, -1} or array, optional
        1 where a point may only rise, -1 where it may only fall.
    max_change : float or array, optional
        The most that a point may move.

    Examples
    --------
    >>> evening_savings = Constraints(window=(18, 24), direction=-1, lower=0)
    """

    frozen_channels: Sequence[Any] = ()
    window: tuple[int | None, int | None] | None = None
    editable: ArrayLike | None = None
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    direction: ArrayLike | None = None
    max_change: ArrayLike | None = None

    def __post_init__(self) -> None:
        channels: Any = () if self.frozen_channels is None else self.frozen_channels
        several = np.iterable(channels) and not isinstance(channels, str)
        object.__setattr__(self, "frozen_channels", tuple(channels) if several else (channels,))
        if self.window is not None and not _is_window(self.window):
            raise ValueError(
                f"window must be (start, stop), integers with 0 <= start < stop; "
                f"got {self.window!r}."
            )
        if self.editable is not None and not np.size(self.editable):
            object.__setattr__(self, "editable", None)
        self._keep_array("editable", "a mask of True and False", lambda v: np.isin(v, (0, 1)))
        self._keep_array("lower", "numbers below infinity", lambda v: v < np.inf)
        self._keep_array("upper", "numbers above minus infinity", lambda v: v > -np.inf)
        self._keep_array("direction", "1, 0 or -1", lambda v: np.isin(v, (-1, 0, 1)))
        self._keep_array("max_change", "zero or more", lambda v: v >= 0)
        if (
            isinstance(self.lower, np.ndarray)
            and isinstance(self.upper, np.ndarray)
            and self.lower.shape == self.upper.shape
        ):
            _check_order(self.lower, self.upper)

    def resolve(self, series: Series, data_range: tuple[Floats, Floats]) -> Limits:
        """Return the box round `series`; `data_range` is each channel's ``(C, 1)`` extremes."""
        x, axes = series
        lower = self._spread("lower", axes, np.minimum(data_range[0], x.min(1, keepdims=True)))
        upper = self._spread("upper", axes, np.maximum(data_range[1], x.max(1, keepdims=True)))
        if self.lower is not None and self.upper is not None:
            _check_order(lower, upper)
        lower, upper = np.minimum(lower, x), np.maximum(upper, x)
        if self.max_change is not None:
            reach = self._spread("max_change", axes)
            lower = np.maximum(lower, _step_within(x, -reach))
            upper = np.minimum(upper, _step_within(x, reach))
        if self.direction is not None:
            direction = self._spread("direction", axes)
            lower, upper = np.where(direction > 0, x, lower), np.where(direction < 0, x, upper)
        editable = self._editable(axes)
        lower, upper = np.where(editable, lower, x), np.where(editable, upper, x)
        return Limits(read_only(lower), read_only(upper), read_only(editable))

    def _editable(self, axes: Axes) -> Bools:
        editable = np.ones(axes.grid, dtype=bool)
        if self.editable is not None:
            editable &= self._spread("editable", axes) > 0
        for channel in self.frozen_channels:
            editable[_channel_number(channel, axes)] = False
        if self.window is not None:
            length = axes.grid[1]
            start, stop = self.window[0] or 0, self.window[1] or length
            if start >= length or stop > length:
                raise ValueError(f"window={self.window} runs past the series' length, {length}.")
            editable[:, :start] = editable[:, stop:] = False
        return editable

    def _spread(self, name: str, axes: Axes, default: Any = None) -> Floats:
        values = getattr(self, name)
        return default if values is None else axes.broadcast(values, name)

    def _keep_array(self, name: str, allowed: str, is_allowed: Any) -> None:
        given = getattr(self, name)
        if given is None:
            return
        message = f"{name} must hold {allowed}, with no NaN; got "
        try:
            values = np.array(given, dtype=float)
        except (TypeError, ValueError):
            raise ValueError(f"{message}{given!r}.") from None
        if not is_allowed(values).all():
            raise ValueError(f"{message}{values[~is_allowed(values)].flat[0]}.")
        # A pandas object keeps its labels, which say where each value belongs.
        object.__setattr__(self, name, given.astype(float) if is_pandas(given) else values)


def _is_window(window: Any) -> bool:
    if not isinstance(window, tuple | list | np.ndarray) or len(window) != 2:
        return False
    start, stop = window
    if not all(end is None or isinstance(end, Integral) for end in window):
        return False
    return bool(0 <= (start or 0) < (np.inf if stop is None else stop))


def _check_order(lower: Any, upper: Any) -> None:
    if np.any(lower > upper):
        raise ValueError(
            f"lower must not exceed upper; got {lower[lower > upper][0]} and "
            f"{upper[lower > upper][0]}."
        )


def _step_within(x: Floats, step: Floats) -> Floats:
    """Return ``x + step``, rounded so that subtracting `x` again never exceeds the step."""
    moved = x + step
    return np.where(np.abs(moved - x) > np.abs(step), np.nextafter(moved, x), moved)


def _channel_number(channel: Any, axes: Axes) -> int:
    n_channels, is_flag = len(axes.channels), isinstance(channel, bool | np.bool_)
    if not is_flag and np.ndim(channel) == 0 and channel in axes.channels:
        return axes.channels.index(channel)
    if not is_flag and isinstance(channel, Integral) and -n_channels <= int(channel) < n_channels:
        return int(channel)
    raise ValueError(
        f"frozen_channels must hold positions below {n_channels} or channel names, "
        f"{list(axes.channels)}; got {channel!r}."
    )
