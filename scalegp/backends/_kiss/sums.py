"""All that KISS-GP needs of the rows, from one pass (Yadav, Sheldon and Musco, 2021).

With the interpolation weights W, the rows' noise variances in `Lam`, and `C = [H, y]`:

    A = W' Lam^-1 W,      W' Lam^-1 C,      C' Lam^-1 C
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._kiss.grid import REACH, Grid
from scalegp.backends._lowrank.weights import NOISE_FLOOR
from scalegp.backends._prior import Prior
from scalegp.backends._trend_estimate import trend_and_target

_WEIGHTS_AT_ONCE = 2**22


def require_grid(n_nodes: int, n_axes: int, remedy: str) -> None:
    band = (2 * REACH + 1) ** n_axes
    require_matrix(n_nodes, band, copies=8, what=f"A grid of {n_nodes:,} nodes", remedy=remedy)


@torch.no_grad()
def _of_chunk(grid: Grid, prior: Prior, batch: Batch) -> Sums:
    noise = prior.noise_of(batch).clamp_min(NOISE_FLOOR)
    nodes, weights = grid.weights(batch.X)
    # Rows in the order of their nodes keep the sparse product in the cache.
    order = nodes[:, 0].argsort()
    roots = noise.rsqrt()[:, None]
    starts = np.arange(len(nodes) + 1) * nodes.shape[1]
    entries = (weights * roots)[order].ravel().numpy(), nodes[order].ravel().numpy(), starts
    W = sparse.csr_array(entries, shape=(len(nodes), grid.size))
    columns = (trend_and_target(prior, batch) * roots)[order]

    A = (W.T @ W).tocoo()
    from_node, to_node = (np.unravel_index(ends, grid.shape) for ends in A.coords)
    steps = np.subtract(to_node, from_node) + REACH
    band = np.zeros((grid.size, len(grid.band)))
    band[A.coords[0], np.ravel_multi_index(steps, [2 * REACH + 1] * len(steps))] = A.data
    return GridSums(
        band=torch.from_numpy(band),
        pulls=torch.from_numpy(W.T @ columns.numpy()),
        gram=columns.T @ columns,
        log_noise=noise.log().sum(),
        n_rows=noise.new_tensor(len(noise)),
    )


class GridSums(NamedTuple):
    """Sums over the rows.

    Attributes:
        band: (m, 7^k), the entries of A between each node and those of `Grid.band`.
        pulls: (m, p + 1), the second product above.
        gram: The third.
    """

    band: Tensor
    pulls: Tensor
    gram: Tensor
    log_noise: Tensor
    n_rows: Tensor

    @classmethod
    def of(
        cls, grid: Grid, prior: Prior, rows: Rows, tick: Tick = no_tick, entry: Entry = UNRECORDED
    ) -> "GridSums":
        chunk = _WEIGHTS_AT_ONCE // 4 ** len(grid.axes)
        return cls(*rows.map_add(partial(_of_chunk, grid, prior), chunk, tick, entry=entry))

    def padded(self, grid: Grid, padding: np.ndarray) -> "GridSums":
        """The same sums on `grid.padded(padding)`."""

        def pad(by_node: Tensor) -> Tensor:
            values = np.pad(by_node.numpy().reshape(*grid.shape, -1), [*padding, (0, 0)])
            return torch.from_numpy(values.reshape(-1, by_node.shape[1]))

        return self._replace(band=pad(self.band), pulls=pad(self.pulls))

    def precision(self, grid: Grid) -> sparse.csr_array:
        """A, (m, m)."""
        nodes, places = np.nonzero(self.band.numpy())
        others = nodes + grid.numbered(grid.band)[places]
        values = self.band.numpy()[nodes, places]
        return sparse.csr_array((values, (nodes, others)), shape=(grid.size, grid.size))
