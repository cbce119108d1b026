"""The kernel of an infinitely wide layer of units `max(w'x, 0)^order` (Cho and Saul, 2009).

k(x, z) = variance * |x|^order |z|^order J(theta) / pi,      theta the angle between x and z
"""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from scalegp.kernels._bounds import Bounds
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Columns, Leaf, Names

# J(0) / pi, by order.
_AT_NO_ANGLE = (1.0, 1.0, 3.0)
# Standardising and back leaves a row of zeros with rounding errors far below this.
_TINY = 1e-13


@dataclass(eq=False, repr=False)
class ArcCosine(Kernel):
    """A neural network's layer of steps (`order` 0), ramps (1) or squared ramps (2).

    It reads the inputs in their own units, as angles from the origin, so centre any that lie far
    from it. `offset` is the variance of each unit's bias, beside that of its weights: `None` starts
    from the data, and 0 is none and stays so. The other arguments are those of `RBF`.
    """

    order: int = 1
    offset: float | None = None
    variance: float | None = None
    _: KW_ONLY
    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None

    def _bind(self, context: Context) -> Covariance:
        if self.order not in (0, 1, 2):
            raise ValueError(f"ArcCosine's order must be 0, 1 or 2, not {self.order!r}.")
        return _ArcCosineCovariance(self, context)


class _ArcCosineCovariance(Leaf):
    def __init__(self, kernel: ArcCosine, context: Context) -> None:
        super().__init__(kernel, context, ("offset", "variance"), ("order",))
        self._order = int(kernel.order)
        square = float((self.centre.square() + self.scale.square()).sum())
        self._offset = None
        if kernel.offset != 0:
            self._offset = self.number("offset", "shape", context, lambda: square)
        bias = 0.0 if self._offset is None else float(self._offset().detach())
        typical = context.target / (_AT_NO_ANGLE[self._order] * (square + bias) ** self._order)
        self._variance = self.number("variance", "variance", context, lambda: typical)

    def embed(self, A: Tensor) -> Tensor:
        """`[x, sqrt(offset)]`."""
        root = A.new_tensor(_TINY) if self._offset is None else self._offset().sqrt().to(A)
        return torch.cat([self.raw(A), root.expand(*A.shape[:-1], 1)], -1)

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        left_lengths, right_lengths = U.norm(dim=-1, keepdim=True), V.norm(dim=-1, keepdim=True)
        left, right = U / left_lengths, V / right_lengths
        # From the chord, as the arc cosine of a dot product loses half its digits near 0.
        chord = torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
        theta = 2 * torch.asin((chord / 2).clamp_max(1 - 1e-15))
        J = math.pi - theta
        if self._order == 1:
            J = theta.sin() + J * theta.cos()
        elif self._order == 2:
            J = 3 * theta.sin() * theta.cos() + J * (1 + 2 * theta.cos().square())
        lengths = left_lengths * right_lengths.mT
        return (self.variance() * lengths**self._order * J / math.pi).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        lengths = self.embed(A).norm(dim=-1)
        return self.variance() * _AT_NO_ANGLE[self._order] * lengths ** (2 * self._order)
