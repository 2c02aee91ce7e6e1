"""Make a heuristic search consistent: asking for more robustness never gives less.

A request r is *granted* ``min(r, robustness reached)``. A heuristic may meet one request by luck
and then miss a higher one by far. So what can be granted is decided only at fixed levels:

    reach(L) = the firmest of search(L) and the searches at the lower levels that could beat it
    granted(r) = min(r, reach(L)),  for the least level L >= r

Above 1 the level doubles, from 1 up, until a search falls short.

Each search is seeded alike, so it is the same whichever request it serves, and `granted` never
falls as r rises. That takes one search for a request that is a level and is met, or that an allowed
prototype meets. It holds unless the time or the rows run out.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tscf.query import Query, SearchResult
from tscf.targets import BARELY, ROUNDING

# Labels do not show how near a miss came, so they need finer levels. Each may cost a search.
LABEL_LEVELS = (0.1, 0.25, 0.5, 0.75)
# With fewer rows than this left, another search would be cut short.
MIN_ROWS = 40
# A budget of fewer rows goes on the request itself, and not on a higher level.
AMPLE_ROWS = 3000


class Attempt(NamedTuple):
    """A search's answer, and the robustness that it reached."""

    found: SearchResult
    reached: float


Search = Callable[[Query], SearchResult]


def attempt(search: Search, query: Query) -> Attempt:
    """Search, and measure the answer."""
    with query.budget.keeping_back(query.measure_rows):
        found = search(query)
    if found.counterfactual is None:
        return Attempt(found, -np.inf)
    reached = float(query.measure(found.counterfactual)[0])
    # The median prototype is at exactly 1, which a batch of another size may round down.
    if reached >= query.required * (1 - ROUNDING):
        reached = max(reached, query.required)
    return Attempt(replace(found, robustness=reached if reached > BARELY else None), reached)


def consistent(
    search: Search, query: Query, default: float, seed: int, tries_prototypes: bool
) -> Attempt:
    """Return the answer to a query that agrees with those to all other levels of robustness.

    `default` is a level too, so that it takes one search. `tries_prototypes` says that the search
    never does worse than the firmest prototype, where that is allowed.
    """
    asked, is_graded = query.required, query.goal.is_graded
    levels = np.unique([0.0, default, 1.0, *(() if is_graded else LABEL_LEVELS)]).tolist()
    # The least level that covers the request, or else 1.
    level = min((each for each in levels if each >= asked), default=1.0)
    lower = [each for each in reversed(levels) if each < level]
    is_short = query.budget.affordable < AMPLE_ROWS and (is_graded or asked < level)
    if is_short or (tries_prototypes and _prototype_meets(query)):
        level = asked

    def at(level: float) -> Attempt:
        return attempt(search, replace(query, required=level, rng=np.random.default_rng(seed)))

    def has_rows() -> bool:
        return query.budget.affordable >= MIN_ROWS

    best = at(level)
    while level <= best.reached < asked and has_rows():
        level = 2.0 ** math.floor(math.log2(best.reached) + 1)
        best = max(best, at(level), key=_reached)
    for each in lower:
        if best.reached < max(each, BARELY) and has_rows():
            best = max(best, at(each), key=_reached)
    if level > asked and best.reached >= asked and has_rows():
        closer = at(asked)
        return closer if closer.reached >= asked else best
    return best


def _reached(found: Attempt) -> float:
    return found.reached


def _prototype_meets(query: Query) -> bool:
    """Tell whether the firmest prototype, just as it is, is an answer."""
    if not (len(query.prototypes) and query.goal.is_graded):
        return False
    firmest = query.prototype_robustness.argmax()
    return bool(
        query.prototype_robustness[firmest] >= query.required
        and np.array_equal(query.donors[firmest], query.prototypes[firmest])
        and query.constraints.allows(query.prototypes[firmest])
    )
