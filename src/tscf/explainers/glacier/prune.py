"""Leave no stretch or channel that could be undone, by backward elimination.

Each part ``p`` of a feasible change ``d`` is spare if ``measure(x + d - p) >= required``. The spare
parts are then undone together, the least missed first, for as far as that stays feasible.
"""

import numpy as np

from tscf.data.arrays import Ints
from tscf.data.changes import number_stretches
from tscf.explainers.glacier.objective import Objective
from tscf.models.batching import chunks


def prune(objective: Objective) -> bool:
    """Undo stretches and channels while the goal stays met, and tell whether any went."""
    first = objective.best
    while True:
        before, moved = objective.best, objective.best.position.reshape(objective.space.grid) != 0
        stretch_of = number_stretches(moved)
        channel_of = (moved.any(axis=1).cumsum()[:, None]) * moved
        # Where each channel holds one stretch, the two are the same.
        for part_of in (channel_of, stretch_of)[bool(channel_of.max() == stretch_of.max()) :]:
            if objective.best is before and part_of.max() > 1:
                _undo(objective, part_of.ravel() - 1)
        if objective.best is before:
            return before is not first


def _undo(objective: Objective, part_of: Ints) -> None:
    """Undo each numbered part alone, and then those that could go, together."""
    position = objective.best.position
    for rows in chunks(int(part_of.max()) + 1, len(position)):
        parts = position * (part_of == np.arange(rows.start, rows.stop)[:, None])
        measures = objective.offer(position - parts)
        spare = np.argsort(-measures)[: np.count_nonzero(measures >= objective.required)]
        if len(spare) > 1:
            objective.offer(position - np.cumsum(parts[spare], axis=0)[1:])
