"""A fit says when it stalled, ended on a bound, or has been outgrown by later rows."""

import numpy as np
import pytest

from scalegp import GPRegressor
from scalegp._numerics.optimize import fisher_scoring, lbfgs
from scalegp._numerics.parameters import Parameter, ParameterVector, as_tensor
from scalegp.kernels import RBF, Matern
from tests.helpers import small, wavy


@pytest.mark.parametrize("optimiser", [lbfgs, fisher_scoring])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_search_that_cannot_follow_its_gradient_has_not_converged(optimiser, sign):
    vector = ParameterVector([Parameter(as_tensor([3.0]).requires_grad_())], 1)

    def objective():
        (x,) = vector.get()
        results = -500 * x**2, np.array([-1000 * x * sign]), np.array([[1000.0]])
        return results[:2] if optimiser is lbfgs else (vector.get(), *results)

    trace = optimiser(objective, vector, max_iter=50, tolerance=1e-4)
    assert (trace.converged, trace.stalled) == (sign > 0, sign < 0)
    assert vector.get() == pytest.approx(0 if sign > 0 else 3, abs=1e-3)


def test_a_harmless_bound_is_in_the_summary():
    X, y = wavy(60, noise=0)
    summary = " ".join(GPRegressor(RBF()).fit(X, y).summary().split())
    assert "the noise on its lower bound: the rows look free of noise" in summary
    assert "bound" not in GPRegressor(RBF()).fit(*wavy(60)).summary()


@pytest.mark.filterwarnings("ignore:The fit is flat")
def test_a_bound_that_holds_the_fit_back_draws_a_warning(rng):
    x = np.r_[rng.uniform(0, 1, 100), rng.uniform(1e5, 1e5 + 1, 100)][:, None]
    with pytest.warns(UserWarning, match="RBF's lengthscale on its lower bound.*starting value"):
        GPRegressor(RBF(1.0), noise=0.01).fit(x, np.sin(40 * x[:, 0]))


@pytest.mark.filterwarnings("ignore:The fit is flat")
@pytest.mark.parametrize("step", [997, 10])
def test_outgrown_hyperparameters_draw_one_warning(name, step):
    X, y = wavy(1000)
    gp = GPRegressor(backend=small(name)).partial_fit(X[:3], y[:3])

    def feed():
        for start in range(3, 1000 if step > 10 else 300, step):
            gp.partial_fit(X[start : start + step], y[start : start + step])

    with pytest.warns(UserWarning, match="no longer fit the new rows.*call fit") as caught:
        feed()
    assert len(caught) == 1


def test_a_stream_is_quiet_until_it_drifts(name):
    X, y = wavy(1000)
    gp = GPRegressor(Matern(), backend=small(name)).partial_fit(X[:130], y[:130])
    for start in range(130, 1000, 290):
        gp.partial_fit(X[start : start + 290], y[start : start + 290])
    with pytest.warns(UserWarning, match="95% intervals cover"):
        gp.partial_fit(*wavy(200, seed=1, noise=0.4))
