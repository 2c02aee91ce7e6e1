"""A target that must also be met where the series is disturbed."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.models.targets import Target
from tscf.utils.errors import FATAL

Result = TypeVar("Result")


def unless_refused(call: Callable[[Floats], Result], noisy: Floats, clean: Floats) -> Result:
    """Return a model's result for a noisy batch or, if it refuses that, for the clean one.

    An error counts as a refusal only if it is no failure of memory, a file or a connection, and if
    the model then takes a `clean` batch of the same size. Any other error is raised.
    """
    try:
        return call(noisy)
    except FATAL:
        raise
    except Exception:  # Each library refuses a value in its own way.
        return call(clean)


class UnderNoise(Target):
    """Another target, whose robustness also counts some disturbed copies of each series.

    The robustness of ``y`` is ``min(robustness(y), slack + robustness(copy))`` over its copies. All
    of them reach the model in one call.

    Parameters
    ----------
    target : Target
    disturbances : list of callable
        Each turns a batch into one copy of it.
    slack : float
        By how much a copy may be less robust than is asked of the series itself.
    """

    def __init__(
        self, target: Target, disturbances: list[Callable[[Floats], Floats]], slack: float
    ) -> None:
        self._target, self._disturbances = target, disturbances
        self._slacks = np.array([0.0] + [slack] * len(disturbances))[:, None]
        self.label, self.is_graded, self.reference = target.label, True, target.reference
        self.parts = len(self._slacks) * target.parts  # Searches count their rows by these.
        self.n_margins = len(self._slacks) * target.n_margins
        self.has_many_values = target.has_many_values

    def robustness(self, batch: Floats) -> Floats:
        return self._of_copies(self._target.robustness, batch).min(axis=1)

    def margins(self, batch: Floats) -> Floats:
        return self._of_copies(self._target.margins, batch)

    def margin(self, batch: Floats, required: float = 0.0) -> Floats:
        return self.robustness(batch) - required

    def is_met(self, batch: Floats) -> Bools:
        return self._target.is_met(batch)

    def gradient(self, series: Floats) -> None:
        """Return None, since the gradient of one copy says little about the least of them."""

    def _of_copies(self, call: Callable[[Floats], Floats], batch: Floats) -> Floats:
        """Return a row for each series: what `call` gives for all its copies, with their slack."""
        copies = np.concatenate([batch, *(disturb(batch) for disturb in self._disturbances)])
        found = unless_refused(call, copies, np.concatenate([batch] * len(self._slacks)))
        return np.column_stack([*map(np.add, np.split(found, len(self._slacks)), self._slacks)])
