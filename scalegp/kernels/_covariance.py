"""A kernel bound to one data set: torch parameters, evaluated on standardised inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from scalegp._data.scaling import Scaling
from scalegp._numerics.parameters import Parameter
from scalegp._numerics.randomness import Independent


@dataclass(frozen=True)
class Context:
    """What a kernel needs to know in order to bind itself.

    Attributes:
        sample: Standardised inputs and targets from which missing numbers start.
        learn: Whether the numbers that are not `fixed` are to be learned.
        rigid: Whether a learned rotation must keep the axes of the scaled space in place.
        unit: The user's variances divided by the internal ones.
        target: The internal variance that this kernel should explain.
        unit_variances: Whether missing variances are simply 1, as there is no y to explain.
    """

    scaling: Scaling
    sample: tuple[Tensor, Tensor] | None = None
    learn: bool = False
    rigid: bool = False
    unit: float = 1.0
    target: float = 1.0
    unit_variances: bool = False


class Spectral(Protocol):
    """A stationary kernel, `variance * E[cos(w'(x - z))]` with `w = frequencies(draw(...))`."""

    inputs: Tensor
    isotropic: bool

    def variance(self) -> Tensor: ...

    def draw(self, source: Independent) -> Tensor:
        """Draws (count, len(inputs)) from the spectral density at unit length scale."""

    def frequencies(self, draws: Tensor) -> Tensor:
        """Angular frequencies (count, d) for standardised inputs, differentiable in the scales."""


@runtime_checkable
class Finite(Protocol):
    """A kernel that is exactly the dot product of `size` features."""

    @property
    def size(self) -> int: ...

    def features(self, X: Tensor, /) -> Tensor:
        """(n, size) at standardised inputs (n, d)."""


Expansion = list[list[Spectral | Finite]]


class Covariance(ABC):
    """Inputs are standardised, float64, and may have leading batch dimensions."""

    @abstractmethod
    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Covariances (..., n, m) between A (..., n, d) and B (..., m, d), in new memory."""

    @abstractmethod
    def diagonal(self, A: Tensor) -> Tensor:
        """Variances (..., n)."""

    @abstractmethod
    def parameters(self) -> list[Parameter]: ...

    @abstractmethod
    def describe(self) -> Any:
        """A new kernel that holds the current numbers, in the user's units."""

    @abstractmethod
    def coordinates(self, A: Tensor) -> Tensor:
        """Coordinates (..., n, k) in which near points are the strongly correlated ones."""

    def expansion(self) -> Expansion | None:
        """The kernel as a sum of products of stationary and finite ones, if it is one."""
        return None

    def spectrum(self) -> list[list[Spectral]] | None:
        """The expansion, if every factor is stationary."""
        terms = self.expansion()
        stationary = [[f for f in term if not isinstance(f, Finite)] for term in terms or []]
        return stationary if stationary == terms else None

    @property
    def n_parts(self) -> int:
        """How many single kernels it is made of. Each keeps matrices of its own for a gradient."""
        return 1

    def log_priors(self) -> list[Tensor]:
        """Log densities of the priors that the user attached."""
        return []


@dataclass(frozen=True)
class Combined(Covariance):
    """The sum or the product of two covariances. `rebuild` joins their descriptions."""

    first: Covariance
    second: Covariance
    multiply: bool
    rebuild: Callable[[Any, Any], Any]

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self._join(self.first.matrix(A, B, dtype), self.second.matrix(A, B, dtype))

    def diagonal(self, A: Tensor) -> Tensor:
        return self._join(self.first.diagonal(A), self.second.diagonal(A))

    def parameters(self) -> list[Parameter]:
        return self.first.parameters() + self.second.parameters()

    def describe(self) -> Any:
        return self.rebuild(self.first.describe(), self.second.describe())

    def coordinates(self, A: Tensor) -> Tensor:
        return torch.cat([self.first.coordinates(A), self.second.coordinates(A)], -1)

    def expansion(self) -> Expansion | None:
        first, second = self.first.expansion(), self.second.expansion()
        if first is None or second is None:
            return None
        return [a + b for a in first for b in second] if self.multiply else first + second

    def log_priors(self) -> list[Tensor]:
        return self.first.log_priors() + self.second.log_priors()

    @property
    def n_parts(self) -> int:
        return self.first.n_parts + self.second.n_parts

    def _join(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second if self.multiply else first + second
