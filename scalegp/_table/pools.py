"""Rows at one place, reduced to their weighted mean and their scatter about it.

With noise variances `lam_i` and weights `w_i = 1 / lam_i`, a pool's mean `m = sum w y / sum w` is
one observation of its latent value, with noise `1 / sum w`. It is sufficient for that value, so

    log p(y) = log p(means) + log p(y | means)

and the last term, the scatter, depends on the noise alone (Binois, Gramacy and Ludkovski, 2018).
That is exact for equal inputs, and nearly so for the rows of a cell within which f hardly varies.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.grid import label_rows, may_repeat
from scalegp._runtime.memory import TooLargeError
from scalegp._runtime.progress import UNRECORDED, Entry, Tick, no_tick
from scalegp._table.rows import Batch, Rows, Sums

# Equal rows are pooled if that saves this share of the rows, or if so many at one place would take
# a sixth of a point's neighbours.
POOLED_SHARE = 0.02
_CROWDED_POOL = 5
_CHUNK_ROWS = 2**19
# Merging so many cells takes about 1 GB.
MOST_CELLS = 2**22
_NO_SCATTER = 1e-24  # what rounding leaves of a variance


def have_noise(rows: Batch, noise: float | None) -> bool:
    """Whether the rows have weights to be pooled by. A noise of None is yet to be learned."""
    return noise is None or noise > 0 or bool((rows.noise_var > 0).all())


class EvenPools(ABC):
    """Pools of rows in internal units that all have the same noise.

    Attributes:
        cell_width: In standard deviations of each input; or None if only equal rows are pooled.
        sizes: How many rows each pool has.
    """

    # What every row has on top of the model's noise.
    _shared_noise = 0.0

    def __init__(self, cell_width: float | None, sizes: np.ndarray, device: torch.device) -> None:
        self.cell_width = cell_width
        self.sizes = sizes
        self.device = device
        self.count = len(sizes)
        self.n_rows = int(sizes.sum())

    @property
    def degrees_of_freedom(self) -> int:
        """Of the scatter."""
        return self.n_rows - self.count

    @property
    @abstractmethod
    def plain_means(self) -> np.ndarray:
        """Of y in each pool, (m,)."""

    @property
    @abstractmethod
    def sum_of_squares(self) -> float:
        """Of y about those."""

    @property
    @abstractmethod
    def places(self) -> np.ndarray:
        """The inputs (m, d) of each pool: those of its rows, or the centroid of its cell's."""

    @property
    def has_scatter(self) -> bool:
        """Exact copies of rows are weights, and no evidence that the readings have no noise."""
        return self.sum_of_squares > _NO_SCATTER * self.n_rows

    def _batch(self, y: np.ndarray, known_noise: np.ndarray, noise_share: np.ndarray) -> Batch:
        columns = self.places, y, known_noise, noise_share
        return Batch(*(torch.from_numpy(values).to(self.device) for values in columns))

    def rough_noise(self) -> float:
        """The noise, on top of any known one, that the scatter suggests. It may be negative."""
        return self.sum_of_squares / self.degrees_of_freedom - self._shared_noise

    def means(self, noise: float) -> Batch:
        """One row for each pool, with the weights that are best for this noise."""
        return self._batch(self.plain_means, self._shared_noise / self.sizes, 1 / self.sizes)

    def log_scatter(self, noise: float) -> tuple[float, float]:
        """`log p(y | means)` at this noise, and its derivative by the noise."""
        freedom = self.degrees_of_freedom
        variance = noise + self._shared_noise
        misfit = self.sum_of_squares / variance
        logs = freedom * math.log(2 * math.pi * variance) + np.log(self.sizes).sum()
        return -float(misfit + logs) / 2, float((misfit - freedom) / variance) / 2

    def on_noise(self, noise: float) -> tuple[float, float, float]:
        """The scatter as a prior on the noise's log: its log density, slope and information."""
        if not self.has_scatter:
            # Copies do not show how small it is, but the few that differ show the least it can be.
            least = self.rough_noise()
            if least <= _NO_SCATTER:
                return 0.0, 0.0, 0.0
            if noise >= least:
                return self.log_scatter(least)[0], 0.0, 0.0
        value, slope = self.log_scatter(noise)
        information = self.degrees_of_freedom / 2 * (noise / (noise + self._shared_noise)) ** 2
        return value, noise * slope, information


class Pools(EvenPools):
    """Pools that keep their `rows`, whose known noises may differ.

    Attributes:
        labels: Each row's pool (n,), numbered from 0 in the order in which they first appear.
    """

    def __init__(
        self, rows: Batch, cell_width: float | None, apart: np.ndarray | None = None
    ) -> None:
        """Rows whose whole numbers in `apart` (n,) differ never share a pool."""
        self.rows = rows
        self._X = rows.X.cpu().numpy()
        self._y = rows.y.cpu().numpy()
        self._known_noise = rows.noise_var.cpu().numpy()
        self._shared_noise = float(self._known_noise[0])
        self._shares = rows.filled("noise_share").cpu().numpy()
        self._is_even = rows.noise_share is None and not np.ptp(self._known_noise)
        if cell_width is not None:
            self.labels = label_rows(np.floor(self._X / cell_width).astype(np.int64))
        elif may_repeat(self._X):
            self.labels = label_rows(self._X + 0.0)  # adding 0 turns -0 into 0
        else:
            self.labels = np.arange(len(self._y))
        if apart is not None:
            self.labels = label_rows(np.column_stack([self.labels, apart]))
        super().__init__(cell_width, np.bincount(self.labels), rows.X.device)

    @property
    def are_worth_it(self) -> bool:
        saves_rows = self.degrees_of_freedom >= POOLED_SHARE * self.n_rows
        return saves_rows or self.sizes.max() >= _CROWDED_POOL

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each pool's sum of the rows' `values` (n,)."""
        return np.bincount(self.labels, values, self.count)

    @cached_property
    def plain_means(self) -> np.ndarray:
        return self.total(self._y) / self.sizes

    @cached_property
    def sum_of_squares(self) -> float:
        return float(np.square(self._y - self.plain_means[self.labels]).sum())

    @cached_property
    def places(self) -> np.ndarray:
        if self.cell_width is not None:
            return np.column_stack([self.total(column) / self.sizes for column in self._X.T])
        places = np.empty((self.count, self._X.shape[1]))
        places[self.labels] = self._X
        return places

    def rough_noise(self) -> float:
        in_company = self.sizes[self.labels] > 1
        scatter = self.sum_of_squares / self.degrees_of_freedom
        known, share = self._known_noise[in_company].mean(), self._shares[in_company].mean()
        return float((scatter - known) / share)

    def means(self, noise: float) -> Batch:
        if self._is_even:
            return super().means(noise)
        weights = 1 / (noise * self._shares + self._known_noise)
        weights /= self.total(weights)[self.labels]
        known_noise = self.total(weights**2 * self._known_noise)
        shares = self.total(weights**2 * self._shares)
        return self._batch(self.total(weights * self._y), known_noise, shares)

    def log_scatter(self, noise: float) -> tuple[float, float]:
        if self._is_even:
            return super().log_scatter(noise)
        freedom = self.degrees_of_freedom
        weights = 1 / (noise * self._shares + self._known_noise)
        precisions = self.total(weights)
        residuals = self._y - (self.total(weights * self._y) / precisions)[self.labels]
        misfit = weights @ residuals**2
        logs = freedom * math.log(2 * math.pi) - np.log(weights).sum() + np.log(precisions).sum()
        falls = weights**2 * self._shares
        slope_of_logs = weights @ self._shares - (self.total(falls) / precisions).sum()
        slope_of_misfit = -falls @ residuals**2
        return -float(misfit + logs) / 2, -float(slope_of_misfit + slope_of_logs) / 2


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
