"""What the weight-space backends need from a feature map."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scalegp.kernels._covariance import Covariance


class Basis(ABC):
    """Features `phi` with `phi(x)'phi(z)` close to `k(x, z)`, at one setting of the parameters."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """(..., n, size) at standardised inputs (..., n, d)."""

    @property
    @abstractmethod
    def target(self) -> Covariance | None:
        """The prior covariance, if it is more than the features span."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The tensors to save."""

    def residual_variance(self, X: Tensor, features: Tensor) -> Tensor:
        """`k(x, x) - |phi(x)|^2` (..., n) in float64: the prior variance that is left out."""
        if self.target is None:
            return X.new_zeros(X.shape[:-1])
        return (self.target.diagonal(X) - features.square().sum(-1)).clamp_min(0)

    def residual_paths(
        self, n_samples: int, rng: np.random.Generator
    ) -> Callable[[Tensor, Tensor], Tensor | float]:
        """Draws (n, n_samples) of the part that is left out, given inputs and their features."""
        return lambda X, features: 0.0
