"""Every source refuses the same cells, and says where they are in its own terms."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from scalegp import GPRegressor
from scalegp._cli.commands import app
from scalegp.sources import Parquet
from tests.helpers import wavy

X, y = wavy(40)
CLEAN = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "v": 0.01})
FAULTS = [("b", np.inf), ("y", np.nan), ("y", -np.inf), ("v", np.inf), ("v", -0.5)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spoiled(column, value):
    table = CLEAN.copy()
    table.loc[27, column] = value
    return table


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(("column", "value"), FAULTS)
def test_each_source_names_the_row(column, value):
    table = spoiled(column, value)
    argument = {"b": "X", "y": "y", "v": "noise_var"}[column]
    gp = GPRegressor()
    with pytest.raises(ValueError, match=f"^{argument} .* in 1 row; the first is row 27"):
        gp.fit(table[["a", "b"]], table["y"], noise_var=table["v"])

    table.to_parquet("rows.parquet")
    with pytest.raises(ValueError, match=f"rows.parquet: .*'{column}' has {value} in row 27 "):
        gp.fit(Parquet("rows.parquet", "y", noise_var="v"))

    lazy = dd.from_pandas(table, 2)
    with pytest.raises(
        ValueError, match=rf"^{argument} has {value} in partition 1, row 7 \(row 27"
    ):
        gp.fit(lazy[["a", "b"]], lazy["y"], noise_var=lazy["v"])

    table.to_csv("rows.csv", index=False)
    result = command("fit rows.csv --target y --noise-var v -o model.sgp")
    assert result.exit_code == 1
    assert f"rows.csv, column '{column}', row 28 under the header (line 29)" in result.stderr


@pytest.mark.parametrize("start", ["fit", "predict model.sgp", "evaluate model.sgp"])
def test_a_negative_variance_is_not_dropped_and_dropped_rows_do_not_shift_its_line(start):
    GPRegressor().fit(CLEAN[["a", "b"]], CLEAN["y"]).save("model.sgp")
    table = spoiled("v", -0.5)
    table.loc[3, "a"] = np.nan
    table.to_csv("rows.csv", index=False)
    more = "--target y -o new.sgp" if start == "fit" else ""
    result = command(f"{start} rows.csv --noise-var v --drop-bad-rows {more}")
    assert result.exit_code == 1
    assert "(line 29): the noise variance -0.5 is negative" in result.stderr


def test_rows_are_counted_across_chunks():
    inputs = np.zeros((1_200_000, 2))
    inputs[[600_000, 1_100_000], 1] = -np.inf
    inputs[1_100_000, 0] = np.inf
    with pytest.raises(ValueError, match="in 2 rows; the first is row 600000, column 1 "):
        GPRegressor().fit(inputs, inputs[:, 0])


@pytest.mark.parametrize("writer", ["pandas", "arrow"])
def test_categories_of_numbers_in_parquet_are_read_as_in_a_frame(writer):
    codes = 1000 + np.arange(40) % 7
    if writer == "pandas":
        CLEAN.assign(post=pd.Categorical(codes)).to_parquet("rows.parquet")
    else:
        columns = {"a": X[:, 0], "y": y, "post": pa.array(codes).dictionary_encode()}
        pq.write_table(pa.table(columns), "rows.parquet")
    reading = "post: a category of 7 levels"
    assert (
        reading in GPRegressor("matern").fit(Parquet("rows.parquet", "y", ["a", "post"])).summary()
    )
    assert reading in command("fit rows.parquet --target y --inputs a,post -o model.sgp").stdout
