"""The clock that every stage of a search watches."""

import time

# Turning a solution into a real win may take this long, even once time is up.
REPAIR_SECONDS = 0.1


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
