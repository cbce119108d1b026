"""Doubly stochastic gradients (Dai and others, 2014): each step draws rows and frequencies anew.

    f <- (1 - rate alpha / n) f - rate mean_i[(f(x_i) - y_i) phi(x_i)'phi(.)]

The Fourier features phi make that step unbiased for the exact kernel's. The answer is the mean of f
over the later half of the steps, and its error falls as the root of their number at best.
"""

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import FourierBasis, FourierDraw
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.features._product import Solution
from scalegp.kernels._covariance import Covariance

_BATCH_ROWS = 4096
_FEATURES_A_STEP = 256
_EIGENVALUE_ROWS = 500
# It has converged if the last half of its steps lowered the squared error by less than this share.
_LEVELLED = 0.05


def evaluate(basis: FourierBasis, points: Tensor, weights: Tensor) -> Tensor:
    """At standardised points (n, d)."""
    parts = spans(len(points), chunk_rows(basis.size))
    return torch.cat([basis.features(points[part]) @ weights for part in parts])


def solve_doubly_stochastic(
    covariance: Covariance,
    points: Tensor,
    targets: Tensor,
    *,
    alpha: float,
    max_iter: int,
    rng: np.random.Generator,
) -> tuple[FourierBasis, Solution]:
    """All the features that were drawn, and their weights for `targets` (n, t) at the points."""
    spectrum = covariance.spectrum()
    if spectrum is None:
        raise ValueError(
            'solver="doubly_stochastic" needs a kernel with a spectral density. Use "eigenpro".'
        )
    n_rows = len(points)
    few = points[rng.choice(n_rows, min(n_rows, _EIGENVALUE_ROWS), replace=False)]
    top = float(torch.linalg.eigvalsh(covariance.matrix(few, few))[-1]) / len(few)
    rate = 1 / (top + alpha / n_rows)
    decay = 1 - rate * alpha / n_rows

    bases, steps, losses = [], [], []
    fitted = torch.zeros_like(targets)
    for _ in range(max_iter):
        basis = FourierDraw(spectrum, _FEATURES_A_STEP, "iid", int(rng.integers(2**31))).basis()
        rows = rng.choice(n_rows, min(n_rows, _BATCH_ROWS), replace=False)
        step = basis.features(points[rows]).T @ (targets - fitted)[rows] * (rate / len(rows))
        fitted = decay * fitted + evaluate(basis, points, step)
        bases.append(basis)
        steps.append(step.unflatten(0, (2, -1)))
        losses.append(float((targets - fitted).square().sum()))

    # How much of each step is left, on average, in the functions that are averaged.
    shares = np.zeros(max_iter + 1)
    for step_number in reversed(range(max_iter)):
        shares[step_number] = (step_number >= max_iter // 2) + decay * shares[step_number + 1]
    shares /= max_iter - max_iter // 2
    weights = torch.cat([share * step for share, step in zip(shares[:-1], steps, strict=True)], 1)
    whole = FourierBasis(
        torch.cat([basis.frequencies for basis in bases]),
        torch.cat([basis.amplitudes for basis in bases]),
    )
    quarters = np.array_split(losses, 4)
    converged = max_iter >= 4 and quarters[3].mean() > (1 - _LEVELLED) * quarters[1].mean()
    return whole, Solution(weights.flatten(0, 1), max_iter, bool(converged))
