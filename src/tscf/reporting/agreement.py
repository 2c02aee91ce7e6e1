"""Ask further models about finished answers, with no explainer at hand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.gaps import stack_padded
from tscf.data.labels import check_comparable, matching_labels
from tscf.data.layout import Layout
from tscf.data.reference import Reference
from tscf.data.sample import Sample
from tscf.models.predictor import Predictor
from tscf.reporting.phrases import is_inside
from tscf.result import DataForm, Result

# How many results show a model's layout and the meaning of its output.
N_SAMPLES = 16
# A change is also tried this many times as large, each way, which tells a logit from a probability.
OVERSHOOT = 8.0


def agreement(results: Sequence[Result], models: Sequence[Any]) -> Floats:
    """Return the share of the models that meet each result's target."""
    groups: dict[Any, list[int]] = {}
    for row, result in enumerate(results):
        if result.windows is not None:
            raise ValueError("models cannot be asked about a stream. Give them as also_valid_for.")
        form = _form(result)
        kind = form.layout.codec, form.output, form.layout.axes.shape, np.size(result.label)
        groups.setdefault((result.classes, *kind), []).append(row)
    shares = np.zeros(len(results))
    for rows in groups.values():
        group = [results[row] for row in rows]
        reference = _stand_in(group[:N_SAMPLES])
        shares[rows] = np.mean([_agrees(model, reference, group) for model in models], axis=0)
    return shares


def _agrees(model: Any, reference: Reference, results: list[Result]) -> list[bool]:
    first, form = results[0], _form(results[0])
    kind, rows = "values" if first.is_range else form.output, np.arange(len(reference.given))
    options = {name: getattr(form, name) for name in ("batch_size", "channels_last", "columns")}
    predictor = Predictor(model, reference, rows, output=kind, **options)
    output = predictor.output([Sample(r.axes.to_grid(r.counterfactual), r.axes) for r in results])
    if first.is_range:
        if output.shape[1] != np.size(first.label):
            raise ValueError(
                f"A model in models returns {output.shape[1]} value(s) a series, but the explained "
                f"one returns {np.size(first.label)}."
            )
        return [is_inside(result, values).all() for result, values in zip(results, output)]
    for target in {result.target for result in results}:
        if not matching_labels(target, predictor.classes):
            raise ValueError(
                f"A model in models has the labels {predictor.classes}, and so cannot predict "
                f"{target!r}."
            )
    check_comparable(first.classes, predictor.classes, "models")
    labels = predictor.labels(output)
    return [bool(matching_labels(r.target, [label])) for r, label in zip(results, labels)]


def _stand_in(results: list[Result]) -> Reference:
    """Return series like the results', held as the explainer's reference data was."""
    first, form, rows = results[0], _form(results[0]), []
    for result in results:
        x = result.axes.to_grid(result.original)
        ends = (end.reduce(x, axis=1, keepdims=True) for end in (np.fmin, np.fmax))
        far = np.clip(x + np.multiply.outer([OVERSHOOT, -OVERSHOOT], result.change), *ends)
        rows += [
            (grid, result.axes) for grid in (x, result.axes.to_grid(result.counterfactual), *far)
        ]
    given, lengths = stack_padded([grid for grid, _ in rows])
    # y only names the classes, or gives the number of values.
    y = np.zeros((1, np.size(first.label))) if first.is_range else np.array(first.classes)
    reference = Reference(given, replace(form.layout, times=first.axes.times), y)
    if form.layout.has_rows:
        return reference
    times = [axes.times for _, axes in rows]
    return replace(reference, times=times, lengths=lengths if form.layout.any_length else None)


def _form(result: Result) -> DataForm:
    return result.form or DataForm(Layout(result.axes))
