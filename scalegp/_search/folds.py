"""The one design of folds on which every candidate is scored, and the difference of two scores.

Single rows are always held out. So are blocks of several sizes, which stand for gaps; any sites or
clusters; and the future, if there is a time. Blocks are drawn in a fitted metric, from which the
useless columns have vanished.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from scalegp._search.clusters import Clusters
from scalegp._search.layout import Layout

# This many rows measure a paired difference of two mean scores to a few tenths of a percent.
_SCORED_ROWS = 2000
# Whole groups are dealt into this many folds. An exact solver is quicker with more.
_N_FOLDS = {False: 4, True: 32}
_BLOCK_ROWS = (24, 192, 1536)
# With fewer blocks, or stretches of the future, a standard error would mean little.
_FEWEST_GROUPS = 16
# As quantiles of the time. Two of three years are then left to show a yearly cycle.
_ORIGINS = (0.67, 0.84)


class Fold(NamedTuple):
    """Rows (q,) to predict without those that are `excluded` (n,); or without themselves alone."""

    rows: np.ndarray
    excluded: np.ndarray | None = None


class Kind(NamedTuple):
    """One way to hold rows out. Rows whose `groups` (n,) are equal have related errors."""

    name: str
    folds: list[Fold]
    groups: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([fold.rows for fold in self.folds])


def _some(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(rows, min(count, len(rows)), replace=False))


def _whole_groups(
    name: str, groups: np.ndarray, n_folds: int, count: int, rng: np.random.Generator
) -> Kind:
    fold_of_row = (rng.permutation(groups.max() + 1) % n_folds)[groups]
    masks = [fold_of_row == fold for fold in np.unique(fold_of_row)]
    folds = [Fold(_some(np.flatnonzero(mask), count // len(masks), rng), mask) for mask in masks]
    return Kind(name, folds, groups)


def _blocks(points: np.ndarray) -> list[np.ndarray]:
    """Labels (n,) for each size. A k-d tree halves the rows, so its runs are compact."""
    places = KDTree(points).indices.argsort()
    counts = [2 ** int(np.log2(len(points) / size)) for size in _BLOCK_ROWS]
    counts = [count for count in counts if count > _FEWEST_GROUPS] or [2 * _FEWEST_GROUPS]
    return [places * count // len(points) for count in counts if 2 * count < len(points)]


def _future(times: np.ndarray, count: int, rng: np.random.Generator) -> Kind:
    """Forecasts from each origin to the next."""
    origins = np.quantile(times, _ORIGINS)
    folds = []
    for origin, horizon in zip(origins, [*origins[1:], np.inf], strict=True):
        ahead = np.flatnonzero((times > origin) & (times <= horizon))
        if len(ahead):
            folds.append(Fold(_some(ahead, count // len(origins), rng), times > origin))
    stretches = np.quantile(times, np.linspace(_ORIGINS[0], 1, _FEWEST_GROUPS)).searchsorted(times)
    return Kind("the future", folds, stretches)


class Design:
    """For rows with these fitted coordinates (n, k).

    Attributes:
        rows: Those that the `folds` predict, one fold after another.
        is_spare: Marks a third of the rows (n,), whose y no move may look at.
    """

    def __init__(
        self,
        layout: Layout,
        points: np.ndarray,
        clusters: Clusters | None,
        is_exact: bool,
        seed: int,
    ) -> None:
        rng = np.random.default_rng([seed, 9])
        everyone = np.arange(len(points))
        self.is_spare = rng.permutation(everyone) % 3 == 0
        groupings = [("blocks", labels) for labels in _blocks(points)]
        # The errors of adjacent rows are related, as at a hot spot.
        adjacent = groupings[0][1] if groupings else everyone
        self.kinds = [Kind("single rows", [Fold(_some(everyone, _SCORED_ROWS, rng))], adjacent)]
        if layout.sites is not None:
            groupings = [("sites", layout.sites)]
        elif clusters is not None:
            groupings = [("clusters of similar rows", clusters.labels)]
        count = _SCORED_ROWS // 2 // max(len(groupings), 1)
        self.kinds += [
            _whole_groups(name, labels, _N_FOLDS[is_exact], count, rng)
            for name, labels in groupings
        ]
        if layout.time is not None:
            future = _future(layout.X[:, layout.time], _SCORED_ROWS // 4, rng)
            self.kinds += [future] if future.folds else []
        self.folds = [fold for kind in self.kinds for fold in kind.folds]
        self.rows = np.concatenate([fold.rows for fold in self.folds])

    def in_words(self) -> str:
        *others, last = dict.fromkeys(kind.name for kind in self.kinds)
        return f"{', '.join(others)} and {last}" if others else last

    def paired(self, old: np.ndarray, new: np.ndarray) -> tuple[float, float]:
        """The fall in the log of the mean score, and its jackknife error over whole groups.

        `old` and `new` have a score for each of `rows`.
        """
        ends = np.cumsum([len(kind.rows) for kind in self.kinds])[:-1]
        gains, variances = [], []
        for kind, before, after in zip(
            self.kinds, np.split(old, ends), np.split(new, ends), strict=True
        ):
            _, groups = np.unique(kind.groups[kind.rows], return_inverse=True)
            sums = np.array([np.bincount(groups, before), np.bincount(groups, after)])
            totals = sums.sum(1, keepdims=True)
            logs = np.log(np.hstack([totals, totals - sums]).clip(1e-300))
            gain, *without_each = logs[0] - logs[1]
            gains.append(gain)
            variances.append((len(without_each) - 1) * np.var(without_each))
        # Each kind counts alike, and the sizes of block share theirs.
        names = [kind.name for kind in self.kinds]
        weights = 1 / np.array([names.count(name) for name in names]) / len(set(names))
        return float(weights @ gains), float(np.sqrt(weights**2 @ variances))
