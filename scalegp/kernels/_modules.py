"""Torch modules in kernels."""

from typing import Any

import torch

from scalegp.kernels._bridge import is_gpytorch_kernel
from scalegp.kernels._kernel import Kernel


def structure_of(module: torch.nn.Module) -> list[str]:
    """Each part's class and the plain settings that its weights do not record."""
    if not is_gpytorch_kernel(module):
        return [f"{type(part).__name__}({part.extra_repr()})" for part in module.modules()]
    parts = []
    for part in filter(is_gpytorch_kernel, module.modules()):
        settings: dict[str, Any] = {
            name: value
            for name, value in sorted(vars(part).items())
            if isinstance(value, int | float | str) and not name.startswith(("_", "training"))
        }
        dims: Any = part.active_dims
        settings["active_dims"] = None if dims is None else dims.tolist()
        parts.append(f"{type(part).__name__}({settings})")
    return parts


def modules_in(kernel: Any) -> list[Any]:
    if isinstance(kernel, Kernel):
        return [part for value in vars(kernel).values() for part in modules_in(value)]
    return [kernel] if isinstance(kernel, torch.nn.Module) else []
