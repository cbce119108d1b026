"""Short names for the terms of a kernel's outermost sum, such as "Periodic(day)"."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from scalegp.kernels._gpytorch import GPyTorch
from scalegp.kernels._inspection import summands
from scalegp.kernels._kernel import Kernel, Product, Sum

_MOST_NAMED_COLUMNS = 3


def _columns(kernel: Any, labels: Sequence[str]) -> str:
    read = list(labels)
    if kernel.columns is not None:
        listed = [kernel.columns] if np.ndim(kernel.columns) == 0 else kernel.columns
        read = [column if isinstance(column, str) else labels[column] for column in listed]
    return ", ".join(read) if len(read) <= _MOST_NAMED_COLUMNS else f"{len(read)} columns"


def _name(kernel: Any, labels: Sequence[str]) -> str:
    if isinstance(kernel, Sum):
        return "(" + " + ".join(_name(part, labels) for part in summands(kernel)) + ")"
    if isinstance(kernel, Product):
        return f"{_name(kernel.k1, labels)} * {_name(kernel.k2, labels)}"
    if isinstance(kernel, GPyTorch):
        return _name(kernel.kernel, labels)
    if not isinstance(kernel, Kernel):
        # A GPyTorch kernel that only wraps another, as ScaleKernel does, goes by that one's name.
        return type(getattr(kernel, "base_kernel", kernel)).__name__
    name = type(kernel).__name__
    return f"{name}({_columns(kernel, labels)})" if hasattr(kernel, "columns") else name


def term_names(kernel: Any, labels: Sequence[str]) -> list[str]:
    """One for each term, given the names of the inputs. Terms of the same name are numbered."""
    plain = [_name(term, labels) for term in summands(kernel)]
    totals = Counter(plain)
    seen: Counter[str] = Counter()
    names = []
    for name in plain:
        seen[name] += 1
        names.append(name if totals[name] == 1 else f"{name} #{seen[name]}")
    return names
