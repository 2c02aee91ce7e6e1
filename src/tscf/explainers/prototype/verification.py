"""Decide whether the models accept a series, calling them only where their copies cannot tell."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tscf.data.arrays import Floats
from tscf.explainers.prototype.grid import Grid
from tscf.explainers.prototype.margins import Requirement


@dataclass
class Verifier:
    """The last word on the flat series of one query."""

    requirements: list[Requirement]
    grid: Grid
    predicts_target: Callable[[Floats], bool]
    # By margins, so that the series of one cell cost one model call.
    _asked: dict[bytes, bool] = field(default_factory=dict)

    def accepts(self, series: Floats, in_float32: bool = False) -> bool:
        """Tell whether the rounded series meets every requirement; if asked, in float32 too."""
        series = self.grid.round(series)
        judged = [requirement.sign(series) for requirement in self.requirements]
        signs, margins = [sign for sign, _ in judged], [values for _, values in judged]
        if -1 in signs:
            return False
        if 0 in signs:
            key = b"".join(values.tobytes() for values in margins)
            if key not in self._asked:
                self._asked[key] = self.predicts_target(series)
            if not self._asked[key]:
                return False
        return not in_float32 or all(
            requirement.holds_in_float32(series, values)
            for requirement, values in zip(self.requirements, margins)
        )
