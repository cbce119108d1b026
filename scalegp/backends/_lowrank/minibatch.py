"""Minibatch training of the variational bound (Hensman, Fusi and Lawrence, 2013).

Two optimisers alternate: natural gradients for the Gaussian over the weights, and Adam for the
kernel, the likelihood and the inducing points. After each window of steps the bound is estimated on
a fixed sample. When it levels off the steps shrink, which removes their own noise.
"""

import math
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from scalegp._data.rows import ArrayRows, Batch
from scalegp._numerics.optimize import Adam, Trace
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Tick
from scalegp.backends._lowrank.bound import Bound, gaussian_bound
from scalegp.backends._lowrank.learnable import Learnable
from scalegp.backends._lowrank.natural_gradient import NaturalGradient
from scalegp.backends._lowrank.weights import LinearModel, fit_noise
from scalegp.backends._problem import Problem

_WINDOW_STEPS = 20
_MONITOR_ROWS = 8192
# Each stage's steps, as a share of the learning rate.
_PACES = (1.0, 0.35, 0.1)
# Adam's first steps rest on too few gradients, so they are shortened.
_RAMP_STEPS = 5
_STEPS_BETWEEN_PROBES = 3 * _WINDOW_STEPS


@dataclass(frozen=True)
class Schedule:
    """The settings of `SVGP` that drive minibatch training, with its defaults."""

    batch_size: int = 2048
    max_iter: int = 2000
    learning_rate: float = 0.05
    natural_rate: float = 0.3


@dataclass
class _Progress:
    """How far training has come.

    Attributes:
        stage: A place in `_PACES`, or just past its end when training has converged.
        history: The estimated bound, at the start and after each window.
        best_point: The parameters where that was highest.
    """

    step: int
    stage: int
    history: list[float]
    best_point: np.ndarray


class MinibatchTraining:
    """Learns the free parameters, for Gaussian noise.

    Attributes:
        natural: The weights as they stand.
    """

    # The natural-gradient rate when one batch holds all the rows. A full step is then exact.
    _whole_batch_rate = 1.0

    def __init__(
        self, learnable: Learnable, problem: Problem, schedule: Schedule, precision: str
    ) -> None:
        self._learnable = learnable
        self._problem = problem
        self._schedule = schedule
        self._precision = precision
        self._n_rows = problem.rows.count
        self._tuning = problem.tuning.low_rank
        self._vector = learnable.vector(problem)
        self._adam = Adam(self._vector, schedule.learning_rate * self._vector.per_entry("step"))
        self._monitor = problem.rows.sample(_MONITOR_ROWS, problem.seed)
        batch_size = max(schedule.batch_size, Schedule.batch_size)
        self._trusted_rows = min(self._n_rows, self._tuning.trusted_batches * batch_size)
        sample = problem.rows.sample(_MONITOR_ROWS, problem.seed + 2)
        self.natural = self._first_weights(sample, self._safe_dtype())

    def _bound(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> Bound:
        return gaussian_bound(linear, batch, dtype, self._problem.has_known_noise)

    def _first_weights(self, sample: Batch, dtype: torch.dtype) -> NaturalGradient:
        """The best weights for a sample. Also sets the noise, which must absorb what they miss."""
        prior = self._learnable.prior
        with torch.no_grad():
            linear = self._learnable.at(dtype)
        sums = linear.sums(ArrayRows.of(sample), dtype)
        if prior.noise.free and not (linear.absorbs or sample.noise_var.any()):
            sums = fit_noise(prior, sums, linear.n_with_prior)
        gram = sums.gram * (self._trusted_rows / len(sample.y))
        return NaturalGradient(gram, linear.n_with_prior, dtype)

    def _safe_dtype(self) -> torch.dtype:
        sample = self._problem.observations.as_gaussian(self._monitor)
        return self._learnable.safe_dtype(self._precision, self._problem, sample)

    @torch.no_grad()
    def _estimate_bound(self) -> float:
        natural = self.natural
        linear = self._learnable.at(natural.dtype)
        total = 0.0
        for part in spans(len(self._monitor.y), linear.chunk):
            bound = self._bound(linear, self._monitor.take(part), natural.dtype)
            total += float(bound.total(natural.mean, natural.covariance))
        return total * self._n_rows / len(self._monitor.y) - natural.divergence()

    def _step(self, batch: Batch, pace: float, ramp: float) -> None:
        dtype = self.natural.dtype
        cautious = self._problem.likelihood._heavy_tailed
        bound = self._bound(self._learnable.at(dtype), batch, dtype)
        target = bound.gram(self.natural.mean, self.natural.covariance)
        target *= self._trusted_rows / len(batch.y)
        # Unless it is all the rows, the weights see a batch last, or the gradient would overfit it.
        is_all_rows = len(batch.y) == self._n_rows
        if is_all_rows:
            self.natural = self.natural.stepped(target, self._whole_batch_rate, cautious=cautious)

        of_batch = bound.gradient(self.natural.mean, self.natural.covariance, self._vector)
        _, of_hyperprior = self._learnable.prior.log_hyperprior(self._vector)
        gradient_a_row = of_batch / len(batch.y) + of_hyperprior / self._n_rows
        if np.isfinite(gradient_a_row).all():
            self._adam.step(gradient_a_row, min(pace, ramp))

        if not is_all_rows:
            rate = self._schedule.natural_rate * math.sqrt(pace)
            self.natural = self.natural.stepped(target, rate, cautious=cautious)

    def _end_window(self, progress: _Progress) -> None:
        value = self._estimate_bound()
        if value > max(progress.history):
            progress.best_point = self._vector.get()
        progress.history = [*progress.history, value]

        # The first stage has the noisiest steps, so it is judged over two windows.
        n_windows = 2 if progress.stage == 0 else 1
        best_before = max(progress.history[:-n_windows], default=-math.inf)
        gain = max(progress.history) - best_before
        improving = gain > self._tuning.plateau * n_windows * self._n_rows  # False for NaN too
        window_was_whole = progress.step % _WINDOW_STEPS == 0
        if window_was_whole and not improving:
            progress.stage += 1

        if progress.step % _STEPS_BETWEEN_PROBES == 0:
            size = self.natural.n_with_prior
            self.natural = NaturalGradient(self.natural.gram, size, self._safe_dtype())

    def _state(self, progress: _Progress) -> dict[str, Any]:
        return {
            "progress": asdict(progress),
            "point": self._vector.get(),
            "adam": self._adam.state,
            "gram": self.natural.gram,
            "float32": self.natural.dtype == torch.float32,
        }

    def _resume(self, state: dict[str, Any]) -> _Progress:
        self._vector.set(state["point"])
        self._adam.state = state["adam"]
        gram = state["gram"].to(self._problem.scaling.device)
        dtype = torch.float32 if state["float32"] else torch.float64
        self.natural = NaturalGradient(gram, self.natural.n_with_prior, dtype)
        return _Progress(**state["progress"])

    def run(self, tick: Tick) -> Trace:
        """The trace holds the bound, estimated on a fixed sample of rows."""
        entry = self._problem.checkpoint.entry("minibatches")
        if entry.saved:
            progress = self._resume(entry.saved)
        else:
            progress = _Progress(0, 0, [self._estimate_bound()], self._vector.get())
        batches = self._problem.rows.minibatches(self._schedule.batch_size, self._problem.seed + 1)
        batches = islice(batches, progress.step, None)
        max_iter = self._schedule.max_iter

        while progress.step < max_iter and progress.stage < len(_PACES):
            progress.step += 1
            self._step(next(batches), _PACES[progress.stage], progress.step / _RAMP_STEPS)
            tick(1)
            if progress.step % _WINDOW_STEPS == 0 or progress.step == max_iter:
                self._end_window(progress)
                entry.keep(self._state(progress))

        slack = 2 * self._tuning.plateau * self._n_rows
        ended_near_best = progress.history[-1] > max(progress.history) - slack
        if not ended_near_best:
            self._vector.set(progress.best_point)
        return Trace(progress.history, converged=progress.stage == len(_PACES))
