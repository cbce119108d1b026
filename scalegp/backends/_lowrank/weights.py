"""The Bayesian linear model that RFF, FITC, VFE and SVGP share.

    y_i = phi_i'v + h_i'beta + noise of variance lam_i,     v ~ N(0, I),  beta flat or N(0, I)

`phi` are the basis's features, `h` the trend's columns, and `t_i = k(x_i, x_i) - |phi_i|^2` is the
residual variance, which the features miss. FITC adds `t_i` to `lam_i` (Snelson and Ghahramani,
2006); VFE subtracts `t_i / (2 lam_i)` from the evidence (Titsias, 2009). The rows enter through
sums only.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._numerics.linalg import (
    FactorisationError,
    cholesky,
    invert_lower,
    lower_product,
    mirror_lower,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._numerics.parameters import Parameter, ParameterVector
from scalegp._runtime.memory import chunk_rows
from scalegp._runtime.progress import UNRECORDED, Entry, Tick, no_tick
from scalegp._table.rows import Batch, Rows, Sums
from scalegp.backends._base import trend_and_target
from scalegp.backends._problem import Prior, Problem

# As a share of y's variance. Below it the sums would lose their digits.
NOISE_FLOOR = 1e-6
PROBE_ROWS = 1024
# The largest relative error that float32 may cause in a variance.
FLOAT32_ERROR = 0.02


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
        return torch.cat([features, trend_and_target(self.prior, batch).to(features.dtype)], 1)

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
                raise FactorisationError(
                    "The features overflow. Check the kernel's hyperparameters."
                )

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


def gram_error(coarse: Tensor, fine: Tensor, copies: float) -> float:
    """The worst relative error in a variance, from `copies` chunks with these lower grams."""
    # Over the chunks of a whole pass, the sums grow linearly and their errors as a random walk.
    error = mirror_lower(coarse - fine) * math.sqrt(copies)
    whole_gram = torch.nn.functional.pad(fine * copies, (0, 1, 0, 1))  # with targets of 0
    factor = Weights(whole_gram, len(fine)).factor
    relative = solve_lower(factor, solve_lower(factor, error).T)
    # The spectral norm of a random symmetric matrix, from its Frobenius norm.
    return 2 * float(relative.norm()) / math.sqrt(len(fine))


def targets_fit_float32(y: Tensor, noise: Tensor) -> bool:
    """Whether the residuals survive in sums of squares, which a steep trend can dwarf."""
    rounding = 4 * torch.finfo(torch.float32).eps
    return float((y.square() / noise).mean()) * rounding < FLOAT32_ERROR


def float32_is_safe(linear: LinearModel, sample: Batch, n_rows: int) -> bool:
    """Whether the errors of float32 features would not matter, in a pass over `n_rows` rows."""
    probe = sample.take(slice(PROBE_ROWS))
    coarse = linear.basis.features(probe.X, torch.float32)
    fine = linear.basis.features(probe.X, torch.float64)
    noise, _ = linear.noise_terms(probe, linear.basis.residual_variance(probe.X, fine))
    residual_error = ((coarse.square().sum(1) - fine.square().sum(1)) / noise).abs().mean()

    coarse *= noise.rsqrt().float()[:, None]
    fine *= noise.rsqrt()[:, None]
    n_probes = n_rows / len(noise)
    error = gram_error(lower_product(coarse, coarse), lower_product(fine, fine), n_probes)
    features_survive = error < FLOAT32_ERROR and float(residual_error) < FLOAT32_ERROR
    return features_survive and targets_fit_float32(probe.y, noise)


@dataclass(frozen=True)
class Learnable:
    """`make_basis` gives the basis at the current parameters, for features of some precision.

    `basis_parameters` are its own, such as inducing points. `absorbs` is as for `LinearModel`.
    """

    prior: Prior
    make_basis: Callable[[torch.dtype], Basis]
    absorbs: bool
    basis_parameters: list[Parameter] = field(default_factory=list)

    def at(self, dtype: torch.dtype) -> LinearModel:
        """The model at the current parameters."""
        return LinearModel(self.prior, self.make_basis(dtype), self.absorbs)

    def vector(self, problem: Problem) -> ParameterVector:
        """All that there is to learn: the prior, the likelihood's parameters and the basis."""
        of_likelihood = problem.observations.parameters()
        return self.prior.vector(problem.rows.count, *of_likelihood, *self.basis_parameters)

    def noise_follows_from_sums(self, problem: Problem) -> bool:
        """Whether a free noise is the same in every row, so that one pass gives the best one."""
        return self.prior.noise.free and not self.absorbs and not problem.has_known_noise

    @torch.no_grad()
    def safe_dtype(self, precision: str, problem: Problem, sample: Batch) -> torch.dtype:
        """Float32 if the job is large, and a `sample` shows that its errors would not matter."""
        if precision == "float64":
            return torch.float64
        linear = self.at(torch.float32)
        n_rows = problem.rows.count
        is_large = n_rows * linear.basis.size**2 >= problem.tuning.low_rank.float32_from
        return (
            torch.float32 if is_large and float32_is_safe(linear, sample, n_rows) else torch.float64
        )
