"""`k(X, Z) V`, summed over tiles so that the kernel matrix is never held whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_array
from torch import Tensor

from scalegp._data.scaling import Scaling
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._kernel import bind_alone

_TILE_COLUMNS = 4096


class Solution(NamedTuple):
    """What an iterative solver found: weights (m, t), and the iterations that a target took."""

    weights: Tensor
    n_iterations: int
    converged: bool


@dataclass(frozen=True)
class KernelExpansion:
    """The functions `f(x) = sum_j k(x, z_j) w_j`, for any weights w.

    `points` are the z_j, (m, d), already standardised by `scaling`. X is in the user's units.
    """

    covariance: Covariance
    scaling: Scaling
    points: Tensor

    def tiles(self, X: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """`k(X, Z)` for X (n, d), a few rows at a time, and which rows."""
        for part in spans(len(X), chunk_rows(len(self.points))):
            standardised = self.scaling.encode(as_tensor(X[part]))
            yield part, self.covariance.matrix(standardised, self.points)

    @torch.no_grad()
    def evaluate(self, X: np.ndarray, weights: Tensor) -> np.ndarray:
        """f at X (n, d): (n,) for weights (m,), and (n, t) for weights (m, t)."""
        result = weights.new_zeros(len(X), *weights.shape[1:])
        for columns in spans(len(self.points), _TILE_COLUMNS):
            strip = replace(self, points=self.points[columns])
            for rows, tile in strip.tiles(X):
                result[rows] += tile @ weights[columns]
        return result.numpy()


def kernel_product(kernel: Any, A: ArrayLike, B: ArrayLike, V: ArrayLike) -> np.ndarray:
    """`kernel(A, B) @ V` for A (n, d), B (m, d) and V (m,) or (m, t), in memory linear in n + m."""
    left = check_array(on_host(A))
    right = check_array(on_host(B))
    weights = check_array(on_host(V), ensure_2d=False)
    if left.shape[1] != right.shape[1] or len(right) != len(weights):
        raise ValueError(
            "A and B need the same columns, and V a row for each of B's, but the shapes are "
            f"{left.shape}, {right.shape} and {weights.shape}."
        )
    points = as_tensor(right)
    names = tuple(getattr(A, "columns", ())) or None
    covariance, scaling = bind_alone(kernel, points, names)
    expansion = KernelExpansion(covariance, scaling, scaling.encode(points))
    return expansion.evaluate(left, as_tensor(weights))
