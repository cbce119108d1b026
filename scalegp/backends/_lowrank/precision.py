"""Whether float32 is good enough for a pass over the rows, judged on a few of them."""

import math

import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import lower_product, mirror_lower, solve_lower
from scalegp.backends._lowrank.weights import LinearModel, Weights

PROBE_ROWS = 1024
# The largest relative error that float32 may cause in a variance.
FLOAT32_ERROR = 0.02


def gram_error(coarse: Tensor, fine: Tensor, copies: float) -> float:
    """The worst relative error in a variance, from `copies` chunks with these lower grams."""
    # Over the chunks of a whole pass, the sums grow linearly and their errors as a random walk.
    error = mirror_lower(coarse - fine) * math.sqrt(copies)
    whole_gram = torch.nn.functional.pad(fine * copies, (0, 1, 0, 1))  # with targets of 0
    factor = Weights(whole_gram, len(fine)).factor
    relative = solve_lower(factor, solve_lower(factor, error).T)
    # The spectral norm of a random symmetric matrix, from its Frobenius norm.
    return 2 * float(relative.norm()) / math.sqrt(len(fine))


def targets_fit_float32(y: Tensor, noise: Tensor) -> bool:
    """Whether the residuals survive in sums of squares, which a steep trend can dwarf."""
    rounding = 4 * torch.finfo(torch.float32).eps
    return float((y.square() / noise).mean()) * rounding < FLOAT32_ERROR


def float32_is_safe(linear: LinearModel, sample: Batch, n_rows: int) -> bool:
    """Whether the errors of float32 features would not matter, in a pass over `n_rows` rows."""
    probe = sample.take(slice(PROBE_ROWS))
    coarse = linear.basis.features(probe.X, torch.float32)
    fine = linear.basis.features(probe.X, torch.float64)
    noise, _ = linear.noise_terms(probe, linear.basis.residual_variance(probe.X, fine))
    residual_error = ((coarse.square().sum(1) - fine.square().sum(1)) / noise).abs().mean()

    coarse *= noise.rsqrt().float()[:, None]
    fine *= noise.rsqrt()[:, None]
    n_probes = n_rows / len(noise)
    error = gram_error(lower_product(coarse, coarse), lower_product(fine, fine), n_probes)
    features_survive = error < FLOAT32_ERROR and float(residual_error) < FLOAT32_ERROR
    return features_survive and targets_fit_float32(probe.y, noise)
