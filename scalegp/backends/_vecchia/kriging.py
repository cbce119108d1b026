"""Universal kriging from given neighbours, with one trend for all of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import (
    JITTERS,
    NOT_POSITIVE_DEFINITE,
    SMALLEST_PIVOT,
    FactorisationError,
    solve_lower,
)
from scalegp.backends._prior import Prior
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.likelihood import Evidence


def weighted_sums(table: Tensor, neighbours: np.ndarray, weights: Tensor) -> Tensor:
    """`sum_j weights[i, j] * table[neighbours[i, j]]`, (q, c)."""
    rows = torch.from_numpy(neighbours).to(table.device).clamp_min(0)
    return embedding_bag(rows, table, mode="sum", per_sample_weights=weights)


class Estimate(NamedTuple):
    """Predictions at q points. `trend_root` (q, p) is a root of the covariance that the trend
    adds, which the latent `variance` includes."""

    mean: Tensor
    variance: Tensor
    weights: Tensor
    trend_root: Tensor


class Kriging:
    """Predicts from the rows `data`, at the prior's present parameters."""

    def __init__(self, prior: Prior, data: Batch, evidence: Evidence) -> None:
        self.prior, self.data, self.evidence = prior, data, evidence
        self._columns = solvers.trend_and_target(prior, data)
        self._compiled = solvers.compiled_kernel(prior, data)
        if self._compiled is not None:
            self._table = solvers.points_of(prior, data)

    def _solve(self, X: Tensor, neighbours: np.ndarray, level: int) -> tuple[Tensor, Tensor]:
        """Weights and variances. Only the points that need more jitter get it."""
        jitter = self.evidence.jitter
        if level:
            scale = float(self.prior.covariance.diagonal(self.data.X[:1000]).detach().mean())
            jitter += JITTERS[level - 1] * (scale or 1.0)
        if self._compiled is None or (X.requires_grad and torch.is_grad_enabled()):
            solved = solvers.krige_in_torch(self.prior, self.data, X, neighbours, jitter)
        else:
            solved = solvers.krige_compiled(self._compiled, self._table, X, neighbours, jitter)
        weights, variance, min_pivot = solved
        unsound = min_pivot <= SMALLEST_PIVOT
        if not unsound.any():
            return weights, variance
        if level == len(JITTERS):
            raise FactorisationError(NOT_POSITIVE_DEFINITE)
        weights, variance = torch.empty_like(weights), torch.empty_like(variance)
        for chosen, step in ((~unsound, 0), (unsound, 1)):
            if chosen.any():
                again = self._solve(X[chosen], neighbours[chosen.cpu().numpy()], level + step)
                weights[chosen], variance[chosen] = again
        return weights, variance

    def at(self, X: Tensor, neighbours: np.ndarray) -> Estimate:
        """At points X (q, d), from `neighbours` (q, k)."""
        weights, variance = self._solve(X, neighbours, 0)
        kriged = weighted_sums(self._columns, neighbours, weights)
        missed = self.prior.trend(X) - kriged[:, :-1]
        root = solve_lower(self.evidence.trend_factor, missed.T).T
        mean = kriged[:, -1] + missed @ self.evidence.coefficients
        return Estimate(mean, variance + root.square().sum(1), weights, root)
