"""Copy an object, such as a frozen dataclass, on a path that runs for every series."""

from typing import Any, TypeVar

Record = TypeVar("Record")


def amended(record: Record, **changes: Any) -> Record:
    """Do as `dataclasses.replace` does, several times as fast, since no `__init__` runs."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **changes)
    return copy
