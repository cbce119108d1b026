import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sk

from scalegp import GPRegressor
from scalegp._bases.fourier import FourierDraw
from scalegp._data.scaling import Scaling
from scalegp.kernels import (
    RBF,
    Cauchy,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
)
from scalegp.kernels._covariance import Context
from tests.helpers import assert_agree, held, wavy

A, B = np.random.default_rng(0).uniform(-1, 2, size=(2, 12, 2))
TURN = np.array([[0.8, 0.6], [-0.6, 0.8]])
FORMULAS = [
    (RBF([0.5, 2], 3), 3 * sk.RBF([0.5, 2])),
    *((Matern(nu, 0.7, 2), 2 * sk.Matern(0.7, nu=nu)) for nu in (0.5, 1.5, 2.5, 0.9, 4)),
    (RationalQuadratic(0.7, alpha=1.7), sk.RationalQuadratic(0.7, 1.7)),
    (Laplacian(2), lambda A, B: np.exp(-cdist(A, B, "cityblock") / 2)),
    (Cauchy(2), lambda A, B: 1 / (1 + cdist(A, B) ** 2 / 4)),
    (Periodic(1.3, 0.8, columns=1), lambda A, B: sk.ExpSineSquared(0.8, 1.3)(A[:, 1:], B[:, 1:])),
    (RBF([0.5, 2], rotation=TURN), lambda A, B: sk.RBF([0.5, 2])(A @ TURN.T, B @ TURN.T)),
    (RBF(1, 2) * Matern(1.5, 2, 3) + RBF(0.3), 6 * sk.RBF(1) * sk.Matern(2) + sk.RBF(0.3)),
    (Linear(2), 2 * sk.DotProduct(0, "fixed")),
    (Polynomial(3, 4, 0.5), 0.5 * sk.DotProduct(2) ** 3),
]


@pytest.mark.parametrize(("kernel", "formula"), FORMULAS)
def test_values(kernel, formula):
    assert_agree(kernel(A, B), formula(A, B), 1e-10)
    assert_agree(kernel(A), formula(A, A), 1e-7)


@pytest.mark.parametrize(("kernel", "formula"), FORMULAS[:-2])
def test_spectral_density_is_the_kernels_fourier_transform(kernel, formula):
    scaling = Scaling(torch.tensor([1.0, -2.0]).double(), torch.tensor([3.0, 0.2]).double())
    basis = FourierDraw(kernel._bind(Context(scaling)).spectrum(), 200_000, "iid", seed=0).basis()
    left, right = (basis.features(scaling.encode(torch.from_numpy(P))) for P in (A, B))
    assert_agree(left @ right.T, formula(A, B), 0.015 * formula(A, A).max())


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBF(-1.0), "lengthscale must be positive"),
        (RBF([1, 2, 3]), "each of its 2 columns"),
        (RBF(variance=np.nan), "variance must be positive"),
        (RBF(fixed="period"), "in fixed="),
        (RBF(columns=[2]), "X has 2 columns"),
        (RBF(columns=[0, 0]), "each once"),
        (RBF(rotation=np.ones((2, 2))), "orthogonal 2 x 2"),
        (Matern(0), "nu must be between"),
        (Polynomial(1.5), "degree must be"),
    ],
)
def test_bad_numbers_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(kernel).fit(A, A[:, 0])


def test_other_libraries_kernels_and_plain_numbers_are_refused():
    with pytest.raises(TypeError, match=r"scalegp\.kernels"):
        GPRegressor(sk.RBF()).fit(A, A[:, 0])
    for scaled in (lambda: RBF() * 2, lambda: 2 * RBF()):
        with pytest.raises(TypeError, match="variance="):
            scaled()


def test_columns_by_name_equal_columns_by_position():
    X, y = wavy(40, d=3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    named = held(RBF([1, 2], columns=["c", "a"]), 0.1).fit(frame, y)
    subset = held(RBF([1, 2]), 0.1).fit(X[:, [2, 0]], y)
    assert_agree(named.predict(frame), subset.predict(X[:, [2, 0]]), 1e-9)


def test_one_number_stays_one_shared_lengthscale():
    assert np.ndim(GPRegressor(RBF(1.0)).fit(*wavy(40)).kernel_.lengthscale) == 0


@pytest.mark.parametrize("units", [[1, 1], [1e5, 1e-5]])
def test_a_learned_rotation_finds_a_diagonal_ridge(units, rng):
    X = rng.uniform(size=(150, 2))
    y = np.sin(12 * X @ TURN[0]) + 0.05 * rng.standard_normal(150)
    gp = GPRegressor(RBF(rotation="learn")).fit(X * units, y)
    across = gp.kernel_.rotation[np.argmin(gp.kernel_.lengthscale)] * units
    assert abs(across @ TURN[0]) / np.linalg.norm(across) > 0.999
    assert gp.log_evidence_ > GPRegressor(RBF()).fit(X * units, y).log_evidence_ + 30


def test_a_missing_period_is_found_from_the_data(rng):
    x = rng.uniform(0, 100, size=(200, 1))
    y = np.sin(2 * np.pi * x[:, 0] / 7.3) + 0.2 * rng.standard_normal(200)
    assert GPRegressor(Periodic()).fit(x, y).kernel_.period == pytest.approx(7.3, rel=0.01)
