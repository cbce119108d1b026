"""A Parquet source has the rows and columns that pandas reads."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from scalegp import GPRegressor
from scalegp._table.columns import Column
from scalegp._table.parquet import ParquetColumns
from scalegp.kernels import Matern
from scalegp.sources import Parquet
from tests.helpers import assert_agree, wavy

X, y = wavy(24)
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "t": y})
YEARS = TABLE.assign(year=[2019, 2020, 2021] * 8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def numbers_in(path, inputs=None):
    found = ParquetColumns(Parquet(path, "t", inputs))
    return found.inputs, found.rows((Column(),) * len(found.inputs), 0, False, False)


def assert_reads(path, expected, inputs=None):
    names, rows = numbers_in(path, inputs)
    expected_inputs = expected.drop(columns="t")
    assert names == list(expected_inputs)
    np.testing.assert_array_equal(rows.reservoir.X, expected_inputs.astype(object).astype(float))
    np.testing.assert_array_equal(rows.reservoir.y, expected["t"])


@pytest.mark.parametrize(
    "keys",
    [[2019, 2020, 2021], [0.5, -1.25, 10.0], [2**40, 1, 2], ["01", "02", "10"], [1e-7, 1e22, 1]],
)
def test_partition_keys_that_are_numbers_are_inputs(keys):
    table = TABLE.assign(key=keys * 8, half=[0, 1] * 12)
    table.to_parquet("data", partition_cols=["key", "half"])
    assert_reads("data", pd.read_parquet("data"))


def test_a_fit_on_a_partitioned_folder_is_the_fit_on_its_frame():
    YEARS.to_parquet("data", partition_cols=["year"])
    frame = pd.read_parquet("data").astype(float)
    inputs = frame.drop(columns="t")
    found = GPRegressor().fit(Parquet("data", "t"))
    assert_agree(found.predict(inputs), GPRegressor().fit(inputs, frame["t"]).predict(inputs), 1e-6)


def test_keys_of_text_are_categories_or_dates():
    table = TABLE.assign(side=["north", "south east"] * 12, day=["2024-01-05", "2024-02-09"] * 12)
    table.to_parquet("data", partition_cols=["side", "day"])
    summary = GPRegressor(Matern()).fit(Parquet("data", "t")).summary()
    assert "side: a category of 2 levels" in summary
    assert "day: a time" in summary


def test_a_missing_key_is_a_missing_value():
    TABLE.assign(year=[2019, None] * 12).to_parquet("data", partition_cols=["year"])
    with pytest.raises(ValueError, match=r"HIVE_DEFAULT.*'year' has nan"):
        numbers_in("data")


def test_a_key_that_is_also_stored_is_one_column():
    for year, part in YEARS.groupby("year"):
        Path(f"data/year={year}").mkdir()
        part.to_parquet(f"data/year={year}/0.parquet")
    assert_reads("data", YEARS.sort_values("year", kind="stable"))


@pytest.mark.parametrize("pattern", ["year=202*", "*=202?/*.parquet", "year=202[01]/**"])
def test_patterns_over_partitions(pattern):
    YEARS.to_parquet("data", partition_cols=["year"])
    Path("data/year=2020/_SUCCESS").touch()
    assert_reads(f"data/{pattern}", pd.read_parquet("data", filters=[("year", ">", 2019)]))


def test_a_key_in_the_given_path_is_read_only_on_request():
    YEARS.to_parquet("data", partition_cols=["year"])
    one_year = pd.read_parquet("data/year=2020")
    assert_reads("data/year=2020", one_year)
    assert_reads("data/year=2020", one_year.assign(year=2020), ["a", "b", "year"])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(24) ** 2),
        pd.Index(np.arange(24) ** 2, name="id"),
        pd.RangeIndex(100, 148, 2, name="id"),
        pd.date_range("2020", periods=24, name="day"),
        pd.MultiIndex.from_product([range(12), ["x", "y"]], names=["id", None]),
    ],
)
def test_an_index_is_an_input_only_on_request(index):
    table = TABLE.set_index(index)
    table.to_parquet("data/all.parquet")
    assert_reads("data", TABLE)
    if "id" in index.names:
        assert_reads("data", table.reset_index()[["id", "t"]], ["id"])


def test_the_index_that_dask_writes_is_no_input():
    dd.from_pandas(TABLE, npartitions=3).to_parquet("data", compute_kwargs={"scheduler": "sync"})
    assert_reads("data", TABLE)


def test_parts_are_found_under_any_name_and_behind_links():
    Path("elsewhere").mkdir()
    Path("data/linked").symlink_to("../elsewhere")
    names = ["data/0.parquet.gzip", "data/1.bin", "data/2_0", "elsewhere/3.parquet"]
    for number, name in enumerate(names):
        TABLE[6 * number : 6 * number + 6].to_parquet(name)
    assert_reads("data", pd.read_parquet("data"))
    Path("data/README.md").write_text("Soundings")
    Path("data/_SUCCESS").touch()
    assert_reads("data", TABLE)
    assert_reads("data/*", TABLE)


def test_links_within_a_folder_repeat_no_rows():
    YEARS.to_parquet("data", partition_cols=["year"])
    expected = pd.read_parquet("data")
    Path("data/latest").symlink_to("year=2021")
    Path("data/self").symlink_to(".")
    assert_reads("data", expected)


def test_a_damaged_part_is_not_passed_over():
    TABLE.to_parquet("data/0.parquet")
    Path("data/1.parquet.gzip").touch()
    with pytest.raises(ValueError, match=r"1\.parquet\.gzip is cut short"):
        numbers_in("data")


def test_parts_of_different_types_lose_nothing():
    first = TABLE.astype({"a": "float32", "b": int})
    second = TABLE.assign(a=1700000001.25)
    first.to_parquet("data/0.parquet")
    second[["t", "b", "a"]].to_parquet("data/1.parquet")
    pd.DataFrame().to_parquet("data/2.parquet")
    assert_reads("data", pd.concat([first, second]))


@pytest.mark.parametrize("path", ["lake", "lake/data", "lake/*/*.parquet", ".", "link"])
@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        ("metadata/00001-5f2a.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_tables_with_a_log_are_refused(marker, kind, path):
    Path("lake/data").mkdir(parents=True)
    TABLE.to_parquet("lake/data/0.parquet")
    Path("lake", marker).parent.mkdir()
    Path("lake", marker).write_text("{}")
    Path("link").symlink_to("lake/data/0.parquet")
    with pytest.raises(ValueError, match=rf"lake is an? {kind} table.*outside that folder"):
        numbers_in(path)
