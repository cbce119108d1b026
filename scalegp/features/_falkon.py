"""Falkon (Rudi, Carratino and Rosasco, 2017): Nyström ridge regression by conjugate gradients.

With n rows, M landmarks and the whitener `W = chol(K_MM)^-1`, it solves

    (W K_Mn K_nM W' + alpha I) b = W K_Mn y,   and   f(x) = k(x, Z) W' b.

The preconditioner is the same matrix with `K_MM D K_MM` in place of `K_Mn K_nM`, as if the rows lay
on the landmarks. The paper has `D = n / M` for uniform landmarks. Here D counts the rows nearest to
each landmark, which suits landmarks however they were chosen.
"""

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from scalegp._numerics.linalg import (
    add_diagonal,
    cholesky,
    lower_product,
    solve_lower,
    solve_lower_transposed,
)
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import chunk_rows
from scalegp.features._product import KernelExpansion, Solution

_ROWS_PER_LANDMARK = 16


def _rows_near_landmarks(expansion: KernelExpansion, X: np.ndarray) -> Tensor:
    """The diagonal (M,) of D, estimated from a sample of X (n, d). It sums to n."""
    n_landmarks = len(expansion.points)
    n_sampled = min(len(X), _ROWS_PER_LANDMARK * n_landmarks)
    chosen = np.random.default_rng(0).choice(len(X), n_sampled, replace=False)
    sample = expansion.scaling.encode(as_tensor(X[chosen]))

    # Nearness is measured in length scales.
    landmarks = expansion.covariance.coordinates(expansion.points)
    chunks = expansion.covariance.coordinates(sample).split(chunk_rows(n_landmarks))
    nearest = torch.cat([torch.cdist(chunk, landmarks).argmin(1) for chunk in chunks])

    # The half keeps some weight on a landmark that the sample missed.
    counts = nearest.bincount(minlength=n_landmarks).double() + 0.5
    return counts * len(X) / counts.sum()


def _preconditioner(whitener: Tensor, row_counts: Tensor, alpha: float) -> LinearOperator:
    """Multiplies by `(L' D L + alpha I)^-1`, where `L = W^-1` holds the landmarks' features."""
    size = len(whitener)
    features = solve_lower(whitener, torch.eye(size, dtype=whitener.dtype))
    features *= row_counts.sqrt()[:, None]
    factor, _ = cholesky(add_diagonal(lower_product(features, features), alpha))

    def solve(vector: np.ndarray) -> np.ndarray:
        halfway = solve_lower(factor, as_tensor(vector)[:, None])
        return solve_lower_transposed(factor, halfway)[:, 0].numpy()

    return LinearOperator((size, size), solve, dtype=float)


def solve_falkon(
    expansion: KernelExpansion,
    whitener: Tensor,
    X: np.ndarray,
    targets: Tensor,
    *,
    alpha: float,
    tol: float,
    max_iter: int,
) -> Solution:
    """Fit `targets` (n, t) at X (n, d). Each iteration is one pass over X, for one target."""
    size = len(whitener)
    n_passes = 0

    def multiply(vector: np.ndarray) -> np.ndarray:
        nonlocal n_passes
        n_passes += 1
        weights = whitener.T @ as_tensor(vector)
        total = sum(tile.T @ (tile @ weights) for _, tile in expansion.tiles(X))
        return (whitener @ total).numpy() + alpha * vector

    system = LinearOperator((size, size), multiply, dtype=float)
    preconditioner = _preconditioner(whitener, _rows_near_landmarks(expansion, X), alpha)
    right_sides = whitener @ sum(tile.T @ targets[part] for part, tile in expansion.tiles(X))

    solutions = []
    converged = True
    for right in right_sides.T:
        solution, status = cg(system, right.numpy(), rtol=tol, maxiter=max_iter, M=preconditioner)
        solutions.append(solution)
        if status != 0:
            converged = False
    return Solution(
        weights=whitener.T @ as_tensor(solutions).T,
        n_iterations=max(n_passes // len(solutions), 1),
        converged=converged,
    )
