"""Each option gives what the library's argument does."""

import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

from scalegp import GPClassifier, GPRegressor, load, spatial
from scalegp._cli.commands import app
from scalegp.kernels import Matern, Spherical
from tests.helpers import assert_agree, wavy
from tests.spatial.files import box, read_bands, write_raster

UNIT, TARGET = wavy(60, d=3)
X = pd.DataFrame(UNIT * [10, 8, 1], columns=["x", "y", "dist"])
TABLE = X.assign(
    zinc=300 * np.exp(TARGET / 2),
    lead=(50 - 20 * TARGET + np.sin(999 * X.x)).mask(X.x > 7),
    hooks=np.arange(10, 70),
    fish=np.round(np.arange(10, 70) * np.exp(TARGET - 1)),
    below=np.where(TARGET < -0.5, -1, 0),
    cover=np.where(TARGET > 0.3, "wood", "=heath"),
)
DIST = np.arange(80).reshape(8, 10) / 80


def run(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def fit(options, table="survey.csv"):
    run(f"fit {table} --inputs x,y,dist {options} -o model.sgp")
    return load("model.sgp")


def predicted(options=""):
    return pd.read_csv(io.StringIO(run(f"predict model.sgp survey.csv {options}").stdout))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("survey.csv", index=False)
    write_raster("dist.tif", np.where(DIST < 0.9, DIST, -1), 0, 8, 1, "EPSG:28992", nodata=-1)


@pytest.mark.parametrize(
    ("options", "settings", "extras"),
    [
        ("--transform log --trend DIST", {"transform": "log", "mean": ["dist"]}, {}),
        ("--kernel auto --time dist", {"kernel": "auto", "time": "dist"}, {}),
        ("--kernel spherical", {"kernel": Spherical()}, {}),
        ("--error-bars uniform", {"error_bars": "uniform"}, {}),
        ("--censored below", {}, {"censored": TABLE.below}),
    ],
)
def test_fit_options(options, settings, extras):
    expected = GPRegressor(**settings).fit(X, TABLE.zinc, **extras).predict(X, True)
    np.testing.assert_allclose(fit(f"--target zinc {options}").predict(X, True), expected, 1e-4)


def test_an_exposure_is_remembered_for_scoring_and_optional_for_predicting():
    gp = fit("--target fish --kernel matern52 --likelihood poisson --exposure hooks")
    report = json.loads(run("evaluate model.sgp survey.csv --json").stdout)
    assert report["rmse"] == pytest.approx(gp.evaluate(X, TABLE.fish, exposure=TABLE.hooks).rmse)
    assert report["r2"] > 0.9
    assert_agree(predicted()["mean"], gp.predict(X), 1e-9)
    for exposure in (1, 50):
        run(f"map model.sgp --resolution 4 --at dist=0.5 --exposure {exposure} -o {exposure}.tif")
    assert_agree(read_bands("50.tif")["mean"], 50 * read_bands("1.tif")["mean"], 1e-8)
    found = predicted("--exposure hooks --exceed 20")
    assert_agree(found["exceedance"], gp.predict_distribution(X, exposure=TABLE.hooks).sf(20), 1e-9)


def test_classes_are_fitted_predicted_scored_and_mapped():
    gp = fit("--target cover --classify")
    expected = GPClassifier().fit(X, TABLE.cover).predict_proba(X)
    found = predicted()
    assert_agree(found[["probability_=heath", "probability_wood"]], expected, 1e-6)
    assert (found["class"] == gp.predict(X)).all()
    assert json.loads(run("evaluate model.sgp survey.csv --json").stdout)["accuracy"] > 0.9
    assert json.loads(run("validate model.sgp --json").stdout)["log_loss"] == gp.loo().log_loss
    report = json.loads(run("validate model.sgp survey.csv --hold-out 2 --json").stdout)
    assert report["log_loss"] == pytest.approx(gp.loo(hold_out=2).log_loss)
    run("calibrate model.sgp -o calibrated.sgp")
    assert_agree(load("calibrated.sgp").predict_proba(X), gp.calibrate().predict_proba(X), 1e-9)
    run("map model.sgp --like dist.tif --at dist=dist.tif -o cover.tif")
    assert list(read_bands("cover.tif")) == ["probability_=heath", "probability_wood"]


def test_several_targets_may_have_gaps():
    fit("--target zinc,lead --kernel matern52 --transform log,none")
    expected = GPRegressor(Matern(2.5), transform=["log", "none"]).fit(X, TABLE[["zinc", "lead"]])
    np.testing.assert_allclose(predicted()[["mean_zinc", "mean_lead"]], expected.predict(X), 1e-4)
    reports = json.loads(run("evaluate model.sgp survey.csv --json").stdout)
    assert reports["lead"]["n_rows"] == TABLE.lead.count()
    run("calibrate model.sgp -o model.sgp")
    reports = json.loads(run("validate model.sgp --json").stdout)
    assert reports["lead"]["n_rows"] == TABLE.lead.count()
    assert reports["zinc"]["coverage"] >= 0.95


def test_validate_gives_the_report_of_loo():
    gp = fit("--target zinc --kernel matern52 --time dist")
    for option, hold_out in (("", None), ("--hold-out 2.5", 2.5), ("--hold-out future", "future")):
        report = json.loads(run(f"validate model.sgp --json {option}").stdout)
        assert report["rmse"] == pytest.approx(gp.loo(hold_out=hold_out).rmse)
    assert "sites, future or a distance" in run("validate model.sgp --hold-out far", 1).stderr
    fit("--target zinc --kernel rbf --backend vfe")
    assert "keeps no rows" in run("validate model.sgp", 1).stderr
    assert "Report on 60 rows" in run("validate model.sgp survey.csv").stdout


def test_a_survey_and_a_raster_make_a_map_in_two_commands(tmp_path):
    gp = fit("--target zinc --kernel matern52 --transform log --trend dist")
    (tmp_path / "area.geojson").write_text(json.dumps(box(0, 0, 9, 8)))
    options = "--like dist.tif --at Dist=dist.tif --mask area.geojson --exceed 500 --level 0.9"
    run(f"map model.sgp {options} -o zinc.tif")
    bands = read_bands("zinc.tif")
    expected = spatial.predict_grid(
        gp, like="dist.tif", at={"dist": "dist.tif"}, mask="area.geojson", exceed=500, level=0.9
    )
    assert_agree(list(bands.values()), expected.to_array(), 1e-9)
    assert np.isfinite(bands["mean"]).sum() == 7 * 9 + 2
    assert np.nanmin(bands["lower"]) > 0
    assert "destroy an input" in run(f"map model.sgp {options} -o dist.tif", 1).stderr
    run("map model.sgp --resolution 2 --at dist=0.1,0.5 -o cube.tif")
    assert list(read_bands("cube.tif")) == ["mean_0.1", "mean_0.5", "std_0.1", "std_0.5"]


def test_fill():
    assert "8 cells filled" in run("fill dist.tif -o filled.tif").stderr
    assert_agree(read_bands("filled.tif")["mean"], DIST, 0.01)


def write_workbook(path, table):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet("samples")
    for row in (["Zinc, 2024"], [], list(table), *table.head(9).to_numpy().tolist(), []):
        sheet.append(row)
    for row in table[9:].to_numpy().tolist():
        sheet.append(row)
    for row in sheet.iter_rows():
        for cell in row:
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(path)


@pytest.mark.parametrize("table", ["survey.xlsx", "survey.csv.gz"])
def test_workbooks_and_gzipped_tables_give_the_same_model(table):
    write_workbook("survey.xlsx", TABLE.drop(columns="lead"))
    TABLE.to_csv("survey.csv.gz", index=False)
    options = "--target zinc --kernel matern52"
    assert_agree(fit(options, table).predict(X), fit(options).predict(X), 1e-4)


@pytest.mark.parametrize("source", ["notes.csv", "notes.xlsx"])
def test_text_in_a_written_workbook_stays_text(source):
    gp = fit("--target zinc --kernel matern52")
    notes = X[:3].assign(**{"=note": ["=1+1", "#N/A", "+x"], "code": ["007", "8", "9"], "n": 5})
    notes.to_csv("notes.csv", index=False)
    write_workbook("notes.xlsx", notes)
    run(f"predict model.sgp {source} -o out.xlsx")
    columns = list(openpyxl.load_workbook("out.xlsx").active.iter_cols())
    assert [cell.value for cell in columns[3]] == ["=note", "=1+1", "#N/A", "+x"]
    assert {cell.data_type for cell in columns[3] + columns[4]} == {"s"}
    assert (columns[4][1].value, columns[5][1].value) == ("007", 5)
    assert_agree([cell.value for cell in columns[6][1:]], gp.predict(X[:3]), 1e-9)


def test_a_bad_cell_of_a_workbook_is_placed():
    write_workbook("survey.xlsx", TABLE.assign(zinc=TABLE.zinc.mask(TABLE.index == 20, "n.d.")))
    stderr = run("fit survey.xlsx --target zinc --inputs x,y -o m.sgp", 1).stderr
    assert "column 'zinc', row 21 under the header (line 25): 'n.d.' is not" in stderr


def test_summary_and_latent():
    gp = fit("--target zinc --kernel rbf")
    assert run("summary model.sgp").stdout == gp.summary() + "\n"
    assert_agree(predicted("--latent")[["mean", "std"]].T, gp.predict(X, True, latent=True), 1e-8)
    assert "local" in run("fit survey.csv --target zinc --error-bars wide -o m.sgp", 1).output
    fit("--target cover --classify --kernel rbf")
    assert "--latent" in run("predict model.sgp survey.csv --latent", 1).output
    assert "regressor" in run("export model.sgp -o model.onnx", 1).output
