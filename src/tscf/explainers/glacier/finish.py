"""Leave no stretch or channel that could be undone, and no answer that noise would undo."""

import numpy as np

from tscf.data.arrays import Floats
from tscf.explainers.glacier.objective import Objective, OutOfBudgetError, Point
from tscf.models.batching import chunks
from tscf.query import NOISE

# Noisy copies that an answer must survive, and how much stronger their noise is than `NOISE`. More
# of either makes answers safer, and longer.
N_COPIES, NOISE_FACTOR = 12, 1.25
# Factors on a change that does not survive. Larger ones would no longer look like the data.
LENGTHENINGS = (1.1, 1.25, 1.5, 2.0)


def prune(objective: Objective) -> bool:
    """Undo stretches and channels while the goal stays met, and tell whether any went."""
    first = objective.best
    while True:
        before, moved = objective.best, objective.best.position.reshape(objective.space.grid) != 0
        stretch_of = (np.diff(moved, prepend=False) & moved).cumsum().reshape(moved.shape) * moved
        channel_of = (moved.any(axis=1).cumsum()[:, None]) * moved
        # Where each channel holds one stretch, the two are the same.
        for part_of in (channel_of, stretch_of)[bool(channel_of.max() == stretch_of.max()) :]:
            if objective.best is before and part_of.max() > 1:
                _undo(objective, part_of.ravel() - 1)
        if objective.best is before:
            return before is not first


def _undo(objective: Objective, part_of: Floats) -> None:
    """Undo each numbered part alone, and then those that could go, together."""
    position = objective.best.position
    for rows in chunks(int(part_of.max()) + 1, len(position)):
        parts = position * (part_of == np.arange(rows.start, rows.stop)[:, None])
        measures = objective.offer(position - parts)
        spare = np.argsort(-measures)[: np.count_nonzero(measures >= objective.required)]
        if len(spare) > 1:
            objective.offer(position - np.cumsum(parts[spare], axis=0)[1:])


def outlast_noise(objective: Objective) -> bool:
    """Lengthen the change until noisy copies stay valid too, and tell whether that took any."""
    query, first = objective.query, objective.best
    draws = query.rng.standard_normal((N_COPIES, *query.x.shape), np.float32)
    noise = draws * (NOISE_FACTOR * NOISE * query.scale * ~query.missing)

    def survivors(series: Floats) -> int:
        if objective.affordable <= N_COPIES:
            raise OutOfBudgetError
        return int(query.goal.is_met(series + noise).sum())

    most = survivors(first.series)
    for factor in LENGTHENINGS:
        if most == N_COPIES:
            break
        (position,), (series,) = objective.space.allowed(factor * first.position[None])
        if (count := survivors(series)) > most and (
            measure := query.measure(series)[0]
        ) >= objective.required:
            most = count
            objective.accept(Point(position, series, measure))
    return objective.best is not first
