"""Each method against an independent statement of it."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from scalegp import GPRegressor
from scalegp.backends import FITC, RFF, SVGP, VFE
from scalegp.backends._lowrank import compiled_pass
from scalegp.kernels import RBF, Cauchy, Laplacian, Matern, RationalQuadratic
from tests import oracles
from tests.helpers import assert_agree, held, wavy
from tests.problems import always_compile_the_pass

X, y = wavy(300)
X, y = X * [3, 50] + [10, -200], 4 * y + 1
QUERIES = wavy(20, seed=1)[0] * [4, 60] + [10, -200]
KERNEL = Matern(2.5, [1.0, 30.0], 9.0)
Z = X[:15] + 0.1
KNOWN = np.linspace(0, 0.5, 300)
TREND = {"H": np.c_[np.ones(300), X], "H_test": np.c_[np.ones(20), QUERIES]}


def assert_equals(gp, expected, tolerance):
    mean, covariance = gp.predict(QUERIES, return_cov=True, latent=True)
    assert_agree(mean, expected[0], tolerance)
    assert_agree(covariance, expected[1], tolerance)
    assert_agree(gp.predict(QUERIES, True, latent=True)[1] ** 2, np.diag(expected[1]), tolerance)
    assert gp.log_evidence_ == pytest.approx(expected[2], rel=tolerance)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 3.3, np.inf])
def test_exact_equals_scikit_learn(nu):
    theirs = GaussianProcessRegressor(9 * sk.Matern([1.0, 30.0], nu=nu), alpha=0.2, optimizer=None)
    theirs.fit(X, y)
    expected = (*theirs.predict(QUERIES, return_cov=True), theirs.log_marginal_likelihood())
    assert_equals(held(Matern(nu, [1.0, 30.0], 9.0), 0.2).fit(X, y), expected, 1e-8)


def test_exact_finds_scikit_learns_optimum():
    start = sk.ConstantKernel(10) * sk.Matern([1.0, 30.0], nu=2.5) + sk.WhiteKernel(0.2)
    theirs = GaussianProcessRegressor(start).fit(X, y)
    ours = GPRegressor(Matern(), backend="exact", mean="zero").fit(X, y)
    assert ours.log_evidence_ == pytest.approx(theirs.log_marginal_likelihood(), abs=0.05)
    assert (np.diff(ours.history_) >= 0).all()


@pytest.mark.parametrize(("backend", "method"), [(FITC, "fitc"), (VFE, "vfe"), (SVGP, "vfe")])
@pytest.mark.parametrize("mean", ["zero", "linear"])
def test_inducing_points_equal_their_dense_formula(backend, method, mean):
    gp = held(KERNEL, 0.2, backend(inducing=Z), mean).fit(X, y, noise_var=KNOWN)
    trend = TREND if mean == "linear" else {}
    assert_equals(gp, oracles.sparse(method, KERNEL, Z, X, y, 0.2 + KNOWN, QUERIES, **trend), 1e-6)


@pytest.mark.parametrize("mean", ["zero", "linear"])
def test_rff_is_the_exact_gp_of_its_own_features(mean):
    gp = held(KERNEL, 0.2, RFF(n_features=40), mean).fit(X, y, noise_var=KNOWN)
    posterior = gp._model.posterior
    frequencies = (posterior.linear.basis.frequencies / posterior.prior.scaling.scale).numpy()

    def kernel(A, B=None):
        offsets = A[:, None] - (A if B is None else B)
        return 9.0 * np.cos(offsets @ frequencies.T).mean(-1)

    trend = TREND if mean == "linear" else {}
    assert_equals(gp, oracles.exact(kernel, X, y, 0.2 + KNOWN, QUERIES, **trend), 1e-7)


def test_rff_approaches_exact():
    # With little noise, or beyond the rows, the rate of D^-1/2 sets in only after 10^4 features.
    inside = X[:50] + 0.01
    exact = np.array(held(KERNEL, 20.0).fit(X, y).predict(inside, True))

    def error(size, seed):
        gp = held(KERNEL, 20.0, RFF(n_features=size), random_state=seed).fit(X, y)
        return np.abs(gp.predict(inside, True) - exact).mean()

    errors = [np.mean([error(size, seed) for seed in range(12)]) for size in (16, 128, 1024)]
    assert errors[2] < errors[1] / 2 < errors[0] / 4


def test_vfe_bound_rises_towards_the_exact_evidence():
    bounds = [
        held(KERNEL, 0.2, VFE(inducing=X[:m])).fit(X, y).log_evidence_ for m in (5, 20, 80, 300)
    ]
    exact = held(KERNEL, 0.2).fit(X, y).log_evidence_
    assert (np.diff(bounds) > 0).all()
    assert exact - 1e-3 < bounds[-1] <= exact


def test_minibatch_svgp_reaches_vfes_optimum():
    X, y = wavy(2000)
    vfe = GPRegressor(RBF(), backend=VFE(n_inducing=30)).fit(X, y)
    svgp = GPRegressor(RBF(), backend=SVGP(n_inducing=30, batch_size=256)).fit(X, y)
    assert svgp.log_evidence_ == pytest.approx(vfe.log_evidence_, abs=0.003 * len(y))
    assert_agree(svgp.predict(X, True), vfe.predict(X, True), 0.02)


@pytest.mark.parametrize("backend", [FITC, VFE, SVGP])
def test_inducing_points_are_learned(backend):
    X, y = wavy(700, d=1)
    start = np.linspace(0, 0.4, 8)[:, None]
    gp = GPRegressor(RBF(), backend=backend(inducing=start)).fit(X, y)
    stuck = held(gp.kernel_, gp.noise_, backend(inducing=start), "constant").fit(X, y)
    assert (stuck.backend_.inducing == start).all()
    assert gp.backend_.inducing.max() > 0.6
    assert gp.log_evidence_ > stuck.log_evidence_


@pytest.mark.parametrize(
    "backend", [RFF(n_features=256), FITC(n_inducing=256), SVGP(n_inducing=256)]
)
def test_float32_products_change_nothing_that_matters(backend):
    X, y = wavy(40_000, d=6, noise=0.3)
    fits = [
        held(Matern(2.5, 0.8, 1.0), 0.09, backend.set_params(precision=precision)).fit(X, y)
        for precision in ("float64", "auto")
    ]
    (mean, std), (rough_mean, rough_std) = (gp.predict(X[:500], True, latent=True) for gp in fits)
    assert 0 < np.abs((rough_mean - mean) / std).max() < 0.05
    np.testing.assert_allclose(rough_std, std, rtol=0.01)


@pytest.mark.parametrize(
    "kernel",
    [
        Matern(0.5, 0.8),
        Matern(2.5, 0.8),
        RBF(0.4),
        RationalQuadratic(0.6, alpha=2.0),
        Cauchy(0.7),
        Laplacian(2.0, columns=[0, 1, 5]),
    ],
    ids=repr,
)
def test_the_compiled_pass_equals_the_float64_one(kernel, monkeypatch):
    always_compile_the_pass(monkeypatch.setattr)
    (X, y), points = wavy(2501, d=6, noise=0.3), wavy(20, d=6, seed=1)[0]
    known, backend = np.linspace(0, 0.5, len(y)), VFE(inducing=X[:70] + 0.01)
    fine, coarse = (
        held(kernel, 0.09, backend.set_params(precision=precision), "linear").fit(
            X, y, noise_var=known
        )
        for precision in ("float64", "auto")
    )
    assert 0 < abs(fine.log_evidence_ - coarse.log_evidence_) < 0.01
    assert_agree(
        coarse.predict(points, True, latent=True), fine.predict(points, True, latent=True), 1e-4
    )


def test_float32_is_refused_where_it_would_matter(monkeypatch):
    always_compile_the_pass(monkeypatch.setattr)
    precisions, gram = {}, compiled_pass.decorrelated_gram

    def noting(stencil, X, dtype, **rest):
        precisions[dtype] = precisions.get(dtype, 0) + len(X)
        return gram(stencil, X=X, dtype=dtype, **rest)

    monkeypatch.setattr(compiled_pass, "decorrelated_gram", noting)
    X, y = wavy(40_000, noise=0.002)
    fits = [
        held(RBF(0.5, 1.0), 4e-6, VFE(n_inducing=256, precision=precision)).fit(X, y)
        for precision in ("float64", "auto")
    ]
    # Float32 may be tried on a probe, but the rows are summed in float64, by a route of its own.
    assert precisions.get(np.float32, 0) <= compiled_pass.PROBE_ROWS
    assert precisions[np.float64] >= len(X)
    assert fits[1].log_evidence_ == pytest.approx(fits[0].log_evidence_, rel=1e-8)


def test_snelson_gives_gpflows_published_optimum(data_folder):
    data = np.load(data_folder / "snelson.npz")
    gp = GPRegressor(RBF(), mean="zero").fit(data["X"][::4], data["y"][::4])
    found = [gp.noise_, gp.kernel_.variance, gp.kernel_.lengthscale[0]]
    np.testing.assert_allclose(found, [0.0743, 0.900, 0.5825], rtol=0.05)


def test_a_steep_trend_does_not_drown_the_noise_in_float32(monkeypatch):
    always_compile_the_pass(monkeypatch.setattr)
    X, y = wavy(40_000, d=6, noise=0.05)
    gp = held(Matern(2.5, 0.8, 1.0), None, SVGP(n_inducing=256), "linear")
    flat, steep = (gp.fit(X, y + slope * X[:, 1]).noise_ for slope in (0, 3000))
    assert steep == pytest.approx(flat, rel=0.002)
