"""The `Glacier` explainer."""

from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from tscf.base import CommonOptions
from tscf.contract.context import Request, no_prototypes
from tscf.data.arrays import Floats
from tscf.data.gaps import to_length
from tscf.explainers.anytime import AnytimeExplainer, stretch_for_float32
from tscf.explainers.glacier import weights
from tscf.explainers.glacier.autoencoder import Autoencoder
from tscf.explainers.glacier.probe_basis import ProbeBasis, probe_width
from tscf.explainers.glacier.search import SMALL_BUDGET, Options, Search
from tscf.explainers.glacier.segments import number_segments, segment_edges
from tscf.explainers.glacier.spaces import LatentSpace, PointSpace, Space, shared_units
from tscf.explainers.glacier.tau import probability, with_tau
from tscf.explanation import Explanation
from tscf.models.batching import call_in_chunks
from tscf.models.evaluator import Evaluator
from tscf.models.targets import ClassTarget
from tscf.query import Query, SearchResult
from tscf.utils.options import check_choice, check_count, check_limit, check_number
from tscf.utils.records import amended

WEIGHT_TYPES = ("uniform", "local", "global", "unconstrained")
# With the default pred_margin_weight, a point of weight one must have a typical gradient to move.
PENALTY_SCALE = 3.0
# How much dearer the weighted points get beside free ones. More keeps the change in the free ones.
MAX_CONTRAST = 8.0
# Prototypes to follow. More give closer answers, which cost rows and look less like any one.
N_NEAREST = 12
# For local weights. More rank the segments more surely, and cost rows.
SAMPLES_PER_SEGMENT = 4


class Glacier(AnytimeExplainer):
    """Guided gradient search, for any model.

    From `x`, with ``w = pred_margin_weight``, Adam minimises::

        w * (tau - P(target))**2 + (1 - w) * mean(step_weights * |counterfactual - x|)

    By default the goal is a `robustness` in place of `tau`, and the change is kept to a few
    stretches that are shaped like the data. ``Glacier(tau=0.5, stretch_penalty=0)`` solves the
    paper's problem: the closest change that flips this very model.

    Parameters
    ----------
    model, data
        See `Counterfactual`.
    robustness : float
        How far past the boundary the answer must lie: 0 is on it, and 1 is as clear as the median
        reference series of the target class. Out of reach, the firmest answer comes back.
    tau : float in [0, 1), optional
        The probability that the target must reach, in place of `robustness`. If that is out of
        reach, the most probable answer comes back, and ``meta["converged"]`` is False.
    stretch_penalty : float
        The share of the distance that one more stretch of change must save. With 0, any points may
        move in any way.
    time_limit, max_model_rows : float and int, or None
        The seconds, and the series put to the model, after which the best answer so far comes back.
    pred_margin_weight : float in (0, 1]
        ``w``. Lower values change fewer points, by more.
    learning_rate : float
        The base length of a step, in standard deviations; channels of like spread share one. Steps
        stretch up to 128 times this at first, and four times further with each iteration.
    max_iter : int
        The most gradients taken in one search.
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
        in its code, and applies the decoded difference to `x`. `stretch_penalty` does not apply.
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
        robustness: float = 0.5,
        tau: float | None = None,
        stretch_penalty: float = 0.07,
        time_limit: float | None = 30.0,
        max_model_rows: int | None = None,
        pred_margin_weight: float = 0.75,
        learning_rate: float = 0.01,
        max_iter: int = 300,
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
        self.tau = None if tau is None else check_number("tau", tau, high=1)
        self.stretch_penalty = check_number("stretch_penalty", stretch_penalty)
        self.robustness = check_number("robustness", robustness)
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
        super().__init__(
            model,
            data,
            robustness=robustness if tau is None else 0.0,
            time_limit=time_limit,
            max_model_rows=max_model_rows,
            **options,
        )
        seen, reference = self._context.model, self._context.reference
        self._units = shared_units(reference.scale)
        self._coder = (
            None if autoencoder is None else Autoencoder(autoencoder, reference, seen.probes)
        )
        widths = [probe_width(each, self._units) for each in self._context.models]
        width = None if None in widths else max(filter(None, widths))
        self._options = Options(self.learning_rate, self.max_iter, self.gradient_subsample, width)
        self._fixed_weights = self._weights_for_all(weight_type)

    def search(self, query: Query) -> SearchResult:
        """Reach the goal, or come as near as may be, and then lower the cost."""
        prototypes = self._nearest_prototypes(query)
        step_weights = self._step_weights(query, prototypes)
        aim, space = self._aim(query, self.tau), self._space(query, step_weights)
        search = Search(aim, space, self._options, prototypes, partial(self._directions, aim))
        # A given temperature takes two more rows, for the confidence.
        with query.budget.keeping_back(2 * (self.temperature is not None)):
            search.reach_goal()
            notes = () if search.objective.is_met else self._lower_goal(query, search)
            series = search.best_series()
            if search.objective.is_met:
                # A probability rises by at most a quarter of its log-odds.
                search.improve(4 * np.sqrt(self.tolerance) / aim.output_target.parts[0].unit)
                series = stretch_for_float32(search.objective.query, search.best_series())[0]
        if self.tau and self.tau > 0.5 and not query.output_target.is_graded:
            notes = (
                f"The model gives labels only, so a probability of {self.tau:g} is not shown.",
            )
        confidence = None
        if self.temperature is not None:
            before, after = probability(query, np.array([query.x, series]), self.temperature)
            confidence = before, after
        meta = self._meta(query, step_weights, search.n_iterations)
        reason = self._reason(query)
        return SearchResult(
            series, "found", meta, reason, confidence, step_weights=step_weights, notes=notes
        )

    def _search(self, query: Query) -> SearchResult:
        before, found = query.budget.n_rows, super()._search(query)
        return amended(found, meta=found.meta | {"n_model_rows": query.budget.n_rows - before})

    def _reason(self, query: Query) -> str:
        """Return what to say if the answer turns out not to be valid."""
        advice = "Loosen the constraints; by default, values stay in the data's range."
        if not len(query.prototypes):
            advice = f"{no_prototypes(query)} {advice}"
        if query.budget.affordable < SMALL_BUDGET:
            advice += " Little of time_limit or max_model_rows was left, so raise them."
        if self._coder is not None:
            advice += " The autoencoder narrows the search too."
        return f"Neither the descent nor any restart reached the target. {advice}"

    def _aim(self, query: Query, tau: float | None) -> Query:
        if tau is None:
            return query
        if not isinstance(query.output_target.parts[0], ClassTarget):
            raise ValueError("tau is a class's probability. Leave it out with an output_range.")
        return with_tau(query, self._context.models, tau, self.temperature)

    def _lower_goal(self, query: Query, search: Search) -> tuple[str, ...]:
        """Ask for no more than has been reached, if that is valid. Return a note for the words."""
        best = search.objective.best
        if best.measure > 0 and best.measure > search.objective.at_x:
            search.objective.accept(best)
        elif self.tau and query.output_target.is_graded and search.objective.affordable > 2:
            reached = probability(query, best.series[None], self.temperature)[0] - 1e-4
            is_valid = query.measure(best.series)[0] > 0
            search.retarget(self._aim(query, max(reached, 0.0) * is_valid))
            if search.objective.is_met:
                return (f"A probability of {self.tau:g} is out of reach: none higher was found.",)
        return ()

    def _directions(self, query: Query) -> Floats:
        part, *others = query.output_target.parts
        measures = query.output_target.reference
        if isinstance(part, ClassTarget) and part.is_graded and not others:
            measures = part.reference_against(query.output)
        directions = self._basis.directions(measures)
        return self._on_steps(directions, query).reshape(len(directions), -1)

    def _on_steps(self, values: Floats, query: Query) -> Floats:
        """Return rows of values for the reference series' steps, resampled to those of x."""
        return to_length(values.reshape(-1, *self._fixed_weights.shape), query.x.shape[1])

    @cached_property
    def _basis(self) -> ProbeBasis:
        return ProbeBasis(self._context.reference.series, self._context.model.rows, self._units)

    def _space(self, query: Query, step_weights: Floats) -> Space:
        share = self.pred_margin_weight
        penalty = PENALTY_SCALE * (1 - share) / share * step_weights
        if penalty.any():
            # Where some points are cheaper than others, the change goes to those first.
            penalty *= min((penalty.max() / penalty.mean()) ** 4, MAX_CONTRAST)
        if self._coder is None:
            return PointSpace(query, self._units, penalty, self.stretch_penalty)
        return LatentSpace(query, self._units, penalty, self._coder)

    def _nearest_prototypes(self, query: Query) -> Floats:
        if len(query.prototypes) <= 1:
            return query.prototypes
        weight = (query.constraints.editable / self._units**2).ravel()
        distances = call_in_chunks(
            lambda part: ((part - query.x) ** 2).reshape(len(part), -1) @ weight, query.prototypes
        )
        # The nearest that are firm enough come first, and then the firmest.
        order = np.lexsort((distances, -np.minimum(query.prototype_robustness, query.required)))
        return query.prototypes[order[:N_NEAREST]]

    def _weights_for_all(self, weight_type: str | ArrayLike) -> Floats:
        reference, model = self._context.reference, self._context.model
        if self.weight_type == "array":
            given = reference.axes.broadcast(weight_type, "weight_type", 1.0)
            if not ((given >= 0) & (given < np.inf)).all():
                raise ValueError("weight_type must hold finite weights, none of them negative.")
            return np.array(given)
        if self.weight_type == "global":
            rng = np.random.default_rng(self._context.seed)
            importance = weights.global_importance(
                reference.series[model.rows], Evaluator(model).probabilities, rng
            )
            return weights.free_top_quarter(*importance)
        return np.full(reference.axes.grid, float(self.weight_type != "unconstrained"))

    def _step_weights(self, query: Query, prototypes: Floats) -> Floats:
        if self.weight_type != "local":
            return self._on_steps(self._fixed_weights, query)[0]
        edges = [segment_edges(row, self.n_segments, self.segment_window) for row in query.x]
        segment_of = number_segments(edges)
        # Several channels have more segments to tell apart. The search keeps most of the budget.
        wanted = max(
            self.n_perturbations, SAMPLES_PER_SEGMENT * (segment_of.max() + 1) * (len(edges) > 1)
        )
        count = min(wanted, query.budget.affordable // (4 * len(query.output_target.parts)))
        if count < 2:
            return np.ones(query.x.shape)
        importance = weights.local_importance(
            segment_of, query.x, prototypes, query.output_target.robustness, count, query.rng
        )
        # A segment that holds x where it is lowers the measure.
        sign = -1 if self.free_segments == "most_important" else 1
        return weights.free_top_quarter(segment_of, sign * importance)

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        return self._meta(query, self._on_steps(self._fixed_weights, query)[0], 0) | {
            "n_model_rows": 1
        }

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
            if self.tau is None:
                shortfall = (result.required_robustness - result.robustness) * (
                    not result.is_robust
                )
            else:  # Labels alone show only that the probability is past one half.
                shortfall = self.tau - np.nan_to_num(result.confidence, nan=0.5 * result.valid)
            share, miss = self.pred_margin_weight, shortfall if self.tau else max(shortfall, 0.0)
            size = result.axes.to_grid(result.meta["step_weights"]) * np.abs(result.change)
            meta = {
                "converged": bool(result.valid and shortfall <= 1e-12),
                "final_target_prob": result.confidence,
                "final_loss": float(share * miss * miss + (1 - share) * size.mean()),
                "validity": result.valid,
                "model_cf_prediction": result.label,
            }
            result = amended(result, meta=result.meta | meta)
        return super()._finished(request, result)
