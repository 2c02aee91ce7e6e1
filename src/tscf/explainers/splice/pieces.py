"""Pieces, the series that they make, and what they cost.

A piece moves steps ``start <= t < stop`` of one channel toward a donor, a real series:

    y[t] = x[t] + weight * rise(t) * fall(t) * (donor[t + shift] - x[t])

`rise` and `fall` are smoothsteps from 0 to 1. Each is as long as it takes to close the gap at its
edge in steps no larger than the two series take themselves, so no seam shows. A set of pieces costs

    L2 * points ** POINTS_POWER * pieces ** PIECES_POWER

which has no units to balance. L2 is in channel spreads.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.splice.surrogate import stump_evidence, stump_table
from tscf.limits import Linked
from tscf.query import Query
from tscf.utils.jit import kernel, subroutine

# Higher powers buy fewer points and fewer pieces with a longer change.
POINTS_POWER, PIECES_POWER = 0.8, 0.7
# The steepest taper, in root-mean-square steps of the series. Steeper ones save points, but show.
TAPER_SLOPE = 2.0

Records = NDArray[Any]
PIECE = np.dtype(
    [*((name, "i8") for name in ("channel", "start", "stop", "donor", "shift")), ("weight", "f8")]
)
POINT = np.dtype(
    [(name, "f8") for name in ("x", "lower", "upper", "slope", "centre", "width", "is_open")]
)
# `linked` is the next channel of a group, or -1. A code, such as one-hot, is copied, not blended.
CHANNEL = np.dtype([("scale", "f8"), ("linked", "i8"), ("leader", "i8"), ("is_code", "i8")])
# The sums that describe a piece, and so a set of them. The last two are the surrogate's terms.
SQUARES, POINTS, COUNT, STUMPS, LINEAR = range(5)


class Material(NamedTuple):
    """All that the kernels know of one query."""

    points: Records  # (C, T) of POINT
    channels: Records  # (C,) of CHANNEL
    donors: Floats  # (B, C, longest), NaN where there is nothing to copy
    tapers: Floats  # (B, C): the largest step that a taper may add
    stumps: Floats  # (C, T, bins + 1)


def gather(query: Query, chosen: Ints) -> Material:
    """Return the material for pieces from the `chosen` prototypes."""
    x, limits = query.x, query.constraints
    points, channels = np.zeros(x.shape, POINT), np.zeros(len(x), CHANNEL)
    points["x"], points["lower"], points["upper"] = x, limits.lower, limits.upper
    # A piece runs across a gap, where no seam can show, but ends at any other frozen point.
    points["is_open"] = limits.editable | query.gaps & limits.editable.any(axis=1, keepdims=True)
    points["slope"], points["centre"], points["width"], stumps = stump_table(query)
    channels["scale"], channels["linked"], channels["leader"] = query.scale.T, -1, range(len(x))
    linked = limits.find(Linked)
    for group, codes in zip(linked.groups, linked.codes) if linked else ():
        channels["linked"][group[:-1]], channels["leader"][group] = group[1:], group[0]
        channels["is_code"][group] = codes is not None
    steps = np.maximum(_typical_step(query.prototypes[chosen], query), _typical_step(x, query))
    tapers = TAPER_SLOPE * np.maximum(steps, np.maximum(limits.step, 1e-9 * query.scale).T)
    return Material(points, channels, np.ascontiguousarray(query.donors[chosen]), tapers, stumps)


def _typical_step(series: Floats, query: Query) -> Floats:
    counted = ~(query.missing[:, 1:] | query.missing[:, :-1])
    return np.sqrt((np.diff(series) ** 2 * counted).sum(-1) / np.maximum(counted.sum(-1), 1))


@subroutine
def log_cost(squares: Any, points: Any, count: Any) -> Any:
    """Return the logarithm of the cost, from the sums over a set of pieces."""
    logs = np.log(np.abs(squares) + 1e-300) / 2 + POINTS_POWER * np.log(points + 1e-300)
    return logs + PIECES_POWER * np.log(count + 1e-300)


@subroutine
def overlap(one: Any, other: Any) -> Any:
    """Tell whether two pieces share a point."""
    in_time = (one["start"] < other["stop"]) & (other["start"] < one["stop"])
    return in_time & (one["channel"] == other["channel"])


@subroutine
def trim(piece: Any, material: Material) -> None:
    """Cut a piece down to the run round its middle that x lets change and the donor has."""
    points, channels, donors = material.points, material.channels, material.donors
    c, middle = piece.channel, (piece.start + piece.stop) // 2
    while c >= 0:
        for t in range(piece.start, piece.stop):
            point, source = points[c, t], t + piece.shift
            value = donors[piece.donor, c, source] if 0 <= source < donors.shape[2] else np.nan
            fits = point.lower <= value <= point.upper if channels[c].is_code else value == value
            if not (fits and point.is_open):
                if t >= middle:
                    piece.stop = t
                    break
                piece.start = t + 1
        c = channels[c].linked


@subroutine
def apply(piece: Any, material: Material, out: Floats, sums: Floats) -> None:
    """Write a piece's values into the series `out`, and its sums into `sums`."""
    points, channels, donors, tapers, stumps = material
    c, start, stop, shift = piece.channel, piece.start, piece.stop, piece.shift
    squares = size = count = evidence = linear = 0.0
    while c >= 0 and start < stop:
        weight, rise, fall, scale = 1.0, 1.0, 1.0, channels[c].scale
        if not channels[c].is_code:
            weight, taper = piece.weight, tapers[piece.donor, c]
            first, last = (
                donors[piece.donor, c, start + shift],
                donors[piece.donor, c, stop - 1 + shift],
            )
            if start > 0:
                rise = _pace(points[c, start - 1].x, points[c, start].x, first, weight, taper)
            if stop < points.shape[1]:
                fall = _pace(points[c, stop].x, points[c, stop - 1].x, last, weight, taper)
        for t in range(start, stop):
            point = points[c, t]
            share = weight * _smoothstep((t - start + 1) * rise) * _smoothstep((stop - t) * fall)
            value = point.x + share * (donors[piece.donor, c, t + shift] - point.x)
            out[c, t] = value = min(max(value, point.lower), point.upper)
            squares += ((value - point.x) / scale) ** 2
            linear += point.slope * (value - point.x)
            evidence += stump_evidence(stumps, c, t, value - point.centre, point.width)
        size, count, c = size + stop - start, count + 1, channels[c].linked
    sums[SQUARES], sums[POINTS], sums[COUNT] = squares, size, count
    sums[STUMPS], sums[LINEAR] = evidence, linear


@subroutine
def _pace(outside: float, edge: float, donor: float, weight: float, taper: float) -> float:
    """Return one over a taper's length. Where x itself jumps, the gap may need no closing."""
    change = weight * (donor - edge)
    # A smoothstep is 1.5 times as steep in its middle as on average.
    return min(1.0, taper / (1.5 * min(abs(change), abs(edge + change - outside))))


@subroutine
def _smoothstep(share: float) -> float:
    return 1.0 if share >= 1 else share * share * (3 - 2 * share)


@kernel
def blend(pieces: Records, sets: Bools, material: Material, batch: Floats, sums: Floats) -> None:
    """Write each set of pieces into its copy of x in `batch`, and each piece's sums into `sums`.

    Row i of `sets` marks the pieces of series i. The last row of `batch` is for scratch.
    """
    for j in range(len(pieces)):
        piece = pieces[j]
        apply(piece, material, batch[-1], sums[j])
        for i in range(len(sets)):
            c = piece.channel if sets[i, j] else -1
            while c >= 0:
                for t in range(piece.start, piece.stop):
                    batch[i, c, t] = batch[-1, c, t]
                c = material.channels[c].linked
