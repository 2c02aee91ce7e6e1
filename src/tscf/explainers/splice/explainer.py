"""Splice's settings, its choice of donors, and its report."""

from typing import Any, ClassVar, Unpack

import numpy as np

from tscf.base import CommonOptions
from tscf.contract.constraint_kinds import KeepTotal
from tscf.contract.context import no_prototypes
from tscf.contract.result import Piece
from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.anytime import AnytimeExplainer, stretch_for_float32
from tscf.explainers.splice.candidates import Scorer
from tscf.explainers.splice.pieces import PEAK, Material, Records, describe, gather
from tscf.explainers.splice.runs import undo_spare_runs
from tscf.explainers.splice.search import Search
from tscf.explainers.splice.surrogate import distances
from tscf.models.targets import BARELY
from tscf.query import Query, SearchResult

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
        chosen, notes = _choose_donors(query, query.prototype_robustness), []
        found = _search(query, chosen)
        if _firmness(found) < max(query.required, BARELY) and found.affordable:
            # The limits may rule out the nearest donors, so all are ranked by what is left of them.
            chosen = _choose_donors(query, _allowed_robustness(query, found.affordable // 2))
            found = max(found, _search(query, chosen), key=_firmness)
        if not found.is_valid and found.affordable and query.constraints.find(KeepTotal):
            offset = _search(query, chosen, offsets=True)
            if offset.is_valid:
                found, notes = offset, ["To keep the total, the whole channel is offset too."]
        # An alternative is not worth a seam.
        if not found.is_valid and found.affordable and query.whole is None:
            abrupt = _search(query, chosen, is_tapered=False)
            if abrupt.is_valid:
                found = abrupt
                notes = ["No answer with tapered edges was found, so these stretches have none."]
        series, factor = found.series, 1.0
        if found.is_valid:
            series, factor = stretch_for_float32(query, undo_spare_runs(found))
        pieces = _report(found.best.pieces, series != query.x, factor, found.material)
        return SearchResult(
            series,
            meta={
                "pieces": [piece._asdict() for piece in pieces],
                "prototypes": list(dict.fromkeys(piece.row for piece in pieces)),
            },
            reason="" if found.is_valid else _why_not(query),
            objective=float(np.exp(found.best.log_cost)),
            pieces=pieces,
            notes=tuple(notes),
        )

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        return {"pieces": [], "prototypes": []}


def _choose_donors(query: Query, firmness: Floats) -> Ints:
    """Return the nearest prototypes that are firm enough, with the firmest in second place."""
    enough = np.minimum(firmness, max(query.required, BARELY))
    order = np.lexsort((distances(query.prototypes, query), -enough))
    return np.array(list(dict.fromkeys([order[0], firmness.argmax(), *order[:N_DONORS]])))


def _allowed_robustness(query: Query, most: int) -> Floats:
    """Return each prototype's robustness once projected, for the `most` that this moves least."""
    allowed = query.constraints.project(query.prototypes)
    cuts = (((allowed - query.prototypes) / query.scale) ** 2).sum(axis=(1, 2))
    rows, robustness = np.argsort(cuts)[:most], np.full(len(cuts), -np.inf)
    robustness[rows] = query.measure(allowed[rows])
    return robustness


def _search(query: Query, chosen: Ints, is_tapered: bool = True, offsets: bool = False) -> Scorer:
    material = gather(query, chosen)
    material.tapers[...] *= 1.0 if is_tapered else np.inf
    return Search(query, material, query.prototypes[chosen[0]], offsets).run()


def _firmness(found: Scorer) -> float:
    return found.best.robustness


def _why_not(query: Query) -> str:
    if query.budget.passed or query.budget.affordable < 2:
        return "The search ran out of time or model rows. Raise time_limit or max_model_rows."
    if query.prototype_robustness.max() <= 0:
        return (
            "No reference series meets the target under all of the models, and no blend of them "
            "was found that does. Add such series to data, or drop a model from also_valid_for."
        )
    return (
        "No blend of real series that the constraints allow met the target. Loosen them, add "
        "reference series nearer to x, or try Glacier, which is not bound to real series."
    )


def _report(
    pieces: Records, changed: Bools, factor: float, material: Material
) -> tuple[Piece, ...]:
    """Return a piece for each channel that moved, cut down to where it did."""
    found, weights = [], (factor * describe(pieces, material)[:, PEAK]).tolist()
    for (leader, start, stop, donor, shift, _), weight in zip(pieces.tolist(), weights):
        for c in np.flatnonzero(material.channels["leader"] == leader).tolist():
            if moved := (start + np.flatnonzero(changed[c, start:stop])).tolist():
                first, row = moved[0], int(material.rows[donor])
                found.append(Piece(c, first, moved[-1] + 1, row, first + shift, weight))
    return tuple(sorted(found))
