"""What the search finds, and what must make no difference to it."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import RidgeCV

from scalegp import GPRegressor, load
from scalegp._numerics.parameters import Parameter, ParameterVector, as_tensor
from scalegp._numerics.scores import gaussian_crps
from scalegp._search.moves import with_longer_scale_held
from scalegp._search.trials import _LEVELS, MAIN, Model, _crps
from scalegp.kernels import Anova, Matern
from tests.helpers import assert_agree, wave, wavy


def error(gp, X, truth):
    return np.sqrt(np.mean((gp.predict(X) - truth) ** 2))


def _skewed(rng, n):
    X = rng.lognormal(0, 2, (n, 2))
    return X, np.sin(np.log(X[:, 0])) + np.cos(np.log(X[:, 1]))


def _ridge(rng, n):
    X = rng.normal(size=(n, 6))
    return X, np.sin(X.sum(1))


def _steps(rng, n):
    X = rng.uniform(size=(n, 6))
    return X, (X > 0.5) @ [1, -1, 1, -1, 1, -1.0]


def _covariate(rng, n):
    X = rng.normal(size=(n, 6))
    return X, np.sign(np.sin(2 * X[:, 0])) * abs(np.sin(2 * X[:, 0])) ** 0.3 + X[:, 1:].sum(1)


@pytest.mark.parametrize("make", [_skewed, _ridge, _steps, _covariate])
def test_it_beats_one_plain_kernel_and_its_model_is_an_ordinary_one(make, rng, tmp_path):
    (X, f), (new, truth) = make(rng, 300), make(rng, 500)
    y = f + rng.normal(0, 0.1, 300)
    gp = GPRegressor().fit(X, y)
    plain = [error(GPRegressor(Matern(nu)).fit(X, y), new, truth) for nu in (0.5, 2.5)]
    assert error(gp, new, truth) < 0.9 * min(plain)
    settings = {"noise": gp.noise_, "backend": gp.backend_, "transform": gp.transform_}
    again = GPRegressor(gp.kernel_, optimize=False, **settings).fit(X, y)
    gp.save(tmp_path / "model.sgp")
    for other in again, load(tmp_path / "model.sgp"):
        assert_agree(other.predict(new, True), gp.predict(new, True), 1e-6)


def test_a_linear_term_is_for_covariates_and_not_for_a_maps_coordinates(rng):
    X = rng.uniform(size=(150, 3))
    y = np.sin(25 * X[:, 0]) + 8 * X[:, 1] + rng.normal(0, 0.1, 150)
    assert "a linear term" in GPRegressor().fit(X, y + 8 * X[:, 2]).summary()
    assert "a linear term" not in GPRegressor().fit(X[:, :2], y).summary()


@pytest.mark.parametrize("names", [(MAIN, "a second scale"), ("a second scale", MAIN)])
def test_a_fit_to_all_the_rows_learns_only_the_shorter_of_two_scales(names):
    terms = dict(zip(names, [Matern(1.5, 2.0, 3.0), Matern(1.5, 0.02, 3.0)], strict=True))
    kernel = with_longer_scale_held(Model(terms, (0, 1))).kernel
    found = GPRegressor(kernel).fit(*wavy(100)).kernel_
    assert (found.k1.lengthscale, found.k1.variance) == pytest.approx((2.0, 3.0))
    assert found.k2.lengthscale > 0.1


def test_matern_chooses_only_the_smoothness_and_the_rotation(rng):
    X, f = _steps(rng, 200)
    y = np.exp(f + rng.normal(0, 0.1, 200))
    searched, plain = GPRegressor().fit(X, y), GPRegressor("matern").fit(X, y)
    assert (searched.transform_, plain.transform_) == ("log", None)
    assert isinstance(searched.kernel_, Anova)
    assert isinstance(plain.kernel_, Matern)
    assert plain.kernel_.ranks is None


def test_the_summary_lists_each_change_in_the_users_names():
    X, y = wavy(200, 3)
    gp = GPRegressor().fit(pd.DataFrame(X, columns=["depth", "colour", "heat"]), y)
    (line,) = [line for line in gp.summary().splitlines() if "without colour" in line]
    assert "kept" in line
    assert gp.kernel_.lengthscale[1] > 1e4 * gp.kernel_.lengthscale[0]


@pytest.mark.parametrize(
    ("n_rows", "n_idle", "backend", "seed"),
    [*((150, 30, "auto", seed) for seed in range(3)), (2000, 2, "vecchia", 0)],
)
def test_columns_of_noise_cost_little(n_rows, n_idle, backend, seed):
    """The search judges the fewer rows by the exact GP, and the more by their neighbours."""
    gp = GPRegressor(backend=backend)
    X, y = wavy(n_rows, 2 + n_idle, seed)
    new, _ = wavy(1000, 2 + n_idle, 99)
    padded = error(gp.fit(X, y), new, wave(new))
    assert padded < 1.3 * error(gp.fit(X[:, [0, -1]], y), new[:, [0, -1]], wave(new))


def test_spectra_with_more_columns_than_rows_are_fitted_about_as_by_ridge_regression(rng):
    bands = norm.pdf(np.linspace(0, 1, 150), np.array([[0.3], [0.4], [0.5], [0.7]]), 0.08)
    amounts = rng.uniform(size=(450, 4))
    X = amounts @ bands + rng.normal(size=(450, 1)) + rng.normal(0, 0.1, (450, 150))
    y = amounts[:, 1] + rng.normal(0, 0.03, 450)
    gp, ridge = GPRegressor().fit(X[:50], y[:50]), RidgeCV(np.logspace(-4, 3)).fit(X[:50], y[:50])
    assert error(gp, X[50:], y[50:]) < 1.3 * error(ridge, X[50:], y[50:])
    assert gp.evaluate(X[50:], y[50:]).coverage > 0.9


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.lognormal(size=500), rng.uniform(size=(500, 3))])
    y = np.sin(2 * np.log(X[:, 0])) + 2 * X[:, 1] * X[:, 2] + rng.normal(0, 0.1, 500)
    return X[:201], y[:201], X[201:], GPRegressor().fit(X[:200], y[:200]).predict(X[201:], True)


def test_the_columns_names_order_and_units_make_no_difference(table):
    def change(X):
        in_other_units = X * [1e-6, 1e4, 3, 1] + [0, 1e6, -5, 0]
        return pd.DataFrame(in_other_units[:, ::-1], columns=list("abcd"))

    X, y, new, expected = table
    gp = GPRegressor().fit(change(X[:200]), y[:200])
    assert_agree(gp.predict(change(new), True), expected, 1e-3)


def test_one_more_row_makes_little_difference(table):
    X, y, new, (mean, std) = table
    assert np.sqrt(np.mean(((GPRegressor().fit(X, y).predict(new) - mean) / std) ** 2)) < 0.25


@pytest.mark.parametrize("has_price", [False, True])
def test_dates_are_forecast_as_their_numbers_are(has_price, rng):
    days = np.arange(330.0)
    numbers = pd.DataFrame({"day": days + 19_000, "price": rng.uniform(size=330)})
    y = np.sin(2 * np.pi * days / 7) - has_price * numbers.price + rng.normal(0, 0.2, 330)
    numbers = numbers if has_price else numbers[["day"]]
    dates = numbers.assign(day=pd.to_datetime(numbers.day, unit="D"))
    first, second = (GPRegressor().fit(X[:300], y[:300]).predict(X[300:]) for X in (numbers, dates))
    assert_agree(first, second, 0.05 if has_price else 1e-6)
    assert np.std(first - y[300:]) < 0.26


@pytest.mark.parametrize("seed", range(5))
def test_no_interval_for_a_skewed_survey_reaches_below_zero(seed):
    X, g = wavy(120, seed=seed, noise=0.4)
    gp = GPRegressor().fit(X, np.exp(g) if seed % 2 else (g + 1).clip(0) ** 2)
    assert gp.predict_interval(3 * wavy(500, seed=9)[0] - 1)[0].min() >= 0


def test_the_score_is_the_crps(rng):
    y = rng.normal(0, 2, 50)
    found = _crps(y, 1.5 * np.tile(norm.ppf(_LEVELS), (50, 1)))
    assert np.allclose(found, gaussian_crps(y, np.full(50, 1.5)), rtol=0.01)


def test_the_gradient_of_the_tie_matches_finite_differences(rng):
    tied = Parameter(as_tensor(np.zeros(5)).requires_grad_(), spread=1.0, tie=0.7)
    vector, point = ParameterVector([tied], 10), rng.normal(0, 2, 5)

    def log_prior(at):
        vector.set(at)
        return vector.log_prior()

    steps = [(log_prior(point + h)[0] - log_prior(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(5)]
    assert np.allclose(log_prior(point)[1], steps, atol=1e-7)
