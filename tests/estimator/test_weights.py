import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest

from scalegp import GPClassifier, GPRegressor, load, series
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, held, laid_out, small, wave, wavy
from tests.tables.shops import shops

X, y = wavy(60)
NEW, _ = wavy(20, seed=1)
WHOLE = np.arange(60) % 4
SHARES = np.random.default_rng(0).uniform(0.1, 3, 60) * (WHOLE > 0)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_whole_weights_repeat_the_rows_of_a_table(frame):
    table, sales = shops(60, gaps=0)
    table.loc[0, "town"] = "left out"
    known, rows = np.linspace(0.01, 0.1, 60), np.arange(60).repeat(WHOLE)
    gp = GPRegressor(Matern(), noise=0.05)
    gp.fit(frame(table), sales, noise_var=known, sample_weight=WHOLE)
    found = gp.predict(table[1:4], True)
    assert "12 levels" in gp.summary()
    gp.fit(table.iloc[rows], sales.iloc[rows], noise_var=known[rows])
    assert_agree(found, gp.predict(table[1:4], True), 1e-9)


@pytest.mark.parametrize("layout", ["uniform", "repeated"])
def test_other_weights_divide_the_noise(name, layout, tmp_path):
    X, y = laid_out(layout, 60)
    kept, kernel = SHARES > 0, Matern(1.5, 0.4, 1.0)
    gp = held(kernel, 0.02, small(name)).fit(X, y, noise_var=0.01, sample_weight=SHARES)
    plain = held(kernel, 0.0, gp.backend_).fit(X[kept], y[kept], noise_var=0.03 / SHARES[kept])
    gp.save(tmp_path / "model")
    for one in (gp, load(tmp_path / "model")):
        assert_agree(*(m.predict(NEW, True, latent=True) for m in (one, plain)), 1e-6)
    assert gp.log_evidence_ == pytest.approx(plain.log_evidence_)
    assert gp.loo().nll == pytest.approx(plain.loo().nll)


@pytest.mark.parametrize("layout", ["uniform", "repeated"])
def test_the_noise_of_a_unit_weight_is_learned(name, layout, rng):
    X, _ = laid_out(layout, 600)
    weights = rng.choice([0.05, 4.0], 600)
    y = wave(X) + 0.2 * rng.standard_normal(600) / np.sqrt(weights)
    gp = GPRegressor(RBF(), backend=small(name)).fit(X, y, sample_weight=weights)
    assert gp.noise_ == pytest.approx(0.04, rel=0.2)


def test_the_default_fit_gains_from_weights(rng):
    X, clean = wavy(200, noise=0)
    weights = rng.choice([0.01, 1.0], 200)
    y = 20 + clean + 0.1 * rng.standard_normal(200) / np.sqrt(weights)
    plain, weighted = (
        GPRegressor(error_bars="uniform").fit(X, y, sample_weight=w) for w in (None, weights)
    )
    assert (weighted.predict(X) - clean).std() < 0.5 * (plain.predict(X) - clean).std()
    assert 0.9 < weighted.calibrate().loo().coverage < 0.99


@pytest.mark.parametrize("backend", ["exact", "vecchia"])
def test_exact_copies_do_not_hide_the_noise(backend):
    copies, precisions = (
        GPRegressor(Matern(1.5), backend=backend).fit(X, y, sample_weight=weights)
        for weights in (WHOLE, WHOLE / 4)
    )
    assert copies.noise_ == pytest.approx(4 * precisions.noise_, rel=0.05)
    assert copies.predict(X) == pytest.approx(precisions.predict(X), abs=0.02)


def test_exact_copies_do_not_hide_the_noise_of_a_series(rng):
    t = rng.uniform(0, 10, (80, 1))
    values = np.sin(t[:, 0]) + rng.normal(0, 0.3, 80)
    once, thrice = (
        GPRegressor(Matern(1.5)).fit(t, values, sample_weight=np.full(80, n)) for n in (1, 3)
    )
    assert thrice.backend_.name == "state_space"
    assert thrice.noise_ == pytest.approx(3 * once.noise_, rel=0.05)
    assert len(series.forecast(GPRegressor().fit(t.repeat(2, 0), values.repeat(2)), 3)) == 3


def test_score_counts_rows_alike():
    gp, rows = held(RBF(0.3), 0.1).fit(X, y), np.arange(60).repeat(WHOLE)
    assert gp.score(X, y, sample_weight=WHOLE) == pytest.approx(gp.score(X[rows], y[rows]))


def test_a_classifier_counts_rows_alike():
    labels, rows = pd.Series(np.where(y > 0, "high", "low")), np.arange(60).repeat(WHOLE)
    labels[0] = "left out"
    gp = GPClassifier(RBF()).fit(X, labels, sample_weight=WHOLE)
    repeated = GPClassifier(RBF()).fit(X[rows], labels[rows])
    assert gp.classes_.tolist() == ["high", "low"]
    assert_agree(gp.predict_proba(NEW), repeated.predict_proba(NEW), 1e-12)
    assert gp.score(X, labels, sample_weight=WHOLE) == repeated.score(X[rows], labels[rows])


@pytest.mark.parametrize(
    ("gp", "data", "weights", "words"),
    [
        (GPRegressor(), (X, y), -WHOLE, "negative or not finite in 45 rows"),
        (GPRegressor(), (X, y), WHOLE[1:], "each of the 60 rows"),
        (GPRegressor(), (X, y[1:]), WHOLE, "y has 59"),
        (GPRegressor(), (X, y), 0 * WHOLE, "Every sample_weight is zero"),
        (GPRegressor(), (X, y), 1e12 * WHOLE, "divide them by the largest"),
        (GPRegressor(), (da.from_array(X), da.from_array(y)), WHOLE, "rows in memory"),
        (GPRegressor(), (X, np.c_[y, y]), SHARES, "Give whole weights"),
        (GPRegressor(RBF(), likelihood="poisson"), (X, WHOLE), SHARES, "Give whole weights"),
        (GPRegressor(RBF(), error_bars="local"), (X, y), SHARES, "Give whole weights"),
        (GPClassifier(), (X, y > 0), SHARES, "Give whole numbers"),
    ],
)
def test_refusals(gp, data, weights, words):
    with pytest.raises(ValueError, match=words):
        gp.fit(*data, sample_weight=weights)
