"""Cholesky factors with adaptive jitter, and products that skip a triangle's zeros.

Torch has no triangular or symmetric matrix product. Splitting a general one into blocks saves
about 40% of the work and runs on any device.

A call to torch costs several times one to NumPy, which on a few dozen rows is nearly all the time.
So what takes an `Array` works on either kind, and gives the kind that it was given.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.linalg import blas, lapack
from torch import Tensor

from scalegp._runtime.memory import spans

Result = TypeVar("Result")
# A tensor, or a float64 NumPy array, which has no gradient.
Array = Any

_BLOCK = 128
# What is added to a singular matrix's diagonal, one after another, as shares of that diagonal.
JITTERS = (1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4)
# Where the jitter shows in the result, as in a posterior's covariance, a finer step comes first.
_FINEST_JITTER = 1e-12
# A squared pivot this far below its diagonal entry is rounding error, not information.
SMALLEST_PIVOT = 1e-13
# A row with this noise variance has no effect on the others, so it can pad a batch of matrices.
ABSENT_NOISE = 1e40


class FactorisationError(np.linalg.LinAlgError):
    """A covariance matrix is not positive definite, even with jitter."""


_NOT_POSITIVE_DEFINITE = (
    f"The covariance matrix is not positive definite, even after adding {JITTERS[-1]:g} of its "
    "diagonal. Check that the kernel is valid for these inputs and that its values do not "
    "overflow, or give a larger noise."
)


def namespace(array: Array) -> Any:
    """The library whose functions take this array."""
    return np if isinstance(array, np.ndarray) else torch


def like(values: Tensor, other: Array) -> Array:
    """`values` in the kind, and on the device, of `other`."""
    return values.numpy(force=True) if isinstance(other, np.ndarray) else values.to(other)


def multiply_add(base: Array, a: Array, b: Array, scale: float = 1.0, out: Array = None) -> Array:
    """`base + scale * a * b`, for which torch needs only one pass."""
    if isinstance(base, np.ndarray):
        product = np.multiply(a, b, out=out)
        if scale != 1:
            product *= scale
        product += base
        return product
    return torch.addcmul(base, a, b, value=scale, out=out)


def diagonal_of(matrix: Array) -> Array:
    """A view (..., n) that can be written to."""
    if isinstance(matrix, np.ndarray):
        return np.einsum("ii->i", matrix)
    return matrix.diagonal(dim1=-2, dim2=-1)


def add_diagonal(matrix: Array, values: Array | float) -> Array:
    """A copy of `matrix` (..., n, n) with `values` added to its diagonal."""
    result = matrix.copy() if isinstance(matrix, np.ndarray) else matrix.clone()
    diagonal = diagonal_of(result)
    diagonal += values
    return result


def try_cholesky(matrix: Array, scale: Array | None = None) -> Array | None:
    """The lower factor, or None if a pivot is lost in the rounding of `scale` (the diagonal)."""
    if isinstance(matrix, np.ndarray):
        factor, failed = lapack.dpotrf(matrix, lower=True)
    else:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        failed = failed[..., None]
    if scale is None:
        scale = diagonal_of(matrix)
    significant = diagonal_of(factor) ** 2 > SMALLEST_PIVOT * scale
    # One test, as each reads back from a GPU.
    return factor if (significant & (failed == 0)).all() else None


def with_jitter(
    attempt: Callable[[float], Result | None], scale: float, least: float = 0.0
) -> tuple[Result, float]:
    """The first result of `attempt(jitter)` that is not None, and the jitter that it took.

    The jitter starts at `least` times `scale`, a typical diagonal entry, and rises by `JITTERS`.
    """
    larger = [share for share in JITTERS if share > least]
    for share in (least, *larger):
        jitter = share * (scale or 1.0)
        result = attempt(jitter)
        if result is not None:
            return result, jitter
    raise FactorisationError(_NOT_POSITIVE_DEFINITE)


def cholesky(matrix: Array, least_jitter: float = 0.0) -> tuple[Array, float]:
    """The lower factor of `matrix + jitter I`, and the jitter. Reads the lower triangle only.

    The jitter starts at `least_jitter` times the mean diagonal and grows until it works.
    """

    def attempt(jitter: float) -> Array | None:
        return try_cholesky(add_diagonal(matrix, jitter) if jitter else matrix)

    return with_jitter(attempt, diagonal_of(matrix).mean().item(), least_jitter)


def cholesky_each(matrices: Tensor, least_scale: float) -> Tensor:
    """Lower factors (..., n, n). Each matrix gets the jitter that it needs, whatever its company.

    A jitter is a share of its matrix's largest diagonal entry, or of `least_scale` if larger.
    """
    plain = matrices.detach()
    scale = plain.diagonal(dim1=-2, dim2=-1).amax(-1, keepdim=True).clamp_min(least_scale)
    jitters = torch.zeros_like(scale)
    failed = torch.linalg.cholesky_ex(plain).info > 0

    def attempt(share: float) -> Tensor | None:
        nonlocal jitters, failed
        jitters = torch.where(failed[..., None], share * scale, jitters)
        failed = torch.linalg.cholesky_ex(add_diagonal(plain, jitters)).info > 0
        return None if failed.any() else jitters

    if failed.any():
        with_jitter(attempt, 1.0, _FINEST_JITTER)
    return torch.linalg.cholesky(add_diagonal(matrices, jitters))


def covariance_root(matrix: Tensor) -> Tensor:
    """R with `R R' = matrix`, for a covariance that may be singular or all rounding error."""
    factor = try_cholesky(matrix)
    if factor is not None:
        return factor
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(0).sqrt()


def solve_lower(factor: Array, right: Array) -> Array:
    """`factor^-1 right`."""
    if isinstance(factor, np.ndarray):
        return lapack.dtrtrs(factor, right, lower=True)[0]
    return torch.linalg.solve_triangular(factor, right, upper=False)


def solve_lower_transposed(factor: Array, right: Array) -> Array:
    """`factor^-T right`."""
    if isinstance(factor, np.ndarray):
        return lapack.dtrtrs(factor, right, lower=True, trans=1)[0]
    return torch.linalg.solve_triangular(factor.mT, right, upper=True)


def times_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows @ lower` for `rows` (n, m) and a lower-triangular `lower`. Not differentiable."""
    result = rows.new_empty(rows.shape)
    for part in spans(len(lower), _BLOCK):
        torch.mm(rows[:, part.start :], lower[part.start :, part], out=result[:, part])
    return result


def times_lower_transposed(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows @ lower.T` for `rows` (..., n, m) and a lower-triangular `lower`."""
    needs_gradient = rows.requires_grad and torch.is_grad_enabled()
    if rows.ndim > 2 or len(rows) < _BLOCK or needs_gradient:
        return rows @ lower.T
    result = rows.new_empty(rows.shape)
    for part in spans(len(lower), _BLOCK):
        torch.mm(rows[:, : part.stop], lower[part, : part.stop].T, out=result[:, part])
    return result


def lower_product(left: Tensor, right: Tensor) -> Tensor:
    """The lower triangle of `left.T @ right`, with zeros above it. Not differentiable."""
    size = left.shape[1]
    result = left.new_empty(size, size)
    n_blocks = max(1, round(size / _BLOCK))
    for part in spans(size, math.ceil(size / n_blocks)):
        torch.mm(left[:, part].T, right[:, : part.stop], out=result[part, : part.stop])
    return result.tril_()


def mirror_lower(lower: Tensor) -> Tensor:
    """The symmetric matrix whose lower triangle is the triangular matrix `lower`."""
    return lower + lower.tril(-1).T


def gram_less_inverse(A: Array, factor: Array) -> Array:
    """The lower triangle of `A A' - (factor factor')^-1`, with zeros above it."""
    if isinstance(factor, np.ndarray):
        inverse, _ = lapack.dpotri(factor, lower=True)
        lower = blas.dsyrk(1.0, A, beta=-1.0, c=inverse, lower=True, overwrite_c=True)
        return np.ascontiguousarray(lower)
    result = invert_lower(factor)
    # A band of the result needs no row of the inverse above it, so it can take its own rows' place.
    for part in spans(len(result), 2 * _BLOCK):
        below = result[part.start :]
        band = A[part] @ A[: part.stop].T
        band.addmm_(below[:, part].T, below[:, : part.stop], alpha=-1)
        result[part, : part.stop] = band.tril_(part.start)
    return result


def invert_lower(factor: Tensor) -> Tensor:
    """The inverse of a lower-triangular matrix, by halves so that the work is matrix products."""
    inverse = factor.new_zeros(factor.shape)
    _invert_into(inverse, factor)
    return inverse


def _invert_into(inverse: Tensor, factor: Tensor) -> None:
    """`[[A, 0], [B, C]]^-1 = [[A^-1, 0], [-C^-1 B A^-1, C^-1]]`, into a matrix of zeros."""
    size = len(factor)
    if size <= _BLOCK:
        identity = torch.eye(size, dtype=factor.dtype, device=factor.device)
        inverse.copy_(solve_lower(factor, identity))
        return
    top = slice(size // 2)
    bottom = slice(size // 2, size)
    _invert_into(inverse[top, top], factor[top, top])
    _invert_into(inverse[bottom, bottom], factor[bottom, bottom])
    half = times_lower(factor[bottom, top], inverse[top, top])
    lower = inverse[bottom, bottom]
    corner = inverse[bottom, top]
    for part in spans(len(lower), _BLOCK):
        corner[part].addmm_(lower[part, : part.stop], half[: part.stop], alpha=-1)
