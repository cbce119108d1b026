"""Checks of plain arguments, with errors that name the cause and the remedy."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_flag(name: str, value: Any, *others: str) -> None:
    if not (value in others if isinstance(value, str) else isinstance(value, int | np.bool_)):
        raise ValueError(f"{name} must be one of {[True, False, *others]}, not {value!r}.")


def check_count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if not (is_number(value) and value > 0):
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def check_level(level: Any) -> float:
    if not (is_number(level) and 0 < level < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def draw_seed(random_state: Any) -> int:
    """A seed for our own generators. `None` takes fresh entropy, not the global state."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31 - 1))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32:
        return int(random_state)
    raise ValueError(
        "random_state must be None, a NumPy generator or a whole number from 0 to 2**32 - 1, "
        f"not {random_state!r}."
    )
