"""Minibatch training of the weight-space prior (Hensman, Fusi and Lawrence, 2013).

Two optimisers alternate: natural gradients for the Gaussian over the weights, and Adam for the
kernel, the noise and the inducing points.
"""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from scalegp._data.rows import ArrayRows, Batch
from scalegp._numerics.optimize import Adam, Trace
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Tick
from scalegp.backends._lowrank.bound import Learnable
from scalegp.backends._lowrank.natural_gradient import NaturalGradient
from scalegp.backends._lowrank.posterior import fit_noise
from scalegp.backends._lowrank.sites import first_sites
from scalegp.backends._problem import Problem

_WINDOW = 20
_MONITOR_ROWS = 8192
# Two windows that together gain less than this, in nats a row, are a plateau. The steps then
# shrink, which removes their own noise, after each window that gains less than half as much.
_PLATEAU = 0.006
_PACES = (1.0, 0.35, 0.1)
# The natural gradient remembers a few batches. Weights that took them for millions of rows would
# be overconfident and overfit, so they stand for at most this many batches.
_TRUSTED_BATCHES = 10
# With all rows in one batch, a full step is exact for Gaussian noise but may overshoot otherwise.
_WHOLE_RATE = 0.6


@dataclass(frozen=True)
class Schedule:
    """The settings of `SVGP` that drive minibatch training, with its defaults."""

    batch_size: int = 2048
    max_iter: int = 2000
    learning_rate: float = 0.05
    natural_rate: float = 0.3


@torch.no_grad()
def _estimate_bound(
    learnable: Learnable, natural: NaturalGradient, monitor: Batch, count: int
) -> float:
    dtype = natural.dtype
    linear, total = learnable.at(dtype), 0.0
    for part in spans(len(monitor.y), linear.chunk):
        bound = learnable.bound(linear, monitor.take(part), dtype)
        total += float(bound.total(natural.mean, natural.covariance))
    return total * count / len(monitor.y) - natural.divergence()


def _first_weights(
    learnable: Learnable, sample: Batch, trusted: int, dtype: torch.dtype
) -> NaturalGradient:
    """The best weights for a sample. Also sets the noise, which must absorb what they miss."""
    if learnable.prior.likelihood is not None:
        return first_sites(learnable, sample, trusted, dtype)
    with torch.no_grad():
        linear = learnable.at(dtype)
    sums = linear.sums(ArrayRows.of(sample), dtype)
    if learnable.prior.noise.free and not (linear.absorbs or sample.noise_var.any()):
        sums = fit_noise(learnable.prior, sums, linear.basis.size)
    return NaturalGradient(sums.gram * (trusted / len(sample.y)), linear.basis.size, dtype)


class MinibatchTraining:
    """Learns the free parameters.

    Attributes:
        natural: The weights as they stand.
    """

    def __init__(
        self, learnable: Learnable, problem: Problem, schedule: Schedule, precision: str
    ) -> None:
        self._learnable, self._problem, self._schedule = learnable, problem, schedule
        self._count, self._precision = problem.rows.count, precision
        self._vector = learnable.vector(self._count)
        self._adam = Adam(self._vector, schedule.learning_rate * self._vector.per_entry("step"))
        self._monitor = problem.rows.sample(_MONITOR_ROWS, problem.seed)
        batch_size = max(schedule.batch_size, Schedule.batch_size)
        self._trusted = min(self._count, _TRUSTED_BATCHES * batch_size)
        sample = problem.rows.sample(_MONITOR_ROWS, problem.seed + 2)
        self.natural = _first_weights(learnable, sample, self._trusted, self._safe_dtype())

    def _safe_dtype(self) -> torch.dtype:
        return self._learnable.safe_dtype(self._precision, self._monitor, self._count)

    def _estimate(self) -> float:
        return _estimate_bound(self._learnable, self.natural, self._monitor, self._count)

    def _step(self, batch: Batch, pace: float, warmth: float) -> None:
        prior, dtype = self._learnable.prior, self.natural.dtype
        cautious = prior.likelihood is not None and not prior.likelihood.log_concave
        bound = self._learnable.bound(self._learnable.at(dtype), batch, dtype)
        target = bound.gram(self.natural.mean, self.natural.covariance)
        target *= self._trusted / len(batch.y)
        if whole := len(batch.y) == self._count:
            rate = 1.0 if prior.likelihood is None else _WHOLE_RATE
            self.natural = self.natural.stepped(target, rate, cautious=cautious)
        # Otherwise the weights must not have seen this batch, or the gradient would overfit it.
        gradient = bound.gradient(self.natural.mean, self.natural.covariance, self._vector)
        gradient = gradient / len(batch.y) + prior.log_prior(self._vector)[1] / self._count
        if np.isfinite(gradient).all():
            self._adam.step(gradient, min(pace, warmth))
        if not whole:
            rate = self._schedule.natural_rate * math.sqrt(pace)
            self.natural = self.natural.stepped(target, rate, cautious=cautious)

    def run(self, tick: Tick) -> Trace:
        """The trace holds the bound, estimated on a fixed sample of rows."""
        problem, schedule, vector = self._problem, self._schedule, self._vector
        entry, size = problem.checkpoint.entry("minibatches"), self.natural.n_features
        step, stage, history, best_point = 0, 0, [self._estimate()], vector.get()
        if entry.saved:
            step, stage, history, best_point, point, self._adam.state, gram, is_coarse = entry.saved
            vector.set(point)
            dtype = torch.float32 if is_coarse else torch.float64
            self.natural = NaturalGradient(gram.to(problem.scaling.device), size, dtype)
        batches = islice(
            problem.rows.minibatches(schedule.batch_size, problem.seed + 1), step, None
        )
        while step < schedule.max_iter and stage < len(_PACES):
            step += 1
            self._step(next(batches), _PACES[stage], step / 5)
            tick(1)
            if step % _WINDOW and step < schedule.max_iter:
                continue
            if (value := self._estimate()) > max(history):
                best_point = vector.get()
            history, lag = [*history, value], 1 if stage else 2
            gain = max(history) - max(history[:-lag], default=-math.inf)
            stage += not step % _WINDOW and not gain > _PLATEAU * lag / 2 * self._count
            if not step % (3 * _WINDOW):
                self.natural = NaturalGradient(self.natural.gram, size, self._safe_dtype())
            weights = self.natural.gram, self.natural.dtype == torch.float32
            entry.keep((step, stage, history, best_point, vector.get(), self._adam.state, *weights))
        if not history[-1] > max(history) - _PLATEAU * self._count:
            vector.set(best_point)
        return Trace(history, converged=stage == len(_PACES))
