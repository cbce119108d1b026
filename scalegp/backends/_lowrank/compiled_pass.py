"""The closed-form pass over many rows at half the arithmetic, for one stationary kernel.

The features are `W k(Z, x)`, for the whitener W of the inducing points Z. A sparse S makes
`S k(Z, x)` nearly as well conditioned, so its gram matrix G is summed instead, and whitened once:

    gram = T G T',      T = W S^-1

Each row of S takes from one point's kernel value its prediction by a few earlier points.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import (
    ABSENT_NOISE,
    add_diagonal,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._runtime.progress import UNRECORDED, Entry, Tick, no_tick
from scalegp._table.rows import ArrayRows, Batch, Rows, Sums
from scalegp.backends._base import trend_and_target
from scalegp.backends._lowrank.decorrelated import Stencil, decorrelated_gram
from scalegp.backends._lowrank.weights import (
    FLOAT32_ERROR,
    PROBE_ROWS,
    LinearModel,
    RowSums,
    gram_error,
    targets_fit_float32,
)
from scalegp.kernels._covariance import Covariance, Factor
from scalegp.kernels._profiles import Family

_NEIGHBOURS = 12
_CHUNK_NUMBERS = 2**20
# As a share of the variance. It keeps the weights small where points nearly coincide.
_STENCIL_NOISE = 1e-9


def _stencil(covariance: Covariance, factor: Factor, points: Tensor) -> Stencil:
    """Krige each of the inducing `points` (M, d) from its nearest earlier ones."""
    size = len(points)
    coordinates = factor.embed(points)
    not_earlier = points.new_full((size, size), torch.inf).triu()
    distances = torch.cdist(coordinates, coordinates) + not_earlier
    distances, neighbours = distances.topk(min(_NEIGHBOURS, size), largest=False)
    absent = distances.isinf()

    near = points[neighbours]
    noise = torch.where(absent, ABSENT_NOISE, _STENCIL_NOISE * factor.variance().expand_as(absent))
    # Weights from a failed factorisation are caught by the comparison with float64.
    lower, _ = torch.linalg.cholesky_ex(add_diagonal(covariance.matrix(near, near), noise))
    cross = covariance.matrix(near, points[:, None])
    weights = solve_lower_transposed(lower, solve_lower(lower, cross))[..., 0]

    alpha = factor.alpha()
    assert factor.profile.family is not None
    return Stencil(
        family=int(factor.profile.family),
        alpha=1.0 if alpha is None else float(alpha),
        points=coordinates.numpy(),
        neighbours=neighbours.masked_fill(absent, 0).numpy(),
        weights=weights.masked_fill(absent, 0).contiguous().numpy(),
    )


@dataclass(frozen=True)
class CompiledPass:
    """Gives the sums of `linear`, whose basis is `basis` and whose kernel is `factor`."""

    linear: LinearModel
    basis: NystromBasis
    factor: Factor
    stencil: Stencil
    dtype: type

    @classmethod
    @torch.no_grad()
    def of(cls, linear: LinearModel, sample: Batch, n_rows: int) -> "CompiledPass | None":
        """None unless it suits the model, and its errors over `n_rows` rows would not matter."""
        basis = linear.basis
        if linear.absorbs or not isinstance(basis, NystromBasis) or not sample.X.is_cpu:
            return None
        covariance = linear.prior.covariance
        factor = covariance.single_factor()
        if factor is None or factor.profile.family in (None, Family.LINEAR, Family.LABEL):
            return None
        stencil = _stencil(covariance, factor, basis.points)
        may_round = targets_fit_float32(sample.y, linear.floored_noise(sample))
        for dtype in (np.float32, np.float64) if may_round else (np.float64,):
            route = cls(linear, basis, factor, stencil, dtype)
            if route._is_accurate(sample, n_rows):
                return route
        return None

    def _is_accurate(self, sample: Batch, n_rows: int) -> bool:
        """By a comparison with the float64 pass on a few rows."""
        rows = ArrayRows.of(sample.take(slice(PROBE_ROWS)))
        coarse = self.sums(rows)
        fine = self.linear.sums(rows, torch.float64)
        size = self.basis.size
        errors = (
            gram_error(coarse.gram[:size, :size], fine.gram[:size, :size], n_rows / rows.count),
            float(coarse.residual_variance - fine.residual_variance) / rows.count,
        )
        return all(abs(error) < FLOAT32_ERROR for error in errors)

    @torch.no_grad()
    def _chunk_sums(self, batch: Batch) -> Sums:
        """G, the sums of the noise's logarithm and of its reciprocal, and the number of rows."""
        noise = self.linear.floored_noise(batch)
        gram = decorrelated_gram(
            self.stencil,
            X=self.factor.embed(batch.X).numpy(),
            rest=trend_and_target(self.linear.prior, batch).numpy(),
            scale=noise.rsqrt().numpy(),
            dtype=self.dtype,
        )
        count = noise.new_tensor(len(noise))
        return torch.from_numpy(gram), noise.log().sum(), noise.reciprocal().sum(), count

    def sums(self, rows: Rows, tick: Tick = no_tick, entry: Entry = UNRECORDED) -> RowSums:
        size = self.basis.size
        variance = self.factor.variance().item()
        chunk = _CHUNK_NUMBERS // min(max(self.linear.prior.scaling.n_columns, 8), 128)
        G, log_noise, precision, count = rows.map_add(self._chunk_sums, chunk, tick, entry=entry)

        S = torch.eye(size, dtype=G.dtype, device=G.device)
        neighbours = torch.from_numpy(self.stencil.neighbours)
        S.scatter_add_(1, neighbours, torch.from_numpy(-self.stencil.weights))
        # G holds correlations, hence the variance. The trend's columns and y pass unchanged.
        T = torch.eye(len(G), dtype=G.dtype, device=G.device)
        T[:size, :size] = torch.linalg.solve_triangular(
            S, variance * self.basis.whitener, upper=False, left=False
        )
        gram = (T @ G @ T.T).tril_()
        residual_variance = (variance * precision - gram[:size, :size].trace()).clamp_min(0)
        return RowSums(gram, log_noise, residual_variance, count)
