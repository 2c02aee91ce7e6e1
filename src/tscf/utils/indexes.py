"""Cut a pandas index loose from the table that it was taken from."""

from typing import Any

import numpy as np


def own_labels(labels: Any) -> Any:
    """Return an index without the labels that it knows but does not use; anything else as it is.

    A few rows of a table still carry all of its levels and categories, and so every id in it.
    """
    if getattr(labels, "nlevels", 1) > 1:
        levels, codes = zip(*map(_used, labels.levels, labels.codes))
        return type(labels)(levels, codes, names=labels.names, verify_integrity=False)
    if hasattr(labels, "remove_unused_categories"):
        return labels.remove_unused_categories()
    # A slice of Arrow's dictionary type keeps the whole dictionary.
    kind = getattr(getattr(labels, "dtype", None), "pyarrow_dtype", None)
    if hasattr(kind, "index_type"):
        return type(labels)(labels.tolist(), labels.dtype, name=labels.name)
    return labels


def _used(level: Any, codes: np.ndarray) -> tuple[Any, np.ndarray]:
    used = np.unique(codes[codes >= 0])
    if len(used) == len(level):
        return own_labels(level), codes
    # A slice keeps the frequency of dates, and is far quicker than pandas' own way.
    is_run = len(used) and used[-1] - used[0] == len(used) - 1
    kept = level[used[0] : used[-1] + 1] if is_run else level.take(used)
    return own_labels(kept), np.where(codes < 0, -1, used.searchsorted(codes))
