"""A regular grid, cubic interpolation from it, and the sums over the rows at its nodes.

    f(x) = w(x)'u,      u ~ N(0, K)

u is the function at the m nodes, and w has four weights along each axis (Keys, 1981). K is Toeplitz
along each axis, so the FFT multiplies by it (Wilson and Nickisch, 2015).

One pass gives all that is needed of the rows (Yadav, Sheldon and Musco, 2021). With the
interpolation weights W, the rows' noise variances in `Lam`, and `C = [H, y]`:

    A = W' Lam^-1 W,      W' Lam^-1 C,      C' Lam^-1 C
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft, sparse
from torch import Tensor

from scalegp._bases.fourier import outer_by_row
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import UNRECORDED, Entry, Tick, no_tick
from scalegp._table.rows import Batch, Rows, Sums
from scalegp.backends._base import trend_and_target
from scalegp.backends._lowrank.weights import NOISE_FLOOR
from scalegp.backends._problem import Prior
from scalegp.kernels._covariance import Covariance

# Two nodes share a point only if they are at most so many steps apart along every axis.
REACH = 3
# Nodes beyond the rows on each side. The cubic needs one, and the other keeps rounding harmless.
_MARGIN = 2
_WEIGHTS_AT_ONCE = 2**22


def _cubic_weights(t: Tensor) -> Tensor:
    """(..., 4), for the nodes at -1, 0, 1 and 2, at points t between 0 and 1."""
    s = 1 - t
    return torch.stack(
        [-t * s * s / 2, s * (1 + t - 1.5 * t * t), t * (1 + s - 1.5 * s * s), -s * t * t / 2], -1
    )


@dataclass(frozen=True)
class Grid:
    """Along some `axes` of internal inputs that have `width` in all. Nodes count in C order."""

    axes: tuple[int, ...]
    width: int
    origin: Tensor
    spacing: Tensor
    shape: tuple[int, ...]

    @classmethod
    def around(cls, lowest: Tensor, highest: Tensor, axes: tuple[int, ...], size: int) -> "Grid":
        """With `size` nodes from one corner of a box to the other along each axis, and a margin."""
        sides = (highest - lowest)[list(axes)]
        is_flat = sides < 1e-9
        spacing = sides.masked_fill(is_flat, 1.0) / (size - 1)
        shape = tuple(2 * _MARGIN + (2 if flat else size) for flat in is_flat)
        return cls(axes, len(lowest), lowest[list(axes)] - _MARGIN * spacing, spacing, shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _steps(self, X: Tensor) -> Tensor:
        return (X[:, list(self.axes)] - self.origin) / self.spacing

    def holds(self, X: Tensor) -> Tensor:
        """Whether each of X (n, d) has all its nodes."""
        steps = self._steps(X)
        return ((steps >= 1) & (steps < torch.tensor(self.shape) - 2)).all(1)

    def padding_for(self, lowest: Tensor, highest: Tensor) -> np.ndarray:
        """How many nodes (k, 2) it lacks before and after each axis to hold a box."""
        first, last = self._steps(torch.stack([lowest, highest])).numpy()
        lacking = np.column_stack([1.5 - first, last + 2.5 - self.shape])
        return np.ceil(lacking).clip(0, 1e9).astype(int)

    def padded(self, padding: np.ndarray) -> "Grid":
        origin = self.origin - torch.from_numpy(padding[:, 0]) * self.spacing
        return replace(self, origin=origin, shape=tuple((self.shape + padding.sum(1)).tolist()))

    def numbered(self, steps: np.ndarray) -> np.ndarray:
        """How far apart in number nodes are that lie these `steps` (..., k) apart."""
        return steps @ np.cumprod([1, *self.shape[:0:-1]])[::-1]

    def weights(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes (n, 4^k) of the points X (n, d), and their differentiable weights."""
        steps = self._steps(X)
        cells = steps.detach().floor().clamp_min(1).minimum(torch.tensor(self.shape) - 3)
        around = np.array(list(product(range(-1, 3), repeat=len(self.axes))))
        nodes = self.numbered(cells.long().numpy())[:, None] + self.numbered(around)
        return torch.from_numpy(nodes), reduce(
            outer_by_row, _cubic_weights(steps - cells).unbind(1)
        )

    def _at(self, steps: np.ndarray) -> Tensor:
        points = self.origin.new_zeros(len(steps), self.width)
        points[:, list(self.axes)] = self.origin + torch.from_numpy(steps) * self.spacing
        return points

    def points(self, nodes: np.ndarray) -> Tensor:
        """The inputs (n, d) of these nodes."""
        return self._at(np.column_stack(np.unravel_index(nodes, self.shape)))

    @cached_property
    def band(self) -> np.ndarray:
        """The steps (7^k, k) from a node to those with which it can share a point."""
        return np.array(list(product(range(-REACH, REACH + 1), repeat=len(self.axes))))

    def covariances(self, covariance: Covariance, steps: np.ndarray) -> np.ndarray:
        """Between any node and those that lie `steps` (n, k) from it."""
        return covariance.matrix(self._at(steps), self._at(0 * steps[:1]))[:, 0].numpy()


class GridKernel:
    """Multiplies vectors (m,) by K."""

    def __init__(self, grid: Grid, covariance: Covariance) -> None:
        self._shape = grid.shape
        # K is a corner of a circulant matrix that is twice as large along each axis.
        self._doubled = [fft.next_fast_len(2 * size - 1, real=True) for size in grid.shape]
        offsets = [np.rint(fft.fftfreq(size) * size) for size in self._doubled]
        steps = np.stack(np.meshgrid(*offsets, indexing="ij"), -1).reshape(-1, len(offsets))
        self._spectrum = fft.rfftn(grid.covariances(covariance, steps).reshape(self._doubled))

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        transformed = fft.rfftn(vector.reshape(self._shape), self._doubled)
        circular = fft.irfftn(self._spectrum * transformed, self._doubled)
        return circular[tuple(map(slice, self._shape))].ravel()


def interpolation_error(grid: Grid, covariance: Covariance) -> float:
    """The prior variance of `f(x) - w(x)'u`, averaged over a few places in a cell."""
    shares = np.repeat([[0.25], [0.5]], len(grid.axes), axis=1)
    X = grid.points(np.zeros(2, int))
    X[:, list(grid.axes)] += torch.from_numpy(_MARGIN + shares) * grid.spacing
    nodes, weights = grid.weights(X)
    points = torch.cat([X[:, None], grid.points(nodes.ravel().numpy()).unflatten(0, (2, -1))], 1)
    contrast = torch.cat([X.new_ones(2, 1), -weights], 1)[..., None]
    return float((contrast.mT @ covariance.matrix(points, points) @ contrast).mean())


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
