"""`mean=[columns]`, and the standard errors of a trend."""

import numpy as np
import pandas as pd
import pytest

from scalegp import GPRegressor, load
from scalegp.backends import Vecchia
from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, small, wave, wavy

X, noisy = wavy(150, d=4)
TABLE = pd.DataFrame(X * [1, 100, 0.01, 1] + [0, 500, 0, 0], columns=["x", "depth", "pH", "y"])
y = noisy + 0.02 * TABLE.depth - 30 * TABLE.pH


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=150), "vfe"], ids=str)
def test_slopes_and_their_errors_are_those_of_generalised_least_squares(backend, tmp_path):
    kernel = Matern(1.5, 0.4, 1.0, columns=[0, 3])
    held(kernel, 0.01, backend, ["pH", 1]).fit(TABLE, y).save(tmp_path / "model.sgp")
    gp = load(tmp_path / "model.sgp")
    H = np.c_[np.ones(150), TABLE.pH, TABLE.depth]
    inverse = np.linalg.inv(kernel(TABLE.to_numpy()) + 0.01 * np.eye(150))
    covariance = np.linalg.inv(H.T @ inverse @ H)
    assert gp.trend_names_ == ["intercept", "pH", "depth"]
    np.testing.assert_allclose(gp.trend_, covariance @ H.T @ inverse @ y, rtol=1e-3)
    np.testing.assert_allclose(gp.trend_std_, covariance.diagonal() ** 0.5, rtol=1e-3)


@pytest.mark.parametrize("name", ["exact", "rff", "vecchia"])
def test_a_chosen_kernel_takes_the_other_columns(name):
    gp = GPRegressor(mean=["depth", "pH"], backend=small(name)).fit(TABLE, y)
    assert not any("depth" in term or "pH" in term for term in gp.term_names_)
    assert (np.abs(gp.trend_[1:] - [0.02, -30]) < 3 * gp.trend_std_[1:]).all()
    assert "depth 0.0" in gp.summary()
    assert np.abs(gp.predict(TABLE) - (y - noisy + wave(X))).mean() < 0.08


def test_slopes_that_the_rows_cannot_tell_have_infinite_errors():
    gp = held(Matern(), 0.01, mean=["depth", "pH", "x"]).fit(TABLE.assign(pH=TABLE.depth * 2), y)
    assert np.isinf(gp.trend_std_).tolist() == [False, True, True, False]


def test_on_the_globe_the_position_has_three_slopes_or_none():
    places = TABLE[["x", "y", "depth"]] * [40, 40, 1]
    gp = GPRegressor(mean=["depth"], geographic=True).fit(places, y)
    assert gp.trend_names_ == ["intercept", "depth"]
    assert_agree(gp.trend_[1], 0.02, 0.002)
    assert len(GPRegressor(mean=["x", "y"], geographic=True).fit(places, y).trend_names_) == 4
    with pytest.raises(ValueError, match="List both"):
        GPRegressor(mean=["y"], geographic=True).fit(places, y)


@pytest.mark.parametrize(("mean", "message"), [(["z"], "not a column"), (["x", 0], "twice")])
def test_bad_columns_are_named(mean, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(mean=mean).fit(TABLE, y)
