"""Amounts with exact zeros: a Poisson number of gamma lumps (Dunn and Smyth, 2005).

With the mean m, the power p and the dispersion d, the variance is `d m^p`, and

    number ~ Poisson(m^(2 - p) / (d (2 - p)))
    lump ~ Gamma((2 - p) / (p - 1), d (p - 1) m^(p - 1))
"""

from typing import ClassVar

import numpy as np
from scipy import special

from scalegp.likelihoods._base import Number
from scalegp.likelihoods._linked import Linked
from scalegp.likelihoods._tilted import Normal, Outcomes

_DENSITY_TERMS = 48
_CDF_TERMS = 18


def _numbers_near(
    peak: np.ndarray, n_terms: int, deviations: float
) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers (..., n_terms) from 1, evenly spread about a Poisson peak; and their step."""
    reach = deviations * np.sqrt(peak)
    first = np.floor(peak - reach).clip(1)
    step = np.ceil((peak + reach - first) / n_terms).clip(1)
    return first[..., None] + step[..., None] * np.arange(n_terms), step


class Tweedie(Linked):
    """Amounts that are often exactly 0, such as a catch or a claim, with mean `exposure * exp(f)`.

    Args:
        power: From 1, which is like Poisson's law, to 2, which is the gamma.
        dispersion: The variance is `dispersion * mean^power`.
        fixed: The names of those to hold. Other numbers are starting values, unless the model has
            `optimize=False`.
    """

    name = "tweedie"
    _is_count = False
    _domain = "amounts from 0"
    _numbers: ClassVar = {
        "power": Number(1.5, 1.05, 1.95, above=1.0, below=2.0),
        "dispersion": Number(1.0, 1e-30, 1e30),
    }

    def __init__(
        self,
        power: float | None = None,
        dispersion: float | None = None,
        *,
        fixed: str | tuple[str, ...] = (),
    ) -> None:
        self.power = power
        self.dispersion = dispersion
        self.fixed = fixed

    @property
    def _fitted(self) -> tuple[float, float]:
        assert self.power is not None
        assert self.dispersion is not None
        return float(self.power), float(self.dispersion)

    def _first_numbers(self, outcomes: Outcomes) -> dict[str, float]:
        """The dispersion has units, so it starts where the share of zeros is about right."""
        power = self.power or self._numbers["power"].start
        y = outcomes.y
        n_lumps = -np.log(max((np.sum(y == 0) + 0.5) / (len(y) + 1), 0.01))
        # With nothing but zeros, a lump is taken to be of size 1.
        mean = y.mean() or n_lumps
        return {"power": power, "dispersion": float(mean ** (2 - power) / (n_lumps * (2 - power)))}

    def _lumps(self, mean: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Their expected number, their shape and their scale."""
        p, d = self._fitted
        return mean ** (2 - p) / (d * (2 - p)), (2 - p) / (p - 1), d * (p - 1) * mean ** (p - 1)

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y >= 0

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        # The series does not depend on the mean, so it is summed once, with the mean at y.
        positive = np.where(y > 0, y, 1.0)
        peak, shape, own_scale = self._lumps(positive)
        j, step = _numbers_near(peak, _DENSITY_TERMS, 9)
        log_base = np.log(peak) + shape * np.log(positive / own_scale)
        logs = j * log_base[..., None] - special.gammaln(j + 1) - special.gammaln(j * shape)
        log_series = special.logsumexp(logs, -1) + np.log(step / positive)
        n_lumps, _, scale = self._lumps(self._mean(f, exposure))
        return np.where(y > 0, log_series, 0.0) - n_lumps - y / scale

    def _cdf(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        n_lumps, shape, scale = self._lumps(self._mean(f, exposure))
        j, _ = _numbers_near(n_lumps, _CDF_TERMS, 5)
        chances = special.softmax(j * np.log(n_lumps)[..., None] - special.gammaln(j + 1), -1)
        given_some = (chances * special.gammainc(j * shape, (y / scale)[..., None])).sum(-1)
        return np.exp(-n_lumps) - np.expm1(-n_lumps) * given_some

    def _variance(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        p, d = self._fitted
        return d * self._mean(f, exposure) ** p

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        n_lumps, shape, scale = self._lumps(self._mean(f, exposure))
        return rng.gamma(shape * rng.poisson(n_lumps.clip(max=1e15)), scale)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        p, d = self._fitted
        # A 0 is taken as the mean that gives half a lump.
        padded = np.maximum(y, (d * (2 - p) / 2) ** (1 / (2 - p)))
        variance = d * padded ** (p - 2)
        return Normal(np.log(padded / exposure), np.where(y < padded, variance / (2 - p), variance))

    def _in_words(self, noise: float) -> str:
        return "Tweedie, power {:.3g} and dispersion {:.3g}".format(*self._fitted)
