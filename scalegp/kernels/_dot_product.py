"""Kernels of the dot product of the user's uncentred inputs. They have no spectrum."""

import math
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from itertools import combinations_with_replacement
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from scalegp._numerics.parameters import Positive
from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Leaf, Names
from scalegp.kernels._profiles import PowerProfile
from scalegp.kernels._terms import Term


@dataclass(eq=False, repr=False)
class Linear(Kernel):
    """`variance * x'z`: planes through the origin, whose slopes have that variance.

    `fixed`, `columns` and `bounds` are as for `RBF`.
    """

    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        return _DotCovariance(self, context, PowerProfile(1, has_offset=False), ("variance",))


@dataclass(eq=False, repr=False)
class Polynomial(Kernel):
    """`variance * (x'z + offset)^degree`.

    `degree` is never learned, and an `offset` of 0 stays 0. The other arguments are as for `RBF`.
    """

    degree: int = 2
    offset: float | None = None
    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        if not isinstance(self.degree, Integral) or self.degree < 1:
            raise ValueError(f"Polynomial's degree must be 1, 2, 3, ..., not {self.degree!r}.")
        profile = PowerProfile(int(self.degree), has_offset=self.offset != 0)
        if not profile.has_offset:
            return _DotCovariance(self, context, profile, ("variance",), ("degree", "offset"))
        return _DotCovariance(self, context, profile, ("offset", "variance"), ("degree",))


class _DotCovariance(Leaf):
    """A power of the dot product of `[x, sqrt(offset)]`, with x in the user's units."""

    def __init__(
        self,
        kernel: Any,
        context: Context,
        profile: PowerProfile,
        learnable: tuple[str, ...],
        others: tuple[str, ...] = (),
    ) -> None:
        super().__init__(kernel, context, learnable, others)
        self.profile = profile
        mean_square = float((self.centre.square() + self.scale.square()).sum())
        typical_dot = mean_square
        self._offset: Positive | None = None
        if profile.has_offset:
            self._offset = self.number("offset", "shape", context, lambda: mean_square)
            typical_dot += float(self._offset().detach())
        typical_value, _ = profile(self.scale.new_tensor(typical_dot))
        typical_variance = context.target / float(typical_value)
        self._variance = self.number("variance", "variance", context, lambda: typical_variance)

    def embed(self, A: Tensor) -> Tensor:
        if self._offset is None:
            return self.raw(A)
        constant = self._offset().sqrt().to(A).expand(*A.shape[:-1], 1)
        return torch.cat([self.raw(A), constant], -1)

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        value, _ = self.profile(U @ V.mT)
        return (self.variance() * value).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        value, _ = self.profile(self.embed(A).square().sum(-1))
        return self.variance() * value

    def terms(self) -> list[Term]:
        return [Term(finite=(self,))]

    @property
    def size(self) -> int:
        width = len(self.inputs) if self._offset is None else len(self.inputs) + 1
        return math.comb(width + self.profile.degree - 1, self.profile.degree)

    def features(self, X: Tensor) -> Tensor:
        """Every monomial, weighted as in the multinomial theorem."""
        points = self.embed(X)
        degree = self.profile.degree
        monomials = list(combinations_with_replacement(range(points.shape[1]), degree))
        repeats = [math.prod(map(math.factorial, Counter(m).values())) for m in monomials]
        weights = self.variance() * math.factorial(degree) / points.new_tensor(repeats)
        return points[:, monomials].prod(-1) * weights.sqrt()
