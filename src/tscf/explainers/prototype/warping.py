"""The DTW cost, by the paper's Algorithm 1: solve along a fixed path, find a new path, repeat."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Ints
from tscf.dtw import dtw_distance, dtw_path
from tscf.explainers.prototype.problem import Mix, Problem
from tscf.explainers.prototype.search.settle import mix_series, series_cost
from tscf.utils.deadline import Deadline

MAX_ITERATIONS = 30
MIN_IMPROVEMENT = 1e-9


class Warped(NamedTuple):
    """A mix at its true DTW cost, with the path from the counterfactual's times to x's."""

    mix: Mix
    path: Ints
    n_iterations: int = 1


@functools.cache
def compile_dtw() -> None:
    """Compile or load the DTW kernels, so that doing so never eats a call's time limit."""
    for function in (dtw_path, dtw_distance):
        function(np.zeros((1, 1)), np.zeros((1, 1)))


def diagonal_path(length: int) -> Ints:
    """Return the path that matches each time to itself."""
    return np.repeat(np.arange(length), 2).reshape(-1, 2)


def measure(problem: Problem, mix: Mix, window: int | None) -> Warped:
    """Return a mix with its best path and the cost along it."""
    series = mix_series(problem, mix.prototypes, mix.weights)
    root = np.sqrt(problem.weight)
    grid = problem.n_channels, -1
    path = dtw_path((series * root).reshape(grid), (problem.x * root).reshape(grid), window)[0]
    return Warped(mix._replace(cost=series_cost(along_path(problem, path), series)), path)


def along_path(problem: Problem, path: Ints) -> Problem:
    """Return the problem whose cost is the sum along `path`.

    A point that is matched to several of x's is drawn to their mean, as many times as strongly.
    """
    x = problem.x.reshape(problem.n_channels, -1)
    weight = problem.weight.reshape(x.shape)
    counts = np.bincount(path[:, 0])
    gaps = x[:, path[:, 1]] - x[:, path[:, 0]]
    anchor = np.add.reduceat(gaps, np.cumsum(counts) - counts, axis=1) / counts
    offset = weight[:, 0] @ ((gaps - anchor[:, path[:, 0]]) ** 2).sum(axis=1)
    return problem._replace(
        weight=(weight * counts).ravel(), anchor=anchor.ravel(), offset=float(offset)
    )


def alternate(
    problem: Problem,
    starts: list[Warped],
    solve: Callable[[Problem, Mix], Mix],
    window: int | None,
    deadline: Deadline,
) -> Warped:
    """Improve each start until its cost stops falling, and return the cheapest result."""
    diagonal = diagonal_path(len(problem.x) // problem.n_channels)
    solved, results = {diagonal.tobytes()}, []
    for current in starts:
        while current.n_iterations < MAX_ITERATIONS and not deadline.passed:
            if current.path.tobytes() in solved:
                break
            solved.add(current.path.tobytes())
            mix = solve(along_path(problem, current.path), current.mix)
            count = current.n_iterations + 1
            if not mix.cost < current.mix.cost * (1 - MIN_IMPROVEMENT):
                current = current._replace(n_iterations=count)
                break
            current = measure(problem, mix, window)._replace(n_iterations=count)
        results.append(current)
    return min(results, key=lambda result: result.mix.cost)
