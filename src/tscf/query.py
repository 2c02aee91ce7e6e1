"""What `Counterfactual.search` receives and what it may return."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tscf.constraints import Limits
from tscf.data.arrays import Bools, Floats, Ints
from tscf.data.layout import Axes
from tscf.models.model import Classifier

Status = Literal["optimal", "found", "infeasible", "not_found"]


@dataclass(frozen=True, eq=False)
class Query:
    """One checked question, with every series as ``(C, T)``. Its arrays are read-only.

    Attributes
    ----------
    x : ndarray of shape (C, T)
        The series to explain.
    label, target
        What the model predicts for `x`, and the label to reach.
    prototypes : ndarray of shape (B, C, T)
        The reference series that the model predicts in the target class. There may be none.
    prototype_rows : ndarray of shape (B,)
        Their row numbers in the data.
    constraints : Limits
        `lower`, `upper` and `editable`, with `clip(batch)` and `allows(batch)`.
    rng : numpy.random.Generator
        Seeded afresh for each call.
    """

    x: Floats
    label: Any
    target: Any
    prototypes: Floats
    prototype_rows: Ints
    constraints: Limits
    rng: np.random.Generator
    axes: Axes = field(repr=False)
    classifier: Classifier = field(repr=False)
    # The part of a call's time that this search may use; `explain_k` runs several.
    time_share: float = 1.0

    @property
    def target_number(self) -> int:
        """The target's position among the model's classes."""
        return self.classifier.classes.index(self.target)

    def is_valid(self, batch: ArrayLike) -> Bools:
        """Tell for each series whether the model predicts the target and the constraints hold."""
        series = self._as_batch(batch)
        if not len(series):
            return np.zeros(0, dtype=bool)
        hits = self.classifier.predict(series) == self.target_number
        return hits & self.constraints.allows(series)

    def margin(self, batch: ArrayLike) -> Floats:
        """Return the target's score less the best other class's; 1 or -1 from labels alone."""
        series = self._as_batch(batch)
        if not len(series):
            return np.zeros(0)
        scores = self.classifier.scores(series)
        others = np.delete(scores, self.target_number, axis=1)
        return scores[:, self.target_number] - others.max(axis=1)

    def _as_batch(self, batch: ArrayLike) -> Floats:
        return np.asarray(batch, dtype=float).reshape(-1, *self.x.shape)


@dataclass(frozen=True, eq=False)
class SearchResult:
    """A search's answer, where a bare array or None does not say enough.

    Attributes
    ----------
    counterfactual : ndarray of shape (C, T), or None
        The answer, or the best attempt.
    status : {"found", "optimal", "infeasible", "not_found"}
        "optimal" and "infeasible" claim a proof. The model's own check overrides any of them.
    meta : dict
        Added to the explanation's `meta`. Its "prototypes", row numbers in the data, are named
        and drawn, and its "objective" ranks the answers of `explain_k`.
    reason : str
        Why the search failed, and what to change.
    confidence : (float, float), optional
        The target's probability before and after, if the search knows it. Saves a model call.
    """

    counterfactual: Floats | None
    status: Status = "found"
    meta: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    confidence: tuple[float, float] | None = None
