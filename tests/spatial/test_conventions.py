"""Arrays, rasters and polygons mean what GDAL, the CF conventions and RFC 7946 say they mean."""

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray

from scalegp import spatial
from scalegp.kernels import RBF
from tests.helpers import assert_agree, held, wavy
from tests.spatial.files import box, read_bands, write_raster

UNIT, TARGET = wavy(40, d=4)
WEST, SOUTH, CRS = 430_000, 4_580_000, "EPSG:25831"
EAST, NORTH = WEST + np.arange(25, 300, 50), SOUTH + np.arange(275, 0, -50)
WET = np.arange(36).reshape(6, 6) / 40
RASTER = xarray.DataArray(WET, {"y": NORTH, "x": EAST})
X = pd.DataFrame(UNIT[:, :3] * [300, 300, 1] + [WEST, SOUTH, 0], columns=["x", "y", "wet"])
DAYS = pd.date_range("2023-05-01", periods=3, freq="5D")
BACKWARDS = slice(None, None, -1)


@pytest.fixture(scope="module")
def gp():
    return held(RBF([100, 100, 0.5], 1.0), 0.01).fit(X, TARGET)


@pytest.fixture(scope="module")
def dated():
    return held(RBF([100, 100, 0.5, 9], 1.0), 0.01).fit(X.assign(day=np.resize(DAYS, 40)), TARGET)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def expected(gp, wet, **others):
    east, north = np.meshgrid(EAST, NORTH)
    cells = pd.DataFrame({"x": east.ravel(), "y": north.ravel(), "wet": np.nan_to_num(wet).ravel()})
    return gp.predict(cells.assign(**others)).reshape(6, 6) + 0 * wet


def mapped(gp, wet, **others):
    return spatial.predict_grid(gp, like=RASTER, at={"wet": wet, **others}, crs=CRS)["mean"]


def as_netcdf(array, path):
    array = array.copy()
    for name in "xy":
        array[name].attrs = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
    array.to_dataset(name="wet").to_netcdf(path)
    return path


@pytest.mark.parametrize("flipped", ["", "y", "x", "xy"])
@pytest.mark.parametrize("wrap", [np.asarray, xarray.DataArray])
def test_an_array_lies_as_its_template_and_as_the_map(gp, flipped, wrap):
    template = RASTER.isel(dict.fromkeys(flipped, BACKWARDS))
    settings = {"like": template, "at": {"wet": wrap(template.values)}}
    mean = spatial.predict_grid(gp, **settings)["mean"]
    assert_agree(mean.sel(x=EAST, y=NORTH), expected(gp, WET), 1e-9)
    is_high = mean.values > np.median(mean)
    masked = spatial.predict_grid(gp, mask=wrap(is_high), **settings)["mean"]
    assert_agree(masked, np.where(is_high, mean, np.nan), 1e-9)


def test_an_array_is_refused_if_its_template_has_two_orders(gp):
    for template in (RASTER.T, as_netcdf(RASTER[::-1], "wet.nc")):
        with pytest.raises(ValueError, match="more than one order"):
            spatial.predict_grid(gp, like=template, at={"wet": WET})


def test_a_masks_overviews_are_not_read(gp):
    fine = np.zeros((1500, 1500), "float32")
    fine[:, :620] = 1
    write_raster("mask.tif", fine, WEST, SOUTH + 300, 0.2, CRS)
    with rasterio.open("mask.tif", "r+") as file:
        file.build_overviews([2, 4, 8], rasterio.enums.Resampling.cubic)
    grid = spatial.predict_grid(gp, like=RASTER, at={"wet": 0.5}, mask="mask.tif")
    assert (grid["mean"].notnull() == (EAST < WEST + 124)).all()


def write_bands(path, bands, transform=None, names=None, **settings):
    transform = transform or rasterio.Affine(50, 0, WEST, 0, -50, SOUTH + 300)
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, CRS, transform, bands.dtype, **settings
    ) as file:
        file.write(bands)
        if names:
            file.descriptions = names
    return path


def test_a_rotated_file_is_read_as_rasterio_samples_it(gp, rng):
    transform = rasterio.Affine(17, 6, WEST - 20, 6, -17, SOUTH + 240)
    write_bands("wet.tif", rng.uniform(size=(1, 16, 18)), transform, nodata=np.nan)
    with rasterio.open("wet.tif") as file:
        wet = np.reshape(list(file.sample((x, y) for y in NORTH for x in EAST)), (6, 6))
    assert 0 < np.isnan(wet).sum() < 20
    assert_agree(mapped(gp, "wet.tif"), expected(gp, wet), 1e-9)


def test_packed_values_are_unpacked_once(gp):
    codes = np.round((WET - 0.25) / 0.005).astype("int16")
    codes[1, 2], codes[4, 4] = -999, 3000
    wet = np.where(abs(codes) > 900, np.nan, WET)
    packing = {"scale_factor": 0.005, "add_offset": 0.25, "_FillValue": -999}
    packed = RASTER.copy(data=codes).assign_attrs(packing, valid_max=500)
    assert_agree(mapped(gp, packed), expected(gp, wet), 1e-9)

    packed[4, 4] = -999
    path = as_netcdf(packed.drop_attrs().assign_attrs(packing), "wet.nc")
    for given in (path, xarray.load_dataarray(path), xarray.load_dataarray(path, decode_cf=False)):
        assert_agree(mapped(gp, given), expected(gp, wet), 1e-6)
    filled = spatial.fill(packed, held(RBF(100, 1.0), 1e-4))["mean"]
    assert_agree(filled + 0 * wet, wet, 1e-9)
    with pytest.raises(ValueError, match="may be unpacked already"):
        mapped(gp, RASTER.assign_attrs(packing))
    with pytest.raises(ValueError, match="band by band"):
        mapped(gp, RASTER.assign_attrs(scales=(0.1, 0.5)))


@pytest.mark.parametrize("has_text", [True, False])
def test_a_grid_mapping_is_used_or_its_loss_refused(gp, has_text):
    to_next_zone = pyproj.Transformer.from_crs(CRS, 25830, always_xy=True)
    east, north = to_next_zone.transform(*np.meshgrid(EAST, NORTH))
    x, y = (np.arange(one.min() // 10 - 5, one.max() // 10 + 5) * 10 + 5 for one in (east, north))
    values = np.add.outer(y - y[0], 2 * (x - x[0])) / 1000
    wet = values[((north - y[0] + 5) // 10).astype(int), ((east - x[0] + 5) // 10).astype(int)]
    mapping = pyproj.CRS(25830).to_cf()
    if not has_text:
        del mapping["crs_wkt"]
    layers = {"wet": (("y", "x"), values, {"grid_mapping": "utm"}), "utm": ((), 0, mapping)}
    xarray.Dataset(layers, {"y": y, "x": x}).to_netcdf("wet.nc")
    given = xarray.load_dataset("wet.nc", decode_coords="all")["wet"]
    assert_agree(mapped(gp, given), expected(gp, wet), 1e-9)

    by_default = xarray.load_dataset("wet.nc")
    grid = spatial.predict_grid(gp, like=by_default, at={"wet": 0.5}, crs=CRS)
    assert grid["spatial_ref"].attrs["longitude_of_central_meridian"] == -3
    with pytest.raises(ValueError, match=r"grid mapping 'utm'.*decode_coords"):
        mapped(gp, by_default["wet"])


CUBE = xarray.concat([RASTER, 1 - RASTER, RASTER / 3], pd.Index(DAYS, name="time"))
CUBES = {
    "an array": lambda: CUBE.rename(time="valid_time"),
    "NetCDF": lambda: as_netcdf(CUBE, "wet.nc"),
    "with a level": lambda: as_netcdf(CUBE.expand_dims(level=[2.0], axis=1), "wet.nc"),
    "named bands": lambda: write_bands("wet.tif", CUBE.values, names=list(DAYS.strftime("%F"))),
}


@pytest.mark.parametrize("kind", CUBES)
def test_each_date_takes_its_own_layer(dated, kind):
    cube = CUBES[kind]()
    right = [expected(dated, CUBE.values[i], day=DAYS[i]) for i in (2, 1)]
    assert_agree(mapped(dated, cube, day=["2023-05-11", "2023-05-06"]), right, 1e-9)
    assert_agree(mapped(dated, cube, day="2023-05-06"), right[1], 1e-9)
    with pytest.raises(ValueError, match=r"no layer for 2023-05-07|which to use"):
        mapped(dated, cube, day=["2023-05-06", "2023-05-07"])


def test_a_band_is_chosen_by_its_name_or_refused(gp):
    bands = np.stack([1 - WET, WET])
    for names in (("slope", "wet"), ("std", "mean")):
        assert_agree(
            mapped(gp, write_bands("two.tif", bands, names=names)), expected(gp, WET), 1e-9
        )
    with pytest.raises(ValueError, match="has 2 bands"):
        mapped(gp, write_bands("two.tif", bands))
    rasterio.shutil.copy(f"vrt://{as_netcdf(1 - CUBE, 'wet.nc')}?bands=2", "one.tif")
    assert_agree(mapped(gp, "one.tif"), expected(gp, WET), 1e-9)


def over(west, south, east, north):
    places = UNIT[:, :2] * [east - west, north - south] + [west, south]
    return held(RBF((east - west) / 3, 1.0), 0.01).fit(places, TARGET)


@pytest.mark.parametrize(
    ("crs", "bounds", "edges"),
    [
        ("EPSG:3577", (-2e6, -4.5e6, 2e6, -1e6), (118, -33, 147, -19)),  # long edges
        ("EPSG:3413", (-1e6, -1e6, 1e6, 1e6), (-100, 83, 120, 88)),  # round the origin
        ("EPSG:3031", (-2e6, -2e6, 2e6, 2e6), (-180, -90, 180, -78)),  # with the pole
        ("EPSG:32660", (5e5, 6e6, 9e5, 6.4e6), (-179.7, 10, 60, 56)),  # far beyond the zone
    ],
)
def test_geojson_holds_the_cells_whose_degrees_lie_in_it(crs, bounds, edges):
    step = (bounds[2] - bounds[0]) / 150
    grid = spatial.predict_grid(over(*bounds), bounds, step, mask=box(*edges), crs=crs)
    to_degrees = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    lon, lat = to_degrees.transform(*np.meshgrid(grid.x, grid.y))
    is_inside = (edges[0] <= lon) & (lon <= edges[2]) & (edges[1] <= lat) & (lat <= edges[3])
    assert 1000 < is_inside.sum() < is_inside.size - 1000
    assert (grid["mean"].notnull() != is_inside).sum() < 0.001 * is_inside.sum()


def test_geojson_that_is_cut_at_the_180th_meridian_masks_both_sides():
    gp = held(RBF(900.0, 1.0), 0.01, geographic=True).fit(UNIT[:, :2] * 10 + [175, 0], TARGET)
    halves = [box(177, 2, 180, 6), box(-180, 2, -178, 6)]
    grid = spatial.predict_grid(gp, (175, 0, -175, 10), 1, mask=halves)
    is_inside = (abs(grid.y - 4) < 2) & (grid.x > 177) & (grid.x < 182)
    assert (grid["mean"].notnull() == is_inside).all()


def test_a_region_in_degrees_has_its_true_area_near_the_origin():
    # The system keeps areas, so the zone's area on the ellipsoid is the oracle.
    gp, zone = over(-1e6, -1e6, 1e6, 1e6), box(20, 82, 80, 86)
    lon = np.linspace(20, 80, 2000)
    area, _ = pyproj.Geod(ellps="WGS84").polygon_area_perimeter(
        np.r_[lon, lon[::-1]], np.repeat([82, 86], 2000)
    )
    assert spatial.block_means(gp, zone, crs="EPSG:6931")["area"][0] == pytest.approx(area, 1e-4)
    with pytest.raises(ValueError, match=r"does not overlap.*in degrees"):
        spatial.block_means(gp, box(20, 10, 80, 40), crs="EPSG:6931")
    named = zone | {"crs": {"type": "name", "properties": {"name": "EPSG:6931"}}}
    assert spatial.block_means(gp, named, crs="EPSG:6931")["area"][0] == 240


def test_a_small_plot_takes_polygons_in_its_own_metres():
    spatial.predict_grid(
        over(0, 0, 80, 80), (0, 0, 80, 80), 10, mask=box(10, 20, 50, 40), crs=CRS, out="plot.tif"
    )
    assert np.isfinite(read_bands("plot.tif")["mean"]).sum() == 8
