"""How a reader decides that it understands an object, and refuses one that it does not."""

import re
from collections.abc import Container
from typing import Any

# The methods that a subclass may override, because none of them takes part in a prediction.
HARMLESS = re.compile(
    r"(partial_)?fit|fit_transform|_run_search|score|[gs]et_params|set_\w+_request|_more_tags"
    r"|__(init|repr|str|dict|weakref|[gs]etstate|annotate\w*|sklearn_\w+)__"
)


class UnsupportedModelError(TypeError, ValueError):
    """PrototypeMIQP cannot write this model as additive trees or as a linear function."""


def unsupported(model: Any, why: str) -> UnsupportedModelError:
    """Return the error that refuses `model`, or one of its parts, by name."""
    name = getattr(model, "__name__", type(model).__name__)
    return UnsupportedModelError(
        f"PrototypeMIQP cannot read this {name}: {why}. "
        "Use Splice or Glacier, which take any model."
    )


def named(library: str, classes: str) -> list[str]:
    """Return the names by which `kind_of` knows some classes, given as words, of one library."""
    return [f"{library}.{name}" for name in classes.split()]


def kind_of(model: Any, kinds: Container[str]) -> str | None:
    """Return which of the listed classes `model` is, or None if it is none of them.

    Classes are listed as "library.Class", so that no library has to be imported. A subclass counts
    as its parent only if it predicts as its parent does. So one that overrides any method but the
    `HARMLESS` ones is refused, and so is an instance on which a method has been replaced.
    """
    added = dict(getattr(model, "__dict__", {}))
    for parent in type(model).__mro__:
        if (kind := f"{parent.__module__.split('.')[0]}.{parent.__name__}") in kinds:
            for name, value in added.items():
                is_method = callable(value) or hasattr(value, "__get__")
                if is_method and hasattr(parent, name) and not HARMLESS.fullmatch(name):
                    raise unsupported(model, f"it overrides {parent.__name__}.{name}")
            return kind
        added |= vars(parent)
    return None
