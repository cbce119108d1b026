"""The variational bound of the weight-space prior, and its gradient, one batch at a time.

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
from torch.nn.functional import pad

from scalegp._bases.basis import Basis
from scalegp._bases.nystrom import NystromBasis, whitening_gradient
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.linalg import (
    lower_product,
    mirror_lower,
    times_lower,
    times_lower_transposed,
)
from scalegp._numerics.parameters import Parameter, ParameterVector
from scalegp.backends._lowrank.posterior import LinearModel, Weights, weighted_gram
from scalegp.backends._lowrank.precision import float32_pays
from scalegp.backends._problem import Prior


class Bound(Protocol):
    """A batch's expected log likelihood, under weights with a given mean and covariance."""

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Its sum over the rows, differentiable in everything but the features."""

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Where a natural-gradient step of full length would lead, on this batch."""

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        """The gradient of `total`."""


class BatchBound:
    """The `Bound` for Gaussian noise, row by row."""

    def __init__(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> None:
        self._linear, self._batch = linear, batch
        self._features = linear.basis.features(batch.X, dtype)
        features = self._features.detach()
        self.columns = linear.columns(batch, features)
        self._residual_variance = linear.basis.residual_variance(batch.X, features)
        if self._features.requires_grad:
            self._residual_variance.requires_grad_()
        self.noise, self._charged = linear.noise_terms(batch, self._residual_variance)

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        design = self.columns[:, :-1]
        self._mean = mean.to(design.dtype)
        self._spread = design @ covariance
        self._residual = self._batch.y - design @ self._mean
        error = self._residual**2 + torch.linalg.vecdot(self._spread, design) + self._charged
        return -0.5 * (torch.log(2 * math.pi * self.noise) + error / self.noise).sum()

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        return weighted_gram(self.columns.clone(), self.noise.detach())

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total = self.total(mean, covariance)
        size, dtype = self._features.shape[1], self._features.dtype
        weight = self.noise.detach().reciprocal()
        to_features = self._spread[:, :size] * (-weight).to(dtype)[:, None]
        to_features.addr_((weight * self._residual).to(dtype), self._mean[:size])
        if self._linear.basis.target is not None and self._features.requires_grad:
            (to_residual_variance,) = torch.autograd.grad(
                total, self._residual_variance, retain_graph=True
            )
            to_features.addcmul_(
                self._features.detach(), to_residual_variance.to(dtype)[:, None], value=-2
            )
        return vector.gradient([total, self._features], [torch.ones_like(total), to_features])


class GramBound:
    """The same for inducing points and one noise, where the gram matrix G does most of the work.

    The expected squared errors add up to `tr(E G) + sum k(x, x)`, for the matrix E of `total`.
    """

    def __init__(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> None:
        assert isinstance(linear.basis, NystromBasis)
        self._basis = basis = linear.basis
        self._cross = basis.covariance.matrix(batch.X, basis.points, dtype)
        self._whitener = basis.whitener.to(dtype)
        features = times_lower_transposed(self._cross.detach(), self._whitener)
        self._columns = linear.columns(batch, features)
        self._lower = lower_product(self._columns, self._columns)
        self._prior = basis.covariance.diagonal(batch.X).sum()
        self._noise = linear.floored_noise(batch.take(slice(1)))[0]

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        to_residual = pad(mean.to(covariance.dtype), (0, 1), value=-1.0)
        self._errors = pad(covariance, (0, 1, 0, 1)).addr_(to_residual, to_residual)
        self._errors.diagonal()[: self._basis.size] -= 1
        self._gram = mirror_lower(self._lower)
        error = torch.linalg.vecdot(self._errors, self._gram).double().sum() + self._prior
        logs = len(self._columns) * torch.log(2 * math.pi * self._noise)
        return -0.5 * (logs + error / self._noise)

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        return self._lower.double() / self._noise.detach()

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total, size = self.total(mean, covariance), self._basis.size
        # The gradient in the features is `columns @ pull`.
        pull = self._errors[:, :size] / -float(self._noise.detach())
        outputs = [total, self._cross]
        cotangents = [torch.ones_like(total), self._columns @ times_lower(pull, self._whitener)]
        if self._basis.inner is not None:
            outputs.append(self._basis.inner)
            triangle = lower_product(pull, self._gram[:, :size])
            cotangents.append(whitening_gradient(triangle, self._whitener))
        return vector.gradient(outputs, cotangents)


def gaussian_bound(linear: LinearModel, batch: Batch, dtype: torch.dtype) -> Bound:
    """The quicker of the two that applies."""
    alike = not (linear.absorbs or batch.noise_var.any())
    kind = GramBound if alike and isinstance(linear.basis, NystromBasis) else BatchBound
    return kind(linear, batch, dtype)


@dataclass(frozen=True)
class Learnable:
    """A weight-space prior whose basis follows its parameters."""

    prior: Prior
    make_basis: Callable[[torch.dtype], Basis]
    absorbs: bool
    basis_parameters: list[Parameter] = field(default_factory=list)
    bound: Callable[[LinearModel, Batch, torch.dtype], Bound] = gaussian_bound

    def at(self, dtype: torch.dtype) -> LinearModel:
        """The prior at the current parameters."""
        return LinearModel(self.prior, self.make_basis(dtype), self.absorbs)

    def vector(self, n_rows: int) -> ParameterVector:
        return self.prior.vector(n_rows, *self.basis_parameters)

    @torch.no_grad()
    def safe_dtype(self, precision: str, sample: Batch, n_rows: int) -> torch.dtype:
        """Float32 if the job is large and a probe shows that its errors would not matter."""
        coarse = precision != "float64" and float32_pays(self.at(torch.float32), sample, n_rows)
        return torch.float32 if coarse else torch.float64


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
        bound = gaussian_bound(self._linear, batch, self.covariance.dtype)
        return (torch.from_numpy(bound.gradient(self.mean, self.covariance, self.vector)),)


def full_objective(
    learnable: Learnable, rows: Rows, dtype: torch.dtype, vector: ParameterVector
) -> tuple[float, np.ndarray]:
    """The restricted evidence (or bound) of all rows and its gradient, in two chunked passes."""
    with torch.no_grad():
        linear = learnable.at(dtype)
    sums = linear.sums(rows, dtype)
    weights = Weights(sums.gram, linear.basis.size)
    covariance = weights.covariance(dtype)
    (gradient,) = rows.map_add(
        _ChunkGradient(learnable, weights.mean, covariance, vector), linear.chunk
    )
    return weights.evidence(sums, restricted=True), gradient.numpy()
