"""Zeros say only that a rate is low. Means and stds must stay of the data's size all the same."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

from scalegp import GPClassifier, GPRegressor
from scalegp._table.rows import ArrayRows
from scalegp._table.trend import Trend
from scalegp.backends._problem import VariancePrior
from scalegp.kernels import RBF, Linear, Matern
from scalegp.kernels._covariance import Context
from scalegp.kernels._kernel import bind
from tests.helpers import held, wavy
from tests.likelihoods import sparse_surveys
from tests.oracles import central_differences

# Each pattern meets each likelihood, and the backends and the trends take turns.
CASES = [
    (
        pattern,
        likelihood,
        sparse_surveys.BACKENDS[seed % 7],
        list(sparse_surveys.TRENDS)[seed % 3],
        seed,
    )
    for seed, (pattern, likelihood) in enumerate(
        product(sparse_surveys.RATES, sparse_surveys.LIKELIHOODS)
    )
]
# On so few rows SVGP takes its own solver only for Poisson counts, which meet every pattern.
CASES += [(*one[:2], "svgp", *one[3:]) for one in CASES if one[1] == "poisson" and one[2] != "svgp"]


@pytest.mark.filterwarnings("ignore:The fit is flat")
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_means_and_stds_are_of_the_datas_size(case):
    mean, std = sparse_surveys.largest_ratios(*case, n_rows=80)
    assert mean < 5
    assert std < 50


def test_a_plane_through_three_catches_stays_sane_in_its_corner():
    """The rows are few, and so clumped that they say little of the slopes."""
    mean, _ = sparse_surveys.largest_ratios(
        "one patch", "negative_binomial", "exact", "plane", 104, 40
    )
    assert mean < 20


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial", "tweedie"])
@pytest.mark.parametrize("empty", ["a", "d"])
def test_a_level_without_events_is_the_lowest_whichever_it_is(likelihood, empty, rng):
    X = pd.DataFrame({"depth": rng.uniform(size=120), "reef": np.repeat(list("abcd"), 30)})
    y = rng.poisson(6 * np.exp(X.depth) * (X.reef != empty))
    gp = GPRegressor(Matern(1.5), likelihood=likelihood, mean=["reef"]).fit(X, y)
    table = X.assign(y=y, mean=gp.predict(X)).groupby("reef").mean()
    assert table["mean"][empty] < 0.15
    np.testing.assert_allclose(table["mean"].drop(empty), table.y.drop(empty), rtol=0.1)
    assert gp.loo().rmse < y.std()


def test_the_trends_prior_treats_all_levels_alike():
    levels = np.repeat(range(4), [1, 5, 20, 200])
    dummies = np.eye(4)[levels, 1:]
    rows = ArrayRows(dummies, np.zeros(len(levels)))
    trend = Trend.of("linear", rows, (0, 1, 2)).with_prior(7.0, rows)
    columns = trend(torch.from_numpy(np.eye(4)[:, 1:])).numpy()
    np.testing.assert_allclose(columns @ columns.T, 7 * np.eye(4), atol=1e-9)


def test_the_prior_on_the_variance_has_its_gradient():
    X, y = wavy(20)
    kernel = Matern(1.5, 0.3, 2.0) * Linear(0.5) + RBF(0.5, 1.0)
    model = held(kernel, 0.1).fit(X, y)._model
    covariance = bind(
        kernel, Context(model.scaling, (torch.from_numpy(X), torch.from_numpy(y)), True)
    )
    on_variance = VariancePrior(0.7, torch.from_numpy(X))
    prior = replace(model.posterior.prior, covariance=covariance, on_variance=on_variance)
    vector = prior.vector(20)
    start = vector.get()
    _, gradient = prior.log_hyperprior(vector)

    def log_density(point):
        vector.set(point)
        return prior.log_hyperprior(vector)[0]

    np.testing.assert_allclose(gradient, central_differences(log_density, start), atol=1e-6)


def test_rates_that_span_many_decades_are_still_followed(rng):
    X = rng.uniform(size=(150, 2))
    f = 10 + 8 * np.sin(4 * X[:, 0]) * np.cos(2 * X[:, 1])
    gp = GPRegressor(likelihood="poisson").fit(X[:100], rng.poisson(np.exp(f[:100])))
    assert np.std(gp.predict(X[100:], latent=True) - f[100:]) < 0.05


def test_amounts_in_any_unit_give_the_same_fit_and_no_warning(rng):
    X, f = wavy(80, noise=0)
    y = np.exp(f) * rng.gamma(10, 0.1, 80)
    gp = GPRegressor(likelihood="gamma")
    plain, *others = (gp.fit(X, unit * y).predict(X) / unit for unit in (1, 1e-4, 1e4))
    np.testing.assert_allclose(others, [plain, plain], rtol=0.02)


@pytest.mark.filterwarnings("ignore:The fit is flat")
def test_huge_errors_are_not_called_well_calibrated(rng):
    gp = held(RBF(0.01, 100.0), 1e-6).fit(X := rng.uniform(size=(40, 2)), rng.normal(0, 10, 40))
    # Each of these rows is scored against an error bar that is right for it.
    mean, std = gp.predict(X + 0.005, return_std=True)
    report = gp.evaluate(X + 0.005, mean + std * norm.ppf((np.arange(40) + 0.5) / 40))
    assert "well calibrated" in report.verdict
    assert report.y_std == pytest.approx(report.rmse / (1 - report.r2) ** 0.5)
    verdict = replace(report, y_std=report.rmse / 5).verdict
    assert "far larger than y's own spread" in verdict
    assert "well calibrated" not in verdict


def test_labels_that_do_not_repeat_are_refused(rng):
    with pytest.raises(ValueError, match="200 distinct labels in 250 rows"):
        GPClassifier().fit(rng.uniform(size=(250, 2)), np.arange(250) % 200)
