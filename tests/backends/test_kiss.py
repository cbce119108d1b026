"""KISS-GP against the exact GP. The conformance suite has the rest."""

import dask
import dask.array as da
import numpy as np
import pytest

from scalegp import GPClassifier, GPRegressor, diagnose
from scalegp.backends import KISS
from scalegp.kernels import RBF, Matern, Periodic
from tests.helpers import assert_agree, held, laid_out, wave, wavy


@pytest.mark.parametrize(
    ("kernel", "width", "size"),
    [
        (Matern(1.5, 0.05, 1.0), 1, 1000),
        (Periodic(0.3, 1.0, 1.0) + RBF(0.5, 1.0), 1, None),
        (Matern(2.5, [0.15, 0.4], 1.0, rotation=[[0.6, 0.8], [-0.8, 0.6]]), 2, 100),
        (RBF(0.1, 1.0), 2, None),
        (RBF(0.5, 1.0), 3, 16),
        (RBF(1.0, 1.0), 4, 7),
    ],
    ids=str,
)
def test_a_fine_grid_gives_the_exact_gp(kernel, width, size):
    X, y = wavy(400, width)
    points = 1.4 * wavy(300, width, seed=1)[0] - 0.2
    exact, kiss = (
        held(kernel, 0.01, b, "constant").fit(X, y) for b in ("exact", KISS(grid_size=size))
    )
    (mean, std), (found, found_std) = (
        gp.predict(points, True, latent=True) for gp in (exact, kiss)
    )
    assert np.linalg.norm(found - mean) < 0.01 * np.linalg.norm(mean)
    np.testing.assert_allclose(found_std, std, rtol=0.05)
    assert kiss.loo().nll == pytest.approx(exact.loo().nll, abs=0.01)
    assert kiss.log_evidence_ == pytest.approx(exact.log_evidence_, abs=0.01 * len(y))


def test_too_low_a_rank_keeps_the_mean_and_warns_of_the_variances():
    (X, y), (points, _) = laid_out("clustered", 1000), wavy(100)
    kernel = Matern(2.5, 0.2, 1.0)
    mean, std = held(kernel, 0.01).fit(X, y).predict(points, True)
    with pytest.warns(UserWarning, match="max_rank of 30"):
        gp = held(kernel, 0.01, KISS(grid_size=128, max_rank=30)).fit(X, y)
    assert_agree(gp.predict(points), mean, 0.01)
    assert gp.predict(points, True)[1].mean() > std.mean()


def test_dask_and_a_stream_that_leaves_the_grid_give_the_same_model():
    X, y = wavy(3000)
    X = X[order := X[:, 0].argsort()]
    y = y[order]
    whole, lazy, stream = (held(RBF(0.3, 1.0), 0.01, KISS(grid_size=30)) for _ in range(3))
    expected = whole.fit(X, y).predict(X[::50], True)
    with dask.config.set(scheduler="synchronous"):
        lazy.fit(da.from_array(X, 700), da.from_array(y, 700))
    assert_agree(lazy.predict(X[::50], True), expected, 1e-5)
    for part in np.split(np.arange(3000), 3):
        stream.partial_fit(X[part], y[part])
    assert_agree(stream.predict(X[::50], True), expected, 1e-3)


def test_defaults_trends_and_classes():
    X, y = wavy(3000)
    gp = GPRegressor(backend="kiss").fit(X, y)
    assert np.abs(gp.predict(X) - wave(X)).mean() < 0.012
    assert "grid_size" in str(diagnose(gp, X, y))
    assert gp.loo(hold_out=(X[:, 0] * 9).astype(int)).rmse < 0.12
    wide = np.c_[X, wavy(3000, 4, seed=1)[0]]
    sloped = GPRegressor(backend="kiss", mean=[2, 3, 4, 5]).fit(wide, y + 2 * wide[:, 2])
    assert sloped.trend_[1] == pytest.approx(2, abs=0.03)
    classifier = GPClassifier(RBF(), backend=KISS(grid_size=20)).fit(X[:200], y[:200] > 0)
    assert classifier.score(X, y > 0) > 0.9


def test_what_it_cannot_do_is_named():
    with pytest.raises(ValueError, match=r'at most 4 columns.*"vecchia"'):
        GPRegressor(backend="kiss").fit(*wavy(50, 5))
    with pytest.raises(MemoryError, match="smaller grid_size"):
        GPRegressor(backend=KISS(grid_size=10**5)).fit(*wavy(50))
    with pytest.warns(UserWarning, match="blurs more than the noise"):
        held(RBF(0.05, 1.0), 0.01, KISS(grid_size=8)).fit(*wavy(500))


def test_on_the_globe_the_grid_spans_only_the_rows():
    X, y = wavy(800)
    degrees, points = (np.array([10.0, 45.0]) + 4 * inputs for inputs in (X, wavy(99, seed=1)[0]))
    settings = {"noise": 0.01, "optimize": False, "geographic": True}
    exact, kiss = (
        GPRegressor(RBF(150.0, 1.0), backend=backend, **settings).fit(degrees, y).predict(points)
        for backend in ("exact", KISS(grid_size=14))
    )
    assert_agree(kiss, exact, 0.01)
