"""The typed record of one answer, which words, pictures, metrics and saved files read."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.data.axes import Axes
from tscf.data.containers import Source
from tscf.data.reference import Container
from tscf.data.series import SeriesReader

Status = Literal["optimal", "found", "infeasible", "not_found"]


def reaches(robustness: float, required: float) -> bool:
    """Tell whether a robustness is as high as required, rounding aside."""
    return not robustness < required * (1 - 1e-6)


class Piece(NamedTuple):
    """Steps `start` to `stop` of a channel follow a row of the data, from `source_start` in it.

    A `row` of None means that they follow the series' own steps, from `source_start` on.
    """

    channel: int
    start: int
    stop: int
    row: int | None
    source_start: int
    weight: float


class Donor(NamedTuple):
    """A reference series that an answer follows: ``(C, T)`` values, with NaN where it has none."""

    row: int
    name: Any
    values: Floats
    times: Any


class DataForm(NamedTuple):
    """How the reference data was held and put to the model, so that further models can be asked.

    The first three are the `Reference`'s, and the last two the explainer's options.
    """

    reader: SeriesReader
    container: Container = "array"
    template: Any = None
    output: str = "auto"
    batch_size: int | None = None


class Deferred:
    """A figure that needs the model, so it is worked out only if it is read.

    A pickle keeps the figure if it has been read, and never the model.
    """

    def __init__(self, value: float = np.nan, work: Callable[[], float] | None = None) -> None:
        self._value, self._work = value, work

    def get(self) -> float:
        """Return the figure; NaN if the model is gone or, with a warning, if it raises."""
        if (work := self._work) is not None:
            try:
                self._value = float(work())
            except Exception as error:  # A model that refuses noise must not cost a user a save.
                warnings.warn(f"noise_survival is left missing: {error!r}", stacklevel=2)
            self._work = None
        return self._value

    def __reduce__(self) -> Any:
        return Deferred, (self._value,)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The fields of an `Explanation`, which describes the public ones.

    Attributes
    ----------
    axes : Axes
        The shape of x, and the names along it.
    editable, missing : ndarray of bool, of shape (C, T)
        Where a point may change, and where it is a gap or padding.
    scale : ndarray of shape (C, 1)
        Each channel's spread in the reference data.
    classes : tuple
        The model's labels. There are none if the target is a range.
    required_robustness : float
    is_graded : bool
        False if the model gave labels only.
    n_models : int
        How many models had to agree.
    reason, error : str
        Why it is not valid, and the exception behind that, if any.
    objective, lower_bound, weights, pieces, step_weights, notes, edits, sampling_rate
        As in `SearchResult`.
    scores : (float, float) or None
        The target's raw score before and after, where the model has no probability of its own.
    donors : tuple of Donor
        The reference series that it follows, in the order of the rows of `weights`.
    source : Source or None
        The container that x came in.
    form : DataForm or None
    id_name : str
        What the user's table calls a series, such as "pump"; empty if it does not say.
    output_names : tuple
        What y calls each of the model's values; empty if it does not say.
    noise_survival : Deferred
        The share of noisy copies that are still valid.
    """

    counterfactual: Floats
    label: Any
    original: Floats
    original_label: Any
    target: Any
    valid: bool
    status: Status
    meta: dict[str, Any]
    original_confidence: float
    confidence: float
    seconds: float
    axes: Axes
    editable: Bools
    missing: Bools
    scale: Floats
    method: str
    name: Any = None
    robustness: float = np.nan
    required_robustness: float = 0.0
    is_graded: bool = True
    classes: tuple[Any, ...] = ()
    n_models: int = 1
    model_rows: int = 0
    reason: str = ""
    error: str = ""
    objective: float | None = None
    lower_bound: float | None = None
    donors: tuple[Donor, ...] = ()
    weights: Floats | None = None
    pieces: tuple[Piece, ...] = ()
    step_weights: Floats | None = None
    notes: tuple[str, ...] = ()
    edits: tuple[dict[str, Any], ...] = ()
    sampling_rate: float | None = None
    scores: tuple[float, float] | None = None
    source: Source | None = None
    form: DataForm | None = None
    id_name: str = ""
    output_names: tuple[Any, ...] = ()
    noise_survival: Deferred = field(default_factory=Deferred)

    @property
    def change(self) -> Floats:
        """The counterfactual less the original, as ``(C, T)``; zero at gaps."""
        return np.where(self.missing, 0.0, self.axes.to_grid(self.counterfactual - self.original))

    @property
    def is_range(self) -> bool:
        """Whether `target` is a range, so that the labels are the model's values."""
        return not self.classes

    @property
    def range_ends(self) -> tuple[Floats, Floats]:
        """The low and the high end of a range, for each output; infinite where it is open."""
        low, high, _ = np.broadcast_arrays(
            *(np.ravel(np.array(part, dtype=float)) for part in (*self.target, self.original_label))
        )
        return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)

    @property
    def is_firm(self) -> bool:
        """Whether the robustness that was asked for is reached."""
        return reaches(self.robustness, self.required_robustness)

    @property
    def curves(self) -> Floats:
        """The original and the counterfactual as ``(2, C, T)``, with NaN at gaps and padding."""
        pair = self.axes.to_grids(np.array([self.original, self.counterfactual]))
        return np.where(self.missing, np.nan, pair)


def as_results(given: Result | Iterable[Result], name: str) -> list[Result]:
    """Return one result, or many, as a list. Errors call them `name`."""
    results = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, Result) else [given]
    )
    for result in results:
        if not isinstance(result, Result):
            raise TypeError(f"{name} must hold Explanation objects; got {type(result).__name__}.")
    return results
