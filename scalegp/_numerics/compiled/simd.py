"""A numba number type that holds a few floats, for solving as many small problems at once.

Loops written with it read as scalar code, and every statement is a vector instruction. Its
Cholesky factors have one small matrix in each lane:

    L L' = B,      L_ij = (B_ij - sum_{t < j} L_it L_jt) / L_jj

The sums are taken for a tile of four rows and two columns at a time, which stays in registers.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

# The lanes of one register, or a tile's sums would spill. Numba's cache goes by these features too.
_ASKED_FEATURES = vars(config)["CPU_FEATURES"]
_FEATURES = get_host_cpu_features() if _ASKED_FEATURES is None else _ASKED_FEATURES
SIMD_WIDTH = 8 if "+avx512f" in _FEATURES else 4
_VECTOR = ir.VectorType(ir.DoubleType(), SIMD_WIDTH)
_BITS = ir.VectorType(ir.IntType(64), SIMD_WIDTH)
_TAYLOR = tuple(1 / math.factorial(power) for power in range(13))  # of exp
# Those of `atanh(z) / z` in the powers of z^2.
_ATANH = tuple(1 / (2 * power + 1) for power in range(10, -1, -1))

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}

# Only compiled code may call these two kinds of function. They have no wrapper for Python, which
# would take longer to compile than they do, and count no references, as they allocate nothing.
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "_nrt": False}
subroutine: Any = njit(**_INNER_OPTIONS)
inlined: Any = njit(**_INNER_OPTIONS, forceinline=True)
_TILE_HEIGHT = 4
_TILE_WIDTH = 2
# A squared pivot is raised to this share of its diagonal entry, so that a failure stays finite.
_PIVOT_FLOOR = 1e-30


class _Cache(FunctionCache):
    """Numba's own raises for good once a full disk or a power cut has damaged one of its files."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged pickle raises errors of any kind
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().save_overload(sig, data)


def compiled(function: Callable[..., Any]) -> Any:
    """Compiled on first use, and kept on disk if there is a writable folder for that."""
    dispatcher: Any = njit(**_OPTIONS, nogil=True)(function)
    with suppress(RuntimeError):  # no such folder
        dispatcher._cache = _Cache(function)
    return dispatcher


class _SimdType(types.Type):
    pass


_simd = _SimdType("simd")
register_model(_SimdType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def zeros(*shape: int) -> np.ndarray:
    """An array (*shape, SIMD_WIDTH), aligned as `at` requires."""
    size = math.prod(shape) * SIMD_WIDTH
    memory = np.zeros(size + SIMD_WIDTH)
    start = -memory.ctypes.data // 8 % SIMD_WIDTH
    return memory[start : start + size].reshape(*shape, SIMD_WIDTH)


def _at(_: Any, array: Any, index: Any) -> Any:
    """`array[index]` of an array from `zeros`, as a flat run of vectors without bounds checks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(view.strides, 0))
        return cgutils.pointer_add(builder, view.data, offset, _VECTOR.as_pointer())

    return types.CPointer(_simd)(array, types.intp), generate


def _store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Put a vector into a contiguous array of either precision, from the flat position `index`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(array.dtype), SIMD_WIDTH)
        data = context.make_array(array)(context, builder, arguments[0]).data
        place = builder.bitcast(builder.gep(data, [arguments[1]]), kind.as_pointer())
        builder.store(builder.fptrunc(arguments[2], kind), place, align=4)

    return types.void(array, types.intp, _simd), generate


at: Any = intrinsic(_at)
store: Any = intrinsic(_store)


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """A vector as it is, and a number repeated to fill one."""
    if kind == _simd:
        return value
    number = context.cast(builder, value, kind, types.float64)
    first = builder.insert_element(_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))


def _instruction(emit: Callable[..., Any], count: int, result: Any = _simd) -> Any:
    """A function of one or two vectors or numbers, from the code that emits it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_widened(context, builder, *pair) for pair in pairs))

    if count == 1:
        return intrinsic(lambda _, a: (result(a), generate))
    return intrinsic(lambda _, a, b: (result(a, b), generate))


def _library(name: str, count: int = 1) -> Any:
    """LLVM's function of this name, of `count` vectors."""

    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * count)
        function = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.{name}.v{SIMD_WIDTH}f64"
        )
        return builder.call(function, values)

    return _instruction(emit, count)


def _define(method: str, *operators: Any) -> None:
    """Let Python's `operators` emit the LLVM instruction `method` if either side is a vector."""
    # "contract" lets a product and a sum fuse into one instruction.
    apply = _instruction(lambda b, x, y: getattr(b, method)(x, y, flags=("contract",)), 2)
    for symbol in operators:
        overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if _simd in (x, y) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)

broadcast = _instruction(lambda _, x: x, 1)
sqrt = _library("sqrt")
log = _library("log")
absolute = _library("fabs")
_nearest = _library("rint")
copysign = _library("copysign", 2)
# Where `x` is NaN, these two give `y`.
minimum = _instruction(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), 2)
maximum = _instruction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y), 2)
_MASK, _BYTE = ir.IntType(SIMD_WIDTH), ir.IntType(8)
_mask_below = _instruction(
    lambda b, x, y: b.zext(b.bitcast(b.fcmp_ordered("<", x, y), _MASK), _BYTE), 2, types.uint8
)
_into_exponent = _instruction(
    lambda b, x: b.bitcast(b.shl(b.bitcast(x, _BITS), _BITS([52] * SIMD_WIDTH)), _VECTOR), 1
)
# The inverse: a float of 2^52 plus the biased exponent of a positive x.
_BITS_OF_2_TO_52 = _BITS([(1023 + 52) << 52] * SIMD_WIDTH)
_out_of_exponent = _instruction(
    lambda b, x: b.bitcast(
        b.or_(b.lshr(b.bitcast(x, _BITS), _BITS([52] * SIMD_WIDTH)), _BITS_OF_2_TO_52), _VECTOR
    ),
    1,
)


@inlined
def any_below(x: Any, bound: float) -> bool:
    """Whether any of the numbers in x is below `bound`."""
    return _mask_below(x, bound) != 0


@inlined
def exp_neg(x: Any) -> Any:
    """`exp(-x)` for x >= 0, and no less than `exp(-60)`, below which come slow subnormals."""
    x = 0.0 - minimum(x, 60.0)
    # exp(x) = 2^power exp(rest), where the rest is small enough for Taylor's series.
    power = _nearest(x * (1 / math.log(2)))
    rest = x - power * math.log(2)
    # By Estrin's scheme, as each step of Horner's would wait for the one before.
    c, square = _TAYLOR, rest * rest
    fourth = square * square
    low = (c[0] + c[1] * rest) + (c[2] + c[3] * rest) * square
    middle = (c[4] + c[5] * rest) + (c[6] + c[7] * rest) * square
    high = (c[8] + c[9] * rest) + (c[10] + c[11] * rest) * square + c[12] * fourth
    value = low + (middle + high * fourth) * fourth
    # Adding 2^52 leaves the biased exponent in the lowest bits.
    return value * _into_exponent(power + (2.0**52 + 1023))


@inlined
def log_from_one(x: Any) -> Any:
    """`log(x)` for x >= 1, and no more than `log(1e300)`. LLVM's `log` takes one lane at a time."""
    x = minimum(x, 1e300)
    # x = 2^power rest, with the rest between sqrt(1/2) and sqrt(2).
    power = _out_of_exponent(x * math.sqrt(2)) - (2.0**52 + 1023)
    rest = x * _into_exponent((2.0**52 + 1023) - power)
    # log(rest) = 2 atanh(z)
    z = (rest - 1.0) / (rest + 1.0)
    square = z * z
    series = broadcast(0.0)
    for coefficient in _ATANH:
        series = series * square + coefficient
    return power * math.log(2) + 2.0 * z * series


class Factors(NamedTuple):
    """The memory for one factorisation in each lane. Each array has a last axis for the lanes.

    Attributes:
        lower: (size, size + 1). The caller fills its lower triangle with B, and L replaces that.
            The spare column keeps the rows out of each other's cache lines.
        inverse_pivots: (size,), `1 / L_ii`.
        last_row: (size,), the last row of `L^-1`.
        min_pivot: (1,), the least squared pivot as a share of its diagonal entry of B.
    """

    lower: np.ndarray
    inverse_pivots: np.ndarray
    last_row: np.ndarray
    min_pivot: np.ndarray

    @classmethod
    def of_at_least(cls, n_rows: int) -> "Factors":
        """The size is `n_rows`, rounded up to whole tiles."""
        size = math.ceil(n_rows / _TILE_HEIGHT) * _TILE_HEIGHT
        return cls(zeros(size, size + 1), zeros(size), zeros(size), zeros(1))


@inlined
def dots(x: Any, vectors: Any, first: int, count: int) -> tuple[Any, Any, Any, Any]:
    """Of the first `count` entries of x with four `vectors`, from `first` on. The last one repeats.

    A single sum would wait for each of its additions.
    """
    last = len(vectors) - 1
    p, q = at(vectors, first), at(vectors, min(first + 1, last))
    r, s = at(vectors, min(first + 2, last)), at(vectors, min(first + 3, last))
    a = b = c = d = broadcast(0.0)
    for i in range(count):
        a += x[i] * p[i]
        b += x[i] * q[i]
        c += x[i] * r[i]
        d += x[i] * s[i]
    return a, b, c, d


@inlined
def _eliminate(lower: Any, i: int, j: int) -> None:
    """Take the columns before j out of the tile whose corner is (i, j)."""
    # The tile's rows are a to d, and the rows p and q belong to its two columns.
    a, b, c, d = at(lower, i), at(lower, i + 1), at(lower, i + 2), at(lower, i + 3)
    p, q = at(lower, j), at(lower, j + 1)
    ap, bp, cp, dp = a[j], b[j], c[j], d[j]
    aq, bq, cq, dq = a[j + 1], b[j + 1], c[j + 1], d[j + 1]
    for t in range(j):
        ap -= a[t] * p[t]
        bp -= b[t] * p[t]
        cp -= c[t] * p[t]
        dp -= d[t] * p[t]
        aq -= a[t] * q[t]
        bq -= b[t] * q[t]
        cq -= c[t] * q[t]
        dq -= d[t] * q[t]
    a[j], b[j], c[j], d[j] = ap, bp, cp, dp
    a[j + 1], b[j + 1], c[j + 1], d[j + 1] = aq, bq, cq, dq


@subroutine
def factorise(factors: Factors) -> None:
    """Turn each B into L, and fill in the rest of `factors`."""
    lower = factors.lower
    size = len(lower)
    inverse_pivots = at(factors.inverse_pivots, 0)
    last_row = at(factors.last_row, 0)
    # Each diagonal entry waits in the place of the inverse pivot that will replace it.
    diagonal = inverse_pivots
    for i in range(size):
        diagonal[i] = at(lower, i)[i]
        last_row[i] = broadcast(0.0)
        # The tiles on the diagonal reach above it.
        for j in range(i + 1, i - i % _TILE_HEIGHT + _TILE_HEIGHT):
            at(lower, i)[j] = broadcast(0.0)

    min_pivot = broadcast(1.0)
    for top in range(0, size, _TILE_HEIGHT):
        bottom = top + _TILE_HEIGHT
        for left in range(0, bottom, _TILE_WIDTH):
            _eliminate(lower, top, left)
            for j in range(left, left + _TILE_WIDTH):
                if j > left:
                    for i in range(top, bottom):
                        at(lower, i)[j] -= at(lower, i)[left] * at(lower, j)[left]
                if j >= top:
                    square = maximum(at(lower, j)[j], _PIVOT_FLOOR * diagonal[j])
                    share = maximum(square / diagonal[j], 0.0)  # 0 for NaN too
                    min_pivot = minimum(min_pivot, share)
                    inverse_pivots[j] = 1.0 / sqrt(square)
                for i in range(top, bottom):
                    at(lower, i)[j] *= inverse_pivots[j]
    at(factors.min_pivot, 0)[0] = min_pivot

    # Back substitution for `L' u = e`, with e the last unit vector.
    last_row[size - 1] = broadcast(1.0)
    for i in range(size - 1, -1, -1):
        entry = last_row[i] * inverse_pivots[i]
        last_row[i] = entry
        row = at(lower, i)
        for j in range(i):
            last_row[j] -= row[j] * entry


@subroutine
def solve_lower(factors: Factors, vectors: Any) -> None:
    """Multiply each of `vectors` (count, size) by `L^-1`, in place."""
    lower = factors.lower
    inverse_pivots = at(factors.inverse_pivots, 0)
    for i in range(len(lower)):
        for first in range(0, len(vectors), 4):
            sums = dots(at(lower, i), vectors, first, i)
            for index in range(first, min(first + 4, len(vectors))):
                vector = at(vectors, index)
                vector[i] = (vector[i] - sums[index - first]) * inverse_pivots[i]
