"""Leave-one-out and conformal intervals."""

import numpy as np
import pytest
from scipy.stats import norm

from scalegp import GPRegressor, load
from scalegp.backends import Vecchia
from scalegp.kernels import Matern
from tests.helpers import WEIGHT_SPACE, assert_agree, held, small, wavy

KERNEL = Matern(1.5, [0.4, 0.6], 1.3)


def uneven(n, rng):
    """Heavy-tailed noise that grows twentyfold from left to right."""
    X = rng.uniform(size=(n, 2))
    return X, np.sin(5 * X[:, 0]) + 0.02 * 20 ** X[:, 0] * rng.standard_t(3, n)


@pytest.mark.parametrize("mean", ["zero", "linear"])
def test_leave_one_out_equals_refitting(name, mean):
    (X, y), known = wavy(45), np.linspace(0, 0.05, 45)
    # Vecchia's estimate of a trend depends on the order, unless every row is a neighbour.
    backend = Vecchia(n_neighbors=45) if (name, mean) == ("vecchia", "linear") else small(name)
    gp = held(KERNEL, 0.02, backend, mean).fit(X, y, noise_var=known)
    refits = [
        held(KERNEL, 0.02, gp.backend_, mean)
        .fit(np.delete(X, i, 0), np.delete(y, i), noise_var=np.delete(known, i))
        .predict(X[i, None], True, noise_var=known[i])
        for i in range(0, 45, 5)
    ]
    means, stds = np.hstack(refits)
    whole, some = gp.loo(), gp.loo(X[::5], y[::5], noise_var=known[::5])
    assert_agree(whole.residuals[::5], y[::5] - means, 1e-7)
    assert some.nll == pytest.approx(-norm.logpdf(y[::5], means, stds).mean(), abs=1e-6)
    assert whole.nll == pytest.approx(gp.loo(X, y, noise_var=known).nll, abs=1e-6)


def test_leave_one_out_knows_which_rows_it_has(name, tmp_path):
    X, y = wavy(100)
    gp = held(KERNEL, 0.02, small(name)).fit(X[:60], y[:60]).partial_fit(X[60:], y[60:])
    assert gp.loo().n_rows == 100
    with pytest.raises(ValueError, match="training rows"):
        gp.loo(*wavy(200, seed=1))
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert loaded.loo(X, y).nll == pytest.approx(gp.loo().nll)
    if name in WEIGHT_SPACE:
        with pytest.raises(ValueError, match="keeps no rows"):
            loaded.calibrate()


@pytest.mark.parametrize(("count", "level"), [(19, 0.95), (59, 0.8), (398, 0.9)])
def test_held_out_coverage_meets_its_guarantee(count, level, rng):
    gp, shares = held(KERNEL, 0.001).fit(*uneven(80, rng)), []
    for _ in range(300):
        X, y = uneven(200, rng)
        lower, upper = gp.calibrate(*uneven(count, rng)).predict_interval(X, level)
        shares.append(np.mean((lower <= y) & (y <= upper)))
    # These counts make the guarantee an equality.
    assert np.mean(shares) == pytest.approx(level, abs=3 * np.std(shares) / 300**0.5)


@pytest.mark.parametrize("held_out", [False, True])
def test_intervals_come_to_hold_in_every_part(held_out, rng):
    gp = GPRegressor(Matern(1.5), backend=small("vecchia")).fit(*uneven(4000, rng))
    X, y = uneven(8000, rng)
    fifths = (5 * X[:, 0]).astype(int)
    before, std = gp.evaluate(X, y, groups=fifths), gp.predict(X, True)[1]
    after = gp.calibrate(*(uneven(4000, rng) if held_out else ())).evaluate(X, y, groups=fifths)
    assert before.groups[-1].coverage < 0.88
    assert "calibrate()" in before.verdict
    assert_agree([group.coverage for group in after.groups], 0.95, 0.035)
    assert_agree(after.observed, after.levels, 0.03)
    assert after.interval_score < 0.8 * before.interval_score
    assert after.rmse == before.rmse
    assert after.nll < before.nll - 0.3
    assert after.crps < before.crps
    assert (gp.predict(X, True)[1] / std)[fifths == 0].mean() < 0.5
    lower, upper = gp.predict_interval(X)
    assert after.coverage == np.mean((lower <= y) & (y <= upper))


def test_a_calibration_is_saved_and_then_cleared(name, rng, tmp_path):
    (X, y), points = uneven(300, rng), wavy(10)[0]
    gp = held(KERNEL, 0.01, small(name)).fit(X, y)
    plain = gp.predict_interval(points)
    gp.calibrate().save(tmp_path / "model.sgp")
    assert_agree(
        load(tmp_path / "model.sgp").predict_interval(points), gp.predict_interval(points), 1e-10
    )
    assert not np.allclose(gp.predict_interval(points), plain)
    assert_agree(gp.fit(X, y).predict_interval(points), plain, 0)
    with pytest.warns(UserWarning, match="cleared the calibration"):
        gp.calibrate().partial_fit(X[:1], y[:1])
    assert not gp.loo().calibrated


def test_too_few_rows_are_told_how_many_they_need(rng):
    gp = held(KERNEL, 0.01).fit(*wavy(30))
    with pytest.raises(ValueError, match="at least 19 rows"):
        gp.calibrate(*uneven(18, rng))
    for level, needed in ((0.99, 99), (0.999, 1998)):
        with pytest.raises(ValueError, match=f"at least {needed:,} calibration rows"):
            gp.calibrate(*uneven(needed - 1, rng)).predict_interval([[0, 0]], level)
        assert np.isfinite(
            gp.calibrate(*uneven(needed, rng)).predict_interval([[0, 0]], level)
        ).all()


@pytest.mark.parametrize("held_out", [False, True])
def test_calibrating_even_errors_does_no_harm(held_out):
    gp = GPRegressor(Matern(1.5), backend=small("vecchia")).fit(*wavy(4000))
    test = wavy(8000, seed=1)
    before = gp.evaluate(*test)
    after = gp.calibrate(*wavy(4000, seed=2) * held_out).evaluate(*test)
    assert after.interval_score < 1.01 * before.interval_score
    assert "well calibrated" in after.verdict


def test_calibrating_on_the_training_rows_warns(name):
    with pytest.warns(UserWarning, match=r"training rows.*calibrate\(\)"):
        held(KERNEL, 0.01, small(name)).fit(*wavy(50)).calibrate(*wavy(50))


def test_errors_along_tracks_do_not_narrow_the_intervals_between_them(rng):
    X = np.c_[np.tile(np.linspace(0, 1, 200), 4), np.repeat([0.0, 0.3, 0.6, 0.9], 200)]
    y = np.sin(6 * X[:, 0]) + np.sin(30 * X[:, 1])
    gp = GPRegressor(Matern(0.5, 0.5, 1.0), noise=1e-4, optimize=False).fit(X, y)
    on_a_track, between = [[0.501, 0.3]], [[0.5, 0.45]]
    before = np.ptp(gp.predict_interval(on_a_track + between), axis=0)
    after = np.ptp(gp.calibrate().predict_interval(on_a_track + between), axis=0)
    assert after[0] < before[0] / 2
    assert after[1] == pytest.approx(before[1], rel=1e-3)


@pytest.mark.parametrize("transform", [None, "log"])
def test_every_answer_follows_the_calibration(transform, rng):
    def rows(n_rows):
        X, y = uneven(n_rows, rng)
        return X, np.exp(y / 4) if transform else y

    gp = held(KERNEL, 1e-4, transform=transform).fit(*rows(150)).calibrate(*rows(600))
    points = wavy(4)[0]
    lower, upper = gp.predict_interval(points, 0.9)
    distribution = gp.predict_distribution(points)
    assert_agree([distribution.cdf(lower), distribution.sf(upper)], 0.05, 1e-6)
    draws = gp.sample_y(points, 20_000, random_state=0)
    assert_agree((draws > upper[:, None]).mean(1), 0.05, 0.006)
    std, covariance = gp.predict(points, True)[1], gp.predict(points, return_cov=True)[1]
    np.testing.assert_allclose([distribution.std(), covariance.diagonal() ** 0.5], [std, std])
    X, y = rows(50)
    assert gp.evaluate(X, y).nll == pytest.approx(-gp.predict_distribution(X).logpdf(y).mean())
