from itertools import product

import numba
import numpy as np
import pandas as pd
import pytest
import torch
from pykrige import OrdinaryKriging
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.gaussian_process import kernels as sk

from scalegp import GPRegressor, load
from scalegp._bases.fourier import FourierDraw
from scalegp._numerics.compiled import simd
from scalegp._table.scaling import Scaling
from scalegp.backends import Vecchia
from scalegp.features import RandomFourier
from scalegp.kernels import (
    RBF,
    Cauchy,
    Constant,
    Deep,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
    Spherical,
    Tanimoto,
)
from scalegp.kernels._covariance import Context
from scalegp.kernels._inspection import holds_network, in_one_line, torch_modules
from tests import oracles
from tests.helpers import assert_agree, held, small, wavy

A, B = np.random.default_rng(0).uniform(-1, 2, size=(2, 12, 2))
ROTATION = np.array([[0.8, 0.6], [-0.6, 0.8]])


def spherical(A, B):
    r = cdist(A, B)
    return np.where(r < 1, 1 - 1.5 * r + 0.5 * r**3, 0)


FORMULAS = [
    (RBF([0.5, 2], 3), 3 * sk.RBF([0.5, 2])),
    *((Matern(nu, 0.7, 2), 2 * sk.Matern(0.7, nu=nu)) for nu in (0.5, 1.5, 2.5, 0.9, 4)),
    (RationalQuadratic(0.7, alpha=1.7), sk.RationalQuadratic(0.7, 1.7)),
    (Laplacian(2), lambda A, B: np.exp(-cdist(A, B, "cityblock") / 2)),
    (Cauchy(2), lambda A, B: 1 / (1 + cdist(A, B) ** 2 / 4)),
    (Periodic(1.3, 0.8, columns=1), lambda A, B: sk.ExpSineSquared(0.8, 1.3)(A[:, 1:], B[:, 1:])),
    (
        RBF([0.5, 2], rotation=ROTATION),
        lambda A, B: sk.RBF([0.5, 2])(A @ ROTATION.T, B @ ROTATION.T),
    ),
    (RBF(1, 2) * Matern(1.5, 2, 3) + RBF(0.3), 6 * sk.RBF(1) * sk.Matern(2) + sk.RBF(0.3)),
    (Spherical([2, 3], 1.5), lambda A, B: 1.5 * spherical(A / [2, 3], B / [2, 3])),
    (Constant(3), sk.ConstantKernel(3)),
    (Constant(2) * RBF(0.5) + Constant(0.3), 2 * sk.RBF(0.5) + 0.3),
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
    y = np.sin(12 * X @ ROTATION[0]) + 0.05 * rng.standard_normal(150)
    gp = GPRegressor(RBF(rotation="learn")).fit(X * units, y)
    across = gp.kernel_.rotation[np.argmin(gp.kernel_.lengthscale)] * units
    assert abs(across @ ROTATION[0]) / np.linalg.norm(across) > 0.999
    assert gp.log_evidence_ > GPRegressor(RBF()).fit(X * units, y).log_evidence_ + 30


def test_a_missing_period_is_found_from_the_data(rng):
    x = rng.uniform(0, 100, size=(200, 1))
    y = np.sin(2 * np.pi * x[:, 0] / 7.3) + 0.2 * rng.standard_normal(200)
    assert GPRegressor(Periodic()).fit(x, y).kernel_.period == pytest.approx(7.3, rel=0.01)


@pytest.mark.filterwarnings("ignore:The fit is flat")
@pytest.mark.parametrize(("kernel", "formula"), FORMULAS)
@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=12)], ids=["exact", "vecchia"])
def test_one_point_at_a_time_gives_the_dense_formula(kernel, formula, backend):
    y = np.sin(A[:, 0])
    # The formulas take a missing variance to be 1, where a fit would take it from y.
    missing = [k for k, v in kernel.get_params().items() if k.endswith("variance") and v is None]
    kernel = clone(kernel).set_params(**dict.fromkeys(missing, 1.0))
    gp = held(kernel, 0.1, backend).fit(A, y)
    mean, covariance, evidence = oracles.exact(
        lambda P, Q=None: formula(P, P if Q is None else Q), A, y, 0.1, B
    )
    singly = np.hstack([gp.predict(point[None], True, latent=True) for point in B])
    assert_agree(singly, [mean, covariance.diagonal() ** 0.5], 1e-7)
    assert gp.log_evidence_ == pytest.approx(evidence, abs=1e-7)


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=80)], ids=["exact", "vecchia"])
def test_spherical_equals_pykriges(backend):
    X, y = wavy(80)
    points, _ = wavy(20, seed=1)
    variogram = {"psill": 1.3, "range": 0.4, "nugget": 0.05}
    peer = OrdinaryKriging(*X.T, y, variogram_model="spherical", variogram_parameters=variogram)
    mean, std = held(Spherical(0.4, 1.3), 0.05, backend, "constant").fit(X, y).predict(points, True)
    assert_agree([mean, std**2], peer.execute("points", *points.T), 1e-7)


@pytest.mark.parametrize(
    ("width", "method"),
    [*product([1, 2, 3], ["iid", "sobol", "orthogonal"]), (3, "fastfood")],
)
def test_spherical_features_give_the_kernel(width, method):
    X, _ = wavy(15, d=width)
    features = RandomFourier(Spherical(0.7), 2**16, method=method, random_state=0).fit_transform(X)
    assert_agree(features @ features.T, spherical(X / 0.7, X / 0.7), 0.02)


def test_spherical_is_refused_beyond_three_dimensions():
    X, y = wavy(30, d=4)
    with pytest.raises(ValueError, match=r"at most three columns, but has 4\. .*columns="):
        GPRegressor(Spherical()).fit(X, y)
    with pytest.raises(ValueError, match="longitude and latitude count as three"):
        GPRegressor(Spherical(), geographic=True).fit(X[:, :3], y)


def test_spherical_plus_constant_is_learned_and_saved(name, tmp_path):
    X, y = wavy(150)
    points, truth = wavy(100, seed=1)
    gp = GPRegressor(Spherical() + Constant(), backend=small(name), mean="zero").fit(X, y + 10)
    assert gp.score(points, truth + 10) > 0.9
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict(points, True), gp.predict(points, True), 1e-9)


@pytest.mark.parametrize("kernel", [Spherical(0.5, 1.0), Constant(2.0) + RBF(0.3, 0.5)], ids=repr)
def test_sample_paths_have_the_posteriors_moments(kernel):
    points = np.array([[0.5, 0.5], [0.6, 0.5], [3.0, 3.0]])
    gp = held(kernel, 0.05).fit(*wavy(10))
    draws = gp.sample_paths(4000, random_state=0)(points)
    mean, covariance = gp.predict(points, return_cov=True, latent=True)
    assert_agree(draws.mean(1), mean, 0.07)
    assert_agree(np.cov(draws), covariance, 0.08)


@pytest.mark.filterwarnings("ignore:The fit is flat")
def test_a_constant_alone_shrinks_the_mean_of_y(name):
    X, y = wavy(30)
    gp = held(
        Constant(0.5),
        2.0,
        small(name).set_params(**{"n_neighbors": 30} if name == "vecchia" else {}),
    ).fit(X, y + 3)
    precision = 1 / 0.5 + 30 / 2.0
    mean, std = gp.predict(B, True, latent=True)
    assert_agree(mean, (y + 3).sum() / 2.0 / precision, 1e-4)
    assert_agree(std, precision**-0.5, 1e-4)


def test_the_compiled_logarithm_and_exponential_equal_numpys():
    @numba.njit
    def both(x, logs, exps):
        for i in range(len(x)):
            simd.at(logs, i)[0] = simd.log_from_one(simd.at(x, i)[0])
            simd.at(exps, i)[0] = simd.exp_neg(simd.at(x, i)[0] - 1.0)

    x, logs, exps = (simd.zeros(500) for _ in range(3))
    x.flat = np.r_[1, 2, 2**0.5, 1 + np.geomspace(1e-15, 50, 3000), np.geomspace(50, 1e299, 997)]
    both(x, logs, exps)
    np.testing.assert_allclose(logs, np.log(x), rtol=1e-15)
    np.testing.assert_allclose(exps, np.exp(-np.minimum(x - 1, 60)), rtol=1e-14)


def test_a_kernel_tells_what_it_holds():
    network = torch.nn.Linear(2, 2)
    plain = Spherical(2.0, bounds={"variance": (1, 2)}) + Constant(0.123456)
    deep = plain * Deep(network, RBF())
    assert in_one_line(deep) == (
        "(Spherical(lengthscale=2, bounds={'variance': (1, 2)}) + Constant(variance=0.1235))"
        " * Deep(Linear, RBF())"
    )
    assert (holds_network(plain), holds_network(deep)) == (False, True)
    assert (torch_modules(plain), torch_modules(deep)) == ([], [network])


def test_tanimoto_is_one_less_jaccards_distance_and_learns_from_fingerprints(rng):
    bits = (rng.random((150, 24)) < 0.3).astype(float)
    bits[:2] = 0
    np.testing.assert_allclose(Tanimoto(2.0)(bits), 2 - 2 * cdist(bits, bits, "jaccard"), atol=1e-9)
    targets = bits @ rng.normal(size=24)
    for backend in ("exact", "vecchia", "vfe"):
        gp = GPRegressor(Tanimoto(), backend=backend, noise=0.01).fit(bits[:110], targets[:110])
        assert gp.score(bits[110:], targets[110:]) > 0.8
