"""Gaussian processes that scale, behind one scikit-learn style model."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalegp import (
        backends,
        bo,
        extend,
        features,
        kernels,
        likelihoods,
        series,
        sources,
        spatial,
        testing,
    )
    from scalegp._design import next_points
    from scalegp._diagnostics import Diagnosis, compare, diagnose
    from scalegp._estimator.classifier import GPClassifier
    from scalegp._estimator.distribution import Distribution
    from scalegp._estimator.loading import load
    from scalegp._estimator.regressor import GPRegressor
    from scalegp._validation.report import ClassReport, Report

__version__ = "0.3.0"
__all__ = [
    "ClassReport",
    "Diagnosis",
    "Distribution",
    "GPClassifier",
    "GPRegressor",
    "Report",
    "backends",
    "bo",
    "compare",
    "diagnose",
    "extend",
    "features",
    "kernels",
    "likelihoods",
    "load",
    "next_points",
    "series",
    "sources",
    "spatial",
    "testing",
]

# Exports load on first use, so that importing the package does not import torch.
_HOMES = {
    "ClassReport": "scalegp._validation.report",
    "Diagnosis": "scalegp._diagnostics",
    "Distribution": "scalegp._estimator.distribution",
    "GPClassifier": "scalegp._estimator.classifier",
    "GPRegressor": "scalegp._estimator.regressor",
    "Report": "scalegp._validation.report",
    "compare": "scalegp._diagnostics",
    "diagnose": "scalegp._diagnostics",
    "load": "scalegp._estimator.loading",
    "next_points": "scalegp._design",
}


def _imported(module: str) -> Any:
    """Collecting garbage finds none while torch loads, and would take a fifth of that time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if was_collecting:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(_imported(_HOMES[name]), name)
    if name in __all__:
        return _imported(f"scalegp.{name}")
    raise AttributeError(f"module 'scalegp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
