"""The features that a model sees in place of a table's columns, and how their gaps are filled.

The first d features stand for the d columns in their order, so that kernels and trends can name
them: a number or a time as it is, and a category as a code. Any others follow under names of their
own, such as `asinh(area)`.

To fill gaps, the standardised features z are taken as normal, with the precision P. Then for the
missing ones m and the observed ones o (Little and Rubin, 2019, chapter 11),

    z_m | z_o ~ N(-P_mm^-1 P_mo z_o, P_mm^-1)

A gap is filled with that mean, and a few sigma points from that distribution show how much it
matters.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.rows import Batch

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
N_STAND_INS = 8
# No combination of the features is taken to be surer than this share of their variance.
_LEAST_VARIANCE = 0.01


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
            levels = np.where(is_known, cells, 0.0)
            places = levels + self.n_levels * (folds % len(self.table))
            values = np.take_along_axis(self.table.ravel(), places.astype(int), 0)
            return np.where(is_known, values, np.nan)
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
        features = [feature.of(cells[:, feature.column], folds) for feature in self.features]
        return np.stack([values.astype(float, copy=False) for values in features]).T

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


def normal_design(width: int) -> np.ndarray:
    """(N_STAND_INS, width): evenly spread normal values, in another fixed order for each column."""
    values = ndtri((np.arange(N_STAND_INS) + 0.5) / N_STAND_INS)
    columns = np.tile(values / values.std(), (width, 1))
    return np.random.default_rng(0).permuted(columns, axis=1).T


@dataclass(frozen=True, eq=False)
class Gaps:
    """The distribution of the D features, in their own units.

    Attributes:
        ranges: (2, D), the least and the greatest values, beyond which no gap is filled.
        flagged: (D,), whether another feature tells the GP that it was missing.
        spread: (D,), a factor on each one's sigma points, below 1 if its gaps hide little.
        noise: (D,), the variance that a gap in each adds to a training row's y.
    """

    centre: np.ndarray
    scale: np.ndarray
    precision: np.ndarray
    ranges: np.ndarray
    flagged: np.ndarray
    spread: np.ndarray
    noise: np.ndarray

    @classmethod
    def independent(cls, centre: np.ndarray, scale: np.ndarray, ranges: np.ndarray) -> "Gaps":
        size = len(centre)
        flagged = np.zeros(size, bool)
        return cls(centre, scale, np.eye(size), ranges, flagged, np.ones(size), np.zeros(size))

    @classmethod
    def of(cls, X: np.ndarray, features: Sequence[Feature]) -> "Gaps":
        """From a sample (n, D) with gaps."""
        is_label = np.array([feature.role == "level" for feature in features])
        is_seen = ~np.isnan(X)
        # A feature without any value becomes a constant.
        X = np.where(is_seen.any(0), X, 0.0)
        centre = np.nanmean(X, axis=0)
        scale = np.nanstd(X, axis=0)
        scale[scale == 0] = 1.0
        z = np.nan_to_num((X - centre) / scale) * ~is_label
        n_pairs = is_seen.T.astype(float) @ is_seen
        # Each correlation is drawn towards 0 as if by one more row for each feature.
        correlation = z.T @ z / (n_pairs + len(centre))
        np.fill_diagonal(correlation, 1.0)
        variances, axes = np.linalg.eigh(correlation)
        precision = axes / variances.clip(_LEAST_VARIANCE) @ axes.T
        ranges = np.stack([np.nanmin(X, axis=0), np.nanmax(X, axis=0)])
        with_flag = {feature.column for feature in features if feature.role == "gap"}
        flagged = np.array([feature.column in with_flag for feature in features])
        return replace(cls.independent(centre, scale, ranges), precision=precision, flagged=flagged)

    def _distributions(self, X: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For m rows (m, 1) with k gaps each: their columns (m, k), z's mean and its covariance."""
        is_gap = np.isnan(X)
        counts = is_gap.sum(1)
        for count in np.unique(counts[counts > 0]):
            alike = np.flatnonzero(counts == count)
            for part in spans(len(alike), chunk_rows(X.shape[1] + int(count) ** 2)):
                rows = alike[part]
                columns = np.nonzero(is_gap[rows])[1].reshape(-1, count)
                z = np.nan_to_num((X[rows] - self.centre) / self.scale)
                pull = np.take_along_axis(z @ self.precision, columns, 1)
                covariance = np.linalg.inv(self.precision[columns[:, :, None], columns[:, None]])
                yield rows[:, None], columns, -(covariance @ pull[..., None])[..., 0], covariance

    def _in_own_units(self, z: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.clip(self.centre[columns] + self.scale[columns] * z, *self.ranges[:, columns])

    def filled(self, X: np.ndarray) -> np.ndarray:
        """A copy of X (n, D) with the likeliest value in each gap."""
        filled = np.array(X, dtype=float)
        for rows, columns, mean, _ in self._distributions(X):
            filled[rows, columns] = self._in_own_units(mean, columns)
        return filled

    def sigma_points(self, X: np.ndarray) -> np.ndarray:
        """Copies (N_STAND_INS, n, D) of X (n, D), whose gaps hold values that they might have."""
        copies = np.tile(X.astype(float), (N_STAND_INS, 1, 1))
        design = normal_design(X.shape[1])
        for rows, columns, mean, covariance in self._distributions(X):
            offsets = np.linalg.cholesky(covariance) @ design[:, columns, None]
            z = mean + self.spread[columns] * offsets[..., 0]
            copies[:, rows, columns] = self._in_own_units(z, columns)
        return copies

    def variance(
        self, X: np.ndarray, at_sigma_points: np.ndarray, at_fill: np.ndarray
    ) -> np.ndarray:
        """What gaps in X (n, D) add to a mean's variance (n, ...), from its values there.

        The mean at a filled gap is not that over the sigma points. A flag lets the GP mend that.
        """
        is_mended = (np.isnan(X) & self.flagged).any(axis=1)
        bias = at_sigma_points.mean(0) - at_fill
        bias[is_mended] = 0
        return at_sigma_points.var(0) + bias**2

    def __call__(self, rows: Batch) -> Batch:
        """Training rows with their gaps filled, and with more noise for each."""
        X = rows.X.numpy()
        is_gap = np.isnan(X)
        if not is_gap.any():
            return rows
        noise_var = rows.noise_var + torch.from_numpy(is_gap @ self.noise)
        return rows._replace(X=torch.from_numpy(self.filled(X)), noise_var=noise_var)
