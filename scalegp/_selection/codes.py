"""Numbers for a category's levels, learned from y, such that alike levels lie close.

A code is a level's mean of some target t, drawn towards the overall mean as a random effect is
(Micci-Barreca, 2001):

    code = sum over the level's rows of (t - mean t) / (their number + within / between)

`within` and `between` are t's variances within levels and between them. A training row's code
leaves out the rows of its own fold, so that it says nothing of the row's own y.

The first code is that of y itself. Levels may also differ in the classes that they favour, or in
how y depends on another column, and each clear difference of that kind gives one more code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import ndtri
from scipy.stats import rankdata

from scalegp._data.encoding import N_FOLDS, Feature, folds_of
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._data.schema import Schema
from scalegp._selection import thresholds

# Targets of about unit variance, (n, c), for numbered rows of cells.
Scores = Callable[[Batch], np.ndarray]

_KNOTS = 1000
_WAVES = 4
_MOST_SCORES = 8
_CHUNK_ROWS = 2**15


class Ranks(NamedTuple):
    """The share of a sample that lies below a value, counting half of those that equal it."""

    knots: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Ranks":
        values = np.sort(values[~np.isnan(values)])
        shares = (rankdata(values) - 0.5) / len(values)
        kept = np.unique(np.linspace(0, len(values) - 1, _KNOTS).round().astype(int))
        return cls(values[kept], shares[kept])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.knots, self.shares)


def _rates(rows: Batch) -> np.ndarray:
    return (rows.y / rows.filled("exposure")).numpy()


def normal_scores(sample: Batch) -> Scores:
    """Of y's ranks, which neither an outlier nor a transform of y changes."""
    ranks = Ranks.of(_rates(sample))
    return lambda rows: ndtri(ranks(_rates(rows)))[:, None]


def class_scores(n_classes: int) -> Scores:
    """Two classes need only one score."""
    indicators = 2 * np.eye(n_classes)[:, 1:] if n_classes == 2 else 2 * np.eye(n_classes)
    return lambda rows: indicators[rows.y.numpy().astype(int)]


def several_scores(Y: np.ndarray) -> Scores:
    """Of several outputs (n, t) with gaps, for rows whose y is their row number."""
    scores = np.nan_to_num(np.column_stack([ndtri(Ranks.of(y)(y)) for y in Y.T]))
    if Y.shape[1] > _MOST_SCORES:
        scores = np.sqrt(len(Y)) * np.linalg.svd(scores, full_matrices=False)[0][:, :_MOST_SCORES]
    return lambda rows: scores[rows.y.numpy().astype(int)]


@dataclass(frozen=True)
class _Target:
    """What one code of the category in `column` is the mean of: `scores(rows) @ weights`."""

    column: int
    n_levels: int
    scores: Scores
    weights: np.ndarray


def _levels(rows: Batch, column: int) -> np.ndarray:
    return rows.X[:, column].numpy().astype(int)


def _sums(targets: Sequence[_Target], rows: Batch) -> Sums:
    """For each target, (3, folds, levels): the count, the sum and the sum of squares."""
    folds = folds_of(rows.X[:, -1].numpy())
    sums = []
    for target in targets:
        values = target.scores(rows) @ target.weights
        cells = folds * target.n_levels + _levels(rows, target.column)
        size = N_FOLDS * target.n_levels
        totals = [np.bincount(cells, values**power, size) for power in range(3)]
        sums.append(torch.from_numpy(np.reshape(totals, (3, N_FOLDS, -1))))
    return tuple(sums)


def _rows_of_prior(counts: np.ndarray, totals: np.ndarray, squares: float) -> float:
    """`within / between`, by the analysis of variance. Infinite if no level has two rows."""
    n_rows = counts.sum()
    n_levels = np.count_nonzero(counts)
    if n_rows == n_levels:
        return np.inf
    of_levels = float((totals**2 / counts.clip(1)).sum())
    within = max(squares - of_levels, 0.0) / (n_rows - n_levels)
    explained = (of_levels - totals.sum() ** 2 / n_rows) / (n_levels - 1)
    typical_size = (n_rows - (counts**2).sum() / n_rows) / (n_levels - 1)
    between = (explained - within) / typical_size
    # Levels whose means look equal may still differ in other ways, so they are kept apart.
    most = thresholds.MOST_SHRINKAGE * typical_size
    return float(np.clip(within / between, 1e-9, most)) if between > 0 else most


def _table(sums: np.ndarray) -> np.ndarray:
    """As for `Feature`."""
    counts, totals, squares = sums.sum(1)
    prior_rows = _rows_of_prior(counts, totals, float(squares.sum()))
    counts = np.vstack([counts - sums[0], counts])
    totals = np.vstack([totals - sums[1], totals])
    overall = totals.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1)
    table = (totals - counts * overall) / (counts + prior_rows)
    # A lone row's level has a code that no training row had, and the GP cannot know what it means.
    seen = table[:-1][sums[0] > 0]
    table[-1] = table[-1].clip(seen.min(), seen.max())
    return table


def _tables(targets: Sequence[_Target], rows: Rows) -> list[np.ndarray]:
    if not targets:
        return []
    return [_table(sums.numpy()) for sums in rows.map_add(partial(_sums, targets), _CHUNK_ROWS)]


def _contrasts(scores: np.ndarray, levels: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """The mixtures of the scores (n, c) that best tell the levels (n,) apart, the best first.

    Each comes with the share of its variance that the levels explain beyond chance.
    """
    n_rows = len(scores)
    centred = scores - scores.mean(0)
    variances, axes = np.linalg.eigh(centred.T @ centred / n_rows)
    varies = variances > 1e-8 * max(variances[-1], 1e-8)
    if not varies.any():
        return [(0.0, axes[:, -1])]
    whitener = axes[:, varies] / np.sqrt(variances[varies])
    counts = np.bincount(levels)
    membership = sparse.csr_array((np.ones(n_rows), (levels, np.arange(n_rows))))
    scaled_means = membership @ centred @ whitener / np.sqrt(counts.clip(1))[:, None]
    scatters, mixtures = np.linalg.eigh(scaled_means.T @ scaled_means)
    # The largest eigenvalue of a matrix of pure noise (Marchenko and Pastur, 1967).
    by_chance = (np.sqrt(np.count_nonzero(counts) - 1) + np.sqrt(varies.sum())) ** 2
    shares = (scatters - thresholds.BEYOND_CHANCE * by_chance) / n_rows
    weights = (whitener @ mixtures).T
    # An eigenvector's sign is arbitrary.
    weights *= np.sign(weights[np.arange(len(weights)), np.abs(weights).argmax(1)])[:, None]
    return list(zip(shares.tolist(), weights, strict=True))[::-1]


def _waves(ranks: dict[int, Ranks], rows: Batch) -> np.ndarray:
    """A few cosines (n, waves) of the rank in each of these columns. They are 0 in a gap."""
    shares = np.column_stack([rank(rows.X[:, column].numpy()) for column, rank in ranks.items()])
    angles = np.pi * shares[:, :, None] * np.arange(1, _WAVES + 1)
    return np.nan_to_num(np.cos(angles)).reshape(len(shares), -1)


def _telling_columns(schema: Schema, sample: Batch, score: np.ndarray) -> dict[int, Ranks]:
    """The columns of numbers that say most about the score (n,)."""
    ranks = {}
    strengths = {}
    for column in schema.of_kind("number", "time", "duration"):
        values = sample.X[:, column].numpy()
        if len(np.unique(values[~np.isnan(values)])) > 1:
            ranks[column] = Ranks.of(values)
            waves = _waves({column: ranks[column]}, sample)
            strengths[column] = np.linalg.norm((score - score.mean()) @ waves)
    best = sorted(ranks, key=lambda column: -strengths[column])[: thresholds.INTERPLAY_COLUMNS]
    return {column: ranks[column] for column in best}


def _interplay(scores: Scores, code: Feature, ranks: dict[int, Ranks], sample: Batch) -> Scores:
    """What the level and the other columns leave when they add up, times each wave."""

    def parts(rows: Batch) -> tuple[np.ndarray, np.ndarray]:
        X = rows.X.numpy()
        waves = _waves(ranks, rows)
        own = code.of(X[:, code.column], folds_of(X[:, -1]))
        return waves, np.column_stack([np.ones(len(X)), own, waves])

    slopes = np.linalg.lstsq(parts(sample)[1], scores(sample), rcond=1e-6)[0]

    def products(rows: Batch) -> np.ndarray:
        waves, additive = parts(rows)
        return (scores(rows) - additive @ slopes) * waves

    return products


def learn_codes(schema: Schema, rows: Rows, sample: Batch, scores: Scores) -> list[Feature]:
    """A code for each category, under its own name, and then any further ones.

    `rows` and their `sample` are numbered rows of cells.
    """
    n_levels = {column: len(schema.column(column).levels) for column in schema.of_kind("category")}
    # Two levels are told apart without y.
    codes = [
        Feature(schema.label(column), column, "code", np.arange(count, dtype=float)[None])
        for column, count in n_levels.items()
        if count <= 2
    ]
    sampled = scores(sample)
    firsts = []
    rivals: list[tuple[float, _Target]] = []
    for column, count in n_levels.items():
        if count > 2:
            (_, best), *others = _contrasts(sampled, _levels(sample, column))
            firsts.append(_Target(column, count, scores, best))
            rivals += [(share, _Target(column, count, scores, mix)) for share, mix in others]
    ranks = _telling_columns(schema, sample, sampled[:, 0]) if firsts else {}
    for first, table in zip(firsts, _tables(firsts, rows), strict=True):
        code = Feature(schema.label(first.column), first.column, "code", table)
        codes.append(code)
        if ranks and sampled.shape[1] == 1:
            products = _interplay(scores, code, ranks, sample)
            for share, mix in _contrasts(products(sample), _levels(sample, first.column))[:2]:
                rivals.append((share, _Target(first.column, first.n_levels, products, mix)))

    rivals.sort(key=lambda rival: -rival[0])
    clear = [target for share, target in rivals if share > thresholds.WORTH_A_CODE]
    further = clear[: thresholds.MOST_FURTHER_CODES]
    for target, table in zip(further, _tables(further, rows), strict=True):
        number = 1 + sum(code.column == target.column for code in codes)
        name = f"code{number}({schema.label(target.column)})"
        codes.append(Feature(name, target.column, "code", table))
    return codes
