"""Kernels of a time alone: a cycle that drifts, and a level or a slope that wanders."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.periodogram import strongest_period
from scalegp._table.columns import Column
from scalegp._table.dates import DateStyle, clock_offsets
from scalegp.kernels._covariance import Combined, Context, Covariance, Term
from scalegp.kernels._leaf import Leaf, OnColumns, resolve_columns
from scalegp.kernels._profiles import DotProductProfile, PowerProfile, Profile
from scalegp.kernels._stationary import MaternCovariance

_USUAL_FALLOFF = 2.0
# The frequencies of a walk's features, in radians for a standard deviation of the time.
_WALK_FREQUENCIES = np.geomspace(1e-3, 1e7, 768)
# A slope that wanders quickly has a vast variance, beside y's.
_MORE_FOR_A_SLOPE = 1e4
# In stds of y. A diffuse one would give endless error bars beyond a jump that no row has seen.
_JUMP_STD = 2.0


@dataclass(eq=False, repr=False)
class Oscillator(OnColumns):
    """A cycle about 0 whose shape drifts. At the lag t, with weights w that add up to 1, it is

    `variance * exp(-|t| / lengthscale) * sum_k w_k cos(2 pi k t / period)`.

    Args:
        period: In the units of the time, or a `Timedelta`. `None` starts from the periodogram.
        lengthscale: The time over which the shape is forgotten, likewise.
        harmonics: How many there are. More of them allow a sharper shape.
        falloff: The weights go as `k^-falloff`.
        zone: For dates, a time zone whose clock the cycle follows through summer time.
        columns: The one input to read. By default it is the model's time.

    The other arguments are those of `RBF`.
    """

    period: Any = None
    lengthscale: Any = None
    variance: float | None = None
    harmonics: int = 1
    _: KW_ONLY
    falloff: float | None = None
    zone: str | None = None
    rotation: ClassVar[None] = None

    def _bind(self, context: Context) -> Covariance:
        if not isinstance(self.harmonics, Integral) or self.harmonics < 1:
            raise ValueError(
                f"Oscillator's harmonics must be 1, 2, 3, ..., not {self.harmonics!r}."
            )
        drift = _Drift(self, context, 0.5, learnable=("period", "falloff"))
        return Combined(drift, _Harmonics(self, context), multiply=True, rebuild=_joined)


def _joined(drift: Oscillator, harmonics: Oscillator) -> Oscillator:
    lengthscale = np.asarray(drift.lengthscale).item()
    return harmonics.set_params(lengthscale=lengthscale, variance=drift.variance)


class _OfTime(Leaf):
    def _resolved_columns(self, context: Context) -> list[int]:
        scaling = context.scaling
        own = list(range(scaling.n_own_columns))
        default = own if scaling.time_column is None else [scaling.time_column]
        columns = resolve_columns(self.kernel, scaling, default)
        if len(columns) > 1:
            raise ValueError(
                f"{self.name} reads one column, the time. Name it with its columns=, or with the "
                "model's time=."
            )
        return columns


class _Drift(_OfTime, MaternCovariance):
    """An oscillator's exponential factor, which carries the variance."""


class _Harmonics(_OfTime):
    """An oscillator's other factor: the dot product of weighted cosines and sines."""

    def __init__(self, kernel: Oscillator, context: Context) -> None:
        super().__init__(kernel, context, ("period", "falloff", "lengthscale", "variance"))
        if kernel.zone is not None and context.sample is not None:
            self.require_dates("zone", context)

        def typical_period() -> ArrayLike:
            if kernel.period is not None:
                return self._checked("period", kernel.period, per_column=False)
            assert context.sample is not None
            X, y = context.sample
            low, high = map(float, self.range_of("period", per_column=False))
            return strongest_period(self.centred(X)[:, 0].numpy(), y.numpy(), low, high)

        self._period = self.number("period", "period", context, typical_period)
        # Its multiples are no starts to try: one with a drift would pass for any slow term.
        self._period.guessed = False
        if kernel.harmonics > 1:
            self.number("falloff", "shape", context, lambda: _USUAL_FALLOFF, alone=_USUAL_FALLOFF)
        self._multiples = torch.arange(1.0, kernel.harmonics + 1, dtype=torch.float64)
        self.size = self.n_loadings = 2 * kernel.harmonics
        self._reuses = context.learn and not self._period.free
        self._last: tuple[Any, Any] = None, None

    @property
    def profile(self) -> Profile:
        """Compiled code has no derivatives of a dot product."""
        is_learned = any(parameter.free for parameter in self.parameters())
        return DotProductProfile() if is_learned else PowerProfile(1, has_offset=False)

    def variance(self) -> Tensor:
        return self._multiples.new_ones(())

    def _weights(self) -> Tensor:
        if "falloff" not in self._numbers:
            return self._multiples
        return torch.softmax(-self._numbers["falloff"]() * self._multiples.log(), 0)

    def _angles(self, A: Tensor) -> Tensor:
        """(..., n, 1), of the first harmonic."""
        times = self.centred(A)
        if self.kernel.zone is not None:
            offsets = clock_offsets(self.raw(A).detach().cpu().numpy(), self.kernel.zone)
            times = times + torch.from_numpy(offsets).to(times)
        return 2 * math.pi / self._period.like(A) * times

    def _waves(self, A: Tensor) -> Tensor:
        """The cosines and sines (..., n, 2 K). While the period is held, learning reuses them."""
        inputs, waves = self._last
        if A is not inputs:
            angles = self._angles(A) * self._multiples.to(A)
            waves = torch.cat([angles.cos(), angles.sin()], -1)
        if self._reuses:
            self._last = A, waves
        return waves

    def embed(self, A: Tensor) -> Tensor:
        return self._waves(A) * self._weights().sqrt().repeat(2).to(A)

    def loadings(self, A: Tensor) -> tuple[Tensor, Tensor]:
        waves = self._waves(A)
        return waves, waves * self._weights().repeat(2)

    features = embed

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return (U @ V.mT).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return A.new_ones(A.shape[:-1])

    def coordinates(self, A: Tensor) -> Tensor:
        """On a circle, which is as wide as the shape is sharp."""
        angles, radius = self._angles(A), (self._weights() @ self._multiples**2).sqrt()
        return radius.to(A) * torch.cat([angles.cos(), angles.sin()], -1)

    def terms(self) -> list[Term]:
        return [Term(finite=(self,))]


@dataclass(eq=False, repr=False)
class RandomWalk(OnColumns):
    """A level that wanders, or with `order=2` a slope. Where it starts is left open.

    So only differences have a covariance. Called by itself, it walks from the mean of the first
    argument's times; for matrices that fit together, call it once on all the points.

    Args:
        order: 1 for Brownian motion, and 2 for its integral, whose mean is a cubic spline.
        variance: What the variance of the level, or of the slope, gains in a unit of time.
        jumps: Times from which on the level is higher or lower. The rows say by how much.
        columns: The one input to read. By default it is the model's time.

    The other arguments are those of `RBF`.
    """

    order: int = 1
    variance: float | None = None
    _: KW_ONLY
    jumps: Any = ()

    def _bind(self, context: Context) -> Covariance:
        if self.order not in (1, 2):
            raise ValueError(f"RandomWalk's order must be 1 or 2, not {self.order!r}.")
        return _Walk(self, context)


class _Walk(_OfTime):
    """It walks both ways from the middle of the rows, where the standardised time is 0.

    For s <= t, with `s+ = max(s, 0)` and `t- = max(-t, 0)`, the two orders' covariances are

        s+ + t-        and        s+^2 (3 t - s+) / 6 + t-^2 (-3 s - t-) / 6

    Its start and its jumps are weights on further features.
    """

    profile = DotProductProfile()

    def __init__(self, kernel: RandomWalk, context: Context) -> None:
        super().__init__(kernel, context, ("variance",), ("order",))
        self._order = kernel.order
        self._per_std = float(self.scale) ** (2 * kernel.order - 1)
        typical = context.target / self._per_std / 10
        self._variance = self.number("variance", "variance", context, lambda: typical)
        if kernel.order == 2 and "variance" not in self._bounds:
            self._variance.upper = self._variance.upper + math.log(_MORE_FOR_A_SLOPE)
        self._start = context.start
        # As the rows' own times are standardised, so that a row at a jump comes after it.
        self._jumps = (as_tensor(self._times_of_jumps(context)) - self.centre) / self.scale
        self._n_weights = bool(self._start.level) + kernel.order - 1 + len(self._jumps)
        self.n_loadings = self._n_weights + 2 * kernel.order
        self.size = self._n_weights + 2 * len(_WALK_FREQUENCIES)

    def _times_of_jumps(self, context: Context) -> np.ndarray:
        jumps = self.kernel.jumps
        cells = pd.Series(jumps if np.ndim(jumps) else [jumps])
        if cells.empty or cells.dtype.kind in "iuf":
            times = cells.to_numpy(float)
        else:
            self.require_dates("jumps", context)
            style = DateStyle(context.scaling.zones[self.columns[0]])
            times, _ = Column("duration" if cells.dtype.kind == "m" else "time", (), style).parse(
                cells
            )
        if not np.isfinite(times).all():
            raise ValueError(f"RandomWalk's jumps must be numbers or dates, not {jumps!r}.")
        return times

    def _of_weights(self, t: Tensor) -> Tensor:
        """The features (..., n, k) of the start and the jumps, at times (..., n, 1)."""
        level, slope = (math.sqrt(variance) for variance in self._start)
        is_after = (t >= self._jumps.to(t)).to(t)
        columns = [level + 0 * t] * bool(level) + [slope * t] * (self._order - 1)
        return torch.cat([*columns, _JUMP_STD * (is_after - (self._jumps <= 0).to(t))], -1)

    def loadings(self, A: Tensor) -> tuple[Tensor, Tensor]:
        """(..., n, r) each: the covariance is the first at the later time, dot the second."""
        t = self.selected(A)
        after, before, one = t.clamp(min=0), (-t).clamp(min=0), torch.ones_like(t)
        left, right = [one, before], [after, one]
        if self._order == 2:
            left = [t, one, before**2, before**3]
            right = [after**2 / 2, -(after**3) / 6, -t / 2, -one / 6]
        weights, variance = self._of_weights(t), self._per_std * self._variance.like(A)
        walked = variance * torch.cat(right, -1)
        return torch.cat([weights, *left], -1), torch.cat([weights, walked], -1)

    def embed(self, A: Tensor) -> Tensor:
        return torch.cat([self.selected(A), *self.loadings(A)], -1)

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        (t, left, right), (s, other_left, other_right) = (
            points.split([1, self.n_loadings, self.n_loadings], -1) for points in (U, V)
        )
        return torch.where(t >= s.mT, left @ other_right.mT, right @ other_left.mT).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return torch.linalg.vecdot(*self.loadings(A))

    def features(self, X: Tensor) -> Tensor:
        """For paths and random features: its spectrum `omega^(-2 order) / pi`, by quadrature."""
        t, frequencies = self.selected(X), X.new_tensor(_WALK_FREQUENCIES)
        widths = frequencies * math.log(_WALK_FREQUENCIES[1] / _WALK_FREQUENCIES[0])
        variances = self._per_std * self._variance.like(X) * widths / math.pi
        amplitudes = variances.sqrt() / frequencies**self._order
        angles = t * frequencies
        waves = angles.cos() - 1, angles.sin() - (self._order - 1) * angles
        return torch.cat([self._of_weights(t), *(amplitudes * wave for wave in waves)], -1)

    def terms(self) -> list[Term]:
        return [Term(finite=(self,))]
