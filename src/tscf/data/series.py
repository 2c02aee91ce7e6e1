"""Read one series, or a batch, against the reference data's axes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats, Ints, is_pandas, to_floats
from tscf.data.axes import Axes, Series
from tscf.data.containers import (
    as_pandas,
    is_long,
    is_nested,
    is_xarray,
    native_frame,
    source_of,
    split_rows,
)
from tscf.data.names import (
    are_channels,
    are_steps,
    check_times,
    is_default,
    is_text,
    is_time_like,
    match,
)

# What users call an index or a dimension.
TIME_NAMES = {"time", "times", "t", "step", "steps", "timestep", "timestamp", "date", "datetime"}
CHANNEL_NAMES = {"channel", "channels", "sensor", "sensors", "variable", "feature", "features"}


@dataclass(frozen=True, eq=False)
class SeriesReader:
    """What a series must look like.

    Attributes
    ----------
    axes : Axes
        Those of the reference series.
    columns : pandas.Index or None
        The names of a series' values, if it is a row of a wide table.
    any_length : bool
        Whether series differ in length.
    has_times : bool
        Whether any index is one of times, as in a long table, and so must rise.
    """

    axes: Axes
    columns: Any = None
    any_length: bool = False
    has_times: bool = False

    def read(self, x: Any, name: str = "x", label: Any = None, keep: bool = True) -> Series:
        """Check one series, which errors call `name` and results `label`.

        With `keep`, its container is copied, so that an answer can go back in it.
        """
        if isinstance(x, list | tuple) and len(x) == 1 and getattr(x[0], "ndim", 0) == 2:
            x = x[0] if is_pandas(x[0]) else x
        table = as_pandas(x)
        if table is None:
            values = to_floats(x, name, gaps=True)
            axes = self._axes_for(values.shape, name)
            return Series(axes.to_grid(values), axes, label, source_of(x))
        if is_long(table) and self.columns is None:
            ids = table.index.droplevel(-1).unique()
            if len(ids) > 1:
                raise ValueError(f"{name} holds {len(ids)} series: call explain_batch.")
            table, label = table.droplevel(list(range(table.index.nlevels - 1))), ids.tolist()[0]
            check_times(table.index, f"{name} (id {label!r})")
        if self._is_row(x, table):
            picked, cells, axes = self._read_row(table, name)
            is_across = table.ndim == 2 and len(table) == 1
            own = table.index[0] if is_across else getattr(table, "name", None)
            label = own if label is None and is_pandas(x) else label
        else:
            picked, cells, axes = self._read_table(x, table, name)
        values = table_values(picked, name)
        if is_xarray(x) and getattr(x, "size", None) == values.size:
            axes = replace(axes, shape=x.shape)
        source = source_of(x, axes.to_grid(cells + 1) - 1) if keep else None
        return Series(axes.to_grid(values), axes, label, source)

    def read_batch(self, X: Any) -> list[Series]:
        """Check every series of a batch."""
        if not hasattr(X, "__len__"):
            X = list(X)
        X = X.toarray() if hasattr(X, "toarray") else X
        width = (
            X.shape[1] if self.columns is not None and len(getattr(X, "shape", ())) == 2 else None
        )
        is_apart = is_long(X, width) or (is_pandas(X) and is_nested(X)) or isinstance(X, dict)
        is_wide = not is_apart and (is_pandas(X) or native_frame(X) is not None)
        if not is_apart:
            self._check_batch(X, is_wide)
        rows = enumerate(split_rows(X, width))
        read = [self.read(row, f"X[{number}]", label) for number, (label, row) in rows]
        if not is_wide:
            return read
        # A row goes back as a table of one row, but as an array it has one axis.
        return [row._replace(axes=replace(row.axes, shape=row.axes.shape[1:])) for row in read]

    def _check_batch(self, X: Any, is_wide: bool) -> None:
        if is_wide:
            shape = X.shape
            if len(shape) == 2 and self.columns is None:
                refuse_long_columns(as_pandas(X), "X")
        elif is_xarray(X) or not len(X):
            shape = getattr(X, "shape", (0,))
        elif isinstance(X, list | tuple) or getattr(X, "dtype", None) == np.dtype(object):
            shape = (0,) if np.ndim(X[0]) else (len(X),)
        else:
            shape = to_floats(X, "X", gaps=True).shape
        if all(shape) and (len(shape) < 2 or (shape == self.axes.shape and self.axes.grid[0] > 1)):
            raise ValueError(f"X has shape {shape}, which is one series: call explain.")

    def _is_row(self, x: Any, table: Any) -> bool:
        """Tell whether the labels run along one axis, as in a row of a wide table."""
        if table.ndim == 1:
            return True
        is_flat = len(self.axes.shape) == 1 and is_default(self.axes.channels[:1])
        is_spelled = self.axes.positions is not None
        if is_pandas(x) and x.ndim == 2 and len(x) == 1 and is_nested(x):
            return False
        is_row = len(table) == 1 and (self.axes.grid[0] == 1 or self.columns is not None)
        return is_row or (table.shape[1] == 1 and (is_flat or is_spelled))

    def _read_row(self, table: Any, name: str) -> tuple[Any, Ints, Axes]:
        along = int(table.ndim == 2 and len(table) == 1)
        labels, cells = table.axes[along], np.arange(table.size).reshape(table.shape)
        order = None
        if self.columns is not None and not labels.equals(self.columns):
            order = match(labels, self.columns, name)
        if order is not None:
            table, cells, labels = table.take(order, along), cells.take(order, along), labels[order]
        elif (is_time_like(labels) or self.has_times) and self.columns is None:
            check_times(labels, name)
        axes = self._axes_for(table.shape, name)
        if axes.grid == (1, len(labels)) and not is_default(labels):
            axes = replace(axes, times=labels)
        return table, cells, axes

    def _read_table(self, x: Any, table: Any, name: str) -> tuple[Any, Ints, Axes]:
        """Read a table that has channels along one axis and times along the other."""
        channels, cells = self.axes.channels, np.arange(table.size).reshape(table.shape)
        by_time = has_time_rows(x, table, channels)
        if by_time is None:
            by_time = self.axes.channels_last or table.shape[1] == len(channels) == 1
        table, cells = (table, cells) if by_time else (table.T, cells.T)
        is_lone = len(channels) == table.shape[1] == 1
        if not is_lone and (order := match(table.columns, channels, name, strict=True)) is not None:
            table, cells = table.take(order, axis=1), cells[:, order]
        if (
            is_time_like(table.index)
            or self.has_times
            or str(table.index.name).lower() in TIME_NAMES
        ):
            check_times(table.index, name)
        elif is_text(self.axes.times) and not self.any_length:
            order = match(table.index, self.axes.times, name)
            table, cells = (table, cells) if order is None else (table.take(order), cells[order])
        as_held = table.shape if by_time else table.shape[::-1]
        if table.shape[1] != len(channels) or not (
            self.any_length or len(table) == len(self.axes.times)
        ):
            raise self._shape_error(as_held, name)
        if is_default(channels) and not is_default(table.columns):
            channels = tuple(table.columns)
        times = table.index
        if is_default(times) and times.name is None:
            times = np.arange(len(times)) if self.any_length else self.axes.times
        # A list of channels or a nested row has its channels first, though pandas turns it.
        if isinstance(x, list | tuple) or (is_pandas(x) and is_nested(x)):
            by_time, as_held = False, table.shape[::-1]
        axes = Axes(as_held, by_time, channels, times)
        return (table, cells, axes) if by_time else (table.T, cells.T, axes)

    def _axes_for(self, shape: tuple[int, ...], name: str) -> Axes:
        """Return the axes of a series without labels, which is laid out like the data's."""
        axes = self.axes
        if shape == axes.shape:
            return axes
        if self.any_length and shape and np.prod(shape) >= len(axes.channels):
            axes = replace(axes, times=np.arange(np.prod(shape) // len(axes.channels)))
        if shape and _squeezed(shape) == _squeezed(axes.shape) and not self.any_length:
            return replace(axes, shape=shape)
        if shape and _squeezed(shape) == _squeezed(axes.array_shape):
            return replace(axes, shape=shape, positions=None)
        raise self._shape_error(shape, name)

    def _shape_error(self, shape: tuple[int, ...], name: str) -> ValueError:
        axes = self.axes
        found = _squeezed(shape)
        expected = _squeezed(axes.array_shape)
        if found == expected[::-1]:
            hint = (
                "It looks transposed: transpose it, or lay out the data that way too and set "
                f"channels_last={not axes.channels_last}."
            )
        elif len(found) > len(expected) and found[len(found) - len(expected) :] == expected:
            is_batch = name == "x"
            hint = "It looks like a batch: call explain_batch." if is_batch else "Too many axes."
        else:
            hint = f"They have {axes.grid[0]} channel(s) of length {axes.grid[1]}."
        return ValueError(
            f"{name} has shape {shape}, but the reference series have {axes.shape}. {hint}"
        )


def has_time_rows(x: Any, table: Any, channels: tuple[Any, ...] = ()) -> bool | None:
    """Tell whether the rows of one series' table are times, if its container or labels say."""
    held_apart = isinstance(x, list | tuple | dict) or hasattr(x, "data_vars")
    if held_apart or (is_pandas(x) and (is_nested(x) or is_long(x))):
        return True
    for answer, (rows, columns) in ((True, table.axes), (False, table.axes[::-1])):
        if (
            are_steps(rows)
            or (are_channels(columns) and not is_text(rows))
            or str(rows.name).lower() in TIME_NAMES
            or str(columns.name).lower() in CHANNEL_NAMES
            or (is_text(channels) and set(channels) & set(columns))
        ):
            return answer
    return True if native_frame(x) is not None else None


def refuse_long_columns(table: Any, name: str) -> None:
    """Refuse a table with a row for each time whose ids and times are still columns."""
    kinds = {label: dtype.kind for label, dtype in table.dtypes.items()}
    times = [label for label in kinds if kinds[label] in "mM"]
    times += [label for label in kinds if str(label).lower() in TIME_NAMES - {"t"}]
    ids = [label for label in kinds if str(label).lower().split("_")[-1] == "id"]
    ids += [label for label in kinds if kinds[label] in "OUT"]
    if is_time_like(table.index) and ids and not times:
        line = f"set_index({ids[0]!r}, append=True).swaplevel()"
    elif ids := [label for label in ids if label not in times[:1]]:
        time = times[0] if times else next((other for other in ids if other != ids[0]), None)
        if time is None or table[ids[0]].is_unique:
            return
        line = f"set_index([{ids[0]!r}, {time!r}])"
    else:
        return
    raise ValueError(
        f"{name} looks like a long table, with a row for each time. Index it by id and time: "
        f"table.{line}. A table of another library needs to_pandas() first."
    )


def table_values(table: Any, name: str) -> Floats:
    """Return a table's values, or name a column that holds something else."""
    try:
        return to_floats(table, name, gaps=True)
    except ValueError:
        for label, column in table.items() if table.ndim == 2 else ():
            if column.dtype.kind not in "biuf":
                to_floats(column, f"Column {label!r} of {name}", gaps=True)
        raise


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
