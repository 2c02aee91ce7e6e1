"""Find the margin at which a decision threshold or a calibration curve changes the label.

A margin is the second class's score less the first's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.predictor import Predictor
from tscf.models.trees.estimators import EXACT_SHARES
from tscf.models.trees.preprocessing import Preprocessing
from tscf.models.trees.readers.parsed import unsupported
from tscf.models.trees.score_model import ScoreModel
from tscf.models.trees.wrappers import Unwrapped

# A boundary is looked for this many times farther out than any margin seen.
REACH = 1e3
# How closely probabilities must follow a logistic curve, in float32 too.
CURVE_TOLERANCE = 1e-5


def move_boundary(
    model: ScoreModel, parts: Unwrapped, predictor: Predictor, steps: Preprocessing
) -> ScoreModel:
    """Return two classes' scores with a margin of zero where the wrappers change the label."""
    margins = np.diff(model.scores(steps.probes))[:, 0]
    reach, error = REACH * (np.abs(margins).max() + 1), 0.0
    wrapper = parts.thresholded or parts.calibrated
    if model.coefficients is not None:
        # Along the slope, predict itself can be asked, whatever curve it applies.
        start, slope = predictor.probes[:1], np.diff(model.coefficients.T)[:, 0]
        step = (slope / (slope @ slope or 1.0)).reshape(start.shape)
        boundary, sign = _bisect(
            lambda margin: predictor.predict(start + (margin - margins[0]) * step)[0] == 1,
            (-reach, reach),
            wrapper,
        )
        takes_tie = True
    else:
        is_second, method = _rule(parts)
        is_share = method == "predict_proba"
        cut, sign = _bisect(is_second, (-1.0, 2.0) if is_share else (-reach, reach), wrapper)
        boundary, takes_tie = cut, True
        if model.is_probability:
            n_shares = EXACT_SHARES * len(model.forest.roots)
            count = round(cut * n_shares)
            boundary = 2 * cut - 1
            takes_tie = is_second(count / n_shares, (n_shares - count) / n_shares)
        elif is_share:
            steepness, precision = logistic_curve(parts.estimator, model, steps)
            if not 0 < cut < 1:
                raise unsupported(wrapper, f"its threshold, {cut:.3g}, matches no score")
            boundary = np.log(cut / (1 - cut)) / steepness
            error = precision / (cut * (1 - cut) * steepness)
    model = model.shifted(np.array([0.0, -boundary]))
    return replace(
        model if sign > 0 else _swapped(model),
        rounding=model.rounding + error,
        is_probability=False,
        tie_order=(1, 0) if takes_tie else (0, 1),
    )


def logistic_curve(estimator: Any, model: ScoreModel, steps: Preprocessing) -> tuple[float, float]:
    """Return how steeply a logistic probability rises with the margin, and its rounding."""
    margins = np.diff(model.scores(steps.probes))[:, 0]
    shares = steps.call(estimator.predict_proba, steps.probes)[:, -1]
    row = np.abs(np.log(np.abs(margins))).argmin()
    measured = np.log(shares[row] / (1 - shares[row])) / margins[row]
    for steepness in (measured.round(3), measured):  # It is 1 or 2 in most libraries.
        misses = np.abs(1 / (1 + np.exp(-steepness * margins)) - shares)
        if steepness > 0 and misses.max() < CURVE_TOLERANCE:
            dtype = np.float32 if (shares.astype(np.float32) == shares).all() else np.float64
            return float(steepness), 4 * max(float(np.finfo(dtype).eps), misses.max())
    raise unsupported(estimator, "its probabilities are no logistic curve of its scores")


def _rule(parts: Unwrapped) -> tuple[Callable[..., bool], str]:
    """Return whether a response for the second class gives that label, and the method behind it."""
    wrapper, estimator = parts.thresholded, parts.estimator
    has_shares, has_margins = (
        hasattr(estimator, m) for m in ("predict_proba", "decision_function")
    )
    if parts.calibrated is not None:
        curve = parts.calibrated.calibrated_classifiers_[0].calibrators[0]
        is_share, uses_shares = True, not has_margins
    else:
        is_share = uses_shares = has_shares and wrapper.response_method != "decision_function"
    if wrapper is not None:
        level: Any = getattr(wrapper, "best_threshold_", getattr(wrapper, "threshold", "auto"))
        level = 0.5 * is_share if level == "auto" else level
        scorer = getattr(wrapper, "_curve_scorer", None)
        label = getattr(wrapper, "pos_label", None) if scorer is None else scorer._get_pos_label()

    def is_second(response: float, for_first: float | None = None) -> bool:
        second = response if parts.calibrated is None else float(curve.predict([response])[0])
        # A forest counts the first class's votes itself, and 1 / 10 is more than 1 - 9 / 10.
        is_derived = for_first is None or parts.calibrated is not None
        first: Any = is_share - second if is_derived else for_first
        if wrapper is None:
            return second > first
        return bool(first < level if label == wrapper.classes_[0] else second >= level)

    return is_second, "predict_proba" if uses_shares else "decision_function"


def _bisect(
    is_second: Callable[[float], Any], ends: tuple[float, float], wrapper: Any
) -> tuple[float, int]:
    """Return where a monotone rule changes, and 1 if the second class lies above or else -1."""
    low, high = ends
    above = is_second(high)
    if is_second(low) == above:
        raise unsupported(wrapper, "it gives the same label whatever the score")
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (low, middle) if is_second(middle) == above else (middle, high)
    return high, 1 if above else -1


def _swapped(model: ScoreModel) -> ScoreModel:
    """Return the model with its margin negated, for a calibration curve that falls."""
    forest = model.forest._replace(value=-model.forest.value, bias=-model.forest.bias)
    if model.coefficients is None:
        return replace(model, forest=forest)
    gap_rule: Floats | None = None if model.gap_rule is None else -model.gap_rule
    return replace(model, forest=forest, coefficients=-model.coefficients, gap_rule=gap_rule)
