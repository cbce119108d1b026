"""A regular grid, cubic interpolation from it, and a stationary kernel on it.

    f(x) = w(x)'u,      u ~ N(0, K)

u is the function at the m nodes, and w has four weights along each axis (Keys, 1981). K is Toeplitz
along each axis, so the FFT multiplies by it (Wilson and Nickisch, 2015).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from scalegp.kernels._covariance import Covariance

# Two nodes share a point only if they are at most so many steps apart along every axis.
REACH = 3
# Nodes beyond the rows on each side. The cubic needs one, and the other keeps rounding harmless.
_MARGIN = 2


def _cubic_weights(t: Tensor) -> Tensor:
    """(..., 4), for the nodes at -1, 0, 1 and 2, at points t between 0 and 1."""
    s = 1 - t
    return torch.stack(
        [-t * s * s / 2, s * (1 + t - 1.5 * t * t), t * (1 + s - 1.5 * s * s), -s * t * t / 2], -1
    )


def _outer(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, None] * second[:, None]).flatten(1)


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
        return torch.from_numpy(nodes), reduce(_outer, _cubic_weights(steps - cells).unbind(1))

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
