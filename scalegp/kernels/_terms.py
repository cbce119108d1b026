"""A kernel as a flat sum of products, the form in which every quick route reads it.

    k(x, z) = sum_t prod_f variance_f * profile_f(distance_f(embed_f(x), embed_f(z)))

t runs over the terms, and f over the factors of a term. `embed` is the factor's metric: it takes
standardised inputs to coordinates without units.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from scalegp._numerics.randomness import Independent
from scalegp.kernels._profiles import Profile


class Direction(NamedTuple):
    """One way in which learning can move a factor's coordinates.

    Attributes:
        amount: A scalar, differentiable in the parameters.
        pairs: For each (source, target), a small change e of `amount` adds e times the column
            `source` to the coordinate `target`. The columns are the coordinates, followed by the
            factor's `tangents`.
    """

    amount: Tensor
    pairs: list[tuple[int, int]]


class Factor(Protocol):
    """A single kernel, which is `variance()` times its `profile` between `embed`ded points.

    Attributes:
        is_constant: Whether that is the variance itself, whatever the points.
    """

    is_constant: bool

    @property
    def profile(self) -> Profile: ...

    def variance(self) -> Tensor:
        """A scalar, in internal units."""

    def alpha(self) -> Tensor | None:
        """The profile's shape parameter, if it has one."""

    def embed(self, A: Tensor) -> Tensor:
        """Coordinates (..., n, k) of standardised inputs (..., n, d)."""

    def coordinates(self, A: Tensor) -> Tensor:
        """Coordinates in which near points are the strongly correlated ones."""

    def directions(self) -> list[Direction]:
        """The ways in which the free parameters move the coordinates."""

    def tangents(self, A: Tensor) -> Tensor:
        """The further columns (n, t) that `directions` refer to."""


class Spectral(Factor, Protocol):
    """A stationary factor, `variance * E[cos(w'(x - z))]` with `w = frequencies(draw(...))`.

    Attributes:
        inputs: The internal columns that it reads.
        isotropic: Whether the law of a draw is the same in every direction.
    """

    inputs: Tensor
    isotropic: bool

    def draw(self, source: Independent) -> Tensor:
        """Draws (count, len(inputs)) from the spectral density at unit length scale."""

    def frequencies(self, draws: Tensor) -> Tensor:
        """Angular frequencies (count, d) for standardised inputs, differentiable in the scales."""


class Finite(Protocol):
    """A map to `size` features, whose dot product is a kernel."""

    @property
    def size(self) -> int: ...

    def features(self, X: Tensor, /) -> Tensor:
        """(n, size) at standardised inputs (n, d)."""


class FiniteFactor(Factor, Finite, Protocol):
    """A factor that is exactly the dot product of its features, such as a linear kernel."""


@dataclass(frozen=True)
class Term:
    """A product of factors. A factor may stand in several terms, as c does in `(a + b) * c`."""

    stationary: tuple[Spectral, ...] = ()
    finite: tuple[FiniteFactor, ...] = ()

    @property
    def factors(self) -> tuple[Factor, ...]:
        return (*self.stationary, *self.finite)

    @property
    def varying_factors(self) -> tuple[Factor, ...]:
        """All but the constant ones, which count only in the variance."""
        return tuple(factor for factor in self.factors if not factor.is_constant)

    @property
    def is_compiled(self) -> bool:
        """Whether compiled code knows every factor's profile."""
        return all(factor.profile.family is not None for factor in self.factors)

    def variance(self) -> Tensor:
        """The product of the factors' variances."""
        return reduce(torch.mul, [factor.variance() for factor in self.factors])

    def typical_std(self) -> float:
        """The root of that variance; or 1, as of a standardised y, if it is that of a slope."""
        has_slopes = not all(factor.is_constant for factor in self.finite)
        return 1.0 if has_slopes else float(self.variance().detach().sqrt())

    def coordinates(self, A: Tensor) -> Tensor:
        """Those of its varying factors, side by side."""
        return torch.cat([factor.coordinates(A) for factor in self.varying_factors], -1)

    def __mul__(self, other: "Term") -> "Term":
        return Term(self.stationary + other.stationary, self.finite + other.finite)
