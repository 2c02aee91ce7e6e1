"""Map what a user calls a class to the model's own label."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def plain(label: Any) -> Any:
    """Return a NumPy scalar, or an array of one element, as the Python value it holds."""
    return label.item() if getattr(label, "size", None) == 1 else label


def matching_labels(wanted: Any, classes: Sequence[Any]) -> list[Any]:
    """Return the labels that `wanted` may mean: itself, or else other spellings of it."""
    wanted = plain(wanted)
    if np.ndim(wanted):
        return []
    exact = [label for label in classes if label == wanted]
    return exact or [label for label in classes if _spelling(label) == _spelling(wanted)]


def find_label(wanted: Any, classes: Sequence[Any], name: str) -> Any:
    """Return the one label in `classes` that `wanted` means, so that 2 finds "2" or "2.0"."""
    matches = matching_labels(wanted, classes)
    if len(matches) > 1:
        raise ValueError(f"{name}={wanted!r} is ambiguous: it could mean any of {matches}.")
    if not matches:
        raise ValueError(f"{name}={wanted!r} is not one of the model's labels, {list(classes)}.")
    return matches[0]


def check_comparable(classes: Sequence[Any], others: Sequence[Any], name: str) -> None:
    """Refuse a further model whose labels are neither among the first one's, nor include them."""
    shared = sum(bool(matching_labels(label, others)) for label in classes)
    if shared < min(len(classes), len(others)):
        raise ValueError(
            f"A model in {name} has the labels {list(others)}, and the explained one has "
            f"{list(classes)}. Wrap it in a function that returns the same labels."
        )


def _spelling(label: Any) -> float | str:
    try:
        return float(label)
    except (TypeError, ValueError):
        return label.decode() if isinstance(label, bytes) else str(label)
