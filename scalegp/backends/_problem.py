"""What a backend is given: standardised rows, a prior, and the settings that steer learning."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.optimize import Objective
from scalegp._numerics.parameters import BoundReached, Parameter, ParameterVector, Positive
from scalegp._runtime.progress import Checkpoint, Progress
from scalegp._table.pools import EvenPools
from scalegp._table.rows import Batch, Rows, Sums
from scalegp._table.scaling import Scaling
from scalegp._table.trend import Trend
from scalegp.kernels import Matern
from scalegp.kernels._covariance import Context, Covariance, Start
from scalegp.kernels._kernel import bind
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import Likelihood, ObservationModel

SAMPLE_ROWS = 2000
_VARIANCE_ROWS = 64
# Both are shares of y's variance.
_TYPICAL_NOISE = 0.03
LEAST_LEARNED_NOISE = 1e-8
# With so many degrees of freedom, the scatter within pools is a good start for the noise.
_TELLING_SCATTER = 10
# The scale of the hyperprior that ties the logs of a chosen kernel's length scales together.
_TIE = 0.7
# In more dimensions every point is far from the rows, and gaps are no separate matter.
_MAP_AXES = 3
# An axis that is this much shorter than the longest, in length scales, does not count.
_IDLE_AXIS = 0.01


@dataclass(frozen=True)
class VecchiaTuning:
    # Judgement. The error of a fitted number goes as one over the root of these.
    rough_conditionals: int = 8000
    final_conditionals: int = 50_000
    # A rough fit stops when less than this is left to gain, in nats a row.
    rough_tolerance: float = 1e-4
    # On a CPU the torch route takes some fifty times as long for each.
    torch_thinning: int = 8
    # The variance of a fitted variance grows with the kurtosis, so beyond this the sample
    # does too. Sized on flights.
    mild_kurtosis: float = 10.0
    most_growth_for_tails: float = 2.0
    # Judgement. Neighbours are searched again when the log distances have changed unevenly
    # by this much, at most so many times.
    distortion: float = 0.1
    most_searches: int = 5
    # Among evenly scattered rows on a map, under 1% of points exceed this with 30 neighbours.
    gap_ratio: float = 0.4


@dataclass(frozen=True)
class LowRankTuning:
    # Judgement. Up to this many rows, L-BFGS on all of them is quicker than minibatches.
    minibatches_from: int = 5000
    # Judgement. L-BFGS then polishes for this many rows times iterations, if that allows so
    # many. The 6 that 100,000 flights would get lower VFE's RMSE by 0.8% and treble its time.
    polish_rows: int = 600_000
    fewest_polishes: int = 12
    # A step on a quarter of the usual basis costs an eighth of the work. On flights, going on until
    # the bound levels off saves nearly half of the later steps.
    warm_up_from: int = 100_000
    warm_up_size: int = 128
    warm_up_steps: int = 200
    # Judgement, in nats a row for a window of steps. It is 0.3% of the predictive std.
    plateau: float = 0.003
    # The natural gradient remembers a few batches. Weights that took them for millions of
    # rows would be overconfident and overfit, so they stand for at most this many.
    trusted_batches: int = 10
    # With other likelihoods, batches grow until so many make a pass. Sized on flights.
    batches_a_pass: int = 120
    largest_batch: int = 8192
    # In multiply-adds a pass. Below the first, float64 takes some hundredths of a second.
    # From the second, the compiled pass saves the time that loading its code takes.
    float32_from: float = 2e9
    compiled_from: float = 3e10


@dataclass(frozen=True)
class Tuning:
    # Beyond twice a pilot's rows, one gradient costs as much as eight of the pilot's.
    exact_is_quick_up_to: int = 1000
    vecchia: VecchiaTuning = VecchiaTuning()
    low_rank: LowRankTuning = LowRankTuning()


TUNING = Tuning()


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
        covariance = bind(kernel, Context(scaling, unit=unit, start=Start.beside(trend)))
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
            log_scatter, by_noise, _ = self.pools.on_noise(float(self.noise().detach()))
            value += log_scatter
            gradient = gradient + (vector.roles == "noise") * by_noise
        return value, gradient

    def hyperprior_information(self, vector: ParameterVector) -> np.ndarray:
        """About minus the second derivatives (p, p) of that."""
        information = vector.prior_information()
        if self.on_variance is not None:
            _, slope = self.on_variance.standardised(self.covariance, vector)
            information += 2 * np.outer(slope, slope)  # exact in a log variance
        if self.pools is not None:
            *_, of_scatter = self.pools.on_noise(float(self.noise().detach()))
            information += np.diag((vector.roles == "noise") * of_scatter)
        return information

    def with_hyperprior(self, vector: ParameterVector, evidence: Objective) -> Objective:
        """`evidence` plus `log_hyperprior`."""

        def objective() -> tuple[float, np.ndarray]:
            value, gradient = evidence()
            penalty, slope = self.log_hyperprior(vector)
            return value + penalty, gradient + slope

        return objective


def _count_known_noise(batch: Batch) -> Sums:
    return (batch.noise_var.count_nonzero(),)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One call of `fit`.

    Attributes:
        rows: In internal units.
        box: The lowest and the highest corner (d,) of a box that holds the rows.
        variance_scale: Of a half-normal prior on the kernel's variance, if it is finite.
        kernel: The one to learn. Before the search, it may be `None` or one of its names.
        is_chosen: Whether the fit chose it, and so ties its length scales together.
        n_hidden: How many of its held hyperparameters were estimated from y.
        noise: The user's, in squared units of y, or `None` to learn it.
        optimize: Whether to learn the kernel's hyperparameters and any inducing points.
        n_restarts: How many random starts to try as well.
        time_column: Which of the user's columns is the time, if they said.
        warm_noise: An earlier fit's noise. If there is one, `kernel` is that fit's too.
        pools: Those whose means the `rows` are, if they are means.
        kernel_columns: The inputs of a kernel that the fit chooses, if not all of them.
        is_censored: Whether any row may be.
    """

    rows: Rows
    scaling: Scaling
    trend: Trend
    observations: ObservationModel
    tuning: Tuning = TUNING
    box: tuple[Tensor, Tensor] | None = None
    variance_scale: float = math.inf
    kernel: Any = None
    is_chosen: bool = False
    n_hidden: int = 0
    noise: float | None = None
    optimize: bool = True
    n_restarts: int = 0
    time_column: int | None = None
    warm_noise: float | None = None
    pools: EvenPools | None = None
    kernel_columns: tuple[int, ...] | None = None
    is_censored: bool = False
    seed: int = 0
    progress: Progress = field(default_factory=Progress)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    @property
    def likelihood(self) -> Likelihood:
        return self.observations.likelihood

    @property
    def harmless_loss(self) -> float:
        """In nats a row. A chosen kernel is there to predict, and can spare 0.1% of the std."""
        return 1e-3 if self.is_chosen else 0.0

    @property
    def is_warm(self) -> bool:
        return self.warm_noise is not None

    @property
    def given_kernel(self) -> Any:
        """The user's kernel, or what stands for `None` when nothing is chosen."""
        return self.matern(2.5) if self.kernel is None else self.kernel

    def matern(self, nu: float, **settings: Any) -> Matern:
        """A candidate for the default kernel."""
        columns = self.kernel_columns and self.named(self.kernel_columns)
        return Matern(nu, columns=columns, **settings)

    def named(self, inputs: tuple[int, ...]) -> tuple[int | str, ...]:
        """As a kernel's `columns`. Features beyond the user's own columns have only names."""
        features = self.scaling.features
        return tuple(features[place].name for place in inputs) if features else inputs

    @property
    def columns(self) -> tuple[int, ...]:
        """The inputs that a chosen kernel may read."""
        return self.kernel_columns or tuple(range(self.scaling.n_columns))

    @cached_property
    def is_map(self) -> bool:
        """Whether the kernel's first term sees so few dimensions that near rows tell the most."""
        first, *_ = self.bind(self.given_kernel).covariance.summands()
        extents = first.coordinates(self.sample.X).detach().std(0, correction=0)
        n_axes = int((extents > _IDLE_AXIS * extents.max()).sum())
        return n_axes - self.scaling.geographic <= _MAP_AXES

    @cached_property
    def data(self) -> Batch:
        """Every row, for the backends that keep them."""
        return self.rows.load()

    @cached_property
    def sample(self) -> Batch:
        """Random rows from which to start, as Gaussian pseudo-observations."""
        return self.observations.as_gaussian(self.rows.sample(SAMPLE_ROWS, self.seed))

    @cached_property
    def has_known_noise(self) -> bool:
        """Whether any row has a noise of its own."""
        if self.sample.has_own_noise:
            return True
        if self.rows.reservoir.noise_var is None and not self.rows.has_gaps:
            return False
        (count,) = self.rows.map_add(_count_known_noise, 2**15)
        return bool(count)

    def changed(self, **changes: Any) -> "Problem":
        """A copy that starts from the same sample, and so chooses alike."""
        changed = replace(self, **changes)
        vars(changed)["sample"] = self.sample
        if "rows" not in changes and "data" in vars(self):
            vars(changed)["data"] = self.data
        return changed

    def holding(self, kernel: Any, **changes: Any) -> "Problem":
        """A copy that only conditions, with this kernel."""
        return replace(self, kernel=kernel, optimize=False, n_restarts=0, **changes)

    def within(self, part: str) -> "Problem":
        """A copy whose steps are recorded under the name of a part of the fit."""
        return self.changed(checkpoint=self.checkpoint.within(part))

    def as_gaussian(self) -> "Problem":
        """The problem of the likelihood's pseudo-observations."""
        return self.changed(
            rows=self.rows.mapped(self.observations.as_gaussian),
            observations=ObservationModel(Gaussian(), self.observations.target),
        )

    def bind(
        self, kernel: Any, *, least_noise: float = LEAST_LEARNED_NOISE, rigid: bool = False
    ) -> Prior:
        """A prior at its starting values.

        `least_noise` bounds a learned noise, in internal units. `rigid` is as for `Context`.
        """
        sample = self.sample.to("cpu")
        # About a known mean, the kernel must also explain any offset of y from it.
        to_explain = 1.0 if self.trend.size else max(1.0, float(sample.y.square().mean()))
        unit = self.scaling.target.variance_unit
        context = Context(
            self.scaling,
            sample=(sample.X, sample.y),
            learn=self.optimize,
            rigid=rigid,
            unit=unit,
            target=to_explain,
            start=Start.beside(self.trend),
        )
        learns_noise = self.noise is None
        start = (self.warm_noise or None) if learns_noise else self.noise
        noise = Positive(start, self._typical_noise, role="noise", free=learns_noise, unit=unit)
        noise.lower = math.log(least_noise)
        covariance = bind(kernel, context)
        for parameter in covariance.parameters() if self.is_chosen else ():
            if parameter.role in ("lengthscale", "shape") and parameter.value.numel() > 1:
                parameter.tie = _TIE
        on_variance = None
        if self.variance_scale < math.inf:
            on_variance = VariancePrior(self.variance_scale, sample.X[:_VARIANCE_ROWS])
        return Prior(kernel, covariance, noise, self.trend, self.scaling, self.pools, on_variance)

    def _typical_noise(self) -> float:
        pools = self.pools
        if pools is None or pools.degrees_of_freedom < _TELLING_SCATTER or not pools.has_scatter:
            return _TYPICAL_NOISE
        return max(pools.rough_noise(), 100 * LEAST_LEARNED_NOISE)
