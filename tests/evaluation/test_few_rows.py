"""The stretch that allows for the hyperparameters' own uncertainty."""

import copy

import numpy as np
import pytest
import torch
from scipy.stats import qmc

from scalegp import GPRegressor, bo, load
from scalegp.backends import Exact
from scalegp.backends._exact import DensePosterior
from scalegp.kernels import Matern
from scalegp.kernels._inspection import scaled
from tests.helpers import assert_agree, small, wavy
from tests.problems import problem_of


def noisy(n_rows, seed, uneven=False):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 3))
    std = 0.01 + 0.5 * X[:, 0] ** 2 if uneven else 0.1
    return X, np.sin(4 * X[:, 0]) * X[:, 1] - X[:, 2] ** 2 + std * rng.standard_normal(n_rows)


def borehole(n_rows, seed):
    low = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855]
    high = [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]
    X = qmc.scale(qmc.LatinHypercube(8, seed=seed).random(n_rows), low, high)
    rw, r, Tu, Hu, Tl, Hl, L, Kw = X.T
    log = np.log(r / rw)
    return X, 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def again(gp, **changes):
    settings = {"noise": gp.noise_, "backend": gp.backend_, "transform": gp.transform_}
    return GPRegressor(gp.kernel_, optimize=False, **settings | changes)


NEW, _ = noisy(6, 99)


@pytest.fixture(scope="module", params=[(25, False), (200, True)], ids=["uniform", "local"])
def case(request):
    n_rows, uneven = request.param
    X, y = noisy(n_rows, 0, uneven)
    gp = GPRegressor().fit(X, y)
    assert (gp.backend_.error_bars == "local") == uneven
    assert gp.backend_.stretch > 1
    return gp, X, y


def dense_posterior(kernel):
    problem = problem_of(kernel, 60)
    return DensePosterior.condition(problem.bind(kernel).frozen(), problem.data)


def test_folds_from_one_precision_matrix_equal_refits():
    posterior = dense_posterior(Matern(1.5))
    rows, folds = posterior.data, [np.arange(60) % 5 == fold for fold in range(2)]
    for is_held, (mean, variance) in zip(folds, posterior.without(folds), strict=True):
        for row in range(7):
            rest = posterior.given(rows.take(np.flatnonzero(~is_held & (np.arange(60) != row))))
            expected = torch.cat(rest.marginals(rows.X[row : row + 1]))
            np.testing.assert_allclose([mean[row], variance[row]], expected, rtol=1e-7)


def test_the_number_of_independent_errors_matches_the_scatter_of_their_mean_square(rng):
    posterior = dense_posterior(Matern(2.5, 3.0, 1000.0))
    factor, draws = posterior.factor, []
    for normal in torch.from_numpy(rng.standard_normal((2000, 60))):
        rows = posterior.data._replace(y=factor @ normal)
        mean, variance = DensePosterior(posterior.prior, rows, factor, 0.0).leave_one_out(None)
        draws.append(float(((rows.y - mean) ** 2 / variance).mean()))
    assert posterior.n_independent_errors() == pytest.approx(2 / np.var(draws), rel=0.12)
    assert posterior.n_independent_errors() < 50


def test_intervals_from_few_rows_cover():
    fits = [(GPRegressor().fit(*noisy(25, seed)), noisy(25, seed)) for seed in range(12)]
    test = noisy(400, 99)
    ours = [gp.evaluate(*test) for gp, _ in fits]
    textbook = [GPRegressor(error_bars="uniform").fit(*rows).evaluate(*test) for _, rows in fits]
    assert 0.91 < np.mean([report.coverage for report in ours]) < 0.98
    assert np.mean([report.nll for report in ours]) < np.mean([report.nll for report in textbook])


@pytest.mark.filterwarnings("ignore:A jitter")
def test_a_simulator_is_covered():
    X, y = borehole(1000, 99)
    fits = [GPRegressor(noise=0).fit(*borehole(200, seed)) for seed in range(3)]
    moments = [gp.predict(X, return_std=True, latent=True) for gp in fits]
    assert np.mean([abs(y - mean) < 1.96 * std for mean, std in moments]) > 0.9


def test_it_fades_with_more_rows_and_with_repeats():
    X, y = noisy(20, 0)
    repeats = np.tile(X, (40, 1)), np.tile(y, 40) + np.random.default_rng(1).normal(0, 0.1, 800)
    assert GPRegressor().fit(X, y).backend_.stretch > 1.2
    assert GPRegressor().fit(*noisy(600, 0)).backend_.stretch < 1.03
    assert GPRegressor().fit(*repeats).backend_.stretch < 1.03


@pytest.mark.parametrize(
    "settings",
    [{"kernel": Matern()}, {"error_bars": "uniform"}, {"backend": Exact(error_bars="uniform")}],
)
def test_the_textbook_gp_has_none(settings):
    assert GPRegressor(**settings).fit(*noisy(25, 0)).backend_.stretch == 1


def test_every_backend_records_it(name):
    X, y = wavy(40)
    gp = GPRegressor(backend=small(name)).fit(X, y)
    assert gp.backend_.stretch > 1
    assert_agree(again(gp).fit(X, y).predict(X[:5], True), gp.predict(X[:5], True), 1e-3)


def test_it_goes_on_top_of_the_rest_and_of_a_calibration_on_the_training_rows(case):
    gp, X, y = case
    stretch = gp.backend_.stretch
    ours = copy.deepcopy(gp)
    learned = {"kernel": scaled(gp.kernel_, stretch**-2), "noise": gp.noise_ / stretch**2}
    plain = again(gp, backend=Exact(error_bars=gp.backend_.error_bars)).set_params(**learned)
    plain.fit(X, y)
    # A calibration finds its factor by a search, to four digits.
    for tolerance in 1e-6, 1e-4:
        for latent in (False, True):
            mean, std = plain.predict(NEW, True, latent=latent)
            assert_agree(ours.predict(NEW, True, latent=latent), (mean, stretch * std), tolerance)
        ours.calibrate()
        plain.calibrate()


def test_every_caller_gets_it(case):
    gp, _, _ = case
    _, std = gp.predict(NEW, True)
    _, latent = gp.predict(NEW, True, latent=True)
    assert_agree(gp.predict(NEW, return_cov=True)[1].diagonal(), std**2, 1e-9)
    np.testing.assert_allclose(gp.sample_y(NEW, 20_000, random_state=0).std(1), std, rtol=0.05)
    paths = gp.sample_paths(2000, random_state=0)(NEW)
    np.testing.assert_allclose(paths.std(1), latent, rtol=0.15)
    pytest.importorskip("botorch")
    posterior = bo.as_botorch(gp).posterior(torch.from_numpy(NEW), observation_noise=True)
    assert_agree(posterior.variance.detach().numpy().ravel(), std**2, 1e-6)


def test_it_is_reproduced_saved_and_kept(case, tmp_path):
    gp, X, y = case
    gp.save(tmp_path / "model.sgp")
    for other in (load(tmp_path / "model.sgp"), again(gp).fit(X, y)):
        assert_agree(other.predict(NEW, True), gp.predict(NEW, True), 1e-8)
        assert other.loo().nll == pytest.approx(gp.loo().nll)
        assert other.partial_fit(*noisy(2, 5)).backend_.stretch == gp.backend_.stretch


def test_a_bad_stretch_is_refused():
    with pytest.raises(ValueError, match="stretch must be a positive number"):
        GPRegressor(Matern(), backend=Exact(stretch=0)).fit(*noisy(10, 0))
