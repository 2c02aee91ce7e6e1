"""Splice's settings, its choice of donors, and its report."""

from typing import Any, ClassVar, Unpack

import numpy as np

from tscf.base import CommonOptions
from tscf.data.arrays import Ints
from tscf.explainers.anytime import AnytimeExplainer, stretch_for_float32
from tscf.explainers.splice.pieces import Material, Records, gather
from tscf.explainers.splice.search import Search
from tscf.explainers.splice.surrogate import distances
from tscf.query import Query, SearchResult
from tscf.questions import no_prototypes
from tscf.result import Piece

N_DONORS = 16


class Splice(AnytimeExplainer):
    """Blend a few stretches of a series toward stretches of real series."""

    refuses: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        robustness: float = 0.5,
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
            return SearchResult(
                None, meta=self._meta_without_search(query), reason=no_prototypes(query)
            )
        chosen = _choose_donors(query)
        material = gather(query, chosen)
        best = Search(query, material, query.prototypes[chosen[0]]).run()
        series, factor = stretch_for_float32(query, best.series)
        pieces = _report(
            best.pieces, series != query.x, factor, material, query.prototype_rows[chosen]
        )
        rows = list(dict.fromkeys(piece.row for piece in pieces))
        return SearchResult(
            series,
            meta={"pieces": [piece._asdict() for piece in pieces], "prototypes": rows},
            objective=float(np.exp(best.log_cost)),
            pieces=pieces,
        )

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        return {"pieces": [], "prototypes": []}


def _choose_donors(query: Query) -> Ints:
    """Return the nearest prototypes that are firm enough, with the firmest in second place."""
    firmness = query.prototype_robustness
    order = np.lexsort((distances(query.prototypes, query), -np.minimum(firmness, query.required)))
    return np.array(list(dict.fromkeys([order[0], firmness.argmax(), *order[:N_DONORS]])))


def _report(
    pieces: Records, changed: Any, factor: float, material: Material, rows: Ints
) -> tuple[Piece, ...]:
    """Return a piece for each channel that moved, cut down to where it did."""
    found, channels = [], material.channels
    for leader, start, stop, donor, shift, weight in pieces.tolist():
        for c in np.flatnonzero(channels["leader"] == leader).tolist():
            moved = (start + np.flatnonzero(changed[c, start:stop])).tolist()
            if moved:
                share = 1.0 if channels["is_code"][c] else weight * factor
                found.append(
                    Piece(c, moved[0], moved[-1] + 1, int(rows[donor]), moved[0] + shift, share)
                )
    return tuple(sorted(found))
