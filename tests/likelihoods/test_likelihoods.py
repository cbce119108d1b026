"""Outliers, counts and classes."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import integrate, optimize, stats
from sklearn import metrics
from sklearn.datasets import load_iris, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from scalegp import GPClassifier, GPRegressor, load
from scalegp.backends import SVGP
from scalegp.kernels import RBF
from scalegp.likelihoods import Gaussian, Poisson, StudentT
from scalegp.likelihoods._additive import StudentTPredictive
from tests.helpers import assert_agree, small, wavy

NODES, WEIGHTS = (
    np.linspace(-9, 9, 40_001),
    stats.norm.pdf(np.linspace(-9, 9, 40_001)) * 18 / 40_000,
)


@pytest.mark.parametrize(
    ("variance", "degrees"), [(1e-6, 2.1), (0.5, 4.0), (40.0, 3.0), (0.2, 150.0)]
)
def test_student_t_predictions_equal_direct_integration(variance, degrees):
    y = np.array([1.2, -3.0, 60.0, 1e7])
    ours = StudentTPredictive(np.ones(4), np.full(4, variance), 0.25, degrees)
    given = stats.t(degrees, 1 + variance**0.5 * NODES[::10], 0.5)
    weights = 10 * WEIGHTS[::10]

    def cdf(value):
        return weights @ given.cdf(value)

    modest = slice(None) if degrees < 100 else slice(2)
    assert_agree(
        ours.log_density(y)[modest], [np.log(weights @ given.pdf(v)) for v in y[modest]], 2e-3
    )
    assert_agree(ours.pit(y), [cdf(v) for v in y], 1e-6)
    assert_agree([cdf(end[0]) for end in ours.interval(0.9)], [0.05, 0.95], 1e-5)
    below = integrate.quad(lambda t: cdf(t) ** 2, -np.inf, y[0], epsabs=1e-5)[0]
    above = integrate.quad(lambda t: (1 - cdf(t)) ** 2, y[0], np.inf, epsabs=1e-5)[0]
    assert ours.crps(y)[0] == pytest.approx(below + above, rel=1e-3)


@pytest.mark.parametrize(("mean", "variance"), [(-2, 0.5), (1, 1e-8), (1, 0.6), (6, 0.05)])
def test_poisson_predictions_equal_direct_summation(mean, variance):
    counts, rates = np.arange(2000), np.exp(mean + variance**0.5 * NODES[::40])
    mass = stats.poisson.pmf(counts[:, None], rates) @ (40 * WEIGHTS[::40])
    y = np.searchsorted(mass.cumsum(), [0.01, 0.5, 0.999]).astype(float)
    ours = Poisson()._predictive(np.full(3, float(mean)), np.full(3, variance), 0.0, 1.0)
    assert_agree(ours.log_density(y), np.log(mass[y.astype(int)]), 1e-5)
    assert_agree(
        np.array(ours.interval(0.9))[:, 0], np.searchsorted(mass.cumsum(), [0.05, 0.95]), 0
    )
    assert ours.std[0] ** 2 == pytest.approx(mass @ counts**2 - (mass @ counts) ** 2, rel=1e-4)
    expected = ((mass.cumsum() - (counts >= y[:, None])) ** 2).sum(1)
    np.testing.assert_allclose(ours.crps(y), expected, rtol=3e-3)


@pytest.mark.parametrize("likelihood", [Gaussian(), StudentT(), Poisson()], ids=repr)
def test_an_object_fits_as_its_name_does_and_the_fitted_one_reproduces_the_model(
    likelihood, tmp_path
):
    X, y = wavy(60)
    y = np.exp(y).round()
    by_name, gp = (
        GPRegressor(RBF(), likelihood=given, backend=SVGP(n_inducing=10)).fit(X, y)
        for given in (likelihood.name, likelihood)
    )
    assert_agree(gp.predict(X, True), by_name.predict(X, True), 0)
    assert type(gp.likelihood_) is type(likelihood)
    assert likelihood.get_params() == type(likelihood)().get_params()

    noise = None if isinstance(likelihood, Poisson) else gp.noise_
    settings = {"noise": noise, "backend": gp.backend_, "likelihood": gp.likelihood_}
    again = GPRegressor(gp.kernel_, optimize=False, **settings).fit(X, y)
    assert again.likelihood_.get_params() == gp.likelihood_.get_params()
    assert_agree(again.predict(X, True), gp.predict(X, True), 0.02)

    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    assert loaded.likelihood_.get_params() == gp.likelihood_.get_params()
    assert type(loaded.likelihood) is type(likelihood)


def test_degrees_of_freedom_are_a_start_unless_they_are_fixed():
    def fitted(likelihood):
        return GPRegressor(RBF(), likelihood=likelihood, backend=small("svgp")).fit(*wavy(200))

    assert fitted(StudentT(3, fixed="df")).df_ == 3
    gp = fitted(StudentT(3))
    assert gp.df_ == gp.likelihood_.df > 4
    assert not hasattr(gp.set_params(likelihood="gaussian").fit(*wavy(50)), "df_")


def test_poisson_posterior_is_the_best_gaussian():
    X, y, kernel = np.array([[0.0], [0.4], [1.0]]), np.array([0, 3, 9]), RBF(0.5, 1.5)
    K, triangle = kernel(X), np.tril_indices(3)

    def unpacked(point):
        root = np.zeros((3, 3))
        root[triangle] = point[3:]
        return point[:3], root @ root.T

    def negative_bound(point):
        m, S = unpacked(point)
        fit = stats.poisson.logpmf(y, np.exp(m)) + np.exp(m) - np.exp(m + np.diag(S) / 2)
        ratio = np.linalg.solve(K, S)
        return (
            ratio.trace() + m @ np.linalg.solve(K, m) - 3 - np.linalg.slogdet(ratio)[1]
        ) / 2 - fit.sum()

    best = optimize.minimize(negative_bound, np.r_[np.zeros(3), 0.5 * np.eye(3)[triangle]])
    gp = GPRegressor(kernel, likelihood="poisson", backend="svgp", mean="zero", optimize=False)
    assert gp.fit(X, y).log_evidence_ == pytest.approx(-best.fun, abs=1e-4)
    for ours, theirs in zip(
        gp.predict(X, return_cov=True, latent=True), unpacked(best.x), strict=True
    ):
        assert_agree(ours, theirs, 3e-3)


@pytest.mark.parametrize("size", [20, 1e6])
def test_outliers_do_not_pull_a_student_t_fit(size, rng, tmp_path):
    x = np.linspace(0, 10, 200)[:, None]
    y = np.sin(x[:, 0]) + 0.1 * rng.standard_normal(200)
    y[rng.choice(200, 10, replace=False)] += size
    gp = GPRegressor(likelihood="student_t").fit(x, y)
    assert np.sqrt(np.mean((gp.predict(x) - np.sin(x[:, 0])) ** 2)) < 0.1
    assert gp.backend_.name == "exact"
    assert 2 < gp.df_ < 3
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict_interval(x), gp.predict_interval(x), 1e-10)


def test_student_t_recovers_its_scale_and_degrees_from_minibatches(rng):
    X, truth = wavy(9000, noise=0)
    y = 100 * truth + 20 * rng.standard_t(5, 9000)
    gp = GPRegressor(RBF(), likelihood="student_t", backend=small("svgp")).fit(X[:6000], y[:6000])
    assert gp.df_ == pytest.approx(5, rel=0.25)
    assert gp.noise_ == pytest.approx(400, rel=0.15)
    report = gp.evaluate(X[6000:], y[6000:])
    assert_agree(report.observed, report.levels, 0.03)


@pytest.mark.parametrize("level", [0.2, 5, 20_000])
def test_counts_of_any_size(level, rng):
    X, truth = wavy(1500, noise=0)
    y = rng.poisson(level * np.exp(truth))
    gp = GPRegressor(RBF(), likelihood="poisson", backend=SVGP(n_inducing=40))
    gp.fit(X[:500], y[:500])
    mean, std = gp.predict(X[500:], True, latent=True)
    assert np.mean(np.abs(mean - truth[500:] - np.log(level)) < 3 * std) > 0.9
    report, interval = gp.evaluate(X[500:], y[500:]), np.array(gp.predict_interval(X[:200]))
    assert_agree(report.observed, report.levels, 0.07)
    assert (interval == interval.round()).all()
    assert interval.min() >= 0
    draws, (mean, covariance) = gp.sample_y(X[:3], 40_000), gp.predict(X[:3], return_cov=True)
    np.testing.assert_allclose(
        [draws.mean(1), draws.var(1)], [mean, np.diag(covariance)], rtol=0.08
    )
    lower, upper = gp.calibrate(X[500:], y[500:]).predict_interval(X[:50])
    assert (lower % 1 == 0).all()
    assert (lower <= upper).all()


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"likelihood": "poisson"}, [1, -2, 3], "whole numbers from 0, but y holds -2"),
        ({"likelihood": "poisson"}, [1, 2.5, 3], "holds 2.5"),
        ({"likelihood": "poisson", "noise": 1}, [1, 2, 3], "Leave out noise"),
        ({"likelihood": StudentT}, [1, 2, 3], r"Call it, as in StudentT\(\)"),
        ({"likelihood": StudentT(2)}, [1, 2, 3], "df must be a number above 2"),
        ({"likelihood": StudentT(4, fixed="nu")}, [1, 2, 3], 'only parameter is "df"'),
        ({"likelihood": StudentT(fixed="df")}, [1, 2, 3], "fixed, but not given"),
        ({"likelihood": "bernoulli"}, [1, 0, 1], "GPClassifier"),
    ],
)
def test_what_a_likelihood_cannot_do_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**settings).fit([[0], [1], [2]], y)


def test_all_zero_counts_stay_finite_and_can_be_extended():
    gp = GPRegressor(likelihood="poisson").fit(X := wavy(30)[0], np.zeros(30))
    assert (gp.predict(X) < 0.1).all()
    assert gp.loo().nll < 0.1
    assert gp.partial_fit(X[:10], np.full(10, 2)).predict(X).mean() == pytest.approx(0.5, abs=0.2)
    assert gp.set_params(backend="svgp").fit(X, np.zeros(30)).loo().nll < 0.1


def test_separable_classes_and_a_single_class():
    x = np.linspace(-1, 1, 100)[:, None]
    gp = GPClassifier().fit(x, np.where(x[:, 0] > 0, "yes", "no"))
    assert np.isfinite(gp.kernel_(x)).all()
    assert list(gp.predict([[-0.5], [0.5]])) == list(gp.classes_) == ["no", "yes"]
    assert_agree(gp.predict_proba([[-0.5], [0.5]]), np.eye(2), 0.03)
    with pytest.raises(ValueError, match="one class, 'yes', but at least two"):
        gp.fit(x, ["yes"] * 100)
    assert len(gp.classes_) == 2


@pytest.mark.parametrize(
    ("X", "y"), [make_moons(500, noise=0.25, random_state=0), load_iris(return_X_y=True)]
)
def test_classifier_is_accurate_and_its_report_equals_scikit_learns(X, y, tmp_path):
    GPClassifier(backend=small("svgp")).fit(X[::2], y[::2]).save(tmp_path / "model.sgp")
    gp, X, y = load(tmp_path / "model.sgp"), X[1::2], y[1::2]
    report, probabilities = gp.evaluate(X, y), gp.predict_proba(X)
    assert report.accuracy == gp.score(X, y) > 0.92
    assert report.log_loss == pytest.approx(metrics.log_loss(y, probabilities))
    assert report.log_loss < 0.2
    assert report.brier == pytest.approx(metrics.brier_score_loss(y, probabilities))
    assert "match the outcomes" in report.to_dict()["verdict"]
    assert (report.plot().axes[0].lines[-1].get_ydata() == report.observed).all()
    plt.close("all")


def test_large_counts_are_fitted_as_well_as_their_logs(rng):
    X = rng.random((1800, 2))
    log_rate = np.log(1e5) + np.sin(5 * X[:, 0]) * np.cos(4 * X[:, 1])
    counts = rng.poisson(np.exp(log_rate[500:]))
    of_counts = GPRegressor(RBF(), likelihood="poisson").fit(X[500:], counts)
    of_logs = GPRegressor(RBF(), backend="exact").fit(X[500:], np.log(counts))
    errors = [
        (gp.predict(X[:500], latent=True) - log_rate[:500]).std() for gp in (of_counts, of_logs)
    ]
    assert errors[0] < 1.1 * errors[1]


def test_many_classes_of_few_rows_are_as_sure_as_they_are_right(rng):
    centres, labels = 1.8 * rng.standard_normal((24, 8)), np.arange(24 * 40) % 24
    X = centres[labels] + rng.standard_normal((len(labels), 8))
    train, test = slice(24 * 8), slice(24 * 8, None)
    chances = GPClassifier().fit(X[train], labels[train]).predict_proba(X[test])
    linear = LogisticRegression(max_iter=1000).fit(X[train], labels[train]).predict_proba(X[test])
    assert chances.max(1).mean() == pytest.approx(
        np.mean(chances.argmax(1) == labels[test]), abs=0.05
    )
    assert log_loss(labels[test], chances) < log_loss(labels[test], linear)


def test_a_default_classifier_is_reproduced_and_says_when_rows_come_in_groups(rng):
    subjects = rng.standard_normal((40, 5))
    labels = (subjects[:, 0] + rng.standard_normal(40) > 0).repeat(6)
    X = subjects.repeat(6, 0) + rng.normal(0, 0.02, (240, 5))
    gp = GPClassifier().fit(X, labels)
    again = GPClassifier(gp.kernel_, backend=gp.backend_, optimize=False).fit(X, labels)
    assert_agree(again.predict_proba(subjects + 0.3), gp.predict_proba(subjects + 0.3), 1e-3)
    assert "group" in gp.loo().verdict
    assert gp.loo(hold_out=np.arange(40).repeat(6)).accuracy < gp.loo().accuracy - 0.1
