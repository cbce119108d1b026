"""Whether float32 is good enough for a pass over the rows, judged on a few of them."""

import math

import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import lower_product, mirror_lower, solve_lower
from scalegp.backends._lowrank.posterior import LinearModel, Weights

# Below this many multiply-adds a pass, float64 takes no time worth saving.
_FLOAT32_FROM = 2e9
PROBE_ROWS = 1024
# The largest relative error that float32 may cause in a variance.
FLOAT32_ERROR = 0.02


def gram_error(coarse: Tensor, fine: Tensor, copies: float) -> float:
    """The worst relative error in a variance, from `copies` chunks with these lower grams."""
    # Over the chunks of a whole pass, the sums grow linearly and their errors as a random walk.
    error = mirror_lower(coarse - fine) * math.sqrt(copies)
    factor = Weights(torch.nn.functional.pad(fine * copies, (0, 1, 0, 1)), len(fine)).factor
    relative = solve_lower(factor, solve_lower(factor, error).T)
    # The spectral norm of a random symmetric matrix, from its Frobenius norm.
    return 2 * float(relative.norm()) / math.sqrt(len(fine))


def targets_fit_float32(y: Tensor, noise: Tensor) -> bool:
    """Whether the residuals survive in sums of squares, which a steep trend can dwarf."""
    rounding = 4 * torch.finfo(torch.float32).eps
    return float((y.square() / noise).mean()) * rounding < FLOAT32_ERROR


def float32_pays(linear: LinearModel, sample: Batch, n_rows: int) -> bool:
    """Whether the job is large, and the errors of float32 features would not matter."""
    if n_rows * linear.basis.size**2 < _FLOAT32_FROM:
        return False
    probe, likelihood = sample.take(slice(PROBE_ROWS)), linear.prior.likelihood
    probe = probe if likelihood is None else likelihood.as_gaussian(probe)
    coarse, fine = (linear.basis.features(probe.X, t) for t in (torch.float32, torch.float64))
    noise, _ = linear.noise_terms(probe, linear.basis.residual_variance(probe.X, fine))
    norm_error = (coarse.square().sum(1) - fine.square().sum(1)) / noise
    coarse *= noise.rsqrt().float()[:, None]
    fine *= noise.rsqrt()[:, None]
    grams = lower_product(coarse, coarse), lower_product(fine, fine)
    errors = gram_error(*grams, n_rows / len(noise)), norm_error.abs().mean()
    return targets_fit_float32(probe.y, noise) and all(error < FLOAT32_ERROR for error in errors)
