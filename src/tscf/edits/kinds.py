"""The list of the kinds of edit.

Each kind is the module of its name in this package, which has three things:

``PRICE``
    How much there is to say about one such edit. One number, such as a level, costs 1.
``traits(case)``
    Yields the `Trait` objects that it can set in a `Comparison`.
``say(edit, words)``
    Returns the record of one such edit in words.
"""

from importlib import import_module
from types import ModuleType

# Edits are made in this order: those that are tied to steps of x come before any that move them.
KINDS = (
    *("stretch", "cycle", "band", "amplitude", "regularity"),
    *("rate", "delay", "noise", "trend", "level"),
)


def module_of(kind: str) -> ModuleType:
    """Return the module of a built-in kind. They need SciPy, so they load on first use."""
    return import_module(f"tscf.edits.{kind}")
