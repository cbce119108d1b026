"""The everyday jobs of a geostatistician, and a map that is larger than memory."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import data, surveys
from benchmarks.measure import Effort, Row


def _command(line: str) -> None:
    from scalegp._cli.commands import app

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert not app(line.split(), standalone_mode=False), line


def _write_raster(places: np.ndarray, values: np.ndarray, path: str, crs: str | None) -> np.ndarray:
    """From the centres (n, 2) of some cells. It returns their rows and columns (2, n)."""
    import rasterio

    steps = [np.median(np.diff(np.unique(axis.round(4)))) for axis in places.T]
    n_steps = np.round(np.ptp(places, axis=0) / steps)
    width, height = np.ptp(places, axis=0) / n_steps
    west, north = places[:, 0].min() - width / 2, places[:, 1].max() + height / 2
    cells = np.array([(north - places[:, 1]) // height, (places[:, 0] - west) // width], int)
    band = np.full(cells.max(1) + 1, np.nan)
    band[*cells] = values
    place = {"crs": crs, "transform": rasterio.Affine(width, 0, west, 0, -height, north)}
    size = {"height": len(band), "width": band.shape[1], "count": 1}
    with rasterio.open(path, "w", dtype="float64", nodata=np.nan, **place, **size) as file:
        file.write(band, 1)
    return cells


def _read_raster(path: str) -> np.ndarray:
    import rasterio

    with rasterio.open(path) as file:
        return file.read()


def _meuse(effort: Effort) -> Iterator[Row]:
    from scalegp import GPRegressor, spatial

    samples, cells = surveys.table("meuse.csv"), surveys.table("meuse_grid.csv")
    samples.to_csv("meuse.csv", index=False)
    _write_raster(cells[["x", "y"]].to_numpy(), cells.dist, "dist.tif", "EPSG:28992")

    def two_commands() -> None:
        _command("fit meuse.csv --target zinc --inputs x,y --trend dist --transform log -o m.sgp")
        _command("map m.sgp --like dist.tif --at dist=dist.tif --level 0.95 -o zinc.tif")

    _, timing = effort.timed(two_commands)
    mean, _, lower, _ = _read_raster("zinc.tif")
    result = f"{np.isfinite(mean).sum():,} cells; the lowest bound is {np.nanmin(lower):.0f} ppm"
    yield {"work": "Meuse zinc, fit and map", "seconds": timing["seconds"], "Result": result}

    gp = GPRegressor(transform="log").fit(samples[["x", "y"]], samples.zinc)
    found, timing = effort.timed(lambda: spatial.block_means(gp, cells[["x", "y"]]).iloc[0])
    share = gp.predict_distribution(cells[["x", "y"]]).sf(500).mean()
    result = f"{found['mean']:.0f} ± {found['std']:.0f} ppm, and {share:.1%} above 500"
    yield {"work": "Meuse zinc, the area's mean", "seconds": timing["seconds"], "Result": result}


def _heaton(effort: Effort) -> Iterator[Row]:
    with np.load(data.path_of("heaton")) as file:
        X, y, is_test = file["X"].astype(float), file["y"].astype(float), file["test"]
    cells = _write_raster(X, np.where(is_test, np.nan, y), "heaton.tif", None)
    _, timing = effort.timed(lambda: _command("fill heaton.tif -o filled.tif"))
    errors = (_read_raster("filled.tif")[0][*cells] - y)[is_test]
    result = f"RMSE {np.sqrt(np.mean(errors**2)):.3f}"
    yield {"work": "heaton, fill", "seconds": timing["seconds"], "Result": result}


def _etopo(effort: Effort) -> Iterator[Row]:
    from scalegp import GPRegressor, spatial

    X, y, *_ = data.load("etopo", None, effort.quick)
    gp = GPRegressor().fit(X, y)
    (west, south), (east, north) = X.min(0), X.max(0)
    ring = [[west, south], [east, south], [east, north], [west, south]]
    half = {"type": "Polygon", "coordinates": [ring]}
    found, timing = effort.timed(lambda: spatial.block_means(gp, half).iloc[0])
    result = f"{found['mean']:.5f} ± {found['std']:.5f}"
    yield {"work": "etopo, the mean of half", "seconds": timing["seconds"], "Result": result}

    # A band across the middle of a map of 10,000 by 10,000 cells.
    side = effort.size(10_000, 20)
    steps, middle = np.ptp(X, axis=0) / side, (south + north) / 2
    band = west, middle, east, middle + side // 10 * steps[1]
    options = {"bounds": band, "resolution": steps, "out": "map.tif"}
    _, timing = effort.timed(lambda: spatial.predict_grid(gp, **options))
    result = f"a file of {Path('map.tif').stat().st_size / 1e6:.0f} MB"
    row = {"work": f"etopo, {side**2 // 10:,} cells", "Result": result}
    yield row | {key: timing[key] for key in ("seconds", "peak")}


_JOBS = {"meuse": _meuse, "heaton": _heaton, "etopo": _etopo}


def _in_a_folder(effort: Effort, name: str) -> list[Row]:
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        return list(_JOBS[name](effort))


def mapping(effort: Effort) -> Iterator[Row]:
    for name in effort.size(_JOBS, ["etopo"]):
        yield from effort.isolated(_in_a_folder, effort, name)
