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

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.scaling import TargetTransform
from scalegp.likelihoods._base import (
    Likelihood,
    LinkPrior,
    ObservationModel,
    Outcomes,
    TrainingTargets,
)
from scalegp.likelihoods._quadrature import Average, Normal, normal_tilt

# Pairs of draws over which a softmax is averaged.
_TRAINING_PAIRS = 32
_PREDICTION_PAIRS = 128


class Classes(Likelihood):
    """The likelihood of `GPClassifier`."""

    name = "classes"
    _has_noise = False
    _identity_link = False
    _prefers_minibatches = True

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes

    @property
    def _n_functions(self) -> int:
        return 1 if self.n_classes == 2 else self.n_classes

    def _log_density(self, y: np.ndarray, f: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The probit's. The softmax has C latent values a row, and is averaged over draws."""
        return special.log_ndtr((2 * y - 1) * f)

    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Average:
        if self.n_classes == 2:
            # The class says on which side of 0 the latent value lies, after a noise of 1.
            side = 2 * outcomes.y - 1
            return normal_tilt(0 * side, side, cavity.mean, cavity.variance + 1)
        return _softmax_tilt(outcomes.y.astype(int), cavity)

    def _pseudo_observations(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        """The sites of cavities of variance 1, at about the classes' overall shares."""
        labels = outcomes.y.astype(int)
        counts = np.bincount(labels, minlength=self.n_classes) + 0.5
        shares = counts / counts.sum()
        if self.n_classes == 2:
            mean = np.full(2, math.sqrt(2) * special.ndtri(shares[1]))
        else:
            mean = np.tile(np.log(shares * self.n_classes), (self.n_classes, 1))
        one_of_each = Outcomes.plain(np.arange(float(self.n_classes)))
        _, slope, curvature = self._tilt(one_of_each, Normal(mean, np.ones_like(mean)), 0.0)
        curvature = curvature.clip(1e-3)
        return Normal(mean + slope / curvature, 1 / curvature - 1).take(labels)

    def _bind(self, targets: TrainingTargets) -> ObservationModel:
        return ObservationModel(self, TargetTransform(), LinkPrior())

    def _in_words(self, noise: float) -> str:
        return "probit" if self.n_classes == 2 else "softmax"


def _softmax_tilt(labels: np.ndarray, cavity: Normal) -> Average:
    """The softmax is `1 / sum_c exp(f_c - f_y)`, and each difference is averaged as a logistic is.

    That shrinks it by `sqrt(1 + pi / 8 * its variance)` (MacKay, 1992). Unlike draws, this keeps
    the small chances of far classes, and costs one exponential for each class.
    """
    own = np.arange(len(labels)), labels
    shrinkage = (1 + math.pi / 8 * (cavity.variance + cavity.variance[own][:, None])) ** -0.5
    logs = special.log_softmax(shrinkage * (cavity.mean - cavity.mean[own][:, None]), 1)
    shrinkage[own] = 0
    pulls = np.exp(logs) * shrinkage
    slope, curvature = -pulls, pulls * (shrinkage - pulls)
    slope[own] = pulls.sum(1)
    curvature[own] = np.vecdot(pulls, shrinkage) - slope[own] ** 2
    return Average(logs[own], slope, curvature)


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


def softmax_expectation(y: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`E log p(y | f)` (n,), with its slope and curvature (n, C), on the device of the moments."""
    own = torch.nn.functional.one_hot(y.long(), mean.shape[1]).to(y)
    value, slope, curvature = torch.empty_like(y), torch.empty_like(mean), torch.empty_like(mean)
    for part in _chunks(mean, _TRAINING_PAIRS):
        logs = _log_softmax_draws(mean[part], variance[part], _TRAINING_PAIRS)
        chances = logs.exp()
        value[part] = (logs.mean(0) * own[part]).sum(1)
        slope[part] = own[part] - chances.mean(0)
        curvature[part] = (chances * (1 - chances)).mean(0)
    return value, slope, curvature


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
