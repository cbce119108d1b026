"""How much a point promises: log expected improvement (Ament and others, 2023), and its maxima.

    a(x) = log E[max(g(x) - g*, 0)] + 4 log p(x)
    p(x) = prod_j (1 - exp(-|x - f_j|^2 / r_j^2))

g is the surrogate, and g* its best mean at a tried point. With points pending, the improvement is
that of the best among them and x. p stands in for the chance of getting a value: f_j are the points
that gave none, and r_j is half the distance from f_j to the nearest that did.
"""

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, LogExpectedImprovement, qLogExpectedImprovement
from botorch.models.model import Model
from botorch.optim.batched_lbfgs_b import fmin_l_bfgs_b_batched
from botorch.sampling import SobolQMCNormalSampler
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp.bo._history import History, visits

_MONTE_CARLO_DRAWS = 128
_AVERSION = 4  # the weight of log p
_LEAST_DISTANCE = 1e-3
_LEAST_CHANCE = 1e-30  # keeps the logarithm finite
_MOST_ITERATIONS = 60


def log_improvement(
    model: Model, best_gain: float, pending: np.ndarray, rng: np.random.Generator
) -> AcquisitionFunction:
    """In closed form, or by Monte Carlo if there are `pending` points (m, width)."""
    incumbent = as_tensor(best_gain)
    if not len(pending):
        return LogExpectedImprovement(model, incumbent)
    sampler = SobolQMCNormalSampler(torch.Size([_MONTE_CARLO_DRAWS]), int(rng.integers(2**31)))
    return qLogExpectedImprovement(model, incumbent, sampler, X_pending=as_tensor(pending))


class _Repelled(AcquisitionFunction):
    """A log acquisition that falls away round each failed point, as far as the nearest success."""

    def __init__(
        self, inner: AcquisitionFunction, failed: np.ndarray, succeeded: np.ndarray
    ) -> None:
        super().__init__(inner.model)
        to_success, _ = KDTree(succeeded).query(failed)
        self._inner = inner
        self._failed = as_tensor(failed)
        self._radii = as_tensor(to_success.clip(_LEAST_DISTANCE) / 2)

    def forward(self, X: Tensor) -> Tensor:
        """Values (m,) at X (m, 1, width)."""
        squares = (X - self._failed).square().sum(-1) / self._radii**2
        return self._inner(X) + _AVERSION * torch.log(_LEAST_CHANCE - torch.expm1(-squares)).sum(-1)


class _Discounted(AcquisitionFunction):
    """A log acquisition over tried points, lowered by the share of their trials that was pruned."""

    def __init__(self, inner: AcquisitionFunction, history: History) -> None:
        super().__init__(inner.model)
        self._inner = inner
        self._history = history

    def forward(self, X: Tensor) -> Tensor:
        """Values (m,) at X (m, 1, width)."""
        points = X[:, 0].detach().numpy()
        completed = visits(points, self._history.points)
        pruned = visits(points, self._history.pruned)
        chance = (completed + 1) / (completed + pruned + 1)
        return self._inner(X) + _AVERSION * as_tensor(chance).log()


def avoiding_failures(
    acquisition: AcquisitionFunction, history: History, candidates: np.ndarray
) -> AcquisitionFunction:
    """Adds the term in p. Pruned points repel as failures do, while any candidate is untried."""
    repellent = history.valueless
    if len(history.pruned) and visits(candidates, history.taken).all():
        acquisition = _Discounted(acquisition, history)
        repellent = history.failed
    if len(repellent):
        return _Repelled(acquisition, repellent, history.points)
    return acquisition


@torch.no_grad()
def best_first(acquisition: AcquisitionFunction, points: np.ndarray) -> np.ndarray:
    """The points (m, width), sorted."""
    values = acquisition(as_tensor(points)[:, None]).nan_to_num(-torch.inf)
    return points[values.argsort(descending=True, stable=True).numpy()]


def local_maxima(acquisition: AcquisitionFunction, starts: np.ndarray) -> np.ndarray:
    """Where L-BFGS-B ends in the cube, from each of `starts` (m, width).

    BoTorch's `gen_candidates_scipy` runs the same search. But when one stalls, which is harmless
    here, it swaps the warning filters of the whole process in order to warn.
    """

    def losses_and_gradients(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        X = as_tensor(points).requires_grad_()
        losses = -acquisition(X[:, None])
        (gradients,) = torch.autograd.grad(losses.sum(), X)
        return losses.detach().numpy(), gradients.nan_to_num().numpy()

    cube = [(0.0, 1.0)] * starts.shape[1]
    found, _, _ = fmin_l_bfgs_b_batched(
        losses_and_gradients, starts, cube, maxiter=_MOST_ITERATIONS
    )
    return found.clip(0, 1)
