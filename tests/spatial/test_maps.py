"""Templates, masks and files going in; layers, cubes and large maps coming out."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray
from pyproj import Transformer
from rasterio.warp import reproject
from scipy.spatial.distance import pdist

from scalegp import GPClassifier, GPRegressor, spatial
from scalegp.kernels import Matern
from scalegp.spatial import _maps
from tests.helpers import assert_agree, wave, wavy
from tests.spatial.files import box, collection, read_bands, write_raster

UNIT, TARGET = wavy(80, d=3)
WEST, SOUTH, CRS = 178_000, 329_000, "EPSG:28992"
X = pd.DataFrame(UNIT * [1000, 800, 1] + [WEST, SOUTH, 0], columns=["x", "y", "dist"])
ZINC = pd.Series(300 * np.exp(TARGET / 2), name="zinc")
# North first, as in a file.
EAST, NORTH = np.meshgrid(WEST + np.arange(50, 1000, 100), SOUTH + np.arange(750, 0, -100))
DIST = np.arange(80).reshape(8, 10) / 80
CELLS = pd.DataFrame({"x": EAST.ravel(), "y": NORTH.ravel(), "dist": DIST.ravel()})
TO_DEGREES = Transformer.from_crs(CRS, 4326, always_xy=True)
IN_BOX = (EAST < WEST + 400) & (NORTH > SOUTH + 300)
BOX = box(WEST, SOUTH + 300, WEST + 400, SOUTH + 900)


@pytest.fixture(scope="module")
def gp():
    return GPRegressor(Matern(1.5), transform="log").fit(X, ZINC)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster("dist.tif", DIST, WEST, SOUTH + 800, 100, CRS)
    yield
    plt.close("all")


def on_template(gp, **settings):
    return spatial.predict_grid(gp, **{"like": "dist.tif", "at": {"dist": "dist.tif"}} | settings)


def as_cells(values):
    return np.reshape(values, DIST.shape)


@pytest.mark.parametrize("window", [60, 2**20])
def test_a_file_holds_each_layer_in_the_templates_cells(gp, window, monkeypatch):
    monkeypatch.setattr(_maps, "_NUMBERS_A_WINDOW", window)
    assert on_template(gp, exceed=500, level=0.9, out="zinc.tif") == "zinc.tif"
    distribution = gp.predict_distribution(CELLS)
    values = [
        distribution.mean(),
        distribution.std(),
        *distribution.interval(0.9),
        distribution.sf(500),
    ]
    expected = dict(zip(["mean", "std", "lower", "upper", "exceedance"], values, strict=True))
    bands, grid = read_bands("zinc.tif"), on_template(gp, exceed=500, level=0.9)
    assert list(bands) == list(expected)
    for name, cells in expected.items():
        assert_agree([bands[name], grid[name]], [as_cells(cells)] * 2, 1e-7)
    with rasterio.open("zinc.tif") as written, rasterio.open("dist.tif") as template:
        assert (written.crs, written.transform) == (template.crs, template.transform)


def test_bounds_follow_a_calibration():
    calibrated = GPRegressor(Matern(1.5)).fit(X, ZINC).calibrate()
    upper = on_template(calibrated, level=0.8)["upper"]
    assert_agree(upper, as_cells(calibrated.predict_interval(CELLS, 0.8)[1]), 1e-7)


def test_a_covariate_in_another_system_is_read_as_gdal_warps_it(gp, rng):
    lon, lat = TO_DEGREES.transform(WEST, SOUTH + 800)
    values = rng.uniform(size=(30, 30)).astype("float32")
    values[5:9, 10:20] = -9999
    write_raster("degrees.tif", values, lon - 0.002, lat + 0.001, 0.0005, "EPSG:4326", -9999)
    warped = np.empty(DIST.shape)
    with rasterio.open("degrees.tif") as source, rasterio.open("dist.tif") as template:
        place = {"dst_transform": template.transform, "dst_crs": CRS, "dst_nodata": np.nan}
        reproject(rasterio.band(source, 1), warped, **place)
    assert 0 < np.isnan(warped).sum() < 40
    expected = on_template(gp, at={"dist": warped})["mean"]
    assert_agree(on_template(gp, at={"dist": "degrees.tif"})["mean"], expected, 1e-7)


def test_a_model_on_the_globe_fills_a_projected_template():
    places = np.column_stack(TO_DEGREES.transform(X.x, X.y))
    gp = GPRegressor(Matern(1.5), geographic=True).fit(places, TARGET)
    expected = gp.predict(np.column_stack(TO_DEGREES.transform(CELLS.x, CELLS.y)))
    assert_agree(spatial.predict_grid(gp, like="dist.tif")["mean"], as_cells(expected), 1e-7)
    write_raster("bare.tif", DIST, WEST, SOUTH + 800, 100)
    with pytest.raises(ValueError, match=r"bare\.tif.*does not overlap the data.*has no CRS"):
        spatial.predict_grid(gp, like="bare.tif")


class Shape:
    __geo_interface__ = BOX


def in_a_file(contents):
    with open("mask.geojson", "w") as file:
        json.dump(contents, file)
    return "mask.geojson"


def in_degrees(polygon):
    ring = np.column_stack(TO_DEGREES.transform(*np.transpose(polygon["coordinates"][0])))
    return {"type": "Polygon", "coordinates": [ring.tolist()]}


MASKS = {
    "an object": Shape,
    "a mapping": lambda: BOX,
    "a file": lambda: in_a_file(collection(near=BOX, far=box(0, 0, 1, 1))),
    "degrees": lambda: in_a_file(in_degrees(BOX)),
    "flags": lambda: write_raster("m.tif", IN_BOX.astype("uint8"), WEST, SOUTH + 800, 100, CRS),
    "amounts": lambda: write_raster(
        "m.tif", np.where(IN_BOX, DIST + 1, -1), WEST, SOUTH + 800, 100, CRS, nodata=-1
    ),
    "zones": lambda: write_raster("m.tif", IN_BOX * np.ceil(9 * DIST + 1), WEST, SOUTH + 800, 100),
    "booleans": lambda: IN_BOX,
    "numbers": lambda: np.where(IN_BOX, 7, np.where(DIST > 0.5, np.nan, 0)),
    "a masked array": lambda: np.ma.array(DIST + 1, mask=~IN_BOX),
    "a DataArray": lambda: xarray.DataArray(IN_BOX, {"y": NORTH[:, 0], "x": EAST[0]}),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_blanks_what_is_outside(gp, kind):
    mask = MASKS[kind]()
    expected = np.where(IN_BOX, on_template(gp)["std"], np.nan)
    assert_agree(on_template(gp, mask=mask)["std"], expected, 1e-7)
    drawn = spatial.simulate_grid(gp, like="dist.tif", mask=mask, at={"dist": 0.5}, n_samples=2)
    assert (drawn["simulation"].notnull() == IN_BOX).all()


def test_a_hole_in_a_polygon_is_outside(gp):
    outer = box(WEST, SOUTH, WEST + 1000, SOUTH + 900)
    ring = {"type": "Polygon", "coordinates": outer["coordinates"] + BOX["coordinates"]}
    assert (on_template(gp, mask=ring)["mean"].isnull() == IN_BOX).all()


def test_a_raster_of_classes_gives_each_cell_its_level():
    soils = X.assign(dist=10 * np.ceil(3 * X.dist))
    gp = GPRegressor(Matern(1.5), categorical=["dist"]).fit(soils, TARGET)
    codes = (10 * np.ceil(3 * DIST)).astype("uint8")
    write_raster("soil.tif", codes, WEST, SOUTH + 800, 100, CRS, nodata=0)
    with pytest.warns(UserWarning, match="new level"):
        expected = as_cells(gp.predict(CELLS.assign(dist=codes.ravel())))
    found = on_template(gp, at={"dist": "soil.tif"})["mean"]
    assert_agree(found, np.where(codes, expected, np.nan), 1e-7)
    words = xarray.DataArray(np.where(codes, codes.astype(str), ""), found.coords)
    assert_agree(on_template(gp, at={"dist": words})["mean"], found, 1e-7)
    with pytest.raises(ValueError, match="levels are 10, 20, 30"):
        on_template(gp)


def test_a_list_of_dates_gives_a_cube():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta((100 * X.dist).round(), "D")
    gp = GPRegressor(Matern(1.5)).fit(X.assign(day=days, dist=UNIT[::-1, 0]), TARGET)
    dates = ["2024-01-10", "2024-03-01"]
    by_date = {"time": pd.to_datetime(dates), "y": NORTH[:, 0], "x": EAST[0]}
    at = {"day": dates, "dist": xarray.DataArray([DIST, 1 - DIST], by_date)}
    cube = on_template(gp, at=at)
    assert cube["mean"].dims == ("time", "y", "x")
    expected = as_cells(gp.predict(CELLS.assign(dist=1 - CELLS.dist, day=pd.Timestamp(dates[1]))))
    assert_agree(cube["mean"].sel(time=dates[1]), expected, 1e-7)
    for ending in ("tif", "nc", "png"):
        on_template(gp, at=at, out=f"cube.{ending}")
    assert_agree(read_bands("cube.tif")["mean_2024-03-01"], expected, 1e-7)
    drawn = spatial.simulate_grid(gp, like="dist.tif", at=at, n_samples=200, latent=True)
    assert_agree((drawn["simulation"].mean("sample") - cube["mean"]) / cube["std"], 0, 0.4)


def test_a_classifier_maps_each_classs_probability():
    gp = GPClassifier(Matern(1.5)).fit(
        X, np.array(["bog", "heath", "wood"])[np.digitize(TARGET, [0, 1])]
    )
    expected = gp.predict_proba(CELLS).T.reshape(3, *DIST.shape)
    grid = on_template(gp)
    assert_agree(grid["probability"].sel({"class": "heath"}), expected[1], 1e-7)
    for ending in ("tif", "nc"):
        spatial.write_grid(grid, f"cover.{ending}")
    assert_agree(read_bands("cover.tif")["probability_wood"], expected[2], 1e-7)
    assert spatial.plot_map(grid).axes[0].get_title() == "Probability: bog"


@pytest.fixture(scope="module")
def metals():
    lead = 50 - 20 * TARGET + np.random.default_rng(1).normal(0, 2, 80)
    Y = pd.DataFrame({"zinc": ZINC, "lead": lead}).mask(np.eye(80, 2, dtype=bool))
    return GPRegressor(Matern(1.5), transform=["log", None]).fit(X, Y), Y


def test_several_outputs_have_a_dimension(metals):
    gp, _ = metals
    distribution = gp.predict_distribution(CELLS)
    on_template(gp, exceed={"lead": 60, "zinc": 500}, out="metals.tif")
    bands = read_bands("metals.tif")
    assert_agree(bands["std_lead"], as_cells(distribution.std()[:, 1]), 1e-7)
    assert_agree(bands["exceedance_zinc"], as_cells(distribution.sf(500)[:, 0]), 1e-7)
    assert on_template(gp)["mean"].dims == ("output", "y", "x")
    drawn = spatial.simulate_grid(gp, resolution=300, at={"dist": 0.5}, n_samples=4)
    assert drawn["simulation"].sizes == {"sample": 4, "output": 2, "y": 3, "x": 4}


def test_a_cross_variogram_equals_its_definition_and_follows_the_model(metals):
    gp, Y = metals
    found = spatial.variogram(X, Y, gp, n_bins=4, max_distance=400)
    assert list(found) == [("zinc", "zinc"), ("zinc", "lead"), ("lead", "lead")]
    first, second = np.triu_indices(78, 1)
    logs, lead = np.log(Y.zinc[2:].to_numpy()), Y.lead[2:].to_numpy()
    halves = (logs[first] - logs[second]) * (lead[first] - lead[second]) / 2
    bins = pdist(X[["x", "y"]][2:]) // 100
    cross = found["lead", "zinc"]
    assert_agree(cross.semivariance, [halves[bins == i].mean() for i in range(4)], 1e-8)
    # The outputs are nearly one function, so the model's three curves make a correlation of -1.
    own = np.sqrt(found["zinc", "zinc"].fitted * found["lead", "lead"].fitted)
    assert_agree(cross.fitted / own, -1, 0.1)
    assert [ax.get_title() for ax in found.plot().axes] == ["zinc", "zinc and lead", "lead"]


def test_residuals_are_drawn_at_their_rows(gp):
    report = gp.loo()
    dots = spatial.plot_residuals(report, X[["dist", "y", "x"]]).axes[0].collections[0]
    largest = np.abs(report.residuals).argmax()
    assert_agree(dots.get_offsets()[-1], X[["x", "y"]].iloc[largest], 1e-9)
    assert dots.get_array()[-1] == report.residuals[largest]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"like": "far.tif"}, r"like \(far.tif\) does not overlap the data"),
        ({"at": {"dist": "far.tif"}}, r"far.tif.*do not overlap.*has no CRS"),
        ({"like": None, "at": {"dist": "degrees.tif"}}, "model's CRS is needed"),
        ({"mask": box(0, 0, 900, 900)}, "mask does not overlap the map"),
        ({"mask": {"type": "Point", "coordinates": [1, 2]}}, "GeoJSON of polygons.*Point"),
        ({"at": {"dist": "text.tif"}}, "cannot be read as a raster"),
        ({"resolution": 10}, "leave out bounds and resolution"),
        ({"exceed": "high"}, "exceed must be a finite number"),
        ({"out": "dist.tif"}, "would destroy an input"),
        ({"level": 90}, "level"),
        ({"out": "map.xyz"}, r"end its name in \.tif"),
    ],
)
def test_what_cannot_be_mapped_is_named(gp, settings, message, tmp_path):
    write_raster("far.tif", DIST, 5, 50, 1)
    write_raster("degrees.tif", DIST, 5, 51, 0.1, "EPSG:4326")
    (tmp_path / "text.tif").write_text("no raster")
    with pytest.raises(ValueError, match=message):
        on_template(gp, **settings)


def test_a_map_has_no_file_that_a_kill_would_leave_while_it_is_predicted(gp, tmp_path, monkeypatch):
    listings, predict = [], GPRegressor.predict_distribution

    def watched(*arguments, **options):
        listings.append([path.name for path in tmp_path.iterdir()])
        return predict(*arguments, **options)

    monkeypatch.setattr(GPRegressor, "predict_distribution", watched)
    monkeypatch.setattr(_maps, "_NUMBERS_A_WINDOW", 80)
    on_template(gp, out="large.tif")
    assert len(listings) > 1
    assert all(names == ["dist.tif"] for names in listings)


@pytest.mark.parametrize("source", ["file", "north first", "x first", "no coordinates"])
def test_fill_predicts_the_holes_and_keeps_the_rest(source):
    east, north = np.meshgrid(np.arange(24) + 0.5, 19.5 - np.arange(20))
    truth = np.round(1000 * wave(np.c_[east.ravel(), north.ravel()] / 24)).reshape(20, 24)
    is_hole = np.hypot(east - 8, north - 12) < 3
    holed = np.where(is_hole, -9999, truth)
    raster = xarray.DataArray(holed, {"lat": north[:, 0], "lon": east[0]}, attrs={"nodata": -9999})
    given = {
        "file": write_raster("holed.tif", holed.astype("int16"), 0, 20, 1, CRS, nodata=-9999),
        "north first": raster,
        "x first": raster.T,
        "no coordinates": xarray.DataArray(np.where(is_hole, np.nan, truth)),
    }
    filled = spatial.fill(given[source], GPRegressor(Matern(2.5)))
    mean, std = filled["mean"].to_numpy(), filled["std"].to_numpy()
    assert (mean == truth)[~is_hole].all()
    assert ((std > 0) == is_hole).all()
    assert np.abs(mean - truth).max() < 10
