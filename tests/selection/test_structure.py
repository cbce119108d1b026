"""`kernel="auto"`, periods, restarts and `time=`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from benchmarks import surveys
from scalegp import GPClassifier, GPRegressor, load
from scalegp._search.cycles import shows_cycle
from scalegp.kernels import RBF, Periodic
from tests.helpers import assert_agree, held, wavy


def words(gp):
    return " ".join(gp.summary().split())


def rmse(first, second):
    return np.sqrt(np.mean((first - second) ** 2))


def growth_and_season(days):
    return 0.01 * days + 3 * np.sin(2 * np.pi * days / 365.25) + np.cos(4 * np.pi * days / 365.25)


@pytest.fixture(scope="module")
def series():
    table = pd.DataFrame({"day": np.arange(0, 6 * 365, 5.0)})
    y = growth_and_season(table.day) + np.random.default_rng(0).normal(0, 0.3, len(table))
    return table, y, GPRegressor("auto").fit(table, y)


def test_a_season_on_a_trend_is_named_and_forecast(series):
    table, _, gp = series
    assert "a cycle of 365.25 in day" in words(gp)
    future = table[:73] + 6 * 365
    assert rmse(gp.predict(future), growth_and_season(future.day)) < 0.3


def test_the_kernel_that_was_found_is_an_ordinary_one(series, tmp_path):
    table, y, gp = series
    expected = gp.predict(table + 100, True)
    again = held(gp.kernel_, gp.noise_, gp.backend_, "constant").fit(table, y)
    assert_agree(again.predict(table + 100, True), expected, 1e-6)
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert_agree(loaded.predict(table + 100, True), expected, 1e-10)
    assert clone(loaded).kernel == "auto"


@pytest.mark.parametrize("n_rows", [10, 300])
def test_a_draw_of_one_matern_kernel_gets_one(n_rows):
    X, _ = wavy(n_rows)
    noisy = surveys.matern(1.5, 0.3)(X, X) + 0.01 * np.eye(n_rows)
    y = np.random.default_rng(0).multivariate_normal(np.zeros(n_rows), noisy)
    gp = GPRegressor("auto").fit(X, y)
    assert gp.kernel_.lengthscale.shape == (2,)
    assert_agree(gp.predict(X), GPRegressor().fit(X, y).predict(X), 1e-8)


def test_a_classifier_finds_a_cycle(rng):
    hours = np.arange(1000.0)[:, None]
    is_day = np.sin(2 * np.pi * hours[:, 0] / 24) + rng.normal(0, 0.3, 1000) > 0
    gp = GPClassifier("auto").fit(hours[:800], is_day[:800])
    assert gp.score(hours[800:], is_day[800:]) > 0.85


def test_the_time_may_stand_in_any_column(rng):
    survey = surveys.seasons(rng, n_stations=5)
    table = pd.DataFrame(survey.X[::7], columns=["east", "north", "day"])[["day", "north", "east"]]
    gp = GPRegressor("auto", time="day").fit(table, survey.y[::7])
    future = pd.DataFrame(survey.X_test, columns=["east", "north", "day"])[list(table)]
    assert survey.rmse(gp.predict(future)) < 2.9


def test_any_other_word_for_a_kernel_is_refused():
    with pytest.raises((TypeError, ValueError), match='"auto"'):
        GPRegressor("automatic").fit(*wavy(20))


TIMES = np.arange(400.0)[:, None]
WEATHERS = [(0.5, 0.1), (0.5, 5.0), (1.5, 4.0), (2.5, 10.0)]


def weather(nu, lengthscale, rng):
    covariance = surveys.matern(nu, lengthscale)(TIMES, TIMES)
    return rng.multivariate_normal(np.zeros(400), covariance + 1e-3 * np.eye(400))


@pytest.mark.parametrize(("nu", "lengthscale"), WEATHERS)
def test_weather_alone_shows_no_cycle(nu, lengthscale, rng):
    assert "a cycle of" not in words(GPRegressor().fit(TIMES, weather(nu, lengthscale, rng)))


@pytest.mark.parametrize(("nu", "lengthscale"), [WEATHERS[0], WEATHERS[-1]])
def test_a_cycle_is_found_in_the_roughest_weather_and_the_smoothest(nu, lengthscale, rng):
    y = weather(nu, lengthscale, rng) + 2 * np.sin(2 * np.pi * TIMES[:, 0] / 17.3)
    gp = GPRegressor().fit(TIMES, y)
    assert gp.kernel_.k2.period == pytest.approx(17.3, rel=0.01)


def test_a_period_is_found_where_an_overtone_is_the_highest_peak(rng):
    t = rng.uniform(0, 60, 300)
    y = 0.4 * np.sin(2 * np.pi * t / 7) + np.sin(4 * np.pi * t / 7) + rng.normal(0, 0.1, 300)
    period = GPRegressor(Periodic()).fit(t[:, None], y).kernel_.period
    assert period == pytest.approx(7, rel=0.01)


@pytest.mark.parametrize("backend", ["exact", "vecchia", "vfe"])
def test_restarts_escape_a_bad_start(backend, rng):
    X = rng.uniform(size=(150, 1))
    y = 2 * X[:, 0] + 0.3 * np.sin(60 * X[:, 0]) + rng.normal(0, 0.05, 150)
    stuck = GPRegressor(RBF(2.0), backend=backend).fit(X, y)
    freed = clone(stuck).set_params(n_restarts=6).fit(X, y)
    assert freed.log_evidence_ > stuck.log_evidence_ + 50
    assert "The best of 6 random starts" in words(freed)


def test_the_rounding_of_a_column_is_no_cycle(rng):
    values = rng.random(5000)
    values[::2] = values[::2].round(2)
    y = np.sin(6 * values) + 0.3 * rng.normal(size=5000)
    assert not shows_cycle(values, y)
    assert shows_cycle(values, y + 0.2 * np.sin(2 * np.pi * 37 * values))
