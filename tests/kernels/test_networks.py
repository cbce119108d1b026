import numpy as np
import pytest
import torch

from scalegp import GPRegressor
from scalegp.kernels import ArcCosine
from tests.helpers import wavy

X = np.array([[0.5, 0.1], [0.4, 0.3], [-0.6, 0.2], [0.0, -0.7]])


def of_wide_networks(order, depth, rng, width=600, count=100):
    """The covariance of their outputs given the last layer, and the products of their gradients."""
    kernels = np.zeros((2, count, len(X), len(X)))
    for draw in range(count):
        units = torch.tensor(np.c_[X, np.full(len(X), 0.3**0.5)], requires_grad=True)
        layers = []
        for size in [width] * depth + [1]:
            sums = units @ torch.tensor(rng.standard_normal((units.shape[1], size)))
            layers.append((units, sums))
            units = (2 / width) ** 0.5 * (sums > 0) * sums**order
        products = [(inputs @ inputs.T).detach().numpy() for inputs, _ in layers]
        slopes = torch.autograd.grad(sums.sum(), [sums for _, sums in layers])
        kernels[0, draw] = products[-1]
        kernels[1, draw] = sum(a * (b @ b.T).numpy() for a, b in zip(products, slopes, strict=True))
    return kernels


@pytest.mark.parametrize(("order", "depth"), [(0, 2), (1, 1), (1, 3), (2, 1), (2, 2)])
def test_it_is_the_limit_of_wide_networks(order, depth, rng):
    for tangent, draws in enumerate(of_wide_networks(order, depth, rng)[: 1 + bool(order)]):
        kernel = ArcCosine(order, 0.3, depth=depth, tangent=bool(tangent))
        errors = draws.std(0) / len(draws) ** 0.5
        assert (abs(kernel(X) - draws.mean(0)) < 4 * errors).all()
        assert errors.max() < 0.05 * draws.mean(0).max()


def test_a_deep_one_is_learned_and_has_gradients():
    X, y = wavy(100)
    gp = GPRegressor(ArcCosine(depth=3, tangent=True)).fit(X, y)
    assert gp.score(*wavy(100, seed=1)) > 0.95
    assert np.isfinite(gp.predict_gradient(X[:3])).all()
    _, covariance = gp.predict(X[:5], return_cov=True)
    np.testing.assert_allclose(gp.predict(X[:5], True)[1] ** 2, covariance.diagonal())


@pytest.mark.parametrize("settings", [{"depth": 0}, {"order": 0, "tangent": True}])
def test_refusals(settings):
    with pytest.raises(ValueError, match=r"depth|tangent"):
        ArcCosine(**settings)(X)
