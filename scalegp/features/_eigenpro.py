"""EigenPro (Ma and Belkin, 2019): exact kernel ridge by preconditioned stochastic gradients.

It interpolates y with the kernel `K + alpha I`. A few large eigenvalues would force short steps.
So with the leading eigenpairs (l_i, v_i) among a sample S of the rows, each step on a batch B is

    w_B -= rate g,      w_S += rate V D V' K_SB g,      D_i = (1 - l_last / l_i) / l_i

where g are the batch's residuals. That lowers all those eigenvalues to the last of them.
"""

import numpy as np
import torch
from torch import Tensor

from scalegp._runtime.memory import chunk_rows, spans
from scalegp.features._product import KernelExpansion, Solution

_SAMPLE_ROWS = 3000
# The eigenvectors of a sample hold for all the rows only as far as this share of its size.
_SHARE_OF_DIRECTIONS = 0.1


def solve_eigenpro(
    expansion: KernelExpansion,
    targets: Tensor,
    *,
    alpha: float,
    tol: float,
    max_iter: int,
    rng: np.random.Generator,
) -> Solution:
    """Fit `targets` (n, t) at the expansion's own points. An iteration is a pass over them."""
    points, covariance = expansion.points, expansion.covariance
    n_rows = len(points)

    def penalised(rows: np.ndarray) -> Tensor:
        """Those rows of `K + alpha I`."""
        tile = covariance.matrix(points[rows], points)
        tile[np.arange(len(rows)), rows] += alpha
        return tile

    sample = rng.choice(n_rows, min(n_rows, _SAMPLE_ROWS), replace=False)
    among_sample = covariance.matrix(points[sample], points[sample])
    among_sample.diagonal().add_(alpha)
    values, vectors = torch.linalg.eigh(among_sample)
    count = 1 + int(_SHARE_OF_DIRECTIONS * len(sample))
    values, vectors = values[-count:], vectors[:, -count:]
    damping = (1 - values[0] / values) / values

    # The longest stable step depends on the diagonal and the top eigenvalue that are left.
    diagonal = covariance.diagonal(points) + alpha
    for part in spans(n_rows, chunk_rows(len(sample))):
        along = covariance.matrix(points[part], points[sample]) @ vectors
        diagonal[part] -= along.square() @ damping
    largest, top = float(diagonal.max()), 2 * float(values[0]) / len(sample)
    batch_size = int(np.clip(largest / top, 1, chunk_rows(n_rows)))
    rate = 1 / (largest + (batch_size - 1) * top)

    weights = torch.zeros_like(targets)
    for n_passes in range(1, max_iter + 1):
        squares = 0.0
        order = rng.permutation(n_rows)
        for part in spans(n_rows, batch_size):
            rows = order[part]
            tile = penalised(rows)
            residuals = tile @ weights - targets[rows]
            along = vectors.T @ (tile[:, sample].T @ residuals)
            weights[rows] -= rate * residuals
            weights[sample] += rate * vectors @ (damping[:, None] * along)
            squares += float(residuals.square().sum())
        if squares <= (tol * float(targets.norm())) ** 2:
            return Solution(weights, n_passes, converged=True)
    return Solution(weights, max_iter, converged=False)
