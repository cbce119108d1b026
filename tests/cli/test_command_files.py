"""The commands read awkward tables rightly, and write their outputs without harm."""

import io
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from typer.testing import CliRunner

from scalegp import GPRegressor, load
from scalegp._cli.commands import app
from scalegp.kernels import Matern
from tests.helpers import assert_agree, wavy

X, y = wavy(20)
TABLE = pd.DataFrame({"east": X[:, 0], "north": X[:, 1], "zinc": y})
MODEL = GPRegressor(Matern()).fit(TABLE[["east", "north"]], TABLE["zinc"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("model.sgp")
    TABLE.to_csv("clean.csv", index=False)
    Path("data").mkdir()


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(line):
    """The error of a command that must fail and change nothing."""
    before = contents()
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    assert contents() == before
    return result.stderr.splitlines()[-1]


def predicted(text, options=""):
    """The cells that `predict` gives for a CSV file of this text."""
    Path("table.csv").write_text(text, encoding="utf-8")
    output = run(f"predict model.sgp table.csv {options}").stdout
    return pd.read_csv(io.StringIO(output), dtype=str, na_filter=False)


def refused(text, options=""):
    Path("table.csv").write_text(text, encoding="utf-8")
    return refusal(f"predict model.sgp table.csv {options}")


def assert_predictions(found):
    inputs = found[["east", "north"]].astype(float)
    assert_agree(found["mean"].astype(float), MODEL.predict(inputs), 1e-9)


# Parquet tables


def test_keys_are_inputs_and_the_index_is_not():
    table = TABLE.assign(depth=[0.5, 1.5] * 10).set_index(pd.Index(np.arange(20) ** 2, name="n"))
    table.to_parquet("data", partition_cols=["depth"])
    assert "Not using the index ['n']" in run("fit data --target zinc -o new.sgp").stderr
    assert list(load("new.sgp").feature_names_in_) == ["east", "north", "depth"]
    for source in ("data/depth=1.5", "data/depth=1*"):
        run(f"predict new.sgp {source} -o out.parquet")
        found = pd.read_parquet("out.parquet").set_index("n")
        pd.testing.assert_frame_equal(found[list(table)], table[1::2])


def test_keys_of_text_stay_as_they_were_written():
    table = TABLE.assign(code=["007"] * 10 + ["010"] * 10, site="a/b é")
    table.to_parquet("data", partition_cols=["code", "site"])
    run("predict model.sgp data -o out.parquet")
    found = pd.read_parquet("out.parquet")
    assert found[list(table)].to_numpy().tolist() == table.to_numpy().tolist()


def test_a_parquet_file_is_known_under_any_name():
    TABLE.to_parquet("table.bin")
    assert_predictions(pd.read_csv(io.StringIO(run("predict model.sgp table.bin").stdout)))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.float32(1.5), 1700000001.25, [1.5, 1700000001.25]),
        (np.int8(1), 2**40, [1, 2**40]),
        (np.float32(0.5), np.int32(2**24 + 1), [0.5, 2**24 + 1]),
        (None, "a", [None, "a"]),
        (7, "007", ["7", "007"]),
        (0.5, Decimal("0.12345678901234567891"), ["0.5", "0.12345678901234567891"]),
    ],
)
def test_parts_of_different_types_lose_nothing(first, second, expected):
    TABLE[:1].assign(extra=first).to_parquet("data/0.parquet")
    TABLE[1:2].assign(extra=second, late="x").to_parquet("data/1.parquet")
    run("predict model.sgp data -o out.parquet")
    found = pd.read_parquet("out.parquet").astype(object)
    found = found.where(found.notna(), None)
    assert list(found["extra"]) == expected
    assert list(found["late"]) == [None, "x"]
    assert_predictions(found)


def test_types_that_nothing_holds_are_refused():
    TABLE[:1].assign(id=0.5).to_parquet("data/0.parquet")
    TABLE[1:2].assign(id=2**60 + 1).to_parquet("data/1.parquet")
    assert "in the other files cannot hold" in refusal("predict model.sgp data -o out.parquet")


# Outputs


@pytest.mark.parametrize(
    "command",
    [
        "predict model.sgp data -o data/a.parquet",
        "predict model.sgp data -o data/new.csv",
        "predict model.sgp data -o alias/new.parquet",
        "predict model.sgp data -o elsewhere/new.parquet",
        "predict model.sgp data -o link.parquet",
        "predict model.sgp data -o hard.parquet",
        "predict model.sgp data/*.parquet -o data/a.parquet",
        "predict model.sgp data/*.parquet -o alias/new.parquet",
        "predict model.sgp data -o model.sgp",
        "evaluate model.sgp data --plot data/report.png",
        "calibrate model.sgp data -o data/new.sgp",
        "fit data --target zinc -o data/new.sgp",
        "fit data --target zinc -o new.sgp --checkpoint data/progress",
        "fit clean.csv --target zinc -o new.sgp --checkpoint clean.csv",
        "fit clean.csv --target zinc -o new.sgp --checkpoint data/../new.sgp",
    ],
)
def test_no_output_lands_on_or_in_an_input(command):
    TABLE.to_parquet("data/a.parquet")
    Path("elsewhere").mkdir()
    Path("data/linked").symlink_to("../elsewhere")
    Path("alias").symlink_to("data")
    Path("link.parquet").symlink_to("data/new.parquet")
    Path("hard.parquet").hardlink_to("data/a.parquet")
    message = refusal(command)
    assert "would destroy an input" in message or "would become part of the input" in message


def test_an_output_may_lie_beside_the_matches_of_a_pattern():
    TABLE.to_parquet("data/a.parquet")
    run("predict model.sgp data/*.parquet -o data/out.csv")
    assert_predictions(pd.read_csv("data/out.csv"))


def test_a_model_can_be_calibrated_in_place():
    run("calibrate model.sgp -o model.sgp")
    assert "calibrated" in load("model.sgp").summary()


@pytest.mark.parametrize(
    "name", ["p.xls", "p.JSON", "p.tif", "p.csv.zip", "p.json.gz", "p.parquet.gz", "p.sgp"]
)
def test_a_format_that_is_not_written_is_refused_before_any_work(name):
    assert "End the name in .csv" in refusal(f"predict absent.sgp absent.csv -o {name}")


@pytest.mark.parametrize("command", ["fit absent.csv --target zinc", "calibrate absent.sgp"])
def test_a_model_is_not_saved_as_a_table(command):
    assert "End the name in .sgp" in refusal(f"{command} -o clean.csv")


@pytest.mark.parametrize("name", ["p", "p.txt", "p.v2", "p.csv.gz", "p.csv.bz2", "p.tsv.xz"])
def test_other_names_give_csv_which_can_be_read_again(name):
    run(f"predict model.sgp clean.csv -o {name}")
    assert_predictions(pd.read_csv(name, sep="\t" if "tsv" in name else ","))
    run(f"predict model.sgp {name} --prefix again_ -o out.csv")
    found = pd.read_csv("out.csv")
    assert list(found["again_mean"]) == list(found["mean"])


def test_predictions_go_through_a_pipe():
    os.mkfifo("pipe.parquet")
    with open(os.open("pipe.parquet", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        run("predict model.sgp clean.csv -o pipe.parquet")
        assert_predictions(pd.read_parquet(io.BytesIO(reader.read())))
    assert Path("pipe.parquet").is_fifo()


# CSV files


@pytest.mark.parametrize("options", ["", "--drop-bad-rows"])
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "notes", [['"', "b", '"'], ['"', '"', "c"], ['"a', "b", "c"], ['"a', "b", '"c"']]
)
def test_stray_quotes_swallow_no_rows(notes, position, options):
    rows = [["east", "north"], *([f"0.{i}", "0.5"] for i in range(5))]
    for row, note in zip(rows, ["note", "first", *notes, "last"], strict=True):
        row.insert(position, note)
    assert "line 3: a quote" in refused("\n".join(map(",".join, rows)), options)


def test_quotes_that_belong_to_the_text_are_kept():
    notes = ['"', '5" pipe', "two\nlines, or, three\n1", "x" * 200_000]
    table = TABLE[:4].assign(note=notes)[["note", "east", "north"]]
    found = predicted(table.to_csv(index=False) + '6" pipe,0.5,0.5\n')
    assert list(found["note"]) == [*notes, '6" pipe']
    assert_predictions(found)


def test_lines_are_counted_through_titles_blanks_breaks_and_chunks(monkeypatch):
    monkeypatch.setattr("scalegp._cli.reading._BLOCK_BYTES", 26)
    text = 'Survey\neast,north,note\n1,2,"a\nb"\n\n,,\n\n3,4,c\n5,?,d\n'
    assert "row 3 under the header (line 9)" in refused(text)


@pytest.mark.parametrize(
    "text",
    [
        "east,north,zinc\n0.1,0.2,7\n0.4,8\n0.5,0.6,9\n",
        "east,north,zinc,note\n0.1,0.2,7,a\n0.4,8,b\n0.5,0.6,9,c\n",
        "east,north,zinc,note\n0.1,0.2,7,a\n0.4,8,\n0.5,0.6,9,c\n",
    ],
)
def test_a_short_row_is_refused_or_dropped_but_never_shifted(text):
    assert "(line 3): it has fewer cells" in refused(text)
    assert list(predicted(text, "--drop-bad-rows")["east"]) == ["0.1", "0.5"]


@pytest.mark.parametrize("label", ["Mean", ""])
def test_a_summary_is_found_at_the_ends_of_a_table_in_parts(label):
    """One has a label and comes first; the other is a total, and alone in the last part."""
    rows = TABLE.assign(site=[f"site {i}" for i in range(20)])
    summary = TABLE.agg(["mean" if label else "sum"]).assign(site=label)
    parts = [rows[:7], rows[7:14], rows[14:]]
    for number, part in enumerate([summary, *parts] if label else [*parts, summary]):
        part.to_parquet(f"data/{number}.parquet", index=False)
    message = refusal("fit data --target zinc -o new.sgp")
    assert f"row {1 if label else 21} under the header: it looks like a total" in message


def test_a_zero_byte_in_a_note_does_not_make_a_table_binary():
    Path("table.csv").write_text("east,north,note\n0.1,0.2,a\0b\n")
    run("predict model.sgp table.csv -o out.parquet")
    assert list(pd.read_parquet("out.parquet")["note"]) == ["a\0b"]


def test_a_row_may_leave_off_its_notes():
    found = predicted("east,north,note\n0.1,0.2,a\n0.3,0.4\n")
    assert found.iloc[1, :3].tolist() == ["0.3", "0.4", ""]


def test_if_all_rows_are_short_dropping_is_not_advised():
    message = refused("id,east,north,zinc\n1,2,3\n4,5,6\n")
    assert "fewer cells" in message
    assert "--drop" not in message


def test_an_unquoted_comma_does_not_hide_in_an_empty_note():
    assert "(line 3): it has more cells" in refused("east,north,note\n1,2,\n1,022,3,\n4,5,a\n")


@pytest.mark.parametrize("options", ["", "--drop-bad-rows"])
@pytest.mark.parametrize("cell", ["1,022", "1,022.5", "-1 022", "1,000,000"])
def test_thousands_are_neither_decimals_nor_bad_rows(cell, options):
    message = refused(f'east,north\n1,\n2,998\n3,"{cell}"\n', options)
    assert f"(line 4): '{cell}'" in message
    assert "Remove any thousands separators" in message
    assert "--drop" not in message


def test_the_other_decimal_mark_is_advised():
    assert "add --decimal-comma" in refused("east;north\n1,022;1\n2,5;2\n")
    assert "leave out --decimal-comma" in refused("east;north\n1.5;2\n", "--decimal-comma")


@pytest.mark.parametrize("options", ["", "--drop-bad-rows"])
@pytest.mark.parametrize("name", ["soil.csv", "soil.parquet"])
def test_a_target_of_text_is_not_blamed_on_its_rows(name, options):
    table = TABLE.assign(soil="clay")
    table.to_csv("soil.csv", index=False)
    table.to_parquet("soil.parquet")
    message = refusal(f"fit {name} --target soil -o new.sgp {options}")
    assert "'clay' is not a finite number" in message
    assert "--classify" in message
    assert "--drop" not in message


@pytest.mark.parametrize("options", ["", "--encoding latin-1"])
@pytest.mark.parametrize("name", ["map.tif", "map", "model.sgp"])
def test_a_binary_file_is_refused_with_the_formats_that_are_read(name, options):
    place = rasterio.Affine(2, 0, 0, 0, -2, 0)
    for raster in ("map.tif", "map"):
        with rasterio.open(
            raster, "w", "GTiff", 2, 20, 1, transform=place, dtype="float64"
        ) as file:
            file.write(X, 1)
    assert "export it as CSV" in refusal(f"fit {name} --target zinc -o new.sgp {options}")


def test_a_binary_file_may_begin_with_the_byte_of_a_line_break():
    Path("table.bin").write_bytes(b"\x10\n\0\0\0\0{header,with,words}\n1,2,3\n")
    assert "export it as CSV" in refusal("fit table.bin --target zinc -o new.sgp")


# Maps


def test_held_inputs_may_differ_only_in_letter_case():
    inputs = TABLE[["east", "north"]].assign(T=np.arange(20) % 2, t=np.arange(20) % 3)
    gp = GPRegressor(mean="linear").fit(inputs, y + inputs["T"] - inputs["t"])
    gp.save("new.sgp")
    run("map new.sgp --bounds 0,0,1,1 --resolution 0.5 --at T=1 --at t=2 -o map.tif")
    corner = pd.DataFrame([[0.25, 0.75, 1, 2]], columns=inputs.columns)
    with rasterio.open("map.tif") as file:
        assert_agree(file.read(1)[0, 0], gp.predict(corner), 1e-9)
