"""What a report speaks for, its residuals, and calibrating for the predictions to come."""

import json
import pickle
from dataclasses import fields

import dask.array as da
import numpy as np
import pytest

from scalegp import Report, load
from scalegp.kernels import Matern
from tests.evaluation.test_hold_out import KERNEL, NOISE, stations
from tests.helpers import ROOT, held, small, wavy


def drawn(kernel, X, noise, rng):
    covariance = kernel(X) + noise * np.eye(len(X))
    return np.linalg.cholesky(covariance) @ rng.standard_normal(len(X))


def test_residuals_are_in_the_order_of_the_rows(name):
    X, y = stations()
    gp = held(KERNEL, NOISE, small(name), "constant").fit(X[:30], y[:30])
    gp.partial_fit(X[30:], y[30:])
    backwards = gp.loo(X[::-1], y[::-1]).residuals
    np.testing.assert_allclose(gp.loo().residuals, backwards[::-1], atol=1e-9)
    assert gp.loo().rmse == pytest.approx(np.sqrt(np.mean(backwards**2)))
    np.testing.assert_allclose(gp.evaluate(X + 0.1, y).residuals, y - gp.predict(X + 0.1))


def test_streamed_rows_have_no_residuals():
    X, y = stations()
    gp = held(KERNEL, NOISE).fit(X, y)
    streamed = da.from_array(X, (20, 3)), da.from_array(y, 20)
    assert gp.evaluate(*streamed).residuals is None
    report = gp.loo(*streamed, hold_out="sites")
    assert report.residuals is None
    assert report.nll == pytest.approx(gp.loo(hold_out="sites").nll)


def test_a_report_needs_neither_residuals_nor_a_scope():
    X, y = stations()
    report = held(KERNEL, NOISE).fit(X, y).loo()
    names = {field.name for field in fields(Report)} - {"residuals", "scope"}
    assert set(json.loads(json.dumps(report.to_dict()))) == names | {"verdict"}
    assert "residuals" not in repr(report)

    bare = Report(**{name: getattr(report, name) for name in names})
    del vars(bare)["residuals"], vars(bare)["scope"]
    unpickled = pickle.loads(pickle.dumps(bare))
    assert unpickled.residuals is None
    assert unpickled.to_dict()["verdict"] == bare.verdict
    assert pickle.loads(pickle.dumps(report)).verdict == report.verdict


@pytest.mark.parametrize("time", [None, 2])
def test_single_rows_speak_only_for_known_sites_and_times(time, rng):
    X, _ = stations(20, 15)
    y = drawn(KERNEL, X, NOISE, rng)
    gp = held(KERNEL, NOISE, time=time).fit(X, y)
    for report in (gp.loo(), gp.loo(X[:100], y[:100])):
        assert "well calibrated" in report.verdict
        assert "only for known groups" in report.verdict
        assert 'hold_out="sites"' in report.verdict
        assert ("does not speak for the future" in report.verdict) == (time is not None)
        assert "as they are" not in report.verdict

    advice = held(KERNEL, NOISE / 10, time=time).fit(X, y).loo().verdict
    assert 'calibrate(hold_out="sites")' in advice
    assert ('calibrate(hold_out="future")' in advice) == (time is not None)


@pytest.mark.parametrize("n_columns", [1, 2, 3])
def test_single_rows_on_a_map_do_not_speak_for_gaps(n_columns, rng):
    X, _ = wavy(300, n_columns)
    kernel = Matern(1.5, lengthscale=0.3, variance=1.0)
    verdict = held(kernel, NOISE).fit(X, drawn(kernel, X, NOISE, rng)).loo().verdict
    assert ("does not speak for gaps" in verdict) == (n_columns == 2)
    assert verdict.endswith("Use them as they are.") == (n_columns != 2)


def test_a_report_says_what_it_held_out():
    gp = held(KERNEL, NOISE / 100, time=2).fit(*stations(12, 8))
    assert "held out with its whole site" in gp.loo(hold_out="sites").verdict
    verdict = gp.loo(hold_out="future").verdict
    assert "from its time on" in verdict
    assert "The 12 earliest rows" in verdict
    overconfident = held(Matern(1.5, lengthscale=9.0, variance=0.01), 1e-4).fit(*stations())
    assert "Call calibrate(hold_out=0.25)" in overconfident.loo(hold_out=0.25).verdict


def test_calibrating_on_sites_mends_the_coverage_at_new_sites(rng, tmp_path):
    X, _ = stations(120, 8)
    _, site = np.unique(X[:, 0], return_inverse=True)
    # Each site has an offset of its own, which the kernel knows nothing of.
    y = drawn(KERNEL, X, 0.01, rng) + 0.6 * rng.standard_normal(120)[site]
    is_known = site % 2 == 0
    gp = held(Matern(0.5, lengthscale=[2, 2, 30], variance=1.0), 0.05).fit(X[is_known], y[is_known])

    def coverage(model):
        return model.evaluate(X[~is_known], y[~is_known]).coverage

    assert coverage(gp.calibrate()) < 0.85
    assert "leave-one-out errors" in gp.summary()
    assert coverage(gp.calibrate(hold_out="sites")) > 0.9
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert "held out with its whole site" in loaded.summary()
    assert coverage(loaded) == coverage(gp)


def test_an_older_file_held_out_nothing_more():
    summary = load(ROOT / "tests" / "saved_models" / "v1-calibrated.sgp").summary()
    assert "calibrated on" in summary
    assert "held out with" not in summary


def test_a_held_out_site_takes_no_error_bars_from_itself(rng):
    """A fifth of the stations are wild, and their neighbours say nothing of that."""
    site = np.repeat(np.arange(50), 30)
    X = np.c_[rng.uniform(size=(50, 2))[site], 1e-3 * rng.uniform(size=len(site))]
    y = np.where(site % 5 == 0, 3.0, 0.1) * rng.standard_normal(len(site))
    gp = held(Matern(1.5, 1.0, 0.01), 1.0, "vecchia", error_bars="local").fit(X, y)
    is_wild = site % 5 == 0

    def coverage_of_the_wild(**more):
        return gp.loo(X, y, groups=is_wild, **more).groups[1].coverage

    assert coverage_of_the_wild() > 0.85
    assert coverage_of_the_wild(hold_out="sites") < 0.6
