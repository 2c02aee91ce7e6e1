"""Read the channel and the step that each column of a wide table stands for.

The `columns` option declares them. Without it, a name is read only where it leaves one sensible
reading, and any doubt is an error that offers the option:

=============================================  ====================================================
``t3``, ``hour_3``, ``08:15``, ``Jan 2024``    The steps of one channel
``temp_lag3``, ``temp(t-3)``, ``temp_30min``   A step of the channel ``temp``
``temp_3``                                     The same, if those columns look like one variable
``age`` beside any of those                    A channel of one point
Words alone                                    One channel, if they look like one variable
=============================================  ====================================================

Where names alone do not show that columns are one variable, each column keeps its own range.
"""

import calendar
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.data.names import CHANNEL_NAMES, TIME_NAMES, is_text, is_time_like

Declared = Mapping[Any, Any] | Callable[[Any], Any]

SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "hr": 3600, "d": 86400, "w": 604800}
AMOUNT = rf"(?P<number>\d+(?:\.\d+)?)(?P<unit>{'|'.join(sorted(SECONDS)[::-1])})?(?![a-z\d:])"
BACK = "lag|lagged|shift|shifted|prev|previous|past|back|before|minus"
# Each way to spell a step, and its kind. A lag counts back in time, and a bare number may too.
SPELLINGS = [
    (re.compile(pattern), kind)
    for pattern, kind in (
        (rf"(?i)(?<![a-z])(?:{BACK}|t[_ ]?(?:-|minus))[_ ]?-?{AMOUNT}", "lag"),
        (rf"(?<=\.)L{AMOUNT}$", "lag"),
        (rf"^L{AMOUNT}\.", "lag"),
        (rf"(?i)(?<![\d.]){AMOUNT}[_ ]?(?:ago|back|before)", "lag"),
        (r"\(t\)|(?<=_)t$", "lag"),
        (rf"(?<![a-zA-Z\d])t[_ ]?(?:\+|plus_?)?{AMOUNT}", "time"),
        (rf"(?<![a-zA-Z\d])-{AMOUNT}", "lag"),
        (rf"(?<![\d.:]){AMOUNT}(?!.*\d)", "bare"),
    )
]
TIME_WORDS = TIME_NAMES | {"", "h", "q", "w", "d", "min", "sec", "quarter"}
CALENDAR = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
    for number, name in enumerate(names)
    if name
} | {"sept": 9}
# These are also what people call variables.
ALSO_NAMES = {"sat", "sun", "mon", "mar", "may", "sep", "dec"}
# Neighbouring steps of one variable do not differ in spread by more than this factor.
SPREAD_RATIO = 8.0


class Step(NamedTuple):
    """What one name says: a channel, a number that rises with time, and how that was spelled."""

    channel: str
    number: float
    kind: str
    unit: float = 1.0


class Columns(NamedTuple):
    """A reading of a wide table's columns.

    Attributes
    ----------
    channels, times
        The labels of the ``(C, T)`` grid.
    positions : ndarray of shape (C, T), or None
        Each point's column, or -1 if it has none. None for one channel in the table's own order.
    is_sure : bool
        Whether each channel is known to be one variable, so that its steps share a range.
    """

    channels: tuple[Any, ...]
    times: Any
    positions: Ints | None
    is_sure: bool = True


def read_columns(
    columns: Any, values: Floats, declared: Declared | None, channels_last: bool | None
) -> Columns:
    """Return the channels and steps of a wide table, whose rows are `values`."""
    if declared is not None:
        return grid_of(columns, declared_steps(columns, declared))
    text = " ".join(map(str, columns)) if is_text(columns) else ""
    if re.search(r"lag-\d", text) and re.search(r"lag[1-9]", text):
        raise _doubt("some lags are negative and some positive, so those may lie ahead")
    if columns.nlevels == 2:
        return _from_levels(columns, channels_last)
    if (found := time_order(columns)) is not None:
        read = _one_channel(columns, *found)
    else:
        read = _from_names(columns)
    if not read.is_sure or len(read.channels) > 1:
        _check_alike(read, columns, values)
    return read


def declared_steps(columns: Sequence[Any], declared: Declared) -> list[tuple[Any, Any] | None]:
    """Return the (channel, step) that the `columns` option gives each column, or None."""
    if isinstance(declared, Mapping):
        if unknown := [name for name in declared if name not in set(columns)]:
            raise ValueError(f"columns has the key {unknown[0]!r}, which is no column's name.")
        declared = declared.get
    elif not callable(declared):
        raise TypeError(f"columns must be a dict or a function; got {declared!r}.")
    pairs = [declared(name) for name in columns]
    for name, pair in zip(columns, pairs):
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if pair is not None and not (is_pair and not isinstance(pair[1], str | None)):
            raise ValueError(
                f"columns must give (channel, step) or None, where a step is a number or a time; "
                f"for {name!r} it gave {pair!r}."
            )
    return pairs


def grid_of(columns: Sequence[Any], pairs: Sequence[tuple[Any, Any] | None]) -> Columns:
    """Lay out columns by their (channel, step). One with None is a channel of its own."""
    import pandas as pd

    times = pd.Index(sorted({pair[1] for pair in pairs if pair}) or [0])
    points = [tuple(pair or (name, times[-1])) for name, pair in zip(columns, pairs)]
    if len(set(points)) < len(points):
        raise _doubt(f"two columns are both {Counter(points).most_common(1)[0][0]}")
    numbers, channels = pd.factorize(pd.Series([channel for channel, _ in points], dtype=object))
    positions = np.full((len(channels), len(times)), -1)
    positions[numbers, times.get_indexer([step for _, step in points])] = np.arange(len(points))
    return Columns(tuple(channels), times, positions)


def split_step(label: Any) -> Step | None:
    """Return the channel and the step that a name spells, if it has a step in it."""
    for pattern, kind in SPELLINGS if isinstance(label, str) else ():
        if found := pattern.search(label):
            parts = found.groupdict()
            unit = SECONDS.get(str(parts.get("unit")).lower(), 0)
            number = float(parts.get("number", 0)) * (unit or 1) * (-1 if kind == "lag" else 1)
            rest = label[: found.start()].rstrip("_ .-([") + label[found.end() :].lstrip(")]")
            name = re.sub(r"(?i)[_ ](step|time|hour|day|week|month|h)$", "", rest.strip("_ .-"))
            return Step(name, number + 0.0, "time" if unit and kind == "bare" else kind, unit or 1)
    return None


def time_order(labels: Any) -> tuple[Ints, bool] | None:
    """Return the labels' positions in order of time, if they can only be one channel's.

    The second item is False if they might also number the variables of a table, as ``s1`` may.
    """
    if not is_text(labels):
        if is_time_like(labels):
            return _sorted(labels, labels, may_count_back=False), True
        return _sorted(labels, labels, may_count_back=True), True
    if not all(isinstance(label, str) for label in labels):
        return None
    steps = list(map(split_step, labels))
    if all(steps) and len({step.channel for step in steps if step}) == 1:
        kinds, name = {step.kind for step in steps if step}, steps[0].channel  # type: ignore[union-attr]
        numbers = np.array([step.number for step in steps if step])
        # "-2, -1, 0, 1" counts through zero, but "a_lag1, a_2" does not say which way.
        if "bare" not in kinds or len(kinds) == 1 or not name:
            is_sure = kinds != {"bare"} or name in ("", "h") or name.lower() in TIME_NAMES - {"t"}
            return _sorted(numbers, labels, may_count_back=kinds == {"bare"}), is_sure
    return _calendar_order(labels)


def spells_steps(labels: Any) -> bool:
    """Tell whether some labels can only be times, as those of ``t3`` and ``temp_lag3`` are."""
    if not is_text(labels):
        return is_time_like(labels)
    steps = [step for step in map(split_step, labels) if step]
    counts = Counter(
        step.channel
        for step in steps
        if step.kind != "bare" or step.channel.lower() in TIME_NAMES - {"t"}
    )
    is_clock = all(re.fullmatch(r"[\d:/ T-]*\d[:/-]\d[\d:/ T-]*", str(label)) for label in labels)
    return is_clock or max(counts.values(), default=0) > 1


def spells_channels(labels: Any) -> bool:
    """Tell whether labels can only be channels: they are names, and no one numbered run."""
    if not is_text(labels) or spells_steps(labels):
        return False
    stems = {re.sub(r"[\d\W_]+", "", str(label)).lower() for label in labels}
    if len(stems) == 1 < len(labels):
        return stems <= CHANNEL_NAMES
    return len(stems) < 3 or not stems <= CALENDAR.keys()


def _from_levels(columns: Any, channels_last: bool | None) -> Columns:
    """Read columns that are (channel, time) or (time, channel) pairs."""
    levels = [columns.unique(level) for level in (0, 1)]
    names = [str(level.name).lower() for level in levels]
    for outer, inner in (
        [name in TIME_NAMES or bool(re.match(BACK, name)) for name in names],
        [name in CHANNEL_NAMES for name in names[::-1]],
        [spells_steps(level) for level in levels],
        [is_text(level) for level in levels[::-1]],
        [spells_channels(level) for level in levels[::-1]],
    ):
        if outer != inner:
            channels_last = outer
            break
    if channels_last is None:
        raise ValueError(
            "data has two levels of columns, and either could be time. Pass channels_last=False "
            "if they are (channel, time), or channels_last=True if they are (time, channel)."
        )
    times = levels[0 if channels_last else 1]
    if re.match(BACK, str(times.name).lower()) and times.dtype.kind in "iuf" and times.min() >= 0:
        times = times.sort_values(ascending=False)
    elif (found := time_order(times)) is not None:
        times = times[found[0]]
    ranks = {label: rank for rank, label in enumerate(times)}
    pairs = (pair[::-1] if channels_last else pair for pair in columns)
    return grid_of(columns, [(c, ranks[label]) for c, label in pairs])._replace(times=times)


def _from_names(columns: Any) -> Columns:
    """Read names that are not those of one channel's steps alone."""
    steps, families = list(map(split_step, columns)), defaultdict(list)
    for step in filter(None, steps):
        families[step.channel].append(step)
    for name, own in list(families.items()):
        numbers = [step.number for step in own]
        # "co2", or "pm10" and "pm25", are names and no steps.
        is_names = len(own) == 1 or (len(own) == 2 and np.ptp(numbers) > 1 and len(families) > 1)
        if all(step.kind == "bare" for step in own) and is_names:
            del families[name]
    words = {word for label in columns for word in re.findall(r"[a-z]+", str(label).lower())}
    if len(words & CALENDAR.keys()) > 2:
        raise _doubt("they name months or days, but are not one channel's in their order")
    if not families:
        if max(Counter(re.sub(r"\d+", "0", str(label)) for label in columns).values()) > 2:
            raise _doubt("many of them differ only in their numbers, which spell no known steps")
        return Columns((0,), columns, None, is_sure=False)
    is_bare = _check_families(families, columns)
    pairs = [
        (step.channel or "value", step.number)
        if step and step.channel in families
        # "temp" beside "temp_lag1" is its lag 0.
        else (label, 0.0)
        if label in families
        else None
        for label, step in zip(columns, steps)
    ]
    read = grid_of(columns, pairs)
    times = read.times / min(step.unit for own in families.values() for step in own)
    times = times.astype(int) if (times % 1 == 0).all() else times
    is_full = len({tuple(sorted(step.number for step in own)) for own in families.values()}) == 1
    return read._replace(
        times=(-times).rename("lag") if times.min() < 0 >= times.max() else times,
        is_sure=not is_bare or (is_full and len(families) > 1),
    )


def _check_families(families: dict[str, list[Step]], columns: Any) -> bool:
    """Refuse families of columns that leave doubt. Tell whether their steps are bare numbers."""
    kinds = {step.kind for own in families.values() for step in own}
    bare = [name for name, own in families.items() if any(step.kind == "bare" for step in own)]
    stems = Counter(re.sub(r"\d+", "", name).strip("_ .-:").lower() for name in families)
    stem, count = stems.most_common(1)[0]
    if count > 1 and stem in TIME_WORDS - {"t"}:
        raise _doubt(f"{list(families)[:2]} may be channels, or parts of one run of time")
    if not bare:
        return False
    if len(kinds) > 1 or any(name in columns for name in bare):
        raise _doubt(f"the numbers after {bare[0]!r} may be steps, lags or different variables")
    if len(families) > 1 and set(stems) <= CALENDAR.keys():
        raise _doubt(f"{list(families)[:2]} may be channels, or days or months")
    runs = [[step.number for step in own] for own in families.values()]
    numbers = [int("".join(re.findall(r"\d+", name)) or -9) for name in families]
    if count > 1 and 1 in np.diff(sorted(numbers)):
        raise _doubt(f"either number in the names of {bare[0]!r} may be the step")
    if len({frozenset(run) for run in runs}) > 1 and (
        min(map(len, runs)) < 3 or set(stems) & CHANNEL_NAMES
    ):
        raise _doubt(f"the numbers after {bare[-1]!r} may be steps or different variables")
    for name, run in zip(families, runs):
        _sorted(np.array(run), [f"{name} {run[0]:g}", f"{name} {run[1]:g}"], may_count_back=True)
    return True


def _calendar_order(labels: Any) -> tuple[Ints, bool] | None:
    """Accept dates, times of day and the like, whose order is only taken as the table has it."""
    tokens = [re.findall(r"[^\W\d_]+|\d+", label.lower()) for label in labels]
    shared = {word for word in tokens[0] if not word.isdigit() and word not in CALENDAR}
    shared = shared.intersection(*tokens)
    words = {word for own in tokens for word in own if not word.isdigit()} - shared
    keys = [
        [int(CALENDAR.get(word, word)) for word in own if word.isdigit() or word in CALENDAR]
        for own in tokens
    ]
    if (
        words - CALENDAR.keys()
        or (0 < len(words) < 3 and words <= ALSO_NAMES)
        or len(set(map(len, keys))) > 1
    ):
        return None
    # A number must be a time by its form or its word, or it may be a channel's, as in "s1_2024".
    is_stamp = re.match(r"\D*(\d\d?:\d|(19|20)\d\d)", labels[0])
    is_spelled = shared <= TIME_WORDS - {"t"} and (words or len(shared) in (0, len(keys[0])))
    if not keys[0] or not (is_stamp or is_spelled or (words and len(keys[0]) == 1)):
        return None
    if words and len(keys[0]) == 1:  # A year or a week may start anywhere.
        is_in_order = set(np.diff(np.ravel(keys))) <= {1, -6, -11}
    else:  # The slowest part comes first, or last as in "31/12/2024" and "12/31/2024".
        turns = [keys, [key[::-1] for key in keys], [key[-1:] + key[:-1] for key in keys]]
        turns = turns[:1] if any(":" in label for label in labels) else turns
        is_in_order = any(all(a < b for a, b in itertools.pairwise(turn)) for turn in turns)
    if not is_in_order:
        raise _doubt(f"they are times, such as {labels[0]!r}, but do not rise from left to right")
    return np.arange(len(labels)), True


def _sorted(numbers: Any, labels: Any, *, may_count_back: bool) -> Ints:
    order = np.argsort(numbers, kind="stable")
    if may_count_back and len(order) > 1 and (np.diff(order) == -1).all():
        raise _doubt(f"{labels[0]!r}, {labels[1]!r} and so on count down, as steps or as lags")
    if len(set(numbers)) < len(order):
        raise _doubt("two columns are for the same step")
    return np.asarray(order)


def _one_channel(columns: Any, order: Ints, is_sure: bool) -> Columns:
    if (np.diff(order) > 0).all():
        return Columns((0,), columns, None, is_sure)
    return Columns((0,), columns[order], order[None], is_sure)


def _check_alike(read: Columns, columns: Any, values: Floats) -> None:
    """Refuse unmarked neighbours that are too unlike each other to be steps of one variable."""
    if len(values) < 10:
        return
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    for row in [np.arange(len(columns))] if read.positions is None else read.positions:
        row = row[row >= 0]
        if getattr(split_step(columns[row[0]]), "kind", "bare") != "bare":
            continue
        one, other = row[:-1], row[1:]
        spans = np.sort([(high - low)[one], (high - low)[other]], axis=0)
        is_apart = (low[one] > high[other]) | (low[other] > high[one])
        is_unlike = is_apart | (spans[1] > SPREAD_RATIO * spans[0]) & (spans[0] > 0)
        # One series may well have a jump, or a quiet start.
        if is_unlike.sum() > len(one) // 5:
            first, second = columns[one[is_unlike][0]], columns[other[is_unlike][0]]
            raise _doubt(
                f"{first!r} and {second!r} may be steps of one channel, but their values look "
                "like different variables"
            )


def _doubt(why: str) -> ValueError:
    return ValueError(
        f"Cannot tell which channel and step each column is: {why}. Say so with columns=, a dict "
        "or a function from a column's name to (channel, step), where steps rise with time. A "
        "column that it leaves out is a variable of its own, so columns={} makes them all that."
    )
