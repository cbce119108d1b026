"""Vecchia's (1988) likelihood: a product of each row's density given its earlier neighbours.

    log p(y) = -sum_blocks weight * (log L_last + (u'(y - H beta))^2 / 2 + log(2 pi) / 2)

L and u are those of each block, as in `conditionals.py`. With `z = u'[H, y]`, the sums of `z z'`
and of `log L_last` give the trend by generalised least squares, and the evidence.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from scalegp._numerics.linalg import (
    SMALLEST_PIVOT,
    solve_lower,
    solve_lower_transposed,
    with_jitter,
)
from scalegp._numerics.parameters import ParameterVector
from scalegp.backends._prior import Prior
from scalegp.backends._trend_estimate import TrendEstimate, from_gram, trend_and_target
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.formula import NO_DIRECTIONS, Directions, FormulaLayout
from scalegp.backends._vecchia.neighbours import Conditionals

if TYPE_CHECKING:
    from scalegp.backends._vecchia.scores import Scores


@dataclass(frozen=True)
class Evidence(TrendEstimate):
    """What the sums say. `jitter` is the variance that had to be added to every row's noise.

    `gram` is the sum of `z z'`, where it is at hand.
    """

    jitter: float
    gram: Tensor | None = None

    @classmethod
    def of(
        cls,
        prior: Prior,
        gram: Tensor,
        log_pivots: float,
        conditionals: Conditionals,
        jitter: float,
    ) -> Evidence:
        """From the weighted sums of `z z'` and of `log L_last`."""
        trend = from_gram(prior.trend, gram, 2 * log_pivots, conditionals.weights.sum())
        return cls(trend.trend_factor, trend.coefficients, trend.log_evidence, jitter, gram)

    def by_gram(self) -> Tensor:
        """-2 times the gradient of `restricted` in the gram matrix."""
        to_residual = torch.cat([-self.coefficients, self.coefficients.new_ones(1)])
        matrix = to_residual.outer(to_residual)
        matrix[:-1, :-1] += torch.cholesky_inverse(self.trend_factor)
        return matrix


def evidence_of(prior: Prior, conditionals: Conditionals) -> Evidence:
    """By the quicker route that takes this prior."""
    if solvers.is_compiled(prior, conditionals.data):
        layout = FormulaLayout(prior.covariance.terms() or [], conditionals.data.X)
        evidence, _ = _solve_compiled(prior, conditionals, layout, NO_DIRECTIONS)
    else:
        evidence, _ = _solve_in_torch(prior, conditionals)
    return evidence


@torch.no_grad()
def _solve_compiled(
    prior: Prior, conditionals: Conditionals, layout: FormulaLayout, directions: Directions
) -> tuple[Evidence, Scores]:
    # Imported late, as they load numba.
    from scalegp.backends._vecchia.conditionals import Points
    from scalegp.backends._vecchia.scores import score

    data = conditionals.data
    coordinates = np.column_stack([layout.table(data.X), data.shares().numpy()])
    noise = prior.noise_of(data).numpy()
    columns = trend_and_target(prior, data).numpy()

    def attempt(jitter: float) -> Scores | None:
        table = Points(coordinates, noise + jitter)
        scores, min_pivot = score(
            layout.formula, directions, table, columns, conditionals.blocks, conditionals.weights
        )
        return scores if min_pivot > SMALLEST_PIVOT else None

    scores, jitter = with_jitter(attempt, solvers.typical_variance(prior, data))
    gram = torch.from_numpy(scores.gram)
    return Evidence.of(prior, gram, float(scores.log_pivots), conditionals, jitter), scores


def scored_objective(
    prior: Prior, conditionals: Conditionals, vector: ParameterVector
) -> tuple[float, np.ndarray, np.ndarray]:
    """The restricted evidence, and its gradient and Fisher's information in `vector`'s entries.

    It takes the compiled route, so the prior must be one that `solvers.is_compiled`.
    """
    layout = FormulaLayout(prior.covariance.terms() or [], conditionals.data.X, with_tangents=True)
    directions, amounts = layout.directions(prior.noise())
    evidence, scores = _solve_compiled(prior, conditionals, layout, directions)
    gradient = -scores.pivot_slopes - np.tensordot(scores.gram_slopes, evidence.by_gram().numpy())
    information = scores.information + np.tril(scores.information, -1).T
    # The chain rule, from the directions to the parameters.
    jacobian = vector.jacobian(amounts)
    return evidence.restricted, gradient @ jacobian, jacobian.T @ information @ jacobian


class _Solved(NamedTuple):
    """For n blocks of m rows, and c columns `[H, y]`.

    Attributes:
        u: (n, m).
        z: (n, c).
        by_neighbours: (n, m, c). The neighbours' columns times the inverse of their own
            covariance, and then a row of zeros.
    """

    u: Tensor
    z: Tensor
    by_neighbours: Tensor

    @classmethod
    def of(cls, factors: Tensor, columns: Tensor) -> _Solved:
        """From the blocks' factors (n, m, m) and columns (n, m, c)."""
        whitened = solve_lower(factors, columns)
        # One back substitution serves both, with the last unit vector as a further column.
        right = pad(whitened[:, :-1], (0, 1, 0, 1))
        right[:, -1, -1] = 1
        solved = solve_lower_transposed(factors, right)
        return cls(u=solved[..., -1], z=whitened[:, -1], by_neighbours=solved[..., :-1])


@torch.no_grad()
def _solve_in_torch(prior: Prior, conditionals: Conditionals) -> tuple[Evidence, _Solved]:
    data = conditionals.data
    columns = trend_and_target(prior, data)

    def attempt(jitter: float) -> _Solved | None:
        chunks = []
        for part in solvers.block_spans(conditionals.blocks, conditionals.data.X.device):
            rows = conditionals.blocks[part]
            matrices = solvers.block_matrices(prior, data, rows, jitter)
            factors, min_pivot = solvers.factorise_blocks(matrices)
            if min_pivot.min() <= SMALLEST_PIVOT:
                return None
            chunks.append(_Solved.of(factors, columns[rows]))
        return _Solved(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))

    solved, jitter = with_jitter(attempt, solvers.typical_variance(prior, data))
    weights = columns.new_tensor(conditionals.weights)
    gram = solved.z.T * weights @ solved.z
    log_pivots = -float(weights @ solved.u[:, -1].log())
    return Evidence.of(prior, gram, log_pivots, conditionals, jitter), solved


def torch_objective(
    prior: Prior, conditionals: Conditionals, vector: ParameterVector
) -> tuple[float, np.ndarray]:
    """The restricted evidence and its gradient, for any kernel on any device.

    Each block adds `a' dB u`, where `a = by_neighbours G z + (z'G z - 1) u / 2` and G is the
    evidence's `by_gram`.
    """
    evidence, (u, z, by_neighbours) = _solve_in_torch(prior, conditionals)
    Gz = z @ evidence.by_gram()
    a = (by_neighbours @ Gz[..., None])[..., 0] + ((Gz * z).sum(1, keepdim=True) - 1) / 2 * u
    a *= z.new_tensor(conditionals.weights)[:, None]
    gradient = np.zeros(vector.size)
    for part in solvers.block_spans(conditionals.blocks, conditionals.data.X.device):
        rows = conditionals.blocks[part]
        matrices = solvers.block_matrices(prior, conditionals.data, rows, evidence.jitter)
        gradient += vector.gradient([matrices], [a[part, :, None] * u[part, None]])
    return evidence.restricted, gradient
