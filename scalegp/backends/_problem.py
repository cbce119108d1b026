"""What a backend is given: standardised rows, and a kernel and noise to bind to them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows
from scalegp._data.scaling import Scaling
from scalegp._data.trend import Trend
from scalegp._numerics.optimize import Objective
from scalegp._numerics.parameters import BoundReached, Parameter, ParameterVector, Positive
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.progress import Progress
from scalegp.kernels import Matern
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import bind
from scalegp.likelihoods._training import Likelihood

SAMPLE_ROWS = 2000
_TYPICAL_NOISE = 0.03
LEAST_LEARNED_NOISE = 1e-8


@dataclass(frozen=True)
class Prior:
    """A GP prior in internal units. `kernel` is what `covariance` was bound from."""

    kernel: Any
    covariance: Covariance
    noise: Positive
    trend: Trend
    scaling: Scaling
    likelihood: Likelihood | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    @classmethod
    def held(cls, kernel: Any, noise: float, trend: Trend, scaling: Scaling) -> "Prior":
        """The prior with this kernel and noise, in the user's units, and nothing to learn."""
        unit = scaling.y_scale**2
        held_noise = Positive(noise, lambda: 1.0, role="noise", free=False, unit=unit)
        return cls(kernel, bind(kernel, Context(scaling, unit=unit)), held_noise, trend, scaling)

    def frozen(self) -> "Prior":
        """Rebuilt from the numbers that the user will see, so that they reproduce the fit."""
        noise = float(self.noise.in_user_units())
        return self.held(self.covariance.describe(), noise, self.trend, self.scaling)

    def vector(self, n_rows: int, *more: Parameter) -> ParameterVector:
        """The free parameters, for a fit to `n_rows` rows."""
        own = [] if self.likelihood is None else self.likelihood.parameters()
        return ParameterVector([*self.covariance.parameters(), self.noise, *own, *more], n_rows)

    def bounds_reached(self) -> list[BoundReached]:
        numbers = [
            p for p in (*self.covariance.parameters(), self.noise) if isinstance(p, Positive)
        ]
        return [bound for number in numbers for bound in number.bounds_reached()]

    def start_from(self, other: "Prior") -> "Prior":
        """Take the values of a prior that differs at most in smoothness and rotation."""
        theirs = {p.role: p.value for p in other.vector(1).parameters}
        with torch.no_grad():
            for parameter in self.vector(1).parameters:
                parameter.value.copy_(theirs.get(parameter.role, parameter.value))
        return self

    def log_prior(self, vector: ParameterVector) -> tuple[float, np.ndarray]:
        """The weak priors and any of the user's, with the gradient."""
        value, gradient = vector.log_prior()
        for term in self.covariance.log_priors():
            value += float(term.detach())
            gradient = gradient + vector.gradient([term], [torch.ones_like(term)])
        return value, gradient

    def with_prior(self, vector: ParameterVector, evidence: Objective) -> Objective:
        """`evidence` plus the log prior."""

        def objective() -> tuple[float, np.ndarray]:
            (value, gradient), (penalty, prior_gradient) = evidence(), self.log_prior(vector)
            return value + penalty, gradient + prior_gradient

        return self.checkpoint.remembering("objective", objective)

    def noise_of(self, batch: Batch) -> Tensor:
        """The total noise variance (n,) of each row."""
        return self.noise() + batch.noise_var


@dataclass(frozen=True)
class Problem:
    """One call of `fit`. `kernel` and `noise` are the user's arguments, in the user's units.

    A `likelihood` of None is Gaussian. With `warm_noise`, it and the kernel are an earlier fit's.
    """

    rows: Rows
    scaling: Scaling
    trend: Trend
    kernel: Any
    noise: float | None
    optimize: bool
    seed: int
    progress: Progress
    likelihood: Likelihood | None = None
    warm_noise: float | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    @property
    def warm(self) -> bool:
        return self.warm_noise is not None

    @cached_property
    def sample(self) -> Batch:
        """Random rows from which to start."""
        return self.rows.sample(SAMPLE_ROWS, self.seed)

    @property
    def given_kernel(self) -> Any:
        """The user's kernel, or what stands for `None` when nothing is chosen."""
        return Matern() if self.kernel is None else self.kernel

    def on(self, rows: Rows) -> "Problem":
        """A copy for most of the rows, which starts from the same sample and so chooses alike."""
        changed = replace(self, rows=rows)
        vars(changed)["sample"] = self.sample
        return changed

    def within(self, part: str) -> "Problem":
        """A copy whose steps are recorded under the name of a part of the fit."""
        changed = replace(self, checkpoint=self.checkpoint.within(part))
        vars(changed)["sample"] = self.sample
        return changed

    def quiet(self, **changes: Any) -> "Problem":
        """A changed copy that shows no progress, for pilot fits."""
        return replace(self, progress=Progress(), **changes)

    def bind(
        self, kernel: Any, *, least_noise: float = LEAST_LEARNED_NOISE, rigid: bool = False
    ) -> Prior:
        """A prior at its starting values. `least_noise` bounds a learned noise (internal units)."""
        X, y, _ = self.sample.to("cpu")
        # About a known mean, the kernel must also explain any offset of y from it.
        target = 1.0 if self.trend.size else max(1.0, float(y.square().mean()))
        unit = self.scaling.y_scale**2
        context = Context(self.scaling, (X, y), self.optimize, rigid, unit, target)
        free = self.noise is None
        given = (self.warm_noise or None) if free else self.noise
        noise = Positive(given, lambda: _TYPICAL_NOISE, role="noise", free=free, unit=unit)
        noise.lower = np.log(least_noise)
        covariance = bind(kernel, context)
        return Prior(
            kernel, covariance, noise, self.trend, self.scaling, checkpoint=self.checkpoint
        )
