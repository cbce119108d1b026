"""The search's own mathematics, against the regressor and BoTorch."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.multi_objective import ExpectedHypervolumeImprovement
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from botorch.utils.testing import MockModel, MockPosterior

from scalegp._runtime.devices import own_settings
from scalegp.bo import Categorical, Optimizer, Real
from scalegp.bo._acquisition import log_improvement
from scalegp.bo._space import Space
from scalegp.bo._surrogate import Surrogate
from tests.helpers import assert_agree, held, wave

SPACE = Space([Real(0, 1), Categorical(list("abc")), Real(0, 1)])
U, POINTS = SPACE.spread(32, 0), SPACE.spread(8, 1)
y = wave(U) + U[:, 1] / 2


def fitted(space, U, y):
    with own_settings():
        return Surrogate.fit(space, U, -y)


def test_the_surrogate_is_the_regressor_with_its_kernel():
    noisy = y + 0.1 * np.sin(999 * U[:, 0])
    surrogate = fitted(SPACE, U, noisy)
    kernel = surrogate.posterior.prior.covariance.describe()
    gp = held(kernel, surrogate.noise, mean="constant").fit(U, (noisy - noisy.mean()) / noisy.std())
    assert_agree(surrogate.moments(POINTS), gp.predict(POINTS, True, latent=True), 1e-7)


@pytest.mark.parametrize("n_rows", [32, 256, 2048])
def test_believing_is_conditioning_on_the_mean(n_rows, rng):
    U = SPACE.spread(n_rows, 0)
    surrogate = fitted(SPACE, U, np.sin(40 * U).sum(1) + 0.1 * rng.standard_normal(n_rows))
    mean, covariance = (part.numpy() for part in surrogate.posterior.joint(torch.tensor(POINTS)))
    explained = covariance[:, :3] @ np.linalg.solve(covariance[:3, :3], covariance[:3])
    new_mean, std = surrogate.believing(POINTS[:2]).believing(POINTS[2:3]).moments(POINTS)
    assert_agree(new_mean, mean, 1e-6)
    np.testing.assert_allclose(std**2, (covariance - explained).diagonal(), atol=2e-6)


@pytest.mark.parametrize("n_levels", [3, 450])
@pytest.mark.parametrize("n_rows", [32, 512])
def test_levels_are_correlated_by_their_descriptors(n_levels, n_rows, rng):
    sizes = rng.uniform(size=(n_levels, 1))
    space = Space([Categorical(range(n_levels), sizes)])
    U = space.spread(n_rows, 0)
    levels = U[:, 0].astype(int)
    surrogate = fitted(space, U, 3 * sizes[levels, 0] + 0.1 * rng.standard_normal(n_rows))
    covariance = surrogate.posterior.prior.covariance
    of_labels, variance, of_sizes, _ = (one().item() for one in covariance.parameters())
    squares = (sizes - sizes.T) ** 2
    sampled = squares[:: max(n_levels // 200, 1), :: max(n_levels // 200, 1)]
    squares /= sampled.sum() / (sampled.size - len(sampled))
    expected = variance * np.exp(-(squares > 0).astype(float) / of_labels - squares / of_sizes)
    assert_agree(covariance.matrix(U, U), expected[np.ix_(levels, levels)], 1e-9)
    assert of_labels > of_sizes


def test_a_search_ignores_the_callers_torch_modes():
    def asked():
        return Optimizer([(0, 1)] * 2, n_initial=4).tell(U[:, ::2], y).ask(2)

    with torch.inference_mode():
        inside = asked()
    assert (inside == asked()).all()


def test_log_improvement_is_botorchs_far_into_the_tail():
    z = torch.tensor([-1e5, -2000, -300, -30, -3, -1.001, -0.5, 0, 2, 60]).double()
    model = MockModel(MockPosterior(z[:, None, None], torch.ones(10, 1, 1).double()))
    expected = LogExpectedImprovement(model, 0.0)(torch.zeros(10, 1, 1))
    np.testing.assert_allclose(log_improvement(z.numpy()), expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore::botorch.exceptions.warnings.NumericsWarning")
@pytest.mark.parametrize("n_objectives", [2, 3])
def test_the_expected_hypervolume_is_botorchs(n_objectives, rng):
    names = list("pqr")[:n_objectives]
    X, points = rng.uniform(size=(2, 12, 2))
    Y = pd.DataFrame(np.sin(X @ rng.normal(0, 4, (2, n_objectives))), columns=names)
    ours = Optimizer([(0, 1)] * 2, objectives=dict.fromkeys(names, "max")).tell(X, Y)._model()
    reference = torch.tensor([ends[0] for ends, _, _ in ours._boxes])
    moments = torch.tensor(np.array([one.moments(points) for one in ours.objectives]))
    mean, std = moments.permute(1, 2, 0)[:, :, None]
    boxes = FastNondominatedPartitioning(reference, torch.tensor(ours.gains(X)))
    model = MockModel(MockPosterior(mean, std**2))
    expected = ExpectedHypervolumeImprovement(model, reference.tolist(), boxes)(
        torch.zeros(12, 1, 2)
    )
    assert_agree(np.exp(ours(points)), expected, 1e-6)
