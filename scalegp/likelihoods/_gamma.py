"""Positive amounts whose std is a fixed share of their mean: `var(y | f) = mean^2 / shape`."""

from typing import ClassVar

import numpy as np
from scipy import special

from scalegp.likelihoods._base import Number
from scalegp.likelihoods._linked import Linked
from scalegp.likelihoods._tilted import Normal


class Gamma(Linked):
    """Positive amounts, whose mean is `exposure * exp(f)`.

    Args:
        shape: The variance is `mean^2 / shape`. A number is a starting value, unless it is `fixed`
            or the model has `optimize=False`.
        fixed: `"shape"` holds it.
    """

    name = "gamma"
    _is_count = False
    _domain = 'amounts above 0 (with zeros, use likelihood="tweedie")'
    _numbers: ClassVar = {"shape": Number(4.0, 0.05, 1e6)}

    def __init__(self, shape: float | None = None, *, fixed: str | tuple[str, ...] = ()) -> None:
        self.shape = shape
        self.fixed = fixed

    @property
    def _k(self) -> float:
        assert self.shape is not None
        return float(self.shape)

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y > 0

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        k = self._k
        log_ratio = np.log(k * y / exposure) - f
        return k * log_ratio - np.exp(log_ratio.clip(max=300)) - np.log(y) - special.gammaln(k)

    def _cdf(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return special.gammainc(self._k, self._k * y / self._mean(f, exposure))

    def _variance(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return self._mean(f, exposure) ** 2 / self._k

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.gamma(self._k, self._mean(f, exposure) / self._k)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        return Normal(np.log(y / exposure + 1e-300), np.full(y.shape, 1 / self._k))

    def _in_words(self, noise: float) -> str:
        return f"gamma, shape {self._k:.3g}"
