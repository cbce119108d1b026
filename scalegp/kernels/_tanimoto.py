"""Tanimoto's similarity (Ralaivola and others, 2005).

k(x, z) = variance * x'z / (x'x + z'z - x'z)
"""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Leaf, Names

# Standardising and back leaves a row of zeros with rounding errors far below this.
_EMPTY = 1e-18


@dataclass(eq=False, repr=False)
class Tanimoto(Kernel):
    """For fingerprints: `variance` times the share of the bits set in either that both have set.

    Counts work too. Two empty fingerprints are alike. The arguments are those of `RBF`.
    """

    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        return _TanimotoCovariance(self, context)


class _TanimotoCovariance(Leaf):
    def __init__(self, kernel: Tanimoto, context: Context) -> None:
        super().__init__(kernel, context, ("variance",))
        self._variance = self.number("variance", "variance", context, lambda: context.target)

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        shared = U @ V.mT
        either = U.square().sum(-1)[..., None] + V.square().sum(-1)[..., None, :] - shared
        return (self.variance() * (shared + _EMPTY) / (either + _EMPTY)).to(dtype)

    def coordinates(self, A: Tensor) -> Tensor:
        bits = self.embed(A)
        return bits / (bits.square().sum(-1, keepdim=True) + _EMPTY).sqrt()
