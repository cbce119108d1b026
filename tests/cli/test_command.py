import io
import json

import numpy as np
import pandas as pd
import pytest
import rasterio
from typer.testing import CliRunner

from scalegp import GPRegressor, load
from scalegp._cli.commands import app
from scalegp.kernels import Matern
from tests.helpers import assert_agree, run_python, wavy

X, y = wavy(40)
TABLE = pd.DataFrame(
    {"site": [f"é{i}, 007" for i in range(40)], "east": X[:, 0], "north": X[:, 1], "zinc": y}
)
CLEAN = TABLE.to_csv(index=False)
LINES = CLEAN.splitlines()
MODEL = GPRegressor(Matern(2.5)).fit(TABLE[["east", "north"]], TABLE["zinc"])


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    MODEL.save("model.sgp")
    return tmp_path


def expected():
    gp, inputs = load("model.sgp"), TABLE[["east", "north"]]
    return np.array([*gp.predict(inputs, True), *gp.predict_interval(inputs)]).T


SAVED_AS = {
    "clean": (CLEAN.encode(), ""),
    "semicolons": (TABLE.to_csv(index=False, sep=";").encode(), ""),
    "tabs": (TABLE.to_csv(index=False, sep="\t").encode(), ""),
    "byte-order mark": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ""),
    "blank rows": ("\n".join(["", *LINES[:5], "", ",,,", *LINES[5:], "", ""]).encode(), ""),
    "title": (f"Zinc survey\n\n{CLEAN}".encode(), ""),
    "padded title": (f"zinc,,,\n{CLEAN}".encode(), ""),
    "letter case": ("\n".join(["site, EAST ,North,Zinc", *LINES[1:]]).encode(), ""),
    "decimal commas": (TABLE.to_csv(index=False, sep=";", decimal=",").encode(), "--decimal-comma"),
    "cp1252": (CLEAN.encode("cp1252"), "--encoding cp1252"),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding utf-16"),
}


@pytest.mark.parametrize("style", SAVED_AS)
def test_tables_as_people_save_them(style, folder):
    content, option = SAVED_AS[style]
    (folder / "saved.csv").write_bytes(content)
    if option:
        refused = run("fit saved.csv --target zinc -o new.sgp")
        assert refused.exit_code == 1
        assert option.split()[0] in refused.stderr
    assert run(f"fit saved.csv --target zinc --kernel matern52 -o new.sgp {option}").exit_code == 0
    assert run(f"predict new.sgp saved.csv -o out.parquet {option}").exit_code == 0
    found = pd.read_parquet("out.parquet")
    assert list(found["site"]) == list(TABLE["site"])
    assert_agree(found[["mean", "std", "lower", "upper"]], expected(), 1e-7)


@pytest.mark.parametrize("source", ["table.csv", "table.parquet"])
def test_predict_matches_by_name_and_passes_text_through(source):
    table = TABLE[["north", "site", "east"]].assign(code=["007", "=1+1", "NA", "1e5"] * 10)
    table.to_csv("table.csv", index=False)
    table.to_parquet("table.parquet")
    found = pd.read_csv(
        io.StringIO(run(f"predict model.sgp {source}").stdout), dtype=str, na_filter=False
    )
    assert list(found) == [*table, "mean", "std", "lower", "upper"]
    assert found[list(table)].to_numpy().tolist() == table.astype(str).to_numpy().tolist()
    assert_agree(found.iloc[:, 4:].astype(float), expected(), 1e-12)


def spoiled(column, value):
    table = TABLE.astype(object)
    table.loc[6, column] = value
    return table.to_csv(index=False)


@pytest.mark.parametrize(
    ("content", "command", "words"),
    [
        (spoiled("zinc", ""), "fit bad.csv --target zinc", ["'zinc'", "row 7", "empty"]),
        (spoiled("east", "n/a"), "fit bad.csv --target zinc", ["'east'", "row 7", "'n/a'"]),
        (spoiled("north", "inf"), "predict model.sgp bad.csv", ["'north'", "row 7"]),
        (CLEAN.replace("north", "up"), "predict model.sgp bad.csv", ["no column 'north'"]),
        (CLEAN.replace("site", "east"), "predict model.sgp bad.csv", ["2 columns named 'east'"]),
        (CLEAN.replace("site", "mean"), "predict model.sgp bad.csv", ["--prefix"]),
        (CLEAN + "a,0,1,2,3\n", "fit bad.csv --target zinc", ["row 41", "more cells"]),
        (
            CLEAN + f"Sum,{X[:, 0].sum()},{X[:, 1].sum()},{y.sum()}",
            "fit bad.csv --target zinc",
            ["total"],
        ),
        (LINES[0], "fit bad.csv --target zinc", ["no rows"]),
        ("", "fit bad.csv --target zinc", ["empty"]),
        (CLEAN, "predict bad.csv clean.csv", ["not a scalegp model"]),
    ],
    ids=range(11),
)
def test_a_fault_is_one_line_and_leaves_no_output(content, command, words, folder):
    (folder / "bad.csv").write_text(content, encoding="utf-8")
    before, result = set(folder.iterdir()), run(f"{command} -o out")
    last = result.stderr.splitlines()[-1]
    assert (result.exit_code, result.stdout, set(folder.iterdir())) == (1, "", before)
    assert all(word in last for word in ["Error: ", "bad.csv", *words]), last


def test_rows_are_dropped_only_on_request_and_inputs_are_never_overwritten(folder):
    (folder / "bad.csv").write_text(spoiled("east", ""), encoding="utf-8")
    assert run("predict model.sgp bad.csv").stdout == ""
    result = run("predict model.sgp bad.csv --drop-bad-rows")
    assert "Dropped 1 of 40 rows" in result.stderr
    assert len(result.stdout.splitlines()) == 40
    assert "destroy" in run("predict model.sgp clean.csv -o clean.csv").stderr


def test_calibrate_and_evaluate(folder):
    others, values = wavy(30, seed=1)
    others = pd.DataFrame(others, columns=["east", "north"])
    others.assign(zinc=values).to_csv("others.csv", index=False)
    assert run("calibrate model.sgp others.csv -o better.sgp").exit_code == 0
    report = json.loads(run("evaluate better.sgp clean.csv --json --plot report.png").stdout)
    gp, inputs = load("model.sgp"), TABLE[["east", "north"]]
    assert report["calibrated"]
    assert report["interval_score"] == pytest.approx(
        gp.calibrate(others, values).evaluate(inputs, y).interval_score
    )
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")


def test_a_geographic_map():
    table = pd.DataFrame(
        {"Lat": 50 + X[:, 0], "Lon": -3 + X[:, 1], "day": np.arange(40) % 3, "t": y}
    )
    table.to_parquet("table.parquet")
    assert (
        "calibrated"
        in run("fit table.parquet --target t --geographic --calibrate -o geo.sgp").stdout
    )
    assert (
        run("map geo.sgp --bounds -3,50,-2,51 --resolution 0.25 --at DAY=1 -o map.tif").exit_code
        == 0
    )
    point = pd.DataFrame([[-2.875, 50.375, 1]], columns=["Lon", "Lat", "day"])
    with rasterio.open("map.tif") as file:
        assert file.crs.to_epsg() == 4326
        assert_agree(
            next(file.sample([(-2.875, 50.375)])),
            np.ravel(load("geo.sgp").predict(point, True)),
            1e-9,
        )


def test_help_loads_nothing_heavy():
    code = """
import sys
from scalegp._cli.commands import app
app(["fit", "--help"], standalone_mode=False)
print({"torch", "numpy", "pyarrow"} & set(sys.modules))
"""
    output = run_python(code)
    assert "--target" in output
    assert output.endswith("set()\n")


@pytest.mark.filterwarnings("always::UserWarning")
def test_an_identifier_among_the_inputs_is_pointed_out():
    TABLE.assign(ID=range(40)).to_csv("numbered.csv", index=False)
    assert "'ID' looks like an identifier" in run("fit numbered.csv --target zinc -o m.sgp").stderr
