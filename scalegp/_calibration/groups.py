"""Ways to split rows into groups, whose coverage a report shows one by one."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

_FEWEST_A_GROUP = 50
_SPREAD_GROUPS, _REGION_CUTS = 5, 3


class Grouping(Protocol):
    @property
    def by(self) -> str: ...

    @property
    def labels(self) -> list[str]: ...

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Each row's place in `labels`, from its inputs and the width of its interval."""


@dataclass(frozen=True)
class BySpread:
    """Fifths by the width of the 95% interval."""

    edges: np.ndarray
    by = "spread"

    @classmethod
    def of(cls, width: np.ndarray) -> "BySpread":
        count = max(min(_SPREAD_GROUPS, len(width) // _FEWEST_A_GROUP), 1)
        return cls(np.quantile(width, np.linspace(0, 1, count + 1)))

    @property
    def labels(self) -> list[str]:
        pairs = zip(self.edges, self.edges[1:], strict=False)
        return [f"width {low:.4g} to {high:.4g}" for low, high in pairs]

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges[1:-1], width)


@dataclass(frozen=True)
class ByRegion:
    """Up to eight boxes, made by halving the rows. Each box has bounds (2, d)."""

    boxes: list[np.ndarray]
    names: list[str]
    by = "region"

    @classmethod
    def of(cls, X: np.ndarray, names: list[str], relevance: np.ndarray) -> "ByRegion":
        """Cuts go across the column whose spread times its `relevance` is largest."""

        def halve(rows: np.ndarray, box: np.ndarray, cuts: int) -> list[np.ndarray]:
            column = int(np.argmax(rows.std(0) * relevance))
            middle = np.median(rows[:, column])
            below = rows[:, column] <= middle
            if not cuts or min(below.sum(), (~below).sum()) < _FEWEST_A_GROUP:
                return [box]
            lower, upper = box.copy(), box.copy()
            lower[1, column] = upper[0, column] = middle
            return halve(rows[below], lower, cuts - 1) + halve(rows[~below], upper, cuts - 1)

        return cls(halve(X, np.outer([-np.inf, np.inf], np.ones(X.shape[1])), _REGION_CUTS), names)

    @property
    def labels(self) -> list[str]:
        def limits(name: str, low: float, high: float) -> str:
            if np.isinf(high):
                return f"{name} > {low:.6g}"
            return ("" if np.isinf(low) else f"{low:.6g} < ") + f"{name} <= {high:.6g}"

        cut = [np.flatnonzero(np.isfinite(box).any(0)) for box in self.boxes]
        return [
            ", ".join(limits(self.names[c], *box[:, c]) for c in columns) or "everywhere"
            for box, columns in zip(self.boxes, cut, strict=True)
        ]

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.argmax([((low < X) & (high >= X)).all(1) for low, high in self.boxes], axis=0)


@dataclass(frozen=True)
class ByLabel:
    """The user's labels, for all the rows at once."""

    labels: list[str]
    places: np.ndarray
    by = "label"

    @classmethod
    def of(cls, labels: ArrayLike, n_rows: int) -> "ByLabel":
        values = np.asarray(labels)
        if values.shape != (n_rows,):
            raise ValueError(
                f'groups must be "spread", "region" or one label for each of the {n_rows} rows, '
                f"not {labels if values.ndim == 0 else values.shape!r}."
            )
        text = values.astype(str) if values.dtype == object else values
        distinct, places = np.unique(text, return_inverse=True)
        return cls([str(label) for label in distinct], places)

    def __call__(self, X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return self.places
