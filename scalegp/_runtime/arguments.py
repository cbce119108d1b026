"""Plain arguments: their checks, classes that only list them, and optional dependencies."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator

# By name: where learning starts, and the least and the greatest value.
Numbers = dict[str, tuple[float, float, float]]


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


class Declared(BaseEstimator):
    """Its `numbers` are parameters in scikit-learn's sense, beside the `_common` ones."""

    numbers: ClassVar[Numbers]
    _common: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, entry in cls.numbers.items():
            is_triple = isinstance(entry, tuple) and len(entry) == 3 and all(map(is_number, entry))
            if not (is_triple and 0 < entry[1] <= entry[0] <= entry[2] < math.inf):
                raise ValueError(
                    f"{cls.__name__}'s number {name!r} must be (start, low, high) with "
                    f"0 < low <= start <= high, not {entry!r}."
                )
            if name in (*cls._common, "noise") or hasattr(cls, name):
                raise ValueError(f"{cls.__name__}'s number {name!r} needs another name.")

    def _take(self, given: dict[str, Any]) -> None:
        if unknown := sorted(given.keys() - self.numbers.keys()):
            raise TypeError(
                f"{type(self).__name__} has no argument {unknown[0]!r}. Its own numbers are "
                f"{list(self.numbers)}."
            )
        for name in self.numbers:
            setattr(self, name, given.get(name))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        listed = {name: getattr(self, name) for name in (*self._common, *self.numbers)}
        return super().get_params(deep) | listed

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        given = [
            f"{name}={value!r}"
            for name, value in self.get_params(deep=False).items()
            if value is not None and not (isinstance(value, tuple) and not value)
        ]
        return f"{type(self).__name__}({', '.join(given)})"


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import in the block into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. Install it with: pip install "scalegp[{extra}]"',
            name=error.name,
        ) from error
