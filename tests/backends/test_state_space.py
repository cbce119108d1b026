"""The Kalman filter against the dense GP, and the dense GP's new kernels against their formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from scalegp import GPClassifier, GPRegressor, load
from scalegp._model.preparation import problem_like
from scalegp.backends._exact import ExactEvidence
from scalegp.backends._state_space import passes, posterior
from scalegp.kernels import RBF, Constant, Linear, Matern, Oscillator, Periodic, RandomWalk
from scalegp.likelihoods import Gaussian
from tests import oracles
from tests.helpers import assert_agree

TIME = {"columns": [0]}
KERNELS = {
    "rough": Matern(0.5, 4.0, 1.2, **TIME),
    "smooth": Matern(2.5, 6.0, 0.7, **TIME) + Matern(1.5, 0.8, 0.2, **TIME),
    "product": Matern(1.5, 9.0, 0.8, **TIME) * Matern(2.5, 5.0, 1.0, **TIME) * Constant(1.3),
    "oscillator": Oscillator(7.0, 40.0, 0.9, 3, falloff=1.5, **TIME) + RandomWalk(1, 0.02, **TIME),
    "walk": RandomWalk(2, 1e-3, jumps=[20.0, 41.0], **TIME) + Matern(0.5, 1.0, 0.1, **TIME),
    "periodic": Periodic(7.0, 0.8, 1.0, **TIME) * Matern(1.5, 30.0, 1.0, **TIME),
    "growth": (Linear(1e-3, **TIME) + RandomWalk(1, 0.01, **TIME)) * Oscillator(7, 90, 1, **TIME),
    "covariate": Linear(0.5, columns=[1]) * Matern(1.5, 20.0, 1.0, **TIME) + Linear(0.01),
}


def series(n_rows, seed=0, low=0, high=60):
    """Uneven, unsorted and repeated times, with a covariate."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.uniform(low, high, n_rows).round(1), rng.normal(size=n_rows)])
    y = np.sin(2 * np.pi * X[:, 0] / 7) + 0.03 * X[:, 0] + 0.5 * X[:, 1]
    return X, y + rng.normal(0, 0.2, n_rows), rng.uniform(0, 0.05, n_rows)


X, y, NOISE_VAR = series(150)
QUERIES = np.vstack([series(25, 1, -15, 80)[0], X[:5], X[:2]])


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(posterior, "_SEGMENT_ROWS", 37)
    monkeypatch.setattr(posterior, "_BLOCK_ROWS", 40)


def held(kernel, backend="state_space", **settings):
    return GPRegressor(kernel, backend=backend, noise=0.04, optimize=False, time=0, **settings)


def pair(kernel, **settings):
    names = "state_space", "exact"
    return [held(kernel, name, **settings).fit(X, y, noise_var=NOISE_VAR) for name in names]


@pytest.mark.parametrize("mean", ["zero", "constant", [1]])
@pytest.mark.parametrize("name", KERNELS)
def test_equals_the_exact_gp(name, mean):
    gp, exact = pair(KERNELS[name], mean=mean)
    assert gp.log_evidence_ == pytest.approx(exact.log_evidence_, abs=1e-6)
    assert_agree([gp.trend_, gp.trend_std_], [exact.trend_, exact.trend_std_], 1e-6)
    for answer in (
        lambda model: model.predict(QUERIES, return_std=True),
        lambda model: model.predict(QUERIES, return_cov=True, latent=True)[1],
        lambda model: model.predict_terms(QUERIES),
        lambda model: model.predict_gradient(QUERIES[:25] + 0.013),
        lambda model: model.loo().residuals,
    ):
        assert_agree(answer(gp), answer(exact), 1e-6)


def test_equals_a_dense_formula():
    kernel = Matern(1.5, 5.0, 1.0)
    gp = held(kernel, mean="zero").fit(X[:, :1], y)
    mean, covariance, evidence = oracles.exact(kernel, X[:, :1], y, 0.04, QUERIES[:, :1])
    found = gp.predict(QUERIES[:, :1], return_cov=True, latent=True)
    assert_agree(found[0], mean, 1e-9)
    assert_agree(found[1], covariance, 1e-9)
    assert gp.log_evidence_ == pytest.approx(evidence, abs=1e-8)


@pytest.mark.parametrize(
    "hold_out",
    ["future", X[:, 0] // 3, X[:, 0] // 20, np.arange(150) % 9, 0.1],
    ids=["future", "short stretches", "long stretches", "interleaved", "discs"],
)
def test_held_out_rows_equal_the_exact_gps(hold_out):
    gp, exact = pair(KERNELS["oscillator"], mean=[1])
    found, expected = (one.loo(hold_out=hold_out) for one in (gp, exact))
    np.testing.assert_allclose(found.residuals, expected.residuals, atol=1e-6)
    assert found.crps == pytest.approx(expected.crps, abs=1e-7)


@pytest.mark.parametrize("name", KERNELS)
def test_gradient_equals_the_dense_one(name):
    model = held(KERNELS[name], mean=[1]).fit(X, y, noise_var=NOISE_VAR)._model
    rows = model.pseudo.kept_rows
    prior = problem_like(model.prior, rows, Gaussian(), warm_noise=0.04).bind(KERNELS[name])
    vector = prior.vector(len(y))
    value, expected = ExactEvidence(prior, rows).with_gradient(vector)
    whitened, gradient = passes.StateEvidence(prior, rows, 0).with_gradient(vector)
    assert whitened.trend.restricted == pytest.approx(value, abs=1e-6)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)


def test_learns_what_the_exact_gp_learns():
    kernel = Oscillator(harmonics=2) + RandomWalk()
    inputs, targets, _ = series(300, high=120)
    gp, exact = (
        GPRegressor(kernel, backend=name, mean=[1], time=0).fit(inputs, targets)
        for name in ("auto", "exact")
    )
    assert gp.backend_.name == "state_space"
    assert gp.kernel_.k1.period == pytest.approx(7, abs=0.02)
    assert gp.log_evidence_ > exact.log_evidence_ - 0.1
    assert_agree(gp.predict(QUERIES), exact.predict(QUERIES), 0.02)


@pytest.mark.parametrize("span", [(60, 70), (30, 65), (-9, 5)], ids=["later", "among", "earlier"])
def test_added_rows_give_the_fit_to_all(span):
    more, targets, _ = series(45, 2, *span)
    order = more[:, 0].argsort()
    gp, exact = pair(KERNELS["oscillator"])
    for part in np.split(order, [1, 2, 5]):
        for model in (gp, exact):
            model.partial_fit(more[part], targets[part])
    assert gp.log_evidence_ == pytest.approx(exact.log_evidence_, abs=1e-6)
    assert_agree(gp.predict(QUERIES, True), exact.predict(QUERIES, True), 1e-6)
    assert_agree(gp.loo().residuals, exact.loo().residuals, 1e-6)


def test_a_later_row_and_a_forecast_filter_no_earlier_rows(monkeypatch):
    gp, lengths, run = held(KERNELS["oscillator"]).fit(X, y), [], passes.Filter.__init__

    def counted(self, system, *others):
        lengths.append(len(system.noise))
        run(self, system, *others)

    monkeypatch.setattr(passes.Filter, "__init__", counted)
    gp.partial_fit([[61.0, 0.0]], [1.0]).predict([[62.0, 0.0]], return_std=True)
    assert lengths == [1]


@pytest.mark.parametrize("name", ["rough", "oscillator", "walk"])
def test_paths_have_the_posteriors_moments(name):
    gp, points = held(KERNELS[name]).fit(X, y), QUERIES[:8]
    mean, covariance = gp.predict(points, return_cov=True, latent=True)
    draws = np.hstack([gp.sample_paths(1500, seed)(points) for seed in range(4)])
    std = np.sqrt(np.diag(covariance))
    assert_agree((draws.mean(1) - mean) / std, 0, 0.06)
    assert_agree((np.cov(draws) - covariance) / np.outer(std, std), 0, 0.1)


def test_joint_moments_have_the_exact_gradients_in_batches():
    gradients = []
    for gp in pair(KERNELS["smooth"]):
        points = gp._model.scaling.encode(torch.tensor(QUERIES[:12] + 0.013)).reshape(3, 4, 2)
        mean, covariance = gp._model.posterior.joint(points.requires_grad_())
        gradients += torch.autograd.grad(mean.sum() + covariance.square().sum(), points)
    assert_agree(*gradients, 1e-6)


def test_a_prediction_does_not_depend_on_its_company():
    gp = held(KERNELS["walk"]).fit(X, y)
    singly = np.hstack([gp.predict(point[None], True) for point in QUERIES])
    assert_agree(gp.predict(QUERIES, True), singly, 1e-10)


def test_saves_with_durations_and_dates_in_its_kernel(tmp_path):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(X[:, 0], unit="D")
    cycle = Oscillator(pd.Timedelta(weeks=1), np.timedelta64(40, "D"), 0.9, 3, falloff=1.5)
    gp = held(cycle + RandomWalk(1, 0.02, jumps=[pd.Timestamp("2024-01-21")])).fit(days, y)
    in_numbers = KERNELS["oscillator"].k1 + RandomWalk(1, 0.02, jumps=[20.0])
    expected = held(in_numbers, "exact").fit(X, y).predict(X, True)
    gp.save(tmp_path / "model.sgp")
    for model in (gp, load(tmp_path / "model.sgp"), pickle.loads(pickle.dumps(gp))):
        assert_agree(model.predict(days, True), expected, 1e-6)


def test_noise_free_rows_are_interpolated_and_repeats_take_a_jitter():
    times = np.linspace(0, 10, 60)[:, None]
    gp = GPRegressor(Matern(), noise=0).fit(times, np.sin(times[:, 0]))
    assert_agree(gp.predict(times + 0.08)[:-1], np.sin(times[:-1, 0] + 0.08), 1e-3)
    with pytest.warns(UserWarning, match="jitter"):
        gp.fit(times.repeat(2, 0), np.sin(times[:, 0]).repeat(2))
    assert_agree(gp.predict(times), np.sin(times[:, 0]), 1e-4)


@pytest.mark.parametrize("likelihood", ["poisson", "student_t", "classes"])
def test_other_likelihoods_equal_the_exact_gps(likelihood):
    counts, found = np.random.default_rng(0).poisson(np.exp(y)), []
    for backend in ("auto", "exact"):
        settings = {"kernel": KERNELS["oscillator"], "backend": backend, "optimize": False}
        if likelihood == "classes":
            gp = GPClassifier(**settings).fit(X, counts > 2)
            found.append(gp.predict_proba(QUERIES))
        else:
            gp = GPRegressor(likelihood=likelihood, **settings).fit(X, counts)
            found.append(gp.predict(QUERIES, True, latent=True))
        assert gp.backend_.name == backend.replace("auto", "state_space")
    assert_agree(*found, 1e-3)


@pytest.mark.parametrize(
    "kernel", [RBF(**TIME), Matern(), Matern(**TIME) + Matern(columns=[1]), Matern(1.0, **TIME)]
)
def test_other_kernels_are_refused_and_left_to_other_backends(kernel):
    with pytest.raises(ValueError, match=r'one column, the time.*"exact"'):
        GPRegressor(kernel, backend="state_space").fit(X, y)
    assert GPRegressor(kernel).fit(X, y).backend_.name == "exact"


def test_the_oscillator_is_its_formula():
    times = np.linspace(0, 9, 12)[:, None]
    lags, weights = np.abs(times - times.T), np.array([1, 1 / 8, 1 / 27])
    waves = np.cos(2 * np.pi * lags[..., None] * [1, 2, 3] / 4) @ weights / weights.sum()
    assert_agree(Oscillator(4, 6, 2, 3, falloff=3)(times), 2 * np.exp(-lags / 6) * waves, 1e-12)


@pytest.mark.parametrize("order", [1, 2])
def test_a_walk_is_the_intrinsic_kriging_of_a_spline(order):
    """With the generalised covariances `-|t| / 2` and `|t|^3 / 12` (Matheron, 1973)."""
    times, points = X[:, :1], QUERIES[:, :1]

    def covariance(first, second):
        lags = np.abs(first - second.T)
        return 0.02 * (-lags / 2 if order == 1 else lags**3 / 12)

    drift = times ** np.arange(order)
    system = np.block(
        [[covariance(times, times) + 0.04 * np.eye(150), drift], [drift.T, np.zeros((order,) * 2)]]
    )
    sides = np.hstack([covariance(points, times), points ** np.arange(order)]).T
    weights = np.linalg.solve(system, sides)
    mean, std = held(RandomWalk(order, 0.02)).fit(times, y).predict(points, True, latent=True)
    assert_agree((mean - y @ weights[:150]) / std, 0, 1e-9 if order == 1 else 0.02)
    assert_agree(std**2 / -(weights * sides).sum(0), 1, 1e-9 if order == 1 else 0.02)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Oscillator(harmonics=0, **TIME), "harmonics must be"),
        (RandomWalk(3, **TIME), "order must be 1 or 2"),
        (RandomWalk(), "reads one column"),
        (Oscillator(pd.Timedelta(days=7), **TIME), "holds no dates"),
    ],
)
def test_bad_settings_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(kernel).fit(X, y)
