"""The nearest-neighbour backend: its exact limit, its two routes, and its choices."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from scalegp import GPRegressor
from scalegp._numerics.compiled.kdtree import CompiledTree
from scalegp._numerics.trees import PlainTree
from scalegp.backends import Vecchia
from scalegp.backends._vecchia import likelihood, posterior
from scalegp.backends._vecchia.neighbours import Neighbourhood
from scalegp.kernels import RBF, Cauchy, Laplacian, Matern, Periodic, RationalQuadratic
from tests import oracles
from tests.backends.test_gradients import assert_gradient, problem_of
from tests.helpers import assert_agree, held, wavy

COMPILED = [
    RBF(),
    Matern(0.5),
    Matern(1.5, lengthscale=0.5),
    Matern(2.5, rotation="learn"),
    RationalQuadratic(),
    Cauchy(),
    Laplacian(rotation="learn"),
]


@pytest.mark.parametrize("width", [1, 2, 7])
@pytest.mark.parametrize("kind", [CompiledTree, PlainTree])
def test_tree_finds_what_brute_force_finds(kind, width, rng):
    points, queries = rng.normal(size=(700, width)).round(1), rng.normal(size=(40, width))
    tree = kind(points, rng.permutation(700))
    distances, before = cdist(queries, points[tree.order]), rng.integers(50, 700, 40)
    distances[(tree.ranks >= before[:, None]) | (np.arange(700) // 100 == 1)] = np.inf
    found = tree.nearest(queries, 9, before, skip=(100, 200))
    assert_agree(np.sort(np.take_along_axis(distances, found, 1)), np.sort(distances)[:, :9], 1e-12)


@pytest.mark.parametrize("kernel", [Matern(1.5, 0.4), Periodic(0.9, 1.0) + RBF(0.5)], ids=repr)
def test_with_every_row_as_a_neighbour_it_is_exact(kernel):
    (X, y), known, queries = wavy(90), np.linspace(0, 0.1, 90), wavy(30, seed=1)[0]
    exact, nearest = (
        held(kernel, 0.02, backend, "linear").fit(X, y, known)
        for backend in ("exact", Vecchia(n_neighbors=100, n_predict_neighbors=100))
    )
    assert (nearest.backend_.n_neighbors, nearest.backend_.n_predict_neighbors) == (89, 90)
    assert nearest.log_evidence_ == pytest.approx(exact.log_evidence_, abs=1e-7)
    for ours, theirs in zip(
        *(gp.predict(queries, return_cov=True) for gp in (nearest, exact)), strict=True
    ):
        assert_agree(ours, theirs, 1e-8)


def test_each_point_is_kriged_from_its_nearest_rows_and_more_in_a_gap():
    X, y = wavy(1500)
    outside = np.hypot(*(X - 0.5).T) > 0.25
    X, y, kernel = X[outside], y[outside], Matern(0.5, 0.5, 1.0)
    gp = held(kernel, 0.01, Vecchia(n_predict_neighbors=20, n_gap_neighbors=70)).fit(X, y)
    points = np.array([X[0] + 1e-3, [0.5, 0.5]])
    mean, covariance = gp.predict(points, return_cov=True, latent=True)
    for i, count in enumerate([20, 70]):
        near = cdist(points[i, None], X)[0].argsort()[:count]
        expected, variance, _ = oracles.exact(kernel, X[near], y[near], 0.01, points[i, None])
        assert_agree([mean[i], covariance[i, i]], [expected[0], variance[0, 0]], 1e-9)


@pytest.mark.parametrize("kernel", COMPILED, ids=repr)
def test_compiled_route_equals_the_torch_one(kernel):
    problem = problem_of(kernel, 150)
    model = problem.bind(kernel)
    vector, terms = (
        model.vector(150),
        Neighbourhood(model.covariance, problem.rows.load(), 0).terms(10, 90),
    )
    assert_gradient(lambda: likelihood.torch_objective(model, terms, vector), vector)
    value, gradient, information = likelihood.scored_objective(model, terms, vector)
    expected, slope = likelihood.torch_objective(model, terms, vector)
    assert value == pytest.approx(expected, abs=1e-7)
    np.testing.assert_allclose(gradient, slope, rtol=1e-6, atol=1e-7)
    assert np.linalg.eigvalsh(information).min() > -1e-8

    posterior = held(kernel, 0.02, Vecchia(n_predict_neighbors=17)).fit(*wavy(150))._posterior
    points = torch.from_numpy(wavy(21, seed=1)[0])
    compiled, plain = (
        posterior.marginals(points),
        posterior.marginals(points.clone().requires_grad_()),
    )
    assert_agree(compiled, [part.detach() for part in plain], 1e-9)


@pytest.mark.parametrize(("nu", "turned"), [(0.5, True), (2.5, False)])
def test_default_kernel_finds_the_smoothness_and_rotation(nu, turned, rng):
    X, turn = rng.uniform(size=(1500, 2)), np.array([[0.8, 0.6], [-0.6, 0.8]])
    kernel = Matern(nu, [0.06, 0.4], 1.0, rotation=turn if turned else None)
    y = np.linalg.cholesky(kernel(X) + 1e-4 * np.eye(1500)) @ rng.standard_normal(1500)
    gp = GPRegressor(backend="vecchia").fit(X, y)
    assert gp.kernel_.nu == nu
    assert f"nu={nu}" in gp.summary()
    if turned:
        assert_agree(gp.kernel_.rotation, turn, 0.08)
    else:
        assert gp.kernel_.rotation is None


def test_auto_takes_vecchia_for_fine_detail(rng):
    X = rng.uniform(size=(9000, 2))
    y = np.sin(90 * X[:, 0]) * np.cos(70 * X[:, 1]) + 0.02 * rng.standard_normal(9000)
    gp = GPRegressor().fit(X[:8000], y[:8000])
    assert "Backend vecchia, as" in gp.summary()
    assert gp.evaluate(X[8000:], y[8000:]).rmse < 0.05


def test_the_order_does_not_undo_a_callers_shuffle():
    x = np.linspace(0, 1, 2000)[np.random.default_rng(0).permutation(2000)]
    rows = held(RBF(0.1), 0.1, "vecchia").fit(x[:, None], x)._posterior.rows
    assert abs(np.corrcoef(rows.tree.ranks, rows.data.y)[0, 1]) < 0.1


def test_a_mean_estimated_from_sampled_terms_has_an_honest_variance(monkeypatch, rng):
    monkeypatch.setattr(posterior, "EVIDENCE_TERMS", 60)
    X, kernel, scores = rng.uniform(size=(1000, 2)), Matern(0.5, 0.05, 1.0), []
    draws = np.linalg.cholesky(kernel(X, X) + 0.1 * np.eye(1000)) @ rng.standard_normal((1000, 60))
    for y in draws.T:
        gp = held(kernel, 0.1, Vecchia(n_predict_neighbors=10), "constant").fit(X, y)
        mean, std = gp.predict([[50.0, 50.0]], True, latent=True)
        scores.append(mean**2 / (std**2 - 1))
    assert 0.6 < np.mean(scores) < 1.5
