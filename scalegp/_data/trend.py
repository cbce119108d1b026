"""The part of the mean whose coefficients are estimated: `m(x) = h(x)' beta`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
from scalegp._data.scaling import Scaling
from scalegp._runtime.memory import chunk_rows

TrendKind = Literal["known", "constant", "linear"]


def _with_ones(X: Tensor) -> Tensor:
    return torch.cat([X.new_ones((*X.shape[:-1], 1)), X], -1)


def _gram(batch: Batch) -> Sums:
    columns = _with_ones(batch.X)
    return (columns.T @ columns,)


@dataclass(frozen=True)
class Trend:
    """The columns `h(x) = [1, x] @ mixing`, or just `[1] @ mixing` if that has one row.

    `mixing` makes the columns orthonormal over the training rows. It has no columns when the mean
    is known.
    """

    mixing: Tensor

    @classmethod
    def of(cls, kind: TrendKind, rows: Rows) -> "Trend":
        """The trend for standardised `rows`."""
        if kind == "known":
            return cls(torch.from_numpy(np.ones((1, 0))))
        if kind == "constant":
            return cls(torch.from_numpy(np.ones((1, 1))))
        width = rows.sample(1, seed=0).X.shape[1]
        (gram,) = rows.map_add(_gram, chunk_rows(8 * width))
        values, vectors = torch.linalg.eigh(gram.cpu() / rows.count)
        # Constant and collinear columns have no slope that the rows could tell.
        identified = values > 1e-10 * values[-1]
        if identified.sum() >= rows.count:
            raise ValueError(
                f'mean="linear" has {width + 1} coefficients, which leaves nothing to learn from '
                f'{rows.count} sample(s). Give more rows, or use mean="constant".'
            )
        return cls(vectors[:, identified] / values[identified].sqrt())

    @property
    def size(self) -> int:
        return self.mixing.shape[1]

    def __call__(self, X: Tensor) -> Tensor:
        """The columns (..., n, size) at internal inputs (..., n, d)."""
        return _with_ones(X[..., : len(self.mixing) - 1]) @ self.mixing.to(X)

    def in_user_units(self, coefficients: Tensor, scaling: Scaling) -> np.ndarray:
        """The intercept, followed for a linear trend by one slope per input."""
        internal = self.mixing @ coefficients.cpu()
        n_slopes = len(internal) - 1
        slopes = internal[1:] * scaling.target.scale / scaling.scale[:n_slopes]
        intercept = scaling.target.inverse(internal[0]) - slopes @ scaling.centre[:n_slopes]
        return torch.cat([intercept[None], slopes]).numpy()
