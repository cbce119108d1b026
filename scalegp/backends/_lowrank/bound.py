"""The variational bound for Gaussian noise, and its gradient, one batch at a time.

    bound(q) = sum_i E_q log N(y_i | a_i'w, lam_i) - t_i / (2 lam_i)  -  KL(q || prior)

The notation is that of `weights.py`, and q is any Gaussian over the weights w. No hyperparameter
enters the last term. At the best q the bound equals the evidence, and so does its gradient; one
function therefore serves minibatch and full-batch training (Hensman, Fusi and Lawrence, 2013).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from scalegp._bases.nystrom import NystromBasis, whitening_gradient
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.linalg import (
    lower_product,
    mirror_lower,
    times_lower,
    times_lower_transposed,
)
from scalegp._numerics.parameters import ParameterVector
from scalegp.backends._lowrank.learnable import Learnable
from scalegp.backends._lowrank.weights import LinearModel, Weights, weighted_gram


class Bound(Protocol):
    """A batch's share of the sum, under weights with a given mean and covariance."""

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Its value, differentiable in everything but the features."""

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Where a natural-gradient step of full length would lead, on this batch."""

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        """The gradient of `total`. Its part through the features is written out, to save memory."""


class RowBound:
    """The `Bound` for Gaussian noise, row by row."""

    def __init__(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> None:
        self._linear = linear
        self._y = batch.y
        self._features = linear.basis.features(batch.X, dtype)
        held_features = self._features.detach()
        self._columns = linear.columns(batch, held_features)
        self._residual_variance = linear.basis.residual_variance(batch.X, held_features)
        if self._features.requires_grad:
            self._residual_variance.requires_grad_()
        self._noise, self._charged = linear.noise_terms(batch, self._residual_variance)

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        design = self._columns[:, :-1]
        # The gradient reuses these two.
        self._design_times_covariance = design @ covariance
        self._residual = self._y - design @ mean.to(design.dtype)
        variance = torch.linalg.vecdot(self._design_times_covariance, design)
        expected_square = self._residual**2 + variance + self._charged
        return -0.5 * (torch.log(2 * math.pi * self._noise) + expected_square / self._noise).sum()

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        return weighted_gram(self._columns.clone(), self._noise.detach())

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total = self.total(mean, covariance)
        size = self._features.shape[1]
        dtype = self._features.dtype
        precision = self._noise.detach().reciprocal()
        by_features = self._design_times_covariance[:, :size] * (-precision).to(dtype)[:, None]
        by_features.addr_((precision * self._residual).to(dtype), mean[:size].to(dtype))
        if self._linear.basis.target is not None and self._features.requires_grad:
            # Through `t = k(x, x) - |phi|^2`.
            (by_t,) = torch.autograd.grad(total, self._residual_variance, retain_graph=True)
            by_features.addcmul_(self._features.detach(), by_t.to(dtype)[:, None], value=-2)
        return vector.gradient([total, self._features], [torch.ones_like(total), by_features])


class GramBound:
    """The same for inducing points and one noise, where the gram matrix G does most of the work.

    With `u = [w, -1]`, the expected squared errors and the `t_i` add up to
    `tr(E G) + sum k(x, x)`, where E is `E_q[u u']` less 1 on the diagonal of the features.
    """

    def __init__(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> None:
        assert isinstance(linear.basis, NystromBasis)
        self._basis = linear.basis
        self._cross = self._basis.covariance.matrix(batch.X, self._basis.points, dtype)
        self._whitener = self._basis.whitener.to(dtype)
        features = times_lower_transposed(self._cross.detach(), self._whitener)
        self._columns = linear.columns(batch, features)
        self._lower_gram = lower_product(self._columns, self._columns)
        self._summed_variance = self._basis.covariance.diagonal(batch.X).sum()
        self._noise = linear.floored_noise(batch.take(slice(1)))[0]

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        mean_u = pad(mean.to(covariance.dtype), (0, 1), value=-1.0)
        # The gradient reuses these two.
        self._E = pad(covariance, (0, 1, 0, 1)).addr_(mean_u, mean_u)
        self._E.diagonal()[: self._basis.size] -= 1
        self._G = mirror_lower(self._lower_gram)
        squares = torch.linalg.vecdot(self._E, self._G).double().sum() + self._summed_variance
        logs = len(self._columns) * torch.log(2 * math.pi * self._noise)
        return -0.5 * (logs + squares / self._noise)

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        return self._lower_gram.double() / self._noise.detach()

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total = self.total(mean, covariance)
        size = self._basis.size
        # The gradient in the features is `columns @ mixing`.
        mixing = self._E[:, :size] / -self._noise.detach()
        by_cross = self._columns @ times_lower(mixing, self._whitener)
        outputs = [total, self._cross]
        cotangents = [torch.ones_like(total), by_cross]
        if self._basis.inner is not None:
            triangle = lower_product(mixing, self._G[:, :size])
            outputs.append(self._basis.inner)
            cotangents.append(whitening_gradient(triangle, self._whitener))
        return vector.gradient(outputs, cotangents)


def gaussian_bound(
    linear: LinearModel, batch: Batch, dtype: torch.dtype, has_known_noise: bool
) -> Bound:
    """The quicker of the two that applies."""
    has_one_noise = not (linear.absorbs or has_known_noise)
    if has_one_noise and isinstance(linear.basis, NystromBasis):
        return GramBound(linear, batch, dtype)
    return RowBound(linear, batch, dtype)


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
        has_known_noise = bool(batch.noise_var.any())
        bound = gaussian_bound(self._linear, batch, self.covariance.dtype, has_known_noise)
        return (torch.from_numpy(bound.gradient(self.mean, self.covariance, self.vector)),)


def full_objective(
    learnable: Learnable, rows: Rows, dtype: torch.dtype, vector: ParameterVector
) -> tuple[float, np.ndarray]:
    """The restricted evidence (or bound) of all rows and its gradient, in two chunked passes."""
    with torch.no_grad():
        linear = learnable.at(dtype)
    sums = linear.sums(rows, dtype)
    weights = Weights(sums.gram, linear.n_with_prior)
    of_chunk = _ChunkGradient(learnable, weights.mean, weights.covariance(dtype), vector)
    (gradient,) = rows.map_add(of_chunk, linear.chunk)
    return weights.evidence(sums, restricted=True), gradient.numpy()
