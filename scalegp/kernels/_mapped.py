"""The kernel of `backends.Features`: `variance * phi(x)'phi(z)`, for a fitted transformer phi."""

import copy
from typing import Any

import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from scalegp._data.scaling import Scaling
from scalegp._numerics.parameters import as_tensor
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._leaf import Leaf
from scalegp.kernels._profiles import Profile
from scalegp.kernels._terms import Term

_TYPICAL_ROWS = 200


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
    """The dot product of a fitted `transformer`'s features, whose weights have this `variance`."""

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


class _DotProduct(Profile):
    distance = "dot product"
    family = None

    def __call__(self, r: Tensor, with_slope: bool = False) -> tuple[Tensor, None]:
        return r, None


class FeatureCovariance(Leaf):
    profile = _DotProduct()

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

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        return (self.variance() * (U @ V.mT)).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance() * self.embed(A).square().sum(-1)

    def coordinates(self, A: Tensor) -> Tensor:
        return A / A.shape[-1] ** 0.5

    def terms(self) -> list[Term]:
        return [Term(finite=(self,))]
