"""Two routes to the algebra of a point and its neighbours: compiled, and plain torch.

The compiled one takes a single stationary kernel on the CPU. The torch one takes any kernel on any
device, is differentiable, and is the other's oracle.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.compilation import builds
from scalegp._numerics.linalg import ABSENT_NOISE, add_diagonal, solve_lower, solve_lower_transposed
from scalegp._runtime.memory import spans
from scalegp.backends._prior import Prior
from scalegp.kernels._metric import MetricCovariance

if TYPE_CHECKING:
    from scalegp.backends._vecchia import conditionals

_NUMBERS_AT_ONCE = 2**20


def compiled_kernel(prior: Prior, data: Batch) -> MetricCovariance | None:
    """The prior's covariance, if the compiled route takes it."""
    covariance = prior.covariance
    if isinstance(covariance, MetricCovariance) and covariance.family is not None and data.X.is_cpu:
        return covariance if builds("scalegp.backends._vecchia.conditionals") else None
    return None


@torch.no_grad()
def formula_of(covariance: MetricCovariance) -> conditionals.Formula:
    from scalegp.backends._vecchia import conditionals

    assert covariance.family is not None
    numbers = float(covariance.variance()), float(covariance.alpha())
    return conditionals.Formula(int(covariance.family), *numbers)


@torch.no_grad()
def points_of(prior: Prior, data: Batch) -> conditionals.Points:
    from scalegp.backends._vecchia import conditionals

    coordinates = prior.covariance.coordinates(data.X)
    return conditionals.Points(coordinates.numpy(), prior.noise_of(data).numpy())


def trend_and_target(prior: Prior, data: Batch) -> Tensor:
    """The columns `[H, y]`."""
    return torch.cat([prior.trend(data.X), data.y[:, None]], 1)


def block_spans(rows: np.ndarray) -> list[slice]:
    """Chunks of the blocks `rows` (n, m) whose matrices stay in cache."""
    return spans(len(rows), max(1, _NUMBERS_AT_ONCE // max(rows.shape[1], 1) ** 2))


def block_matrices(prior: Prior, data: Batch, rows: np.ndarray, jitter: float) -> Tensor:
    """The covariances (n, m, m), with noise, of the rows of each block (n, m)."""
    block = data.take(rows)
    absent = torch.from_numpy(rows < 0).to(block.X.device)
    noise = (prior.noise_of(block) + jitter).masked_fill(absent, ABSENT_NOISE)
    return add_diagonal(prior.covariance.matrix(block.X, block.X), noise)


def factorise_blocks(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Lower factors, and each one's least squared pivot as a share of its diagonal."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    shares = factors.diagonal(dim1=-2, dim2=-1).square() / matrices.diagonal(dim1=-2, dim2=-1)
    return factors, shares.amin(-1).masked_fill(failed > 0, 0).nan_to_num(0)


def krige_in_torch(
    prior: Prior, data: Batch, X: Tensor, neighbours: np.ndarray, jitter: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights (q, k), latent variances (q,) and min_pivot (q,) at X (q, d), about a known mean."""
    results = []
    for part in block_spans(neighbours):
        with torch.no_grad():
            factors, sound = factorise_blocks(block_matrices(prior, data, neighbours[part], jitter))
        cross = prior.covariance.matrix(data.X[neighbours[part]], X[part, None])
        explained = solve_lower(factors, cross)
        variance = prior.covariance.diagonal(X[part]) - explained.square().sum((1, 2))
        results.append((solve_lower_transposed(factors, explained)[..., 0], variance, sound))
    weights, variance, sound = (torch.cat(parts) for parts in zip(*results, strict=True))
    return weights, variance, sound


def krige_compiled(
    covariance: MetricCovariance,
    table: conditionals.Points,
    X: Tensor,
    neighbours: np.ndarray,
    jitter: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same as `krige_in_torch`, for the training rows in `table`."""
    from scalegp.backends._vecchia import conditionals

    formula = formula_of(covariance)
    # A noise of its own keeps the point's pivot from vanishing at a training row.
    own = conditionals.Points(
        covariance.coordinates(X).detach().numpy(), np.full(len(X), formula.variance)
    )
    table = table._replace(noise=table.noise + jitter) if jitter else table
    weights, variance, sound = map(
        torch.from_numpy, conditionals.krige(formula, table, own, neighbours)
    )
    return weights, variance - formula.variance, sound


def is_compiled(prior: Prior, data: Batch) -> bool:
    return compiled_kernel(prior, data) is not None
