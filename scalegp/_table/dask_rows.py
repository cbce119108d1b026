"""Rows in Dask collections. Workers turn partitions into sums, and a tree adds those.

Each column taken from a Dask frame is a computation of its own. After a merge, a shuffle or a sort,
two such computations may return the same rows in different orders. So the columns are joined again
before they are computed, and are refused where that cannot be done.
"""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from scalegp._runtime.devices import serial_blas
from scalegp._runtime.progress import UNRECORDED, Entry, Tick, no_tick
from scalegp._table.arrays import DROP_OR_FILL, check_angles, find_bad_cells
from scalegp._table.columns import Columns, EachPart, read_as_frame
from scalegp._table.rows import (
    Add,
    ArrayRows,
    Batch,
    Extras,
    Part,
    PassSoFar,
    StreamedRows,
    Sums,
    add_sums,
    added,
    reservoir_places,
    rows_of_part,
    sample_of_part,
)
from scalegp._table.scaling import Summary, join_summaries

PERSIST = "Call persist() on the frame before you take its columns."
# How many numbers are fetched for random access.
_RESERVOIR_NUMBERS = 2**20
# How many sums each task of the tree adds.
_BRANCHES = 8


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


def _aligned_arrays(X: Any, columns: dict[str, Any]) -> dict[str, Any]:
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
            raise ValueError(
                f"X and {name} are computed apart, and a merge, shuffle or sort leaves their rows "
                f"in different orders, so they cannot be paired. {PERSIST}"
            )
    return {name: array.rechunk({0: inputs.chunks[0]}) for name, array in arrays.items()}


def _dask_frame(X: Any) -> Any:
    """A Dask frame or array as a frame."""
    import dask.dataframe

    return X if hasattr(X, "columns") else dask.dataframe.from_dask_array(X)


def dask_parts(X: Any) -> EachPart:
    """The partitions of a Dask collection, on which the workers run the function."""
    import dask

    def each_part(function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Iterable[Any]:
        partitions = _dask_frame(X).iloc[:, positions].to_delayed()
        return dask.compute(*map(dask.delayed(function), partitions))

    return each_part


def read_dask(columns: Columns, X: Any) -> Any:
    """A Dask collection of floats, in which nothing is computed yet."""
    frame = _dask_frame(X)
    meta = pd.DataFrame(np.empty((0, len(columns))), frame._meta.index, frame.columns)
    return frame.map_partitions(partial(read_as_frame, columns), meta=meta)


def _checked_sample(
    partition: Part, number: int, start: int, places: np.ndarray, gaps: bool, geographic: bool
) -> tuple[Part, bool, Sums]:
    """Its rows at `places`, once all have proved valid; whether X has any `gaps`; and a summary.

    The partition begins at row `start`.
    """
    if any(block.dtype.kind in "mM" for block in partition.values()):
        raise ValueError("X or y holds dates or times. Convert them to numbers, such as days.")
    gaps = gaps and not np.ma.is_masked(partition["X"])  # later passes would not see the mask
    part: Part = {
        name: np.ma.filled(block.astype(float, copy=False), np.nan)
        for name, block in partition.items()
    }
    for name, values in part.items():
        if bad := find_bad_cells(name, values, gaps):
            raise ValueError(
                f"{name} has {bad.value} in partition {number}, row {bad.row} (row "
                f"{start + bad.row} of the whole, from 0). {DROP_OR_FILL}"
            )
    if geographic:
        check_angles(part["X"], located=False)
    summary = tuple(Summary.of(ArrayRows(**part), geographic))
    return sample_of_part(part, start, places), bool(np.isnan(part["X"]).any()), summary


def _fetched(partitions: Iterable[Part], ordered: bool) -> Iterator[Part]:
    import dask

    return (dask.compute(partition, optimize_graph=ordered)[0] for partition in partitions)


def _sum_partition(job: bytes, partition: Part, first_number: int | None) -> Sums:
    # Each task has its own copy of the function, so that threads share no autograd graph.
    function, transforms, chunk, add = pickle.loads(job)
    rows = replace(rows_of_part(partition, first_number), transforms=transforms)
    with serial_blas():
        return rows.map_add(function, chunk, add=add)


@dataclass(frozen=True)
class DaskRows(StreamedRows):
    """Rows that stay where Dask has them.

    Attributes:
        partitions: The delayed blocks of each partition that has rows, by the row it begins at.
    """

    remote = True
    partitions: dict[int, Part]

    @classmethod
    def open(
        cls, X: Any, y: Any, extras: Extras, seed: int, gaps: bool = False, geographic: bool = False
    ) -> "DaskRows":
        """Check and summarise every row where it lies, and fetch the reservoir.

        `gaps` allows NaN in X.
        """
        import dask

        arrays = _aligned_arrays(X, {"y": y, **extras})
        count, width = arrays["X"].shape
        ordered = not unordered_steps(arrays["X"])
        # Optimising each array alone would undo the sharing of their reading, and of their order.
        blocks = {k: array.to_delayed(optimize_graph=False).ravel() for k, array in arrays.items()}
        places = reservoir_places(count, width, _RESERVOIR_NUMBERS, seed)
        check = dask.delayed(_checked_sample)
        partitions, checks = {}, []
        for number, (start, stop) in enumerate(pairwise([0, *accumulate(arrays["X"].chunks[0])])):
            if stop > start:
                partitions[start] = {name: blocks[name][number] for name in arrays}
                own = places[slice(*places.searchsorted([start, stop]))]
                checks.append(check(partitions[start], number, start, own, gaps, geographic))
        samples, with_gaps, summaries = zip(*dask.compute(*checks), strict=True)
        sampled, has_gaps = ArrayRows.joined(samples), any(with_gaps)
        read = partial(_fetched, list(partitions.values()), ordered)
        rows = cls(count, sampled, places, read, partitions, ordered=ordered, has_gaps=has_gaps)
        rows.summaries[geographic] = add_sums(summaries, join_summaries)
        return rows

    def numbered(self) -> Self:
        if not self.ordered:
            raise ValueError(
                "Categories are coded by each row's place, but a merge, shuffle or sort leaves "
                f"these rows in no fixed order. {PERSIST}"
            )
        return super().numbered()

    def map_add(
        self,
        function: Callable[[Batch], Sums],
        chunk: int,
        tick: Tick = no_tick,
        *,
        add: Add = added,
        entry: Entry = UNRECORDED,
    ) -> Sums:
        import cloudpickle
        from dask import delayed

        if entry.saved:
            return PassSoFar(*entry.saved).total
        job = delayed(cloudpickle.dumps((function, self.transforms, chunk, add)), traverse=False)
        level = [
            delayed(_sum_partition)(job, partition, start if self.is_numbered else None)
            for start, partition in self.partitions.items()
        ]
        # The tree's shape is fixed, so the sum does not depend on which worker finishes first.
        while len(level) > 1:
            starts = range(0, len(level), _BRANCHES)
            level = [delayed(add_sums)(level[i : i + _BRANCHES], add) for i in starts]
        total: Sums = level[0].compute()
        entry.keep(PassSoFar(chunk, self.count, total))
        tick(self.count)
        return total
