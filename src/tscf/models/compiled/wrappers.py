"""Take the wrappers off a model."""

from typing import Any, NamedTuple

from tscf.models.compiled.readers.parsed import lineage, unsupported


class Unwrapped(NamedTuple):
    """A bare estimator, the steps before it, and the wrappers that move its boundary, if any."""

    estimator: Any
    steps: tuple[Any, ...]
    thresholded: Any
    calibrated: Any


def unwrap(model: Any, steps: tuple[Any, ...] = ()) -> Unwrapped:
    """Look through pipelines, fitted searches, decision thresholds and calibration."""
    thresholded = calibrated = None
    while True:
        kinds = lineage(model)
        if "sklearn.Pipeline" in kinds:
            steps += tuple(step for _, step in model.steps[:-1] if hasattr(step, "transform"))
            model = model.steps[-1][1]
        elif "sklearn.BaseThresholdClassifier" in kinds:
            # Another wrapper around this one sees only its scores, which it leaves as they are.
            thresholded = model if thresholded is calibrated is None else thresholded
            model = getattr(model, "estimator_", model.estimator)
        elif "sklearn.CalibratedClassifierCV" in kinds and calibrated is None:
            calibrated, model = model, _calibrated_estimator(model)
        elif "sklearn.FrozenEstimator" in kinds:
            model = model.estimator
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        else:
            return Unwrapped(model, steps, thresholded, calibrated)


def _calibrated_estimator(model: Any) -> Any:
    if len(model.classes_) > 2:
        raise unsupported(model, "it calibrates more than two classes, each along its own curve")
    if model.method not in ("sigmoid", "isotonic"):
        raise unsupported(model, f"its method is {model.method!r}, not 'sigmoid' or 'isotonic'")
    if (count := len(model.calibrated_classifiers_)) > 1:
        why = f"it averages the curves of {count} models, where ensemble=False would fit one"
        raise unsupported(model, why)
    return model.calibrated_classifiers_[0].estimator
