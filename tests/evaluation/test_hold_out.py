"""Leaving out whole sites, discs, futures and labels, against refits without those rows."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics.pairwise import haversine_distances

from scalegp import load
from scalegp._runtime import memory
from scalegp._validation.folds import Blocks, Discs, FoldSearch, Futures, Queries
from scalegp.backends import VFE, Vecchia
from scalegp.backends._lowrank import posterior
from scalegp.backends._vecchia import held_out
from scalegp.kernels import RBF, Matern
from tests import oracles
from tests.helpers import WEIGHT_SPACE, held, small, wavy

KERNEL = Matern(1.5, lengthscale=[0.5, 0.5, 3.0], variance=1.0)
NOISE = 0.05
EVERY_NEIGHBOUR = Vecchia(n_neighbors=99, n_predict_neighbors=99)


def stations(n_sites=8, n_days=6, seed=0):
    """Rows (x, y, day) in no order."""
    rng = np.random.default_rng(seed)
    sites = rng.uniform(size=(n_sites, 2))
    X = np.c_[np.repeat(sites, n_days, 0), np.tile(np.arange(n_days), n_sites)]
    X = rng.permutation(X)
    return X, 3 + np.sin(4 * X[:, 0] + X[:, 2] / 2) + 0.2 * rng.standard_normal(len(X))


def excludes(hold_out, X):
    """Whether row i bars row j."""
    if not np.isscalar(hold_out):
        return hold_out[:, None] == hold_out
    if hold_out == "future":
        return X[:, 2, None] <= X[:, 2]
    distances = np.linalg.norm(X[:, None, :2] - X[:, :2], axis=-1)
    return distances <= (0 if hold_out == "sites" else hold_out)


def refitted(predict, excluded, scored):
    """The mean and variance of each scored row, from `predict(kept rows, its fold's rows)`."""
    moments = np.full((2, len(excluded)), np.nan)
    for pattern in np.unique(excluded[scored], axis=0):
        fold = (excluded == pattern).all(1) & scored
        moments[:, fold] = predict(~pattern, fold)
    return moments


def assert_matches(report, y, mean, variance):
    np.testing.assert_allclose(report.residuals, y - mean, rtol=0, atol=1e-6)
    assert report.n_rows == np.isfinite(mean).sum()
    assert report.nll == pytest.approx(-np.nanmean(norm.logpdf(y, mean, variance**0.5)), abs=1e-6)


HOLD_OUTS = {"sites": "sites", "disc": 0.3, "future": "future", "labels": np.arange(48) % 5}
each_hold_out = pytest.mark.parametrize("hold_out", HOLD_OUTS.values(), ids=HOLD_OUTS)


@each_hold_out
@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
@pytest.mark.parametrize("backend", ["exact", EVERY_NEIGHBOUR], ids=["exact", "vecchia"])
def test_it_equals_refitting_the_exact_gp(backend, mean, hold_out):
    X, y = stations()
    known = np.linspace(0, 0.1, len(y))

    def predict(kept, fold):
        gp = held(KERNEL, NOISE, "exact", mean).fit(X[kept], y[kept], noise_var=known[kept])
        centre, std = gp.predict(X[fold], return_std=True, noise_var=known[fold])
        return centre, std**2

    # A plane needs sixteen earlier rows, which two days give.
    first_day = (2 if mean == "linear" else 1) if str(hold_out) == "future" else 0
    expected = refitted(predict, excludes(hold_out, X), X[:, 2] >= first_day)
    gp = held(KERNEL, NOISE, backend, mean, time=2).fit(X, y, noise_var=known)
    assert_matches(gp.loo(hold_out=hold_out), y, *expected)


@each_hold_out
@pytest.mark.parametrize("few_rows", [0, 256])
@pytest.mark.parametrize("name", ["fitc", "vfe"])
def test_it_equals_the_sparse_formulas(name, few_rows, hold_out, monkeypatch):
    monkeypatch.setattr(posterior, "_FEW_ROWS", few_rows)
    X, y = stations()
    Z = X[:5] + 0.05

    def predict(kept, fold):
        trend = {"H": np.ones((kept.sum(), 1)), "H_test": np.ones((fold.sum(), 1))}
        rows = X[kept], y[kept]
        mean, covariance, _ = oracles.sparse(name, KERNEL, Z, *rows, NOISE, X[fold], **trend)
        return mean, covariance.diagonal() + NOISE

    expected = refitted(predict, excludes(hold_out, X), X[:, 2] >= (str(hold_out) == "future"))
    backend = small(name).set_params(inducing=Z, precision="float64")
    gp = held(KERNEL, NOISE, backend, "constant", time=2).fit(X, y)
    assert_matches(gp.loo(hold_out=hold_out), y, *expected)


def test_random_features_equal_a_refit():
    X, y = stations()

    def predict(kept, fold):
        gp = held(KERNEL, NOISE, backend, "constant").fit(X[kept], y[kept])
        mean, std = gp.predict(X[fold], return_std=True)
        return mean, std**2

    backend = small("rff").set_params(precision="float64")
    expected = refitted(predict, excludes("sites", X), np.ones(len(y), bool))
    gp = held(KERNEL, NOISE, backend, "constant").fit(X, y)
    assert_matches(gp.loo(hold_out="sites"), y, *expected)


@each_hold_out
def test_vecchia_with_few_neighbours_equals_its_own_refit(hold_out):
    X, y = stations()
    # Uneven times, so that no two rows are equally near.
    X[:, 2] = X[:, 2] ** 1.1
    backend = Vecchia(n_neighbors=4, n_predict_neighbors=5, n_gap_neighbors=7)

    def predict(kept, fold):
        gp = held(KERNEL, NOISE, backend).fit(X[kept], y[kept])
        mean, std = gp.predict(X[fold], return_std=True)
        return mean, std**2

    expected = refitted(predict, excludes(hold_out, X), X[:, 2] >= (str(hold_out) == "future"))
    gp = held(KERNEL, NOISE, backend, time=2).fit(X, y)
    assert_matches(gp.loo(hold_out=hold_out), y, *expected)


@each_hold_out
def test_no_term_of_a_sum_finds_a_barred_neighbour(hold_out):
    X, y = stations()
    kernel = KERNEL + RBF(0.1, 0.5, columns=[0, 1]) + RBF(2.0, 0.5, columns=2)
    backend = Vecchia(n_neighbors=4, n_predict_neighbors=10, n_gap_neighbors=14)
    row = np.flatnonzero(X[:, 2] == 3)[0]

    def predicted(targets):
        report = held(kernel, NOISE, backend, time=2).fit(X, targets).loo(hold_out=hold_out)
        return (targets - report.residuals)[row]

    is_excluded = excludes(hold_out, X)[row]
    assert predicted(y + is_excluded) == pytest.approx(predicted(y), abs=1e-9)
    assert predicted(y + ~is_excluded) > predicted(y) + 0.1


@pytest.mark.parametrize(("hold_out", "jump"), [("sites", 0), (0.2, 0), ("future", 5)])
def test_vecchia_takes_the_trend_from_a_sample_of_the_rows_left(hold_out, jump, monkeypatch):
    monkeypatch.setattr(held_out, "_SAMPLE_ROWS", 120)
    monkeypatch.setattr(held_out, "_EARLIEST_ROWS", 6)
    X, y = stations(20, 10)
    # An estimate from all the rows would give a jump away to the days before it.
    y += jump * (X[:, 2] >= 5)
    kernel = Matern(1.5, lengthscale=[0.1, 0.1, 0.3], variance=1.0)
    exact = held(kernel, NOISE, "exact", "constant", time=2).fit(X, y)
    vecchia = held(kernel, NOISE, small("vecchia"), "constant", time=2).fit(X, y)
    expected = exact.loo(hold_out=hold_out).residuals
    np.testing.assert_allclose(vecchia.loo(hold_out=hold_out).residuals, expected, atol=0.3)
    before = X[X[:, 2] < 5], y[X[:, 2] < 5]
    expected_nll = exact.loo(*before, hold_out=hold_out).nll
    assert vecchia.loo(*before, hold_out=hold_out).nll == pytest.approx(expected_nll, rel=0.05)


@each_hold_out
@pytest.mark.parametrize("backend", ["exact", EVERY_NEIGHBOUR], ids=["exact", "vecchia"])
def test_pooled_rows_are_held_out_one_by_one(backend, hold_out, rng):
    X = np.repeat(stations(4, 4)[0], 3, axis=0)
    y = X[:, 0] + rng.standard_normal(48)
    known = np.linspace(0, 0.1, 48)

    def predict(kept, fold):
        trend = {"H": np.ones((kept.sum(), 1)), "H_test": np.ones((fold.sum(), 1))}
        noise = NOISE + known
        mean, covariance, _ = oracles.exact(KERNEL, X[kept], y[kept], noise[kept], X[fold], **trend)
        return mean, covariance.diagonal() + noise[fold]

    expected = refitted(predict, excludes(hold_out, X), X[:, 2] >= (str(hold_out) == "future"))
    gp = held(KERNEL, NOISE, backend, "constant", time=2).fit(X, y, noise_var=known)
    assert gp._model.posterior.count < len(y)
    assert_matches(gp.loo(hold_out=hold_out), y, *expected)


def test_a_distance_on_the_globe_is_in_km(rng):
    X = np.c_[rng.uniform(-180, 180, 30), rng.uniform(-80, 80, 30)]
    y = np.sin(np.deg2rad(X[:, 1])) + 0.1 * rng.standard_normal(30)
    model = held(RBF(lengthscale=4000, variance=1), NOISE, geographic=True)

    def predict(kept, fold):
        mean, std = model.fit(X[kept], y[kept]).predict(X[fold], return_std=True)
        return mean, std**2

    within = 6371 * haversine_distances(np.deg2rad(X[:, ::-1])) <= 6000
    expected = refitted(predict, within, np.ones(30, bool))
    report = model.fit(X, y).loo(hold_out=6000)
    assert_matches(report, y, *expected)
    assert "within 6000 km" in report.verdict


def test_the_distance_itself_is_held_out_on_a_grid():
    X = 5e6 + 30.0 * np.indices((5, 5)).reshape(2, -1).T
    gp = held(RBF(lengthscale=50, variance=1), NOISE).fit(X, wavy(25)[1])
    np.testing.assert_allclose(gp.loo(hold_out=30).residuals, gp.loo(hold_out=31).residuals)
    np.testing.assert_allclose(gp.loo(hold_out=29).residuals, gp.loo().residuals)


def test_the_time_may_be_the_first_column():
    X, y = stations()
    kernel = Matern(1.5, lengthscale=[3.0, 0.5, 0.5], variance=1.0)
    moved = held(kernel, NOISE, time=0).fit(X[:, [2, 0, 1]], y)
    gp = held(KERNEL, NOISE, time=2).fit(X, y)
    for hold_out in ("sites", "future"):
        assert moved.loo(hold_out=hold_out).nll == pytest.approx(gp.loo(hold_out=hold_out).nll)


def test_given_rows_still_bar_all_training_rows(name):
    X, y = stations()
    gp = held(KERNEL, NOISE, small(name), "constant", time=2).fit(X, y)
    some = np.array([40, 3, 17, 3, 22, 9])
    for hold_out in ("sites", "future", 0.3):
        report = gp.loo(X[some], y[some], hold_out=hold_out, groups=some % 2)
        expected = gp.loo(hold_out=hold_out).residuals[some]
        np.testing.assert_allclose(report.residuals, expected, atol=1e-8)
        assert sum(group.n_rows for group in report.groups) == np.isfinite(expected).sum()


def test_labels_for_given_rows_bar_every_copy_of_a_row():
    X, y = stations()
    X, y = np.r_[X, X[:1]], np.r_[y, y[:1]]
    gp = held(KERNEL, NOISE).fit(X, y)
    some = [48, 5, 0]
    report = gp.loo(X[some], y[some], hold_out=["a", "b", "a"])
    expected = y[0] - held(KERNEL, NOISE).fit(X[1:-1], y[1:-1]).predict(X[:1])
    np.testing.assert_allclose(report.residuals[[0, 2]], [*expected, *expected])


@pytest.mark.parametrize("name", WEIGHT_SPACE[:2])
def test_a_model_without_all_its_rows_asks_for_them(name, tmp_path, monkeypatch):
    X, y = stations()
    gp = held(KERNEL, NOISE, small(name)).fit(X, y)
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    monkeypatch.setattr("scalegp._model.training.KEPT_ROWS", 20)
    sampled = held(KERNEL, NOISE, small(name)).fit(X, y)
    assert sampled.loo().residuals is None
    for model in (loaded, sampled):
        for rows in [(), (X[:30], y[:30])]:
            with pytest.raises(ValueError, match=r"all 48 training rows.*loo\(X, y, hold_out"):
                model.loo(*rows, hold_out="sites")
        assert model.loo(X, y, hold_out="sites").nll == pytest.approx(gp.loo(hold_out="sites").nll)
        with pytest.raises(ValueError, match="not the training rows"):
            model.loo(X + 2, y, hold_out="sites")


@pytest.mark.parametrize(
    ("hold_out", "words"),
    [
        ("future", "time="),
        ("site", '"sites", "future", a distance'),
        (True, '"sites", "future", a distance'),
        (np.ones((48, 2)), r"shape \(48, 2\)"),
        (-1, "finite and >= 0"),
        (np.nan, "finite and >= 0"),
        (5.0, "no rows to predict it from"),
        (np.ones(48), "no rows to predict it from"),
        ([1, 2], "2 labels for 48 rows"),
        (["a", None] * 24, "no label for row 1"),
    ],
)
def test_bad_arguments_are_refused(hold_out, words):
    gp = held(KERNEL, NOISE).fit(*stations())
    for method in (gp.loo, gp.calibrate):
        with pytest.raises(ValueError, match=words):
            method(hold_out=hold_out)


def test_folds_that_leave_too_little_are_refused():
    with pytest.raises(ValueError, match="slopes of the mean"):
        held(KERNEL, NOISE, mean="linear").fit(*stations(n_sites=3)).loo(hold_out="sites")
    with pytest.raises(ValueError, match="enough earlier ones"):
        held(KERNEL, NOISE, time=2).fit(*stations(n_days=1)).loo(hold_out="future")
    with pytest.raises(ValueError, match="needs a place"):
        held(RBF(1.0, 1.0), NOISE, time=0).fit(*wavy(20, d=1)).loo(hold_out="sites")


@pytest.mark.parametrize("backend", ["exact", VFE(n_inducing=25)], ids=["exact", "vfe"])
def test_it_is_refused_before_memory_runs_out(backend, monkeypatch):
    gp = held(KERNEL, NOISE, backend).fit(*stations())
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 50_000)
    with pytest.raises(MemoryError, match="is free"):
        gp.loo(hold_out="sites")


@pytest.mark.parametrize("kind", ["blocks", "futures", "discs"])
def test_the_search_finds_the_nearest_rows_that_are_not_excluded(kind, rng):
    number = rng.integers(30, size=400)
    places = rng.uniform(size=(30, 2))[number]
    points = np.c_[places, 0.05 * rng.uniform(size=400)]
    folds = {
        "blocks": Blocks(number),
        "futures": Futures(number),
        "discs": Discs(number, places, 0.4),
    }[kind]
    rows = np.arange(400)
    # The larger folds are searched by marking, and the others by sifting.
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    distances[folds.excludes(rows[:, None], rows)] = np.inf
    expected = np.where(np.sort(distances)[:, :20] < np.inf, distances.argsort()[:, :20], -1)
    found = FoldSearch(folds, rows, points).nearest(Queries(rows, points), 20)
    np.testing.assert_array_equal(found, expected)
