"""The clock and the row count that every stage of a search watches."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# Turning a solution into a real win may take this long, even once time is up.
REPAIR_SECONDS = 0.1


class Allowance(NamedTuple):
    """What one search may spend: seconds, and series put to the model."""

    seconds: float = math.inf
    rows: float = math.inf


class Deadline:
    """A moment by which to return. Stages also cap their own work, so most never meet it."""

    def __init__(self, seconds: float) -> None:
        self._end = time.perf_counter() + seconds

    @property
    def remaining(self) -> float:
        """Seconds left, negative once passed."""
        return self._end - time.perf_counter()

    @property
    def passed(self) -> bool:
        """Whether time is up."""
        return self.remaining <= 0


class Budget(Deadline):
    """A deadline that also counts the series scored, and learns how long each takes."""

    def __init__(self, seconds: float = math.inf, rows: float = math.inf) -> None:
        super().__init__(seconds)
        self.n_rows, self._max_rows, self._seconds_spent = 0, rows, 0.0

    def restart(self, allowance: Allowance) -> None:
        """Start the clock again. Rows already counted still count."""
        self._end, self._max_rows = time.perf_counter() + allowance.seconds, allowance.rows

    @property
    def affordable(self) -> int:
        """How many more series fit both limits, at the pace so far."""
        in_time = self.remaining * max(self.n_rows, 1) / max(self._seconds_spent, 1e-9)
        return int(max(min(self._max_rows - self.n_rows, in_time, 1e9), 0))

    @property
    def passed(self) -> bool:
        """Whether either limit has been reached."""
        return self.n_rows >= self._max_rows or self.remaining <= 0

    @contextmanager
    def spending(self, n_rows: int) -> Iterator[None]:
        """Count one model call."""
        started = time.perf_counter()
        yield
        self.n_rows += n_rows
        self._seconds_spent += time.perf_counter() - started
