"""Read the reference data, and work out its layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Floats, is_pandas, to_floats
from tscf.data.layout import Axes, Layout, select_labels

# More channels than this with a single step are far more likely a series in Keras's layout.
MAX_STATIC_CHANNELS = 7


class Reference(NamedTuple):
    """The reference series as ``(n, C, T)``, their true labels if given, and their layout."""

    series: Floats
    y: NDArray[Any] | None
    layout: Layout


def read_reference(
    data: Any, channels_last: bool, channel_names: Sequence[Any] | None = None
) -> Reference:
    """Read ``X`` or ``(X, y)``."""
    X, y = _split_labels(data)
    if isinstance(X, list | tuple) and X and is_pandas(X[0]) and X[0].ndim == 2:
        first = X[0] if channels_last else X[0].T
        channel_names = channel_names if channel_names is not None else list(first.columns)
        X = [
            select_labels(t, first.columns, "data")
            if channels_last
            else select_labels(t.T, first.columns, "data").T
            for t in X
        ]
    values = to_floats(X, "data")
    if values.ndim not in (2, 3) or not values.size:
        raise ValueError(
            f"data must be X or (X, y), with a non-empty X of shape (n, T) or (n, C, T); "
            f"got shape {values.shape}."
        )
    if y is not None and len(y) != len(values):
        raise ValueError(
            f"data has {len(values)} series but {len(y)} labels. X must have one row a series: "
            "reshape a long table to (n, T) or (n, C, T)."
        )
    if not channels_last and values.shape[2:] == (1,) and values.shape[1] > MAX_STATIC_CHANNELS:
        raise ValueError(
            f"data has shape {values.shape}: {values.shape[1]} channels of one step. "
            "For (n, T, 1), set channels_last=True; for one step, give (n, 1, C) that way."
        )
    columns = X.columns if is_pandas(X) and values.ndim == 2 else None
    channels, times = _axis_names(values.shape[1:], columns, channels_last)
    if channel_names is not None:
        names = tuple(channel_names)
        if isinstance(channel_names, str) or not len(set(names)) == len(names) == len(channels):
            raise ValueError(
                f"channel_names must hold {len(channels)} different names; got {channel_names!r}."
            )
        channels = names
    layout = Layout(Axes(values.shape[1:], channels_last, channels, times), columns)
    return Reference(layout.from_model(values), y, layout)


def _split_labels(data: Any) -> tuple[Any, NDArray[Any] | None]:
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return data, None
    X, y = data
    if y is None:
        return X, None
    if not is_pandas(X) and not (np.iterable(X) and np.iterable(next(iter(X), None))):
        return data, None
    labels = np.asarray(y)
    if labels.ndim == 2 and isinstance(data, list):
        return data, None
    if labels.ndim == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"y in data=(X, y) must hold one label a series; got {labels.shape}.")
    return X, labels


def _axis_names(
    shape: tuple[int, ...], columns: Any, channels_last: bool
) -> tuple[tuple[Any, ...], Any]:
    if len(shape) == 2:
        n_channels, length = shape[::-1] if channels_last else shape
        return tuple(range(n_channels)), np.arange(length)
    if columns is None or columns.nlevels != 2:
        return (0,), np.arange(shape[0]) if columns is None else columns
    outer, inner = (columns.unique(level) for level in (0, 1))
    if list(columns) != [(first, second) for first in outer for second in inner]:
        raise ValueError(
            "data's two-level columns must list every (channel, time) pair, grouped by channel; "
            "with channels_last=True, every (time, channel) pair, grouped by time."
        )
    channels, times = (inner, outer) if channels_last else (outer, inner)
    return tuple(channels), times
