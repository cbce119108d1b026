"""Seeded changes to the data that must not change the answer, on every backend."""

import numpy as np
import pytest

from scalegp.backends import Vecchia
from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, small


@pytest.fixture(params=range(4))
def case(request, name):
    """Rows of a random size and width, points, and a maker of models in any units."""
    rng = np.random.default_rng(request.param)
    count, width = [1, 3, 20, 60][request.param], rng.integers(1, 5)
    X, points, scales = (
        rng.normal(size=(count, width)),
        rng.normal(size=(9, width)),
        rng.uniform(0.5, 2, width),
    )

    def model(stretch=1.0, shift=0.0, unit=1.0):
        backend = Vecchia(n_neighbors=200) if name == "vecchia" else small(name)
        if "inducing" in backend.get_params():
            backend.inducing = points[:6] * stretch + shift
        return held(Matern(1.5, scales * stretch, unit**2), 0.1 * unit**2, backend, "constant")

    return X, rng.normal(size=count), points, model, rng


def test_units(case):
    X, y, points, model, rng = case
    stretch, unit = 10 ** rng.uniform(-8, 8, X.shape[1]), 10 ** rng.uniform(-8, 8)
    shift = 1000 * stretch * rng.normal(size=X.shape[1])
    gp = model(stretch, shift, unit).fit(X * stretch + shift, (y + 300) * unit)
    mean, std = gp.predict(points * stretch + shift, True)
    assert_agree([mean / unit - 300, std / unit], model().fit(X, y).predict(points, True), 1e-6)


def test_row_order(case):
    X, y, points, model, rng = case
    order = rng.permutation(len(y))
    first, second = model().fit(X, y), model().fit(X[order], y[order])
    assert_agree(first.predict(points, True), second.predict(points, True), 1e-8)
    assert first.log_evidence_ == pytest.approx(second.log_evidence_, abs=1e-7)


def test_two_copies_of_each_row_are_one_with_half_the_noise(case, name):
    X, y, points, model, _ = case
    twice = model().fit(np.r_[X, X], np.r_[y, y]).predict(points, True, latent=True)
    once = model().set_params(noise=0.05).fit(X, y).predict(points, True, latent=True)
    if name == "fitc":  # it counts what its points miss as independent noise in each copy
        assert (twice[1] <= once[1] + 1e-9).all()
    else:
        assert_agree(twice, once, 1e-7)
