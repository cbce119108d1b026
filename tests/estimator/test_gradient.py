"""`predict_gradient` against central differences of `predict`."""

import numpy as np
import pandas as pd
import pytest

from scalegp import GPRegressor
from scalegp.kernels import Matern
from tests.helpers import held, small, wavy
from tests.tables.shops import shops

X, y = wavy(120)
UNITS = np.array([1000.0, 0.01])
POINTS = wavy(8, seed=1)[0]


def differences(gp, points, steps, **more):
    slopes = [
        (gp.predict(points + step, **more) - gp.predict(points - step, **more)) / (2 * step.sum())
        for step in np.diag(steps)
    ]
    return np.stack(slopes, -1)


def assert_matches(gp, points, steps, **more):
    expected = differences(gp, points, steps, **more) * steps
    found = gp.predict_gradient(points, **more) * steps
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_it_is_in_the_users_units_on_each_backend(name):
    gp = held(Matern(2.5, 0.4 * UNITS, 100.0), 1.0, small(name), "linear").fit(X * UNITS, 10 * y)
    assert_matches(gp, POINTS * UNITS, 1e-6 * UNITS)


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        ({"transform": "log"}, {}),
        ({"transform": "log"}, {"latent": True}),
        ({"likelihood": "poisson"}, {"exposure": 3.0}),
        ({"geographic": True}, {}),
    ],
)
def test_it_follows_the_mean_through_a_link_or_onto_the_globe(settings, more):
    gp = GPRegressor(Matern(2.5), **settings).fit(X, np.ceil(3 * np.exp(y)))
    assert_matches(gp, POINTS, np.full(2, 1e-5), **more)


def test_several_outputs_have_one_each():
    Y = np.c_[y, np.exp(-y + 0.1 * np.sin(999 * X[:, 0]))]
    Y[60:, 1] = np.nan
    gp = GPRegressor(Matern(2.5), transform=[None, "log"]).fit(X, Y)
    assert gp.predict_gradient(POINTS).shape == (8, 2, 2)
    assert_matches(gp, POINTS, np.full(2, 1e-5))


def test_in_a_table_it_is_per_day_and_nan_for_categories_and_gaps():
    gp = GPRegressor(Matern(2.5)).fit(*shops(150))
    rows, _ = shops(30, seed=1)
    gradient = gp.predict_gradient(rows)
    hour = pd.Timedelta(hours=1)
    later, earlier = (gp.predict(rows.assign(day=rows.day + step)) for step in (hour, -hour))
    complete = rows["size"].notna().to_numpy()
    np.testing.assert_allclose(gradient[complete, 2], 12 * (later - earlier)[complete], rtol=1e-3)
    assert np.isnan(gradient[:, 1]).all()
    assert (np.isnan(gradient[:, 0]) == ~complete).all()
