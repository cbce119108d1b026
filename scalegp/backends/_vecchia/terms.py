"""Each summand of the kernel, kriged from a point's neighbours N (Matheron's factorial kriging).

With the summand's kernel k, the neighbours' whole covariance C, and beta and F as in `kriging.py`:

    w = C^-1 k(N, x),      mean = w'(y_N - H_N beta)
    variance = k(x, x) - w' k(N, x) + |F^-1 H_N' w|^2
"""

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import solve_lower
from scalegp.backends._trend_estimate import trend_and_target
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.kriging import Kriging


def _of_summands(kriging: Kriging, X: Tensor, neighbours: np.ndarray) -> tuple[Tensor, Tensor]:
    """The means and variances (q, t)."""
    near = kriging.data.take(neighbours)
    summands = kriging.prior.covariance.summands()
    factors = kriging.factors(neighbours)
    cross = torch.cat([summand.matrix(near.X, X[:, None]) for summand in summands], -1)
    explained = solve_lower(factors, cross)
    columns = trend_and_target(kriging.prior, kriging.data.take(neighbours.ravel()))
    kriged = explained.mT @ solve_lower(factors, columns.unflatten(0, neighbours.shape))
    kriged_trend = kriged[..., :-1]
    means = kriged[..., -1] - kriged_trend @ kriging.evidence.coefficients
    of_trend = solve_lower(kriging.evidence.trend_factor, kriged_trend.mT).square().sum(1)
    unconditioned = torch.stack([summand.diagonal(X) for summand in summands], 1)
    return means, unconditioned - explained.square().sum(1) + of_trend


def kriged_terms(kriging: Kriging, X: Tensor, neighbours: np.ndarray) -> tuple[Tensor, Tensor]:
    """As `Posterior.terms`, at X (q, d) from the rows `neighbours` (q, k), which may end in -1."""
    trend = kriging.prior.trend(X)
    means = X.new_empty(len(X), 1 + len(kriging.prior.covariance.summands()))
    variances = torch.empty_like(means)
    means[:, 0] = trend @ kriging.evidence.coefficients
    variances[:, 0] = solve_lower(kriging.evidence.trend_factor, trend.T).square().sum(0)
    # Points in gaps have more neighbours, and the others need not pay for matrices of that size.
    counts = (neighbours >= 0).sum(1)
    for count in np.unique(counts):
        alike = np.flatnonzero(counts == count)
        for part in solvers.block_spans(neighbours[alike, :count], X.device):
            points = alike[part]
            moments = _of_summands(kriging, X[points], neighbours[points, :count])
            means[points, 1:], variances[points, 1:] = moments
    return means, variances
