"""Every method works for outputs that stand alone, are co-kriged, or share principal components."""

import copy
import pickle
from functools import cache

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from scalegp import GPRegressor, load, next_points, series
from scalegp.backends import FITC, Vecchia
from scalegp.bo import as_botorch
from scalegp.kernels import RBF, Matern
from tests import oracles
from tests.helpers import assert_agree
from tests.saved_models.write import FOLDER

STEPS = np.linspace(0, 1, 20)
POINTS = np.random.default_rng(9).uniform(size=(5, 2))
GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 6)] * 2), -1).reshape(-1, 2)
BACKENDS = {
    "exact": "exact",
    "vecchia": Vecchia(n_predict_neighbors=150),
    "fitc": FITC(inducing=GRID),
}
KINDS = ["cokriging", "components"]


def truth(kind, X):
    if kind == "components":
        return np.sin(3 * X[:, :1] + 4 * STEPS) + X[:, 1:] ** 2 * STEPS
    first = np.sin(4 * X[:, 0]) * np.cos(2 * X[:, 1])
    return np.c_[first, 50 - 30 * first, np.sin(7 * X[:, 1] + 2 * X[:, 0])]


def data(kind, n_rows=90, seed=0, noise=1.0):
    """In "cokriging" the third output stands alone. A few values are missing."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 2))
    Y = truth(kind, X)
    errors = 0.1 * noise * rng.standard_normal(Y.shape)
    if kind == "cokriging":
        errors[:, 1] = 20 * (errors[:, 0] + errors[:, 1])
    is_missing = rng.random(Y.shape) < (0.2 if kind == "cokriging" else 0.03)
    return X, np.where(is_missing, np.nan, Y + errors)


@cache
def _fitted(kind, backend):
    gp = GPRegressor(Matern(2.5), backend=BACKENDS[backend]).fit(*data(kind))
    assert [group.kind for group in gp._model.groups] == [kind]
    assert list(gp._model.alone) == ([2] if kind == "cokriging" else [])
    return gp


def fitted(kind, backend="exact"):
    return copy.copy(_fitted(kind, backend))


def assert_same_reports(found, expected, tolerance):
    assert list(found) == list(expected)
    for name, report in expected.items():
        np.testing.assert_allclose(
            found[name].residuals, report.residuals, atol=tolerance * report.rmse
        )
        assert found[name].nll == pytest.approx(report.nll, abs=tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_leaving_out_the_rows_that_were_added_gives_the_model_before(kind, backend):
    gp, (X, Y) = fitted(kind, backend), data(kind, 12, seed=1)
    # Each output in turn leads the stack, which changes what inducing points miss.
    tolerance = 0.05 if backend == "fitc" and kind == "cokriging" else 1e-3
    one = gp.partial_fit(X[:1], Y[:1]).loo(X[:1], Y[:1])
    assert_same_reports(one, fitted(kind, backend).evaluate(X[:1], Y[:1]), tolerance)
    block = fitted(kind, backend).partial_fit(X, Y).loo(X, Y, hold_out=np.zeros(12))
    assert_same_reports(block, fitted(kind, backend).evaluate(X, Y), tolerance)


@pytest.mark.parametrize("hold_out", [None, 0.15, "future", "sites", "labels"])
def test_co_kriged_rows_leave_as_in_the_dense_model(hold_out):
    X, Y = data("cokriging", 70)
    X[::7] = X[1::7]
    Y = (Y[:, :2] - [0, 50]) / [1, 30]
    gp = GPRegressor([Matern(1.5), RBF()], mean="zero", time=1 if hold_out == "future" else None)
    gp.fit(X[:50], Y[:50]).partial_fit(X[50:], Y[50:])
    (group,) = gp._model.groups
    prior, scales = group._prior, group.scales
    pairs = zip(prior.loadings.numpy().T * scales, prior.kernels, strict=True)
    whole = sum(np.kron(np.outer(column, column), kernel(X, X)) for column, kernel in pairs)
    whole += np.kron(prior.noise.numpy() * np.outer(scales, scales), np.eye(70))
    labels, distances = np.arange(70) % 9, np.linalg.norm(X[:, None] - X, axis=2)
    excluded = {
        None: np.eye(70, dtype=bool),
        0.15: distances <= 0.15,
        "future": X[:, 1] >= X[:, 1:],
        "sites": distances == 0,
        "labels": labels == labels[:, None],
    }[hold_out]
    reports = gp.loo(hold_out=labels if hold_out == "labels" else hold_out)
    values = Y[:, group.outputs].T.ravel()
    for place, output in enumerate(group.outputs):
        report = reports[output]
        rows = np.flatnonzero(~np.isnan(report.residuals))
        assert len(rows) >= np.sum(~np.isnan(Y[:, output])) - 2
        errors, variances = [], []
        for row in rows:
            seen, own = ~np.isnan(values) & ~np.tile(excluded[row], 2), [70 * place + row]
            mean, covariance, _ = oracles.condition(
                whole[seen][:, seen], whole[own][:, seen], whole[own][:, own], values[seen]
            )
            errors.append(values[own[0]] - mean[0])
            variances.append(covariance[0, 0])
        assert_agree(report.residuals[rows], errors, 1e-5)
        nll = -stats.norm.logpdf(errors, scale=np.sqrt(variances)).mean()
        assert report.nll == pytest.approx(nll, abs=1e-5)


def test_outputs_that_stand_alone_are_the_plain_models(rng):
    X = rng.uniform(0, 10, (400, 1))
    uneven = np.sin(X[:, 0]) + rng.normal(0, 0.02 + 0.05 * X[:, 0])
    Y = np.c_[uneven, np.exp(0.1 * X[:, 0] + 0.5 * rng.normal(size=400))]
    Y[::9, 0] = np.nan
    labels = np.arange(400) % 20
    gp = GPRegressor(Matern(), transform=[None, "log"], error_bars="local").fit(X, Y)
    assert gp._model.models[0].local is not None
    reports = gp.loo(hold_out=labels)
    before, after = gp.predict(X[:9], True), gp.calibrate().predict_interval(X[:9])
    for output, transform in enumerate([None, "log"]):
        rows = ~np.isnan(Y[:, output])
        alone = GPRegressor(Matern(), transform=transform, error_bars="local")
        alone.fit(X[rows], Y[rows, output])
        assert reports[output].nll == pytest.approx(alone.loo(hold_out=labels[rows]).nll)
        assert_agree(np.array(before)[..., output], alone.predict(X[:9], True), 1e-9)
        assert_agree(np.array(after)[..., output], alone.calibrate().predict_interval(X[:9]), 1e-9)


@pytest.mark.parametrize("extra", ["exposure", "censored"])
def test_counts_and_censored_values_have_a_column_each(extra, rng):
    X = rng.uniform(0, 6, (60, 1))
    f = np.c_[np.sin(X), np.cos(X)]
    if extra == "exposure":
        given = rng.uniform(1, 5, f.shape)
        settings, Y = {"likelihood": "poisson"}, rng.poisson(given * np.exp(f)).astype(float)
    else:
        Y = f + 0.2 * rng.standard_normal(f.shape)
        settings, given = {}, 1.0 * (Y > [0.7, 9])
        Y = np.minimum(Y, [0.7, 9])
    Y[3, 0] = given[3, 0] = np.nan
    gp = GPRegressor(Matern(2.5), **settings).fit(X[:50], Y[:50], **{extra: given[:50]})
    gp.partial_fit(X[50:], Y[50:], **{extra: given[50:]})
    for output, report in gp.loo().items():
        alone = GPRegressor(Matern(2.5), **settings)
        for rows in np.split(np.arange(60), [50]):
            rows = rows[~np.isnan(Y[rows, output])]
            alone.partial_fit(X[rows], Y[rows, output], **{extra: given[rows, output]})
        assert_agree(np.array(gp.predict(X, True))[..., output], alone.predict(X, True), 1e-9)
        assert report.nll == pytest.approx(alone.loo().nll)
    assert gp.evaluate(X, Y, **{extra: given})[0].n_rows == 59


def test_extras_go_with_their_outputs_by_name(rng):
    X = rng.uniform(size=(30, 1))
    exposure = pd.DataFrame({"a": np.ones(30), "b": np.full(30, 100.0)})
    counts = pd.DataFrame(rng.poisson(5 * exposure), columns=["a", "b"])
    gp = GPRegressor(Matern(2.5), likelihood="poisson")
    gp.fit(X, counts, exposure=exposure[["b", "a"]])
    np.testing.assert_allclose(gp.predict(X).mean(0), 5, rtol=0.2)
    with pytest.raises(ValueError, match="exposure must be above 0, but is nan"):
        gp.fit(X, counts, exposure=exposure.mask(np.eye(30, 2, dtype=bool)))


@pytest.mark.parametrize("noise", [1.0, 0.0])
def test_missing_values_cost_components_little_accuracy(noise):
    X, Y = data("components", noise=noise)
    Y[5, 3:], Y[6] = np.nan, np.nan
    complete = truth("components", X) + noise * np.random.default_rng(3).normal(0, 0.1, Y.shape)
    complete = np.where(np.isnan(Y), complete, Y)
    models = [GPRegressor(Matern(2.5)).fit(X, targets) for targets in (Y, complete)]
    assert models[0]._model.groups[0].kind == "components"
    errors = [np.std(gp.predict(GRID) - truth("components", GRID)) for gp in models]
    assert errors[0] < 1.25 * errors[1]
    residuals = np.column_stack([report.residuals for report in models[0].loo().values()])
    assert (np.isnan(residuals) == np.isnan(Y)).all()
    assert np.nanstd(residuals) < 0.01 + 0.12 * noise


@pytest.mark.filterwarnings("ignore:Output 2")
@pytest.mark.parametrize("form", ["loo", "hold_out", "unseen"])
@pytest.mark.parametrize("kind", KINDS)
def test_calibration_mends_the_error_bars_of_every_caller(kind, form, tmp_path):
    """The rows that come after the fit are three times as noisy."""
    gp, (X, Y) = fitted(kind), data(kind, 300, seed=1, noise=3.0)
    if form != "unseen":
        gp.partial_fit(X, Y)
    unseen = data(kind, 400, seed=2, noise=3.0)
    assert max(report.coverage for report in gp.evaluate(*unseen).values()) < 0.7
    mean = gp.predict(POINTS)
    if form == "unseen":
        gp.calibrate(X, Y)
    else:
        gp.calibrate(hold_out=0.05 if form == "hold_out" else None)
    coverages = [report.coverage for report in gp.evaluate(*unseen).values()]
    assert np.mean(coverages) == pytest.approx(0.94, abs=0.025)

    assert_agree(gp.predict(POINTS), mean, 1e-12)
    _, std = gp.predict(POINTS, True)
    _, covariance = gp.predict(POINTS, return_cov=True)
    np.testing.assert_allclose(np.einsum("iit->it", covariance), std**2, rtol=1e-6)
    np.testing.assert_allclose(gp.sample_y(POINTS, 4000).std(2), std, rtol=0.07)
    _, latent_std = gp.predict(POINTS, True, latent=True)
    np.testing.assert_allclose(gp.sample_y(POINTS, 4000, latent=True).std(2), latent_std, rtol=0.07)
    posterior = as_botorch(gp).posterior(torch.tensor(POINTS))
    np.testing.assert_allclose(posterior.variance.detach().sqrt(), latent_std, rtol=1e-3)
    gp.save(tmp_path / "model.sgp")
    for again in load(tmp_path / "model.sgp"), pickle.loads(pickle.dumps(gp)):
        assert_agree(again.predict_interval(POINTS), gp.predict_interval(POINTS), 1e-7)
    with pytest.warns(UserWarning, match="cleared the calibration"):
        gp.partial_fit(*data(kind, 3, seed=4))
    assert "calibrated" not in gp.summary()


def test_calibrating_warns_of_training_rows_and_of_outputs_with_too_few():
    X, Y = data("cokriging", 40, seed=1)
    Y[10:, 1] = np.nan
    with pytest.warns(UserWarning, match=r"outputs \[1\] are not calibrated"):
        fitted("cokriging").calibrate(X, Y)
    with pytest.warns(UserWarning, match="seem to be training rows"):
        fitted("components").calibrate(*data("components"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_paths_follow_the_posterior(kind, backend):
    gp = fitted(kind, backend)
    paths = gp.sample_paths(600)
    draws, (mean, std) = paths(POINTS), gp.predict(POINTS, True, latent=True)
    assert (abs(draws.mean(2) - mean) < 0.2 * std).all()
    np.testing.assert_allclose(draws.std(2), std, rtol=0.25)
    joint = gp.sample_y(POINTS, 600, latent=True)
    assert_agree(np.corrcoef(draws[0]), np.corrcoef(joint[0]), 0.25)
    assert_agree(paths(torch.tensor(POINTS)).detach().numpy(), draws, 1e-7)


def saved_and_pickled(gp, path):
    """The bytes of each, and what they give back."""
    gp.save(path)
    pickled = pickle.dumps(gp)
    return [(path.read_bytes(), load(path)), (pickled, pickle.loads(pickled))]


@pytest.mark.parametrize("backend", ["exact", "fitc"])
@pytest.mark.parametrize("kind", ["alone", "components"])
def test_inducing_points_keep_the_rows_out_of_files(kind, backend, tmp_path):
    X, Y = data("components" if kind == "components" else "cokriging")
    if kind == "alone":
        Y = Y[:, 1:]
        gp = GPRegressor(Matern(2.5), backend=BACKENDS[backend]).fit(X, Y)
        assert not gp._model.groups
    else:
        gp = fitted(kind, backend)
    row = np.flatnonzero(~np.isnan(Y).any(axis=1))[3]
    internal = gp._model.models[0].scaling.encode(torch.tensor(X[row])).numpy()
    more = X[:4] + 0.01, Y[:4] + 0.1
    grown = copy.copy(gp).partial_fit(*more)
    for contents, again in saved_and_pickled(gp, tmp_path / "model.sgp"):
        holds_row = any(part.tobytes() in contents for part in (X[row], Y[row], internal))
        assert holds_row == (backend == "exact")
        assert_agree(again.predict(POINTS, True), gp.predict(POINTS, True), 1e-7)
        assert again.loo(X, Y)[1].rmse == pytest.approx(gp.loo()[1].rmse, rel=0.01)
        if backend == "fitc":
            with pytest.raises(ValueError, match="keeps no rows"):
                again.loo()
        for _, last in saved_and_pickled(again.partial_fit(*more), tmp_path / "grown.sgp"):
            assert_agree(last.predict(POINTS, True), grown.predict(POINTS, True), 1e-7)


def test_components_on_a_grid_take_more_rows(tmp_path):
    X, Y = data("components")
    gp = GPRegressor(Matern(2.5), backend="kiss").fit(X[:60], Y[:60]).partial_fit(X[60:], Y[60:])
    for _, again in saved_and_pickled(gp, tmp_path / "model.sgp"):
        assert np.std(again.predict(GRID) - truth("components", GRID)) < 0.04
        assert again.loo()[0].rmse == pytest.approx(0.1, rel=0.25)


def test_files_of_version_3_take_more_rows_and_leave_them_out():
    gp = load(FOLDER / "v3-components.sgp")
    X = pd.DataFrame(gp._model.groups[0].X, columns=gp.feature_names_in_)
    Y = gp.predict(X)
    with pytest.raises(ValueError, match="Pass all 25 training rows"):
        gp.loo()
    assert gp.loo(X, Y)[0].n_rows == 25
    assert_agree(gp.partial_fit(X[:2], Y[:2]).predict(X), Y, 0.01 * Y.std())


def test_the_prior_has_the_outputs_correlation():
    gp = fitted("cokriging")
    differences = np.diff(gp.sample_prior(POINTS[:2], 4000), axis=0)[0]
    assert_agree(np.corrcoef(differences), gp.output_correlation_, 0.06)


def test_a_dask_array_is_predicted_lazily():
    gp = fitted("cokriging")
    mean, std = gp.predict(da.from_array(GRID, chunks=(10, 2)), return_std=True)
    assert_agree((mean.compute(), std.compute()), gp.predict(GRID, True), 1e-10)


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("cokriging", lambda gp, X, Y: gp.partial_fit(X, Y, censored=1), "censored row is not"),
        ("components", lambda gp, X, Y: gp.partial_fit(X, Y, noise_var=0.1), "mixes them all"),
        ("cokriging", lambda gp, X, Y: gp.partial_fit(X, np.nan_to_num(Y, nan=-9999)), "-9999"),
        ("cokriging", lambda gp, X, Y: gp.loo(X, Y), "not one of the training rows"),
        ("components", lambda gp, X, Y: gp.loo(hold_out=[1, 2]), "2 labels for 90 rows"),
        ("cokriging", lambda gp, X, Y: gp.predict_terms(X), "may be rotated"),
        ("cokriging", lambda gp, X, Y: gp.log_evidence(noise=1.0), "how the outputs mix"),
        ("cokriging", lambda gp, X, Y: next_points(gp, X, 1), "next_points needs a model of one"),
        ("cokriging", lambda gp, X, Y: series.forecast(gp, 1), "forecast needs a model of one"),
        ("components", lambda gp, X, Y: gp.sample_paths()(torch.ones(4, 1)), "X has 1 columns"),
    ],
)
def test_a_refusal_gives_its_reason(kind, call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted(kind), *data(kind, 10, seed=1))
