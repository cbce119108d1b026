"""The covariance of Vecchia's prediction errors, which keeps the marginals and is valid."""

import numpy as np
import torch
from torch import Tensor

from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp.backends._vecchia.kriging import Estimate, Kriging, weighted_sums

# Up to this many rows, sets of points have much the same neighbours and can share their work.
_FEW_ROWS = 2000


def _error_covariance(
    kriging: Kriging, X: Tensor, neighbours: np.ndarray, weights: Tensor
) -> Tensor:
    """`K(X, X) - W K(N, X) - K(X, N) W' + W C W'` for sets X (b, q, d).

    N are the rows among their `neighbours` (b, q, k), and C is their covariance with noise.
    """
    n_sets, set_size, k = weights.shape
    slots, places = np.unique(neighbours.clip(0), return_inverse=True)
    places = places.reshape(-1, k)
    require_matrix(
        len(slots),
        len(places),
        copies=6,
        what=f"The covariance of {set_size:,} points",
        remedy="Pass fewer, or use sample_paths.",
    )
    rows = kriging.data.take(slots)
    matrix = kriging.prior.covariance.matrix
    noise = kriging.prior.noise_of(rows) + kriging.evidence.jitter
    # C is formed a few columns at a time, and W is applied to it as a sparse matrix.
    columns_of_WC = []
    for part in spans(len(slots), chunk_rows(len(slots))):
        columns = matrix(rows.X, rows.X[part])
        columns[part].diagonal().add_(noise[part])
        columns_of_WC.append(weighted_sums(columns, places, weights.flatten(0, 1)))
    index = torch.from_numpy(places).to(X.device).view(weights.shape)
    W = weights.new_zeros(n_sets, set_size, len(slots)).scatter_add(2, index, weights)
    WC = torch.cat(columns_of_WC, 1).view(W.shape)
    cross = matrix(X.flatten(0, 1), rows.X).view(W.shape)
    half = (WC / 2 - cross) @ W.mT
    return matrix(X, X) + half + half.mT


def joint_moments(
    kriging: Kriging, X: Tensor, estimate: Estimate, neighbours: np.ndarray
) -> tuple[Tensor, Tensor]:
    """As `Posterior.joint`, from the `estimate` at all the points of X (..., q, d) in one row."""
    shape = X.shape[:-1]
    sets = X.reshape(-1, *X.shape[-2:])
    n_sets, set_size = sets.shape[:2]
    mean = estimate.mean.reshape(shape)
    if set_size == 1:
        return mean, estimate.variance.reshape(*shape, 1)

    weights = estimate.weights.unflatten(0, (n_sets, set_size))
    neighbours = neighbours.reshape(weights.shape)
    n_rows = len(kriging.data.y)
    at_once = max(chunk_rows(n_rows) // set_size, 1) if n_rows <= _FEW_ROWS else 1
    of_errors = [
        _error_covariance(kriging, sets[part], neighbours[part], weights[part])
        for part in spans(n_sets, at_once)
    ]
    trend_root = estimate.trend_root.unflatten(0, shape)
    return mean, torch.cat(of_errors).reshape(*shape, -1) + trend_root @ trend_root.mT
