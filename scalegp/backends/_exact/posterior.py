"""The exact GP's algebra (Rasmussen and Williams, 2006, sections 2.2, 2.7 and 5.4).

With `L L' = K + noise`, everything follows from the whitened trend columns `L^-1 H = Q R` and the
whitened residual `L^-1 (y - H beta)`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from scalegp._bases.prior_paths import PriorPaths, normal_like
from scalegp._data.rows import Batch, Rows
from scalegp._data.samples import places_of
from scalegp._numerics.linalg import (
    add_diagonal,
    cholesky,
    invert_lower,
    solve_lower,
    solve_lower_transposed,
    try_cholesky,
)
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.memory import require_matrix, spans
from scalegp.backends._base import Paths, Posterior
from scalegp.backends._few_points import QuickKernel
from scalegp.backends._problem import Prior
from scalegp.kernels._stationary import RadialCovariance

_BAND_ROWS = 256
# Every part of a kernel keeps matrices of its own for its gradient. Beyond this many rows, such a
# kernel is evaluated a second time instead, so that memory does not grow with its parts.
_GRAPHS_UP_TO = 1000


def require_dense(n_rows: int, device: torch.device, copies: int) -> None:
    """Refuse an exact GP whose matrices would not fit."""
    require_matrix(
        n_rows,
        n_rows,
        copies=copies,
        what=f"The exact backend on {n_rows:,} rows",
        remedy='Use backend="auto", or one that scales: "vecchia", "svgp", "vfe" or "rff".',
        device=device,
    )


def _factorise(
    prior: Prior, data: Batch, bands: list[Tensor] | None = None
) -> tuple[Tensor, float]:
    """The factor of `K + noise`, and its jitter. Fills the lower triangle only, band by band."""
    matrix = data.X.new_empty(len(data.X), len(data.X))
    for part in spans(len(data.X), _BAND_ROWS):
        band = prior.covariance.matrix(data.X[part], data.X[: part.stop])
        matrix[part, : part.stop] = band.detach()
        if bands is not None:
            bands.append(band)
    matrix.diagonal().add_(prior.noise_of(data).detach())
    return cholesky(matrix)


@dataclass(frozen=True)
class Whitened:
    """Generalised least squares for the trend, given the factor L."""

    Q: Tensor
    R: Tensor
    coefficients: Tensor
    residual: Tensor
    log_evidence: float

    @classmethod
    def solve(cls, prior: Prior, data: Batch, factor: Tensor) -> "Whitened":
        columns = solve_lower(factor, torch.cat([prior.trend(data.X), data.y[:, None]], 1))
        Q, R = torch.linalg.qr(columns[:, :-1])
        along = Q.T @ columns[:, -1]
        residual = columns[:, -1] - Q @ along
        fit = residual @ residual + len(residual) * math.log(2 * math.pi)
        coefficients = solve_lower_transposed(R.T, along[:, None])[:, 0]
        return cls(Q, R, coefficients, residual, -float(fit / 2 + factor.diagonal().log().sum()))

    @property
    def restricted_evidence(self) -> float:
        """The evidence with the trend integrated out under a flat prior (REML)."""
        return self.log_evidence - float(self.R.diagonal().abs().log().sum())


def dense_evidence(prior: Prior, data: Batch) -> float:
    """The restricted log evidence."""
    with torch.no_grad():
        return Whitened.solve(prior, data, _factorise(prior, data)[0]).restricted_evidence


def dense_objective(prior: Prior, data: Batch, vector: ParameterVector) -> tuple[float, np.ndarray]:
    """The restricted log evidence and its gradient, `tr((A A' - C^-1) dC) / 2`.

    `A = L^-T [Q, residual]`. Only the lower triangle of `C^-1` is formed, one band at a time.
    """
    keeps_graphs = isinstance(prior.covariance, RadialCovariance) or len(data.y) <= _GRAPHS_UP_TO
    bands: list[Tensor] = []
    with torch.set_grad_enabled(keeps_graphs):
        factor, _ = _factorise(prior, data, bands if keeps_graphs else None)
    whitened = Whitened.solve(prior, data, factor)
    inverse = invert_lower(factor)
    del factor
    A = inverse.T @ torch.cat([whitened.Q, whitened.residual[:, None]], 1)
    weights, noise_weight = [], A.new_zeros(())
    gradient = np.zeros(vector.size)
    for part in spans(len(A), _BAND_ROWS):
        below = inverse[part.start :]
        weight = (A[part] @ A[: part.stop].T).addmm_(
            below[:, part].T, below[:, : part.stop], alpha=-1
        )
        # Entries left of the diagonal block stand for their mirror images too.
        noise_weight += weight[:, part].mul_(0.5).trace()
        if keeps_graphs:
            weights.append(weight)
        else:
            band = prior.covariance.matrix(data.X[part], data.X[: part.stop])
            gradient += vector.gradient([band], [weight])
    gradient += vector.gradient([*bands, prior.noise()], [*weights, noise_weight])
    return whitened.restricted_evidence, gradient


class DensePosterior(Posterior):
    """The exact posterior. It keeps the training rows and their n x n factor."""

    def __init__(self, prior: Prior, data: Batch, factor: Tensor, jitter: float) -> None:
        self.prior, self.data, self.factor, self.jitter = prior, data, factor, jitter
        self.count = len(data.y)
        self.whitened = Whitened.solve(prior, data, factor)
        self.coefficients = self.whitened.coefficients
        self.log_evidence = self.whitened.log_evidence
        self._weights = solve_lower_transposed(factor, self.whitened.residual[:, None])[:, 0]

    @classmethod
    def condition(cls, prior: Prior, data: Batch) -> "DensePosterior":
        require_dense(len(data.y), data.X.device, copies=3)
        return cls(prior, data, *_factorise(prior, data))

    @property
    def width(self) -> int:
        return self.count

    def mean(self, X: Tensor) -> Tensor:
        return self._mean(X, self.prior.covariance.matrix(X, self.data.X))

    def _mean(self, X: Tensor, cross: Tensor) -> Tensor:
        return cross @ self._weights + self.prior.trend(X) @ self.coefficients

    def _parts(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, and roots of the variance that the rows remove and that the trend adds."""
        flat = X.reshape(-1, X.shape[-1])
        cross = self.prior.covariance.matrix(flat, self.data.X)
        explained = solve_lower(self.factor, cross.T).T
        trend = solve_lower(self.whitened.R.T, self.prior.trend(flat).T).T
        added = trend - explained @ self.whitened.Q
        shape = X.shape[:-1]
        mean = self._mean(flat, cross).reshape(shape)
        return mean, explained.unflatten(0, shape), added.unflatten(0, shape)

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        mean, explained, added = self._parts(X)
        unconditioned = self.prior.covariance.diagonal(X)
        return mean, unconditioned - explained.square().sum(-1) + added.square().sum(-1)

    @cached_property
    def _quick(self) -> QuickKernel | None:
        return QuickKernel.of(self.prior, self.data.X)

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._quick is None:
            return None
        (cross, trend), Q, R = self._quick(X), self.whitened.Q.numpy(), self.whitened.R.numpy()
        explained = solve_lower(self.factor, torch.from_numpy(cross.T)).numpy()
        variance = self._quick.variance - np.vecdot(explained.T, explained.T)
        if len(R):
            added = lapack.dtrtrs(R, trend.T, trans=1)[0] - Q.T @ explained
            variance += np.vecdot(added.T, added.T)
        return cross @ self._weights.numpy() + trend @ self.coefficients.numpy(), variance

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        mean, explained, added = self._parts(X)
        unconditioned = self.prior.covariance.matrix(X, X)
        return mean, unconditioned - explained @ explained.mT + added @ added.mT

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """A prior draw, plus the posterior mean given the rows less that draw (Matheron's rule)."""
        prior, data, (Q, R) = self.prior, self.data, (self.whitened.Q, self.whitened.R)
        unconditioned = PriorPaths(prior.covariance, data.X, n_samples, rng)
        observed = unconditioned.observed(data.X, prior.noise_of(data) + self.jitter, rng)
        trend = normal_like(Q, (len(R), n_samples), rng)
        residual = self.whitened.residual[:, None] - solve_lower(self.factor, observed) - Q @ trend
        weights = solve_lower_transposed(self.factor, residual)
        coefficients = self.coefficients[:, None] + solve_lower_transposed(R.T, trend)

        def draw(X: Tensor) -> Tensor:
            update = prior.covariance.matrix(X, data.X) @ weights
            return unconditioned(X) + update + prior.trend(X) @ coefficients

        return draw

    @property
    def training_rows(self) -> Batch:
        return self.data

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """From the diagonal of `C^-1`, less what estimating the trend takes (Dubrule, 1983)."""
        if rows is None:
            require_dense(self.count, self.factor.device, copies=2)
            places: slice | np.ndarray = slice(None)
            inverse = invert_lower(self.factor)
        else:
            require_dense(self.count, self.factor.device, copies=3)
            places = places_of(rows, self.data)
            units = np.zeros((self.count, len(places)))
            units[places, np.arange(len(places))] = 1
            inverse = solve_lower(self.factor, torch.from_numpy(units).to(self.factor))
        of_trend = (self.whitened.Q.T @ inverse).square().sum(0)
        variance = 1 / (inverse.square_().sum(0) - of_trend)
        return self.data.y[places] - self._weights[places] * variance, variance

    def update(self, rows: Rows) -> "DensePosterior":
        """Extends the factor in O(n^2) a row, unless the new rows need more jitter."""
        old, total = self.count, self.count + rows.count
        require_dense(total, self.factor.device, copies=3)
        new, covariance = rows.load(), self.prior.covariance
        data = self.data.join(new)
        side = solve_lower(self.factor, covariance.matrix(new.X, self.data.X).T).T
        unconditioned = add_diagonal(
            covariance.matrix(new.X, new.X), self.prior.noise_of(new) + self.jitter
        )
        corner = try_cholesky(unconditioned - side @ side.T, scale=unconditioned.diagonal())
        if corner is None:
            return self.condition(self.prior, data)
        factor = self.factor.new_zeros(total, total).T
        factor[:old, :old], factor[old:, :old], factor[old:, old:] = self.factor, side, corner
        return DensePosterior(self.prior, data, factor, self.jitter)

    def state(self) -> dict[str, Tensor]:
        return self.data._asdict()
