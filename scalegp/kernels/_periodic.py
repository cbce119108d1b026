"""The periodic kernel."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp._runtime.memory import spans
from scalegp.kernels._covariance import Context, Covariance, Expansion
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Leaf, Names
from scalegp.kernels._profiles import GaussianProfile, radial_matrix


class Periodic(Kernel):
    """`variance * exp(-2 sum_j sin^2(pi (x_j - z_j) / period_j) / lengthscale_j^2)`.

    Args:
        period: In the units of the inputs: one number, or one per column. `None` starts at the
            peak of each column's periodogram.
        lengthscale: Without units; smaller values allow more detail within a period.

    The other arguments are those of `RBF`.
    """

    def __init__(
        self,
        period: ArrayLike | None = None,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        *,
        fixed: Names = (),
        columns: Columns = None,
    ) -> None:
        self.period = period
        self.lengthscale = lengthscale
        self.variance = variance
        self.fixed = fixed
        self.columns = columns

    def _bind(self, context: Context) -> Covariance:
        return _PeriodicCovariance(self, context)


def _strongest_period(x: Tensor, y: Tensor) -> float:
    """The peak of the periodogram of `y` against centred `x`, less a straight line."""
    extent = float(x.max() - x.min())
    if extent == 0:
        return 1.0
    y = y - y.mean() - x * (x @ (y - y.mean())) / (x @ x)
    cycles = as_tensor(np.arange(1, max(len(x.unique()) / 2, 2), 0.125))
    phases = (2 * math.pi / extent * cycles[part, None] * x for part in spans(len(cycles), 512))
    power = torch.cat([torch.hypot(phase.cos() @ y, phase.sin() @ y) for phase in phases])
    return extent / float(cycles[power.argmax()])


class _PeriodicCovariance(Leaf):
    """An RBF kernel on each input wrapped round a circle."""

    isotropic = False

    def __init__(self, kernel: Periodic, context: Context) -> None:
        super().__init__(kernel, context, ("period", "lengthscale", "variance"))
        if self.on_globe:
            raise ValueError(
                "With geographic=True, Periodic cannot use longitude and latitude. "
                "Restrict it to other inputs with columns=."
            )

        def typical_period() -> ArrayLike:
            if kernel.period is not None:
                return self._checked("period", kernel.period, True)
            assert context.sample is not None
            X, y = context.sample
            return [_strongest_period(x - x.mean(), y) for x in self.centred(X).T]

        def typical_lengthscale() -> ArrayLike:
            shared = kernel.lengthscale is not None and np.size(kernel.lengthscale) == 1
            return np.full(() if shared else len(self.inputs), math.sqrt(len(self.inputs)))

        self._period = self.number("period", "period", context, typical_period, per_column=True)
        self._lengthscale = self.number(
            "lengthscale", "shape", context, typical_lengthscale, per_column=True
        )
        self._variance = self.number("variance", "variance", context, lambda: context.target)

    def coordinates(self, A: Tensor) -> Tensor:
        angle = 2 * math.pi * self.centred(A) / self._period().to(A)
        radius = 1 / self._lengthscale().to(A)
        return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        U, V = self.coordinates(A), self.coordinates(B)
        return radial_matrix(U, V, self.variance(), GaussianProfile(), dtype)

    def variance(self) -> Tensor:
        return self._variance()

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance().to(A).expand(A.shape[:-1])

    def draw(self, source: Independent) -> Tensor:
        """Whole harmonics, whose law is that of a difference of two Poisson counts."""
        rate = 0.5 / self._lengthscale().detach().numpy() ** 2
        return as_tensor(source.poisson(rate) - source.poisson(rate))

    def frequencies(self, draws: Tensor) -> Tensor:
        return self.widen(2 * math.pi * draws * self.scale / self._period())

    def expansion(self) -> Expansion:
        return [[self]]
