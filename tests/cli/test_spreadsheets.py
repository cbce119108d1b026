"""What people leave in a spreadsheet gives the clean table's model, or a message with the cause."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

from scalegp import load
from scalegp._cli.commands import app
from tests.helpers import assert_agree

DEPTH = np.linspace(1, 9, 18).round(2)
TABLE = pd.DataFrame({"lake": np.repeat(["Eyre", "Tana", "Van"], 6), "depth": DEPTH})
TABLE["salt"] = (np.sin(DEPTH) + np.repeat([2, 5, 3], 6)).round(2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("clean.csv", index=False)


def run(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr


def predictions(path):
    run(f"fit {path} --target salt --inputs lake,depth --kernel matern32 -o m.sgp")
    return load("m.sgp").predict(TABLE[["lake", "depth"]])


def refusal(table, options="--target salt"):
    table.to_csv("t.csv", index=False)
    return run(f"fit t.csv {options} -o m.sgp", 1)


@pytest.mark.parametrize(
    ("labels", "statistics", "position"),
    [
        (["Average"], ["mean"], 18),
        (["Std. dev.", "MEDIAN:"], ["std", "median"], 18),
        (["", ""], ["sum", "mean"], 18),
        (["Grand total"], ["sum"], 0),
        (["Subtotal"], ["min"], 6),
    ],
)
def test_summary_rows_are_refused(labels, statistics, position):
    rows = TABLE[["depth", "salt"]].agg(statistics).assign(lake=labels)
    message = refusal(pd.concat([TABLE[:position], rows, TABLE[position:]])[list(TABLE)])
    assert f"row {position + 1} under the header" in message
    assert "summary of the other rows" in message


def test_a_level_called_average_is_no_summary():
    TABLE.replace("Van", "average").to_csv("t.csv", index=False)
    run("fit t.csv --target salt --inputs lake,depth --kernel rbf -o m.sgp")
    assert "18 rows" in load("m.sgp").summary()


@pytest.mark.parametrize("options", ["", "--drop-bad-rows"])
def test_a_limit_in_the_target_is_never_dropped(options):
    table = TABLE.assign(salt=TABLE.salt.astype(str).mask(TABLE.salt < 2, "<2"))
    message = refusal(table, f"--target salt {options}")
    assert "'<2' is a limit" in message
    assert "--censored" in message
    assert "--drop" not in message


def test_missing_and_misspelled_classes_are_refused():
    def with_last(label):
        return TABLE.assign(lake=[*TABLE.lake[:-1], label])

    options = "--target lake --classify --kernel rbf"
    assert "'#N/A' stands for a missing value" in refusal(with_last("#N/A"), options)
    run(f"fit t.csv {options} --drop-bad-rows -o m.sgp")
    assert list(load("m.sgp").classes_) == ["Eyre", "Tana", "Van"]
    assert "both 'VAN' and 'Van'" in refusal(with_last("VAN"), options)


def test_the_first_visible_sheet_with_the_columns_is_read():
    with pd.ExcelWriter("t.xlsx") as book:
        TABLE.assign(salt=0).to_excel(book, sheet_name="draft", index=False)
        TABLE[["lake"]].to_excel(book, sheet_name="lakes", index=False)
        TABLE.to_excel(book, sheet_name="samples", index=False, startrow=2, startcol=1)
        TABLE[::6].assign(more=1).to_excel(book, sheet_name="extract", index=False)
        book.sheets["draft"].sheet_state = "hidden"
        book.book.active = 1
    assert_agree(predictions("t.xlsx"), predictions("clean.csv"), 1e-9)


def test_a_merged_cell_holds_for_each_of_its_rows():
    TABLE.set_index(["lake", "depth"]).to_excel("t.xlsx", merge_cells=True)
    assert openpyxl.load_workbook("t.xlsx").active.merged_cells.ranges
    assert_agree(predictions("t.xlsx"), predictions("clean.csv"), 1e-9)


def test_a_workbook_gets_long_numbers_as_text():
    predictions("clean.csv")
    ids, price = [-(10**17) - 1, None, 12], Decimal("1234567890.123456789")
    TABLE[:3].assign(id=pd.array(ids, "Int64"), price=price).to_parquet("t.parquet")
    run("predict m.sgp t.parquet -o out.xlsx")
    rows = list(openpyxl.load_workbook("out.xlsx").active.values)[1:]
    assert [row[3] for row in rows] == [str(ids[0]), None, 12]
    assert rows[0][4] == str(price)


def test_a_partition_key_of_text_is_an_input():
    TABLE.to_parquet("lakes", partition_cols=["lake"])
    run("fit lakes --target salt --kernel rbf -o m.sgp")
    assert "lake: a category of 3 levels" in load("m.sgp").summary()


def test_rows_of_other_widths_keep_their_places_across_blocks(monkeypatch):
    predictions("clean.csv")
    monkeypatch.setattr("scalegp._cli.reading._BLOCK_BYTES", 128)
    endings = np.random.default_rng(0).choice([",a", ",a", "", ",a,", ',"a\nb"', ",a\n"], 300)
    lines = [f"Van,{number / 100}{ending}" for number, ending in enumerate(endings)]
    Path("t.csv").write_text("\n".join(["lake,depth,note", *lines]))
    run("predict m.sgp t.csv -o out.csv")
    assert list(pd.read_csv("out.csv").depth) == [number / 100 for number in range(300)]
