"""Lay a batch out as a model takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tscf.data.arrays import Floats, is_pandas
from tscf.data.axes import Axes, Series
from tscf.data.containers import as_pandas, native_frame
from tscf.data.reference import Container

Batch = Floats | Sequence[Series]


@dataclass(frozen=True, eq=False)
class Layout:
    """The container, shape and type in which a model takes a batch.

    Attributes
    ----------
    axes : Axes
        The shape of each series.
    container : str
    columns : pandas.Index or None
        The columns of a wide table.
    template
        One series in the user's container, for its library and its names.
    times
        The time labels for series that have none of their own, such as probes.
    dtype : type
    """

    axes: Axes
    container: Container = "array"
    columns: Any = None
    template: Any = None
    times: Any = ()
    dtype: Any = np.float64

    @property
    def has_times(self) -> bool:
        """Whether the model sees each series' time labels."""
        return self.container not in ("array", "wide", "list")

    def for_model(self, batch: Batch) -> Any:
        """Return a copy of a batch, because some models scale their input in place."""
        if self.container not in ("array", "wide"):
            if isinstance(batch, np.ndarray):
                times = self.times if len(self.times) == batch.shape[2] else range(batch.shape[2])
                batch = [Series(values, replace(self.axes, times=times)) for values in batch]
            return getattr(self, f"_{self.container}")(batch)
        rows = self.as_array(batch)
        if self.container == "array":
            return rows
        if self.template is not None:
            import narwhals as nw

            backend = native_frame(self.template).implementation
            return nw.from_numpy(rows, list(self.columns), backend=backend).to_native()
        import pandas as pd

        return pd.DataFrame(rows, columns=self.columns, copy=False)

    def as_array(self, batch: Batch) -> Floats:
        """Like `for_model`, without the container."""
        grids = batch if isinstance(batch, np.ndarray) else np.array([row.values for row in batch])
        return self.axes.from_grids(grids).astype(self.dtype, copy=False)

    def from_model(self, rows: Any) -> Floats:
        """Return an array that is laid out this way as ``(n, C, T)``."""
        return self.axes.to_grids(np.asarray(rows, dtype=float))

    def _list(self, batch: Sequence[Series]) -> list[Floats]:
        turned = (row.values.T if self.axes.channels_last else row.values for row in batch)
        arrays = [np.array(values, self.dtype, order="C") for values in turned]
        return arrays if len(self.axes.shape) == 2 else [array.ravel() for array in arrays]

    def _frames(self, batch: Sequence[Series]) -> list[Any]:
        import narwhals as nw
        import pandas as pd

        like, arrays = as_pandas(self.template), self._list(batch)
        if like.ndim == 1:
            return [pd.Series(values, row.axes.times) for values, row in zip(arrays, batch)]
        if (frame := native_frame(self.template)) is not None:
            options = {"schema": frame.columns, "backend": frame.implementation}
            return [nw.from_numpy(values, **options).to_native() for values in arrays]
        if self.axes.channels_last:
            return [pd.DataFrame(a, row.axes.times, like.columns) for a, row in zip(arrays, batch)]
        return [pd.DataFrame(a, like.index, row.axes.times) for a, row in zip(arrays, batch)]

    def _long(self, batch: Sequence[Series]) -> Any:
        import pandas as pd

        names, lengths = self.template.index.names, [len(row.axes.times) for row in batch]
        ids = np.repeat(np.arange(len(batch)), lengths)
        if all(row.axes.times is batch[0].axes.times for row in batch):
            times = pd.Index(batch[0].axes.times).take(np.tile(np.arange(lengths[0]), len(batch)))
        else:
            times = pd.Index(batch[0].axes.times).append(
                [pd.Index(r.axes.times) for r in batch[1:]]
            )
        index = pd.MultiIndex.from_arrays([*[ids] * (len(names) - 1), times], names=names)
        values = np.concatenate([row.values.T for row in batch]).astype(self.dtype)
        if self.template.ndim == 1:
            return pd.Series(values[:, 0], index, name=self.template.name)
        return pd.DataFrame(values, index, self.template.columns)

    def _nested(self, batch: Sequence[Series]) -> Any:
        import pandas as pd

        cells = np.empty((len(batch), len(self.axes.channels)), object)
        has_index = is_pandas(np.ravel(self.template.to_numpy())[0])
        for row, channel in np.ndindex(cells.shape):
            values = batch[row].values[channel].astype(self.dtype)
            cells[row, channel] = pd.Series(values, batch[row].axes.times) if has_index else values
        return pd.DataFrame(cells, columns=getattr(self.template, "columns", None))

    def _xarray(self, batch: Sequence[Series]) -> Any:
        like = self.template
        first = next((name for name in like.coords if not like[name].ndim), "series")
        stack = like.drop_vars(first, errors="ignore").expand_dims({first: len(batch)})
        values = np.array([row.values for row in batch], self.dtype)
        if hasattr(like, "data_vars"):
            return stack.copy(data=dict(zip(like.data_vars, values.swapaxes(0, 1))))
        return stack.copy(data=self.axes.from_grids(values))
