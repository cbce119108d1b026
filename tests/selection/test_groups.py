"""Rows that come in groups: subjects that no column names, and stations."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from scalegp import GPRegressor, load
from scalegp._search.clusters import find_clusters
from scalegp.kernels import RBF, Clusters, Matern
from tests.helpers import assert_agree, held, wavy

SUBJECTS = np.repeat(np.arange(60), 5)


def subjects(seed, jitter=0.05, n_idle=0):
    """Training rows, new rows of the same subjects, and one row each of 500 new subjects."""
    rng = np.random.default_rng(seed)
    traits = rng.normal(size=(560, 4))
    levels = 1.5 * traits[:, 0] - traits[:, 1] + rng.normal(0, 1.5, 560)

    def rows(who):
        X = traits[who] + jitter * rng.normal(size=(len(who), 4))
        idle = rng.normal(size=(len(who), n_idle))
        return np.c_[X, idle], levels[who] + rng.normal(0, 0.1, len(who))

    return rows(SUBJECTS), rows(SUBJECTS), rows(np.arange(60, 560))


@pytest.mark.parametrize("radius", [0.3, [0.2, 0.4], [[0.1, 0.2], [0.2, 0.4], [0.15, 0.3]]])
def test_the_kernel_gives_the_posterior_of_the_dense_formula(radius):
    X, y = wavy(80)
    centres = np.array([[0.1, 0.1], [0.9, 0.5], [0.2, 0.9]])
    is_inside = np.linalg.norm((X[:, None] - centres) / np.array(radius), axis=2) < 1
    assert is_inside.sum(1).max() == 1
    moved = np.where(is_inside.any(1, keepdims=True), is_inside @ centres, X)
    steps = moved[:, None] - moved
    short = np.broadcast_to(radius, (3, 2)).min(0) / 10
    K = 2 * np.exp(-np.square(steps / 0.5).sum(2) / 2)
    K += 0.7 * np.exp(-np.square(steps / short).sum(2) / 2)
    weights = np.linalg.solve(K[:60, :60] + 0.1 * np.eye(60), K[:60, 60:])
    expected = y[:60] @ weights, np.sqrt(2.8 - (weights * K[:60, 60:]).sum(0))

    gp = held(RBF(0.5, 2.0) + Clusters(centres, radius, 0.7), 0.1).fit(X[:60], y[:60])
    assert_agree(gp.predict(X[60:], True), expected, 1e-7)


@pytest.mark.parametrize(
    ("centres", "radius", "message"),
    [
        ([0.0, 1.0], 1.0, "finite centres"),
        ([[0.0, np.nan]], 1.0, "finite centres"),
        ([[0.0, 1.0, 2.0]], 1.0, r"shape \(m, 2\)"),
        ([[0.0, 1.0]], 0.0, "positive radius"),
        ([[0.0, 1.0]], [1.0, 1.0, 1.0], "positive radius"),
    ],
)
def test_bad_centres_and_radii_are_named(centres, radius, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(Clusters(centres, radius)).fit(*wavy(20))


@pytest.mark.parametrize("seed", range(5))
def test_clusters_are_found_in_any_units_and_beside_an_idle_column(seed):
    (X, y), _, _ = subjects(seed, n_idle=1)
    clusters = find_clusters(X * [1, 1000, 0.01, 1, 1], y, X * [1, 1, 0.3, 0.3, 0.01])
    assert adjusted_rand_score(SUBJECTS, clusters.labels) > 0.9
    assert clusters.columns.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("n_columns", [1, 2, 3, 10])
def test_scattered_or_rounded_rows_are_no_clusters(n_columns):
    for seed in range(5):
        X, y = wavy(300, n_columns, seed)
        assert find_clusters(X, y, X) is None
        X[:, 1:] = np.round(3 * X[:, 1:])
        assert find_clusters(X, y, X) is None


@pytest.mark.parametrize("jitter", [0.05, 0.0])
def test_new_and_known_subjects_are_covered(jitter):
    scores = []
    for seed in range(4):
        (X, y), known, new = subjects(seed, jitter)
        gp = GPRegressor().fit(X, y)
        slopes = np.linalg.lstsq(np.c_[X, np.ones(len(X))], y)[0]
        least_squares = np.sqrt(np.mean((new[0] @ slopes[:-1] + slopes[-1] - new[1]) ** 2))
        at_known, at_new = gp.evaluate(*known), gp.evaluate(*new)
        assert at_known.coverage > 0.9
        assert at_known.rmse < at_new.rmse / 4
        calibrated = gp.calibrate().evaluate(*new)
        scores.append([at_new.coverage, calibrated.coverage, at_new.rmse / least_squares])
    before, after, error = np.mean(scores, axis=0)
    assert min(before, after) > 0.9
    assert error < 1.15


def test_new_stations_are_covered():
    coverages = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = np.c_[np.repeat(rng.uniform(0, 10, (125, 2)), 12, axis=0), np.tile(np.arange(12), 125)]
        y = np.sin(X[:, 0] / 2 + X[:, 2] / 3) + np.repeat(rng.normal(0, 0.5, 125), 12)
        y += rng.normal(0, 0.1, len(y))
        gp = GPRegressor(time=2).fit(X[:300], y[:300])
        before = gp.evaluate(X[300:], y[300:]).coverage
        coverages.append([before, gp.calibrate().evaluate(X[300:], y[300:]).coverage])
    assert np.mean(coverages, axis=0).min() > 0.9


def test_a_model_with_clusters_is_saved_and_reproduced(tmp_path):
    (X, y), known, new = subjects(0)
    gp = GPRegressor().fit(X, y)
    assert any(name.startswith("Clusters") for name in gp.term_names_)
    points = np.r_[known[0][::10], new[0][:30]]
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict(points, True), gp.predict(points, True), 1e-9)
    settings = {"noise": gp.noise_, "backend": gp.backend_, "transform": gp.transform_}
    again = GPRegressor(gp.kernel_, optimize=False, **settings).fit(X, y)
    assert_agree(again.predict(points, True), gp.predict(points, True), 1e-6)


@pytest.mark.parametrize(("jitter", "remedy"), [(0.05, "labels"), (0.0, '"sites"')])
def test_the_verdict_says_that_rows_come_in_groups(jitter, remedy):
    gp = GPRegressor(Matern()).fit(*subjects(0, jitter)[0])
    assert "come in groups" in gp.loo().verdict
    assert f"hold_out={remedy}" in gp.loo().verdict
    assert "come in groups" not in gp.loo(hold_out=SUBJECTS).verdict
    assert "come in groups" not in gp.fit(*wavy(300, 4)).loo().verdict


def test_cells_along_an_idle_column_are_no_clusters(rng):
    X = rng.random((55_000, 3))
    y = np.sin(6 * X[:, 0]) * X[:, 1] + 0.3 * rng.normal(size=len(X))
    gp = GPRegressor("matern", backend="vecchia", error_bars="uniform").fit(X, y)
    assert gp.backend_.pooling > 0
    assert "cluster" not in " ".join(gp._model.record.search)
