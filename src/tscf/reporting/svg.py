"""Draw a result as inline SVG, since matplotlib is too slow for a thousand of them."""

from html import escape
from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.data.changes import stretches
from tscf.reporting import phrases, scene
from tscf.result import Result

MAX_PANELS = 3
# In the SVG's own units, which are about a pixel: the area of the curves and the room around it.
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 800, 120, 60, 10, 18, 20
N_TICKS = 5
# A longer series is cut into this many parts, and only each part's extremes are drawn.
MAX_PARTS = 300

STYLE = """
figure { margin: 8px 0 0 }
figure svg { display: block; width: 100%; font-size: 11px; fill: #555; overflow: visible }
figure path { fill: none; stroke-linejoin: round; stroke-linecap: round }
figcaption { font-size: 13px; color: #444 }
figcaption span { display: inline-block; margin-right: 16px }
figcaption i { display: inline-block; width: 20px; margin-right: 5px; vertical-align: middle }
"""


def picture(result: Result) -> str:
    """Return a ``<figure>`` with the channels that changed most, and a legend."""
    panels, outputs = scene.panels(result, MAX_PANELS), scene.outputs(result)
    parts = [_panel(panel, result.axes.times, panel is panels[-1]) for panel in panels]
    keys = {}
    for panel in panels + ([outputs] if outputs else []):
        for curve in filter(lambda curve: curve.label, panel.curves[::-1]):
            keys[curve.label] = f"height:{2.6 * curve.width:.1f}px;background:{curve.colour}"
    for shade in (shade for panel in panels for shade in panel.shades):
        keys[shade.label] = f"height:10px;background:{shade.colour};opacity:{_opacity(shade) + 0.1}"
    if outputs is not None:
        steps = result.output_names or range(len(result.label))
        parts.append(_panel(outputs, steps, True, scene.output_limits(result), result.range_ends))
        keys["allowed range"] = f"height:10px;background:{scene.ALLOWED};opacity:.25"
    legend = [f'<span><i style="{look}"></i>{escape(label)}</span>' for label, look in keys.items()]
    legend.append(f"<span>{scene.caption(result, len(panels))}</span>")
    return f"<figure>{''.join(parts)}<figcaption>{''.join(legend)}</figcaption></figure>"


def _panel(
    panel: scene.Panel, times: Any, has_ticks: bool, limits: Any = None, allowed: Any = ()
) -> str:
    lines = np.array([curve.values for curve in panel.curves])
    finite, length = lines[np.isfinite(lines)], lines.shape[1]
    low, high = limits or ((finite.min(), finite.max()) if finite.size else (0.0, 0.0))
    width = WIDTH / length

    def y_of(values: Any) -> Any:
        return HEIGHT * (0.96 - 0.92 * (values - low) / ((high - low) or 1.0))

    def box(start: int, stop: int, top: float, bottom: float, colour: str, opacity: float) -> str:
        return (
            f'<rect x="{start * width:.1f}" y="{top:.1f}" width="{(stop - start) * width:.1f}" '
            f'height="{bottom - top:.1f}" fill="{colour}" opacity="{opacity}"/>'
        )

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="none" stroke="#ddd"/>']
    for shade in panel.shades:
        look = HEIGHT * (1 - shade.height), HEIGHT, shade.colour, _opacity(shade)
        parts += [box(start, stop, *look) for start, stop in _coarse(shade.marked)]
    for step, (bottom, top) in enumerate(np.clip(y_of(np.transpose(allowed)), 0, HEIGHT)):
        parts.append(box(step, step + 1, top, bottom, scene.ALLOWED, 0.15))
    # The original is drawn over the counterfactual, which so needs drawing only where they differ.
    lines[-2, np.convolve(lines[-2] != lines[-1], [1, 1, 1])[1:-1] == 0] = np.nan
    for curve, line in zip(panel.curves, lines):
        parts.append(
            f'<path d="{_path(y_of(line), width)}" stroke="{curve.colour}" '
            f'stroke-width="{1.8 * curve.width:.1f}"/>'
        )
        if (lone := scene.lone_points(line)).any():
            dots = _path(y_of(np.where(lone, line, np.nan)), width)
            parts.append(f'<path d="{dots}" stroke="{curve.colour}" stroke-width="5"/>')
    parts.append(f'<text y="-5" fill="#222">{escape(panel.name.replace(chr(10), ", "))}</text>')
    digits = (
        3 + int(np.clip(np.log10((abs(high) + abs(low)) / (high - low)), 0, 4)) if high > low else 3
    )
    for value in {low, high}:
        parts.append(
            f'<text x="-5" y="{y_of(value) + 4:.0f}" text-anchor="end">{value:.{digits}g}</text>'
        )
    steps = np.unique(
        np.linspace(0, length - 1, length if length <= 8 else N_TICKS).round().astype(int)
    ).tolist()
    for step, label in zip(steps, phrases.time_labels(times, steps) if has_ticks else ()):
        x, anchor = (step + 0.5) * width, "middle"
        anchor = "end" if x > 0.97 * WIDTH else anchor
        parts.append(
            f'<path d="M{x:.0f} {HEIGHT}v4" stroke="#999"/><text x="{x:.0f}" y="{HEIGHT + 15}" '
            f'text-anchor="{anchor}">{escape(phrases.shortened(label, 26))}</text>'
        )
    frame = f"{-LEFT} {-TOP} {LEFT + WIDTH + RIGHT} {TOP + HEIGHT + (BOTTOM if has_ticks else 2)}"
    return f'<svg viewBox="{frame}" role="img" aria-label="Before and after">{"".join(parts)}</svg>'


def _path(y: Floats, width: float) -> str:
    """Return path data that breaks at each gap. A lone point shows by its round cap."""
    known, steps = np.isfinite(y), np.arange(len(y))
    if len(y) > 2 * MAX_PARTS:
        size = -(-len(y) // MAX_PARTS)
        parts = np.pad(y, (0, -len(y) % size), constant_values=np.nan).reshape(-1, size)
        extremes = [np.nan_to_num(sign * parts, nan=np.inf).argmin(axis=1) for sign in (1, -1)]
        steps = np.unique(extremes + size * np.arange(len(parts)))
    steps = steps[known[steps]]
    is_start = np.diff(np.cumsum(~known)[steps], prepend=-1) > 0
    points = zip(((steps + 0.5) * width).tolist(), y[steps].tolist(), is_start.tolist())
    return "".join(f"M{x:.1f} {y:.1f}h0" if new else f"L{x:.1f} {y:.1f}" for x, y, new in points)


def _coarse(marked: Any) -> list[list[int]]:
    """Return the marked stretches, joined where they are less than a part apart."""
    size = 1 if len(marked) <= 2 * MAX_PARTS else -(-len(marked) // MAX_PARTS)
    runs = stretches(np.logical_or.reduceat(marked, np.arange(0, len(marked), size)))
    return np.minimum(size * runs, len(marked)).tolist()


def _opacity(shade: scene.Shade) -> float:
    return shade.opacity / 4 if shade.is_hatched else shade.opacity
