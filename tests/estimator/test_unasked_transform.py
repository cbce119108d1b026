"""A transform that the fit chose leaves every answer in y's units."""

import copy
import pickle
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.base import clone

import scalegp
from scalegp import GPRegressor, kernels, spatial
from scalegp._table.scaling import Warp

DRAWS = 100_000
POINTS = np.array([[1.0, 1.0], [1.2, 1.1], [4.5, 2.0], [2.0, 4.0], [6.5, 5.0]])


def survey(kind, n_rows=150, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 6, (n_rows, 2))
    g = np.sin(X[:, 0]) + 0.7 * np.cos(X[:, 1]) + rng.normal(0, 0.25, n_rows)
    return X, 100 * np.exp(g) if kind == "log" else 10 * (g + 1).clip(0) ** 2


@pytest.fixture(scope="module", params=["log", "sqrt"])
def kind(request):
    return request.param


@cache
def fitted(kind, error_bars):
    return GPRegressor(error_bars=error_bars).fit(*survey(kind))


@pytest.fixture(scope="module")
def plain(kind):
    return fitted(kind, "uniform")


@pytest.fixture(scope="module", params=["plain", "local", "calibrated", "negative"])
def gp(request, kind, plain):
    if request.param == "local":
        return fitted(kind, "local")
    gp = copy.deepcopy(plain)
    if request.param == "calibrated":
        X, y = survey(kind, seed=1)
        return gp.calibrate(X, y * np.random.default_rng(1).lognormal(0, 0.2, len(y)))
    return gp.partial_fit([[4.6, 2.2]], [-5.0]) if request.param == "negative" else gp


def assert_has_moments(draws, mean, covariance, tolerance=0.04):
    """In units of the stds."""
    std = np.sqrt(covariance.diagonal())
    assert abs((draws.mean(1) - mean) / std).max() < tolerance / 2
    assert abs((np.cov(draws) - covariance) / np.outer(std, std)).max() < 2 * tolerance


def test_it_agrees_with_the_same_transform_asked_for():
    X, y = survey("log")
    gp = GPRegressor().fit(X, y)
    asked = GPRegressor(gp.kernel_, noise=gp.noise_, transform="log", optimize=False).fit(X, y)
    assert gp.transform_ == "log"
    assert gp.log_evidence_ == pytest.approx(asked.log_evidence_)
    for ours, theirs in zip(*(one.predict(POINTS, True) for one in (gp, asked)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    mean, variance = asked.predict(POINTS, return_cov=True, latent=True)
    function = stats.lognorm(np.sqrt(variance.diagonal()), scale=np.exp(mean + gp.noise_ / 2))
    ours = gp.predict_distribution(POINTS, latent=True)
    at = function.ppf([[0.1], [0.8]])
    np.testing.assert_allclose(ours.std(), function.std(), rtol=1e-5)
    for name in ("cdf", "pdf"):
        np.testing.assert_allclose(getattr(ours, name)(at), getattr(function, name)(at), rtol=1e-4)
    middle = stats.gmean(y)
    assert gp.trend_ == pytest.approx(middle * (1 + asked.trend_ - np.log(middle)))
    assert gp.trend_std_ == pytest.approx(middle * asked.trend_std_)


def test_the_function_has_the_mean_of_y_and_less_spread(gp):
    mean, std = gp.predict(POINTS, return_std=True)
    latent_mean, latent_std = gp.predict(POINTS, return_std=True, latent=True)
    np.testing.assert_allclose(latent_mean, mean)
    np.testing.assert_allclose(gp.predict(POINTS, latent=True), mean)
    assert (latent_std < std).all()


@pytest.mark.parametrize("asked", [{}, {"latent": True}, {"noise_var": 50.0}])
def test_draws_have_the_covariance_and_the_quantiles(gp, asked):
    mean, covariance = gp.predict(POINTS, return_cov=True, **asked)
    distribution = gp.predict_distribution(POINTS, **asked)
    np.testing.assert_allclose(covariance.diagonal(), distribution.var())
    # A calibration moves the quantiles of y and holds the mean, and it is slow to draw from.
    is_moved = gp._model.calibration is not None and "latent" not in asked
    draws = gp.sample_y(POINTS, DRAWS // 20 if is_moved else DRAWS, **asked)
    if not is_moved:
        assert_has_moments(draws, mean, covariance)
    quantile = distribution.ppf(0.9)
    share_below = (draws <= quantile[:, None]).mean(1)
    np.testing.assert_allclose(share_below, distribution.cdf(quantile), atol=0.015)
    assert (distribution.cdf(quantile) > 0.9 - 1e-6).all()


def test_paths_are_draws_of_the_function(gp):
    paths = gp.sample_paths(4000)
    draws = paths(POINTS)
    assert_has_moments(draws, *gp.predict(POINTS, return_cov=True, latent=True), tolerance=0.15)
    points = torch.tensor(POINTS, requires_grad=True)
    values = paths(points)
    np.testing.assert_allclose(values.detach(), draws, rtol=1e-6, atol=1e-9)
    assert torch.autograd.grad(values.sum(), points)[0].isfinite().all()


def test_prior_draws_are_the_mean_of_y_given_the_prior():
    X, y = survey("log")
    gp = fitted("log", "uniform")
    asked = GPRegressor(gp.kernel_, noise=gp.noise_, transform="log", optimize=False).fit(X, y)
    expected = np.exp(asked.sample_prior(POINTS, 50) + gp.noise_ / 2)
    np.testing.assert_allclose(gp.sample_prior(POINTS, 50), expected, atol=y.min() / 10)


@pytest.mark.parametrize("latent", [False, True])
def test_gradients_are_those_of_predict(gp, latent):
    steps = 1e-5 * np.eye(2)
    slopes = [(gp.predict(POINTS + step) - gp.predict(POINTS - step)) / 2e-5 for step in steps]
    found = gp.predict_gradient(POINTS, latent=latent)
    np.testing.assert_allclose(found, np.transpose(slopes), rtol=1e-3, atol=1e-4)


def test_terms_add_up(gp):
    means, stds = gp.predict_terms(POINTS)
    np.testing.assert_allclose(means.sum(1), gp.predict(POINTS, latent=True), atol=1e-9)
    np.testing.assert_allclose(means[:, 0], gp.trend_[0])
    assert (stds > 0).all()


def test_each_term_keeps_its_own_column():
    X, y = survey("log")
    kernel = kernels.RBF(columns=[0]) + kernels.RBF(columns=[1])
    gp = GPRegressor(kernel, transform=Warp.unasked("log", y).name).fit(X, y)
    asked = GPRegressor(kernel, transform="log").fit(X, y)
    ours, theirs = (one.predict_terms(X)[0] for one in (gp, asked))
    for term in (1, 2):
        assert np.corrcoef(ours[:, term], theirs[:, term])[0, 1] > 0.9
        assert ours[:, term].std() == pytest.approx(y.mean() * theirs[:, term].std(), rel=0.4)


def test_botorch_has_the_same_moments_and_takes_any_fantasy(gp):
    bo = pytest.importorskip("scalegp.bo")
    model, points = bo.as_botorch(gp), torch.tensor(POINTS)
    mean, std = gp.predict(POINTS, return_std=True, latent=True)
    posterior = model.posterior(points)
    np.testing.assert_allclose(posterior.mean[:, 0].detach(), mean, rtol=2e-3)
    np.testing.assert_allclose(posterior.variance[:, 0].detach().sqrt(), std, rtol=2e-2)
    told = model.condition_on_observations(points[:1], torch.tensor([[-20.0]]))
    assert -20 < told.posterior(points[:1]).mean < mean[0]


@pytest.mark.parametrize("noise_var", [1e-2, 1e2, 1e6])
def test_known_noise_is_added_in_units_of_y(plain, noise_var):
    rng = np.random.default_rng([0, 1])  # not the stream of sample_y
    mean, std = plain.predict(POINTS, return_std=True)
    noisy = plain.predict_distribution(POINTS, noise_var=noise_var)
    np.testing.assert_allclose(noisy.mean(), mean)
    np.testing.assert_allclose(noisy.var(), std**2 + noise_var)
    draws = plain.sample_y(POINTS, DRAWS) + rng.normal(0, noise_var**0.5, (len(POINTS), DRAWS))
    y = np.quantile(draws, 0.7, axis=1)
    np.testing.assert_allclose(noisy.cdf(y), 0.7, atol=0.006)
    step = 1e-3 * noise_var**0.5
    slope = (noisy.cdf(y + step) - noisy.cdf(y - step)) / (2 * step)
    np.testing.assert_allclose(noisy.pdf(y), slope, rtol=1e-3)
    crps = abs(draws - y[:, None]).mean() - abs(np.diff(draws)).mean() / 2
    assert plain.evaluate(POINTS, y, noise_var=noise_var).crps == pytest.approx(crps, rel=0.03)


def test_a_noisy_new_row_counts_as_its_noise_says(plain):
    point = POINTS[-1:]
    mean, std = plain.predict(point, return_std=True)
    moves = [
        copy.deepcopy(plain).partial_fit(point, mean + std, noise_var=known).predict(point) - mean
        for known in (0.0, std[0] ** 2, 1e6 * std[0] ** 2)
    ]
    assert 0.25 < moves[1] / moves[0] < 0.75
    assert abs(moves[2] / moves[0]) < 0.01


def test_noisy_training_rows_are_left_out_with_their_noise(kind, plain):
    X, y = survey(kind, 20, seed=4)
    known = np.geomspace(1e-2, 1e8, 20)
    told = copy.deepcopy(plain).partial_fit(X, y, noise_var=known)
    without_last = copy.deepcopy(plain).partial_fit(X[:-1], y[:-1], noise_var=known[:-1])
    last = X[-1:], y[-1:]
    unseen, left_out = (f(*last, noise_var=known[-1:]) for f in (without_last.evaluate, told.loo))
    assert (left_out.nll, left_out.rmse) == pytest.approx((unseen.nll, unseen.rmse), rel=1e-4)


def test_intervals_stay_above_zero_until_a_negative_y_is_seen(kind, plain):
    X, y = survey(kind)
    far = np.random.default_rng(0).uniform(-20, 20, (500, 2))
    assert plain.predict_interval(far, 0.9999)[0].min() >= 0
    assert plain.predict_distribution(far, latent=True).ppf(1e-4).min() >= 0
    low = np.repeat([[4.7, 3.1]], 30, axis=0)
    report = plain.evaluate(low, np.linspace(-y.mean(), 0, 30))
    assert 0 < report.nll < 200
    assert report.crps == pytest.approx(y.mean() / 2, rel=0.5)
    told = copy.deepcopy(plain).partial_fit(low, np.full(30, -y.mean()))
    assert told.predict(low[:1]) < plain.predict(low[:1]) / 10
    assert told.predict(X).max() < 1.5 * y.max()
    told = copy.deepcopy(plain).partial_fit(low + 10, np.full(30, -y.mean()))
    assert told.predict(low[:1] + 10) == pytest.approx(-y.mean(), rel=0.1)
    shifted = copy.deepcopy(plain).calibrate(X + 0.01, y - y.mean() / 4)
    assert shifted.predict_interval(X)[0].min() < 0


def test_zeros_are_ordinary_rows():
    gp, (_, y) = fitted("sqrt", "local"), survey("sqrt")
    assert (y == 0).mean() > 0.1
    assert gp.backend_.error_bars == "local"
    assert gp.loo().nll == pytest.approx(gp.evaluate(*survey("sqrt", 1000, seed=1)).nll, abs=0.3)


@pytest.mark.parametrize("error_bars", ["uniform", "local"])
def test_its_attributes_reproduce_it(kind, error_bars, tmp_path):
    X, y = survey(kind)
    gp = fitted(kind, error_bars)
    again = GPRegressor(
        gp.kernel_,
        noise=gp.noise_,
        backend=gp.backend_,
        transform=gp.transform_,
        likelihood=gp.likelihood_,
        optimize=False,
    )
    clone(again).fit(X, y).save(tmp_path / "again.sgp")
    loaded = scalegp.load(tmp_path / "again.sgp")
    for other in (loaded, clone(loaded).fit(X, y), pickle.loads(pickle.dumps(again)).fit(X, y)):
        assert other.transform_ == kind
        for latent in (False, True):
            ours, theirs = (one.predict(POINTS, True, latent=latent) for one in (gp, other))
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)
        np.testing.assert_allclose(gp.predict_interval(X), other.predict_interval(X), rtol=1e-6)


def test_refits_keep_it(kind):
    X, y = survey(kind)
    gp = GPRegressor(backend="vecchia", error_bars="uniform", warm_start=True).fit(X, y)
    assert scalegp.diagnose(gp, X, y).findings["against exact"].ok
    assert gp.log_evidence(gp.kernel_) == pytest.approx(gp.log_evidence_)
    warp = gp._model.warp
    assert gp.fit(X[:100], y[:100])._model.warp == warp


def test_none_rules_it_out():
    X, y = survey("log", 40)
    assert GPRegressor(transform="none").fit(X, y).transform_ is None
    assert GPRegressor(transform="none", likelihood="gamma").fit(X, y).transform_ is None


def test_spatial_answers_are_in_units_of_y(kind, plain):
    X, y = survey(kind, 400, seed=2)
    found = spatial.variogram(X, y, plain, n_bins=5)
    np.testing.assert_allclose(found.semivariance, spatial.variogram(X, y, n_bins=5).semivariance)
    np.testing.assert_allclose(found.fitted, found.semivariance, rtol=0.6)
    mean, covariance = plain.predict(POINTS, return_cov=True, latent=True)
    block = spatial.block_means(plain, POINTS).iloc[0]
    assert block["mean"] == pytest.approx(mean.mean())
    assert block["std"] == pytest.approx(covariance.mean() ** 0.5, rel=1e-3)
    for latent in (False, True):
        grid = spatial.predict_grid(plain, resolution=1.5, latent=latent)
        draws = spatial.simulate_grid(plain, resolution=1.5, n_samples=2000, latent=latent)[
            "simulation"
        ]
        assert float(abs((draws.mean("sample") - grid["mean"]) / grid["std"]).max()) < 0.15


@pytest.fixture(scope="module")
def several():
    X, y = survey("log")
    rng = np.random.default_rng(3)
    alone = np.exp(np.sin(2 * X[:, 1]) + rng.normal(0, 0.2, len(y)))
    Y = np.column_stack([y, np.log(y / 100) + rng.normal(0, 0.1, len(y)), alone])
    gp = GPRegressor().fit(X, Y)
    assert gp.transform_ == ["log", None, "log"]
    assert gp.output_correlation_[0, 1] > 0.8
    return gp, X, Y


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_several_outputs(several, is_calibrated, tmp_path):
    gp = copy.deepcopy(several[0])
    (gp.calibrate() if is_calibrated else gp).save(tmp_path / "several.sgp")
    gp = scalegp.load(tmp_path / "several.sgp")
    mean, covariance = gp.predict(POINTS, return_cov=True, latent=True)
    np.testing.assert_allclose(mean, gp.predict(POINTS))
    draws, paths = gp.sample_y(POINTS, DRAWS, latent=True), gp.sample_paths(4000)(POINTS)
    for output in range(3):
        moments = mean[:, output], covariance[..., output]
        assert_has_moments(draws[:, output], *moments)
        assert_has_moments(paths[:, output], *moments, tolerance=0.15)
    np.testing.assert_allclose(*(gp.predict_gradient(POINTS, latent=one) for one in (True, False)))
    assert gp.sample_prior(POINTS, 100)[:, 0].min() >= 0
    posterior = pytest.importorskip("scalegp.bo").as_botorch(gp).posterior(torch.tensor(POINTS))
    np.testing.assert_allclose(posterior.mean.detach(), mean, rtol=1e-3)


def test_several_outputs_take_known_noise_and_any_sign(several):
    gp, X, _ = several
    _, std = gp.predict(POINTS, return_std=True, noise_var=400.0)
    np.testing.assert_allclose(std**2, gp.predict(POINTS, return_std=True)[1] ** 2 + 400)
    np.testing.assert_allclose(gp.sample_y(POINTS, DRAWS, noise_var=400.0).std(-1), std, rtol=0.03)
    low = np.repeat([[4.7, 3.1]], 30, axis=0)
    with warnings.catch_warnings(action="ignore"):
        told = copy.deepcopy(gp).partial_fit(
            low, np.tile([-100, np.nan, -1], (30, 1)), noise_var=0.01
        )
    assert told.predict(low[:1])[0, 0] < gp.predict(low[:1])[0, 0] / 2
    assert np.isfinite(told.log_evidence_)
    assert told.predict(X).max() < 1000
    assert all(np.isfinite(report.nll) for report in told.loo().values())
