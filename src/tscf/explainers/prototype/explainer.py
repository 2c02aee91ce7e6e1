"""The `PrototypeMIQP` explainer."""

from functools import reduce
from typing import Any, ClassVar, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from tscf.base import CommonOptions, Counterfactual
from tscf.constraints import Constraints
from tscf.contract.context import no_prototypes
from tscf.data.arrays import Floats
from tscf.data.axes import Axes
from tscf.data.broadcasting import per_channel
from tscf.dtw import check_table_size
from tscf.explainers.prototype.boxes import exclude_cell
from tscf.explainers.prototype.build_problem import (
    Settings,
    build_problem,
    with_margins,
)
from tscf.explainers.prototype.exact.bounds import reachable
from tscf.explainers.prototype.heuristic.scan import scan
from tscf.explainers.prototype.margins import RELAXED
from tscf.explainers.prototype.problem import Outcome, no_mix
from tscf.explainers.prototype.report import plain_meta, report
from tscf.explainers.prototype.solver.miqp import check_size, check_solver
from tscf.explainers.prototype.strategy import Strategy
from tscf.explainers.prototype.verification import Verifier
from tscf.explainers.prototype.warm_up import warm_up
from tscf.query import Query, SearchResult
from tscf.utils.deadline import Allowance, Deadline
from tscf.utils.options import check_choice, check_count, check_limit, check_number
from tscf.utils.progress import progress

# Gaps below this are lost in the solvers' tolerances and in the move off a cell's edge.
MIN_GAP = 1e-4
# With this long a time limit, up to three seconds of compiling can wait for a call that needs it.
AMPLE_SECONDS = 10.0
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
        A fitted tree ensemble or linear model, classifier or regressor, alone, in a pipeline of
        linear steps or in a fitted search. Any other is refused.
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
        At 0, a tie counts where `predict` gives it to the target. It narrows a range at each end.
    solver : str
        "auto" searches, then spends the time left on the proof where that can help.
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
    robustness : float
        A `margin` in units of the median margin of the prototypes.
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
    >>> X, y = np.array([[0.5, 0.0], [3.5, 0.0]]), ["low", "high"]
    >>> result = PrototypeMIQP(DecisionTreeClassifier().fit(X, y), X).explain([1.0, 0.0])
    >>> result.counterfactual.round(3), result.label, result.status
    (array([2., 0.]), 'high', 'optimal')
    """

    # Its searches ask the model little, and each may start a solver process.
    _shares_calls = False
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
        reference = self._context.reference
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
            band = length if dtw_window is None else dtw_window
            check_table_size(length, length, band, "dtw_window")
        if self._context.model.compiled is None:
            raise self._context.model.refusal
        copies = [model.compiled for model in self._context.models if model.compiled]
        has_trees = [copy.coefficients is None for copy in copies]
        with progress("Compiling, once on this machine"):
            self._warm_up(any(has_trees), not all(has_trees))
            if reference.is_whole.any():  # On a grid, a linear model is searched as trees.
                self._warm_up(True, False)

    def search(self, query: Query) -> SearchResult:
        """Solve the problem for one query."""
        settings, verifier = self._settings, Verifier(query, self.margin)
        problem, rows = build_problem(query, settings, verifier.grid)
        if not len(rows):
            meta = plain_meta(query, settings, np.inf)
            return SearchResult(None, "infeasible", meta, no_prototypes(query))
        outcome, steps, deadline = Outcome(no_mix(len(query.x))), 0, cast(Deadline, query.budget)
        notes: list[str] = []
        if verifier.requirements:
            problem = with_margins(problem, verifier.requirements, verifier.grid, RELAXED, 1)
            seconds = query.budget.remaining
            # An explainer that was unpickled has yet to compile, and that must not cost time.
            self._warm_up(len(problem.forest.bias) > 0, len(problem.shortfall) > 0)
            if verifier.grid.step.any():
                self._warm_up(True, False)
            seed, deadline = int(query.rng.integers(2**30)), Deadline(seconds)
            strategy = Strategy(self.solver, settings.gap, seed, deadline, verifier, notes=notes)
            if settings.is_warped:
                outcome, steps = strategy.solve_warped(problem, self.dtw_window)
            else:
                outcome = strategy.solve_free_first(problem, settings.channel_weights == 0)
        best = outcome.best
        is_sure = best.cost < np.inf and verifier.confirms(problem, best)
        if outcome.bound < np.inf and not is_sure:
            is_refused = np.isin(rows, query.prototype_rows[query.prototype_robustness <= 0])
            order = np.lexsort((problem.distances(), is_refused))
            outcome = outcome._replace(best=scan(problem, best, order, verifier.ask_all, deadline))
        return report(query, settings, problem, rows, outcome, steps, tuple(set(notes)))

    def to_pyomo(
        self,
        x: Any,
        *,
        class_of_interest: Any = None,
        output_range: tuple[Any, Any] | None = None,
        constraints: Constraints | None = None,
    ) -> Any:
        """Return the unsolved Pyomo model for `x`, to inspect, extend or solve yourself.

        With ``distance="dtw"`` it is the model of the first step, along the diagonal path. The
        parameters are those of `explain`.

        Returns
        -------
        pyomo.environ.ConcreteModel
            `cost` is the objective, ``counterfactual[j, t]`` the mix before any rounding, and
            ``alpha[b, j]`` the weight of the prototype in row ``prototype_rows[b]`` of the data.
            Where costs are too large or small for a solver, `scaled_cost` is active in its place.
        """
        from tscf.explainers.prototype.solver.formulation import build_model

        query = self._context.query(
            self._request(self._context.read(x)[0], class_of_interest, output_range, constraints)
        )
        verifier = Verifier(query, self.margin)
        problem, rows = build_problem(query, self._settings, verifier.grid)
        if not len(rows):
            raise ValueError(no_prototypes(query))
        for part in query.output_target.parts:
            if part.evaluator.compiled is None:
                raise part.evaluator.refusal
        problem = with_margins(problem, verifier.requirements, verifier.grid, RELAXED, -1)
        check_size(reachable(problem, np.inf))
        # Only `predict` can settle some ties, so those that it refuses are found and cut off first.
        deadline = Deadline(self._allowance.seconds)
        strategy = Strategy("search", self._settings.gap, 0, deadline, verifier)
        strategy.solve(problem)
        problem = reachable(reduce(exclude_cell, strategy.refused, problem), np.inf)
        model = build_model(problem, clearance=PYOMO_CLEARANCE)
        model.prototype_rows = rows.tolist()
        return model

    def _warm_up(self, has_trees: bool, is_linear: bool) -> None:
        sizes = min(len(self._settings.channel_weights), 2), min(self.max_prototypes or 6, 6)
        is_hurried = self._allowance.seconds < AMPLE_SECONDS
        warm_up(has_trees, is_linear, *sizes, self._settings.is_warped, is_hurried)

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        is_met = query.output_target.is_met(query.x[None])[0]
        return plain_meta(query, self._settings, 0.0 if is_met else np.inf)


def _check_channel_weights(given: ArrayLike | None, axes: Axes) -> Floats:
    weights = per_channel(axes, 1.0 if given is None else given, "channel_weights", 1.0)
    if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
        raise ValueError(
            f"channel_weights must hold {len(axes.channels)} number(s), one for each channel, none "
            f"negative and not all zero; got {given!r}."
        )
    return weights
