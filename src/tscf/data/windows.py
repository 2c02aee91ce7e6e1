"""Find the steps in a window that is given in positions, time labels or times of day."""

import datetime
from numbers import Integral, Real
from typing import Any

import numpy as np

from tscf.data.arrays import Bools
from tscf.data.names import is_default, is_text, is_time_like


class WindowOutsideSeriesError(ValueError):
    """A window misses the times of one series, though it may suit others in the same batch."""


def is_window(window: Any) -> bool:
    """Tell whether something has the form of a window, whatever the series."""
    if not isinstance(window, tuple | list | np.ndarray) or len(window) != 2:
        return False
    if not all(end is None or isinstance(end, Integral) for end in window):
        return all(np.ndim(end) == 0 for end in window)
    start, stop = window
    return stop is None or bool(stop != 0 if start is None else start < stop)


def window_error(window: Any) -> ValueError:
    """Return the error for a window that has the wrong form."""
    return ValueError(
        "window must be (start, stop): integers with 0 <= start < stop, or time labels of x; "
        f"got {window!r}."
    )


def in_window(window: Any, times: Any, any_length: bool) -> Bools:
    """Mark the steps in a window. Integers are positions wherever they can be."""
    start, stop = window
    steps = np.arange(len(times))
    if all(end is None or isinstance(end, Integral) for end in window):
        fits = (start or 0) < len(times) and (stop or 0) <= len(times)
        if (start or 0) >= 0 <= (stop or 0) and (fits or (any_length and is_default(times))):
            return (steps >= (start or 0)) & (steps < (stop or len(times)))
        first, last = np.asarray(times)[[0, -1]]
        ends = [end for end in window if end is not None]
        if min(ends) >= 0 and (
            is_default(times) or not (isinstance(first, Real) and first <= min(ends) <= last)
        ):
            kind = WindowOutsideSeriesError if any_length else ValueError
            raise kind(f"window={window} runs past the series' length, {len(times)}.")
    if is_default(times):
        raise window_error(window)
    try:
        inside = _between_labels(start, stop, times)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"window={window} does not fit x's times, {times[0]!r}: {error}") from None
    if not inside.any():
        raise WindowOutsideSeriesError(
            f"window={window} holds none of x's times, {times[0]} to {times[-1]}."
        )
    return inside


def _between_labels(start: Any, stop: Any, times: Any) -> Bools:
    import pandas as pd

    if isinstance(times[0], datetime.date):  # pandas holds plain dates as objects.
        times = pd.DatetimeIndex(times)
    if is_text(times):  # Names have no order but their own.
        values = np.arange(len(times))
        start, stop = (None if end is None else times.get_loc(end) for end in (start, stop))
    elif is_time_like(times) and times.dtype.kind != "m" and _is_time_of_day(start or stop):
        values = (pd.DatetimeIndex(times) if times.dtype.kind == "M" else times.to_timestamp()).time
        stop = None if stop == "24:00" else stop
        start, stop = (
            end and datetime.time.fromisoformat(str(end).zfill(5)) for end in (start, stop)
        )
        if start and stop and stop < start:  # It runs over midnight.
            return (values >= start) | (values < stop)
    elif times.dtype.kind == "f":  # A label such as 0.9 may be held as 0.8999999999999999.
        values = times + 1e-9 * np.abs(times)
    else:
        values = times
        start, stop = (str(end) if type(end) is datetime.date else end for end in (start, stop))
    inside = np.ones(len(times), dtype=bool)
    if start is not None:
        inside &= np.asarray(values >= start)
    return inside if stop is None else inside & np.asarray(values < stop)


def _is_time_of_day(end: Any) -> bool:
    return isinstance(end, datetime.time) or (isinstance(end, str) and ":" in end[:3])
