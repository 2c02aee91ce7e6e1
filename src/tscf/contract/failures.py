"""Warn the user's own line of code that a series has no counterfactual."""

import warnings
from collections import Counter

from tscf.explanation import Explanation, NoCounterfactualWarning
from tscf.reporting.phrases import target_text
from tscf.utils.text import printable


def warn_if_failed(result: Explanation) -> None:
    """Warn the caller of `explain` that there is no counterfactual, and why."""
    if not result.valid:
        where = "in the range:" if result.is_range else "in class"
        message = f"No counterfactual {where} {target_text(result)}. {result.reason}"
        warnings.warn(printable(message), NoCounterfactualWarning, stacklevel=3)


def warn_of_failures(results: list[Explanation]) -> None:
    """Give the caller of `explain_batch` one warning for all rows that failed."""
    rows = [row for row, result in enumerate(results) if not result.valid]
    if rows:
        reasons = Counter(results[row].reason for row in rows).most_common(3)
        message = (
            f"{len(rows)} of {len(results)} series have no counterfactual (rows "
            f"{', '.join(map(str, rows[:10]))}{', ...' if len(rows) > 10 else ''}). "
            + " ".join(f"{count} of them: {reason}" for reason, count in reasons)
        )
        warnings.warn(printable(message), NoCounterfactualWarning, stacklevel=3)
