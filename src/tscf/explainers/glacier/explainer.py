"""The `Glacier` explainer."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from tscf.base import CommonOptions, Counterfactual
from tscf.data.arrays import Floats
from tscf.explainers.anytime import stretch_for_float32
from tscf.explainers.glacier import weights
from tscf.explainers.glacier.gradients import Gradients
from tscf.explainers.glacier.objective import Objective
from tscf.explainers.glacier.probe_basis import ProbeBasis, probe_width
from tscf.explainers.glacier.refine import pull_back, refine
from tscf.explainers.glacier.search import reach_goal
from tscf.explainers.glacier.segments import number_segments, segment_edges
from tscf.explainers.glacier.spaces import Autoencoder, LatentSpace, PointSpace, Space, shared_units
from tscf.explainers.glacier.tau import with_tau
from tscf.explanation import Explanation
from tscf.models.batching import call_in_chunks
from tscf.query import Query, SearchResult
from tscf.questions import Request
from tscf.targets import ClassTarget
from tscf.utils.options import check_choice, check_count, check_limit, check_number

WEIGHT_TYPES = ("uniform", "local", "global", "unconstrained")
# With the default pred_margin_weight, a point of weight one must have a typical gradient to move.
PENALTY_SCALE = 3.0
# How much dearer the weighted points get beside free ones. More keeps the change in the free ones.
MAX_CONTRAST = 8.0
# Prototypes to start from. More cost rows, and start closer.
N_NEAREST = 6


class Glacier(Counterfactual):
    """Guided gradient search, for any classifier.

    From `x`, with ``w = pred_margin_weight``, Adam minimises::

        w * (tau - P(target))**2 + (1 - w) * mean(step_weights * |counterfactual - x|)

    A descent that stalls restarts from a reference series in the target class. The result is then
    made as close and as sparse as the model allows.

    Parameters
    ----------
    model, data
        See `Counterfactual`.
    pred_margin_weight : float in (0, 1]
        ``w``. Lower values change fewer points, by more.
    learning_rate : float
        The base length of a step, in standard deviations; channels of like spread share one. Steps
        stretch up to 128 times this at first, and four times further with each iteration.
    max_iter : int
        The most gradients taken in a descent and the tightening after it.
    tau : float in [0, 1)
        The probability that the target must reach. Where it cannot, the result only has the
        target's label, and ``meta["converged"]`` is False.
    tolerance : float
        How large ``(P(target) - tau)**2`` may stay, for a model with smooth scores.
    weight_type : {"uniform", "local", "global", "unconstrained"} or array like x
        `step_weights`: all 1; 0 on a quarter of this series' segments, by segment-LIME; 0 on a
        quarter of ten equal intervals, by permutation importance; all 0; or as given.
    gradient_subsample : int or None
        The most directions probed for one gradient. None probes every point.
    temperature : float, optional
        Divides the scores of a model without probabilities, before a softmax. By default the
        reference data's median score maps to 0.9.
    n_segments, segment_window, n_perturbations : int
        For local weights: changepoints in each channel, the matrix profile's window, and samples.
    free_segments : {"most_important", "least_important"}
        Which quarter local weights free: the one that holds `x` in its class, or the opposite.
    autoencoder : object, optional
        With `transform` and `inverse_transform`, or `encode` and `decode`. The search then moves
        in its code, and applies the decoded difference to `x`.
    **options
        See `Counterfactual`.

    References
    ----------
    Wang, Samsten, Miliou, Mochaourab and Papapetrou, "Glacier: guided locally constrained
    counterfactual explanations for time series classification", doi:10.1007/s10994-023-06502-x.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(50, 8))
    >>> result = Glacier(lambda batch: batch[:, 3] - 1.5, X).explain(np.zeros(8))
    >>> result.valid, np.flatnonzero(result.counterfactual).tolist()
    (True, [3])
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        pred_margin_weight: float = 0.75,
        learning_rate: float = 0.01,
        max_iter: int = 300,
        tau: float = 0.5,
        tolerance: float = 1e-4,
        weight_type: str | ArrayLike = "uniform",
        gradient_subsample: int | None = 50,
        temperature: float | None = None,
        n_segments: int = 10,
        segment_window: int = 10,
        n_perturbations: int = 100,
        free_segments: str = "most_important",
        autoencoder: Any = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        self.pred_margin_weight = check_number(
            "pred_margin_weight", pred_margin_weight, high=1, ends="(]"
        )
        self.learning_rate = check_number("learning_rate", learning_rate, ends="()")
        self.max_iter = check_count("max_iter", max_iter)
        self.tau = check_number("tau", tau, high=1)
        self.tolerance = check_number("tolerance", tolerance)
        named = isinstance(weight_type, str)
        self.weight_type = (
            check_choice("weight_type", weight_type, WEIGHT_TYPES) if named else "array"
        )
        self.gradient_subsample = check_limit("gradient_subsample", gradient_subsample)
        self.temperature = (
            None if temperature is None else check_number("temperature", temperature, ends="()")
        )
        self.n_segments = check_count("n_segments", n_segments)
        self.segment_window = check_count("segment_window", segment_window)
        self.n_perturbations = check_count("n_perturbations", n_perturbations, 2)
        self.free_segments = check_choice(
            "free_segments", free_segments, ("most_important", "least_important")
        )
        self.autoencoder = autoencoder
        super().__init__(model, data, **options)
        seen, reference = self._setting.model, self._setting.reference
        self._units = shared_units(reference.scale)
        self._coder = (
            None if autoencoder is None else Autoencoder(autoencoder, reference, seen.probes)
        )
        widths = [probe_width(each, self._units) for each in self._setting.models]
        self._probe_width = None if None in widths else max(filter(None, widths))
        self._fixed_weights = self._weights_for_all(weight_type)

    def search(self, query: Query) -> SearchResult:
        """Reach the goal, or come as near as may be, and then lower the cost."""
        rows_before, prototypes = query.budget.n_rows, self._nearest_prototypes(query)
        step_weights = self._step_weights(query, prototypes)
        space = self._space(query, step_weights)
        objective, gradients = self._reach(self._aim(query, self.tau), space, prototypes)
        notes = []
        if not objective.is_met and query.goal.is_graded and query.goal.parts[0].model.classes:
            # The label alone still makes a counterfactual, so ask for what has been reached.
            best, spent = objective.best.position[None], gradients.n_iterations
            tau = self._probability(query, space.series(best))[0] - 1e-4
            tau = max(tau, 0.0) if query.measure(space.series(best))[0] > 0 else 0.0
            objective, gradients = self._reach(
                self._aim(query, tau), space, prototypes, best, spent
            )
            notes = [f"A probability of {self.tau:g} was out of reach; this is the highest found."]
        if objective.is_met:
            refine(objective, gradients)
            pull_back(objective, 4 * np.sqrt(self.tolerance) / objective.query.goal.parts[0].unit)
        series = space.series(objective.best.position[None])[0]
        if objective.is_met:
            series = stretch_for_float32(objective.query, series)[0]
        meta = self._meta(query, step_weights, gradients.n_iterations)
        reason = (
            "Neither the descent nor any reference series reached it within the constraints. "
            "Loosen them (by default, values stay in the data's range), add reference series that "
            f"reach it{', or drop the autoencoder' if self._coder else ''}."
        )
        pair = np.array([query.x, series])
        return SearchResult(
            series,
            reason=reason,
            confidence=tuple(self._probability(query, pair)) if self.temperature else None,
            meta=meta | {"n_model_rows": query.budget.n_rows - rows_before},
            step_weights=step_weights,
            notes=tuple(notes) if objective.is_met else (),
        )

    def _aim(self, query: Query, tau: float) -> Query:
        return with_tau(query, self._setting.models, tau, self.temperature)

    def _probability(self, query: Query, batch: Floats) -> Floats:
        part = query.goal.parts[0]
        if not (part.is_graded and isinstance(part, ClassTarget)):
            return np.full(len(batch), np.nan)
        return part.model.probabilities(batch, self.temperature)[:, part.number]

    def _reach(
        self, query: Query, space: Space, prototypes: Floats, start: Any = None, spent: int = 0
    ) -> tuple[Objective, Gradients]:
        objective = Objective(query, space, self._probe_width is not None)
        nearest = space.toward(prototypes)
        basis = nearest
        if self._coder is None and query.x.shape == self._fixed_weights.shape:
            known = self._basis.directions(query.goal.reference)
            basis = np.concatenate([known[:2], nearest[:1], known[2:]])
        gradients = Gradients(
            objective, basis, self.gradient_subsample, self._probe_width, self.max_iter
        )
        gradients.n_iterations = spent
        if start is not None:
            objective.offer(start)
        if not objective.is_met:
            reach_goal(objective, gradients, nearest, basis[:2], self.learning_rate)
        return objective, gradients

    @cached_property
    def _basis(self) -> ProbeBasis:
        return ProbeBasis(self._setting.reference.series, self._setting.model.rows, self._units)

    def _space(self, query: Query, step_weights: Floats) -> Space:
        share = self.pred_margin_weight
        penalty = PENALTY_SCALE * (1 - share) / share * step_weights
        if penalty.any():
            # Where some points are cheaper than others, the change goes to those first.
            penalty *= min((penalty.max() / penalty.mean()) ** 4, MAX_CONTRAST)
        if self._coder is None:
            return PointSpace(query, self._units, penalty)
        return LatentSpace(query, self._units, penalty, self._coder)

    def _nearest_prototypes(self, query: Query) -> Floats:
        if len(query.prototypes) <= 1:
            return query.prototypes
        weight = (query.constraints.editable / self._units**2).ravel()
        distances = call_in_chunks(
            lambda part: ((part - query.x) ** 2).reshape(len(part), -1) @ weight, query.prototypes
        )
        return query.prototypes[np.argsort(distances, kind="stable")[:N_NEAREST]]

    def _weights_for_all(self, weight_type: str | ArrayLike) -> Floats:
        reference, model = self._setting.reference, self._setting.model
        if self.weight_type == "array":
            given = reference.axes.broadcast(weight_type, "weight_type", 1.0)
            if not ((given >= 0) & (given < np.inf)).all():
                raise ValueError("weight_type must hold finite weights, none of them negative.")
            return np.array(given)
        if self.weight_type == "global":
            rng = np.random.default_rng(self._setting.seed)
            importance = weights.global_importance(reference.series, model.probabilities, rng)
            return weights.free_top_quarter(*importance)
        return np.full(reference.axes.grid, float(self.weight_type != "unconstrained"))

    def _step_weights(self, query: Query, prototypes: Floats) -> Floats:
        if self.weight_type != "local":
            return self._fixed_weights
        edges = [segment_edges(row, self.n_segments, self.segment_window) for row in query.x]
        segment_of = number_segments(edges)
        importance = weights.local_importance(
            segment_of, query.x, prototypes, query.goal.robustness, self.n_perturbations, query.rng
        )
        # A segment that holds x where it is lowers the measure.
        sign = -1 if self.free_segments == "most_important" else 1
        return weights.free_top_quarter(segment_of, sign * importance)

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        return self._meta(query, self._fixed_weights, 0) | {"n_model_rows": 1}

    def _meta(self, query: Query, step_weights: Floats, n_iterations: int) -> dict[str, Any]:
        return {
            "weight_type": self.weight_type,
            "class_of_interest": query.target,
            "pred_margin_weight": self.pred_margin_weight,
            "learning_rate": self.learning_rate,
            "step_weights": query.axes.from_grid(step_weights),
            "n_iterations": n_iterations,
        }

    def _finished(self, request: Request, result: Explanation) -> Explanation:
        """Add the keys that rest on the model's own check of the answer."""
        if "step_weights" in result.meta:
            probability, share = result.confidence, self.pred_margin_weight
            # Labels alone show only that the probability is past one half.
            known = 0.5 * result.valid if np.isnan(probability) else probability
            size = result.axes.to_grid(result.meta["step_weights"]) * np.abs(result.change)
            meta = {
                "converged": bool(result.valid and known >= self.tau - 1e-12),
                "final_target_prob": probability,
                "final_loss": float(share * (self.tau - known) ** 2 + (1 - share) * size.mean()),
                "validity": result.valid,
                "model_cf_prediction": result.label,
            }
            result = replace(result, meta=result.meta | meta)
        return super()._finished(request, result)
