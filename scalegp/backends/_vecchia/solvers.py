"""Two routes to the algebra of a point and its neighbours: compiled, and plain torch.

    weights = C^-1 k,      variance = k(x, x) - k' C^-1 k

C is the neighbours' covariance with their noise, and k their covariance with the point x. The
compiled route takes sums and products of the usual kernels on the CPU. The torch route takes any
kernel on any device, is differentiable, and is the other's oracle.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.compilation import builds
from scalegp._numerics.linalg import (
    ABSENT_NOISE,
    SMALLEST_PIVOT,
    add_diagonal,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.backends._prior import Prior
from scalegp.backends._vecchia.formula import FormulaLayout

_ROWS_FOR_VARIANCE = 1000


class Solution(NamedTuple):
    """What k neighbours say about each of q points, about a known mean.

    Attributes:
        weights: (q, k).
        variance: (q,), of the latent function.
        min_pivot: (q,), each block's least squared pivot as a share of its diagonal entry.
    """

    weights: Tensor
    variance: Tensor
    min_pivot: Tensor


def is_compiled(prior: Prior, data: Batch) -> bool:
    """Whether the compiled route takes this prior on these rows."""
    terms = prior.covariance.terms()
    if terms is None or not data.X.is_cpu or not all(term.is_compiled for term in terms):
        return False
    return builds("scalegp.backends._vecchia.scores")


@torch.no_grad()
def typical_variance(prior: Prior, data: Batch) -> float:
    """The prior's mean variance at some of the rows, of which any jitter is a share."""
    return float(prior.covariance.diagonal(data.X[:_ROWS_FOR_VARIANCE]).mean())


def block_spans(rows: np.ndarray, device: torch.device) -> list[slice]:
    """Chunks of the blocks `rows` (n, m) whose matrices stay in cache, or keep a GPU busy."""
    entries_a_block = max(rows.shape[1], 1) ** 2
    return spans(len(rows), chunk_rows(entries_a_block, device, fewest=1))


def block_matrices(prior: Prior, data: Batch, rows: np.ndarray, jitter: float) -> Tensor:
    """The covariances (n, m, m), with noise, of the rows of each block (n, m)."""
    block = data.take(rows)
    absent = torch.from_numpy(rows < 0).to(block.X.device)
    noise = (prior.noise_of(block) + jitter).masked_fill(absent, ABSENT_NOISE)
    return add_diagonal(prior.covariance.matrix(block.X, block.X), noise)


def factorise_blocks(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Lower factors (n, m, m), and each one's least squared pivot as a share of its diagonal."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    shares = factors.diagonal(dim1=-2, dim2=-1).square() / matrices.diagonal(dim1=-2, dim2=-1)
    return factors, shares.amin(-1).masked_fill(failed > 0, 0).nan_to_num(0)


class TorchSolver:
    """Kriges from the rows `data` with any kernel, differentiably in the points."""

    def __init__(self, prior: Prior, data: Batch) -> None:
        self._prior = prior
        self._data = data

    def solve(self, X: Tensor, neighbours: np.ndarray, jitter: float) -> Solution:
        """At X (q, d), from the rows `neighbours` (q, k), whose noise is raised by `jitter`."""
        chunks = [
            self._chunk(X[part], neighbours[part], jitter)
            for part in block_spans(neighbours, X.device)
        ]
        return Solution(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))

    def factors(self, rows: np.ndarray, jitter: float) -> tuple[Tensor, Tensor]:
        """As `factorise_blocks`, of the blocks `rows` (n, m)."""
        return factorise_blocks(block_matrices(self._prior, self._data, rows, jitter))

    def _chunk(self, X: Tensor, neighbours: np.ndarray, jitter: float) -> Solution:
        with torch.no_grad():
            factors, min_pivot = self.factors(neighbours, jitter)
            singular = min_pivot <= SMALLEST_PIVOT
            if singular.any():
                # Their results will be discarded, but a NaN would still reach the gradient.
                identity = torch.eye(neighbours.shape[1], dtype=X.dtype, device=X.device)
                factors = torch.where(singular[:, None, None], identity, factors)
        covariance = self._prior.covariance
        cross = covariance.matrix(self._data.X[neighbours], X[:, None])
        explained = solve_lower(factors, cross)
        weights = solve_lower_transposed(factors, explained)[..., 0]
        variance = covariance.diagonal(X) - explained.square().sum((1, 2))
        return Solution(weights, variance, min_pivot)


class CompiledSolver:
    """The same without gradients, for a prior that `is_compiled`, at its present parameters."""

    @torch.no_grad()
    def __init__(self, prior: Prior, data: Batch) -> None:
        self._layout = FormulaLayout(prior.covariance.terms() or [], data.X)
        self._coordinates = self._layout.table(data.X)
        self._noise = prior.noise_of(data).numpy()
        # A noise of its own keeps a point's pivot from vanishing at a training row.
        self._own_noise = typical_variance(prior, data) or 1.0

    def solve(self, X: Tensor, neighbours: np.ndarray, jitter: float) -> Solution:
        # Imported late, as it loads numba.
        from scalegp.backends._vecchia.conditionals import Points, krige

        table = Points(self._coordinates, self._noise + jitter if jitter else self._noise)
        own = Points(self._layout.table(X), np.full(len(X), self._own_noise))
        weights, variance, min_pivot = krige(self._layout.formula, table, own, neighbours)
        return Solution(*map(torch.from_numpy, (weights, variance - own.noise, min_pivot)))

    def factors(self, rows: np.ndarray, jitter: float) -> tuple[Tensor, Tensor]:
        from scalegp.backends._vecchia.conditionals import Points, factors_of

        table = Points(self._coordinates, self._noise + jitter if jitter else self._noise)
        lower, min_pivot = factors_of(self._layout.formula, table, rows)
        return torch.from_numpy(lower), torch.from_numpy(min_pivot)
