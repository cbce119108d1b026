"""Gaussian processes that scale, behind one scikit-learn style model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalegp import backends, kernels, spatial
    from scalegp._calibration.report import Report
    from scalegp._estimator.regressor import GPRegressor, load

__version__ = "0.1.0"
__all__ = ["GPRegressor", "Report", "backends", "kernels", "load", "spatial"]

# Exports load on first use, so that importing the package does not import torch.
_HOMES = {
    "GPRegressor": "scalegp._estimator.regressor",
    "load": "scalegp._estimator.regressor",
    "Report": "scalegp._calibration.report",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"scalegp.{name}")
    raise AttributeError(f"module 'scalegp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
