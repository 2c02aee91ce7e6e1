"""Turn a query and the explainer's settings into a `Problem`."""

from dataclasses import dataclass

import numpy as np

from tscf.contract.constraint_kinds import NoPadding
from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.prototype.boxes import restrict
from tscf.explainers.prototype.grid import Grid
from tscf.explainers.prototype.margins import CAUTIOUS, Requirement, join, no_margins
from tscf.explainers.prototype.problem import Problem
from tscf.models.targets import ClassTarget, RangeTarget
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


def build_requirements(query: Query, margin: float) -> list[Requirement]:
    """Return what each model that can be read must score."""
    requirements = []
    for part in query.output_target.parts:
        if (model := part.evaluator.compiled) is None:
            continue
        if isinstance(part, RangeTarget):
            requirements.append(Requirement.of_range(model, part.low, part.high, margin))
        elif isinstance(part, ClassTarget):
            # The margin must be exceeded, and the robustness only reached.
            error, firm = model.error(query.x[None])[0], query.required * part.unit * (1 - 5e-13)
            least = max(margin and margin + error, firm and max(firm, error))
            requirements.append(Requirement.of_class(model, part.number, least))
    return requirements


def build_grid(query: Query) -> Grid:
    """Return the values that each point may take."""
    limits = query.constraints
    step = np.where(limits.lower < limits.upper, limits.step, 0.0)
    # With several channels a step is padding only if all hold that value, which is checked later.
    padding = limits.find(NoPadding) if len(step) == 1 and not limits.is_box else None
    skipped = np.full(step.shape, padding.value if padding else np.nan)
    return Grid(*(a.flatten() for a in (query.x, limits.lower, limits.upper, step, skipped)))


def build_problem(query: Query, settings: Settings, grid: Grid) -> tuple[Problem, Ints]:
    """Return the problem with no margins yet, and the row in the data of each of its prototypes."""
    (x, lower, upper, *_), limits = grid, query.constraints
    # The candidates are those of the whole question, so that its bound holds for the parts too.
    whole = query.whole or query
    prototypes = limits.levelled(whole.prototypes).reshape(-1, len(x)).copy()
    rows = whole.prototype_rows
    if not (lower < upper).all():
        is_free = limits.lower < limits.upper
        share = np.where(limits.constant[:, None], is_free, _ramp(is_free, settings.taper)).ravel()
        prototypes = np.where(share == 1, prototypes, x + share * (prototypes - x))
    weight = np.repeat(settings.channel_weights, query.x.shape[1])
    if len(rows) and not weight.all():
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
        *no_margins(len(x)),
        offset=0.0,
        channel_penalty=settings.channel_penalty,
        n_channels=len(query.x),
        max_prototypes=min(settings.max_prototypes or len(rows), len(rows)),
        max_channels=min(limits.max_channels or len(query.x), len(query.x)),
    )
    return problem, rows


def with_margins(
    problem: Problem, requirements: list[Requirement], grid: Grid, side: int, slack: int
) -> Problem:
    """Give a problem its `RELAXED` or `CAUTIOUS` margins. `slack` is that of `Grid.on_mix`."""
    parts = [part for each in requirements for part in each.margins(problem.x, side)]
    if grid.step.any():
        parts = [grid.on_mix(part, problem.hull(), slack) for part in parts]
    forest, slopes, shortfall = join(parts)
    if len(forest.bias):
        forest = forest._replace(value=np.ascontiguousarray(forest.value))
        forest = restrict(forest, problem.lower, problem.upper)
        # The searches' tolerances are for leaves of about one. A power of two rounds nothing.
        unit = np.ldexp(1.0, np.frexp(np.abs(forest.value).max(axis=0, initial=0.0))[1])
        forest = forest._replace(value=forest.value / unit, bias=forest.bias / unit)
    return problem._replace(
        forest=forest,
        slopes=np.ascontiguousarray(slopes),
        shortfall=shortfall,
        clearance=CLEARANCE * (side == CAUTIOUS),
    )


def _ramp(editable: Bools, taper: int) -> Floats:
    """Return the share of a change that each point takes: none if frozen, rising beside that."""
    times = np.arange(editable.shape[1])
    before = np.maximum.accumulate(np.where(editable, -np.inf, times), axis=1)
    after = np.minimum.accumulate(np.where(editable, np.inf, times)[:, ::-1], axis=1)[:, ::-1]
    return np.minimum(np.minimum(times - before, after - times) / (taper + 1), 1.0)
