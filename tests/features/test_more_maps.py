"""Outside feature maps, positive features, the arc-cosine kernel and the stochastic solvers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import kernel_ridge
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import (
    AdditiveChi2Sampler,
    PolynomialCountSketch,
    SkewedChi2Sampler,
)
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer

from scalegp import GPClassifier, GPRegressor
from scalegp.backends import Features
from scalegp.features import KernelPCA, KernelRidge, RandomFourier, SpectralClustering
from scalegp.kernels import RBF, ArcCosine, Matern
from tests.helpers import assert_agree, held, wave, wavy

X, y = wavy(200)
POINTS = wavy(40, seed=1)[0]


def skewed_chi2(A, B):
    a, b = A[:, None] + 1, B + 1
    return (2 * np.sqrt(a * b) / (a + b)).prod(2)


MAPS = [
    (PolynomialCountSketch(degree=3, coef0=1, n_components=1000), lambda A, B: (A @ B.T + 1) ** 3),
    (SkewedChi2Sampler(n_components=1000), skewed_chi2),
    (
        AdditiveChi2Sampler(sample_steps=40, sample_interval=0.1),
        lambda A, B: (2 * A[:, None] * B / (A[:, None] + B)).sum(2),
    ),
]


@pytest.mark.parametrize(("transformer", "exact"), MAPS, ids=["sketch", "skewed", "additive"])
def test_scikit_learns_maps_stand_for_their_exact_kernels(transformer, exact):
    if "random_state" in transformer.get_params():
        transformer.set_params(random_state=0)
    direct = kernel_ridge.KernelRidge(alpha=0.5, kernel="precomputed").fit(exact(X, X), y)
    expected = direct.predict(exact(POINTS, X))
    ridge = KernelRidge(alpha=0.5, features=transformer).fit(X, y)
    assert np.abs(ridge.predict(POINTS) - expected).mean() < 0.03

    gp = GPRegressor(backend=Features(transformer), noise=0.5, mean="zero", optimize=False)
    K = gp.fit(X, y).kernel_.variance * exact(np.r_[X, POINTS], np.r_[X, POINTS])
    gain = np.linalg.solve(K[:200, :200] + 0.5 * np.eye(200), K[:200, 200:]).T
    mean, std = gp.predict(POINTS, return_std=True, latent=True)
    assert np.abs(mean - gain @ y).mean() < 0.03
    np.testing.assert_allclose(std**2, np.diag(K[200:, 200:] - gain @ K[:200, 200:]), rtol=0.15)


@pytest.mark.parametrize("n_rows", [200, 6000])
def test_the_features_backend_is_bayesian_linear_regression(n_rows, tmp_path):
    inputs, targets = wavy(n_rows)
    gp = GPRegressor(backend=Features(SplineTransformer(n_knots=6)), mean="zero")
    gp.fit(inputs, targets)
    assert gp.noise_ == pytest.approx(0.01, rel=0.25)
    assert "SplineTransformer" in gp.summary()
    Phi, new = map(SplineTransformer(n_knots=6).fit(inputs).transform, (inputs, POINTS))
    covariance = np.linalg.inv(Phi.T @ Phi / gp.noise_ + np.eye(16) / gp.kernel_.variance)
    mean, joint = gp.predict(POINTS, return_cov=True, latent=True)
    assert_agree(mean, new @ covariance @ Phi.T @ targets / gp.noise_, 1e-6)
    assert_agree(joint, new @ covariance @ new.T, 1e-8)
    again = held(gp.kernel_, gp.noise_, gp.backend_).fit(inputs[:100], targets[:100])
    again.partial_fit(inputs[100:], targets[100:])
    for other in (again, pickle.loads(pickle.dumps(gp))):
        assert_agree(other.predict(POINTS), mean, 1e-6)
    assert_agree(gp.sample_paths(2000)(POINTS).mean(1), mean, 0.01)
    with pytest.raises(ValueError, match="Pickle the model"):
        gp.save(tmp_path / "model.sgp")
    with pytest.raises(ValueError, match="no gradient"):
        gp.predict_gradient(POINTS)


def test_transformers_see_names_and_serve_every_estimator():
    table = pd.DataFrame(X * [1, 1000], columns=["a", "b"])
    splines = make_column_transformer((SplineTransformer(sparse_output=True), ["a", "b"]))
    for model in (
        GPRegressor(backend=Features(splines)),
        KernelRidge(alpha=0.01, features=splines),
    ):
        assert model.fit(table, y).score(table, wave(X)) > 0.99
    assert GPClassifier(backend=Features(splines)).fit(table, y > 0).score(table, y > 0) > 0.9
    squares = PolynomialFeatures()
    variances = np.linalg.eigvalsh(np.cov(squares.fit_transform(X).T))[::-1] * 199
    assert_agree(KernelPCA(features=squares).fit(X).eigenvalues_, variances[:2], 1e-8)
    labels = SpectralClustering(n_clusters=2, features=splines).fit_predict(
        pd.concat([table, table + np.array([9, 9000])])
    )
    assert len(set(labels[:200])) == len(set(labels[200:])) == 1
    for model in (
        GPRegressor(RBF(), backend=Features(splines)),
        KernelRidge(RBF(), features=splines),
    ):
        with pytest.raises(ValueError, match="leave kernel= out"):
            model.fit(table, y)


def test_a_transformer_sees_only_the_users_columns_of_numbers():
    class OnlyInputs(PolynomialFeatures):
        def fit(self, X, y=None):
            assert y is None
            assert list(X) == ["a", "b"]
            return super().fit(X)

    table = pd.DataFrame(X, columns=["a", "b"])
    gp = GPRegressor(backend=Features(OnlyInputs(5))).fit(table.mask(table > 0.9), y)
    assert gp.kernel_.n_features == 21
    with pytest.raises(ValueError, match="Encode the categories first"):
        gp.fit(table.assign(b=["p", "q"] * 100), y)


def test_the_default_arc_cosine_kernel_can_bend_away_from_the_origin(rng):
    x = rng.uniform(0, 10, (150, 1))
    ramp = np.abs(x[:, 0] - 5)
    gp = GPRegressor(ArcCosine()).fit(x, ramp + rng.normal(0, 0.1, 150))
    assert gp.score(x, ramp) > 0.98


def test_positive_features_are_positive_and_approach_the_kernel():
    kernel = RBF([1.0, 2.0], 1.5)
    errors = []
    for size in (101, 40_001):
        values = RandomFourier(kernel, size, method="positive").fit_transform(POINTS + 100)
        assert values.shape == (40, size)
        assert (values > 0).all()
        errors.append(np.abs(values @ values.T - kernel(POINTS)).mean())
    assert errors[1] < min(0.005, errors[0] / 3)
    with pytest.raises(ValueError, match="single RBF"):
        RandomFourier(Matern(), method="positive").fit(X)


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("offset", [0, 0.7])
def test_the_arc_cosine_kernel_is_that_of_a_wide_layer(order, offset, rng):
    points = rng.normal(size=(6, 3))
    inputs = np.c_[points, np.full(6, offset**0.5)] @ rng.normal(size=(4, 400_000))
    units = (inputs > 0) * inputs**order
    expected = 2 * units @ units.T / units.shape[1]
    assert_agree(ArcCosine(order, offset)(points), expected, 0.02 * expected.max())


@pytest.mark.parametrize(
    ("solver", "settings", "tolerance"),
    [("eigenpro", {"alpha": 0.1, "tol": 1e-6}, 1e-4), ("doubly_stochastic", {"alpha": 5.0}, 0.03)],
)
def test_stochastic_solvers_reach_the_direct_solution(solver, settings, tolerance):
    inputs, targets = wavy(600)
    targets = np.c_[targets, -targets]
    direct, found = (
        KernelRidge(Matern(2.5, 0.3), solver=name, **settings).fit(inputs, targets).predict(POINTS)
        for name in ("direct", solver)
    )
    assert np.abs(found - direct).mean() < tolerance
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        KernelRidge(alpha=1e-3, solver=solver, max_iter=2).fit(X, y)
    with pytest.raises(ValueError, match="Leave features= out"):
        KernelRidge(solver=solver, features=RandomFourier()).fit(X, y)


def test_eigenpro_converges_from_a_sample_of_the_rows(monkeypatch):
    monkeypatch.setattr("scalegp.features._solvers._SAMPLE_ROWS", 300)
    inputs, targets = wavy(1500, 4)
    direct, found = (
        KernelRidge(alpha=0.1, solver=name).fit(inputs, targets).predict(inputs[:99])
        for name in ("direct", "eigenpro")
    )
    assert_agree(found, direct, 1e-3)
