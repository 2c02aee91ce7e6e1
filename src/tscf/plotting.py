"""Pictures of one explanation and of a batch. Names from the data are never parsed as markup."""

from collections.abc import Iterable
from typing import Any

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tscf.data.changes import stretches
from tscf.data.names import is_default
from tscf.reporting import change_summary, phrases, scene, words
from tscf.result import Result, as_results
from tscf.utils.options import check_count

__all__ = ["plot_change_map", "plot_explanation"]

MAX_TIME_LABELS = 8
# A change map stays legible up to this many directions, and this many rows in all.
MAX_DIRECTIONS = 6
MAX_MAP_ROWS = 42
LEGEND_ORDER = {"original": 0, "counterfactual": 1, "best": 1, "follows": 2, "toward": 2}
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_explanation(result: Result, ax: Any = None, *, max_channels: int = 6) -> Any:
    """Draw the series and its counterfactual, in the channels that changed most.

    Changed stretches are shaded and frozen ones hatched. The real series that it follows are thin
    lines, and a strip marks where Glacier's step weights are low. A model's several values get a
    last panel, which has them before and after, against the range.

    Parameters
    ----------
    result : Explanation
    ax : Figure, Axes or sequence of Axes, optional
        Where to draw. A sequence takes one channel each, and the values if one is left over. A
        single Axes stacks the channels.
    max_channels : int
        The most channels drawn.

    Returns
    -------
    Axes, or an array of them if several were made or given.
    """
    panels = scene.panels(result, check_count("max_channels", max_channels))
    outputs = scene.outputs(result)
    if ax is None or isinstance(ax, Figure):
        count = len(panels) + (outputs is not None)
        ax = _figure(ax, 10, 2.4 + 1.2 * count).subplots(count)
        for upper in np.ravel(ax)[: len(panels) - 1]:
            upper.sharex(ax[len(panels) - 1])
            upper.tick_params(labelbottom=False)
    places, times = list(np.ravel(ax)), _TimeAxis(result.axes.times)
    if len(places) == 1 < len(panels):
        for rank, panel in enumerate(panels[::-1]):
            _draw(places[0], panel, times, (rank, len(panels)))
        labels = [panel.name for panel in panels[::-1]]
        places[0].set_yticks(np.arange(len(panels)) + 0.5, labels, **PLAIN)
        places[0].set_ylim(0, len(panels))
    else:
        panels = panels[: len(places)]
        for place, panel in zip(places, panels):
            _draw(place, panel, times)
    used = places[: len(panels)]
    for place in used:
        times.label(place, place is used[-1], ~result.missing.all(axis=0))
    if outputs is not None and len(places) > len(panels):
        _draw_outputs(places[len(panels)], result, outputs)
    title = [phrases.shortened(words.headline(result), 110), scene.caption(result, len(panels))]
    places[0].set_title("\n".join(filter(None, title)), loc="left", fontsize="medium", **PLAIN)
    _add_legends(places[: len(panels) + (outputs is not None)])
    return ax


def plot_change_map(explanations: Iterable[Result], ax: Axes | Figure | None = None) -> Axes:
    """Draw where the model needs change: a signed map by channel and time for each direction.

    A direction is from one class to another, or from one side into a range. The six with most
    answers are drawn, one below the other. Each has the mean of its valid changes, in each
    channel's spread, and its heading gives the value of full colour.
    Of many channels, it has those that change most.
    """
    found = change_summary.directions(as_results(explanations, "explanations"))
    if not found:
        raise ValueError("explanations must hold at least one valid change to map.")
    shown, times = found[:MAX_DIRECTIONS], _TimeAxis(found[0].times)
    blocks: list[Any] = []
    headings, labels = {}, {}
    for direction in shown:
        mean, top = direction.mean_change(), sum(map(len, blocks))
        rows = np.argsort(-np.nansum(mean**2, axis=1), kind="stable")[: MAX_MAP_ROWS // len(shown)]
        headings[top] = f"{phrases.shortened(direction.name, 70)}: {len(direction.results)} series"
        most = np.nanmax(np.abs(mean))
        headings[top] += f", up to {most:.2g} spreads"
        headings[top] += f"; top {len(rows)} of {len(mean)} channels" * (len(rows) < len(mean))
        for place, row in enumerate(np.sort(rows), top + 1):
            name = direction.channels[row]
            labels[place] = "" if len(mean) == 1 and name == 0 else phrases.channel_name(name)
        blocks += [np.full((1, mean.shape[1]), np.nan), mean[np.sort(rows)] / (most or 1.0)]
    grid = np.concatenate(blocks)
    if not isinstance(ax, Axes):
        ax = _figure(ax, 9, 1.5 + 0.22 * len(grid)).add_subplot()
    edges = np.arange(len(grid) + 1) - 0.5
    mesh = ax.pcolormesh(times.edges, edges, grid, cmap="RdBu_r", vmin=-1, vmax=1, rasterized=True)
    for place, heading in headings.items():
        look: Any = PLAIN | {"va": "bottom", "fontsize": "small", "weight": "bold"}
        ax.text(0, place + 0.4, heading, transform=ax.get_yaxis_transform(), **look)
    ax.set_yticks(
        list(labels), list(map(phrases.shortened, labels.values())), size="small", **PLAIN
    )
    ax.set_ylim(edges[-1], edges[0])
    ax.tick_params(left=False)
    ax.spines[["top", "left", "right"]].set_visible(False)
    times.label(ax, True)
    title = f"Where {sum(len(d.results) for d in shown)} counterfactuals change their series"
    if len(found) > len(shown):
        title += f", in the {len(shown)} commonest of {len(found)} directions"
    ax.set_title(title, loc="left", fontsize="medium")
    bar = ax.figure.colorbar(mesh, ax=ax, label="mean change", shrink=min(1.0, 12 / len(grid)))
    bar.set_ticks([-1, 0, 1], labels=["down", "none", "up"])
    return ax


class _TimeAxis:
    """Where each time step is drawn: at its own value if that is a rising number or date."""

    def __init__(self, times: Any) -> None:
        self._index = index = pd.Index(times)
        index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
        ordered = index.dtype.kind in "iufM" and index.is_monotonic_increasing and index.is_unique
        self._kind = index.dtype.kind if ordered else "O"
        if self._kind == "M":
            # In UTC, since local time runs backward when the clocks change.
            dates = pd.DatetimeIndex(index)
            self._zone = dates.tz
            self.centres = matplotlib.dates.date2num(np.asarray(dates, f"M8[{dates.unit}]"))
        else:
            self.centres = np.asarray(index if ordered else range(len(index)), dtype=float)
        steps = np.diff(self.centres) if len(index) > 1 else np.ones(1)
        self.edges = np.append(self.centres - np.append(steps[0], steps)[: len(index)] / 2, 0.0)
        self.edges[-1] = self.centres[-1] + steps[-1] / 2

    def spans(self, marked: Any) -> Any:
        """Return the start and width of each marked stretch."""
        ends = self.edges[stretches(marked)]
        return np.column_stack([ends[:, 0], ends[:, 1] - ends[:, 0]])

    def label(self, ax: Axes, show_name: bool, present: Any = None) -> None:
        """Set the ticks, and limits that leave out the steps before and after those `present`."""
        if self._kind == "M":
            locator = matplotlib.dates.AutoDateLocator(self._zone, maxticks=MAX_TIME_LABELS + 1)
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, self._zone))
        elif self._kind == "O":
            shown = range(0, len(self._index), -(-len(self._index) // MAX_TIME_LABELS))
            labels = [
                phrases.shortened(name, 12) for name in phrases.time_labels(self._index, shown)
            ]
            ax.set_xticks(self.centres[shown], labels, size="small", **PLAIN)
        elif self._kind != "f":
            ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        runs = stretches(present) if np.any(present) else np.array([[0, -1]])
        ax.set_xlim(self.edges[runs[0, 0]], self.edges[runs[-1, 1]])
        if show_name:
            ax.set_xlabel(
                phrases.shortened(
                    self._index.name or ("step" if is_default(self._index) else "time")
                ),
                **PLAIN,
            )


def _figure(figure: Figure | None, width: float, height: float) -> Figure:
    if figure is None:
        import matplotlib.pyplot as plt

        figure = plt.figure()
    figure.set_layout_engine("constrained")
    figure.set_size_inches(width, height)
    return figure


def _draw(
    ax: Axes, panel: scene.Panel, times: _TimeAxis, band: tuple[int, int] | None = None
) -> None:
    """Draw a panel over the whole Axes, or scaled into band ``(number, of how many)``."""
    lines = np.array([curve.values for curve in panel.curves])
    bottom, height = (band[0] / band[1], 1 / band[1]) if band else (0.0, 1.0)
    if band:
        lines -= np.nanmin(lines)
        lines = band[0] + 0.08 + 0.84 * lines / (np.nanmax(lines) or 1.0)
    else:
        ax.set_ylabel(panel.name, fontsize="small", **PLAIN)
    width = 1.6 if lines.shape[1] <= 400 else 1.0
    for line, (_, label, colour, share) in zip(lines, panel.curves):
        lone = scene.lone_points(line)
        dots: dict[str, Any] = {"marker": ".", "markevery": lone.tolist()} if lone.any() else {}
        ax.plot(times.centres, line, color=colour, lw=width * share, label=label, **dots)
    ax.fill_between(times.centres, *lines[-2:], color=scene.COUNTERFACTUAL, alpha=0.25, lw=0)
    for shade in panel.shades:
        look: dict[str, Any] = {"facecolor": shade.colour}
        if shade.is_hatched:
            look = {"facecolor": "none", "edgecolor": shade.colour, "hatch": "///"}
        look |= {"alpha": shade.opacity, "label": shade.label, "lw": 0, "zorder": 0}
        place = times.spans(shade.marked), (bottom, height * shade.height)
        ax.broken_barh(*place, transform=ax.get_xaxis_transform(), **look)


def _draw_outputs(ax: Axes, result: Result, panel: scene.Panel) -> None:
    outputs = _TimeAxis(pd.Index(result.output_names or range(len(result.label)), name="output"))
    _draw(ax, panel, outputs)
    for line in ax.lines:
        line.set_marker("." if len(result.label) <= 50 else "")
    bottom, top = scene.output_limits(result)
    low, high = np.repeat(np.clip(result.range_ends, bottom, top), 2, axis=1)
    look = {"color": scene.ALLOWED, "alpha": 0.15, "lw": 0, "zorder": 0, "label": "allowed range"}
    ax.fill_between(np.repeat(outputs.edges, 2)[1:-1], low, high, **look)  # type: ignore[arg-type]
    ax.set_ylim(bottom, top)
    outputs.label(ax, True)


def _add_legends(places: list[Axes]) -> None:
    """Name each line and shade once, beside the first panel that has it."""
    seen: set[str] = set()
    for place in places:
        handles, labels = place.get_legend_handles_labels()
        entries = {label: handle for handle, label in zip(handles, labels) if label not in seen}
        seen |= set(entries)
        order = sorted(entries, key=lambda label: LEGEND_ORDER.get(label.split()[0], 3))
        if order:
            legend = place.legend(
                [entries[label] for label in order],
                [scene.wrapped(label) for label in order],
                loc="upper left",
                bbox_to_anchor=(1.01, 1),
                fontsize="small",
                frameon=False,
                borderaxespad=0,
            )
            for text in legend.get_texts():
                text.set(**PLAIN)
