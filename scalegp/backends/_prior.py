"""A GP prior with its noise, in internal units: `y = h(x)' beta + f(x) + e`, `f ~ GP(0, k)`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._data.pools import EvenPools
from scalegp._data.rows import Batch
from scalegp._data.scaling import Scaling
from scalegp._data.trend import Trend
from scalegp._numerics.optimize import Objective
from scalegp._numerics.parameters import BoundReached, Parameter, ParameterVector, Positive
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import bind


@dataclass(frozen=True)
class VariancePrior:
    """A half-normal prior on the mean of `k(x, x)` over some points X (n, d), for any kernel."""

    scale: float
    X: Tensor

    def standardised(
        self, covariance: Covariance, vector: ParameterVector
    ) -> tuple[float, np.ndarray]:
        """That mean over `scale`, and its gradient (p,)."""
        with torch.enable_grad():
            z = covariance.diagonal(self.X).mean() / self.scale
        return float(z.detach()), vector.gradient([z], [torch.ones_like(z)])


@dataclass(frozen=True)
class Prior:
    """Learning changes the parameters of `covariance` and `noise` in place.

    `kernel` is what `covariance` was bound from. If it is to be fitted to the means of `pools`,
    the scatter within them acts as one more prior on the noise.
    """

    kernel: Any
    covariance: Covariance
    noise: Positive
    trend: Trend
    scaling: Scaling
    pools: EvenPools | None = None
    on_variance: VariancePrior | None = None

    @classmethod
    def held(cls, kernel: Any, noise: float, trend: Trend, scaling: Scaling) -> "Prior":
        """The prior with this kernel and noise, in the user's units, and nothing to learn."""
        unit = scaling.target.variance_unit
        held_noise = Positive(noise, lambda: 1.0, role="noise", free=False, unit=unit)
        covariance = bind(kernel, Context(scaling, unit=unit))
        return cls(kernel, covariance, held_noise, trend, scaling)

    def frozen(self) -> "Prior":
        """Rebuilt from the numbers that the user will see, so that they reproduce the fit."""
        noise = float(self.noise.in_user_units())
        return self.held(self.covariance.describe(), noise, self.trend, self.scaling)

    def with_noise(self, noise: float) -> "Prior":
        """A held prior with another noise, in the user's units."""
        return self.held(self.kernel, noise, self.trend, self.scaling)

    def noise_of(self, batch: Batch) -> Tensor:
        """The total noise variance (n,) of each row."""
        if batch.noise_share is None:
            return self.noise() + batch.noise_var
        return self.noise() * batch.noise_share + batch.noise_var

    def vector(self, n_rows: int, *more: Parameter) -> ParameterVector:
        """The free parameters, its own and then `more`, for a fit to `n_rows` rows."""
        return ParameterVector([*self.covariance.parameters(), self.noise, *more], n_rows)

    @property
    def is_held(self) -> bool:
        """Whether it has nothing to learn."""
        return not any(p.free for p in (*self.covariance.parameters(), self.noise))

    def bounds_reached(self) -> list[BoundReached]:
        parameters = [*self.covariance.parameters(), self.noise]
        bounded = [p for p in parameters if isinstance(p, Positive)]
        return [bound for parameter in bounded for bound in parameter.bounds_reached()]

    def start_from(self, other: "Prior") -> "Prior":
        """Take the values of a prior that differs at most in smoothness and in its metric."""
        theirs = {p.role: p.value for p in other.vector(1).parameters}
        with torch.no_grad():
            for parameter in self.vector(1).parameters:
                value = theirs.get(parameter.role, parameter.value)
                # One length scale for all columns starts from the mean of their logs.
                parameter.value.copy_(value if parameter.value.ndim else value.mean())
        return self

    def log_hyperprior(self, vector: ParameterVector) -> tuple[float, np.ndarray]:
        """The log density of the weak priors on `vector` and of the user's, and its gradient."""
        value, gradient = vector.log_prior()
        for term in self.covariance.log_priors():
            value += float(term.detach())
            gradient = gradient + vector.gradient([term], [torch.ones_like(term)])
        if self.on_variance is not None:
            z, slope = self.on_variance.standardised(self.covariance, vector)
            value -= z**2 / 2
            gradient = gradient - z * slope
        if self.pools is not None:
            noise = float(self.noise().detach())
            log_scatter, by_noise = self.pools.log_scatter(noise)
            value += log_scatter
            gradient = gradient + np.where(vector.roles == "noise", noise * by_noise, 0)
        return value, gradient

    def hyperprior_information(self, vector: ParameterVector) -> np.ndarray:
        """About minus the second derivatives (p, p) of that."""
        information = vector.prior_information()
        if self.on_variance is not None:
            _, slope = self.on_variance.standardised(self.covariance, vector)
            information += 2 * np.outer(slope, slope)  # exact in a log variance
        if self.pools is not None:
            of_scatter = self.pools.information(float(self.noise().detach()))
            information += np.diag((vector.roles == "noise") * of_scatter)
        return information

    def with_hyperprior(self, vector: ParameterVector, evidence: Objective) -> Objective:
        """`evidence` plus `log_hyperprior`."""

        def objective() -> tuple[float, np.ndarray]:
            value, gradient = evidence()
            penalty, slope = self.log_hyperprior(vector)
            return value + penalty, gradient + slope

        return objective
