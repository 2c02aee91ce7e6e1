"""What a batch of answers says about the model: where it needs change, for each direction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.data.changes import stretches
from tscf.reporting import phrases
from tscf.result import Result

# A point counts as changed from this share of its answer's largest change, both in spreads. Less
# would count every point of an answer that moves the whole series; more would drop second pieces.
MATERIAL_SHARE = 0.4
# A stretch runs for as long as it is changed this often, relative to its channel's busiest step.
STRETCH_SHARE = 0.5


class Direction(NamedTuple):
    """The valid answers that lead from one class to another, or from one side into a range.

    `times` are those of the series or, where they differ, step numbers.
    """

    name: str
    results: list[Result]
    channels: tuple[Any, ...]
    times: Any

    def mean_change(self) -> Floats:
        """Return the ``(C, T)`` mean change in spreads, over the series that have a value there."""
        total, count = np.zeros((2, len(self.channels), len(self.times)))
        for result in self.results:
            steps = np.s_[:, : result.missing.shape[1]]
            total[steps] += result.change / result.scale
            count[steps] += ~result.missing
        return total / np.where(count > 0, count, np.nan)


class Need(NamedTuple):
    """A stretch of one channel that a direction's answers change; see `metrics.rank_changes`."""

    channel: int
    start: int
    stop: int
    share: float
    channel_share: float
    mean_change: float
    up: float


def directions(results: Sequence[Result]) -> list[Direction]:
    """Group the valid answers that change something, the largest group first."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.valid and result.change.any():
            groups.setdefault(direction_name(result), []).append(result)
    used = [result for group in groups.values() for result in group]
    if not used:
        return []
    axes = used[0].axes
    if any(result.axes.channels != axes.channels for result in used):
        raise ValueError("The explanations have different channels, so they cannot be summed up.")
    times = axes.times
    if not all(r.axes.times is times or np.array_equal(r.axes.times, times) for r in used):
        times = np.arange(max(len(result.axes.times) for result in used))
    found = [Direction(name, group, axes.channels, times) for name, group in groups.items()]
    return sorted(found, key=lambda direction: -len(direction.results))


def direction_name(result: Result) -> str:
    """Return "from 'a' to 'b'" or, for a range, such words as "up to at least 90"."""
    target = phrases.target_text(result)
    if not result.is_range:
        return f"from {result.original_label!r} to {target}"
    low, high = result.range_ends
    is_low, is_high = (result.original_label < low).any(), (result.original_label > high).any()
    return f"{'' if is_low == is_high else 'up ' if is_low else 'down '}to {target}"


def needs(direction: Direction) -> list[Need]:
    """Return the stretches that a direction's answers change, the most often changed first."""
    moves: list[list[Floats]] = [[] for _ in direction.channels]
    for result in direction.results:
        size = np.abs(result.change / result.scale)
        change = np.where(size >= MATERIAL_SHARE * size.max(), result.change, 0.0)
        for channel in np.flatnonzero(change.any(axis=1)):
            moves[channel].append(
                np.pad(change[channel], (0, len(direction.times) - size.shape[1]))
            )
    found, total, scale = [], len(direction.results), direction.results[0].scale
    for channel, rows in enumerate(moves):
        if not rows:
            continue
        change = np.array(rows)
        often = np.count_nonzero(change, axis=0)
        for start, stop in stretches(_bridged(often >= STRETCH_SHARE * often.max())).tolist():
            part = change[:, start:stop]
            moved, share = part[part != 0], part.any(axis=1).sum() / total
            need = Need(
                channel, start, stop, share, len(rows) / total, moved.mean(), (moved > 0).mean()
            )
            found.append((-share, -((moved / scale[channel]) ** 2).sum(), need))
    return [need for *_, need in sorted(found)]


def _bridged(marked: Bools) -> Bools:
    """Join stretches that lie close together, as the peaks of an oscillation do."""
    joined, runs = marked.copy(), stretches(marked)
    for start, stop in zip(runs[:-1, 1], runs[1:, 0]):
        joined[start:stop] = stop - start <= 1 + len(marked) // 25
    return joined
