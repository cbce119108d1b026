"""`transform=`, and the advice to try one."""

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.surveys import matern
from scalegp import GPRegressor, diagnose, load
from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, small, wavy

X, g = wavy(200)
KERNEL = Matern(2.5, 0.4, 1.0)


def test_a_log_fit_is_the_lognormal_of_the_fit_to_logs(name, tmp_path):
    y = np.exp(g)
    plain = held(KERNEL, 0.02, small(name), "constant").fit(X, g)
    gp = held(KERNEL, 0.02, plain.backend_, "constant", transform="log").fit(X, y)
    gp.save(tmp_path / "model.sgp")
    gp = load(tmp_path / "model.sgp")
    mean, std = plain.predict(X, True)
    distribution = stats.lognorm(std, scale=np.exp(mean))
    assert_agree(gp.predict(X, True), [distribution.mean(), distribution.std()], 1e-6)
    assert_agree(gp.predict(X), distribution.mean(), 1e-6)
    assert_agree(gp.predict_interval(X, 0.9), distribution.interval(0.9), 1e-6)
    assert_agree(gp.predict(X, True, latent=True), plain.predict(X, True, latent=True), 1e-7)
    assert_agree(np.log(gp.sample_y(X[:5], 3)), plain.sample_y(X[:5], 3), 1e-5)
    assert gp.log_evidence_ == pytest.approx(plain.log_evidence_ - g.sum())
    assert gp.loo(X, y).nll == pytest.approx(plain.loo(X, g).nll + g.mean())
    assert_agree(
        np.log(gp.calibrate(X[:99] + 0.01, y[:99]).predict_interval(X)),
        plain.calibrate(X[:99] + 0.01, g[:99]).predict_interval(X),
        1e-6,
    )


def test_rows_that_are_added_later_are_transformed_too():
    y = special.expit(g)
    whole = held(KERNEL, 0.02, transform="logit").fit(X, y)
    parts = held(KERNEL, 0.02, transform="logit").fit(X[:90], y[:90]).partial_fit(X[90:], y[90:])
    assert_agree(parts.predict(X, True), whole.predict(X, True), 1e-8)
    assert parts.log_evidence_ == pytest.approx(whole.log_evidence_)
    assert diagnose(whole, X, y).ok


@pytest.mark.parametrize(
    ("y", "expected"),
    [(np.exp(g), "log"), ((g + 2.5) ** 2, "sqrt"), (special.expit(2 * g), "logit"), (g + 9, None)],
    ids=["log", "sqrt", "logit", "none"],
)
def test_auto_finds_the_scale_on_which_the_noise_is_even(y, expected):
    assert GPRegressor(transform="auto").fit(X, y).transform_ == expected


def test_rain_is_never_negative_and_is_covered_where_it_is_wettest(rng):
    X = rng.uniform(0, 10, (1000, 2))
    f = rng.multivariate_normal(np.zeros(1000), matern(1.5, 2.0)(X, X), method="cholesky")
    y = 10 * np.maximum(f + 0.1 * rng.standard_normal(1000), 0) ** 2
    gp = GPRegressor(transform="auto").fit(X[:400], y[:400])
    distribution = gp.predict_distribution(X[400:])
    lower, upper = distribution.interval(0.95)
    assert min(lower.min(), distribution.mean().min(), gp.sample_y(X[400:450], 20).min()) >= 0
    is_wettest = f[400:] > np.quantile(f[400:], 0.8)
    assert np.mean(((lower <= y[400:]) & (y[400:] <= upper))[is_wettest]) > 0.88
    assert distribution.cdf(0).mean() == pytest.approx(np.mean(y[400:] == 0), abs=0.04)
    assert "well calibrated" in gp.loo().verdict

    again = held(gp.kernel_, gp.noise_, gp.backend_, "constant", transform=gp.transform_)
    assert_agree(again.fit(X[:400], y[:400]).predict(X[400:]), distribution.mean(), 1e-6)


@pytest.mark.parametrize(
    ("y", "advice"),
    [
        (np.exp(1.5 * g), 'Try transform="log"'),
        (g.clip(0), 'Try transform="auto"'),
        (special.expit(3 * g), 'Try transform="logit"'),
        (np.exp(1.5 * g).round(), 'Try likelihood="negative_binomial"'),
    ],
    ids=["skewed", "zeros", "shares", "counts"],
)
def test_the_summary_and_the_verdict_say_what_to_try(y, advice):
    gp = GPRegressor(Matern()).fit(X, y)
    assert advice in " ".join(gp.summary().split())
    assert advice in gp.loo().verdict
    assert advice in gp.evaluate(X, y).verdict


def test_a_symmetric_target_draws_no_advice():
    assert "Advice" not in GPRegressor(Matern()).fit(X, g + 10).summary()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transform": "log"}, 'holds 0. Use transform="sqrt"'),
        ({"transform": "logit"}, "between 0 and 1"),
        ({"transform": "cube"}, "must be None, one of"),
        ({"transform": "log", "likelihood": "student_t"}, 'needs likelihood="gaussian"'),
        ({"transform": "sqrt", "error_bars": "local"}, "Leave error_bars out"),
    ],
)
def test_what_cannot_be_transformed_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**settings).fit([[0], [1], [2]], [0, 1, 3])
