"""What the weight-space backends need from a feature map.

    f(x) = phi(x)'v + r(x),      v ~ N(0, I),      var r(x) = k(x, x) - |phi(x)|^2

The residual r is what the features leave out of the prior. It is zero if they are the prior.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp.kernels._covariance import Covariance


class Share(NamedTuple):
    """One summand's part of a basis at n points.

    Attributes:
        features: (n, size), its covariance with the weights v. Those of all summands add to `phi`.
        residual_variance: (n,), the part of its prior variance that the weights leave open.
    """

    features: Tensor
    residual_variance: Tensor


class Basis(ABC):
    """Features `phi` with `phi(x)'phi(z)` close to `k(x, z)`, at one setting of the parameters."""

    @property
    @abstractmethod
    def size(self) -> int:
        """How many features there are."""

    @abstractmethod
    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """(..., n, size) at standardised inputs (..., n, d)."""

    @property
    def target(self) -> Covariance | None:
        """The prior covariance, if it is more than the features span."""
        return None

    def shares(self, summands: list[Covariance], X: Tensor) -> Iterator[Share]:
        """At X (n, d), for each summand of the kernel that the basis was made from."""
        yield Share(self.features(X), X.new_zeros(len(X)))

    def state(self) -> dict[str, Tensor]:
        """The tensors to save."""
        return {}

    def residual_variance(self, X: Tensor, features: Tensor) -> Tensor:
        """`k(x, x) - |phi(x)|^2` (..., n) in float64: the prior variance that is left out."""
        if self.target is None:
            return X.new_zeros(X.shape[:-1])
        return (self.target.diagonal(X) - features.square().sum(-1)).clamp_min(0)

    def residual_paths(
        self, n_samples: int, rng: np.random.Generator
    ) -> Callable[[Tensor, Tensor], Tensor | float]:
        """Draws (n, n_samples) of r, given inputs (n, d) and their features (n, size)."""
        return lambda X, features: 0.0
