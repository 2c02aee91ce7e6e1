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

from tscf.storage.tags import BUILDERS, SHARED, take_apart

ITSELF = frozenset({type(None), bool, int, str})
NESTED = frozenset({list, dict})
# A tuple of up to this many items is cheaper to repeat than to share.
MAX_UNSHARED = 8
# A file may stand for this many bytes, and this many more for each of its own. Shared values and
# ranges let a damaged file of a few lines declare more than any memory holds.
MAX_BYTES, MAX_GROWTH = 2**28, 200
# These make no array of their parts, so a long range costs nothing in them.
HOLDERS = frozenset({"tuple", "dict", "range"})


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
            return [item if type(item) in ITSELF else self(item) for item in value]
        if (known := self._by_id.get(id(value))) is not None:
            return known[1]
        tag, parts = take_apart(value) or self._lose(value)
        node = {tag: self(list(parts))}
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
    """Undoes `Encoder`, for one file.

    Parameters
    ----------
    shared : list
        The file's shared values.
    size : int
        The file's length in bytes, which limits how much it may declare.
    builders : dict, optional
        The builders of further tags.
    """

    def __init__(self, shared: list[Any], size: int, builders: Any = None) -> None:
        self._nodes, self._builders = shared, BUILDERS | (builders or {})
        self._built: dict[int, tuple[Any, int]] = {}
        self._room = MAX_BYTES + MAX_GROWTH * size

    def __call__(self, node: Any, is_part: bool = False) -> Any:
        """Return the value that a node stands for; `is_part` if another value is made from it."""
        if type(node) is list:
            return [self(item, is_part) if type(item) in NESTED else item for item in node]
        if type(node) is not dict:
            return node
        ((tag, parts),) = node.items()
        if tag == "shared":
            return self._shared(parts)
        if tag == "float":
            return float(parts)
        if tag == "array":
            array = _array(*parts)
            self._take(array.nbytes or 8 * math.prod(filter(None, array.shape)))
            return array
        if tag == "objects":
            self._take(8 * math.prod(filter(None, parts[0])))
            return np.fromiter(self(parts[1], True), object).reshape(parts[0])
        is_part = is_part or tag not in HOLDERS
        value = self._builders[tag](*self(parts, is_part))
        self._take(8 * len(value if is_part and tag in ("range", "range_index") else parts))
        return value

    def _shared(self, number: int) -> Any:
        if (known := self._built.get(number)) is None:
            room = self._room
            value = self(self._nodes[number], True)
            self._built[number] = value, room - self._room
        else:
            value = known[0]
            self._take(known[1])
        # Results that hold equal arrays must not write into each other's.
        return value.copy() if type(value) is np.ndarray else value

    def _take(self, n_bytes: int) -> None:
        self._room -= n_bytes
        if self._room < 0:
            raise ValueError("it declares far more data than it holds")


def _array(dtype: str, shape: list[int], text: str) -> np.ndarray:
    data = base64.b64decode(text, validate=True)
    if np.dtype(dtype).kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8))
        return bits[: math.prod(shape)].view(bool).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)
