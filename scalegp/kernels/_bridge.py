"""The one place where GPyTorch kernels enter."""

import copy
import sys
import threading
from typing import Any

import torch
from torch import Tensor

from scalegp._numerics.parameters import Parameter
from scalegp.kernels._covariance import Context, Covariance

# Evaluating a GPyTorch kernel briefly changes both the kernel and process-wide settings.
_lock = threading.RLock()


def is_gpytorch_kernel(candidate: object) -> bool:
    """Checked without importing GPyTorch: whoever holds such a kernel has imported it."""
    gpytorch = sys.modules.get("gpytorch")
    return gpytorch is not None and isinstance(candidate, gpytorch.kernels.Kernel)


class BridgedCovariance(Covariance):
    """A float64 copy of a GPyTorch kernel, with its own constraints and priors."""

    def __init__(self, kernel: Any, context: Context) -> None:
        if kernel.batch_shape:
            raise ValueError(
                f"The GPyTorch kernel has batch_shape {tuple(kernel.batch_shape)}, but a model "
                "has one target. Build the kernel without a batch shape."
            )
        self._kernel = copy.deepcopy(kernel).to(context.scaling.device, torch.float64)
        self._device = context.scaling.device
        self._trainable = [p.requires_grad for p in self._kernel.parameters()]
        if not context.learn:
            self._kernel.requires_grad_(False)

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        with _lock:
            return self._kernel(A, B).to_dense().to(dtype, copy=True)

    def diagonal(self, A: Tensor) -> Tensor:
        with _lock:
            return self._kernel(A.to(self._device), diag=True).to_dense().to(A)

    def parameters(self) -> list[Parameter]:
        return [Parameter(tensor) for tensor in self._kernel.parameters()]

    def describe(self) -> Any:
        kernel = copy.deepcopy(self._kernel).cpu()
        for tensor, trainable in zip(kernel.parameters(), self._trainable, strict=True):
            tensor.requires_grad_(trainable)
        return kernel

    def coordinates(self, A: Tensor) -> Tensor:
        parts = [
            (A if part.active_dims is None else A[..., part.active_dims]) / part.lengthscale[0]
            for part in self._kernel.modules()
            if getattr(part, "has_lengthscale", False)
            and part.lengthscale.shape[-1] in (1, self._width(part, A))
        ]
        return torch.cat(parts, -1) if parts else A

    @staticmethod
    def _width(part: Any, A: Tensor) -> int:
        return A.shape[-1] if part.active_dims is None else len(part.active_dims)

    def log_priors(self) -> list[Tensor]:
        return [
            prior.log_prob(closure(module)).sum()
            for _, module, prior, closure, _ in self._kernel.named_priors()
        ]
