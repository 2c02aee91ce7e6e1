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
    if isinstance(window, slice):
        ends = window.start, window.stop
        are_positions = all(
            end is None or (isinstance(end, Integral) and int(end) >= 0) for end in ends
        )
        return window.step is None and are_positions and is_window(ends)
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
        f"or a slice of positions. Got {window!r}."
    )


def in_window(window: Any, times: Any, any_length: bool) -> Bools:
    """Mark the steps in a window.

    A slice gives positions. A pair of integers gives positions or time labels, whichever alone
    fits the series. With `any_length`, positions may run past the end of a series with no labels.
    """
    is_slice = isinstance(window, slice)
    start, stop = (window.start, window.stop) if is_slice else window
    ends = [end for end in (start, stop) if end is not None]
    if all(isinstance(end, Integral) and int(end) >= 0 for end in ends):
        steps, is_labelled = np.arange(len(times)), not (is_slice or is_default(times))
        inside = (steps >= (start or 0)) & (steps < (stop or len(times)))
        fits = (start or 0) < len(times) and (stop or 0) <= len(times)
        if fits and is_labelled and ends:
            _refuse_if_labels_differ(window, times, inside)
        if fits or (any_length and not is_labelled):
            return inside
        first, last = np.asarray(times)[[0, -1]]
        if not (is_labelled and isinstance(first, Real) and first <= min(ends) <= last):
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


def _refuse_if_labels_differ(window: Any, times: Any, by_position: Bools) -> None:
    """Refuse integers that fit as time labels too, and would then mark other steps."""
    labels, ends = np.asarray(times), [end for end in window if end is not None]
    # Labels that count down, as lags do, are never meant by a pair that counts up.
    if labels.dtype.kind not in "iuf" or len(labels) < 2 or not (np.diff(labels) > 0).all():
        return
    if min(ends) < labels[0] or max(ends) > 2 * labels[-1] - labels[-2] + 1e-9:
        return
    by_label = _between_labels(window[0], window[1], labels)
    if by_label.any() and (by_label != by_position).any():
        start, stop = (None if end is None else int(end) for end in window)
        floats = tuple(None if end is None else float(end) for end in window)
        raise ValueError(
            f"window=({start}, {stop}) may mean positions, or x's times, which run from "
            f"{labels[0]} to {labels[-1]}. Write window=slice({start}, {stop}) for positions, or "
            f"window={floats} for times."
        )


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
