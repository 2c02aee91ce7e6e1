"""The DTW cost, by Algorithm 1 of Carrizosa et al. (2023).

Along a fixed warping path the cost is a weighted sum of squares, so the other searches apply.
Solve along the path, find the result's best path, and repeat. Neither step raises the cost, and
the end is a local optimum.
"""

from collections.abc import Callable

import numpy as np

from tscf.data.arrays import Ints
from tscf.dtw import dtw_path
from tscf.explainers.prototype.problem import Mix, Problem
from tscf.explainers.prototype.rays import cheapest_rays
from tscf.utils.deadline import Deadline

# Two or three iterations are usual; these only end a crawl.
MAX_ITERATIONS, MIN_IMPROVEMENT = 30, 1e-9
# Each further start is a whole alternation. They are picked from the cheapest rays, as many as
# this number of DTW cells can measure.
N_EXTRA_STARTS, MAX_RAYS_MEASURED, MAX_CELLS_MEASURED = 3, 48, 5_000_000


def low_dtw_rays(problem: Problem, window: int | None, deadline: Deadline) -> list[Mix]:
    """Return the feasible rays with the lowest true DTW cost, as further starts."""
    count = min(MAX_RAYS_MEASURED, MAX_CELLS_MEASURED // len(problem.x) ** 2)
    if problem.n_channels > 1 or deadline.passed:
        return []
    rays = cheapest_rays(problem, problem.nearest_first()[: 4 * count], np.inf, 3.0)[:count]
    return sorted(rays, key=lambda mix: _priced(problem, mix, window)[0].cost)[:N_EXTRA_STARTS]


def diagonal_path(length: int) -> Ints:
    """Return the path that matches each time to itself."""
    return np.repeat(np.arange(length), 2).reshape(-1, 2)


def _priced(problem: Problem, mix: Mix, window: int | None) -> tuple[Mix, Ints]:
    """Return a mix at its DTW cost, and the path from its times to x's."""
    series, root = problem.series(mix), np.sqrt(problem.weight)
    path = dtw_path(
        problem.by_channel(series * root), problem.by_channel(problem.x * root), window
    )[0]
    return mix._replace(cost=along_path(problem, path).cost(series)), path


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
    starts: list[Mix],
    solve: Callable[[Problem, Mix], Mix],
    window: int | None,
    deadline: Deadline,
) -> tuple[Mix, int]:
    """Improve each feasible start until it stalls. Return the best, and its iterations."""
    solved, results = {diagonal_path(len(problem.x) // problem.n_channels).tobytes()}, []
    for start in (start for start in starts if start.cost < np.inf):
        (current, path), count = _priced(problem, start, window), 1
        while count < MAX_ITERATIONS and path.tobytes() not in solved and not deadline.passed:
            solved.add(path.tobytes())
            mix, count = solve(along_path(problem, path), current), count + 1
            if mix.cost < current.cost * (1 - MIN_IMPROVEMENT):
                current, path = _priced(problem, mix, window)
        results.append((current, count))
    return min(results, key=lambda result: result[0].cost)
