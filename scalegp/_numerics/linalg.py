"""Cholesky factors with adaptive jitter, and products that skip a triangle's zeros.

Torch has no triangular or symmetric matrix product. Splitting a general one into blocks saves
about 40% of the work and runs on any device.
"""

import numpy as np
import torch
from torch import Tensor

from scalegp._runtime.memory import spans

_BLOCK = 128
JITTERS = (1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4)
# A squared pivot this far below its diagonal entry is rounding error, not information.
SMALLEST_PIVOT = 1e-13
# A row with this noise variance has no effect on the others, so it can pad a batch of matrices.
ABSENT_NOISE = 1e40


class FactorisationError(np.linalg.LinAlgError):
    """A covariance matrix is not positive definite, even with jitter."""


NOT_POSITIVE_DEFINITE = (
    f"The covariance matrix is not positive definite, even after adding {JITTERS[-1]:g} of its "
    "diagonal. Check that the kernel is valid for these inputs and that its values do not "
    "overflow, or give a larger noise."
)


def add_diagonal(matrix: Tensor, values: Tensor | float) -> Tensor:
    """A copy of `matrix` (..., n, n) with `values` added to its diagonal."""
    result = matrix.clone()
    result.diagonal(dim1=-2, dim2=-1).add_(values)
    return result


def try_cholesky(matrix: Tensor, scale: Tensor | None = None) -> Tensor | None:
    """The lower factor, or None if a pivot is lost in the rounding of `scale` (the diagonal)."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if scale is None:
        scale = matrix.diagonal(dim1=-2, dim2=-1)
    sound = factor.diagonal(dim1=-2, dim2=-1).square() > SMALLEST_PIVOT * scale
    return factor if not failed.any() and sound.all() else None


def cholesky(matrix: Tensor, least_jitter: float = 0.0) -> tuple[Tensor, float]:
    """The lower factor of `matrix + jitter I`, and the jitter. Reads the lower triangle only.

    The jitter starts at `least_jitter` times the mean diagonal and grows until it works.
    """
    scale = float(matrix.detach().diagonal(dim1=-2, dim2=-1).mean()) or 1.0
    for relative in (least_jitter, *(j for j in JITTERS if j > least_jitter)):
        jitter = relative * scale
        factor = try_cholesky(add_diagonal(matrix, jitter) if jitter else matrix)
        if factor is not None:
            return factor, jitter
    raise FactorisationError(NOT_POSITIVE_DEFINITE)


def covariance_root(matrix: Tensor) -> Tensor:
    """R with `R R' = matrix`, for a covariance that may be singular or all rounding error."""
    factor = try_cholesky(matrix)
    if factor is not None:
        return factor
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(0).sqrt()


def solve_lower(factor: Tensor, right: Tensor) -> Tensor:
    """`factor^-1 right`."""
    return torch.linalg.solve_triangular(factor, right, upper=False)


def solve_lower_transposed(factor: Tensor, right: Tensor) -> Tensor:
    """`factor^-T right`."""
    return torch.linalg.solve_triangular(factor.mT, right, upper=True)


def times_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows @ lower` for `rows` (n, m) and a lower-triangular `lower`. Not differentiable."""
    result = rows.new_empty(rows.shape)
    for part in spans(len(lower), _BLOCK):
        torch.mm(rows[:, part.start :], lower[part.start :, part], out=result[:, part])
    return result


def times_lower_transposed(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows @ lower.T` for `rows` (..., n, m) and a lower-triangular `lower`."""
    if rows.ndim > 2 or len(rows) < _BLOCK or (rows.requires_grad and torch.is_grad_enabled()):
        return rows @ lower.T
    result = rows.new_empty(rows.shape)
    for part in spans(len(lower), _BLOCK):
        torch.mm(rows[:, : part.stop], lower[part, : part.stop].T, out=result[:, part])
    return result


def lower_product(left: Tensor, right: Tensor) -> Tensor:
    """The lower triangle of `left.T @ right`, with zeros above it. Not differentiable."""
    size = left.shape[1]
    result = left.new_empty(size, size)
    blocks = max(1, round(size / _BLOCK))
    for part in spans(size, -(-size // blocks)):
        torch.mm(left[:, part].T, right[:, : part.stop], out=result[part, : part.stop])
    return result.tril_()


def mirror_lower(lower: Tensor) -> Tensor:
    """The symmetric matrix whose lower triangle is the triangular matrix `lower`."""
    return lower + lower.tril(-1).T


def invert_lower(factor: Tensor) -> Tensor:
    """The inverse of a lower-triangular matrix, by halves so that the work is matrix products."""
    inverse = factor.new_zeros(factor.shape)
    _invert_into(inverse, factor)
    return inverse


def _invert_into(inverse: Tensor, factor: Tensor) -> None:
    size = len(factor)
    if size <= _BLOCK:
        inverse.copy_(
            solve_lower(factor, torch.eye(size, dtype=factor.dtype, device=factor.device))
        )
        return
    top, bottom = slice(size // 2), slice(size // 2, size)
    _invert_into(inverse[top, top], factor[top, top])
    _invert_into(inverse[bottom, bottom], factor[bottom, bottom])
    half = times_lower(factor[bottom, top], inverse[top, top])
    lower, corner = inverse[bottom, bottom], inverse[bottom, top]
    for part in spans(len(lower), _BLOCK):
        corner[part].addmm_(lower[part, : part.stop], half[: part.stop], alpha=-1)
