"""Rasters going into a map, and the files and figures that come out."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray

from scalegp import GPRegressor, spatial
from scalegp.kernels import RBF
from tests.helpers import assert_agree, held, wavy

UNIT, TARGET = wavy(40, d=3)
COLUMNS = ["along", "across", "depth"]
# A square map, on which a transposed raster has the right shape.
BOUNDS = (0, 0, 6, 6)
CENTRES = np.arange(6) + 0.5
EAST, NORTH = np.meshgrid(CENTRES, CENTRES)
DEPTH = (EAST + 7 * NORTH) / 50
RASTER = xarray.DataArray(DEPTH, {"y": CENTRES, "x": CENTRES})
HOLES = (EAST == 1.5) & (NORTH > 4)
BACKWARDS = slice(None, None, -1)


@pytest.fixture(scope="module")
def gp():
    X = pd.DataFrame(UNIT * [6, 6, 1], columns=COLUMNS)
    return held(RBF([2, 3, 0.5], 1.0), 0.01).fit(X, TARGET)


@pytest.fixture(scope="module")
def globe():
    X = pd.DataFrame(UNIT * [360, 120, 1] - [180, 60, 0], columns=["lon", "lat", "depth"])
    return held(RBF([5000, 5000, 0.5], 1.0), 0.01, geographic=True).fit(X, TARGET)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def make_map(gp, depth=0.5, **settings):
    return spatial.predict_grid(gp, BOUNDS, 1, at={"depth": depth}, **settings)


def assert_maps_use(gp, given, depth, bounds=BOUNDS, resolution=1, **settings):
    """With `given` in `at`, a map holds the model's values at `depth`, or else NaN."""
    settings["at"] = {"depth": given}
    grid = spatial.predict_grid(gp, bounds, resolution, **settings)
    cells = np.stack([*np.meshgrid(grid["x"], grid["y"]), np.nan_to_num(depth)], axis=-1)
    cells = pd.DataFrame(cells.reshape(-1, 3), columns=gp.feature_names_in_)
    blanks = np.where(np.isnan(depth), np.nan, 0)
    expected = np.reshape(gp.predict(cells, return_std=True), (2, *depth.shape))
    assert_agree([grid["mean"], grid["std"]], expected + blanks, 1e-6)


def with_axis_attributes(raster):
    raster = raster.rename(x="i", y="j").copy()
    raster["i"].attrs["axis"] = "X"
    return raster


LAYOUTS = {
    "as the map": RASTER,
    "north first": RASTER.isel(y=BACKWARDS),
    "east first": RASTER.isel(x=BACKWARDS),
    "shuffled": RASTER.isel(x=[3, 0, 5, 1, 4, 2]),
    "transposed": RASTER.isel(y=BACKWARDS).T,
    "lon and lat": RASTER.rename(x="Lon", y="Lat").T,
    "the model's names": RASTER.rename(x="along", y="across").T,
    "CF axes": with_axis_attributes(RASTER).T,
    "unnamed": xarray.DataArray(DEPTH[::-1], [CENTRES[::-1], CENTRES]),
    "a band": RASTER.isel(y=BACKWARDS).expand_dims(band=[1]),
    "a last band": RASTER.T.expand_dims("band", axis=2),
    "side coordinates": xarray.DataArray(
        DEPTH[::-1].T, {"lon": ("i", CENTRES), "lat": ("j", CENTRES[::-1])}, ("i", "j")
    ),
    "no coordinates": xarray.DataArray(DEPTH),
    "only names": xarray.DataArray(DEPTH.T, dims=("x", "y")),
    "one coordinate": RASTER.isel(y=BACKWARDS).drop_vars("x"),
    "a pivot table": RASTER.isel(y=BACKWARDS).T.to_pandas(),
    "a bare table": pd.DataFrame(DEPTH),
    "a bare array": DEPTH,
    "lists": DEPTH.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_raster_is_aligned_whatever_its_layout(gp, layout):
    assert_maps_use(gp, LAYOUTS[layout], DEPTH)


def test_a_models_own_y_may_run_across_the_map():
    X = pd.DataFrame(UNIT * [6, 6, 1], columns=["y", "z", "depth"])
    gp = held(RBF([2, 3, 0.5], 1.0), 0.01).fit(X, TARGET)
    assert_maps_use(gp, RASTER.rename(x="y", y="z"), DEPTH)
    assert_maps_use(gp, RASTER, DEPTH)


@pytest.mark.parametrize("step", [0.37, 1.7])
def test_another_resolution_and_extent_is_read_as_rasterio_samples_it(gp, rng, step):
    west, north, size = 1.13, 7.21, int(4 / step) + 1
    values = rng.uniform(size=(size, size))
    offsets = (np.arange(size) + 0.5) * step
    raster = xarray.DataArray(values, {"y": north - offsets, "x": west + offsets})
    transform = rasterio.Affine(step, 0, west, 0, -step, north)
    profile = {"width": size, "height": size, "count": 1, "dtype": "float64", "nodata": np.nan}
    with rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", transform=transform, **profile) as file:
            file.write(values, 1)
        with memory.open() as file:
            depth = np.reshape(list(file.sample(np.c_[EAST.ravel(), NORTH.ravel()])), (6, 6))
    assert 0 < np.isnan(depth).sum() < 36
    assert_maps_use(gp, raster, depth)


@pytest.mark.parametrize("west", [-180, 0, 150])
@pytest.mark.parametrize("raster_west", [-180, 0])
def test_longitudes_are_matched_in_either_convention(globe, west, raster_west):
    def depth_at(longitudes):
        return np.tile(longitudes % 360 / 360, (2, 1))

    longitudes = np.arange(raster_west + 15, raster_west + 360, 30)
    raster = xarray.DataArray(depth_at(longitudes), {"lat": [15, -15], "lon": longitudes})
    bounds = (west, -30, west + 360, 30)
    centres = np.arange(west + 15, west + 360, 30)
    assert_maps_use(globe, raster, depth_at(centres), bounds, 30)

    for middle in (0, 180):
        near = abs((longitudes - middle + 180) % 360 - 180) < 60
        reached = np.isin(centres % 360, longitudes[near] % 360)
        depth = np.where(reached, depth_at(centres), np.nan)
        assert_maps_use(globe, raster.isel(lon=near), depth, bounds, 30)


def test_a_length_called_long_is_no_longitude():
    X = pd.DataFrame(UNIT * [6000, 6000, 1], columns=["long", "wide", "depth"])
    gp = held(RBF([2000, 3000, 0.5], 1.0), 0.01).fit(X, TARGET)
    raster = RASTER.assign_coords(x=1000 * CENTRES, y=1000 * CENTRES)
    assert_maps_use(gp, raster, DEPTH, (0, 0, 6000, 6000), 1000)


def test_a_raster_in_another_system_is_read_at_the_same_places(globe):
    metres = np.arange(-50_000, 750_000, 1000) + 500.0
    raster = xarray.DataArray(np.add.outer(metres, metres / 3) / 1e6, {"y": metres, "x": metres})
    raster.coords["crs"] = ((), 0, {"crs_wkt": rasterio.CRS.from_epsg(3857).to_wkt()})
    east = 6_378_137 * np.radians(EAST)
    north = 6_378_137 * np.arcsinh(np.tan(np.radians(NORTH)))
    east, north = np.floor([east / 1000, north / 1000]) * 1000 + 500
    assert_maps_use(globe, raster, (north + east / 3) / 1e6)


def coded(code, dtype=float, **attributes):
    values = np.where(HOLES, code, DEPTH).astype(dtype)
    return RASTER.copy(data=values).assign_attrs(attributes).isel(y=BACKWARDS)


GAPS = {
    "NaN": np.where(HOLES, np.nan, DEPTH),
    "masked": np.ma.masked_equal(np.where(HOLES, -9999, DEPTH), -9999),
    "NaN in a raster": coded(np.nan),
    "_FillValue": coded(-9999, _FillValue=-9999),
    "missing_value": coded(-1, missing_value=[-1, -2]),
    "nodatavals": coded(-9999, nodatavals=(-9999.0,), nodata=None),
    "float32": coded(-3.4e38, np.float32, nodata=-3.4e38),
}


@pytest.mark.parametrize("kind", GAPS)
def test_missing_cells_are_nan_and_no_others(gp, kind):
    assert_maps_use(gp, GAPS[kind], np.where(HOLES, np.nan, DEPTH))


def test_a_simulation_reads_a_raster_as_a_map_does(gp):
    """The same seed draws the same path, given the depths as a bare array."""
    simulated, plain = (
        spatial.simulate_grid(gp, BOUNDS, 1, at={"depth": depth}, latent=True)["simulation"]
        for depth in (GAPS["_FillValue"].T, np.where(HOLES, 0, DEPTH))
    )
    assert_agree(simulated, plain + np.where(HOLES, np.nan, 0), 1e-6)


def test_whole_numbers_may_be_missing_too(gp):
    codes = np.where(HOLES, 255, EAST > 3).astype(np.uint8)
    depth = np.where(HOLES, np.nan, EAST > 3)
    assert_maps_use(gp, np.ma.masked_equal(codes, 255), depth)
    assert_maps_use(gp, RASTER.copy(data=codes).assign_attrs(_FillValue=255), depth)


def test_simulated_counts_skip_missing_cells():
    gp = GPRegressor(RBF(3.0, 1.0), likelihood="poisson", optimize=False)
    gp.fit(UNIT * [6, 6, 1], np.round(np.exp(TARGET + 1)))
    counts = spatial.simulate_grid(gp, BOUNDS, 1, at={2: GAPS["masked"]})["simulation"].values[0]
    assert (np.isnan(counts) == HOLES).all()
    assert (counts[~HOLES] % 1 == 0).all()


@pytest.mark.parametrize("blank", [HOLES, np.ones((6, 6), bool)], ids=["some", "all"])
def test_blank_cells_stay_blank_in_files_and_figures(gp, tmp_path, blank):
    grid = make_map(gp, np.ma.array(DEPTH, mask=blank), crs="EPSG:32631")
    for ending in ("tif", "nc", "png"):
        spatial.write_grid(grid, tmp_path / f"map.{ending}")
    for name in (tmp_path / "map.tif", f'netcdf:"{tmp_path}/map.nc":mean'):
        with rasterio.open(name) as file:
            assert (file.read(1, masked=True).mask[::-1] == blank).all()
    image = spatial.plot_map(grid).axes[0].images[0]
    assert (image.get_array().mask == blank).all()
    assert np.isfinite(image.get_clim()).all()


@pytest.mark.parametrize(
    ("depth", "message"),
    [
        (RASTER.assign_coords(x=CENTRES + 360), "does not reach the map.*x 359.999 to 366.001"),
        (RASTER.expand_dims(band=2), "Choose one layer"),
        (RASTER.drop_vars("x")[:, :4], "no coordinate for 'x'"),
        (RASTER.assign_coords(x=[1, 1, 2, 3, 4, 5]), "distinct, finite numbers"),
        (xarray.DataArray(DEPTH, {"lon": (("j", "i"), EAST)}, ("j", "i")), "regular grid"),
        (RASTER.to_dataset(name="depth"), "this Dataset"),
        (DEPTH[:4], "southern row first"),
        (np.where(HOLES, np.inf, DEPTH), "infinite"),
        (np.nan, "finite number"),
        ("deep", "must be a number"),
    ],
)
def test_a_bad_covariate_is_named(gp, depth, message):
    with pytest.raises(ValueError, match=rf"at\['depth'\].*{message}"):
        make_map(gp, depth)


def drawn_points(grid, points):
    return spatial.plot_map(grid, points).axes[0].collections[0].get_offsets()


@pytest.mark.parametrize(
    "names", [("lat", "lon"), ("Latitude", "Longitude"), ("y", "x"), ("northing", "easting")]
)
def test_points_are_found_by_name_with_north_first(globe, names):
    points = pd.DataFrame({"site": ["a", "b"], names[0]: [1.0, 2.0], names[1]: [5.0, 3.0]})
    assert_agree(drawn_points(make_map(globe), points), [[5, 1], [3, 2]], 1e-12)


def test_degrees_are_preferred_on_the_globe(globe):
    points = pd.DataFrame({"x": [9e5], "y": [9e5], "latitude": [1.0], "longitude": [5.0]})
    assert_agree(drawn_points(make_map(globe), points), [[5, 1]], 1e-12)


def test_bare_points_that_seem_swapped_draw_a_warning(globe):
    grid = spatial.predict_grid(globe, (100, 0, 110, 10), 5, at={"depth": 0.5})
    with pytest.warns(UserWarning, match="Give lon first, then lat"):
        spatial.plot_map(grid, [[5, 105]])


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize("imagine_overviews", [False, True])
def test_an_overwritten_geotiff_is_new_at_every_zoom(gp, tmp_path, imagine_overviews):
    path = tmp_path / "map.tif"
    spatial.write_grid(make_map(gp, crs="+proj=eqearth") + 100, path)
    external = {"TIFF_USE_OVR": True, "GDAL_TIFF_INTERNAL_MASK": False}
    with rasterio.Env(USE_RRD=imagine_overviews, **external), rasterio.open(path, "r+") as file:
        file.build_overviews([2])
        file.write_mask(~HOLES)
    overviews = "map.aux" if imagine_overviews else "map.tif.ovr"
    assert {overviews, "map.tif.msk", "map.tif.aux.xml"} <= set(names_in(tmp_path))
    for name in ("map.tfw", "map.TIFW", "map.wld"):
        (tmp_path / name).write_text("9\n0\n0\n-9\n0\n0\n")

    grid = make_map(gp, crs="EPSG:28992")
    spatial.write_grid(grid, path)
    assert names_in(tmp_path) == ["map.tif"]
    with rasterio.open(path) as file:
        assert file.crs.to_epsg() == 28992
        assert file.read_masks().all()
        assert np.isin(file.read(1, out_shape=(3, 3)), grid["mean"]).all()


def test_other_files_sidecars_are_left_alone(gp, tmp_path):
    others = ["map.aux", "map.jpg", "map.nc.aux.xml", "map.tif.bak", "map.wld", "map2.tif.ovr"]
    for name in others:
        (tmp_path / name).write_text("another file's")
    spatial.write_grid(make_map(gp), tmp_path / "map.tif")
    assert names_in(tmp_path) == sorted([*others, "map.tif"])


def test_a_system_beyond_geotiffs_keys_is_kept_under_a_link_and_its_target(gp, tmp_path):
    (tmp_path / "latest.tif").symlink_to("map.tif")
    with rasterio.Env(GDAL_PAM_ENABLED=False):
        spatial.write_grid(make_map(gp, crs="+proj=eqearth"), tmp_path / "latest.tif")
    assert names_in(tmp_path) == ["latest.tif", "latest.tif.aux.xml", "map.tif", "map.tif.aux.xml"]
    for name in ("latest.tif", "map.tif"):
        with rasterio.open(tmp_path / name) as file:
            assert file.crs == rasterio.CRS.from_user_input("+proj=eqearth")


def test_a_failed_write_leaves_the_old_map_and_its_sidecars(gp, tmp_path):
    grid = make_map(gp, crs="+proj=eqearth")
    spatial.write_grid(grid, tmp_path / "map.tif")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    words = grid.assign(note=(("y", "x"), np.full((6, 6), "text")))
    with pytest.raises((TypeError, ValueError)):
        spatial.write_grid(words, tmp_path / "map.tif")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("crs", "mapping", "units", "parameters"),
    [
        ("EPSG:4326", "latitude_longitude", "degrees_east", {"semi_major_axis": 6_378_137}),
        ("EPSG:32631", "transverse_mercator", "metre", {"longitude_of_central_meridian": 3}),
        ("EPSG:3035", "lambert_azimuthal_equal_area", "metre", {"false_easting": 4_321_000}),
        ("EPSG:27700", "transverse_mercator", "metre", {"false_northing": -100_000}),
        ("EPSG:5513", "krovak", "metre", {}),
        ("EPSG:3031", "polar_stereographic", "metre", {"standard_parallel": -71}),
        ("EPSG:2263", "lambert_conformal_conic", "0.304800609601219 metre", {}),
        ("EPSG:28992", "oblique_stereographic", "metre", {"false_northing": 463_000}),
        ("EPSG:7415", "oblique_stereographic", "metre", {"false_northing": 463_000}),
        ("EPSG:3857", "popular_visualisation_pseudo_mercator", "metre", {}),
        ("+proj=eqearth", "equal_earth", "metre", {"semi_major_axis": 6_378_137}),
    ],
)
def test_netcdf_follows_cf_and_gdal_places_it(gp, tmp_path, crs, mapping, units, parameters):
    grid = make_map(gp, DEPTH, crs=crs)
    spatial.write_grid(grid, tmp_path / "map.nc")
    with xarray.open_dataset(tmp_path / "map.nc", decode_cf=False) as file:
        attributes = file[file["mean"].attrs["grid_mapping"]].attrs
        assert attributes["grid_mapping_name"] == mapping
        assert {name: attributes[name] for name in parameters} == parameters
        assert file["x"].attrs["units"] == units
        assert file["y"].attrs["units"] == units.replace("east", "north")
        assert "_FillValue" not in file["x"].attrs | file["y"].attrs
    with rasterio.open(f'netcdf:"{tmp_path}/map.nc":mean') as file:
        assert pyproj.CRS(file.crs.to_wkt()).equals(crs, ignore_axis_order=True)
        assert tuple(file.bounds) == BOUNDS
        assert_agree(file.read(1)[::-1], grid["mean"], 0)
    assert names_in(tmp_path) == ["map.nc"]


@pytest.mark.parametrize("crs", [None, "EPSG:32631"])
def test_a_derived_grid_is_written_the_right_way_round_and_left_unchanged(gp, tmp_path, crs):
    grid = make_map(gp, DEPTH, crs=crs)
    derived = grid.drop_vars(["mean", "std"]).assign(depth=(("y", "x"), DEPTH))
    derived = derived.isel(y=BACKWARDS).transpose("x", "y")
    before = derived.copy(deep=True)
    for name in ("map.nc", "map.tif"):
        spatial.write_grid(derived, tmp_path / name)
        with rasterio.open(tmp_path / name) as file:
            assert file.crs == crs
            assert tuple(file.bounds) == BOUNDS
            assert_agree(file.read(1)[::-1], DEPTH, 0)
    assert derived.identical(before)
