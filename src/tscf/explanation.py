"""The record that `explain` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.data.layout import Axes
from tscf.query import Status
from tscf.reporting import words

if TYPE_CHECKING:
    import pandas as pd


class NoCounterfactualWarning(UserWarning):
    """A search ended without a valid counterfactual."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """A counterfactual, checked by the model. It unpacks as ``counterfactual, label, meta``.

    Attributes
    ----------
    counterfactual : ndarray in the shape of x
        The answer or, if not `valid`, the best attempt.
    label
        What the model predicts for it; None if the model raised.
    original, original_label, target
        The question that was asked.
    valid : bool
        Whether ``label == target`` and the constraints hold.
    status : {"optimal", "found", "infeasible", "not_found"}
        "optimal" and "infeasible" are proved.
    meta : dict
        "method" and the method's own keys. A failure adds "reason".
    original_confidence, confidence : float
        The target's probability before and after; a softmax for a model that has only scores.
    seconds : float
        The time taken, with an equal share of the model calls made for a whole batch.
    """

    counterfactual: Floats
    label: Any
    original: Floats
    original_label: Any
    target: Any
    valid: bool
    status: Status
    meta: dict[str, Any]
    original_confidence: float
    confidence: float
    seconds: float
    # For words and pictures: the names, the (C, T) mask, and meta["prototypes"] as (k, C, T).
    axes: Axes
    editable: Bools
    prototype_series: Floats = field(default_factory=lambda: np.zeros((0, 0, 0)))

    @property
    def change(self) -> Floats:
        """The counterfactual less the original, as ``(C, T)``."""
        return self.axes.to_grid(self.counterfactual - self.original)

    def to_frame(self) -> "pd.DataFrame":
        """Return a table of channel, time, original, counterfactual and change, a row a point."""
        import pandas as pd

        points = pd.MultiIndex.from_product(
            [self.axes.channels, self.axes.times], names=["channel", "time"]
        )
        return points.to_frame(index=False).assign(
            original=self.axes.to_grid(self.original).ravel(),
            counterfactual=self.axes.to_grid(self.counterfactual).ravel(),
            change=self.change.ravel(),
        )

    def plot(self, ax: Any = None, *, max_channels: int = 6) -> Any:
        """Draw the series and the counterfactual; see `tscf.plotting.plot_explanation`."""
        from tscf.plotting import plot_explanation

        return plot_explanation(self, ax, max_channels=max_channels)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.counterfactual, self.label, self.meta))

    def __str__(self) -> str:
        return words.describe(self)

    def __repr__(self) -> str:
        return (
            f"Explanation(original_label={self.original_label!r}, target={self.target!r}, "
            f"label={self.label!r}, valid={self.valid}, status={self.status!r})"
        )

    def _repr_html_(self) -> str:
        from tscf.plotting import to_html

        return to_html(self)
