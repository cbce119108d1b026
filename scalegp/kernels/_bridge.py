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


def gpytorch_structure(kernel: Any) -> list[str]:
    """Each part's class and the plain settings that its weights do not record."""
    parts = []
    for part in kernel.modules():
        settings = {
            name: value
            for name, value in sorted(vars(part).items())
            if isinstance(value, int | float | str) and not name.startswith(("_", "training"))
        }
        if is_gpytorch_kernel(part):
            dims = None if part.active_dims is None else part.active_dims.tolist()
            parts.append(f"{type(part).__name__}({settings | {'active_dims': dims}})")
    return parts


def with_gpytorch_weights(
    templates: list[Any], structure: list[str], weights: dict[str, Tensor]
) -> Any:
    """A copy, holding `weights`, of the template that has this structure."""
    for template in templates:
        shapes = {name: tensor.shape for name, tensor in template.state_dict().items()}
        same_shapes = shapes == {name: tensor.shape for name, tensor in weights.items()}
        if same_shapes and gpytorch_structure(template) == structure:
            kernel = copy.deepcopy(template).double()
            kernel.load_state_dict(weights)
            return kernel
    raise ValueError(
        "This model has a GPyTorch kernel, and the file holds its weights but not its code. Call "
        f"load(path, kernel=...) with a kernel built as the first one was: {', '.join(structure)}."
    )


class BridgedCovariance(Covariance):
    """A float64 copy of a GPyTorch kernel, with its own constraints and priors."""

    def __init__(self, kernel: Any, context: Context) -> None:
        if kernel.batch_shape:
            raise ValueError(
                f"The GPyTorch kernel has batch_shape {tuple(kernel.batch_shape)}, but a model "
                "has one target. Build the kernel without a batch shape."
            )
        self._kernel = copy.deepcopy(kernel).double()
        self._trainable = [p.requires_grad for p in self._kernel.parameters()]
        if not context.learn:
            self._kernel.requires_grad_(False)

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        with _lock:
            return self._kernel(A, B).to_dense().to(dtype, copy=True)

    def diagonal(self, A: Tensor) -> Tensor:
        with _lock:
            return self._kernel(A, diag=True).to_dense().to(A.dtype)

    def parameters(self) -> list[Parameter]:
        return [Parameter(tensor) for tensor in self._kernel.parameters()]

    def describe(self) -> Any:
        kernel = copy.deepcopy(self._kernel)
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
