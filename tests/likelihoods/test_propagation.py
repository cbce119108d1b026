"""Every likelihood on every backend, against importance sampling from the prior."""

from functools import cache

import numpy as np
import pytest
from scipy import special, stats
from sklearn.base import clone

from benchmarks.surveys import matern
from scalegp import GPClassifier, GPRegressor, load
from scalegp.backends import SVGP, Vecchia
from scalegp.kernels import Matern
from scalegp.likelihoods import Binomial, Gamma, NegativeBinomial, Poisson, StudentT, Tweedie
from tests.helpers import assert_agree, held, small, wavy
from tests.likelihoods.test_distributions import density, given_f

KERNEL = Matern(1.5, 0.4, 0.8)
X = np.array([0.0, 0.1, 0.25, 0.5, 0.5, 0.9])[:, None]
QUERIES = np.array([[0.2], [0.7]])
EXPOSURE = np.array([1.0, 4, 2, 3, 5, 2])
COUNTS = np.array([0.0, 3, 1, 0, 2, 2])
MARKS = np.array([0, 1, 0, 0, -1, 0])


@cache
def prior_draws(n_draws=200_000, seed=0):
    """At the rows and then the queries, (8, n_draws)."""
    both = np.r_[X, QUERIES]
    root = np.linalg.cholesky(matern(1.5, 0.4, 0.8)(both, both) + 1e-10 * np.eye(8))
    return root @ np.random.default_rng(seed).standard_normal((8, n_draws))


def assert_has_the_posterior(gp, f, likelihoods, tolerance=0.02):
    """`likelihoods` (6, n_draws) are those of each row at each draw."""
    weights = likelihoods.prod(0)
    mean = np.average(f[6:], 1, weights)
    std = np.average((f[6:] - mean[:, None]) ** 2, 1, weights) ** 0.5
    assert_agree(gp.predict(QUERIES, True, latent=True), [mean, std], tolerance)
    assert gp.log_evidence_ == pytest.approx(np.log(weights.mean()), abs=2 * tolerance)


def assert_is_the_posterior(gp, f, likelihoods, tolerance=0.02):
    """And it can leave each row out."""
    assert_has_the_posterior(gp, f, likelihoods, tolerance)
    weights = likelihoods.prod(0)
    loo = [weights.mean() / np.delete(likelihoods, row, 0).prod(0).mean() for row in range(6)]
    assert gp.loo().nll == pytest.approx(-np.log(loo).mean(), abs=tolerance)


CASES = [
    (Poisson(), COUNTS),
    (NegativeBinomial(1.5), COUNTS),
    (Binomial(), COUNTS),
    (Gamma(2.0), COUNTS + 0.4),
    (Tweedie(1.5, 1.2), 1.3 * COUNTS),
]


@pytest.mark.parametrize("is_censored", [False, True])
@pytest.mark.parametrize(("likelihood", "y"), CASES, ids=[case[0].name for case in CASES])
def test_counts_and_amounts(likelihood, y, is_censored):
    f, marks = prior_draws(), MARKS * is_censored
    grid = np.linspace(-6, 6, 601)
    likelihoods = []
    for row in range(6):
        given = given_f(likelihood, grid, EXPOSURE[row])
        at_least = 1 - given.cdf(y[row] - likelihood._is_count)
        values = {0: density(given, y[row]), -1: given.cdf(y[row]), 1: at_least}[marks[row]]
        likelihoods.append(np.interp(f[row], grid, values))
    for backend in ("exact", "vecchia", "svgp", "vfe"):
        gp = held(KERNEL, None, backend, likelihood=likelihood)
        gp.fit(X, y, exposure=EXPOSURE, censored=marks)
        assert_is_the_posterior(gp, f, np.array(likelihoods))


@pytest.mark.parametrize("backend", ["exact", "vecchia", "vfe"])
def test_a_mean_behind_a_link_has_its_normal_prior(backend):
    """Its variance is 6 plus that of the log rates above 0, about the log of the overall rate."""
    variance = 6 + np.log(COUNTS / EXPOSURE, where=COUNTS > 0, out=np.zeros(6))[COUNTS > 0].var()
    centre = np.log((COUNTS.sum() + 0.5) / EXPOSURE.sum())
    f = prior_draws() + np.random.default_rng(1).normal(centre, variance**0.5, 200_000)
    likelihoods = stats.poisson.pmf(COUNTS[:, None], EXPOSURE[:, None] * np.exp(f[:6]))
    gp = held(KERNEL, None, backend, "constant", likelihood="poisson")
    assert_is_the_posterior(gp.fit(X, COUNTS, exposure=EXPOSURE), f, likelihoods, 0.03)


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
@pytest.mark.parametrize("df", [None, 4.0])
def test_censored_noise_that_is_gaussian_or_student_t(df, backend):
    f, y = prior_draws(), np.array([0.3, 0.5, -0.4, 0.2, -0.1, 1.5])[:, None]
    noise = stats.norm(f[:6], 0.5) if df is None else stats.t(df, f[:6], 0.5)
    marks = MARKS[:, None]
    likelihoods = np.select([marks < 0, marks > 0], [noise.cdf(y), noise.sf(y)], noise.pdf(y))
    gp = held(KERNEL, 0.25, backend, likelihood="gaussian" if df is None else StudentT(df))
    assert_is_the_posterior(gp.fit(X, y[:, 0], censored=MARKS), f, likelihoods, 0.03)


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1, 0, 1], [0, 0, 1, 2, 1, 2]])
def test_classes(labels, backend):
    if max(labels) == 1:
        chances = special.ndtr(np.array([-1, 1])[:, None, None] * prior_draws())
    else:
        chances = special.softmax([prior_draws(seed=seed) for seed in range(3)], 0)
    likelihoods = chances[labels, np.arange(6)]
    weights = likelihoods.prod(0)
    gp = GPClassifier(KERNEL, backend=backend, mean="zero", optimize=False).fit(X, labels)
    assert_agree(gp.predict_proba(QUERIES).T, np.average(chances[:, 6:], 2, weights), 0.015)
    assert gp.log_evidence_ == pytest.approx(np.log(weights.mean()), abs=0.08)
    loo = [weights.mean() / np.delete(likelihoods, row, 0).prod(0).mean() for row in range(6)]
    # The sites leave out how several classes' latent values depend on each other.
    tolerance = 0.01 if max(labels) == 1 else 0.04
    assert gp.loo().log_loss == pytest.approx(-np.log(loo).mean(), abs=tolerance)


def field(n_rows, rng):
    X = rng.uniform(0, 6, (n_rows, 2))
    return X, np.sin(X[:, 0]) * np.cos(X[:, 1])


@pytest.mark.parametrize(
    ("truth", "backend"),
    [(NegativeBinomial(2.0), "vecchia"), (Gamma(5.0), "exact"), (Tweedie(1.4, 2.0), "exact")],
    ids=repr,
)
def test_its_own_parameters_are_learned_saved_and_reproduce_the_fit(truth, backend, rng, tmp_path):
    X, f = field(1200 if backend == "vecchia" else 400, rng)
    exposure = rng.uniform(1, 8, len(X))
    y = truth._draw(f, exposure, rng)
    gp = GPRegressor(Matern(), likelihood=truth.name, backend=backend).fit(X, y, exposure=exposure)
    for name in truth._parameters:
        assert getattr(gp.likelihood_, name) == pytest.approx(getattr(truth, name), rel=0.25)
    mean, std = gp.predict(X[:100], True, latent=True)
    assert np.mean(np.abs(mean - f[:100]) < 2 * std) > 0.85
    assert_agree(gp.predict(X[:5], exposure=3), 3 * gp.predict(X[:5]), 1e-9)

    again = held(gp.kernel_, None, gp.backend_, "constant", likelihood=gp.likelihood_)
    assert_agree(
        again.fit(X, y, exposure=exposure).predict(X[:100], True, latent=True), [mean, std], 1e-6
    )
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert_agree(loaded.predict(X[:100], True, latent=True), [mean, std], 1e-9)


def test_few_neighbours_or_points_stay_close_to_the_exact_fit(name, rng, tmp_path):
    X, f = field(600, rng)
    y = rng.binomial(5, special.expit(2 * f))
    model = held(Matern(2.5, 2.0, 2.0), None, mean="constant", likelihood="binomial")
    exact = clone(model).fit(X, y, exposure=5).predict(X, latent=True)
    backend = Vecchia() if name == "vecchia" else small(name)._resized(200 if name == "rff" else 50)
    gp = model.set_params(backend="exact" if name == "exact" else backend).fit(X, y, exposure=5)
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert np.std(loaded.predict(X, latent=True) - 2 * f) < 1.25 * np.std(exact - 2 * f)
    assert loaded.loo(X, y, exposure=5).nll == pytest.approx(gp.loo().nll)
    assert loaded.backend_.name == name


@pytest.mark.parametrize(("n_rows", "backend"), [(260, SVGP(n_inducing=128)), (500, "auto")])
def test_large_counts_keep_honest_error_bars(n_rows, backend, rng):
    X = rng.uniform(0, 10, (n_rows + 300, 2))
    f = rng.multivariate_normal(np.zeros(len(X)), matern(1.5, 3.0)(X, X), method="cholesky")
    y = rng.poisson(1e5 * np.exp(f))
    gp = GPRegressor(likelihood="poisson", backend=backend).fit(X[:n_rows], y[:n_rows])
    assert gp.evaluate(X[n_rows:], y[n_rows:]).coverage > 0.88


def test_values_below_a_limit_do_not_bias_the_fit(rng):
    X, f = field(300, rng)
    y = np.exp(f + rng.normal(0, 0.3, 300))
    limit = np.quantile(y, 0.4)
    reported, marks = np.maximum(y, limit), np.where(y < limit, -1, 0)
    gp = GPRegressor(Matern(), transform="log").fit(X, reported, censored=marks)
    naive = GPRegressor(Matern(), transform="log").fit(X, reported)
    assert abs(np.mean(gp.predict(X, latent=True) - f)) < 0.05
    assert np.mean(naive.predict(X, latent=True) - f) > 0.1
    assert gp.noise_ == pytest.approx(0.09, rel=0.3)
    assert gp.loo().coverage == pytest.approx(0.95, abs=0.04)
    given = gp.predict_distribution(X)
    nll = -np.where(marks, np.log(given.cdf(limit)), given.logpdf(reported)).mean()
    assert gp.evaluate(X, reported, censored=marks).nll == pytest.approx(nll)


@pytest.mark.parametrize(
    ("likelihood", "more", "message"),
    [
        ("gaussian", {"exposure": 2}, "multiplies a rate"),
        ("poisson", {"exposure": [1, 0, 1]}, "above 0, but is 0 in row 1"),
        ("poisson", {"noise_var": 1}, "Leave out noise"),
        ("binomial", {"exposure": 2}, "up to a whole number of trials"),
        ("gamma", {}, "tweedie"),
        ("gaussian", {"censored": [True, False, False]}, r"np.where\(mask, -1, 0\)"),
        ("gaussian", {"censored": -1}, "same side"),
        (Tweedie(2.5), {}, "above 1 and below 2"),
    ],
)
def test_bad_arguments_are_named(likelihood, more, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(likelihood=likelihood).fit([[0], [1], [2]], [0, 1, 3], **more)


@pytest.mark.parametrize("seed", range(3))
def test_outliers_do_not_throw_the_kernel_off(seed):
    """The noise is a tenth of the mean, so the largest values look like outliers."""
    X, f = wavy(120, seed=seed)
    gp = GPRegressor(Matern(2.5), likelihood="student_t").fit(X, np.exp(f + 3).round())
    points, truth = wavy(200, seed=9, noise=0)
    assert gp.score(points, np.exp(truth + 3)) > 0.97
