"""Rows in Dask collections. Workers turn partitions into sums, and a tree adds those."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalegp._data.cells import DROP_OR_FILL, find_bad_cells
from scalegp._data.dask_arrays import PERSIST, aligned_arrays, unordered_steps
from scalegp._data.rows import Add, ArrayRows, Batch, PassSoFar, Rows, Sums, add_sums, added
from scalegp._data.samples import reservoir_places
from scalegp._data.summary import Summary, join_summaries
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.progress import Tick, no_tick
from scalegp._runtime.threads import serial_blas

# How many numbers are fetched for random access.
_RESERVOIR_NUMBERS = 2**20
# How many sums each task of the tree adds.
_BRANCHES = 8

# The blocks of X, y and perhaps noise_var that make up one partition, by name.
Partition = dict[str, Any]


def _checked_rows(
    partition: Partition, number: int, start: int, places: np.ndarray, gaps: bool, geographic: bool
) -> tuple[Partition, bool, Sums]:
    """The rows at `places`, once all have proved valid; whether X has any `gaps`; and a summary.

    The partition begins at row `start`.
    """
    has_gaps = False
    checked = {}
    for name, block in partition.items():
        if block.dtype.kind in "mM":
            raise ValueError("X or y holds dates or times. Convert them to numbers, such as days.")
        values = np.ma.filled(block.astype(float, copy=False), np.nan)
        gaps = gaps and not np.ma.is_masked(block)  # later passes would not see the mask
        n_with_gaps = 0
        if name == "X" and gaps and np.isnan(values).any():
            has_gaps = True
            n_with_gaps = values.shape[1]
        is_noise = name == "noise_var"
        if bad := find_bad_cells(values, ends_in_noise=is_noise, n_with_gaps=n_with_gaps):
            row = bad.where.row
            raise ValueError(
                f"{name} has {bad.where.value} in partition {number}, row {row} (row {start + row} "
                f"of the whole, from 0). {DROP_OR_FILL}"
            )
        checked[name] = values
    summary = Summary.of(
        ArrayRows(checked["X"], checked["y"], checked.get("noise_var")), geographic
    )
    return {name: values[places] for name, values in checked.items()}, has_gaps, tuple(summary)


def _with_row_numbers(X: np.ndarray, start: int) -> np.ndarray:
    return np.column_stack([X, start + np.arange(len(X))])


def _sum_partition(job: bytes, partition: Partition) -> Sums:
    # Each task has its own copy of the function, so that threads share no autograd graph.
    function, transforms, chunk, add = pickle.loads(job)
    with serial_blas():
        return ArrayRows(**partition, transforms=transforms).map_add(function, chunk, add=add)


@dataclass(frozen=True)
class DaskRows(Rows):
    """Rows that stay where Dask has them.

    Attributes:
        partitions: The delayed blocks of each partition that has rows.
        starts: The row at which each of those begins.
        sampled: The reservoir, on this machine.
        places: Of its rows among all.
    """

    remote = True
    partitions: list[Partition]
    starts: list[int]
    n_rows: int
    sampled: ArrayRows
    places: np.ndarray

    @classmethod
    def open(
        cls, X: Any, y: Any, noise_var: Any, seed: int, gaps: bool = False, geographic: bool = False
    ) -> "DaskRows":
        """Check and summarise every row where it lies, and fetch the reservoir.

        `gaps` allows NaN in X.
        """
        import dask

        columns = {"y": y} if noise_var is None else {"y": y, "noise_var": noise_var}
        arrays = aligned_arrays(X, columns)
        count, width = arrays["X"].shape
        ordered = not unordered_steps(arrays["X"])
        # Optimising each array alone would undo the sharing of their reading, and of their order.
        blocks = {
            name: array.to_delayed(optimize_graph=False).ravel() for name, array in arrays.items()
        }
        places = reservoir_places(count, width, _RESERVOIR_NUMBERS, seed)
        partitions = []
        starts = []
        fetches = []
        start = 0
        for number, length in enumerate(arrays["X"].chunks[0]):
            if length:
                partition = {name: blocks[name][number] for name in arrays}
                first, last = np.searchsorted(places, [start, start + length])
                wanted = places[first:last] - start
                partitions.append(partition)
                starts.append(start)
                check = dask.delayed(_checked_rows)
                fetches.append(check(partition, number, start, wanted, gaps, geographic))
            start += length
        fetched, with_gaps, summaries = zip(*dask.compute(*fetches), strict=True)
        reservoir = {name: np.concatenate([part[name] for part in fetched]) for name in arrays}
        sampled = ArrayRows(reservoir["X"], reservoir["y"], reservoir.get("noise_var"))
        rows = cls(
            partitions, starts, count, sampled, places, ordered=ordered, has_gaps=any(with_gaps)
        )
        rows.summaries[geographic] = add_sums(summaries, join_summaries)
        return rows

    def numbered(self) -> "DaskRows":
        from dask import delayed

        if not self.ordered:
            raise ValueError(
                "Categories are coded by each row's place, but a merge, shuffle or sort leaves "
                f"these rows in no fixed order. {PERSIST}"
            )
        partitions = [
            partition | {"X": delayed(_with_row_numbers)(partition["X"], start)}
            for partition, start in zip(self.partitions, self.starts, strict=True)
        ]
        return replace(self, partitions=partitions, sampled=self.sampled.numbered_as(self.places))

    @property
    def count(self) -> int:
        return self.n_rows

    @property
    def reservoir(self) -> ArrayRows:
        return self.sampled

    def batches(self, size: int) -> Iterator[Batch]:
        import dask

        for partition in self.partitions:
            (arrays,) = dask.compute(partition, optimize_graph=self.ordered)
            yield from ArrayRows(**arrays, transforms=self.transforms).batches(size)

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
        level = [delayed(_sum_partition)(job, partition) for partition in self.partitions]
        # The tree's shape is fixed, so the sum does not depend on which worker finishes first.
        while len(level) > 1:
            starts = range(0, len(level), _BRANCHES)
            level = [delayed(add_sums)(level[i : i + _BRANCHES], add) for i in starts]
        total: Sums = level[0].compute()
        entry.keep(PassSoFar(chunk, self.count, total))
        tick(self.count)
        return total
