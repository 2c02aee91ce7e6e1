"""One view of a user's autoencoder."""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.reference import Reference
from tscf.models.batching import call_in_chunks
from tscf.models.declared import is_torch_module
from tscf.models.layouts import find_layout
from tscf.models.networks import TorchNetwork


class Autoencoder:
    """A user's autoencoder, as functions between ``(n, C, T)`` batches and flat codes."""

    def __init__(self, model: Any, reference: Reference, sample: Floats) -> None:
        pairs = [("transform", "inverse_transform"), ("encode", "decode")]
        names = next((pair for pair in pairs if all(hasattr(model, name) for name in pair)), None)
        if names is None:
            raise TypeError(
                "autoencoder must have transform and inverse_transform, or encode and decode; "
                f"got {type(model).__name__}."
            )
        self._encode, self._decode = (
            TorchNetwork(model, name) if is_torch_module(model) else getattr(model, name)
            for name in names
        )
        self._layout, codes = find_layout(model, self._encode, reference, "autoencoder")
        self._code_shape = np.shape(codes)[1:]
        spread = self.encode(sample).std(axis=0)
        self.spread = np.where(spread > 1e-6 * spread.max(), spread, spread.max() or 1.0)

    def encode(self, batch: Floats) -> Floats:
        """Return one flat code for each series."""
        codes = call_in_chunks(
            lambda part: np.asarray(self._encode(self._layout.for_model(part))), batch
        )
        return codes.reshape(len(batch), -1).astype(float)

    def decode(self, codes: Floats) -> Floats:
        """Return the ``(n, C, T)`` series for flat codes."""
        return self._layout.from_model(self._decode(codes.reshape(len(codes), *self._code_shape)))
