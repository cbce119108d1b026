"""Error bars that follow the place."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import KFold

from benchmarks import surveys
from scalegp import GPRegressor, load, spatial
from scalegp.backends import VFE
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, held, small, wave, wavy


def noise_std(X):
    return 0.02 * np.exp(3 * X[:, 0])


def uneven(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 2))
    return X, wave(X) + noise_std(X) * rng.standard_normal(n_rows)


X, y = uneven(700)
X_test, y_test = uneven(2000, seed=1)
POINTS = np.array([[0.1, 0.5], [0.12, 0.5], [0.9, 0.5]])


@pytest.fixture(scope="module")
def gp():
    return GPRegressor().fit(X, y)


def test_they_cover_calm_and_rough_places_alike_and_are_reproduced(name, tmp_path):
    kernel, backend = Matern(2.5, 0.7, 3.0), small(name)
    uniform = held(kernel, 0.03, backend).fit(X, y)
    gp = held(kernel, 0.03, backend, error_bars="local").fit(X, y)
    fifths = (5 * X_test[:, 0]).astype(int)
    before, after = (each.evaluate(X_test, y_test, groups=fifths) for each in (uniform, gp))
    assert min(group.coverage for group in before.groups) < 0.85
    assert min(group.coverage for group in after.groups) > 0.88
    assert after.crps < 0.97 * before.crps
    assert after.rmse < 1.01 * before.rmse

    expected = gp.predict(POINTS, True)
    assert_agree(held(kernel, 0.03, gp.backend_).fit(X, y).predict(POINTS, True), expected, 1e-6)
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict(POINTS, True), expected, 1e-10)


def test_the_default_has_them_only_if_it_chose_the_kernel_and_they_help(gp):
    assert gp.backend_.error_bars == "local"
    _, std = gp.predict(X_test, True)
    assert np.abs(np.log(std / noise_std(X_test))).mean() < 0.25
    assert GPRegressor(Matern()).fit(X, y).backend_.error_bars is None
    overruled = held(gp.kernel_, gp.noise_, gp.backend_, error_bars="uniform").fit(X, y)
    assert overruled.backend_.error_bars is None
    for seed in range(4):
        assert GPRegressor().fit(*wavy(150, seed=seed)).backend_.error_bars is None


@pytest.mark.parametrize("latent", [False, True])
def test_stds_covariances_samples_and_paths_agree(gp, latent):
    mean, std = gp.predict(POINTS, True, latent=latent)
    _, covariance = gp.predict(POINTS, return_cov=True, latent=latent)
    assert_agree(covariance.diagonal(), std**2, 1e-12)
    assert_agree(gp.predict(POINTS[1:2], True, latent=latent), [mean[1:2], std[1:2]], 1e-9)
    assert_agree(gp.predict_distribution(POINTS, latent=latent).std(), std, 1e-12)
    np.testing.assert_allclose(gp.sample_y(POINTS, 20_000, latent=latent).std(1), std, rtol=0.05)
    if latent:
        paths = gp.sample_paths(2000)
        np.testing.assert_allclose(paths(POINTS).std(1), std, rtol=0.2)
        assert_agree(paths(torch.tensor(POINTS)), paths(POINTS), 1e-8)


def test_simulated_maps_have_the_spread_of_the_predicted_ones(gp):
    grid = {"bounds": (0, 0, 1, 1), "resolution": 0.25}
    simulated = spatial.simulate_grid(gp, n_samples=1000, **grid).simulation.std("sample")
    np.testing.assert_allclose(simulated, spatial.predict_grid(gp, **grid)["std"], rtol=0.15)


def test_where_the_noise_changes_the_mean_gains_too(gp, tmp_path):
    textbook = held(gp.kernel_, gp.noise_, mean="constant").fit(X, y)
    calm = X_test[X_test[:, 0] < 0.4]
    ours, theirs = (np.abs(each.predict(X_test) - wave(X_test)).mean() for each in (gp, textbook))
    assert ours < 0.9 * theirs
    gp.save(tmp_path / "model.sgp")
    grown = load(tmp_path / "model.sgp").partial_fit(X_test[:20], y_test[:20])
    assert_agree(grown.predict(calm, True), gp.predict(calm, True), 0.02)
    assert len(grown.loo(hold_out=0.02).residuals) == 720


def test_without_noise_the_function_has_the_whole_error(rng):
    survey = surveys.borehole(rng, 1000)
    gp = GPRegressor(RBF(), error_bars="local").fit(survey.X, survey.y)
    assert gp.noise_ < 2e-8 * survey.y.var()
    mean, std = gp.predict(survey.X_test, return_std=True, latent=True)
    assert std == pytest.approx(gp.predict(survey.X_test, return_std=True)[1])
    assert np.mean(np.abs(mean - survey.y_test) < 1.96 * std) > 0.9


def test_a_crash_is_calm_before_the_impact(data_folder):
    times, acceleration = np.loadtxt(data_folder / "mcycle.csv", delimiter=",", skiprows=1).T
    widths = np.empty(len(times))
    for train, test in KFold(5, shuffle=True, random_state=0).split(times):
        gp = GPRegressor().fit(times[train, None], acceleration[train])
        lower, upper = gp.predict_interval(times[test, None])
        widths[test] = upper - lower
    assert widths[times < 14].mean() < 25


def test_a_known_noise_is_added_as_it_is(gp):
    _, without = gp.predict(POINTS, True)
    assert_agree(gp.predict(POINTS, True, noise_var=0.5)[1] ** 2 - without**2, [0.5] * 3, 1e-12)


def test_in_gaps_they_are_the_stationary_ones():
    gp = held(Matern(2.5, 0.7, 3.0), 0.03, "vfe", error_bars="local").fit(X, y)
    far = np.array([[-0.5, 0.5], [2.0, 2.0]])
    textbook = held(gp.kernel_, gp.noise_, "vfe").fit(X, y)
    assert_agree(gp.predict_interval(far), textbook.predict_interval(far), 1e-4)


def test_loo_speaks_for_unseen_rows(gp):
    assert gp.loo().nll == pytest.approx(gp.evaluate(X_test, y_test).nll, abs=0.1)


def test_the_scatter_of_repeated_readings_counts(rng):
    sites = rng.uniform(size=(80, 2)).repeat(20, 0)
    readings = wave(sites) + noise_std(sites) * rng.standard_normal(len(sites))
    _, std = GPRegressor().fit(sites, readings).predict(sites, True)
    assert np.abs(np.log(std / noise_std(sites))).mean() < 0.3


def test_what_cannot_have_them_is_named():
    with pytest.raises(ValueError, match='needs likelihood="gaussian"'):
        GPRegressor(likelihood="student_t", error_bars="local").fit(X, y)
    with pytest.raises(ValueError, match='"auto", "local" or "uniform"'):
        GPRegressor(error_bars=True).fit(X, y)
    with pytest.warns(UserWarning, match="local ones need 20 distinct rows"):
        GPRegressor(error_bars="local").fit(X[:12], y[:12])


def test_the_std_rises_steadily_away_from_a_station():
    """Each station has a level of its own, and the eastern ones are far noisier."""
    rng = np.random.default_rng(3)
    sites = rng.uniform(0, 100, (25, 2))
    site, day = np.repeat(np.arange(25), 30), np.tile(np.arange(30.0), 25)
    rows = np.c_[sites[site], day]
    noise = 0.03 * 10 ** (rows[:, 0] / 100) * rng.standard_normal(len(day))
    field = np.sin(rows[:, 0] / 30) * np.cos(rows[:, 1] / 30) + np.sin(day / 4)
    readings = field + 0.3 * rng.standard_normal(25)[site] + noise
    gp = GPRegressor("auto", time=2, error_bars="local").fit(rows, readings)
    for station in sites:
        nearest_other = np.sort(np.linalg.norm(sites - station, axis=1))[1]
        away = np.linspace(0, nearest_other / 3, 12)
        _, std = gp.predict(np.c_[station[0] + away, np.tile([station[1], 15.0], (12, 1))], True)
        assert (std > 0.8 * np.maximum.accumulate(std)).all()


def test_a_row_is_not_predicted_from_its_copies_without_the_rows():
    thrice = X[:200].repeat(3, 0), y[:200].repeat(3)
    gp = held(Matern(2.5, 0.2, 1.0), 0.1, VFE(n_inducing=200), error_bars="local").fit(*thrice)
    assert gp.evaluate(X_test, y_test).coverage == pytest.approx(0.95, abs=0.025)
