"""Kernels and likelihoods from outside the package."""

import inspect
import runpy
from typing import ClassVar

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from scalegp import GPRegressor, extend, kernels, likelihoods, load
from scalegp._registry import LIKELIHOODS, SAVED_CLASSES
from scalegp.backends import SVGP
from scalegp.testing import check_kernel, check_likelihood
from tests.extending.acme.acme_gp import Fractional, Laplace, Stable
from tests.helpers import assert_agree, held, small, wave, wavy

X, y = wavy(120)
POINTS = wavy(50, seed=1)[0]


class Normal(extend.Likelihood):
    numbers: ClassVar = {"std": (1.0, 1e-6, 1e9)}

    def log_density(self, y, f, std):
        return -(((y - f) / std) ** 2) / 2 - np.log(std * np.sqrt(2 * np.pi))


class Counts(extend.Likelihood):
    support = "counts"

    def log_density(self, y, f):
        return y * f - np.exp(f) - special.gammaln(y + 1)


class Amounts(extend.Likelihood):
    support = "positive"

    def log_density(self, y, f):
        return 3 * np.log(3 * y) - 3 * f - 3 * y * np.exp(-f) - np.log(2 * y)


class Shares(extend.Likelihood):
    support = "unit"
    numbers: ClassVar = {"precision": (20.0, 1.0, 1e4)}

    def log_density(self, y, f, precision):
        a, b = precision * special.expit(f), precision * special.expit(-f)
        return (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - special.betaln(a, b)


class Coin(extend.Likelihood):
    support = "counts"

    def log_density(self, y, f):
        return np.where(y > 1, -np.inf, special.log_expit((2 * y - 1) * f))


@pytest.mark.parametrize(
    "kernel",
    [
        Stable(),
        Fractional(),
        Stable(columns=0) * kernels.RBF() + Fractional(),
        *(kernels.ArcCosine(order, depth=2, tangent=order > 0) for order in range(3)),
        *(kernels.ArcCosine(order, offset) for order in range(3) for offset in (0, None)),
        *(
            getattr(kernels, name)()
            for name in sorted(set(kernels.__all__) - {"Kernel", "Sum", "Product"})
            if name not in ("Categorical", "Clusters", "Deep", "GPyTorch", "Precomputed")
            # These need their column named; and a walk has no covariance apart from its start.
            and name not in ("Oscillator", "RandomWalk")
        ),
        kernels.Oscillator(columns=0),
    ],
    ids=repr,
)
def test_kernels_pass_the_public_checks(kernel):
    check_kernel(kernel)


def test_the_kernel_of_labels_passes_them_on_labels(rng):
    check_kernel(kernels.Categorical(), rng.integers(5, size=(40, 2)))


@pytest.mark.parametrize("kind", [*LIKELIHOODS.values(), Laplace, Counts, Amounts, Shares, Coin])
def test_likelihoods_pass_the_public_checks(kind):
    check_likelihood(kind())


def test_the_checks_name_faults():
    class Box(extend.StationaryKernel):
        def correlation(self, r):
            return (r < 1).to(r)

    class Detached(Stable):
        def correlation(self, r, power):
            return torch.exp(-(r ** power.detach()))

    class Unscaled(extend.Likelihood):
        def log_density(self, y, f):
            return -((y - f) ** 2) / 2

    with pytest.raises(AssertionError, match="Box is not positive semi-definite"):
        check_kernel(Box())
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_kernel(Detached())
    with pytest.raises(AssertionError, match="does not integrate to 1"):
        check_likelihood(Unscaled())


@pytest.mark.parametrize("name", ["exact", "vecchia", "vfe", "fitc", "svgp"])
def test_an_outside_kernel_equals_our_own_and_learns_its_numbers(name):
    backend = small(name).set_params(**{} if name in ("exact", "vecchia") else {"inducing": X[:25]})
    ours, theirs = kernels.Matern(0.5, [0.5, 2], 1.5), Stable([0.5, 2], 1.5, power=1.0)
    answers = [held(k, 0.01, backend).fit(X, y).predict(POINTS, True) for k in (ours, theirs)]
    assert_agree(*answers, 1e-7)
    gp = GPRegressor(Stable(), backend=small(name)).fit(X, y)
    assert 1.8 < gp.kernel_.power <= 2
    assert np.abs(gp.predict(POINTS) - wave(POINTS)).mean() < 0.07
    assert "power=" in gp.summary()


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
def test_a_kernel_that_is_not_stationary_recovers_its_number(backend, rng):
    times = np.linspace(1, 1000, 300)[:, None]
    truth = GPRegressor(Fractional(hurst=0.75)).sample_prior(times)[:, 0]
    gp = GPRegressor(Fractional(), backend=backend, noise=0.01, mean="zero").fit(times, truth)
    assert gp.kernel_.hurst == pytest.approx(0.75, abs=0.08)
    assert GPRegressor(Fractional(hurst=0.3, fixed="hurst")).fit(X, y).kernel_.hurst == 0.3


def test_a_subclass_never_runs_on_its_parents_formula():
    class Rougher(kernels.Matern):
        def correlation(self, r):
            return torch.exp(-r)

    class Doubled(kernels.RBF):
        def __call__(self, A, B=None):
            return 2 * super().__call__(A, B)

    class Gaussian(Stable):
        def correlation(self, r, power):
            return torch.exp(-(r**2) / 2)

    for kernel in (Rougher(), Doubled()):
        with pytest.raises(TypeError, match=r"never calls.*scalegp\.extend"):
            GPRegressor(kernel, backend="vecchia").fit(X, y)
    ours, theirs = (held(k, 0.01, "vecchia").fit(X, y) for k in (kernels.RBF(1, 1), Gaussian(1, 1)))
    assert_agree(theirs.predict(POINTS, True), ours.predict(POINTS, True), 1e-7)


@pytest.mark.parametrize(
    ("theirs", "ours", "values"),
    [
        (Normal(std=0.3), likelihoods.Gaussian(), [-1, 0.7, 5]),
        (Counts(), likelihoods.Poisson(), [0, 2, 140]),
        (Amounts(), likelihoods.Gamma(3.0), [0.1, 2, 140]),
    ],
    ids=repr,
)
def test_predictions_from_a_density_alone_are_those_of_our_own_class(theirs, ours, values):
    moments = np.array([-1, 0.5, 5]), np.array([1.0, 0.2, 0.01])
    found, expected = (
        given._predictive(*moments, 0.09 * given._has_noise, 1.0) for given in (theirs, ours)
    )
    values = np.array(values, float)
    np.testing.assert_allclose([found.mean, found.std], [expected.mean, expected.std], rtol=5e-3)
    assert_agree(found.cdf(values), expected.cdf(values), 3e-3)
    assert_agree(found.log_density(values), expected.log_density(values), 1e-3)
    np.testing.assert_allclose(found.crps(values), expected.crps(values), rtol=0.02)
    np.testing.assert_allclose(found.interval(0.9), expected.interval(0.9), rtol=0.01, atol=0.01)


def test_a_density_with_a_kink_is_integrated():
    given = Laplace(scale=0.05)._predictive(np.zeros(3), np.array([1e-6, 0.01, 4.0]), 0.0, 1.0)
    for std, found in zip(
        given.latent_variance**0.5, given.log_density(np.full(3, 0.1)), strict=True
    ):
        expected, _ = integrate.quad(
            lambda f, std=std: stats.laplace.pdf(0.1, f, 0.05) * stats.norm.pdf(f, 0, std),
            -8 * std,
            8 * std,
            points=[0, min(0.1, std)],
        )
        assert found == pytest.approx(np.log(expected), abs=5e-3)


@pytest.mark.parametrize("backend", ["exact", "vecchia", SVGP(n_inducing=25)], ids=str)
def test_a_normal_density_in_raw_units_gives_the_gaussian_fit(backend):
    raw = 3e6 + 1e5 * y
    ours = GPRegressor(kernels.RBF()).fit(X, raw)
    theirs = GPRegressor(kernels.RBF(), likelihood=Normal(), backend=backend).fit(X, raw)
    assert theirs.likelihood_.std == pytest.approx(ours.noise_**0.5, rel=0.1)
    assert_agree(theirs.predict(POINTS, True), ours.predict(POINTS, True), 4e3)
    assert theirs.loo().coverage == pytest.approx(0.95, abs=0.04)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"start, low, high"):
        type("Bad", (extend.Kernel,), {"numbers": {"rate": 1.0}})
    with pytest.raises(TypeError, match="no argument 'pwer'"):
        Stable(pwer=1)
    with pytest.raises(ValueError, match="name with a dot"):
        extend.register("Matern")
    with pytest.raises(ValueError, match="already stands for"):
        extend.register("acme.Stable")(Fractional)
    with pytest.raises(ValueError, match='support="counts", but y holds'):
        GPRegressor(likelihood=Counts()).fit(X, y)
    with pytest.raises(ValueError, match=r"extend\.register"):
        held(kernels.RBF(1, 1), None, likelihood=Normal(std=1)).fit(X, y).save(tmp_path / "m.sgp")


@pytest.mark.filterwarnings("ignore:__array_wrap__")  # NumPy's complaint about torch
def test_numpy_in_a_formula_and_a_negative_variance_are_named():
    class InNumPy(extend.StationaryKernel):
        def correlation(self, r):
            return np.exp(-r)

    class Brownian(extend.Kernel):
        def covariance(self, x, z):
            return torch.minimum(x, z).prod(-1)

    with pytest.raises(TypeError, match="calls NumPy"):
        GPRegressor(InNumPy()).fit(X, y)
    with pytest.raises(ValueError, match="negative or NaN variance"):
        GPRegressor(Brownian()).fit(X - 0.5, y)
    gp = GPRegressor(Brownian()).fit(X, y)
    with pytest.raises(ValueError, match="negative or NaN variance"):
        gp.predict([[-1.0, 1.0]], return_std=True)


def test_the_classes_of_another_package_load_once_it_is_imported(tmp_path, monkeypatch):
    gp = GPRegressor(Stable() + Fractional(), likelihood=Laplace()).fit(X[:60], y[:60])
    gp.save(tmp_path / "model.sgp")
    for name in ("acme.Stable", "acme.Fractional", "acme.Laplace"):
        monkeypatch.delitem(SAVED_CLASSES, name)
    with pytest.raises(ValueError, match=r"acme\.\w+, which is not registered"):
        load(tmp_path / "model.sgp")
    anew = runpy.run_path(inspect.getfile(Stable))
    loaded = load(tmp_path / "model.sgp")
    assert type(loaded.likelihood_) is anew["Laplace"]
    assert_agree(loaded.predict(POINTS[:3], True), gp.predict(POINTS[:3], True), 1e-9)
