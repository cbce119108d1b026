"""Classes that list their numbers, and so need no `__init__` of their own."""

import math
from typing import Any, ClassVar

from sklearn.base import BaseEstimator

from scalegp._runtime.arguments import is_number

# By name: where learning starts, and the least and the greatest value.
Numbers = dict[str, tuple[float, float, float]]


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
