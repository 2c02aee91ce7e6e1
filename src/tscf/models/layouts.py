"""Work out how a model takes a batch: from what it declares, or else from the user's container."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.arrays import not_finite
from tscf.data.columns import grid_of_columns
from tscf.data.layout import Batch, Layout
from tscf.data.names import is_text, match
from tscf.data.reference import Reference
from tscf.models.declared import is_keras, is_torch_module, library


def find_layout(
    model: Any,
    call: Callable[[Any], Any],
    reference: Reference,
    name: str = "model",
    sample: Batch | None = None,
) -> tuple[Layout, Any]:
    """Return the first plausible layout in which `call` takes reference series, and its output."""
    errors = []
    if sample is None:
        sample = reference.rows(sample_rows(reference))
    for layout in _candidates(getattr(model, "__self__", model), reference):
        # skorch, and frozen TorchScript, do not cast their input.
        for typed in (layout, replace(layout, dtype=np.float32)):
            try:
                output = call(typed.for_model(sample))
                if typed.has_times and np.shape(output)[:1] != (len(sample),):
                    raise ValueError(f"it gave {len(output)} outputs for {len(sample)} series")
                return typed, output
            except Exception as error:  # The first, in the likeliest layout, is raised below.
                errors.append(error)
    if reference.lengths is not None:
        raise ValueError(
            f"data holds series of unequal length, {reference.lengths.max()} and "
            f"{reference.lengths.min()}, and {name} does not take them. Pad, cut or resample them "
            f"to one length. It said: {errors[0]}"
        ) from errors[0]
    refuse_gaps(reference, errors[0])
    axes = reference.axes
    is_built = reference.container in ("long", "nested") and axes.grid[0] > 1
    hint = f" (channels_last={not axes.channels_last} would turn them)" if is_built else ""
    raise ValueError(
        f"{name} failed on reference series of shape {axes.shape}{hint}: {errors[0]}"
    ) from errors[0]


def sample_rows(reference: Reference) -> Any:
    """Return a few rows that show a model the data at its hardest: with gaps, and unequal."""
    gaps = np.isnan(reference.given).sum(axis=(1, 2))
    return np.unique([gaps.argmin(), gaps.argmax(), *range(min(3, len(gaps)))])


def refuse_gaps(reference: Reference, cause: Exception | None = None) -> None:
    """Blame a model's failure on the data's first gap, if it has any."""
    gaps = np.isnan(reference.given)
    if reference.lengths is not None:
        gaps &= np.arange(gaps.shape[2]) < reference.lengths[:, None, None]
    if gaps.any():
        values, gaps = (reference.axes.from_grids(part) for part in (reference.given, gaps))
        raise not_finite(values, gaps, "data") from cause


def _candidates(model: Any, reference: Reference) -> list[Layout]:
    axes, container, columns = reference.axes, reference.container, reference.reader.columns
    own = Layout(
        axes, container, columns, reference.template, max(reference.times or [()], key=len)
    )
    if reference.lengths is not None:
        arrays = [Layout(axes, "list")]
    else:
        arrays = [Layout(axes), Layout(replace(axes, shape=(int(np.prod(axes.shape)),)))]
    if library(model) in ("aeon", "sktime"):
        # Both read an array as (n, C, T), and aeon reads its frames that way too.
        panel = replace(axes, shape=axes.grid, channels_last=False, positions=None)
        is_panel = container in ("array", "list") and len(axes.shape) == 2
        is_sktime_table = library(model) == "sktime" and own.has_times and container != "xarray"
        if is_panel or is_sktime_table:
            return [own]
        return [Layout(panel, arrays[0].container), *arrays[1:] * (container == "wide")]
    n_features = getattr(model, "n_features_in_", None)
    if reference.lengths is None and n_features == arrays[1].axes.shape[0]:
        return [_flat(arrays[1], own, getattr(model, "feature_names_in_", None))]
    if is_keras(model) or is_torch_module(model):
        return _for_network(model, arrays, container not in ("array", "list"))
    if container == "wide":
        return [own, arrays[0]]
    return [own, *arrays] if container != "array" else arrays[: len(axes.shape)]


def _flat(flat: Layout, own: Layout, names: Any) -> Layout:
    """Return the layout for a model of flat features, in the order of its own names."""
    if names is None:
        return flat
    import pandas as pd

    order, what = None, "data, against the model's feature names,"
    if own.columns is not None and is_text(own.columns):
        # LightGBM stores a name's spaces as underscores.
        spelling = {str(label).replace(" ", "_"): label for label in own.columns}
        names = [name if name in own.columns else spelling.get(name, name) for name in names]
        order = match(own.columns, names, what)
    elif is_text(own.axes.channels) and (spelled := grid_of_columns(pd.Index(names), False)):
        channels, steps, positions = spelled
        if steps.name == "lag" and steps.is_monotonic_increasing:  # Lag 0 is the last step.
            positions = positions[:, ::-1]
        if positions.shape == own.axes.grid and set(channels) == set(own.axes.channels):
            positions = positions[[channels.index(channel) for channel in own.axes.channels]]
            return Layout(replace(flat.axes, positions=positions), "wide", names)
    if order is None:
        template = own.template if own.container == "wide" else None
        return Layout(flat.axes, "wide", pd.Index(names), template)
    positions = flat.axes.to_grid(np.argsort(order) + 1) - 1
    return Layout(replace(flat.axes, positions=positions), "wide", names, own.template)


def _for_network(model: Any, arrays: list[Layout], from_tables: bool) -> list[Layout]:
    """Return a network's layouts. A table becomes the array that a Keras input declares."""
    declared = getattr(model, "input_shape", None) if is_keras(model) else None
    if isinstance(declared, list | dict):
        raise ValueError(
            "model has several inputs, and only one can be explained. Pass a function of that "
            "input which supplies the others."
        )
    axes, container = arrays[0].axes, arrays[0].container
    if not from_tables:
        return arrays
    is_last = axes.channels_last
    if declared is not None and len(declared) == 3 and np.ptp(axes.grid):
        is_last = declared[2] == axes.grid[0]
    shape = axes.grid[::-1] if is_last else axes.grid
    panel = Layout(replace(axes, shape=shape, channels_last=is_last, positions=None), container)
    return [panel, *arrays] if declared is not None and len(declared) == 3 else [*arrays, panel]
