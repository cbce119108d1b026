"""Counts and amounts whose mean is `exposure * exp(f)`, and successes among `exposure` trials."""

import math
from abc import abstractmethod
from typing import ClassVar, Self

import numpy as np
from scipy import special

from scalegp._table.scaling import TargetTransform
from scalegp.likelihoods._base import LinkPrior, ObservationModel, Outcomes, Range, TrainingTargets
from scalegp.likelihoods._mixture import Linked, is_count
from scalegp.likelihoods._predictive import Cdf
from scalegp.likelihoods._quadrature import (
    Average,
    LogLikelihood,
    Normal,
    normal_density,
    normal_rule,
    on_interval,
    tilt_from_guess,
)

_CDF_NODES = 32
# So few do where the latent variance is below this share of an observation's own.
_FEW_CDF_NODES = 6
_NARROW = 0.05
# In standard deviations of the latent value.
_CDF_REACH = 6.0
# NumPy draws no Poisson count at a far higher rate.
_HIGHEST_RATE = 1e15
_TWEEDIE_DENSITY_TERMS = 48
_TWEEDIE_TAIL_TERMS = 18


class Family(Linked):
    """One whose distribution function is known, and which takes an exposure."""

    _takes_exposure = True
    _domain = "counts, which are whole numbers from 0"

    @abstractmethod
    def _tail(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray, upper: bool) -> np.ndarray:
        """`P(Y > y)` or `P(Y <= y)`, for y from 0. It goes on smoothly between whole counts."""

    @abstractmethod
    def _variance(self, mean: np.ndarray, exposure: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        """About where, and how sharply, y puts its latent value."""

    def _mean(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return exposure * np.exp(f.clip(-150, 150))

    def _moments(self, f: np.ndarray, exposure: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = self._mean(f, exposure)
        return mean, self._variance(mean, exposure)

    def _log_tail(self, y: np.ndarray, f: np.ndarray, size: np.ndarray, side: int) -> np.ndarray:
        if side < 0:
            chance = self._tail(y, f, size, upper=False)
        else:
            chance = np.where(y > 0, self._tail((y - self._is_count).clip(0), f, size, True), 1.0)
        return np.log(chance.clip(1e-300))

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Average:
        mean, variance = self._rough(outcomes.y, outcomes.exposure)
        rough = Normal(mean, variance + (outcomes.censored != 0) * cavity.variance)
        return tilt_from_guess(self._log_likelihood(outcomes, noise), cavity, rough)

    def _averaged_cdf(self, latent: Normal, exposures: np.ndarray) -> Cdf:
        """As f grows, the cdf falls from 1 to 0 within a window, and only that needs nodes."""

        def cdf(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
            mean, std, exposure = latent.mean[rows], latent.variance[rows] ** 0.5, exposures[rows]
            possible = y.clip(*self._ends(exposure))
            centre, variance = self._rough(possible, exposure)
            half_width = 7 * np.sqrt(variance) + 12 * variance
            window = (centre - mean + np.array([-half_width, half_width])) / (std + 1e-100)
            low, high = window.clip(-_CDF_REACH, _CDF_REACH)
            z, weights = on_interval(low, high, _CDF_NODES)
            weights = np.c_[special.ndtr(low), weights * normal_density(z), special.ndtr(-high)]

            def average(part: np.ndarray, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
                f = mean[part, None] + std[part, None] * z
                given_f = self._tail(possible[part, None], f, exposure[part, None], upper=False)
                return (weights * given_f).sum(1) / weights.sum(-1)

            chances, wide = np.empty(len(y)), std**2 > _NARROW * np.minimum(variance, 1)
            chances[wide] = average(wide, np.c_[low, z, high][wide], weights[wide])
            chances[~wide] = average(~wide, *normal_rule(_FEW_CDF_NODES))
            return np.where(y < 0, 0.0, chances)

        return cdf

    def _rough_latent(self, outcomes: Outcomes) -> np.ndarray:
        self._free_parameters(learn=False)
        return self._started(outcomes)._rough(outcomes.y, outcomes.exposure).mean

    def _typical_latent(self, total: float, exposure: float) -> float:
        padded = total + 0.5 if self._is_count or not total else total
        return math.log(padded / exposure)

    def _link_prior(self, sample: Outcomes) -> LinkPrior:
        return LinkPrior.for_log_link(np.log((sample.y / sample.exposure)[sample.y > 0]))

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        self._free_parameters(targets.learn)
        totals = map(float, targets.rows.map_add(self._checked_totals, 2**15))
        typical = self._typical_latent(*totals)
        centre = targets.standardised.centre if targets.mean_known else typical
        prior = self._link_prior(Outcomes.of(targets.sample))
        return ObservationModel(self, TargetTransform(centre), prior)


class Poisson(Family):
    """Counts, whose log rate is the latent function. The model then has no `noise`."""

    name = "poisson"
    _prefers_minibatches = True

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y * f - self._mean(f, exposure) + (y * np.log(exposure) - special.gammaln(y + 1))

    def _expectation(self, outcomes: Outcomes, latent: Normal, noise: float) -> Average:
        """In closed form, which saves a seventh of SVGP's step with 32 inducing points."""
        if outcomes.censored.any():
            return super()._expectation(outcomes, latent, noise)
        y, exposure = outcomes.y, outcomes.exposure
        f = latent.mean + latent.variance / 2
        rate = self._mean(f, exposure)
        return Average(self._log_density(y, f, exposure) - y * latent.variance / 2, y - rate, rate)

    def _tail(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray, upper: bool) -> np.ndarray:
        return (special.gammainc if upper else special.gammaincc)(y + 1, self._mean(f, exposure))

    def _variance(self, mean: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return mean

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(self._mean(f, exposure).clip(max=_HIGHEST_RATE)).astype(float)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        return Normal(np.log((y + 0.5) / exposure), 1 / (y + 0.5))

    def _in_words(self, noise: float) -> str:
        return "Poisson counts"


class NegativeBinomial(Family):
    """Clumped counts, whose mean is `exposure * exp(f)`.

    Args:
        dispersion: The variance is `mean + mean^2 / dispersion`, so a large one gives Poisson's.
            A number is a starting value, unless it is `fixed` or the model has `optimize=False`.
        fixed: `"dispersion"` holds it.
    """

    name = "negative_binomial"
    _parameters: ClassVar = {"dispersion": Range(2.0, 0.01, 1e5)}

    def __init__(
        self, dispersion: float | None = None, *, fixed: str | tuple[str, ...] = ()
    ) -> None:
        self.dispersion = dispersion
        self.fixed = fixed

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        r = self._value("dispersion")
        log_odds = f + np.log(exposure / r)
        constant = -np.log(y + r) - special.betaln(y + 1, r)
        return constant + y * log_odds - (y + r) * np.logaddexp(0, log_odds)

    def _tail(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray, upper: bool) -> np.ndarray:
        r, mean = self._value("dispersion"), self._mean(f, exposure)
        if upper:
            return special.betainc(y + 1, r, mean / (r + mean))
        return special.betainc(r, y + 1, r / (r + mean))

    def _variance(self, mean: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return mean + mean**2 / self._value("dispersion")

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        r = self._value("dispersion")
        rate = rng.gamma(r, self._mean(f, exposure) / r)
        return rng.poisson(rate.clip(max=_HIGHEST_RATE)).astype(float)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        return Normal(np.log((y + 0.5) / exposure), 1 / (y + 0.5) + 1 / self._value("dispersion"))

    def _in_words(self, noise: float) -> str:
        return f"negative binomial counts, dispersion {self.dispersion:.3g}"


class Binomial(Family):
    """Counts of successes, whose log odds are the latent function. `exposure` holds the trials."""

    name = "binomial"
    _domain = "whole numbers from 0 up to a whole number of trials, which exposure= gives"

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        log_ways = -np.log1p(exposure) - special.betaln(y + 1, exposure - y + 1)
        return log_ways + y * f - exposure * np.logaddexp(0, f)

    def _tail(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray, upper: bool) -> np.ndarray:
        failures = (exposure - y).clip(1e-9)
        if upper:
            return special.betainc(y + 1, failures, special.expit(f))
        return np.where(y < exposure, special.betainc(failures, y + 1, special.expit(-f)), 1.0)

    def _mean(self, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return exposure * special.expit(f)

    def _variance(self, mean: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return mean * (1 - mean / exposure)

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.binomial(exposure.astype(np.int64), special.expit(f)).astype(float)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        successes, failures = y + 0.5, exposure - y + 0.5
        return Normal(np.log(successes / failures), 1 / successes + 1 / failures)

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return is_count(y) & is_count(exposure - y)

    def _ends(self, exposure: np.ndarray) -> tuple[float, np.ndarray]:
        return 0.0, exposure

    def _typical_latent(self, total: float, exposure: float) -> float:
        return math.log((total + 0.5) / (exposure - total + 0.5))

    def _link_prior(self, sample: Outcomes) -> LinkPrior:
        """The trials bound the mean, so the kernel's variance may be as large as it likes."""
        return LinkPrior()

    def _in_words(self, noise: float) -> str:
        return "binomial counts"


class Gamma(Family):
    """Positive amounts, whose mean is `exposure * exp(f)`.

    Args:
        shape: The variance is `mean^2 / shape`. A number is a starting value, unless it is `fixed`
            or the model has `optimize=False`.
        fixed: `"shape"` holds it.
    """

    name = "gamma"
    _is_count = False
    _domain = 'amounts above 0 (with zeros, use likelihood="tweedie")'
    _parameters: ClassVar = {"shape": Range(4.0, 0.05, 1e6)}

    def __init__(self, shape: float | None = None, *, fixed: str | tuple[str, ...] = ()) -> None:
        self.shape = shape
        self.fixed = fixed

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        k = self._value("shape")
        log_ratio = np.log(k * y / exposure) - f
        return k * log_ratio - np.exp(log_ratio.clip(max=300)) - np.log(y) - special.gammaln(k)

    def _tail(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray, upper: bool) -> np.ndarray:
        k, incomplete = self._value("shape"), special.gammaincc if upper else special.gammainc
        return incomplete(k, k * y / self._mean(f, exposure))

    def _variance(self, mean: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return mean**2 / self._value("shape")

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        k = self._value("shape")
        return rng.gamma(k, self._mean(f, exposure) / k)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        return Normal(np.log(y / exposure + 1e-300), np.full(y.shape, 1 / self._value("shape")))

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y > 0

    def _in_words(self, noise: float) -> str:
        return f"gamma, shape {self.shape:.3g}"


def _counts_near(
    peak: np.ndarray, n_terms: int, deviations: float
) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers (..., n_terms) from 1, evenly spread about a Poisson peak; and their step."""
    reach = deviations * np.sqrt(peak)
    first = np.floor(peak - reach).clip(1)
    step = np.ceil((peak + reach - first) / n_terms).clip(1)
    return first[..., None] + step[..., None] * np.arange(n_terms), step


class Tweedie(Family):
    """Amounts that are often exactly 0, such as a catch or a claim, with mean `exposure * exp(f)`.

    Each is the sum of a Poisson number of gamma lumps (Dunn and Smyth, 2005).

    Args:
        power: From 1, which is like the Poisson, to 2, which is the gamma.
        dispersion: The variance is `dispersion * mean^power`.
        fixed: The names of those to hold. The others are starting values, unless the model has
            `optimize=False`.
    """

    name = "tweedie"
    _is_count = False
    _domain = "amounts from 0"
    _parameters: ClassVar = {
        "power": Range(1.5, 1.05, 1.95, above=1.0, below=2.0),
        "dispersion": Range(1.0, 1e-30, 1e30),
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

    def _lumps(self, mean: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Their expected number, their shape and their scale."""
        p, d = self._value("power"), self._value("dispersion")
        return mean ** (2 - p) / (d * (2 - p)), (2 - p) / (p - 1), d * (p - 1) * mean ** (p - 1)

    def _log_density(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return self._log_series(y) + self._exponent(y, f, exposure)

    def _log_series(self, y: np.ndarray) -> np.ndarray:
        """It does not depend on the mean, so it is summed with the mean at y."""
        log_series, positive = np.zeros(y.shape), y[y > 0]
        peak, shape, own_scale = self._lumps(positive)
        j, step = _counts_near(peak, _TWEEDIE_DENSITY_TERMS, 9)
        log_base = np.log(peak) + shape * np.log(positive / own_scale)
        # Most rows have the same numbers of lumps.
        _, firsts, places = np.unique(j[:, 0] + 1j * step, return_index=True, return_inverse=True)
        log_divisors = special.gammaln(j[firsts] + 1) + special.gammaln(j[firsts] * shape)
        logs = j * log_base[:, None] - log_divisors[places]
        highest = logs.max(1)
        total = np.exp((logs - highest[:, None]).clip(-60)).sum(1)
        log_series[y > 0] = highest + np.log(total * step / positive)
        return log_series

    def _exponent(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """The rest of the log density: minus the number of lumps, and y over their scale."""
        p, d = self._value("power"), self._value("dispersion")
        log_mean = f.clip(-150, 150) + np.log(exposure)
        of_lumps, of_y = np.exp((2 - p) * log_mean), np.exp((1 - p) * log_mean)
        return of_lumps / (d * (p - 2)) - y / (d * (p - 1)) * of_y

    def _log_likelihood(self, outcomes: Outcomes, noise: float) -> LogLikelihood:
        """With the series summed once, however often the quadrature moves its nodes."""
        if outcomes.censored.any():
            return super()._log_likelihood(outcomes, noise)
        y, exposure = outcomes.y[:, None], outcomes.exposure[:, None]
        log_series = self._log_series(y)
        return lambda f: log_series + self._exponent(y, f, exposure)

    def _tail(self, y: np.ndarray, f: np.ndarray, exposure: np.ndarray, upper: bool) -> np.ndarray:
        n_lumps, shape, scale = self._lumps(self._mean(f, exposure))
        j, _ = _counts_near(n_lumps, _TWEEDIE_TAIL_TERMS, 5)
        chances = special.softmax(j * np.log(n_lumps)[..., None] - special.gammaln(j + 1), -1)
        incomplete = special.gammaincc if upper else special.gammainc
        given_some = (chances * incomplete(j * shape, (y / scale)[..., None])).sum(-1)
        return (not upper) * np.exp(-n_lumps) - np.expm1(-n_lumps) * given_some

    def _variance(self, mean: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return self._value("dispersion") * mean ** self._value("power")

    def _draw(self, f: np.ndarray, exposure: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        n_lumps, shape, scale = self._lumps(self._mean(f, exposure))
        return rng.gamma(shape * rng.poisson(n_lumps.clip(max=_HIGHEST_RATE)), scale)

    def _rough(self, y: np.ndarray, exposure: np.ndarray) -> Normal:
        p, d = self._value("power"), self._value("dispersion")
        # A 0 is taken as the mean that gives half a lump.
        padded = np.maximum(y, (d * (2 - p) / 2) ** (1 / (2 - p)))
        variance = d * padded ** (p - 2)
        return Normal(np.log(padded / exposure), np.where(y < padded, variance / (2 - p), variance))

    def _can_give(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y >= 0

    def _first_parameters(self, outcomes: Outcomes) -> dict[str, float]:
        """The dispersion has units, so it starts where the share of zeros is about right."""
        power = self.power or self._parameters["power"].start
        y = outcomes.y
        n_lumps = -np.log(max((np.sum(y == 0) + 0.5) / (len(y) + 1), 0.01))
        # With nothing but zeros, a lump is taken to be of size 1.
        mean = y.mean() or n_lumps
        return {"power": power, "dispersion": float(mean ** (2 - power) / (n_lumps * (2 - power)))}

    def _stepped(self, values: dict[str, float], typical_y: float) -> Self:
        """A step in the power alone keeps the variance at a typical y."""
        if len(values) < 2:
            return self._changed(**values)
        factor = typical_y ** (self._value("power") - values["power"])
        return self._changed(power=values["power"], dispersion=factor * values["dispersion"])

    def _in_words(self, noise: float) -> str:
        return f"Tweedie, power {self.power:.3g} and dispersion {self.dispersion:.3g}"
