"""Decide whether the models accept a mix, calling them only where their copies cannot tell."""

import numpy as np

from tscf.data.arrays import Bools, Floats, as_float32
from tscf.explainers.prototype.build_problem import build_grid, build_requirements
from tscf.explainers.prototype.problem import Mix, Problem
from tscf.query import Query


class Verifier:
    """The last word on the flat series of one query. Each is rounded to the grid first."""

    def __init__(self, query: Query, margin: float) -> None:
        model = query.output_target.parts[0].evaluator
        # A copy that `predict` has contradicted is put aside too, but then the model is asked.
        if model.compiled is None and not model.follows_predict:
            raise model.refusal
        self.requirements, self.grid = build_requirements(query, margin), build_grid(query)
        self._query, self._read = (
            query,
            [part for part in query.output_target.parts if part.evaluator.compiled],
        )
        self._asked: dict[bytes, bool] = {}  # By margins, so that a cell costs one model call.

    def accepts(self, series: Floats, in_float32: bool = False) -> bool:
        """Tell whether the models that can be read accept a series; if asked, in float32 too."""
        series = self.grid.round(series)
        judged = [requirement.sign(series) for requirement in self.requirements]
        signs, margins = [sign for sign, _ in judged], [values for _, values in judged]
        if -1 in signs:
            return False
        if 0 in signs:
            key, batch = np.concatenate(margins).tobytes(), series.reshape(1, *self._query.x.shape)
            if key not in self._asked:
                self._asked[key] = all(p.accepts(p.evaluator.output(batch))[0] for p in self._read)
            if not self._asked[key]:
                return False
        return not in_float32 or all(
            requirement.holds_in_float32(series, values)
            for requirement, values in zip(self.requirements, margins)
        )

    def confirms(self, problem: Problem, mix: Mix) -> bool:
        """Tell whether an accepted mix also suits the other models, and avoids the pad value."""
        query = self._query
        if len(self._read) < len(query.output_target.parts):
            return bool(self.ask_all(problem.series(mix)[None])[0])
        if query.constraints.is_box:
            return True
        answer = problem.by_channel(self.grid.round(problem.series(mix)))
        return bool(query.constraints.allows(answer))

    def ask_all(self, batch: Floats) -> Bools:
        """Tell for each series whether it is allowed, and every model accepts it in float32 too."""
        query, answers = self._query, self.grid.round(batch)
        valid = query.is_valid(answers)
        if valid.any():
            valid[valid] = query.output_target.is_met(
                as_float32(answers[valid]).reshape(-1, *query.x.shape)
            )
        valid[valid] = [self.accepts(series, in_float32=True) for series in batch[valid]]
        return valid
