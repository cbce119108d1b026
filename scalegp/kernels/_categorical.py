"""The overlap kernel on labels (Qian, Wu and Wu, 2008), as a product over its columns.

k(x, z) = variance * prod_j exp(-[x_j != z_j] / lengthscale_j)
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._data.columns import Column, labels_of
from scalegp._data.scaling import Scaling
from scalegp._data.tables import as_frame
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Leaf, Names, resolve_columns
from scalegp.kernels._profiles import LabelProfile
from scalegp.kernels._terms import Direction, FrozenMetric, Term

# Turns for each step of a label. Being irrational, they scatter the labels evenly over a torus.
_TURNS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1)
# In length scales, levels this far apart are as good as unrelated.
_FARTHEST = 10.0


class Categorical(Kernel):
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

    def __init__(
        self,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        *,
        fixed: Names = (),
        columns: Columns = None,
        bounds: Bounds = None,
    ) -> None:
        self.lengthscale = lengthscale
        self.variance = variance
        self.fixed = fixed
        self.columns = columns
        self.bounds = bounds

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
        return _CategoricalCovariance(self, context)


class _CategoricalCovariance(Leaf):
    def __init__(self, kernel: Categorical, context: Context) -> None:
        super().__init__(kernel, context, ("lengthscale", "variance"))
        if self.on_globe:
            raise ValueError("Longitude and latitude are no labels. Give Categorical its columns=.")
        if context.sample is not None:
            self._require_whole_numbers(context.sample[0])
        shared = kernel.lengthscale is not None and np.size(kernel.lengthscale) == 1
        typical = np.ones(() if shared else len(self.inputs))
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
        values = self.centred(X) + self.centre
        if not torch.allclose(values, values.round(), rtol=0, atol=1e-3):
            raise ValueError(
                "Categorical reads categories or whole numbers, but one of its columns holds "
                "other numbers. Name its columns=, and list any such labels in categorical=."
            )

    def labels(self, A: Tensor) -> Tensor:
        """(..., n, k). An inducing point between two labels takes the nearer."""
        return (self.centred(A) + self.centre.to(A)).round()

    def rates(self) -> Tensor:
        """One over each column's length scale."""
        return self._lengthscale().reciprocal().expand(len(self.inputs))

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        left, right = self.labels(A), self.labels(B)
        # Results must have a gradient in the inputs, which is zero.
        product = self.variance().to(A) + 0 * left[..., :1]
        for place, rate in enumerate(self.rates().to(A)):
            differs = left[..., :, None, place] != right[..., None, :, place]
            product = product * torch.where(differs, torch.exp(-rate), 1.0)
        return product.to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance().to(A).expand(A.shape[:-1])

    def coordinates(self, A: Tensor) -> Tensor:
        return torch.cat([factor.coordinates(A) for factor in self._factors], -1)

    def terms(self) -> list[Term]:
        return [Term(stationary=self._factors)]


@dataclass(eq=False)
class _OneColumn:
    """The factor of one of the columns. The first carries the variance."""

    whole: _CategoricalCovariance
    place: int
    is_constant = False
    isotropic = False

    def __post_init__(self) -> None:
        self.inputs = self.whole.inputs[self.place : self.place + 1]

    @property
    def profile(self) -> LabelProfile:
        return LabelProfile(float(self.alpha().detach()))

    def variance(self) -> Tensor:
        variance = self.whole.variance()
        return torch.ones_like(variance) if self.place else variance

    def alpha(self) -> Tensor:
        return self.whole.rates()[self.place]

    def embed(self, A: Tensor) -> Tensor:
        return self.whole.labels(A)[..., self.place : self.place + 1]

    def coordinates(self, A: Tensor) -> Tensor:
        """Any two labels lie about as far apart as their correlation implies."""
        angles = 2 * math.pi * self.embed(A) * A.new_tensor(_TURNS)
        radius = min(self.profile.alpha, _FARTHEST) / 2
        return radius * torch.cat([angles.cos(), angles.sin()], -1)

    def directions(self) -> list[Direction]:
        return []

    def tangents(self, A: Tensor) -> Tensor:
        return A[..., :0]

    def draw(self, source: Independent) -> Tensor:
        """The frequency 0 for what the levels share, and any other for what they do not."""
        shared = math.exp(-self.profile.alpha)
        shares = (source.uniform() - shared) / max(1 - shared, 1e-12)
        return as_tensor(np.where(shares < 0, 0.0, math.pi * (2 * shares - 1)))

    def _to_labels(self) -> Tensor:
        """(1, d), which takes standardised inputs to this column's labels, less their mean."""
        is_own = torch.from_numpy(np.arange(len(self.whole.inputs)) == self.place)
        return self.whole.widen((self.whole.scale * is_own)[None])

    def frequencies(self, draws: Tensor) -> Tensor:
        return draws @ self._to_labels()

    def frozen_metric(self) -> FrozenMetric:
        return FrozenMetric(self._to_labels().T.numpy())
