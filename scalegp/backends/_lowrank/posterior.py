"""The linear-Gaussian prior that RFF, FITC, VFE and SVGP share.

    y_i = phi_i'v + h_i'beta + noise of variance lam_i,     v ~ N(0, I),  beta flat

`phi` are the basis's features, `h` the trend's columns, and `t_i = k(x_i, x_i) - |phi_i|^2` is the
variance that the features leave out. FITC adds `t_i` to `lam_i` (Snelson and Ghahramani, 2006);
VFE subtracts `t_i / (2 lam_i)` from the evidence (Titsias, 2009). The rows enter through sums only.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.nystrom import NystromBasis
from scalegp._bases.prior_paths import normal_like
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.linalg import (
    FactorisationError,
    cholesky,
    invert_lower,
    lower_product,
    mirror_lower,
    times_lower_transposed,
)
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._base import Paths, Posterior
from scalegp.backends._few_points import QuickKernel
from scalegp.backends._problem import Prior

NOISE_FLOOR = 1e-6


class RowSums(NamedTuple):
    """`gram` is the lower triangle of `sum a a' / lam`, for `a = [phi, h, y]`."""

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
        return max(1024, 2 * chunk_rows(self.basis.size, self.prior.scaling.device))

    def floored_noise(self, batch: Batch) -> Tensor:
        noise = self.prior.noise_of(batch)
        # The floor passes gradients, or a learned noise that reached it could never leave.
        return noise + (NOISE_FLOOR - noise).clamp_min(0).detach()

    def noise_terms(self, batch: Batch, residual_variance: Tensor) -> tuple[Tensor, Tensor]:
        """`lam_i`, and the part of `t_i` that is charged to the evidence."""
        noise = self.floored_noise(batch)
        return (
            (noise + residual_variance, torch.zeros_like(noise))
            if self.absorbs
            else (noise, residual_variance)
        )

    def columns(self, batch: Batch, features: Tensor) -> Tensor:
        """`[phi, h, y]`, in the precision of the features."""
        rest = torch.cat([self.prior.trend(batch.X), batch.y[:, None]], 1)
        return torch.cat([features, rest.to(features.dtype)], 1)

    @torch.no_grad()
    def chunk_sums(self, dtype: torch.dtype, batch: Batch) -> Sums:
        features = self.basis.features(batch.X, dtype)
        noise, charged = self.noise_terms(batch, self.basis.residual_variance(batch.X, features))
        gram = weighted_gram(self.columns(batch, features), noise)
        return gram, noise.log().sum(), (charged / noise).sum(), noise.new_tensor(len(noise))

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
    """The Gaussian posterior over `[v, beta]`, given a gram matrix and the number of features."""

    def __init__(self, gram: Tensor, n_features: int) -> None:
        precision = gram[:-1, :-1].clone()
        precision.diagonal()[:n_features] += 1
        self.factor, failed = torch.linalg.cholesky_ex(precision)
        if failed:
            self.factor, _ = cholesky(precision, 1e-14)
        projected = torch.linalg.solve_triangular(self.factor, gram[-1, :-1, None], upper=False)
        self.mean = torch.linalg.solve_triangular(self.factor.T, projected, upper=True)[:, 0]
        if not self.mean.isfinite().all():
            raise FactorisationError("The features overflow. Check the kernel's numbers.")
        self.misfit = float(gram[-1, -1] - projected.square().sum())
        self.n_features = n_features

    def covariance(self, dtype: torch.dtype) -> Tensor:
        root = invert_lower(self.factor.to(dtype))
        return mirror_lower(lower_product(root, root))

    def evidence(self, sums: RowSums, *, restricted: bool) -> float:
        """The log evidence, or its bound: at the best `beta`, or with it integrated out."""
        pivots = self.factor.diagonal()[: None if restricted else self.n_features]
        noise = sums.n_rows * math.log(2 * math.pi) + sums.log_noise + sums.residual_variance
        return -float((noise + self.misfit) / 2 + pivots.log().sum())


def fit_noise(prior: Prior, sums: RowSums, n_features: int) -> RowSums:
    """Set the prior's noise to the best for these sums, and return them rescaled to it.

    No further pass is needed, provided that every `lam_i` is that one noise.
    """
    vector = prior.vector(int(sums.n_rows))
    point, (entry,) = vector.get(), np.flatnonzero(vector.roles == "noise")
    start = point[entry]

    def loss(log_noise: float) -> float:
        point[entry] = log_noise
        vector.set(point)
        scaled = sums.with_noise_times(math.exp(log_noise - start))
        evidence = Weights(scaled.gram, n_features).evidence(scaled, restricted=True)
        return -(evidence + vector.log_prior()[0])

    bounds = (vector.lower[entry], vector.upper[entry])
    point[entry] = minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4}).x
    vector.set(point)
    return sums.with_noise_times(math.exp(point[entry] - start))


class WeightPosterior(Posterior):
    """Its size does not depend on the number of rows."""

    def __init__(self, linear: LinearModel, sums: RowSums) -> None:
        self.linear, self.sums = linear, sums
        self.prior, self.count = linear.prior, int(sums.n_rows)
        weights = Weights(sums.gram, linear.basis.size)
        # The covariance of the weights is `root' root`.
        self._mean, self._root = weights.mean, invert_lower(weights.factor)
        self.coefficients = weights.mean[linear.basis.size :]
        self.log_evidence = weights.evidence(sums, restricted=False)

    @property
    def width(self) -> int:
        return len(self._mean)

    def _parts(self, X: Tensor) -> tuple[Tensor, Tensor]:
        features = self.linear.basis.features(X)
        return features, torch.cat([features, self.prior.trend(X)], -1)

    def mean(self, X: Tensor) -> Tensor:
        return self._parts(X)[1] @ self._mean

    def _moments(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        return columns @ self._mean, times_lower_transposed(columns, self._root).square().sum(-1)

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        features, columns = self._parts(X)
        mean, variance = self._moments(columns)
        return mean, variance + self.linear.basis.residual_variance(X, features)

    @cached_property
    def _quick(self) -> tuple[QuickKernel, np.ndarray] | None:
        basis = self.linear.basis
        if isinstance(basis, NystromBasis) and (kernel := QuickKernel.of(self.prior, basis.points)):
            return kernel, basis.whitener.numpy()
        return None

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._quick is None:
            return None
        kernel, whitener = self._quick
        cross, trend = kernel(X)
        features = cross @ whitener.T
        columns = np.concatenate([features, trend], 1)
        root, residual_variance = (
            columns @ self._root.numpy().T,
            kernel.variance - np.vecdot(features, features),
        )
        return columns @ self._mean.numpy(), np.vecdot(root, root) + np.maximum(
            residual_variance, 0
        )

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        features, columns = self._parts(X)
        root = times_lower_transposed(columns, self._root)
        covariance = root @ root.mT
        if (target := self.linear.basis.target) is not None:
            covariance = covariance + (target.matrix(X, X) - features @ features.mT)
        return columns @ self._mean, covariance

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """Drawn weights, plus a draw of the part of the prior that the features leave out."""
        noise = normal_like(self._mean, (self.width, n_samples), rng)
        weights = self._mean[:, None] + self._root.T @ noise
        residual_variance = self.linear.basis.residual_paths(n_samples, rng)

        def draw(X: Tensor) -> Tensor:
            features, columns = self._parts(X)
            return columns @ weights + residual_variance(X, features)

        return draw

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """From each row's leverage, as in linear regression."""
        assert rows is not None
        results = []
        for part in spans(len(rows.y), self.linear.chunk):
            batch = rows.take(part)
            features, columns = self._parts(batch.X)
            residual_variance = self.linear.basis.residual_variance(batch.X, features)
            noise, charged = self.linear.noise_terms(batch, residual_variance)
            mean, variance = self._moments(columns)
            rest = 1 - variance / noise
            if rest.min() < -0.01 or len(rows.y) > self.count:
                raise ValueError(
                    "These are not the training rows, so they cannot be left out. For held-out "
                    "rows, use evaluate."
                )
            rest = rest.clamp_min(1e-12)
            results.append((batch.y - (batch.y - mean) / rest, noise / rest + charged))
        mean, variance = (torch.cat(parts) for parts in zip(*results, strict=True))
        return mean, variance

    @property
    def upper_bound(self) -> float:
        """What the exact log evidence cannot exceed (Titsias, 2014), for VFE's sums."""
        size, sums = self.linear.basis.size, self.sums
        misfits = [Weights(sums.gram / (1 + t), size).misfit for t in (0, sums.residual_variance)]
        return self.log_evidence + (float(sums.residual_variance) + misfits[0] - misfits[1]) / 2

    def update(self, rows: Rows) -> "WeightPosterior":
        added = self.linear.sums(rows, torch.float64)
        total = RowSums(*(old + new for old, new in zip(self.sums, added, strict=True)))
        return WeightPosterior(self.linear, total)

    def state(self) -> dict[str, Tensor]:
        return self.linear.basis.state() | dict(
            zip(("gram", "log_noise", "left_out", "n_rows"), self.sums, strict=True)
        )
