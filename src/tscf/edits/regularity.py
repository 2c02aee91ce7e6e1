"""How unevenly cycles come: the standard deviation of their lengths, as a share of the mean."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tscf.data.arrays import Floats
from tscf.edits.cycles import Cycles
from tscf.edits.rate import even_gaps, pace_of, with_gaps
from tscf.edits.traits import Comparison, Trait, of_cycles
from tscf.edits.words import Record, Words

PRICE = 1.1


def traits(case: Comparison) -> Iterator[Trait]:
    for cycles in case.rhythms:
        values, measure = of_cycles(case, cycles, _unevenness)
        with_unevenness = partial(_with_unevenness, case, cycles, case.rng.uniform(-1, 1, 997))
        resolution = 0.005 + 0.2 / cycles.period  # The time of a peak is known no better.
        yield Trait(
            "regularity",
            values,
            measure,
            with_unevenness,
            resolution,
            True,
            cycles.channels,
            "together",
        )


def say(edit: Record, words: Words) -> str:
    way = "more" if edit["after"] < edit["before"] else "less"
    return (
        f"make the cycles{words.where} {way} regular: their lengths vary by {edit['after']:.1%}, "
        f"not {edit['before']:.1%}"
    )


def _unevenness(cycles: Cycles) -> float:
    gaps = np.diff(cycles.times)
    return float(gaps.std() / gaps.mean())


def _with_unevenness(
    case: Comparison, known: Cycles, draws: Floats, series: Floats, shares: Floats
) -> Floats:
    cycles = case.of(known.followed_into, series)
    gaps, share = even_gaps(cycles), shares[cycles.channels[0]]
    # The lengths of even cycles differ by rounding alone, which is no pattern to enlarge.
    pattern = gaps if share < gaps.std() / gaps.mean() else np.resize(draws, len(gaps))
    lengths = (1 + share * (pattern - pattern.mean()) / (pattern.std() or 1)).clip(min=0.4)
    # A few uneven cycles leave the rate in doubt, and the target's series settle that doubt.
    doubt = 2 * max(gaps.std() - share * gaps.mean(), 0) / np.sqrt(len(gaps))
    usual = 1 / np.median(of_cycles(case, known, pace_of)[0][1])
    period = np.clip(usual, gaps.mean() - doubt, gaps.mean() + doubt)
    return with_gaps(case, series, cycles, lengths * period / lengths.mean())
