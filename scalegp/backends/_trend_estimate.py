"""The trend's coefficients by generalised least squares, and the evidence that goes with them.

For `y ~ N(H beta, C)` and any W with `W'W = C^-1` (Rasmussen and Williams, 2006, section 2.7):

    F F' = (W H)'(W H),      beta = (F F')^-1 (W H)'(W y),      misfit = |W (y - H beta)|^2
    log evidence = -(misfit + log det C + n log 2 pi) / 2

Integrating beta out under a flat prior subtracts `log det F` (REML; Harville, 1974). A normal
prior on beta enters as a few more rows of `W [H, y]`, and the same subtraction integrates it out.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._data.trend import Trend
from scalegp._numerics.linalg import cholesky, solve_lower, solve_lower_transposed
from scalegp.backends._prior import Prior


def trend_and_target(prior: Prior, data: Batch) -> Tensor:
    """The columns `[H, y]`, (n, p + 1)."""
    return torch.cat([prior.trend(data.X), data.y[:, None]], 1)


def log_density(misfit: float, log_determinant: float, n_rows: float) -> float:
    """Of a normal vector, from its squared whitened residual and its covariance's determinant."""
    return -float(misfit + log_determinant + n_rows * math.log(2 * math.pi)) / 2


@dataclass(frozen=True)
class TrendEstimate:
    """In internal units.

    Attributes:
        trend_factor: F, (p, p), a lower-triangular root of the coefficients' precision.
        coefficients: beta, (p,).
        log_evidence: At those coefficients.
    """

    trend_factor: Tensor
    coefficients: Tensor
    log_evidence: float

    @property
    def restricted(self) -> float:
        """The log evidence with the trend integrated out."""
        return self.log_evidence - float(self.trend_factor.diagonal().abs().log().sum())

    def reported(self, trend: Trend) -> float:
        """A posterior's log evidence. A flat prior has no scale, so it cannot be integrated out."""
        return self.restricted if trend.has_prior else self.log_evidence


def from_gram(trend: Trend, gram: Tensor, log_determinant: float, n_rows: float) -> TrendEstimate:
    """From the gram matrix (p + 1, p + 1) of `W [H, y]`, where the columns were never kept."""
    prior_rows = trend.prior_rows(gram)
    precision = (gram + prior_rows.T @ prior_rows)[:-1, :-1]
    factor = cholesky(precision)[0] if len(precision) > 0 else precision
    along = solve_lower(factor, gram[:-1, -1:])[:, 0]
    misfit = float(gram[-1, -1] - along.square().sum())
    coefficients = solve_lower_transposed(factor, along[:, None])[:, 0]
    return TrendEstimate(factor, coefficients, log_density(misfit, log_determinant, n_rows))
