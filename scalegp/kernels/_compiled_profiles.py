"""The profiles of `_profiles.py` on SIMD vectors. Importing this module imports numba.

Their argument s is a sum over the axes: the squared Euclidean distance, the L1 distance for the
Laplacian and ANOVA families, and the dot product for the linear one.
"""

from typing import Any

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import broadcast, exp_neg, inlined, maximum, sqrt
from scalegp.kernels._profiles import Family

# At a kink the slope is infinite. It is kept finite, as it is then multiplied by a gap of zero.
_LEAST_DISTANCE = 1e-100


@inlined
def axis_share(family: int, x: Any, z: Any) -> Any:
    """What one axis adds to s, for points whose coordinates on it are x and z."""
    if family == Family.LINEAR:
        return x * z
    gap = x - z
    if family == Family.LAPLACIAN or family == Family.ANOVA:
        return simd.absolute(gap)
    return gap * gap


@inlined
def correlation(family: int, alpha: float, s: Any) -> tuple[Any, Any, Any]:
    """The correlation c, its slope, and `dc / d log alpha`.

    The slope is `c'(r) / r` for a Euclidean distance r, and `c'(s)` otherwise.
    """
    zero = broadcast(0.0)
    if family == Family.GAUSSIAN:
        value = exp_neg(0.5 * s)
        return value, zero - value, zero
    if family <= Family.MATERN_5_2:
        # The family's number is 2 nu.
        a = sqrt(s * family)
        exponential = exp_neg(a)
        if family == Family.MATERN_1_2:
            return exponential, zero - exponential / maximum(a, _LEAST_DISTANCE), zero
        first_order = exponential + a * exponential
        if family == Family.MATERN_3_2:
            return first_order, -3.0 * exponential, zero
        return first_order + s * (5 / 3) * exponential, first_order * (-5 / 3), zero
    if family == Family.RATIONAL:
        base = 1.0 + s * (0.5 / alpha)
        exponent = alpha * simd.log_from_one(base)
        value = exp_neg(exponent)
        return value, zero - value / base, value * (0.5 * s / base - exponent)
    if family == Family.CAUCHY:
        value = 1.0 / (1.0 + s)
        return value, -2.0 * value * value, zero
    if family == Family.SPHERICAL:
        r = simd.minimum(sqrt(s), 1.0)
        value = (1.0 - r) * (1.0 - r) * (1.0 + 0.5 * r)
        return value, 1.5 * (r - 1.0 / maximum(r, _LEAST_DISTANCE)), zero
    if family == Family.LAPLACIAN:
        value = exp_neg(s)
        return value, zero - value, zero
    if family == Family.LABEL:
        # Labels are whole numbers, so s is 0 or at least 1.
        exponent = alpha * simd.minimum(s, 1.0)
        value = exp_neg(exponent)
        return value, zero, zero - exponent * value
    if family == Family.ANOVA:
        varying = alpha * exp_neg(s)
        return varying + (1.0 - alpha), zero - varying, varying - alpha
    return s, broadcast(1.0), zero
