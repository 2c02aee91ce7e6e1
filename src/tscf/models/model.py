"""One view of any model: its predictions, its scores, and its gradients or trees if it has them."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Bools, Floats, Ints
from tscf.data.axes import Series
from tscf.data.layout import Batch, Layout
from tscf.data.reference import Reference
from tscf.models.checks import check_against_y, check_alone
from tscf.models.declared import has_classes, is_booster
from tscf.models.predictor import Predictor
from tscf.models.scores import ScoreSource, describe_scores, find_source, label_probabilities
from tscf.models.trees.readers.parsed import UnsupportedModelError, unsupported
from tscf.utils.deadline import Allowance, Budget

if TYPE_CHECKING:
    from tscf.models.trees.reading import ScoreModel

# Votes are fractions of an ensemble. A probability below this comes from a curve that saturates.
SMALLEST_VOTE = 1e-3

log = logging.getLogger(__name__)


class Model(Predictor):
    """A predictor with graded scores.

    Attributes
    ----------
    readable : ScoreModel or None
        The model's trees or linear form, checked against it. If None, `unreadable` is the error.
    source : ScoreSource or None
        Where the model's own graded class scores come from. None for values, or labels alone.
    saturates : bool
        Whether those are probabilities that flatten toward 0 and 1, so that log-odds tell more.
    reference_scores : ndarray of shape (m, K)
        `scores` for each of `rows`.
    copy_error : float
        How far `copied` was from the model's own scores on the probes.
    pace : float
        The seconds that one series took while the model was read.
    follows_predict : bool
        Whether the scores are known to mislead, so that each use must ask for labels as well.
    """

    def __init__(
        self,
        model: Any,
        reference: Reference,
        output: str = "auto",
        batch_size: int | None = None,
        rows: Ints | Allowance | None = None,
    ) -> None:
        self._reference, self._budget = reference, Budget()
        self._series: Series | None = None
        self._gaps: Bools | None = None
        super().__init__(model, reference, output, batch_size, rows)
        self.readable: ScoreModel | None = None
        self.unreadable = unsupported(model, "it is no tree or linear estimator")
        self.is_multi_label = self.kind == "values" and has_classes(model)
        if self.is_multi_label:
            self.unreadable = unsupported(model, "it predicts several labels at once")
        elif hasattr(model, "fit") or is_booster(model):
            self._read()
        self.source: ScoreSource | None = None
        self._probe_scores: Floats | None = None
        self._find_source()
        self._score_reference()
        self.follows_predict = self.source is not None and not self.source.decides
        if self.readable is None:
            check_alone(self, reference)
        check_against_y(self, reference)
        self.pace = self._budget.pace if self.readable is None else 0.0

    @property
    def is_graded(self) -> bool:
        """Whether the model tells how clear its decision is, and not only what it is."""
        return self.kind == "values" or self.source is not None

    @property
    def may_be_a_quantity(self) -> bool:
        """Whether one output was taken for a logit by default, though it was never negative."""
        is_guess = self.kind == "logits" and self.may_be_values
        return is_guess and self.reference_output.shape[1] == 1 and self.reference_output.min() > 0

    @cached_property
    def uncompiled(self) -> "Model":
        """The model without its compiled copy."""
        view = copy.copy(self)
        if self.readable is not None:
            view.readable = None
            view._score_reference()
        return view

    @cached_property
    def of_values(self) -> "Model":
        """The model with its output read as plain values, for a target that is a range."""
        if self.kind == "values":
            return self
        view = copy.copy(self.uncompiled)
        view.kind, view.classes, view.source, view.follows_predict = "values", [], None, False
        view._score_reference()
        return view

    def __copy__(self) -> "Model":
        view = object.__new__(Model)
        vars(view).update(vars(self), uncompiled=None, of_values=None)
        del view.uncompiled, view.of_values  # Those of another view do not apply to this one.
        return view

    def expected_output(self, series: Sequence[Series]) -> NDArray[Any] | None:
        """Return the output that the compiled copy foretells, unless a tie leaves doubt."""
        if self.readable is None or self.kind not in ("labels", "values"):
            return None
        batch = np.array([row.values for row in series])
        if self.kind == "values":
            return self.readable.scores(batch)
        numbers = self.readable.clear_winners(batch)
        return None if -1 in numbers else np.array(self.classes, object)[numbers, None]

    def laid_out(self, layout: Layout) -> "Model":
        """Return the model with its input laid out otherwise."""
        view = copy.copy(self)
        view.layout = layout
        return view

    def at(self, series: Series, budget: Budget, trusted: bool = True) -> "Model":
        """Return the model for variants of one series: with its gaps and times, counting rows.

        Unless `trusted`, the model's own `predict` is asked at every step.
        """
        gaps = np.isnan(series.values)
        readable, unreadable = self.readable if trusted else None, self.unreadable
        if readable is not None and gaps.any():
            try:
                readable = readable.at_gaps(gaps)
            except UnsupportedModelError as error:
                readable, unreadable = None, error.with_traceback(None)
        view = copy.copy(self.uncompiled if readable is None else self)
        view.unreadable = unreadable
        view._series, view._budget, view._gaps = series, budget, gaps if gaps.any() else None
        view.readable, view.follows_predict = readable, self.follows_predict or not trusted
        return view

    def output(self, batch: Batch, call: Callable[[Any], Any] | None = None) -> NDArray[Any]:
        """Return what the model itself gives, once the gaps and times of its series are back."""
        # Probes are rounded for a model that needs it. An answer, which is a `Series`, never is.
        if self._whole is not None and isinstance(batch, np.ndarray):
            batch = np.where(self._whole, batch.round(), batch)
        if self._series is not None:
            batch = self._with_gaps(np.asarray(batch))
            if self.layout.has_times:
                batch = [Series(values, self._series.axes) for values in batch]
        with self._budget.spending(len(batch)):
            return super().output(batch, call)

    def scores(self, batch: Floats) -> Floats:
        """Return ``(n, K)`` class scores or values, from the compiled copy if there is one."""
        if self.readable is None:
            return self.own_scores(batch)
        with self._budget.spending(len(batch)):
            return self.readable.scores(batch)

    def own_scores(self, batch: Batch) -> Floats:
        """Return the model's own scores; from labels alone, 1 for the label and 0 elsewhere."""
        if self.is_multi_label and hasattr(self.model, "predict_proba"):
            return self.output(batch, partial(label_probabilities, self.model)).astype(float)
        return self.scores_of(self.output(batch, self.source.call if self.source else None))

    def scores_of(self, output: NDArray[Any]) -> Floats:
        """Return the output of the score source, or else of the model, as ``(n, K)`` scores."""
        if self.source is not None:
            return self.source.columns(output)
        if self.kind == "values":
            return output.astype(float)
        return (self.class_numbers(output)[:, None] == np.arange(len(self.classes))).astype(float)

    def copied(self, scores: Floats) -> Floats:
        """Turn the compiled copy's scores into the model's own, to within `copy_error`."""
        from scipy.special import softmax

        assert self.readable is not None and self.source is not None
        is_raw = self.source.is_probability and not self.readable.is_probability
        return softmax(scores, axis=1) if is_raw else scores

    def probabilities(self, batch: Batch, temperature: float | None = None) -> Floats:
        """Return the model's own probabilities, or else a softmax of its scores."""
        if self.readable is not None and self.readable.is_probability:
            return self.scores(np.asarray(batch)).clip(0.0, 1.0)
        scores = self.own_scores(batch)
        return scores if self.source is None else self.source.probabilities(scores, temperature)

    def gradient(self, series: Floats, function: Callable[[Floats], Floats]) -> Any:
        """Return a `function` of ``(n, K)`` raw outputs at a series, and its ``(C, T)`` gradient.

        That is exact for a torch module or a linear form. For other models this returns None.
        """
        if self.readable is not None and self.readable.coefficients is not None:
            scores = self.scores(series[None])
            gradient = _slopes(function, scores) @ self.readable.jacobian(series)
            return function(scores)[0], gradient.reshape(series.shape)
        if self.network is None or self.layout.container != "array" or self.kind == "labels":
            return None
        rows = self.layout.as_array(self._with_gaps(series[None]))
        with self._budget.spending(1):
            try:
                found = self.network.gradient(rows, self.pick, partial(_slopes, function))
            except RuntimeError as error:
                log.warning("Autograd failed, so gradients come from finite differences: %s", error)
                return None
        if found is None:
            return None
        return function(found[0])[0], np.nan_to_num(self.layout.from_model(found[1])[0])

    def _with_gaps(self, batch: Floats) -> Floats:
        return batch if self._gaps is None else np.where(self._gaps, np.nan, batch)

    def _read(self) -> None:
        from tscf.models.trees.reading import read_model

        if self._reference.lengths is not None:
            self.unreadable = unsupported(self.model, "the series are of unequal length")
            return
        try:
            self.readable = read_model(self, self._reference.take(self.rows))
        except UnsupportedModelError as error:
            log.debug("%s", error)
            self.unreadable = error.with_traceback(None)

    def _find_source(self) -> None:
        if self.kind == "labels":
            self.source, self._probe_scores = find_source(self) or (None, None)
        elif self.kind != "values":
            output = self.reference_output
            source = describe_scores(self.call, output, self.kind == "probabilities")
            on_probes = self.probe_output
            if not np.isin(np.concatenate([output, on_probes]), (0, 1)).all():
                self.source, self._probe_scores = source, source.columns(on_probes)

    def _score_reference(self) -> None:
        reference, source = self._reference, self.source
        if self.readable is not None:
            self.reference_scores = self.scores(reference.take(self.rows))
        elif self.is_multi_label or (self.kind == "labels" and source is not None):
            self.reference_scores = self.own_scores(reference.rows(self.rows))
        else:
            self.reference_scores = self.scores_of(self.reference_output)
        self.copy_error = np.inf
        if self.readable is not None and source is not None and self._probe_scores is not None:
            errors = self.copied(self.readable.scores(self.probes)) - self._probe_scores
            errors -= errors[:, :1] * (not source.is_probability)  # Only differences count there.
            self.copy_error = float(np.abs(errors).max())
        has_own_shares = self.readable is None and source is not None and source.is_probability
        self.saturates = has_own_shares and not self._gives_votes()

    def _gives_votes(self) -> bool:
        """Tell whether probabilities move in steps and stay clear of zero, as a forest's do."""
        on_probes = np.concatenate([self.reference_scores, np.asarray(self._probe_scores)])
        if on_probes[on_probes > 0].min() < SMALLEST_VOTE:
            return False
        mixes = self.probes[-4:]
        nudged = self.own_scores(np.concatenate([mixes, mixes + 1e-5 * (self.probes[:1] - mixes)]))
        return bool((nudged[: len(mixes)] == nudged[len(mixes) :]).all(axis=1).mean() >= 0.5)


def _slopes(function: Callable[[Floats], Floats], outputs: Floats) -> Floats:
    """Differentiate a function of a model's few outputs, numerically and in float64."""
    flat = outputs[0].astype(float)
    is_share = (flat > 0) & (flat < 1)
    steps = 1e-6 * np.where(is_share, np.minimum(flat, 1 - flat), np.abs(flat) + np.ptp(flat))
    steps = np.maximum(steps, 1e-30 if is_share.all() else 1e-12)
    values = function(np.vstack([flat, flat + np.diag(steps)]))
    return (values[1:] - values[0]) / steps
