"""Say an explanation in words."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.changes import channels_by_change, stretches

if TYPE_CHECKING:
    from tscf.result import Result

MAX_CHANNELS = 6
MAX_STRETCHES = 4
MAX_PROTOTYPES = 5


def describe(result: "Result") -> str:
    """Return what changed, where and by how much, the scores, and what is proved."""
    lines = [headline(result)]
    if not result.valid:
        lines.append(result.meta["reason"])
    if result.change.any():
        lines += _changes(result)
        lines += _prototypes(result)
        lines.append(
            f"The score for {result.target!r} goes from {result.original_confidence:.3f} to "
            f"{result.confidence:.3f}."
        )
        lines += _proof(result)
    if "solver_error" in result.meta:
        lines.append(
            f"The solver failed, so this is from the search. {result.meta['solver_error']}"
        )
    return "\n".join(lines)


def headline(result: "Result") -> str:
    """Return the outcome in one line."""
    move = f"from {result.original_label!r} to {result.target!r}"
    if result.valid and not result.change.any():
        return f"The series is already predicted {result.target!r}."
    outcome = {
        "optimal": f"Counterfactual {move}, proved closest",
        "found": f"Counterfactual {move}",
        "infeasible": f"No counterfactual {move} exists within the limits",
        "not_found": f"No counterfactual {move} was found",
    }[result.status]
    if "error" in result.meta:
        outcome = "This series could not be explained"
    return f"{outcome} ({result.meta['method']})."


def channel_name(channel: Any) -> str:
    """Return how a channel is called in words and pictures."""
    return f"channel {channel}" if isinstance(channel, int) else str(channel)


def _changes(result: "Result") -> list[str]:
    change = result.change
    moved = channels_by_change(change)
    channels = f" in {len(moved)} of {len(change)} channels" if len(change) > 1 else ""
    subject = "It changes" if result.valid else f"The best attempt, still {result.label!r}, changes"
    lines = [
        f"{subject} {np.count_nonzero(change)} of {change.size} points{channels}, "
        f"by {np.linalg.norm(change):.3g} in Euclidean distance:"
    ]
    for channel in moved[:MAX_CHANNELS]:
        name = f"{channel_name(result.axes.channels[channel])}: " if len(change) > 1 else ""
        lines.append(f"  {name}{_stretches(change[channel], result.axes.times)}")
    if len(moved) > MAX_CHANNELS:
        lines.append(f"  and {len(moved) - MAX_CHANNELS} more channels, by less")
    return lines


def _stretches(change: Floats, times: Any) -> str:
    runs = np.concatenate([stretches(change > 0), stretches(change < 0)])
    energy = np.concatenate([[0], np.cumsum(change**2)])
    largest = runs[np.argsort(energy[runs[:, 0]] - energy[runs[:, 1]], kind="stable")]
    parts = []
    for start, stop in sorted(largest[:MAX_STRETCHES].tolist()):
        peak = np.abs(change[start:stop]).max()
        way = "up" if change[start] > 0 else "down"
        if stop - start == 1:
            parts.append(f"{way} {peak:.3g} at {times[start]}")
        else:
            parts.append(f"{way} as much as {peak:.3g} over {times[start]} to {times[stop - 1]}")
    if len(runs) > MAX_STRETCHES:
        parts.append(f"{len(runs) - MAX_STRETCHES} smaller")
    return "; ".join(parts)


def _prototypes(result: "Result") -> list[str]:
    rows = list(result.meta.get("prototypes", ()))
    if not rows:
        return []
    parts = [f"{row}" for row in rows[:MAX_PROTOTYPES]]
    if "weights" in result.meta:
        weights = np.reshape(result.meta["weights"], (len(rows), -1))
        most = "up to " if np.count_nonzero(weights.any(axis=0)) > 1 else ""
        parts = [f"{row} (weight {most}{w.max():.3g})" for row, w in zip(parts, weights)]
    more = f" and {len(rows) - MAX_PROTOTYPES} more" if len(rows) > MAX_PROTOTYPES else ""
    return [f"It moves toward reference series {', '.join(parts)}{more}."]


def _proof(result: "Result") -> list[str]:
    if not result.valid:
        return []
    verdict = "Proved closest" if result.status == "optimal" else "Not proved closest"
    if "objective" not in result.meta or "lower_bound" not in result.meta:
        return [f"{verdict}."]
    return [
        f"{verdict}: it costs {result.meta['objective']:.5g}, and no allowed mix costs less than "
        f"{result.meta['lower_bound']:.5g}."
    ]
