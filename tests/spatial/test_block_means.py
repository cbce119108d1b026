import numpy as np
import pandas as pd
import pytest
import xarray

from scalegp import GPRegressor, spatial
from scalegp.backends import Vecchia
from scalegp.kernels import Matern
from scalegp.spatial import _block_means
from tests import oracles
from tests.helpers import assert_agree, held, wavy
from tests.spatial.files import box, collection

X, y = wavy(60)
KERNEL = Matern(0.5, 0.3, 1.0)
SQUARE = box(0.2, 0.3, 0.6, 0.5)
POINTS = np.reshape(
    np.meshgrid(np.arange(0.225, 0.6, 0.05), np.arange(0.325, 0.5, 0.05)), (2, -1)
).T


def dense(points):
    ones = {"H": np.ones((60, 1)), "H_test": np.ones((len(points), 1))}
    return oracles.exact(KERNEL, X, y, 0.04, points, **ones)[:2]


def test_polygons_and_points_have_the_dense_formulas_mean_and_variance():
    gp = held(KERNEL, 0.04, mean="constant").fit(X, y)
    found = spatial.block_means(gp, {"field": SQUARE, "probes": POINTS}, resolution=0.05)
    mean, covariance = dense(POINTS)
    assert list(found.index) == ["field", "probes"]
    assert_agree(found[["mean", "std"]], [[mean.mean(), np.sqrt(covariance.mean())]] * 2, 1e-9)
    assert_agree(found["area"], [0.08, np.nan], 1e-12)
    fine = spatial.block_means(gp, collection(field=SQUARE)).loc["field"]
    assert_agree(fine, found.loc["field"], 0.01)


def test_a_logarithm_gives_the_moments_of_a_sum_of_lognormals():
    gp = held(KERNEL, 0.04, mean="constant", transform="log").fit(X, np.exp(y))
    mean, covariance = dense(POINTS)
    each = np.exp(mean + (covariance.diagonal() + 0.04) / 2)
    variance = np.mean(np.outer(each, each) * np.expm1(covariance))
    found = spatial.block_means(gp, POINTS).iloc[0]
    assert_agree(found[["mean", "std"]], [each.mean(), np.sqrt(variance)], 1e-6)


def test_counts_give_the_mean_rate():
    gp = GPRegressor(Matern(1.5), likelihood="poisson").fit(X, np.round(3 * np.exp(y)))
    rates = np.exp(gp.sample_y(POINTS, 20_000, latent=True)).mean(0)
    found = spatial.block_means(gp, [POINTS]).iloc[0]
    np.testing.assert_allclose(found[["mean", "std"]], [rates.mean(), rates.std()], rtol=0.03)


def test_a_region_of_very_many_points_has_nearly_the_same_std(monkeypatch):
    gp, whole = held(KERNEL, 0.04, mean="constant").fit(X, y), box(0, 0, 1, 1)
    exact = spatial.block_means(gp, whole, 0.02)
    monkeypatch.setattr(_block_means, "_POINTS_AT_ONCE", 100)
    monkeypatch.setattr(_block_means, "_POINTS_AMONG_MANY_ROWS", 250)
    monkeypatch.setattr(_block_means, "_FAR_POINTS", 800)
    np.testing.assert_allclose(spatial.block_means(gp, whole, 0.02), exact, rtol=0.1)


def test_vecchias_intervals_cover_simulated_truths(rng):
    sites = rng.uniform(size=(500, 2))
    corners = np.reshape(np.meshgrid(*[np.arange(5) / 5] * 2), (2, -1)).T
    offsets = np.reshape(np.meshgrid(*[np.arange(0.02, 0.2, 0.04)] * 2), (2, -1)).T
    blocks = corners[:, None] + offsets
    root = np.linalg.cholesky(KERNEL(np.vstack([sites, *blocks])))
    is_covered, found = [], None
    for field in (root @ rng.standard_normal((len(root), 40))).T:
        gp = held(KERNEL, 0.04, Vecchia(n_predict_neighbors=30), "constant")
        gp.fit(sites, field[:500] + 0.2 * rng.standard_normal(500))
        means = gp.predict(np.vstack(blocks)).reshape(25, -1).mean(1)
        if found is None:  # the stds are the same for every field
            found = spatial.block_means(gp, blocks)
            assert_agree(found["mean"], means, 1e-9)
        errors = means - field[500:].reshape(25, -1).mean(1)
        is_covered.append(np.abs(errors) < 1.96 * found["std"])
    assert 0.93 <= np.mean(is_covered) <= 0.97


def test_cells_take_a_covariate_and_say_where_it_is_missing():
    inputs, targets = wavy(60, d=3)
    table = pd.DataFrame(inputs, columns=["x", "y", "depth"])
    gp = held(KERNEL, 0.04).fit(table, targets)
    centres = np.arange(0.125, 1, 0.25)
    depth = xarray.DataArray(np.add.outer(centres, centres) / 2, {"y": centres, "x": centres})
    cells = depth.coarsen(x=2, y=2).mean()
    fine = spatial.predict_grid(gp, (0, 0, 1, 1), 0.05, at={"depth": depth})["mean"]
    found = spatial.block_means(gp, cells, at={"depth": depth})
    assert_agree(found["mean"].to_xarray(), fine.coarsen(x=10, y=10).mean(), 1e-9)
    with pytest.warns(UserWarning, match="missing in parts of 2 region"):
        found = spatial.block_means(gp, cells, at={"depth": depth.where(depth.x > 0.25)})
    assert_agree(found["area"], [0.125, 0.25] * 2, 1e-9)


def test_on_the_globe_cells_count_by_their_area():
    places = X * [40, 80]
    gp = GPRegressor(Matern(2.5), geographic=True).fit(places, np.sin(np.radians(places[:, 1])))
    found = spatial.block_means(gp, box(0, 0, 40, 80)).iloc[0]
    top = np.sin(np.radians(80))
    assert found["mean"] == pytest.approx(top / 2, abs=0.003)
    assert found["area"] == pytest.approx(6371**2 * np.radians(40) * top)


def test_several_outputs_have_a_row_each():
    Y = pd.DataFrame({"a": y, "b": 10 - 3 * y + 0.3 * np.sin(999 * X[:, 0])})
    gp = GPRegressor(Matern(1.5)).fit(X, Y)
    mean, covariance = gp.predict(POINTS, return_cov=True, latent=True)
    found = spatial.block_means(gp, [POINTS]).loc[0]
    assert list(found.index) == ["a", "b"]
    assert_agree(found[["mean", "std"]].T, [mean.mean(0), np.sqrt(covariance.mean((0, 1)))], 1e-8)


def test_regions_that_lie_elsewhere_are_refused():
    with pytest.raises(ValueError, match="regions does not overlap the data"):
        spatial.block_means(held(KERNEL, 0.04).fit(X, y), box(500, 500, 600, 600))
