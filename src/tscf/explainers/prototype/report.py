"""Turn an outcome into a `SearchResult`. This is the one place that claims a proof."""

from typing import Any

import numpy as np

from tscf.data.arrays import Ints
from tscf.dtw import dtw_path
from tscf.explainers.prototype.build_problem import Settings, build_grid
from tscf.explainers.prototype.heuristic.warping import diagonal_path
from tscf.explainers.prototype.problem import Outcome, Problem
from tscf.query import Query, SearchResult

# A search's bound is lowered by this share, for its own rounding.
BOUND_ROUNDING = 1e-6
DISAGREEMENT = "The model is not as it was read. After refitting it, make a new explainer."


def report(
    query: Query,
    settings: Settings,
    problem: Problem,
    rows: Ints,
    outcome: Outcome,
    steps: int,
    notes: tuple[str, ...],
) -> SearchResult:
    """Measure the answer afresh by the user's own cost, and call it optimal only within the gap."""
    bound, is_free = outcome.bound * (1 - BOUND_ROUNDING), settings.channel_weights == 0
    if is_free.any():  # Take the tie-break off again.
        squares = ((problem.prototypes - problem.x) ** 2).max(axis=0) * problem.weight
        bound -= problem.by_channel(squares)[is_free].sum()
    bound = max(bound, settings.channel_penalty)
    meta = plain_meta(query, settings, np.inf) | {"lower_bound": bound, "solver": outcome.solver}
    if settings.n_candidates and settings.n_candidates < len((query.whole or query).prototypes):
        notes += (f"Any proof is about the {settings.n_candidates} nearest prototypes only.",)
    if outcome.error:
        meta["solver_error"] = outcome.error
        notes += (f"The solver failed, so this is from the search. {outcome.error}",)
    if outcome.best.cost == np.inf:
        status: Any = "infeasible" if bound == np.inf else "not_found"
        return SearchResult(None, status, meta, _reason(query, settings, bound), notes=notes)

    series = problem.by_channel(problem.series(outcome.best))
    changed, root = (series != query.x).any(axis=1), np.sqrt(settings.channel_weights)[:, None]
    mix = outcome.best._replace(weights=outcome.best.weights * changed).trimmed()
    distance = (((series - query.x) * root) ** 2).sum()
    if settings.is_warped:
        path, distance = dtw_path(series * root, query.x * root, settings.dtw_window)
        meta |= {"n_iterations": steps, "warping_path": path}
    objective = float(settings.channel_penalty * changed.sum() + distance)
    is_proved = not settings.is_warped and objective - bound <= settings.gap * objective
    meta |= {
        "objective": objective,
        "lower_bound": float(min(bound, objective)),
        "prototypes": rows[mix.prototypes].tolist(),
        "weights": mix.weights,
    }
    answer = series
    if query.constraints.step.any():
        answer = problem.by_channel(build_grid(query).round(series.ravel()))
    meta["changed_channels"] = np.flatnonzero((answer != query.x).any(axis=1)).tolist()
    if answer is not series and (answer != series).any():
        notes += ("The mix is rounded to each channel's step; its cost is that before rounding.",)
    if not is_proved and not all(part.evaluator.compiled for part in query.output_target.parts):
        notes += ("A model could not be read, so the bound leaves it out.",)
    status = "optimal" if is_proved else "found"
    return SearchResult(
        answer, status, meta, DISAGREEMENT, gap=settings.gap, weights=mix.weights, notes=notes
    )


def plain_meta(query: Query, settings: Settings, cost: float) -> dict[str, Any]:
    """Return the documented keys for a series that stays as it is."""
    meta = {"objective": cost, "lower_bound": cost, "prototypes": [], "changed_channels": []}
    meta |= {"weights": np.zeros((0, len(query.x))), "solver": "search"}
    if settings.is_warped:
        meta |= {"n_iterations": 0, "warping_path": diagonal_path(query.x.shape[1])}
    return meta


def _reason(query: Query, settings: Settings, bound: float) -> str:
    hints = ["loosen the constraints", "add reference series"]
    hints += ["raise max_prototypes"] if settings.max_prototypes else []
    hints += ["raise n_candidates"] if settings.n_candidates else []
    hints += ["lower margin"] if settings.margin else []
    hints += ["lower robustness"] if query.required else []
    advice = f"You can {', '.join(hints)}, or use Splice or Glacier."
    if bound < np.inf:
        return f"The search ended with no mix and no proof; a longer time_limit may help. {advice}"
    firmly = (
        " with that robustness" if query.required else " by that margin" * bool(settings.margin)
    )
    among = f" of the {settings.n_candidates} nearest prototypes" * bool(settings.n_candidates)
    return f"No allowed mix{among} reaches the target{firmly}. {advice}"
