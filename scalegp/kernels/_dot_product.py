"""Kernels of dot products, of the user's uncentred inputs or of features. They have no spectrum."""

import copy
import math
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from itertools import combinations_with_replacement
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.arguments import check_count, check_flag
from scalegp._table.scaling import Scaling
from scalegp.kernels._covariance import Context, Covariance, Term
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Leaf, OnColumns
from scalegp.kernels._profiles import DotProductProfile, PowerProfile

# The arc-cosine kernel's J(0) / pi, by order.
_AT_NO_ANGLE = (1.0, 1.0, 3.0)
# Standardising and back leaves a row of zeros with rounding errors far below this.
_TINY = 1e-13
_EMPTY = 1e-18  # likewise, for its squared length
_TYPICAL_ROWS = 200


@dataclass(eq=False, repr=False)
class Linear(OnColumns):
    """`variance * x'z`: planes through the origin, whose slopes have that variance.

    With `standardize`, x is each column less its training mean, over its standard deviation, so
    that one variance suits columns in any units. The other arguments are those of `RBF`.
    """

    variance: float | None = None
    _: KW_ONLY
    standardize: bool = False

    def _bind(self, context: Context) -> Covariance:
        return _PowerCovariance(self, context, ("variance",), ())


@dataclass(eq=False, repr=False)
class Polynomial(OnColumns):
    """`variance * (x'z + offset)^degree`.

    `degree` is never learned, and an `offset` of 0 stays 0. The other arguments are as for `RBF`.
    """

    degree: int = 2
    offset: float | None = None
    variance: float | None = None

    def _bind(self, context: Context) -> Covariance:
        if not isinstance(self.degree, Integral) or self.degree < 1:
            raise ValueError(f"Polynomial's degree must be 1, 2, 3, ..., not {self.degree!r}.")
        if self.offset == 0:
            return _PowerCovariance(self, context, ("variance",), ("degree", "offset"))
        return _PowerCovariance(self, context, ("offset", "variance"), ("degree",))


class _OfDotProduct(Leaf):
    """A `profile` of the dot product of the embedded points, which has finite features."""

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return (self.variance() * self.profile(U @ V.mT)[0]).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance() * self.profile(self.embed(A).square().sum(-1))[0]

    def terms(self) -> list[Term]:
        return [Term(finite=(self,))]


class _WithOffset(Leaf):
    """It embeds x, in the user's units, as `[x, sqrt(offset)]` unless the offset is 0."""

    def _add_offset(self, context: Context) -> Tensor:
        """Register any offset, and give the typical squared length of an embedded point."""
        square = (self.centre.square() + self.scale.square()).sum()
        if getattr(self.kernel, "offset", 0) == 0:
            return square
        return square + self.number("offset", "shape", context, square.item)().detach()

    def embed(self, A: Tensor) -> Tensor:
        if "offset" not in self._numbers:
            return self.raw(A)
        root = self._numbers["offset"]().sqrt().to(A)
        return torch.cat([self.raw(A), root.expand(*A.shape[:-1], 1)], -1)


class _PowerCovariance(_OfDotProduct, _WithOffset):
    def __init__(
        self, kernel: Any, context: Context, learnable: tuple[str, ...], others: tuple[str, ...]
    ) -> None:
        super().__init__(kernel, context, learnable, others)
        if getattr(kernel, "standardize", False):
            self.centre, self.scale = torch.zeros_like(self.centre), torch.ones_like(self.scale)
        self._degree = int(getattr(kernel, "degree", 1))
        typical = context.target / float(self._add_offset(context) ** self._degree)
        self._variance = self.number("variance", "variance", context, lambda: typical)

    @property
    def profile(self) -> PowerProfile:
        return PowerProfile(self._degree, has_offset="offset" in self._numbers)

    @property
    def size(self) -> int:
        width = len(self.inputs) + self.profile.has_offset
        return math.comb(width + self._degree - 1, self._degree)

    def features(self, X: Tensor) -> Tensor:
        """Every monomial, weighted as in the multinomial theorem."""
        points, degree = self.embed(X), self._degree
        monomials = list(combinations_with_replacement(range(points.shape[1]), degree))
        repeats = [math.prod(map(math.factorial, Counter(m).values())) for m in monomials]
        weights = self.variance() * math.factorial(degree) / points.new_tensor(repeats)
        return points[:, monomials].prod(-1) * weights.sqrt()


@dataclass(eq=False, repr=False)
class ArcCosine(OnColumns):
    """A neural network's layer of steps (`order` 0), ramps (1) or squared ramps (2).

    It reads the inputs in their own units, as angles from the origin, so centre any that lie far
    from it. `offset` is the variance of each unit's bias, beside that of its weights: `None` starts
    from the data, and 0 is none and stays so. `depth` counts the layers, of which only the first
    has biases. With `tangent` it is the network's neural tangent kernel, which describes training
    by gradient descent. The other arguments are those of `RBF`.
    """

    order: int = 1
    offset: float | None = None
    variance: float | None = None
    _: KW_ONLY
    depth: int = 1
    tangent: bool = False

    def _bind(self, context: Context) -> Covariance:
        if self.order not in (0, 1, 2):
            raise ValueError(f"ArcCosine's order must be 0, 1 or 2, not {self.order!r}.")
        check_count("ArcCosine's depth", self.depth)
        check_flag("ArcCosine's tangent", self.tangent)
        if self.tangent and self.order == 0:
            raise ValueError("Steps have no gradient, so tangent=True needs order 1 or 2.")
        return _ArcCosineCovariance(self, context)


def _lost(order: int, theta: Tensor) -> Tensor:
    """`1 - J(theta) / J(0)`, in forms that keep their digits near 0."""
    if order == 0:
        return theta / math.pi
    sin, cos = theta.sin(), theta.cos()
    if order == 1:
        return 2 * (theta / 2).sin().square() - (sin - theta * cos) / math.pi
    return 2 / 3 * sin.square() - (sin * cos - theta * (1 + 2 * cos.square()) / 3) / math.pi


class _ArcCosineCovariance(_WithOffset):
    """That of infinitely wide layers of units `max(w'x, 0)^order` (Cho and Saul, 2009). Of one:

    k(x, z) = variance * |x|^order |z|^order J(theta) / pi,      theta the angle between x and z

    The next layer takes its lengths and its angle from k. The tangent kernel of a layer is k, plus
    the one before times the same kernel of the units' slopes (Jacot, Gabriel and Hongler, 2018).
    """

    def __init__(self, kernel: ArcCosine, context: Context) -> None:
        super().__init__(kernel, context, ("offset", "variance"), ("order",))
        square = self._add_offset(context)
        typical = context.target / float(self._of_layers(square, 0 * square))
        self._variance = self.number("variance", "variance", context, lambda: typical)

    def embed(self, A: Tensor) -> Tensor:
        """Even without an offset, a row of zeros needs a direction."""
        points = super().embed(A)
        return points if "offset" in self._numbers else pad(points, (0, 1), value=_TINY)

    def _of_layers(self, lengths: Tensor, half_chord: Tensor) -> Tensor:
        """From the product of two lengths, and half the distance between their directions."""
        order = int(self.kernel.order)
        found = lengths * (1 - 2 * half_chord.square())
        for _ in range(self.kernel.depth):
            # From the chord, as the arc cosine of a dot product loses half its digits near 0.
            theta = 2 * torch.asin(half_chord.clamp_max(1 - 1e-15))
            earlier: Any = 0.0
            if self.kernel.tangent:
                earlier = found * order**2 * lengths ** (order - 1) * (1 - _lost(order - 1, theta))
            lengths, lost = _AT_NO_ANGLE[order] * lengths**order, _lost(order, theta)
            found = lengths * (1 - lost) + earlier
            half_chord = (lost / 2).clamp_min(1e-200).sqrt()
        return found

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        left, right = U.norm(dim=-1, keepdim=True), V.norm(dim=-1, keepdim=True)
        chord = torch.cdist(U / left, V / right, compute_mode="donot_use_mm_for_euclid_dist")
        return (self.variance() * self._of_layers(left * right.mT, chord / 2)).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        squares = self.embed(A).square().sum(-1)
        return self.variance() * self._of_layers(squares, torch.zeros_like(squares))


@dataclass(eq=False, repr=False)
class Tanimoto(OnColumns):
    """For fingerprints: `variance` times the share of the bits set in either that both have set.

    Counts work too. Two empty fingerprints are alike. The arguments are those of `RBF`.
    """

    variance: float | None = None

    def _bind(self, context: Context) -> Covariance:
        return _TanimotoCovariance(self, context)


class _TanimotoCovariance(Leaf):
    """`variance * x'z / (x'x + z'z - x'z)` (Ralaivola and others, 2005)."""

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


def as_given(scaling: Scaling, X: Tensor) -> Any:
    """Internal inputs (n, d) as the user's own columns again, in their units and with any names."""
    n_own = scaling.n_own_columns
    raw = scaling.exactly_decoded(X.detach())[:, :n_own].cpu().numpy()
    return raw if scaling.names is None else pd.DataFrame(raw, columns=list(scaling.names[:n_own]))


def transformed(transformer: Any, X: Any) -> Tensor:
    """A fitted transformer's features (n, size), dense and checked."""
    values = transformer.transform(X)
    features = as_tensor(values.toarray() if sparse.issparse(values) else values)
    if features.ndim != 2 or len(features) != len(X) or not features.isfinite().all():
        raise ValueError(
            f"{type(transformer).__name__} must give a row of finite numbers for each row of X. "
            "Check that these inputs are within its domain."
        )
    return features


class FeatureKernel(Kernel):
    """That of `backends.Features`: `variance * phi(x)'phi(z)`, for a fitted `transformer` phi."""

    fixed = ()
    bounds = None

    def __init__(self, transformer: Any, n_features: int, variance: float | None = None) -> None:
        self.transformer = transformer
        self.n_features = n_features
        self.variance = variance

    def __sklearn_clone__(self) -> "FeatureKernel":
        """The usual clone would forget what the transformer has learned."""
        return copy.copy(self)

    def _bind(self, context: Context) -> Covariance:
        return FeatureCovariance(self, context)


class FeatureCovariance(_OfDotProduct):
    profile = DotProductProfile()

    def __init__(self, kernel: FeatureKernel, context: Context) -> None:
        super().__init__(kernel, context, ("variance",))
        self._scaling = context.scaling
        self.size = kernel.n_features
        self._variance = self.number("variance", "variance", context, lambda: self._start(context))

    def _start(self, context: Context) -> float:
        assert context.sample is not None
        square = self.embed(context.sample[0][:_TYPICAL_ROWS]).square().sum(1).mean()
        return context.target / (float(square) or 1.0)

    def embed(self, A: Tensor) -> Tensor:
        if A.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "A scikit-learn transformer has no gradient in its inputs. For gradients, use "
                'backend="rff" or "svgp".'
            )
        rows = as_given(self._scaling, A.reshape(-1, A.shape[-1]))
        return transformed(self.kernel.transformer, rows).to(A).unflatten(0, A.shape[:-1])

    def features(self, X: Tensor) -> Tensor:
        return self.variance().sqrt() * self.embed(X)

    def coordinates(self, A: Tensor) -> Tensor:
        return A / A.shape[-1] ** 0.5
