"""The periodic kernel (MacKay, 1998): an RBF kernel on each input wrapped round a circle.

u = (cos(angle), sin(angle)) / lengthscale,      angle = 2 pi x / period
"""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.linalg import Array, namespace
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp._runtime.memory import spans
from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance, Pullback
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Names, Radial
from scalegp.kernels._profiles import GaussianProfile
from scalegp.kernels._terms import Direction

# The periodogram is searched in steps of this many cycles over the extent of the data.
_CYCLE_STEP = 0.125
_CYCLES_AT_ONCE = 512


@dataclass(eq=False, repr=False)
class Periodic(Kernel):
    """`variance * exp(-2 sum_j sin^2(pi (x_j - z_j) / period_j) / lengthscale_j^2)`.

    Args:
        period: In the units of the inputs: one number, or one per column. `None` starts at the
            peak of each column's periodogram.
        lengthscale: Without units; smaller values allow more detail within a period.

    The other arguments are those of `RBF`.
    """

    period: ArrayLike | None = None
    lengthscale: ArrayLike | None = None
    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        return _PeriodicCovariance(self, context)


def _strongest_period(x: Tensor, y: Tensor, shortest: float, longest: float) -> float:
    """The peak within a range of the periodogram of `y` against centred `x`, less a line."""
    extent = float(x.max() - x.min())
    if extent == 0:
        return 1.0
    centred = y - y.mean()
    residual = centred - x * (x @ centred) / (x @ x)
    fewest_cycles = max(1.0, extent / longest)
    most_cycles = max(len(x.unique()) / 2, 2)
    if shortest > 0:
        most_cycles = min(most_cycles, extent / shortest)
    if most_cycles <= fewest_cycles:
        return extent / fewest_cycles
    cycles = as_tensor(np.arange(fewest_cycles, most_cycles, _CYCLE_STEP))
    amplitudes = []
    for part in spans(len(cycles), _CYCLES_AT_ONCE):
        phase = 2 * math.pi / extent * cycles[part, None] * x
        amplitudes.append(torch.hypot(phase.cos() @ residual, phase.sin() @ residual))
    return extent / float(cycles[torch.cat(amplitudes).argmax()])


class _PeriodicCovariance(Radial):
    """Its coordinates are the cosines of all its inputs, and then their sines."""

    isotropic = False
    profile = GaussianProfile()

    def __init__(self, kernel: Periodic, context: Context) -> None:
        super().__init__(kernel, context, ("period", "lengthscale", "variance"))
        if self.on_globe:
            raise ValueError(
                "With geographic=True, Periodic cannot use longitude and latitude. "
                "Restrict it to other inputs with columns=."
            )

        def typical_period() -> ArrayLike:
            if kernel.period is not None:
                return self._checked("period", kernel.period, per_column=True)
            assert context.sample is not None
            X, y = context.sample
            allowed = self.range_of("period", per_column=True)
            lows, highs = (np.broadcast_to(end, len(self.inputs)) for end in allowed)
            return [
                _strongest_period(x - x.mean(), y, low, high)
                for x, low, high in zip(self.centred(X).T, lows, highs, strict=True)
            ]

        def typical_lengthscale() -> ArrayLike:
            shared = kernel.lengthscale is not None and np.size(kernel.lengthscale) == 1
            return np.full(() if shared else len(self.inputs), math.sqrt(len(self.inputs)))

        self._period = self.number("period", "period", context, typical_period, per_column=True)
        self._lengthscale = self.number(
            "lengthscale", "shape", context, typical_lengthscale, per_column=True
        )
        self._variance = self.number("variance", "variance", context, lambda: context.target)

    def _angles(self, A: Array) -> Array:
        return 2 * math.pi * self.centred(A) / self._period.like(A)

    def embed(self, A: Array) -> Array:
        angle = self._angles(A)
        radius = 1 / self._lengthscale.like(A)
        xp = namespace(A)
        return xp.concatenate([radius * xp.cos(angle), radius * xp.sin(angle)], -1)

    def _embed_with_pullback(self, X: Array) -> tuple[Array, Pullback]:
        if isinstance(X, Tensor):
            return super()._embed_with_pullback(X)
        U, angle = self.embed(X), self._angles(X)

        def pull_back(by_points: np.ndarray) -> list[tuple[Tensor, Array]]:
            (cos, sin), (by_cos, by_sin) = np.hsplit(U, 2), np.hsplit(by_points, 2)
            return [
                self._lengthscale.summed(-cos * by_cos - sin * by_sin),
                self._period.summed(angle * (sin * by_cos - cos * by_sin)),
            ]

        return U, pull_back

    def tangents(self, A: Tensor) -> Tensor:
        """The derivative of each coordinate by the logarithm of its frequency."""
        if not self._period.free:
            return super().tangents(A)
        angle = self._angles(A)
        arc = angle / self._lengthscale().to(A)
        return torch.cat([-arc * angle.sin(), arc * angle.cos()], -1)

    def directions(self) -> list[Direction]:
        width = 2 * len(self.inputs)
        directions = []
        # A length scale moves each coordinate along itself, and a period along its tangent.
        for number, first_source in ((self._lengthscale, 0), (self._period, width)):
            if not number.free:
                continue
            logarithms = number.value.reshape(-1)
            for entry, logarithm in enumerate(logarithms):
                targets = range(entry, width, len(logarithms))
                pairs = [(first_source + target, target) for target in targets]
                directions.append(Direction(-logarithm, pairs))
        return directions

    def draw(self, source: Independent) -> Tensor:
        """Whole harmonics, whose law is that of a difference of two Poisson counts."""
        rate = 0.5 / self._lengthscale().detach().numpy() ** 2
        return as_tensor(source.poisson(rate) - source.poisson(rate))

    def frequencies(self, draws: Tensor) -> Tensor:
        return self.widen(2 * math.pi * draws * self.scale / self._period())
