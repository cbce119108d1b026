"""The defaults on rows that are repeated, clustered or seasonal. The benchmarks run more seeds."""

import numpy as np
import pytest

from benchmarks import surveys
from scalegp import GPRegressor
from scalegp.kernels import Matern
from scalegp.kernels._inspection import summands


def fitted(survey, **settings):
    return GPRegressor(**survey.settings | settings).fit(survey.X, survey.y)


def error(survey, gp):
    return survey.rmse(gp.predict(survey.X_test))


def error_over_the_oracles(survey, gp):
    return error(survey, gp) / survey.rmse(survey.reference[1])


def test_more_readings_of_a_lattice_help(rng):
    few, many = (surveys.repeated_lattice(rng, n_readings) for n_readings in (10, 80))
    assert error(many, fitted(many)) < min(0.02, error(few, fitted(few)))


@pytest.mark.parametrize("backend", ["auto", "vecchia"])
def test_many_readings_are_as_good_as_their_means(backend, rng):
    survey = surveys.repeated_sites(rng, n_sites=600, n_readings=50)
    assert error_over_the_oracles(survey, fitted(survey, backend=backend)) < 1.05


def test_new_stations_are_predicted_nearly_as_by_the_oracle():
    survey = surveys.stations(np.random.default_rng(2), n_days=30)
    gp = fitted(survey)
    assert "an effect of each site" in " ".join(gp.summary().split())
    assert error_over_the_oracles(survey, gp) < 1.15
    assert gp.evaluate(survey.X_test, survey.y_test).coverage > 0.88


@pytest.mark.parametrize("backend", ["auto", "vecchia"])
def test_small_plots_far_apart_are_not_taken_for_noise(backend, rng):
    survey = surveys.distant_plots(rng)
    assert error_over_the_oracles(survey, fitted(survey, backend=backend)) < 1.15


def test_a_sparsely_read_cycle_is_not_taken_for_noise(rng):
    survey = surveys.sparse_series(rng)
    gp = fitted(survey)
    assert gp.noise_ < 0.2
    assert error(survey, gp) < 0.25


def test_clusters_get_a_second_scale(rng):
    survey = surveys.clusters(rng)
    gp = fitted(survey)
    assert len(gp.term_names_) == 3
    assert error_over_the_oracles(survey, gp) < 1.15


def test_vecchia_forecasts_a_season_no_worse_than_the_exact_gp_on_a_subset(rng):
    survey = surveys.seasons(rng, n_stations=8)
    some = rng.choice(len(survey.y), 600, replace=False)
    exact = GPRegressor(survey.settings["kernel"]).fit(survey.X[some], survey.y[some])
    assert error(survey, fitted(survey)) < 1.02 * error(survey, exact)


def test_ten_flagged_rows_in_many_fix_their_slope(rng):
    """A sample of Vecchia's conditionals would miss most of them."""
    survey = surveys.rare_flag(rng, n_rows=200_000)
    kernel = Matern(2.5, 1.5, 1.0, columns=[0, 1])
    gp = fitted(survey, kernel=kernel, noise=0.01, optimize=False, backend="vecchia")
    assert gp.trend_[3] == pytest.approx(5, abs=0.1)


def test_more_runs_of_a_simulator_help():
    few, many = (surveys.borehole(np.random.default_rng(0), n_rows) for n_rows in (300, 750))
    gp = fitted(many)
    assert summands(gp.kernel_)[0].nu == np.inf
    assert error(many, gp) < 0.7 * error(few, fitted(few))


def test_beyond_its_usual_size_the_exact_gp_conditions_on_every_row(rng):
    survey = surveys.friedman(rng, 3500)
    kernel = Matern(np.inf, [1.5, 1.5, 2.5, 30, 60, *[1e3] * 5], 2000.0)
    gp = fitted(survey, kernel=kernel, noise=1.0, optimize=False)
    assert gp.backend_.name == "exact"
    vecchia = fitted(survey, kernel=kernel, noise=1.0, optimize=False, backend="vecchia")
    assert error(survey, gp) < 0.8 * error(survey, vecchia)


@pytest.mark.parametrize(("load", "most"), [(surveys.sic2004, 76), (surveys.sic97, 64)])
def test_small_real_maps_are_fitted_with_caution(load, most, data_folder):
    survey = load()
    assert error(survey, fitted(survey)) < most


def test_one_hot_spot_on_a_small_map_is_not_drawn_out_into_a_stripe(rng):
    X = rng.uniform(size=(200, 2))
    y = np.sin(3 * X[:, 0]) + np.cos(3 * X[:, 1]) + 0.5 * rng.standard_normal(200)
    y[np.argsort(np.linalg.norm(X - 0.4, axis=1))[:2]] += 60
    kernel = GPRegressor().fit(X, y).kernel_
    assert (kernel.nu, kernel.rotation) == (0.5, None)
    assert kernel.lengthscale.max() < 3 * kernel.lengthscale.min()


@pytest.mark.parametrize("seed", range(3))
def test_caution_does_not_take_a_smooth_noisy_map_for_a_rough_one(seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 7, (300, 2))
    gp = GPRegressor().fit(X, np.sin(X[:, 0]) + np.cos(X[:, 1]) + rng.normal(0, 0.05, 300))
    assert gp.kernel_.nu >= 2.5
    assert gp.noise_ == pytest.approx(0.05**2, rel=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_a_hot_spot_is_not_drawn_into_a_stripe(seed):
    """Two of the stations lie in a plume, nearly in line with an axis."""
    rng = np.random.default_rng(seed)
    X = np.vstack([[[0.3, 0.5], [0.4, 0.505]], rng.uniform(size=(200, 2))])
    background = 100 + 10 * np.sin(4 * X.sum(1)) + rng.normal(0, 8, len(X))
    gp = GPRegressor().fit(X, background + np.r_[1400, 1000, np.zeros(200)])
    assert gp.predict([[0.95, 0.502], [1.0, 0.5]]).max() < 200
