"""Ranked inputs: each column is moved most of the way to its normal score.

    t(x) = (1 - SHARE) x + SHARE * spread * score(x)

The score runs straight between a few quantiles, and is level beyond them. So t still rises there,
and stays in the column's own units. One length scale then suits a column that spans decades.
A column whose quantiles are all equal is only shifted.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from scalegp._numerics.linalg import Array
from scalegp._numerics.parameters import as_tensor
from scalegp.kernels._covariance import InputMap

N_QUANTILES = 32
_SHARE = 0.75


def _levels(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def quantiles_of(X: np.ndarray) -> np.ndarray:
    """(N_QUANTILES, k), of rows (n, k). They are values that occur, so that ties stay ties."""
    return np.quantile(X, _levels(N_QUANTILES), axis=0, method="closest_observation")


@dataclass(frozen=True, eq=False)
class Ranks:
    """That map, on the internal `inputs` (k,) of standardised rows.

    Attributes:
        knots: (k, K), rising.
        intercepts, slopes: (k, K + 1), of t before each knot, and last beyond them all.
        first: Any map that comes before it.
    """

    inputs: Tensor
    knots: Tensor
    intercepts: Tensor
    slopes: Tensor
    first: InputMap | None = None

    @classmethod
    def of(cls, inputs: Tensor, quantiles: np.ndarray, first: InputMap | None) -> "Ranks":
        """From standardised quantiles (K, k)."""
        knots = quantiles.T
        # Equal quantiles share their mean score.
        is_tied = knots[:, :, None] == knots[:, None]
        scores = is_tied @ ndtri(_levels(len(quantiles))) / is_tied.sum(2)
        values = (1 - _SHARE) * knots + _SHARE * knots.std(1, keepdims=True) * scores
        steps = np.diff(knots)
        between = np.diff(values) / np.where(steps > 0, steps, np.inf)
        slopes = np.pad(between, ((0, 0), (1, 1)), constant_values=1 - _SHARE)
        slopes[np.ptp(knots, axis=1) == 0] = 1
        through = np.r_[0, : len(quantiles)]
        intercepts = values[:, through] - slopes * knots[:, through]
        return cls(inputs, as_tensor(knots), as_tensor(intercepts), as_tensor(slopes), first)

    def of_column(self, place: int) -> "Ranks":
        """For only that one of the inputs."""
        names = "inputs", "knots", "intercepts", "slopes"
        return replace(self, **{name: getattr(self, name)[place : place + 1] for name in names})

    def __call__(self, A: Array) -> Array:
        """A copy of A (..., d) with those inputs mapped."""
        if isinstance(A, np.ndarray):
            return self(torch.tensor(A)).numpy()
        A = self.first(A) if self.first else A
        inputs = self.inputs.to(A.device)
        x = A[..., inputs].reshape(-1, len(inputs)).T.contiguous()
        piece = torch.searchsorted(self.knots.to(x), x.detach())
        t = self.intercepts.to(x).gather(1, piece) + self.slopes.to(x).gather(1, piece) * x
        return A.index_copy(-1, inputs, t.T.reshape(*A.shape[:-1], len(inputs)))
