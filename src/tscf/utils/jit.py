"""The one set of Numba options that all compiled code uses."""

import contextlib
import functools
import sys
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
    function.__qualname__ += f"_{_fingerprint(function.__module__):x}"
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    # With nowhere to write, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        if not numba.config.DISABLE_JIT:
            compiled.enable_caching()
    return compiled


def subroutine(function: Function) -> Function:
    """Compile only into the kernels that call it, which is quicker. In Python it stays Python.

    It counts no references, so it may neither make an array nor return one.
    """
    return register_jitable(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)


def allocating(function: Function) -> Function:
    """Like `subroutine`, for a function that makes arrays."""
    return register_jitable(error_model="numpy", no_cfunc_wrapper=True, _nrt=True)(function)


@functools.cache
def _fingerprint(name: str) -> int:
    """Return a checksum of a module and of the tscf modules whose code and records it imports."""
    module = sys.modules[name]
    origins = {str(getattr(value, "__module__", "")) for value in vars(module).values()}
    imported = sorted(other for other in origins - {name} if other.startswith("tscf."))
    checksums = str([_fingerprint(other) for other in imported]).encode()
    return zlib.crc32(Path(str(module.__file__)).read_bytes() + checksums)
