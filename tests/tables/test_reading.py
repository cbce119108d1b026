"""Python and the command read a column by one rule, and refuse what is ambiguous."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from scalegp import GPRegressor, load
from scalegp._cli.commands import app
from scalegp._table.opening import training_cells
from scalegp.kernels import Matern
from scalegp.sources import Parquet
from tests.helpers import assert_agree

TIMES = pd.Series(pd.date_range("2021-10-20 06:30", periods=24, freq="31h"))
WAVE = np.sin(np.arange(24) / 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def fitted(cells, categorical=()):
    """The schema of a table with this one column, and its values."""
    table = cells if isinstance(cells, pa.Table | pl.DataFrame) else pd.DataFrame({"c": cells})
    schema, values = training_cells("GP", table, geographic=False, categorical=categorical)
    return schema, values[:, 0]


def later(schema, cells):
    return schema.cells(pd.DataFrame({"c": cells}))[:, 0]


def days(*times):
    """The oracle is NumPy's own calendar."""
    return np.array(times, "datetime64[s]").astype(float) / 86400


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d-%b-%y %H:%M",
        "%a, %d %B %Y %H:%M:%S +0000",
        "%b %d, %Y %H:%M",
    ],
)
def test_text_of_dates_gives_those_dates(spelling):
    assert_agree(fitted(TIMES.dt.strftime(spelling))[1], days(*TIMES), 1e-13)


def test_months_are_dates():
    for texts in (["2019-11", "2020-02"], ["Nov 2019", "February 2020"]):
        assert_agree(fitted(texts)[1], days("2019-11-01", "2020-02-01"), 0)


def test_the_order_of_day_and_month_is_remembered():
    assert later(fitted(["25/03/2020"])[0], ["02/05/2020"]) == days("2020-05-02")
    assert later(fitted(["03/25/2020"])[0], ["02/05/2020"]) == days("2020-02-05")
    for first, then in ((["2020-03-25"], ["02/05/2020"]), (["25/03/2020"], ["05/20/2020"])):
        with pytest.raises(ValueError, match="whether the day or the month comes first"):
            later(fitted(first)[0], then)
    with pytest.raises(ValueError, match="day first in some dates"):
        fitted(["25/03/2020", "03/25/2020"])


def test_a_century_follows_from_the_other_dates_or_is_refused():
    assert_agree(fitted(["20/06/58", "20/06/74"])[1], days("1958-06-20", "1974-06-20"), 0)
    assert later(fitted(["20/06/27"])[0], ["20/06/33"]) == days("2033-06-20")
    assert later(fitted(["1912-01-01", "1921-01-01"])[0], ["20/06/15"]) == days("1915-06-20")
    with pytest.raises(ValueError, match="'20/06/41' does not show its century"):
        fitted(["20/06/41", "20/06/52"])
    with pytest.raises(ValueError, match="century"):
        later(fitted(["1890-01-01", "2010-01-01"])[0], ["20/06/05"])


def test_a_time_without_a_zone_is_in_that_of_the_fit():
    schema, _ = fitted(TIMES.dt.tz_localize("Europe/Oslo"))
    expected = days("2022-01-10T11:00", "2022-07-10T10:00")
    for cells in (["2022-01-10 12:00", "2022-07-10 12:00"], ["10.1.2022 12:00", "10.7.2022 12:00"]):
        assert_agree(later(schema, cells), expected, 1e-14)
    with pytest.raises(ValueError, match="clocks change then in Europe/Oslo"):
        later(schema, ["2022-10-30 02:30"])
    assert later(fitted(["2022-01-01T00:00+06:00"])[0], ["2022-02-01 06:00"]) == days("2022-02-01")


def test_a_zone_that_cannot_be_known_is_refused():
    with pytest.raises(ValueError, match="those of the fit had none"):
        later(fitted(TIMES)[0], TIMES.dt.tz_localize("Asia/Tokyo"))
    schema, _ = fitted(["2022-01-01 00:00+01:00", "2022-07-01 00:00+02:00"])
    with pytest.raises(ValueError, match="several zones"):
        later(schema, ["2022-03-01 00:00"])


def test_the_commands_model_remembers_its_dates_in_its_file():
    table = pd.DataFrame({"at": TIMES.dt.strftime("%d/%m/%Y %H:%M -0500"), "y": WAVE})
    table.to_csv("t.csv", index=False)
    assert command("fit t.csv --target y --inputs at --kernel rbf -o m.sgp").exit_code == 0
    pd.DataFrame({"at": ["02/11/2021 04:30"]}).to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(command("predict m.sgp new.csv").stdout))["mean"]
    assert found[0] == pytest.approx(WAVE[10], abs=0.01)
    assert load("m.sgp").predict(pd.read_csv("new.csv")) == pytest.approx(found[0])


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["< 2"] * 20 + ["2.5", "3", "7", "4"], "'< 2'"),
        ([f"{i} %" for i in range(24)], "'0 %'"),
        ([f"${i}.50" for i in range(24)], r"'\$0.50'"),
        ([f"{i}.5mg" for i in range(24)], "'0.5mg'"),
        ([f"{i},5" for i in range(24)], "'0,5'"),
        (["low", "high", "3"] * 8, "'low'"),
        ([*TIMES[:23].astype(str), "soon"], "'soon'"),
        (["oak", "elm", "Oak"] * 8, "'Oak' and 'oak'"),
        (["oak", "elm", "elm."] * 8, "'elm' and 'elm.'"),
    ],
)
def test_a_mixed_column_is_refused_unless_it_is_listed(cells, named):
    table = pd.DataFrame({"c": cells, "y": WAVE})
    with pytest.raises(ValueError, match=named):
        fitted(cells)
    assert len(fitted(cells, ["c"])[0].column(0).levels) == len(set(cells))
    table.to_parquet("t.parquet")
    with pytest.raises(ValueError, match=named):
        GPRegressor().fit(Parquet("t.parquet", "y"))
    table.to_csv("t.csv", index=False)
    result = command("fit t.csv --target y --inputs c -o m.sgp")
    assert result.exit_code == 1
    assert named.replace("\\", "") in result.stderr


@pytest.mark.parametrize("cells", [["<18", "18-65", ">65"], ["1st", "2nd"], ["May", "June"]])
def test_labels_that_are_no_numbers_stay_labels(cells):
    assert fitted(cells)[0].column(0).levels == tuple(sorted(cells))


def test_words_for_a_gap_are_gaps_among_numbers():
    np.testing.assert_array_equal(fitted(["1", "N/A", " ", "2e1"])[1], [1, np.nan, np.nan, 20])


def test_long_integer_labels_stay_apart_beside_a_null():
    codes = [2**63 + 1, None, 2**63 + 2, 2**63 + 1]
    table = pa.table({"c": pa.array(codes, pa.uint64())})
    for one in (table, pl.from_arrow(table)):
        schema, values = fitted(one, ["c"])
        assert schema.column(0).levels == ("", str(2**63 + 1), str(2**63 + 2))
        assert list(values) == [1, 0, 2, 1]


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["u", None, "v"], pa.string_view()),
        pa.array(["u", None, "v"]).dictionary_encode(),
        pa.array(["u", None, "v"]).dictionary_encode(null_encoding="encode"),
    ],
)
def test_arrows_kinds_of_text_keep_their_nulls(cells):
    assert list(fitted(pa.table({"c": cells}))[1]) == [1, 0, 2]
    assert list(fitted(pd.Series(pd.arrays.ArrowExtensionArray(cells)))[1]) == [1, 0, 2]


def test_a_whole_number_is_one_level_however_it_is_written():
    schema, _ = fitted(pd.Categorical(["2.0", "2.5"]))
    assert list(later(schema, ["2", "2.5", "2.0"])) == list(later(schema, [2, 2.5, 2])) == [0, 1, 0]
    assert list(fitted(["4", "4.0", "5"], ["c"])[1]) == [0, 0, 1]


@pytest.mark.filterwarnings("always::UserWarning")
def test_new_levels_are_named():
    table = pd.DataFrame({"tree": ["oak", "elm"] * 12, "x": WAVE})
    gp = GPRegressor(Matern()).fit(table, WAVE + np.arange(24) % 2)
    new = table[:3].assign(tree=["oak", "ash", "yew"])
    with pytest.warns(UserWarning, match=r"'tree' has 2 new level.*\['ash', 'yew'\]"):
        gp.predict(new)
    gp.save("m.sgp")
    new.to_csv("new.csv", index=False)
    assert "['ash', 'yew']" in command("predict m.sgp new.csv").stderr
