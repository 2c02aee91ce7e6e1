"""Turn plain data into strict JSON and back, keeping its types.

None, booleans, integers, finite floats, text and lists stand for themselves. Any other value is an
object with one key, its tag. Arrays and other bulky values are written once, in a list of shared
values, and ``{"shared": n}`` stands for the n-th. Decoding only calls the builders in `tags`.
"""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tscf.storage.tags import BUILDERS, OPTIONAL, SHARED, take_apart

ITSELF = frozenset({type(None), bool, int, str})
# A tuple of up to this many items is cheaper to repeat than to share.
MAX_UNSHARED = 8


class Encoder:
    """Encodes the values of one file.

    Attributes
    ----------
    shared : list
        The encoded values that others refer to. Each refers only to earlier ones.
    lost : set of str
        The types that are no plain data, and so were written as text.
    """

    def __init__(self) -> None:
        self.shared: list[Any] = []
        self.lost: set[str] = set()
        self._by_content: dict[Any, Any] = {}
        self._by_id: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        """Return a value in JSON's types."""
        kind = type(value)
        if kind in ITSELF:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is np.ndarray:
            return self._array(value)
        if kind is list:
            return [self(item) for item in value]
        if (known := self._by_id.get(id(value))) is not None:
            return known[1]
        tag, parts = take_apart(value) or self._lose(value)
        node = {tag: [self(part) for part in parts]}
        if tag in SHARED or (tag == "tuple" and len(value) > MAX_UNSHARED):
            node = self._share(repr(node), lambda: node)
            self._by_id[id(value)] = value, node  # Held, so that no other value takes its id.
        return node

    def _array(self, array: np.ndarray) -> Any:
        shape, dtype = list(array.shape), array.dtype
        if dtype.kind in "OVT":
            items = self(array.ravel().tolist())
            return self._share(repr((shape, items)), lambda: {"objects": [shape, items]})
        data = (np.packbits(array) if dtype.kind == "b" else array).tobytes()
        return self._share(
            (dtype.str, array.shape, data),
            lambda: {"array": [dtype.str, shape, base64.b64encode(data).decode()]},
        )

    def _share(self, content: Any, make: Callable[[], Any]) -> Any:
        if (link := self._by_content.get(content)) is None:
            self.shared.append(make())
            link = self._by_content[content] = {"shared": len(self.shared) - 1}
        return link

    def _lose(self, value: Any) -> tuple[str, Any]:
        self.lost.add(type(value).__name__)
        return "text", [str(value)]


class Decoder:
    """Undoes `Encoder`, given its shared values."""

    def __init__(self, shared: list[Any]) -> None:
        self._nodes = shared
        self._built: dict[int, Any] = {}

    def __call__(self, node: Any) -> Any:
        """Return the value that a node stands for."""
        if type(node) is list:
            return [self(item) for item in node]
        if type(node) is not dict:
            return node
        ((tag, parts),) = node.items()
        if tag == "shared":
            if (value := self._built.get(parts)) is None:
                value = self._built[parts] = self(self._nodes[parts])
            # Results that hold equal arrays must not write into each other's.
            return value.copy() if type(value) is np.ndarray else value
        if tag == "float":
            return float(parts)
        if tag == "array":
            return _array(*parts)
        if tag == "objects":
            return np.fromiter(self(parts[1]), object).reshape(parts[0])
        try:
            return BUILDERS[tag](*[self(part) for part in parts])
        except ImportError:
            if tag not in OPTIONAL:
                raise
            return None


def _array(dtype: str, shape: list[int], text: str) -> np.ndarray:
    data = base64.b64decode(text, validate=True)
    if np.dtype(dtype).kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8))
        return bits[: math.prod(shape)].view(bool).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)
