"""What the search finds in a series, each beside a forecast that knows the answer's form."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from scalegp import GPRegressor
from scalegp._numerics.periodogram import Periodogram
from scalegp.kernels import Matern, Oscillator, Periodic
from tests.helpers import assert_agree


def rmse(first, second):
    return np.sqrt(np.mean((first - second) ** 2))


def periods(gp):
    return [value for name, value in gp.kernel_.get_params().items() if name.endswith("_period")]


def test_the_periodogram_is_the_fourier_sum(rng):
    times, values = rng.uniform(0, 50, 200), rng.normal(size=200)
    spectrum = Periodogram(times, values)
    rest = values - np.polyval(np.polyfit(times, values, 1), times)
    phases = 2j * np.pi * np.outer(spectrum.frequencies[:100], times) / np.ptp(times)
    assert_agree(spectrum.power[:100], np.abs(np.exp(phases) @ rest) ** 2 / (rest @ rest), 0.05)


def test_weekends_differ_from_workdays(rng):
    times = pd.date_range("2023-05-01", periods=5 * 168, freq="h")
    hour = times.hour.to_numpy()
    rush = 30 * np.exp(-(((hour - 7) / 2) ** 2)) + 25 * np.exp(-(((hour - 18) / 2) ** 2))
    truth = np.where(times.day_of_week < 5, rush, 15 * np.exp(-(((hour - 13) / 4) ** 2)))
    y = truth + rng.normal(0, 2, len(times))
    gp = GPRegressor().fit(times[:-168], y[:-168])
    by_hour = y[:-168].reshape(4, 168).mean(0)
    assert periods(gp) == [1, 7]
    assert rmse(gp.predict(times[-168:]), truth[-168:]) < 1.2 * rmse(by_hour, truth[-168:])


@pytest.mark.parametrize("transform", [None, "auto"])
def test_a_season_that_grows_with_the_level_takes_the_logarithm(transform, rng):
    months = np.arange(132)
    truth = 50 * np.exp(0.012 * months + 0.2 * np.sin(2 * np.pi * months / 12))
    times = pd.date_range("2010-01-01", periods=132, freq="MS")
    gp = GPRegressor(transform=transform).fit(
        times[:108], truth[:108] * rng.lognormal(0, 0.03, 108)
    )
    assert gp.transform_ == "log"
    assert_agree(gp.predict(times[108:]) / truth[108:], 1, 0.05)


def test_a_season_about_zero_may_grow_too(rng):
    months = np.arange(144.0)
    truth = (1 + months / 30) * np.sin(2 * np.pi * months / 12)
    gp = GPRegressor().fit(months[:120, None], truth[:120] + rng.normal(0, 0.2, 120))
    assert rmse(gp.predict(months[120:, None]), truth[120:]) < 0.15


@pytest.mark.parametrize("backend", ["auto", "state_space"])
def test_a_price_and_a_holiday_get_slopes(backend, rng):
    days = np.arange(400)
    X = pd.DataFrame({"date": pd.date_range("2022-01-03", periods=400)})
    X["price"], X["holiday"] = rng.uniform(8, 11, 40).repeat(10), rng.random(400) < 0.05
    truth = 0.02 * days + np.array([0, 1, -2, 0, 5, 9, 3])[days % 7] - 4 * X.price + 20 * X.holiday
    gp = GPRegressor(backend=backend).fit(X[:340], truth[:340] + rng.normal(0, 2, 340))
    assert rmse(gp.predict(X[340:]), truth[340:]) < 0.8


@pytest.mark.parametrize("season", [0, 3])
def test_a_forecast_stays_up_after_a_lasting_jump(season, rng):
    times = pd.date_range("2023-01-01", periods=330)
    truth = 6.0 * (np.arange(330) >= 240) + season * np.sin(2 * np.pi * np.arange(330) / 7)
    gp = GPRegressor().fit(times[:270], truth[:270] + rng.normal(0, 1, 270))
    mean, std = gp.predict(times[270:], True)
    assert "2023-08-29" in gp.summary()
    assert rmse(mean, truth[270:]) < 0.5
    assert std.max() < 1.3


@pytest.mark.parametrize("zone", ["Europe/Berlin", "UTC"], ids=["by the clock", "by the sun"])
def test_a_day_follows_the_clock_or_the_sun(zone, rng):
    times = pd.date_range("2024-03-17", periods=24 * 24, freq="h", tz="Europe/Berlin")
    truth = 8 * np.sin(2 * np.pi * times.tz_convert(zone).hour.to_numpy() / 24)
    gp = GPRegressor().fit(times[:400], truth[:400] + rng.normal(0, 0.5, 400))
    assert rmse(gp.predict(times[400:]), truth[400:]) < 0.15


def test_a_star_seen_on_nights_gets_its_period_and_not_an_alias(rng):
    nights = np.flatnonzero(rng.random(160) < 0.8)
    times = np.sort(nights.repeat(2) + rng.uniform(0, 0.2, 2 * len(nights)))[:, None]
    truth = Oscillator(4.4, 200, 1, 2)(times) + 0.01 * np.eye(len(times))
    gp = GPRegressor().fit(times, rng.multivariate_normal(np.zeros(len(times)), truth))
    assert periods(gp) == [pytest.approx(4.4, abs=0.05)]


def test_a_few_years_of_weather_in_numbers_show_the_year(rng):
    days = np.arange(1100.0)
    y = 10 * np.sin(2 * np.pi * days / 365.25) + lfilter([1], [1, -0.7], rng.normal(0, 3, 1100))
    assert periods(GPRegressor().fit(days[:, None], y)) == [365.25]


def test_a_named_cycle_starts_from_its_peak_and_not_from_the_drift(rng):
    times = np.sort(rng.uniform(0, 200, 600))
    y = np.sin(2 * np.pi * times / 3.7) + 5 * np.sin(times / 25) + rng.normal(0, 0.3, 600)
    gp = GPRegressor(Periodic() + Matern()).fit(times[:, None], y)
    assert gp.kernel_.k1.period == pytest.approx(3.7, abs=0.01)


def test_a_series_without_a_cycle_gets_none(rng):
    """The benchmarks count how often it does."""
    for memory in (0, 0.5, 0.9, 1):
        for n_rows in (30, 120):
            y = lfilter([1], [1, -memory], rng.normal(size=n_rows))
            gp = GPRegressor().fit(pd.date_range("2015-01-01", periods=n_rows, freq="MS"), y)
            assert "Oscillator" not in str(gp.kernel_)


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_a_table_with_one_useful_column_is_fitted_along_that_one(likelihood, rng):
    X = rng.uniform(size=(160, 3))
    mean = 100 + 200 * np.abs(np.sin(7 * X[:, 2]))
    gp = GPRegressor(likelihood=likelihood).fit(X[:120], rng.poisson(mean[:120]))
    assert gp.score(X[120:], mean[120:]) > 0.9
