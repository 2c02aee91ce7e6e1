"""The shortest mix that meets a few active constraints, refitted in microseconds.

    minimise  w' G w + PENALTY * sum_i (row_i . w - target_i)**2   over w >= 0

This is non-negative least squares on the Gram matrix G (Lawson and Hanson, 1974, chapter 23),
warm-started from the fit before. Unlike `qp`, it is approximate and gives no bound.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.utils.jit import allocating, subroutine

# More meets the constraints more closely, and leaves the Cholesky factor fewer digits.
PENALTY = 1e6
# Only a fit that cycles takes this many.
MAX_STEPS = 80
# A prototype joins only if it would shorten the mix by about the square of this share.
JOINING_SHARE = 0.01


class Cone(NamedTuple):
    """The directions to some prototypes, each of length one."""

    rows: Floats  # (P + 1, pool); the last row gives the total weight
    gram: Floats
    lower: Floats  # by row
    upper: Floats


class Fit(NamedTuple):
    """Active constraints, and the mix that meets them. `sizes` counts them and the members."""

    points: Ints
    targets: Floats
    sides: Floats  # 1 where the change must be at least the target, -1 at most
    forces: Floats  # half the cost of raising each target
    members: Ints
    weights: Floats
    sizes: Ints
    change: Floats  # by row of the cone
    solution: Floats
    factor: Floats
    slopes: Floats


@allocating
def empty_fit(cone: Cone, n_slots: int) -> Fit:
    """Return a fit with no constraints, that can hold one member fewer than `n_slots`."""
    n_rows, n_pool = cone.rows.shape
    return Fit(
        np.empty(n_rows, np.int64),
        np.empty(n_rows),
        np.empty(n_rows),
        np.empty(n_rows),
        np.empty(n_slots, np.int64),
        np.empty(n_slots),
        np.zeros(2, np.int64),
        np.empty(n_rows),
        np.empty(n_slots),
        np.empty((n_slots, n_slots)),
        np.empty(n_pool),
    )


@subroutine
def copy_fit(source: Fit, copy: Fit) -> None:
    """Copy the constraints and the mix."""
    for point in range(len(source.change)):
        copy.change[point] = source.change[point]
    copy.sizes[0], copy.sizes[1] = source.sizes[0], source.sizes[1]
    for slot in range(source.sizes[0]):
        copy.points[slot], copy.targets[slot] = source.points[slot], source.targets[slot]
        copy.sides[slot] = source.sides[slot]
    for slot in range(source.sizes[1]):
        copy.members[slot], copy.weights[slot] = source.members[slot], source.weights[slot]


@subroutine
def activate(fit: Fit, point: int, target: float, side: float) -> None:
    """Hold a point on one side of a target, in place of any constraint that it has."""
    slot = 0
    while slot < fit.sizes[0] and fit.points[slot] != point:
        slot += 1
    fit.points[slot], fit.targets[slot], fit.sides[slot] = point, target, side
    fit.sizes[0] = max(fit.sizes[0], slot + 1)


@subroutine
def release(fit: Fit, slot: int) -> None:
    """Drop a constraint."""
    fit.sizes[0] = last = fit.sizes[0] - 1
    fit.points[slot], fit.targets[slot] = fit.points[last], fit.targets[last]
    fit.sides[slot] = fit.sides[last]


@subroutine
def refit(cone: Cone, fit: Fit, typical_length: float) -> float:
    """Fit the members, drop the constraints that hold nothing, and return the squared length.

    It is infinite if the constraints cannot be met.
    """
    members, weights, slopes, change = fit.members, fit.weights, fit.slopes, fit.change
    solution, may_join = fit.solution, True
    for _ in range(MAX_STEPS):
        size, leaving, share = fit.sizes[1], -1, 1.0
        _least_squares(cone, fit)
        # Go toward the solution only as far as the weights stay positive (Lawson and Hanson).
        for slot in range(size):
            if solution[slot] <= 0 and weights[slot] <= share * (weights[slot] - solution[slot]):
                leaving, share = slot, weights[slot] / max(weights[slot] - solution[slot], 1e-300)
        for slot in range(size):
            weights[slot] += share * (solution[slot] - weights[slot])
        if leaving < 0 and size == len(members):
            leaving, may_join = 0, False
            for slot in range(size):
                leaving = slot if weights[slot] < weights[leaving] else leaving
        if leaving >= 0:
            members[leaving], weights[leaving] = members[size - 1], weights[size - 1]
            fit.sizes[1] = size - 1
            continue
        for index in range(len(slopes)):
            slopes[index] = 0.0
        square, slack, strain = 0.0, -1, 0.0
        for held in range(fit.sizes[0]):
            row, missing = cone.rows[fit.points[held]], fit.targets[held]
            for slot in range(size):
                missing -= weights[slot] * row[members[slot]]
            fit.forces[held] = force = PENALTY * missing
            square += force * fit.targets[held]
            if force * fit.sides[held] < strain:
                slack, strain = held, force * fit.sides[held]
            for index in range(len(slopes)):
                slopes[index] += force * row[index]
        for slot in range(size):
            row, weight = cone.gram[members[slot]], weights[slot]
            for index in range(len(slopes)):
                slopes[index] -= weight * row[index]
        newcomer, steepest = -1, JOINING_SHARE * typical_length
        for index in range(len(slopes) * may_join):
            if slopes[index] > steepest:
                newcomer, steepest = index, slopes[index]
        if newcomer >= 0:
            members[size], weights[size], fit.sizes[1] = newcomer, 0.0, size + 1
            continue
        if slack >= 0:
            release(fit, slack)
            may_join = True
            continue
        for point in range(len(change)):
            change[point] = 0.0
            for slot in range(size):
                change[point] += weights[slot] * cone.rows[point, members[slot]]
        # Cells can be thinner than the fit's error, so the constraints count as met.
        for held in range(fit.sizes[0]):
            if abs(change[fit.points[held]] - fit.targets[held]) > 1e-3 * typical_length:
                return np.inf
            change[fit.points[held]] = fit.targets[held]
        n_active, within = fit.sizes[0], True
        for point in range(len(change)):
            allowed = min(max(change[point], cone.lower[point]), cone.upper[point])
            if allowed != change[point] and fit.sizes[0] < n_active + 2:
                activate(fit, point, allowed, 1.0 if allowed > change[point] else -1.0)
                within = False
        if within:
            return square
    return np.inf


@subroutine
def _least_squares(cone: Cone, fit: Fit) -> None:
    """Solve the members' normal equations by Cholesky; LAPACK's overhead would dominate here."""
    members, weights, factor, size = fit.members, fit.solution, fit.factor, fit.sizes[1]
    for row in range(size):
        weights[row] = 0.0
        for column in range(row + 1):
            factor[row, column] = cone.gram[members[row], members[column]]
    for held in range(fit.sizes[0]):
        along = cone.rows[fit.points[held]]
        for row in range(size):
            heavy = PENALTY * along[members[row]]
            weights[row] += heavy * fit.targets[held]
            for column in range(row + 1):
                factor[row, column] += heavy * along[members[column]]
    for row in range(size):
        for column in range(row + 1):
            value = factor[row, column]
            for inner in range(column):
                value -= factor[row, inner] * factor[column, inner]
            if column < row:
                factor[row, column] = value * factor[column, column]
            else:  # The diagonal holds reciprocals.
                factor[row, row] = 1 / np.sqrt(max(value, 1e-9))
        for column in range(row):
            weights[row] -= factor[row, column] * weights[column]
        weights[row] *= factor[row, row]
    for row in range(size - 1, -1, -1):
        for below in range(row + 1, size):
            weights[row] -= factor[below, row] * weights[below]
        weights[row] *= factor[row, row]
