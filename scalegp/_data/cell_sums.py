"""Pools in the cells of a grid, kept as sums that add over chunks and workers."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.pools import EvenPools
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.grid import label_rows
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.memory import TooLargeError
from scalegp._runtime.progress import Tick, no_tick

_CHUNK_ROWS = 2**19
# Merging so many cells takes about 1 GB.
MOST_CELLS = 2**22


class _Table(NamedTuple):
    """A cell may be listed more than once, but not among the first `n_merged`.

    Attributes:
        indices: (d, m), whole numbers along each axis.
        totals: (3 + d, m), the sums of 1, y, y^2 and each input.
    """

    indices: Tensor
    totals: Tensor
    n_merged: Tensor


def _merged(indices: np.ndarray, totals: np.ndarray) -> _Table:
    """Each cell once, in the order in which they first appear."""
    labels = label_rows(indices.T.astype(np.int64))
    count = int(labels.max()) + 1
    if count > MOST_CELLS:
        raise TooLargeError(
            f"The rows fill over {MOST_CELLS:,} cells, which are too many to hold. Pool them in "
            'wider cells, or use backend="svgp", which keeps no rows.'
        )
    distinct = np.empty((len(indices), count))
    distinct[:, labels] = indices
    sums = np.array([np.bincount(labels, values, count) for values in totals])
    return _Table(torch.from_numpy(distinct), torch.from_numpy(sums), torch.tensor(float(count)))


def _of_chunk(width: float, origin: np.ndarray | float, batch: Batch) -> Sums:
    X, y = batch.X.cpu().numpy(), batch.y.cpu().numpy()
    return _merged(np.floor((X - origin) / width).T, np.vstack([np.ones_like(y), y, y**2, X.T]))


def _joined(first: Sums, second: Sums) -> Sums:
    """A merge costs as much as the table is long, so it waits until that has doubled."""
    old, new = _Table(*first), _Table(*second)
    indices = torch.cat([old.indices, new.indices], 1)
    totals = torch.cat([old.totals, new.totals], 1)
    if indices.shape[1] < 2 * old.n_merged:
        return _Table(indices, totals, old.n_merged)
    return _merged(indices.numpy(), totals.numpy())


class CellSums(EvenPools):
    """The pools that `Pools` would make of rows with no known noise, without those rows."""

    cell_width: float

    def __init__(
        self, indices: Tensor, totals: Tensor, cell_width: float, device: torch.device
    ) -> None:
        table = _merged(indices.cpu().numpy(), totals.cpu().numpy())
        self.indices, self.totals = table.indices, table.totals
        super().__init__(cell_width, self.totals[0].numpy().astype(np.int64), device)

    @classmethod
    def of(
        cls,
        rows: Rows,
        width: float,
        origin: np.ndarray | float = 0.0,
        tick: Tick = no_tick,
        entry: Entry = UNRECORDED,
    ) -> "CellSums":
        """From one pass. `labels_of` and `with_rows` need the grid to have its usual `origin`."""
        of_chunk = partial(_of_chunk, width, origin)
        table = _Table(*rows.map_add(of_chunk, _CHUNK_ROWS, tick, add=_joined, entry=entry))
        return cls(table.indices, table.totals, width, rows.sample(1, seed=0).X.device)

    @cached_property
    def plain_means(self) -> np.ndarray:
        return self.totals[1].numpy() / self.sizes

    @cached_property
    def sum_of_squares(self) -> float:
        return float((self.totals[2].numpy() - self.sizes * self.plain_means**2).clip(0).sum())

    @cached_property
    def places(self) -> np.ndarray:
        return np.ascontiguousarray((self.totals[3:].numpy() / self.sizes).T)

    def labels_of(self, X: np.ndarray) -> np.ndarray:
        """The cell (n,) of each row of X (n, d). From `count` on, they are cells that are empty."""
        indices = np.vstack([self.indices.numpy().T, np.floor(X / self.cell_width)])
        return label_rows(indices.astype(np.int64))[self.count :]

    def with_rows(self, rows: Rows) -> "CellSums":
        new = self.of(rows, self.cell_width)
        indices = torch.cat([self.indices, new.indices], 1)
        totals = torch.cat([self.totals, new.totals], 1)
        return CellSums(indices, totals, self.cell_width, self.device)
