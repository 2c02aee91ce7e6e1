"""Run a torch module on NumPy batches, on its own device and without changing it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tscf.data.arrays import Floats

# Switching a module's mode is visible to every thread that shares it.
_MODE_LOCK = threading.RLock()


def is_torch_module(model: Any) -> bool:
    """Tell a torch module from other models without importing torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


class TorchNetwork:
    """A torch module, or one of its methods, as a function of arrays."""

    def __init__(self, module: Any, method: str = "__call__") -> None:
        self.module, self.method = module, method

    def __call__(self, rows: Any) -> Floats:
        import torch

        with self._evaluating(), torch.no_grad():
            return _to_array(self._forward(self._to_tensor(rows)))

    def gradient(self, rows: Floats, slopes_for: Any) -> tuple[Floats, Floats]:
        """Return the outputs, and the gradient of their sum weighted by `slopes_for(outputs)`."""
        import torch

        with self._evaluating(), torch.inference_mode(False), torch.enable_grad():
            inputs = self._to_tensor(rows).requires_grad_()
            # The clone lets a module work in place on its input.
            outputs = self._forward(inputs.clone())
            values = _to_array(outputs).reshape(len(rows), -1)
            slopes = torch.as_tensor(slopes_for(values)).to(outputs).reshape(outputs.shape)
            return values, _to_array(torch.autograd.grad(outputs, inputs, slopes)[0])

    def _forward(self, inputs: Any) -> Any:
        outputs = getattr(self.module, self.method)(inputs)
        return outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)

    def _to_tensor(self, rows: Any) -> Any:
        import torch

        tensors = (*self.module.parameters(), *self.module.buffers())
        like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))
        return torch.tensor(np.asarray(rows), dtype=like.dtype, device=like.device)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with _MODE_LOCK:
            training = [part for part in self.module.modules() if part.training]
            for part in training:
                part.training = False
            try:
                yield
            finally:
                for part in training:
                    part.training = True


def _to_array(tensor: Any) -> Floats:
    return tensor.detach().cpu().double().numpy()
