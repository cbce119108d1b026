"""The overlap kernel on labels (Qian, Wu and Wu, 2008), as a product over its columns.

k(x, z) = variance * prod_j exp(-[x_j != z_j] / lengthscale_j)
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.linalg import Array, namespace
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp._table.columns import Column, as_frame, labels_of
from scalegp._table.scaling import Scaling
from scalegp.kernels._covariance import Context, Covariance, Pullback, Term
from scalegp.kernels._leaf import (
    ColumnFactor,
    Leaf,
    OnColumns,
    resolve_columns,
)
from scalegp.kernels._profiles import LabelProfile

# Turns for each step of a label. Being irrational, they scatter the labels evenly over a torus.
_TURNS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1)
# In length scales, levels this far apart are as good as unrelated.
_FARTHEST = 10.0


@dataclass(eq=False, repr=False)
class Categorical(OnColumns):
    """`variance` within a level, times `exp(-1 / lengthscale)` for each column that differs.

    Added to another kernel, it gives each level an effect of its own. Multiplied by one, it gives
    each level a function of its own, which is correlated with those of the others. Parts of the
    same kernel that name no `columns` leave out those that this one reads.

    Args:
        lengthscale: Without units: one number, or one per column. Near 0, levels are unrelated.
        columns: Categories, or columns of whole numbers. By default all the categories, or all
            the columns if the table has none.

    The other arguments are those of `RBF`.
    """

    lengthscale: ArrayLike | None = None
    variance: float | None = None

    def __call__(self, A: ArrayLike, B: ArrayLike | None = None) -> np.ndarray:
        """The matrix (n, m) between the rows of A and B, which may hold any labels."""
        left = as_frame(A).copy()
        right = left.copy() if B is None else as_frame(B).copy()
        for own, other in zip(left.columns, right.columns, strict=False):
            labels = {*labels_of(left[own])[1], *labels_of(right[other])[1]}
            column = Column("category", tuple(labels))
            left[own] = column.read(left[own])
            right[other] = column.read(right[other])
        return super().__call__(left, right)

    def _read_columns(self, scaling: Scaling) -> list[int]:
        default = list(scaling.level_numbers) or list(range(scaling.n_own_columns))
        return resolve_columns(self, scaling, default)

    def _labelled(self, scaling: Scaling) -> frozenset[int]:
        return frozenset(self._read_columns(scaling))

    def _bind(self, context: Context) -> Covariance:
        return CategoricalCovariance(self, context)


class CategoricalCovariance(Leaf):
    takes_arrays = True

    def __init__(self, kernel: Categorical, context: Context) -> None:
        super().__init__(kernel, context, ("lengthscale", "variance"))
        self.refuse_globe()
        if context.sample is not None:
            self._require_whole_numbers(context.sample[0])
        typical = np.ones(self.lengthscale_shape())
        self._lengthscale = self.number(
            "lengthscale", "shape", context, lambda: typical, per_column=True
        )
        self._variance = self.number("variance", "variance", context, lambda: context.target)
        self._factors = tuple(_OneColumn(self, place) for place in range(len(self.inputs)))

    def _resolved_columns(self, context: Context) -> list[int]:
        level_numbers = context.scaling.level_numbers
        columns = self.kernel._read_columns(context.scaling)
        return [level_numbers.get(column, column) for column in columns]

    def _require_whole_numbers(self, X: Tensor) -> None:
        values = self.raw(X)
        if not torch.allclose(values, values.round(), rtol=0, atol=1e-3):
            raise ValueError(
                "Categorical reads categories or whole numbers, but one of its columns holds "
                "other numbers. Name its columns=, and list any such labels in categorical=."
            )

    def embed(self, A: Array) -> Array:
        """The labels (..., n, k). An inducing point between two takes the nearer."""
        return self.raw(A).round()

    def rates(self) -> Tensor:
        """One over each column's length scale."""
        return self._lengthscale().reciprocal().expand(len(self.inputs))

    def _distances(self, U: Array, V: Array) -> Iterator[Array]:
        """(..., n, m) in each column, between labels (..., n, k) and (..., m, k)."""
        return (U[..., :, None, j] != V[..., None, :, j] for j in range(U.shape[-1]))

    def _between(self, U: Array, V: Array, dtype: torch.dtype) -> Array:
        xp = namespace(U)
        rates = xp.ones(U.shape[-1], dtype=U.dtype, device=U.device) / self._lengthscale.like(U)
        # Results must have a gradient in the inputs, which is zero.
        exponent = 0 * U[..., :1]
        for rate, distances in zip(rates, self._distances(U, V), strict=True):
            exponent = exponent - rate * distances
        matrix = self._variance.like(U) * xp.exp(exponent)
        return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix

    def band(self, X: Array, start: int) -> tuple[Array, Pullback]:
        if isinstance(X, Tensor):
            return super().band(X, start)
        U = self.embed(X)
        matrix = self._between(U[start:], U, torch.float64)

        def pull_back(by_matrix: np.ndarray) -> list[tuple[Tensor, Array]]:
            by_exponent = by_matrix * matrix
            by_rates = [np.vdot(by_exponent, one) for one in self._distances(U[start:], U)]
            return [
                self._lengthscale.summed(np.array([by_rates]) / self._lengthscale.like(X)),
                (self._variance.value, by_exponent.sum()),
            ]

        return matrix, pull_back

    def coordinates(self, A: Tensor) -> Tensor:
        return torch.cat([factor.coordinates(A) for factor in self._factors], -1)

    def terms(self) -> list[Term] | None:
        return [Term(stationary=self._factors)]


class _OneColumn(ColumnFactor):
    @property
    def profile(self) -> LabelProfile:
        return LabelProfile(float(self.alpha().detach()))

    def alpha(self) -> Tensor:
        return self.whole.rates()[self.place]

    def embed(self, A: Array) -> Array:
        return self.whole.embed(A)[..., self._column]

    def coordinates(self, A: Tensor) -> Tensor:
        """Any two labels lie about as far apart as their correlation implies."""
        angles = 2 * math.pi * self.embed(A) * A.new_tensor(_TURNS)
        radius = min(self.profile.alpha, _FARTHEST) / 2
        return radius * torch.cat([angles.cos(), angles.sin()], -1)

    def draw(self, source: Independent) -> Tensor:
        """The frequency 0 for what the levels share, and any other for what they do not."""
        shared = math.exp(-self.profile.alpha)
        shares = (source.uniform() - shared) / max(1 - shared, 1e-12)
        return as_tensor(np.where(shares < 0, 0.0, math.pi * (2 * shares - 1)))
