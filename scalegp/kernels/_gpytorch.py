"""A GPyTorch kernel that sees the user's own columns."""

from typing import Any

from scalegp.kernels._bridge import BridgedCovariance, is_gpytorch_kernel
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import Kernel


class GPyTorch(Kernel):
    """A GPyTorch kernel on the raw columns, for one that reads indices, bits or physical units.

    A GPyTorch kernel that is passed by itself sees standardised columns. Either way it models
    standardised y.

    Args:
        kernel: The GPyTorch kernel, which is copied.
        standardize: `True` hands it standardised columns after all.
    """

    def __init__(self, kernel: Any, standardize: bool = False) -> None:
        self.kernel = kernel
        self.standardize = standardize

    def _bind(self, context: Context) -> Covariance:
        if not is_gpytorch_kernel(self.kernel):
            raise TypeError(
                f"GPyTorch takes a kernel from gpytorch.kernels, not {self.kernel!r}. Pass one of "
                "scalegp's own kernels by itself."
            )
        return _WrappedCovariance(self.kernel, context, standardize=bool(self.standardize))


class _WrappedCovariance(BridgedCovariance):
    def describe(self) -> GPyTorch:
        return GPyTorch(super().describe(), self.standardize)
