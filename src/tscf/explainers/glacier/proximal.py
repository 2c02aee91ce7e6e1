"""Proximal steps that turn a gradient into a sparse and even change."""

import numpy as np

from tscf.data.arrays import Floats

# Weights of total variation, relative to the gradient's mean size, in the order tried.
EVENNESS = (0.12, 0.3, 0.55)
# The first is taken whose change is this much smoother than a plain Adam step of equal gain.
MAX_ROUGHNESS = 0.8
# The part of the threshold that a kept point loses. Losing all of it would lengthen the change.
SHRINKAGE = 0.1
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
    total, count = np.abs(gradient).sum(), np.count_nonzero(usable)
    allowed = MAX_ROUGHNESS * _variation(np.sign(gradient)) / total
    for evenness in EVENNESS:
        even = flatten_variation(gradient, evenness * total / count) * usable
        magnitude = np.abs(even)
        middle = np.partition(magnitude[usable], (count - 1) // 2)[(count - 1) // 2]
        threshold = max(magnitude.sum() / count, middle * (1 + 1e-9)) * penalty
        # However high the penalty, the best point moves.
        threshold *= min(1.0, 0.999 * (magnitude / np.maximum(threshold, 1e-200)).max())
        direction = (magnitude > threshold) * (even - np.sign(even) * SHRINKAGE * threshold)
        if _variation(direction) <= allowed * np.vdot(direction, gradient):
            break
    return direction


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


def _variation(values: Floats) -> float:
    return np.abs(values[:, 1:] - values[:, :-1]).sum()
