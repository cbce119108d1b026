"""Where to evaluate next, in the unit cube. It depends on the history and the seed alone."""

from typing import Any, NamedTuple

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, LogExpectedImprovement, qLogExpectedImprovement
from botorch.optim.batched_lbfgs_b import fmin_l_bfgs_b_batched
from botorch.sampling import SobolQMCNormalSampler
from scipy.spatial import KDTree
from scipy.stats import qmc
from torch import Tensor

from scalegp._estimator.base import own_settings
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp.backends import SVGP
from scalegp.bo._adapter import as_botorch
from scalegp.bo._space import Space
from scalegp.bo._thompson import thompson
from scalegp.kernels import Matern

# Hyperparameters come from all rows, then from a sample; beyond the second, inducing points run.
_LEARNED_ROWS, _EXACT_ROWS, _INDUCING = 600, 3000, 384
_RAW_POINTS, _RESTARTS, _MONTE_CARLO = 512, 6, 128
# The cost of joint improvement grows fast with the points in flight; Thompson sampling's does not.
_THOMPSON_FROM, _THOMPSON_POINTS = 16, 2**14
_SAME_POINT = 1e-7


class History(NamedTuple):
    """Points (n, width) with their values, and points that gave none or are still running.

    A `pruned` point gave no value this time, which is no proof that it never will.
    """

    points: np.ndarray
    values: np.ndarray
    failed: np.ndarray
    pruned: np.ndarray
    pending: np.ndarray

    @property
    def taken(self) -> np.ndarray:
        """Every point, once for each time that it was proposed or told."""
        return np.r_[self.points, self.failed, self.pruned, self.pending]

    @property
    def valueless(self) -> np.ndarray:
        return np.r_[self.failed, self.pruned]


def visits(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How many times (m,) each of `points` (m, width) stands `among` those (n, width)."""
    return KDTree(among).query_ball_point(points, _SAME_POINT, return_length=True)


def fit_surrogate(points: np.ndarray, values: np.ndarray, seed: int) -> GPRegressor:
    """A model of minus the standardised values, as BoTorch maximises."""
    count, rng = len(values), np.random.default_rng(seed)
    gains = (values.mean() - values) / (values.std() or 1)
    gp = GPRegressor(Matern(2.5), backend="exact", random_state=seed, verbose=False)

    def best_and_random(size: int) -> np.ndarray:
        order = np.argsort(values)
        return np.r_[order[: size // 4], rng.choice(order[size // 4 :], size - size // 4, False)]

    if count > _EXACT_ROWS:
        gp.backend = SVGP(inducing=np.unique(points[best_and_random(_INDUCING)], axis=0))
    elif count > _LEARNED_ROWS:
        some = best_and_random(_LEARNED_ROWS)
        gp._fit_quietly(points[some], gains[some])
        gp = GPRegressor(
            gp.kernel_, noise=gp.noise_, backend="exact", optimize=False, verbose=False
        )
    gp._fit_quietly(points, gains)
    return gp


def best_tried(gp: GPRegressor, history: History, count: int) -> tuple[np.ndarray, float]:
    """The positions of the points with the best posterior means, and the best mean."""
    means = gp.predict(history.points)
    return np.argsort(-means, kind="stable")[:count], float(means.max())


class _Repelled(AcquisitionFunction):
    """A log acquisition that falls away round each failed point, as far as the nearest success."""

    def __init__(self, inner: AcquisitionFunction, failed: np.ndarray, history: History) -> None:
        super().__init__(inner.model)
        self._inner, self._failed = inner, as_tensor(failed)
        self._reach = as_tensor(KDTree(history.points).query(failed)[0].clip(1e-3) / 2)

    def forward(self, X: Tensor) -> Tensor:
        squares = (X - self._failed).square().sum(-1) / self._reach**2
        return self._inner(X) + 4 * torch.log(1e-30 - torch.expm1(-squares)).sum(-1)


class _Discounted(AcquisitionFunction):
    """A log acquisition over tried points, lowered by the share of their trials that was pruned."""

    def __init__(self, inner: AcquisitionFunction, history: History) -> None:
        super().__init__(inner.model)
        self._inner = inner
        self._history = history

    def forward(self, X: Tensor) -> Tensor:
        points = X[:, 0].detach().numpy()
        completed = visits(points, self._history.points)
        pruned = visits(points, self._history.pruned)
        chance = (completed + 1) / (completed + pruned + 1)
        return self._inner(X) + 4 * as_tensor(chance).log()


def _wary(
    acquisition: AcquisitionFunction, history: History, candidates: np.ndarray
) -> AcquisitionFunction:
    """Pruned points repel as failures do, until there is nothing new left to try."""
    repellent = history.valueless
    if len(history.pruned) and visits(candidates, history.taken).all():
        acquisition = _Discounted(acquisition, history)
        repellent = history.failed
    if len(repellent):
        return _Repelled(acquisition, repellent, history)
    return acquisition


def _sobol(width: int, count: int, seed: Any) -> np.ndarray:
    return qmc.Sobol(width, seed=seed).random_base2((count - 1).bit_length())


def _unused(candidates: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """The candidates, in order, without repeats and without those that are taken."""
    candidates = candidates[np.sort(np.unique(candidates, axis=0, return_index=True)[1])]
    if not len(taken):
        return candidates
    return candidates[
        np.isinf(KDTree(taken).query(candidates, distance_upper_bound=_SAME_POINT)[0])
    ]


def _allowed(candidates: np.ndarray, history: History, count: int) -> np.ndarray:
    """At least `count` candidates. Points repeat only when whole-number ranges have run out.

    Those that were pruned on their only try come back first, and those that failed come last.
    """
    pruned_again = history.pruned[visits(history.pruned, history.pruned) > 1]
    unavailable = np.r_[history.pending, history.failed]
    had_a_fair_try = np.r_[unavailable, history.points, pruned_again]
    for taken in (history.taken, had_a_fair_try, unavailable, history.failed):
        if len(left := _unused(candidates, taken)) >= count:
            return left
    if not len(left):
        left = _unused(candidates, history.failed[:0])
    count = max(count, len(left))
    return np.resize(left, (count, left.shape[1]))


def _candidates(
    space: Space, centres: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Points spread over the cube, and as many round the best ones, at several distances."""
    near = centres[rng.integers(len(centres), size=count)]
    moved = rng.random(near.shape) < max(20 / space.width, 0.1)
    near += moved * rng.standard_normal(near.shape) * 10 ** rng.uniform(-2.5, -0.5, (count, 1))
    return space.snap(np.r_[_sobol(space.width, count, rng), near.clip(0, 1)])


def _local_maxima(acquisition: AcquisitionFunction, starts: np.ndarray) -> np.ndarray:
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
    found, _, _ = fmin_l_bfgs_b_batched(losses_and_gradients, starts, cube, maxiter=60)
    return found.clip(0, 1)


def _most_promising(
    acquisition: AcquisitionFunction, space: Space, candidates: np.ndarray, history: History
) -> np.ndarray:
    @torch.no_grad()
    def ranked(points: np.ndarray) -> np.ndarray:
        return points[
            acquisition(as_tensor(points)[:, None])
            .nan_to_num(-torch.inf)
            .argsort(descending=True, stable=True)
            .numpy()
        ]

    candidates = ranked(candidates)
    if space.continuous.any():
        found = _local_maxima(acquisition, candidates[:_RESTARTS])
        # Rounding moves a point, so the best one before the search is kept as a rival.
        best = ranked(np.r_[space.snap(found), candidates[:_RESTARTS]])
        candidates = np.r_[best, candidates]
    return _allowed(candidates, history, 1)[:1]


def propose(space: Space, history: History, count: int, n_initial: int, seed: int) -> np.ndarray:
    """`count` new points (count, width): Sobol ones at first, then those that promise most."""
    known = len(history.taken)
    if known < n_initial or len(history.values) < 2 or np.ptp(history.values) == 0:
        sequence = space.snap(_sobol(space.width, 2 * (known + count) + 256, seed))
        allowed = _allowed(sequence, history, count)
        least_tried_first = np.argsort(visits(allowed, history.taken), kind="stable")
        return allowed[least_tried_first[:count]]
    rng = np.random.default_rng([seed, known])
    gp = fit_surrogate(history.points, history.values, seed)
    leaders, best = best_tried(gp, history, 5)
    centres = history.points[leaders]
    if count + len(history.pending) > _THOMPSON_FROM:
        candidates = _allowed(
            _candidates(space, centres, max(_THOMPSON_POINTS, 4 * count), rng), history, count
        )
        if len(history.valueless):
            nearest = (KDTree(p).query(candidates)[0] for p in (history.valueless, history.points))
            safe = candidates[np.greater(*nearest)]
            candidates = safe if len(safe) >= count else candidates
        return candidates[thompson(gp, candidates, count, maximize=True, random_state=rng)]
    model, incumbent = as_botorch(gp), as_tensor(best)
    with own_settings():
        for _ in range(count):
            acquisition: AcquisitionFunction = LogExpectedImprovement(model, incumbent)
            if len(history.pending):
                sampler = SobolQMCNormalSampler(
                    torch.Size([_MONTE_CARLO]), int(rng.integers(2**31))
                )
                pending = as_tensor(history.pending)
                acquisition = qLogExpectedImprovement(model, incumbent, sampler, X_pending=pending)
            candidates = _candidates(space, centres, _RAW_POINTS, rng)
            acquisition = _wary(acquisition, history, candidates)
            point = _most_promising(acquisition, space, candidates, history)
            history = history._replace(pending=np.r_[history.pending, point])
    return history.pending[-count:]
