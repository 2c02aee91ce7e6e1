"""A fitted model as additive trees or a linear function of the flat series, checked against it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.models.batching import call_in_chunks
from tscf.models.predictor import Predictor
from tscf.models.scores import ScoreSource
from tscf.models.trees.forest import LEAF, Forest, forest_scores
from tscf.models.trees.preprocessing import Preprocessing, unwrap
from tscf.models.trees.readers import read_estimator
from tscf.models.trees.readers.parsed import ParsedModel, unsupported
from tscf.models.trees.thresholds import linear_boundary, tree_boundary

# Relative to the scores' size. A linear step's slope is only measured this well.
SCORE_TOLERANCE = 1e-6
# The relative error of a dot product, in each precision.
FLOAT64_ERROR = 1e-13
FLOAT32_ERROR = 1e-7
# Class shares that are multiples of one over this add up without rounding, in any order.
EXACT_SHARES = 1024


@dataclass(frozen=True)
class ScoreModel:
    """Class scores whose highest is the model's label.

    A *margin* is one class's score less another's.

    Attributes
    ----------
    forest : Forest
        The trees, if any, and the constant.
    coefficients : ndarray of shape (classes, P), or None
        The weights of a linear model.
    float32_threshold : ndarray of shape (nodes,)
        The forest's thresholds for a series that is held in float32.
    rounding : float
        How far the model's own arithmetic may move a margin; see `error`.
    point_error, float32_error : ndarray of shape (P,)
        What each unit of a point's size adds to that in a linear model, and then in float32.
    is_probability : bool
        Whether the scores are the model's probabilities.
    exact : ndarray of shape (nodes,)
        The leaves that the model adds without rounding.
    tie_order : tuple of int
        The classes. A tie that only exact leaves add up to goes to the earliest.
    """

    forest: Forest
    coefficients: Floats | None
    float32_threshold: Floats
    rounding: float
    point_error: Floats
    float32_error: Floats
    is_probability: bool
    exact: Bools
    tie_order: tuple[int, ...]

    def scores(self, batch: Floats) -> Floats:
        """Return the ``(n, classes)`` scores of a batch."""
        return call_in_chunks(self._scores, batch.reshape(len(batch), -1))

    def error(self, batch: Floats) -> Floats:
        """Return, for each series, the margin within which only the model knows its label."""
        return self.rounding + np.abs(batch.reshape(len(batch), -1)) @ self.point_error

    def clear_winners(self, batch: Floats) -> Any:
        """Return each series' class number, or -1 where the scores all but tie."""
        scores = self.scores(batch)
        ranked = np.sort(scores, axis=1)
        is_clear = ranked[:, -1] - ranked[:, -2] > self.error(batch)
        return np.where(is_clear, scores.argmax(axis=1), -1)

    def shifted(self, shift: Floats) -> "ScoreModel":
        """Return the model with a constant added to its scores."""
        return replace(self, forest=self.forest._replace(bias=self.forest.bias + shift))

    def _scores(self, flat: Floats) -> Floats:
        scores = forest_scores(self.forest, np.array(flat, order="C"))
        return scores if self.coefficients is None else scores + flat @ self.coefficients.T


def read_model(classifier: Predictor, reference: Floats) -> ScoreModel:
    """Read the classifier's model, and refuse it unless what was read behaves as it does."""
    estimator, steps, thresholded = unwrap(classifier.model)
    parts = read_estimator(estimator)
    preprocessing = Preprocessing(steps, classifier.layout, reference.reshape(len(reference), -1))
    probes = classifier.probes.reshape(len(classifier.probes), -1)
    n_classes, no_error = len(classifier.classes), np.zeros(probes.shape[1])
    forest, float32_threshold = _join_trees(parts, preprocessing, n_classes)
    n_shares = EXACT_SHARES * len(parts.trees) * parts.is_probability
    shares = forest.value * n_shares
    exact: Any = (np.abs(shares - shares.round()) < 1e-9).all(axis=1) & parts.is_probability
    exact |= n_shares == EXACT_SHARES and thresholded is None  # One tree adds nothing up.
    coefficients, float32_error = parts.coefficients, no_error
    if coefficients is not None:
        coefficients = preprocessing.pull_back_weights(coefficients)
        if steps or estimator.coef_.dtype == np.float32:
            float32_error = FLOAT32_ERROR * np.ptp(coefficients, axis=0)
    model = ScoreModel(
        forest=forest,
        coefficients=coefficients,
        float32_threshold=float32_threshold,
        rounding=parts.rounding,
        point_error=no_error,
        float32_error=float32_error,
        is_probability=parts.is_probability,
        exact=exact,
        tie_order=tuple(range(n_classes)),
    )
    own = call_in_chunks(lambda rows: parts.own_scores(preprocessing.estimator_input(rows)), probes)
    own = ScoreSource(parts.own_scores, parts.is_probability).columns(own)
    model = _match_scores(model, own, probes, estimator)

    if thresholded is not None:
        margins = np.diff(model.scores(probes))[:, 0]
        if coefficients is not None:
            first, boundary = 1, linear_boundary(classifier, margins, np.diff(coefficients.T)[:, 0])
        else:
            inputs = preprocessing.estimator_input(probes)
            boundary, first = tree_boundary(thresholded, estimator, inputs, margins, n_shares)
        model = model.shifted(np.array([0.0, -boundary]))
        model = replace(model, is_probability=False, tie_order=(first, 1 - first))

    for series, predicted in (
        (reference, classifier.reference_classes),
        (classifier.probes, classifier.predict(classifier.probes)),
    ):
        winners = model.clear_winners(series)
        if ((winners != predicted) & (winners >= 0)).any():
            raise unsupported(classifier.model, "its predict does not follow its highest score")
        model = _check_tie_order(model, series[winners < 0], predicted[winners < 0])
    return model


def _match_scores(model: ScoreModel, own: Floats, probes: Floats, estimator: Any) -> ScoreModel:
    """Measure the constant and the rounding that `own`, the library's scores, have in addition.

    Each probe is judged by its own size, so that an outlier loosens no tolerance for the others.
    """
    missing = own - model.scores(probes)
    missing -= missing[:, :1]
    constant = np.median(missing, axis=0)
    errors = np.abs(missing - constant).max(axis=1)
    typical = float(np.median(np.abs(own).max(axis=1)))
    if model.coefficients is None:
        sizes, rounding = np.abs(own).max(axis=1) + typical, max(model.rounding, 4 * errors.max())
    else:
        weights, offset = np.abs(model.coefficients).max(axis=0), np.abs(constant).max() + typical
        sizes = np.abs(probes) @ weights + offset + np.finfo(float).tiny
        share = max(FLOAT64_ERROR, 4 * (errors / sizes).max())
        model, rounding = replace(model, point_error=share * weights, rounding=0.0), share * offset
    if not (errors <= 10 * model.rounding + SCORE_TOLERANCE * sizes).all():
        why = f"its scores differ from those of its parts, by {errors.max():.2g}"
        raise unsupported(estimator, why)
    return replace(model.shifted(constant), rounding=float(rounding))


def _check_tie_order(model: ScoreModel, tied: Floats, predicted: Ints) -> ScoreModel:
    """Call no leaf exact if the model breaks a tie of exact leaves against `tie_order`."""
    if not len(tied):
        return model
    counter = model.forest._replace(value=(~model.exact[:, None]).astype(float), bias=np.zeros(1))
    is_exact = forest_scores(counter, tied.reshape(len(tied), -1))[:, 0] == 0
    order, scores = np.array(model.tie_order), model.scores(tied)
    is_top = scores[:, order] >= scores.max(axis=1, keepdims=True) - model.rounding
    follows = (order[is_top.argmax(axis=1)] == predicted)[is_exact].all()
    return replace(model, exact=model.exact & follows)


def _join_trees(
    parts: ParsedModel, preprocessing: Preprocessing, n_classes: int
) -> tuple[Forest, Floats]:
    """Return all trees as one forest over the points, and its thresholds for float32 input."""
    sizes = np.array([len(tree.value) for tree in parts.trees], dtype=np.int64)
    roots = np.cumsum(sizes) - sizes
    feature, threshold, left, right = (
        np.concatenate([np.zeros(0), *(np.asarray(tree[field]) for tree in parts.trees)])
        for field in range(4)
    )
    value = np.concatenate([np.zeros((0, n_classes)), *(tree.value for tree in parts.trees)])
    children = np.column_stack([left, right]).astype(np.int64) + np.repeat(roots, sizes)[:, None]
    point, (cut, float32_threshold) = np.full(len(left), LEAF), np.zeros((2, len(left)))
    splits = np.flatnonzero(left >= 0)
    if len(splits):
        cuts = before_float32(threshold[splits]) if parts.casts_to_float32 else threshold[splits]
        tests = feature[splits].astype(np.int64), cuts
        point[splits], cut[splits], swapped = preprocessing.pull_back_splits(*tests, np.float64)
        float32_threshold[splits] = preprocessing.pull_back_splits(*tests, np.float32)[1]
        children[splits[swapped]] = children[splits[swapped], ::-1]
    return Forest(roots, point, cut, children, value, np.zeros(n_classes)), float32_threshold


def before_float32(threshold: Floats) -> Floats:
    """Return the largest float64 that is still at most `threshold` once rounded to float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = threshold.astype(np.float32)
        below = np.where(below > threshold, np.nextafter(below, np.float32(-np.inf)), below)
        halfway = (below.astype(float) + np.nextafter(below, np.float32(np.inf))) / 2
        return np.where(
            halfway.astype(np.float32) > threshold, np.nextafter(halfway, -np.inf), halfway
        )
