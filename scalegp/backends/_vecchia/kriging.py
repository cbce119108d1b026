"""Universal kriging from given neighbours, with one trend for all of them (Cressie, 1993, 3.4).

With the weights w of simple kriging on the neighbours N, and the trend's estimate beta and F:

    missed = h(x) - H_N' w
    mean = w'y_N + missed' beta,      variance = that of simple kriging + |F^-1 missed|^2
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import SMALLEST_PIVOT, solve_lower, with_jitter
from scalegp.backends._prior import Prior
from scalegp.backends._trend_estimate import trend_and_target
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.likelihood import Evidence

# The compiled route hands over eight factors at a time, which pays only if they are this large.
_COMPILED_FACTORS_FROM = 64


def weighted_sums(table: Tensor, neighbours: np.ndarray, weights: Tensor) -> Tensor:
    """`sum_j weights[i, j] * table[neighbours[i, j]]`, (q, c)."""
    rows = torch.from_numpy(neighbours).to(table.device).clamp_min(0)
    return embedding_bag(rows, table, mode="sum", per_sample_weights=weights)


class Estimate(NamedTuple):
    """Predictions at q points, in internal units.

    Attributes:
        mean: (q,).
        variance: (q,), of the latent function, with the trend's share.
        weights: (q, k), of simple kriging.
        trend_root: (q, p), a root of the covariance that the trend adds.
    """

    mean: Tensor
    variance: Tensor
    weights: Tensor
    trend_root: Tensor


class Kriging:
    """Predicts from the rows `data`, at the prior's present parameters."""

    def __init__(self, prior: Prior, data: Batch, evidence: Evidence) -> None:
        self.prior = prior
        self.data = data
        self.evidence = evidence
        self._columns = trend_and_target(prior, data)
        self._typical_variance = solvers.typical_variance(prior, data)
        self._in_torch = solvers.TorchSolver(prior, data)
        self._quickest: solvers.TorchSolver | solvers.CompiledSolver = self._in_torch
        if solvers.is_compiled(prior, data):
            self._quickest = solvers.CompiledSolver(prior, data)

    def _solve(self, X: Tensor, neighbours: np.ndarray) -> solvers.Solution:
        """Simple kriging. Only the points that need more jitter than the evidence's get it."""
        needs_gradient = X.requires_grad and torch.is_grad_enabled()
        solver = self._in_torch if needs_gradient else self._quickest
        solution: solvers.Solution | None = None

        def attempt(more_jitter: float) -> solvers.Solution | None:
            nonlocal solution
            jitter = self.evidence.jitter + more_jitter
            if solution is None:
                solution = solver.solve(X, neighbours, jitter)
            else:
                (singular,) = torch.where(solution.min_pivot <= SMALLEST_PIVOT)
                again = solver.solve(X[singular], neighbours[singular.cpu().numpy()], jitter)
                pairs = zip(solution, again, strict=True)
                solution = solvers.Solution(
                    *(old.index_copy(0, singular, new) for old, new in pairs)
                )
            return solution if (solution.min_pivot > SMALLEST_PIVOT).all() else None

        return with_jitter(attempt, self._typical_variance)[0]

    def factors(self, neighbours: np.ndarray) -> Tensor:
        """Of each point's C, (q, k, k), with the jitter that its whole prediction gets."""
        is_large = neighbours.shape[1] >= _COMPILED_FACTORS_FROM
        solver = self._quickest if is_large else self._in_torch
        factors, min_pivot = solver.factors(neighbours, self.evidence.jitter)

        def attempt(more_jitter: float) -> Tensor | None:
            (singular,) = torch.where(min_pivot <= SMALLEST_PIVOT)
            if more_jitter and len(singular):
                rows, jitter = (
                    neighbours[singular.cpu().numpy()],
                    self.evidence.jitter + more_jitter,
                )
                factors[singular], min_pivot[singular] = solver.factors(rows, jitter)
            return factors if (min_pivot > SMALLEST_PIVOT).all() else None

        return with_jitter(attempt, self._typical_variance)[0]

    def at(self, X: Tensor, neighbours: np.ndarray) -> Estimate:
        """At points X (q, d), from the rows `neighbours` (q, k)."""
        weights, variance, _ = self._solve(X, neighbours)
        kriged = weighted_sums(self._columns, neighbours, weights)
        missed = self.prior.trend(X) - kriged[:, :-1]
        mean = kriged[:, -1] + missed @ self.evidence.coefficients
        trend_root = solve_lower(self.evidence.trend_factor, missed.T).T
        return Estimate(mean, variance + trend_root.square().sum(1), weights, trend_root)
