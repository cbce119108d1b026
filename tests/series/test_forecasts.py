"""`scalegp.series`, the `forecast` command, and times as X."""

import io
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.dates import num2date
from typer.testing import CliRunner

from scalegp import GPRegressor, series
from scalegp._cli.commands import app
from scalegp.kernels import Linear, Matern, Oscillator, RandomWalk
from tests.helpers import assert_agree

DAYS = pd.date_range("2024-01-01", periods=200, name="date")
PRICE = np.random.default_rng(0).choice([8.0, 9.0, 10.0], 220)
UNITS = 50 + 5 * np.sin(2 * np.pi * np.arange(200) / 7) - 2 * PRICE[:200]
UNITS += np.random.default_rng(1).normal(0, 0.5, 200)
SALES = pd.DataFrame({"date": DAYS, "price": PRICE[:200]})
PLAN = pd.DataFrame({"date": pd.date_range("2024-07-19", periods=20), "price": PRICE[200:]})
KERNEL = Oscillator(7, 500, 12) + RandomWalk(1, 0.01) + Linear(4, columns="price")


def held(kernel=KERNEL, **settings):
    return GPRegressor(kernel, noise=0.25, optimize=False, **settings)


def walked(times):
    return held(RandomWalk()).fit(times, np.arange(len(times)) / 5)


@pytest.fixture(scope="module")
def gp():
    return held().fit(SALES, pd.Series(UNITS, name="units"))


def test_a_forecast_is_the_prediction_at_the_next_steps(gp):
    table = series.forecast(gp, 20, at=PLAN, level=0.8)
    assert list(table) == ["mean", "std", "lower", "upper"]
    assert list(table.index) == list(PLAN.date)
    assert table.index.name == "date"
    assert_agree(table.T, [*gp.predict(PLAN, True), *gp.predict_interval(PLAN, 0.8)], 1e-9)


@pytest.mark.parametrize(
    "at",
    [
        PLAN[::-1],
        PLAN.set_index("date"),
        PLAN.assign(date=PLAN.date.dt.strftime("%d %b %Y")),
        PLAN[["price"]][:10],
        {"price": PLAN.price[:10].to_numpy()},
        pl.from_pandas(PLAN),
    ],
)
def test_other_columns_are_matched_by_time_or_else_in_order(gp, at):
    assert_agree(series.forecast(gp, 10, at=at)["mean"], gp.predict(PLAN[:10]), 1e-9)


def test_one_value_holds_throughout(gp):
    found = series.forecast(gp, "2 weeks", at={"price": 9.5})["mean"]
    assert_agree(found, gp.predict(PLAN[:14].assign(price=9.5)), 1e-9)


@pytest.mark.parametrize(
    ("frequency", "zone"),
    [
        *((one, None) for one in ("MS", "ME", "QS", "QE", "YS", "W", "B", "D", "h", "15min", "s")),
        ("D", "Europe/Berlin"),
        ("h", "Europe/Berlin"),
    ],
)
def test_steps_follow_the_calendar_despite_gaps(frequency, zone):
    times = pd.date_range(end="2024-04-02" if zone else "2024-02-29", periods=110, freq=frequency)
    times = pd.date_range(end=times[-1], periods=110, freq=frequency, tz=zone)
    gp = walked(times[:50].delete([7, 30, 47]))
    assert list(series.forecast(gp, 60).index) == list(times[50:])


@pytest.mark.parametrize(
    ("horizon", "count"),
    [("6 months", 6), ("1 year", 12), (pd.DateOffset(months=2), 2), (pd.Timedelta(days=95), 3)],
)
def test_a_duration_takes_the_steps_within_it(horizon, count):
    gp = walked(pd.date_range("2020-01-01", periods=40, freq="MS"))
    assert len(series.forecast(gp, horizon)) == count


def test_numbers_and_durations_have_steps_too():
    numbers = walked(0.1 * np.arange(30)[:, None])
    assert_agree(series.forecast(numbers, 3).index, [3, 3.1, 3.2], 1e-9)
    assert len(series.forecast(numbers, 1.0)) == 10
    durations = walked(pd.to_timedelta(np.arange(30), unit="h"))
    assert list(series.forecast(durations, "2h").index) == [pd.Timedelta(hours=h) for h in (30, 31)]


def test_a_forecast_starts_after_added_rows(gp):
    later = held().fit(SALES, UNITS).partial_fit(PLAN[:5], UNITS[:5])
    assert series.forecast(later, 1, at=PLAN).index[0] == PLAN.date[5]


@pytest.mark.parametrize(
    ("horizon", "at", "message"),
    [
        (5, None, r"also reads \['price'\]"),
        (5, {"prize": 9}, r"at names \['prize'\]"),
        (25, PLAN, "no row for 2024-08-08"),
        (5, PLAN[["price"]], "20 rows for 5 steps"),
        (5, pd.concat([PLAN, PLAN]), "a time twice"),
        (0, PLAN, "above 0"),
        ("soon", PLAN, "whole number of steps"),
        ("28", PLAN, "whole number of steps"),
        ("3h", PLAN, "shorter than the rows' step"),
    ],
)
def test_bad_requests_are_named(gp, horizon, at, message):
    with pytest.raises(ValueError, match=message):
        series.forecast(gp, horizon, at=at)


def test_a_model_without_a_time_is_refused():
    gp = held(Matern(1.5, 1.0, 1.0)).fit(np.random.default_rng(0).random((9, 2)), np.arange(9))
    with pytest.raises(ValueError, match="which column is the time"):
        series.forecast(gp, 3)


@pytest.mark.parametrize("backend", ["state_space", "exact"])
def test_a_backtest_equals_refits_at_its_origins(backend):
    report = series.backtest(held(backend=backend).fit(SALES, UNITS), 10, origins=3)
    errors = []
    for origin in (170, 180, 190):
        earlier, ahead = held().fit(SALES[:origin], UNITS[:origin]), slice(origin, origin + 10)
        errors.append(earlier.predict(SALES[ahead]) - UNITS[ahead])
    assert report.n_rows == 30
    assert report.rmse == pytest.approx(np.sqrt(np.square(errors).mean()), rel=1e-4)
    assert {group.by for group in report.groups} == {"lead time"}
    assert "steps 09 to 10 ahead" in str(report)
    assert "between 2024-06-18 and 2024-07-08" in " ".join(str(report).split())


def test_the_plot_has_dates_and_a_panel_for_each_term(gp):
    figure = series.plot(gp, 20, at=PLAN)
    top, *panels = figure.axes
    assert [ax.get_title().split("(")[0] for ax in panels] == ["Oscillator", "RandomWalk", "Linear"]
    assert num2date(top.get_xlim()[0]).year == 2023
    assert_agree(top.lines[1].get_ydata(), gp.predict(PLAN), 1e-9)
    plt.close(figure)


@pytest.mark.parametrize(
    "form",
    [
        DAYS,
        DAYS.to_series(),
        DAYS.to_numpy(),
        pd.Series(DAYS.date),
        DAYS.to_period(),
        pl.Series(DAYS),
    ],
    ids=["index", "series", "array", "objects", "periods", "polars"],
)
def test_times_alone_may_be_x(form):
    expected = walked(DAYS.to_frame()).predict(PLAN[["date"]])
    assert_agree(walked(form).predict(pd.DatetimeIndex(PLAN.date)), expected, 1e-9)


def test_reports_write_dates_as_dates(gp):
    text = str(gp.loo(hold_out="future"))
    assert re.search(r"date <= 2024-\d\d-\d\d", text)
    assert "sites" not in str(gp.loo())


def run(*arguments):
    return CliRunner().invoke(app, ["forecast", *map(str, arguments)])


def test_the_command_prints_writes_and_draws(gp, tmp_path):
    gp.save(model := tmp_path / "model.sgp")
    plan = PLAN.rename(columns=str.upper).assign(DATE=PLAN.date.dt.strftime("%d.%m.%Y"))
    plan.to_csv(tmp_path / "plan.csv", sep=";", index=False)
    printed = pd.read_csv(
        io.StringIO(run(model, "--horizon", 20, "--at", tmp_path / "plan.csv").stdout)
    )
    assert list(printed.date) == list(PLAN.date.astype(str))
    assert_agree(printed["mean"], gp.predict(PLAN), 1e-9)

    for name in ("out.parquet", "out.png"):
        result = run(model, "--horizon", "7D", "--at", "price=9", "-o", tmp_path / name)
        assert result.exit_code == 0, result.output
    written = pd.read_parquet(tmp_path / "out.parquet")
    assert_agree(written["mean"], gp.predict(PLAN[:7].assign(price=9)), 1e-9)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "also reads ['price']" in run(model, "--horizon", 3).stderr


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_list_of_dates_as_text_serves_a_model_of_the_time_alone(kind):
    gp = walked(SALES[["date"]])
    assert_agree(gp.predict(kind(["2024-01-03", "2024-01-04"])), gp.predict(DAYS[2:4]), 1e-12)
