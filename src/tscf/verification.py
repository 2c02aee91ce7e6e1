"""Turn what a search returned into an `Explanation`, going by the model's word alone."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.layout import Series
from tscf.explanation import Explanation, NoCounterfactualWarning
from tscf.query import Query, SearchResult, Status


@dataclass(frozen=True)
class Judge:
    """Checks the searches of one explainer."""

    method: str
    reference: Floats
    probabilities: Callable[[Floats], Floats]

    def check(
        self, queries: list[Query], found: list[SearchResult], recheck_originals: bool = False
    ) -> list[Explanation]:
        """Have the model predict all the attempts in one call, and the originals if asked."""
        count, classifier = len(queries), queries[0].classifier
        attempts = [
            query.x if record.counterfactual is None else record.counterfactual
            for query, record in zip(queries, found)
        ]
        both = np.array(attempts + [query.x for query in queries])
        labels = classifier.labels(both if recheck_originals else both[:count])
        labels += [] if recheck_originals else [query.label for query in queries]
        if any(record.confidence is None for record in found):
            probabilities = self.probabilities(both)
        results = []
        for row, (query, record) in enumerate(zip(queries, found)):
            confidence = record.confidence or probabilities[[count + row, row], query.target_number]
            pair = labels[count + row], labels[row]
            results.append(self._record(query, record, attempts[row], pair, confidence))
        return results

    def failed(self, series: Series, target: Any, error: Exception) -> Explanation:
        """Return the record of a series on which the model or the search raised."""
        x, axes = series
        happened = f"{type(error).__name__}: {error}"
        return Explanation(
            counterfactual=axes.from_grid(x),
            label=None,
            original=axes.from_grid(x),
            original_label=None,
            target=target,
            valid=False,
            status="not_found",
            meta={"method": self.method, "error": happened, "reason": happened},
            original_confidence=np.nan,
            confidence=np.nan,
            seconds=np.nan,
            axes=axes,
            editable=np.ones(x.shape, dtype=bool),
        )

    def _record(
        self,
        query: Query,
        found: SearchResult,
        attempt: Floats,
        labels: tuple[Any, Any],
        confidence: Any,
    ) -> Explanation:
        allowed = bool(query.constraints.allows(attempt))
        valid = bool(labels[1] == query.target) and allowed
        meta = {"method": self.method, **found.meta}
        status: Status
        if valid:
            status = "optimal" if found.status == "optimal" else "found"
        else:
            status = "infeasible" if found.status == "infeasible" else "not_found"
            meta["reason"] = found.reason or _default_reason(found, allowed)
        return Explanation(
            counterfactual=query.axes.from_grid(attempt),
            label=labels[1],
            original=query.axes.from_grid(query.x),
            original_label=labels[0],
            target=query.target,
            valid=valid,
            status=status,
            meta=meta,
            original_confidence=float(confidence[0]),
            confidence=float(confidence[1]),
            seconds=0.0,
            axes=query.axes,
            editable=query.constraints.editable,
            prototype_series=self.reference[np.array(meta.get("prototypes", ()), int)],
        )


def warn_if_failed(result: Explanation) -> None:
    """Warn the caller of `explain` that there is no counterfactual, and why."""
    if not result.valid:
        message = f"No counterfactual in class {result.target!r}. {result.meta['reason']}"
        warnings.warn(message, NoCounterfactualWarning, stacklevel=3)


def warn_of_failures(results: list[Explanation]) -> None:
    """Give the caller of `explain_batch` one warning for all rows that failed."""
    rows = [row for row, result in enumerate(results) if not result.valid]
    if rows:
        reasons = Counter(results[row].meta["reason"] for row in rows).most_common(3)
        message = (
            f"{len(rows)} of {len(results)} series have no counterfactual (rows "
            f"{', '.join(map(str, rows[:10]))}{', ...' if len(rows) > 10 else ''}). "
            + " ".join(f"{count} of them: {reason}" for reason, count in reasons)
        )
        warnings.warn(message, NoCounterfactualWarning, stacklevel=3)


def _default_reason(found: SearchResult, allowed: bool) -> str:
    if found.counterfactual is None:
        return "The search returned nothing. Loosen the constraints or add reference series."
    if not allowed:
        return "The search's answer breaks the constraints; see query.constraints.clip."
    return "The model does not predict the target for the search's answer; see query.is_valid."
