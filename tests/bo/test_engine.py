"""The search's own mathematics, against the regressor and BoTorch."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.multi_objective import ExpectedHypervolumeImprovement
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from botorch.utils.testing import MockModel, MockPosterior

from scalegp import kernels
from scalegp.bo import Categorical, Optimizer, Real, _surrogate
from scalegp.bo._acquisition import log_improvement
from scalegp.bo._space import Space
from tests import oracles
from tests.helpers import assert_agree, held, wave

SPACE = Space([Real(0, 1), Categorical(list("abc")), Real(0, 1)])
U, POINTS = SPACE.spread(32, 0), SPACE.spread(8, 1)
y = wave(U) + U[:, 1] / 2


def test_the_surrogate_is_the_regressor_with_its_kernel():
    surrogate = _surrogate.fit_surrogate(SPACE, U, y + 0.1 * np.sin(999 * U[:, 0]))
    own = surrogate.kernel
    kernel = kernels.Matern(2.5, own.lengthscales, own.variance, columns=[0, 2])
    kernel *= kernels.Categorical(1 / own.rates[0], 1.0, columns=[1])
    gp = held(kernel, own.noise, mean=surrogate.level).fit(U, y + 0.1 * np.sin(999 * U[:, 0]))
    assert_agree(surrogate.moments(POINTS), gp.predict(POINTS, True, latent=True), 1e-7)
    _, covariance = gp.predict(POINTS, return_cov=True, latent=True)
    left = covariance.diagonal() - covariance[0] ** 2 / covariance[0, 0]
    assert_agree(surrogate.believing(POINTS[:1]).moments(POINTS)[1] ** 2, left, 1e-6)


def test_the_gradient_of_its_evidence(rng):
    space = Space([Real(0, 1), Categorical(list("abc"), [[1.0], [2.0], [7.0]]), Real(0, 1)])
    distances = _surrogate._level_distances(space, U, U)

    def evidence(logarithms):
        return _surrogate.evidence(_surrogate.Kernel.of(space, logarithms), U, y, distances)

    point = rng.normal(-1, 0.5, 6)
    expected = oracles.central_differences(lambda values: evidence(values)[0], point)
    assert_agree(evidence(point)[1], expected, 1e-5)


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
    moments = torch.tensor(np.array([one.surrogate.moments(points) for one in ours.objectives]))
    mean, std = moments.permute(1, 2, 0)[:, :, None]
    boxes = FastNondominatedPartitioning(reference, torch.tensor(ours.gains(X)))
    model = MockModel(MockPosterior(mean, std**2))
    expected = ExpectedHypervolumeImprovement(model, reference.tolist(), boxes)(
        torch.zeros(12, 1, 2)
    )
    assert_agree(np.exp(ours(points)), expected, 1e-6)
