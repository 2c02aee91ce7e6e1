"""One view of any model: class numbers and scores for ``(n, C, T)`` batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Floats, Ints
from tscf.data.labels import matching_labels, plain
from tscf.data.reference import Reference
from tscf.models.batching import call_in_chunks
from tscf.models.networks import TorchNetwork, is_torch_module
from tscf.models.scores import ScoreSource, describe_output, find_source

# How many reference series, and midpoints between them, a model's behaviour is judged on.
N_PROBES = 32


class Classifier:
    """A fitted model, with what it predicts for the reference data.

    Attributes
    ----------
    classes : list
        The model's own labels. A class number is a position in this list.
    reference_classes : ndarray of shape (n,)
        The class number predicted for each reference series.
    source : ScoreSource or None
        Where graded scores come from; None if the model gives labels only.
    layout : Layout
        How the model takes a batch.
    probes : ndarray of shape (m, C, T)
        Some reference series, and midpoints between them, to try the model on.
    """

    def __init__(self, model: Any, reference: Reference) -> None:
        self.model = model
        self._call = _entry_point(model)
        self.layout = reference.layout.accepted_by(model, self._call, reference.series, "model")
        self.probes = _probes(reference.series)
        self.source: ScoreSource | None = None
        output = call_in_chunks(self._output, reference.series)
        known = [] if reference.y is None else np.unique(reference.y).tolist()
        self._gives_labels = hasattr(model, "classes_") or _are_labels(output, known)
        if self._gives_labels:
            self.classes = _label_classes(model, output, known)
        else:
            self.classes = self._read_scores(output, known)
        if len(self.classes) < 2:
            raise ValueError(
                f"model knows only one class, {self.classes}, so there is no other to aim for. "
                "If it has more, give labels that include them, as data=(X, y)."
            )
        self._numbers = {label: number for number, label in enumerate(self.classes)}
        self.reference_classes = self._class_numbers(output)
        if self._gives_labels:
            self.source = find_source(
                model,
                lambda: self.layout.for_model(self.probes),
                self.predict(self.probes),
                len(self.classes),
            )

    @property
    def network(self) -> TorchNetwork | None:
        """The model as a torch network, if it is one."""
        return self._call if isinstance(self._call, TorchNetwork) else None

    def predict(self, batch: Floats) -> Ints:
        """Return the class number that the model itself predicts; -1 for a label not seen yet."""
        return self._class_numbers(call_in_chunks(self._output, batch))

    def labels(self, batch: Floats) -> list[Any]:
        """Return the labels that the model itself predicts."""
        output = call_in_chunks(self._output, batch)
        if self._gives_labels:
            return [plain(label) for label in output.ravel().tolist()]
        return [self.classes[number] for number in self._class_numbers(output)]

    def scores(self, batch: Floats) -> Floats:
        """Return ``(n, K)`` scores; for a model that has none, 1 for its label and 0 elsewhere."""
        source = self.source
        if source is None:
            return (self.predict(batch)[:, None] == np.arange(len(self.classes))).astype(float)
        return source.columns(call_in_chunks(lambda part: self._output(part, source.call), batch))

    def probabilities(self, scores: Floats, temperature: float | None = None) -> Floats:
        """Return `scores` as the model's own probabilities, or else through a softmax."""
        return scores if self.source is None else self.source.probabilities(scores, temperature)

    def _output(self, batch: Floats, call: Callable[[Any], Any] | None = None) -> NDArray[Any]:
        """Return what `call`, or else the model, gives for each series, as ``(n, outputs)``."""
        output = (call or self._call)(self.layout.for_model(batch))
        output = np.asarray(output.detach().cpu() if hasattr(output, "detach") else output)
        if len(batch) > 1 and output.shape[:1] != (len(batch),):
            raise ValueError(
                f"model must return a label or scores for each of the {len(batch)} series in a "
                f"batch; it returned shape {output.shape}."
            )
        return output.reshape(len(batch), -1)

    def _class_numbers(self, output: NDArray[Any]) -> Ints:
        if self._gives_labels:
            return np.array([self._numbers.get(label, -1) for label in output.ravel().tolist()])
        assert self.source is not None
        scores = self.source.columns(output)
        if np.isnan(scores).any():
            raise ValueError("model returned NaN in place of a score.")
        if self.source.is_probability and output.shape[1] == 1 and scores.min() < 0:
            raise ValueError(
                "model's one output looked like a probability on the reference data, but has now "
                "left [0, 1]. Have it return two columns, or add reference series of both classes."
            )
        return scores.argmax(axis=1)

    def _read_scores(self, output: NDArray[Any], known: list[Any]) -> list[Any]:
        if output.shape[1] == 1 and hasattr(self.model, "fit") and not callable(self.model):
            raise _regressor_error(self.model)
        self.source = describe_output(self._call, output)
        n_classes = max(2, output.shape[1])
        # Columns carry no names, so they take y's, in scikit-learn's sorted order.
        return known if len(known) == n_classes else list(range(n_classes))


def _entry_point(model: Any) -> Callable[[Any], Any]:
    if isinstance(model, type):
        raise TypeError(f"model must be a fitted instance; got the class {model.__name__}.")
    if hasattr(model, "predict_on_batch"):  # Keras: `predict` without its set-up and log.
        return model.predict_on_batch
    if is_torch_module(model):
        return TorchNetwork(model)
    if hasattr(model, "predict"):
        _check_estimator(model)
        return model.predict
    if callable(model):
        return model
    raise TypeError(
        "model must be a fitted classifier, a torch module or a function from a batch to scores "
        f"or labels; got {type(model).__name__}."
    )


def _check_estimator(model: Any) -> None:
    from sklearn.base import BaseEstimator, is_regressor
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if getattr(model, "is_fitted", True) is False:
        raise NotFittedError(f"This {type(model).__name__} is not fitted yet. Call fit first.")
    if isinstance(model, BaseEstimator) and not hasattr(model, "is_fitted"):
        if is_regressor(model):
            raise _regressor_error(model)
        if hasattr(model, "fit") and not hasattr(model, "classes_"):
            check_is_fitted(model)


def _regressor_error(model: Any) -> ValueError:
    return ValueError(
        f"model must be a classifier, but {type(model).__name__} is a regressor. To explain a "
        "threshold on its output, pass a function such as lambda X: model.predict(X) > 0."
    )


def _are_labels(output: NDArray[Any], known: list[Any]) -> bool:
    if output.shape[1] > 1:
        return False
    if output.dtype.kind != "f":
        return True
    values = set(np.unique(output).tolist())
    # Floats of 0 and 1 may be saturated probabilities, and read the same either way.
    if values <= {0.0, 1.0}:
        return len(known) > 2
    return values <= set(known) or all(value.is_integer() for value in values)


def _label_classes(model: Any, output: NDArray[Any], known: list[Any]) -> list[Any]:
    if output.shape[1] > 1:
        raise ValueError(f"model must predict one label a series; it predicts {output.shape[1]}.")
    if hasattr(model, "classes_"):
        return [plain(label) for label in model.classes_]
    seen = np.unique(output).tolist()
    if output.dtype == bool:
        return [False, True]
    # y adds the classes that the model never predicts here, if it names classes the same way.
    if all(matching_labels(label, known) for label in seen):
        return seen + [label for label in known if not matching_labels(label, seen)]
    return seen


def _probes(series: Floats) -> Floats:
    rng = np.random.default_rng(0)
    sample = series[rng.permutation(len(series))[:N_PROBES]]
    return np.concatenate([sample, (sample + np.roll(sample, 1, axis=0)) / 2])
