"""Several outputs at once."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from scipy.linalg import block_diag

from scalegp import GPRegressor, load
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.mixing import Block, Cells, MixingLearner
from scalegp.backends import FITC, Vecchia
from scalegp.bo import as_botorch
from scalegp.kernels import RBF, Matern
from tests import oracles
from tests.helpers import assert_agree, small, wave, wavy
from tests.tables.shops import shops

rng = np.random.default_rng(0)
X = rng.uniform(size=(160, 2))
POINTS = rng.uniform(size=(200, 2))
EAST = POINTS[POINTS[:, 0] > 0.6]


def truth(X):
    """The second output mirrors the first in other units, and the third is unrelated."""
    return np.c_[wave(X), 5000 - 300 * wave(X), np.sin(7 * X[:, 1] + 2 * X[:, 0])]


Y = pd.DataFrame(truth(X) + [0.05, 15, 0.05] * rng.standard_normal((160, 3)), columns=[*"abc"])
Y.loc[X[:, 0] > 0.6, "b"] = np.nan


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.fixture(scope="module")
def gp():
    return GPRegressor().fit(X, Y)


# VFE's posterior is SVGP's, and FITC has the next test.
@pytest.mark.parametrize("name", ["exact", "rff", "svgp", "vecchia"])
def test_an_output_fills_the_gap_of_one_that_mirrors_it(name):
    gp = GPRegressor(Matern(2.5), backend=small(name)).fit(X, Y[["a", "b"]])
    measured = Y.b.notna()
    alone = GPRegressor(Matern(2.5)).fit(X[measured], Y.b[measured])
    mean, std = gp.predict(EAST, True)
    errors = mean[:, 1] - truth(EAST)[:, 1]
    assert rmse(errors) < min(20, rmse(alone.predict(EAST) - truth(EAST)[:, 1]) / 3)
    assert 0.7 < np.hypot(rmse(errors), 15) / rmse(std[:, 1]) < 1.4
    assert gp.output_correlation_[0, 1] < -0.95


def test_fitcs_low_noise_does_not_mislead_the_joint_fit():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(200, 2))
    first = np.sin(4 * X[:, 0]) * np.cos(2 * X[:, 1])
    functions = np.c_[first, np.exp(-first)]
    both = functions + 0.03 * rng.standard_normal((200, 3))[:, :2]
    both[::3, 1] = np.nan
    gp = GPRegressor(Matern(2.5), backend=FITC(n_inducing=20)).fit(X, both)
    np.testing.assert_allclose(np.sqrt(gp.noise_), 0.03, rtol=0.25)
    exact = GPRegressor(Matern(2.5), backend="exact").fit(X, both)
    assert gp.log_evidence_ == pytest.approx(exact.log_evidence_, rel=0.2)


def test_an_unrelated_output_changes_nothing(gp):
    alone, pair = GPRegressor().fit(X, Y.c), GPRegressor().fit(X, Y[["a", "b"]])
    together = np.array(gp.predict(POINTS, True))
    assert_agree(together[..., 2], alone.predict(POINTS, True), 1e-8)
    assert_agree(together[..., :2], pair.predict(POINTS, True), 1e-6)
    assert (gp.output_correlation_[2] == [0, 0, 1]).all()


def test_each_has_its_own_noise(gp):
    np.testing.assert_allclose(np.sqrt(gp.noise_), [0.05, 15, 0.05], rtol=0.2)
    assert gp.output_names_ == ["a", "b", "c"]
    assert "b: " in gp.summary()


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_predict_neighbors=160)])
def test_predictions_are_those_of_the_dense_coregionalised_model(backend):
    both = (Y[["a", "b"]] - [0, 5000]) / [1, 100]
    gp = GPRegressor([Matern(1.5), RBF()], backend=backend, mean="zero").fit(X, both)
    (group,) = gp._model.groups
    prior, scales = group._prior, group.scales
    loadings = scales[:, None] * prior.loadings.numpy()

    def dense(A, B):
        pairs = zip(loadings.T, prior.kernels, strict=True)
        return sum(np.kron(np.outer(column, column), kernel(A, B)) for column, kernel in pairs)

    values = both.to_numpy().T.ravel()
    seen = ~np.isnan(values)
    train = dense(X, X) + np.kron(prior.noise.numpy() * np.outer(scales, scales), np.eye(len(X)))
    queries = POINTS[:6]
    mean, covariance, _ = oracles.condition(
        train[seen][:, seen], dense(queries, X)[:, seen], dense(queries, queries), values[seen]
    )
    found_mean, found = gp.predict(queries, return_cov=True, latent=True)
    np.testing.assert_allclose(found_mean.T.ravel(), mean, rtol=1e-4)
    units = np.repeat(scales, 6)
    own = block_diag(found[..., 0], found[..., 1]) / np.outer(units, units)
    is_own = block_diag(*np.ones((2, 6, 6)))
    assert_agree(own, is_own * covariance / np.outer(units, units), 1e-6)
    draws = gp.sample_y(queries, 20_000, latent=True).transpose(1, 0, 2).reshape(12, -1)
    stds = np.sqrt(covariance.diagonal())
    assert_agree(np.corrcoef(draws), covariance / np.outer(stds, stds), 0.04)


def test_copies_are_weights_and_no_evidence_against_noise():
    gp, rows = GPRegressor(Matern(2.5)), np.arange(60)
    once = gp.fit(X[rows], Y.loc[rows, ["a", "b"]])
    noise, errors = once.noise_, once.predict(POINTS) - truth(POINTS)[:, :2]
    thrice = gp.fit(X[rows.repeat(3)], Y.loc[rows.repeat(3), ["a", "b"]])
    assert thrice.output_correlation_[0, 1] < -0.9
    assert thrice.noise_ == pytest.approx(3 * noise, rel=0.1)
    assert rmse((thrice.predict(POINTS) - truth(POINTS)[:, :2])[:, 1]) < 1.1 * rmse(errors[:, 1])


def test_the_gradient_of_the_joint_evidence():
    Z = as_tensor(((Y - Y.mean()) / Y.std())[:30].to_numpy())
    models = [GPRegressor(Matern(1.5, 0.4, 1.0), noise=0.1, optimize=False) for _ in range(3)]
    covariances = [model.fit(X, Y.a)._model.posterior.prior.covariance for model in models]
    cells = Cells(as_tensor(X[:30]), Z, torch.zeros(30, 3).double(), torch.ones(30, 3, 1).double())
    block = Block(cells, shares=1 / as_tensor(1 + np.arange(30) % 3))
    learner = MixingLearner([block], covariances, np.full(3, 0.1), learns_noise=True)
    point = learner.vector.get() + 0.2 * np.random.default_rng(1).normal(size=learner.vector.size)

    def evidence(values):
        learner.vector.set(values)
        return learner.evidence()

    expected = oracles.central_differences(lambda values: evidence(values)[0], point)
    np.testing.assert_allclose(evidence(point)[1], expected, rtol=1e-4, atol=1e-5)


def test_shapes_and_spreads_agree(gp):
    points = np.r_[POINTS[:5], X[X[:, 0] > 0.6][:2]]
    mean, std = gp.predict(points, True)
    assert mean.shape == std.shape == (7, 3)
    _, covariance = gp.predict(points, return_cov=True)
    np.testing.assert_allclose(np.einsum("iit->it", covariance), std**2, rtol=1e-6)
    draws = gp.sample_y(points, 5000)
    assert draws.shape == (7, 3, 5000)
    np.testing.assert_allclose(draws.std(2), std, rtol=0.06)
    np.testing.assert_allclose(gp.predict_interval(points)[1], mean + 1.959964 * std, rtol=1e-6)
    assert_agree(gp.predict_distribution(points).cdf(mean), 0.5, 1e-12)


def test_each_output_has_its_own_report(gp, rng):
    new = pd.DataFrame(
        truth(POINTS) + [0.05, 15, 0.05] * rng.normal(size=(200, 3)), columns=[*"abc"]
    )
    new.loc[::2, "a"] = np.nan
    reports = gp.evaluate(POINTS, new[["c", "a", "b"]])
    assert list(reports) == ["a", "b", "c"]
    assert reports["b"].rmse == pytest.approx(rmse(gp.predict(POINTS)[:, 1] - new.b))
    assert all(0.85 < report.coverage <= 1 for report in reports.values())
    assert gp.score(POINTS, new[["c", "a", "b"]]) == pytest.approx(
        np.mean([one.r2 for one in reports.values()])
    )


def test_a_cheap_simulator_helps_a_costly_one():
    """Forrester, Sobester and Keane's (2007) pair."""

    def costly(x):
        return (6 * x - 2) ** 2 * np.sin(12 * x - 4)

    x, grid = np.linspace(0, 1, 11), np.linspace(0, 1, 100)
    both = np.c_[costly(x) / 2 + 10 * (x - 0.5) - 5, np.where(np.arange(11) % 2, np.nan, costly(x))]
    together = GPRegressor().fit(x[:, None], both).predict(grid[:, None])[:, 1]
    assert rmse(together - costly(grid)) < 0.5


def test_a_shared_nugget_is_used_at_the_rows_that_have_it(rng):
    nugget = rng.standard_normal(160)
    both = np.c_[wave(X) + nugget / 2, 2 * wave(X) + nugget + 0.1 * rng.standard_normal(160)]
    hidden = np.where(np.arange(160)[:, None] < [160, 100], both, np.nan)
    mean, std = GPRegressor().fit(X, hidden).predict(X[100:], True)
    assert rmse(mean[:, 1] - both[100:, 1]) < 0.15
    assert 0.07 < std[:, 1].mean() < 0.2


def curves(X):
    steps = np.linspace(0, 1, 60)
    return np.sin(3 * X[:, :1] + 4 * steps) + X[:, 1:] ** 2 * steps


CURVES = curves(X) + 0.1 * rng.standard_normal((160, 60))


@pytest.fixture(scope="module")
def many():
    return GPRegressor().fit(X, CURVES)


def test_many_complete_outputs_share_a_few_components(many, rng):
    mean, std = many.predict(POINTS, True)
    one = GPRegressor().fit(X, CURVES[:, 30]).predict(POINTS)
    assert rmse(mean - curves(POINTS)) < rmse(one - curves(POINTS)[:, 30])
    errors = mean - curves(POINTS) - 0.1 * rng.standard_normal(mean.shape)
    assert np.mean(np.abs(errors) < 1.96 * std) == pytest.approx(0.95, abs=0.015)
    np.testing.assert_allclose(many.sample_y(POINTS[:4], 3000).std(2), std[:4], rtol=0.08)


@pytest.mark.parametrize("model", ["gp", "many"])
def test_the_file_holds_it_all(model, request, tmp_path):
    gp = request.getfixturevalue(model)
    gp.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp")
    np.testing.assert_allclose(loaded.predict(X, True), gp.predict(X, True), rtol=1e-9)
    assert_agree(loaded.output_correlation_, gp.output_correlation_, 1e-12)
    assert loaded.summary() == gp.summary()


@pytest.mark.parametrize("backend", ["vecchia", "svgp", "rff"])
def test_they_take_a_table_and_transforms_of_their_own(backend, tmp_path, rng):
    table, sales = shops(240)
    both = pd.DataFrame({"sales": sales, "visits": np.exp(sales + 0.2 * rng.normal(size=240))})
    hidden = both.assign(visits=both.visits.where(both.index < 60))
    gp = GPRegressor(Matern(2.5), backend=small(backend), transform=[None, "log"]).fit(
        table, hidden
    )
    assert gp.transform_ == [None, "log"]
    distribution = gp.predict_distribution(table[60:])
    assert rmse(np.log(distribution.median()[:, 1] / both.visits[60:])) < 0.35
    assert distribution.interval()[0][:, 1].min() > 0
    gp.save(tmp_path / "model.sgp")
    np.testing.assert_allclose(
        load(tmp_path / "model.sgp").predict(table[60:]), distribution.mean()
    )


def test_botorch_gets_a_model_of_them_all(gp):
    model, points = as_botorch(gp), torch.tensor(POINTS[:6])
    mean, std = gp.predict(POINTS[:6], True, latent=True)
    posterior = model.posterior(points.reshape(2, 3, 2))
    np.testing.assert_allclose(posterior.mean.reshape(6, 3), mean, rtol=1e-8)
    np.testing.assert_allclose(posterior.variance.reshape(6, 3), std**2, rtol=1e-4)
    assert_agree(model.subset_output([1]).posterior(points).mean[:, 0], mean[:, 1], 1e-6)

    far = torch.tensor([[1.5, 1.5]]).double()
    told = model.condition_on_observations(far, model.posterior(far).mean)
    assert (told.posterior(far).variance < model.posterior(far).variance / 2).all()

    gain = qLogNoisyExpectedHypervolumeImprovement(model, [-2, 4000, -2], points, cache_root=False)
    candidates = torch.tensor(POINTS[6:10, None]).requires_grad_()
    gain(candidates).sum().backward()
    assert (candidates.grad.abs().sum(-1) > 0).all()


def test_a_checkpoint_resumes_to_the_same_model(tmp_path):
    settings = {"kernel": Matern(2.5), "checkpoint": tmp_path / "fit.ckpt"}
    first, second = (GPRegressor(**settings).fit(X, Y) for _ in range(2))
    np.testing.assert_allclose(second.predict(POINTS), first.predict(POINTS), rtol=1e-9)


@pytest.mark.parametrize(
    ("settings", "targets", "message"),
    [
        ({"likelihood": "poisson"}, Y, "Output 'a'.*needs counts"),
        ({"noise": [0.1, 0.1]}, Y, "noise has 2 entries, but y has 3"),
        ({}, Y.assign(b=np.nan), "'b' has 0 measured"),
        ({}, Y.fillna(np.inf), "y is infinite"),
        ({"transform": "log"}, Y, "Output 'a'"),
    ],
)
def test_what_does_not_work_is_refused(settings, targets, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**settings).fit(X, targets)


def test_one_column_stays_one_target():
    inputs, targets = wavy(30)
    with pytest.warns(UserWarning, match="column-vector"):
        assert GPRegressor().fit(inputs, targets[:, None]).predict(inputs).shape == (30,)
