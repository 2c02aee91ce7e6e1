"""Find the graded scores behind a model's labels."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.models.outputs import are_log_probabilities, are_probabilities
from tscf.models.predictor import Predictor

# A declared score that agrees with `predict` less often than this does not describe the decision.
MIN_AGREEMENT = 0.9
# Where scores are no probabilities, the median reference series is given this one.
TYPICAL_CONFIDENCE = 0.9
# How deep inside an estimator, and at how many places, its last classifier is looked for.
MAX_NESTING, MAX_INNER = 7, 6
# A moved threshold is located by this many rounds of 16 series on a line across it.
N_BOUNDARY_ROUNDS = 4

log = logging.getLogger(__name__)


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
    boundary : tuple of float, or None
        Two classes' scores at a decision threshold that has been moved.
    """

    call: Callable[[Any], Any]
    is_probability: bool
    temperature: float = 1.0
    decides: bool = True
    boundary: tuple[float, float] | None = None

    def columns(self, output: Any) -> Floats:
        """Return raw output as ``(n, K)``; a single column is the second class's score."""
        scores = np.asarray(output, dtype=float).reshape(len(output), -1)
        if scores.shape[1] > 1:
            return scores
        rest = 1 - scores if self.is_probability else np.zeros_like(scores)
        return np.concatenate([rest, scores], axis=1)

    def probabilities(self, scores: Floats, temperature: float | None = None) -> Floats:
        """Return ``(n, K)`` scores as probabilities."""
        from scipy.special import softmax

        if self.is_probability:
            return scores
        return softmax(scores / (temperature or self.temperature), axis=1)


def describe_scores(call: Callable[[Any], Any], output: Any, is_probability: bool) -> ScoreSource:
    """Return the source for `call`, given what it returned for reference series."""
    source = ScoreSource(call, is_probability)
    scores = source.columns(output)
    if is_probability or are_log_probabilities(scores):
        return source
    ranked = np.sort(scores, axis=1)
    margin = float(np.median(ranked[:, -1] - ranked[:, -2]))
    odds = TYPICAL_CONFIDENCE / (1 - TYPICAL_CONFIDENCE) * (ranked.shape[1] - 1)
    return replace(source, temperature=margin / np.log(odds) if 0 < margin < np.inf else 1.0)


def find_source(predictor: Predictor) -> tuple[ScoreSource, Floats] | None:
    """Return an estimator's first graded score that follows `predict`, and it on the probes."""
    model = predictor.model
    for name, call in _candidates(predictor):
        try:
            with warnings.catch_warnings(action="ignore"):
                output = predictor.output(predictor.probes, call).astype(float)
        except Exception as error:  # Many estimators have a method that they cannot run.
            log.info("%s of %s is not used: %r", name, type(model).__name__, error)
            continue
        if not np.isfinite(output).all() or np.isin(output, (0, 1)).all():
            continue
        source = describe_scores(
            call, output, name == "predict_proba" and are_probabilities(output)
        )
        scores = source.columns(output)
        if scores.shape[1] != len(predictor.classes):
            continue
        predicted = predictor.class_numbers(predictor.probe_output)
        agrees = scores[np.arange(len(scores)), predicted] == scores.max(axis=1)
        has_threshold = hasattr(model, "best_threshold_") or hasattr(model, "threshold")
        if agrees.all() and not has_threshold:
            return source, scores
        if boundary := _moved_boundary(predictor, source, scores, predicted):
            return replace(source, decides=False, boundary=boundary), scores
        if agrees.mean() >= MIN_AGREEMENT or _is_ordered(scores, predicted):
            return replace(source, decides=False), scores
    return None


def label_probabilities(model: Any, rows: Any) -> Floats:
    """Return a multi-label estimator's probability for each label."""
    shares = model.predict_proba(rows)
    return np.column_stack([part[:, -1] for part in shares]) if isinstance(shares, list) else shares


def _is_ordered(scores: Floats, predicted: Ints) -> bool:
    """Tell whether some threshold on two classes' scores gives the predictions."""
    odds = scores[:, -1] - scores[:, 0]
    return scores.shape[1] == 2 and bool(
        odds[predicted == 0].max(initial=-np.inf) <= odds[predicted == 1].min(initial=np.inf)
    )


def _moved_boundary(
    predictor: Predictor, source: ScoreSource, scores: Floats, predicted: Ints
) -> tuple[float, float] | None:
    """Return the scores at which `predict` turns, by bisecting between two probes."""
    if not _is_ordered(scores, predicted) or len(np.unique(predicted)) != 2:
        return None
    ends = predictor.probes[[predicted.argmin(), predicted.argmax()]]
    for _ in range(N_BOUNDARY_ROUNDS):
        line = np.linspace(ends[0], ends[1], 18)
        first = np.append(predictor.predict(line[1:-1]), 1).argmax()
        ends = line[first : first + 2]
    scores = np.concatenate([scores, source.columns(predictor.output(ends, source.call))])
    predicted, odds = np.append(predicted, [0, 1]), scores[:, 1] - scores[:, 0]
    below = scores[np.where(predicted == 0, odds, -np.inf).argmax()]
    above = scores[np.where(predicted == 1, odds, np.inf).argmin()]
    first_score, second_score = (below + above) / 2
    return first_score, second_score


def _candidates(predictor: Predictor) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    model = predictor.model
    for name in ("predict_proba", "decision_function"):
        if hasattr(model, name):
            yield name, getattr(model, name)
    paths = list(_paths_to_scorers(model, MAX_NESTING))
    for path in paths if len(paths) <= MAX_INNER else ():
        inner = InnerScores(model, path)
        if inner.decides(predictor):
            yield "an inner decision_function", inner


@dataclass(frozen=True)
class InnerScores:
    """The scores of the classifier inside an estimator, which ROCKET models hide behind 0 and 1.

    The estimator's own `predict` runs on a copy in which that classifier reports its scores. So
    they are for the very features that decide the label, whatever steps come before.
    """

    model: Any
    path: tuple[Any, ...]

    def __call__(self, rows: Any) -> Any:
        reported = []

        def report(scorer: Any, features: Any) -> Any:
            reported.append(scorer.decision_function(features))
            return scorer.classes_[np.zeros(len(reported[-1]), int)]

        _with_predict(self.model, self.path, report).predict(rows)
        return np.concatenate(reported)

    def decides(self, predictor: Predictor) -> bool:
        """Tell whether the estimator returns whichever class this classifier is made to give."""
        numbers = np.arange(min(len(predictor.classes), predictor.batch_size or 4))
        probe = predictor.probes[[0] * len(numbers)]
        forced = _with_predict(self.model, self.path, lambda scorer, _: scorer.classes_[numbers])
        try:
            output = predictor.output(probe, forced.predict)
        except (ValueError, IndexError):  # It is one of several, with classes of its own.
            return False
        return np.array_equal(predictor.class_numbers(output), numbers)


def _paths_to_scorers(part: Any, depth: int) -> Iterator[tuple[Any, ...]]:
    """Yield the attributes and positions that lead to each fitted classifier with scores."""
    if isinstance(part, list | tuple):
        inside = dict(enumerate(part[: MAX_INNER + 1]))
    else:
        inside = getattr(part, "__dict__", {}) if hasattr(part, "predict") else {}
    for key, other in inside.items() if depth else ():
        if hasattr(other, "decision_function") and hasattr(other, "classes_"):
            yield (key,)
        else:
            yield from ((key, *rest) for rest in _paths_to_scorers(other, depth - 1))


def _with_predict(part: Any, path: tuple[Any, ...], predict: Callable[[Any, Any], Any]) -> Any:
    """Return a shallow copy of `part` in which the classifier at `path` predicts otherwise."""
    if isinstance(part, list | tuple):
        items = list(part)
        items[path[0]] = _with_predict(part[path[0]], path[1:], predict)
        return type(part)(items)
    twin = copy.copy(part)
    if path:
        vars(twin)[path[0]] = _with_predict(vars(part)[path[0]], path[1:], predict)
    else:
        vars(twin)["predict"] = lambda X, **_: predict(part, X)
    return twin
