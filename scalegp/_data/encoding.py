"""The features that a model sees in place of a table's columns.

The first d features stand for the d columns in their order, so that kernels and trends can name
them: a number or a time as it is, and a category as a code. Any others follow under names of their
own, such as `asinh(area)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch

# "number": the column as it was read.
# "code": a number for each level, such that levels with like targets lie close.
# "level": the level's own number, which only `kernels.Categorical` reads.
# "dummy": 1 at one level and 0 at the others, for a trend.
# "gap": 1 where the column is missing.
# "straight": `asinh(x / unit)`, which is like a logarithm but takes 0 too.
Role = Literal["number", "code", "level", "dummy", "gap", "straight"]

# A training row's codes come from the rows of the other folds.
N_FOLDS = 10
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def folds_of(row_numbers: np.ndarray) -> np.ndarray:
    """The fold (n,) of each training row. Mixing the bits keeps any cycle of the rows out of it."""
    mixed = (row_numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _GOLDEN
    return ((mixed >> np.uint64(32)) % np.uint64(N_FOLDS)).astype(int)


@dataclass(frozen=True, eq=False)
class Feature:
    """One function of one column.

    Attributes:
        column: The position of that column.
        table: For a code or a dummy, its value at each level, (1, levels). A code that was learned
            from y has `N_FOLDS` rows before that one, each learned without one fold.
    """

    name: str
    column: int
    role: Role
    table: np.ndarray | None = None
    unit: float = 1.0

    @property
    def is_learned(self) -> bool:
        return self.table is not None and len(self.table) > 1

    @property
    def n_levels(self) -> int:
        return 0 if self.table is None else self.table.shape[1]

    def of(self, cells: np.ndarray, folds: np.ndarray | int) -> np.ndarray:
        """Its values (n,), which are NaN at a gap or a new level. Rows in no fold have -1."""
        if self.table is not None:
            is_known = cells >= 0
            levels = np.where(is_known, cells, 0).astype(int)
            return np.where(is_known, self.table[folds if self.is_learned else 0, levels], np.nan)
        if self.role == "level":
            return np.nan_to_num(cells, nan=-1.0)
        if self.role == "gap":
            return np.isnan(cells)
        return np.arcsinh(cells / self.unit) if self.role == "straight" else cells


def kernel_features(features: Sequence[Feature]) -> list[int]:
    """The positions of those that a chosen kernel reads. An asinh replaces its column."""
    straightened = {feature.column for feature in features if feature.role == "straight"}
    places = [
        place
        for place, feature in enumerate(features)
        if feature.role in ("code", "gap", "straight")
        or (feature.role == "number" and feature.column not in straightened)
    ]
    return sorted(places, key=lambda place: features[place].column)


@dataclass(frozen=True, eq=False)
class Encoding:
    """All the features of a table.

    Attributes:
        n_gaps: How many training rows lacked each column.
        n_rows: How many training rows there were.
    """

    features: tuple[Feature, ...]
    n_gaps: tuple[int, ...]
    n_rows: int

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Encoding":
        features = tuple(Feature(**feature) for feature in state["features"])
        return cls(features, state["n_gaps"], state["n_rows"])

    @property
    def is_learned(self) -> bool:
        """Whether a training row's features depend on its place among the rows."""
        return any(feature.is_learned for feature in self.features)

    def __call__(self, cells: np.ndarray, folds: np.ndarray | int = -1) -> np.ndarray:
        """The features (n, D) of rows that were read as numbers (n, d)."""
        features = np.empty((len(self.features), len(cells)))
        for values, feature in zip(features, self.features, strict=True):
            values[:] = feature.of(cells[:, feature.column], folds)
        return features.T

    def of_training_rows(self, rows: Batch) -> Batch:
        """For rows that end in their row number, if the table has categories."""
        cells = rows.X.numpy()
        folds: np.ndarray | int = -1
        if self.is_learned:
            folds = np.where(cells[:, -1] < self.n_rows, folds_of(cells[:, -1]), -1)
        return rows._replace(X=torch.from_numpy(np.ascontiguousarray(self(cells, folds))))

    def with_gradient(self, cells: Tensor, features: Tensor) -> Tensor:
        """`features` (n, D), made differentiable in the numbers and times among `cells` (n, d)."""
        columns = list(features.unbind(1))
        for place, feature in enumerate(self.features):
            values = cells[:, feature.column]
            if feature.role == "straight":
                values = torch.asinh(values.nan_to_num() / feature.unit)
            if feature.role in ("number", "straight"):
                columns[place] = columns[place].where(cells[:, feature.column].isnan(), values)
        return torch.stack(columns, 1)
