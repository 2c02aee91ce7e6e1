"""Checks that a model is a function of one series, and gets its input the right way round."""

from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.labels import matching_labels
from tscf.data.reference import Reference
from tscf.models.outputs import are_classes

# Scores may differ between batches by this share of their range, as bfloat16 does.
BATCH_TOLERANCE = 0.02
N_CHECKED = 8
# The other orientation is taken for the true one if it gets this much more of y right.
ACCURACY_GAIN = 0.25


def check_alone(model: Any, reference: Reference) -> None:
    """Refuse a model whose output for a series changes with the rest of its batch."""
    scores: Floats = model.reference_scores
    # Series at one extreme make a batch as unlike the data as can be.
    order = np.argsort(scores[:, -1], kind="stable")
    count = min(N_CHECKED, len(model.probes) // 4 + 1)
    for places in (np.sort(order[-count:]), order[:1]):
        again = model.own_scores(reference.rows(model.rows[places]))
        finite = scores[np.isfinite(scores)]
        allowed = BATCH_TOLERANCE * np.ptp(finite) + 1e-4 * np.abs(finite).max()
        with np.errstate(invalid="ignore"):
            differs = (np.abs(again - scores[places]) > allowed).any(axis=1)
        # From labels alone, one series may be a tie that is broken at random.
        if differs.sum() > (not model.is_graded and len(places) > 1):
            raise ValueError(
                "model's output for a series depends on the rest of its batch, or is random, so no "
                "answer could be trusted. Scale with statistics fixed at training time, and switch "
                "dropout off."
            )


def check_orientation(model: Any, reference: Reference) -> None:
    """Refuse to turn tables into arrays in an order that y shows to be the wrong one."""
    y, layout = reference.y, model.layout
    was_built = reference.times is not None and layout.container in ("array", "wide")
    if not (was_built and model.classes and y is not None and are_classes(y)):
        return
    if min(layout.axes.grid) == 1 or (len(layout.axes.shape) > 1 and np.ptp(layout.axes.grid)):
        return
    known, rows = np.unique(y).tolist(), model.rows[:200]
    names = np.array([(matching_labels(label, known) or [None])[0] for label in model.classes])
    turned = replace(layout.axes, channels_last=not layout.axes.channels_last)
    scrambled = layout.axes.to_grids(turned.from_grids(reference.given[rows]))
    as_is, otherwise = (
        np.mean(names[numbers] == y[rows])
        for numbers in (model.reference_classes[: len(rows)], model.predict(scrambled))
    )
    if otherwise > as_is + ACCURACY_GAIN:
        order = "time by time" if turned.channels_last else "channel by channel"
        raise ValueError(
            f"model gets {as_is:.0%} of y right, but {otherwise:.0%} if the values come {order}. "
            f"Set channels_last={turned.channels_last}."
        )
