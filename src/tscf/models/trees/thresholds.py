"""Find the margin at which a decision threshold, as in FixedThresholdClassifier, changes label.

A margin is the second class's score less the first's.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.predictor import Predictor
from tscf.models.trees.readers.parsed import unsupported


def linear_boundary(classifier: Predictor, margins: Floats, slope: Floats) -> float:
    """Bisect along a linear model's slope, whatever curve turns its margin into a probability."""
    start, span = classifier.probes[0], 1e3 * (np.abs(margins).max() + 1)
    step = (slope / (slope @ slope or 1.0)).reshape(start.shape)
    low, high = -span, span
    for _ in range(64):
        middle = (low + high) / 2
        is_second = classifier.predict((start + (middle - margins[0]) * step)[None])[0] == 1
        low, high = (low, middle) if is_second else (middle, high)
    return high


def tree_boundary(
    wrapper: Any, estimator: Any, inputs: Any, margins: Floats, n_shares: int
) -> tuple[float, int]:
    """Return the boundary for an ensemble with `margins` at `inputs`, and the class given on it.

    Averaged trees give exact probabilities in steps of ``1 / n_shares``; for others it is 0.
    """
    threshold: Any = getattr(wrapper, "best_threshold_", getattr(wrapper, "threshold", "auto"))
    scorer = getattr(wrapper, "_curve_scorer", None)
    label = getattr(wrapper, "pos_label", None) if scorer is None else scorer._get_pos_label()
    positive = int(label != wrapper.classes_[0])
    sign = 2 * positive - 1
    if n_shares:
        threshold = 0.5 if threshold == "auto" else threshold
        is_reached = round(threshold * n_shares) / n_shares >= threshold
        return sign * (2 * threshold - 1), positive if is_reached else 1 - positive
    if threshold == "auto" or wrapper.response_method == "decision_function":
        return 0.0 if threshold == "auto" else sign * threshold, positive
    # A booster's probability is a logistic curve in its margin; measure how steep.
    row = np.abs(np.abs(margins) - 1).argmin()
    shares = np.array([threshold, estimator.predict_proba(inputs)[row, 1]], dtype=float)
    with np.errstate(all="ignore"):
        wanted, measured = np.log(shares / (1 - shares))
        boundary = sign * margins[row] * wanted / measured
    if not np.isfinite(boundary):
        raise unsupported(wrapper, f"its threshold, {threshold}, matches no score")
    return boundary, positive
