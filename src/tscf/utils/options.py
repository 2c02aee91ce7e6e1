"""Checks on single options. Each error gives the option, what is allowed and what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_number(
    name: str, value: Any, low: float = 0.0, high: float = math.inf, *, ends: str = "[)"
) -> float:
    """Return `value` if it lies between `low` and `high`; `ends` says which ends count."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        raise ValueError(
            f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}; got {value!r}."
        )
    return number


def check_count(name: str, value: Any, low: int = 1) -> int:
    """Return `value` if it is a whole number of at least `low`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}; got {value!r}.")
    return int(value)


def check_limit(name: str, value: Any) -> int | None:
    """Return a positive count, or None for no limit."""
    return None if value is None else check_count(f"{name}, unless None,", value)


def check_choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Return `value` if it is one of `allowed`."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
    return value
