"""Turn what a user asks into a `Query`: check it, choose the target, and gather the prototypes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.constraints import Constraints
from tscf.data.arrays import Bools, Floats, not_finite, read_only
from tscf.data.axes import Series
from tscf.data.containers import as_pandas
from tscf.data.gaps import fill_gaps, missing_points, resample
from tscf.data.labels import find_label
from tscf.data.reference import Reference
from tscf.data.series import SeriesReader
from tscf.models.evaluator import Evaluator
from tscf.models.model import Model
from tscf.models.predictor import only_one_class
from tscf.models.targets import ClassTarget, RangeTarget, all_of
from tscf.query import Query
from tscf.result import DataForm
from tscf.utils.deadline import Budget

# A channel that mostly lies this many spreads outside the data's range is in other units.
FAR_SPREADS = 50


class Request(NamedTuple):
    """What the user asked about one series, checked but not yet put to the model."""

    series: Series
    label: Any
    output_range: Any
    constraints: Constraints
    y_pred: Any = None


@dataclass(frozen=True, eq=False)
class ExplainerContext:
    """What all of an explainer's questions share. The first model is the one explained."""

    reference: Reference
    models: tuple[Model, ...]
    robustness: float
    seed: int
    form: DataForm
    # What depends only on the target class is worked out once.
    _by_class: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_class": {}}

    @property
    def model(self) -> Model:
        """The model that is explained."""
        return self.models[0]

    @property
    def reader(self) -> SeriesReader:
        """Reads series by the data's names or, if it has none, by the model's."""
        reader, columns = self.reference.reader, self.model.layout.columns
        is_unnamed = self.reference.container == "array" and columns is not None
        return replace(reader, columns=columns) if is_unnamed else reader

    def read(self, x: Any, *, batch: bool = False) -> list[Series]:
        """Check one series, or a batch."""
        read = self.reader.read_batch(x) if batch else [self.reader.read(x)]
        self._check_gaps(read, batch)
        self._warn_if_far(read)
        return read

    def request(
        self, series: Series, label: Any, output_range: Any, rules: Constraints, y_pred: Any = None
    ) -> Request:
        """Check the target of a question."""
        model = self.model
        if output_range is None:
            if model.kind == "values":
                raise ValueError(
                    "model returns values, as a regressor or forecaster does, so say where they "
                    "should lie with output_range=(low, high). If they are class scores, set "
                    "output='logits' or 'probabilities'."
                )
            label = None if label is None else find_label(label, model.classes, "class_of_interest")
            y_pred = None if y_pred is None else find_label(y_pred, model.classes, "y_pred")
        elif label is not None:
            raise ValueError("Give class_of_interest or output_range, not both.")
        elif not all(other.may_be_values for other in self.models):
            raise ValueError(
                "output_range is for a model of values, but this one gives classes. Use "
                "class_of_interest, or pass a function that returns a score, with output='values'."
            )
        return Request(series, label, output_range, rules, y_pred)

    def query(self, request: Request, trusted: bool = True) -> Query:
        """Put one series to the model, and return its query."""
        return self.queries([request], self.model.output([request.series]), trusted)[0]

    def queries(
        self, requests: Sequence[Request], outputs: NDArray[Any], trusted: bool = True
    ) -> list[Query]:
        """Return the query for each request, given the model's output for each series."""
        shared: dict[Any, Any] = {}
        return [
            self._query(r, output[None], trusted, shared) for r, output in zip(requests, outputs)
        ]

    def read_answer(self, counterfactual: Any, series: Series) -> Series:
        """Check someone else's answer for a series. Without labels, it is in that series' shape."""
        reader = self.reader
        if as_pandas(counterfactual) is None and np.shape(counterfactual) == series.axes.shape:
            reader = replace(reader, axes=series.axes)
        answer = reader.read(counterfactual, "counterfactual")
        if not np.array_equal(np.isnan(answer.values), np.isnan(series.values)):
            raise ValueError(
                "counterfactual must have the length of x, and its gaps and no others."
            )
        return answer._replace(axes=series.axes)

    def check_early(self, requests: Sequence[Request]) -> None:
        """Raise for a range or constraints that do not fit, which is no one row's fault."""
        if requests[0].output_range is not None:
            RangeTarget(Evaluator(self.model, as_values=True), requests[0].output_range)
        for series, *_, rules, _ in {id(r.constraints): r for r in reversed(requests)}.values():
            rules.resolve(self.filled(series), series, self.missing(series), self.reference)

    def missing(self, series: Series) -> Bools:
        """Mark the points of a series that hold no value."""
        missing = missing_points(series.values, series.axes, self.reference.pad_value)
        positions = self.reference.axes.positions
        return missing if positions is None else missing | (positions < 0)

    def filled(self, series: Series) -> Floats:
        """Return a series with its gaps interpolated."""
        return fill_gaps(series.values, self.reference.range[0])

    def _query(
        self, request: Request, output: NDArray[Any], trusted: bool, shared: dict[Any, Any]
    ) -> Query:
        series, label, output_range, constraints, y_pred = request
        budget, x, missing = Budget(self.model.pace), self.filled(series), self.missing(series)
        budget.n_rows = 1
        kind: Any
        if output_range is None:
            views = [
                Evaluator(model, series, budget, trust_scores=trusted) for model in self.models
            ]
            own = self.model.labels(output)[0]
            label = self._runner_up(views[0], x, own) if label is None else label
            kind, wish, key, shared = ClassTarget, label, label, self._by_class
        else:
            views = [
                Evaluator(model, series, budget, trust_scores=trusted, as_values=True)
                for model in self.models
            ]
            kind, wish, key = RangeTarget, output_range, id(output_range)
        # A model's scores are in other units without its compiled copy.
        key = key, *(view.compiled is None for view in views)
        if key not in shared:
            parts = [kind(view, wish) for view in views]
            rows = read_only(self.model.rows[parts[0].is_prototype])
            shared[key] = parts, rows, read_only(self.reference.observed[rows])
        parts, rows, donors = shared[key]
        parts = [part.on(view) for part, view in zip(parts, views)]
        goal, own = all_of(parts), parts[0].shown(output)[0]
        if y_pred is not None and not _same(y_pred, own):
            raise ValueError(f"y_pred is {y_pred!r}, but the model predicts {own!r} for x.")
        return Query(
            x=read_only(x),
            label=own,
            target=goal.label,
            prototypes=read_only(self._on_steps(x, missing, rows, donors)),
            prototype_rows=rows,
            prototype_robustness=read_only(goal.reference[parts[0].is_prototype]),
            donors=donors,
            constraints=constraints.resolve(x, series, missing, self.reference),
            required=self.robustness if output_range is None else 0.0,
            rng=np.random.default_rng(self.seed),
            budget=budget,
            output_target=goal,
            sample=series,
            missing=missing,
            output=output,
            reference=partial(self._on_steps, x, missing),
        )

    def _on_steps(
        self, x: Floats, missing: Bools, rows: Any, donors: Floats | None = None
    ) -> Floats:
        """Return reference series on x's steps, and with x's values wherever either has none."""
        reference = self.reference
        donors = reference.observed[rows] if donors is None else donors
        if reference.lengths is not None:
            donors = resample(donors, reference.lengths[rows], x.shape[1])
        if (
            reference.observed is reference.given
            and reference.lengths is None
            and not missing.any()
        ):
            return donors
        return np.where(np.isnan(donors) | missing, x, donors)

    def _runner_up(self, evaluator: Evaluator, x: Floats, label: Any) -> Any:
        model = evaluator.model
        others = [number for number, other in enumerate(model.classes) if other != label]
        if not others:
            raise only_one_class(model.classes)
        if len(others) > 1:
            scores = evaluator.scores(x[None])[0]
            others = [number for number in others if not scores[number] < scores[others].max()]
        if len(others) > 1:
            # The scores cannot tell, so the nearest reference series does.
            predicted = model.reference_classes
            places = np.flatnonzero(np.isin(predicted, others))
            near = self._on_steps(x, np.zeros(x.shape, dtype=bool), model.rows[places])
            gaps = (((near - x) / self.reference.scale) ** 2).sum(axis=(1, 2))
            others = [predicted[places[gaps.argmin()]]] if len(places) else others
        if model.classes[others[0]] == 0 and model.may_be_a_quantity:
            raise ValueError(
                "model's one output is positive for every series, so it may be a quantity and not "
                "a logit. Give an output_range or, if it is a logit, set output='logits'."
            )
        return model.classes[others[0]]

    def _check_gaps(self, read: list[Series], batch: bool) -> None:
        """Refuse gaps unless each model takes them."""
        gapped = [row for row, series in enumerate(read) if np.isnan(series.values).any()]
        if not gapped:
            return
        series, cause = read[gapped[0]], None
        try:
            outputs = [model.output([series]) for model in self.models]
            if not any(out.dtype.kind == "f" and np.isnan(out).any() for out in outputs):
                return
        except Exception as error:  # Each library refuses NaN in its own way.
            cause = error
        values = series.axes.from_grid(series.values)
        if not batch:
            raise not_finite(values, np.isnan(values), "x") from cause
        values = np.squeeze(values)
        raise not_finite(values, np.isnan(values), "X", gapped[0]) from cause

    def _warn_if_far(self, read: list[Series]) -> None:
        (low, high), reach = self.reference.range, FAR_SPREADS * self.reference.scale
        for series in read:
            outside = (series.values < low - reach) | (series.values > high + reach)
            if outside.any():
                present = ~self.missing(series)
                far = 2 * (outside & present).sum(axis=1) > present.sum(axis=1)
                if far.any():
                    channel = series.axes.channels[far.argmax()]
                    warnings.warn(
                        f"x lies more than {FAR_SPREADS} spreads outside the reference data, in "
                        f"channel {channel!r}. Was a scaler applied to only one of them?",
                        stacklevel=4,
                    )
                    return


def no_prototypes(query: Query) -> str:
    """Return the reason to give when a search needs prototypes and there are none."""
    where = (
        f"in class {query.target!r}"
        if isinstance(query.output_target.parts[0], ClassTarget)
        else "in the range"
    )
    return f"No reference series is predicted {where}; add some to data."


def _same(given: Any, predicted: Any) -> bool:
    if isinstance(predicted, float | np.ndarray):
        return np.size(given) == np.size(predicted) and np.allclose(
            np.ravel(given), predicted, 1e-4
        )
    return bool(given == predicted)
