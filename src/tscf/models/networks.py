"""Run a torch or Keras network on NumPy batches, on its own device and without changing it."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.declared import is_torch_module, layers_of

# A network's mode and state are visible to every thread that shares it.
_STATE_LOCK = threading.RLock()


class TorchNetwork:
    """A torch module, or one of its methods, as a function of arrays."""

    def __init__(self, module: Any, method: str = "__call__") -> None:
        self.module, self.method = module, method

    def __call__(self, rows: Any) -> Any:
        import torch

        with self._evaluating(), torch.no_grad():
            outputs = getattr(self.module, self.method)(self._to_tensor(rows))
        return to_array(outputs) if torch.is_tensor(outputs) else outputs

    def gradient(
        self, rows: Floats, pick: Callable[[Any], Any], slopes_for: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats] | None:
        """Return the outputs, and the gradient of their sum weighted by `slopes_for(outputs)`.

        `pick` takes the outputs from what the module returns. None means that they are detached.
        """
        import torch

        # cuDNN refuses a recurrent layer's gradient in evaluation mode.
        without_cudnn = torch.backends.cudnn.flags(enabled=False)
        with self._evaluating(), torch.inference_mode(False), torch.enable_grad(), without_cudnn:
            inputs = self._to_tensor(rows).requires_grad_()
            # The clone lets a module work in place on its input.
            outputs = pick(getattr(self.module, self.method)(inputs.clone()))
            if not getattr(outputs, "requires_grad", False):
                return None
            values = to_array(outputs).reshape(len(rows), -1)
            slopes = torch.as_tensor(slopes_for(values)).to(outputs).reshape(outputs.shape)
            gradient = torch.autograd.grad(outputs, inputs, slopes, allow_unused=True)[0]
        return None if gradient is None else (values, to_array(gradient))

    def _to_tensor(self, rows: Any) -> Any:
        import torch

        tensors = (*self.module.parameters(), *self.module.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        place = {} if like is None else {"dtype": like.dtype, "device": like.device}
        if isinstance(rows, list):
            return [torch.tensor(row, **place) for row in rows]
        return torch.tensor(np.asarray(rows), **place)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with _STATE_LOCK:
            # A frozen module has no mode.
            training = [part for part in self.module.modules() if getattr(part, "training", False)]
            for part in training:
                part.training = False
            try:
                yield
            finally:
                for part in training:
                    part.training = True


class KerasNetwork:
    """A Keras model without the set-up and log of `predict`. Each series starts from no state."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, rows: Any) -> Any:
        layers = [layer for layer in layers_of(self.model) if getattr(layer, "stateful", False)]
        if not layers:
            return self.model.predict_on_batch(rows)
        states = [state for layer in layers for state in layer.states]
        with _STATE_LOCK:
            saved = [np.array(state.numpy()) for state in states]
            try:
                for layer in layers:
                    layer.reset_state()
                return self.model.predict_on_batch(rows)
            finally:
                for state, values in zip(states, saved):
                    state.assign(values)


def to_array(output: Any) -> Any:
    """Return a model's output as a NumPy array, with a tensor's floats widened."""
    if not hasattr(output, "detach"):
        return np.asarray(output)
    output = output.detach().cpu()
    return (output.double() if output.is_floating_point() else output).numpy()


def reduce_torchscript(value: Any) -> Any:
    """Tell a pickler how to carry a TorchScript module, which has only a format of its own."""
    if not (is_torch_module(value) and hasattr(value, "save_to_buffer")):
        return NotImplemented
    return _load_torchscript, (value.save_to_buffer(),)


def _load_torchscript(saved: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved))
