"""Checks of the arguments that describe a model."""

from numbers import Integral
from typing import Any

from scalegp._data.trend import TrendKind
from scalegp._runtime.arguments import is_number
from scalegp.kernels._kernel import check_kernel


def check_kernel_argument(kernel: Any, optimize: bool) -> Any:
    """A kernel, None or "auto"."""
    if kernel is None:
        return None
    if not (isinstance(kernel, str) and kernel == "auto"):
        return check_kernel(kernel)
    if not optimize:
        raise ValueError(
            'kernel="auto" is a search, so it needs optimize=True. To hold what a search found, '
            "pass that model's kernel_."
        )
    return kernel


def check_noise(noise: Any) -> float | None:
    if noise is None:
        return None
    if not (is_number(noise) and noise >= 0):
        raise ValueError(
            f"noise must be None, to learn it, or one variance of at least 0, not {noise!r}. "
            "For a variance per row, pass noise_var to fit."
        )
    return float(noise)


def check_mean(mean: Any) -> tuple[TrendKind, float | None]:
    """The kind of trend, and the mean if it is known."""
    if is_number(mean):
        return "known", float(mean)
    match mean:
        case str("zero"):
            return "known", 0.0
        case str("constant"):
            return "constant", None
        case str("linear"):
            return "linear", None
    raise ValueError(f'mean must be "constant", "linear", "zero" or a number, not {mean!r}.')


def check_restarts(n_restarts: Any) -> int:
    if not isinstance(n_restarts, Integral) or isinstance(n_restarts, bool) or int(n_restarts) < 0:
        raise ValueError(f"n_restarts must be a whole number from 0, not {n_restarts!r}.")
    return int(n_restarts)
