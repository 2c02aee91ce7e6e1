"""Readers for ensembles of whole models, each of which is read as any other model is."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.compiled.preprocessing import Preprocessing
from tscf.models.compiled.refusal import unsupported
from tscf.models.compiled.score_model import LogModel, ScoreModel, combine
from tscf.models.compiled.wrappers import logistic_curve, probe_margins

# Each node holds a value for every output. More would take over half a gigabyte.
MAX_VALUES = 2**26
# In log-odds. More would read surer members, and leave more of their margins in doubt.
MAX_HIDDEN = 0.01


class Member(NamedTuple):
    """A bare estimator, its scores, and the steps before it."""

    estimator: Any
    model: ScoreModel
    steps: Preprocessing


ReadMember = Callable[[Any], Member]


def read_voting_classifier(ensemble: Any, read: ReadMember) -> ScoreModel:
    """Read the mean of the members' probabilities.

    Those of averaged trees are sums themselves. Two logistic curves with equal weights,
    ``s(a) + s(b)``, pass 1 just where ``a + b`` passes 0. No other mean of curves is a sum.
    """
    if ensemble.voting != "soft":
        raise unsupported(ensemble, "its voting is hard, not soft")
    members, weights = _voters(ensemble, read)
    identity = np.eye(len(ensemble.classes_))
    curved = [member for member in members if not member.model.is_probability]
    if not curved:
        model = _sum(ensemble, members, [weight * identity for weight in weights])
        return replace(model, is_probability=True)
    if not (len(curved) == len(members) == len(identity) == 2 and weights[0] == weights[1]):
        name = type(curved[0].estimator).__name__
        raise unsupported(ensemble, f"it averages the curved probabilities of a {name} with others")
    slopes, precisions = zip(*(logistic_curve(*member) for member in members))
    model = _sum(ensemble, members, [slope / 2 * identity for slope in slopes])
    first, second = (s * probe_margins(*member[1:]) for s, member in zip(slopes, members))
    dispute = (np.minimum(np.abs(first), np.abs(second)) * (first * second < 0)).max()
    rounding = model.rounding + _flattening(ensemble, max(precisions), dispute)
    return replace(model, rounding=rounding, is_boundary_only=True)


def read_voting_regressor(ensemble: Any, read: ReadMember) -> ScoreModel:
    """Read the weighted mean of the members' outputs."""
    members, weights = _voters(ensemble, read)
    if any(type(member.model) is not ScoreModel for member in members):
        raise unsupported(ensemble, "it averages a member whose output is no plain sum")
    return _sum(ensemble, members, list(weights[:, None, None]))


def read_multi_output(ensemble: Any, read: ReadMember) -> ScoreModel:
    """Read one regressor for each output."""
    members = [read(estimator) for estimator in ensemble.estimators_]
    if type(members[0].model) not in (ScoreModel, LogModel):
        raise unsupported(ensemble, "its members take medians")
    return _sum(ensemble, members, list(np.eye(len(members))[:, None]))


def read_one_vs_rest(ensemble: Any, read: ReadMember) -> ScoreModel:
    """Read one two-class model for each class, of which the surest wins."""
    members = [read(estimator) for estimator in ensemble.estimators_]
    first, identity = members[0], np.eye(len(members))
    if len(members) == 1:
        return first.model
    if first.model.is_probability:
        model = _sum(ensemble, members, [np.outer([0, 1], row) for row in identity])
        if len({len(member.model.forest.roots) for member in members}) > 1:
            return model
        exact = np.concatenate([member.model.exact for member in members])
        return replace(model, exact=exact, tie_order=_tie_order(ensemble, first))
    slopes, error = np.ones(len(members)), 0.0
    if not hasattr(first.estimator, "decision_function"):
        slopes, precisions = np.transpose([logistic_curve(*member) for member in members])
        scores = np.sort([s * probe_margins(*member[1:]) for s, member in zip(slopes, members)], 0)
        error = _flattening(ensemble, precisions.max(), max(scores[-2].max(), 0.0))
    model = _sum(ensemble, members, [np.outer([-1, 1], row) for row in identity * slopes])
    return replace(model, rounding=model.rounding + error)


def _voters(ensemble: Any, read: ReadMember) -> tuple[list[Member], Floats]:
    """Return the members that have a say, and their shares of it."""
    given = [1.0] * len(ensemble.estimators) if ensemble.weights is None else ensemble.weights
    weights = np.array([w for w, (_, kind) in zip(given, ensemble.estimators) if kind != "drop"])
    members = [read(estimator) for estimator, w in zip(ensemble.estimators_, weights) if w]
    return members, weights[weights != 0] / weights.sum()


def _sum(ensemble: Any, members: Sequence[Member], matrices: Sequence[Floats]) -> ScoreModel:
    """Return the sum of each member's scores times its matrix, if the members are of one kind."""
    models = [member.model for member in members]
    if len({(type(model), model.coefficients is None) for model in models}) > 1:
        raise unsupported(ensemble, "it mixes trees with linear models, or different links")
    if sum(len(model.exact) for model in models) * matrices[0].shape[1] > MAX_VALUES:
        raise unsupported(ensemble, f"its nodes times its outputs exceed {MAX_VALUES:,}")
    return combine(models, matrices)


def _flattening(ensemble: Any, precision: float, log_odds: float) -> float:
    """Return the change in log-odds that a probability's rounding hides, this far from even."""
    hidden = float(precision * (2 + 2 * np.cosh(log_odds)))
    if hidden > MAX_HIDDEN:
        raise unsupported(ensemble, "its members are so sure that rounding decides between them")
    return hidden


def _tie_order(ensemble: Any, member: Member) -> tuple[int, ...]:
    """Ask which class takes a tie, since releases of scikit-learn differ."""
    tied, order = copy.copy(ensemble), tuple(range(len(ensemble.classes_)))
    tied.estimators_ = [member.estimator] * len(order)
    label = tied.predict(member.steps.estimator_input(member.steps.probes[:1]))[0]
    return order if label == ensemble.classes_[0] else order[::-1]


ENSEMBLES: dict[str, Callable[[Any, ReadMember], ScoreModel]] = {
    "sklearn.VotingClassifier": read_voting_classifier,
    "sklearn.VotingRegressor": read_voting_regressor,
    "sklearn.MultiOutputRegressor": read_multi_output,
    "sklearn.OneVsRestClassifier": read_one_vs_rest,
}
