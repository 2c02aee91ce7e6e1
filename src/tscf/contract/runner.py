"""Run an explainer's search for each question, and have the models check what it finds.

A compiled copy of the model stands in for it until the final check. Where that check disagrees, the
search runs again on the model alone.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tscf.contract import verification
from tscf.contract.alternatives import find_alternatives
from tscf.contract.context import ExplainerContext, Request, no_prototypes
from tscf.data.arrays import Floats, to_floats
from tscf.explanation import Explanation
from tscf.models.predictor import came_from_model
from tscf.query import Query, SearchResult
from tscf.utils.deadline import Allowance
from tscf.utils.records import amended

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    """Answers requests by the `search` of the explainer named `method`.

    `meta_without_search` gives that explainer's keys where a series needs or allows no change.
    """

    context: ExplainerContext
    method: str
    allowance: Allowance
    search: Callable[[Query], SearchResult]
    meta_without_search: Callable[[Query], dict[str, Any]]

    def answer(self, requests: Sequence[Request], trusted: bool = True) -> list[Explanation]:
        """Answer the requests, sharing the model calls before and after the searches."""
        started, model = time.perf_counter(), self.context.model
        originals = [request.series for request in requests]
        expected = model.expected_output(originals) if trusted else None
        outputs = model.output(originals) if expected is None else expected
        queries = self.context.queries(requests, outputs, trusted)
        found, seconds = [], []
        for query in queries:
            began = time.perf_counter()
            found.append(self._run(query))
            seconds.append(time.perf_counter() - began)
        results, real = verification.verify(
            self.context, self.method, queries, found, expected is not None
        )
        shared = (time.perf_counter() - started - sum(seconds)) / len(requests)
        for row, (query, result) in enumerate(zip(queries, results)):
            is_same = expected is None or query.output_target.parts[0].is_same(
                query.output, real[[row]]
            )
            if trusted and not (
                is_same and (result.valid or not _misled(query, found[row].counterfactual))
            ):
                log.info("The model's scores and its predict disagree; searching by predict.")
                result = self.answer([requests[row]], trusted=False)[0]
            results[row] = amended(result, seconds=result.seconds + seconds[row] + shared)
        return results

    def answer_apart(self, requests: Sequence[Request]) -> list[Explanation]:
        """Answer the requests so that an exception costs only the row that caused it."""
        try:
            return self.answer(requests)
        except Exception as error:
            if len(requests) == 1:
                log.debug("A row failed.", exc_info=True)
                return [verification.failed(self.context, self.method, requests[0], error)]
        return [self.answer_apart([request])[0] for request in requests]

    def answer_k(self, request: Request, k: int) -> tuple[Explanation, list[Explanation]]:
        """Return the plain answer, and up to `k` valid and different ones, best first."""
        query, seconds = self.context.query(request), self.allowance.seconds
        first, found = find_alternatives(query, k, self._answer_narrowed, seconds)
        attempt = np.where(query.gaps, query.x, query.axes.to_grid(first.counterfactual))
        if not first.valid and _misled(query, attempt):
            query = self.context.query(request, trusted=False)
            return find_alternatives(query, k, self._answer_narrowed, seconds)
        return first, found

    def _answer_narrowed(self, query: Query) -> Explanation:
        started, query.budget.n_rows = time.perf_counter(), 0
        found = self._run(query)
        results = verification.verify(self.context, self.method, [query.whole or query], [found])[0]
        return amended(results[0], seconds=time.perf_counter() - started)

    def _run(self, query: Query) -> SearchResult:
        first, *others = query.output_target.parts
        if first.accepts(query.output)[0] and all(part.is_met(query.x[None])[0] for part in others):
            return SearchResult(None, "optimal", self.meta_without_search(query))
        if not (query.constraints.lower < query.constraints.upper).any():
            reason = "The constraints let no point change. Loosen them."
            return SearchResult(None, "infeasible", self.meta_without_search(query), reason)
        seconds, rows = self.allowance
        query.budget.restart(
            Allowance(seconds * query.time_share, rows), verification.closing_rows(self.context)
        )
        return self.search(query)


def checked_search(search: Callable[[Query], Any], query: Query, method: str) -> SearchResult:
    """Call a subclass's `search`, and check the form of what it returns."""
    try:
        found = search(query)
    except (ValueError, IndexError) as error:
        # The plainest searches take the nearest prototype without asking if there is one.
        if len(query.prototypes) or came_from_model(error):
            raise
        return SearchResult(None, reason=f"{no_prototypes(query)} search raised: {error}")
    record = found if isinstance(found, SearchResult) else SearchResult(found)
    if record.counterfactual is None:
        return record
    name = f"What {method}.search returned"
    series = to_floats(record.counterfactual, name)
    if np.squeeze(series).shape != np.squeeze(query.x).shape:
        raise ValueError(f"{name} has shape {series.shape}; query.x has {query.x.shape}.")
    return amended(record, counterfactual=query.constraints.rounded(series.reshape(query.x.shape)))


def _misled(query: Query, attempt: Floats | None) -> bool:
    """Tell whether the scores call an attempt valid, though the model has rejected it."""
    parts = query.output_target.parts
    if attempt is None or not any(
        part.evaluator.compiled or part.evaluator.source for part in parts
    ):
        return False
    return bool(
        query.constraints.allows(attempt) and query.output_target.robustness(attempt[None])[0] > 0
    )
