import numpy as np
import pytest
import torch

from scalegp import GPRegressor
from scalegp.backends import Vecchia
from scalegp.features import RandomFourier
from scalegp.kernels import Anova, Matern
from scalegp.kernels._kernel import bind_alone
from tests import oracles
from tests.helpers import NAMES, assert_agree, held, small

rng = np.random.default_rng(0)
X = rng.uniform(size=(150, 3)) * [1, 10, 1]
y = np.sin(4 * X[:, 0]) + abs(X[:, 1] - 4) / 5 + 0.05 * rng.standard_normal(150)
KERNEL = Anova([0.3, 4.0, 2.0], [0.7, 0.4, 0.1], 1.5)


def dense(A, B=None):
    gaps = abs(A[:, None] - (A if B is None else B)) / KERNEL.lengthscale
    return 1.5 * (1 + KERNEL.weight * np.expm1(-gaps)).prod(-1)


def test_the_matrix_of_many_rows_is_the_formula():
    A = rng.uniform(size=(900, 3))
    assert_agree(KERNEL(A, A[:700]), dense(A, A[:700]), 1e-12)


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=150, n_predict_neighbors=150)])
def test_predictions_match_the_dense_formula(backend):
    gp = held(KERNEL, 0.01, backend).fit(X, y)
    mean, covariance, evidence = oracles.exact(dense, X, y, 0.01, X[:5] + 0.1)
    expected = mean, np.sqrt(covariance.diagonal())
    assert_agree(gp.predict(X[:5] + 0.1, True, latent=True), expected, 1e-6)
    assert gp.log_evidence_ == pytest.approx(evidence)
    np.testing.assert_array_equal(gp.kernel_.weight, KERNEL.weight)


def test_batches_of_points_have_the_right_gradient():
    covariance, _ = bind_alone(KERNEL, torch.from_numpy(X), None)
    A, B = torch.from_numpy(X[:8]).reshape(2, 4, 3), torch.from_numpy(X[8:13])
    assert torch.autograd.gradcheck(covariance.matrix, (A.requires_grad_(), B.requires_grad_()))


def test_the_spectrum_gives_the_kernel():
    features = RandomFourier(KERNEL, 2**16, random_state=0).fit_transform(X[:30])
    np.testing.assert_allclose(features @ features.T, dense(X[:30]), atol=0.03)


def test_paths_have_the_moments_of_the_posterior():
    gp = held(KERNEL, 0.01, "exact").fit(X[:20], y[:20])
    mean, std = gp.predict(X[20:30], True, latent=True)
    draws = gp.sample_paths(2000, random_state=0)(X[20:30])
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.1 * std.max())
    np.testing.assert_allclose(draws.std(1), std, rtol=0.2)


@pytest.mark.parametrize(
    ("name", "n_columns"),
    [*((name, 2) for name in NAMES), ("exact", 1), ("vecchia", 1), ("vfe", 1)],
)
def test_each_backend_learns_it(name, n_columns):
    inputs, target = X[:, :n_columns], y - (n_columns == 1) * abs(X[:, 1] - 4) / 5
    gp = GPRegressor(Anova(), backend=small(name)).fit(inputs[:110], target[:110])
    assert gp.evaluate(inputs[110:], target[110:]).rmse < 0.3 * target.std()


def test_it_beats_a_matern_on_a_sum_of_steps():
    inputs = np.random.default_rng(1).uniform(size=(400, 6))
    target = (inputs > 0.5).sum(1) + 0.1 * np.random.default_rng(2).standard_normal(400)
    anova, matern = (
        GPRegressor(kernel).fit(inputs[:200], target[:200]).evaluate(inputs[200:], target[200:])
        for kernel in (Anova(), Matern(1.5))
    )
    assert anova.rmse < 0.6 * matern.rmse


def test_weights_may_be_shared_and_bounded():
    weight = GPRegressor(Anova(weight=0.7, bounds={"weight": (0.6, 0.8)})).fit(X, y).kernel_.weight
    assert isinstance(weight, float)
    assert weight == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (Anova(weight=1.0), {}, "below 1"),
        (Anova(weight=0.0), {}, "positive"),
        (Anova(weight=[0.5, 0.5]), {}, "each of its 3 columns"),
        (Anova(weight=0.5, bounds={"weight": (0.6, 1)}), {}, "within its bounds"),
        (Anova(bounds={"weight": (1, 2)}), {}, "lower bound"),
        (Anova(), {"geographic": True}, "longitude and latitude"),
    ],
)
def test_bad_settings_are_refused(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(kernel, **options).fit(X, y)
