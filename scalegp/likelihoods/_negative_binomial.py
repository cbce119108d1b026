"""Counts that vary more than Poisson's: `var(y | f) = mean + mean^2 / dispersion`."""

from typing import ClassVar

import numpy as np
from scipy import special

from scalegp.likelihoods._base import Number
from scalegp.likelihoods._linked import Linked
from scalegp.likelihoods._tilted import Normal


class NegativeBinomial(Linked):
    """Clumped counts, whose mean is `exposure * exp(f)`.

    Args:
        dispersion: The variance is `mean + mean^2 / dispersion`, so a large one is Poisson's law.
            A number is a starting value, unless it is `fixed` or the model has `optimize=False`.
        fixed: `"dispersion"` holds it.
    """

    name = "negative_binomial"
    _numbers: ClassVar = {"dispersion": Number(2.0, 0.01, 1e5)}

    def __init__(
        self, dispersion: float | None = None, *, fixed: str | tuple[str, ...] = ()
    ) -> None:
        self.dispersion = dispersion
        self.fixed = fixed

    @property
    def _r(self) -> float:
        assert self.dispersion is not None
        return float(self.dispersion)

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        r = self._r
        log_odds = f + np.log(exposure / r)
        constant = -np.log(y + r) - special.betaln(y + 1, r)
        return constant + y * log_odds - (y + r) * np.logaddexp(0, log_odds)

    def _cdf(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return special.betainc(self._r, y + 1, self._r / (self._r + self._mean(f, exposure)))

    def _variance(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        mean = self._mean(f, exposure)
        return mean + mean**2 / self._r

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rate = rng.gamma(self._r, self._mean(f, exposure) / self._r)
        return rng.poisson(rate.clip(max=1e15)).astype(float)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        return Normal(np.log((y + 0.5) / exposure), 1 / (y + 0.5) + 1 / self._r)

    def _in_words(self, noise: float) -> str:
        return f"negative binomial counts, dispersion {self._r:.3g}"
