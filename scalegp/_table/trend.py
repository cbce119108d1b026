"""The part of the mean whose coefficients are estimated: `m(x) = h(x)' beta`.

With Gaussian noise, beta has a flat prior. Behind a link it needs a proper one, or the coefficient
of a level without events would run off. That prior's precision is

    sum_i leverage_i h(x_i) h(x_i)' / variance

which gives the mean of every level this variance, however few its rows and however it is coded.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from scipy.linalg import null_space
from torch import Tensor

from scalegp._numerics.linalg import Array, like
from scalegp._runtime.memory import chunk_rows
from scalegp._table.rows import Batch, Rows, Sums
from scalegp._table.scaling import Scaling

TrendKind = Literal["known", "constant", "linear"]


def _with_ones(X: Tensor) -> Tensor:
    return torch.cat([X.new_ones((*X.shape[:-1], 1)), X], -1)


def _entries(axes: tuple[int, ...]) -> list[int]:
    """Where the intercept and these slopes stand in `[1, x]`."""
    return [0, *(axis + 1 for axis in axes)]


def _gram(batch: Batch) -> Sums:
    columns = _with_ones(batch.X)
    return (columns.T @ columns,)


def _gram_by_leverage(orthonormal: "Trend", n_rows: int, batch: Batch) -> Sums:
    columns = orthonormal(batch.X)
    leverages = columns.square().sum(1, keepdim=True) / n_rows
    return (columns.T @ (leverages * columns),)


@dataclass(frozen=True)
class Trend:
    """The columns `h(x) = [1, x] @ mixing`, or just `[1] @ mixing` if that has one row.

    Attributes:
        mixing: It has no columns when the mean is known, and rows of zeros for the inputs that
            have no slope.
        axes: The internal inputs that have one, in the user's order.
        has_prior: Whether `beta ~ N(0, I)`. Otherwise its prior is flat, and the columns are
            orthonormal over the training rows.
    """

    mixing: Tensor
    axes: tuple[int, ...] = ()
    has_prior: bool = False

    @classmethod
    def of(cls, kind: TrendKind, rows: Rows, axes: tuple[int, ...]) -> "Trend":
        """The trend for standardised `rows`."""
        if kind == "known":
            return cls(torch.from_numpy(np.ones((1, 0))))
        if kind == "constant":
            return cls(torch.from_numpy(np.ones((1, 1))))
        width = rows.sample(1, seed=0).X.shape[1]
        (gram,) = rows.map_add(_gram, chunk_rows(8 * width))
        used = _entries(axes)
        values, vectors = torch.linalg.eigh(gram.cpu()[used][:, used] / rows.count)
        # Constant and collinear columns have no slope that the rows could tell.
        identified = values > 1e-10 * values[-1]
        if identified.sum() >= rows.count:
            raise ValueError(
                f'mean="linear" has {len(used)} coefficients, which leaves nothing to learn from '
                f'{rows.count} sample(s). Give more rows, or use mean="constant".'
            )
        mixing = values.new_zeros(1 + width, int(identified.sum()))
        mixing[used] = vectors[:, identified] / values[identified].sqrt()
        return cls(mixing, axes)

    def with_prior(self, variance: float, rows: Rows) -> "Trend":
        """This flat trend of `rows`, with the prior above."""
        root = self.mixing.new_ones(self.size, self.size)
        if self.size > 1:
            of_chunk = partial(_gram_by_leverage, self, rows.count)
            (precision,) = rows.map_add(of_chunk, chunk_rows(8 * len(self.mixing)))
            root = torch.linalg.cholesky(precision.cpu().inverse())
            # A plane is least sure in the corners of the rows' box, which a few rows may not
            # reach, and where a log link would blow it up.
            X = rows.sample(2000, 0).X
            lowest, highest = X.aminmax(dim=0)
            nearest_corners = torch.where((lowest + highest) / 2 < X, highest, lowest)
            farthest = (self(nearest_corners).cpu() @ root).square().sum(1).max()
            root /= farthest.clamp(1, 4).sqrt()
        return Trend(self.mixing @ root * variance**0.5, self.axes, has_prior=True)

    @property
    def size(self) -> int:
        return self.mixing.shape[1]

    def prior_rows(self, like: Tensor) -> Tensor:
        """The prior as whitened observations `[h, y]`: (size, size + 1), or no rows if flat."""
        n_rows = self.size if self.has_prior else 0
        return torch.eye(n_rows, self.size + 1).to(like)

    def __call__(self, X: Array) -> Array:
        """The columns (..., n, size) at internal inputs (..., n, d)."""
        mixing = like(self.mixing, X)
        return mixing[0] + X[..., : len(mixing) - 1] @ mixing[1:]

    def _to_user_units(self, scaling: Scaling) -> np.ndarray:
        """What takes the internal intercept and slopes to the user's, less y's centre."""
        axes = list(self.axes)
        scales, centres = scaling.scale[axes].numpy(), scaling.centre[axes].numpy()
        matrix = np.diag(np.r_[1, 1 / scales])
        matrix[0, 1:] = -centres / scales
        return scaling.target.scale * matrix

    def in_user_units(self, coefficients: Tensor, scaling: Scaling) -> np.ndarray:
        """The intercept, followed by the slopes."""
        internal = self.mixing[_entries(self.axes)] @ coefficients.cpu()
        found = self._to_user_units(scaling) @ internal.numpy()
        found[0] += scaling.target.centre
        return found

    def standard_errors(self, covariance: Tensor, scaling: Scaling) -> np.ndarray:
        """Of those, from the coefficients' covariance. Infinite for what the rows cannot tell."""
        mixing = self.mixing[_entries(self.axes)].numpy()
        if not self.size:
            return np.zeros(1)
        matrix = self._to_user_units(scaling)
        root = matrix @ mixing
        stds = np.sqrt(((root @ covariance.cpu().numpy()) * root).sum(1))
        untold = matrix @ null_space(mixing.T)
        is_told = np.linalg.norm(untold, axis=1) <= 1e-6 * np.linalg.norm(matrix, axis=1)
        return np.where(is_told, stds, np.inf)
