"""SVGP with a likelihood that is not Gaussian (Hensman, Matthews and Ghahramani, 2015).

    bound(q) = sum_i E_q log p(y_i | f_i) - KL(q || prior)

A natural-gradient step treats row i as a Gaussian observation, its site, whose precision is the
curvature of that expectation (Khan and Lin, 2017). So the gram matrices of `weights.py` serve here
too. Each of the C latent functions has its own, and they share the kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Sums
from scalegp._numerics.linalg import lower_product
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import Parameter, ParameterVector
from scalegp.backends._lowrank.minibatch import MinibatchTraining
from scalegp.backends._lowrank.natural_gradient import NaturalGradient
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._lowrank.weights import NOISE_FLOOR, LinearModel, RowSums
from scalegp.backends._problem import Problem
from scalegp.likelihoods._base import ObservationModel

_MOST_PASSES = 200
_LEAST_RATE = 1e-3
_NUDGE = 1e-6


class SiteBound:
    """A `Bound` for weights with means (C, P) and covariances (C, P, P)."""

    def __init__(
        self, observations: ObservationModel, linear: LinearModel, batch: Batch, dtype: torch.dtype
    ) -> None:
        assert isinstance(observations, VariationalModel)
        self._observations = observations
        self._batch = batch
        self._features = linear.basis.features(batch.X, dtype)
        # The sites take the place of y, which is not in internal units.
        self._columns = linear.columns(batch._replace(y=0 * batch.y), self._features.detach())
        self._residual_variance = linear.basis.residual_variance(batch.X, self._features.detach())
        self._noise = linear.prior.noise
        self._evaluated_at: Tensor | None = None

    def _evaluate(self, mean: Tensor, covariance: Tensor) -> None:
        """Find the latent moments and the expectations, unless that was done for these weights."""
        if self._evaluated_at is mean:
            return
        self._evaluated_at = mean
        design = self._columns[:, :-1]
        self._design_times_covariance = design @ covariance
        latent_mean = (design @ mean.to(design.dtype).T).double()
        of_weights = torch.linalg.vecdot(self._design_times_covariance, design).T
        self._latent = latent_mean, of_weights + self._residual_variance.detach()[:, None]
        self._expected = self._observations.expectation(self._batch, *self._latent, self._noise)

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        self._evaluate(mean, covariance)
        return self._expected.value.sum()

    def _grams(self, values: Tensor, precisions: Tensor) -> Tensor:
        """The gram matrices (C, P + 1, P + 1) of sites (n, C)."""
        columns = self._columns
        weighted = (columns * of_rows[:, None] for of_rows in precisions.T.to(columns.dtype))
        grams = torch.stack([lower_product(part, columns) for part in weighted]).double()
        grams[:, -1] = (precisions * values).T.to(columns.dtype) @ columns
        return grams

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        self._evaluate(mean, covariance)
        return self._grams(*self._expected.sites(self._latent[0]))

    def first_gram(self) -> Tensor:
        """Of the likelihood's pseudo-observations."""
        values, variances = self._observations.pseudo_observations(self._batch)
        return self._grams(values, 1 / (variances + self._noise().detach()).clamp_min(NOISE_FLOOR))

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total = self.total(mean, covariance)
        size = self._features.shape[1]
        dtype = self._features.dtype
        slope = self._expected.slope.to(dtype)
        curvature = self._expected.curvature.to(dtype)
        # The features enter through the latent mean, the residual variance and the weights' own.
        by_features = slope @ mean[:, :size].to(dtype)
        by_features.addcmul_(self._features.detach(), curvature.sum(1, keepdim=True))
        for product, of_rows in zip(self._design_times_covariance, curvature.T, strict=True):
            by_features.addcmul_(product[:, :size], of_rows[:, None], value=-1)
        by_diagonal = -self._expected.curvature.sum(1) / 2
        outputs, cotangents = [self._features, self._residual_variance], [by_features, by_diagonal]
        # The likelihood's own parameters are few, so each takes a forward difference.
        for parameter in (*self._observations.parameters(), self._noise):
            if parameter.free:
                with _nudged(parameter):
                    moved = self._observations.expectation(self._batch, *self._latent, self._noise)
                outputs.append(parameter.value)
                cotangents.append((moved.value.sum() - total) / _NUDGE)
        return vector.gradient(outputs, cotangents)


@contextmanager
def _nudged(parameter: Parameter) -> Iterator[None]:
    start = parameter.value.data
    parameter.value.data = start + _NUDGE
    try:
        yield
    finally:
        parameter.value.data = start


class SiteTraining(MinibatchTraining):
    """Minibatch training for such a likelihood."""

    # A full step may overshoot.
    _whole_batch_rate = 0.6

    def _bound(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> SiteBound:
        return SiteBound(self._problem.observations, linear, batch, dtype)

    @torch.no_grad()
    def _first_weights(self, sample: Batch, dtype: torch.dtype) -> NaturalGradient:
        linear = self._learnable.at(dtype)
        bound = SiteBound(self._problem.observations, linear, sample, dtype)
        gram = bound.first_gram() * (self._trusted_rows / len(sample.y))
        return NaturalGradient(gram, linear.n_with_prior, dtype)


@torch.no_grad()
def _chunk_sums(
    observations: ObservationModel,
    linear: LinearModel,
    weights: tuple[Tensor, Tensor],
    batch: Batch,
) -> Sums:
    mean, covariance = weights
    bound = SiteBound(observations, linear, batch, covariance.dtype)
    return bound.total(mean, covariance), bound.gram(mean, covariance)


def _one_pass(
    linear: LinearModel, natural: NaturalGradient, problem: Problem
) -> tuple[float, Tensor]:
    """The bound over all the rows, and where a full natural-gradient step would lead."""
    n_rows = problem.rows.count
    weights = natural.mean, natural.covariance
    of_chunk = partial(_chunk_sums, problem.observations, linear, weights)
    with problem.progress.stage("Conditioning on all rows", n_rows, "row") as tick:
        entry = problem.checkpoint.entry("natural-gradient pass")
        expected, gram = problem.rows.map_add(of_chunk, linear.chunk, tick, entry=entry)
    return float(expected) - natural.divergence(), gram.to(problem.scaling.device)


def settle_sites(
    linear: LinearModel, natural: NaturalGradient, problem: Problem
) -> tuple[list[WeightPosterior], Trace]:
    """Natural-gradient steps on all rows, shortened whenever the bound falls.

    Returns the posterior of each latent function, and the bound after each step.
    """
    n_rows = problem.rows.count
    tolerance = max(1e-5, min(1e-8 * n_rows**2, 2e-4 * n_rows))  # nats
    bound, target = _one_pass(linear, natural, problem)
    trace = Trace([bound], converged=False)
    rate = 1.0
    for _ in range(_MOST_PASSES):
        trial = natural.stepped(target, rate, cautious=True)
        trial_bound, trial_target = _one_pass(linear, trial, problem)
        trace.converged = abs(trial_bound - bound) < tolerance * rate or rate < _LEAST_RATE
        if trial_bound > bound:
            natural, bound, target = trial, trial_bound, trial_target
            trace.history.append(bound)
            rate = min(1.25 * rate, 1.0)
        else:
            rate /= 2
        if trace.converged:
            break
    zero = natural.gram.new_zeros(())
    sums = [RowSums(gram, zero, zero, zero + n_rows) for gram in natural.gram]
    if not problem.likelihood._conjugate:
        # The sites hold the likelihood's own noise.
        linear = replace(linear, prior=linear.prior.with_noise(0.0))
    return [WeightPosterior(linear, each) for each in sums], trace
