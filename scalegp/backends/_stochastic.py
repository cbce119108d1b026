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
from scalegp.backends._weights import Weights, weighted_gram

_WINDOW = 20
_MONITOR_ROWS = 8192
# A window that gains less than this, in nats a row, is a plateau. Each plateau slows the steps,
# which removes their own noise, and the last one ends the fit.
_PLATEAU = 0.004
_SLOWDOWNS = (1.0, 0.4, 0.15)


@dataclass(frozen=True)
class Schedule:
    """The settings of `SVGP` that drive minibatch training, with its defaults."""

    batch_size: int = 2048
    max_iter: int = 2000
    learning_rate: float = 0.05
    natural_rate: float = 0.3


class NaturalGradient:
    """Steps on the natural parameters, which for Gaussian noise are the entries of a gram matrix."""

    def __init__(self, gram: Tensor, n_features: int, dtype: torch.dtype) -> None:
        self._gram, self._n_features = gram, n_features
        self.solve(dtype)

    def step(self, batch_gram: Tensor, rate: float) -> None:
        """Move towards the optimum for one batch, whose gram matrix is scaled to all rows."""
        self._gram.lerp_(batch_gram, rate)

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


def train_on_minibatches(
    learnable: Learnable, problem: Problem, schedule: Schedule, precision: str, tick: Tick
) -> Trace:
    """Learn the free parameters. The trace holds the bound, estimated on a fixed sample of rows."""
    count, model = problem.rows.count, learnable.model
    vector = learnable.vector(count)
    # Inducing points move in standardised units, where a whole data set is only a few wide.
    rates = schedule.learning_rate * np.where(vector.roles == "points", POINTS, 1.0)
    adam = Adam(vector, rates)
    monitor = problem.rows.sample(_MONITOR_ROWS, problem.seed)
    batches = problem.rows.minibatches(schedule.batch_size, problem.seed + 1)
    whole = schedule.batch_size >= count

    dtype = learnable.safe_dtype(precision, monitor, count)
    with torch.no_grad():
        linear = learnable.at(dtype)
        first = problem.rows.sample(_MONITOR_ROWS, problem.seed + 2)
        gram = linear.sums(ArrayRows(*(part.numpy() for part in first)), dtype).gram
    natural = NaturalGradient(gram * (count / len(first.y)), linear.basis.size, dtype)
    best, best_point = _estimate_bound(learnable, natural, monitor, count), vector.get()
    trace, plateaus = Trace([best], converged=False), 0

    for step in range(1, schedule.max_iter + 1):
        batch, slowdown = next(batches), _SLOWDOWNS[plateaus]
        bound, scale = BatchBound(learnable.at(dtype), batch, dtype), count / len(batch.y)
        batch_gram = weighted_gram(bound.columns.clone(), bound.noise.detach()).mul_(scale)
        if whole:
            natural.step(batch_gram, 1.0)
            natural.solve(dtype)
        # Otherwise the weights must not have seen this batch, or the gradient would overfit it.
        gradient = scale * bound.gradient(natural.mean, natural.covariance, vector)
        gradient += model.log_prior(vector)[1]
        if np.isfinite(gradient).all():
            adam.step(gradient / count, slowdown * min(1.0, step / 5))
        if not whole:
            natural.step(batch_gram, schedule.natural_rate * math.sqrt(slowdown))
            natural.solve(dtype)
        tick(1)
        if step % _WINDOW and step < schedule.max_iter:
            continue
        value = _estimate_bound(learnable, natural, monitor, count)
        trace.history.append(value)
        if not step % _WINDOW:
            plateaus += not value - best > _PLATEAU * count
        if value > best:
            best, best_point = value, vector.get()
        if plateaus == len(_SLOWDOWNS):
            trace.converged = True
            break
        if not step % (3 * _WINDOW):
            dtype = learnable.safe_dtype(precision, monitor, count)
            natural.solve(dtype)
    if not trace.history[-1] > best - _PLATEAU * count:
        vector.set(best_point)
    return trace


POINTS = 0.5
