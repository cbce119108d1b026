"""Likelihoods other than the Gaussian, as variational training sees them.

GPyTorch supplies Student's t and the quadrature. Its Poisson has a softplus link and not a log one,
its probit has errors of 1e-3, and its softmax draws random numbers; so those are written here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy import special
from scipy.stats import qmc
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
from scalegp._data.scaling import Scaling
from scalegp._numerics.parameters import Parameter, as_tensor
from scalegp._runtime.memory import chunk_rows, spans

_NODES = 24
# Just above 2 the variance is all but infinite, and beyond 200 the tails are Gaussian.
_FEWEST_DEGREES, _MOST_DEGREES = 2.05, 200.0


class Sites(NamedTuple):
    """Each row's expected log likelihood (n,), and its slope and minus its curvature (n, C)."""

    value: Tensor
    slope: Tensor
    curvature: Tensor


class Likelihood(ABC):
    """The law of y given C latent values. Only `sites` sees gradients."""

    has_noise: ClassVar[bool] = False
    log_concave: ClassVar[bool] = True

    def parameters(self) -> list[Parameter]:
        return []

    def prepare(self, scaling: Scaling, raw: Rows, sample: Batch, mean_known: bool) -> Scaling:
        """Check the raw rows, and return the scaling that suits the latent function."""
        return replace(scaling, y_centre=0.0, y_scale=1.0)

    @abstractmethod
    def as_gaussian(self, batch: Batch) -> Batch:
        """Rows for a Gaussian pilot fit that would find similar length scales."""

    def first_targets(self, batch: Batch) -> Tensor:
        """Rough latent values (n, C)."""
        return self.as_gaussian(batch).y[:, None]

    @abstractmethod
    def sites(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Sites:
        """For independent Gaussian latent values (n, C). `value` follows any parameters."""


def _quadrature() -> Any:
    from gpytorch.utils.quadrature import GaussHermiteQuadrature1D

    rule = GaussHermiteQuadrature1D(_NODES)
    # Its own nodes have passed through float32.
    rule.locations, rule.weights = map(as_tensor, np.polynomial.hermite.hermgauss(_NODES))
    return rule


def _sites_of(expectation: Callable[[Any], Tensor], mean: Tensor, variance: Tensor) -> Sites:
    """On the CPU, where the likelihood's few numbers are."""
    learning, device = torch.is_grad_enabled(), mean.device
    with torch.enable_grad():
        mean, variance = (t[:, 0].detach().cpu().requires_grad_() for t in (mean, variance))
        latent = torch.distributions.Normal(mean, variance.sqrt(), validate_args=False)
        value = expectation(latent)
        slope, by_variance = torch.autograd.grad(value.sum(), (mean, variance), retain_graph=True)
    results = value if learning else value.detach(), slope[:, None], -2 * by_variance[:, None]
    return Sites(*(result.to(device) for result in results))


class StudentT(Likelihood):
    """The model's noise is the squared scale."""

    has_noise, log_concave = True, False

    def __init__(self) -> None:
        from gpytorch.likelihoods import StudentTLikelihood

        self._unit = StudentTLikelihood().double()
        self._unit.quadrature = _quadrature()
        self._unit.noise, self._unit.deg_free = as_tensor([1.0]), as_tensor([4.0])
        self._unit.raw_noise.requires_grad_(False)
        self._limits = -math.inf, math.inf

    @property
    def degrees(self) -> float:
        return float(self._unit.deg_free.detach())

    def parameters(self) -> list[Parameter]:
        lowest = math.log(math.expm1(_FEWEST_DEGREES - 2))  # undoes its softplus
        return [Parameter(self._unit.raw_deg_free, "other", lowest, _MOST_DEGREES, step=2.0)]

    def prepare(self, scaling: Scaling, raw: Rows, sample: Batch, mean_known: bool) -> Scaling:
        low, first, median, third, high = np.quantile(sample.y, [0.1, 0.25, 0.5, 0.75, 0.9])
        centre = scaling.y_centre if mean_known else float(median)
        scale = float((third - first) / 1.35) or scaling.y_scale
        limits = min(low, median - 4 * scale), max(high, median + 4 * scale)
        self._limits = (limits[0] - centre) / scale, (limits[1] - centre) / scale
        return replace(scaling, y_centre=centre, y_scale=scale)

    def as_gaussian(self, batch: Batch) -> Batch:
        return batch._replace(y=batch.y.clamp(*self._limits))

    def sites(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Sites:
        square = noise.detach()[:, None]
        error, spread = (mean - y[:, None]) / square.sqrt(), variance / square
        at_zero = partial(self._unit.expected_log_prob, as_tensor(0.0))
        value, slope, curvature = _sites_of(at_zero, error, spread)
        # The chain rule through the scale, as a term that is zero but for its gradient.
        by_log_noise = (curvature * spread - slope * error - 1)[:, 0] / 2
        value = value - square[:, 0].log() / 2 + by_log_noise * (noise / square[:, 0]).log()
        return Sites(value, slope / square.sqrt(), curvature / square)


def check_counts(y: Tensor) -> Sums:
    """Raise unless y holds counts. Returns their total."""
    if (bad := (y < 0) | (y != y.round())).any():
        raise ValueError(
            f'likelihood="poisson" needs counts, which are whole numbers from 0, but y holds '
            f'{float(y[bad][0]):g}. For other targets use likelihood="gaussian".'
        )
    return (y.sum(),)


def _total_count(batch: Batch) -> Sums:
    return check_counts(batch.y)


class Poisson(Likelihood):
    """The latent function is the log rate. Scaling takes one offset off both it and y."""

    _offset = 0.0

    def prepare(self, scaling: Scaling, raw: Rows, sample: Batch, mean_known: bool) -> Scaling:
        (total,) = raw.map_add(_total_count, 2**15)
        self._offset = scaling.y_centre if mean_known else math.log((total + 0.5) / raw.count)
        return replace(scaling, y_centre=self._offset, y_scale=1.0)

    def as_gaussian(self, batch: Batch) -> Batch:
        # Rare events need less padding, or every zero would overstate their rate.
        padded = batch.y + self._offset + min(0.5, math.exp(self._offset))
        return Batch(batch.X, padded.log() - self._offset, 1 / (batch.y + self._offset + 1))

    def sites(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Sites:
        count, log_rate = (y + self._offset).round()[:, None], mean + self._offset
        rate = (log_rate + variance / 2).clamp_max(50).exp()
        return Sites((count * log_rate - rate - torch.lgamma(count + 1))[:, 0], count - rate, rate)


class Classes(Likelihood):
    """y holds the numbers of classes. Two share a probit; more have a softmax."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._rule = _quadrature()

    def as_gaussian(self, batch: Batch) -> Batch:
        return Batch(batch.X, 4 * batch.y / (self._count - 1) - 2, torch.ones_like(batch.y))

    def _members(self, y: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(y.long(), self._count).to(y)

    def first_targets(self, batch: Batch) -> Tensor:
        return super().first_targets(batch) / 2 if self._count == 2 else 3 * self._members(batch.y)

    def sites(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Sites:
        if self._count == 2:
            sign = 2 * y.cpu() - 1
            return _sites_of(
                partial(self._rule, lambda f: torch.special.log_ndtr(sign * f)), mean, variance
            )
        members, pairs = self._members(y), 32
        sites = Sites(torch.empty_like(y), torch.empty_like(mean), torch.empty_like(mean))
        for part in spans(len(y), chunk_rows(2 * pairs * self._count)):
            logs = _softmax_draws(mean[part], variance[part], pairs)
            shares = logs.exp()
            sites.value[part] = (logs.mean(0) * members[part]).sum(1)
            sites.slope[part] = members[part] - shares.mean(0)
            sites.curvature[part] = (shares * (1 - shares)).mean(0)
        return sites


@cache
def _normal_draws(width: int, pairs: int) -> np.ndarray:
    """Fixed quasi-random draws and their mirror images, (2 pairs, 1, width)."""
    draws = special.ndtri(qmc.Sobol(width, seed=0).random(pairs).clip(1e-9, 1 - 1e-9))
    return np.r_[draws, -draws][:, None] / np.sqrt((draws**2).mean(0))


def _softmax_draws(mean: Tensor, variance: Tensor, pairs: int) -> Tensor:
    """Log probabilities (2 pairs, n, C)."""
    draws = as_tensor(_normal_draws(mean.shape[1], pairs)).to(mean)
    # Torch's softmax is several times slower along a short last axis.
    return (mean + variance.sqrt() * draws).mT.log_softmax(1).mT


def class_probabilities(mean: Tensor, variance: Tensor) -> Tensor:
    """(n, classes), averaged over the latent values (n, C)."""
    if mean.shape[1] > 1:
        pairs = 128
        probabilities = torch.empty_like(mean)
        for part in spans(len(mean), chunk_rows(2 * pairs * mean.shape[1])):
            probabilities[part] = _softmax_draws(mean[part], variance[part], pairs).exp().mean(0)
        return probabilities
    margin = mean / (1 + variance).sqrt()
    return torch.special.ndtr(torch.cat([-margin, margin], 1))
