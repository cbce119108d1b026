"""Running the code that predicts, NumPy's part included, as torch operations that ONNX has.

A `Traced` array stands in for NumPy's, and hands each function to torch. It cannot be read as a
plain array, so code that leaves NumPy fails, and does not pass for a constant. `recorded` then
rewrites the operations that ONNX lacks, or that its runtimes lack in float64.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import linalg, special
from scipy.spatial import KDTree
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Polynomials of this degree give twelve digits of the functions below.
_DEGREE = 20


def _plain(value: Any) -> Any:
    """With tensors in place of arrays and floats."""
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic | float):
        return torch.from_numpy(np.array(value))
    return value.tensor if isinstance(value, Traced) else value


def _call(name: str, *arguments: Any, **options: Any) -> Any:
    function = _FROM_NUMPY.get(name) or getattr(torch, name, None) or getattr(torch.special, name)
    found = function(*_plain(arguments), **{key: _plain(one) for key, one in options.items()})
    return Traced(found) if isinstance(found, Tensor) else found


class Traced(NDArrayOperatorsMixin):
    """A tensor that NumPy's and SciPy's functions take for an array."""

    def __init__(self, values: Any) -> None:
        self.tensor = _plain(values)
        self.shape, self.ndim = tuple(self.tensor.shape), self.tensor.ndim

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a step of it is not made of array operations")

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, *inputs: Any, out: Any = None) -> Any:
        """`a += b` makes a new array."""
        arrays = (x if isinstance(x, Traced) else np.asarray(x) for x in inputs)
        return _call(ufunc.__name__, *arrays)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return _call(function.__name__, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Traced(self.tensor.T) if name == "T" else partial(_call, name, self)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __iter__(self) -> Iterator["Traced"]:
        return map(Traced, self.tensor)

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(self.tensor[_plain(index)])

    def __setitem__(self, mask: "Traced", value: float) -> None:
        self.tensor = torch.where(mask.tensor, value, self.tensor)


class Tree(KDTree):
    """Traced points are compared with every row."""

    def query(self, x: Any, k: Any = 1) -> tuple[Any, Any]:
        """`k` is 1, or a range from 1."""
        if not isinstance(x, Traced):
            return super().query(x, k)
        nearest = _distances(x.tensor, _plain(self.data)).topk(np.size(k), largest=False)
        distances, rows = (Traced(one if np.ndim(k) else one[..., 0]) for one in nearest)
        return distances, rows


def _smooth(function: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    """A function at x in [0, 1], by Chebyshev interpolation."""
    chebyshev: Any = np.polynomial.chebyshev
    powers = chebyshev.cheb2poly(
        chebyshev.chebinterpolate(lambda t: function(t / 2 + 0.5), _DEGREE)
    )
    return (2 * x[..., None] - 1) ** _plain(np.arange(len(powers), dtype=float)) @ _plain(powers)


def _erfc(x: Tensor) -> Tensor:
    t = 2 / (2 + x.abs())
    tail = t * (_smooth(lambda t: np.log(special.erfcx(2 / t - 2) / t), t) - x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def _t_quantile(df: Tensor, level: Tensor) -> Tensor:
    """For df > 2, and one constant level."""
    chance = float(level)
    logs = _smooth(lambda t: np.log(abs(special.stdtrit(2 / t, chance)) + 1e-300), 2 / df)
    return float(np.sign(chance - 0.5)) * logs.exp()


def _asin(x: Tensor) -> Tensor:
    """For x in [0, 1]. The sine of half the angle stays clear of the singular end."""
    half = x / (2 + 2 * (1 - x * x).sqrt()).sqrt()
    return 2 * half * _smooth(lambda t: np.arcsin(np.sqrt(t / 2)) / np.sqrt(t / 2), 2 * half * half)


def _distances(left: Tensor, right: Tensor, p: float = 2, **_: Any) -> Tensor:
    offsets = left[..., None, :] - right[..., None, :, :]
    return offsets.abs().sum(-1) if p == 1 else (offsets * offsets).sum(-1).sqrt()


def _solve_constant(factor: Tensor, right: Tensor, *, upper: bool) -> Tensor:
    inverse = linalg.solve_triangular(factor.numpy(), np.eye(len(factor)), lower=not upper)
    return (right.T @ _plain(np.ascontiguousarray(inverse.T))).T


def _where(mask: Tensor, *values: Any) -> Any:
    """Without values, it must allow for every entry being marked."""
    if not values:
        return _plain(tuple(np.indices(mask.shape).reshape(mask.ndim, -1)))
    return torch.where(mask, *values)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A NaN stays, as it does not in ONNX's own."""
    x = x if min is None else torch.where(x < _plain(min), _plain(min), x)
    return x if max is None else torch.where(x > _plain(max), _plain(max), x)


_FROM_NUMPY: dict[str, Callable[..., Any]] = {
    "astype": lambda x, kind, **_: x.long() if kind is int else x.double(),
    "equal": torch.eq,
    "expit": torch.sigmoid,
    "invert": torch.logical_not,
    "ndim": Tensor.dim,
    "ndtr": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "power": torch.pow,
    "reshape": Tensor.reshape,
    "stdtrit": _t_quantile,
    "take": lambda x, rows, axis: x[(slice(None),) * axis + (rows,)],
    "take_along_axis": lambda x, places, axis: x.gather(axis, places),
    "var": lambda x, axis: (x - x.mean(axis, keepdim=True)).square().mean(axis),
}
_FOR_ONNX: dict[str, Callable[..., Any]] = {
    "addcmul": lambda base, a, b, value=1: base + value * a * b,
    "arcsinh": lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(),
    "as_tensor": lambda x: _plain(x),
    "asin": _asin,
    "cdist": _distances,
    "clamp": _clip,
    "clamp_max": lambda x, most: _clip(x, None, most),
    "clamp_min": _clip,
    "clip": _clip,
    "cos": lambda x: (x + math.pi / 2).sin(),
    "erfc": _erfc,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "linalg_solve_triangular": _solve_constant,
    # onnxruntime's optimiser miscomputes a transposed matrix times a vector.
    "matmul": lambda a, b: (a @ b[:, None])[..., 0] if b.ndim == 1 else a @ b,
    "nan_to_num": lambda x, nan=0.0, *_: torch.where(x.isnan(), nan, x),
    "numpy": lambda x, force=False: Traced(x),
    "searchsorted": lambda knots, x: (knots[..., None, :] < x[..., None]).sum(-1),
    "where": _where,
}


class _Exportable(TorchFunctionMode):
    """Inside the block, in this thread, torch's functions take the forms above."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.__name__, dict(kwargs or {})
        if func is Tensor.where:
            return func(*args, **options)  # its arguments come in another order
        out = options.pop("out", None)
        if name.endswith("_") and name[:-1] in _FOR_ONNX:
            name, out = name[:-1], args[0]
        found = _FOR_ONNX.get(name, func)(*args, **options)
        return found if out is None else out.copy_(found)


def recorded(function: Callable[[Tensor], Any], example: Tensor) -> torch.nn.Module:
    """The operations by which `function` answers any input of the example's shape."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def rewritten(X: Tensor) -> Any:
        with _Exportable():
            return _plain(function(X))

    with torch.no_grad():
        module = make_fx(rewritten, _error_on_data_dependent_ops=False)(example)
    graph = module.graph
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        # The exporter would round a Python float to float32.
        is_arithmetic = str(node.target).endswith((".Tensor", "rsub.Scalar"))
        if is_arithmetic and type(node.args[-1]) is float:
            node.target = node.target.overloadpacket.Tensor
            module.register_buffer(f"number_{node.name}", _plain(node.args[-1]))
            with graph.inserting_before(node):
                node.update_arg(len(node.args) - 1, graph.get_attr(f"number_{node.name}"))
    module.recompile()
    return module.eval()
