"""Write one bare estimator in terms of the series' points, and match that to its own scores."""

from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.compiled.nodes import LEAF, Forest
from tscf.models.compiled.preprocessing import Preprocessing, before_float32
from tscf.models.compiled.readers.parsed import ParsedModel, UnsupportedModelError, unsupported
from tscf.models.compiled.score_model import FLOAT64_ERROR, LogModel, MedianModel, ScoreModel

# Relative to the scores' size. A linear step's slope is only measured this well.
SCORE_TOLERANCE = 1e-6
# The relative error of a dot product in float32.
FLOAT32_ERROR = 1e-7
# The error of a class margin. In float32 it covers 100 trees, and grows with their root.
MARGIN_ERROR, FLOAT32_MARGIN_ERROR = 1e-9, 1e-5
# Class shares that are multiples of one over this add up without rounding, in any order.
EXACT_SHARES = 1024
# A leaf this many times a whole typical sum is an outlier. More would loosen every series' error,
# and less would have more models measure it series by series, in a second pass over the trees.
OUTLIER = 10


def build_model(
    estimator: Any, parsed: ParsedModel, preprocessing: Preprocessing, has_classes: bool
) -> ScoreModel:
    """Return an estimator's scores, with its rule for gaps if that can be read too."""
    probes = preprocessing.probes
    if parsed.skips_sparse_zeros and hasattr(preprocessing.estimator_input(probes[:1]), "toarray"):
        raise unsupported(estimator, "it gets sparse input, whose zeros it treats as missing")
    try:
        # This comes first, since it tells which point each of an imputer's indicators follows.
        fills, refusal = preprocessing.fills, None
    except Exception as error:  # Each library refuses NaN in its own way.
        fills, refusal = None, error
    model = _pull_back(parsed, preprocessing, fills, has_classes)
    if refusal is None:
        try:
            with_gaps = _with_linear_gaps(model, parsed, preprocessing)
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


def _with_linear_gaps(
    model: ScoreModel, parsed: ParsedModel, preprocessing: Preprocessing
) -> ScoreModel:
    if model.coefficients is None:
        return model
    weights = _weights(parsed, bool(model.tie_order))
    return replace(model, gap_rule=preprocessing.pull_back_gaps(weights, model.coefficients))


def _weights(parsed: ParsedModel, has_classes: bool) -> Floats:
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
