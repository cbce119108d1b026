"""A kernel on the outputs of a network (Wilson and others, 2016)."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from scalegp._data.scaling import Scaling
from scalegp._numerics.parameters import Parameter
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel, bind
from scalegp.kernels._stationary import RBF

# A change of this size in a weight counts as much as a factor e in a length scale.
_WEIGHT_STEP = 0.1


class Deep(Kernel):
    """`kernel(network(x), network(z))`, with the network's weights learned too.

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


class _DeepCovariance(Covariance):
    def __init__(self, kernel: Deep, context: Context) -> None:
        scaling = context.scaling
        self._scaling = scaling
        self._network = copy.deepcopy(kernel.network).to(scaling.device, torch.float64).eval()
        self._trainable = [weight.requires_grad for weight in self._network.parameters()]
        if not context.learn:
            self._network.requires_grad_(False)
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
        centre = features.new_zeros(features.shape[1])
        scale = features.new_ones(features.shape[1])
        inner = replace(
            context,
            scaling=Scaling(centre, scale, device=scaling.device),
            sample=None if y is None else (features, y),
            labelled=frozenset(),
        )
        self._inner = bind(RBF() if kernel.kernel is None else kernel.kernel, inner)
        self._device = scaling.device

    def _features(self, A: Tensor) -> Tensor:
        """(..., n, k) for inputs (..., n, d)."""
        A = self._scaling.own(A)
        return self._network(A.reshape(-1, A.shape[-1])).reshape(*A.shape[:-1], -1)

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        U = self._features(A)
        return self._inner.matrix(U, U if B is A else self._features(B), dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self._inner.diagonal(self._features(A.to(self._device))).to(A)

    def coordinates(self, A: Tensor) -> Tensor:
        return self._inner.coordinates(self._features(A))

    def parameters(self) -> list[Parameter]:
        weights = [Parameter(w, "network", step=_WEIGHT_STEP) for w in self._network.parameters()]
        return self._inner.parameters() + weights

    def log_priors(self) -> list[Tensor]:
        return self._inner.log_priors()

    def describe(self) -> Deep:
        network = copy.deepcopy(self._network).cpu()
        for weight, trainable in zip(network.parameters(), self._trainable, strict=True):
            weight.requires_grad_(trainable)
        return Deep(network, self._inner.describe())
