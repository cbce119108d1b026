"""`ranks=`, `projection=` and `Linear(standardize=True)`, against dense formulas."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from scalegp import GPRegressor, load
from scalegp.backends import Vecchia
from scalegp.kernels import RBF, Anova, Linear, Matern
from tests.helpers import assert_agree, held

PROJECTION = np.array([[1.0, 0.5, 0.0], [0.0, -2.0, 0.3]])


def skewed(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.lognormal(size=(n_rows, 2)), rng.integers(3, size=n_rows)])
    return X, np.sin(np.log(X[:, 0]) * 2) + X[:, 2] / 3 + rng.normal(0, 0.1, n_rows)


def ranked(X, quantiles):
    columns = []
    for x, knots in zip(X.T, quantiles.T, strict=True):
        scores = ndtri((np.arange(len(knots)) + 0.5) / len(knots))
        values = np.unique(knots)
        means = [scores[knots == value].mean() for value in values]
        columns.append(x / 4 + 0.75 * knots.std() * np.interp(x, values, means))
    return np.column_stack(columns)


QUANTILES = np.quantile(skewed(99)[0], np.linspace(0.05, 0.95, 10), axis=0, method="lower")
KERNELS = {
    "ranks": Matern(0.5, [1.0, 2.0, 3.0], 1.0, ranks=QUANTILES),
    "projection": Matern(1.5, [2.0, 5.0], 1.0, projection=PROJECTION),
    "both": RBF([2.0, 5.0], 1.0, projection=PROJECTION, ranks=QUANTILES),
    "anova": Anova([1.0, 2.0, 3.0], 0.5, 1.0, ranks=QUANTILES),
}


def test_they_read_the_columns_as_the_formulas_say():
    X = np.r_[skewed(30, 1)[0], [[-1.0, 90.0, 0.5]]]
    T = ranked(X, QUANTILES)
    assert np.allclose(KERNELS["ranks"](X), np.exp(-cdist(T / [1, 2, 3], T / [1, 2, 3])))
    U = T @ PROJECTION.T / [2, 5]
    assert np.allclose(KERNELS["both"](X), np.exp(-cdist(U, U, "sqeuclidean") / 2))
    gaps = np.abs(T[:, None] - T) / [1, 2, 3]
    assert np.allclose(KERNELS["anova"](X), (0.5 + 0.5 * np.exp(-gaps)).prod(2))


def test_equal_quantiles_leave_a_column_straight():
    X, _ = skewed(20)
    assert np.allclose(RBF(1.0, ranks=np.zeros((5, 3)))(X), RBF(1.0)(X))


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_vecchia_with_every_neighbour_learns_what_the_exact_gp_does(kernel, tmp_path):
    X, y = skewed(60)
    exact = GPRegressor(kernel, backend="exact").fit(X, y)
    near = GPRegressor(kernel, backend=Vecchia(n_neighbors=59)).fit(X, y)
    assert near.log_evidence_ == pytest.approx(exact.log_evidence_, abs=0.05)
    exact.save(tmp_path / "model.sgp")
    assert_agree(
        load(tmp_path / "model.sgp").predict(X + 1, True), exact.predict(X + 1, True), 1e-9
    )


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_paths_and_gradients_follow_the_posterior(kernel):
    gp, points = held(kernel, 0.05).fit(*skewed(25)), skewed(5, 1)[0] + 0.013
    draws = gp.sample_paths(4000)(points)
    assert_agree((draws.mean(1), draws.std(1)), gp.predict(points, True, latent=True), 0.06)
    steps = [(gp.predict(points + h) - gp.predict(points - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert np.allclose(gp.predict_gradient(points), np.transpose(steps), atol=1e-5)


def test_a_standardised_linear_kernel_is_ridge_regression_on_standardised_columns():
    X, y = skewed(40)
    X = X * [1e-4, 1e5, 1] + [0, 1e9, 0]
    Z = (X - X.mean(0)) / X.std(0)
    slopes = np.linalg.solve(Z.T @ Z + 0.3 / 2 * np.eye(3), Z.T @ y)
    assert np.allclose(held(Linear(2.0, standardize=True), 0.3).fit(X, y).predict(X), Z @ slopes)


@pytest.mark.parametrize(
    ("kernel", "backend", "message"),
    [
        (RBF(ranks=np.zeros((5, 2))), "exact", "quantiles with 3 column"),
        (RBF(projection=np.eye(4, 3)), "exact", "at most as many"),
        (RBF(projection=np.eye(3), rotation="learn"), "exact", "place of a rotation"),
        (RBF(ranks=True), "rff", "spectral density"),
    ],
)
def test_what_cannot_work_is_refused(kernel, backend, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(kernel, backend=backend).fit(*skewed(20))
