"""What a reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tscf.data.arrays import Floats


class UnsupportedModelError(TypeError, ValueError):
    """PrototypeMIQP cannot write this model as additive trees or as a linear function."""


class Tree(NamedTuple):
    """One tree, with node 0 as its root. A leaf has a negative `left`."""

    feature: ArrayLike
    threshold: ArrayLike  # a feature up to and including this goes left
    left: ArrayLike
    right: ArrayLike
    value: Floats  # (nodes, classes)


@dataclass(frozen=True)
class ParsedModel:
    """An estimator's class scores, less a constant that is measured afterwards.

    Attributes
    ----------
    own_scores : callable
        The library's own scores for a batch of features. One column is the second class's margin.
    trees, coefficients
        The additive trees, or else the ``(classes, features)`` linear weights.
    casts_to_float32 : bool
        Whether features are rounded before they meet the thresholds.
    rounding : float
        A margin that the library's own arithmetic cannot lose.
    is_probability : bool
        Whether the scores are the model's probabilities, which are the mean over its trees.
    """

    own_scores: Callable[[Any], Any]
    trees: Sequence[Tree] = ()
    coefficients: Floats | None = None
    casts_to_float32: bool = False
    rounding: float = 1e-9
    is_probability: bool = False


def one_class_values(values: ArrayLike, group: int, n_groups: int) -> Floats:
    """Return a boosted tree's leaf values as class scores. A lone group is the second class."""
    table = np.zeros((np.size(values), max(n_groups, 2)))
    table[:, group if n_groups > 1 else 1] = np.ravel(values)
    return table


def unsupported(model: Any, why: str) -> UnsupportedModelError:
    """Return the error that refuses `model` by name."""
    name = getattr(model, "__name__", type(model).__name__)
    return UnsupportedModelError(
        f"PrototypeMIQP cannot read this {name}: {why}. Use Glacier, which takes any classifier."
    )
