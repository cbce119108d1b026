"""Ways to split rows into groups, whose coverage a report shows one by one."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

_FEWEST_A_GROUP = 50
_WIDTH_GROUPS = 5
_HALVINGS = 3


class Grouping(Protocol):
    """`by` names the kind of grouping, and `labels` its groups."""

    @property
    def by(self) -> str: ...

    @property
    def labels(self) -> list[str]: ...

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Each row's place (n,) in `labels`, from its inputs (n, d) and its interval's width."""


@dataclass(frozen=True)
class BySpread:
    """Fifths by the width of the 95% interval. `edges` (groups + 1,) are in the units of y."""

    edges: np.ndarray
    by = "spread"

    @classmethod
    def of(cls, width: np.ndarray) -> "BySpread":
        count = max(min(_WIDTH_GROUPS, len(width) // _FEWEST_A_GROUP), 1)
        return cls(np.quantile(width, np.linspace(0, 1, count + 1)))

    @property
    def labels(self) -> list[str]:
        return [f"width {low:.4g} to {high:.4g}" for low, high in pairwise(self.edges)]

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges[1:-1], width)


class _Box(NamedTuple):
    """The points with `low < x <= high`. Both are (d,), and infinite where there is no cut."""

    low: np.ndarray
    high: np.ndarray

    def holds(self, X: np.ndarray) -> np.ndarray:
        return np.all((self.low < X) & (self.high >= X), axis=1)

    def cut(self, column: int, value: float) -> tuple["_Box", "_Box"]:
        """The parts below and above."""
        below = _Box(self.low, self.high.copy())
        above = _Box(self.low.copy(), self.high)
        below.high[column] = value
        above.low[column] = value
        return below, above

    def label(self, names: list[str]) -> str:
        limits = []
        for name, low, high in zip(names, self.low, self.high, strict=True):
            if np.isfinite(low) and np.isfinite(high):
                limits.append(f"{low:.6g} < {name} <= {high:.6g}")
            elif np.isfinite(low):
                limits.append(f"{name} > {low:.6g}")
            elif np.isfinite(high):
                limits.append(f"{name} <= {high:.6g}")
        return ", ".join(limits) or "everywhere"


@dataclass(frozen=True)
class ByRegion:
    """Up to eight boxes, made by halving the rows. `names` are those of the columns."""

    boxes: list[_Box]
    names: list[str]
    by = "region"

    @classmethod
    def of(cls, X: np.ndarray, names: list[str], relevance: np.ndarray) -> "ByRegion":
        """Cuts go across the column of X (n, d) whose std times its `relevance` (d,) is largest."""

        def halve(rows: np.ndarray, box: _Box, halvings: int) -> list[_Box]:
            if halvings == 0 or not relevance.any():
                return [box]
            column = int(np.argmax(rows.std(0) * relevance))
            middle = np.median(rows[:, column])
            is_below = rows[:, column] <= middle
            n_below = np.count_nonzero(is_below)
            if min(n_below, len(rows) - n_below) < _FEWEST_A_GROUP:
                return [box]
            below, above = box.cut(column, middle)
            return [
                *halve(rows[is_below], below, halvings - 1),
                *halve(rows[~is_below], above, halvings - 1),
            ]

        unbounded = np.full(X.shape[1], np.inf)
        return cls(halve(X, _Box(-unbounded, unbounded), _HALVINGS), names)

    @property
    def labels(self) -> list[str]:
        return [box.label(self.names) for box in self.boxes]

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.argmax([box.holds(X) for box in self.boxes], axis=0)


@dataclass(frozen=True)
class ByLabel:
    """The user's labels, for all the rows at once. `places` (n,) are positions in `labels`."""

    labels: list[str]
    places: np.ndarray
    by = "label"

    @classmethod
    def of(cls, labels: ArrayLike, n_rows: int) -> "ByLabel":
        values = np.asarray(labels)
        if values.shape != (n_rows,):
            given = labels if values.ndim == 0 else values.shape
            raise ValueError(
                f'groups must be "spread", "region" or one label for each of the {n_rows} rows, '
                f"not {given!r}."
            )
        if values.dtype == object:
            values = values.astype(str)  # mixed objects cannot be sorted
        distinct, places = np.unique(values, return_inverse=True)
        return cls([str(label) for label in distinct], places)

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return self.places
