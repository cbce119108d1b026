"""Kernels of the dot product of the user's uncentred inputs. They have no spectrum."""

import math
from collections import Counter
from itertools import combinations_with_replacement
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from scalegp._numerics.parameters import Positive
from scalegp.kernels._covariance import Context, Covariance, Expansion
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Leaf, Names


class Linear(Kernel):
    """`variance * x'z`: planes through the origin, whose slopes have that variance.

    `fixed` and `columns` are as for `RBF`.
    """

    def __init__(
        self, variance: float | None = None, *, fixed: Names = (), columns: Columns = None
    ) -> None:
        self.variance = variance
        self.fixed = fixed
        self.columns = columns

    def _bind(self, context: Context) -> Covariance:
        return _DotCovariance(self, context, ("variance",), degree=1, has_offset=False)


class Polynomial(Kernel):
    """`variance * (x'z + offset)^degree`.

    `degree` is never learned, and an `offset` of 0 stays 0. `fixed` and `columns` are as for `RBF`.
    """

    def __init__(
        self,
        degree: int = 2,
        offset: float | None = None,
        variance: float | None = None,
        *,
        fixed: Names = (),
        columns: Columns = None,
    ) -> None:
        self.degree = degree
        self.offset = offset
        self.variance = variance
        self.fixed = fixed
        self.columns = columns

    def _bind(self, context: Context) -> Covariance:
        if not isinstance(self.degree, Integral) or self.degree < 1:
            raise ValueError(f"Polynomial's degree must be 1, 2, 3, ..., not {self.degree!r}.")
        names = ("degree", "offset", "variance")
        return _DotCovariance(self, context, names, int(self.degree), has_offset=self.offset != 0)


class _DotCovariance(Leaf):
    def __init__(
        self, kernel: Any, context: Context, names: tuple[str, ...], degree: int, has_offset: bool
    ) -> None:
        super().__init__(kernel, context, names)
        self._degree = degree
        mean_square = float((self.centre.square() + self.scale.square()).sum())
        self._offset: Positive | None = None
        if has_offset:
            self._offset = self.number("offset", "shape", context, lambda: mean_square)
        size = float(self._raised(self.scale.new_tensor(mean_square)).detach())
        self._variance = self.number("variance", "variance", context, lambda: context.target / size)

    def _raised(self, dots: Tensor) -> Tensor:
        return (dots if self._offset is None else dots + self._offset()) ** self._degree

    def _raw(self, A: Tensor) -> Tensor:
        return self.centred(A) + self.centre.to(A)

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return (self._variance() * self._raised(self._raw(A) @ self._raw(B).mT)).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self._variance() * self._raised(self._raw(A).square().sum(-1))

    def coordinates(self, A: Tensor) -> Tensor:
        return A[..., self.inputs] / len(self.inputs) ** 0.5

    def expansion(self) -> Expansion:
        return [[self]]

    @property
    def size(self) -> int:
        width = len(self.inputs) + (self._offset is not None)
        return math.comb(width + self._degree - 1, self._degree)

    def features(self, X: Tensor) -> Tensor:
        """Every monomial, weighted as in the multinomial theorem."""
        raw = self._raw(X)
        if self._offset is not None:
            raw = torch.cat([raw, self._offset().sqrt().to(X).expand(len(raw), 1)], 1)
        monomials = list(combinations_with_replacement(range(raw.shape[1]), self._degree))
        repeats = [math.prod(map(math.factorial, Counter(m).values())) for m in monomials]
        weights = self._variance() * math.factorial(self._degree) / raw.new_tensor(repeats)
        return raw[:, monomials].prod(-1) * weights.sqrt()
