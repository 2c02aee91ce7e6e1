"""Find the lead at which a decision threshold, as in FixedThresholdClassifier, changes label.

A lead is the second class's score less the first's.
"""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.model import Classifier
from tscf.models.trees.readers.parsed import unsupported


def linear_cut(classifier: Classifier, leads: Floats, slope: Floats) -> float:
    """Bisect along a linear model's slope, whatever curve turns its lead into a probability."""
    start, span = classifier.probes[0], 1e3 * (np.abs(leads).max() + 1)
    step = (slope / (slope @ slope or 1.0)).reshape(start.shape)
    low, high = -span, span
    for _ in range(64):
        middle = (low + high) / 2
        is_second = classifier.predict((start + (middle - leads[0]) * step)[None])[0] == 1
        low, high = (low, middle) if is_second else (middle, high)
    return high


def tree_cut(
    wrapper: Any, estimator: Any, inputs: Any, leads: Floats, is_probability: bool
) -> tuple[float, int | None]:
    """Return the cut for an ensemble with `leads` at `inputs`, and the class that wins at it.

    Only averaged trees land exactly on a threshold, so only they name that class.
    """
    threshold: Any = getattr(wrapper, "best_threshold_", getattr(wrapper, "threshold", "auto"))
    scorer = getattr(wrapper, "_curve_scorer", None)
    label = getattr(wrapper, "pos_label", None) if scorer is None else scorer._get_pos_label()
    positive = int(label != wrapper.classes_[0])
    sign = 2 * positive - 1
    if is_probability:
        return 0.0 if threshold == "auto" else sign * (2 * threshold - 1), positive
    if threshold == "auto" or wrapper.response_method == "decision_function":
        return 0.0 if threshold == "auto" else sign * threshold, None
    # A booster's probability is a logistic curve in its lead; measure how steep.
    row = np.abs(np.abs(leads) - 1).argmin()
    shares = np.array([threshold, estimator.predict_proba(inputs)[row, 1]], dtype=float)
    with np.errstate(all="ignore"):
        wanted, measured = np.log(shares / (1 - shares))
        cut = sign * leads[row] * wanted / measured
    if not np.isfinite(cut):
        raise unsupported(wrapper, f"its threshold, {threshold}, matches no score")
    return cut, None
