import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import rasterio
import xarray
from pykrige import OrdinaryKriging, UniversalKriging
from scipy.spatial.distance import cdist, pdist
from sklearn.model_selection import cross_val_score

from scalegp import GPRegressor, spatial
from scalegp.backends import Vecchia
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, held, small, wavy

UNIT, y = wavy(80)
SAMPLES = pd.DataFrame(UNIT * [3000, 2000] + [178_000, 329_000], columns=["east", "north"])
BOUNDS = (178_000, 329_000, 181_000, 331_000)


@pytest.fixture(scope="module")
def gp():
    return GPRegressor().fit(SAMPLES, pd.Series(y, name="zinc"))


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=80)])
@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_equals_pykriges_ordinary_and_universal_kriging(mean, backend):
    X, points = 1000 * UNIT, 1200 * wavy(20, seed=1)[0]
    # PyKrige's range is three length scales.
    variogram = {"psill": 1.3, "range": 900.0, "nugget": 0.05}
    settings = {"variogram_model": "exponential", "variogram_parameters": variogram}
    if mean == "constant":
        peer = OrdinaryKriging(*X.T, y, **settings)
    else:
        peer = UniversalKriging(*X.T, y, drift_terms=["regional_linear"], **settings)
    ours, std = held(Matern(0.5, 300, 1.3), 0.05, backend, mean).fit(X, y).predict(points, True)
    assert_agree([ours, std**2], peer.execute("points", *points.T), 1e-7)


def test_the_globe_has_no_seam(name, rng):
    X = np.c_[rng.uniform(-180, 180, 500), np.degrees(np.arcsin(rng.uniform(-1, 1, 500)))]
    truth = np.cos(np.radians(X)).prod(1)
    # The search is the same on every backend.
    gp = GPRegressor(None if name == "vecchia" else Matern(), backend=small(name), geographic=True)
    gp.fit(X, truth + 0.05 * rng.normal(size=500))
    first, second = [[180, 10], [350, 0], [0, 90]], [[-180, 10], [-10, 0], [123, 90]]
    assert_agree(gp.predict(first, True), gp.predict(second, True), 1e-6)
    assert gp.score(X, truth) > 0.99
    with pytest.raises(ValueError, match=r"latitude outside -90 to 90.*longitude, then latitude"):
        gp.predict([[10, 95]])


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_predict_neighbors=1)])
def test_distances_are_chords_in_km_beside_other_columns(backend):
    X = [[179.9, 0, 5.0], [-179.0, 0, 500.0]]
    gp = held(RBF([22.239, 22.239, 2.0], 1.0), 0, backend, geographic=True).fit(X, [1.0, 0.0])
    assert_agree(gp.predict([[-179.9, 0, 5], [-179.9, 0, 7]]), np.exp([-0.5, -1]), 1e-4)


def test_variogram_equals_its_definition_and_follows_the_model(gp):
    found = spatial.variogram(SAMPLES, y, gp, n_bins=5, max_distance=1000)
    bins, halves = pdist(SAMPLES) // 200, pdist(y[:, None]) ** 2 / 2
    assert_agree(found.semivariance, [halves[bins == i].mean() for i in range(5)], 1e-10)
    matrix = gp.kernel_(SAMPLES)
    expected = (matrix[0, 0] - matrix + gp.noise_)[np.triu_indices(80, 1)]
    assert_agree(found.fitted, [expected[bins == i].mean() for i in range(5)], 1e-8)
    assert (found.plot().axes[0].lines[0].get_ydata() == found.fitted).all()
    east, north = (spatial.variogram(SAMPLES, SAMPLES["east"], direction=d) for d in (90, 0))
    assert east.semivariance.mean() > 5 * north.semivariance.mean()
    plt.close("all")


@pytest.mark.parametrize("columns", [None, ["north", "east"], [0, 1]])
def test_a_bearing_follows_the_names_of_the_columns(columns):
    expected = spatial.variogram(SAMPLES, y, direction=20)
    found = spatial.variogram(SAMPLES[["north", "east"]], y, direction=20, columns=columns)
    assert_agree(found.semivariance, expected.semivariance, 1e-12)


@pytest.mark.parametrize("table", [pd.DataFrame(SAMPLES.to_numpy()), pl.from_pandas(SAMPLES)])
def test_coordinates_are_read_from_any_table(table):
    expected = spatial.variogram(SAMPLES.to_numpy(), y).semivariance
    assert_agree(spatial.variogram(table, y).semivariance, expected, 1e-12)


def test_blocked_folds_keep_blocks_whole_and_a_buffer_clear():
    folds = spatial.BlockedKFold(3, block_size=500, buffer=150)
    blocks = ((SAMPLES - SAMPLES.min()) // 500).to_numpy() @ [100, 1]
    for train, test in folds.split(SAMPLES):
        assert not set(blocks[train]) & set(blocks[test])
        assert cdist(SAMPLES.iloc[train], SAMPLES.iloc[test]).min() > 150
    assert sorted(np.concatenate([test for _, test in folds.split(SAMPLES)])) == list(range(80))
    assert cross_val_score(GPRegressor(), SAMPLES, y, cv=folds).min() > 0.5


def test_geotiff_and_netcdf_have_their_values_at_the_right_places(gp, tmp_path):
    grid = spatial.predict_grid(gp, BOUNDS, (100, 50), crs="EPSG:28992")
    points = pd.DataFrame(
        [[178_050, 330_975], [180_950, 329_025], [179_250, 329_625]], columns=SAMPLES.columns
    )
    expected = gp.predict(points, True)
    for ending in ("tif", "nc", "png"):
        spatial.write_grid(grid, tmp_path / f"map.{ending}")
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.crs.to_epsg(), file.descriptions) == (28992, ("mean", "std"))
        assert tuple(file.bounds) == BOUNDS
        assert_agree(np.transpose(list(file.sample(points.to_numpy()))), expected, 1e-9)
    with xarray.open_dataset(tmp_path / "map.nc") as file:
        assert_agree(file["std"].sel(x=178_050, y=330_975), expected[1][0], 1e-9)
        assert "Amersfoort" in file["spatial_ref"].attrs["crs_wkt"]


def test_simulations_have_the_predicted_moments(gp):
    grid = spatial.predict_grid(gp, BOUNDS, 500)
    draws = spatial.simulate_grid(gp, BOUNDS, 500, n_samples=3000)["simulation"]
    assert_agree((draws.mean("sample") - grid["mean"]) / grid["std"], 0, 0.1)
    assert_agree(draws.std("sample") / grid["std"], 1, 0.1)


def test_a_grid_holds_other_inputs_and_crosses_the_date_line(rng):
    X = pd.DataFrame(
        {"lon": (rng.uniform(170, 190, 60) + 180) % 360 - 180, "lat": UNIT[:60, 0], "day": y[:60]}
    )
    gp = held(RBF([500, 500, 1]), 0.01, geographic=True).fit(X, X["day"])
    with pytest.raises(ValueError, match="--at COLUMN=VALUE"):
        spatial.predict_grid(gp)
    grid = spatial.predict_grid(gp, resolution=0.5, at={"day": 0.5})
    assert 170 < grid["x"].min() < grid["x"].max() < 191
    assert_agree(grid["mean"], 0.5, 0.15)
    dots = spatial.plot_map(grid, points=X[["day", "lat", "lon"]]).axes[0].collections[0]
    assert_agree(dots.get_offsets(), np.c_[X["lon"] % 360, X["lat"]], 1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": (5, 0, 1, 1)}, "west, south, east, north"),
        ({"resolution": 1e-4}, "give a larger one"),
        ({"resolution": 1e5}, "larger than the whole map"),
        ({"resolution": -1}, "above 0"),
        ({"crs": "Mars"}, "not a coordinate system"),
        ({"at": {"depth": 1}}, "at='depth' is not a column"),
    ],
)
def test_bad_grids_are_named(gp, settings, message):
    with pytest.raises(ValueError, match=message):
        spatial.predict_grid(gp, **settings)
