"""Hand-written gradients against central differences."""

import numpy as np
import pytest
import torch

from scalegp import GPRegressor
from scalegp._numerics.linalg import FactorisationError, cholesky_each
from scalegp.backends import FITC, RFF, VFE
from scalegp.backends._exact.evidence import ExactEvidence, dense_objective
from scalegp.backends._lowrank.bound import full_objective
from scalegp.kernels import (
    RBF,
    Cauchy,
    Constant,
    Laplacian,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
    Spherical,
)
from tests.oracles import central_differences
from tests.problems import posed, problem_of

STATIONARY = [
    RBF(),
    Matern(0.5),
    Matern(1.5, lengthscale=0.5),
    Matern(2.5, rotation="learn"),
    Matern(1.8),
    RationalQuadratic(),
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


@pytest.mark.parametrize("kernel", [*STATIONARY, Polynomial()], ids=repr)
def test_exact_evidence(kernel):
    problem = problem_of(kernel, 300)
    prior = problem.bind(kernel)
    vector = prior.vector(5)
    data = problem.rows.load()
    assert_gradient(
        prior.with_hyperprior(vector, lambda: dense_objective(prior, data, vector)), vector
    )
    quick = ExactEvidence(prior, data, vector)
    value, gradient = dense_objective(prior, data, vector)
    np.testing.assert_allclose([quick.value(), quick()[0]], value, rtol=1e-9)
    np.testing.assert_allclose(quick()[1], gradient, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("kernel", STATIONARY, ids=repr)
@pytest.mark.parametrize(
    ("backend", "known_noise"),
    [
        (RFF(n_features=20), True),
        (FITC(n_inducing=6), True),
        (VFE(n_inducing=6), True),
        (VFE(n_inducing=6), False),
    ],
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


@pytest.mark.parametrize("n_rows", [200, 400])
def test_exact_evidence_of_clusters_that_lie_very_far_apart(n_rows, rng):
    x = rng.uniform(size=(n_rows, 1)) + 1e5 * (np.arange(n_rows) % 2)[:, None]
    kernel = RBF(1.5, 1e3)
    problem = posed(GPRegressor(kernel, noise=0.01), x, np.sin(40 * x[:, 0]), None)
    prior = problem.bind(kernel)
    vector = prior.vector(n_rows)
    evidence = ExactEvidence(prior, problem.data, vector)
    point, (_, gradient) = vector.get(), evidence()

    def value(moved):
        vector.set(moved)
        return evidence.value()

    np.testing.assert_allclose(gradient, central_differences(value, point, 1e-3), rtol=0.01)
