"""The kernel from which a warm start begins."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from scalegp.kernels._kernel import Kernel
from scalegp.kernels._metric import StartingRotation


def _same(first: Any, second: Any) -> bool:
    """Whether two kernels, or two of their settings, are equal."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Kernel):
        return _same(vars(first), vars(second))
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "state_dict"):
        return repr(first) == repr(second)
    return np.array_equal(first, second)


def _keep_learning(fitted: Any, given: Any) -> None:
    """Mark each rotation that was learned. A `given` of None is the default kernel."""
    if not isinstance(fitted, Kernel):
        return
    for name, value in vars(fitted).items():
        _keep_learning(value, getattr(given, name, None))
    rotation = getattr(fitted, "rotation", None)
    was_learned = isinstance(getattr(given, "rotation", "learn"), str)
    if rotation is not None and was_learned:
        fitted.set_params(rotation=np.asarray(rotation).view(StartingRotation))


def restarted(given: Any, given_before: Any, fitted: Any) -> Any:
    """A copy of `fitted` that learns what `given` did, or None if that argument has changed."""
    if not _same(given, given_before):
        return None
    start = copy.deepcopy(fitted)
    _keep_learning(start, given)
    return start
