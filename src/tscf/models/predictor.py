"""The user's own model as a function of ``(n, C, T)`` batches. It has the last word."""

import time
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Bools, Floats, Ints
from tscf.data.labels import plain
from tscf.data.layout import Batch
from tscf.data.names import is_text
from tscf.data.reference import Reference
from tscf.models import declared
from tscf.models.batching import call_in_chunks
from tscf.models.layouts import find_layout, refuse_gaps, sample_rows
from tscf.models.networks import KerasNetwork, TorchNetwork, to_array
from tscf.models.outputs import choose_output, read_meaning, several_outputs
from tscf.models.sampling import sample_order, sample_size
from tscf.utils.deadline import Allowance

# How many reference series, and midpoints between them, a model's behaviour is judged on.
N_PROBES = 32
N_SLOW_PROBES = 4


class Predictor:
    """A fitted model, and what it predicts for the reference data.

    Attributes
    ----------
    model
        The user's own object.
    layout : Layout
        How it takes a batch.
    kind : {"labels", "probabilities", "logits", "values"}
        What it returns.
    classes : list
        Its labels; none for values. A class number is a position in this list.
    rows : ndarray of shape (m,)
        The reference series that it has seen: all, unless it is too slow for that.
    reference_output : ndarray of shape (m, outputs)
        What it returned for those.
    probes : ndarray of shape (p, C, T)
        Some reference series, then midpoints between them, to try it on.
    """

    def __init__(
        self,
        model: Any,
        reference: Reference,
        output: str = "auto",
        batch_size: int | None = None,
        rows: Ints | Allowance | None = None,
    ) -> None:
        self.model, self.call = model, _entry_point(model)
        self._fixed_size = declared.fixed_batch_size(model)
        self.batch_size = self._fixed_size or batch_size
        self._key: Any = None
        self.seconds, self.n_rows = 0.0, 0
        # The channels in which it refuses fractions, if any.
        self._whole: Bools | None = None
        sample = reference.rows(sample_rows(reference)[: self.batch_size])
        self.layout, returned = find_layout(
            model, self.call, reference, sample=self._filled_up(sample)
        )
        if parts := several_outputs(returned, self._fixed_size or len(sample)):
            self._key = choose_output(parts, reference.y)
        self._names = list(getattr(self.pick(returned), "columns", ()))
        if isinstance(rows, np.ndarray):
            self._read_output(reference, output, rows, len(rows))
        else:
            size = sample_size(reference, rows or Allowance(), self.output)
            is_all = size == len(reference.given)
            order = np.arange(size) if is_all else sample_order(reference.y, len(reference.given))
            self._read_output(reference, output, order, size)
        # A function may have more labels than the data shows, as a detector on normal series does.
        if len(self.classes) == 1 and declared.has_classes(model):
            raise only_one_class(self.classes)
        if self.classes and len(np.squeeze(to_array(self.pick(returned))).shape) > 2:
            raise ValueError(
                "model returns a table for each series, which cannot be class scores. Check how "
                "it takes its input, or pass output='values'."
            )

    @property
    def network(self) -> TorchNetwork | None:
        """The model as a torch network, if it is one."""
        return self.call if isinstance(self.call, TorchNetwork) else None

    @property
    def reference_classes(self) -> Ints:
        """The class number predicted for each of `rows`."""
        return self.class_numbers(self.reference_output)

    @cached_property
    def probe_output(self) -> NDArray[Any]:
        """What the model returns for `probes`."""
        return self.output(self.probes)

    def predict(self, batch: Batch) -> Ints:
        """Return the class number that the model predicts; -1 for a label not seen before."""
        return self.class_numbers(self.output(batch))

    def output(self, batch: Batch, call: Callable[[Any], Any] | None = None) -> NDArray[Any]:
        """Return what the model, or one of its methods, gives as ``(n, outputs)``."""
        started = time.perf_counter()
        if self._whole is not None and isinstance(batch, np.ndarray):
            batch = np.where(self._whole, batch.round(), batch)
        output = call_in_chunks(partial(self._output, call or self.call), batch, self.batch_size)
        self.seconds += time.perf_counter() - started
        self.n_rows += len(batch)
        return output

    def class_numbers(self, output: NDArray[Any]) -> Ints:
        """Return the class numbers that the model's output stands for. NaN stands for none."""
        if self.kind == "labels":
            return np.array([self._numbers.get(label, -1) for label in output.ravel().tolist()])
        if output.shape[1] > 1:
            numbers = output.argmax(axis=1)
        elif self.kind == "logits":
            numbers = (output[:, 0] > 0).astype(int)
        elif (np.abs(output - 0.5) > 0.5).any():
            raise ValueError(
                "model's one output was read as a probability, but has now left [0, 1]. "
                "Pass output='logits' or output='values'."
            )
        else:
            numbers = (output[:, 0] > 0.5).astype(int)
        return np.where(np.isnan(output).any(axis=1), -1, numbers)

    def labels(self, output: NDArray[Any]) -> list[Any]:
        """Return the labels that the model's output stands for."""
        if self.kind == "labels":
            return [plain(label) for label in output.ravel().tolist()]
        return [self.classes[n] if n >= 0 else None for n in self.class_numbers(output)]

    def pick(self, returned: Any) -> Any:
        """Return the one output that is explained, of the several that a network may give."""
        if self._key is None:
            return returned
        is_attribute = isinstance(self._key, str) and not hasattr(returned, "keys")
        return getattr(returned, self._key) if is_attribute else returned[self._key]

    def _output(self, call: Callable[[Any], Any], batch: Batch) -> NDArray[Any]:
        full = self._filled_up(batch)
        output = to_array(self.pick(call(self.layout.for_model(full))))
        if len(full) > 1 and output.shape[:1] != (len(full),):
            raise ValueError(
                f"model must return a label or scores for each of the {len(full)} series in a "
                f"batch; it returned shape {output.shape}."
            )
        return output.reshape(len(full), -1)[: len(batch)]

    def _refuses(self, batch: Floats) -> bool:
        try:
            self.output(batch)
        except Exception:  # Each library refuses in its own way. Any other cause is raised later.
            return True
        return False

    def _filled_up(self, batch: Any) -> Batch:
        """Repeat series until there are as many as a network's input declares."""
        if self._fixed_size is None:
            return batch
        rows = np.arange(self._fixed_size) % len(batch)
        return batch[rows] if isinstance(batch, np.ndarray) else [batch[row] for row in rows]

    def _read_output(self, reference: Reference, asked: str, order: Ints, size: int) -> None:
        """Put the first `size` series to the model, and more for as long as a class is missing."""
        count = N_PROBES if size == len(reference.given) else N_SLOW_PROBES
        self.probes = _probes(reference, order[:size], count)
        is_declared = declared.declared_classes(self.model) or declared.declares_values(self.model)
        if reference.is_whole.any() and self._refuses(
            0.63 * self.probes + 0.37 * self.probes[::-1]
        ):
            self._whole = reference.is_whole[:, None]
        if is_declared or self._whole is not None:  # Whole numbers may be categories.
            self.probes[:, reference.is_whole] = self.probes[:, reference.is_whole].round()
        output = self.output(reference.rows(order[:size]))
        if output.dtype.kind == "f" and np.isnan(output).any():
            refuse_gaps(reference)
            raise ValueError("model returned NaN for a reference series.")
        while True:
            on_mixes = output if is_declared else self.probe_output
            self.kind, self.classes, self.may_be_values = read_meaning(
                self.model, asked, output, on_mixes, reference.y
            )
            if self.kind in ("probabilities", "logits") and is_text(self._names[1:]):
                self.classes = self._names
            self._numbers = {label: number for number, label in enumerate(self.classes)}
            if len(output) == len(order) or self.kind == "values":
                break
            if len(set(self.class_numbers(output))) >= max(len(self.classes), 2):
                break
            more = self.output(reference.rows(order[len(output) : 2 * len(output)]))
            output = np.concatenate([output, more])
        ranks = np.argsort(order[: len(output)])
        self.rows, self.reference_output = order[ranks], output[ranks]


def came_from_model(error: Exception) -> bool:
    """Tell whether an error was raised in a call of a model, and not by a search."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith("tscf.models") for frame in frames)


def only_one_class(classes: list[Any]) -> ValueError:
    """Return the error for a model that gives nothing else to aim for."""
    return ValueError(
        f"model knows only one class, {classes}, so there is no other to aim for. If it has more, "
        "give labels that include them, as data=(X, y)."
    )


def _entry_point(model: Any) -> Callable[[Any], Any]:
    if isinstance(model, type):
        raise TypeError(f"model must be a fitted instance; got the class {model.__name__}.")
    if declared.is_keras(model):
        return KerasNetwork(model)
    if declared.is_torch_module(model):
        return TorchNetwork(model)
    if declared.is_booster(model):
        return getattr(model, "inplace_predict", model.predict)
    if hasattr(model, "predict"):
        declared.check_fitted(model)
        return model.predict
    if callable(model):
        return model
    advice = " Fit it with novelty=True." if hasattr(model, "novelty") else ""
    raise TypeError(
        "model must be a fitted estimator with predict, a network, or a function of a batch; "
        f"got {type(model).__name__}.{advice}"
    )


def _probes(reference: Reference, rows: Ints, count: int) -> Floats:
    chosen = rows[np.random.default_rng(0).permutation(len(rows))[:count]]
    sample = reference.series[chosen]
    return np.concatenate([sample, (sample + np.roll(sample, 1, axis=0)) / 2])
