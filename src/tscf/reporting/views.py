"""The `Views` of an explanation. Those that need a slow import load on first use."""

from typing import Any

from tscf.contract.result import Result
from tscf.reporting.plain import to_dict
from tscf.reporting.words import describe

__all__ = ["describe", "plot", "to_dict", "to_html"]


def to_html(result: Result) -> str:
    """Return a result's words and picture for a notebook."""
    from tscf.reporting.page import notebook_view

    return notebook_view(result)


def plot(result: Result, ax: Any, max_channels: int) -> Any:
    """Draw a result with matplotlib."""
    from tscf.plotting import plot_explanation

    return plot_explanation(result, ax, max_channels=max_channels)
