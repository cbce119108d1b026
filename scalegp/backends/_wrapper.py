"""A posterior whose predictions are those of another, which saw stand-ins for the rows."""

import numpy as np
from torch import Tensor

from scalegp.backends._posterior import Paths, Posterior


class Wrapper(Posterior):
    """It leaves open all that concerns the rows themselves."""

    def __init__(self, inner: Posterior) -> None:
        self.inner = inner
        self.prior = inner.prior
        self.coefficients = inner.coefficients
        self.jitter = inner.jitter

    @property
    def width(self) -> int:
        return self.inner.width

    def mean(self, X: Tensor) -> Tensor:
        return self.inner.mean(X)

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.marginals(X)

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        return self.inner.quick_marginals(X)

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.joint(X)

    def coefficient_covariance(self) -> Tensor:
        return self.inner.coefficient_covariance()

    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.terms(X)

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        return self.inner.paths(n_samples, rng)

    def settings(self) -> dict[str, int]:
        return self.inner.settings()
