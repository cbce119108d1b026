"""However the rows are laid out, Vecchia stays close to the exact GP with the same kernel."""

import numpy as np
import pytest

from benchmarks.surveys import drawn, krige, matern
from scalegp.kernels import Matern
from tests.helpers import held

N_ROWS = 1200


def uniform(rng):
    return rng.uniform(0, 10, (N_ROWS, 2))


def clustered(rng):
    return rng.uniform(0, 10, (20, 2)).repeat(N_ROWS // 20, 0) + rng.normal(0, 0.1, (N_ROWS, 2))


def lines(rng):
    return np.c_[rng.uniform(0, 10, N_ROWS), 1 + 2.0 * rng.integers(5, size=N_ROWS)]


def repeats(rng):
    return rng.uniform(0, 10, (600, 2))[(600 * rng.uniform(size=N_ROWS) ** 4).astype(int)]


def lattice(rng):
    return np.stack(np.meshgrid(np.linspace(0, 10, 120), np.linspace(0, 10, 10)), -1).reshape(-1, 2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("pattern", [uniform, clustered, lines, repeats, lattice])
def test_the_error_is_within_15_percent_of_the_exact_gps(pattern, seed):
    rng = np.random.default_rng([seed, 1])
    nu = (0.5, 1.5, 2.5)[rng.integers(3)]
    lengthscale, noise_std = np.exp(rng.uniform(np.log([1, 0.03]), np.log([5, 1])))
    queries = rng.uniform(0, 10, (400, 2))
    survey = drawn(matern(nu, lengthscale), pattern(rng), queries, noise_std, rng)
    gp = held(Matern(nu, lengthscale, 1.0), noise_std**2, "vecchia").fit(survey.X, survey.y)
    assert survey.rmse(gp.predict(queries)) < 1.15 * survey.rmse(survey.reference[1])


def test_each_term_of_a_sum_reaches_the_prediction(rng):
    broad, fine = matern(2.5, 4.0), matern(1.5, 0.05, 0.1)

    def both(A, B):
        return broad(A, B) + fine(A, B)

    survey = drawn(both, clustered(rng), rng.uniform(0, 10, (400, 2)), 0.05, rng)
    kernel = Matern(2.5, 4.0, 1.0) + Matern(1.5, 0.05, 0.1)
    gp = held(kernel, 0.05**2, "vecchia").fit(survey.X, survey.y)
    exact = krige(both, survey.X, survey.y, 0.05**2, survey.X_test)
    assert survey.rmse(gp.predict(survey.X_test)) < 1.1 * survey.rmse(exact)
