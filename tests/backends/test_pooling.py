"""A fit to pooled rows answers for the rows themselves."""

import numpy as np
import pytest
from sklearn.base import clone

from benchmarks import surveys
from scalegp import GPRegressor, load
from scalegp._search.pooling import on_pools
from scalegp._table.pools import Pools
from scalegp.backends import KISS, RFF, SVGP, VFE, Vecchia
from scalegp.backends._exact import ExactEvidence
from scalegp.backends._vecchia.likelihood import Scored
from scalegp.backends._vecchia.neighbours import Neighbourhood
from scalegp.kernels import Matern, Periodic
from tests import oracles
from tests.backends.test_gradients import assert_gradient
from tests.helpers import assert_agree, held, wave, wavy
from tests.problems import posed

KERNEL = Matern(1.5, [0.3, 0.6], 1.3)
NOISE = 0.02
QUERIES = np.random.default_rng(1).uniform(size=(9, 2))
# With every site as a neighbour, it must be exact.
BACKENDS = ["exact", Vecchia(n_neighbors=40, n_predict_neighbors=40)]


def readings(seed=0):
    """120 rows at up to 25 sites, of which some are read once; and a known noise for each."""
    rng = np.random.default_rng(seed)
    X = np.random.default_rng(9).uniform(size=(25, 2))[
        (25 * rng.uniform(size=120) ** 3).astype(int)
    ]
    return X, wave(X) + 0.2 * rng.standard_normal(120), rng.uniform(0, 0.05, 120)


def dense(X, y, noise, queries):
    trend = {"H": np.ones((len(X), 1)), "H_test": np.ones((len(queries), 1))}
    return oracles.exact(KERNEL, X, y, noise, queries, **trend)


def assert_is_dense(gp, X, y, noise):
    mean, covariance, evidence = dense(X, y, noise, QUERIES)
    assert_agree(gp.predict(QUERIES, True, latent=True), [mean, covariance.diagonal() ** 0.5], 1e-7)
    assert gp.log_evidence_ == pytest.approx(evidence, abs=1e-6)


@pytest.mark.parametrize("has_known_noise", [False, True])
@pytest.mark.parametrize("backend", BACKENDS, ids=["exact", "vecchia"])
def test_predictions_evidence_and_loo_are_those_of_all_rows(backend, has_known_noise):
    X, y, known = readings()
    noise = NOISE + known * has_known_noise
    gp = held(KERNEL, NOISE, backend, "constant").fit(
        X, y, noise_var=known if has_known_noise else None
    )
    assert "120 rows are pooled" in gp.summary()
    assert_is_dense(gp, X, y, noise)

    errors, variances = [], []
    for row in range(len(y)):
        rest = np.arange(len(y)) != row
        mean, covariance, _ = dense(X[rest], y[rest], noise[rest], X[[row]])
        errors.append(y[row] - mean[0])
        variances.append(covariance[0, 0] + noise[row])
    nll = np.mean(np.square(errors) / variances + np.log(2 * np.pi * np.array(variances))) / 2
    report = gp.loo()
    assert_agree(report.residuals, errors, 1e-6)
    assert report.nll == pytest.approx(nll, abs=1e-6)


@pytest.mark.parametrize("backend", BACKENDS, ids=["exact", "vecchia"])
def test_rows_added_after_saving_join_their_pools(backend, tmp_path):
    (X, y, known), (X_new, y_new, known_new) = readings(), readings(seed=1)
    held(KERNEL, NOISE, backend, "constant").fit(X, y, noise_var=known).save(tmp_path / "model.sgp")
    gp = load(tmp_path / "model.sgp").partial_fit(X_new, y_new, noise_var=known_new)
    assert_is_dense(gp, np.r_[X, X_new], np.r_[y, y_new], NOISE + np.r_[known, known_new])


def test_repeats_that_come_later_do_not_crowd_out_the_other_sites():
    X, y, _ = readings()
    _, first = np.unique(X, axis=0, return_index=True)
    later = np.setdiff1d(np.arange(len(y)), first)
    gp = held(KERNEL, NOISE, BACKENDS[1], "constant").fit(X[first], y[first])
    assert_is_dense(gp.partial_fit(X[later], y[later]), X, y, NOISE)


@pytest.mark.parametrize("has_known_noise", [False, True])
def test_the_objective_and_its_gradient_are_those_of_all_rows(has_known_noise):
    X, y, known = readings()
    problem = posed(GPRegressor(Matern(1.5)), X, y, known if has_known_noise else None)
    pooled = on_pools(problem, Pools(problem.data, None))
    prior = pooled.bind(Matern(1.5))
    vector = prior.vector(len(y))
    exact = prior.with_hyperprior(
        vector, lambda: ExactEvidence(prior, pooled.data).with_gradient(vector)
    )
    assert_gradient(exact, vector)

    conditionals = Neighbourhood(prior.frozen().covariance, pooled.data, 0).conditionals(5, 100)
    vecchia = prior.with_hyperprior(vector, lambda: Scored(prior, conditionals, vector).at(0.0)[1:])
    assert_gradient(vecchia, vector)


def test_learning_from_pools_finds_what_learning_from_rows_does():
    X, y, _ = readings()
    pooled = GPRegressor(Matern(1.5), backend="exact").fit(X, y)
    every_row = Vecchia(n_neighbors=120, pooling="none")
    apart = GPRegressor(Matern(1.5), backend=every_row).fit(X, y)
    assert pooled.noise_ == pytest.approx(apart.noise_, rel=0.02)
    assert pooled.log_evidence_ > apart.log_evidence_ - 0.05


def test_under_heavy_noise_cells_beat_single_rows_and_are_reproduced(rng, tmp_path):
    X = rng.uniform(size=(60_000, 2))
    survey = surveys.Survey(X, wave(X) + rng.standard_normal(len(X)), X[:500], wave(X[:500]))
    gp = GPRegressor(Matern(2.5), backend="vecchia").fit(X, survey.y)
    assert "cells" in gp.summary()
    assert gp.noise_ == pytest.approx(1, rel=0.02)
    mean, std = gp.predict(survey.X_test, True, latent=True)
    assert np.mean(np.abs(mean - survey.y_test) < 2 * std) > 0.88

    same = held(gp.kernel_, gp.noise_, gp.backend_, "constant")
    assert_agree(clone(same).fit(X, survey.y).predict(survey.X_test), mean, 1e-6)
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict(survey.X_test), mean, 1e-10)
    apart = same.set_params(backend=Vecchia(pooling="none")).fit(X, survey.y)
    assert survey.rmse(mean) < 0.6 * survey.rmse(apart.predict(survey.X_test))


def test_rows_with_little_noise_are_not_put_in_cells(rng):
    X = rng.uniform(size=(20_000, 2))
    y = wave(10 * X) + 0.01 * rng.standard_normal(len(X))
    assert "pooled" not in held(Matern(2.5, 0.1), 1e-4, "vecchia").fit(X, y).summary()


def kept_by_each_site_over_time(rng):
    sites = rng.uniform(size=(4000, 2))
    X = np.c_[np.repeat(sites, 5, axis=0), np.tile(np.arange(5), 4000)]
    signal = np.repeat(wave(sites) + rng.standard_normal(4000), 5)
    return X, signal, Matern(1.5, [1e-4, 1e-4, 100], 1.0) + Matern(1.5, [0.5, 0.5, 100], 1.0)


def a_cycle_of_four_readings(rng):
    times = np.arange(40_000.0)
    signal = np.sin(times / 2000) + np.sin(np.pi * times / 2 + 2.3)
    return times[:, None], signal, Matern(1.5, 1000.0) + Periodic(4.0)


@pytest.mark.parametrize("make", [kept_by_each_site_over_time, a_cycle_of_four_readings])
def test_signal_that_passes_for_noise_along_one_input_is_not_put_in_cells(make, rng):
    X, signal, kernel = make(rng)
    y = signal + 0.5 * rng.standard_normal(len(X))
    gp = GPRegressor(kernel, backend="vecchia").fit(X, y)
    assert "cells" not in gp.summary()
    error = gp.predict(X[::20]) - signal[::20]
    assert error.std() < 0.3


def test_the_default_predicts_a_new_station_from_the_others_of_that_day(rng):
    stations = rng.uniform(size=(40, 2))
    X = np.c_[np.repeat(stations, 500, axis=0), np.tile(np.arange(500), 40)]
    signal = np.tile(rng.standard_normal(500), 40)
    y = signal + 0.5 * rng.standard_normal(len(X))
    gp = GPRegressor(backend="vecchia").fit(X[500:], y[500:])
    assert "cells" not in gp.summary()
    # The mean of the day's 39 readings has an error of 0.08, and a constant one of 1.
    assert (gp.predict(X[:500]) - signal[:500]).std() < 0.15


def test_a_field_that_is_rough_at_every_scale_is_not_put_in_cells(rng):
    X = rng.uniform(size=(20_000, 2))
    # Each halving of the scale adds as much variance as the last, and none adds much.
    signal = wave(X)
    for n_tiles in (25, 50, 100, 200):
        column, row = (X * n_tiles).astype(int).T
        signal += 0.2 * rng.standard_normal((n_tiles, n_tiles))[column, row]
    y = signal + rng.standard_normal(len(X))
    assert "cells" not in GPRegressor(Matern(0.5), backend="vecchia").fit(X, y).summary()


def copied(X, y, change):
    """Each row three times, with the y of one copy changed."""
    return X.repeat(3, 0), y.repeat(3) + change * (np.arange(3 * len(y)) == 0)


@pytest.mark.parametrize(
    "backend",
    [
        "exact",
        "state_space",
        "vecchia",
        Vecchia(pooling="none"),
        VFE(n_inducing=40),
        SVGP(n_inducing=40),
        RFF(n_features=100),
        KISS(grid_size=100),
    ],
    ids=str,
)
def test_copies_are_weights_and_no_evidence_against_noise(backend):
    X, y = wavy(40, 1, noise=0.3)
    gp = GPRegressor(Matern(1.5), backend=backend).fit(X, y)
    noise, mean = gp.noise_, gp.predict(X)
    for change in (0, 1e-3):
        assert gp.fit(*copied(X, y, change)).noise_ == pytest.approx(3 * noise, rel=0.05)
        assert_agree(gp.predict(X), mean, 0.02)
        assert gp.loo().n_rows == 120


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
def test_a_few_copies_that_differ_show_that_there_is_noise(backend):
    X, y = wavy(100, 1, noise=0)
    X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    y[:5] += 0.1
    y[100:105] -= 0.1
    scatter = 10 * 0.1**2 / 100
    assert GPRegressor(Matern(2.5), backend=backend).fit(X, y).noise_ > 0.3 * scatter


@pytest.mark.parametrize("likelihood", ["student_t", "gamma"])
def test_other_likelihoods_learn_their_spread_from_one_of_each_copy(likelihood):
    X, y = wavy(40, 1, noise=0.3)
    once, thrice = (
        GPRegressor(Matern(1.5), likelihood=likelihood).fit(inputs, targets + 5)
        for inputs, targets in ((X, y), copied(X[::-1], y[::-1], 1e-3))
    )
    spread = (lambda gp: gp.likelihood_.shape) if likelihood == "gamma" else (lambda gp: gp.noise_)
    assert spread(thrice) == pytest.approx(spread(once), rel=0.05)


def test_a_bootstrap_of_ratings_with_one_corrected_keeps_its_noise(rng):
    X, y = wavy(80, noise=0.5)
    weights = rng.poisson(1.5, 80)
    expected = GPRegressor(Matern(1.5)).fit(X, y.round(), sample_weight=weights / 10).noise_ * 10
    ratings = y.round().repeat(weights)
    ratings[weights[: weights.argmax()].sum()] += 1
    gp = GPRegressor(Matern(1.5)).fit(X.repeat(weights, 0), ratings)
    assert gp.noise_ == pytest.approx(expected, rel=0.1)


def test_repeats_that_agree_on_a_common_value_still_show_the_noise(rng):
    X = np.linspace(0, 1, 20).repeat(30)[:, None]
    rain = np.where(X[:, 0] > 0.7, rng.normal(3, 1, 600), 0)
    within = rain.reshape(20, 30).var(1, ddof=1).mean()
    gp = GPRegressor(Matern(0.5), backend="exact").fit(X, rain)
    assert gp.noise_ == pytest.approx(within, rel=0.05)
