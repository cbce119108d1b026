"""A kernel in one line."""

from typing import Any

import numpy as np

from scalegp.kernels import Deep, GPyTorch, Kernel, Product, Sum


def short(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "[" + ", ".join(short(item) for item in value) + "]"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def in_words(kernel: Any) -> str:
    if isinstance(kernel, Sum):
        return f"({in_words(kernel.k1)} + {in_words(kernel.k2)})"
    if isinstance(kernel, Product):
        return f"{in_words(kernel.k1)} * {in_words(kernel.k2)}"
    if isinstance(kernel, Deep):
        return f"Deep({type(kernel.network).__name__}, {in_words(kernel.kernel)})"
    if isinstance(kernel, GPyTorch):
        return in_words(kernel.kernel) + ("" if kernel.standardize else " on the raw columns")
    if not isinstance(kernel, Kernel):
        return f"GPyTorch {type(kernel).__name__}"
    settings = {k: v for k, v in vars(kernel).items() if v is not None and np.size(v)}
    return f"{type(kernel).__name__}({', '.join(f'{k}={short(v)}' for k, v in settings.items())})"
