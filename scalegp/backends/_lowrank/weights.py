"""The Bayesian linear model that RFF, FITC, VFE and SVGP share.

    y_i = phi_i'v + h_i'beta + noise of variance lam_i,     v ~ N(0, I),  beta flat or N(0, I)

`phi` are the basis's features, `h` the trend's columns, and `t_i = k(x_i, x_i) - |phi_i|^2` is the
residual variance, which the features miss. FITC adds `t_i` to `lam_i` (Snelson and Ghahramani,
2006); VFE subtracts `t_i / (2 lam_i)` from the evidence (Titsias, 2009). The rows enter through
sums only.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.linalg import (
    FactorisationError,
    cholesky,
    invert_lower,
    lower_product,
    mirror_lower,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.memory import chunk_rows
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._prior import Prior

# As a share of y's variance. Below it the sums would lose their digits.
NOISE_FLOOR = 1e-6


class RowSums(NamedTuple):
    """Sums over the rows.

    Attributes:
        gram: Of `a a' / lam` for `a = [phi, h, y]`; its lower triangle only.
        log_noise: Of `log lam`.
        residual_variance: Of `t / lam`, where that is charged to the evidence.
    """

    gram: Tensor
    log_noise: Tensor
    residual_variance: Tensor
    n_rows: Tensor

    def with_noise_times(self, factor: float) -> "RowSums":
        """The sums had every `lam_i` been `factor` times as large."""
        log_noise = self.log_noise + self.n_rows * math.log(factor)
        return RowSums(self.gram / factor, log_noise, self.residual_variance / factor, self.n_rows)


@dataclass(frozen=True)
class LinearModel:
    """A prior seen through a basis. `absorbs` puts `t_i` into the noise, as FITC does."""

    prior: Prior
    basis: Basis
    absorbs: bool

    @property
    def chunk(self) -> int:
        """How many rows to work on at once."""
        return max(1024, 2 * chunk_rows(self.basis.size, self.prior.scaling.device))

    @property
    def n_with_prior(self) -> int:
        """How many of the weights `[v, beta]` have the prior N(0, 1). They come first."""
        trend = self.prior.trend
        return self.basis.size + (trend.size if trend.has_prior else 0)

    def floored_noise(self, batch: Batch) -> Tensor:
        noise = self.prior.noise_of(batch)
        # The floor passes gradients, or a learned noise that reached it could never leave.
        return noise + (NOISE_FLOOR - noise).clamp_min(0).detach()

    def noise_terms(self, batch: Batch, residual_variance: Tensor) -> tuple[Tensor, Tensor]:
        """`lam_i`, and the part of `t_i` that is charged to the evidence; each (n,)."""
        noise = self.floored_noise(batch)
        if self.absorbs:
            return noise + residual_variance, torch.zeros_like(noise)
        return noise, residual_variance

    def columns(self, batch: Batch, features: Tensor) -> Tensor:
        """`[phi, h, y]`, in the precision of the features."""
        rest = torch.cat([self.prior.trend(batch.X), batch.y[:, None]], 1)
        return torch.cat([features, rest.to(features.dtype)], 1)

    @torch.no_grad()
    def chunk_sums(self, dtype: torch.dtype, batch: Batch) -> Sums:
        features = self.basis.features(batch.X, dtype)
        noise, charged = self.noise_terms(batch, self.basis.residual_variance(batch.X, features))
        return RowSums(
            gram=weighted_gram(self.columns(batch, features), noise),
            log_noise=noise.log().sum(),
            residual_variance=(charged / noise).sum(),
            n_rows=noise.new_tensor(len(noise)),
        )

    def sums(
        self, rows: Rows, dtype: torch.dtype, tick: Tick = no_tick, entry: Entry = UNRECORDED
    ) -> RowSums:
        """One pass over the rows. Products within a chunk are in `dtype`, their sum in float64."""
        sums = rows.map_add(partial(self.chunk_sums, dtype), self.chunk, tick, entry=entry)
        return RowSums(*(part.to(self.prior.scaling.device) for part in sums))


def weighted_gram(columns: Tensor, noise: Tensor) -> Tensor:
    """The lower triangle of `columns' diag(1 / noise) columns`. May overwrite `columns`."""
    if noise.min() == noise.max():
        # Scaling afterwards is quicker, and the rounding no longer depends on the noise.
        return lower_product(columns, columns).double().div_(noise[0])
    columns.mul_(noise.rsqrt().to(columns.dtype)[:, None])
    return lower_product(columns, columns).double()


class Weights:
    """The Gaussian posterior over `[v, beta]`, given a gram matrix and `n_with_prior`.

    Attributes:
        factor: The Cholesky factor of its precision.
    """

    def __init__(self, gram: Tensor, n_with_prior: int) -> None:
        self.n_with_prior = n_with_prior
        precision = gram[:-1, :-1].clone()
        precision.diagonal()[:n_with_prior] += 1
        self.factor, failed = torch.linalg.cholesky_ex(precision)
        self._solve(gram)
        # One test, as each reads back from a GPU.
        if (failed > 0) | ~self.mean.isfinite().all():
            self.factor, _ = cholesky(precision, 1e-14)
            self._solve(gram)
            if not self.mean.isfinite().all():
                raise FactorisationError("The features overflow. Check the kernel's numbers.")

    def _solve(self, gram: Tensor) -> None:
        projected = solve_lower(self.factor, gram[-1, :-1, None])
        self.mean = solve_lower_transposed(self.factor, projected)[:, 0]
        self._misfit = gram[-1, -1] - projected.square().sum()

    @property
    def misfit(self) -> float:
        """`r' C^-1 r`, for the residual r about the trend and the rows' covariance C."""
        return float(self._misfit)

    def covariance(self, dtype: torch.dtype) -> Tensor:
        root = invert_lower(self.factor.to(dtype))
        return mirror_lower(lower_product(root, root))

    def evidence(self, sums: RowSums, *, restricted: bool) -> float:
        """The log evidence, or its bound: at the best beta, or `restricted`, with it integrated."""
        pivots = self.factor.diagonal()
        if not restricted:
            pivots = pivots[: self.n_with_prior]
        of_noise = sums.n_rows * math.log(2 * math.pi) + sums.log_noise + sums.residual_variance
        return -float((of_noise + self.misfit) / 2 + pivots.log().sum())


def fit_noise(prior: Prior, sums: RowSums, n_with_prior: int) -> RowSums:
    """Set the prior's noise to the best for these sums, and return them rescaled to it.

    No further pass is needed, provided that every `lam_i` is that one noise.
    """
    vector = prior.vector(int(sums.n_rows))
    point = vector.get()
    (place,) = np.flatnonzero(vector.roles == "noise")
    old_log_noise = point[place]

    def set_noise(log_noise: float) -> RowSums:
        point[place] = log_noise
        vector.set(point)
        return sums.with_noise_times(math.exp(log_noise - old_log_noise))

    def loss(log_noise: float) -> float:
        rescaled = set_noise(log_noise)
        evidence = Weights(rescaled.gram, n_with_prior).evidence(rescaled, restricted=True)
        log_hyperprior, _ = vector.log_prior()
        return -(evidence + log_hyperprior)

    bounds = vector.lower[place], vector.upper[place]
    return set_noise(minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4}).x)
