"""The height of one part of the median cycle, which is changed alike in every cycle.

The median cycle of each real series is brought to the length, the phase and the size of that of
`x`. The change is then the difference from their median, over the part where it stands out.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from tscf.data.arrays import Floats, Ints
from tscf.edits.cycles import Cycles, best_turn, resized
from tscf.edits.traits import Comparison, Examples, Trait, centre_and_spread
from tscf.edits.words import Record, Words, up_or_down

PRICE = 1.3
# The parts of a cycle to try, and the most alike real series that the whole cycle may follow.
N_PARTS, N_NEAREST = 3, 5
# A part ends where the difference has stayed below this share of its peak for a twelfth of a cycle.
PART_EDGE = 0.35


def traits(case: Comparison) -> Iterator[Trait]:
    for cycles in case.rhythms:
        own = cycles.shape(case.x)
        size, channels = own.shape[1], list(cycles.channels)
        wanted, unwanted = (shapes_like(own, e, cycles) for e in (case.wanted, case.unwanted))
        sized = at_size_of(own, wanted, channels), at_size_of(own, unwanted, channels)
        centre, spread = centre_and_spread(sized[0])
        gaps, scale = np.abs(centre - own)[channels], case.scale[channels, None]
        # A difference counts by its size, and by how well the real series agree there.
        weights = gaps**2 / (scale * (spread[channels] + 0.03 * scale))
        strength = np.sqrt(
            np.abs(uniform_filter1d(weights.sum(axis=0), size // 24 | 1, mode="wrap"))
        )
        least = PART_EDGE * strength.max()
        for _ in range(N_PARTS):
            if strength.max() <= least:
                break
            lags = _part(strength, int(strength.argmax()))
            strength[lags % size] = 0.0
            yield part_trait(case, cycles, own, *sized, lags)
        whole = np.arange(size) - size // 3
        yield part_trait(case, cycles, own, *sized, whole)
        distances = (((wanted - own) / case.scale[:, None])[:, channels] ** 2).sum(axis=(1, 2))
        yield part_trait(
            case, cycles, own, wanted[np.argsort(distances)[:N_NEAREST]], unwanted, whole
        )


def say(edit: Record, words: Words) -> str:
    cycles, lobes = f"all {edit['n_cycles']} cycles{words.when}", edit["lobes"]
    rest = "; and by less elsewhere in the cycle" * (edit.get("elsewhere", 0) > 0.15)
    if len(lobes) == 1:
        part = _lags(edit, words, *lobes[0][:2])
        return f"in {cycles}, {part}: {words.by_channel(up_or_down)}{rest}"
    largest = max((after - before for before, after in edit["by_channel"]), key=abs)
    moves = (
        f"{up_or_down(0, share * largest)} {_lags(edit, words, first, last)}"
        for first, last, share in lobes
    )
    return f"reshape {cycles}{words.channels}: {'; '.join(moves)}{rest}"


def _lags(edit: Record, words: Words, first: float, last: float) -> str:
    """Return a part of the cycle: by the clock if it is a day, or else from its peak."""
    lags, peak = sorted({first, last}), f"the {edit['anchor']}"
    lead, start = "at" if len(lags) == 1 else "from", words.axes.times[edit["anchor_step"]]
    if words.rate and isinstance(start, datetime) and abs(edit["period"] / 86400 - 1) < 0.03:
        return f"{lead} " + " to ".join(f"{start + timedelta(seconds=lag):%H:%M}" for lag in lags)
    if not any(lags):
        return f"at {peak}"
    if lags[0] < 0 < lags[-1]:
        return f"from {words.times(-lags[0])} before to {words.times(lags[-1])} after {peak}"
    return f"{lead} {words.times(*map(abs, lags))} {'before' if lags[0] < 0 else 'after'} {peak}"


def _shapes(examples: Examples, lead: int) -> list[tuple[Floats, Cycles]]:
    return [(cycles.shape(series), cycles) for series, cycles in examples.cycles(lead)]


def _resized(examples: Examples, lead: int, size: int) -> tuple[Floats, Floats]:
    """Return the median cycles of real series at one length, and their median as a batch of one."""
    shapes = np.array([resized(*pair, size) for pair in examples.get(_shapes, lead)])
    if not len(shapes):
        return shapes, shapes
    return shapes, np.median(_turned(shapes, np.median(shapes, axis=0), [lead]), axis=0)[None]


def shapes_like(own: Floats, examples: Examples, cycles: Cycles) -> Floats:
    """Return the median cycles of real series at the length and the phase of `own`."""
    shapes, typical = examples.get(_resized, cycles.channels[0], own.shape[1])
    if not len(shapes):
        return own[None]
    # Each would line up with an unlike cycle in its own way, which would blur their median.
    return _turned(shapes, _turned(typical, own, cycles.channels)[0], cycles.channels)


def _turned(shapes: Floats, own: Floats, followers: Sequence[int]) -> Floats:
    """Line up ``(n, C, K)`` cycles with `own`, in time and in level."""
    channels, size = list(followers), own.shape[1]

    def rolled(turns: Floats) -> Floats:
        turned = fft.irfft(
            fft.rfft(shapes) * np.exp(-2j * np.pi * turns * fft.rfftfreq(size)), size
        )
        return np.asarray(turned + np.median(own - turned, axis=2, keepdims=True))

    together = rolled(best_turn(own[channels], shapes[:, channels])[:, None, None])
    if len(channels) == 1:
        return together
    # A channel that is merely late has the same shape, and its delay is another trait.
    alone = rolled(
        np.array([best_turn(own[[c]], shapes[:, [c]]) for c in range(len(own))]).T[..., None]
    )
    errors = [np.median(((each - own) ** 2).sum(axis=2), axis=0) for each in (alone, together)]
    return np.where((errors[0] < 0.3 * errors[1])[:, None], alone, together)


def at_size_of(own: Floats, shapes: Floats, channels: list[int]) -> Floats:
    """Scale each channel's cycles to the peaks of `own`, since their size is another trait."""
    level = np.median(own, axis=1, keepdims=True)
    peaks = np.abs(own - level).max(axis=1, keepdims=True)
    gains = peaks / (np.abs(shapes - level).max(axis=2, keepdims=True) + 1e-300)
    return level + gains.clip(1 / 3, 3) * (shapes - level)


def _part(gaps: Floats, middle: int) -> Ints:
    """Return the steps after the anchor, or before it, of the run of large `gaps` at a `middle`."""
    size, reach = len(gaps), max(len(gaps) // 12, 1)
    is_large = np.roll(gaps, size // 2 - middle) >= PART_EDGE * gaps[middle]
    steps = np.flatnonzero(is_large) - size // 2
    runs = np.split(steps, np.flatnonzero(np.diff(steps) > reach) + 1)
    run = next(run for run in runs if 0 in run)
    middle -= size * (middle > 0.6 * size)
    return middle + np.arange(run[0], run[-1] + 1)


def _lobes(change: Floats, lags: Ints) -> list[tuple[int, int, float]]:
    """Return the first and last lag of each large swing of a change, and its share of the most."""
    lags = np.arange(len(change)) + (lags[0] + lags[-1] - len(change)) // 2 + 1
    shares = change[lags % len(change)] / (change[np.abs(change).argmax()] or 1)
    signs = np.sign(shares) * (np.abs(shares) >= PART_EDGE)
    runs = [
        r for r in np.split(np.arange(len(lags)), np.flatnonzero(np.diff(signs)) + 1) if signs[r[0]]
    ]
    lobes = [(int(lags[r[0]]), int(lags[r[-1]]), float(max(shares[r], key=abs))) for r in runs]
    return sorted(sorted(lobes, key=lambda lobe: -abs(lobe[2]))[:N_PARTS]) or [(0, 0, 1.0)]


def part_trait(
    case: Comparison, cycles: Cycles, own: Floats, wanted: Floats, unwanted: Floats, lags: Ints
) -> Trait:
    size, rows, lead = own.shape[1], np.arange(len(own)), cycles.channels[0]
    outside = np.abs((np.arange(size) - lags.mean() + size / 2) % size - size / 2) - len(lags) / 2
    window = np.cos(np.pi / 2 * (outside / (1 + 0.2 * len(lags))).clip(0, 1)) ** 2
    change = (np.median(wanted, axis=0) - own) * window
    peaks = np.abs(change).argmax(axis=1)
    heights = own[rows, peaks]

    @cache
    def unit() -> Floats:
        return cycles.repeat(change / (change[rows, peaks][:, None] + 1e-300), case.x.shape[1])

    def measure(series: Floats) -> Floats:
        if np.array_equal(series, case.x):
            return np.asarray(heights)
        found = cycles.followed_into(series)
        shape = resized(found.shape(series), found, size)
        if found is not cycles:
            return _turned(shape[None], own, cycles.channels)[0, rows, peaks]
        # An edit shifts the baseline too, so heights are taken from the part that it leaves.
        return np.asarray(
            shape[rows, peaks] + np.median((own - shape)[:, window <= np.median(window)], axis=1)
        )

    def with_height(series: Floats, values: Floats) -> Floats:
        return series + (values - heights)[:, None] * unit()

    def describe(answer: Floats, channels: Ints) -> dict[str, Any]:
        largest = change[channels[np.abs(change[channels]).max(axis=1).argmax()]]
        lobes, rest = _lobes(largest, lags), np.abs(largest)
        for start, stop, _ in lobes:
            rest[np.arange(start - (reach := 1 + (stop - start) // 2), stop + reach + 1) % size] = 0
        first, last = lobes[0][0] / case.rate, lobes[-1][1] / case.rate
        return {
            "part": (first, last),
            "lobes": [(start / case.rate, stop / case.rate, share) for start, stop, share in lobes],
            "elsewhere": float(rest.max() / (np.abs(largest).max() or 1)),
            "n_cycles": len(cycles.followed_into(answer).anchors),
            "period": cycles.period / case.rate,
            "anchor": "peak" if own[lead, 0] > np.median(own[lead]) else "trough",
            "anchor_step": case.start + int(cycles.anchors[len(cycles.anchors) // 2]),
        }

    return Trait(
        "cycle",
        (heights, wanted[:, rows, peaks], unwanted[:, rows, peaks]),
        measure,
        with_height,
        0.02 * case.scale,
        channels=cycles.channels,
        details={"part": tuple(lags[[0, -1]] / case.rate)},
        describe=describe,
    )
