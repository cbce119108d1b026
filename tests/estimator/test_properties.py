"""Seeded changes to the data that must not change the answer, on every backend."""

import numpy as np
import pytest

from scalegp.backends import Vecchia
from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, laid_out, small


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


# Above, Vecchia has every row as a neighbour, and is exact. Below it has a few of 300.

SCALES = np.array([0.2, 0.5])
POINTS = np.random.default_rng(1).uniform(size=(30, 2))


def few_neighbours(k=6, scales=SCALES, variance=1.0, noise=0.1, mean="zero"):
    backend = Vecchia(n_neighbors=4, n_predict_neighbors=k)
    return held(Matern(1.5, scales, variance), noise, backend, mean)


@pytest.fixture(params=["uniform", "clustered"])
def many_rows(request):
    X, y = laid_out(request.param, 300)
    exact = few_neighbours().set_params(backend="exact").fit(X, y)
    assert np.abs(few_neighbours().fit(X, y).predict(POINTS) - exact.predict(POINTS)).max() > 0.02
    return X, y


def test_units_with_few_neighbours(many_rows):
    X, y = many_rows
    stretch = np.array([1e-6, 1e5])
    shift = 1000 * stretch
    unit = 1e4
    plain = few_neighbours(mean="constant").fit(X, y)
    gp = few_neighbours(6, SCALES * stretch, unit**2, 0.1 * unit**2, "constant")
    gp.fit(X * stretch + shift, (y + 300) * unit)
    mean, std = gp.predict(POINTS * stretch + shift, True)
    assert_agree([mean / unit - 300, std / unit], plain.predict(POINTS, True), 1e-6)
    assert gp.log_evidence_ + len(y) * np.log(unit) == pytest.approx(plain.log_evidence_, abs=1e-5)


def test_row_order_with_few_neighbours_moves_the_evidence_but_no_prediction(many_rows, rng):
    X, y = many_rows
    order = rng.permutation(len(y))
    first = few_neighbours().fit(X, y)
    second = few_neighbours().fit(X[order], y[order])
    assert_agree(first.predict(POINTS, True), second.predict(POINTS, True), 1e-8)
    assert 1e-3 < abs(first.log_evidence_ - second.log_evidence_) < 0.05 * len(y)


def test_two_copies_of_few_neighbours_are_one_with_half_the_noise(many_rows):
    X, y = many_rows
    twice = few_neighbours(k=6).fit(np.r_[X, X], np.r_[y, y]).predict(POINTS, True, latent=True)
    once = few_neighbours(k=6, noise=0.05).fit(X, y).predict(POINTS, True, latent=True)
    assert_agree(twice, once, 1e-7)


def test_more_neighbours_never_raise_the_variance_and_the_exact_gp_has_the_least(many_rows):
    models = [few_neighbours(k) for k in (2, 6, 40)]
    models.append(few_neighbours().set_params(backend="exact"))
    stds = np.array([gp.fit(*many_rows).predict(POINTS, True)[1] for gp in models])
    assert (np.diff(stds, axis=0) < 1e-9).all()
    assert (np.diff(stds.mean(axis=1)) < 0).all()
