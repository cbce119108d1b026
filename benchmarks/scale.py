"""Past memory and past one process."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import load_compiled_pass
from benchmarks.measure import Effort, Row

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
    million, large, small = effort.size((10**6, 512, 256), (60, 8, 4))
    for count in (million, 10 * million):
        yield effort.isolated(_fit, effort, count, large, None)
    yield _from_files(effort, 10 * million, large)
    for count in effort.size((10**7, 10**8), ()):
        yield _from_files(effort, count, small)
    for count in (million, 10 * million):
        yield effort.isolated(_fit, effort, count, None, None)


def _data_pass(effort: Effort, workers: int, count: int) -> Row:
    import dask
    import dask.array as da
    from distributed import Client, LocalCluster

    from scalegp import GPRegressor, backends, kernels

    received = []

    class CountingClient(Client):
        def gather(self, *arguments: object, **options: object) -> object:
            results = super().gather(*arguments, **options)
            received.append(len(pickle.dumps(results)))
            return results

    settings = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
        "processes": not effort.quick,
    }
    # With no core to spare, Dask's own profiler would slow only the larger cluster.
    dask.config.set({"distributed.worker.profile.enabled": False})
    with LocalCluster(n_workers=workers, **settings) as cluster, CountingClient(cluster):
        X = (
            da.random.default_rng(0)
            .random((count, 8), chunks=(effort.size(250_000, 300), 8))
            .persist()
        )
        y, backend = da.sin(6 * X[:, 0]).persist(), backends.SVGP(inducing=_generated(512, 8, 0)[0])
        gp = GPRegressor(kernels.Matern(1.5, 1.0, 1.0), backend=backend, noise=0.1, optimize=False)
        gp.fit(X[:500_000], y[:500_000])
        received.clear()
        row = effort.timed_pass(lambda: gp.fit(X, y))
    label, megabytes = f"{workers} one-thread worker(s)", sum(received) / len(row["runs"]) / 1e6
    return {"data": f"{count:,} x 8", "model": label, "received": megabytes} | row


def cluster(effort: Effort) -> Iterator[Row]:
    count = effort.size(4 * 10**6, 600)
    one, two = (effort.isolated(_data_pass, effort, workers, count) for workers in (1, 2))
    yield one | {"speed": 1.0}
    yield two | {"speed": one["seconds"] / two["seconds"]}
    yield effort.isolated(_data_pass, effort, 2, count // 4)
