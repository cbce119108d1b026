"""The adapter, through BoTorch's own acquisition functions and optimiser."""

from itertools import product

import gpytorch
import numpy as np
import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.objective import GenericMCObjective
from botorch.models import ModelList, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import ListSampler, SobolQMCNormalSampler

from scalegp import GPRegressor
from scalegp.bo import as_botorch, thompson
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, held, run_python, small, wavy
from tests.oracles import central_differences

pytestmark = pytest.mark.filterwarnings(
    "ignore::botorch.exceptions.BotorchWarning",
    "ignore:Optimization failed",
)
X, y = wavy(30)
KERNEL, TRIED = Matern(2.5, [0.3, 0.5], 1.4), torch.from_numpy(X)


def sampler(count=16):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


ACQUISITIONS = {
    "LogEI": (1, lambda model: acq.LogExpectedImprovement(model, 1.5)),
    "UCB": (1, lambda model: acq.UpperConfidenceBound(model, 2.0)),
    "qLogEI": (2, lambda model: acq.qLogExpectedImprovement(model, 1.5, sampler())),
    "qLogNEI": (
        2,
        lambda m: acq.qLogNoisyExpectedImprovement(
            m, TRIED, sampler(), prune_baseline=False, cache_root=False
        ),
    ),
    "qKG": (2, lambda model: acq.qKnowledgeGradient(model, 4, sampler(4))),
}


def single_task_gp():
    def number(value):
        return torch.tensor(value, dtype=torch.float64)

    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5, ard_num_dims=2))
    peer = SingleTaskGP(TRIED, number(y[:, None]), covar_module=kernel, outcome_transform=None)
    kernel.base_kernel.lengthscale, kernel.outputscale = number([0.3, 0.5]), number(1.4)
    peer.likelihood.noise, peer.mean_module.constant = number([0.02]), number(0.3)
    return peer.eval()


@pytest.mark.parametrize("label", ACQUISITIONS)
def test_values_and_gradients_equal_single_task_gps(label):
    (q, make), rng = ACQUISITIONS[label], np.random.default_rng(1)
    points = torch.from_numpy(rng.uniform(size=(5, q + 4 * (label == "qKG"), 2))).requires_grad_()
    results = []
    for model in (as_botorch(held(KERNEL, 0.02, mean=0.3).fit(X, y)), single_task_gp()):
        values, posterior = make(model)(points), model.posterior(points, observation_noise=True)
        parts = (
            values,
            *torch.autograd.grad(values.sum(), points),
            posterior.mean,
            posterior.variance,
        )
        results.append([*parts, posterior.distribution.covariance_matrix])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), rtol=1e-6, atol=1e-6)


def constrained(model, other):
    objective = GenericMCObjective(lambda Y, X=None: Y[..., 0])
    both, draws = ModelList(model, other), ListSampler(sampler(), sampler())
    return acq.qLogExpectedImprovement(
        both, 0.0, draws, objective, constraints=[lambda Y: 10 * (0.6 - Y[..., 1])]
    )


def hypervolume(model, other):
    both, draws = ModelList(model, other), ListSampler(sampler(8), sampler(8))
    return logei.qLogNoisyExpectedHypervolumeImprovement(
        both, [-2.0, 0.0], TRIED[:10], draws, cache_root=False
    )


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *product(["exact", "vecchia", "svgp"], [*ACQUISITIONS, "constraint", "qLogNEHVI"]),
        # These share SVGP's posterior, so its marginals and its joint are enough.
        *product(["rff", "fitc", "vfe"], ["LogEI", "qLogEI"]),
    ],
)
def test_every_backend_runs_through_optimize_acqf(name, label, monkeypatch):
    # BoTorch would spend a minute compiling an optional C++ form of qLogNEHVI.
    monkeypatch.setattr(logei, "_load_attempted", True, raising=False)
    torch.manual_seed(0)
    model, other = (as_botorch(held(KERNEL, 0.01, small(name)).fit(X, t)) for t in (y, X[:, 0]))
    if label in ACQUISITIONS:
        q, acquisition = ACQUISITIONS[label][0], ACQUISITIONS[label][1](model)
    else:
        q, acquisition = 1, (constrained if label == "constraint" else hypervolume)(model, other)
    cube = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()
    points, value = optimize_acqf(
        acquisition, cube, q, 2, 32, {"maxiter": 15}, retry_on_optimization_warning=False
    )
    assert points.shape == (q, 2)
    rivals = torch.rand(30, q + 4 * (label == "qKG"), 2).double()
    assert value > acquisition(rivals).quantile(0.8)


def test_conditioning_equals_partial_fit_in_the_users_units():
    gp = held(Matern(1.5, 300.0, 1e-12), 1e-14, mean="constant").fit(1000 * X[:20], 1e-6 * y[:20])
    model = as_botorch(gp).condition_on_observations(
        1000 * TRIED[20:], torch.from_numpy(1e-6 * y[20:, None])
    )
    mean, std = gp.partial_fit(1000 * X[20:], 1e-6 * y[20:]).predict(990 * X, True, latent=True)
    posterior = model.posterior(990 * TRIED)
    assert_agree([posterior.mean[:, 0], posterior.variance[:, 0].sqrt()], [mean, std], 1e-14)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_gradient_at_a_repeated_training_row(nu, rng):
    A = rng.uniform(-30, 30, (20, 3))
    rows = np.vstack([A, A, A + 1e-8])
    gp = GPRegressor(Matern(nu)).fit(rows, np.sin(rows[:, 0] / 10) + 0.05 * rng.standard_normal(60))
    points = torch.from_numpy(A[[0, 0]]).requires_grad_()
    posterior = as_botorch(gp).posterior(points)
    (gradient,) = torch.autograd.grad(posterior.mean[0, 0], points, retain_graph=True)
    assert torch.autograd.grad(posterior.rsample().sum(), points)[0].isfinite().all()
    if nu > 0.5:
        assert_agree(
            gradient[0], central_differences(lambda x: gp.predict([x])[0], A[0], 1e-3), 1e-4
        )


def test_thompson_sampling_picks_distinct_good_candidates(rng):
    gp, candidates = held(RBF(0.4, 1.0), 0.01).fit(*wavy(200)), rng.uniform(size=(5000, 2))
    lowest, highest = (thompson(gp, candidates, 50, maximize=flag) for flag in (False, True))
    truth = np.sin(5 * candidates[:, 0]) + np.cos(3 * candidates[:, 1])
    assert len(set(lowest)) == 50
    assert truth[lowest].max() < -1.7 < 1.7 < truth[highest].min()


def test_extras_load_only_when_used_and_say_how_to_install_them():
    code = """
import sys, numpy as np, scalegp
from scalegp import bo, features, sources, spatial
gp = scalegp.GPRegressor().fit(np.eye(2), [0, 1])
extras = {"botorch", "optuna", "dask", "xarray", "rasterio", "pyproj", "shapely"}
print(extras & set(sys.modules))
sys.modules.update(dict.fromkeys(extras))
bo.Optimizer([(0, 1)]).ask()
for use in (lambda: bo.as_botorch, lambda: bo.OptunaSampler, lambda: spatial.predict_grid(gp)):
    try:
        use()
    except ImportError as error:
        print(str(error).split(": ")[-1])
"""
    commands = [f'pip install "scalegp[{extra}]"' for extra in ("bo", "bo", "geo")]
    assert run_python(code).splitlines() == ["set()", *commands]


def test_a_fantasy_has_the_mean_known_noise_as_in_single_task_gp(name):
    known = np.linspace(0.2, 0.8, 30)
    gp = held(KERNEL, 0, name, mean=0.3).fit(X[:20], y[:20], noise_var=known[:20])
    gp.partial_fit(X[20:], y[20:], noise_var=known[20:])
    point = torch.tensor([[1.2, 0.5]]).double()
    before = float(as_botorch(gp).posterior(point).variance)
    after = as_botorch(gp).fantasize(point, sampler(1)).posterior(point).variance
    assert float(after) == pytest.approx(1 / (1 / before + 1 / 0.5))


@pytest.mark.parametrize(
    "settings",
    [
        {"transform": "log"},
        {"transform": "sqrt"},
        {"likelihood": "poisson"},
        {"likelihood": "gamma"},
        {"likelihood": "student_t"},
        {"error_bars": "local"},
        {"error_bars": "local", "transform": "log"},
    ],
    ids=str,
)
def test_it_has_the_mean_and_std_of_predict(settings):
    A, values = wavy(120)
    gp = GPRegressor(Matern(2.5), **settings).fit(A, np.exp(values + 3).round())
    posterior = as_botorch(gp).posterior(TRIED + 0.02, observation_noise=True)
    mean, std = gp.predict(X + 0.02, return_std=True)
    np.testing.assert_allclose(posterior.mean[:, 0], mean, rtol=1e-5)
    np.testing.assert_allclose(posterior.variance[:, 0].sqrt(), std, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-9, 1e6])
def test_under_a_logarithm_it_has_the_moments_of_a_lognormal(unit):
    gp = held(KERNEL, 0.05, mean="constant", transform="log").fit(X[:12], unit * np.exp(y[:12]))

    def moments(points):
        m, K = gp.predict(points.reshape(3, 2), return_cov=True, latent=True)
        mean = np.exp(m + (K.diagonal() + 0.05) / 2) / unit
        return mean, np.outer(mean, mean) * np.expm1(K)

    points = TRIED[20:23].clone().requires_grad_()
    found = as_botorch(gp).posterior(points).distribution
    mean, covariance = found.mean / unit, found.covariance_matrix / unit**2
    for ours, expected in zip((mean, covariance), moments(X[20:23]), strict=True):
        np.testing.assert_allclose(ours.detach(), expected, rtol=1e-6)
    (gradient,) = torch.autograd.grad(mean.sum() + covariance.sum(), points)
    expected = central_differences(lambda x: sum(map(np.sum, moments(x))), X[20:23].ravel())
    np.testing.assert_allclose(gradient.ravel(), expected, rtol=1e-4)


def test_several_outputs_are_each_in_their_own_units():
    Y = np.c_[1e-3 * np.exp(y), y + X[:, 0]]
    gp = GPRegressor(Matern(), transform=["log", None]).fit(X, Y)
    posterior = as_botorch(gp).posterior(TRIED[:5] + 0.1, observation_noise=True)
    mean, std = gp.predict(X[:5] + 0.1, return_std=True)
    np.testing.assert_allclose([posterior.mean, posterior.variance.sqrt()], [mean, std], rtol=1e-4)
