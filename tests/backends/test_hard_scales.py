"""Duplicates, offsets, extreme units and other inputs that strain the arithmetic."""

import numpy as np
import pytest
from sklearn.base import clone

from scalegp import GPRegressor
from scalegp._registry import BACKENDS
from scalegp.kernels import RBF, Matern
from tests.helpers import NAMES, WEIGHT_SPACE, assert_agree, held, small, wavy

# FITC and VFE place their points as SVGP does, and pass over the rows as RFF does.
each_family = pytest.mark.parametrize("name", ["exact", "rff", "svgp", "vecchia"])


def model(name, **settings):
    """The search reads the rows alike for every backend, so all but one are given a kernel."""
    return GPRegressor(None if name == "exact" else Matern(), backend=small(name), **settings)


def test_rows_at_one_place_are_averaged(name):
    gp = held(RBF(1.0, 1.0), 0.04, name).fit(np.full((4, 1), 0.5), [1, 2, 3, 4])
    mean, std = gp.predict([[0.5]], return_std=True, latent=True)
    assert_agree([mean[0], std[0] ** 2], [10 / 4.04, 0.04 / 4.04], 1e-6)


def test_contradicting_rows_without_noise_are_reported(name):
    message = "cannot interpolate" if name in WEIGHT_SPACE else "jitter.*duplicate.*noise"
    with pytest.warns(UserWarning, match=message):
        gp = held(RBF(1.0, 1.0), 0, name).fit(np.full((4, 1), 0.5), [1, 2, 3, 4])
    assert gp.predict([[0.5]]) == pytest.approx(2.5, abs=1e-3)
    assert gp.jitter_ + gp.noise_ > 0


@pytest.mark.parametrize("backend", [n for n in NAMES if n not in WEIGHT_SPACE])
def test_no_noise_interpolates(backend):
    X, y = wavy(60)
    mean, std = GPRegressor(noise=0, backend=backend).fit(X, y).predict(X, return_std=True)
    assert_agree([mean, std], [y, np.zeros(60)], 1e-5)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_equal_and_nearly_equal_rows(name, nu, rng):
    A = rng.uniform(-30, 30, (20, 3))
    X = np.vstack([A, A, A + 1e-8])
    y = np.sin(X[:, 0] / 10) + 0.05 * rng.standard_normal(60)
    gp = GPRegressor(Matern(nu), backend=small(name)).fit(X, y)
    assert np.isfinite([*gp.history_, *gp.predict(X, True)[1]]).all()
    assert gp.score(X, y) > 0.97


@pytest.mark.filterwarnings("ignore:.*cannot interpolate", "ignore:A jitter")
def test_a_nearly_singular_kernel_gives_valid_variances(name):
    x, points = np.linspace(0, 1, 200)[:, None], np.linspace(0, 1, 399)[:, None]
    gp = held(RBF(0.5, 1.0), 1e-10, name).fit(x, np.sin(6 * x[:, 0]))
    variance = gp.predict(points, return_std=True, latent=True)[1] ** 2
    covariance = gp.predict(points, return_cov=True, latent=True)[1]
    assert ((variance >= 0) & (variance <= 1)).all()
    assert np.linalg.eigvalsh(covariance).min() > -1e-8
    assert np.isfinite(gp.sample_y(points, latent=True)).all()
    if name == "exact":
        assert variance[::2].max() <= 1e-10 + gp.jitter_ + 1e-13


@pytest.mark.parametrize("n", [20, 1])
def test_a_constant_target(name, n, rng):
    gp = GPRegressor(backend=small(name)).fit(rng.uniform(size=(n, 2)), np.full(n, 7.0))
    mean, std = gp.predict(rng.uniform(-5, 5, size=(50, 2)), return_std=True)
    assert_agree(mean, 7, 1e-6)
    assert (np.isfinite(std) & (std >= 0)).all()


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_constant_and_repeated_columns(name, mean):
    X, y = wavy(200)
    X = np.c_[X, np.full(200, 3.3), X[:, 0]]
    gp = model(name, mean=mean).fit(X[:100], y[:100])
    assert gp.score(X[100:], y[100:]) > 0.96


@each_family
def test_millisecond_timestamps(name, rng):
    t = (1_700_000_000_000 + 1000 * np.arange(200))[:, None]
    y = np.sin(np.arange(200) / 10) + 0.05 * rng.standard_normal(200)
    fits = [model(name).fit(x, y).predict(x, True) for x in (t, t - t[0])]
    assert_agree(*fits, 1e-4 * y.std())
    assert RBF(1000, 1)(t)[0, 1] == pytest.approx(np.exp(-0.5), abs=1e-9)


def test_float32_with_an_offset(name):
    x = (1000 + np.arange(1024) / 1024).astype(np.float32)[:, None]
    y = np.sin(6 * (x[:, 0] - 1000))
    gp = held(RBF(0.2, 1.0), 0.01, small(name))
    fits = [gp.fit(x.astype(t), y.astype(t)).predict(x.astype(t), True) for t in ("f4", "f8")]
    assert_agree(*fits, 1e-9)


@each_family
def test_map_coordinates_in_any_units(name, rng):
    D = rng.uniform(0, 20000, (400, 2))
    y = np.sin(D[:, 0] / 3000) + np.cos(D[:, 1] / 3000) + 0.05 * rng.standard_normal(400)
    fits = []
    for units in ([1, 1], [1e3, 1e-7]):
        X = (D + np.array([5e5, 4.1e6])) * units
        gp = model(name).fit(X[:300], y[:300])
        assert gp.score(X[300:], y[300:]) > 0.95
        fits.append(gp.predict(X[300:], True))
    assert_agree(*fits, 1e-3 * y.std())


@pytest.mark.parametrize(
    "gp",
    # By default every row is an inducing point, and their covariance is all but singular.
    [*map(model, NAMES), *(GPRegressor(Matern(), backend=name) for name in ("fitc", "vfe"))],
    ids=[*NAMES, "default fitc", "default vfe"],
)
def test_targets_in_any_units(gp, rng):
    x = rng.uniform(size=(300, 1))
    y = np.sin(6 * x[:, 0]) + 0.1 * rng.standard_normal(300)
    base = clone(gp).fit(x[:100], y[:100])
    expected, report = base.predict(x, True), base.evaluate(x[100:], y[100:])
    for a, b in [(1, 273.15), (1e-9, 0), (1e9, 0)]:
        gp.fit(x[:100], a * y[:100] + b)
        mean, std = gp.predict(x, True)
        assert_agree([(mean - b) / a, std / a], expected, 1e-3 * y.std())
        scaled = gp.evaluate(x[100:], a * y[100:] + b)
        assert scaled.nll == pytest.approx(report.nll + np.log(a), abs=1e-2)
        assert scaled.coverage == report.coverage
        assert gp.log_evidence_ == pytest.approx(base.log_evidence_ - 100 * np.log(a), abs=0.1)


@each_family
def test_two_useful_columns_among_a_hundred(name, rng):
    X = rng.uniform(size=(450, 100))
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.05 * rng.standard_normal(450)
    gp = model(name).fit(X[:250], y[:250])
    assert gp.score(X[250:], y[250:]) > 0.8
    assert set(np.argsort(gp.kernel_.lengthscale)[:2]) == {0, 1}


def test_outliers_pull_unless_their_noise_is_known(name, rng):
    x = np.linspace(0, 10, 200)[:, None]
    truth, outliers = np.sin(x[:, 0]), rng.choice(200, 10, replace=False)
    y, known = truth + 0.1 * rng.standard_normal(200), np.full(200, 0.01)
    y[outliers] += 20
    known[outliers] = 1e6
    gp = model(name)
    assert np.sqrt(np.mean((gp.fit(x, y, noise_var=known).predict(x) - truth) ** 2)) < 0.1
    pulled = held(gp.kernel_, 0.01, small(name), "constant").fit(x, y)
    assert np.mean(pulled.predict(x) - truth) == pytest.approx(1, abs=0.2)


def test_one_row_in_closed_form(name):
    gp = held(RBF(1.0, 1.0), 0.25, name).fit([[0]], [1])
    for latent, noise in ((True, 0), (False, 0.25)):
        mean, covariance = gp.predict([[0], [0]], return_cov=True, latent=latent)
        assert_agree(mean, 0.8, 1e-6)
        assert_agree(covariance, 0.2 + noise * np.eye(2), 1e-6)


def test_known_noise_in_closed_form(name):
    gp = held(RBF(1.0, 100.0), 0, name).fit([[0], [0]], [10, 30], noise_var=[1, 4])
    mean, std = gp.predict([[0], [0]], return_std=True, noise_var=0)
    assert_agree([mean, std**2], [[17.5 / 1.26] * 2, [1 / 1.26] * 2], 1e-6)
    assert_agree(gp.predict([[0], [0]], True, noise_var=[1, 4])[1] ** 2, std**2 + [1, 4], 1e-9)


def test_known_noise_stays_with_its_rows(name, rng):
    n = 5200 if name in ("svgp", "vecchia") else 1200
    x, known = rng.uniform(size=(n, 1)), rng.choice([0.01, 100], n)
    truth = np.sin(6 * x[:, 0])
    y = truth + np.sqrt(known) * rng.standard_normal(n)
    gp = GPRegressor(Matern(), backend=small(name)).fit(x, y, noise_var=known)
    assert np.sqrt(np.mean((gp.predict(x) - truth) ** 2)) < 0.04
    assert gp.noise_ < 0.003


@pytest.mark.parametrize("backend", ["fitc", "vfe", "svgp"])
def test_more_inducing_points_than_rows(backend):
    x = np.linspace(0, 1, 30)[:, None]
    y, kernel, points = np.sin(6 * x[:, 0]), Matern(1.5, 0.2, 1.0), x * 1.1
    exact = held(kernel, 0.01).fit(x, y)
    gp = held(kernel, 0.01, BACKENDS[backend](n_inducing=500)).fit(x, y)
    assert gp.backend_.n_inducing == 30
    assert_agree(gp.predict(points, True), exact.predict(points, True), 1e-6)
    assert gp.log_evidence_ <= exact.log_evidence_ + 1e-6


def test_updates_outside_the_first_rows(name, rng):
    x = np.r_[rng.uniform(100, 200, 50), rng.uniform(200, 300, 20)][:, None]
    y = 50 + 10 * np.sin(x[:, 0] / 10) + rng.standard_normal(70)
    points = np.linspace(100, 300, 50)[:, None]
    gp = model(name, mean=50).fit(x[:50], y[:50])
    before = gp.predict(points, True, latent=True)[1]
    for row in range(50, 70):
        gp.partial_fit(x[[row]], y[[row]])
    whole = held(gp.kernel_, gp.noise_, gp.backend_, 50).fit(x, y)
    assert_agree(gp.predict(points, True), whole.predict(points, True), 1e-6 * y.std())
    assert (gp.predict(points, True, latent=True)[1] <= before + 1e-9).all()
