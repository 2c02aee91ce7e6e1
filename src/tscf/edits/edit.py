"""A change with one amount, which a user may define."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tscf.data.arrays import Floats
from tscf.utils.options import check_number


@dataclass(frozen=True, eq=False)
class Edit:
    """A kind of change of your own, for `Adjust` to try beside its built-in kinds.

    Parameters
    ----------
    name : str
        What the words call it. It is the `kind` in ``meta["edits"]``, where `before` is 0 and
        `after` is the amount.
    apply : callable
        ``apply(series, amount)`` takes a ``(C, T)`` array and returns one. An amount of 0 changes
        nothing. Whatever it returns is moved onto the constraints.
    low, high : float
        The least and the greatest amount, with ``low <= 0 <= high``.

    Examples
    --------
    >>> clip = Edit("cap the peaks", lambda s, amount: s.clip(max=s.max() - amount), 0, 2)
    >>> clip.apply(np.array([[0.0, 3.0, 1.0]]), 1.5)
    array([[0. , 1.5, 1. ]])
    """

    name: str
    apply: Callable[[Floats, float], ArrayLike]
    low: float
    high: float

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"An edit's name must be some text; got {self.name!r}.")
        if not callable(self.apply):
            raise TypeError(f"apply must be a function of (series, amount); got {self.apply!r}.")
        check_number("low", self.low, -np.inf, 0, ends="(]")
        check_number("high", self.high)
        if self.low == self.high:
            raise ValueError("low and high are both 0, so the edit could change nothing.")
