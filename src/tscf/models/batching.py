"""Call a model on many series without holding more than a fixed amount of memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Larger batches save little more of a call's overhead, and a model's own memory grows with them.
MAX_CALL_BYTES = 32 * 2**20
# Models such as ROCKET expand even a short series into thousands of features.
MAX_CALL_ROWS = 2048


def rows_per_call(row_size: int) -> int:
    """Return how many rows of `row_size` floats fit one model call."""
    return max(1, min(MAX_CALL_ROWS, MAX_CALL_BYTES // (8 * row_size)))


def chunks(n_rows: int, row_size: int, most: int | None = None) -> Iterator[slice]:
    """Cut `n_rows` rows of `row_size` floats into slices that each fit one model call."""
    step = min(rows_per_call(row_size), most or MAX_CALL_ROWS)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def call_in_chunks(
    call: Callable[[Any], NDArray[Any]], batch: Any, most: int | None = None
) -> NDArray[Any]:
    """Apply `call` to each chunk of a non-empty array or list of series, and join the results."""
    size = getattr(batch[0], "values", batch[0]).size
    parts = [call(batch[rows]) for rows in chunks(len(batch), size, most)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
