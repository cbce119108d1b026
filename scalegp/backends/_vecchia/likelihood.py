"""Vecchia's (1988) likelihood: a product of each row's density given its earlier neighbours.

With `z = u'[H, y]` for each block (see `_numerics/blocks.py`), the sums of `z z'` and of the log
pivots give the trend by generalised least squares, and the evidence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import (
    JITTERS,
    NOT_POSITIVE_DEFINITE,
    SMALLEST_PIVOT,
    FactorisationError,
    cholesky,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._numerics.parameters import ParameterVector
from scalegp.backends._prior import Prior
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.neighbours import Conditionals
from scalegp.kernels._metric import MetricCovariance

if TYPE_CHECKING:
    from scalegp.backends._vecchia import conditionals

Result = TypeVar("Result")


@dataclass(frozen=True)
class Evidence:
    """What the sums say. `trend_factor` is the Cholesky factor of the coefficients' precision."""

    trend_factor: Tensor
    coefficients: Tensor
    log_evidence: float
    jitter: float

    @classmethod
    def of(cls, gram: Tensor, log_pivots: float, terms: Conditionals, jitter: float) -> Evidence:
        factor = cholesky(gram[:-1, :-1])[0] if len(gram) > 1 else gram[:-1, :-1]
        along = solve_lower(factor, gram[:-1, -1:])
        misfit = float(gram[-1, -1] - along.square().sum())
        value = -log_pivots - (misfit + terms.weights.sum() * math.log(2 * math.pi)) / 2
        return cls(factor, solve_lower_transposed(factor, along)[:, 0], float(value), jitter)

    @property
    def restricted(self) -> float:
        """With the trend integrated out under a flat prior (REML)."""
        return self.log_evidence - float(self.trend_factor.diagonal().log().sum())

    def by_gram(self) -> Tensor:
        """-2 times the gradient of `restricted` in the gram matrix."""
        residual = torch.cat([-self.coefficients, self.coefficients.new_ones(1)])
        matrix = residual.outer(residual)
        matrix[:-1, :-1] += torch.cholesky_inverse(self.trend_factor)
        return matrix


def _with_jitter(
    prior: Prior, terms: Conditionals, attempt: Callable[[float], tuple[Result, float]]
) -> tuple[Result, float]:
    """The first result whose pivots are sound, and the jitter that it took."""
    scale = float(prior.covariance.diagonal(terms.data.X[:1000]).detach().mean()) or 1.0
    for relative in (0.0, *JITTERS):
        result, min_pivot = attempt(relative * scale)
        if min_pivot > SMALLEST_PIVOT:
            return result, relative * scale
    raise FactorisationError(NOT_POSITIVE_DEFINITE)


def _score_compiled(
    prior: Prior, covariance: MetricCovariance, terms: Conditionals, pairs: np.ndarray | None
) -> tuple[Evidence, conditionals.Scores]:
    from scalegp.backends._vecchia import conditionals

    formula, table = solvers.formula_of(covariance), solvers.points_of(prior, terms.data)
    columns = solvers.trend_and_target(prior, terms.data).numpy()

    def attempt(jitter: float) -> tuple[conditionals.Scores, float]:
        noisy = table._replace(noise=table.noise + jitter)
        return conditionals.score(formula, noisy, columns, terms.blocks, terms.weights, pairs)

    scores, jitter = _with_jitter(prior, terms, attempt)
    return Evidence.of(
        torch.from_numpy(scores.gram), float(scores.log_pivots), terms, jitter
    ), scores


def scored_objective(
    prior: Prior, terms: Conditionals, vector: ParameterVector
) -> tuple[float, np.ndarray, np.ndarray]:
    """The restricted evidence, its gradient and Fisher's information, by the compiled route."""
    covariance = solvers.compiled_kernel(prior, terms.data)
    assert covariance is not None
    mapping = covariance.mapping()
    width = len(mapping)
    pairs = np.argwhere(
        np.ones((width, width)) if covariance.learns_rotation else np.eye(width)
    ).copy()
    evidence, scores = _score_compiled(prior, covariance, terms, pairs)
    gradient = -scores.pivot_slopes - np.tensordot(scores.gram_slopes, evidence.by_gram().numpy())
    information = scores.information + np.tril(scores.information, -1).T
    # Rows of equal length keep the solve accurate when the length scales differ wildly.
    balanced = mapping / mapping.detach().norm(dim=1, keepdim=True)
    mixing = torch.linalg.solve(balanced.detach(), balanced)[pairs[:, 0], pairs[:, 1]]
    others = torch.stack([covariance.alpha().log(), covariance.variance().log(), prior.noise()])
    directions = torch.cat([mixing, others])
    units = torch.eye(len(directions), dtype=directions.dtype, device=directions.device)
    chain = np.array([vector.gradient([directions], [unit]) for unit in units])
    return evidence.restricted, gradient @ chain, chain.T @ information @ chain


@torch.no_grad()
def _solve_in_torch(prior: Prior, terms: Conditionals) -> tuple[Evidence, Tensor, Tensor, Tensor]:
    """The evidence; and for each block u, z, and the neighbours' `B^-1 [H, y]` with a last 0."""
    columns = solvers.trend_and_target(prior, terms.data)

    def attempt(jitter: float) -> tuple[list[tuple[Tensor, Tensor]], float]:
        results = []
        for part in solvers.block_spans(terms.blocks):
            matrices = solvers.block_matrices(prior, terms.data, terms.blocks[part], jitter)
            factors, min_pivot = solvers.factorise_blocks(matrices)
            if min_pivot.min() <= SMALLEST_PIVOT:
                return [], 0.0
            whitened = solve_lower(factors, columns[terms.blocks[part]])
            right = torch.nn.functional.pad(whitened[:, :-1], (0, 1, 0, 1))
            right[:, -1, -1] = 1
            results.append((solve_lower_transposed(factors, right), whitened[:, -1]))
        return results, 1.0

    results, jitter = _with_jitter(prior, terms, attempt)
    solved, z = (torch.cat(parts) for parts in zip(*results, strict=True))
    u, weights = solved[..., -1], z.new_tensor(terms.weights)
    evidence = Evidence.of(z.T * weights @ z, -float(weights @ u[:, -1].log()), terms, jitter)
    return evidence, u, z, solved[..., :-1]


def torch_objective(
    prior: Prior, terms: Conditionals, vector: ParameterVector
) -> tuple[float, np.ndarray]:
    """The restricted evidence and its gradient. Each block adds `a' dB u`, for a vector a."""
    evidence, u, z, solved = _solve_in_torch(prior, terms)
    pull = z @ evidence.by_gram()
    a = (solved @ pull[..., None])[..., 0] + ((pull * z).sum(1, keepdim=True) - 1) / 2 * u
    a *= z.new_tensor(terms.weights)[:, None]
    gradient = np.zeros(vector.size)
    for part in solvers.block_spans(terms.blocks):
        matrices = solvers.block_matrices(prior, terms.data, terms.blocks[part], evidence.jitter)
        gradient += vector.gradient([matrices], [a[part, :, None] * u[part, None]])
    return evidence.restricted, gradient


def evidence_of(prior: Prior, terms: Conditionals) -> Evidence:
    """By the quicker route that takes this prior."""
    covariance = solvers.compiled_kernel(prior, terms.data)
    if covariance is None:
        return _solve_in_torch(prior, terms)[0]
    return _score_compiled(prior, covariance, terms, None)[0]
