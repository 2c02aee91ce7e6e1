"""The `Glacier` explainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tscf.base import Counterfactual
from tscf.constraints import Constraints
from tscf.data.arrays import Floats
from tscf.explainers.glacier import weights
from tscf.explainers.glacier.descent import Descent
from tscf.explainers.glacier.goal import Goal, probe_width
from tscf.explainers.glacier.gradients import Autograd, Gradient, Probes, has_autograd
from tscf.explainers.glacier.probe_basis import Survey
from tscf.explainers.glacier.search import N_NEAREST, reach_goal
from tscf.explainers.glacier.segments import number_segments, segment_edges
from tscf.explainers.glacier.spaces import Autoencoder, LatentSpace, PointSpace, Space, shared_units
from tscf.models.batching import call_in_chunks
from tscf.query import Query, SearchResult
from tscf.utils.options import check_choice, check_count, check_limit, check_number

WEIGHT_TYPES = ("uniform", "local", "global", "unconstrained")
# With the default pred_margin_weight, a point of weight one must have a typical gradient to move.
PENALTY_SCALE = 3.0
MAX_CONTRAST = 8.0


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
    constraints, channels_last, random_state, channel_names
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
        constraints: Constraints | None = None,
        channels_last: bool = False,
        random_state: int | None = 0,
        channel_names: Sequence[Any] | None = None,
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
        super().__init__(
            model,
            data,
            constraints=constraints,
            channels_last=channels_last,
            random_state=random_state,
            channel_names=channel_names,
        )
        classifier, reference = self._classifier, self._reference
        self._units = shared_units(self._scale)
        self._coder = (
            None if autoencoder is None else Autoencoder(autoencoder, reference, classifier.probes)
        )
        self._uses_autograd = autoencoder is None and has_autograd(classifier)
        self._probe_width = probe_width(classifier, self._units)
        self._survey = Survey(
            classifier, reference.series, self._units, self._probe_width is not None
        )
        self._fixed_weights = self._weights_for_all(weight_type)

    def search(self, query: Query) -> SearchResult:
        """Descend, restart if need be, and tighten."""
        prototypes = self._nearest_prototypes(query)
        step_weights, n_weighting_rows = self._step_weights(query, prototypes)
        space = self._space(query, step_weights)
        smooth = self._probe_width is not None or self._uses_autograd
        goal = Goal(
            self._classifier, space, query.target_number, self.tau, self.temperature, smooth
        )
        nearest = space.toward(prototypes)
        descent = Descent(
            goal, self._gradient(goal, query, nearest), self.learning_rate, self.max_iter
        )
        origin, point = reach_goal(descent, query, nearest, self.tolerance)
        converged = point.valid and goal.tau == self.tau
        series = space.series(point.position[None])[0]
        label = query.target if point.valid else self._classifier.labels(series[None])[0]
        meta = self._meta(query, step_weights, series, label, point.probability, converged)
        meta |= {
            "n_iterations": descent.n_iterations,
            "n_model_rows": goal.n_rows + n_weighting_rows,
        }
        reason = (
            "Neither the descent nor any reference series reached it within the constraints. "
            "Loosen them (by default, values stay in the data's range), add reference series of "
            f"that class{', or drop the autoencoder' if self._coder else ''}."
        )
        return SearchResult(series, "found", meta, reason, (origin.probability, point.probability))

    def _space(self, query: Query, step_weights: Floats) -> Space:
        share = self.pred_margin_weight
        penalty = PENALTY_SCALE * (1 - share) / share * step_weights
        if penalty.any():
            # Where some points are cheaper than others, the change goes to those first.
            penalty *= min((penalty.max() / penalty.mean()) ** 4, MAX_CONTRAST)
        if self._coder is None:
            return PointSpace(query, self._units, penalty)
        return LatentSpace(query, self._units, penalty, self._coder)

    def _gradient(self, goal: Goal, query: Query, nearest: Floats) -> Gradient:
        if self._uses_autograd:
            return Autograd(goal, self._units)
        known, classes = nearest[:0], self._classifier.classes
        if self._coder is None and query.label in classes:
            known = self._survey.directions(query.target_number, classes.index(query.label))
        return Probes(goal, known, nearest, self.gradient_subsample, self._probe_width, query.rng)

    def _nearest_prototypes(self, query: Query) -> Floats:
        if len(query.prototypes) <= 1:
            return query.prototypes
        weight = (query.constraints.editable / self._units**2).ravel()
        distances = call_in_chunks(
            lambda part: ((part - query.x) ** 2).reshape(len(part), -1) @ weight, query.prototypes
        )
        return query.prototypes[np.argsort(distances, kind="stable")[:N_NEAREST]]

    def _weights_for_all(self, weight_type: str | ArrayLike) -> Floats:
        reference, axes = self._reference.series, self._reference.axes
        if self.weight_type == "array":
            given = axes.broadcast(weight_type, "weight_type", 1.0)
            if not (given >= 0).all():
                raise ValueError(f"weight_type must hold no negative weight; got {given.min()}.")
            return np.array(given)
        if self.weight_type == "global":
            rng, classes = np.random.default_rng(self._seed), self._classifier.reference_classes
            importance = weights.global_importance(reference, classes, self._probabilities, rng)
            return weights.free_top_quarter(*importance)
        return np.full(axes.grid, float(self.weight_type != "unconstrained"))

    def _step_weights(self, query: Query, prototypes: Floats) -> tuple[Floats, int]:
        """Return the weights for this series, and the model rows that they took."""
        if self.weight_type != "local" or query.label not in self._classifier.classes:
            return self._fixed_weights, 0
        own, sizes = self._classifier.classes.index(query.label), []

        def score(batch: Floats) -> Floats:
            sizes.append(len(batch))
            return self._probabilities(batch)[:, own]

        edges = [segment_edges(row, self.n_segments, self.segment_window) for row in query.x]
        segment_of = number_segments(edges)
        importance = weights.local_importance(
            segment_of, query.x, prototypes, score, self.n_perturbations, query.rng
        )
        sign = 1 if self.free_segments == "most_important" else -1
        return weights.free_top_quarter(segment_of, sign * importance), sum(sizes)

    def _probabilities(self, batch: Floats) -> Floats:
        return self._classifier.probabilities(self._classifier.scores(batch), self.temperature)

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        probability = self._probabilities(query.x[None])[0, query.target_number]
        converged = query.label == query.target and probability >= self.tau
        meta = self._meta(query, self._fixed_weights, query.x, query.label, probability, converged)
        return meta | {"n_iterations": 0, "n_model_rows": 1}

    def _meta(
        self,
        query: Query,
        step_weights: Floats,
        series: Floats,
        label: Any,
        probability: float,
        converged: bool,
    ) -> dict[str, Any]:
        share = self.pred_margin_weight
        proximity = (step_weights * np.abs(series - query.x)).mean()
        return {
            "weight_type": self.weight_type,
            "class_of_interest": query.target,
            "pred_margin_weight": share,
            "learning_rate": self.learning_rate,
            "converged": bool(converged),
            "final_target_prob": float(probability),
            "final_loss": float(share * (self.tau - probability) ** 2 + (1 - share) * proximity),
            "validity": bool(label == query.target),
            "model_cf_prediction": label,
            "step_weights": query.axes.from_grid(step_weights),
        }
