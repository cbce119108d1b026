"""Arrays, memory maps, Parquet, streams and Dask give the same model."""

import os
import signal
from functools import partial
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

from scalegp import GPRegressor
from scalegp._table import dask_rows as cluster
from scalegp._table import parquet
from scalegp.backends import RFF, SVGP, VFE, Vecchia
from scalegp.kernels import Matern
from scalegp.sources import Parquet
from tests.helpers import WEIGHT_SPACE, assert_agree, held, small, wavy

X, y = wavy(24_000)
TABLE = pd.DataFrame({"a": 1000 + X[:, 0], "b": X[:, 1], "t": y, "v": X[:, 1] / 50}).sort_values(
    "a", ignore_index=True
)
INPUTS, POINTS = TABLE[["a", "b"]], TABLE[["a", "b"]][::500] + 0.01
CUTS = [0, 7, 7, 9000, 23_999, 24_000]
PARTS = [TABLE[start:stop] for start, stop in pairwise(CUTS)]


@pytest.fixture(autouse=True)
def small_reservoirs(monkeypatch):
    """So that these tables, like large ones, are more than their reservoirs."""
    monkeypatch.setattr(parquet, "_RESERVOIR_NUMBERS", 0)
    monkeypatch.setattr(cluster, "_RESERVOIR_NUMBERS", 0)


@pytest.fixture
def folder(tmp_path):
    for number, part in enumerate(PARTS):
        part.to_parquet(tmp_path / f"part{number}.parquet", row_group_size=5000)
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


@pytest.fixture(scope="module")
def client():
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        # With None, the scheduler would still take port 8787.
        "dashboard_address": "127.0.0.1:0",
    }
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        # The workers, and those that replace them, then share one import of torch.
        get_mp_context().set_forkserver_preload([__name__])
        with LocalCluster(**settings) as workers, Client(workers) as client:
            yield client


def frames():
    return dd.from_map(pd.DataFrame.copy, PARTS, meta=TABLE[:0])


def with_held_basis(name):
    backend = small(name).set_params(**{} if name == "rff" else {"inducing": POINTS})
    return held(Matern(1.5, [0.4, 0.6], 1.0), 0.01, backend, "linear")


@pytest.mark.parametrize("name", WEIGHT_SPACE)
def test_every_source_gives_the_same_posterior(name, folder, client):
    whole = with_held_basis(name).fit(INPUTS, TABLE["t"], noise_var=TABLE["v"])
    stream, lazy = with_held_basis(name), frames()
    for part in filter(len, PARTS[::-1][1:] + PARTS[-1:]):
        stream.partial_fit(part[["a", "b"]], part["t"], noise_var=part["v"])
    for gp in (
        stream,
        with_held_basis(name).fit(Parquet(folder, "t", noise_var="v")),
        with_held_basis(name).fit(Parquet(folder / "p*.parquet", "t", ["a", "b"], noise_var="v")),
        with_held_basis(name).fit(lazy[["a", "b"]], lazy["t"], noise_var=lazy["v"]),
    ):
        assert_agree(gp.predict(POINTS, True), whole.predict(POINTS, True), 1e-6)
        assert gp.log_evidence_ == pytest.approx(whole.log_evidence_, rel=1e-6)


def test_sorted_files_are_learned_and_scored_like_arrays(folder, client):
    source = Parquet(folder, "t", ["a", "b"])
    gp = GPRegressor(Matern(2.5), backend=small("svgp")).fit(source)
    lazy, expected = frames(), gp.evaluate(INPUTS, TABLE["t"])
    assert expected.rmse < 0.103
    for report in (gp.evaluate(Parquet(folder, "t")), gp.evaluate(lazy[["a", "b"]], lazy["t"])):
        for score in ("n_rows", "rmse", "r2", "nll", "crps", "coverage", "observed", "pit"):
            assert_agree(getattr(report, score), getattr(expected, score), 1e-9)
    with pytest.warns(UserWarning, match="seem to be training rows"):
        gp.calibrate(source)
    assert gp.evaluate(source).coverage == pytest.approx(0.95, abs=0.01)


def test_memory_maps_are_not_converted(tmp_path):
    np.save(tmp_path / "X.npy", (1000 * X).astype(np.int16))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    gp = held(Matern(1.5, 400.0, 1.0), 0.01, small("vfe"))
    assert np.shares_memory(gp.fit(mapped, y)._model.schema.inputs(mapped), mapped)
    assert_agree(gp.predict(mapped[:9]), gp.fit(np.array(mapped, float), y).predict(mapped[:9]), 0)


@pytest.mark.parametrize(
    "backend", [VFE(n_inducing=10, max_iter=3), RFF(n_features=20, max_iter=3)]
)
@pytest.mark.filterwarnings("ignore:.*reached max_iter")
def test_workers_compute_the_gradients(backend, client, monkeypatch):
    arrays = da.from_array(X[:900], (250, 1)), da.from_array(y[:900], 400)
    monkeypatch.setattr(cluster.DaskRows, "is_streamed", True)
    remote, local = (
        GPRegressor(Matern(), backend=backend).fit(*rows) for rows in (arrays, (X[:900], y[:900]))
    )
    assert remote.history_[-1] > remote.history_[0]
    assert_agree(remote.history_, local.history_, 1e-4)


def test_auto_leaves_the_rows_on_the_cluster_if_pooling_cannot_shrink_them(client):
    rows = cluster.DaskRows.open(da.from_array(X, 5000), y, {}, 0)
    assert rows.reservoir.count <= 10_000
    gp = GPRegressor(Matern(1.5, 0.5, 1.0), optimize=False)
    gp.fit(da.from_array(X, 5000), np.sin(40 * X[:, 0]))
    assert gp.backend_.name == "svgp"
    assert "stay on the cluster, and pooling cannot shrink them" in gp.summary()


def test_predictions_on_dask_are_lazy(name, client):
    gp = held(Matern(1.5, 0.4), 0.01, small(name)).fit(INPUTS[::100], TABLE["t"][::100])
    inputs = INPUTS[::40]
    lazy = dd.from_map(pd.DataFrame.copy, [inputs[:1], inputs[:0], inputs[1:]], meta=inputs[:0])
    mean, std = gp.predict(lazy, return_std=True)
    assert isinstance(mean, da.Array)
    assert_agree(da.compute(mean, std), gp.predict(inputs, True), 1e-9)
    assert_agree(
        da.compute(*gp.predict_interval(lazy, 0.5)), gp.predict_interval(inputs, 0.5), 1e-9
    )
    unread = dd.from_map(lambda _: 1 / 0, [0], meta=INPUTS[:0])
    assert gp.predict(unread).ndim == 1
    with pytest.raises(ValueError, match="same order"):
        gp.predict(lazy[["b", "a"]])


def dies_on_its_second_reading(marks, part):
    count = len(list(marks.iterdir()))
    (marks / str(count)).touch()
    if count == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return part


def hurt_and_whole(backend, marks):
    """A fit during which a worker is killed, and the same fit in peace."""

    def block(part, block_id=None):
        return dies_on_its_second_reading(marks, part) if block_id[0] == 1 else part

    inputs, targets = (
        da.from_array(INPUTS.to_numpy(), 5000),
        da.from_array(TABLE["t"].to_numpy(), 5000),
    )
    model = partial(held, Matern(1.5, 0.4, 1.0), 0.01, backend)
    hurt = model().fit(inputs.map_blocks(block, meta=np.empty((0, 2))), targets)
    assert len(list(marks.iterdir())) > 2
    return hurt, model().fit(inputs, targets)


def test_a_worker_killed_in_mid_fit_changes_nothing(client, tmp_path):
    hurt, whole = hurt_and_whole(small("rff"), tmp_path)
    assert torch.equal(hurt._model.posterior.sums.gram, whole._model.posterior.sums.gram)


def test_a_worker_killed_while_it_sums_cells_changes_nothing(client, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_RESERVOIR_NUMBERS", 2**12)
    monkeypatch.setattr("scalegp._search.pooling.LOADED_UP_TO", 1000)
    hurt, whole = hurt_and_whole(Vecchia(pooling=0.1), tmp_path)
    assert not hurt._model.pseudo.keeps_rows
    points = INPUTS.to_numpy()[::100]
    np.testing.assert_array_equal(hurt.predict(points, True), whole.predict(points, True))


def test_bad_files_and_partitions_are_named(folder, client):
    gp, last = GPRegressor(backend=SVGP()), folder / "part5.parquet"
    spoiled = TABLE[:10].assign(b=[0, 0, 0, np.inf, *[0] * 6])
    for content, message in (
        (spoiled, "'b' has inf in row 3"),
        (TABLE[:10].drop(columns="a"), "no column 'a'"),
        (TABLE[:10].assign(t="deep"), "'t' is read as a number, but has 'deep'"),
    ):
        content.to_parquet(last)
        with pytest.raises(ValueError, match=rf"part5\.parquet.*{message}"):
            gp.fit(Parquet(folder, "t"))
    last.write_bytes(last.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"part5\.parquet is cut short"):
        gp.fit(Parquet(folder, "t"))
    with pytest.raises(FileNotFoundError, match="no Parquet files"):
        gp.fit(Parquet(folder / "none*", "t"))
    lazy = dd.from_map(pd.DataFrame.copy, [*PARTS, spoiled], meta=TABLE[:0])
    with pytest.raises(ValueError, match=r"X has inf in partition 5, row 3 .row 24003"):
        gp.fit(lazy[["a", "b"]], lazy["t"])


def test_streamed_rows_off_the_globe_are_refused(folder):
    gp = GPRegressor(geographic=True)
    lazy = frames()
    with dask.config.set(scheduler="synchronous"):
        for rows in ([Parquet(folder, "t", ["b", "a"])], [lazy[["b", "a"]], lazy["t"]]):
            with pytest.raises(ValueError, match="latitude outside -90 to 90"):
                gp.fit(*rows)


def test_dask_masks_and_dates_are_refused():
    inputs, gp = np.arange(20.0)[:, None], GPRegressor()
    with dask.config.set(scheduler="synchronous"):
        with pytest.raises(ValueError, match="X has nan in partition 0, row 7"):
            gp.fit(da.ma.masked_equal(da.from_array(inputs), 7), inputs[:, 0])
        with pytest.raises(ValueError, match="dates"):
            gp.fit(da.from_array(np.arange(20).astype("datetime64[D]")[:, None]), inputs[:, 0])
