"""Ranges within which a kernel's numbers are learned."""

import numpy as np
import pytest

from scalegp import GPRegressor, load
from scalegp.kernels import RBF, Constant, Linear, Matern, Periodic, Polynomial, RationalQuadratic
from tests.helpers import assert_agree, held, small, wavy

UNIT_X, UNIT_Y = wavy(120)
X = 1000 * UNIT_X
y = 50 * UNIT_Y


def test_learning_stays_within_bounds_in_the_users_units(name, tmp_path):
    bounds = {"lengthscale": (100, 250), "variance": (4000, None)}
    gp = GPRegressor(RBF(bounds=bounds), backend=small(name)).fit(X, y)
    assert gp.kernel_.lengthscale.min() >= 100
    assert gp.kernel_.lengthscale.max() == pytest.approx(250)
    assert gp.kernel_.variance == pytest.approx(4000)
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert loaded.kernel_.bounds == gp.kernel_.bounds == bounds
    assert_agree(loaded.predict(X), gp.predict(X), 1e-7)


def test_a_bound_that_binds_gives_the_fit_with_that_number_held():
    bounded = GPRegressor(Matern(lengthscale=50.0, bounds={"lengthscale": (10, 150)})).fit(X, y)
    fixed = GPRegressor(Matern(lengthscale=150.0, fixed="lengthscale")).fit(X, y)
    assert bounded.log_evidence_ == pytest.approx(fixed.log_evidence_, abs=0.01)


def test_bounds_that_do_not_bind_change_nothing():
    bounded = GPRegressor(RBF(bounds={"lengthscale": (1, 1e5)})).fit(X, y)
    free = GPRegressor(RBF()).fit(X, y)
    np.testing.assert_allclose(bounded.kernel_.lengthscale, free.kernel_.lengthscale, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The fit is flat")
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("kind", "number", "low", "high"),
    [
        (RBF, "lengthscale", [10, 900], [200, 1000]),
        (RationalQuadratic, "alpha", 3, 4),
        (Periodic, "period", 3000, 3100),
        (Periodic, "lengthscale", 0.7, 0.8),
        (Polynomial, "offset", 1, 2),
        (Linear, "variance", 5, 6),
        (Constant, "variance", 5, 6),
    ],
)
def test_every_number_starts_and_stays_within_its_range(kind, number, low, high, optimize):
    gp = GPRegressor(kind(bounds={number: (low, high)}), optimize=optimize).fit(X, y)
    value = np.asarray(getattr(gp.kernel_, number))
    assert ((low <= value) & (value <= high)).all()


def test_a_missing_number_outside_a_fit_is_the_nearest_to_one():
    assert_agree(RBF(bounds={"variance": (3, 4)})(UNIT_X), RBF(1, 3)(UNIT_X), 1e-12)


def test_a_period_is_searched_for_within_its_range(rng):
    x = rng.uniform(0, 100, size=(250, 1))
    waves = 3 * np.sin(2 * np.pi * x[:, 0] / 23) + np.sin(2 * np.pi * x[:, 0] / 7.3)
    gp = held(Periodic(bounds={"period": (5, 10)}), 1.0).fit(x, waves)
    assert gp.kernel_.period == pytest.approx(7.3, rel=0.02)


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
def test_a_learned_rotation_keeps_its_length_scales_within_bounds(backend, rng):
    points = rng.uniform(size=(600, 2))
    normal = np.array([0.8, 0.6])
    ridge = np.sin(12 * points @ normal) + 0.05 * rng.standard_normal(600)
    kernel = RBF(rotation="learn", bounds={"lengthscale": (0.05, 1.5)})
    fitted = GPRegressor(kernel, backend=backend).fit(points, ridge).kernel_
    assert fitted.lengthscale.max() == pytest.approx(1.5)
    assert abs(fitted.rotation[fitted.lengthscale.argmin()] @ normal) > 0.999


def test_on_the_globe_bounds_are_in_kilometres():
    kernel = Matern(bounds={"lengthscale": (5, 20)})
    gp = GPRegressor(kernel, geographic=True).fit(UNIT_X, y)
    assert_agree(gp.kernel_.lengthscale, [20, 20], 1e-9)


def test_a_warm_start_follows_changed_bounds():
    kernel = RBF(bounds={"lengthscale": (np.array([10, 20]), 200)})
    gp = GPRegressor(kernel, warm_start=True).fit(X, y).fit(X, y)
    assert gp.kernel_.lengthscale.max() == pytest.approx(200)
    gp.set_params(kernel__bounds={"lengthscale": (np.array([10, 20]), 150)}).fit(X, y)
    assert gp.kernel_.lengthscale.max() == pytest.approx(150)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBF(bounds={"period": (1, 2)}), r"\['period'\] in bounds=. Choose from"),
        (RBF(bounds={"rotation": (1, 2)}), "in bounds="),
        (Matern(bounds={"nu": (1, 2)}), "in bounds="),
        (Polynomial(offset=0, bounds={"offset": (1, 2)}), "in bounds="),
        *(
            (RBF(bounds={"variance": pair}), r"variance must be \(low, high\)")
            for pair in [(2, 1), (1, 1), (-1, 1), (np.nan, 1), 3, (1, 2, 3), "ab", "fixed"]
        ),
        (RBF(bounds={"variance": ([1, 2], 3)}), "Give one number"),
        (RBF(bounds={"lengthscale": ([1, 2, 3], 9)}), "each of its 2 columns"),
        (RBF(5.0, bounds={"lengthscale": ([1, 2], 9)}), "its columns share"),
        (RBF(5.0, bounds={"lengthscale": (1, 2)}), "is 5.0, which is outside its bounds"),
    ],
)
def test_bad_bounds_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(kernel).fit(X, y)


def test_bounds_must_be_a_dict():
    with pytest.raises(TypeError, match="must be a dict"):
        GPRegressor(RBF(bounds=(1, 2))).fit(X, y)
