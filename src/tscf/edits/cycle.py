"""The height of one part of the median cycle, which is changed alike in every cycle.

The median cycle of each real series is brought to the length, the phase and the size of that of
`x`. The change is then the difference from their median, over the part where it stands out.
"""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import uniform_filter1d

from tscf.data.arrays import Floats
from tscf.edits.cycles import Cycles, best_turn, resized
from tscf.edits.traits import Comparison, Examples, Trait, centre_and_spread
from tscf.edits.words import Record, Words, up_or_down

PRICE = 1.3
# The parts of a cycle to try, and the most alike real series that the whole cycle may follow.
N_PARTS, N_NEAREST = 3, 5
# A part ends where the difference has stayed below this share of its peak for a twelfth of a cycle.
PART_EDGE = 0.25


def traits(case: Comparison) -> Iterator[Trait]:
    for cycles in case.rhythms:
        own = cycles.shape(case.x)
        size, channels = own.shape[1], list(cycles.channels)
        wanted, unwanted = (_like(own, e, cycles) for e in (case.wanted, case.unwanted))
        sized = _at_size_of(own, wanted, channels), _at_size_of(own, unwanted, channels)
        centre, spread = centre_and_spread(sized[0])
        gaps = np.abs(centre - own) / case.scale[:, None]
        weights = gaps**2 * case.scale[:, None] / (spread + 0.02 * case.scale[:, None])
        strength = uniform_filter1d(weights[channels].sum(axis=0), size // 24 | 1, mode="wrap")
        for _ in range(N_PARTS):
            if strength.max() <= 0:
                break
            lags = _part(np.linalg.norm(gaps[channels], axis=0), int(strength.argmax()))
            strength[lags] = 0.0
            yield _trait(case, cycles, own, *sized, lags)
        whole = np.arange(size) - size // 3
        yield _trait(case, cycles, own, *sized, whole)
        distances = (((wanted - own) / case.scale[:, None])[:, channels] ** 2).sum(axis=(1, 2))
        yield _trait(case, cycles, own, wanted[np.argsort(distances)[:N_NEAREST]], unwanted, whole)


def say(edit: Record, words: Words) -> str:
    first, last = edit["part"]
    if first >= 0:
        part = f"from {words.times(first, last)} after"
    elif last <= 0:
        part = f"from {words.times(-first, -last)} before"
    else:
        part = f"from {words.times(-first)} before to {words.times(last)} after"
    return (
        f"in all {edit['n_cycles']} cycles{words.when}, {part} the peak: "
        f"{words.by_channel(up_or_down)}"
    )


def _shapes(examples: Examples, lead: int) -> list[tuple[Floats, Cycles]]:
    return [(cycles.shape(series), cycles) for series, cycles in examples.cycles(lead)]


def _resized(examples: Examples, lead: int, size: int) -> list[Floats]:
    return [resized(shape, cycles, size) for shape, cycles in examples.get(_shapes, lead)]


def _like(own: Floats, examples: Examples, cycles: Cycles) -> Floats:
    """Return the median cycles of real series at the length and the phase of `own`."""
    shapes = examples.get(_resized, cycles.channels[0], own.shape[1]) or [own]
    return np.array([_turned(shape, own, cycles) for shape in shapes])


def _turned(shape: Floats, own: Floats, cycles: Cycles) -> Floats:
    channels = list(cycles.channels)
    turned = np.roll(shape, best_turn(own[channels], shape[channels]), axis=1)
    # Where a cycle rests, it should rest at the same level.
    return turned + (own - turned) @ cycles.rest(own.shape[1])[:, None]


def _at_size_of(own: Floats, shapes: Floats, channels: list[int]) -> Floats:
    """Scale each channel's cycles to the peaks of `own`, since their size is another trait."""
    level = np.median(own, axis=1, keepdims=True)
    peaks = np.abs(own - level).max(axis=1, keepdims=True)
    gains = peaks / (np.abs(shapes - level).max(axis=2, keepdims=True) + 1e-300)
    return level + gains.clip(1 / 3, 3) * (shapes - level)


def _part(gaps: Floats, middle: int) -> Floats:
    """Return the steps after the anchor, or before it, of the run of large `gaps` at a `middle`."""
    size, reach = len(gaps), max(len(gaps) // 12, 1)
    is_large = np.roll(gaps, size // 2 - middle) >= PART_EDGE * gaps[middle]
    steps = np.flatnonzero(is_large) - size // 2
    runs = np.split(steps, np.flatnonzero(np.diff(steps) > reach) + 1)
    run = next(run for run in runs if 0 in run)
    middle -= size * (middle > 0.6 * size)
    return middle + np.arange(run[0], run[-1] + 1)


def _trait(
    case: Comparison, cycles: Cycles, own: Floats, wanted: Floats, unwanted: Floats, lags: Floats
) -> Trait:
    size, rows = own.shape[1], np.arange(len(own))
    outside = np.abs((np.arange(size) - lags.mean() + size / 2) % size - size / 2) - len(lags) / 2
    window = np.cos(np.pi / 2 * (outside / (1 + 0.2 * len(lags))).clip(0, 1)) ** 2
    change = (np.median(wanted, axis=0) - own) * window
    peaks = np.abs(change).argmax(axis=1)
    heights = own[rows, peaks]
    unit = cycles.repeat(change / (change[rows, peaks][:, None] + 1e-300), case.x.shape[1])

    def measure(series: Floats) -> Floats:
        found = cycles.followed_into(series)
        shape = found.shape(series)
        if found is not cycles:
            return _turned(resized(shape, found, size), own, cycles)[rows, peaks]
        return np.asarray(
            shape[rows, peaks] + (own - shape) @ (1 - window + 1e-9) / (1 - window + 1e-9).sum()
        )

    def with_height(series: Floats, values: Floats) -> Floats:
        return series + (values - heights)[:, None] * unit

    moved = np.abs(change[rows, peaks]) / case.scale
    channels = sorted(cycles.channels, key=lambda c: -moved[c])
    large = [c for c in channels if moved[c] >= 0.3 * moved[channels[0]]]
    part = tuple(float(lag) / case.rate for lag in lags[[0, -1]])
    return Trait(
        "cycle",
        (heights, wanted[:, rows, peaks], unwanted[:, rows, peaks]),
        measure,
        with_height,
        0.02 * case.scale,
        groups=[channels[:1], large, channels],
        details={"part": part, "n_cycles": len(cycles.anchors)},
    )
