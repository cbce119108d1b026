"""Dask collections as arrays whose blocks line up row for row.

Each column taken from a Dask frame is a computation of its own. After a merge, a shuffle or a sort,
two such computations may return the same rows in different orders. So the columns are joined again
before they are computed, and are refused where that cannot be done.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd

PERSIST = "Call persist() on the frame before you take its columns."


def is_dask(candidate: object) -> bool:
    """Checked without importing Dask: whoever holds a collection has imported it."""
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(candidate)


def _is_frame(values: Any) -> bool:
    return hasattr(values, "to_dask_array")


def as_dask_array(values: Any) -> Any:
    """An array cut by rows only, into blocks whose lengths may be unknown."""
    import dask.array

    array = dask.array.asarray(values.to_dask_array() if _is_frame(values) else values)
    is_cut_by_columns = array.ndim == 2 and array.numblocks[1] > 1
    return array.rechunk({1: -1}) if is_cut_by_columns else array


def unordered_steps(array: Any) -> set[str]:
    """The steps behind a Dask array that order its rows anew each time that it is computed."""
    names = {key[0] for key in array.__dask_graph__() if isinstance(key, tuple)}
    return {name for name in names if "diskshuffle" in name}


def _with_lengths(values: Any) -> Any:
    array = as_dask_array(values)
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape[0]) else array


def _lengths(*partitions: Any) -> pd.DataFrame:
    return pd.DataFrame([[len(partition) for partition in partitions]])


def _measured_together(given: dict[str, Any]) -> dict[str, Any]:
    """Frames as arrays with their lengths. Columns of one frame then cost only one reading."""
    frames = {name: values for name, values in given.items() if _is_frame(values)}
    if len(frames) < 2 or len({frame.npartitions for frame in frames.values()}) > 1:
        return given
    import dask.dataframe

    meta = _lengths(*[()] * len(frames))
    lengths = dask.dataframe.map_partitions(
        _lengths, *frames.values(), align_dataframes=False, meta=meta
    ).compute()
    return given | {
        name: frame.to_dask_array(lengths=tuple(lengths[place]))
        for place, (name, frame) in enumerate(frames.items())
    }


def _as_column(values: Any, name: str, X: Any) -> Any:
    import dask.array

    if np.isscalar(values):
        return dask.array.full(len(X), values, chunks=(X.chunks[0],))
    array = _with_lengths(values)
    if array.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            f"X has {len(X)} rows but {name} has shape {array.shape}. Give one number per row."
        )
    return array[:, 0] if array.ndim == 2 else array


def _side_by_side(*partitions: Any) -> pd.DataFrame:
    by_position = [partition.reset_index(drop=True) for partition in partitions]
    return pd.concat(by_position, axis=1, ignore_index=True).astype(float)


def _from_one_computation(frames: dict[str, Any], X: Any) -> dict[str, Any]:
    """Arrays for frames that are all cut like the array X. The first holds its columns."""
    import dask.dataframe

    width = X.shape[1]
    joined = dask.dataframe.map_partitions(
        _side_by_side,
        *frames.values(),
        align_dataframes=False,
        meta=pd.DataFrame(np.empty((0, width + len(frames) - 1))),
    )
    table = joined.to_dask_array(lengths=X.chunks[0])
    others = {name: table[:, width + place] for place, name in enumerate(list(frames)[1:])}
    return {"X": table[:, :width], **others}


def _unpaired(name: str) -> ValueError:
    return ValueError(
        f"X and {name} are computed apart, and a merge, shuffle or sort leaves their rows in "
        f"different orders, so they cannot be paired. {PERSIST}"
    )


def aligned_arrays(X: Any, columns: dict[str, Any]) -> dict[str, Any]:
    """X (n, d) and each of the named `columns` (n,), cut into the same blocks of rows."""
    given = {"X": X, **columns}
    measured = _measured_together(given)
    inputs = _with_lengths(measured["X"])
    if inputs.ndim != 2 or not inputs.size:
        raise ValueError(f"X must have rows and columns, but has shape {inputs.shape}.")
    arrays = {"X": inputs} | {name: _as_column(measured[name], name, inputs) for name in columns}
    frames = {
        name: values
        for name, values in given.items()
        if _is_frame(values) and arrays[name].chunks[0] == inputs.chunks[0]
    }
    if "X" in frames and len(frames) > 1:
        arrays |= _from_one_computation(frames, inputs)
    steps = unordered_steps(arrays["X"])
    # More steps than X has alone means that the joined columns come from different frames.
    has_other_sources = len(steps) > len(unordered_steps(inputs))
    for name, values in columns.items():
        if not np.isscalar(values) and (
            has_other_sources or unordered_steps(arrays[name]) != steps
        ):
            raise _unpaired(name)
    return {name: array.rechunk({0: inputs.chunks[0]}) for name, array in arrays.items()}
