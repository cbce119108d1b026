"""Minibatch training of the weight-space model (Hensman, Fusi and Lawrence, 2013).

Two optimisers alternate: natural gradients for the Gaussian over the weights, and Adam for the
kernel, the noise and the inducing points.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import ArrayRows, Batch
from scalegp._numerics.linalg import spans
from scalegp._numerics.optimize import Adam, Trace
from scalegp._numerics.progress import Tick
from scalegp.backends._problem import Problem
from scalegp.backends._weight_objective import BatchBound, Learnable, weight_covariance
from scalegp.backends._weights import Weights, fit_noise, weighted_gram

_WINDOW = 20
_MONITOR_ROWS = 8192
# Two windows that together gain less than this, in nats a row, are a plateau. The steps then
# shrink, which removes their own noise, after each window that gains less than half as much.
_PLATEAU = 0.006
_PACES = (1.0, 0.35, 0.1)
# The natural gradient remembers a few batches. Weights that took them for millions of rows would
# be overconfident and overfit, so they stand for at most this many batches.
_TRUSTED_BATCHES = 10


@dataclass(frozen=True)
class Schedule:
    """The settings of `SVGP` that drive minibatch training, with its defaults."""

    batch_size: int = 2048
    max_iter: int = 2000
    learning_rate: float = 0.05
    natural_rate: float = 0.3


class NaturalGradient:
    """Steps on the natural parameters, which for Gaussian noise are a gram matrix's entries."""

    def __init__(self, gram: Tensor, n_features: int, dtype: torch.dtype) -> None:
        self._gram, self._n_features = gram, n_features
        self.solve(dtype)

    def step(self, batch_gram: Tensor, rate: float, dtype: torch.dtype) -> None:
        """Move towards the optimum for one batch, whose gram matrix is scaled to all rows."""
        self._gram.lerp_(batch_gram, rate)
        self.solve(dtype)

    def solve(self, dtype: torch.dtype) -> None:
        self.weights = Weights(self._gram, self._n_features)
        self.mean, self.covariance = self.weights.mean, weight_covariance(self.weights, dtype)

    def divergence(self) -> float:
        """KL from the prior, with the trend's flat prior taken as a density of 1."""
        size = self._n_features
        spread = self.weights.root[:, :size].square().sum() + self.mean[:size].square().sum()
        return float((spread - len(self.mean)) / 2 + self.weights.factor.diagonal().log().sum())


@torch.no_grad()
def _estimate_bound(
    learnable: Learnable, natural: NaturalGradient, monitor: Batch, count: int
) -> float:
    dtype = natural.covariance.dtype
    linear, total = learnable.at(dtype), 0.0
    for part in spans(len(monitor.y), linear.chunk):
        bound = BatchBound(linear, monitor.take(part), dtype)
        total += float(bound.per_row(natural.mean, natural.covariance).sum())
    return total * count / len(monitor.y) - natural.divergence()


def _first_weights(
    learnable: Learnable, sample: Batch, trusted: int, dtype: torch.dtype
) -> NaturalGradient:
    """The best weights for a sample. Also sets the noise, which must absorb what they miss."""
    with torch.no_grad():
        linear = learnable.at(dtype)
    sums = linear.sums(ArrayRows.of(sample), dtype)
    if learnable.model.noise.free and not (linear.absorbs or sample.noise_var.any()):
        sums = fit_noise(learnable.model, sums, linear.basis.size)
    return NaturalGradient(sums.gram * (trusted / len(sample.y)), linear.basis.size, dtype)


def train_on_minibatches(
    learnable: Learnable, problem: Problem, schedule: Schedule, precision: str, tick: Tick
) -> Trace:
    """Learn the free parameters. The trace holds the bound, estimated on a fixed sample of rows."""
    rows, count, model = problem.rows, problem.rows.count, learnable.model
    vector = learnable.vector(count)
    adam = Adam(vector, schedule.learning_rate * vector.per_entry("step"))
    monitor = rows.sample(_MONITOR_ROWS, problem.seed)
    batches = rows.minibatches(schedule.batch_size, problem.seed + 1)
    trusted = min(count, _TRUSTED_BATCHES * max(schedule.batch_size, Schedule.batch_size))
    whole = schedule.batch_size >= count

    dtype = learnable.safe_dtype(precision, monitor, count)
    natural = _first_weights(
        learnable, rows.sample(_MONITOR_ROWS, problem.seed + 2), trusted, dtype
    )
    best, best_point = _estimate_bound(learnable, natural, monitor, count), vector.get()
    trace, stage = Trace([best], converged=False), 0

    for step in range(1, schedule.max_iter + 1):
        batch, pace = next(batches), _PACES[stage]
        bound = BatchBound(learnable.at(dtype), batch, dtype)
        batch_gram = weighted_gram(bound.columns.clone(), bound.noise.detach())
        batch_gram *= trusted / len(batch.y)
        if whole:
            natural.step(batch_gram, 1.0, dtype)
        # Otherwise the weights must not have seen this batch, or the gradient would overfit it.
        gradient = bound.gradient(natural.mean, natural.covariance, vector) / len(batch.y)
        gradient += model.log_prior(vector)[1] / count
        if np.isfinite(gradient).all():
            adam.step(gradient, min(pace, step / 5))
        if not whole:
            natural.step(batch_gram, schedule.natural_rate * math.sqrt(pace), dtype)
        tick(1)
        if step % _WINDOW and step < schedule.max_iter:
            continue
        value = _estimate_bound(learnable, natural, monitor, count)
        trace.history.append(value)
        if value > best:
            best, best_point = value, vector.get()
        lag = 1 if stage else 2
        gain = best - max(trace.history[:-lag], default=-math.inf)
        stage += not step % _WINDOW and not gain > _PLATEAU * lag / 2 * count
        if stage == len(_PACES):
            trace.converged = True
            break
        if not step % (3 * _WINDOW):
            dtype = learnable.safe_dtype(precision, monitor, count)
            natural.solve(dtype)
    if not trace.history[-1] > best - _PLATEAU * count:
        vector.set(best_point)
    return trace
