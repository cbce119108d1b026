"""The one place where GPyTorch kernels enter."""

import copy
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from scalegp._numerics.parameters import Parameter
from scalegp.kernels._covariance import Context, Covariance

# Evaluating a GPyTorch kernel briefly changes both the kernel and process-wide settings.
_lock = threading.RLock()

_READ_WHOLE_NUMBERS = {"IndexKernel", "PositiveIndexKernel", "HammingIMQKernel"}
_USE_RAW = "To hand it the raw columns, pass kernels.GPyTorch(kernel, standardize=False)."
_TRIAL_ROWS = 100


def is_gpytorch_kernel(candidate: object) -> bool:
    """Checked without importing GPyTorch: whoever holds such a kernel has imported it."""
    gpytorch = sys.modules.get("gpytorch")
    return gpytorch is not None and isinstance(candidate, gpytorch.kernels.Kernel)


def _innermost(kernel: Any) -> Iterator[Any]:
    """The kernels within that hold no other."""
    for part in filter(is_gpytorch_kernel, kernel.modules()):
        _, *inner = part.modules()
        if not any(map(is_gpytorch_kernel, inner)):
            yield part


def _active(part: Any, A: Tensor) -> Tensor:
    return A if part.active_dims is None else A[..., part.active_dims]


class BridgedCovariance(Covariance):
    """A float64 copy of a GPyTorch kernel, with its own constraints and priors."""

    def __init__(self, kernel: Any, context: Context, *, standardize: bool = True) -> None:
        if kernel.batch_shape:
            raise ValueError(
                f"The GPyTorch kernel has batch_shape {tuple(kernel.batch_shape)}, but a model "
                "has one target. Build the kernel without a batch shape."
            )
        self.standardize = standardize
        self._scaling = context.scaling
        self._kernel = copy.deepcopy(kernel).to(context.scaling.device, torch.float64)
        self._trainable = [tensor.requires_grad for tensor in self._kernel.parameters()]
        if not context.learn:
            self._kernel.requires_grad_(False)
        if standardize and context.sample is not None:
            self._check_standardising(context.sample[0][:_TRIAL_ROWS].to(context.scaling.device))

    def _check_standardising(self, X: Tensor) -> None:
        """Standardised indices and bits fail obscurely, or give wrong values in silence."""
        for part in _innermost(self._kernel):
            name = type(part).__name__
            if any(kind.__name__ in _READ_WHOLE_NUMBERS for kind in type(part).__mro__):
                raise ValueError(f"{name} reads whole numbers, but X is standardised. {_USE_RAW}")
            is_gpytorchs_own = type(part).__module__.startswith("gpytorch.")
            if is_gpytorchs_own or part.has_lengthscale or self._scaling.geographic:
                continue
            raw = _active(part, self._scaling.own(self._scaling.exactly_decoded(X)))
            if ((raw == 0) | (raw == 1)).all():
                message = f"{name} reads columns of 0 and 1, but sees them standardised."
                warnings.warn(f"{message} {_USE_RAW}", stacklevel=2)
        try:
            with torch.no_grad():
                self.matrix(X, X)
        except (IndexError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"The GPyTorch kernel failed on standardised columns: {error}. {_USE_RAW}"
            ) from error

    def _seen(self, A: Tensor) -> Tensor:
        """The columns that the kernel is handed."""
        return self._scaling.own(A if self.standardize else self._scaling.exactly_decoded(A))

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        with _lock:
            return self._kernel(self._seen(A), self._seen(B)).to_dense().to(dtype, copy=True)

    def diagonal(self, A: Tensor) -> Tensor:
        with _lock:
            return self._kernel(self._seen(A.to(self._scaling.device)), diag=True).to_dense().to(A)

    def parameters(self) -> list[Parameter]:
        return [Parameter(tensor) for tensor in self._kernel.parameters()]

    def describe(self) -> Any:
        kernel = copy.deepcopy(self._kernel).cpu()
        for tensor, trainable in zip(kernel.parameters(), self._trainable, strict=True):
            tensor.requires_grad_(trainable)
        return kernel

    def coordinates(self, A: Tensor) -> Tensor:
        seen = self._seen(A)
        parts = []
        for part in filter(is_gpytorch_kernel, self._kernel.modules()):
            active = _active(part, seen)
            if part.has_lengthscale and part.lengthscale.shape[-1] in (1, active.shape[-1]):
                parts.append(active / part.lengthscale[0])
        if not parts:
            return self._scaling.own(A)
        if not self.standardize:
            # Rows that differ only in an index or a bit are not the same point.
            unscaled = [part for part in _innermost(self._kernel) if not part.has_lengthscale]
            parts += [_active(part, self._scaling.own(A)) for part in unscaled]
        return torch.cat(parts, -1)

    @property
    def n_parts(self) -> int:
        return len(list(_innermost(self._kernel)))

    def log_priors(self) -> list[Tensor]:
        return [
            prior.log_prob(closure(module)).sum()
            for _, module, prior, closure, _ in self._kernel.named_priors()
        ]
