"""Splice's settings, its choice of donors, and its report."""

from typing import Any, ClassVar, Unpack

import numpy as np

from tscf.base import CommonOptions
from tscf.data.arrays import Bools, Ints
from tscf.explainers.anytime import AnytimeExplainer, stretch_for_float32
from tscf.explainers.splice.pieces import PEAK, Material, Records, describe, gather
from tscf.explainers.splice.search import Search
from tscf.explainers.splice.surrogate import distances
from tscf.query import Query, SearchResult
from tscf.questions import no_prototypes
from tscf.result import Piece

# More donors offer better fits, but each is tried less often.
N_DONORS = 16


class Splice(AnytimeExplainer):
    """Blend a few stretches of a series toward stretches of real series, with no seam.

    It works with any model, from labels alone too, and holds every constraint. It proves nothing.

    Parameters
    ----------
    model, data
        As for `Counterfactual`, whose other options it takes too.
    robustness : float
        How far past the boundary the answer must lie. 0 gives the least change, which seldom
        outlasts retraining, and 1 is as clear as the median reference series of the target class.
    time_limit : float or None
        The most seconds for one series. At either limit, the best answer so far comes back.
    max_model_rows : int, optional
        The most series that the model scores for one answer.

    Notes
    -----
    ``meta["pieces"]`` has a dict for each stretch: steps `start` to `stop` of `channel` move up to
    `weight` of the way toward that channel of `row` of the data, read from `source_start` on.
    ``meta["prototypes"]`` lists those rows.
    """

    refuses: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        robustness: float = 0.6,
        time_limit: float | None = 30.0,
        max_model_rows: int | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            model,
            data,
            robustness=robustness,
            time_limit=time_limit,
            max_model_rows=max_model_rows,
            **options,
        )

    def search(self, query: Query) -> SearchResult:
        """Return the cheapest pieces found that are as firm as asked, or else the firmest."""
        if not len(query.prototypes):
            meta = self._meta_without_search(query)
            return SearchResult(None, meta=meta, reason=no_prototypes(query))
        chosen, notes = _choose_donors(query), []
        material, nearest = gather(query, chosen), query.prototypes[chosen[0]]
        found = Search(query, material, nearest).run()
        if found.best.robustness <= 0 and found.affordable:
            abrupt = material._replace(tapers=np.full_like(material.tapers, np.inf))
            if (again := Search(query, abrupt, nearest).run()).best.robustness > 0:
                found, material = again, abrupt
                notes = ["No answer with tapered edges was found, so these stretches have none."]
        series, factor = found.series, 1.0
        if found.best.robustness > 0:
            series, factor = stretch_for_float32(query, series)
        rows = query.prototype_rows[chosen]
        pieces = _report(found.best.pieces, series != query.x, factor, material, rows)
        return SearchResult(
            series,
            meta={
                "pieces": [piece._asdict() for piece in pieces],
                "prototypes": list(dict.fromkeys(piece.row for piece in pieces)),
            },
            objective=float(np.exp(found.best.log_cost)),
            pieces=pieces,
            notes=tuple(notes),
        )

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        return {"pieces": [], "prototypes": []}


def _choose_donors(query: Query) -> Ints:
    """Return the nearest prototypes that are firm enough, with the firmest in second place."""
    firmness = query.prototype_robustness
    order = np.lexsort((distances(query.prototypes, query), -np.minimum(firmness, query.required)))
    return np.array(list(dict.fromkeys([order[0], firmness.argmax(), *order[:N_DONORS]])))


def _report(
    pieces: Records, changed: Bools, factor: float, material: Material, rows: Ints
) -> tuple[Piece, ...]:
    """Return a piece for each channel that moved, cut down to where it did."""
    found, weights = [], (factor * describe(pieces, material)[:, PEAK]).tolist()
    for (leader, start, stop, donor, shift, _), weight in zip(pieces.tolist(), weights):
        for c in np.flatnonzero(material.channels["leader"] == leader).tolist():
            if moved := (start + np.flatnonzero(changed[c, start:stop])).tolist():
                first, row = moved[0], int(rows[donor])
                found.append(Piece(c, first, moved[-1] + 1, row, first + shift, weight))
    return tuple(sorted(found))
