"""What a backend is given: standardised rows, and the model to fit to them."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from scalegp._data.pools import EvenPools
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._data.scaling import Scaling
from scalegp._data.trend import Trend
from scalegp._numerics.parameters import Positive
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.progress import Progress
from scalegp.backends._prior import Prior, VariancePrior
from scalegp.backends._tuning import TUNING, Tuning
from scalegp.kernels import Matern
from scalegp.kernels._covariance import Context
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


def _count_known_noise(batch: Batch) -> Sums:
    return (batch.noise_var.count_nonzero(),)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One call of `fit`.

    Attributes:
        rows: In internal units.
        box: The lowest and the highest corner (d,) of a box that holds the rows.
        variance_scale: Of a half-normal prior on the kernel's variance, if it is finite.
        kernel: The user's, or `None` to leave the choice to the fit.
        noise: The user's, in squared units of y, or `None` to learn it.
        optimize: Whether to learn the kernel's numbers and any inducing points.
        n_restarts: How many random starts to try as well.
        time_column: Which of the user's columns is the time, if they said.
        warm_noise: An earlier fit's noise. If there is one, `kernel` is that fit's too.
        pools: Those whose means the `rows` are, if they are means.
        kernel_columns: The inputs of a kernel that the fit chooses, if not all of them.
        is_table: Whether the inputs are the features of a table with dates, categories or gaps.
        is_censored: Whether any row may be.
        keeps_rows: Whether the backend will, and so can give each level an effect of its own.
    """

    rows: Rows
    scaling: Scaling
    trend: Trend
    observations: ObservationModel
    tuning: Tuning = TUNING
    box: tuple[Tensor, Tensor] | None = None
    variance_scale: float = math.inf
    kernel: Any = None
    noise: float | None = None
    optimize: bool = True
    n_restarts: int = 0
    time_column: int | None = None
    warm_noise: float | None = None
    pools: EvenPools | None = None
    kernel_columns: tuple[int, ...] | None = None
    is_table: bool = False
    is_censored: bool = False
    keeps_rows: bool = True
    seed: int = 0
    progress: Progress = field(default_factory=Progress)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    @property
    def likelihood(self) -> Likelihood:
        return self.observations.likelihood

    @property
    def is_warm(self) -> bool:
        return self.warm_noise is not None

    @property
    def chooses_kernel(self) -> bool:
        return self.kernel is None and self.optimize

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
    def is_wide(self) -> bool:
        """Whether it is a table of too many columns for each to have a free length scale."""
        return self.is_table and self.n_kernel_columns >= self.tuning.wide_from

    @property
    def n_kernel_columns(self) -> int:
        return len(self.kernel_columns or range(self.scaling.n_columns))

    @cached_property
    def data(self) -> Batch:
        """Every row, for the backends that keep them."""
        return self.rows.load()

    @cached_property
    def sample(self) -> Batch:
        """Random rows from which to start, as stand-ins with Gaussian noise."""
        return self.observations.as_gaussian(self.rows.sample(SAMPLE_ROWS, self.seed))

    @cached_property
    def has_known_noise(self) -> bool:
        """Whether any row has a noise of its own."""
        if self.sample.noise_var.any():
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

    def within(self, part: str) -> "Problem":
        """A copy whose steps are recorded under the name of a part of the fit."""
        return self.changed(checkpoint=self.checkpoint.within(part))

    def as_gaussian(self) -> "Problem":
        """The problem of the likelihood's stand-in rows."""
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
        )
        learns_noise = self.noise is None
        start = (self.warm_noise or None) if learns_noise else self.noise
        noise = Positive(start, self._typical_noise, role="noise", free=learns_noise, unit=unit)
        noise.lower = math.log(least_noise)
        covariance = bind(kernel, context)
        for parameter in covariance.parameters() if self.is_wide else ():
            if parameter.role == "lengthscale" and parameter.value.numel() >= self.tuning.wide_from:
                parameter.tie = self.tuning.lengthscale_tie
        on_variance = None
        if self.variance_scale < math.inf:
            on_variance = VariancePrior(self.variance_scale, sample.X[:_VARIANCE_ROWS])
        return Prior(kernel, covariance, noise, self.trend, self.scaling, self.pools, on_variance)

    def _typical_noise(self) -> float:
        if self.pools is None or self.pools.degrees_of_freedom < _TELLING_SCATTER:
            return _TYPICAL_NOISE
        return max(self.pools.rough_noise(), 100 * LEAST_LEARNED_NOISE)
