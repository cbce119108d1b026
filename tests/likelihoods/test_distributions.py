"""Each predictive distribution against SciPy's distributions, integrated over a fine grid."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from scalegp import Distribution
from scalegp._table.scaling import Warp
from scalegp.likelihoods import Binomial, Gamma, NegativeBinomial, Poisson, StudentT, Tweedie
from scalegp.likelihoods._predictive import GaussianPredictive, LocalPredictive, WarpedPredictive

Z = np.linspace(-8, 8, 4001)
WEIGHTS = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
EXPOSURE = 12.0


class CompoundPoisson:
    """Tweedie's distribution, term by term."""

    def __init__(self, mean, power, dispersion):
        self.rate = mean ** (2 - power) / (dispersion * (2 - power))
        self.numbers = np.arange(1, 150)[:, None]
        scale = dispersion * (power - 1) * mean ** (power - 1)
        self.sums = stats.gamma(self.numbers * (2 - power) / (power - 1), scale=scale)
        self.chances = stats.poisson.pmf(self.numbers, self.rate)
        self.moments = mean, dispersion * mean**power

    def stats(self):
        return self.moments

    def pdf(self, y):
        return (self.chances * self.sums.pdf(y)).sum(0) if y else np.exp(-self.rate)

    def cdf(self, y):
        return np.exp(-self.rate) + (self.chances * self.sums.cdf(y)).sum(0)


def given_f(likelihood, f, exposure=EXPOSURE):
    """SciPy's distribution of y at the latent values f."""
    mean = exposure * np.exp(f)
    match likelihood.name:
        case "poisson":
            return stats.poisson(mean)
        case "negative_binomial":
            return stats.nbinom(likelihood.dispersion, 1 / (1 + mean / likelihood.dispersion))
        case "binomial":
            return stats.binom(np.asarray(exposure).astype(int), special.expit(f))
        case "gamma":
            return stats.gamma(likelihood.shape, scale=mean / likelihood.shape)
    return CompoundPoisson(mean, likelihood.power, likelihood.dispersion)


def density(given, y):
    return given.pmf(y) if hasattr(given, "pmf") else given.pdf(y)


LINKED = [
    Poisson(),
    NegativeBinomial(0.7),
    NegativeBinomial(300.0),
    Binomial(),
    Gamma(0.8),
    Gamma(200.0),
    Tweedie(1.4, 2.0),
    Tweedie(1.8, 4.0),
]


def predictive(likelihood, mean, variance):
    return likelihood._predictive(np.array([mean]), np.array([variance]), 0.0, EXPOSURE)


@pytest.mark.parametrize(("mean", "variance"), [(-1.5, 1.0), (0.3, 1e-6), (0.5, 0.2)])
@pytest.mark.parametrize("likelihood", LINKED, ids=repr)
def test_a_linked_prediction_equals_its_mixture(likelihood, mean, variance):
    given = Distribution(predictive(likelihood, mean, variance))
    mixed = given_f(likelihood, mean + variance**0.5 * Z)
    means, variances = mixed.stats()
    assert given.mean() == pytest.approx(WEIGHTS @ means, rel=1e-6)
    assert given.var() == pytest.approx(
        WEIGHTS @ (variances + means**2) - given.mean() ** 2, rel=1e-5
    )
    for level in (0.05, 0.5, 0.97):
        (y,) = given.ppf(level)
        assert given.cdf(y) == pytest.approx(WEIGHTS @ mixed.cdf(y), abs=2e-4)
        assert given.logpdf(y) == pytest.approx(np.log(WEIGHTS @ density(mixed, y)), abs=1e-3)
        if likelihood._is_count:
            assert given.cdf(y - 1) < level <= given.cdf(y)
        else:
            assert given.cdf(y) == pytest.approx(level if y else max(level, given.cdf(0)), abs=1e-5)
    assert given.logpdf(-1.0) == -np.inf
    assert given.sf(-1.0) == 1


@pytest.mark.parametrize("likelihood", LINKED[:4], ids=repr)
def test_the_quantile_at_a_counts_own_level_is_that_count(likelihood):
    public, counts = Distribution(predictive(likelihood, 0.0, 0.5)), np.arange(12.0)[:, None]
    assert (public.ppf(public.cdf(counts)) == counts).all()


@pytest.mark.parametrize("likelihood", LINKED, ids=repr)
def test_extreme_latent_values_give_finite_and_ordered_quantiles(likelihood):
    mean, variance = np.array([-40.0, -8, 0, 14, 25]), np.array([1.0, 20, 0, 1e-9, 4])
    given = likelihood._predictive(mean, variance, 0.0, EXPOSURE)
    quantiles = np.array([given.quantile(level) for level in (1e-9, 0.3, 0.9, 1 - 1e-9)])
    assert np.isfinite([*quantiles, given.crps(quantiles[1])]).all()
    assert (np.diff(quantiles, axis=0, prepend=0) >= 0).all()


def warped(kind, mean, variance):
    base = GaussianPredictive(np.array([mean]), np.array([0.6 * variance]), 0.4 * variance)
    return WarpedPredictive.of(base, Warp(kind))


def local(df):
    return LocalPredictive(np.ones(1), np.array([2.0]), 1.0, np.array([df]))


OTHERS = {
    "log": warped("log", 1.0, 0.5),
    "logit": warped("logit", -1.0, 2.0),
    "sqrt": warped("sqrt", 0.3, 1.0),
    "fourth root": warped(0.25, 1.0, 0.1),
    "local": local(7.0),
    "local, in a gap": local(1e7),
    "student_t": StudentT(7.0)._predictive(np.ones(1), np.ones(1), 0.5, 0.0),
}
EVERY_KIND = OTHERS | {repr(each): predictive(each, -0.7, 0.3) for each in LINKED}


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_moments_quantiles_and_crps_are_those_of_the_draws(kind, rng):
    given, public = EVERY_KIND[kind], Distribution(EVERY_KIND[kind])
    latent = given.latent_mean + given.latent_variance**0.5 * rng.standard_normal((1, 200_000))
    draws = given.observe(latent, rng)[0]
    assert public.mean() == pytest.approx(draws.mean(), abs=0.01 * draws.std())
    assert public.std() == pytest.approx(draws.std(), rel=0.02)
    for y in np.quantile(draws, [0.1, 0.6, 0.99], method="lower"):
        assert public.cdf(y) == pytest.approx(np.mean(draws <= y), abs=0.005)
        assert public.sf(y) == pytest.approx(1 - public.cdf(y))
        crps = np.abs(draws - y).mean() - np.abs(draws - np.roll(draws, 1)).mean() / 2
        assert given.crps(np.array([y])) == pytest.approx(crps, abs=0.01 * draws.std())
    np.testing.assert_allclose(public.interval(0.8), public.ppf([[0.1], [0.9]]), rtol=1e-6)


@pytest.mark.parametrize("kind", OTHERS)
def test_the_density_integrates_to_the_distribution_function(kind):
    given = Distribution(OTHERS[kind])
    (low,), (high,) = given.ppf([[0.45], [0.9]])
    assert integrate.quad(lambda y: given.pdf(y)[0], low, high)[0] == pytest.approx(0.45, abs=1e-5)


def test_under_a_power_zero_has_a_chance_of_its_own():
    given = Distribution(OTHERS["sqrt"])
    assert given.pdf(0) == pytest.approx(stats.norm.cdf(-0.3))
    assert given.ppf(0.3) == 0


def test_the_covariance_after_a_log_is_the_lognormal_one():
    latent = np.array([[0.5, 0.3, -0.2], [0.3, 0.4, 0.0], [-0.2, 0.0, 0.9]])
    mean = np.array([0.0, 1.0, -1.0])
    given = WarpedPredictive.of(
        GaussianPredictive(mean, latent.diagonal().copy(), 0.1), Warp("log")
    )
    total = latent + 0.1 * np.eye(3)
    means = np.exp(mean + total.diagonal() / 2)
    expected = np.outer(means, means) * np.expm1(total)
    np.testing.assert_allclose(given.covariance(latent), expected, atol=1e-8)


def test_arguments_broadcast_and_bad_ones_are_named():
    given = Distribution(StudentT(5.0)._predictive(np.arange(3.0), np.ones(3), 1.0, 0.0))
    levels = np.array([0.01, 0.5, 0.8])
    np.testing.assert_allclose(given.cdf(given.ppf(levels)), levels, atol=1e-9)
    assert given.cdf([[-np.inf], [np.inf]]).tolist() == [[0, 0, 0], [1, 1, 1]]
    assert given.ppf([[0], [1]])[:, 0].tolist() == [-np.inf, np.inf]
    for call, message in [
        (lambda: given.ppf(90), "from 0 to 1"),
        (lambda: given.cdf([1, 2]), "there are 3 points"),
        (lambda: given.sf(np.nan), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
