"""Proximal steps that turn a gradient ``g`` into a sparse and even direction.

::

    minimise  |d - g|**2 / 2 + evenness * total_variation(d) + |penalty * d|_1

This is the fused lasso. With one penalty for all points, its solution is the total-variation step
followed by a threshold: Friedman, Hastie, Höfling and Tibshirani, "Pathwise coordinate
optimization", Annals of Applied Statistics 1(2), 2007.
"""

import numpy as np

from tscf.data.arrays import Floats

# The weight of total variation, relative to the gradient's mean size. More is smoother and longer.
EVENNESS = 0.25
# The part of the threshold that a kept point loses. More is sparser in L1, and longer in L2.
SHRINKAGE = 0.1
# Steps toward the total-variation solution. More are slower, and flatten longer stretches.
N_FLATTENING_STEPS = 8


def soft_threshold(values: Floats, threshold: Floats) -> Floats:
    """Return the proximal step of a weighted L1 norm."""
    return values - np.minimum(np.maximum(values, -threshold), threshold)


def sparse_direction(gradient: Floats, penalty: Floats) -> Floats:
    """Return the way to gain most for a ``(C, T)`` gradient, moving few points and evenly.

    A point moves only if its gradient beats `penalty` times a typical one.
    """
    usable = gradient != 0
    if not (penalty.any() and usable.any()):
        return gradient
    # Beside dearer points, even a free one needs a gradient worth moving for.
    penalty = np.maximum(penalty, min(penalty.max(), 1.0))
    count = np.count_nonzero(usable)
    even = flatten_variation(gradient, EVENNESS * np.abs(gradient).sum() / count) * usable
    magnitude = np.abs(even)
    middle = np.partition(magnitude[usable], (count - 1) // 2)[(count - 1) // 2]
    threshold = max(magnitude.sum() / count, middle * (1 + 1e-9)) * penalty
    # However high the penalty, the best point moves.
    threshold *= min(1.0, 0.999 * (magnitude / np.maximum(threshold, 1e-200)).max())
    return (magnitude > threshold) * (even - np.sign(even) * SHRINKAGE * threshold)


def flatten_variation(values: Floats, weight: float, n_steps: int = N_FLATTENING_STEPS) -> Floats:
    """Approach the minimiser of ``|result - values|**2 / 2 + weight * total variation``.

    This is projected gradient descent on the dual: neighbours pass value to each other, up to
    `weight` across each gap.
    """
    flow, result = np.zeros((len(values), values.shape[1] + 1)), values
    inner = flow[:, 1:-1]
    for _ in range(n_steps):
        inner += 0.4 * (result[:, 1:] - result[:, :-1])
        np.minimum(np.maximum(inner, -weight, out=inner), weight, out=inner)
        result = values + flow[:, 1:] - flow[:, :-1]
    return result
