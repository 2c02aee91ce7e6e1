"""What a model says about itself, read without importing its library."""

import json
import sys
from typing import Any

import numpy as np

from tscf.data.reference import Habits

REGRESSION_LOSSES = ("mse", "mae", "mean_", "huber", "log_cosh", "poisson")


def is_torch_module(model: Any) -> bool:
    """Tell a torch module from other models. A Keras model on torch is not one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module) and not is_keras(model)


def is_keras(model: Any) -> bool:
    """Tell a Keras model from other models."""
    return hasattr(model, "predict_on_batch")


def library(model: Any) -> str:
    """Return the package that defines a model; aeon or sktime for their subclasses too."""
    packages = [kind.__module__.split(".")[0] for kind in type(model).__mro__]
    return next((name for name in packages if name in ("aeon", "sktime")), packages[0])


def is_booster(model: Any) -> bool:
    """Tell XGBoost's and LightGBM's native boosters from their estimators."""
    return type(model).__name__ == "Booster" and library(model) in ("xgboost", "lightgbm")


def has_classes(model: Any) -> bool:
    """Tell whether a model lists classes, for one label or for several."""
    return len(getattr(model, "classes_", ())) > 0


def declared_classes(model: Any) -> list[Any] | None:
    """Return the labels of a classifier or a detector, if the model says that it is one."""
    if estimator_type(model) == "outlier_detector":
        return [-1, 1]
    if not has_classes(model) or np.ndim(model.classes_[0]):
        return None
    return [label.item() if isinstance(label, np.generic) else label for label in model.classes_]


def declares_values(model: Any) -> bool:
    """Tell whether the model says that it is a regressor, or was trained as one."""
    model = getattr(model, "__self__", model)
    if is_keras(model):
        loss = getattr(model, "loss", None)
        name = str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower()
        return name.startswith(REGRESSION_LOSSES)
    if is_booster(model):
        return not _objective(model).startswith(("binary", "multi", "cross_entropy"))
    return estimator_type(model) == "regressor"


def estimator_type(model: Any) -> str | None:
    """Return "classifier", "regressor" or the like, as scikit-learn, aeon or sktime has it."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if kinds & {"BaseRegressor", "RegressorMixin", "CatBoostRegressor", "NeuralNetRegressor"}:
        return "regressor"
    if "BaseEstimator" in kinds and library(model) not in ("aeon", "sktime"):
        return getattr(model.__sklearn_tags__(), "estimator_type", None)
    return None


def layers_of(model: Any) -> list[Any]:
    """Return a Keras model's layers, with those of the models inside it."""
    if not hasattr(model, "layers"):
        return [model]
    return [layer for part in model.layers for layer in layers_of(part)]


def habits(model: Any) -> Habits:
    """Return what a model says about its input."""
    model = getattr(model, "__self__", model)
    return Habits(
        getattr(model, "n_features_in_", None), library(model) == "sktime", _reads_time_first(model)
    )


def masking_value(model: Any) -> float | None:
    """Return the value that a Keras `Masking` layer skips."""
    layers = layers_of(model) if is_keras(model) else ()
    return next((float(layer.mask_value) for layer in layers if hasattr(layer, "mask_value")), None)


def fixed_batch_size(model: Any) -> int | None:
    """Return the batch size that a Keras input insists on."""
    shape = getattr(model, "input_shape", None) if is_keras(model) else None
    return shape[0] if isinstance(shape, tuple) else None


def check_fitted(model: Any) -> None:
    """Refuse an estimator that has not been fitted."""
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    fitted = getattr(model, "is_fitted", None)
    if (fitted() if callable(fitted) else fitted) is False:
        raise NotFittedError(f"This {type(model).__name__} is not fitted yet. Call fit first.")
    is_estimator = isinstance(model, BaseEstimator) and hasattr(model, "fit")
    if fitted is None and is_estimator and not hasattr(model, "classes_"):
        check_is_fitted(model)


def _reads_time_first(model: Any) -> bool:
    """Tell whether a Keras network's first layer that knows of time has it before the channels."""
    for layer in layers_of(model) if is_keras(model) else ():
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if kinds & {"Permute", "Reshape", "Flatten", "Lambda"}:
            break
        if kinds & {"Masking", "RNN", "Bidirectional", "Conv1D"}:
            return getattr(layer, "data_format", "channels_last") == "channels_last"
    return False


def _objective(booster: Any) -> str:
    if library(booster) == "lightgbm":
        return str(booster.dump_model(num_iteration=1).get("objective", ""))
    return str(json.loads(booster.save_config())["learner"]["objective"]["name"])
