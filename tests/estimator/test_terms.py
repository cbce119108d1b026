"""`predict_terms`, against the dense formulas."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

from scalegp import GPRegressor, load
from scalegp._model import fitted
from scalegp.backends import RFF, Vecchia
from scalegp.kernels import RBF, Constant, Deep, GPyTorch, Matern, Periodic
from tests import oracles
from tests.helpers import assert_agree, held, small, wavy

TERMS = [
    Matern(1.5, lengthscale=0.4, variance=0.7, columns=0),
    (RBF(0.8, 0.5) + Constant(0.2)) * Periodic(period=0.7, lengthscale=1.5, variance=1, columns=1),
    RBF(0.3, 0.2),
]
KERNEL = TERMS[0] + (TERMS[1] + TERMS[2])
NOISE = 0.05
X, Y = wavy(60)
Y = 10 + 3 * Y
QUERIES = wavy(7, seed=1)[0]


def dense_terms(train, cross_of, X=X):
    """Means and stds of a linear trend and of each term, given the rows' covariance."""
    H = np.c_[np.ones(len(X)), X]
    H_test = np.c_[np.ones(len(QUERIES)), QUERIES]
    nothing = np.zeros((len(QUERIES), len(X))), np.zeros((len(QUERIES), len(QUERIES)))
    distributions = [oracles.condition(train, *nothing, Y, H, H_test)]
    for term in TERMS:
        distributions.append(
            oracles.condition(train, cross_of(term), term(QUERIES), Y, H, 0 * H_test)
        )
    means = [mean for mean, _, _ in distributions]
    stds = [covariance.diagonal() ** 0.5 for _, covariance, _ in distributions]
    return np.transpose(means), np.transpose(stds)


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=99, n_predict_neighbors=99)])
def test_they_equal_the_exact_formulas(backend):
    expected = dense_terms(KERNEL(X) + NOISE * np.eye(60), lambda term: term(QUERIES, X))
    gp = held(KERNEL, NOISE, backend, "linear").fit(X, Y)
    assert_agree(gp.predict_terms(QUERIES), expected, 1e-7)


def test_repeated_rows_give_the_same_terms():
    inputs = np.repeat(X[:20], 3, axis=0)
    train = KERNEL(inputs) + NOISE * np.eye(60)
    expected = dense_terms(train, lambda term: term(QUERIES, inputs), inputs)
    gp = held(KERNEL, NOISE, "exact", "linear").fit(inputs, Y)
    assert_agree(gp.predict_terms(QUERIES), expected, 1e-7)


def test_the_means_add_up_in_gaps_too():
    backend = Vecchia(n_neighbors=5, n_predict_neighbors=8, n_gap_neighbors=20)
    gp = held(KERNEL, NOISE, backend, "linear").fit(X, Y)
    points = np.r_[X[:5], QUERIES + 2]
    np.testing.assert_allclose(gp.predict_terms(points)[0].sum(1), gp.predict(points))


@pytest.mark.parametrize("name", ["vfe", "fitc"])
def test_they_equal_the_sparse_formulas(name):
    Z = wavy(12, seed=2)[0]
    to_rows = np.linalg.solve(KERNEL(Z), KERNEL(Z, X))
    train = KERNEL(X, Z) @ to_rows
    if name == "fitc":
        np.fill_diagonal(train, KERNEL(X).diagonal())
    expected = dense_terms(train + NOISE * np.eye(60), lambda term: term(QUERIES, Z) @ to_rows)
    backend = small(name).set_params(inducing=Z, precision="float64")
    gp = held(KERNEL, NOISE, backend, "linear").fit(X, Y)
    assert_agree(gp.predict_terms(QUERIES), expected, 1e-6)


def test_each_random_feature_goes_to_its_own_term(tmp_path):
    kernel = Constant(2.0) + RBF(0.3, 1.0, columns=0) + RBF(0.3, 1.0, columns=1)
    exact = held(kernel, NOISE).fit(X, Y - 10).predict_terms(QUERIES)
    backend = RFF(n_features=400, method="sobol", precision="float64")
    held(kernel, NOISE, backend).fit(X, Y - 10).save(tmp_path / "model.sgp")
    gp = load(tmp_path / "model.sgp")
    assert_agree(gp.predict_terms(QUERIES), exact, 0.15)
    # Along the second input, only the last term may change.
    means, _ = gp.predict_terms(np.c_[np.full(7, 0.5), QUERIES[:, 1]])
    np.testing.assert_allclose(np.ptp(means[:, :3], axis=0), 0, atol=1e-10)


@pytest.mark.parametrize("mean", [4.0, "constant"])
def test_the_means_add_up_in_any_chunks(name, mean, monkeypatch):
    gp = held(KERNEL, NOISE, small(name), mean).fit(X, Y)
    means, stds = gp.predict_terms(QUERIES)
    np.testing.assert_allclose(means.sum(1), gp.predict(QUERIES, latent=True), atol=1e-8)
    np.testing.assert_allclose(means[:, 0], gp.trend_[0])
    assert (stds[:, 0] == 0).all() == (mean == 4.0)
    monkeypatch.setattr(fitted, "chunk_rows", lambda *_: 3)
    assert_agree(gp.predict_terms(QUERIES), (means, stds), 1e-9)


def test_a_single_term_about_a_known_mean_is_the_whole_function(name):
    gp = held(TERMS[2], NOISE, small(name)).fit(X, Y)
    means, stds = gp.predict_terms(QUERIES)
    assert_agree((means[:, 1], stds[:, 1]), gp.predict(QUERIES, True, latent=True), 1e-7)


@pytest.mark.parametrize("likelihood", ["poisson", "student_t"])
def test_they_are_on_the_latent_scale(likelihood):
    gp = GPRegressor(KERNEL, likelihood=likelihood, backend=small("svgp"), optimize=False)
    means, stds = gp.fit(X, Y.round()).predict_terms(QUERIES)
    np.testing.assert_allclose(means.sum(1), gp.predict(QUERIES, latent=True), atol=1e-8)
    assert (stds > 0).all()


def test_terms_have_short_distinct_names():
    table = pd.DataFrame(wavy(20, d=4)[0], columns=["x", "y", "day", "depth"])
    place = Matern(columns=["x", "y"])
    kernel = Periodic(period=1, columns="day") + place + place + Constant() + RBF()
    kernel += place * (RBF(columns=-1) + Constant())
    kernel += gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    kernel += GPyTorch(gpytorch.kernels.LinearKernel())
    kernel += Deep(torch.nn.Linear(4, 2), RBF() + Matern())
    gp = held(kernel, NOISE).fit(table, Y[:20])
    assert gp.term_names_ == [
        "trend",
        "Periodic(day)",
        "Matern(x, y) #1",
        "Matern(x, y) #2",
        "Constant",
        "RBF(4 columns)",
        "Matern(x, y) * (RBF(depth) + Constant)",
        "RBFKernel",
        "LinearKernel",
        "Deep",
    ]
    means, _ = gp.predict_terms(table)
    assert means.shape == (20, 10)
    np.testing.assert_allclose(means.sum(1), gp.predict(table))
