"""The clock that every stage of a search watches."""

import time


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
