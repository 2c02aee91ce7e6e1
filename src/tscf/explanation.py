"""What `explain` returns: a result that can say, draw and hand back itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from tscf.contract.result import Result

if TYPE_CHECKING:
    import pandas as pd


class NoCounterfactualWarning(UserWarning):
    """A search ended without a valid counterfactual."""


class Views(Protocol):
    """The ways to show a result. They lie above the contract, so the package supplies them."""

    def describe(self, result: Result) -> str:
        """Return it in words."""

    def to_dict(self, result: Result) -> dict[str, Any]:
        """Return it in JSON's types."""

    def to_html(self, result: Result) -> str:
        """Return it for a notebook."""

    def plot(self, result: Result, ax: Any, max_channels: int) -> Any:
        """Draw it."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """A counterfactual, checked by the model. It unpacks as ``counterfactual, label, meta``.

    Attributes
    ----------
    counterfactual : ndarray in the shape of x
        The answer or, if not `valid`, the best attempt.
    label
        What the model predicts for it: a label, or its values. None if the model raised.
    original, original_label, target
        The question that was asked. The target is a label, or the `output_range`.
    name
        The row's label in the user's table, if it had one.
    valid : bool
        Whether every model meets the target, and the constraints hold.
    status : {"optimal", "found", "infeasible", "not_found"}
        "optimal" and "infeasible" are proved.
    robustness : float
        How far past the boundary it lies: 0 is on it, and 1 is the median reference series.
    meta : dict
        "method" and the method's own keys. A failure adds "reason".
    original_confidence, confidence : float
        The target's probability before and after; a softmax for a model that has only scores.
        NaN for a range, or from labels alone.
    seconds : float
        The time taken, with an equal share of the model calls made for a whole batch.
    model_rows : int
        How many series were scored for it.
    """

    _views: ClassVar[Views]

    def to_input(self) -> Any:
        """Return the counterfactual in the container that x came in, ready for the model."""
        if self.source is None:
            return self.counterfactual.copy()
        return self.source.fill(self.axes.to_grid(self.counterfactual), self.counterfactual)

    def to_dict(self) -> dict[str, Any]:
        """Return the result in JSON's own types, for other programs. `tscf.save` is exact.

        Arrays become lists, NaN None, infinities "Infinity" or "-Infinity", and times ISO text.
        """
        return self._views.to_dict(self)

    def to_frame(self) -> "pd.DataFrame":
        """Return a table of channel, time, original, counterfactual and change, a row a point."""
        import pandas as pd

        channels = pd.Index(self.axes.channels, tupleize_cols=False)
        times, (n_channels, length) = pd.Index(self.axes.times).to_flat_index(), self.axes.grid
        table = pd.DataFrame().assign(
            channel=channels.repeat(length),
            time=times.take(np.tile(np.arange(length), n_channels)),
            original=self.axes.to_grid(self.original).ravel(),
            counterfactual=self.axes.to_grid(self.counterfactual).ravel(),
            change=self.change.ravel(),
        )
        if self.axes.positions is None:
            return table
        return table[np.ravel(self.axes.positions >= 0)].reset_index(drop=True)

    def plot(self, ax: Any = None, *, max_channels: int = 6) -> Any:
        """Draw the series and the counterfactual; see `tscf.plotting.plot_explanation`."""
        return self._views.plot(self, ax, max_channels)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.counterfactual, self.label, self.meta))

    def __str__(self) -> str:
        return self._views.describe(self)

    def __repr__(self) -> str:
        return (
            f"Explanation(original_label={self.original_label!r}, target={self.target!r}, "
            f"label={self.label!r}, valid={self.valid}, status={self.status!r})"
        )

    def _repr_html_(self) -> str:
        return self._views.to_html(self)
