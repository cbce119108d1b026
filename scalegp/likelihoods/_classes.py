"""Classes, numbered from 0.

Two share one latent function and a probit link, `P(y = 1) = Phi(f)`. More have one function each,
and `P(y = c) = softmax(f)_c` (Rasmussen and Williams, 2006, chapter 3).
"""

import math
from functools import cache

import numpy as np
import torch
from scipy import special
from scipy.stats import qmc
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._data.target import TargetTransform
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.likelihoods._base import Likelihood, LinkPrior, NonGaussianModel, TrainingTargets
from scalegp.likelihoods._quadrature import Expectation, by_quadrature
from scalegp.likelihoods._tilted import Normal, Outcomes, Tilt, normal_tilt

# Pairs of draws over which a softmax is averaged.
_TRAINING_PAIRS = 32
_PREDICTION_PAIRS = 128


class Classes(Likelihood):
    """The likelihood of `GPClassifier`."""

    name = "classes"
    _has_noise = False
    _identity_link = False
    _variational = True

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes

    def _bind(self, targets: TrainingTargets) -> NonGaussianModel:
        model = _Probit if self.n_classes == 2 else _Softmax
        return model(self, TargetTransform(), LinkPrior())

    def _first_sites(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        """Those that cavities of variance 1 give, at about the classes' overall shares."""
        counts = np.bincount(outcomes.y.astype(int), minlength=self.n_classes) + 0.5
        shares = counts / counts.sum()
        if self.n_classes == 2:
            mean = np.full(len(outcomes.y), math.sqrt(2) * special.ndtri(shares[1]))
        else:
            mean = np.tile(np.log(shares * self.n_classes), (len(outcomes.y), 1))
        _, slope, curvature = self._tilt(outcomes, Normal(mean, np.ones_like(mean)), 0.0)
        curvature = curvature.clip(1e-3)
        return Normal(mean + slope / curvature, 1 / curvature - 1)

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Tilt:
        if self.n_classes == 2:
            # The class says on which side of 0 the latent value lies, after a noise of 1.
            side = 2 * outcomes.y - 1
            return normal_tilt(0 * side, side, cavity.mean, cavity.variance + 1)
        own = torch.nn.functional.one_hot(as_tensor(outcomes.y).long(), self.n_classes)
        logs = _log_softmax_draws(
            as_tensor(cavity.mean), as_tensor(cavity.variance), _PREDICTION_PAIRS
        )
        log_of_own = (logs * own).sum(2, keepdim=True)
        weights, chances = log_of_own.softmax(0), logs.exp()
        expected = (weights * chances).sum(0)
        curvature = expected - 2 * (weights * chances**2).sum(0) + expected**2
        log_normaliser = log_of_own.logsumexp(0)[:, 0] - math.log(len(logs))
        return Tilt(log_normaliser.numpy(), (own - expected).numpy(), curvature.numpy())

    def _in_words(self, noise: float) -> str:
        return "probit" if self.n_classes == 2 else "softmax"


class _ClassModel(NonGaussianModel):
    likelihood: Classes

    def as_gaussian(self, batch: Batch) -> Batch:
        """The classes' numbers, spread over -2 to 2 with a noise of 1."""
        spread_out = 4 * batch.y / (self.likelihood.n_classes - 1) - 2
        return Batch(batch.X, spread_out, torch.ones_like(batch.y))


class _Probit(_ClassModel):
    def first_latent(self, batch: Batch) -> Tensor:
        return 2 * batch.y[:, None] - 1

    def expectation(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Expectation:
        sign = 2 * y.cpu() - 1
        return by_quadrature(lambda f: torch.special.log_ndtr(sign * f), mean, variance)


class _Softmax(_ClassModel):
    def _one_hot(self, y: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(y.long(), self.likelihood.n_classes).to(y)

    def first_latent(self, batch: Batch) -> Tensor:
        return 3 * self._one_hot(batch.y)

    def expectation(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Expectation:
        one_hot = self._one_hot(y)
        result = Expectation(torch.empty_like(y), torch.empty_like(mean), torch.empty_like(mean))
        for part in _chunks(mean, _TRAINING_PAIRS):
            log_probabilities = _log_softmax_draws(mean[part], variance[part], _TRAINING_PAIRS)
            probabilities = log_probabilities.exp()
            result.value[part] = (log_probabilities.mean(0) * one_hot[part]).sum(1)
            result.slope[part] = one_hot[part] - probabilities.mean(0)
            result.curvature[part] = (probabilities * (1 - probabilities)).mean(0)
        return result


def _chunks(mean: Tensor, n_pairs: int) -> list[slice]:
    n_rows, n_classes = mean.shape
    return spans(n_rows, chunk_rows(2 * n_pairs * n_classes))


@cache
def _normal_draws(n_classes: int, n_pairs: int) -> np.ndarray:
    """Fixed quasi-random draws and their mirror images, (2 pairs, 1, classes), of variance 1."""
    uniform = qmc.Sobol(n_classes, seed=0).random(n_pairs)
    draws = special.ndtri(uniform.clip(1e-9, 1 - 1e-9))
    return np.r_[draws, -draws][:, None] / np.sqrt((draws**2).mean(0))


def _log_softmax_draws(mean: Tensor, variance: Tensor, n_pairs: int) -> Tensor:
    """Log probabilities (2 pairs, n, classes) at draws of the latent values (n, classes)."""
    draws = as_tensor(_normal_draws(mean.shape[1], n_pairs)).to(mean)
    latent = mean + variance.sqrt() * draws
    # Torch's softmax is several times slower along a short last axis.
    return latent.mT.log_softmax(1).mT


def class_probabilities(mean: Tensor, variance: Tensor) -> Tensor:
    """(n, classes), averaged over the latent values, whose moments are (n, C)."""
    if mean.shape[1] == 1:
        margin = mean / (1 + variance).sqrt()
        return torch.special.ndtr(torch.cat([-margin, margin], 1))
    probabilities = torch.empty_like(mean)
    for part in _chunks(mean, _PREDICTION_PAIRS):
        log_probabilities = _log_softmax_draws(mean[part], variance[part], _PREDICTION_PAIRS)
        probabilities[part] = log_probabilities.exp().mean(0)
    return probabilities
