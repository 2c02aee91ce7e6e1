"""Read channels and times from the columns of a wide table."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from tscf.data.arrays import Ints
from tscf.data.names import are_channels, are_steps

# The step in "temp_lag3", "lag3_temp" or "var1(t-3)"; failing that, in "temp_3h" or "temp[3]".
MARKED_STEP = re.compile(
    r"(?<![a-z])(?:lag|t)[_ ]?[-+]?(\d+)(?:h|min|s|d)?(?![a-z\d:])|\(t\)", re.I
)
LAST_NUMBER = re.compile(r"(?<![\d:])(\d+)(?:h|min|s|d)?(?=[)\]]?$)")
IS_LAG = re.compile(r"lag_?\d|t-\d", re.I)
# With these for names, the columns are dates: "Jan 2024", "mon_8" or "sales_2024_01".
CALENDAR = re.compile(
    r"(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun|q[1-4])"
    r"(uary|ruary|ch|il|e|y|ust|tember|ober|ember|day|sday|nesday|rsday|urday)?"
    r"|.*(?<!\d)(19|20)\d\d(?!\d).*|[\d\W].*",
    re.I,
)
# A lone family of fewer columns, such as "pm10" and "pm25", is no series.
MIN_LONE_LAGS = 3


def grid_of_columns(columns: Any, channels_last: bool) -> tuple[tuple[Any, ...], Any, Ints] | None:
    """Return the channels and times that the columns spell, if they spell several channels.

    The third item is each ``(C, T)`` point's column, or -1 for a lag that a channel does not have.
    """
    import pandas as pd

    if columns.nlevels == 2:
        outer, inner = (columns.unique(level) for level in (0, 1))
        if are_channels(outer) != are_channels(inner) or are_steps(outer) != are_steps(inner):
            channels_last = are_channels(inner) or are_steps(outer)
        pairs = [pair[::-1] if channels_last else pair for pair in columns]
        times = outer if channels_last else inner
    elif found := _lags(columns):
        pairs, times = (
            found[0],
            pd.Index(found[1], name="lag" if any(map(IS_LAG.search, map(str, columns))) else None),
        )
    else:
        return None
    if len(set(pairs)) < len(pairs):
        raise ValueError(f"data has two columns for {Counter(pairs).most_common(1)[0][0]}.")
    numbers, channels = pd.factorize(pd.Series([channel for channel, _ in pairs], dtype=object))
    positions = np.full((len(channels), len(times)), -1)
    positions[numbers, times.get_indexer([time for _, time in pairs])] = np.arange(len(pairs))
    return tuple(channels), times, positions


def _lags(columns: Any) -> tuple[list[tuple[Any, int]], list[int]] | None:
    """Return each column's channel and step, and all steps in order."""
    pairs = [_split(label) for label in columns]
    steps = defaultdict(list)
    for name, step in filter(None, pairs):
        steps[name].append(step)
    if not steps or any(map(CALENDAR.fullmatch, steps)):
        return None
    longest = max(steps.values(), key=len)
    lagged = {name for name, own in steps.items() if len(own) > 1 and min(own) <= min(longest) + 1}
    if len(lagged) < 2 and (len(longest) < MIN_LONE_LAGS or len(longest) == len(columns)):
        return None
    # "temp" beside "temp_lag1" is its lag 0, and any other column is a channel of one point.
    own = [
        pair if pair and pair[0] in lagged else (label, 0) if label in lagged else None
        for label, pair in zip(columns, pairs)
    ]
    # Lags that count down are in the order of time already.
    times = sorted({step for _, step in filter(None, own)}, reverse=longest[0] > longest[-1])
    return [pair or (label, times[0]) for label, pair in zip(columns, own)], times


def _split(label: Any) -> tuple[str, int] | None:
    found = isinstance(label, str) and (MARKED_STEP.search(label) or LAST_NUMBER.search(label))
    if not found:
        return None
    name = label[: found.start()].rstrip("_ .-([") + label[found.end() :].lstrip(")]")
    return name.strip("_ .-") or "value", int(found[1] or 0)
