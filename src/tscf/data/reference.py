"""Read the reference data, in any container."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tscf.data.arrays import Bools, Floats, Ints, channel_spread, is_pandas, to_floats
from tscf.data.axes import Axes, Series
from tscf.data.columns import grid_of_columns
from tscf.data.containers import (
    as_pandas,
    id_name,
    is_long,
    is_nested,
    is_xarray,
    native_frame,
    split_rows,
)
from tscf.data.gaps import fill_gaps, find_padding, missing_points, resample, stack_padded
from tscf.data.invariants import Relation, constant_channels, linear_relations
from tscf.data.names import is_default, is_text
from tscf.data.series import SeriesReader, has_time_rows, refuse_long_columns, table_values

# More channels than this with a single step are far more likely a series in Keras's layout.
MAX_STATIC_CHANNELS = 7

Container = Literal["array", "wide", "list", "frames", "long", "nested", "xarray"]


class Habits(NamedTuple):
    """What a model declares about its input, which settles how an unlabelled table is read."""

    n_features: int | None = None
    frames_have_time_rows: bool = False
    arrays_have_time_rows: bool = False


@dataclass(frozen=True, eq=False)
class Reference:
    """The reference series.

    Attributes
    ----------
    given : ndarray of shape (n, C, T)
        As the user gave them: NaN at gaps and past a series' end, and with their padding.
    reader : SeriesReader
        Reads further series like them.
    container, template
        How they were held, which is how the user's own pipeline takes them, and one such series.
    y : ndarray or None
        The true labels, or the true values as ``(n, outputs)``.
    names, times, lengths
        Each series' label, time labels and length, where those differ between series.
    pad_value : float or None
    id_name, output_names
        What the user calls a series, and the columns of y.
    """

    given: Floats
    reader: SeriesReader
    container: Container = "array"
    template: Any = None
    y: NDArray[Any] | None = None
    names: list[Any] | None = None
    times: list[Any] | None = None
    lengths: Ints | None = None
    pad_value: float | None = None
    id_name: str = ""
    output_names: tuple[Any, ...] = ()
    _combinations: dict[tuple[int, ...], Floats] = field(default_factory=dict)

    @property
    def axes(self) -> Axes:
        """The shape and names of a series; of the longest, if they differ."""
        return self.reader.axes

    @cached_property
    def observed(self) -> Floats:
        """The series with NaN wherever they have no value, padding included."""
        missing = missing_points(self.given, self.axes, self.pad_value)
        return np.where(missing, np.nan, self.given) if missing.any() else self.given

    @cached_property
    def series(self) -> Floats:
        """The series at one length and with their gaps filled, for statistics and probes."""
        observed = self.observed
        if self.lengths is not None:
            observed = resample(observed, self.lengths, observed.shape[2])
        return fill_gaps(observed, self.range[0])

    @cached_property
    def range(self) -> tuple[Floats, Floats]:
        """Each channel's ``(C, 1)`` least and greatest value."""
        low, high = (np.nan_to_num(end.reduce(self.observed, (0, 2))) for end in (np.fmin, np.fmax))
        return low[:, None], high[:, None]

    @cached_property
    def scale(self) -> Floats:
        """Each channel's ``(C, 1)`` spread."""
        return channel_spread(self.observed)

    @cached_property
    def is_whole(self) -> Bools:
        """Whether each channel holds whole numbers only."""
        whole = ~(self.observed[0] % 1 > 0).any(axis=1)  # Most data fails on its first series.
        whole[whole] = ~(self.observed[:, whole] % 1 > 0).any(axis=(0, 2))
        return whole

    @cached_property
    def is_constant(self) -> Bools:
        """Whether each channel is constant within every series."""
        return constant_channels(self.observed)

    @cached_property
    def relations(self) -> tuple[Relation, ...]:
        """The linear relations between channels that hold at every step of every series."""
        return linear_relations(self.observed)

    def combinations(self, channels: tuple[int, ...]) -> Floats:
        """Return the distinct rows of values that these channels take together at one step."""
        if channels not in self._combinations:
            steps = self.observed[:, channels].swapaxes(1, 2).reshape(-1, len(channels))
            self._combinations[channels] = np.unique(steps[~np.isnan(steps).any(axis=1)], axis=0)
        return self._combinations[channels]

    def take(self, rows: Ints) -> Floats:
        """Return some of `given`, without a copy if that is all of it."""
        return self.given if np.array_equal(rows, np.arange(len(self.given))) else self.given[rows]

    def rows(self, rows: Ints) -> Floats | list[Series]:
        """Return some series as a model is to get them, each with its own times if it has any."""
        if self.times is None:
            return self.take(rows)
        return [
            Series(
                self.given[row, :, : len(self.times[row])],
                replace(self.axes, times=self.times[row]),
            )
            for row in rows
        ]


def read_reference(
    data: Any,
    channels_last: bool = False,
    channel_names: Sequence[Any] | None = None,
    pad_value: float | str | None = "auto",
    habits: Habits | None = None,
) -> Reference:
    """Read ``X`` or ``(X, y)``."""
    (X, y), habits = _split_labels(data), habits or Habits()
    shape: Any = getattr(X, "shape", ())
    if habits.arrays_have_time_rows and len(shape) == 3:
        channels_last |= channel_names is None or len(channel_names) == shape[2]
    reference = _read_collection(X, channels_last, habits)
    axes = reference.axes
    if channel_names is not None:
        names = tuple(channel_names)
        if len(names) == 1 and axes.positions is not None:  # The columns are no lags after all.
            axes = Axes(axes.shape, channels_last, names, reference.reader.columns)
            reference = replace(
                reference, given=axes.to_grids(reference.axes.from_grids(reference.given))
            )
        if isinstance(channel_names, str) or not len(set(names)) == len(names) == axes.grid[0]:
            raise ValueError(
                f"channel_names must hold {axes.grid[0]} different names; got {channel_names!r}."
            )
        if is_text(axes.channels) and set(names) & set(axes.channels) and names != axes.channels:
            raise ValueError(f"channel_names is {names}, but data calls them {axes.channels}.")
        axes = replace(axes, channels=names)
    return replace(
        reference,
        reader=replace(reference.reader, axes=axes),
        y=None if y is None else _read_y(y, reference),
        id_name=id_name(X),
        output_names=_output_names(y),
        pad_value=find_padding(reference.given) if isinstance(pad_value, str) else pad_value,
    )


def _read_collection(X: Any, channels_last: bool, habits: Habits) -> Reference:
    if isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1:
        X = list(X)
    if (
        isinstance(X, dict)
        or is_xarray(X)
        or is_long(X, habits.n_features)
        or (is_pandas(X) and is_nested(X))
    ):
        return _read_each(X, channels_last)
    if isinstance(X, list | tuple) and X:
        is_ragged = len({np.shape(row) for row in X if hasattr(row, "__len__")}) > 1
        if is_ragged or as_pandas(X[0]) is not None:
            return _read_each(
                X, channels_last or (habits.frames_have_time_rows and is_pandas(X[0]))
            )
    elif (table := as_pandas(X)) is not None and table.ndim == 2 and table.size:
        return _read_wide(X, table, channels_last)
    values = to_floats(X, "data", gaps=True)
    if values.ndim not in (2, 3) or not values.size:
        raise ValueError(
            f"data must be X or (X, y), with a non-empty X of shape (n, T) or (n, C, T); "
            f"got shape {values.shape}."
        )
    if not channels_last and values.shape[2:] == (1,) and values.shape[1] > MAX_STATIC_CHANNELS:
        raise ValueError(
            f"data has shape {values.shape}: {values.shape[1]} channels of one step. "
            "For (n, T, 1), set channels_last=True; for one step, give (n, 1, C) that way."
        )
    axes = _plain_axes(values.shape[1:], channels_last)
    return Reference(axes.to_grids(values), SeriesReader(axes))


def _read_wide(X: Any, table: Any, channels_last: bool) -> Reference:
    """Read a table with a row for each series."""
    refuse_long_columns(table, "data")
    values, columns = table_values(table, "data"), table.columns
    channels, times, positions = grid_of_columns(columns, channels_last) or ((0,), columns, None)
    axes = Axes(values.shape[1:], channels_last, channels, times, positions)
    names = None if is_default(table.index) and not id_name(table) else table.index.tolist()
    template = None if is_pandas(X) else native_frame(X)[:1].to_native()
    return Reference(
        axes.to_grids(values), SeriesReader(axes, columns), "wide", template, None, names
    )


def _read_each(X: Any, channels_last: bool) -> Reference:
    """Read a collection whose series have their own labels or lengths."""
    rows = list(split_rows(X))
    if not rows:
        raise ValueError("data must be X or (X, y), with a non-empty X.")
    first, table = rows[0][1], as_pandas(rows[0][1])
    container: Container = "frames"
    columns = None
    if table is None:
        container, axes = "list", _plain_axes(np.shape(first), channels_last)
    elif table.ndim == 1:
        axes = _plain_axes(table.shape, channels_last)
        columns = table.index if is_text(table.index) and not is_long(table) else None
    else:
        by_time = has_time_rows(first, table)
        by_time = channels_last if by_time is None else by_time
        times, channels = table.axes if by_time else table.axes[::-1]
        times = times if times.nlevels == 1 and is_text(times) else np.arange(len(times))
        axes = Axes(table.shape, by_time, tuple(channels), times)
    if is_xarray(X):
        container = "xarray"
    elif is_pandas(X):
        container = "long" if is_long(X) else "nested"

    reader = SeriesReader(axes, columns, any_length=columns is None and not is_text(axes.times))
    read = [
        reader.read(row, f"data[{number}]", name, keep=not number)
        for number, (name, row) in enumerate(rows)
    ]
    given, lengths = stack_padded([series.values for series in read])
    is_ragged, longest = bool(np.ptp(lengths)), read[lengths.argmax()].axes
    names, times = [series.name for series in read], [series.axes.times for series in read]
    if is_ragged or not all(np.array_equal(own, times[0]) for own in times):
        longest = replace(longest, times=np.arange(lengths.max()))
    if container in ("long", "nested") and len(longest.shape) == 2:
        # No array was given, so one is laid out as the option says.
        shape = longest.grid[::-1] if channels_last else longest.grid
        longest = replace(longest, shape=shape, channels_last=channels_last)
    return Reference(
        given,
        SeriesReader(longest, columns, is_ragged, container == "long"),
        container,
        read[0].source.template if read[0].source else None,
        names=None if None in names or (is_default(names) and not id_name(X)) else names,
        times=times,
        lengths=lengths if is_ragged else None,
    )


def _plain_axes(shape: tuple[int, ...], channels_last: bool) -> Axes:
    if len(shape) not in (1, 2) or not all(shape):
        raise ValueError(f"Each series in data must be (T,) or (C, T); got shape {shape}.")
    n_channels, length = (1, *shape) if len(shape) == 1 else shape[:: -1 if channels_last else 1]
    return Axes(shape, channels_last, tuple(range(n_channels)), np.arange(length))


def _split_labels(data: Any) -> tuple[Any, Any]:
    """Tell ``(X, y)`` from two series, and refuse the inputs of a network that takes several."""
    if not (isinstance(data, tuple | list) and len(data) in (2, 3)):
        return data, None
    depths = [_depth(part) for part in data]
    if len(data) == 2 and data[1] is None:
        return data[0], None
    is_pair = len(data) == 2 and depths[0] > 1 and depths[1] < 3
    if is_pair and (isinstance(data, tuple) or depths[0] > depths[1] or not _alike(*data)):
        X = data[0]
        if isinstance(X, list | tuple) and len(X) in (2, 3) and len(X) != len(data[1]):
            _split_labels(X)
        return X, data[1]
    if max(depths) > 2:
        raise ValueError(
            f"data holds {len(data)} batches, as for a network with several inputs. Only one input "
            "can be explained: pass its series, and a function that supplies the others."
        )
    return data, None


def _depth(values: Any) -> int:
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        return 1 + (_depth(values[0]) if values else 0)
    if is_pandas(values) and is_long(values):
        return 3
    return len(getattr(values, "shape", getattr(values, "dims", ())))


def _alike(first: Any, second: Any) -> bool:
    """Tell whether the second of two tables is a series like the first, and not its labels."""
    if np.shape(first) == np.shape(second):
        return True
    values = np.asarray(second)
    return not (
        len(first) == len(second)
        and (values.shape[1] == 1 or values.dtype.kind in "OU" or np.isin(values, (0, 1)).all())
    )


def _output_names(y: Any) -> tuple[Any, ...]:
    names = getattr(y, "columns", [getattr(y, "name", None)])
    return tuple(names) if all(isinstance(name, str) and name for name in names) else ()


def _read_y(y: Any, reference: Reference) -> NDArray[Any]:
    """Return one label a series, or a table of values."""
    import pandas as pd

    names = reference.names or list(range(len(reference.given)))
    if is_pandas(y) and reference.container == "long":
        if y.index.nlevels > 1:
            by_id = y.groupby(level=list(range(y.index.nlevels - 1)), sort=False)
            if np.any(by_id.nunique() > 1):
                raise ValueError("y must hold one label for each id, but it changes within an id.")
            y = by_id.first()
        if y.index.is_unique and set(names) <= set(y.index):
            y = y.loc[names]
        elif not is_default(y.index):
            raise ValueError("y is matched to the table by id, but it lacks some of the ids.")
    labels = np.asarray(y.detach().cpu() if hasattr(y, "detach") else y)
    if labels.ndim == 0 or len(labels) != len(names):
        raise ValueError(
            f"data has {len(names)} series but {labels.size if labels.ndim < 2 else len(labels)} "
            "labels. X must have one row a series, or be indexed by (id, time)."
        )
    labels = labels.reshape(len(labels), -1)
    if (missing := pd.isna(np.array(y, object) if isinstance(y, list) else labels)).any():
        raise ValueError(
            f"y has a missing label in row {np.argwhere(missing)[0, 0]}. Drop that series, "
            "or leave y out."
        )
    if labels.shape[1] == 1:
        return labels[:, 0]
    values = to_floats(labels, "y")
    is_one_hot = values.min() >= 0 and np.allclose(values.sum(axis=1), 1)
    return values.argmax(axis=1) if is_one_hot else values
