"""The `PrototypeMIQP` explainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tscf.base import Counterfactual
from tscf.constraints import Constraints
from tscf.data.arrays import Floats, Ints
from tscf.dtw import check_table_size, dtw_distance
from tscf.explainers.prototype.build_problem import Posing
from tscf.explainers.prototype.problem import Mix, Problem, no_mix
from tscf.explainers.prototype.search.reach import reachable
from tscf.explainers.prototype.search.settle import mix_series
from tscf.explainers.prototype.search.stages import compile_kernels, search_one
from tscf.explainers.prototype.solver.miqp import check_size, check_solver
from tscf.explainers.prototype.strategy import Solution, Strategy
from tscf.explainers.prototype.warping import compile_dtw, diagonal_path
from tscf.query import Query, SearchResult
from tscf.questions import no_prototypes
from tscf.utils.deadline import REPAIR_SECONDS, Deadline
from tscf.utils.options import check_choice, check_count, check_limit, check_number

# Gaps below this are lost in the solvers' tolerances and in the move off a cell's edge.
MIN_GAP = 1e-4
# Kept from each threshold by `to_pyomo`, in units of the nearest prototype's distance.
PYOMO_CLEARANCE = 1e-5
DISAGREEMENT = "The model is not as it was read. After refitting it, make a new explainer."


class PrototypeMIQP(Counterfactual):
    """The provably closest mix of real series, for tree ensembles and linear models.

    With ``D[b] = prototype[b] - x``, over the reference series predicted in the target class::

        minimise   lambda_0 * (channels changed)
                   + lambda_2 * sum_j w[j] * distance(x[j] + sum_b alpha[b, j] * D[b, j], x[j])
        such that  alpha >= 0,  sum_b alpha[b, j] <= 1,
                   at most max_prototypes rows of alpha are non-zero,
                   the target's score beats every other class's by more than margin

    Parameters
    ----------
    model
        A fitted tree ensemble or linear classifier, alone, in a pipeline of linear steps or in a
        fitted search. Any other is refused.
    data : X or (X, y)
        The reference series; see `Counterfactual`.
    max_prototypes : int or None
        How many reference series may be mixed in. None lifts the limit.
    distance : {"euclidean", "dtw"}
        Both are sums of squares. DTW is solved by a heuristic, so it is never "optimal".
    lambda_0, lambda_2 : float
        The cost of each changed channel, and of the distance.
    channel_weights : array of shape (C,), optional
        ``w``; all ones by default.
    n_candidates : int, optional
        Keep only this many nearest prototypes. Proofs are then about those.
    margin : float
        The lead required, in the model's score units.
    solver : str
        "auto" searches, then hands what is unproved to the Pyomo model where that can help.
        "search" stops after the search and is deterministic. "scip", "gurobi" or another Pyomo
        name always solves the Pyomo model, starting from the search's result.
    time_limit : float or None
        Seconds for the whole call. The best result so far is returned, with a true lower bound.
    gap : float
        A result within this share of its lower bound is "optimal". It acts as at least 1e-4.
    taper : int
        Ramp the change up over this many points beside each frozen stretch, so that the curve
        has no jump there. It scales `D`.
    dtw_window : int, optional
        The furthest that DTW may shift a point.
    constraints, channels_last, random_state, channel_names
        See `Counterfactual`.

    References
    ----------
    Carrizosa, Ramírez-Ayerbe and Romero Morales, "A new model for counterfactual analysis for
    functional data", doi:10.1007/s11634-023-00563-5.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = np.array([[0.0, 0.0], [4.0, 0.0]]), ["low", "high"]
    >>> result = PrototypeMIQP(DecisionTreeClassifier().fit(X, y), X).explain([1.0, 0.0])
    >>> result.counterfactual.round(3), result.label, result.status
    (array([2., 0.]), 'high', 'optimal')
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        max_prototypes: int | None = 1,
        distance: str = "euclidean",
        lambda_0: float = 0.0,
        lambda_2: float = 1.0,
        channel_weights: ArrayLike | None = None,
        n_candidates: int | None = None,
        margin: float = 0.0,
        solver: str = "auto",
        time_limit: float | None = 10.0,
        gap: float = 1e-3,
        taper: int = 0,
        dtw_window: int | None = None,
        constraints: Constraints | None = None,
        channels_last: bool = False,
        random_state: int | None = 0,
        channel_names: Sequence[Any] | None = None,
    ) -> None:
        self.max_prototypes = check_limit("max_prototypes", max_prototypes)
        self.distance = check_choice("distance", distance, ("euclidean", "dtw"))
        self.lambda_0 = check_number("lambda_0", lambda_0)
        self.lambda_2 = check_number("lambda_2", lambda_2)
        if self.lambda_0 == self.lambda_2 == 0:
            raise ValueError("lambda_0 and lambda_2 must not both be 0: no change would cost more.")
        self.n_candidates = check_limit("n_candidates", n_candidates)
        self.margin = check_number("margin", margin)
        check_solver(solver)
        self.solver = solver
        self.time_limit = (
            np.inf if time_limit is None else check_number("time_limit", time_limit, ends="(]")
        )
        self.gap = check_number("gap", gap, high=1)
        self.taper = check_count("taper", taper, 0)
        self.dtw_window = None if dtw_window is None else check_count("dtw_window", dtw_window, 0)
        super().__init__(
            model,
            data,
            constraints=constraints,
            channels_last=channels_last,
            random_state=random_state,
            channel_names=channel_names,
        )
        length = self._reference.series.shape[2]
        self.channel_weights = _check_channel_weights(channel_weights, self._reference.axes)
        if distance == "dtw":
            band = length if self.dtw_window is None else self.dtw_window
            check_table_size(length, length, band, "dtw_window")
        if (readable := self._setting.model.readable) is None:
            raise self._setting.model.unreadable
        self._scores = readable
        self._compile()

    def search(self, query: Query) -> SearchResult:
        """Solve the problem for one query."""
        self._compile()  # An explainer that was unpickled has yet to, and it must not cost time.
        deadline = Deadline(self.time_limit * query.time_share)
        if not len(query.prototypes):
            return SearchResult(
                None, "infeasible", self._meta_without_search(query), no_prototypes(query)
            )
        problem, rows = self._posing.pose(query)
        gap = max(self.gap, MIN_GAP)
        seed = int(query.rng.integers(2**30))
        strategy = Strategy(self.solver, gap, seed, deadline, self._posing.in_float32(problem))
        if self.distance == "dtw":
            solution = strategy.solve_warped(problem, self.dtw_window)
        else:
            solution = strategy.solve(problem)
        return self._report(query, problem, rows, solution, gap)

    def to_pyomo(
        self, x: Any, *, class_of_interest: Any = None, constraints: Constraints | None = None
    ) -> Any:
        """Return the unsolved Pyomo model for `x`, to inspect, extend or solve yourself.

        With ``distance="dtw"`` it is the model of the first step, along the diagonal path. The
        parameters are those of `explain`.

        Returns
        -------
        pyomo.environ.ConcreteModel
            `cost` is the objective, ``counterfactual[j, t]`` the series, and ``alpha[b, j]`` the
            weight of the prototype in row ``prototype_rows[b]`` of the data.
        """
        from tscf.explainers.prototype.solver.formulation import build_model

        query = self._query(
            self._request(self._setting.read(x)[0], class_of_interest, None, constraints)
        )
        if not len(query.prototypes):
            raise ValueError(no_prototypes(query))
        problem, rows = self._posing.pose(query)
        problem = reachable(problem, np.inf)
        check_size(problem)
        model = build_model(problem, clearance=PYOMO_CLEARANCE)
        model.prototype_rows = rows.tolist()
        return model

    def _compile(self) -> None:
        is_linear, n_channels = self._scores.coefficients is not None, len(self._scale)
        compile_kernels(is_linear, min(n_channels, 2), min(self.max_prototypes or 2, 2))
        if self.distance == "dtw":
            compile_dtw()

    @property
    def _posing(self) -> Posing:
        return Posing(
            self._scores,
            float(self.lambda_0),
            self.lambda_2 * self.channel_weights,
            self._scale,
            self.margin,
            self.max_prototypes,
            self.n_candidates,
            self.taper,
        )

    def _report(
        self, query: Query, problem: Problem, rows: Ints, solution: Solution, gap: float
    ) -> SearchResult:
        mix, bound = solution.outcome
        extras: dict[str, Any] = {"solver": solution.solver}
        extras |= {"solver_error": solution.error} if solution.error else {}
        if solution.path is not None:
            extras |= {"n_iterations": solution.n_iterations, "warping_path": solution.path}
        if mix.cost == np.inf:
            return self._report_none(query, problem, bound, extras)
        series = mix_series(problem, mix.prototypes, mix.weights).reshape(query.x.shape)
        changed = (series != query.x).any(axis=1)
        mix = mix._replace(weights=mix.weights * changed).trimmed()
        objective = self.lambda_0 * changed.sum() + self.lambda_2 * self._distance(series, query.x)
        # What the clearance from cuts, and any tie-breaking weight, may have added to the bound.
        length = query.x.shape[1]
        true_weight = np.repeat(self.lambda_2 * self.channel_weights, length)
        noise = 1e-12 * true_weight @ np.repeat(self._scale**2, length)
        if not true_weight.all():
            noise += (problem.weight - true_weight) @ ((problem.ends - problem.x) ** 2).max(axis=0)
        bound = float(np.clip(bound * (1 - 1e-6) - noise, min(self.lambda_0, objective), objective))
        proved = solution.path is None and objective - bound <= gap * objective + 2 * noise
        meta = _meta(objective, bound, mix, rows) | extras
        return SearchResult(series, "optimal" if proved else "found", meta, DISAGREEMENT)

    def _distance(self, series: Floats, x: Floats) -> float:
        root = np.sqrt(self.channel_weights)[:, None]
        if self.distance == "dtw":
            return dtw_distance(series * root, x * root, self.dtw_window)
        return float((((series - x) * root) ** 2).sum())

    def _report_none(
        self, query: Query, problem: Problem, bound: float, extras: dict[str, Any]
    ) -> SearchResult:
        meta = self._meta_without_search(query) | extras | {"lower_bound": bound}
        hints = ["loosen the constraints", "add reference series"]
        hints += ["raise max_prototypes"] if self.max_prototypes else []
        hints += ["raise n_candidates"] if self.n_candidates else []
        hints += ["lower margin"] if self.margin else []
        advice = f"You can {', '.join(hints)}, or use Glacier."
        if bound < np.inf:
            reason = "The search ended with no mix and no proof; a longer time_limit may help."
            return SearchResult(None, "not_found", meta, f"{reason} {advice}")
        # The model breaks a tie one way or the other, so one is no ground for "infeasible".
        if not self.margin:
            tied = search_one(self._posing.with_ties(problem), Deadline(REPAIR_SECONDS))
            if tied.best.cost < np.inf:
                return SearchResult(None, "not_found", meta, f"The best mixes only tie. {advice}")
        return SearchResult(None, "infeasible", meta, f"No allowed mix wins. {advice}")

    def _expected_labels(self, batch: Floats) -> list[Any] | None:
        winners = self._scores.clear_winners(batch).tolist()
        return None if -1 in winners else [self._classifier.classes[number] for number in winners]

    def _probabilities(self, batch: Floats) -> Floats:
        if self._scores.is_probability:
            return self._scores.scores(batch).clip(0.0, 1.0)
        return super()._probabilities(batch)

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        cost = 0.0 if query.label == query.target else np.inf
        meta = _meta(cost, cost, no_mix(len(query.x)), query.prototype_rows) | {"solver": "search"}
        if self.distance == "dtw":
            meta |= {"n_iterations": 0, "warping_path": diagonal_path(query.x.shape[1])}
        return meta


def _meta(objective: float, bound: float, mix: Mix, rows: Ints) -> dict[str, Any]:
    return {
        "objective": float(objective),
        "lower_bound": float(bound),
        "prototypes": rows[mix.prototypes].tolist(),
        "weights": mix.weights,
        "changed_channels": np.flatnonzero(mix.weights.any(axis=0)).tolist(),
    }


def _check_channel_weights(given: ArrayLike | None, axes: Any) -> Floats:
    n_channels = len(axes.channels)
    weights = axes.per_channel(1.0 if given is None else given, "channel_weights", 1.0)
    if len(weights) != n_channels or not (weights >= 0).all() or not weights.any():
        raise ValueError(
            f"channel_weights must hold {n_channels} number(s), one for each channel, none "
            f"negative and not all zero; got {given!r}."
        )
    return weights
