"""An explainer's options: shown by `repr`, and fixed once it has read its model and data."""

import inspect
from typing import Any

import numpy as np

MAX_SHOWN_LENGTH = 60
UNSET = "Constraints()"


class FixedOptions:
    """Gives a class whose attributes are named after its parameters a `repr` and a guard."""

    _is_built = False

    def __repr__(self) -> str:
        shown = [_brief(getattr(self, "model", None))]
        for name, default in _parameters(type(self)).items():
            value = getattr(self, name, default)
            if name not in ("model", "data") and _brief(value) not in (_brief(default), UNSET):
                shown.append(f"{name}={_brief(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name != "constraints" and getattr(self, name, value) is not value:
            owners = [kind for kind in type(self).__mro__ if name in _own_parameters(kind)]
            # A subclass may read its own options at each search.
            if owners and all(kind.__module__.startswith("tscf.") for kind in owners):
                raise AttributeError(
                    f"{name} is read when the explainer is made, and cannot be changed. "
                    f"Make a new {type(self).__name__}."
                )
        super().__setattr__(name, value)


def _parameters(kind: type) -> dict[str, Any]:
    """Return the defaults of a class's parameters, and of those that it passes on."""
    found: dict[str, Any] = {}
    for parent in kind.__mro__[:-1]:
        found |= {name: v for name, v in _own_parameters(parent).items() if name not in found}
    return found


def _own_parameters(kind: type) -> dict[str, Any]:
    if not inspect.isfunction(init := vars(kind).get("__init__")):
        return {}
    named = list(inspect.signature(init).parameters.values())[1:]
    return {p.name: p.default for p in named if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 6:
        return f"<array of shape {value.shape}>"
    text = getattr(value, "__name__", None) or " ".join(repr(value).split())
    is_long = len(text) > MAX_SHOWN_LENGTH and type(value).__name__ != "Constraints"
    return f"{type(value).__name__}(...)" if is_long else text
