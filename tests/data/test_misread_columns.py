"""Columns that pass for clean numbers, and are not."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from scalegp import GPClassifier, GPRegressor, diagnose
from scalegp._table.fill_values import find_fill_values
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import Extent
from scalegp.backends import VFE
from scalegp.features import KernelRidge, kernel_product
from scalegp.kernels import RBF
from tests.helpers import assert_agree, held, wavy

X, y = wavy(200)
POSTCODES = pd.DataFrame({"a": X[:, 0], "post": pd.Categorical(1000 + np.arange(200) % 60)})


def fill_values_in(X, y):
    rows = ArrayRows(X, y)
    ranges = Extent.of(rows, False).ranges(X.shape[1])
    return find_fill_values(rows, rows.sample(2000, 0), ranges)


def with_cell(values, value):
    return np.where(np.arange(200) == 37, value, values)


@pytest.mark.parametrize("code", [-999, -32768, 99999, np.float32(9.96921e36)])
def test_a_code_for_a_missing_value_is_refused(code):
    inputs = pd.DataFrame(X, columns=["east", "depth"]).assign(east=with_cell(X[:, 0], np.nan))
    spoiled = inputs.assign(depth=with_cell(X[:, 1], code))
    gp = held(RBF(0.4, 1.0), 0.01).fit(inputs, y)
    for call in (gp.fit, gp.evaluate, gp.partial_fit):
        with pytest.raises(ValueError, match=r"^y has .* in row 37.*drop those rows"):
            call(inputs, with_cell(y, code))
        with pytest.raises(ValueError, match=r"'depth' of X has .* in row 37.*NaN"):
            call(spoiled, y)
    with pytest.raises(ValueError, match=r"'depth' of X has .* in row 37"):
        gp.predict(spoiled)
    with pytest.raises(ValueError, match=r"^y has .* in row 37"):
        GPRegressor().fit(X, np.c_[y, with_cell(y, code)])


def test_a_code_that_other_values_lead_up_to_is_a_value():
    gp = held(RBF(5.0, 1.0), 0.01).fit(np.arange(20.0)[:, None], y[:20])
    assert np.isfinite(gp.predict(np.arange(-999.0, 1000)[:, None])).all()
    gp.partial_fit([[990.0]], [0.0])
    assert np.isfinite(gp.predict([[999.0]])).all()


def test_a_code_is_told_by_its_sign_but_not_among_values_of_its_size():
    inputs = X * [2, 1e5] + [-104, 0]
    gp = held(RBF([1.0, 1e4], 1.0), 0.01).fit(inputs, y)
    assert np.isfinite(gp.predict([[-99.0, 5.0]])).all()
    with pytest.raises(ValueError, match="column 1 of X has -9999"):
        gp.predict([[-103.0, -9999.0]])
    with pytest.raises(ValueError, match="y has -999 "):
        gp.fit(X, with_cell(inputs[:, 1], -999))


@pytest.mark.filterwarnings("ignore:The fit is flat")
def test_another_far_value_draws_a_warning():
    readings = with_cell(15 + y, -7777)
    with pytest.warns(UserWarning, match=r"y has -7777 in row 37.*drop or fill.*student_t"):
        gp = GPRegressor().fit(X, readings)
    finding = diagnose(gp, X, readings).findings["fill values"]
    assert not finding.ok
    assert "row 37" in finding.text


@pytest.mark.parametrize(
    ("spread", "fills"),
    [(1, [-9999]), (1500, [-9999] * 4000), (1, [-9999, 9999]), (1, [-9999, -8888]), (1, [-777])],
)
def test_fill_values_are_found_among_many_rows(spread, fills, rng):
    inputs, targets = wavy(20_000)
    targets *= spread / 4
    places = np.sort(rng.permutation(20_000)[: len(fills)])
    targets[places] = fills
    (found,) = fill_values_in(inputs, targets)
    assert (found.column, found.value, found.row) == (2, fills[0], places[0])


@pytest.mark.parametrize("count", [20, 200, 20_000])
def test_skew_heavy_tails_and_rare_flags_are_no_fill_values(count, rng):
    for _ in range(20):
        rain = rng.gamma(0.3, 20, count) * (rng.random(count) < 0.3)
        columns = [rng.lognormal(0, 1.5, count), rng.standard_t(2, count), np.arange(count) == 3]
        columns += [rng.choice([1, 2, 1000], count), np.arange(count) % 1000]
        assert not fill_values_in(np.column_stack(columns), rain)


@pytest.mark.parametrize("name", ["flights", "protein", "elevators", "pol", "etopo"])
def test_real_data_have_no_fill_values(name, data_folder):
    data = np.load(data_folder / f"{name}.npz")
    assert not fill_values_in(data["X"], data["y"])


@pytest.mark.parametrize(
    "table",
    [POSTCODES, pa.Table.from_pandas(POSTCODES), dd.from_pandas(POSTCODES, 2)],
    ids=["pandas", "arrow", "dask"],
)
def test_categories_of_numbers_are_categories(table):
    assert "post: a category of 60 levels" in GPRegressor(RBF()).fit(table, y).summary()


def test_categories_draw_a_warning_where_a_model_has_numbers():
    gp = held(RBF([0.3, 100.0], 1.0), 0.01).fit(POSTCODES.astype(float), y)
    with pytest.warns(UserWarning, match="'post' holds categories"):
        gp.predict(POSTCODES)


def test_polars_times_are_refused_where_a_model_has_numbers():
    times = np.datetime64("2024-01-01", "us") + np.arange(200).astype("timedelta64[D]")
    gp = GPRegressor().fit(pl.DataFrame({"day": times.astype(float), "a": X[:, 0]}), y)
    with pytest.raises(ValueError, match="'day' is read as a number, but has '2024-01-01"):
        gp.predict(pl.DataFrame({"day": times, "a": X[:, 0]}))


def test_an_index_in_another_order_is_refused():
    frame, target = pd.DataFrame(X), pd.Series(y)
    gp = held(RBF(0.4, 1.0), 0.01).fit(frame, target)
    for call in (gp.fit, gp.evaluate, gp.score):
        with pytest.raises(ValueError, match=r"y\.loc\[X\.index\]"):
            call(frame, target.sort_values())
    with pytest.raises(ValueError, match="different orders"):
        gp.fit(frame.set_axis(frame.index // 2), target.set_axis(target.index // 2)[::-1])
    assert gp.evaluate(frame, target.set_axis(target.index + 500)).r2 > 0.97


def test_tensors_with_graphs_are_taken_as_their_values():
    def tracked(values):
        return torch.tensor(values, dtype=torch.float64, requires_grad=True)

    def results(as_given):
        kernel, backend = RBF(as_given([0.4, 0.5])), VFE(inducing=as_given(X[:20]))
        inputs, targets = as_given(X), as_given(y)
        gp = held(kernel, 0.01, backend).fit(inputs, targets, noise_var=as_given(X[:, 0] / 100))
        labels = GPClassifier(RBF(0.4), backend="exact").fit(
            inputs[:40], as_given((y[:40] > 0) * 1.0)
        )
        return [
            gp.predict(inputs),
            kernel(inputs)[0],
            labels.predict(inputs),
            KernelRidge(RBF(0.4)).fit(inputs, targets).predict(inputs),
            kernel_product(kernel, inputs, inputs, targets),
        ]

    assert_agree(results(tracked), results(np.array), 0)


def test_autocast_does_not_reach_a_fit():
    inputs, targets = wavy(32_000, d=6, noise=0.3)
    gp = held(RBF(0.8, 1.0), 0.09, VFE(inducing=inputs[:256]))
    expected = gp.fit(inputs, targets).predict(inputs[:9], True)
    with torch.autocast("cpu"):
        assert_agree(gp.fit(inputs, targets).predict(inputs[:9], True), expected, 0)
