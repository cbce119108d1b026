"""Kernels that run a user's own torch code: a formula that is written out, or a network."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.parameters import Parameter
from scalegp._runtime.arguments import Declared, Numbers
from scalegp._table.scaling import Scaling
from scalegp.kernels import _kernel
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import OfModule, bind
from scalegp.kernels._leaf import Bounds, Columns, Leaf, Names, Range
from scalegp.kernels._metric import Metric
from scalegp.kernels._stationary import RBF

# A distance of 0 would give most formulas an infinite gradient.
_LEAST_DISTANCE = 1e-100
# A change of this size in a weight counts as much as a factor e in a length scale.
_WEIGHT_STEP = 0.1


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


class Deep(_kernel.Kernel):
    """`kernel(network(x), network(z))`, with the weights learned too (Wilson and others, 2016).

    Args:
        network: A `torch.nn.Module` from standardised inputs (n, d) to features (n, k). It is
            copied, and runs in float64 and in evaluation mode, so without dropout.
        kernel: The kernel on those features; `RBF()` by default.
    """

    def __init__(self, network: torch.nn.Module, kernel: Any = None) -> None:
        self.network = network
        self.kernel = kernel

    def _bind(self, context: Context) -> Covariance:
        if not isinstance(self.network, torch.nn.Module):
            raise TypeError(f"Deep's network must be a torch.nn.Module, not {self.network!r}.")
        return _DeepCovariance(self, context)


class _DeepCovariance(OfModule):
    def __init__(self, kernel: Deep, context: Context) -> None:
        super().__init__(kernel.network, context)
        self._module.eval()
        scaling, self._input_map = context.scaling, context.input_map
        # Without a sample, any two rows tell how many features the network gives.
        X, y = context.sample or (scaling.centre.new_zeros(2, len(scaling.centre)), None)
        try:
            features = self._features(X.to(scaling.device)).detach().cpu()
        except RuntimeError as error:
            raise ValueError(
                f"Deep's network must take inputs of shape (n, {scaling.own(X).shape[1]}), "
                f"but failed: {error}"
            ) from error
        # The inner kernel takes the features as they are.
        centre, scale = features.new_zeros(features.shape[1]), features.new_ones(features.shape[1])
        inner = replace(
            context,
            scaling=Scaling(centre, scale, device=scaling.device),
            sample=None if y is None else (features, y),
            labelled=frozenset(),
            input_map=None,
        )
        self._inner = bind(RBF() if kernel.kernel is None else kernel.kernel, inner)

    def _features(self, A: Tensor) -> Tensor:
        """(..., n, k) for inputs (..., n, d)."""
        A = self._scaling.own(self._input_map(A) if self._input_map else A)
        return self._module(A.reshape(-1, A.shape[-1])).reshape(*A.shape[:-1], -1)

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        U = self._features(A)
        return self._inner.matrix(U, U if B is A else self._features(B), dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self._inner.diagonal(self._features(A.to(self._scaling.device))).to(A)

    def coordinates(self, A: Tensor) -> Tensor:
        return self._inner.coordinates(self._features(A))

    def parameters(self) -> list[Parameter]:
        weights = [Parameter(w, "network", step=_WEIGHT_STEP) for w in self._module.parameters()]
        return self._inner.parameters() + weights

    def log_priors(self) -> list[Tensor]:
        return self._inner.log_priors()

    def describe(self) -> Deep:
        return Deep(self._learned_module(), self._inner.describe())
