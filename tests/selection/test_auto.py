"""`backend="auto"` takes each backend where that one predicts best."""

import numpy as np
import pytest

from scalegp import GPRegressor
from scalegp.kernels import RBF, Matern
from tests.helpers import held

N_QUERIES = 1000


class Task:
    """Noisy rows of a known function on the unit cube."""

    def __init__(self, function, n_rows, width, noise_std):
        rng = np.random.default_rng(0)
        self.X = rng.uniform(size=(n_rows, width))
        self.y = function(self.X) + noise_std * rng.standard_normal(n_rows)
        self.queries = rng.uniform(size=(N_QUERIES, width))
        self.truth = function(self.queries)

    def error(self, gp):
        """The RMSE against the function itself, which noise would otherwise hide."""
        return np.sqrt(np.mean((gp.predict(self.queries) - self.truth) ** 2))

    def error_of_rival(self, gp, backend):
        """That of another backend with the same hyperparameters."""
        return self.error(held(gp.kernel_, gp.noise_, backend, "constant").fit(self.X, self.y))


def ripples(frequency):
    return lambda X: np.sin(frequency * X[:, 0]) * np.cos(frequency * X[:, 1])


def swell(X):
    return np.sin(3 * X).sum(axis=1)


def assert_chose(gp, backend):
    assert gp.backend_.name == backend
    assert f"Backend {backend}, as" in gp.summary()


def test_few_rows_get_the_exact_gp():
    # Too many rows for 512 inducing points, and too many inputs for near neighbours.
    task = Task(lambda X: np.sin(6 * X).sum(axis=1), 1500, width=6, noise_std=0.05)
    gp = held(RBF(0.5, 4.0), 0.0025, "auto", "constant").fit(task.X, task.y)
    assert_chose(gp, "exact")
    assert task.error(gp) < 0.9 * task.error_of_rival(gp, "vecchia")
    assert task.error(gp) < 0.9 * task.error_of_rival(gp, "svgp")


def test_fine_detail_on_a_map_gets_vecchia():
    task = Task(ripples(55), 4000, width=2, noise_std=0.02)
    gp = held(Matern(2.5, 0.06, 0.5), 4e-4, "auto", "constant").fit(task.X, task.y)
    assert_chose(gp, "vecchia")
    assert task.error(gp) < task.error_of_rival(gp, "svgp") / 2


def test_a_smooth_noisy_function_of_many_inputs_gets_svgp():
    task = Task(swell, 13_000, width=8, noise_std=0.3)
    gp = held(RBF(1.0, 4.0), 0.09, "auto", "constant").fit(task.X, task.y)
    assert_chose(gp, "svgp")
    assert task.error(gp) < 0.8 * task.error_of_rival(gp, "vecchia")


def test_a_million_rows_of_fine_detail_are_refused_by_exact_and_get_vecchia():
    task = Task(ripples(150), 10**6, width=2, noise_std=0.1)
    with pytest.raises(MemoryError, match=r"1,000,000 rows.*8 TB.*svgp"):
        GPRegressor(Matern(), backend="exact").fit(task.X, task.y)
    gp = GPRegressor(Matern(2.5), error_bars="uniform").fit(task.X, task.y)
    assert_chose(gp, "vecchia")
    # Inducing points cannot follow some 2,000 crests and troughs: their error is near 0.5.
    assert task.error(gp) < 0.03
