"""`sample_weight`: whole weights repeat rows, and any others divide their noise."""

from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import require_matrix
from scalegp._table import arrays, columns
from scalegp._table.dask_rows import is_dask
from scalegp._table.rows import Extras
from scalegp.sources import Parquet

_AS_PRECISIONS = "If the weights say how precise the rows are, divide them by the largest."
WHOLE_WEIGHTS = (
    "A sample_weight that is not whole divides a row's noise, so it needs one output with "
    'likelihood="gaussian", no censored rows and uniform error bars. Give whole weights, which '
    "repeat rows."
)


def _indexable(values: Any) -> Any:
    if columns.is_table(values):
        return columns.as_frame(values)
    return on_host(values) if hasattr(values, "__getitem__") else np.asarray(values)


def _length(values: Any) -> int:
    return values.shape[0] if hasattr(values, "shape") else len(values)


def weighted(X: Any, y: Any, extras: Extras, sample_weight: Any) -> tuple[Any, Any, Extras]:
    """The arguments of a fit, with the weights in them."""
    if sample_weight is None:
        return X, y, extras
    if isinstance(X, Parquet) or is_dask(X):
        raise ValueError("sample_weight needs rows in memory. Give each row a noise_var instead.")
    arrays.require_target(y)
    X = _indexable(X)
    n_rows = _length(X)
    given = {"sample_weight": sample_weight}
    weights = arrays.check_extras(X, given, n_rows)["sample_weight"]
    if not weights.any():
        raise ValueError("Every sample_weight is zero, which leaves no row to fit.")
    are_whole = not (weights % 1).any()
    if are_whole:
        size = int(weights.sum()), np.shape(X)[-1]
        require_matrix(*size, copies=4, what="Repeating the rows", remedy=_AS_PRECISIONS)
    rows = np.arange(n_rows).repeat(weights.astype(int) if are_whole else weights > 0)

    def taken(name: str, values: Any) -> Any:
        values = _indexable(values)
        if np.ndim(values) == 0:
            return values
        arrays.require_same_order(X, values, name)
        if _length(values) != n_rows:
            raise ValueError(
                f"X has {n_rows} rows but {name} has {_length(values)}. Give one for each row."
            )
        return _safe_indexing(values, rows)

    kept = {name: taken(name, values) for name, values in extras.items()}
    if not are_whole:
        kept = {**arrays.check_extras(None, kept, len(rows)), "noise_share": 1 / weights[rows]}
        if "noise_var" in kept:
            kept["noise_var"] = kept["noise_var"] / weights[rows]
    return taken("X", X), taken("y", y), kept
