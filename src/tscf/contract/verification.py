"""Turn what a search returned into an `Explanation`, going by the models' own word alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.contract.context import ExplainerContext, Request
from tscf.data.arrays import Bools, Floats, as_float32
from tscf.data.axes import Series
from tscf.data.containers import id_name, is_long
from tscf.explanation import Explanation
from tscf.models.model import Model
from tscf.models.targets import ClassTarget
from tscf.query import Query, SearchResult
from tscf.result import Donor, Findings, Question, Status, excerpts_of, reaches
from tscf.utils.records import amended

# From labels alone, the robustness reached is the highest of these, or the one required, to hold.
LEVELS = (0.25, 1.0)
# More copies measure `noise_survival` more finely, and cost a row each.
N_NOISY_COPIES = 20
# A copy that is this near the model's own scores gives the confidence too, which saves a call.
EXACT = 1e-10


class _Checked(NamedTuple):
    """What the models say about one attempt. Pairs are for the original and the attempt."""

    labels: list[Any]
    met: NDArray[np.bool_]  # a row for each model, and a second column for float32
    robustness: float
    confidence: Any


def closing_rows(context: ExplainerContext) -> int:
    """Return the most rows that `verify` scores for one answer."""
    # The answer, its float32 copy and x, then the scores of two; and three rows a level for labels.
    return sum(5 + 3 * (1 + len(LEVELS)) * (not model.is_graded) for model in context.models)


def verify(
    context: ExplainerContext,
    method: str,
    queries: Sequence[Query],
    found: Sequence[SearchResult],
    recheck: bool = False,
) -> tuple[list[Explanation], NDArray[Any]]:
    """Have each model predict all the attempts in one call, and the originals if `recheck`.

    Return the results, and the first model's output for the originals.
    """
    originals, attempts = [query.sample for query in queries], list(map(_attempt, queries, found))
    asked = [
        series._replace(values=np.where(np.isnan(series.values), np.nan, attempt))
        for series, attempt in zip(originals, attempts)
    ]
    places = [[row] for row in range(len(asked))]
    for row, series in enumerate(originals):
        # `to_input` hands float32 back as float32, so that must be checked too.
        if series.source is not None and series.source.has_float32:
            places[row].append(len(asked))
            asked.append(series._replace(values=as_float32(asked[row].values)))
    outputs = [context.model.output(asked + originals * recheck)]
    outputs += [other.output(asked) for other in context.models[1:]]
    before = outputs[0][len(asked) :] if recheck else np.concatenate([q.output for q in queries])
    pairs = [series for pair in zip(originals, asked) for series in pair]
    output_pairs = np.stack([before, outputs[0][: len(queries)]], axis=1)
    scores = _own_scores(context.model, queries, pairs, output_pairs)
    results = []
    for row, query in enumerate(queries):
        parts, attempt = query.output_target.parts, attempts[row]
        met = np.array([part.accepts(out[places[row]]) for part, out in zip(parts, outputs)])
        query.budget.n_rows += met.size + recheck
        robustness, confidence = _firmness(
            query, found[row], None if scores is None else scores[row]
        )
        checked = _Checked(
            parts[0].shown(output_pairs[row]),
            met,
            max(robustness, 0.0) if met[:, 0].all() else min(robustness, 0.0),
            (found[row].confidence or confidence) if parts[0].is_graded else confidence,
        )
        results.append(_result(context, method, query, found[row], attempt, checked))
    return results, before


def _attempt(query: Query, found: SearchResult) -> Floats:
    return query.x if found.counterfactual is None else found.counterfactual


def _own_scores(
    model: Model, queries: Sequence[Query], pairs: list[Series], outputs: NDArray[Any]
) -> Floats | None:
    """Return the model's scores for each original and attempt, unless its copy has them too."""
    views = [query.output_target.parts[0].evaluator for query in queries]
    is_copied = all(view.copy_error < EXACT for view in views)
    if is_copied or not views[0].is_graded:
        return None
    if model.kind != "labels" and not model.is_multi_label:
        scores = views[0].scores_of(np.concatenate(outputs))
    else:
        scores = model.scores(pairs)
        for query in queries:
            query.budget.n_rows += 2
    return scores.reshape(len(queries), 2, -1)


def _firmness(query: Query, found: SearchResult, scores: Floats | None) -> tuple[float, Any]:
    """Return an attempt's robustness, and the confidence before and after, in the fewest rows."""
    (part, *others), attempt = query.output_target.parts, _attempt(query, found)
    searched = scores if part.evaluator.compiled is None else None  # The units of robustness.
    if scores is None and part.is_graded:
        searched = part.evaluator.scores(np.array([query.x, attempt]))
        scores = part.model.copied(searched)
    if searched is not None and not others:
        robustness = part.margin_of(searched[1:])[0] / part.unit
    else:
        robustness = query.measure(
            attempt, tuple(sorted({*LEVELS, found.robustness or query.required}))
        )[0]
    return float(robustness), (np.nan, np.nan) if scores is None else part.confidence_of(scores)


def failed(
    context: ExplainerContext, method: str, request: Request, error: Exception
) -> Explanation:
    """Return the record of a series on which the model or the search raised."""
    series, happened = request.series, f"{type(error).__name__}: {error}"
    is_range = request.output_range is not None
    return Explanation(
        counterfactual=series.axes.from_grid(series.values),
        label=None,
        original=series.axes.from_grid(series.values),
        original_label=None,
        target=request.output_range if is_range else request.label,
        status="not_found",
        method=method,
        meta={"method": method, "error": happened, "reason": happened},
        axes=series.axes,
        question=Question(
            editable=np.ones(series.values.shape, dtype=bool),
            missing=context.missing(series),
            scale=context.reference.scale,
            classes=() if is_range else tuple(context.model.classes),
            **_names(context, series),
        ),
        name=series.name,
        reason=happened,
        source=series.source,
        form=context.form,
    )


def with_noise_survival(
    context: ExplainerContext, request: Request, result: Explanation
) -> Explanation:
    """Return a result with the share of its noisy copies that are valid."""
    if not result.valid:
        return result
    answer = result.axes.to_grid(result.counterfactual).copy()
    asked = request._replace(label=None if result.is_range else result.target, y_pred=None)
    try:
        return amended(result, noise_survival=_noise_survival(context, asked, answer))
    except ValueError:  # A model may refuse noisy values, which must not cost the answer.
        return result


def _noise_survival(context: ExplainerContext, request: Request, answer: Floats) -> float:
    query = context.queries([request], context.model.reference_output[:1])[0]
    answer = np.where(query.missing, query.x, answer)
    return float(
        query.output_target.is_met(query.as_readings(answer + query.noise(N_NOISY_COPIES))).mean()
    )


def _result(
    context: ExplainerContext,
    method: str,
    query: Query,
    found: SearchResult,
    attempt: Floats,
    checked: _Checked,
) -> Explanation:
    labels, met, robustness, confidence = checked
    series, part, changed = (
        query.sample,
        query.output_target.parts[0],
        bool((attempt != query.x).any()),
    )
    broken = query.constraints.broken_by(attempt)
    valid = bool(met[:, 0].all()) and not broken
    meta, reason = {"method": method, **found.meta}, ""
    status: Status
    if valid:
        is_proved = found.status == "optimal" and _bound_holds(found)
        is_firm = reaches(robustness, query.required) or not (
            changed and query.output_target.is_graded
        )
        status = "optimal" if is_proved and is_firm else "found"
    else:
        status = "infeasible" if found.status == "infeasible" else "not_found"
        reason = _reason(found, broken, met[:, 0])
        if (pad := context.reference.pad_value) is not None:
            reason += f" Steps of {pad:g} are padding; pass pad_value=None if they are readings."
        meta["reason"] = reason
    source = series.source
    if source is not None and met.shape[1] > 1:
        source = source._replace(keeps_float32=bool(met[:, 1].all()) or not valid)
    return Explanation(
        counterfactual=series.axes.from_grid(np.where(query.gaps, np.nan, attempt)),
        label=labels[1],
        original=series.axes.from_grid(series.values),
        original_label=labels[0],
        target=query.target,
        status=status,
        method=method,
        meta=meta,
        axes=series.axes,
        question=Question(
            editable=query.constraints.editable | (attempt != query.x),
            missing=query.missing,
            scale=query.scale,
            classes=tuple(part.model.classes) if isinstance(part, ClassTarget) else (),
            required_robustness=query.required,
            n_models=len(met),
            is_graded=query.output_target.is_graded,
            **_names(context, series),
        ),
        findings=_findings(context, found, attempt != query.x),
        name=series.name,
        reason=reason,
        robustness=robustness,
        original_confidence=float(confidence[0]),
        confidence=float(confidence[1]),
        seconds=0.0,
        model_rows=query.budget.n_rows,
        source=source,
        form=context.form,
    )


def _names(context: ExplainerContext, series: Series) -> dict[str, Any]:
    reference, template = context.reference, series.source and series.source.template
    own = id_name(template) if is_long(template) else ""
    return {"id_name": reference.id_name or own, "output_names": reference.output_names}


def _bound_holds(found: SearchResult) -> bool:
    if found.objective is None or found.lower_bound is None:
        return True
    return bool(0 <= found.objective - found.lower_bound <= found.gap * abs(found.objective))


def _findings(context: ExplainerContext, found: SearchResult, changed: Bools) -> Findings:
    reference, donors = context.reference, []
    rows = found.prototypes
    if rows is None:
        rows = [piece.row for piece in found.pieces if piece.row is not None]
    for rank, row in enumerate(dict.fromkeys(map(int, np.ravel(rows)))):
        times = reference.axes.times if reference.times is None else reference.times[row]
        values = reference.observed[row, :, : len(times)]
        followed = (
            changed if found.weights is None else changed & (found.weights[rank, :, None] != 0)
        )
        name = None if reference.names is None else reference.names[row]
        donors.append(Donor(row, name, excerpts_of(row, values, times, found.pieces, followed)))
    return Findings(
        objective=None if found.objective is None else float(found.objective),
        lower_bound=None if found.lower_bound is None else float(found.lower_bound),
        edits=tuple(found.edits),
        pieces=tuple(found.pieces),
        donors=tuple(donors),
        weights=found.weights,
        step_weights=found.step_weights,
        sampling_rate=found.sampling_rate,
        notes=tuple(found.notes),
    )


def _reason(found: SearchResult, broken: list[str], met: NDArray[np.bool_]) -> str:
    if broken:
        return f"The answer breaks the constraints: {', '.join(broken)}."
    if found.reason:
        return found.reason
    if found.counterfactual is None:
        return "The search returned nothing. Loosen the constraints or add reference series."
    if met[0]:
        return (
            f"Model {int(met.argmin()) - 1} of also_valid_for does not predict the target for it."
        )
    return "The model does not predict the target for the answer."
