"""The contract between the estimator and its backends."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._data.rows import Batch, Rows
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp.backends._problem import Prior, Problem

# Fixed draws of the latent function: (q, d) to (q, n_samples), differentiably.
Paths = Callable[[Tensor], Tensor]


class Posterior(ABC):
    """An immutable posterior over the latent function, trend included, in internal units.

    Inputs are (..., q, d), and results are differentiable in them.

    Attributes:
        count: How many rows it is conditioned on.
        coefficients: The trend's estimated coefficients.
        log_evidence: At those coefficients; or the backend's bound on it.
        jitter: The variance that had to be added to the noise of the training rows.
    """

    prior: Prior
    count: int
    coefficients: Tensor
    log_evidence: float
    jitter: float = 0.0

    @property
    @abstractmethod
    def width(self) -> int:
        """How many numbers one query point needs at a time, which sets the size of chunks."""

    @abstractmethod
    def mean(self, X: Tensor) -> Tensor:
        """The mean (..., q)."""

    @abstractmethod
    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance (..., q). Rounding may leave the variance just below 0."""

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The same for a few points (q, d) in NumPy, where there is such a shortcut."""
        return None

    @abstractmethod
    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q)."""

    @abstractmethod
    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths: ...

    @property
    def training_rows(self) -> Batch | None:
        """The rows, if it keeps them."""
        return None

    @abstractmethod
    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """The mean and variance (n,) of each observation, given all the others.

        `rows` are some of the training rows; None stands for `training_rows`.
        """

    @abstractmethod
    def update(self, rows: Rows) -> "Posterior":
        """The posterior given `rows` as well, with the same prior."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The tensors from which `Backend._restore` rebuilds it."""

    def settings(self) -> dict[str, int]:
        """The backend's settings that are capped by the number of rows, as they now stand."""
        return {}


@dataclass
class Fit:
    """A posterior, the settings that reproduce it, and how it came about.

    `choices` are sentences for `summary()`; `cautions` are raised as warnings.
    """

    posterior: Posterior
    backend: "Backend"
    trace: Trace
    choices: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    bounds: list[BoundReached] = field(default_factory=list)


class Backend(BaseEstimator, ABC):
    """The settings of one method of inference."""

    name: ClassVar[str]
    _any_likelihood: ClassVar[bool] = False
    # The setting that says how good the approximation is.
    _size: ClassVar[str | None] = None

    @abstractmethod
    def _fit(self, problem: Problem) -> Fit: ...

    @abstractmethod
    def _restore(self, prior: Prior, state: dict[str, Tensor]) -> Posterior: ...

    def _changed(self, **settings: object) -> Self:
        changed = copy.deepcopy(self)
        changed.__dict__.update(settings)
        return changed

    def _resized(self, size: int) -> Self:
        """These settings, with a fresh approximation of this size."""
        return self._changed(**{str(self._size): size})

    def _require_counts(self, *names: str, optional: bool = False) -> None:
        for name in names:
            value = getattr(self, name)
            whole = isinstance(value, Integral) and type(value) is not bool and int(value) >= 1
            if not (whole or (optional and value is None)):
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be a whole number of at least 1, "
                    f"not {value!r}."
                )

    def _require_rates(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 < float(value) <= 1:
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be above 0 and at most 1, not {value!r}."
                )
