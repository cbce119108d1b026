"""The public base class of kernels, their sums and products, and the bridge to GPyTorch's."""

import copy
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._numerics.parameters import Parameter, as_tensor
from scalegp._runtime.memory import require_matrix
from scalegp._table.scaling import Scaling
from scalegp.kernels._covariance import Combined, Context, Covariance, InputMap, Start

# Evaluating a GPyTorch kernel briefly changes both the kernel and process-wide settings.
_lock = threading.RLock()

_READ_WHOLE_NUMBERS = {"IndexKernel", "PositiveIndexKernel", "HammingIMQKernel"}
_USE_RAW = "To hand it the raw columns, pass kernels.GPyTorch(kernel, standardize=False)."
_TRIAL_ROWS = 100


class Kernel(BaseEstimator):
    """A covariance function, described by hyperparameters in the user's units.

    A number is a starting value, unless its name is in `fixed`. `None` starts from the data.
    `columns` restricts the kernel to some inputs, by position or by DataFrame name. `bounds`
    confines hyperparameters to ranges while they are learned.
    """

    def __call__(self, A: ArrayLike, B: ArrayLike | None = None) -> np.ndarray:
        """The matrix (n, m) between the rows of A (n, d) and B (m, d). `None` stands for 1."""
        left = as_tensor(A)
        right = left if B is None else as_tensor(B)
        if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[1]:
            raise ValueError(
                "A kernel takes two 2-D arrays with the same number of columns, not shapes "
                f"{tuple(left.shape)} and {tuple(right.shape)}. For one input, reshape(-1, 1)."
            )
        require_matrix(
            len(left), len(right), copies=3, what="The kernel", remedy="Pass fewer rows at a time."
        )
        names = tuple(getattr(A, "columns", ())) or None
        covariance, scaling = bind_alone(self, left, names)
        with torch.no_grad():
            return covariance.matrix(scaling.encode(left), scaling.encode(right)).numpy()

    def __add__(self, other: Any) -> "Sum":
        return Sum(self, check_kernel(other))

    def __mul__(self, other: Any) -> "Product":
        return Product(self, check_kernel(other))

    def __radd__(self, other: Any) -> "Sum":
        return Sum(check_kernel(other), self)

    def __rmul__(self, other: Any) -> "Product":
        return Product(check_kernel(other), self)

    def _bind(self, context: Context) -> Covariance:
        raise TypeError(
            "Kernel is a base class. Use one of its subclasses, such as Matern(), or derive your "
            "own from those in scalegp.extend."
        )

    def _labelled(self, scaling: Scaling) -> frozenset[int]:
        """The columns that it reads as labels, which the other parts of a kernel then pass over."""
        return frozenset()

    def _input_map(self, context: Context) -> InputMap | None:
        """Any through which all the parts of a kernel must read."""
        return None


def _refuse_unused_formula(kind: type) -> None:
    """Our own kernels run on formulas that a subclass cannot reach, some of them compiled."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("scalegp.")]
    for name in ("__call__", "correlation", "covariance"):
        is_overridden = getattr(kind, name, None) is not getattr(ours[0], name, None)
        is_used = name != "__call__" and hasattr(ours[0], name)
        if is_overridden and not is_used:
            raise TypeError(
                f"{kind.__name__} defines {name}, which a fit of a {ours[0].__name__} never calls. "
                "Derive it from scalegp.extend.Kernel and define covariance, or from "
                "scalegp.extend.StationaryKernel and define correlation."
            )


def check_kernel(kernel: Any) -> Any:
    """Return `kernel` if it is one of ours or GPyTorch's."""
    if isinstance(kernel, type):
        raise TypeError(f"The kernel is a class. Call it, as in {kernel.__name__}().")
    if isinstance(kernel, str):
        raise TypeError(
            f"{kernel!r} is not a kernel. Pass one from scalegp.kernels, such as Matern(), or "
            'give a model kernel="auto".'
        )
    if isinstance(kernel, Kernel):
        _refuse_unused_formula(type(kernel))
    elif not is_gpytorch_kernel(kernel):
        raise TypeError(
            "A kernel must come from scalegp.kernels, such as Matern(), or from GPyTorch, not "
            f"{kernel!r}. To scale a kernel set its variance=; noise is the model's noise=."
        )
    return kernel


def bind(kernel: Any, context: Context) -> Covariance:
    """The covariance of one of our kernels, or of a GPyTorch kernel."""
    if isinstance(check_kernel(kernel), Kernel):
        labelled = context.labelled | kernel._labelled(context.scaling)
        input_map = context.input_map or kernel._input_map(context)
        return kernel._bind(replace(context, labelled=labelled, input_map=input_map))
    return _Bridged(kernel, context, standardize=True, is_wrapped=False)


def bind_alone(
    kernel: Any, X: torch.Tensor, names: tuple[str, ...] | None
) -> tuple[Covariance, Scaling]:
    """Outside a fit: missing hyperparameters are 1, and inputs like X (n, d) are only centred."""
    scaling = Scaling(X.mean(0), X.new_ones(X.shape[1]), names=names)
    return bind(kernel, Context(scaling)), scaling


class _Pair(Kernel):
    def __init__(self, k1: Any, k2: Any) -> None:
        self.k1 = k1
        self.k2 = k2

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return written(self, repr)

    @property
    def _own_parts(self) -> list[Kernel]:
        return [part for part in (self.k1, self.k2) if isinstance(part, Kernel)]

    def _labelled(self, scaling: Scaling) -> frozenset[int]:
        return frozenset().union(*(part._labelled(scaling) for part in self._own_parts))

    def _input_map(self, context: Context) -> InputMap | None:
        return next(filter(None, (part._input_map(context) for part in self._own_parts)), None)


class Sum(_Pair):
    """`k1 + k2`: independent effects that add up."""

    def _bind(self, context: Context) -> Covariance:
        # Unequal shares, or two kernels of one kind would start equal and stay equal.
        first = bind(self.k1, replace(context, target=0.6 * context.target))
        second = bind(self.k2, replace(context, target=0.4 * context.target))
        return Combined(first, second, multiply=False, rebuild=Sum)


class Product(_Pair):
    """`k1 * k2`: the two variances multiply, so only their product has the units of y squared."""

    def _bind(self, context: Context) -> Covariance:
        def remainder(other: Covariance) -> float:
            """The variance that, times that of `other`, makes up the target."""
            if context.sample is None:
                return 1.0
            X, _ = context.sample
            other_variance = float(other.diagonal(X).detach().mean()) or 1.0
            return context.target / other_variance

        context = replace(context, start=Start())
        # Whichever factor has no variance given makes up what the other leaves.
        unitless = replace(context, unit=1.0, target=1.0)
        second_alone = bind(self.k2, unitless)
        first = bind(self.k1, replace(context, target=remainder(second_alone)))
        second = bind(self.k2, replace(unitless, target=remainder(first)))
        return Combined(first, second, multiply=True, rebuild=Product)


def written(kernel: Any, text_of: Callable[[Any], str]) -> str:
    """With `+`, `*` and brackets, given the text of each single kernel."""
    if not isinstance(kernel, _Pair):
        return text_of(kernel)
    texts = [(written(part, text_of), isinstance(part, Sum)) for part in (kernel.k1, kernel.k2)]
    if isinstance(kernel, Sum):
        return " + ".join(text for text, _ in texts)
    return " * ".join(f"({text})" if is_sum else text for text, is_sum in texts)


def parts(kernel: Any) -> Iterator[Any]:
    """Each kernel and torch module in a kernel, itself included, or in a list of kernels."""
    if isinstance(kernel, Kernel | torch.nn.Module):
        yield kernel
    inner = list(vars(kernel).values()) if isinstance(kernel, Kernel) else kernel
    for one in inner if isinstance(inner, list | tuple) else ():
        yield from parts(one)


def is_gpytorch_kernel(candidate: object) -> bool:
    """Checked without importing GPyTorch: whoever holds such a kernel has imported it."""
    gpytorch = sys.modules.get("gpytorch")
    return gpytorch is not None and isinstance(candidate, gpytorch.kernels.Kernel)


def _innermost(kernel: Any) -> Iterator[Any]:
    """The kernels within that hold no other."""
    for part in filter(is_gpytorch_kernel, kernel.modules()):
        _, *inner = part.modules()
        if not any(map(is_gpytorch_kernel, inner)):
            yield part


def _active(part: Any, A: Tensor) -> Tensor:
    return A if part.active_dims is None else A[..., part.active_dims]


class OfModule(Covariance):
    """It runs a float64 copy of the user's torch module."""

    def __init__(self, module: torch.nn.Module, context: Context) -> None:
        self._scaling = context.scaling
        self._module: Any = copy.deepcopy(module).to(context.scaling.device, torch.float64)
        self._trainable = [tensor.requires_grad for tensor in self._module.parameters()]
        if not context.learn:
            self._module.requires_grad_(False)

    def _learned_module(self) -> Any:
        """A copy on the CPU, of which as much is trainable as was of the user's."""
        module = copy.deepcopy(self._module).cpu()
        for tensor, trainable in zip(module.parameters(), self._trainable, strict=True):
            tensor.requires_grad_(trainable)
        return module


class _Bridged(OfModule):
    """A GPyTorch kernel, with its own constraints and priors. It `is_wrapped` in a `GPyTorch`."""

    def __init__(self, kernel: Any, context: Context, standardize: bool, is_wrapped: bool) -> None:
        if kernel.batch_shape:
            raise ValueError(
                f"The GPyTorch kernel has batch_shape {tuple(kernel.batch_shape)}, but a model "
                "has one target. Build the kernel without a batch shape."
            )
        super().__init__(kernel, context)
        self.standardize, self._is_wrapped = standardize, is_wrapped
        if standardize and context.sample is not None:
            self._check_standardising(context.sample[0][:_TRIAL_ROWS].to(context.scaling.device))

    def _check_standardising(self, X: Tensor) -> None:
        """Standardised indices and bits fail obscurely, or give wrong values in silence."""
        for part in _innermost(self._module):
            name = type(part).__name__
            if any(kind.__name__ in _READ_WHOLE_NUMBERS for kind in type(part).__mro__):
                raise ValueError(f"{name} reads whole numbers, but X is standardised. {_USE_RAW}")
            is_gpytorchs_own = type(part).__module__.startswith("gpytorch.")
            if is_gpytorchs_own or part.has_lengthscale or self._scaling.geographic:
                continue
            raw = _active(part, self._scaling.own(self._scaling.exactly_decoded(X)))
            if ((raw == 0) | (raw == 1)).all():
                message = f"{name} reads columns of 0 and 1, but sees them standardised."
                warnings.warn(f"{message} {_USE_RAW}", stacklevel=2)
        try:
            with torch.no_grad():
                self.matrix(X, X)
        except (IndexError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"The GPyTorch kernel failed on standardised columns: {error}. {_USE_RAW}"
            ) from error

    def _seen(self, A: Tensor) -> Tensor:
        """The columns that the kernel is handed."""
        return self._scaling.own(A if self.standardize else self._scaling.exactly_decoded(A))

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        with _lock:
            return self._module(self._seen(A), self._seen(B)).to_dense().to(dtype, copy=True)

    def diagonal(self, A: Tensor) -> Tensor:
        with _lock:
            return self._module(self._seen(A.to(self._scaling.device)), diag=True).to_dense().to(A)

    def parameters(self) -> list[Parameter]:
        return [Parameter(tensor) for tensor in self._module.parameters()]

    def describe(self) -> Any:
        kernel = self._learned_module()
        return GPyTorch(kernel, self.standardize) if self._is_wrapped else kernel

    def coordinates(self, A: Tensor) -> Tensor:
        seen = self._seen(A)
        axes = []
        for part in filter(is_gpytorch_kernel, self._module.modules()):
            active = _active(part, seen)
            if part.has_lengthscale and part.lengthscale.shape[-1] in (1, active.shape[-1]):
                axes.append(active / part.lengthscale[0])
        if not axes:
            return self._scaling.own(A)
        if not self.standardize:
            # Rows that differ only in an index or a bit are not the same point.
            unscaled = [part for part in _innermost(self._module) if not part.has_lengthscale]
            axes += [_active(part, self._scaling.own(A)) for part in unscaled]
        return torch.cat(axes, -1)

    @property
    def n_parts(self) -> int:
        return len(list(_innermost(self._module)))

    def log_priors(self) -> list[Tensor]:
        return [
            prior.log_prob(closure(module)).sum()
            for _, module, prior, closure, _ in self._module.named_priors()
        ]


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
        return _Bridged(self.kernel, context, bool(self.standardize), is_wrapped=True)
