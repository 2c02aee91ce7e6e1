"""Checks that a model is a function of one series, and gets its input the right way round."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.labels import matching_labels
from tscf.data.layout import Layout
from tscf.data.reference import Reference
from tscf.models.declared import is_keras, is_torch_module
from tscf.models.outputs import are_classes

# Scores may differ between batches by this share of their range, and by more in half precision.
BATCH_TOLERANCE, HALF_TOLERANCE = 3e-3, 0.03
# More series show a fainter dependence on the batch, and slow the constructor.
N_CHECKED = 8
# Another reading is taken for the true one if it gets this much more of y right, on so many series.
ACCURACY_GAIN = 0.25
MIN_COMPARED, MAX_COMPARED = 16, 200


def check_alone(model: Any, reference: Reference) -> None:
    """Refuse a model whose output for a series changes with the rest of its batch."""
    scores: Floats = model.own_reference_scores
    # Series at one extreme make a batch as unlike the data as can be.
    order = np.argsort(scores[:, -1], kind="stable")
    count = min(N_CHECKED, len(model.probes) // 4 + 1)
    finite = scores[np.isfinite(scores)]
    is_half = is_torch_module(model.model) or is_keras(model.model) or _are_half(finite)
    share = HALF_TOLERANCE if is_half else BATCH_TOLERANCE
    allowed = share * np.ptp(finite) + 1e-5 * np.abs(finite).max()
    for places in (np.sort(order[-count:]), order[:1]):
        again = model.scores(reference.rows(model.rows[places]))
        with np.errstate(invalid="ignore"):
            differs = (np.abs(again - scores[places]) > allowed).any(axis=1)
        # From labels alone, one series may be a tie that is broken at random.
        if differs.sum() > (not model.is_graded and len(places) > 1):
            raise ValueError(
                "model's output for a series depends on the rest of its batch, or is random, so no "
                "answer could be trusted. Scale with statistics fixed at training time, and switch "
                "dropout off."
            )


def check_against_y(model: Any, reference: Reference) -> None:
    """Refuse a reading of the model's input or output that y shows to be the wrong one."""
    y, rows = reference.y, model.rows[:MAX_COMPARED]
    if y is None or not model.classes or not are_classes(y) or len(rows) < MIN_COMPARED:
        return
    known = np.unique(y).tolist()
    numbers = {k: n for n, label in enumerate(model.classes) for k in matching_labels(label, known)}
    truth = np.array([numbers.get(label, -2) for label in y[rows].tolist()])
    predicted = model.reference_classes[: len(rows)]
    accuracy = np.mean(predicted == truth)
    if accuracy > 1 - ACCURACY_GAIN or not numbers:
        return
    says = f"model gets {accuracy:.0%} of y right"
    if model.kind != "labels" and model.classes != list(range(len(model.classes))):
        best = sum(
            np.unique(predicted[truth == n], return_counts=True)[1].max() for n in set(truth)
        )
        if accuracy < ACCURACY_GAIN and best > (1 - ACCURACY_GAIN) * len(rows):
            raise ValueError(
                f"{says} if its output is for {model.classes}, in that order, so it is not. Have "
                "it return its scores in that order, or as a DataFrame with a column a label."
            )
    if reference.times is None or model.layout.container not in ("array", "wide"):
        return
    for advice, layout in _other_orders(model.layout):
        try:
            other = model.class_numbers(model.laid_out(layout).output(reference.given[rows]))
        except Exception:  # A model that cannot take this order was not trained on it.
            continue
        if (otherwise := np.mean(other == truth)) > accuracy + ACCURACY_GAIN:
            raise ValueError(
                f"{says}, but {otherwise:.0%} with the values in another order. {advice}"
            )
    if (
        accuracy <= np.bincount(truth[truth >= 0]).max() / len(rows)
        and model.layout.axes.grid[0] > 1
    ):
        warnings.warn(
            f"{says}, which is no better than chance. Does it take the channels as "
            f"{list(reference.axes.channels)}? If not, pass a function of the table.",
            stacklevel=2,
        )


def _are_half(values: Floats) -> bool:
    """Tell whether values need no more digits than float16 has."""
    return bool((np.frexp(values)[0] * 2**11 % 1 == 0).all())


def _other_orders(layout: Layout) -> Iterator[tuple[str, Layout]]:
    """Yield the other ways in which tables are commonly turned into arrays, with the remedy."""
    axes = layout.axes
    if min(axes.grid) == 1 or axes.positions is not None:
        return
    turned = replace(axes, shape=axes.shape[::-1], channels_last=not axes.channels_last)
    yield f"Set channels_last={turned.channels_last}.", replace(layout, axes=turned)
    ranks = np.argsort(np.argsort(np.array(axes.channels, str)))
    positions = axes.to_grid(np.arange(np.prod(axes.grid)).reshape(axes.shape))[ranks]
    advice = "Sort the table's columns by name, as pivot_table does."
    yield advice, replace(layout, axes=replace(axes, positions=positions))
