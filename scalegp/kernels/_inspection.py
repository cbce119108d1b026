"""What the rest of the package asks about a kernel as it was written: its parts, names and text."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from scalegp.kernels._kernel import (
    GPyTorch,
    Kernel,
    Product,
    Sum,
    is_gpytorch_kernel,
    parts,
    written,
)
from scalegp.kernels._metric import StartingRotation
from scalegp.kernels._outside import Deep

_MOST_NAMED_COLUMNS = 3
_MOST_PRINTED_ENTRIES = 9
_SHARED = ("fixed", "columns", "bounds")  # which are printed last
_OPTIONAL = (*_SHARED, "rotation", "projection", "ranks", "falloff", "zone")


def short(value: Any) -> str:
    """A setting as text, with its numbers to four digits."""
    is_matrix = isinstance(value, np.ndarray) and value.ndim == 2
    if isinstance(value, pd.DataFrame) or (is_matrix and value.size > _MOST_PRINTED_ENTRIES):
        return f"<{len(value)} x {value.shape[1]}>"
    if isinstance(value, np.ndarray | list):
        return "[" + ", ".join(short(item) for item in value) + "]"
    if isinstance(value, tuple) and len(value) > 1:
        return "(" + ", ".join(short(item) for item in value) + ")"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {short(item)}" for key, item in value.items()) + "}"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def in_one_line(kernel: Any) -> str:
    """The kernel and its hyperparameters, for a summary."""
    return written(kernel, _with_settings)


def _with_settings(kernel: Any) -> str:
    if isinstance(kernel, Deep):
        return f"Deep({type(kernel.network).__name__}, {in_one_line(kernel.kernel)})"
    if isinstance(kernel, GPyTorch):
        return in_one_line(kernel.kernel) + ("" if kernel.standardize else " on the raw columns")
    if not isinstance(kernel, Kernel):
        return f"GPyTorch {type(kernel).__name__}"
    settings = [
        f"{name}={short(value)}"
        for name, value in sorted(vars(kernel).items(), key=lambda item: item[0] in _SHARED)
        if value is not None and (hasattr(value, "transform") or np.size(value) > 0)
    ]
    return f"{type(kernel).__name__}({', '.join(settings)})"


def holds_network(kernel: Any) -> bool:
    """Whether any part of the kernel is a deep one."""
    return any(isinstance(part, Deep) for part in parts(kernel))


def torch_modules(kernel: Any) -> list[torch.nn.Module]:
    """The networks and GPyTorch kernels inside a kernel, whose code a model file cannot hold."""
    return [part for part in parts(kernel) if isinstance(part, torch.nn.Module)]


def module_structure(module: torch.nn.Module) -> list[str]:
    """For each part of a module, its class and the plain settings that its weights lack."""
    if not is_gpytorch_kernel(module):
        return [f"{type(part).__name__}({part.extra_repr()})" for part in module.modules()]
    texts = []
    for part in filter(is_gpytorch_kernel, module.modules()):
        settings: dict[str, Any] = {
            name: value
            for name, value in sorted(vars(part).items())
            if isinstance(value, int | float | str) and not name.startswith(("_", "training"))
        }
        dims: Any = part.active_dims
        settings["active_dims"] = None if dims is None else dims.tolist()
        texts.append(f"{type(part).__name__}({settings})")
    return texts


def missing_hyperparameters(kernel: Any) -> set[str]:
    """The names of the hyperparameters that any part of a kernel leaves to the data."""
    return {
        name
        for part in parts(kernel)
        for name, value in (vars(part).items() if isinstance(part, Kernel) else ())
        # An outside kernel says where its own numbers start.
        if value is None and name not in (*_OPTIONAL, *getattr(part, "numbers", ()))
    }


def summands(kernel: Any) -> list[Any]:
    """The terms of a sum, or else the kernel alone, in the order of `Covariance.summands`."""
    return summands(kernel.k1) + summands(kernel.k2) if isinstance(kernel, Sum) else [kernel]


def scaled(kernel: Any, factor: float) -> Any:
    """A fitted kernel of our own, times a factor."""
    if isinstance(kernel, Sum):
        return scaled(kernel.k1, factor) + scaled(kernel.k2, factor)
    if isinstance(kernel, Product):
        return scaled(kernel.k1, factor) * kernel.k2
    changed = copy.copy(kernel).set_params(variance=factor * kernel.variance)
    if "variance" in (getattr(kernel, "bounds", None) or {}):
        ends = tuple(end and factor * end for end in kernel.bounds["variance"])
        changed.set_params(bounds=kernel.bounds | {"variance": ends})
    return changed


def _columns(kernel: Any, labels: Sequence[str]) -> str:
    read = list(labels)
    if kernel.columns is not None:
        listed = [kernel.columns] if np.ndim(kernel.columns) == 0 else kernel.columns
        read = [column if isinstance(column, str) else labels[column] for column in listed]
    return ", ".join(read) if len(read) <= _MOST_NAMED_COLUMNS else f"{len(read)} columns"


def _name(kernel: Any, labels: Sequence[str]) -> str:
    if isinstance(kernel, GPyTorch):
        return _name(kernel.kernel, labels)
    if not isinstance(kernel, Kernel):
        # A GPyTorch kernel that only wraps another, as ScaleKernel does, goes by that one's name.
        return type(getattr(kernel, "base_kernel", kernel)).__name__
    name = type(kernel).__name__
    return f"{name}({_columns(kernel, labels)})" if hasattr(kernel, "columns") else name


def term_names(kernel: Any, labels: Sequence[str]) -> list[str]:
    """Such as "Periodic(day)" for each summand, from the inputs' names. Equal ones are numbered."""
    names = [written(term, lambda part: _name(part, labels)) for term in summands(kernel)]
    return [
        name if names.count(name) == 1 else f"{name} #{names[:place].count(name) + 1}"
        for place, name in enumerate(names)
    ]


def _same(first: Any, second: Any) -> bool:
    """Whether two kernels, or two of their settings, are equal."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Kernel):
        return _same(vars(first), vars(second))
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "state_dict"):
        return repr(first) == repr(second)
    return np.array_equal(first, second)


def _keep_learning(fitted: Any, given: Any) -> None:
    """Mark each rotation that was learned. A `given` of None is the default kernel."""
    if not isinstance(fitted, Kernel):
        return
    for name, value in vars(fitted).items():
        _keep_learning(value, getattr(given, name, None))
    rotation = getattr(fitted, "rotation", None)
    was_learned = isinstance(getattr(given, "rotation", "learn"), str)
    if rotation is not None and was_learned:
        fitted.set_params(rotation=np.asarray(rotation).view(StartingRotation))


def restarted(given: Any, given_before: Any, fitted: Any) -> Any:
    """A copy of `fitted` that learns what `given` did, or None if that argument has changed."""
    if not _same(given, given_before):
        return None
    start = copy.deepcopy(fitted)
    _keep_learning(start, given)
    return start
