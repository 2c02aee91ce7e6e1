"""Pictures of one explanation and of a batch. Names from the data are never parsed as markup."""

import base64
import html
import io
from collections.abc import Iterable
from typing import Any

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tscf.data.arrays import Floats, channel_spread
from tscf.data.changes import channels_by_change, stretches
from tscf.reporting import words
from tscf.result import Result
from tscf.utils.options import check_count

__all__ = ["plot_change_map", "plot_explanation"]

ORIGINAL, COUNTERFACTUAL, FROZEN, WEIGHTS = "#222222", "#D55E00", "#8A8A8A", "#009E73"
PROTOTYPES = ("#0072B2", "#009E73", "#CC79A7", "#56B4E9")
MAX_TIME_LABELS = 8
MAX_CHANNEL_LABELS = 32
MAX_NAME_LENGTH = 40
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_explanation(result: Result, ax: Any = None, *, max_channels: int = 6) -> Any:
    """Draw the series and its counterfactual, in the channels that changed most.

    Changed stretches are shaded and frozen ones hatched. Prototypes are thin lines, and a strip
    marks where Glacier's step weights are low.

    Parameters
    ----------
    result : Result
    ax : Axes or sequence of Axes, optional
        Where to draw. A sequence takes one channel each; a single Axes stacks the channels.
    max_channels : int
        The most channels drawn.

    Returns
    -------
    Axes, or an array of them if several were made or given.
    """
    channels = _channels_to_draw(result, check_count("max_channels", max_channels))
    if ax is None:
        import matplotlib.pyplot as plt

        ax = _panels(plt.figure(layout="constrained"), len(channels))
    panels = np.ravel(ax)
    stacked = len(panels) == 1 and len(channels) > 1
    channels = channels if stacked else channels[: len(panels)]
    times = _TimeAxis(result.axes.times)
    for rank, channel in enumerate(channels):
        band = (len(channels) - 1 - rank, len(channels)) if stacked else None
        _draw_channel(panels[0 if stacked else rank], result, channel, times, band)
    names = [_channel_label(result, channel) for channel in channels]
    if stacked:
        panels[0].set_yticks(np.arange(len(names))[::-1] + 0.5, names, **PLAIN)
        panels[0].set_ylim(0, len(names))
    for panel, name in zip(panels, names if not stacked else [""]):
        panel.set_ylabel(name, fontsize="small", **PLAIN)
        times.label(panel, show_name=panel is panels[min(len(channels), len(panels)) - 1])
    _add_title_and_legend(panels, result, len(channels))
    return ax


def plot_change_map(explanations: Iterable[Result], ax: Axes | None = None) -> Axes:
    """Draw where the model needs change: the mean size of the valid changes, by channel and time.

    Sizes are in each channel's standard deviations, so that channels can be compared.
    """
    results = [result for result in explanations if result.valid]
    if not results:
        raise ValueError("explanations must hold at least one valid explanation to map.")
    axes = results[0].axes
    originals = np.array([result.axes.to_grid(result.original) for result in results])
    size = (
        sum(np.abs(result.change) for result in results) / len(results) / channel_spread(originals)
    )
    if ax is None:
        import matplotlib.pyplot as plt

        height = min(1.8 + 0.2 * len(size), 8)
        ax = plt.figure(figsize=(8, height), layout="constrained").add_subplot()
    times = _TimeAxis(axes.times)
    rows = np.arange(len(size) + 1) - 0.5
    mesh = ax.pcolormesh(times.edges, rows, size, cmap="Oranges", vmin=0, rasterized=True)
    named = np.arange(len(size))[:: -(-len(size) // MAX_CHANNEL_LABELS)]
    names = [_shortened(words.channel_name(axes.channels[row])) for row in named]
    ax.set_yticks(named, names, fontsize="small", **PLAIN)
    ax.set_ylim(rows[-1], rows[0])
    times.label(ax, show_name=True)
    ax.set_title(f"Where {len(results)} counterfactuals change their series", loc="left")
    ax.figure.colorbar(mesh, ax=ax, label="mean |change| (std)")
    return ax


def to_html(result: Result) -> str:
    """Return the words and the picture for a notebook."""
    figure, picture = Figure(layout="constrained"), io.BytesIO()
    plot_explanation(result, _panels(figure, len(_channels_to_draw(result, 6))))
    figure.savefig(picture, format="png", dpi=90)
    return (
        f'<div><pre style="white-space: pre-wrap">{html.escape(str(result))}</pre>'
        f'<img alt="The series and its counterfactual" style="max-width: 100%" '
        f'src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"></div>'
    )


class _TimeAxis:
    """Where each time step is drawn: at its own value if that is a rising number or date."""

    def __init__(self, times: Any) -> None:
        self._index = index = pd.Index(times)
        index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
        ordered = index.dtype.kind in "iufM" and index.is_monotonic_increasing and index.is_unique
        self._kind = index.dtype.kind if ordered else "O"
        if self._kind == "M":
            self.centres = matplotlib.dates.date2num(index.tz_localize(None))
        else:
            self.centres = np.asarray(index if ordered else range(len(index)), dtype=float)
        steps = np.diff(self.centres) if len(index) > 1 else np.ones(1)
        self.edges = np.append(self.centres - np.append(steps[0], steps)[: len(index)] / 2, 0.0)
        self.edges[-1] = self.centres[-1] + steps[-1] / 2

    def spans(self, marked: Any) -> Any:
        """Return the start and width of each marked stretch."""
        ends = self.edges[stretches(marked)]
        return np.column_stack([ends[:, 0], ends[:, 1] - ends[:, 0]])

    def label(self, ax: Axes, show_name: bool) -> None:
        """Set the limits and ticks."""
        ax.set_xlim(self.edges[0], self.edges[-1])
        if self._kind == "M":
            locator = matplotlib.dates.AutoDateLocator()
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
        elif self._kind == "O":
            shown = slice(None, None, -(-len(self._index) // MAX_TIME_LABELS))
            names = [_shortened(name, 16) for name in self._index[shown]]
            ax.set_xticks(self.centres[shown], names, **PLAIN)
        if show_name:
            ax.set_xlabel(_shortened(self._index.name or "time"), **PLAIN)


def _channels_to_draw(result: Result, most: int) -> list[int]:
    return channels_by_change(result.change)[:most].tolist() or [0]


def _panels(figure: Figure, count: int) -> Any:
    figure.set_size_inches(9, 2.4 + 1.2 * count)
    return figure.subplots(count, sharex=True)


def _draw_channel(
    ax: Axes, result: Result, channel: int, times: _TimeAxis, band: tuple[int, int] | None
) -> None:
    """Draw one channel over the whole Axes, or scaled into band ``(number, of how many)``."""
    original = result.axes.to_grid(result.original)[channel]
    counterfactual = result.axes.to_grid(result.counterfactual)[channel]
    prototypes: Any = (
        result.prototype_series[: len(PROTOTYPES), channel] if len(result.prototype_series) else []
    )
    curves = np.array([original, counterfactual, *prototypes])
    bottom, height = (band[0] / band[1], 1 / band[1]) if band else (0.0, 1.0)
    if band:
        curves = band[0] + 0.08 + 0.84 * (curves - curves.min()) / (np.ptp(curves) or 1.0)
    width = 1.7 if len(original) <= 400 else 0.8
    for rank, curve in enumerate(curves[2:]):
        name = f"reference series {result.meta['prototypes'][rank]}"
        if "weights" in result.meta and not _weights(result)[rank, channel]:
            continue
        if "weights" in result.meta and len(result.change) == 1:
            name += f", weight {_weights(result)[rank, 0]:.2g}"
        ax.plot(times.centres, curve, color=PROTOTYPES[rank], lw=width / 2, alpha=0.75, label=name)
    attempt = "counterfactual" if result.valid else "best attempt"
    labels = (
        f"original ({_shortened(result.original_label)})",
        f"{attempt} ({_shortened(result.label)})",
    )
    ax.plot(times.centres, curves[1], color=COUNTERFACTUAL, lw=width, label=labels[1])
    ax.plot(times.centres, curves[0], color=ORIGINAL, lw=width * 0.75, label=labels[0])
    ax.fill_between(times.centres, curves[0], curves[1], color=COUNTERFACTUAL, alpha=0.3, lw=0)

    def shade(marked: Any, share: float, **style: Any) -> None:
        if marked.any():
            place = times.spans(marked), (bottom, height * share)
            ax.broken_barh(*place, transform=ax.get_xaxis_transform(), lw=0, zorder=0, **style)

    shade(original != counterfactual, 1.0, facecolor=COUNTERFACTUAL, alpha=0.08, label="changed")
    shade(
        ~result.editable[channel],
        1.0,
        facecolor="none",
        edgecolor=FROZEN,
        alpha=0.5,
        hatch="///",
        label="frozen",
    )
    if "step_weights" in result.meta:
        weights: Floats = result.axes.to_grid(np.asarray(result.meta["step_weights"]))
        shade(weights[channel] < weights.mean(), 0.05, facecolor=WEIGHTS, label="low step weight")


def _weights(result: Result) -> Floats:
    return np.reshape(result.meta["weights"], (-1, len(result.axes.channels)))


def _channel_label(result: Result, channel: int) -> str:
    name = result.axes.channels[channel]
    if len(result.change) == 1:
        return "value" if name == 0 else _shortened(name)
    label = _shortened(words.channel_name(name), 20)
    if len(result.meta.get("weights", ())):
        weights = _weights(result)[:2, channel]
        more = ", …" if len(result.meta["weights"]) > 2 else ""
        label += f"\nweight {', '.join(f'{weight:.2g}' for weight in weights)}{more}"
    return label


def _add_title_and_legend(panels: Any, result: Result, n_drawn: int) -> None:
    n_changed, n_channels = len(channels_by_change(result.change)), len(result.change)
    notes = [f"{n_changed} of {n_channels} channels change"] if n_channels > 1 else []
    notes += [f"the {n_drawn} that change most are shown"] if n_changed > n_drawn else []
    n_frozen, n_hidden = (
        (~result.editable).all(axis=1).sum(),
        len(result.prototype_series) - len(PROTOTYPES),
    )
    notes += [f"{n_frozen} frozen"] if n_frozen and n_channels > 1 else []
    notes += [f"{n_hidden} lighter prototypes are not drawn"] if n_hidden > 0 else []
    title = "\n".join(filter(None, [_shortened(words.headline(result), 110), "; ".join(notes)]))
    panels[0].set_title(title, loc="left", fontsize="medium", **PLAIN)
    entries = {
        label: handle
        for panel in panels
        for handle, label in zip(*panel.get_legend_handles_labels())
    }
    order = sorted(
        entries, key=lambda label: not label.startswith(("original", "counterf", "best"))
    )
    legend = panels[0].legend(
        [entries[label] for label in order],
        order,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        fontsize="small",
        frameon=False,
        borderaxespad=0,
    )
    for text in legend.get_texts():
        text.set(**PLAIN)


def _shortened(name: Any, length: int = MAX_NAME_LENGTH) -> str:
    text = str(name)
    return text if len(text) <= length else text[: length - 1] + "…"
