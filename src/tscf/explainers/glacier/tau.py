"""The paper's goal: the target class is predicted, with a probability of at least `tau`."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from tscf.data.arrays import Floats
from tscf.models.evaluator import Evaluator
from tscf.models.model import Model
from tscf.models.targets import ROUNDING, ClassTarget, ModelTarget, all_of
from tscf.query import Query


class ProbabilityTarget(ClassTarget):
    """A class whose margin also has to clear `tau`. It is in log-odds, or else in votes."""

    def __init__(self, plain: ClassTarget, tau: float, temperature: float | None) -> None:
        vars(self).update(vars(plain), unit=1.0, parts=(self,))
        self._tau, self._temperature = tau, temperature

    def margin_of(self, scores: Floats) -> Floats:
        margin, source = super().margin_of(scores), self.evaluator.source
        assert source is not None
        if self.evaluator.saturates:
            scores = np.log(np.maximum(scores, 1e-300))
        elif source.is_probability:  # Votes can equal tau, and that is enough.
            above = 2 * (scores[:, self.number] - self._tau)
            return np.minimum(margin, np.where(above < -1e-12, above, above + 2 * ROUNDING))
        else:
            divisor = self._temperature or source.temperature
            margin, scores = margin / divisor, scores / divisor
        odds = scores[:, self.number] - np.logaddexp.reduce(scores[:, self._others], axis=1)
        return np.minimum(margin, odds - logit(self._tau))


def with_tau(
    query: Query, models: tuple[Model, ...], tau: float, temperature: float | None
) -> Query:
    """Return the query with `tau` asked of each model that has class scores."""

    def aim(part: ModelTarget, model: Model) -> ModelTarget:
        view = part.evaluator
        if view.source is None or not isinstance(part, ClassTarget):
            return part
        if view.compiled is not None and not view.compiled.is_probability:
            if len(model.classes) == 2 and tau <= 0.5 and not view.source.boundary:
                return part  # The label implies it.
            part = ClassTarget(
                Evaluator(model, query.sample, query.budget, use_compiled=False), part.label
            )
        return ProbabilityTarget(part, tau, temperature)

    parts = list(map(aim, query.output_target.parts, models))
    return replace(query, output_target=all_of(parts))


def probability(query: Query, batch: Floats, temperature: float | None) -> Floats:
    """Return the target's probability for each series; NaN from labels alone, or for a range."""
    part = query.output_target.parts[0]
    if not (part.is_graded and isinstance(part, ClassTarget)):
        return np.full(len(batch), np.nan)
    return part.evaluator.probabilities(batch, temperature)[:, part.number]
