"""What every backend promises."""

import copy
import pickle
from functools import cache
from itertools import cycle, product

import gpytorch
import numpy as np
import pytest
import torch
from scipy.stats import norm

from scalegp import GPRegressor, load
from scalegp.kernels import (
    RBF,
    Cauchy,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
)
from tests import oracles
from tests.helpers import FOR_TABLES, assert_agree, held, laid_out, small, wavy

X, y = wavy(120)
QUERIES, ANSWERS = wavy(400, seed=1)


# Of the two that stay approximate at any size.
TOLERANCES = {"rff": 0.12, "kiss": 0.02}
# These see a kernel through the same basis, so they take the kernels in turn.
INDUCING = ["fitc", "vfe", "svgp"]
ROUGH_AND_SMOOTH = [Matern(0.5, 0.5, 1.0), RBF(0.4, 1.0) + Linear(0.3)]


@pytest.fixture(params=FOR_TABLES)
def name(request):
    return request.param


@cache
def fitted(name):
    return GPRegressor(backend=small(name)).fit(X, y)


def test_learns_the_function_the_noise_and_honest_intervals(name):
    gp = fitted(name)
    report = gp.evaluate(QUERIES, ANSWERS)
    assert gp.backend_.name == name
    assert gp.converged_
    assert report.rmse < 0.125
    assert 0.87 < report.coverage <= 0.99
    # FITC explains part of the noise by the variance that its points miss.
    assert (0 if name == "fitc" else 0.005) < gp.noise_ < 0.02
    assert name in gp.summary()


@pytest.mark.parametrize("layout", ["clustered", "repeated"])
def test_clustered_and_repeated_rows_give_a_sound_and_honest_model(name, layout):
    inputs, targets = laid_out(layout, 240)
    gp = GPRegressor(Matern(), backend=small(name)).fit(inputs, targets)
    report = gp.evaluate(*laid_out(layout, 900, seed=1))
    assert gp.converged_
    assert report.rmse < 0.125
    assert 0.87 < report.coverage <= 0.99
    assert (0 if name == "fitc" else 0.005) < gp.noise_ < 0.02

    # At the training rows themselves, the covariance is as near singular as it gets.
    _, covariance = gp.predict(inputs[:80], return_cov=True, latent=True)
    _, std = gp.predict(inputs[:80], return_std=True, latent=True)
    assert_agree(np.diag(covariance), std**2, 1e-9)
    assert np.linalg.eigvalsh(covariance).min() > -1e-9


@pytest.mark.parametrize("layout", ["clustered", "repeated"])
def test_full_size_approximations_of_uneven_rows_equal_the_dense_formula(name, layout):
    inputs, targets = laid_out(layout, 24)
    kernel = Matern(1.5, [0.4, 0.6], 1.3)
    gp = held(kernel, 0.02, name).fit(inputs, targets)
    mean, covariance, evidence = oracles.exact(kernel, inputs, targets, 0.02, QUERIES[:25])
    tolerance = TOLERANCES.get(name, 1e-6)
    got = gp.predict(QUERIES[:25], return_cov=True, latent=True)
    # Random features miss the mean by more where the rows leave it unsure.
    assert_agree(
        (got[0] - mean) / np.sqrt(np.diag(covariance)), 0, 0.5 if name in TOLERANCES else 1e-5
    )
    assert_agree(got[1], covariance, tolerance)
    assert gp.log_evidence_ == pytest.approx(evidence, abs=10 * tolerance)


def test_the_kinds_of_spread_agree(name):
    gp, points = fitted(name), QUERIES[:40]
    mean, std = gp.predict(points, return_std=True)
    joint_mean, covariance = gp.predict(points, return_cov=True)
    _, latent = gp.predict(points, return_cov=True, latent=True)
    assert mean.shape == std.shape == (40,)
    assert_agree([joint_mean, gp.predict(points)], [mean, mean], 1e-9)
    assert_agree(np.sqrt(np.diag(covariance)), std, 1e-8)
    assert_agree(covariance - latent, gp.noise_ * np.eye(40), 1e-12)
    assert (latent == latent.T).all()
    assert np.linalg.eigvalsh(latent).min() > -1e-9
    assert_agree(gp.predict_interval(points, 0.8), norm.interval(0.8, mean, std), 1e-9)


@pytest.mark.parametrize("latent", [False, True])
def test_samples_have_the_predicted_moments(name, latent):
    gp, points = fitted(name), np.array([[0.5, 0.5], [0.52, 0.5], [1.1, 0.2], [0.5, 0.5]])
    mean, covariance = gp.predict(points, return_cov=True, latent=latent)
    draws = gp.sample_y(points, 20_000, latent=latent)
    std = np.sqrt(np.diag(covariance))
    assert_agree((draws.mean(1) - mean) / std, 0, 0.04)
    assert_agree((np.cov(draws) - covariance) / np.outer(std, std), 0, 0.05)
    assert (draws == gp.sample_y(points, 20_000, latent=latent)).all()
    assert (gp.sample_y(points, random_state=1) != gp.sample_y(points)).all()


@pytest.mark.filterwarnings("ignore:A grid_size of 60 blurs")
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *product([name for name in FOR_TABLES if name not in INDUCING], ROUGH_AND_SMOOTH),
        *zip(INDUCING, cycle(ROUGH_AND_SMOOTH)),
    ],
    ids=str,
)
def test_paths_are_fixed_differentiable_and_have_the_posteriors_moments(name, kernel):
    kernel = kernel.k1 if name in TOLERANCES and hasattr(kernel, "k1") else kernel
    gp = held(kernel, 0.01, small(name), "constant").fit(X, y)
    points = np.array([X[0], [0.5, 0.5], [0.52, 0.5], [1.3, 0.2], [9, 9], [9.2, 9]])
    mean, covariance = gp.predict(points, return_cov=True, latent=True)
    draws = np.hstack([gp.sample_paths(1500, seed)(points) for seed in range(4)])
    std = np.sqrt(np.diag(covariance))
    assert_agree((draws.mean(1) - mean) / std, 0, 0.06)
    assert_agree((np.cov(draws) - covariance) / np.outer(std, std), 0, 0.1)
    paths = gp.sample_paths(3)
    values = paths(points)
    gp.fit(X[:9], y[:9])
    assert_agree(paths(points[::-1]), values[::-1], 1e-8)
    tensor = torch.from_numpy(points[1:4]).requires_grad_()
    assert_agree(paths(tensor).detach(), values[1:4], 1e-8)
    if not isinstance(kernel, Matern):
        assert torch.autograd.gradcheck(paths, tensor, atol=1e-4)


def test_paths_of_a_gpytorch_kernel_are_refused():
    with pytest.raises(ValueError, match="sample_y"):
        held(gpytorch.kernels.RBFKernel(), 0.01).fit(X, y).sample_paths()


def test_fitted_attributes_reproduce_the_model(name):
    gp = fitted(name)
    again = held(gp.kernel_, gp.noise_, gp.backend_, mean="constant").fit(X, y)
    assert_agree(again.predict(QUERIES, True), gp.predict(QUERIES, True), 1e-6)
    assert again.log_evidence_ == pytest.approx(gp.log_evidence_, abs=1e-4)


def test_survives_pickling_copying_and_saving(name, tmp_path):
    gp = fitted(name)
    gp.save(tmp_path / "model.sgp")
    for other in (pickle.loads(pickle.dumps(gp)), copy.deepcopy(gp), load(tmp_path / "model.sgp")):
        assert_agree(other.predict(QUERIES, True), gp.predict(QUERIES, True), 1e-10)
        assert other.summary() == gp.summary()
        assert (other.history_ == gp.history_).all()


def test_posterior_takes_batches_and_is_differentiable(name):
    posterior = fitted(name)._model.posterior
    points = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 3, 4, 2)))
    for method in (posterior.marginals, posterior.joint):
        for batched, single in zip(method(points), method(points[1, 2]), strict=True):
            assert_agree(batched[1, 2], single, 1e-9)
        assert torch.autograd.gradcheck(
            method, points[0, :2].clone().requires_grad_(), eps=1e-5, atol=1e-4
        )


def test_partial_fit_equals_one_fit_with_the_same_prior(name):
    gp = copy.deepcopy(fitted(name))
    more_X, more_y = wavy(30, seed=2)
    known = np.linspace(0, 0.05, 30)
    gp.partial_fit(more_X[:29], more_y[:29], noise_var=known[:29])
    gp.partial_fit(more_X[29:], more_y[29:], noise_var=known[29:])
    whole = held(gp.kernel_, gp.noise_, gp.backend_, mean="constant")
    whole.fit(np.r_[X, more_X], np.r_[y, more_y], noise_var=np.r_[np.zeros(120), known])
    # A grid that has grown is not quite the one that a fresh fit lays.
    tolerance = 1e-3 if name == "kiss" else 1e-6
    assert_agree(gp.predict(QUERIES, True), whole.predict(QUERIES, True), tolerance)
    assert gp.log_evidence_ == pytest.approx(whole.log_evidence_, abs=100 * tolerance)


def test_holding_the_kernel_still_learns_the_noise(name):
    kernel = RBF([0.4, 0.7], 2.0)
    gp = GPRegressor(kernel, backend=small(name), optimize=False).fit(X, y)
    assert gp.kernel_.variance == 2.0
    assert list(gp.kernel_.lengthscale) == [0.4, 0.7]
    assert gp.noise_ == pytest.approx(0.01, rel=0.4)


def test_fixed_numbers_stay_and_the_others_move(name):
    kernel = Matern(2.5, [0.5, 0.5], 3.0, fixed="variance")
    gp = GPRegressor(kernel, backend=small(name), noise=0.012).fit(X, y)
    assert (gp.kernel_.variance, gp.noise_) == (3.0, 0.012)
    assert gp.kernel_.lengthscale[1] > gp.kernel_.lengthscale[0] != 0.5
    assert kernel.lengthscale == [0.5, 0.5]


def test_linear_trend_is_recovered_and_its_uncertainty_grows_with_distance(name):
    raw = X * [10, 1000] + [5, -3000]
    gp = held(RBF([2.0, 400.0], 0.3), 0.01, small(name), "linear")
    gp.fit(raw, y + 7 + raw @ [30, -0.5])
    np.testing.assert_allclose(gp.trend_[1:], [30, -0.5], rtol=0.02)
    far = np.array([[100, -2500], [1000, -2500]])
    mean, std = gp.predict(far, return_std=True)
    np.testing.assert_allclose(mean, 7 + far @ [30, -0.5], rtol=0.02)
    assert std[1] > 5 * std[0]


KERNELS = {
    "rational": RationalQuadratic(),
    "cauchy": Cauchy(),
    "laplacian": Laplacian(),
    "bessel": Matern(3.2),
    "rotated": Matern(rotation="learn"),
    "sum": RBF(columns=0) + Matern(1.5, columns=[1]),
    "product": Periodic(2.5, columns=0) * RBF(columns=1),
    "linear": RBF() + Linear(),
    "polynomial": Polynomial(6),
    "gpytorch": gpytorch.kernels.ScaleKernel(gpytorch.kernels.RQKernel(ard_num_dims=2)),
    "mixed": RBF(columns=0) + gpytorch.kernels.RBFKernel(active_dims=[1]),
}


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *product([name for name in FOR_TABLES if name not in INDUCING], KERNELS),
        *zip(cycle(INDUCING), KERNELS),
    ],
)
def test_every_kind_of_kernel_fits_and_saves(name, label, tmp_path):
    gp = GPRegressor(KERNELS[label], backend=small(name))
    if name in TOLERANCES and label in ("linear", "polynomial", "gpytorch", "mixed"):
        with pytest.raises(ValueError, match=r'spectral density.*"exact".*"svgp"'):
            gp.fit(X, y)
        return
    n_rows = 45 if label == "bessel" else len(y)  # its function is slow
    gp.fit(X[:n_rows], y[:n_rows])
    assert gp.score(QUERIES, ANSWERS) > 0.93
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp", kernel=KERNELS[label])
    assert_agree(loaded.predict(QUERIES[:20], True), gp.predict(QUERIES[:20], True), 1e-9)


@pytest.mark.parametrize("mean", ["zero", 1.5, "constant", "linear"])
def test_full_size_approximations_equal_the_dense_formula(name, mean):
    kernel, known = Matern(1.5, [0.4, 0.6], 1.3), np.linspace(0, 0.1, 25)
    gp = held(kernel, 0.02, name, mean).fit(X[:25], y[:25], noise_var=known)
    width = {"constant": 1, "linear": 3}.get(mean, 0)
    columns = [np.c_[np.ones(25), A[:25]][:, :width] for A in (X, QUERIES)]
    trend = dict(zip(["H", "H_test"], columns, strict=True)) if width else {}
    shift = 1.5 if mean == 1.5 else 0
    expected, covariance, evidence = oracles.exact(
        kernel, X[:25], y[:25] - shift, 0.02 + known, QUERIES[:25], **trend
    )
    tolerance = TOLERANCES.get(name, 1e-6)
    got = gp.predict(QUERIES[:25], return_cov=True, latent=True)
    assert_agree(got[0], expected + shift, tolerance)
    assert_agree(got[1], covariance, tolerance)
    assert gp.log_evidence_ == pytest.approx(evidence, abs=10 * tolerance)


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_a_handful_of_rows_leaves_the_model_unsure(name, n):
    gp = GPRegressor(backend=name).fit(X[:n], y[:n])
    mean, std = gp.predict(QUERIES, return_std=True)
    assert np.isfinite(mean).all()
    assert (std > 0).all()
    if n > 2:
        assert np.median(std) > 0.2 * y[:n].std()


def test_fitting_leaves_the_callers_arrays_alone(name):
    arrays = [np.asfortranarray(X)[::-1], y[::-1].copy(), np.full(120, 0.001)]
    for array in arrays:
        array.flags.writeable = False
    gp = held(RBF(0.4, 1.0), 0.01, small(name)).fit(*arrays[:2], noise_var=arrays[2])
    before = gp.predict(QUERIES)
    arrays[1].flags.writeable = True
    arrays[1] += 100
    assert (gp.predict(QUERIES) == before).all()
