"""The nearest-neighbour backend: its exact limit, its two routes, and its choices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from scalegp import GPRegressor
from scalegp._numerics.compiled.kdtree import CompiledTree
from scalegp._numerics.search import PlainTree
from scalegp._runtime.progress import no_tick
from scalegp.backends import Vecchia
from scalegp.backends._vecchia import likelihood, posterior
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.neighbours import Neighbourhood
from scalegp.kernels import (
    RBF,
    Anova,
    Cauchy,
    Constant,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    RationalQuadratic,
    Spherical,
)
from tests import oracles
from tests.backends.test_gradients import assert_gradient
from tests.helpers import assert_agree, held, wave, wavy
from tests.problems import problem_of

COMPILED = [
    RBF(),
    Matern(0.5),
    Matern(1.5, lengthscale=0.5),
    Matern(2.5, rotation="learn"),
    RationalQuadratic(),
    Cauchy(),
    Laplacian(rotation="learn"),
    Spherical(0.3),
    Anova(),
    Anova(0.5, 0.3) * RBF(columns=0) + Anova(columns=1),
    RBF(0.5, rotation="learn"),
    RBF([0.3, 0.6], rotation="learn", fixed="rotation"),
    Matern(1.5, [0.3, 0.6], fixed=("lengthscale", "variance")),
    Periodic([0.7, 0.4]),
    Periodic(0.7, 1.5, fixed="period"),
    Linear(),
    Matern(0.5) + RBF(columns=1) + Cauchy(0.4),
    Periodic(0.7, columns=1) * RationalQuadratic() * Laplacian(columns=0),
    (RationalQuadratic(columns=0) + Linear()) * (Matern(2.5, rotation="learn") + Constant()),
    Constant() + Linear(columns=0) * Linear(columns=1) * RBF() + Spherical(0.3),
]
ON_THE_GLOBE = Matern(1.5) * Periodic(0.7, columns=2) + Spherical(columns=[0, 1]) + RBF(columns=2)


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
        held(kernel, 0.02, backend, "linear").fit(X, y, noise_var=known)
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


def sampled_conditionals(kernel, n_neighbours=10, budget=90):
    """A prior, its free parameters, and a weighted sample of its likelihood's factors."""
    problem = problem_of(kernel, 150, geographic=kernel is ON_THE_GLOBE)
    prior = problem.bind(kernel)
    rows = Neighbourhood(prior.covariance, problem.rows.load(), 0)
    return prior, prior.vector(150), rows.conditionals(n_neighbours, budget)


@pytest.mark.parametrize("kernel", [*COMPILED, ON_THE_GLOBE], ids=repr)
def test_compiled_likelihood_equals_the_torch_one(kernel):
    prior, vector, conditionals = sampled_conditionals(kernel)
    assert likelihood.is_compiled(prior, conditionals.data)
    assert_gradient(lambda: likelihood.torch_objective(prior, conditionals, vector), vector)
    scored = likelihood.Scored(prior, conditionals, vector)
    _, value, gradient = scored.at(0.0)
    expected, slope = likelihood.torch_objective(prior, conditionals, vector)
    assert value == pytest.approx(expected, abs=1e-7)
    assert likelihood.evidence_of(prior, conditionals).restricted == pytest.approx(value, abs=1e-9)
    np.testing.assert_allclose(gradient, slope, rtol=1e-6, atol=1e-7)
    assert np.linalg.eigvalsh(scored.information).min() > -1e-8


def test_the_best_overall_scale_needs_no_second_pass():
    prior, vector, conditionals = sampled_conditionals(Matern(0.5) + Matern(2.5))
    known = conditionals.data._replace(noise_var=conditionals.data.noise_var + 0.1)
    assert likelihood.Scored(prior, conditionals._replace(data=known), vector).log_scales == [0]

    conditionals = conditionals._replace(data=known._replace(noise_var=0 * known.noise_var))
    scored = likelihood.Scored(prior, conditionals, vector)
    point, value, gradient = scored.at(scored.log_scales[1])
    vector.set(point)
    expected, slope = likelihood.torch_objective(prior, conditionals, vector)
    assert value == pytest.approx(expected, abs=1e-7)
    np.testing.assert_allclose(gradient, slope, rtol=1e-6, atol=1e-7)
    assert slope[vector.roles != "lengthscale"].sum() == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("kernel", [*COMPILED, ON_THE_GLOBE], ids=repr)
def test_with_every_earlier_row_the_information_is_the_dense_formula(kernel):
    prior, vector, conditionals = sampled_conditionals(kernel, n_neighbours=149, budget=150)
    data = conditionals.data
    point = vector.get() + 0.1 * np.random.default_rng(0).standard_normal(vector.size)

    @torch.no_grad()
    def covariance_at(parameters):
        vector.set(parameters)
        return (prior.covariance.matrix(data.X, data.X) + prior.noise_of(data).diag()).numpy()

    slopes = oracles.central_differences(covariance_at, point, 1e-6)
    relative = np.linalg.solve(covariance_at(point), slopes)
    expected = np.einsum("aij,bji->ab", relative, relative) / 2
    information = likelihood.Scored(prior, conditionals, vector).information
    np.testing.assert_allclose(information, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kernel", [*COMPILED, ON_THE_GLOBE], ids=repr)
def test_compiled_kriging_equals_the_torch_one(kernel):
    prior, _, conditionals = sampled_conditionals(kernel)
    data = conditionals.data
    X = data.X[conditionals.blocks[:, -1]] + 0.01
    neighbours = conditionals.blocks[:, :-1]
    compiled = likelihood.CompiledSolver(prior, data).solve(X, neighbours, jitter=1e-3)
    plain = likelihood.TorchSolver(prior, data).solve(X, neighbours, jitter=1e-3)
    assert_agree(compiled.weights, plain.weights.detach(), 1e-9)
    assert_agree(compiled.variance, plain.variance.detach(), 1e-9)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_only_the_points_whose_neighbours_coincide_get_jitter(with_gradient):
    prior, _, conditionals = sampled_conditionals(Matern(1.5))
    prior = replace(prior.frozen(), noise=lambda: torch.zeros((), dtype=torch.float64))
    data = conditionals.data._replace(noise_var=0 * conditionals.data.noise_var)
    kriging = Kriging(prior, data, likelihood.evidence_of(prior, conditionals))
    X = (data.X[:2] + 0.1).requires_grad_(with_gradient)
    mixed = kriging.at(X, np.array([[0, 1, 2], [3, 3, 4]]))
    alone = kriging.at(X[:1], np.array([[0, 1, 2]]))
    once = kriging.at(X[1:], np.array([[3, 4]]))
    assert_agree(mixed.mean[:1].detach(), alone.mean.detach(), 1e-13)
    assert_agree(mixed.mean[1:].detach(), once.mean.detach(), 1e-5)
    if with_gradient:
        (ours,) = torch.autograd.grad(mixed.mean.sum(), X)
        (expected,) = torch.autograd.grad(alone.mean.sum() + once.mean.sum(), X)
        assert_agree(ours, expected, 1e-4)


def test_a_linear_kernel_predicts_zero_at_the_origin():
    gp = held(Linear(1.0), 0.1, Vecchia(n_predict_neighbors=10)).fit(*wavy(50))
    assert_agree(gp.predict(np.zeros((1, 2)), True, latent=True), np.zeros((2, 1)), 1e-9)


@pytest.mark.parametrize(("nu", "rotated"), [(0.5, True), (2.5, False)])
def test_default_kernel_finds_the_smoothness_and_rotation(nu, rotated, rng):
    X = rng.uniform(size=(1500, 2))
    rotation = np.array([[0.8, 0.6], [-0.6, 0.8]])
    kernel = Matern(nu, [0.06, 0.4], 1.0, rotation=rotation if rotated else None)
    y = np.linalg.cholesky(kernel(X) + 1e-4 * np.eye(1500)) @ rng.standard_normal(1500)
    gp = GPRegressor(backend="vecchia").fit(X, y)
    assert gp.kernel_.nu == nu
    assert f"nu={nu}" in gp.summary()
    if rotated:
        assert_agree(gp.kernel_.rotation, rotation, 0.08)
    else:
        assert gp.kernel_.rotation is None


def test_the_order_does_not_undo_a_callers_shuffle():
    x = np.linspace(0, 1, 2000)[np.random.default_rng(0).permutation(2000)]
    rows = held(RBF(0.1), 0.1, "vecchia").fit(x[:, None], x)._model.posterior.rows
    assert abs(np.corrcoef(rows.tree.ranks, rows.data.y)[0, 1]) < 0.1


def test_a_mean_estimated_from_sampled_terms_has_an_honest_variance(monkeypatch, rng):
    monkeypatch.setattr(posterior, "EVIDENCE_CONDITIONALS", 60)
    X, kernel, scores = rng.uniform(size=(1000, 2)), Matern(0.5, 0.05, 1.0), []
    draws = np.linalg.cholesky(kernel(X, X) + 0.1 * np.eye(1000)) @ rng.standard_normal((1000, 60))
    for y in draws.T:
        gp = held(kernel, 0.1, Vecchia(n_predict_neighbors=10), "constant").fit(X, y)
        mean, std = gp.predict([[50.0, 50.0]], True, latent=True)
        scores.append(mean**2 / (std**2 - 1))
    assert 0.6 < np.mean(scores) < 1.5


def test_neighbours_stay_as_searched_while_learning_moves_the_length_scales():
    problem = problem_of(Matern(1.5), 300)
    learner = Vecchia()._learner(problem, no_tick)
    prior = learner.bind(Matern(1.5))
    rows = learner.search(prior).rows
    before = rows.conditionals(10, 300).blocks
    vector = prior.vector(300)
    vector.set(vector.get() + np.where(vector.roles == "lengthscale", 1.0, 0.0))
    np.testing.assert_array_equal(rows.conditionals(10, 300).blocks, before)


@pytest.mark.parametrize("kind", [CompiledTree, PlainTree])
def test_a_tree_never_finds_barred_rows(kind, rng):
    points, queries = rng.normal(size=(500, 2)), rng.normal(size=(40, 2))
    tree = kind(points, rng.permutation(500))
    excluded = points[tree.order, 0] > -0.5
    distances = np.where(excluded, np.inf, cdist(queries, points[tree.order]))
    found = tree.excluding(excluded).nearest(queries, 9)
    assert_agree(np.sort(np.take_along_axis(distances, found, 1)), np.sort(distances)[:, :9], 1e-12)


@pytest.fixture(scope="module", params=[0.5, 2.5])
def around_a_lake(request):
    """With and without blending."""
    inputs, targets = wavy(6000)
    is_dry = np.hypot(*(inputs - 0.5).T) > 0.3
    return [
        held(
            Matern(request.param, 0.5, 1.0),
            0.01,
            Vecchia(n_predict_neighbors=30, n_gap_neighbors=120, blend=blend),
            "linear",
        ).fit(inputs[is_dry], targets[is_dry])
        for blend in (True, False)
    ]


def test_blending_leaves_no_seam_and_costs_no_accuracy(around_a_lake):
    line = np.c_[np.linspace(0.3, 0.7, 1000), np.full(1000, 0.53)]
    blended, plain = (np.abs(np.diff(gp.predict(line, True), 2)).max(1) for gp in around_a_lake)
    assert (blended < plain / 10).all()
    lake = 0.25 + wavy(500, seed=1)[0] / 2
    blended, plain = (np.std(gp.predict(lake) - wave(lake)) for gp in around_a_lake)
    assert blended < 1.02 * plain


def test_every_answer_follows_the_blend(around_a_lake):
    gp, points = around_a_lake[0], 0.2 + 0.6 * wavy(12, seed=2)[0]
    mean, std = gp.predict(points, True, latent=True)
    assert_agree(
        np.hstack([gp.predict([one], True, latent=True) for one in points]), [mean, std], 1e-9
    )
    joint_mean, covariance = gp.predict(points, return_cov=True, latent=True)
    assert_agree([joint_mean, covariance.diagonal()], [mean, std**2], 1e-9)
    assert np.linalg.eigvalsh(covariance).min() > 0
    assert_agree(gp.predict_terms(points)[0].sum(1), mean, 1e-9)
    np.testing.assert_allclose(gp.sample_paths(600)(points).std(1), std, rtol=0.15)
    steps = 1e-6 * np.eye(2)
    slopes = [(gp.predict(points + step) - gp.predict(points - step)) / 2e-6 for step in steps]
    assert_agree(gp.predict_gradient(points), np.transpose(slopes), 1e-4)
