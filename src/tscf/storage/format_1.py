"""Read format 1, which release 0.2.0 wrote.

That format holds the records of that release by the position of their parts, and whole containers
of the user's. The signatures below are the only description of it, so they never change. Each body
converts to what the library uses today.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tscf.data.axes import Axes
from tscf.data.codecs import CODECS
from tscf.data.layout import Layout
from tscf.data.sample import Container
from tscf.explanation import Explanation
from tscf.result import DataForm, Donor, Piece, excerpts_of
from tscf.storage.encoding import Decoder

# The fields that have the same name and meaning today.
UNCHANGED = (
    *("counterfactual", "label", "original", "original_label", "target", "status", "method"),
    *("original_confidence", "confidence", "seconds", "axes", "editable", "missing", "scale"),
    *("robustness", "required_robustness", "is_graded", "classes", "n_models", "model_rows"),
    *("reason", "objective", "lower_bound", "weights", "pieces", "step_weights", "notes"),
    *("name", "source", "form", "id_name", "output_names", "noise_survival"),
)
# The column types of polars and Arrow that were kept. Any other is inferred from its values.
NUMBERS = ("Float32", "Float64", *(f"{u}Int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)))


def read(record: dict[str, Any], decode: Decoder) -> Explanation:
    """Return the explanation that one record stands for, given a decoder with `BUILDERS`."""
    fields = {name: decode(record[name], True) for name in UNCHANGED}
    # That release may have made a probability up from raw scores, so it is said as a score.
    scores = fields["original_confidence"], fields["confidence"]
    changed = fields["axes"].to_grid(np.abs(fields["counterfactual"] - fields["original"]) > 0)
    weights, donors = fields["weights"], []
    for rank, (row, name, values, times) in enumerate(decode(record["donors"], True)):
        followed = changed if weights is None else changed & (weights[rank, :, None] != 0)
        donors.append(Donor(row, name, excerpts_of(row, values, times, fields["pieces"], followed)))
    container, form = fields.pop("source"), fields.pop("form")
    # It did not keep the pad value, but any padded step of x shows it.
    padding = fields["axes"].to_grid(fields["original"])[0, fields["missing"].all(axis=0)]
    if form is not None and not np.isnan(padding).all():
        form = form._replace(pad_value=float(np.nanmax(padding)))
    return Explanation.from_flat(
        **fields,
        container=container,
        form=form,
        meta=decode(record["meta"]),
        donors=tuple(donors),
        scores=None if np.isnan(scores).any() else (fields["target"], *scores),
    )


def _axes(shape: Any, channels_last: bool, channels: Any, times: Any, positions: Any) -> Axes:
    return Axes(
        shape=shape,
        channels_last=channels_last,
        channels=channels,
        times=times,
        positions=positions,
    )


def _piece(channel: int, start: int, stop: int, row: int, source_start: int, weight: float) -> Any:
    return Piece(channel, start, stop, row, source_start, weight)


def _donor(row: int, name: Any, values: Any, times: Any) -> Any:
    """Return a whole reference series, which `read` cuts down to what the answer follows."""
    return row, name, values, times


def _source(template: Any, cells: Any, keeps_float32: bool) -> Container | None:
    """Convert the container that x came in.

    `template` is that container, emptied if it was an array, a list or a tensor. `cells` is where
    each ``(C, T)`` point stands in it, as a flattened pandas table, or None if it has no labels.
    """
    # It was no plain data, or its library is not installed.
    if template is None or isinstance(template, str):
        return None
    return replace(Container.of(template, cells), keeps_types=keeps_float32)


def _reader(axes: Axes, columns: Any, any_length: bool, has_times: bool) -> Layout:
    return Layout(replace(axes, columns=columns), any_length=any_length)


def _form(layout: Any, container: str, template: Any, output: str, batch_size: int | None) -> Any:
    """Convert how the reference data was held; `template` is one of its series, or None."""
    name = {"frames": "list", "wide": "pandas" if template is None else "narwhals"}
    codec = CODECS[name.get(container, container)]
    if template is not None and not isinstance(template, str):
        layout = replace(layout, codec=codec.name, template=codec.template(template))
    elif codec.name in ("list", "pandas"):
        layout = replace(layout, codec=codec.name)
    return DataForm(layout, output, batch_size, channels_last=layout.axes.channels_last)


def _table(backend: str, names: tuple[str, ...], columns: list[tuple[Any, str]]) -> Any:
    import narwhals as nw

    library: Any = {"polars": "polars", "pyarrow": "pyarrow"}[backend]
    kinds = {name: getattr(nw, name)() for name in NUMBERS}
    schema = {name: kinds.get(dtype) for name, (_, dtype) in zip(names, columns)}
    cells = {name: values for name, (values, _) in zip(names, columns)}
    return nw.from_dict(cells, schema, backend=library).to_native()


def _tensor(values: np.ndarray, dtype: str) -> Any:
    import torch

    kinds = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
    return torch.as_tensor(values).to(kinds[dtype])


def _data_array(values: Any, coords: Any, dims: Any, name: Any, attrs: Any) -> Any:
    import xarray

    return xarray.DataArray(values, coords, dims, name, attrs)


def _dataset(variables: Any, coords: Any, attrs: Any) -> Any:
    import xarray

    return xarray.Dataset(variables, coords, attrs)


def _if_installed(build: Callable[..., Any]) -> Callable[..., Any]:
    """Return a builder that gives None where the reader of a file lacks the library."""

    def built(*parts: Any) -> Any:
        try:
            return build(*parts)
        except ImportError:
            return None

    return built


# The tags that only this format has.
BUILDERS: dict[str, Callable[..., Any]] = {
    "axes": _axes,
    "piece": _piece,
    "donor": _donor,
    "source": _source,
    "reader": _reader,
    "form": _form,
    "table": _if_installed(_table),
    "tensor": _if_installed(_tensor),
    "data_array": _if_installed(_data_array),
    "dataset": _if_installed(_dataset),
}
