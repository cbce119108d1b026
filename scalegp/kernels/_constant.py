"""The constant kernel: an RBF kernel on a metric that takes every input to one point."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import Array
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.randomness import Independent
from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Names, Radial
from scalegp.kernels._profiles import GaussianProfile


@dataclass(eq=False, repr=False)
class Constant(Kernel):
    """`variance` between any two points: an unknown level in a sum, and a scale in a product.

    `fixed` and `bounds` are as for `RBF`.
    """

    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        return _ConstantCovariance(self, context)


class _ConstantCovariance(Radial):
    isotropic = True
    is_constant = True
    profile = GaussianProfile()

    def __init__(self, kernel: Constant, context: Context) -> None:
        super().__init__(kernel, context, ("variance",))
        self._variance = self.number("variance", "variance", context, lambda: context.target)

    def embed(self, A: Array) -> Array:
        # A product, so that results have a gradient in the inputs, which is zero.
        return 0 * A[..., :1]

    def _between(self, U: Array, V: Array, dtype: torch.dtype) -> Array:
        matrix = self._variance.like(U) + U + V.mT
        return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix

    def draw(self, source: Independent) -> Tensor:
        """Its whole spectrum lies at the frequency zero."""
        return as_tensor(np.zeros((source.count, source.width)))

    def frequencies(self, draws: Tensor) -> Tensor:
        return self.widen(draws)
