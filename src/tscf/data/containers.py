"""Labelled containers of any library, as pandas objects and back."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints, as_float32, is_pandas
from tscf.data.names import are_steps


class Source(NamedTuple):
    """The container that a series came in.

    Attributes
    ----------
    template
        The container itself, copied; emptied if only its type matters.
    cells : ndarray of shape (C, T), or None
        Where each point stands in ``as_pandas(template)``, flattened; -1 for nowhere. None for
        an array or a list, which is in the shape of x.
    keeps_float32 : bool
        False if the answer does not survive float32, and so must come back wider.
    """

    template: Any
    cells: Ints | None = None
    keeps_float32: bool = True

    @property
    def has_float32(self) -> bool:
        """Whether any of its values is stored in float32."""
        held = self.template if self.cells is None else as_pandas(self.template)
        is_frame = is_pandas(held) and held.ndim == 2
        dtypes = set(held.dtypes) if is_frame else [getattr(held, "dtype", None)]
        return any("float32" in str(dtype).lower() for dtype in dtypes)

    def fill(self, grid: Floats, shaped: Floats) -> Any:
        """Return a container like this one that holds a series, given in both of its shapes."""
        template = self.template
        if self.cells is not None:
            return _from_pandas(self._filled_table(grid), template)
        if isinstance(template, list | tuple):
            return type(template)(shaped.tolist())
        if hasattr(template, "detach"):
            import torch

            is_float32 = template.dtype == torch.float32 and self.keeps_float32
            answer = torch.as_tensor(shaped, device=template.device)
            cast = answer.to(template.dtype)
            return cast if is_float32 or torch.equal(cast.double(), answer) else answer
        if np.ma.isMaskedArray(template):
            values = np.where(template.mask, template.data, shaped)
            return np.ma.array(values, self._dtype(values, template.dtype), mask=template.mask)
        return shaped.astype(self._dtype(shaped, getattr(template, "dtype", float)))

    def _filled_table(self, grid: Floats) -> Any:
        import pandas as pd

        assert self.cells is not None
        table = as_pandas(self.template)
        frame = table.to_frame() if table.ndim == 1 else table
        present = (self.cells >= 0) & ~np.isnan(grid)
        # What has not changed is not written, because float64 cannot hold every large integer.
        held = frame.to_numpy(na_value=np.nan).ravel()[self.cells[present]]
        present[present] = held.astype(float) != grid[present]
        rows, numbers = np.divmod(self.cells[present], frame.shape[1])
        values, dtypes = grid[present], set(frame.dtypes)
        if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype):
            block = frame.to_numpy().astype(self._dtype(values, dtype))
            block[rows, numbers] = values
            filled = pd.DataFrame(block, frame.index, frame.columns)
            return filled.iloc[:, 0].rename(table.name) if table.ndim == 1 else filled
        columns = [column for _, column in frame.items()]
        for number in np.unique(numbers):
            old, here = columns[number], numbers == number
            stored = getattr(old.dtype, "numpy_dtype", old.dtype)
            dtype = self._dtype(values[here], stored)
            wider = float if stored is old.dtype else "Float64"
            columns[number] = new = old.astype(old.dtype if dtype == stored else wider).copy()
            new.iloc[rows[here]] = values[here].astype(dtype)
        filled = pd.concat(columns, axis=1).set_axis(frame.columns, axis=1)
        return filled.iloc[:, 0].rename(table.name) if table.ndim == 1 else filled

    def _dtype(self, values: Floats, dtype: Any) -> Any:
        """Return `dtype` if it can hold the values, and float64 otherwise."""
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufO":
            return np.dtype(float)
        if dtype == np.float32 and self.keeps_float32:
            return dtype if np.allclose(as_float32(values), values, equal_nan=True) else float
        with np.errstate(invalid="ignore", over="ignore"):
            exact = dtype.kind == "O" or np.array_equal(values.astype(dtype), values, True)
        return dtype if exact else np.dtype(float)


def source_of(x: Any, cells: Ints | None = None) -> Source:
    """Return the record of a container, which later changes to `x` do not reach."""
    if isinstance(x, np.ndarray) and not np.ma.isMaskedArray(x):
        return Source(np.empty(0, x.dtype))
    if hasattr(x, "detach"):
        return Source(x.new_empty(0))
    is_plain = cells is None and isinstance(x, list | tuple)
    return Source(x[:0] if is_plain else copy.deepcopy(x), cells)


def is_xarray(values: Any) -> bool:
    """Tell a DataArray or Dataset from other input without importing xarray."""
    return hasattr(values, "dims") and hasattr(values, "coords")


def native_frame(values: Any) -> Any:
    """Return a polars, Arrow or other non-pandas table in narwhals' terms, or else None."""
    if isinstance(values, np.ndarray | list | tuple | Mapping) or is_pandas(values):
        return None
    import narwhals as nw

    frame = nw.from_native(values, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError("The table is lazy. Call collect() on it first.")
    return frame if isinstance(frame, nw.DataFrame) else None


def is_nested(table: Any) -> bool:
    """Tell whether each cell of a pandas object holds a whole channel, as in sktime."""
    cells = table.to_numpy() if len(table) < 1000 else table.iloc[:1].to_numpy()
    return cells.dtype == object and cells.size > 0 and np.ndim(cells.flat[0]) == 1


def as_pandas(values: Any) -> Any:
    """Return one series, or a table, as a pandas object; None if it has no labels.

    Channels that are held apart, in a dict, a list of named Series or nested cells, become columns.
    """
    if isinstance(values, np.ndarray) or np.isscalar(values):
        return None
    if isinstance(values, list | tuple) and not (values and is_pandas(values[0])):
        return None
    import pandas as pd

    if is_pandas(values):
        if not is_nested(values) or (values.ndim == 2 and len(values) > 1):
            return values
        values = dict((values if values.ndim == 1 else values.iloc[0]).items())
    if is_xarray(values):
        if hasattr(values, "data_vars"):
            return values.reset_coords(drop=True).to_dataframe()
        flat = values.squeeze([name for name in values.dims[:-2] if values.sizes[name] == 1])
        return flat.to_pandas() if flat.ndim in (1, 2) else None
    if isinstance(values, Mapping):
        is_row = all(map(np.isscalar, values.values()))
        return pd.Series(dict(values)) if is_row else pd.DataFrame(dict(values))
    if isinstance(values, list | tuple):
        return pd.concat(values, axis=1, sort=False) if values[0].ndim == 1 else None
    if (frame := native_frame(values)) is not None:
        if _is_one_block(frame):
            return pd.DataFrame(frame.to_numpy(), columns=frame.columns)
        return pd.DataFrame({name: frame[name].to_numpy() for name in frame.columns})
    return None


def _from_pandas(table: Any, template: Any) -> Any:
    """Undo `as_pandas`."""
    import narwhals as nw
    import pandas as pd

    if is_pandas(template) and is_nested(template):
        cells = template.to_numpy(copy=True).ravel()
        for place, (_, column) in enumerate(table.items()):
            old = cells[place]
            cells[place] = column.rename(old.name) if is_pandas(old) else column.to_numpy()
        if template.ndim == 1:
            return pd.Series(cells, template.index, name=template.name)
        return pd.DataFrame(cells[None], template.index, template.columns)
    if is_pandas(template):
        return table
    if hasattr(template, "data_vars"):
        return template.copy(data={name: column.to_numpy() for name, column in table.items()})
    if is_xarray(template):
        return template.copy(data=table.to_numpy().reshape(template.shape))
    if isinstance(template, Mapping):
        return {name: part if table.ndim == 1 else part.to_numpy() for name, part in table.items()}
    if isinstance(template, list | tuple):
        return type(template)(
            new.rename(old.name) for old, (_, new) in zip(template, table.items())
        )
    frame, before = native_frame(template), as_pandas(template)
    if _is_one_block(frame) and not before.isna().any(axis=None):
        return nw.from_numpy(
            table.to_numpy(), frame.columns, backend=frame.implementation
        ).to_native()
    changed = [name for name in frame.columns if not table[name].equals(before[name])]
    return frame.with_columns(
        nw.new_series(name, table[name].to_numpy(), backend=frame.implementation).zip_with(
            ~frame[name].is_null(), frame[name]
        )
        for name in changed
    ).to_native()


def is_long(X: Any, width: int | None = None) -> bool:
    """Tell whether a table is indexed by (id, time), with a row for each time.

    A wide table may have such an index too. Then its columns are times, or it has the `width` that
    a series is known to have.
    """
    if not is_pandas(X) or X.index.nlevels < 2 or is_nested(X):
        return False
    if X.ndim == 1:
        return len(X) != width
    return not (X.shape[1] == width or X.columns.nlevels > 1 or are_steps(X.columns))


def id_name(X: Any) -> str:
    """Return what a collection calls its series, such as "pump"."""
    if is_pandas(X):
        names = X.index.names[:-1] if is_long(X) else X.index.names
    else:
        names = [_first_dimension(X)] if is_xarray(X) else []
    return " ".join(str(name) for name in names if name is not None)


def split_rows(X: Any, width: int | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield the name, if any, and the container of each series in a collection."""
    if is_long(X, width):
        ids = X.index.droplevel(-1)
        numbers, names = ids.factorize()
        if numbers.min(initial=0) < 0:
            raise ValueError(f"Row {numbers.argmin()} of the table has a missing id.")
        table = X.iloc[np.argsort(numbers, kind="stable")]
        stops = np.cumsum(np.bincount(numbers))
        for name, start, stop in zip(names.tolist(), [0, *stops], stops):
            yield name, table.iloc[start:stop]
    elif is_pandas(X):
        for row, name in enumerate(X.index.tolist()):
            yield name, X.iloc[row] if X.ndim == 1 else X.iloc[row : row + 1]
    elif is_xarray(X):
        first = _first_dimension(X)
        names = X[first].values.tolist() if first in X.coords else [None] * X.sizes[first]
        yield from ((name, X.isel({first: row})) for row, name in enumerate(names))
    elif isinstance(X, Mapping):
        yield from X.items()
    elif (frame := native_frame(X)) is not None:
        yield from ((None, frame[row : row + 1].to_native()) for row in range(len(frame)))
    else:
        yield from ((None, row) for row in X)


def _is_one_block(frame: Any) -> bool:
    """Tell whether a table converts as one array, far quicker than column by column."""
    dtypes = set(frame.schema.dtypes())
    return len(dtypes) == 1 and dtypes.pop().is_numeric()


def _first_dimension(cube: Any) -> Any:
    return (next(iter(cube.values())) if hasattr(cube, "data_vars") else cube).dims[0]
