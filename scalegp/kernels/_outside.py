"""The base classes of a user's own kernels. They run in torch, by the formula that is written."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._runtime.declared import Declared, Numbers
from scalegp.kernels import _kernel
from scalegp.kernels._bounds import Bounds, Range
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._leaf import Columns, Leaf, Names
from scalegp.kernels._metric import Metric

# A distance of 0 would give most formulas an infinite gradient.
_LEAST_DISTANCE = 1e-100


class Kernel(Declared, _kernel.Kernel):
    """A kernel of any form, which is `variance` times its `covariance`.

    Attributes:
        numbers: Those of its own, all positive, each as `name: (start, low, high)`. They become
            keyword arguments of the class and of `covariance`, and a fit learns them.
    """

    numbers: ClassVar[Numbers] = {}
    _common = ("variance", "fixed", "columns", "bounds")

    def __init__(
        self,
        variance: float | None = None,
        *,
        fixed: Names = (),
        columns: Columns = None,
        bounds: Bounds = None,
        **numbers: float | None,
    ) -> None:
        self.variance = variance
        self._take(numbers)
        self.fixed = fixed
        self.columns = columns
        self.bounds = bounds

    def covariance(self, x: Tensor, z: Tensor, **numbers: Tensor) -> Tensor:
        """(...) for pairs of points (..., d) that broadcast, in the user's units, in torch."""
        raise TypeError(f"{type(self).__name__} must define covariance(self, x, z).")

    def _bind(self, context: Context) -> Covariance:
        return _PairCovariance(self, context)


class StationaryKernel(Declared, _kernel.Kernel):
    """A kernel that is `variance` times its `correlation` at the scaled distance r.

    It has the arguments of `kernels.RBF`.

    Attributes:
        numbers: As for `Kernel`.
    """

    numbers: ClassVar[Numbers] = {}
    _common = ("lengthscale", "variance", "rotation", "fixed", "columns", "bounds")

    def __init__(
        self,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        *,
        rotation: ArrayLike | str | None = None,
        fixed: Names = (),
        columns: Columns = None,
        bounds: Bounds = None,
        **numbers: float | None,
    ) -> None:
        self.lengthscale = lengthscale
        self.variance = variance
        self._take(numbers)
        self.rotation = rotation
        self.fixed = fixed
        self.columns = columns
        self.bounds = bounds

    def correlation(self, r: Tensor, **numbers: Tensor) -> Tensor:
        """At distances in length scales, in torch. It should be 1 at 0."""
        raise TypeError(f"{type(self).__name__} must define correlation(self, r).")

    def _bind(self, context: Context) -> Covariance:
        return _DistanceCovariance(self, context)


class _WithNumbers(Leaf):
    def _add_numbers(self, context: Context) -> None:
        for name, (start, low, high) in self.kernel.numbers.items():
            asked = self.range_of(name, per_column=False)
            self._bounds[name] = allowed = Range(asked.low.clip(low), asked.high.clip(max=high))
            self.number(name, "shape", context, allowed.clip(start).item, alone=allowed.clip(start))

    def _formula(self, function: Any, shape: torch.Size, *points: Tensor) -> Tensor:
        numbers = {name: self._numbers[name]().to(points[0]) for name in self.kernel.numbers}
        try:
            values = function(*points, **numbers)
        except RuntimeError as error:
            if "numpy()" not in str(error):
                raise
            raise TypeError(
                f"{self.name}'s {function.__name__} calls NumPy, which has no gradients. Use the "
                "functions of torch, such as torch.exp."
            ) from error
        if not isinstance(values, Tensor) or values.shape != shape:
            raise ValueError(
                f"{self.name}'s {function.__name__} must give a torch tensor of shape "
                f"{tuple(shape)} here, not a {type(values).__name__} of {np.shape(values)}."
            )
        return values


class _PairCovariance(_WithNumbers):
    def __init__(self, kernel: Kernel, context: Context) -> None:
        super().__init__(kernel, context, ("variance", *kernel.numbers))
        self._add_numbers(context)
        self._variance = self.number("variance", "variance", context, lambda: self._start(context))

    def _start(self, context: Context) -> float:
        """The variance at which the kernel explains its share of y."""
        assert context.sample is not None
        typical = float(self._at_no_distance(context.sample[0]).detach().mean())
        return context.target / (typical or 1.0)

    def _of_pairs(self, x: Tensor, z: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(x.shape[:-1], z.shape[:-1])
        return self._formula(self.kernel.covariance, shape, x, z)

    def _at_no_distance(self, A: Tensor) -> Tensor:
        points = self.raw(A)
        variances = self._of_pairs(points, points)
        is_bad = ~(variances >= 0)
        if is_bad.any():
            raise ValueError(
                f"{self.name} gives a negative or NaN variance at {points[is_bad][0].tolist()}. "
                "Keep the inputs within its domain, or mend its covariance."
            )
        return variances

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        values = self._of_pairs(U[..., None, :], V[..., None, :, :])
        return (self.variance() * values).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance() * self._at_no_distance(A)


class _DistanceCovariance(_WithNumbers, Metric):
    def __init__(self, kernel: StationaryKernel, context: Context) -> None:
        Metric.__init__(self, kernel, context, learnable=tuple(kernel.numbers))
        self._add_numbers(context)

    def _at(self, r: Tensor) -> Tensor:
        r = r.clamp_min(_LEAST_DISTANCE)
        return self.variance() * self._formula(self.kernel.correlation, r.shape, r)

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return self._at(torch.cdist(U, V, compute_mode="donot_use_mm_for_euclid_dist")).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self._at(A.new_zeros(A.shape[:-1]))
