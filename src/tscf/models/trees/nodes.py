"""Additive trees as flat arrays."""

from typing import NamedTuple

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
