"""Text, dates and gaps on the command line."""

import io

import pandas as pd
import pytest
from typer.testing import CliRunner

from scalegp import GPRegressor, load
from scalegp._cli.commands import app
from scalegp.kernels import Matern
from tests.helpers import assert_agree
from tests.tables.shops import shops

X, y = shops(80)
TABLE = X.assign(sales=y)
FIT = "fit shops.csv --target sales --inputs size,town,day --kernel matern52 -o model.sgp"


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("shops.csv", index=False)


@pytest.fixture(scope="module")
def expected():
    return GPRegressor(Matern(2.5)).fit(X, y).predict(X, True)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y"])
def test_the_command_gives_the_librarys_model(spelling, expected):
    TABLE.to_csv("shops.csv", index=False, date_format=spelling)
    assert run(f"{FIT} --keep-gaps").exit_code == 0
    predicted = pd.read_csv(io.StringIO(run("predict model.sgp shops.csv").stdout))
    assert_agree([predicted["mean"], predicted["std"]], expected, 1e-4)
    assert list(predicted.day) == list(X.day.dt.strftime(spelling))
    assert run("evaluate model.sgp shops.csv").exit_code == 0


def test_an_empty_cell_stops_it_unless_gaps_are_kept():
    result = run(FIT)
    assert result.exit_code == 1
    assert "--keep-gaps" in result.stderr


def test_dates_that_could_be_read_either_way_are_refused():
    TABLE[X.day.dt.day <= 12].to_csv("shops.csv", index=False, date_format="%d/%m/%Y")
    assert "whether the day or the month comes first" in run(f"{FIT} --keep-gaps").stderr


def test_numbers_are_labels_on_request():
    numbered = TABLE.assign(town=X.town.factorize()[0] + 100).dropna()
    numbered.to_csv("shops.csv", index=False)
    result = run("fit shops.csv --target sales --categorical TOWN --kernel rbf -o model.sgp")
    assert "town: a category of 12 levels" in result.stdout
    predicted = pd.read_csv(io.StringIO(run("predict model.sgp shops.csv").stdout))
    assert_agree(predicted["mean"], load("model.sgp").predict(numbered[["size", "town"]]), 1e-6)
