"""Branch and bound in the plane of two prototypes' weights. This is exact.

A threshold is a straight line in the plane of ``(a, b)``, and the cost is a quadratic form. A
polygon is dropped if its cheapest point is too dear or its best leaves fall short, and is otherwise
cut along a threshold (Sutherland and Hodgman, 1974). Both halves keep the line itself, so no sliver
is lost and the bounds stay true. A mix only counts once its series has been scored.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.prototype.boxes import ROUNDING, tested_points
from tscf.explainers.prototype.problem import Problem
from tscf.explainers.prototype.rays import none_negative
from tscf.models.compiled.forest import LEAF
from tscf.utils.jit import allocating, subroutine

# Past any of these a polygon stays open, which lowers the bound. More take memory or time.
MAX_VERTICES, MAX_DEPTH, MAX_WORK = 24, 128, 20_000_000
# How far a candidate moves from the cheapest point toward the polygon's centre, in turn.
INWARD_STEPS = (1e-7, 1e-4, 1e-2, 0.0)


class Stack(NamedTuple):
    """The polygons still to search, and scratch space."""

    points: Ints  # the points that the trees test
    vertices: Floats  # (depth, MAX_VERTICES, 2)
    sizes: Ints
    lower: Floats  # (depth, P): the values that each tested point can take in the polygon
    upper: Floats
    spare: Floats  # one more polygon
    steps: Floats  # (2, P): the two directions
    cheapest: Floats  # the series at the polygon's cheapest point
    margins: Floats  # (3, margins): at that point, the best in this tree, the best in all trees
    nodes: Ints
    forks: Ints  # by tree: the first split on the way down that the polygon straddles
    gains: Floats
    tally: Floats  # (P, 2): the gain that waits on each point, and its moment about the thresholds


@allocating
def make_stack(problem: Problem) -> Stack:
    """Return an empty stack that fits `problem`."""
    forest, n_points = problem.forest, len(problem.x)
    return Stack(
        tested_points(forest, n_points),
        np.empty((MAX_DEPTH, MAX_VERTICES, 2)),
        np.empty(MAX_DEPTH, np.int64),
        np.empty((MAX_DEPTH, n_points)),
        np.empty((MAX_DEPTH, n_points)),
        np.empty((MAX_VERTICES, 2)),
        np.empty((2, n_points)),
        np.empty(n_points),
        np.empty((3, len(forest.bias))),
        np.empty(len(forest.feature) + 1, np.int64),
        np.empty(len(forest.roots), np.int64),
        np.empty(len(forest.roots)),
        np.empty((n_points, 2)),
    )


@subroutine
def search_polygon(
    problem: Problem,
    pair: tuple[int, int],
    gram: Floats,
    corners: Floats,
    cutoff: tuple[float, float],
    stack: Stack,
) -> tuple[tuple[float, float, float], float, int]:
    """Return a sector's best cost with its weights, a bound on what stayed open, and the work.

    `cutoff` is the cost to beat, and the relative gap by which each later mix must improve on it.
    """
    x, steps, spare, (limit, gap) = problem.x, stack.steps, stack.spare, cutoff
    best, unresolved, work = (np.inf, 0.0, 0.0), np.inf, len(x) + 30
    stack.sizes[0] = _allowed_part(problem, pair, corners, stack)
    for point in stack.points:
        stack.lower[0, point], stack.upper[0, point] = problem.lower[point], problem.upper[point]
    depth = 0
    while depth >= 0:
        polygon, lower, upper = stack.vertices[depth], stack.lower[depth], stack.upper[depth]
        square, a, b = _cheapest_point(polygon, stack.sizes[depth], gram)
        if problem.channel_penalty + square >= limit:
            depth -= 1
            continue
        if square > 0:  # Everything beyond the disc's tangent is too dear.
            along = gram[0] * a + gram[1] * b, gram[1] * a + gram[2] * b
            reach = np.sqrt(square) * np.sqrt(limit - problem.channel_penalty)
            stack.sizes[depth] = _clip(
                polygon, stack.sizes[depth], along[0], along[1], reach, spare
            )
        size = stack.sizes[depth]
        for point in stack.points:
            least, most = np.inf, -np.inf
            for vertex in range(size):
                step = polygon[vertex, 0] * steps[0, point] + polygon[vertex, 1] * steps[1, point]
                least, most = min(least, step), max(most, step)
            error = ROUNDING * (abs(x[point]) + abs(least) + abs(most)) * (least != 0 or most != 0)
            low, high = lower[point], upper[point]
            lower[point] = low = min(max(low, x[point] + least - error), high)
            upper[point] = high = max(min(high, x[point] + most + error), low)
            at = x[point] + a * steps[0, point] + b * steps[1, point]
            stack.cheapest[point] = min(max(at, low), high)
        fork, visited = _bound_and_fork(problem, stack, depth)
        work += visited + len(stack.points) * size // 2
        if none_negative(stack.margins[0]):
            found = _step_inside(problem, stack, depth, a, b)
            if found[0] < best[0]:
                best, limit = found, min(limit, found[0] * (1 - gap))
            if problem.channel_penalty + square < limit:
                unresolved = min(unresolved, problem.channel_penalty + square)
        if fork == LEAF:
            depth -= 1
        elif depth + 1 == MAX_DEPTH or work > MAX_WORK:
            unresolved, depth = min(unresolved, problem.channel_penalty + square), depth - 1
        else:
            _split(problem, stack, depth, fork)
            depth += 1
    return best, unresolved, work


@subroutine
def _allowed_part(problem: Problem, pair: tuple[int, int], corners: Floats, stack: Stack) -> int:
    """Put the part of a sector that obeys every linear condition at the stack's bottom."""
    x, steps, polygon, spare = problem.x, stack.steps, stack.vertices[0], stack.spare
    polygon[0, 0] = polygon[0, 1] = 0.0
    for vertex in (1, 2):
        polygon[vertex, 0], polygon[vertex, 1] = corners[vertex + 1, 0], corners[vertex + 1, 1]
    size = _clip(polygon, 3, 1.0, 1.0, 1.0, spare)
    # Keep what lies beyond the inner chord.
    across, up = corners[1, 1] - corners[0, 1], corners[0, 0] - corners[1, 0]
    size = _clip(polygon, size, -across, -up, -across * corners[0, 0] - up * corners[0, 1], spare)
    for point in range(len(x)):
        one, other = problem.prototypes[pair[0], point], problem.prototypes[pair[1], point]
        steps[0, point], steps[1, point] = first, second = one - x[point], other - x[point]
        if max(one, other) > problem.upper[point]:
            size = _clip(polygon, size, first, second, problem.upper[point] - x[point], spare)
        if min(one, other) < problem.lower[point]:
            size = _clip(polygon, size, -first, -second, x[point] - problem.lower[point], spare)
    for column in range(len(problem.shortfall)):
        first = second = 0.0
        for point in range(len(x)):
            first += problem.slopes[column, point] * steps[0, point]
            second += problem.slopes[column, point] * steps[1, point]
        size = _clip(polygon, size, -first, -second, -problem.shortfall[column], spare)
    return size


@subroutine
def _clip(
    polygon: Floats, size: int, first: float, second: float, most: float, spare: Floats
) -> int:
    """Keep the part where ``first * a + second * b <= most``, and return its vertex count."""
    count = 0
    for vertex in range(size):
        following = vertex + 1 if vertex + 1 < size else 0
        a0, b0 = polygon[vertex, 0], polygon[vertex, 1]
        a1, b1 = polygon[following, 0], polygon[following, 1]
        over0, over1 = first * a0 + second * b0 - most, first * a1 + second * b1 - most
        inside0 = over0 <= 1e-13 * (abs(first * a0) + abs(second * b0))
        inside1 = over1 <= 1e-13 * (abs(first * a1) + abs(second * b1))
        if count + 2 > MAX_VERTICES:  # Leaving the polygon whole only loosens the bound.
            return size
        if inside0:
            spare[count, 0], spare[count, 1] = a0, b0
            count += 1
        if inside0 != inside1 and min(over0, over1) < 0 < max(over0, over1):
            share = over0 / (over0 - over1)
            spare[count, 0], spare[count, 1] = a0 + share * (a1 - a0), b0 + share * (b1 - b0)
            count += 1
    for vertex in range(count):
        polygon[vertex, 0], polygon[vertex, 1] = spare[vertex, 0], spare[vertex, 1]
    return count


@subroutine
def _cheapest_point(polygon: Floats, size: int, gram: Floats) -> tuple[float, float, float]:
    """Return the least square over the polygon and its weights. It lies on an edge."""
    best = np.inf, 0.0, 0.0
    for vertex in range(size):
        following = vertex + 1 if vertex + 1 < size else 0
        a, b = polygon[vertex, 0], polygon[vertex, 1]
        da, db = polygon[following, 0] - a, polygon[following, 1] - b
        along = gram[0] * da + gram[1] * db, gram[1] * da + gram[2] * db
        length = along[0] * da + along[1] * db
        share = min(max(-(along[0] * a + along[1] * b) / length, 0.0), 1.0) if length > 0 else 0.0
        a, b = a + share * da, b + share * db
        square = max(gram[0] * a * a + 2 * gram[1] * a * b + gram[2] * b * b, 0.0)
        best = (square, a, b) if square < best[0] else best
    return best


@subroutine
def _bound_and_fork(problem: Problem, stack: Stack, depth: int) -> tuple[int, int]:
    """Fill `stack.margins`. Return the split to cut along (LEAF for none), and the work."""
    forest, margins, nodes = problem.forest, stack.margins, stack.nodes
    lower, upper, n_margins = stack.lower[depth], stack.upper[depth], len(forest.bias)
    for column in range(n_margins):
        margins[0, column] = margins[2, column] = forest.bias[column]
    visited = 0
    for tree in range(len(forest.roots)):
        nodes[0], n_pending, home, fork = forest.roots[tree], 1, LEAF, LEAF
        while n_pending:
            n_pending -= 1
            node = nodes[n_pending]
            while forest.feature[node] != LEAF:
                visited += 1
                point, threshold = forest.feature[node], forest.threshold[node]
                side = int(stack.cheapest[point] > threshold)
                if lower[point] <= threshold < upper[point]:
                    nodes[n_pending], n_pending = forest.children[node, 1 - side], n_pending + 1
                    fork = node if fork == LEAF else fork
                node = forest.children[node, side]
            for column in range(n_margins):
                value = forest.value[node, column]
                margins[1, column] = value if home == LEAF else max(margins[1, column], value)
            home = node if home == LEAF else home
        stack.forks[tree], stack.gains[tree] = fork, 0.0
        for column in range(n_margins):
            margins[0, column] += forest.value[home, column]
            margins[2, column] += margins[1, column]
            stack.gains[tree] += margins[1, column] - forest.value[home, column]
    if none_negative(margins[0]) or not none_negative(margins[2]):
        return LEAF, visited

    # Cut the point on which most gain waits, at the threshold nearest that gain's centre.
    tally, busiest = stack.tally, stack.points[0]
    for point in stack.points:
        tally[point, 0] = tally[point, 1] = 0.0
    for tree in range(len(forest.roots)):
        if stack.gains[tree] > 0:
            point = forest.feature[stack.forks[tree]]
            tally[point, 0] += stack.gains[tree]
            tally[point, 1] += stack.gains[tree] * forest.threshold[stack.forks[tree]]
            busiest = point if tally[point, 0] > tally[busiest, 0] else busiest
    centre, chosen, nearest = tally[busiest, 1] / tally[busiest, 0], LEAF, np.inf
    for fork in stack.forks:
        if (
            fork != LEAF
            and forest.feature[fork] == busiest
            and abs(forest.threshold[fork] - centre) < nearest
        ):
            chosen, nearest = fork, abs(forest.threshold[fork] - centre)
    return chosen, visited


@subroutine
def _split(problem: Problem, stack: Stack, depth: int, fork: int) -> None:
    """Cut the top polygon along a split. The side away from its cheapest point goes on top."""
    point, threshold = problem.forest.feature[fork], problem.forest.threshold[fork]
    size = stack.sizes[depth]
    for vertex in range(size):
        for axis in range(2):
            stack.vertices[depth + 1, vertex, axis] = stack.vertices[depth, vertex, axis]
    for other in stack.points:
        stack.lower[depth + 1, other] = stack.lower[depth, other]
        stack.upper[depth + 1, other] = stack.upper[depth, other]
    below = depth + int(stack.cheapest[point] > threshold)
    above = 2 * depth + 1 - below
    first, second, room = stack.steps[0, point], stack.steps[1, point], threshold - problem.x[point]
    stack.sizes[below] = _clip(stack.vertices[below], size, first, second, room, stack.spare)
    stack.sizes[above] = _clip(stack.vertices[above], size, -first, -second, -room, stack.spare)
    stack.upper[below, point] = threshold
    stack.lower[above, point] = np.nextafter(threshold, np.inf)


@subroutine
def _step_inside(
    problem: Problem, stack: Stack, depth: int, a: float, b: float
) -> tuple[float, float, float]:
    """Return the cost and weights of a feasible mix just inside the polygon from ``(a, b)``."""
    x, polygon, size = problem.x, stack.vertices[depth], stack.sizes[depth]
    for step in INWARD_STEPS:
        first, second, cost = (1 - step) * a, (1 - step) * b, problem.channel_penalty
        for vertex in range(size):
            first += step * polygon[vertex, 0] / size
            second += step * polygon[vertex, 1] / size
        for point in range(len(x)):
            change = first * stack.steps[0, point] + second * stack.steps[1, point]
            value = min(max(x[point] + change, problem.lower[point]), problem.upper[point])
            stack.cheapest[point] = stack.lower[depth, point] = stack.upper[depth, point] = value
            cost += problem.weight[point] * change**2
        _bound_and_fork(problem, stack, depth)
        if none_negative(stack.margins[0]):
            return cost, max(first, 0.0), max(second, 0.0)
    return np.inf, 0.0, 0.0
