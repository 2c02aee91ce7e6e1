"""What the picture of one result holds, for matplotlib and for the report's SVG alike."""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Bools, Floats
from tscf.data.changes import channels_by_change
from tscf.reporting import phrases, words
from tscf.result import Result

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
ORIGINAL, COUNTERFACTUAL, GREY, ALLOWED = "#222222", "#D55E00", "#8A8A8A", "#009E73"
DONORS = ("#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#B8A000")
MAX_LABEL_LENGTH = 90


class Curve(NamedTuple):
    """A line, with NaN where it is not drawn. Only one with a label is in the legend."""

    values: Floats
    label: str
    colour: str
    width: float


class Shade(NamedTuple):
    """The marked steps, shaded over a share of the panel's height."""

    marked: Bools
    label: str
    colour: str
    opacity: float
    height: float = 1.0
    is_hatched: bool = False


class Panel(NamedTuple):
    """One channel. The last two curves are the counterfactual and the original."""

    name: str
    curves: list[Curve]
    shades: list[Shade]


def panels(result: Result, most: int) -> list[Panel]:
    """Return the channels that changed most, in their own spreads; the first if none did."""
    change, (original, answer) = result.change, result.curves
    followed: dict[str, str] = {}
    found = []
    for channel in channels_by_change(change / result.scale)[:most].tolist() or [0]:
        changed, missing = change[channel] != 0, result.missing[channel]
        curves = []
        for label, values in _donors(result, channel):
            colour = followed.setdefault(label, (*DONORS, GREY)[min(len(followed), len(DONORS))])
            label = "other real series" if colour == GREY else label
            curves.append(Curve(values, phrases.shortened(label, MAX_LABEL_LENGTH), colour, 0.65))
        curves += _pair(result, answer[channel], original[channel])
        shades = [
            Shade(changed, "changed", COUNTERFACTUAL, 0.08),
            Shade(~result.editable[channel] & ~missing, "frozen", GREY, 0.5, is_hatched=True),
            Shade(missing, "no value", GREY, 0.2),
        ]
        if (weights := result.step_weights) is not None and np.ptp(weights):
            shades.append(
                Shade(weights[channel] < weights.mean(), "low step weight", ALLOWED, 1, 0.05)
            )
        found.append(Panel(_name(result, channel), curves, [s for s in shades if s.marked.any()]))
    return found


def outputs(result: Result) -> Panel | None:
    """Return a model's several values, before and after; None for a class or one value."""
    if not result.is_range or np.size(result.label) < 2:
        return None
    return Panel("prediction", _pair(result, result.label, result.original_label), [])


def output_limits(result: Result) -> tuple[float, float]:
    """Return the bottom and top of the outputs' panel, which shows the range's nearer ends."""
    values, ends = np.append(result.original_label, result.label), np.ravel(result.range_ends)
    values = values[np.isfinite(values)]
    shown = np.append(values, ends[np.abs(ends - values.mean()) <= 2 * np.ptp(values)])
    room = 0.1 * np.ptp(shown) or 1.0
    return shown.min() - room, shown.max() + room


def wrapped(label: str) -> str:
    """Put the time from which a piece is taken on a line of its own, to keep a legend narrow."""
    return label.replace(", taken from ", ",\ntaken from ", 1)


def caption(result: Result, n_drawn: int) -> str:
    """Return what the panels leave out, if there are several channels."""
    n_changed, n_channels = result.change.any(axis=1).sum(), len(result.missing)
    n_frozen = (~result.editable).all(axis=1).sum()
    notes = [f"{n_changed} of {n_channels} channels change"]
    notes += [f"the {n_drawn} that change most are shown"] if n_changed > n_drawn else []
    notes += [f"{n_frozen} frozen"] if n_frozen else []
    return "; ".join(notes) if n_channels > 1 and n_changed else ""


def lone_points(values: Floats) -> Bools:
    """Mark the values that have no neighbour, which a line would leave out."""
    known = np.pad(~np.isnan(values), 1)
    return known[1:-1] & ~known[:-2] & ~known[2:]


def _pair(result: Result, after: Floats, before: Floats) -> list[Curve]:
    def named(role: str, label: object) -> str:
        text = phrases.label_text(result, label) if result.is_range else label
        return role if label is None else f"{role} ({phrases.shortened(text)})"

    attempt = "counterfactual" if result.valid else "best attempt"
    return [
        Curve(after, named(attempt, result.label) * bool(result.change.any()), COUNTERFACTUAL, 1.0),
        Curve(before, named("original", result.original_label), ORIGINAL, 1.0),
    ]


def _donors(result: Result, channel: int) -> list[tuple[str, Floats]]:
    """Return the real series that a channel follows, moved to the steps at which it does so."""
    original, found = result.curves[0, channel], []

    def placed(start: int, values: Floats) -> Floats:
        line = np.full(len(original), np.nan)
        line[start : start + len(values)] = values
        return line

    for piece in (piece for piece in result.pieces if piece.channel == channel):
        label = f"follows {words.source_of_piece(result, piece)}"
        if piece.row is None:
            own = original[piece.source_start :][: piece.stop - piece.start]
            found.append((label, placed(piece.start, own)))
        elif (excerpt := result.excerpt_of(piece)[1]) is not None:
            found.append((label, placed(excerpt.start, excerpt.values)))
    for rank, donor in enumerate(() if result.pieces else result.donors):
        label = f"toward {phrases.donor_name(result, donor)}"
        if result.weights is not None and len(result.missing) == 1:
            label += f", weight {result.weights[rank, channel]:.2g}"
        found += [
            (label, placed(e.start, e.values)) for e in donor.excerpts if e.channel == channel
        ]
    return found


def _name(result: Result, channel: int) -> str:
    name = result.axes.channels[channel]
    if len(result.missing) == 1:
        return "value" if name == 0 else phrases.shortened(name)
    label = phrases.shortened(phrases.channel_name(name), 20)
    if result.weights is not None and len(result.weights):
        weights = ", ".join(f"{weight:.2g}" for weight in result.weights[:2, channel])
        label += f"\nweight {weights}{', …' * (len(result.weights) > 2)}"
    return label
