"""The sets of values that an outside likelihood can give, each as a function y(t) of any real t."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from scalegp.likelihoods._counts import is_count

_Map = Callable[[np.ndarray], np.ndarray]


class Support(NamedTuple):
    """`usual` is any value in it, and `farthest` the greatest t that floats can follow."""

    holds: _Map
    to_y: _Map
    to_t: _Map
    log_slope: _Map
    ends: tuple[float, float]
    usual: float
    farthest: float
    are_whole: bool = False


SUPPORTS = {
    "real": Support(np.isfinite, np.array, np.array, np.zeros_like, (-np.inf, np.inf), 0.0, 1e18),
    "positive": Support(
        lambda y: y > 0,
        lambda t: np.exp(t.clip(-300, 300)),
        lambda y: np.log(y.clip(1e-300)),
        lambda t: t.clip(max=300),
        (0.0, np.inf),
        usual=1.0,
        farthest=150.0,
    ),
    "unit": Support(
        lambda y: (y > 0) & (y < 1),
        special.expit,
        lambda y: special.logit(y.clip(1e-300, 1 - 1e-16)),
        lambda t: special.log_expit(t) + special.log_expit(-t),
        (0.0, 1.0),
        usual=0.5,
        farthest=36.0,
    ),
    "counts": Support(is_count, np.rint, np.floor, np.zeros_like, (0.0, np.inf), 0.0, 1e12, True),
}
