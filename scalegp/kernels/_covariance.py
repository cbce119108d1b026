"""A kernel bound to one data set: torch parameters, evaluated on standardised inputs.

Compiled code and Fourier features read it as a flat sum of products:

    k(x, z) = sum_t prod_f variance_f * profile_f(distance_f(embed_f(x), embed_f(z)))

t runs over the terms, and f over the factors of a term. `embed` is the factor's metric: it takes
standardised inputs to coordinates without units. A factor of one column may also have `n_loadings`
`loadings` for the Kalman filter, as `backends/_state_space/form.py` describes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from scalegp._numerics.linalg import Array
from scalegp._numerics.parameters import Parameter
from scalegp._numerics.randomness import Independent
from scalegp._table.scaling import Scaling
from scalegp._table.trend import Trend
from scalegp.kernels._profiles import Profile

# A larger variance would cost the dense GP too many digits.
_DIFFUSE = 1e3
# From a gradient in some array to pairs of a tensor and the gradient in it. The tensors are
# parameters, or depend on them through autograd.
Pullback = Callable[[Array], list[tuple[Tensor, Array]]]
# Covariances (q, n) between any inputs (q, d) and n fixed points.
Cross = Callable[[Array], Array]
# From standardised inputs (..., d) to those that a kernel reads in their place.
InputMap = Callable[[Array], Array]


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


class Factor(ABC):
    """A single kernel, which is `variance()` times its `profile` between `embed`ded points.

    Attributes:
        inputs: The internal columns that it reads.
        input_map: Any map through which it reads them, such as their ranks.
        is_constant: Whether it is the variance itself, whatever the points.
    """

    inputs: Tensor
    input_map: InputMap | None = None
    is_constant = False

    @property
    def profile(self) -> Profile:
        """Only a kernel that has `terms` needs one."""
        raise NotImplementedError

    @abstractmethod
    def variance(self) -> Tensor:
        """A scalar, in internal units."""

    @abstractmethod
    def embed(self, A: Array) -> Array:
        """Coordinates (..., n, k) of standardised inputs (..., n, d)."""

    @abstractmethod
    def coordinates(self, A: Tensor) -> Tensor:
        """Coordinates in which near points are the strongly correlated ones."""

    def alpha(self) -> Tensor | None:
        """The profile's shape parameter, if it has one."""
        return None

    def directions(self) -> list[Direction]:
        """The ways in which the free parameters move the coordinates."""
        return []

    def tangents(self, A: Tensor) -> Tensor:
        """The further columns (n, t) that `directions` refer to."""
        return A[..., :0]


class Spectral(Factor):
    """`variance * E[cos(w'(x - z))]` with `w = frequencies(draw(...))`, after any `input_map`.

    Attributes:
        isotropic: Whether the distribution of a draw is the same in every direction.
    """

    isotropic = False

    @abstractmethod
    def draw(self, source: Independent) -> Tensor:
        """Draws (count, len(inputs)) from the spectral density at unit length scale."""

    @abstractmethod
    def frequencies(self, draws: Tensor) -> Tensor:
        """Angular frequencies (count, d) for standardised inputs, differentiable in the scales."""


class Finite(Protocol):
    """A map to `size` features, whose dot product is a kernel."""

    @property
    def size(self) -> int: ...

    def features(self, X: Tensor, /) -> Tensor:
        """(n, size) at standardised inputs (n, d)."""


@dataclass(frozen=True)
class Term:
    """A product of factors. A factor may stand in several terms, as c does in `(a + b) * c`.

    The `finite` ones, such as a linear kernel, are each a `Factor` that is also `Finite`.
    """

    stationary: tuple[Spectral, ...] = ()
    finite: tuple[Any, ...] = ()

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


class Start(NamedTuple):
    """The internal variances of a random walk's first level and slope."""

    level: float = 1.0
    slope: float = 1.0

    @classmethod
    def beside(cls, trend: Trend) -> "Start":
        """Diffuse. An estimated mean is already such a level, and a link needs proper priors."""
        return cls(0.0 if trend.size else _DIFFUSE, 1.0 if trend.has_prior else _DIFFUSE)


@dataclass(frozen=True)
class Context:
    """What a kernel needs to know in order to bind itself.

    Attributes:
        sample: Standardised inputs and targets from which missing hyperparameters start.
        learn: Whether the hyperparameters not `fixed` are to be learned.
        rigid: Whether a learned rotation must keep the axes of the scaled space in place.
        unit: The user's variances divided by the internal ones.
        target: The internal variance that this kernel should explain.
        unit_variances: Whether missing variances are simply 1, as there is no y to explain.
        labelled: The columns that a `Categorical` part of the kernel reads.
        input_map: Through which every part reads, as a `Clusters` part asks.
    """

    scaling: Scaling
    sample: tuple[Tensor, Tensor] | None = None
    learn: bool = False
    rigid: bool = False
    unit: float = 1.0
    target: float = 1.0
    unit_variances: bool = False
    labelled: frozenset[int] = frozenset()
    input_map: InputMap | None = None
    start: Start = Start()  # noqa: RUF009


class Covariance(ABC):
    """Inputs are standardised float64 tensors, which may have leading batch dimensions."""

    @property
    def takes_arrays(self) -> bool:
        """Whether its matrices and diagonals can also be had of NumPy arrays (n, d)."""
        return False

    @abstractmethod
    def matrix(self, A: Array, B: Array, dtype: torch.dtype = torch.float64) -> Array:
        """Covariances (..., n, m) between A (..., n, d) and B (..., m, d), in new memory."""

    @abstractmethod
    def diagonal(self, A: Array) -> Array:
        """Variances (..., n)."""

    @abstractmethod
    def parameters(self) -> list[Parameter]:
        """All of them, whether they are learned or held."""

    @abstractmethod
    def describe(self) -> Any:
        """A new kernel that holds the current hyperparameters, in the user's units."""

    @abstractmethod
    def coordinates(self, A: Tensor) -> Tensor:
        """Coordinates (..., n, k) in which near points are the strongly correlated ones."""

    def against(self, B: Array) -> Cross:
        """`matrix(A, B)` for many small A, with the work on B done once. For held parameters."""
        return partial(self.matrix, B=B)

    def band(self, X: Array, start: int) -> tuple[Array, Pullback]:
        """`matrix(X[start:], X)` outside autograd, and its pullback. It must not be changed."""
        matrix = self.matrix(X[start:], X)
        return matrix.detach(), lambda by_matrix: [(matrix, by_matrix)]

    def terms(self) -> list[Term] | None:
        """The kernel as a flat sum of products. GPyTorch and deep kernels have no such form."""
        return None

    def summands(self) -> list["Covariance"]:
        """The terms of the outermost sum, with no product multiplied out."""
        return [self]

    def single_factor(self) -> Factor | None:
        """The only factor of a kernel that has terms, and is neither a sum nor a product."""
        factors = [factor for term in self.terms() or [] for factor in term.factors]
        return factors[0] if len(factors) == 1 else None

    def spectrum(self) -> list[list[Spectral]] | None:
        """The factors of each term, if all of them are stationary."""
        terms = self.terms()
        if terms is None or any(term.finite for term in terms):
            return None
        spectrum = [list(term.stationary) for term in terms]
        return None if any(factor.input_map for term in spectrum for factor in term) else spectrum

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

    @property
    def takes_arrays(self) -> bool:
        return self.first.takes_arrays and self.second.takes_arrays

    def band(self, X: Array, start: int) -> tuple[Array, Pullback]:
        first, pull_first = self.first.band(X, start)
        second, pull_second = self.second.band(X, start)
        if self.multiply:
            return first * second, lambda by: pull_first(by * second) + pull_second(by * first)
        return first + second, lambda by: pull_first(by) + pull_second(by)

    def matrix(self, A: Array, B: Array, dtype: torch.dtype = torch.float64) -> Array:
        return self._join(self.first.matrix(A, B, dtype), self.second.matrix(A, B, dtype))

    def against(self, B: Array) -> Cross:
        return partial(self._join_at, self.first.against(B), self.second.against(B))

    def _join_at(self, first: Cross, second: Cross, A: Array) -> Array:
        return self._join(first(A), second(A))

    def diagonal(self, A: Array) -> Array:
        return self._join(self.first.diagonal(A), self.second.diagonal(A))

    def parameters(self) -> list[Parameter]:
        return self.first.parameters() + self.second.parameters()

    def describe(self) -> Any:
        return self.rebuild(self.first.describe(), self.second.describe())

    def coordinates(self, A: Tensor) -> Tensor:
        return torch.cat([self.first.coordinates(A), self.second.coordinates(A)], -1)

    def terms(self) -> list[Term] | None:
        first, second = self.first.terms(), self.second.terms()
        if first is None or second is None:
            return None
        if self.multiply:
            return [left * right for left in first for right in second]
        return first + second

    def summands(self) -> list[Covariance]:
        return [self] if self.multiply else self.first.summands() + self.second.summands()

    def log_priors(self) -> list[Tensor]:
        return self.first.log_priors() + self.second.log_priors()

    @property
    def n_parts(self) -> int:
        return self.first.n_parts + self.second.n_parts

    def _join(self, first: Array, second: Array) -> Array:
        return first * second if self.multiply else first + second
