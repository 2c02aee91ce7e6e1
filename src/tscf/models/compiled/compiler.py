"""Compile a fitted model: write it as additive trees or a linear function of the flat series.

The wrappers come off first. A reader then gives the bare estimator's trees or weights, which are
pulled back through the preprocessing onto the series' own points, and matched to the estimator's
own scores. Last, the whole copy is checked against `predict`. Every class, objective and step on
the way must be listed by its reader, and anything else is refused by name.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.compiled.booster_readers import BOOSTER_READERS
from tscf.models.compiled.ensembles import ENSEMBLES, Member
from tscf.models.compiled.nodes import LEAF, Forest
from tscf.models.compiled.parsed import ParsedModel
from tscf.models.compiled.preprocessing import Preprocessing, before_float32
from tscf.models.compiled.refusal import UnsupportedModelError, kind_of, unsupported
from tscf.models.compiled.score_model import (
    EXACT_SHARES,
    FLOAT64_ERROR,
    LogModel,
    MedianModel,
    ScoreModel,
)
from tscf.models.compiled.sklearn_readers import SKLEARN_READERS, behind_projection
from tscf.models.compiled.steps import PROJECTIONS
from tscf.models.compiled.wrappers import Unwrapped, move_boundary, unwrap
from tscf.models.predictor import Predictor

# To add a family of models, write a reader for it and list it here.
READERS = SKLEARN_READERS | BOOSTER_READERS
# Relative to the scores' size. A linear step's slope is only measured this well.
SCORE_TOLERANCE = 1e-6
# The relative error of a dot product in float32.
FLOAT32_ERROR = 1e-7
# The error of a class margin. In float32 it covers 100 trees, and grows with their root.
MARGIN_ERROR, FLOAT32_MARGIN_ERROR = 1e-9, 1e-5
# A leaf this many times a whole typical sum is an outlier. More would loosen every series' error,
# and less would have more models measure it series by series, in a second pass over the trees.
OUTLIER = 10


def read_model(predictor: Predictor, reference: Floats) -> ScoreModel:
    """Return the compiled copy of a model.

    Parameters
    ----------
    predictor : Predictor
        The model, with what it predicts for the reference data.
    reference : ndarray of shape (n, C, T)
        The series behind `predictor.reference_output`.

    Raises
    ------
    UnsupportedModelError
        If a part of the model is not listed, or the copy does not predict as the model does.
    """
    try:
        # Probes lie far from the data, and have gaps, which libraries warn about.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return _Reader(predictor, reference).read()
    except UnsupportedModelError:
        raise
    except Exception as error:  # Another release of a library may keep its parts elsewhere.
        raise unsupported(predictor.model, f"reading it raised {error!r}") from error


class _Reader:
    """The reading of one model, which measures each chain of steps before its members once."""

    def __init__(self, predictor: Predictor, reference: Floats) -> None:
        self._predictor, self._reference = predictor, reference
        self._has_classes = predictor.kind != "values"
        self._chains: dict[tuple[int, ...], Preprocessing] = {}

    def read(self) -> ScoreModel:
        """Return the copy of the whole model, once it has been checked against `predict`."""
        predictor = self._predictor
        parts = unwrap(predictor.model)
        _, model, steps = self._read_parts(parts)
        width = len(predictor.classes) or predictor.reference_output.shape[1]
        if len(model.forest.bias) != width:
            why = f"it has {len(model.forest.bias)} scores for {width} classes or outputs"
            raise unsupported(predictor.model, why)
        if parts.thresholded is not None or parts.calibrated is not None:
            model = move_boundary(model, parts, predictor, steps)
        elif model.is_probability and len(model.forest.roots) == 1:
            model = replace(model, exact=np.ones_like(model.exact))  # One tree adds nothing up.
        if model.gap_rule is None and np.isnan(self._reference).any():
            raise UnsupportedModelError(model.gap_refusal)
        for series, output in (
            (self._reference, predictor.reference_output),
            (predictor.probes, predictor.probe_output),
        ):
            found = predictor.class_numbers(output) if self._has_classes else output
            if not model.agrees(series, found):
                raise unsupported(predictor.model, "its predict does not follow its parts")
        return model

    def _read_parts(self, parts: Unwrapped) -> Member:
        """Read a bare estimator, or an ensemble of them, through the steps before it."""
        estimator = parts.estimator
        if (kind := kind_of(estimator, [*READERS, *ENSEMBLES])) is None:
            why = "it is not among the tree ensembles and linear models that it knows"
            raise unsupported(estimator, why)
        steps = before = self._chain(parts.steps)
        if kind in ENSEMBLES:
            model = ENSEMBLES[kind](estimator, lambda member: self._read_member(member, parts))
            return Member(estimator, model, steps)
        parsed = READERS[kind](estimator)
        self._check_link(estimator, parsed)
        if not parsed.trees and parts.steps and kind_of(parts.steps[-1], PROJECTIONS):
            parsed = behind_projection(parsed, parts.steps[-1])
            before = self._chain(parts.steps[:-1])
        return Member(estimator, _compile(estimator, parsed, before, self._has_classes), steps)

    def _read_member(self, member: Any, ensemble: Unwrapped) -> Member:
        """Read a member of an ensemble, which compares or adds up its members' own scores."""
        parts = unwrap(member, ensemble.steps)
        found = self._read_parts(parts)
        if parts.calibrated is not None or found.model.is_boundary_only:
            raise unsupported(ensemble.estimator, "its members are calibrated, or average curves")
        return found

    def _chain(self, steps: tuple[Any, ...]) -> Preprocessing:
        """Return the measured map of a chain of steps."""
        key = tuple(map(id, steps))
        if key not in self._chains:
            probes, series = self._predictor.probes, self._reference
            span = np.nan_to_num(np.fmax.reduce(series) - np.fmin.reduce(series)).ravel()
            flat = probes.reshape(len(probes), -1)
            self._chains[key] = Preprocessing(steps, self._predictor.layout, flat, span)
        return self._chains[key]

    def _check_link(self, estimator: Any, parsed: ParsedModel) -> None:
        """Refuse a regressor or native booster whose output is taken for what it is not."""
        kind, width = self._predictor.kind, self._predictor.reference_output.shape[1]
        fitting = {
            "values": ("identity", "log"),
            "logits": ("identity",) if width == 1 else ("identity", "logit"),
            "probabilities": ("logit",) if width == 1 else ("identity", "logit"),
            "labels": (None, "logit"),
        }
        if parsed.link not in fitting[kind]:
            raise unsupported(estimator, f"its objective does not give {kind} that follow a sum")


def _compile(
    estimator: Any, parsed: ParsedModel, preprocessing: Preprocessing, has_classes: bool
) -> ScoreModel:
    """Return an estimator's scores, with its rule for gaps if that can be read too."""
    probes = preprocessing.probes
    try:
        # This comes first, since it tells which point each of an imputer's indicators follows.
        fills, refusal = preprocessing.fills, None
    except Exception as error:  # Each library refuses NaN in its own way.
        fills, refusal = None, error
    model = _pull_back(parsed, preprocessing, fills, has_classes)
    if refusal is None:
        try:
            with_gaps = model
            if model.coefficients is not None:
                rule = preprocessing.pull_back_gaps(
                    _weights(parsed, has_classes), model.coefficients
                )
                with_gaps = replace(model, gap_rule=rule)
            rows = np.concatenate([probes, preprocessing.gapped])
            return _match(with_gaps, estimator, parsed, preprocessing, rows)
        except Exception as error:  # Any other cause comes up again without the gaps.
            refusal = error
    if not isinstance(refusal, UnsupportedModelError):
        refusal = unsupported(estimator, f"it takes no gaps ({str(refusal)[:60]!r})")
    model = replace(model, gap_rule=None, gap_refusal=str(refusal))
    return _match(model, estimator, parsed, preprocessing, probes)


def _pull_back(
    parsed: ParsedModel, preprocessing: Preprocessing, fills: Floats | None, has_classes: bool
) -> ScoreModel:
    """Return the scores as a function of the points, without their constant."""
    trees, coefficients = parsed.trees, parsed.coefficients
    sizes = np.array([len(tree.value) for tree in trees], dtype=np.int64)
    roots = np.cumsum(sizes) - sizes
    feature, threshold, left, right, gap_goes_left = (
        np.concatenate([np.zeros(0, int), *(tree[field] for tree in trees)]) for field in range(5)
    )
    no_error = float32_error = np.zeros(preprocessing.probes.shape[1])
    if coefficients is None:
        value = _columns(np.concatenate([tree.value for tree in trees]), has_classes)
    else:
        is_narrow = parsed.casts_to_float32 or bool(preprocessing.steps)
        coefficients = preprocessing.pull_back_weights(_weights(parsed, has_classes))
        largest = np.ptp(coefficients, axis=0) if has_classes else np.abs(coefficients).max(axis=0)
        value, float32_error = np.zeros((0, len(coefficients))), FLOAT32_ERROR * is_narrow * largest

    children = np.column_stack([left, right]).astype(np.int64) + np.repeat(roots, sizes)[:, None]
    features, (thresholds, float32_threshold) = np.full(len(left), LEAF), np.zeros((2, len(left)))
    splits, gap_rule = np.flatnonzero(left >= 0), np.zeros(len(left), bool)
    if len(splits):
        tested, values = feature[splits].astype(np.int64), threshold[splits].astype(float)
        values = before_float32(values) if parsed.casts_to_float32 else values
        features[splits], thresholds[splits], swapped = preprocessing.pull_back_splits(
            tested, values, float
        )
        float32_threshold[splits] = preprocessing.pull_back_splits(tested, values, np.float32)[1]
        children[splits[swapped]] = children[splits[swapped], ::-1]
        if fills is not None:
            filled = fills[tested]
            goes_right = np.where(np.isnan(filled), gap_goes_left[splits] == 0, filled > values)
            gap_rule[splits] = goes_right != swapped

    exact: Any = np.full(len(value), parsed.is_probability)
    if parsed.is_probability:
        shares = value * (EXACT_SHARES * len(trees))
        exact = (np.abs(shares - shares.round()) < 1e-9).all(axis=1)
    return ScoreModel(
        forest=Forest(roots, features, thresholds, children, value, np.zeros(value.shape[1])),
        coefficients=coefficients,
        float32_threshold=float32_threshold,
        rounding=0.0,
        point_error=no_error,
        float32_error=float32_error,
        is_probability=parsed.is_probability,
        exact=exact,
        tie_order=tuple(range(value.shape[1])) if has_classes else (),
        gap_rule=gap_rule,
    )


def _weights(parsed: ParsedModel, has_classes: bool) -> Floats:
    """Return a linear estimator's weights, with a row for each class or output."""
    return _columns(np.asarray(parsed.coefficients, float).T, has_classes).T


def _columns(table: Floats, has_classes: bool) -> Floats:
    """Give the first of two classes, which has no score of its own, a score of zero."""
    return np.hstack([np.zeros_like(table), table]) if has_classes and table.shape[1] < 2 else table


def _match(
    model: ScoreModel, estimator: Any, parsed: ParsedModel, steps: Preprocessing, probes: Floats
) -> ScoreModel:
    """Measure the constant and the rounding that the library's own scores have in addition.

    Each probe is judged by its own size, so that an outlier loosens no tolerance for the others.
    """
    has_classes = bool(model.tie_order)
    own = _columns(steps.call(parsed.own_scores, probes), has_classes)
    if parsed.median_weights is not None:
        model = MedianModel(**vars(model), weights=parsed.median_weights)
    missing = own - model.scores(probes)
    missing -= missing[:, :1] * has_classes
    constant = np.median(missing[: len(steps.probes)], axis=0)
    errors = np.abs(missing - constant).max(axis=1)
    sizes = np.abs(own).max(axis=1)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else np.finfo(float).tiny
    # An output's relative error is an absolute one in its logarithm.
    offset = np.abs(constant).max() + typical + (parsed.link == "log")
    n_terms = len(parsed.trees) / parsed.trees[0].value.shape[1] if parsed.trees else 0
    if model.coefficients is not None:
        weights = np.abs(model.coefficients).max(axis=0)
        offset += 0 if model.gap_rule is None else np.abs(model.gap_rule).sum(axis=1).max()
        sizes = np.nan_to_num(np.abs(probes)) @ weights + offset
        share, allowed = max(FLOAT64_ERROR, 4 * (errors / sizes).max()), SCORE_TOLERANCE * sizes
        model = replace(model, point_error=share * weights, rounding=float(share * offset))
    elif has_classes:
        least = MARGIN_ERROR
        if parsed.adds_in_float32:
            least = FLOAT32_MARGIN_ERROR * max(1.0, n_terms / 100) ** 0.5
        allowed = 10 * least + SCORE_TOLERANCE * (sizes + typical)
        model = replace(model, rounding=float(max(least, 4 * errors.max())))
    elif parsed.median_weights is not None:
        allowed = np.zeros(len(probes))
    else:
        # Each addition rounds a partial sum, which is at most the sum of the leaves' sizes.
        unit = 2.0**-24 * (n_terms + 2) if parsed.adds_in_float32 else FLOAT64_ERROR
        model, sizes = _bound_sum(model, probes, errors, offset, unit)
        allowed = max(unit, SCORE_TOLERANCE) * sizes
    if not (errors <= allowed).all():
        where = "" if (errors > allowed)[: len(steps.probes)].any() else " at gaps"
        why = f"its scores{where} differ from those of its parts, by {errors.max():.2g}"
        raise unsupported(estimator, why)
    model = model.shifted(constant)
    return LogModel(**vars(model)) if parsed.link == "log" and not has_classes else model


def _bound_sum(
    model: ScoreModel, probes: Floats, errors: Floats, offset: float, unit: float
) -> tuple[ScoreModel, Floats]:
    """Return a regressor's trees with a bound on their rounding, and each probe's size."""
    forest = model.forest
    leaves = np.abs(forest.value) * (forest.feature == LEAF)[:, None]
    sizes = model.leaf_sums(probes, forest._replace(value=leaves)).max(axis=1) + offset
    share = max(unit, 4 * (errors / sizes).max())
    largest, cap = np.maximum.reduceat(leaves, forest.roots), OUTLIER * np.median(sizes)
    rounding = share * (np.minimum(largest, cap).sum(axis=0).max() + offset)
    leaf_error = share * (largest.max() > cap)
    return replace(model, rounding=float(rounding), leaf_error=float(leaf_error)), sizes
