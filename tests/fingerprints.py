"""Describe values and results as plain text, so that one release can be compared with another."""

import zlib

import numpy as np
import pandas as pd

FIELDS = (
    *("counterfactual", "label", "original", "original_label", "target", "name", "valid", "status"),
    *("robustness", "change", "original_confidence", "confidence", "seconds", "model_rows", "meta"),
    *("method", "reason", "error", "objective", "lower_bound", "weights", "step_weights", "notes"),
    *("required_robustness", "n_models", "classes", "editable", "missing", "scale"),
)


def fingerprint(value):
    """Return the type and the content of a value, in JSON's types."""
    kind = type(value).__name__
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, pd.DataFrame):
        parts = [value.index, value.columns, *(column.array for _, column in value.items())]
    elif isinstance(value, pd.Series):
        parts = [value.index, value.name, value.array]
    elif isinstance(value, pd.Index):
        parts = [list(value.names), _dtype(value), list(map(str, value))]
    elif isinstance(value, pd.api.extensions.ExtensionArray):
        return [_dtype(value), *(str(_listed(item)) for item in value)]
    elif np.ma.isMaskedArray(value):
        parts = [value.data, np.ma.getmaskarray(value)]
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OVT":
        return f"{value.dtype.str} {value.shape} {zlib.crc32(value.tobytes())}"
    elif library == "xarray":
        arrays = dict(value.data_vars) if kind == "Dataset" else {value.name: value}
        named = [*arrays.items(), *value.coords.items()]
        parts = [value.attrs, *((name, a.dims, a.values, a.attrs) for name, a in named)]
    elif library == "polars":
        parts = [str(value.schema), str(value.to_dict(as_series=False))]
    elif library == "pyarrow":
        parts = [list(map(str, value.schema.types)), str(value.to_pydict())]
    elif library == "torch":
        parts = [str(value.dtype), value.double().numpy()]
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple | np.ndarray):
        parts = list(value)
    else:
        return f"{kind} {str(value)!a}"
    return [kind, *map(fingerprint, parts)]


def fingerprint_of_result(result):
    """Return all that a user can read from a result, but for its container."""
    found = {name: fingerprint(getattr(result, name)) for name in FIELDS}
    found["pieces"] = [[*piece[:5], float(piece.weight)] for piece in result.pieces]
    found["donors"] = [[donor.row, fingerprint(donor.name)] for donor in result.donors]
    found["to_frame"] = zlib.crc32(str(result.to_frame().to_numpy(object).tolist()).encode())
    return found | {"words": str(result)}


def _dtype(values):
    """Return a type's name, without what differs between releases of pandas."""
    name = str(values.dtype)
    return "object" if name == "str" else name.replace("[us", "[ns")


def _listed(item):
    return item.tolist() if isinstance(item, np.ndarray) else item
