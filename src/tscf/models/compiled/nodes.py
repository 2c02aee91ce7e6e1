"""Additive trees as flat arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints

LEAF = -1


class Forest(NamedTuple):
    """Additive trees. The scores are `bias` plus the `value` of the leaf reached in each tree."""

    roots: Ints
    feature: Ints  # the point that a node tests, or LEAF
    threshold: Floats  # the largest float64 that goes to the first child
    children: Ints  # (nodes, 2)
    value: Floats  # (nodes, scores)
    bias: Floats


def join_forests(forests: Sequence[Forest], value: Floats, bias: Floats) -> Forest:
    """Return the trees of several forests as one, with a new `value` for each node and `bias`."""
    starts = np.cumsum([0] + [len(forest.feature) for forest in forests])
    return Forest(
        np.concatenate([forest.roots + start for forest, start in zip(forests, starts)]),
        np.concatenate([forest.feature for forest in forests]),
        np.concatenate([forest.threshold for forest in forests]),
        np.concatenate([forest.children + start for forest, start in zip(forests, starts)]),
        value,
        bias,
    )
