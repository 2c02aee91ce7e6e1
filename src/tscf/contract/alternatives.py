"""Steer any search to different answers, by taking away what its earlier answers used."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import Bools, Floats, read_only
from tscf.explanation import Explanation
from tscf.query import Query
from tscf.utils.deadline import Deadline

# Two changes are really different when they are this far apart, relative to the larger one.
# More gives fewer answers, which differ more.
MIN_DIFFERENCE = 0.25
# More searches find more alternatives, and leave each less of the time limit.
ATTEMPTS_PER_ANSWER = 4
# A stretch is frozen where it changed by at least this share of the largest change. Less makes
# the next answer differ more, and leaves it less room.
CORE_SHARE = 0.7


def find_alternatives(
    query: Query, k: int, answer: Callable[[Query], Explanation], seconds: float
) -> tuple[Explanation, list[Explanation]]:
    """Return the plain answer, and up to `k` valid and different answers, best first.

    `answer` runs one search and checks it against the user's constraints. All searches share
    the `seconds`. Whether two changes differ is judged in units of each channel's spread.
    """
    scale = query.scale
    n_attempts = ATTEMPTS_PER_ANSWER * (k - 1)
    first = latest = answer(replace(query, time_share=0.5 if n_attempts else 1.0))
    if not first.valid:
        return first, []

    def is_good(result: Explanation) -> bool:
        return result.valid and (result.is_robust or not first.is_robust)

    # The first search may have had to compile, which is not held against the others.
    found, weaker, deadline = [first], [], Deadline(seconds - min(first.seconds, 0.75 * seconds))
    unused = np.ones(len(query.prototypes), dtype=bool)
    frozen = np.zeros(query.x.shape, dtype=bool)
    avoid: tuple[dict[str, Any], ...] = ()
    for _ in range(n_attempts if first.change.any() else 0):
        # Freezing points cannot steer an edit of the whole series, so that edit is ruled out.
        lead = latest.edits[0] if latest.valid and latest.edits else None
        is_named = lead is not None and not (latest.pieces and lead["kind"] == "stretch")
        if latest.valid and not is_named:
            unused &= ~_prototypes_behind(latest, query, unused)
        if is_named:
            avoid += latest.edits[:1]
        elif is_good(latest):
            if latest.pieces or not latest.donors:
                frozen |= _core(latest.change / scale)
        elif frozen.any() and first.donors and unused.any():
            frozen[:] = False  # The model needs these points, so other series must fill them.
        elif frozen.any():
            # Too much is frozen by now: start again from part of one earlier answer.
            earlier = found[query.rng.integers(len(found))].change
            frozen = _core(earlier / scale * query.rng.random(earlier.shape))
        else:
            break
        if len(found) == k or (len(unused) and not unused.any() and not frozen.any()):
            break
        if (left := deadline.remaining / seconds if seconds < np.inf else 1.0) <= 0:
            break
        kept = unused if unused.any() else ~unused
        latest = answer(
            replace(
                query,
                prototypes=read_only(query.prototypes[kept]),
                prototype_rows=query.prototype_rows[kept],
                prototype_robustness=query.prototype_robustness[kept],
                donors=read_only(query.donors[kept]),
                whole=query,
                avoid=avoid,
                constraints=query.constraints.freeze(query.x, frozen),
                time_share=left / (1 + k - len(found)),
            )
        )
        if is_good(latest) and all(_differ(latest, other, scale) for other in found):
            found.append(latest)
        elif latest.valid and not is_good(latest):
            weaker.append(latest)
    for result in sorted(weaker, key=lambda result: -result.robustness):
        if len(found) < k and all(_differ(result, other, scale) for other in found):
            found.append(result)
    return first, _ranked(found)


def _ranked(found: list[Explanation]) -> list[Explanation]:
    """Sort the answers, and keep only those claims that hold for the whole question."""
    first, bound = found[0], found[0].lower_bound
    if bound is not None:
        bound = min(bound, *(_cost(result)[1] for result in found))
    ranked = sorted(found, key=_cost)
    for place, result in enumerate(ranked):
        is_proved = result is first and place == 0 and bound == first.lower_bound
        shown = {"lower_bound": bound} if "lower_bound" in result.meta else {}
        status = result.status if is_proved else "found"
        findings = result.findings._replace(lower_bound=bound)
        ranked[place] = replace(result, status=status, findings=findings, meta=result.meta | shown)
    return ranked


def _prototypes_behind(result: Explanation, query: Query, unused: Bools) -> Bools:
    if result.donors:
        return np.isin(query.prototype_rows, [donor.row for donor in result.donors])
    behind = np.zeros_like(unused)
    if unused.any():
        directions = (query.prototypes - query.x).reshape(len(unused), -1)
        lengths = np.maximum(np.linalg.norm(directions, axis=1), np.finfo(float).tiny)
        behind[np.where(unused, directions @ result.change.ravel() / lengths, -np.inf).argmax()] = 1
    return behind


def _core(change: Floats) -> Bools:
    """Mark the channel that changed most or, with only one or two channels, the largest change."""
    size = np.abs(change)
    core = np.zeros(size.shape, dtype=bool)
    if len(size) > 2:
        core[(size**2).sum(axis=1).argmax()] = True
        return core
    return size >= CORE_SHARE * size.max()


def _differ(one: Explanation, other: Explanation, scale: Floats) -> bool:
    first, second = one.change / scale, other.change / scale
    larger = max(np.linalg.norm(first), np.linalg.norm(second))
    return bool(np.linalg.norm(first - second) >= MIN_DIFFERENCE * larger)


def _cost(result: Explanation) -> tuple[float, float]:
    """Rank by cost. Those that are less robust than was asked come last, the most robust first."""
    cost = np.linalg.norm(result.change) if result.objective is None else result.objective
    return 0.0 if result.is_robust else result.required_robustness - result.robustness, float(cost)
