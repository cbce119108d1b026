"""The variational bound of the weight-space model, and its gradient, one batch at a time.

For any Gaussian q over the weights the bound is a sum over rows, less a term that no
hyperparameter enters. At the best q it equals the evidence of `_weights.py`, and so does its
gradient. One function therefore serves minibatch and full-batch training.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.linalg import lower_product, mirror_lower, solve_lower
from scalegp._numerics.parameters import Parameter, ParameterVector
from scalegp.backends._problem import Model
from scalegp.backends._weights import LinearModel, Weights, weighted_gram

# Below this many multiply-adds a pass, float64 takes no time worth saving.
_FLOAT32_FROM = 2e9
_PROBE_ROWS = 1024
# The largest relative error that float32 may cause in a variance.
_FLOAT32_ERROR = 0.02


class Bound(Protocol):
    """A batch's expected log likelihood, under weights with a given mean and covariance."""

    def per_row(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """The terms (n,), differentiable in everything but the features."""

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Where a natural-gradient step of full length would lead, on this batch."""

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        """The gradient of the sum of `per_row`."""


class BatchBound:
    """The `Bound` for Gaussian noise."""

    def __init__(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> None:
        self._linear, self._batch = linear, batch
        self._features = linear.basis.features(batch.X, dtype)
        features = self._features.detach()
        self.columns = linear.columns(batch, features)
        self._left_out = linear.basis.residual_variance(batch.X, features)
        if self._features.requires_grad:
            self._left_out.requires_grad_()
        self.noise, self._charged = linear.noise_terms(batch, self._left_out)

    def per_row(self, mean: Tensor, covariance: Tensor) -> Tensor:
        design = self.columns[:, :-1]
        self._mean = mean.to(design.dtype)
        self._spread = design @ covariance
        self._residual = self._batch.y - design @ self._mean
        error = self._residual**2 + torch.linalg.vecdot(self._spread, design) + self._charged
        return -0.5 * (torch.log(2 * math.pi * self.noise) + error / self.noise)

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        return weighted_gram(self.columns.clone(), self.noise.detach())

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total = self.per_row(mean, covariance).sum()
        size, dtype = self._features.shape[1], self._features.dtype
        weight = self.noise.detach().reciprocal()
        to_features = self._spread[:, :size] * (-weight).to(dtype)[:, None]
        to_features.addr_((weight * self._residual).to(dtype), self._mean[:size])
        if self._linear.basis.target is not None and self._features.requires_grad:
            (to_left_out,) = torch.autograd.grad(total, self._left_out, retain_graph=True)
            to_features.addcmul_(self._features.detach(), to_left_out.to(dtype)[:, None], value=-2)
        return vector.gradient([total, self._features], [torch.ones_like(total), to_features])


@dataclass(frozen=True)
class Learnable:
    """A weight-space model whose basis follows its parameters."""

    model: Model
    make_basis: Callable[[torch.dtype], Basis]
    absorbs: bool
    basis_parameters: list[Parameter] = field(default_factory=list)
    bound: Callable[[LinearModel, Batch, torch.dtype], Bound] = BatchBound

    def at(self, dtype: torch.dtype) -> LinearModel:
        """The model at the current parameters."""
        return LinearModel(self.model, self.make_basis(dtype), self.absorbs)

    def vector(self, n_rows: int) -> ParameterVector:
        return self.model.vector(n_rows, *self.basis_parameters)

    @torch.no_grad()
    def safe_dtype(self, precision: str, sample: Batch, n_rows: int) -> torch.dtype:
        """Float32 if the job is large and a probe shows that its errors would not matter."""
        if precision == "float64":
            return torch.float64
        linear, probe = self.at(torch.float32), sample.take(slice(_PROBE_ROWS))
        size = linear.basis.size
        if self.model.likelihood is not None:
            probe = self.model.likelihood.as_gaussian(probe)
        if n_rows * size**2 < _FLOAT32_FROM:
            return torch.float64
        coarse, fine = (linear.basis.features(probe.X, t) for t in (torch.float32, torch.float64))
        noise, _ = linear.noise_terms(probe, linear.basis.residual_variance(probe.X, fine))
        norm_error = (coarse.square().sum(1) - fine.square().sum(1)) / noise
        coarse *= noise.rsqrt().float()[:, None]
        fine *= noise.rsqrt()[:, None]
        gram, copies = lower_product(fine, fine), n_rows / len(noise)
        # Over the chunks of a whole pass, the sums grow linearly and their errors as a random walk.
        error = mirror_lower(lower_product(coarse, coarse) - gram) * math.sqrt(copies)
        factor = Weights(torch.nn.functional.pad(gram * copies, (0, 1, 0, 1)), size).factor
        relative = solve_lower(factor, solve_lower(factor, error).T)
        # The spectral norm of a random symmetric matrix, from its Frobenius norm.
        gram_error = 2 * relative.norm() / math.sqrt(size)
        safe = gram_error < _FLOAT32_ERROR and norm_error.abs().mean() < _FLOAT32_ERROR
        return torch.float32 if safe else torch.float64


def weight_covariance(weights: Weights, dtype: torch.dtype) -> Tensor:
    """The covariance of the weights, for products in `dtype`."""
    return mirror_lower(lower_product(weights.root, weights.root)).to(dtype)


@dataclass
class _ChunkGradient:
    """Builds its own basis on first use, as an autograd graph cannot be sent to a worker."""

    learnable: Learnable
    mean: Tensor
    covariance: Tensor
    vector: ParameterVector

    @cached_property
    def _linear(self) -> LinearModel:
        return self.learnable.at(self.covariance.dtype)

    def __call__(self, batch: Batch) -> Sums:
        bound = BatchBound(self._linear, batch, self.covariance.dtype)
        return (torch.from_numpy(bound.gradient(self.mean, self.covariance, self.vector)),)


def full_objective(
    learnable: Learnable, rows: Rows, dtype: torch.dtype, vector: ParameterVector
) -> tuple[float, np.ndarray]:
    """The restricted evidence (or bound) of all rows and its gradient, in two chunked passes."""
    with torch.no_grad():
        linear = learnable.at(dtype)
    sums = linear.sums(rows, dtype)
    weights = Weights(sums.gram, linear.basis.size)
    covariance = weight_covariance(weights, dtype)
    (gradient,) = rows.map_add(
        _ChunkGradient(learnable, weights.mean, covariance, vector), linear.chunk
    )
    return weights.evidence(sums, restricted=True), gradient.numpy()
