"""SVGP with a likelihood that is not Gaussian (Hensman, Matthews and Ghahramani, 2015).

    bound(q) = sum_i E_q log p(y_i | f_i) - KL(q || prior)

A natural-gradient step treats row i as a Gaussian observation, its site, whose precision is the
curvature of that expectation (Khan and Lin, 2017). So the gram matrices of `weights.py` serve here
too. Each of the C latent functions has its own, and they share the kernel.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import lower_product
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import Parameter, ParameterVector, Positive, as_tensor
from scalegp._table.rows import Batch, Sums
from scalegp._table.scaling import TargetTransform
from scalegp.backends._lowrank.minibatch import MinibatchTraining, NaturalGradient
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.weights import NOISE_FLOOR, LinearModel, RowSums
from scalegp.backends._problem import Problem
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes, Range
from scalegp.likelihoods._classes import Classes, softmax_expectation
from scalegp.likelihoods._quadrature import Normal

# Below it, the nodes would lie too close for the log density to show its curvature.
_LEAST_VARIANCE = 1e-10
_LEAST_PRECISION = 1e-100
_MOST_PASSES = 200
_LEAST_RATE = 1e-3
_NUDGE = 1e-6


class Expectation(NamedTuple):
    """`E log p(y | f)` for each row (n,), whose C latent values are independent and normal.

    `slope` and `curvature` (n, C) are its first derivative in their means, and minus its second.
    """

    value: Tensor
    slope: Tensor
    curvature: Tensor

    def sites(self, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The values and precisions (n, C) of Gaussian observations with these derivatives.

        `mean` (n, C) is the latent one. An outlier's precision may be negative.
        """
        is_flat = self.curvature.abs() < _LEAST_PRECISION
        precisions = self.curvature.masked_fill(is_flat, _LEAST_PRECISION)
        return mean + self.slope / precisions, precisions


def _unconstrained(value: float, allowed: Range) -> Parameter:
    """The log of its distance from its lower limit. The bounds widen to take in the start."""
    start, least, most = np.log(np.array([value, allowed.least, allowed.most]) - allowed.above)
    tensor = as_tensor(start).requires_grad_()
    return Parameter(tensor, lower=min(least, start), upper=max(most, start))


class VariationalModel(ObservationModel):
    """`likelihood` has a value for every parameter, and those named in `free` are learned.

    The batches that it takes have internal inputs, but keep y and `noise_var` in the user's units,
    as centring would round a count and lose a tiny amount. Latent values and noises are internal.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        target: TargetTransform,
        free: Iterable[str] = (),
        typical_y: float = 1.0,
    ) -> None:
        super().__init__(likelihood, target)
        self._typical_y = typical_y
        ranges = likelihood._parameters
        self._free = {name: _unconstrained(likelihood._value(name), ranges[name]) for name in free}

    def parameters(self) -> list[Parameter]:
        return list(self._free.values())

    def describe(self) -> Likelihood:
        values = {
            name: self.likelihood._parameters[name].above + math.exp(parameter.value.item())
            for name, parameter in self._free.items()
        }
        return self.likelihood._stepped(values, self._typical_y)

    def pseudo_observations(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Rough latent values (n, C), and their variances apart from the model's noise."""
        outcomes, target = Outcomes.of(batch), self.target
        values, variances = self.likelihood._pseudo_observations(outcomes, target)
        variances = (variances.T + outcomes.noise_var).T
        return _columns(target.forward(values), batch), _columns(
            variances / target.variance_unit, batch
        )

    def as_gaussian(self, batch: Batch) -> Batch:
        if isinstance(self.likelihood, Classes):
            # One function must stand for all: the classes' numbers, spread over -2 to 2.
            spread_out = 4 * batch.y / (self.likelihood.n_classes - 1) - 2
            return Batch(batch.X, spread_out, torch.ones_like(batch.y))
        values, variances = self.pseudo_observations(batch)
        return Batch(batch.X, values[:, 0], variances[:, 0])

    def expectation(
        self, batch: Batch, mean: Tensor, variance: Tensor, noise: Positive
    ) -> Expectation:
        """At latent marginals (n, C). Nothing in it is differentiable."""
        variance = variance.clamp_min(_LEAST_VARIANCE)
        if mean.shape[1] > 1:
            return Expectation(*softmax_expectation(batch.y, mean, variance))
        scale, unit = self.target.scale, self.target.variance_unit
        latent = Normal(
            self.target.inverse(mean[:, 0].cpu().numpy()), unit * variance[:, 0].cpu().numpy()
        )
        in_user_units = unit * max(noise().item(), NOISE_FLOOR)
        outcomes = Outcomes.of(batch)
        value, slope, curvature = self.describe()._expectation(outcomes, latent, in_user_units)
        if not self.likelihood._heavy_tailed:
            # The log density is concave, so anything less is an error of the quadrature.
            curvature = curvature.clip(0)
        if not self.likelihood._has_noise and batch.noise_var.any():
            # A gap blurs a row's latent value, so it counts for as much less as its site would.
            _, variances = self.likelihood._pseudo_observations(outcomes, self.target)
            weights = variances / (variances + outcomes.noise_var)
            value, slope, curvature = weights * value, weights * slope, weights * curvature
        # The model adds the Jacobian of the scaling to its evidence, which must cancel.
        internal = _columns(value + math.log(scale), batch)[:, 0]
        return Expectation(
            internal, _columns(slope * scale, batch), _columns(curvature * unit, batch)
        )


def _columns(values: np.ndarray, batch: Batch) -> Tensor:
    """(n, C), on the batch's device."""
    return torch.from_numpy(values.reshape(len(values), -1)).to(batch.y.device)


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
                start = parameter.value.data
                parameter.value.data = start + _NUDGE
                moved = self._observations.expectation(self._batch, *self._latent, self._noise)
                parameter.value.data = start
                outputs.append(parameter.value)
                cotangents.append((moved.value.sum() - total) / _NUDGE)
        return vector.gradient(outputs, cotangents)


class SiteTraining(MinibatchTraining):
    """Minibatch training for such a likelihood."""

    # A full step may overshoot.
    _whole_batch_rate = 0.6

    def _bound(self, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> SiteBound:
        return SiteBound(self._problem.observations, linear, batch, dtype)

    @torch.no_grad()
    def _first_weights(self, sample: Batch, dtype: torch.dtype) -> NaturalGradient:
        linear = self._learnable.at(dtype)
        bound = self._bound(linear, sample, dtype)
        gram = bound.first_gram() * (self._trusted_rows / len(sample.y))
        return NaturalGradient(gram, linear.n_with_prior, dtype)


@torch.no_grad()
def _chunk_sums(
    observations: ObservationModel,
    linear: LinearModel,
    weights: tuple[Tensor, Tensor],
    batch: Batch,
) -> Sums:
    """A chunk's expected log likelihood, and the gram matrices of its sites."""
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
