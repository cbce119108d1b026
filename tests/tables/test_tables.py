"""Categories, dates and gaps, from every source and on every backend."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone

from scalegp import GPClassifier, GPRegressor, diagnose, load
from scalegp.kernels import Matern
from scalegp.sources import Parquet
from tests.helpers import assert_agree, small, wavy
from tests.tables.shops import EFFECTS, NOISE, TOWNS, shops

pytestmark = pytest.mark.filterwarnings("ignore:The column .* new level")

X, y = shops(300)
NEW, NEW_Y = shops(600, seed=1)
COMPLETE = NEW["size"].notna().to_numpy()
OF_SIZE = np.std(2 * np.sin(np.linspace(0, 3, 100)))


@pytest.fixture(scope="module")
def gp():
    return GPRegressor().fit(X, y)


def test_the_default_fit_reaches_the_noise_with_honest_error_bars(gp):
    assert gp.evaluate(NEW[COMPLETE], NEW_Y[COMPLETE]).rmse < 1.2 * NOISE
    assert gp.evaluate(NEW[~COMPLETE], NEW_Y[~COMPLETE]).rmse < 1.2 * np.hypot(OF_SIZE, NOISE)
    for rows in (COMPLETE, ~COMPLETE):
        assert 0.89 < gp.evaluate(NEW[rows], NEW_Y[rows]).coverage < 0.995


def test_a_gap_or_a_new_level_widens_the_std_by_what_is_not_known(gp):
    rows = NEW[COMPLETE][:50]
    assert gp.predict(rows, True)[1].mean() < 1.3 * NOISE
    for changed, unknown in (({"size": np.nan}, OF_SIZE), ({"town": "elsewhere"}, EFFECTS.std())):
        std = gp.predict(rows.assign(**changed), True)[1]
        assert std.mean() == pytest.approx(np.hypot(unknown, NOISE), rel=0.3)


def test_covariances_and_draws_have_the_spread_of_the_std(gp):
    rows = NEW[:12].assign(town=[*NEW.town[:10], "elsewhere", "far"], size=[np.nan, 1, 2] * 4)
    _, std = gp.predict(rows, True)
    assert_agree(np.diag(gp.predict(rows, return_cov=True)[1]), std**2, 1e-8)
    np.testing.assert_allclose(gp.sample_y(rows, 4000).std(1), std, rtol=0.1)
    assert_agree([gp.predict(rows[i : i + 1], True)[1][0] for i in range(12)], std, 1e-8)


def test_the_summary_says_how_each_column_was_read_and_what_it_matters():
    extra = X.assign(luck=np.random.default_rng(3).normal(size=len(X)))
    summary = GPRegressor(Matern()).fit(extra, y).summary()
    lines = [line for line in summary.splitlines() if "import" in line]
    assert "town: a category of 12 levels" in lines[0]
    assert f"size: a number, missing in {X['size'].isna().sum()} rows" in lines[1]
    assert "day: a time" in lines[2]
    assert "luck: a number; importance 0." in lines[3]


def test_each_backend_takes_the_table_and_saves_it(name, tmp_path):
    gp = GPRegressor(Matern(2.5), backend=small(name)).fit(X, y)
    assert gp.evaluate(NEW[COMPLETE], NEW_Y[COMPLETE]).rmse < 2 * NOISE
    gp.save(tmp_path / "model.sgp")
    rows = NEW[:40].assign(town=["elsewhere", *NEW.town[1:40]])
    loaded = load(tmp_path / "model.sgp")
    assert_agree(loaded.predict(rows, True), gp.predict(rows, True), 1e-9)
    assert loaded.summary() == gp.summary()


def test_the_fitted_attributes_reproduce_the_fit(gp):
    again = GPRegressor(gp.kernel_, noise=gp.noise_, backend=gp.backend_, optimize=False).fit(X, y)
    assert_agree(again.predict(NEW, True), gp.predict(NEW, True), 1e-6)


def as_parquet(folder):
    for number, part in enumerate((slice(100), slice(100, None))):
        X.assign(sales=y)[part].to_parquet(folder / f"{number}.parquet")
    return (Parquet(folder, "sales"),)


SOURCES = {
    "polars": lambda _: (pl.from_pandas(X), y),
    "arrow": lambda _: (pa.Table.from_pandas(X), y),
    "category type": lambda _: (X.astype({"town": "category"}), y),
    "objects": lambda _: (X.astype({"town": object, "size": "Float64"}), y),
    "seconds": lambda _: (X.astype({"day": "datetime64[s]"}), y),
    "text": lambda _: (X.assign(day=X.day.dt.strftime("%d/%m/%Y")), y),
    "dates": lambda _: (X.assign(day=X.day.dt.date), y),
    "parquet": as_parquet,
    "dask": lambda _: (dd.from_pandas(X, 3), dd.from_pandas(y, 3)),
}


@pytest.fixture(scope="module")
def expected():
    return GPRegressor(Matern(2.5), backend="exact").fit(X, y)


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_table_gives_the_same_model(source, expected, tmp_path):
    data = SOURCES[source](tmp_path)
    with dask.config.set(scheduler="synchronous"):
        found = clone(expected).fit(*data)
        assert_agree(found.predict(NEW, True), expected.predict(NEW, True), 1e-4)
        assert expected.evaluate(*data).rmse == pytest.approx(expected.evaluate(X, y).rmse)


def test_no_row_sees_its_own_target_through_its_level(rng):
    """Levels of two rows each say nothing here, which a leak would hide."""
    table = pd.DataFrame({"a": rng.uniform(size=400), "pair": np.arange(400) // 2})
    noise = rng.standard_normal(400)
    gp = GPRegressor(Matern(2.5), categorical=["pair"]).fit(table, 3 * table.a + noise)
    assert gp.loo().rmse > 0.95 * noise.std()
    assert gp.loo(table, 3 * table.a + noise).rmse == pytest.approx(gp.loo().rmse)


def test_rare_levels_shrink_as_random_effects_do(rng):
    """The oracle is the best linear unbiased predictor, with the true variances."""
    effects = rng.standard_normal(500)
    level = rng.choice(500, 2000, p=np.arange(500, 0, -1) / 125_250)
    targets = effects[level] + rng.standard_normal(2000)
    gp = GPRegressor(categorical=[0]).fit(level[:, None], targets)
    counts = np.bincount(level, minlength=500)
    best = np.bincount(level, targets, 500) / (counts + 1)
    mean, std = gp.predict(np.arange(500)[:, None], True)
    assert np.mean((mean - effects) ** 2) < 1.15 * np.mean((best - effects) ** 2)
    for chosen in (counts == 0, counts == 1, counts > 7):
        expected = np.sqrt(1 + 1 / (counts[chosen] + 1)).mean()
        assert std[chosen].mean() == pytest.approx(expected, rel=0.12)


def test_levels_with_equal_means_may_differ_in_slope(rng):
    table = pd.DataFrame({"x": rng.uniform(-1, 1, 900), "kind": rng.integers(20, size=900)})
    targets = np.where(table.kind % 2, 2, -2) * table.x + 0.1 * rng.standard_normal(900)
    gp = GPRegressor(categorical=["kind"]).fit(table[:600], targets[:600])
    assert gp.evaluate(table[600:], targets[600:]).rmse < 0.15


def test_a_daily_and_a_weekly_cycle_carry_on_beyond_the_dates(rng):
    times = pd.date_range("2024-01-01", periods=56 * 12, freq="2h")
    days = np.arange(len(times)) / 12
    truth = np.sin(2 * np.pi * days) + 0.7 * np.cos(2 * np.pi * days / 7)
    table = pd.DataFrame({"when": times})
    gp = GPRegressor().fit(table[:560], truth[:560] + 0.2 * rng.standard_normal(560))
    assert np.std(gp.predict(table[560:]) - truth[560:]) < 0.12


def test_a_gap_is_filled_from_the_columns_that_go_with_it(rng):
    first = rng.normal(size=500)
    inputs = np.c_[first, first + 0.1 * rng.normal(size=500)]
    targets = inputs.sum(1) + 0.1 * rng.normal(size=500)
    inputs[::4, 1] = np.nan
    gp = GPRegressor(Matern(2.5)).fit(inputs[:300], targets[:300])
    assert gp.evaluate(inputs[300::4], targets[300::4]).rmse < 0.18


def test_a_gap_may_itself_be_news(rng):
    garage = np.where(rng.random(400) < 0.3, np.nan, rng.uniform(10, 50, 400))
    targets = np.nan_to_num(garage / 20, nan=-3) + 0.1 * rng.normal(size=400)
    table = pd.DataFrame({"garage": garage})
    gp = GPRegressor().fit(table[:300], targets[:300])
    assert gp.evaluate(table[300:], targets[300:]).rmse < 0.13
    assert gp.predict(table[300:], True)[1].max() < 0.25


@pytest.mark.parametrize("effect", [lambda income: np.sin(2 * np.log(income)), np.positive])
def test_a_skewed_input_may_act_by_its_logarithm_or_linearly(effect, rng):
    table = pd.DataFrame({"income": rng.lognormal(0, 1.5, 700), "kind": rng.choice([*"ab"], 700)})
    targets = effect(table.income) + 0.1 * rng.normal(size=700)
    gp = GPRegressor().fit(table[:400], targets[:400])
    assert gp.evaluate(table[400:], targets[400:]).mae < 0.11


def test_a_category_in_the_mean_has_the_coefficients_of_least_squares():
    complete, targets = shops(300, gaps=0)
    table = complete[["size", "town"]]
    gp = GPRegressor(Matern(2.5, 1.0, 1e-12, columns="size"), noise=1.0, mean=["town"])
    gp.set_params(optimize=False).fit(table, targets)
    means = targets.groupby(table.town).mean().to_numpy()
    assert gp.trend_names_ == ["intercept", *(f"town={town}" for town in TOWNS[1:])]
    assert_agree(gp.trend_, [means[0], *(means[1:] - means[0])], 1e-5)


def test_the_classifier_reads_the_table(tmp_path):
    labels, new_labels = (np.where(values > y.median(), "busy", "quiet") for values in (y, NEW_Y))
    gp = GPClassifier().fit(X, labels)
    assert gp.evaluate(NEW[COMPLETE], new_labels[COMPLETE]).accuracy > 0.88
    rows = NEW[COMPLETE]
    sureness = [gp.predict_proba(one).max(1).mean() for one in (rows, rows.assign(town="other"))]
    assert sureness[1] < sureness[0] - 0.1
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict_proba(NEW), gp.predict_proba(NEW), 1e-9)


def test_counts_are_fitted_to_the_table(rng):
    hours = rng.uniform(1, 10, len(X))
    gp = GPRegressor(likelihood="poisson").fit(X, rng.poisson(hours * np.exp(y)), exposure=hours)
    assert np.std(gp.predict(NEW[COMPLETE], latent=True) - NEW_Y[COMPLETE]) < 0.45


def test_the_other_calls_take_the_table(gp):
    assert gp.loo(hold_out="future").rmse > gp.loo().rmse
    assert diagnose(gp, X, y).findings
    terms, _ = gp.predict_terms(NEW)
    assert_agree(terms.sum(1), gp.predict(NEW, latent=True), 1e-7)
    draws = gp.sample_paths(1500)(NEW[:20])
    np.testing.assert_allclose(draws.std(1), gp.predict(NEW[:20], True, latent=True)[1], rtol=0.2)


def test_partial_fit_adds_rows_and_says_what_it_cannot_learn():
    gp = GPRegressor(Matern(2.5)).fit(X[:60], y[:60])
    before = gp.evaluate(NEW[COMPLETE], NEW_Y[COMPLETE]).rmse
    gp.partial_fit(X[60:110], y[60:110])
    assert gp.evaluate(NEW[COMPLETE], NEW_Y[COMPLETE]).rmse < before
    with pytest.warns(UserWarning, match="'town'"):
        gp.partial_fit(X[:2].assign(town="elsewhere"), y[:2])


def test_text_that_is_all_numbers_stays_numeric():
    inputs, targets = wavy(40)
    expected = GPRegressor(Matern()).fit(inputs, targets).predict(inputs)
    text = pd.DataFrame(inputs).astype(str)
    assert_agree(GPRegressor(Matern()).fit(text, targets).predict(text), expected, 1e-9)


def test_an_identifier_draws_a_warning():
    with pytest.warns(UserWarning, match="'extra' looks like an identifier"):
        GPRegressor(Matern()).fit(X[:100].assign(extra=[f"shop {i}" for i in range(100)]), y[:100])


def test_an_unforeseen_gap_warns_in_a_table_and_is_refused_in_an_array():
    inputs, targets = wavy(40)
    with pytest.raises(ValueError, match="X has NaN"):
        GPRegressor(Matern()).fit(inputs, targets).predict([[0.5, np.nan]])
    gp = GPRegressor(Matern()).fit(pd.DataFrame(inputs, columns=["a", "b"]), targets)
    with pytest.warns(UserWarning, match=r"\['b'\] have missing values here"):
        _, std = gp.predict(pd.DataFrame({"a": 0.5, "b": [0.5, np.nan]}), True)
    assert std[1] > 3 * std[0]


def test_dates_may_have_gaps_unless_they_are_the_named_time_or_all_of_x(gp, tmp_path):
    gappy = X.assign(day=X.day.mask(X.index == 3))
    fitted = GPRegressor().fit(gappy, y)
    assert fitted.score(NEW, NEW_Y) == pytest.approx(gp.score(NEW, NEW_Y), abs=0.05)
    assert np.isfinite(fitted.predict(gappy, True)).all()
    gp.save(tmp_path / "model.sgp")
    with pytest.warns(UserWarning, match=r"\['day'\] have missing values here"):
        assert np.isfinite(load(tmp_path / "model.sgp").predict(gappy, True)).all()

    for table, time in ((gappy, "day"), (gappy[["day"]], None)):
        model = GPRegressor(Matern(), time=time)
        with pytest.raises(ValueError, match=r"'day' has NaN.*is the time"):
            model.fit(table, y)
        with pytest.raises(ValueError, match=r"'day' has NaN.*is the time"):
            model.fit(table[4:50], y[4:50]).predict(table)


def test_a_path_in_place_of_a_table_points_to_parquet(gp, tmp_path):
    for call in (lambda: GPRegressor().fit("trips", "minutes"), lambda: gp.predict(tmp_path)):
        with pytest.raises(TypeError, match=r"Parquet\(path, target="):
            call()


def test_what_cannot_be_read_is_named(gp):
    with pytest.raises(ValueError, match="'day' is read as a time"):
        gp.predict(NEW.assign(day=1.0))
    with pytest.raises(ValueError, match="'size' is read as a number"):
        gp.predict(NEW.assign(size="big"))
    with pytest.raises(ValueError, match="categorical='city' is not a column"):
        GPRegressor(categorical=["city"]).fit(X, y)


def test_a_level_in_another_spelling_is_pointed_out(gp):
    with pytest.warns(UserWarning, match=r"new level.*'TOWN A'.*like \['town A'\]"):
        gp.predict(NEW[:1].assign(town="TOWN A"))


def test_a_column_that_was_always_empty_has_no_effect():
    gp = GPRegressor(Matern(2.5)).fit(X[:60].assign(later=np.nan), y[:60])
    assert_agree(*(gp.predict(NEW.assign(later=value), True) for value in (np.nan, 500.0)), 0)


@pytest.mark.parametrize(
    ("likelihood", "backend"), [("poisson", "exact"), ("poisson", "svgp"), ("gamma", "exact")]
)
def test_rows_with_gaps_do_not_spoil_a_fit_behind_a_link(likelihood, backend, rng):
    has_gap = np.arange(150) % 8 == 0

    def errors():
        """With the rows that have gaps, and without. One draw's ratio varies by a third."""
        rows = rng.standard_normal((450, 2))
        log_mean = 3 + rows @ [1.0, -0.6]
        mean = np.exp(log_mean[:150])
        amounts = rng.poisson(mean) if likelihood == "poisson" else rng.gamma(50, mean / 50)
        gappy = np.where(np.c_[has_gap, np.zeros(150, bool)], np.nan, rows[:150])
        for kept in slice(None), ~has_gap:
            gp = GPRegressor(Matern(2.5), likelihood=likelihood, backend=small(backend))
            found = gp.fit(gappy[kept], amounts[kept]).predict(rows[150:], latent=True)
            yield np.median(np.abs(found - log_mean[150:]))

    with_gaps, without = np.mean([list(errors()) for _ in range(3)], axis=0)
    assert with_gaps < 1.5 * without


def test_the_rows_of_one_new_level_share_its_uncertainty(rng):
    level = np.arange(120) % 6
    table = pd.DataFrame({"x": rng.uniform(size=120), "farm": np.array(list("abcdef"))[level]})
    gp = GPRegressor(Matern(), mean=["farm"]).fit(table, 3 * level + rng.normal(0, 0.1, 120))
    new = pd.DataFrame({"x": [0.2, 0.8, 0.5], "farm": ["g", "g", "h"]})
    _, covariance = gp.predict(new, return_cov=True, latent=True)
    correlation = covariance / np.outer(*[covariance.diagonal() ** 0.5] * 2)
    assert correlation[0, 1] > 0.95
    assert abs(correlation[0, 2]) < 0.05
