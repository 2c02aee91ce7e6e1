"""The `PrototypeMIQP` explainer."""

from typing import Any, ClassVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from tscf.base import CommonOptions, Counterfactual
from tscf.constraints import Constraints
from tscf.data.arrays import Floats
from tscf.data.axes import Axes
from tscf.dtw import check_table_size
from tscf.explainers.prototype.build_problem import Settings, build_problem
from tscf.explainers.prototype.exact.bounds import reachable
from tscf.explainers.prototype.margins import Requirement
from tscf.explainers.prototype.report import plain_meta, report
from tscf.explainers.prototype.solver.miqp import check_size, check_solver
from tscf.explainers.prototype.strategy import Strategy
from tscf.explainers.prototype.verification import Verifier
from tscf.explainers.prototype.warm_up import warm_up
from tscf.query import Query, SearchResult
from tscf.questions import no_prototypes
from tscf.utils.deadline import Allowance, Deadline
from tscf.utils.options import check_choice, check_count, check_limit, check_number
from tscf.utils.progress import progress

# Gaps below this are lost in the solvers' tolerances and in the move off a cell's edge.
MIN_GAP = 1e-4
# Kept from each threshold by `to_pyomo`, in units of the nearest prototype's distance.
PYOMO_CLEARANCE = 1e-5


class PrototypeMIQP(Counterfactual):
    """The provably closest mix of real series, for tree ensembles and linear models.

    With ``D[b] = prototype[b] - x``, over the reference series predicted in the target class::

        minimise   lambda_0 * (channels changed)
                   + lambda_2 * sum_j w[j] * distance(x[j] + sum_b alpha[b, j] * D[b, j], x[j])
        such that  alpha >= 0,  sum_b alpha[b, j] <= 1,
                   at most max_prototypes rows of alpha are non-zero,
                   the model predicts the target, by more than margin if that is set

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
        How far the target's score must exceed every other class's, in the model's score units.
        At 0, a tie counts where `predict` gives it to the target.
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
    **options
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

    refuses: ClassVar = (
        *("max_stretches", "max_points", "max_rate"),
        *("keep_total", "derive", "linked_channels"),
    )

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
        robustness: float = 0.0,
        **options: Unpack[CommonOptions],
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
        self.time_limit, self.channel_weights = time_limit, channel_weights
        if time_limit is not None:
            self._allowance = Allowance(check_number("time_limit", time_limit, ends="(]"))
        self.gap = check_number("gap", gap, high=1)
        self.taper = check_count("taper", taper, 0)
        self.dtw_window = None if dtw_window is None else check_count("dtw_window", dtw_window, 0)
        super().__init__(model, data, robustness=robustness, **options)
        reference = self._setting.reference
        self._settings = Settings(
            channel_penalty=float(lambda_0),
            channel_weights=lambda_2 * _check_channel_weights(channel_weights, reference.axes),
            max_prototypes=self.max_prototypes,
            n_candidates=self.n_candidates,
            taper=self.taper,
            margin=self.margin,
            gap=max(self.gap, MIN_GAP),
            is_warped=distance == "dtw",
            dtw_window=self.dtw_window,
        )
        if distance == "dtw":
            length = reference.series.shape[2]
            check_table_size(
                length, length, length if dtw_window is None else dtw_window, "dtw_window"
            )
        if (readable := self._setting.model.readable) is None:
            raise self._setting.model.unreadable
        self._scores = readable
        with progress("Compiling, once on this machine"):
            self._warm_up()

    def search(self, query: Query) -> SearchResult:
        """Solve the problem for one query."""
        seconds, settings = query.budget.remaining, self._settings
        self._warm_up()  # An explainer that was unpickled has yet to, and it must not cost time.
        deadline, requirements = Deadline(seconds), self._requirements(query)
        if len(query.prototypes):
            problem, rows = build_problem(query, settings, requirements)
        if not (len(query.prototypes) and len(rows)):
            meta = plain_meta(query, settings, np.inf)
            return SearchResult(None, "infeasible", meta, no_prototypes(query))
        verifier = Verifier(requirements, lambda series: bool(query.is_valid(series)[0]))
        seed = int(query.rng.integers(2**30))
        strategy = Strategy(self.solver, settings.gap, seed, deadline, verifier)
        if settings.is_warped:
            outcome, steps = strategy.solve_warped(problem, self.dtw_window)
            return report(query, settings, problem, rows, outcome, steps)
        if not (self.lambda_0 or settings.channel_weights.all()):
            # Nothing is cheaper than changing free channels only, and the tie-break could miss it.
            is_free = np.repeat(settings.channel_weights == 0, query.x.shape[1])
            free = problem._replace(prototypes=np.where(is_free, problem.prototypes, problem.x))
            if (outcome := strategy.solve(free, needs_proof=False)).best.cost < np.inf:
                return report(query, settings, free, rows, outcome, 0)
        return report(query, settings, problem, rows, strategy.solve(problem), 0)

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
        requirements = [each.without_lost_ties() for each in self._requirements(query)]
        problem, rows = build_problem(query, self._settings, requirements)
        problem = reachable(problem, np.inf)
        check_size(problem)
        model = build_model(problem, clearance=PYOMO_CLEARANCE)
        model.prototype_rows = rows.tolist()
        return model

    def _warm_up(self) -> None:
        n_channels = min(len(self._settings.channel_weights), 2)
        is_linear, limit = self._scores.coefficients is not None, min(self.max_prototypes or 6, 6)
        warm_up(is_linear, n_channels, limit, self._settings.is_warped)

    def _requirements(self, query: Query) -> list[Requirement]:
        least = self.margin and self.margin + self._scores.error(query.x[None])[0]
        return [Requirement.of_class(self._scores, query.goal.parts[0].number, least)]  # type: ignore[attr-defined]

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        is_met = query.goal.is_met(query.x[None])[0]
        return plain_meta(query, self._settings, 0.0 if is_met else np.inf)


def _check_channel_weights(given: ArrayLike | None, axes: Axes) -> Floats:
    weights = axes.per_channel(1.0 if given is None else given, "channel_weights", 1.0)
    if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
        raise ValueError(
            f"channel_weights must hold {len(axes.channels)} number(s), one for each channel, none "
            f"negative and not all zero; got {given!r}."
        )
    return weights
