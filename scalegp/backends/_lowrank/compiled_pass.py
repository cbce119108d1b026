"""The closed-form pass over many rows at half the arithmetic, for one stationary kernel.

The features are `W k(Z, x)`. A sparse S makes `S k(Z, x)` nearly as well conditioned, so its gram
matrix G is summed instead, and `T G T'` with `T = W S^-1` whitens the total once.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.nystrom import NystromBasis
from scalegp._data.rows import ArrayRows, Batch, Rows, Sums
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._lowrank.decorrelated import Stencil, decorrelated_gram
from scalegp.backends._lowrank.precision import (
    FLOAT32_ERROR,
    PROBE_ROWS,
    gram_error,
    targets_fit_float32,
)
from scalegp.backends._lowrank.weights import LinearModel, RowSums
from scalegp.backends._vecchia import conditionals
from scalegp.backends._vecchia.solvers import compiled_kernel, formula_of, trend_and_target

_NEIGHBOURS = 12
_CHUNK_NUMBERS = 2**20
_STENCIL_NOISE = 1e-9


def _stencil(formula: conditionals.Formula, points: Tensor) -> Stencil:
    size = len(points)
    later = points.new_full((size, size), torch.inf).triu()
    gaps, nearest = (torch.cdist(points, points) + later).topk(
        min(_NEIGHBOURS, size), largest=False
    )
    neighbours = nearest.masked_fill(gaps.isinf(), -1).numpy()
    table = conditionals.Points(points.numpy(), np.full(size, _STENCIL_NOISE * formula.variance))
    weights = conditionals.krige(formula, table, table, neighbours)[0]
    return Stencil(table.coordinates, neighbours.clip(0), np.where(neighbours < 0, 0, weights))


@dataclass(frozen=True)
class CompiledPass:
    """Gives the sums of `linear`."""

    linear: LinearModel
    formula: conditionals.Formula
    stencil: Stencil

    @classmethod
    @torch.no_grad()
    def of(cls, linear: LinearModel, sample: Batch, n_rows: int) -> "CompiledPass | None":
        """None unless it suits the prior, and a probe shows that its errors would not matter."""
        basis, covariance = linear.basis, compiled_kernel(linear.prior, sample)
        if covariance is None or linear.absorbs or not isinstance(basis, NystromBasis):
            return None
        if not targets_fit_float32(sample.y, linear.floored_noise(sample)):
            return None
        formula, probe = formula_of(covariance), ArrayRows.of(sample.take(slice(PROBE_ROWS)))
        route = cls(linear, formula, _stencil(formula, covariance.coordinates(basis.points)))
        coarse, fine, size = route.sums(probe), linear.sums(probe, torch.float64), basis.size
        errors = (
            gram_error(coarse.gram[:size, :size], fine.gram[:size, :size], n_rows / probe.count),
            float(coarse.residual_variance - fine.residual_variance) / probe.count,
        )
        return route if all(abs(error) < FLOAT32_ERROR for error in errors) else None

    @torch.no_grad()
    def _chunk_sums(self, batch: Batch) -> Sums:
        prior = self.linear.prior
        noise = self.linear.floored_noise(batch)
        parts = prior.covariance.coordinates(batch.X), trend_and_target(prior, batch), noise.rsqrt()
        gram = decorrelated_gram(self.formula, self.stencil, *(part.numpy() for part in parts))
        count = noise.new_tensor(len(noise))
        return torch.from_numpy(gram), noise.log().sum(), noise.reciprocal().sum(), count

    def sums(self, rows: Rows, tick: Tick = no_tick, entry: Entry = UNRECORDED) -> RowSums:
        basis, (_, neighbours, weights) = self.linear.basis, self.stencil
        assert isinstance(basis, NystromBasis)
        size, variance = basis.size, self.formula.variance
        chunk = _CHUNK_NUMBERS // min(max(self.linear.prior.scaling.n_columns, 8), 128)
        gram, log_noise, precision, count = rows.map_add(self._chunk_sums, chunk, tick, entry=entry)
        sparse = torch.eye(size, dtype=gram.dtype, device=gram.device)
        sparse.scatter_add_(1, torch.from_numpy(neighbours), torch.from_numpy(-weights))
        to_features = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        to_features[:size, :size] = torch.linalg.solve_triangular(
            sparse, variance * basis.whitener, upper=False, left=False
        )
        gram = (to_features @ gram @ to_features.T).tril_()
        residual_variance = (variance * precision - gram[:size, :size].trace()).clamp_min(0)
        return RowSums(gram, log_noise, residual_variance, count)
