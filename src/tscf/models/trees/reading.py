"""A fitted model as additive trees or a linear function of the flat series, checked against it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.batching import call_in_chunks
from tscf.models.model import Classifier
from tscf.models.scores import ScoreSource
from tscf.models.trees.forest import LEAF, Forest, forest_scores
from tscf.models.trees.preprocessing import Preprocessing, unwrap
from tscf.models.trees.readers import read_estimator
from tscf.models.trees.readers.parsed import ParsedModel, unsupported
from tscf.models.trees.thresholds import linear_cut, tree_cut

# Relative to the scores' size. A linear step's slope is only measured this well.
SCORE_TOLERANCE = 1e-6
FLOAT32_ERROR = 1e-7


@dataclass(frozen=True)
class ScoreModel:
    """Class scores whose highest is the model's label.

    Attributes
    ----------
    forest : Forest
        The trees, if any, and the constant.
    coefficients : ndarray of shape (classes, P), or None
        The weights of a linear model.
    float32_cut : ndarray
        The forest's cuts for a series that is held in float32.
    float32_error : ndarray of shape (P,)
        How far, for each unit of a point's size, float32 arithmetic may move a linear lead.
    rounding : float
        A lead that the model's own arithmetic cannot lose.
    is_probability : bool
        Whether the scores are the model's probabilities.
    wins_ties : int or None
        The class that a decision threshold on those probabilities gives at exactly its value.
    """

    forest: Forest
    coefficients: Floats | None
    float32_cut: Floats
    float32_error: Floats
    rounding: float
    is_probability: bool
    wins_ties: int | None = None

    def scores(self, batch: Floats) -> Floats:
        """Return the ``(n, classes)`` scores of a batch."""
        return call_in_chunks(self._scores, batch.reshape(len(batch), -1))

    def clear_winners(self, batch: Floats) -> Any:
        """Return each series' class number, or -1 where the scores all but tie."""
        scores = self.scores(batch)
        ranked = np.sort(scores, axis=1)
        return np.where(ranked[:, -1] - ranked[:, -2] > self.rounding, scores.argmax(axis=1), -1)

    def shifted(self, shift: Floats) -> "ScoreModel":
        """Return the model with a constant added to its scores."""
        return replace(self, forest=self.forest._replace(bias=self.forest.bias + shift))

    def _scores(self, flat: Floats) -> Floats:
        scores = forest_scores(self.forest, np.array(flat, order="C"))
        return scores if self.coefficients is None else scores + flat @ self.coefficients.T


def read_model(classifier: Classifier, reference: Floats) -> ScoreModel:
    """Read the classifier's model, and refuse it unless what was read behaves as it does."""
    estimator, steps, thresholded = unwrap(classifier.model)
    parts = read_estimator(estimator)
    preprocessing = Preprocessing(steps, classifier.layout, reference.reshape(len(reference), -1))
    probes = classifier.probes.reshape(len(classifier.probes), -1)
    n_classes = len(classifier.classes)
    coefficients, rounding = parts.coefficients, parts.rounding
    float32_error = np.zeros(probes.shape[1])
    if coefficients is not None:
        coefficients = preprocessing.pull_back_weights(coefficients)
        rounding = 1e-12 * float((np.abs(probes) @ np.abs(coefficients).T).max()) + 1e-14
        if steps or estimator.coef_.dtype == np.float32:
            float32_error += FLOAT32_ERROR * np.ptp(coefficients, axis=0)
    forest, float32_cut = _join_trees(parts, preprocessing, n_classes)
    model = ScoreModel(
        forest, coefficients, float32_cut, float32_error, rounding, parts.is_probability
    )

    own = call_in_chunks(lambda rows: parts.own_scores(preprocessing.estimator_input(rows)), probes)
    own = ScoreSource(parts.own_scores, parts.is_probability).columns(own)
    missing = own - model.scores(probes)
    missing -= missing[:, :1]
    constant = np.median(missing, axis=0)
    error = float(np.abs(missing - constant).max())
    if not error <= 10 * rounding + SCORE_TOLERANCE * np.abs(own).max():
        raise unsupported(estimator, f"its scores differ from those of its parts, by {error:.2g}")
    model = replace(model.shifted(constant), rounding=max(rounding, 4 * error))
    if thresholded is not None:
        leads = np.diff(model.scores(probes))[:, 0]
        if coefficients is not None:
            cut, wins_ties = linear_cut(classifier, leads, coefficients[1] - coefficients[0]), None
        else:
            inputs = preprocessing.estimator_input(probes)
            cut, wins_ties = tree_cut(thresholded, estimator, inputs, leads, model.is_probability)
        model = replace(
            model.shifted(np.array([0.0, -cut])), is_probability=False, wins_ties=wins_ties
        )

    for series, predicted in (
        (reference, classifier.reference_classes),
        (classifier.probes, classifier.predict(classifier.probes)),
    ):
        winners = model.clear_winners(series)
        if ((winners != predicted) & (winners >= 0)).any():
            raise unsupported(classifier.model, "its predict does not follow its highest score")
    return model


def _join_trees(
    parts: ParsedModel, preprocessing: Preprocessing, n_classes: int
) -> tuple[Forest, Floats]:
    """Return all trees as one forest over the points, and its cuts for float32 input."""
    sizes = np.array([len(tree.value) for tree in parts.trees], dtype=np.int64)
    roots = np.cumsum(sizes) - sizes
    feature, threshold, left, right = (
        np.concatenate([np.zeros(0), *(np.asarray(tree[field]) for tree in parts.trees)])
        for field in range(4)
    )
    value = np.concatenate([np.zeros((0, n_classes)), *(tree.value for tree in parts.trees)])
    children = np.column_stack([left, right]).astype(np.int64) + np.repeat(roots, sizes)[:, None]
    point, cut, float32_cut = np.full(len(left), LEAF), np.zeros(len(left)), np.zeros(len(left))
    splits = np.flatnonzero(left >= 0)
    if len(splits):
        cuts = _before_float32(threshold[splits]) if parts.casts_to_float32 else threshold[splits]
        tests = feature[splits].astype(np.int64), cuts
        point[splits], cut[splits], swapped = preprocessing.pull_back_splits(*tests, np.float64)
        float32_cut[splits] = preprocessing.pull_back_splits(*tests, np.float32)[1]
        children[splits[swapped]] = children[splits[swapped], ::-1]
    return Forest(roots, point, cut, children, value, np.zeros(n_classes)), float32_cut


def _before_float32(threshold: Floats) -> Floats:
    """Return the largest float64 that is still at most `threshold` once rounded to float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = threshold.astype(np.float32)
        below = np.where(below > threshold, np.nextafter(below, np.float32(-np.inf)), below)
        halfway = (below.astype(float) + np.nextafter(below, np.float32(np.inf))) / 2
        return np.where(
            halfway.astype(np.float32) > threshold, np.nextafter(halfway, -np.inf), halfway
        )
