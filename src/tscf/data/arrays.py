"""Turn what users hold into finite float arrays, or say why that cannot be done."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# Squared distances between larger values overflow.
MAX_MAGNITUDE = 1e100


def is_pandas(values: Any) -> bool:
    """Tell a Series or DataFrame from other input without importing pandas."""
    return hasattr(values, "iloc")


def to_floats(values: Any, name: str) -> Floats:
    """Return a finite, C-ordered float64 copy of `values`, which errors call `name`."""
    if is_pandas(values):
        values = values.to_numpy(dtype=object, na_value=np.nan) if _has_gaps(values) else values
    elif hasattr(values, "detach"):
        values = values.detach().cpu().double()
    elif hasattr(values, "toarray"):
        values = values.toarray()
    elif np.ma.isMaskedArray(values):
        values = values.astype(float).filled(np.nan)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            values = array.tolist()
            array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"got {array.dtype}")
        array = np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        with contextlib.suppress(TypeError):
            _refuse_ragged(values, name)
        raise ValueError(f"{name} must hold real numbers only: {error}") from None
    if array.size and not (array.min() >= -MAX_MAGNITUDE and array.max() <= MAX_MAGNITUDE):
        position = tuple(np.argwhere(~(np.abs(array) <= MAX_MAGNITUDE))[0].tolist())
        found = "NaN" if np.isnan(array[position]) else array[position]
        raise ValueError(
            f"{name} holds {found} at position {list(position)}. Every value must be finite and "
            f"below {MAX_MAGNITUDE:g}; fill or drop it first."
        )
    return array


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view that a subclass's `search` cannot write through."""
    view = array.view()
    view.flags.writeable = False
    return view


def channel_spread(series: Floats) -> Floats:
    """Return each channel's ``(C, 1)`` standard deviation, or its size where it is constant."""
    spread, size = series.std(axis=(0, 2)), np.abs(series[0, :, 0])
    return np.where(spread > 1e-13 * size, spread, np.where(size > 0, size, 1.0))[:, None]


def _has_gaps(table: Any) -> bool:
    return bool(table.isna().to_numpy().any())


def _refuse_ragged(values: Any, name: str) -> None:
    level = [values]
    while level and all(hasattr(item, "__len__") and not isinstance(item, str) for item in level):
        lengths = sorted({len(item) for item in level}, reverse=True)
        if len(lengths) > 1:
            raise ValueError(
                f"{name} holds series of unequal length, {lengths[0]} and {lengths[-1]}. "
                "Pad, cut or resample them to one length."
            )
        level = [part for item in level for part in (item.values if is_pandas(item) else item)]
