"""One view of any model: its predictions, its scores, and its gradients or trees if it has them."""

import copy
import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Floats, Ints
from tscf.data.axes import Series
from tscf.data.layout import Batch, Layout
from tscf.data.reference import Reference
from tscf.models.checks import check_against_y, check_alone
from tscf.models.compiled.refusal import UnsupportedModelError, unsupported
from tscf.models.declared import has_classes, is_booster
from tscf.models.predictor import Predictor
from tscf.models.scores import ScoreSource, describe_scores, find_source, label_probabilities
from tscf.utils.deadline import Allowance

if TYPE_CHECKING:
    from tscf.models.compiled.score_model import ScoreModel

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
        self._reference = reference
        super().__init__(model, reference, output, batch_size, rows)
        self.compiled: ScoreModel | None = None
        self.refusal = unsupported(model, "it is no tree or linear estimator")
        self.is_multi_label = self.kind == "values" and has_classes(model)
        if self.is_multi_label:
            self.refusal = unsupported(model, "it predicts several labels at once")
        elif hasattr(model, "fit") or is_booster(model):
            self._read()
        self.source: ScoreSource | None = None
        self._probe_scores: Floats | None = None
        self._find_source()
        self.pace = 0.0
        if self.compiled is None:
            check_alone(self, reference)
            self.saturates  # noqa: B018
            self.pace = self.seconds / self.n_rows
        else:
            self.copy_scores = self.compiled.scores(reference.take(self.rows))
        check_against_y(self, reference)

    @property
    def is_graded(self) -> bool:
        """Whether the model tells how clear its decision is, and not only what it is."""
        return self.kind == "values" or self.source is not None

    @property
    def may_be_a_quantity(self) -> bool:
        """Whether one output was taken for a logit by default, though it was never negative."""
        is_guess = self.kind == "logits" and self.may_be_values
        return is_guess and self.reference_output.shape[1] == 1 and self.reference_output.min() > 0

    def expected_output(self, series: Sequence[Series]) -> NDArray[Any] | None:
        """Return the output that the compiled copy foretells, unless a tie leaves doubt."""
        if self.compiled is None or self.kind not in ("labels", "values"):
            return None
        batch = np.array([row.values for row in series])
        if self.kind == "values":
            return self.compiled.scores(batch)
        numbers = self.compiled.clear_winners(batch)
        return None if -1 in numbers else np.array(self.classes, object)[numbers, None]

    def laid_out(self, layout: Layout) -> "Model":
        """Return the model with its input laid out otherwise."""
        view = copy.copy(self)
        view.layout = layout
        return view

    def rounded(self, batch: Floats) -> Floats:
        """Return a search's trials with whole numbers where the model refuses fractions."""
        return batch if self._whole is None else np.where(self._whole, batch.round(), batch)

    def scores(self, batch: Batch) -> Floats:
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

        assert self.compiled is not None and self.source is not None
        is_raw = self.source.is_probability and not self.compiled.is_probability
        return softmax(scores, axis=1) if is_raw else scores

    def _read(self) -> None:
        from tscf.models.compiled.reading import read_model

        if self._reference.lengths is not None:
            self.refusal = unsupported(self.model, "the series are of unequal length")
            return
        try:
            self.compiled = read_model(self, self._reference.take(self.rows))
        except UnsupportedModelError as error:
            log.debug("%s", error)
            self.refusal = error.with_traceback(None)

    def _find_source(self) -> None:
        if self.kind == "labels":
            self.source, self._probe_scores = find_source(self) or (None, None)
        elif self.kind != "values":
            output = self.reference_output
            source = describe_scores(self.call, output, self.kind == "probabilities")
            on_probes = self.probe_output
            if not np.isin(np.concatenate([output, on_probes]), (0, 1)).all():
                self.source, self._probe_scores = source, source.columns(on_probes)

    @cached_property
    def own_reference_scores(self) -> Floats:
        """The model's own scores for each of `rows`."""
        if self.is_multi_label or (self.kind == "labels" and self.source is not None):
            return self.scores(self._reference.rows(self.rows))
        return self.scores_of(self.reference_output)

    @cached_property
    def copy_error(self) -> float:
        """How far `copied` was from the model's own scores on the probes."""
        if self.compiled is None or self.source is None or self._probe_scores is None:
            return np.inf
        errors = self.copied(self.compiled.scores(self.probes)) - self._probe_scores
        errors -= errors[:, :1] * (not self.source.is_probability)  # Only differences count there.
        return float(np.abs(errors).max())

    @cached_property
    def saturates(self) -> bool:
        """Whether the model's own scores are probabilities that flatten toward 0 and 1."""
        return self.source is not None and self.source.is_probability and not self._gives_votes()

    def _gives_votes(self) -> bool:
        """Tell whether probabilities move in steps and stay clear of zero, as a forest's do."""
        on_probes = np.concatenate([self.own_reference_scores, np.asarray(self._probe_scores)])
        if on_probes[on_probes > 0].min() < SMALLEST_VOTE:
            return False
        mixes = self.probes[-4:]
        nudged = self.scores(
            self.rounded(np.concatenate([mixes, mixes + 1e-5 * (self.probes[:1] - mixes)]))
        )
        return bool((nudged[: len(mixes)] == nudged[len(mixes) :]).all(axis=1).mean() >= 0.5)
