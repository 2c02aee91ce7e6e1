"""Find the scores behind a model's labels, judging each source by how it behaves."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tscf.data.arrays import Floats, Ints

# A source that agrees with `predict` less often than this does not describe the decision.
MIN_AGREEMENT = 0.9
TYPICAL_CONFIDENCE = 0.9
# Attributes of an estimator are searched this deep for the classifier inside it.
MAX_NESTING = 2


@dataclass(frozen=True)
class ScoreSource:
    """One way to get class scores from a model.

    Attributes
    ----------
    call : callable
        From the model's input to its raw output.
    is_probability : bool
        Whether the scores are probabilities. Others go through a softmax.
    temperature : float
        The default divisor in that softmax.
    decides : bool
        Whether the highest score was the model's label on every series tried.
    """

    call: Callable[[Any], Any]
    is_probability: bool
    temperature: float = 1.0
    decides: bool = True

    def columns(self, output: Any) -> Floats:
        """Return raw output as ``(n, K)``; a single column is the second class's score."""
        scores = np.asarray(output, dtype=float).reshape(len(output), -1)
        if scores.shape[1] > 1:
            return scores
        rest = 1 - scores if self.is_probability else np.zeros_like(scores)
        return np.concatenate([rest, scores], axis=1)

    def probabilities(self, scores: Floats, temperature: float | None = None) -> Floats:
        """Return ``(n, K)`` scores as probabilities."""
        if self.is_probability:
            return scores
        odds = np.exp((scores - scores.max(1, keepdims=True)) / (temperature or self.temperature))
        return odds / odds.sum(axis=1, keepdims=True)


def describe_output(call: Callable[[Any], Any], output: Any) -> ScoreSource:
    """Return the source for `call`, given what it returned for the reference series."""
    values = np.asarray(output, dtype=float).reshape(len(output), -1)
    several = values.shape[1] > 1
    if values.min() >= 0 and values.max() <= 1 and (not several or _sum_to_one(values)):
        return ScoreSource(call, is_probability=True)
    if several and values.max() <= 0 and _sum_to_one(np.exp(values)):
        return ScoreSource(call, is_probability=False)
    ranked = np.sort(ScoreSource(call, False).columns(values), axis=1)
    lead = float(np.median(ranked[:, -1] - ranked[:, -2]))
    odds = TYPICAL_CONFIDENCE / (1 - TYPICAL_CONFIDENCE) * (ranked.shape[1] - 1)
    return ScoreSource(call, False, lead / np.log(odds) if 0 < lead < np.inf else 1.0)


def find_source(
    model: Any, make_input: Callable[[], Any], predicted: Ints, n_classes: int
) -> ScoreSource | None:
    """Return the first graded score of an estimator that agrees with its `predicted` classes."""
    for call in _candidates(model):
        try:
            with warnings.catch_warnings(action="ignore"):
                output = np.asarray(call(make_input()), dtype=float)
        except Exception:  # Most guesses at an estimator's insides are wrong.
            continue
        if output.shape[:1] != predicted.shape or not np.isfinite(output).all():
            continue
        source = describe_output(call, output)
        scores = source.columns(output)
        if scores.shape[1] != n_classes or np.isin(output, (0, 1)).all():
            continue
        agrees = scores[np.arange(len(scores)), predicted] == scores.max(axis=1)
        if agrees.mean() >= MIN_AGREEMENT or _has_moved_threshold(scores, predicted):
            return ScoreSource(call, source.is_probability, source.temperature, agrees.all())
    return None


def _sum_to_one(values: Floats) -> bool:
    return bool(np.abs(values.sum(axis=1) - 1).max() < 1e-3)


def _has_moved_threshold(scores: Floats, predicted: Ints) -> bool:
    lead = scores[:, 1] - scores[:, 0]
    return scores.shape[1] == 2 and bool(
        lead[predicted == 0].max(initial=-np.inf) <= lead[predicted == 1].min(initial=np.inf)
    )


def _candidates(model: Any) -> Iterator[Callable[[Any], Any]]:
    for method in ("predict_proba", "decision_function"):
        if hasattr(model, method):
            yield getattr(model, method)
    yield from _inner_candidates(model, MAX_NESTING)


def _inner_candidates(model: Any, depth: int) -> Iterator[Callable[[Any], Any]]:
    """Yield the scores of inner classifiers: ROCKET models hide theirs behind 0/1 output."""
    parts = [part for part in getattr(model, "__dict__", {}).values() if hasattr(part, "fit")]
    for part in parts:
        if hasattr(part, "decision_function"):
            yield part.decision_function
            for other in parts:
                if other is not part and hasattr(other, "transform"):
                    yield partial(_transform_then_score, other, part)
        elif depth > 1:
            yield from _inner_candidates(part, depth - 1)


def _transform_then_score(transformer: Any, scorer: Any, rows: Any) -> Any:
    return scorer.decision_function(transformer.transform(rows))
