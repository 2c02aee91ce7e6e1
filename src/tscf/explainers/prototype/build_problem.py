"""Turn a query and the explainer's settings into a `Problem`."""

from dataclasses import dataclass

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.boxes import restrict
from tscf.explainers.prototype.margins import CAUTIOUS, RELAXED, Margins, Requirement, join
from tscf.explainers.prototype.problem import Problem
from tscf.query import Query

# Stands in for a weight of zero, relative to a typical cost. More would sway the optimum, and
# less would be lost in the sum, so that equal costs no longer went to the closest.
TIE_BREAK = 1e-9
# Kept from each threshold by a cautious problem: enough for the rounding of a mix.
CLEARANCE = 1e-14


@dataclass(frozen=True)
class Settings:
    """The explainer's options, checked. They are the same for every query."""

    channel_penalty: float
    channel_weights: Floats  # lambda_2 included
    max_prototypes: int | None
    n_candidates: int | None
    taper: int
    margin: float
    gap: float
    is_warped: bool
    dtw_window: int | None


def build_problem(
    query: Query, settings: Settings, requirements: list[Requirement]
) -> tuple[Problem, Ints]:
    """Return the relaxed problem, and the row in the data of each of its prototypes."""
    x, limits = query.x.ravel().copy(), query.constraints
    lower, upper = limits.lower.ravel().copy(), limits.upper.ravel().copy()
    # The candidates are those of the whole question, so that its bound holds for the parts too.
    whole = query.whole or query
    prototypes, rows = whole.prototypes.reshape(-1, len(x)).copy(), whole.prototype_rows
    if not (lower < upper).all():
        share = _ramp(limits.lower < limits.upper, settings.taper).ravel()
        prototypes = np.where(share == 1, prototypes, x + share * (prototypes - x))
    weight = np.repeat(settings.channel_weights, query.x.shape[1])
    if not weight.all():
        squares = (prototypes - x) ** 2
        typical = settings.channel_penalty + np.median(squares @ weight)
        weight[weight == 0] = (
            TIE_BREAK * (typical or 1) / (squares.max(axis=0) @ (weight == 0) or 1)
        )
    if settings.n_candidates is not None and settings.n_candidates < len(rows):
        nearest = np.argsort((prototypes - x) ** 2 @ weight, kind="stable")[: settings.n_candidates]
        prototypes, rows = prototypes[nearest], rows[nearest]
    if whole is not query:
        kept = np.isin(rows, query.prototype_rows)
        prototypes, rows = prototypes[kept], rows[kept]
    problem = Problem(
        x,
        prototypes,
        lower,
        upper,
        weight,
        np.zeros(len(x)),
        *_margins(requirements, x, lower, upper, RELAXED),
        offset=0.0,
        channel_penalty=settings.channel_penalty,
        n_channels=len(query.x),
        max_prototypes=min(settings.max_prototypes or len(rows), len(rows)),
    )
    return problem, rows


def make_cautious(problem: Problem, requirements: list[Requirement]) -> Problem:
    """Return the problem whose feasible mixes the models must accept, in float32 too."""
    margins = _margins(requirements, problem.x, problem.lower, problem.upper, CAUTIOUS)
    return problem._replace(**margins._asdict(), clearance=CLEARANCE)


def _margins(
    requirements: list[Requirement], x: Floats, lower: Floats, upper: Floats, side: int
) -> Margins:
    margins = join([part for each in requirements for part in each.margins(x, side)])
    forest = margins.forest._replace(value=np.ascontiguousarray(margins.forest.value))
    return margins._replace(forest=restrict(forest, lower, upper))


def _ramp(editable: Bools, taper: int) -> Floats:
    """Return the share of a change that each point takes: none if frozen, rising beside that."""
    times = np.arange(editable.shape[1])
    before = np.maximum.accumulate(np.where(editable, -np.inf, times), axis=1)
    after = np.minimum.accumulate(np.where(editable, np.inf, times)[:, ::-1], axis=1)[:, ::-1]
    return np.minimum(np.minimum(times - before, after - times) / (taper + 1), 1.0)
