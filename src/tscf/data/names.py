"""Match the labels on what a user gives to the data's: by name, or not at all."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tscf.data.arrays import Ints, is_pandas

# What users call an index, a dimension or a numbered column.
TIME_NAMES = frozenset(
    {"time", "times", "t", "step", "steps", "timestep", "timestamp", "date", "datetime", "cycle"}
    | {"second", "minute", "hour", "day", "week", "month", "year"}
)
CHANNEL_NAMES = frozenset(
    {"channel", "channels", "ch", "sensor", "sensors", "variable", "var", "feature", "features"}
    | {"dim", "lead", "electrode"}
)


def is_default(labels: Any) -> bool:
    """Tell whether labels are 0, 1, 2 and so on, which name nothing."""
    labels = np.asarray(labels, dtype=object) if isinstance(labels, tuple) else labels
    return len(labels) == 0 or (
        isinstance(labels[0], int | np.integer) and list(labels) == list(range(len(labels)))
    )


def is_time_like(labels: Any) -> bool:
    """Tell whether a pandas index holds dates, periods or durations."""
    return labels.dtype.kind in "mM" or labels.dtype.name.startswith("period")


def is_text(labels: Any) -> bool:
    """Tell whether labels are names, as opposed to numbers or times."""
    may_be = getattr(labels, "dtype", np.dtype(object)).kind in "OUT"
    return may_be and any(isinstance(label, str | tuple) for label in labels)


def match_rows(given: Any, names: Sequence[Any], name: str) -> Any:
    """Return one item of `given` for each series, by its id where both sides have ids.

    A pandas object with a plain range for an index has no ids, unless the series' ids are that
    range in another order. Then both readings are possible, and they must agree.
    """
    if not is_pandas(given) or None in names or given.index.tolist() == list(names):
        return given
    is_plain = type(given.index).__name__ == "RangeIndex" and given.index.name is None
    is_plain = is_plain and is_default(given.index)
    if given.index.is_unique and set(names) <= set(given.index):
        by_id = given.iloc[given.index.get_indexer(list(names))]
        if is_plain and len(given) == len(names) and not by_id.set_axis(given.index).equals(given):
            raise ValueError(
                f"{name} is numbered 0, 1, 2 and so on, and the series have those ids in another "
                "order. Pass it in the series' order with .to_numpy(), or index it by their ids."
            )
        return by_id
    if is_plain or (is_default(names) and len(given) == len(names) and _are_numbers(given.index)):
        return given
    lacking = [label for label in names if label not in given.index]
    raise ValueError(
        f"{name} is matched to the series by id, but "
        + (
            f"it lacks {lacking[:3]} and has {given.index[:3].tolist()}."
            if lacking
            else "its ids repeat."
        )
        + " Correct its index, or pass it in the series' order with .to_numpy()."
    )


def _are_numbers(labels: Any) -> bool:
    return labels.dtype.kind in "iu"


def match(have: Any, wanted: Any, name: str, *, strict: bool = False) -> Ints | None:
    """Return where each `wanted` label stands in `have`, or None if only positions can tell.

    Text is always matched or refused. Other numbers or dates than the data's are another period,
    unless `strict` says that they name channels.
    """
    have, wanted = list(have), list(wanted)
    if have == wanted:
        return None
    if is_text(have) != is_text(wanted) and set(map(str, have)) >= set(map(str, wanted)):
        have, wanted = list(map(str, have)), list(map(str, wanted))  # A CSV turns 3 into "3".
    places = {label: place for place, label in enumerate(have)}
    missing = [label for label in wanted if label not in places]
    if not missing and (strict or is_text(wanted) or len(have) == len(wanted)):
        counts = Counter(have)
        if repeated := [label for label in wanted if counts[label] > 1]:
            raise ValueError(f"{name} has the label {repeated[0]!r} more than once.")
        return np.array([places[label] for label in wanted])
    if is_default(have) or is_default(wanted) or not (strict or is_text(wanted)):
        return None
    known = set(wanted)
    extra = [label for label in have if label not in known]
    raise ValueError(
        f"{name} is matched to the data by name, but it lacks {missing[:5]}"
        + (f" and has {extra[:5]}." if extra else ".")
    )


def check_times(times: Any, name: str) -> None:
    """Refuse the times of one series unless they rise."""
    if times.hasnans:
        raise ValueError(f"{name} has a row with a missing time. Drop that row.")
    if not times.is_unique:
        raise ValueError(
            f"{name} has the time {times[times.duplicated()][0]} more than once. "
            "Drop or average the repeated rows."
        )
    if times.is_monotonic_increasing:
        return
    if is_text(times):
        is_step = all(re.fullmatch(r"t[_ ]?\d+|\d\d?(:\d\d)+", str(time)) for time in times)
        numbers = [tuple(map(int, re.findall(r"\d+", time))) for time in times if is_step]
        if numbers and numbers == sorted(numbers):
            return
        raise ValueError(
            f"{name} has times that are text, such as {times[0]!r}, and unsorted as text. "
            "Convert them with pd.to_datetime or pd.to_numeric, then call sort_index()."
        )
    raise ValueError(f"{name} has unsorted times. Call sort_index() first.")
