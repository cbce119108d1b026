"""`sample_prior` and `log_evidence`."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

from scalegp import GPRegressor
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, held, small, wavy

X, y = wavy(80)


def test_draws_have_the_kernels_covariance_before_and_after_a_fit():
    kernel = Matern(1.5, [0.3, 2.0], 4.0)
    gp = GPRegressor(kernel, mean=7.0)
    points = X[[0, 1, 2, 2]]
    draws = gp.sample_prior(points, 40_000)
    assert not hasattr(gp, "kernel_")
    assert_agree(draws.mean(1), 7, 0.05)
    assert_agree(np.cov(draws), kernel(points), 0.12)
    draws = gp.set_params(mean="constant").fit(X, y).sample_prior(points, 40_000)
    assert_agree(draws.mean(1), gp.trend_[0], 0.03 * gp.kernel_.variance**0.5)
    assert_agree(np.cov(draws), gp.kernel_(points), 0.03 * gp.kernel_.variance)


def test_draws_on_the_globe_join_at_the_date_line():
    draws = GPRegressor(RBF(500.0), geographic=True).sample_prior([[179.9, 0], [-179.9, 0]], 500)
    assert np.corrcoef(draws)[0, 1] > 0.99


@pytest.mark.parametrize("kernel", [None, "auto", Matern(), RBF(1.0) + RBF()])
def test_a_kernel_without_its_numbers_is_refused(kernel):
    with pytest.raises(ValueError, match="sample_prior needs"):
        GPRegressor(kernel).sample_prior(X)


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
def test_the_evidence_at_other_numbers_is_scikit_learns(backend):
    rows = np.r_[:25, :5]
    gp = GPRegressor(backend=backend, mean="zero").fit(X[rows], 50 * y[:30])
    before = gp.predict(X)
    kernel = 900 * theirs.Matern([0.4, 0.7], nu=1.5) + theirs.WhiteKernel(30)
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(X[rows], 50 * y[:30])
    found = gp.log_evidence(Matern(1.5, [0.4, 0.7], 900.0), 30.0)
    assert found == pytest.approx(peer.log_marginal_likelihood())
    assert gp.log_evidence(gp.kernel_, gp.noise_) == pytest.approx(gp.log_evidence_)
    assert (gp.predict(X) == before).all()


@pytest.mark.parametrize("settings", [{"likelihood": "poisson"}, {"transform": "log"}], ids=str)
def test_it_is_that_of_a_held_fit_on_other_scales_too(settings):
    counts = 1 + np.exp(y).round()
    gp = GPRegressor(**settings).fit(X, counts)
    kernel, noise = RBF(0.5, 2.0), gp.noise_ or None
    other = held(kernel, noise, mean="constant", **settings).fit(X, counts)
    assert gp.log_evidence(kernel) == pytest.approx(other.log_evidence_, abs=1e-3)


def test_a_backend_without_rows_says_what_to_do():
    with pytest.raises(ValueError, match="keeps no rows"):
        held(RBF(1.0, 1.0), 0.1, small("svgp")).fit(X, y).log_evidence(noise=0.2)
