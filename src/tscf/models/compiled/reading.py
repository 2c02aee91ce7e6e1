"""A fitted model as additive trees or a linear function of the flat series, checked against it."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.models.compiled.ensembles import ENSEMBLES, Member
from tscf.models.compiled.estimators import build_model
from tscf.models.compiled.preprocessing import Preprocessing, before_float32
from tscf.models.compiled.readers import read_estimator
from tscf.models.compiled.readers.parsed import (
    ParsedModel,
    UnsupportedModelError,
    lineage,
    unsupported,
)
from tscf.models.compiled.readers.sklearn import behind_projection
from tscf.models.compiled.score_model import ScoreModel
from tscf.models.compiled.thresholds import move_boundary
from tscf.models.compiled.wrappers import Unwrapped, unwrap
from tscf.models.predictor import Predictor

__all__ = ["ScoreModel", "before_float32", "read_model"]

# Their weights are read, where those of other steps that mix points take a probe for each point.
PROJECTIONS = ("sklearn.PCA", "sklearn.IncrementalPCA", "sklearn.TruncatedSVD")


def read_model(predictor: Predictor, reference: Floats) -> ScoreModel:
    """Read a model, and refuse it unless what was read behaves as it does on the reference."""
    try:
        # Probes lie far from the data, and have gaps, which libraries warn about.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return _Reader(predictor, reference).read()
    except UnsupportedModelError:
        raise
    except Exception as error:  # A subclass or another release may keep its parts elsewhere.
        raise unsupported(predictor.model, f"reading it raised {error!r}") from error


class _Reader:
    """Reads a model's members, and probes each chain of steps before them once."""

    def __init__(self, predictor: Predictor, reference: Floats) -> None:
        self._predictor, self._reference = predictor, reference
        self._has_classes = predictor.kind != "values"
        self._chains: dict[tuple[int, ...], Preprocessing] = {}

    def read(self) -> ScoreModel:
        predictor = self._predictor
        parts = unwrap(predictor.model)
        _, model, steps = self._read_parts(parts)
        width = len(predictor.classes) or predictor.reference_output.shape[1]
        if len(model.forest.bias) != width:
            why = f"it has {len(model.forest.bias)} scores for {width} classes or outputs"
            raise unsupported(predictor.model, why)
        if parts.thresholded is not None or parts.calibrated is not None:
            model = move_boundary(model, parts, predictor, steps)
        elif model.is_probability and len(model.forest.roots) == 1:
            model = replace(model, exact=np.ones_like(model.exact))  # One tree adds nothing up.
        if model.gap_rule is None and np.isnan(self._reference).any():
            raise UnsupportedModelError(model.gap_refusal)
        model = self._check(model, self._reference, predictor.reference_output)
        return self._check(model, predictor.probes, predictor.probe_output)

    def _read_parts(self, parts: Unwrapped) -> Member:
        estimator = parts.estimator
        for kind in lineage(estimator):
            if kind in ENSEMBLES:
                model = ENSEMBLES[kind](estimator, lambda member: self._read_member(member, parts))
                return Member(estimator, model, self._chain(parts.steps))
        parsed = read_estimator(estimator)
        self._check_link(estimator, parsed)
        steps = before = self._chain(parts.steps)
        if not parsed.trees and parts.steps and lineage(parts.steps[-1])[0] in PROJECTIONS:
            parsed = behind_projection(parsed, parts.steps[-1])
            before = self._chain(parts.steps[:-1])
        return Member(estimator, build_model(estimator, parsed, before, self._has_classes), steps)

    def _read_member(self, member: Any, ensemble: Unwrapped) -> Member:
        parts = unwrap(member, ensemble.steps)
        if parts.calibrated is not None:
            raise unsupported(ensemble.estimator, "its members are calibrated")
        return self._read_parts(parts)

    def _chain(self, steps: tuple[Any, ...]) -> Preprocessing:
        key = tuple(map(id, steps))
        if key not in self._chains:
            probes, series = self._predictor.probes, self._reference
            span = np.nan_to_num(np.fmax.reduce(series) - np.fmin.reduce(series)).ravel()
            flat = probes.reshape(len(probes), -1)
            self._chains[key] = Preprocessing(steps, self._predictor.layout, flat, span)
        return self._chains[key]

    def _check_link(self, estimator: Any, parsed: ParsedModel) -> None:
        """Refuse a regressor or native booster whose output is taken for what it is not."""
        kind, width = self._predictor.kind, self._predictor.reference_output.shape[1]
        fitting = {
            "values": ("identity", "log"),
            "logits": ("identity",) if width == 1 else ("identity", "logit"),
            "probabilities": ("logit",) if width == 1 else ("identity", "logit"),
            "labels": (None, "logit"),
        }
        if parsed.link not in fitting[kind]:
            raise unsupported(estimator, f"its objective does not give {kind} that follow a sum")

    def _check(self, model: ScoreModel, series: Floats, output: Any) -> ScoreModel:
        """Refuse a model that does not give `output`, which is what its predict returned."""
        if not self._has_classes:
            if not (np.abs(model.scores(series) - output).max(axis=1) <= model.error(series)).all():
                raise unsupported(self._predictor.model, "its predict is not the sum of its parts")
            return model
        predicted, winners = self._predictor.class_numbers(output), model.clear_winners(series)
        if ((winners != predicted) & (winners >= 0)).any():
            why = "its predict does not follow its highest score"
            raise unsupported(self._predictor.model, why)
        return _check_tie_order(model, series[winners < 0], predicted[winners < 0])


def _check_tie_order(model: ScoreModel, tied: Floats, predicted: Ints) -> ScoreModel:
    """Call no leaf exact if the model breaks a tie of exact leaves against `tie_order`."""
    if not len(tied) or not model.exact.any():
        return model
    is_exact = model.leaf_totals(tied, (~model.exact).astype(float)) == 0
    order, scores = np.array(model.tie_order), model.scores(tied)
    is_top = scores[:, order] >= scores.max(axis=1, keepdims=True) - model.rounding
    follows = (order[is_top.argmax(axis=1)] == predicted)[is_exact].all()
    return replace(model, exact=model.exact & follows)
