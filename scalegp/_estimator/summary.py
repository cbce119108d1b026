"""A fitted model in words."""

import textwrap
from typing import Any

import numpy as np

from scalegp.kernels import Deep, GPyTorch, Kernel, Product, Sum


def short(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "[" + ", ".join(short(item) for item in value) + "]"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def _kernel(kernel: Any) -> str:
    if isinstance(kernel, Sum):
        return f"({_kernel(kernel.k1)} + {_kernel(kernel.k2)})"
    if isinstance(kernel, Product):
        return f"{_kernel(kernel.k1)} * {_kernel(kernel.k2)}"
    if isinstance(kernel, Deep):
        return f"Deep({type(kernel.network).__name__}, {_kernel(kernel.kernel)})"
    if isinstance(kernel, GPyTorch):
        return _kernel(kernel.kernel) + ("" if kernel.standardize else " on the raw columns")
    if not isinstance(kernel, Kernel):
        return f"GPyTorch {type(kernel).__name__}"
    settings = {k: v for k, v in vars(kernel).items() if v is not None and np.size(v)}
    return f"{type(kernel).__name__}({', '.join(f'{k}={short(v)}' for k, v in settings.items())})"


def describe_fit(gp: Any, n_rows: int, facts: list[tuple[str, str]], choices: list[str]) -> str:
    """The text of `GPRegressor.summary`."""
    sizes = [f"{k}={v}" for k, v in gp.backend_.get_params().items() if k.startswith("n_")]
    names = ", ".join(getattr(gp, "feature_names_in_", ()))
    fields = [
        ("Data", f"{n_rows:,} rows x {gp.n_features_in_} inputs" + (f": {names}" if names else "")),
        ("Backend", ", ".join([gp.backend_.name, *sizes])),
        ("Kernel", _kernel(gp.kernel_)),
        *facts,
        ("Log evidence", f"{gp.log_evidence_:,.2f}"),
        ("Converged", "yes" if gp.converged_ else "no"),
        *(("Chosen", choice) for choice in choices),
    ]
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"{name:<14}", subsequent_indent=" " * 14)
        for name, text in fields
    )
