"""SVGP's own solver, with every likelihood, exposure and censoring, from arrays and streams."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy import special, stats

from scalegp import GPClassifier, GPRegressor, load
from scalegp._numerics.parameters import Positive, as_tensor
from scalegp._search import routes
from scalegp._table.rows import ArrayRows, Batch
from scalegp._table.scaling import Scaling, TargetTransform
from scalegp.backends import SVGP
from scalegp.backends._lowrank.minibatch import NaturalGradient
from scalegp.backends._lowrank.variational import SiteBound, VariationalModel
from scalegp.kernels import RBF, Matern
from scalegp.likelihoods import (
    Binomial,
    Gamma,
    Gaussian,
    NegativeBinomial,
    Poisson,
    StudentT,
    Tweedie,
)
from scalegp.sources import Parquet
from tests.backends.test_gradients import assert_gradient
from tests.extending.acme.acme_gp import Laplace
from tests.helpers import assert_agree, held, wavy
from tests.likelihoods.test_distributions import WEIGHTS, Z, density, given_f
from tests.oracles import central_differences
from tests.problems import posed

NOISE = 0.25
FEW = SVGP(n_inducing=16, batch_size=512)
EVERY = [
    Gaussian(),
    StudentT(4.0),
    Poisson(),
    NegativeBinomial(1.5),
    Binomial(),
    Gamma(8.0),
    Tweedie(1.3, 2.0),
]


def scipys(likelihood, f, exposure):
    if likelihood._takes_exposure:
        return given_f(likelihood, f, exposure)
    is_normal = likelihood.name == "gaussian"
    return stats.norm(f, NOISE**0.5) if is_normal else stats.t(likelihood.df, f, NOISE**0.5)


def drawn(likelihood, f, exposure, rng):
    if isinstance(likelihood, Laplace):
        return rng.laplace(f, likelihood.scale)
    truth = scipys(likelihood, f, exposure)
    if likelihood.name != "tweedie":
        return truth.rvs(random_state=rng).astype(float)
    p, d = likelihood.power, likelihood.dispersion
    scale = d * (p - 1) * (exposure * np.exp(f)) ** (p - 1)
    return rng.gamma(rng.poisson(truth.rate) * (2 - p) / (p - 1), scale)


def field(n_rows, rng):
    X = rng.uniform(0, 6, (n_rows, 1))
    return X, np.sin(X[:, 0])


def held_noise(value):
    return Positive(value, lambda: 1.0, role="noise", free=False)


@pytest.mark.parametrize("mark", [0, -1, 1])
@pytest.mark.parametrize("likelihood", EVERY, ids=repr)
def test_the_expectation_and_its_derivatives_equal_direct_integration(likelihood, mark):
    y, exposure, mean, variance, step = 2.0, 4.0, -0.2, 0.09, 1e-3

    def expected(mean):
        given = scipys(likelihood, mean + variance**0.5 * Z[700:-700:4], exposure)
        below = given.cdf(y - getattr(likelihood, "_is_count", 0))
        chances = {0: density(given, y), -1: given.cdf(y), 1: 1 - below}[mark]
        return 4 * WEIGHTS[700:-700:4] @ np.log(chances)

    before, value, after = map(expected, (mean - step, mean, mean + step))
    slope, curvature = (after - before) / (2 * step), (2 * value - before - after) / step**2

    target = TargetTransform(0.7, 2.0)
    y, exposures, marks = as_tensor([[y], [exposure], [mark]])
    latent = as_tensor([[target.forward(mean)]]), as_tensor([[variance / 4]])
    found = VariationalModel(likelihood, target).expectation(
        Batch(y[:, None], y, 0 * y, censored=marks, exposure=exposures),
        *latent,
        held_noise(NOISE / 4),
    )
    in_internal_units = [value + np.log(2), 2 * slope, 4 * curvature]
    np.testing.assert_allclose([part.item() for part in found], in_internal_units, rtol=2e-4)


def bound_and_vector(gp, X, y, **extras):
    """The bound and its gradient, at fixed weights, as the parameters stand."""
    problem = posed(gp, X, y)
    problem = routes.for_minibatches(problem, ArrayRows(X, y, **extras))
    rows, dtype = problem.data, torch.float64
    learnable = SVGP(n_inducing=6)._learnable(problem, problem.bind(Matern(), least_noise=0.3))
    vector = learnable.vector(problem)
    vector.set(vector.get())

    def bound():
        return SiteBound(problem.observations, learnable.at(dtype), rows, dtype)

    weights = NaturalGradient(bound().first_gram().detach(), 6, dtype)

    def objective():
        moments, current = (weights.mean, weights.covariance), bound()
        return float(current.total(*moments)), current.gradient(*moments, vector)

    return objective, vector


@pytest.mark.parametrize("likelihood", EVERY, ids=repr)
def test_gradient_of_the_bound(likelihood, rng):
    X, f = wavy(60, noise=0)
    y = drawn(likelihood, f, 1, rng)
    sizes = rng.integers(1, 4, 60)
    extras = {"exposure": 1.0 * sizes} if likelihood._takes_exposure else {"noise_var": sizes / 100}
    gp = GPRegressor(likelihood=likelihood, mean="linear")
    # Tweedie's tail is a truncated series, whose terms change with f.
    marks = None if likelihood.name == "tweedie" else np.resize([0.0, 0, 0, 1, -1], 60)
    assert_gradient(*bound_and_vector(gp, X, y, censored=marks, **extras))


def test_gradient_of_the_probit_bound():
    X, y = wavy(60)
    assert_gradient(*bound_and_vector(GPClassifier(mean="linear"), X, 1.0 * (y > 0)))


def test_gradient_of_the_softmax_bound(monkeypatch):
    """Its curvature is that of the true expectation, which many draws approach."""
    monkeypatch.setattr("scalegp.likelihoods._classes._TRAINING_PAIRS", 4096)
    X, y = wavy(60)
    objective, vector = bound_and_vector(GPClassifier(), X, np.digitize(y, [0, 1]))

    def value(point):
        vector.set(point)
        return objective()[0]

    start, gradient = vector.get(), objective()[1]
    expected = central_differences(value, start)
    assert_agree(gradient, expected, 2e-3 * np.abs(expected).max())


def assert_recovers(gp, truth, X, f):
    for name in truth._parameters:
        assert getattr(gp.likelihood_, name) == pytest.approx(getattr(truth, name), rel=0.2)
    if truth._has_noise:
        assert gp.noise_ == pytest.approx(NOISE, rel=0.15)
    mean, std = gp.predict(X, True, latent=True)
    assert (np.abs(mean - f) < 4 * std).all()
    assert std.mean() < 0.06


@pytest.mark.parametrize("truth", [*EVERY, Laplace(scale=0.1)], ids=repr)
def test_it_learns_from_minibatches_and_its_file_holds_no_rows(truth, rng, tmp_path):
    X, f = field(4000, rng)
    exposure = rng.integers(3, 9, len(X))
    y = drawn(truth, f, exposure, rng)
    more = {"exposure": exposure} if truth._takes_exposure else {}
    if not isinstance(truth, Laplace):
        low, high = np.quantile(y, [0.15, 0.9], method="lower")
        y, more["censored"] = y.clip(low, high), 1 * (y >= high) - 1 * (y <= low)
    gp = GPRegressor(RBF(), likelihood=type(truth)(), backend=FEW).fit(X, y, **more)
    assert_recovers(gp, truth, X, f)

    gp.save(tmp_path / "model.sgp")
    assert max(array.size for array in load_file(tmp_path / "model.sgp").values()) < len(X) / 4
    assert_agree(load(tmp_path / "model.sgp").predict(X[:9], True), gp.predict(X[:9], True), 1e-9)
    rows, extras = (X[:100], y[:100]), {name: values[:100] for name, values in more.items()}
    assert gp.loo(*rows, **extras).nll == pytest.approx(gp.evaluate(*rows, **extras).nll, abs=0.02)


@pytest.fixture
def on_disk(monkeypatch, tmp_path):
    """Writes a table for which there is no room in memory."""
    monkeypatch.setattr(routes, "has_room", lambda problem: False)
    monkeypatch.setattr("scalegp._table.parquet._RESERVOIR_NUMBERS", 1)

    def write(X, y, **extras):
        pd.DataFrame({"x": X[:, 0], "y": y} | extras).to_parquet(tmp_path / "rows.parquet")
        return Parquet(tmp_path / "rows.parquet", "y", **{name: name for name in extras})

    return write


def test_amounts_stream_from_parquet(on_disk, rng):
    X, f = field(12_000, rng)
    gp = GPRegressor(RBF(), likelihood="gamma", backend=FEW)
    gp.fit(on_disk(X, drawn(Gamma(40.0), f, 1, rng)))
    assert_recovers(gp, Gamma(40.0), pd.DataFrame({"x": X[:, 0]}), f)


def test_exposure_and_censoring_stream_from_parquet(on_disk, rng):
    X, f = field(12_000, rng)
    exposure = rng.uniform(1, 20, len(X))
    counts = drawn(Poisson(), f, exposure, rng)
    source = on_disk(X, counts.clip(max=25), exposure=exposure, censored=1 * (counts >= 25))
    gp = GPRegressor(RBF(), likelihood="poisson", backend=FEW).fit(source)
    assert_recovers(gp, Poisson(), pd.DataFrame({"x": X[:, 0]}), f)


def test_the_zeros_under_a_power_stream_as_censored_rows(on_disk, rng):
    X, f = field(12_000, rng)
    rain = drawn(Gaussian(), f, 1, rng).clip(0) ** 2
    gp = GPRegressor(RBF(), transform="sqrt", backend=FEW).fit(on_disk(X, rain))
    assert_recovers(gp, Gaussian(), pd.DataFrame({"x": X[:, 0]}), f)


def test_without_room_auto_takes_minibatches(on_disk, rng):
    X, f = field(60, rng)
    gp = GPRegressor(RBF(1.5, 1.0), likelihood=Tweedie(1.3, 2.0), optimize=False)
    assert gp.fit(on_disk(X, drawn(gp.likelihood, f, 1, rng))).backend_.name == "svgp"
    assert gp._model.posterior.trace is not None  # of natural-gradient passes


def test_counts_stream_from_dask_with_their_exposure(rng):
    X, f = field(4000, rng)
    truth, exposure = NegativeBinomial(6.0), rng.uniform(1, 20, len(X))
    y = drawn(truth, f, exposure, rng)
    gp = GPRegressor(RBF(), likelihood=truth.name, backend=FEW)
    gp.fit(da.from_array(X, 1500), da.from_array(y, 1500), exposure=da.from_array(exposure, 1500))
    assert_recovers(gp, truth, X, f)


@pytest.mark.parametrize("batch_size", [None, 256], ids=["propagation", "minibatches"])
@pytest.mark.parametrize("truth", [Gamma(8.0), Tweedie(1.2, 1.0)], ids=repr)
def test_amounts_in_any_unit_give_the_same_fit(truth, batch_size, rng):
    X, f = field(300, rng)
    y = drawn(truth, f, 1, rng)
    backend = SVGP(n_inducing=16, batch_size=batch_size)
    gp = GPRegressor(RBF(), likelihood=truth.name, backend=backend)
    plain = gp.fit(X, y).predict(X[:50], True)
    assert ("Expectation propagation" in gp.summary()) == (batch_size is None)
    for unit in (1e-18, 1e6):
        np.testing.assert_allclose(
            np.divide(gp.fit(X, unit * y).predict(X[:50], True), unit), plain, rtol=0.02
        )


def test_an_exact_fit_to_the_sites_is_the_variational_posterior(rng):
    X, f = field(40, rng)
    kernel, y = Matern(1.5, 1.0, 1.0), rng.negative_binomial(2, special.expit(-f)).astype(float)
    gp = held(kernel, None, SVGP(batch_size=32), likelihood=NegativeBinomial(2.0)).fit(X, y)
    model, rows = gp._model, ArrayRows(X, y).load()
    mean, variance = model.pseudo.latent_marginals(model.scaling.encode(rows.X))
    observations = VariationalModel(model.likelihood, model.target)
    expected = observations.expectation(rows, mean, variance, model.posterior.prior.noise)
    values, precisions = (part[:, 0].numpy() for part in expected.sites(mean))
    exact = held(kernel, 0.0).fit(X, values, noise_var=1 / precisions)
    assert_agree(exact.predict(X, True, latent=True), gp.predict(X, True, latent=True), 2e-3)


@pytest.mark.parametrize(("trials", "propagates"), [(20, False), (20_000, True)])
def test_very_many_trials_keep_expectation_propagation(trials, propagates, rng):
    X, f = field(60, rng)
    gp = held(RBF(1.5, 1.0), None, SVGP(n_inducing=16, batch_size=32), likelihood="binomial")
    gp.fit(X, drawn(Binomial(), f, trials, rng), exposure=trials)
    assert ("Expectation propagation" in gp.summary()) == propagates


def test_marks_stay_with_their_rows():
    y, marks = np.arange(4.0), np.array([0.0, -1, 1, 0])
    rows = ArrayRows(y[:, None], y, censored=marks)
    batch = rows.mapped(Scaling.of(rows, 0.0, False, None)).load()
    part = ArrayRows.of(batch.take(np.array([2, 1])).to("cpu")).load()
    assert part.noise_share is None
    joined = part.join(ArrayRows(y[:1, None], y[:1]).load())
    assert joined.censored.tolist() == [1, -1, 0]
