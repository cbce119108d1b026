"""A likelihood as SVGP's bound sees it: `E log p(y | f)` in internal units, and its parameters."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._data.target import TargetTransform
from scalegp._numerics.parameters import Parameter, Positive, as_tensor
from scalegp.backends._lowrank.weights import NOISE_FLOOR
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes, Range
from scalegp.likelihoods._classes import Classes, softmax_expectation
from scalegp.likelihoods._quadrature import Normal

# Below it, the nodes would lie too close for the log density to show its curvature.
_LEAST_VARIANCE = 1e-10
_LEAST_PRECISION = 1e-100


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
