"""Vecchia with far fewer neighbours than rows, against its definition on dense matrices."""

import numpy as np
import pytest

from scalegp.backends import Vecchia
from scalegp.kernels import Matern
from tests import oracles
from tests.helpers import LAYOUTS, assert_agree, held, laid_out

N_ROWS = 300
SEED = 3
SCALES = np.array([0.2, 0.7])
QUERIES = np.random.default_rng(1).uniform(-0.1, 1.1, (25, 2))
N_TREND_COLUMNS = {"zero": 0, "constant": 1, "linear": 3}


def trend_columns(X, mean):
    return np.c_[np.ones(len(X)), X][:, : N_TREND_COLUMNS[mean]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("nu", "mean"), [(0.5, "zero"), (1.5, "constant"), (2.5, "linear"), (1.2, "linear")]
)
def test_likelihood_trend_and_predictions_equal_the_definition(layout, nu, mean):
    X, y = laid_out(layout, N_ROWS)
    # Copies of a row are equally near, so they must be alike for the choice among them not to show.
    _, first, copy_of = np.unique(X, axis=0, return_index=True, return_inverse=True)
    y = y[first][copy_of.ravel()]
    known = 0.05 * X[:, 0] ** 2
    backend = Vecchia(n_neighbors=4, n_predict_neighbors=7, pooling="none")
    gp = held(Matern(nu, SCALES, 1.3), 0.02, backend, mean, random_state=SEED).fit(
        X, y, noise_var=known
    )

    ranks = np.random.default_rng([SEED, 1]).permutation(N_ROWS)
    oracle = oracles.DenseVecchia(nu, SCALES, 1.3, X, y, 0.02 + known, trend_columns(X, mean))
    evidence, beta, information = oracle.likelihood(ranks, k=4)
    assert gp.log_evidence_ == pytest.approx(evidence, abs=1e-5)
    if mean == "linear":
        assert_agree(gp.trend_, beta, 1e-6)

    expected = oracle.predict(QUERIES, trend_columns(QUERIES, mean), 7, beta, information)
    predicted, std = gp.predict(QUERIES, return_std=True, latent=True)
    assert_agree([predicted, std**2], expected, 1e-6)

    # Far from the exact GP, so that this does test the approximation.
    exact = held(gp.kernel_, 0.02, "exact", mean).fit(X, y, noise_var=known)
    assert abs(exact.log_evidence_ - evidence) > 0.5
    assert np.abs(exact.predict(QUERIES) - predicted).max() > 0.01


def test_repeated_inputs_with_different_targets_all_count_in_a_prediction():
    X, y = laid_out("repeated", N_ROWS)
    # Two pools are all three copies of the two nearest inputs.
    gp = held(Matern(1.5, SCALES, 1.3), 0.02, Vecchia(n_predict_neighbors=2)).fit(X, y)
    noise = np.full(N_ROWS, 0.02)
    oracle = oracles.DenseVecchia(1.5, SCALES, 1.3, X, y, noise, trend_columns(X, "zero"))
    expected = oracle.predict(QUERIES, trend_columns(QUERIES, "zero"), 6, np.zeros(0), np.eye(0))
    predicted, std = gp.predict(QUERIES, return_std=True, latent=True)
    assert_agree([predicted, std**2], expected, 1e-6)
