"""Pictures show the whole map, and writing one harms neither an older map nor an input."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
from typer.testing import CliRunner

from scalegp import GPClassifier, GPRegressor, spatial
from scalegp._cli.commands import app
from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, wavy
from tests.spatial.files import file_size_limit, write_raster

UNIT, TARGET = wavy(50, d=4)
X = pd.DataFrame(UNIT * [40, 30, 5, 9], columns=["east", "north", "depth", "week"])
AT = {"depth": 2.5, "week": 3}
PLACES = np.unique(X[["east", "north"]], axis=0)


@pytest.fixture(scope="module")
def gp():
    return held(Matern(1.5, [15, 15, 4, 8], 1.0), 0.01).fit(X, pd.Series(TARGET, name="salt"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def contents():
    return {file.name: file.read_bytes() for file in Path().iterdir()}


def panels(grid, **settings):
    return [ax for ax in spatial.plot_map(grid, **settings).axes if ax.images]


def test_a_picture_has_every_layer_with_its_settings_and_the_samples(gp):
    grid = spatial.predict_grid(gp, resolution=5, at=AT | {"week": [1, 4, 6, 8, 9]})
    drawn = panels(grid)
    assert [ax.get_title() for ax in drawn] == [
        f"{title}\nweek = {week}, depth = 2.5"
        for title in ("Predicted salt", "Std of salt")
        for week in (1, 4, 6, 8, 9)
    ]
    assert_agree(drawn[-1].images[0].get_array(), grid["std"].sel(week=9), 0)
    assert_agree(drawn[-1].collections[0].get_offsets(), PLACES, 1e-9)
    assert not panels(grid.isel(week=0), points=False)[0].collections
    with pytest.raises(ValueError, match="has 600 layers"):
        spatial.predict_grid(gp, at=AT | {"week": np.arange(300)}, out="weeks.png")


@pytest.mark.parametrize("kind", ["classes", "two outputs", "many outputs"])
def test_every_kind_of_model_shows_its_samples(kind):
    if kind == "classes":
        gp = GPClassifier(Matern(1.5)).fit(PLACES, TARGET > 0)
    else:
        phases = np.arange(2 if kind == "two outputs" else 20)
        gp = GPRegressor(Matern(1.5)).fit(PLACES, np.sin(PLACES[:, :1] / 9 + phases / 3))
    grid = spatial.predict_grid(gp, resolution=10).isel(output=0, missing_dims="ignore")
    dots = panels(grid)[0].collections[0].get_offsets()
    assert_agree(np.unique(np.round(dots.data, 6), axis=0), PLACES, 1e-5)


@pytest.mark.parametrize(
    ("name", "by_windows"),
    [("map.tif", False), ("map.tif", True), ("map.nc", True), ("map.png", False)],
)
def test_a_full_disk_is_an_error_and_keeps_the_old_map(gp, name, by_windows):
    settings = {"resolution": 4, "at": AT, "crs": "+proj=eqearth"}
    grid = spatial.predict_grid(gp, **settings)

    def write():
        if by_windows:
            return spatial.predict_grid(gp, **settings, out=name)
        return spatial.write_grid(grid, name)

    write()
    size = Path(name).stat().st_size
    spatial.write_grid(grid + 1, name)
    before = contents()
    for room in (0, size // 2, size - 200, size - 1):
        with pytest.raises(OSError, match=r"File too large|Cannot write"), file_size_limit(room):
            write()
        assert contents() == before


def test_the_command_claims_no_map_that_it_could_not_write():
    write_raster("holed.tif", np.where(np.eye(5), np.nan, UNIT[:25, 0].reshape(5, 5)), 0, 50, 10)
    words = ["fill", "holed.tif", "-o", "whole.tif"]
    assert "Wrote" in CliRunner().invoke(app, words).stderr
    before = contents()
    with file_size_limit(len(before["whole.tif"]) - 20):
        result = CliRunner().invoke(app, words)
    assert (result.exit_code, "Wrote" in result.stderr, contents()) == (1, False, before)


def test_a_coordinate_system_that_is_cut_short_is_an_error(gp):
    grid = spatial.predict_grid(gp, resolution=20, at=AT, crs="+proj=eqearth")
    spatial.write_grid(grid, "map.tif")
    before = contents()
    assert len(before["map.tif"]) < len(before["map.tif.aux.xml"])
    with pytest.raises(OSError, match="Cannot write"), file_size_limit(len(before["map.tif"])):
        spatial.write_grid(grid, "map.tif")
    assert contents() == before


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    ("source", "world_file", "output"),
    [
        ("photo.tiff", "photo.tfw", "photo.tif"),
        ("photo.TIF", "photo.TFW", "photo.tif"),
        ("photo.tif", "photo.wld", "photo.png"),
        ("photo.tif", "photo.tifw", "photo.tiff"),
    ],
)
def test_an_inputs_sidecars_are_not_touched(source, world_file, output):
    values = np.where(np.eye(6), np.nan, np.arange(6.0))
    with rasterio.open(source, "w", "GTiff", 6, 6, 1, dtype="float64") as file:
        file.write(values, 1)
    with rasterio.Env(USE_RRD=True), rasterio.open(source, "r+") as file:
        file.build_overviews([2])
    Path(world_file).write_text("2\n0\n0\n-2\n101\n99\n")
    Path(f"{source}.aux.xml").write_text("<PAMDataset></PAMDataset>")
    before = contents()
    spatial.write_grid(spatial.fill(source, held(Matern(1.5, 9, 1.0), 0.01)), output)
    assert {name: data for name, data in contents().items() if name != output} == before


def test_an_output_that_is_part_of_an_input_is_refused(gp):
    write_raster("map.tif.msk", np.ones((3, 4), "uint8"), 0, 30, 10)
    write_raster("tile.tif", np.ones((3, 4)), 0, 30, 10)
    rasterio.shutil.copy("tile.tif", "mosaic.vrt", driver="VRT")
    before = contents()
    for mask, out in (("map.tif.msk", "map.tif"), ("mosaic.vrt", "tile.tif")):
        with pytest.raises(ValueError, match="would destroy an input"):
            spatial.predict_grid(gp, at=AT, mask=mask, out=out)
    assert contents() == before
