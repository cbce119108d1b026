"""The ranges to which a user confines a kernel's numbers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scalegp._numerics.parameters import BoundReached, Positive, Role
from scalegp._runtime.devices import on_host

Bounds = Mapping[str, tuple[ArrayLike | None, ArrayLike | None]] | None


class Range(NamedTuple):
    """In the user's units: one number or one per column. An end of 0 or infinity is open."""

    low: np.ndarray
    high: np.ndarray

    def clip(self, values: ArrayLike) -> np.ndarray:
        return np.clip(np.asarray(values, dtype=float), self.low, self.high)


def _checked_range(pair: Any, what: str) -> Range:
    problem = ValueError(
        f"{what} must be (low, high) with 0 <= low < high, not {pair!r}. None leaves an end open. "
        "To hold a number, name it in fixed=."
    )
    try:
        given_low, given_high = pair
        low = np.asarray(0.0 if given_low is None else on_host(given_low))
        high = np.asarray(math.inf if given_high is None else on_host(given_high))
        are_numbers = low.dtype.kind in "iuf" and high.dtype.kind in "iuf"
        is_valid = are_numbers and ((low >= 0) & (low < high)).all()  # False for NaN too
    except (TypeError, ValueError) as error:
        raise problem from error
    if not is_valid:
        raise problem
    return Range(low.astype(float), high.astype(float))


def checked_bounds(bounds: Any, kernel_name: str, learnable: tuple[str, ...]) -> dict[str, Range]:
    """A kernel's argument `bounds`, which may name any of the `learnable` numbers."""
    if bounds is None:
        return {}
    if not isinstance(bounds, Mapping):
        raise TypeError(
            f"{kernel_name}'s bounds must be a dict, such as "
            f'{{"{learnable[0]}": (0.1, 10)}}, not {bounds!r}.'
        )
    if unknown := [name for name in bounds if name not in learnable]:
        raise ValueError(f"{kernel_name} has {unknown} in bounds=. Choose from {learnable}.")
    return {
        name: _checked_range(pair, f"The bounds of {kernel_name}'s {name}")
        for name, pair in bounds.items()
    }


class Bounded(Positive):
    """A positive number that stays within a range. An open end keeps its usual bound."""

    def __init__(
        self,
        given: ArrayLike | None,
        typical: Callable[[], ArrayLike],
        allowed: Range,
        *,
        role: Role,
        free: bool,
        unit: float,
        name: str,
    ) -> None:
        if given is not None:
            _require_within(np.asarray(given), allowed, name)
        self._allowed = allowed
        internal = Range(allowed.low / unit, allowed.high / unit)
        super().__init__(
            given, lambda: internal.clip(typical()), role=role, free=free, unit=unit, name=name
        )
        with np.errstate(divide="ignore"):
            self.lower = np.where(allowed.low > 0, np.log(internal.low), self.lower)
        self.upper = np.where(allowed.high < math.inf, np.log(internal.high), self.upper)

    def bounds_reached(self) -> list[BoundReached]:
        """Only the open ends, as ending on one of the user's own bounds is what was asked for."""
        is_open = {
            "lower": (self._allowed.low == 0).any(),
            "upper": (self._allowed.high == math.inf).any(),
        }
        return [bound for bound in super().bounds_reached() if is_open[bound.end]]

    def in_user_units(self) -> float | np.ndarray:
        # Going through the logarithm can leave a value on a bound just outside it.
        values = self._allowed.clip(super().in_user_units())
        return values if values.ndim > 0 else float(values)


def _require_within(given: np.ndarray, allowed: Range, name: str) -> None:
    if given.ndim == 0 and max(allowed.low.ndim, allowed.high.ndim) > 0:
        raise ValueError(
            f"{name} is one number that its columns share, but its bounds are given per column. "
            "Give one pair of bounds, or one starting value for each column."
        )
    if (allowed.clip(given) != given).any():
        raise ValueError(
            f"{name} is {given.tolist()}, which is outside its bounds ({allowed.low.tolist()}, "
            f"{allowed.high.tolist()}). Give a value within them, or None to start from the data."
        )
