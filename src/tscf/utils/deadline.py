"""The clock and the row count that every stage of a search watches."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# Turning a solution into a feasible one may take this long, even once time is up.
REPAIR_SECONDS = 0.1


class _Waits(threading.local):
    """The seconds that each thread has spent waiting for its turn."""

    seconds = 0.0


_WAITED = _Waits()


def now() -> float:
    """Return the time in seconds, less any that this thread has spent waiting for its turn."""
    return time.perf_counter() - _WAITED.seconds


def stop_clock(seconds: float) -> None:
    """Take some seconds off this thread's time, because they went on another search."""
    _WAITED.seconds += seconds


class Allowance(NamedTuple):
    """What one search may spend: seconds, and series put to the model."""

    seconds: float = math.inf
    rows: float = math.inf


class Deadline:
    """A moment by which to return. Stages also cap their own work, so most never meet it."""

    def __init__(self, seconds: float) -> None:
        self._end = now() + seconds

    @property
    def remaining(self) -> float:
        """Seconds left, negative once passed."""
        return self._end - now()

    @property
    def passed(self) -> bool:
        """Whether time is up."""
        return self.remaining <= 0


class Budget(Deadline):
    """A deadline that also counts the series scored, and learns how long each takes."""

    def __init__(self, pace: float = 0.0) -> None:
        super().__init__(math.inf)
        self.n_rows, self._max_rows = 0, math.inf
        # The `pace` known beforehand counts as much as this many rows.
        self._n_timed, self._seconds_spent = 8, 8 * pace

    def restart(self, allowance: Allowance, reserved_rows: int = 0) -> None:
        """Start the clock, keeping some rows and their time back. Rows counted so far count."""
        reserved = min(reserved_rows * self.pace, allowance.seconds / 2)
        self._end = now() + allowance.seconds - reserved
        self._max_rows = allowance.rows - reserved_rows

    @property
    def pace(self) -> float:
        """The seconds that one series takes."""
        return self._seconds_spent / self._n_timed

    @property
    def spare_rows(self) -> float:
        """How many more series fit the limit on rows."""
        return self._max_rows - self.n_rows

    @property
    def affordable(self) -> int:
        """How many more series fit both limits, at the pace so far."""
        in_time = self.remaining / max(self.pace, 1e-9)
        return int(max(min(self.spare_rows, in_time, 1e9), 0))

    @property
    def passed(self) -> bool:
        """Whether either limit has been reached."""
        return self.n_rows >= self._max_rows or self.remaining <= 0

    @contextmanager
    def keeping_back(self, n_rows: int) -> Iterator[None]:
        """Set some rows and their time aside for a while, so that they are there afterwards."""
        seconds = n_rows * self.pace
        self.n_rows, self._end = self.n_rows + n_rows, self._end - seconds
        try:
            yield
        finally:
            self.n_rows, self._end = self.n_rows - n_rows, self._end + seconds

    @contextmanager
    def spending(self, n_rows: int) -> Iterator[None]:
        """Count one model call."""
        started = now()
        yield
        self.n_rows += n_rows
        self._n_timed += n_rows
        self._seconds_spent += now() - started
