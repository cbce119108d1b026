"""Past memory and past one process."""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import load_compiled_pass
from benchmarks.measure import Effort, Row, with_speed

_PART_ROWS = 10**6


def _generated(count: int, width: int, part: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, noisy targets and the function itself."""
    rng = np.random.default_rng([7, part])
    X = rng.random((count, width), np.float32)
    truth = np.sin(6 * X[:, 0]) * np.cos(4 * X[:, 1]) + np.sin(X[:, 2:].sum(1))
    return X, truth + 0.3 * rng.standard_normal(count, np.float32), truth


def _parts(count: int, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for part in range(-(-count // _PART_ROWS)):
        yield _generated(min(count, _PART_ROWS), width, part + 1)[:2]


def _write(folder: str, count: int) -> None:
    for part, (X, y) in enumerate(_parts(count, 8)):
        order = X[:, 0].argsort()
        table = pa.table([*X[order].T, y[order]], [*"abcdefgh", "y"])
        pq.write_table(table, Path(folder, f"{part:03}.parquet"), use_dictionary=False)


def _fit(effort: Effort, count: int, size: int | None, folder: str | None) -> Row:
    """SVGP with `size` points in 8-D, or without a size Vecchia in 2-D."""
    from scalegp import GPRegressor, backends, sources

    width = 8 if size else 2
    gp = GPRegressor(backend=backends.SVGP(n_inducing=size) if size else "vecchia")
    points, noisy, truth = _generated(effort.size(20_000, 600), width, 0)
    if not effort.quick:
        gp.fit(points[:600], noisy[:600]).predict(points[:9], True)
        load_compiled_pass()
    rows = (
        [sources.Parquet(folder, "y")]
        if folder
        else list(map(np.concatenate, zip(*_parts(count, width), strict=True)))
    )
    row = effort.timed(lambda: gp.fit(*rows))[1]
    label = f"{count:,} x {width}, {'Parquet' if folder else 'in memory'}"
    rmse = np.sqrt(np.mean((gp.predict(points) - truth) ** 2))
    return (
        {"data": label, "model": f"SVGP, {size} points" if size else "Vecchia"}
        | row
        | {"rmse": rmse}
    )


def _from_files(effort: Effort, count: int, size: int) -> Row:
    with TemporaryDirectory() as folder:
        _write(folder, count)
        return effort.isolated(_fit, effort, count, size, folder)


def rows(effort: Effort) -> Iterator[Row]:
    million, size = effort.size((10**6, 512), (60, 8))
    for count in (million, 10 * million):
        yield _from_files(effort, count, size)
    yield effort.isolated(_fit, effort, 10 * million, None, None)


def _ripples(X: np.ndarray) -> np.ndarray:
    a, b = X.T
    return np.sin(9 * a) * np.cos(7 * b) + 0.3 * np.sin(90 * a + 60 * b**2)


def _noisy_ripples(part: int, count: int) -> pd.DataFrame:
    rng = np.random.default_rng([8, part])
    X = rng.random((count, 2))
    return pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": _ripples(X) + rng.standard_normal(count)})


def _fit_ripples(effort: Effort, files: str) -> Row:
    from scalegp import GPRegressor, sources

    test = _noisy_ripples(10**6, effort.size(10_000, 50))
    points = test[["a", "b"]]
    GPRegressor(backend="vecchia").fit(points[:600], test.y[:600])
    gp, row = effort.timed(lambda: GPRegressor().fit(sources.Parquet(files, "y")))
    mean, std = gp.predict(points, return_std=True, latent=True)
    errors = mean - _ripples(points.to_numpy())
    scores = {"rmse": np.sqrt(np.mean(errors**2)), "coverage": np.mean(np.abs(errors) < 1.96 * std)}
    return {"model": gp.backend_.name, "seconds": row["seconds"], "peak": row["peak"]} | scores


def cells(effort: Effort) -> Iterator[Row]:
    size = effort.size(500_000, 60)
    with TemporaryDirectory() as folder:
        for part in range(effort.size(100, 1)):
            table = _noisy_ripples(part, size).astype("float32")
            table.to_parquet(Path(folder, f"{part:02}.parquet"), use_dictionary=False)
        for pattern, n_files in effort.size({"00": 1, "0?": 10, "??": 100}, {"00": 1}).items():
            found = effort.isolated(_fit_ripples, effort, f"{folder}/{pattern}.parquet")
            yield {"data": f"{n_files * size:,} rows"} | found


def _cell_passes(effort: Effort, count: int) -> Row:
    """The whole of a default fit, whose workers also make up the rows."""
    import dask.dataframe as dd

    from scalegp import GPRegressor
    from scalegp._table.dask_rows import DaskRows

    size = min(count, 10**6)
    frame = dd.from_map(
        _noisy_ripples, range(count // size), args=[size], meta=_noisy_ripples(0, 0)
    )
    few = _noisy_ripples(0, min(count, 600))
    GPRegressor(backend="vecchia").fit(few[["a", "b"]], few.y)
    passes, map_add = [], DaskRows.map_add

    def timed(*arguments: object, **options: object) -> object:
        start, sums = time.perf_counter(), map_add(*arguments, **options)
        passes.append(time.perf_counter() - start)
        return sums

    with patch.object(DaskRows, "map_add", timed):
        row = Effort(repeats=1).timed(lambda: GPRegressor().fit(frame[["a", "b"]], frame.y))[1]
    return {"data": f"{count:,} x 2, cells", "seconds": sum(passes), "whole": row["seconds"]}


def _last_pass(effort: Effort, count: int) -> Row:
    import dask.array as da

    from scalegp import GPRegressor, backends, kernels

    X = da.random.default_rng(0).random((count, 8), chunks=(effort.size(250_000, 300), 8)).persist()
    y = da.sin(6 * X[:, 0]).persist()
    backend = backends.SVGP(inducing=_generated(512, 8, 0)[0])
    gp = GPRegressor(kernels.Matern(1.5, 1.0, 1.0), backend=backend, noise=0.1, optimize=False)
    gp.fit(X[:500_000], y[:500_000])
    return {"data": f"{count:,} x 8, SVGP"} | effort.timed_pass(lambda: gp.fit(X, y))


def _on_a_cluster(effort: Effort, workers: int) -> list[Row]:
    import dask
    from distributed import Client, LocalCluster

    settings = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
        "processes": not effort.quick,
    }
    # With no core to spare, Dask's own profiler would slow only the larger cluster.
    dask.config.set({"distributed.worker.profile.enabled": False})
    with LocalCluster(n_workers=workers, **settings) as cluster, Client(cluster):
        rows = [_last_pass(effort, effort.size(2 * 10**6, 600))]
        rows.append(_cell_passes(effort, effort.size(16 * 10**6, 100)))
    return [row | {"model": f"{workers} one-thread worker(s)"} for row in rows]


def cluster(effort: Effort) -> Iterator[Row]:
    one, two = (effort.isolated(_on_a_cluster, effort, workers) for workers in (1, 2))
    for alone, together in zip(one, two, strict=True):
        yield from with_speed([alone], [together]) if alone["seconds"] else ()
