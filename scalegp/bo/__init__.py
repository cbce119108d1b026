"""Bayesian optimisation. `OptunaSampler` and `as_botorch` need the `bo` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scalegp._runtime.arguments import needing
from scalegp.bo._acquisition import thompson
from scalegp.bo._optimizer import Optimizer
from scalegp.bo._parameters import Categorical, Constraint, Fidelity, Integer, Real

if TYPE_CHECKING:
    from scalegp.bo._adapter import as_botorch
    from scalegp.bo._optuna import OptunaSampler

__all__ = [
    "Categorical",
    "Constraint",
    "Fidelity",
    "Integer",
    "Optimizer",
    "OptunaSampler",
    "Real",
    "as_botorch",
    "thompson",
]

# Importing BoTorch changes GPyTorch's settings for the whole process, so it waits until needed.
_HOMES = {"OptunaSampler": "_optuna", "as_botorch": "_adapter"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scalegp.bo' has no attribute {name!r}")
    with needing("bo"):
        return getattr(import_module(f"scalegp.bo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
