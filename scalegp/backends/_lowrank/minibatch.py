"""Minibatch training of the variational bound (Hensman, Fusi and Lawrence, 2013).

Two optimisers alternate: natural gradients for the Gaussian over the weights, and Adam for the
kernel, the likelihood and the inducing points. After each window of steps the bound is estimated on
a fixed sample. When it levels off the steps shrink, which removes their own noise.

For Gaussian noise the bound is

    bound(q) = sum_i E_q log N(y_i | a_i'w, lam_i) - t_i / (2 lam_i)  -  KL(q || prior)

The notation is that of `weights.py`, and q is any Gaussian over the weights w. No hyperparameter
enters the last term. At the best q the bound equals the evidence, and so does its gradient; one
function therefore serves minibatch and full-batch training. The natural parameters of q are the
entries of a gram matrix G, and a natural-gradient step is `G <- (1 - rate) G + rate G_batch`.
"""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from scalegp._bases.nystrom import NystromBasis, whitening_gradient
from scalegp._numerics.linalg import (
    lower_product,
    mirror_lower,
    times_lower,
    times_lower_transposed,
    try_cholesky,
)
from scalegp._numerics.optimize import Adam, Trace
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Tick
from scalegp._table.rows import ArrayRows, Batch, Rows, Sums
from scalegp.backends._lowrank.weights import (
    Learnable,
    LinearModel,
    Weights,
    fit_noise,
    weighted_gram,
)
from scalegp.backends._problem import Problem

# Where curvature can be negative, a step keeps this share of the precision in every direction.
_KEPT_PRECISION = 0.25
_LEAST_RATE = 1e-6
_WINDOW_STEPS = 20
_MONITOR_ROWS = 8192
# Each stage's steps, as a share of the learning rate.
_PACES = (1.0, 0.35, 0.1)
# Adam's first steps rest on too few gradients, so they are shortened.
_RAMP_STEPS = 5
_STEPS_BETWEEN_PROBES = 3 * _WINDOW_STEPS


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
        bound = gaussian_bound(self._linear, batch, self.covariance.dtype, batch.has_own_noise)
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


class NaturalGradient:
    """`gram` is (P + 1, P + 1) for P weights, or a stack of such for several latent functions.

    Attributes:
        mean, covariance: Of the weights, with the same leading shape. The latter is in `dtype`.
    """

    def __init__(self, gram: Tensor, n_with_prior: int, dtype: torch.dtype) -> None:
        self.gram = gram
        self.n_with_prior = n_with_prior
        self.dtype = dtype
        is_stack = gram.ndim > 2
        self._weights = [Weights(part, n_with_prior) for part in (gram if is_stack else [gram])]
        means = [weights.mean for weights in self._weights]
        covariances = [weights.covariance(dtype) for weights in self._weights]
        self.mean = torch.stack(means) if is_stack else means[0]
        self.covariance = torch.stack(covariances) if is_stack else covariances[0]

    def stepped(self, target: Tensor, rate: float, *, cautious: bool) -> "NaturalGradient":
        """Moved towards the gram matrix `target`, unless that has overflowed.

        A `cautious` step is halved until the precision stays safely positive.
        """
        target = target.where(target.sum().isfinite(), self.gram)
        while cautious and rate > _LEAST_RATE and not self._keeps_precision(target, rate):
            rate /= 2
        return NaturalGradient(self.gram.lerp(target, rate), self.n_with_prior, self.dtype)

    def _keeps_precision(self, target: Tensor, rate: float) -> bool:
        """Whether the new precision, less the share to keep of the old, is positive definite."""
        excess = ((1 - rate - _KEPT_PRECISION) * self.gram + rate * target)[..., :-1, :-1]
        excess.diagonal(dim1=-2, dim2=-1)[..., : self.n_with_prior] += 1 - _KEPT_PRECISION
        return try_cholesky(excess) is not None

    def divergence(self) -> float:
        """KL from the prior, with a flat prior taken as a density of 1."""
        variances = self.covariance.diagonal(dim1=-2, dim2=-1)[..., : self.n_with_prior]
        expected_square = (variances + self.mean[..., : self.n_with_prior].square()).sum()
        half_log_precision = sum(w.factor.diagonal().log().sum() for w in self._weights)
        return float((expected_square - self.mean.numel()) / 2 + half_log_precision)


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
        if prior.noise.free and not (linear.absorbs or sample.has_own_noise):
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
