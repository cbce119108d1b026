"""Rows in Dask collections. Workers turn partitions into sums, and a tree adds those."""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from scalegp._data.rows import Add, ArrayRows, Batch, Rows, Sums, add_sums, pool_places
from scalegp._numerics.journal import UNRECORDED, Slot
from scalegp._numerics.progress import Tick, no_tick
from scalegp._numerics.threads import serial_blas

_POOL_NUMBERS = 2**20
_BRANCHES = 8


def is_dask(candidate: object) -> bool:
    """Checked without importing Dask: whoever holds a collection has imported it."""
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(candidate)


def as_dask_array(values: Any) -> Any:
    """An array cut by rows only, into parts whose lengths may be unknown."""
    import dask.array

    array = values.to_dask_array() if hasattr(values, "to_dask_array") else values
    array = dask.array.asarray(array)
    return array.rechunk({1: -1}) if array.ndim == 2 and array.numblocks[1] > 1 else array


def _measured(values: Any) -> Any:
    array = as_dask_array(values)
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape[0]) else array


def _flat(values: Any, name: str, X: Any) -> Any:
    import dask.array

    array = dask.array.full(len(X), values) if np.isscalar(values) else _measured(values)
    if array.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            f"X has {len(X)} rows but {name} has shape {array.shape}. Give one number per row."
        )
    array = array[:, 0] if array.ndim == 2 else array
    return array if array.chunks[0] == X.chunks[0] else array.rechunk((X.chunks[0],))


def _checked_part(arrays: list[Any], number: int, start: int, places: np.ndarray) -> list[Any]:
    """The rows at `places`, once every row of the partition has proved valid."""
    if any(array.dtype.kind in "mM" for array in arrays):
        raise ValueError("X or y holds dates or times. Convert them to numbers, such as days.")
    arrays = [np.ma.filled(array.astype(float, copy=False), np.nan) for array in arrays]
    for name, array in zip(("X", "y", "noise_var"), arrays, strict=False):
        bad = ~np.isfinite(array) | ((array < 0) if name == "noise_var" else False)
        if bad.any():
            row = int(np.argwhere(bad)[0, 0])
            raise ValueError(
                f"{name} has {array[bad][0]} in partition {number}, row {row} (row {start + row} "
                "of the whole, from 0). Drop or fill the rows with missing or invalid values."
            )
    return [array[places] for array in arrays]


def _sum_part(job: bytes, arrays: list[np.ndarray]) -> Sums:
    # Each task has its own copy of the function, so that threads share no autograd graph.
    function, transforms, chunk, add = pickle.loads(job)
    with serial_blas():
        return ArrayRows(*arrays, transforms=transforms).map_add(function, chunk, add=add)


@dataclass(frozen=True)
class DaskRows(Rows):
    """Each of `parts` lists the delayed X, y and perhaps noise of one partition."""

    remote = True
    parts: list[list[Any]]
    n_rows: int
    sampled: ArrayRows

    @classmethod
    def open(cls, X: Any, y: Any, noise_var: Any, seed: int) -> "DaskRows":
        """Check every row where it lies, and fetch the pool."""
        import dask

        X = _measured(X)
        if X.ndim != 2 or not X.size:
            raise ValueError(f"X must have rows and columns, but has shape {X.shape}.")
        known = [] if noise_var is None else [_flat(noise_var, "noise_var", X)]
        blocks = (array.to_delayed().ravel() for array in (X, _flat(y, "y", X), *known))
        edges, places = (
            np.cumsum([0, *X.chunks[0]]),
            pool_places(len(X), X.shape[1], _POOL_NUMBERS, seed),
        )
        cuts, parts, fetches = np.searchsorted(places, edges), [], []
        for i, arrays in enumerate(map(list, zip(*blocks, strict=True))):
            if edges[i + 1] > edges[i]:
                wanted = places[cuts[i] : cuts[i + 1]] - edges[i]
                parts.append(arrays)
                fetches.append(dask.delayed(_checked_part)(arrays, i, edges[i], wanted))
        pool = map(np.concatenate, zip(*dask.compute(*fetches), strict=True))
        return cls(parts, len(X), ArrayRows(*pool))

    @property
    def count(self) -> int:
        return self.n_rows

    @property
    def pool(self) -> ArrayRows:
        return self.sampled

    def batches(self, size: int) -> Iterator[Batch]:
        import dask

        for arrays in self.parts:
            yield from replace(
                ArrayRows(*dask.compute(*arrays)), transforms=self.transforms
            ).batches(size)

    def map_add(
        self,
        function: Callable[[Batch], Sums],
        chunk: int,
        tick: Tick = no_tick,
        *,
        add: Add = torch.add,
        slot: Slot = UNRECORDED,
    ) -> Sums:
        import cloudpickle
        from dask import delayed

        if slot.saved:
            return slot.saved[-1]
        job = delayed(cloudpickle.dumps((function, self.transforms, chunk, add)), traverse=False)
        level = [delayed(_sum_part)(job, arrays) for arrays in self.parts]
        # The tree's shape is fixed, so the sum does not depend on which worker finishes first.
        while len(level) > 1:
            starts = range(0, len(level), _BRANCHES)
            level = [delayed(add_sums)(level[i : i + _BRANCHES], add) for i in starts]
        total: Sums = level[0].compute()
        slot.keep((chunk, self.count, total))
        tick(self.count)
        return total
