"""The one set of Numba options that all compiled code uses."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, keep the result on disk, and let other threads run meanwhile."""
    # Numba's cache misses changes to the files that a kernel calls into, so its name covers them.
    function.__qualname__ += f"_{_fingerprint():x}"
    options = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)


def subroutine(function: Function) -> Function:
    """Compile only into the kernels that call it, which is quicker. In Python it stays Python."""
    return register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)


@functools.cache
def _fingerprint() -> int:
    """Return a checksum of all compiled code, and of the records that it is given."""
    sources = {path: path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))}
    compiled = (
        s for path, s in sources.items() if b"tscf.utils.jit" in s or path.stem == "problem"
    )
    return zlib.crc32(b"".join(compiled))
