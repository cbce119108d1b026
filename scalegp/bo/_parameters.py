"""What a search is over: ranges, categories and constraints."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from scalegp._runtime.arguments import is_number
from scalegp._table.columns import as_frame

_SAMPLED_LEVELS = 200


@dataclass(frozen=True)
class Real:
    """Real numbers from `low` to `high`, inclusive.

    `log` searches their logarithm. With a `step`, only `low`, `low + step` and so on are proposed.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __post_init__(self) -> None:
        if not (is_number(self.low) and is_number(self.high)):
            raise ValueError(f"{self} must have finite numbers as its bounds.")
        if self.low > self.high:
            raise ValueError(f"{self} has reversed bounds. Give the low one first.")
        if self.log and self.low <= 0:
            raise ValueError(f"{self} is log-scaled, so its low bound must be above 0.")
        if self.step is not None and not (is_number(self.step) and self.step > 0):
            raise ValueError(f"{self} must have a step above 0.")

    @property
    def _spacing(self) -> float:
        """0 if it has no steps."""
        return self.step or 0

    @property
    def _count(self) -> float:
        """How many values it has."""
        if not self._spacing:
            return math.inf if self.low < self.high else 1
        return math.floor((self.high - self.low) / self._spacing + 1e-9) + 1


@dataclass(frozen=True)
class Integer(Real):
    """Whole numbers from `low` to `high`, inclusive. `log` and `step` are as for `Real`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1 or self._spacing % 1:
            raise ValueError(f"{self} must have whole numbers as its bounds and its step.")

    @property
    def _spacing(self) -> float:
        return self.step or 1


def _descriptor_table(descriptors: Any, levels: tuple[Hashable, ...]) -> np.ndarray:
    """(levels, k), from rows that are labelled by the levels, or else are in their order."""
    if isinstance(descriptors, Mapping) and set(levels) <= set(descriptors):
        descriptors = pd.DataFrame([descriptors[level] for level in levels], pd.Index(levels))
    is_labelled = isinstance(descriptors, Mapping | pd.Series)
    table = pd.DataFrame(descriptors) if is_labelled else as_frame(descriptors)
    if table.shape[1] and not pd.api.types.is_numeric_dtype(table.iloc[:, 0]):
        table = table.set_index(table.columns[0])
    if not isinstance(table.index, pd.RangeIndex):
        if missing := [level for level in levels if level not in table.index]:
            raise ValueError(f"descriptors has no row for the level {missing[0]!r}.")
        table = table.loc[list(levels)]
    values = table.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    if len(values) != len(levels) or not values.size or not np.isfinite(values).all():
        raise ValueError(
            f"descriptors must have one row of finite numbers for each of the {len(levels)} levels."
        )
    return values


@dataclass(frozen=True, eq=False)
class Categorical:
    """One of some `levels`, which have no order.

    Args:
        descriptors: A table with a row of numbers for each level, by which a level that has not
            been tried is judged from those like it. Its rows are labelled by the levels, or are in
            their order. A table of 0s and 1s is taken as fingerprints, with Tanimoto's distance.
    """

    levels: Sequence[Any]
    descriptors: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.levels, str | set | frozenset):
            raise ValueError(f"levels must be a list, as in ['a', 'b'], not {self.levels!r}.")
        levels = tuple(one.item() if isinstance(one, np.generic) else one for one in self.levels)
        if not levels or len(set(levels)) < len(levels):
            raise ValueError("levels must list at least one level, and each just once.")
        object.__setattr__(self, "levels", levels)
        if self.descriptors is not None:
            object.__setattr__(self, "descriptors", _descriptor_table(self.descriptors, levels))

    @cached_property
    def _features(self) -> tuple[np.ndarray, bool]:
        """The descriptors, standardised unless they are fingerprints; and whether they are."""
        table = self.descriptors
        if np.isin(table, (0, 1)).all():
            return table, True
        stds = table.std(0)
        return (table - table.mean(0)) / np.where(stds > 0, stds, 1), False

    def _raw_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        table, are_bits = self._features
        if not are_bits:
            return cdist(table[first], table[second], "sqeuclidean")
        shared = table[first] @ table[second].T
        either = table[first].sum(1)[:, None] + table[second].sum(1) - shared
        return (either - shared) / either.clip(1)

    @cached_property
    def _sampled_distances(self) -> tuple[np.ndarray, float]:
        """Those among all the levels, or among a few hundred of them; and their mean."""
        some = np.arange(0, len(self.levels), max(len(self.levels) // _SAMPLED_LEVELS, 1))
        table = self._raw_distances(some, some)
        return table, float(table.sum() / max(len(some) * (len(some) - 1), 1)) or 1.0

    def _distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """(n, m) between the levels at these positions, by their descriptors. The mean is 1."""
        first, second = first.astype(int), second.astype(int)
        table, mean = self._sampled_distances
        if len(table) == len(self.levels):
            return table[first[:, None], second] / mean
        distinct, places = np.unique(first, return_inverse=True)
        return (self._raw_distances(distinct, second) / mean)[places]


@dataclass(frozen=True, eq=False)
class Fidelity(Categorical):
    """Ways to make a run, each with its cost, such as `{"coarse": 1, "fine": 10}`.

    The last is the real one, and alone can be `best` or recommended. The others teach the model as
    far as they prove to agree with it.
    """

    costs: Any
    levels: Sequence[Any] = field(init=False, repr=False)
    descriptors: None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        try:
            costs = dict(self.costs)
        except (TypeError, ValueError):
            costs = {}
        if len(costs) < 2 or not all(is_number(cost) and cost > 0 for cost in costs.values()):
            raise ValueError(
                "A Fidelity needs two levels or more, each with a positive cost, as in "
                f'{{"coarse": 1, "fine": 10}}, not {self.costs!r}.'
            )
        object.__setattr__(self, "costs", costs)
        object.__setattr__(self, "levels", list(costs))
        super().__post_init__()


Parameter = Real | Categorical


@dataclass(frozen=True)
class Constraint:
    """A quantity that must lie from `low` to `high`. Equal limits make an equality.

    Args:
        on: A mapping from parameters to coefficients, whose sum every proposal keeps within the
            limits; or one name. If that is no parameter's, it is an outcome to be measured.
    """

    on: Mapping[Any, float] | str
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.low, self.high) if limit is not None]
        are_numbers = all(isinstance(one, numbers.Real) and not math.isnan(one) for one in limits)
        if not are_numbers or not any(map(math.isfinite, limits)):
            raise ValueError(f"{self} needs a number as low=, as high=, or as both.")
        if self._limits[0] > self._limits[1]:
            raise ValueError(f"{self} can never be met, as low is above high.")
        if isinstance(self.on, str):
            return
        is_mapping = isinstance(self.on, Mapping) and all(map(is_number, self.on.values()))
        if not (is_mapping and any(self.on.values())):
            raise ValueError(f"{self} must be on a name, or on coefficients such as {{'a': 1}}.")

    @property
    def _limits(self) -> tuple[float, float]:
        low = -math.inf if self.low is None else self.low
        return low, math.inf if self.high is None else self.high
