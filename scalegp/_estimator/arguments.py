"""The arguments that describe a model, and their checks.

One of them is hidden, as no attribute may have its name. Scikit-learn takes whatever has an
attribute `transform` for a transformer, and calls it.
"""

from collections.abc import Iterable
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn.base import BaseEstimator

from scalegp._runtime.arguments import is_number
from scalegp._search.error_bars import ErrorBars
from scalegp._table.trend import TrendKind
from scalegp.backends._base import Backend
from scalegp.kernels._kernel import check_kernel
from scalegp.likelihoods._base import Likelihood

_TRANSFORMS = ("auto", "none", "log", "sqrt", "logit")


def for_each(name: str, given: Any, n_outputs: int) -> list[Any]:
    """From an argument that is one for all the outputs, or a list."""
    if not isinstance(given, list | tuple | np.ndarray) or np.ndim(given) == 0:
        return [given] * n_outputs
    if len(given) != n_outputs:
        raise ValueError(
            f"{name} has {len(given)} entries, but y has {n_outputs} columns. Give one for all the "
            "outputs, or one for each."
        )
    return list(given)


def check_kernel_argument(kernel: Any, optimize: bool) -> Any:
    """A kernel, None, "matern" or "auto"."""
    if kernel is None:
        return None
    if not (isinstance(kernel, str) and kernel in ("matern", "auto")):
        return check_kernel(kernel)
    if not optimize:
        raise ValueError(
            f'kernel="{kernel}" is a search, so it needs optimize=True. To hold what one found, '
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


class Mean(NamedTuple):
    """The kind of trend; the mean if it is known; and the columns, if only some have a slope."""

    kind: TrendKind
    value: float | None = None
    columns: tuple[int | str, ...] | None = None


def check_mean(mean: Any) -> Mean:
    if is_number(mean):
        return Mean("known", float(mean))
    match mean:
        case str("zero"):
            return Mean("known", 0.0)
        case str("constant") | []:
            return Mean("constant")
        case str("linear"):
            return Mean("linear")
        case list() | tuple():
            return Mean("linear", columns=tuple(mean))
    raise ValueError(
        f'mean must be "constant", "linear", "zero", a number or a list of columns, not {mean!r}.'
    )


def check_categorical(categorical: Any) -> tuple[int | str, ...]:
    if categorical is None:
        return ()
    if isinstance(categorical, str | Integral):
        return (cast(int | str, categorical),)
    if not isinstance(categorical, Iterable):
        raise ValueError(f"categorical must be a list of columns, not {categorical!r}.")
    return tuple(categorical)


def check_error_bars(error_bars: Any, backend: Backend | None, likelihood: Likelihood) -> ErrorBars:
    if not isinstance(error_bars, str) or error_bars not in ("auto", "local", "uniform"):
        raise ValueError(f'error_bars must be "auto", "local" or "uniform", not {error_bars!r}.')
    if backend is not None and backend.error_bars not in (None, "local", "uniform"):
        raise ValueError(
            f'{type(backend).__name__}\'s error_bars must be None, "local" or "uniform", not '
            f"{backend.error_bars!r}."
        )
    if backend is not None and not (is_number(backend.stretch) and backend.stretch > 0):
        raise ValueError(f"A backend's stretch must be a positive number, not {backend.stretch!r}.")
    if error_bars == "local" and not likelihood._conjugate:
        raise ValueError(
            f'error_bars="local" needs likelihood="gaussian". With "{likelihood.name}", the '
            "likelihood itself gives the spread and the tails, so leave error_bars out."
        )
    return cast(ErrorBars, error_bars)


def check_transform(transform: Any, likelihood: Likelihood) -> str | float | None:
    if transform is None:
        return None
    is_power = is_number(transform) and 0 < transform <= 1
    if not (is_power or (isinstance(transform, str) and transform in _TRANSFORMS)):
        raise ValueError(
            f"transform must be None, one of {list(_TRANSFORMS)}, or a power above 0 and at most "
            f"1, not {transform!r}."
        )
    if transform != "none" and not likelihood._conjugate:
        raise ValueError(
            f'transform= needs likelihood="gaussian". Either leave it out, or leave out '
            f'likelihood="{likelihood.name}".'
        )
    return float(transform) if is_power else transform


def check_restarts(n_restarts: Any) -> int:
    if not isinstance(n_restarts, Integral) or isinstance(n_restarts, bool) or int(n_restarts) < 0:
        raise ValueError(f"n_restarts must be a whole number from 0, not {n_restarts!r}.")
    return int(n_restarts)


class HiddenArgument:
    """It can be set as ever, and is kept in the object's `vars`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, estimator: object, value: Any) -> None:
        vars(estimator)[self._name] = value

    def __get__(self, estimator: object, owner: type) -> Any:
        raise AttributeError(
            f"{owner.__name__} is not a transformer. For its argument, read "
            f'get_params()["{self._name}"], or after a fit {self._name}_.'
        )


def params_with_hidden(estimator: BaseEstimator, deep: bool) -> dict[str, Any]:
    """`get_params`, read from the object's `vars`."""
    in_plain_view = SimpleNamespace(**vars(estimator), _get_param_names=estimator._get_param_names)
    return BaseEstimator.get_params(in_plain_view, deep)
