"""Vecchia on rows that are never held: from Parquet files, and on a cluster."""

from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from scalegp import GPRegressor, load
from scalegp._search import pooling
from scalegp._table import dask_rows, parquet, pools
from scalegp.backends import SVGP, VFE, Vecchia
from scalegp.kernels import Matern
from scalegp.sources import Parquet
from tests.helpers import assert_agree, held


def field(X):
    return np.sin(9 * X[:, 0]) * np.cos(7 * X[:, 1]) + 0.5 * np.sin(
        70 * X[:, 0] + 40 * X[:, 1] ** 2
    )


RNG = np.random.default_rng(0)
X = RNG.uniform(size=(200_000, 2))
X = X[X[:, 0].argsort()]
y = field(X) + RNG.standard_normal(len(X))
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "t": y})
POINTS = RNG.uniform(size=(300, 2))
CELLS = Vecchia(n_predict_neighbors=30, pooling=0.07)


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(parquet, "_RESERVOIR_NUMBERS", 2**17)
    monkeypatch.setattr(parquet, "_READ_NUMBERS", 2**15)
    monkeypatch.setattr(dask_rows, "_RESERVOIR_NUMBERS", 2**17)
    monkeypatch.setattr(pooling, "LOADED_UP_TO", 20_000)
    with dask.config.set(scheduler="synchronous"):
        yield


def in_cells(*rows):
    return held(Matern(1.5, 0.05, 0.5), 1.0, CELLS, "constant").fit(*rows)


def lazily(*arrays):
    return [da.from_array(array, (17_000, *array.shape[1:])) for array in arrays]


def fitted_to_partitions(**settings):
    """None of them may be read more than four times."""
    readings = Counter()

    def read(start, _):
        readings[start] += 1
        return TABLE[start : start + 50_000]

    frame = dd.from_map(read, range(0, len(TABLE), 50_000), args=[str(settings)], meta=TABLE[:0])
    gp = GPRegressor(**settings).fit(frame[["a", "b"]], frame["t"])
    assert len(readings) == 4
    assert max(readings.values()) <= 4
    return gp


@pytest.mark.parametrize(("source", "kernel"), [("cluster", None), ("file", Matern(1.5))])
def test_streamed_rows_give_the_model_of_rows_in_memory(source, kernel, tmp_path):
    in_memory = GPRegressor(kernel).fit(TABLE[["a", "b"]], TABLE["t"])
    points = pd.DataFrame(POINTS, columns=["a", "b"])
    expected = in_memory.predict(points, True)
    assert np.sqrt(np.mean((expected[0] - field(POINTS)) ** 2)) < 0.13
    if source == "file":
        TABLE.to_parquet(tmp_path / "rows.parquet")
        gp = GPRegressor(kernel).fit(Parquet(tmp_path / "rows.parquet", "t"))
    else:
        gp = fitted_to_partitions(kernel=kernel)
    assert gp.backend_.pooling == pytest.approx(in_memory.backend_.pooling)
    assert not gp._model.pseudo.keeps_rows
    assert_agree(gp.predict(points, True), expected, 1e-6)
    assert gp.log_evidence_ == pytest.approx(in_memory.log_evidence_, rel=1e-9)


def test_it_answers_for_the_rows_and_survives_a_file(tmp_path):
    streamed, whole = in_cells(*lazily(X, y)), in_cells(X, y)
    some = X[::400], y[::400]
    assert_agree(streamed.loo(*some).residuals, whole.loo(*some).residuals, 1e-8)
    assert streamed.loo().coverage == pytest.approx(0.95, abs=0.01)
    blocks = (X[:, 0] * 4).astype(int)
    by_block = [gp.loo(X, y, hold_out=blocks).rmse for gp in (streamed, whole)]
    assert by_block[0] == pytest.approx(by_block[1])
    with pytest.raises(ValueError, match="not the training rows"):
        streamed.loo(X[:9] + 5, y[:9])

    streamed.save(tmp_path / "model.sgp")
    assert (tmp_path / "model.sgp").stat().st_size < X.nbytes / 8
    loaded = load(tmp_path / "model.sgp")
    for gp in (loaded, whole):
        gp.partial_fit(POINTS * 1.2, field(POINTS))
    assert_agree(loaded.predict(POINTS, True), whole.predict(POINTS, True), 1e-8)
    with pytest.raises(ValueError, match="without noise_var"):
        loaded.partial_fit(POINTS, field(POINTS), noise_var=0.1)


def test_too_many_cells_are_refused(monkeypatch):
    monkeypatch.setattr(pools, "MOST_CELLS", 1000)
    with pytest.raises(MemoryError, match="wider cells"):
        in_cells(*lazily(X, y))


@pytest.mark.filterwarnings("ignore:.*reached max_iter")
@pytest.mark.parametrize(
    "settings",
    [
        {"backend": SVGP(n_inducing=16, max_iter=5), "mean": "linear"},
        {"backend": VFE(n_inducing=16), "geographic": True},
    ],
    ids=str,
)
def test_a_partition_is_read_at_most_four_times(settings):
    fitted_to_partitions(**settings)
