"""Hand-written gradients against central differences."""

import sys
from itertools import cycle

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from scalegp import GPRegressor
from scalegp._numerics.linalg import FactorisationError, cholesky_each
from scalegp.backends import FITC, RFF, VFE
from scalegp.backends._exact import ExactEvidence
from scalegp.backends._lowrank.minibatch import full_objective
from scalegp.kernels import (
    RBF,
    Anova,
    Categorical,
    Cauchy,
    Constant,
    Laplacian,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
    Spherical,
)
from tests.helpers import wavy
from tests.oracles import central_differences
from tests.problems import posed, problem_of

STATIONARY = [
    RBF(),
    Matern(0.5),
    Matern(1.5, lengthscale=0.5),
    Matern(2.5, rotation="learn"),
    Matern(1.8),
    RationalQuadratic(),
    Anova(),
    Anova(0.5, 0.3) * RBF(columns=0) + Anova(columns=1),
    Spherical(0.6) + Constant(),
    Cauchy() + Laplacian(columns=0),
    Periodic(0.7, columns=1) * RBF(),
    (Cauchy(columns=0) + Matern(0.5)) * RationalQuadratic(columns=1),
]


def assert_gradient(objective, vector):
    def value(point):
        vector.set(point)
        return objective()[0]

    point = vector.get() + 0.1 * np.random.default_rng(0).standard_normal(vector.size)
    expected = central_differences(value, point, 1e-6)
    vector.set(point)
    np.testing.assert_allclose(objective()[1], expected, rtol=1e-4, atol=2e-6 * abs(expected).max())


def assert_evidence(problem, kernel):
    """Its value against SciPy's density of contrasts that the trend does not reach."""
    prior = problem.bind(kernel)
    vector, data = prior.vector(5), problem.data
    evidence = ExactEvidence(prior, data)
    assert_gradient(prior.with_hyperprior(vector, lambda: evidence.with_gradient(vector)), vector)
    with torch.no_grad():
        C = (prior.covariance.matrix(data.X, data.X) + prior.noise_of(data).diag()).numpy()
    Q, R = np.linalg.qr(prior.trend(data.X).numpy(), "complete")
    contrasts = Q[:, R.shape[1] :].T
    expected = multivariate_normal(cov=contrasts @ C @ contrasts.T).logpdf(
        contrasts @ data.y.numpy()
    )
    expected -= R.shape[1] * np.log(2 * np.pi) / 2 + np.log(abs(R.diagonal())).sum()
    np.testing.assert_allclose([evidence.value(), evidence.with_gradient(vector)[0]], expected)


@pytest.fixture(params=["arrays", "tensors", "tensors, twice"])
def route(request, monkeypatch):
    """Few rows take the ways of many, in several bands."""
    module = sys.modules[ExactEvidence.__module__]
    monkeypatch.setattr(module, "_BAND_ROWS", {np: 25, torch: 25})
    if request.param != "arrays":
        monkeypatch.setattr(module, "_ARRAYS_UP_TO", 0)
    if request.param == "tensors, twice":
        monkeypatch.setattr(module, "_PULLBACKS_UP_TO", 0)


@pytest.mark.parametrize(
    "kernel", [*STATIONARY, Polynomial(), Periodic(), Periodic(0.7, 2.0) + Constant()], ids=repr
)
def test_exact_evidence(kernel, route):
    assert_evidence(problem_of(kernel, 60), kernel)


@pytest.mark.parametrize("n_rows", [300, 600])
def test_exact_evidence_of_many_rows_on_the_globe(n_rows):
    assert_evidence(problem_of(Matern(), n_rows, geographic=True), Matern())


@pytest.mark.parametrize("lengthscale", [None, 2.0])
def test_exact_evidence_of_labels(lengthscale, route, rng):
    X, y = wavy(60)
    X = np.c_[X, rng.integers(3, size=(60, 2))]
    kernel = Matern() * Categorical(lengthscale, columns=[2, 3]) + Categorical(columns=3)
    assert_evidence(posed(GPRegressor(kernel), X, y, None), kernel)


# These see a kernel through the same basis, so they take the kernels in turn.
INDUCING = [(FITC(n_inducing=6), True), (VFE(n_inducing=6), True), (VFE(n_inducing=6), False)]


@pytest.mark.parametrize(
    ("kernel", "backend", "known_noise"),
    [
        *((kernel, RFF(n_features=20), True) for kernel in STATIONARY),
        *((kernel, *case) for kernel, case in zip(STATIONARY, cycle(INDUCING))),
    ],
    ids=repr,
)
def test_weight_space_evidence(kernel, backend, known_noise):
    problem = problem_of(kernel, 150, known_noise)
    learnable = backend._learnable(problem, problem.bind(kernel, rigid=backend._rigid))
    vector = learnable.vector(problem)
    assert_gradient(lambda: full_objective(learnable, problem.rows, torch.float64, vector), vector)


def test_each_matrix_of_a_batch_gets_its_own_jitter_and_a_gradient():
    regular = torch.tensor([[2.0, 1.0], [1.0, 2.0]]).double()
    matrices = torch.stack([regular, torch.ones(2, 2).double()]).requires_grad_()
    factors = cholesky_each(matrices, least_scale=1.0)
    added = (factors @ factors.mT - matrices).detach().numpy()
    np.testing.assert_allclose(added, [np.zeros((2, 2)), 1e-12 * np.eye(2)], rtol=0, atol=1e-15)
    (gradient,) = torch.autograd.grad(2 * factors[0].diagonal().log().sum(), matrices)
    np.testing.assert_allclose(gradient[0], np.linalg.inv(regular))
    with pytest.raises(FactorisationError, match="not positive definite"):
        cholesky_each(-regular, least_scale=1.0)


@pytest.mark.parametrize("n_rows", [200, 450])
def test_exact_evidence_of_clusters_that_lie_very_far_apart(n_rows, rng):
    x = rng.uniform(size=(n_rows, 1)) + 1e5 * (np.arange(n_rows) % 2)[:, None]
    kernel = RBF(1.5, 1e3)
    problem = posed(GPRegressor(kernel, noise=0.01), x, np.sin(40 * x[:, 0]), None)
    prior = problem.bind(kernel)
    vector = prior.vector(n_rows)
    evidence = ExactEvidence(prior, problem.data)
    point, (_, gradient) = vector.get(), evidence.with_gradient(vector)

    def value(moved):
        vector.set(moved)
        return evidence.value()

    np.testing.assert_allclose(gradient, central_differences(value, point, 1e-3), rtol=0.01)
