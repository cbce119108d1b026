"""Choosing the features of a table, with the help of a rough GP on a few hundred rows.

The choice depends on the rows alone, so a model's own kernel, held, gives that model again.

A category's levels get codes, learned from y, such that alike levels lie close. A code is a level's
mean of some target t, drawn towards the overall mean as a random effect is (Micci-Barreca, 2001):

    code = sum over the level's rows of (t - mean t) / (their number + within / between)

`within` and `between` are t's variances within levels and between them. A training row's code
leaves out the rows of its own fold, so that it says nothing of the row's own y.

The first code is that of y itself. Levels may also differ in the classes that they favour, or in
how y depends on another column, and each clear difference of that kind gives one more code.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import ndtri
from scipy.stats import rankdata

from scalegp._numerics.parameters import as_tensor
from scalegp._search.starts import PILOT_ROWS, fit_pilot
from scalegp._table.encoding import N_FOLDS, Encoding, Feature, Gaps, folds_of
from scalegp._table.rows import ArrayRows, Batch, Rows, Sums
from scalegp._table.scaling import Scaling
from scalegp._table.schema import Schema
from scalegp._table.trend import Trend
from scalegp.backends._exact import DensePosterior
from scalegp.backends._problem import Problem
from scalegp.kernels import Matern
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import ObservationModel

# Targets of about unit variance, (n, c), for numbered rows of cells.
Scores = Callable[[Batch], np.ndarray]

# This many rows show a table's gaps, and how its levels differ.
TABLE_SAMPLE = 20_000
# With fewer rows, neither a pilot, a scatter nor a count of labels says anything.
_FEWEST_ROWS = 20
# A pilot takes incomplete rows only to reach this many. As many measure what gaps add to the noise.
_GAP_ROWS = 100
# The prior of a code counts as at most this many times a typical level's rows.
_MOST_SHRINKAGE = 10.0
# A further code must stand this many times above the most that noise gives, as levels that differ
# only in their spread stand a little above; and must explain this share of its target.
_BEYOND_CHANCE = 1.5
_WORTH_A_CODE = 0.02
_MOST_FURTHER_CODES = 4
# A trend's cost grows as the square of its coefficients.
_MOST_DUMMIES = 100
# In standard errors, against all other rows and against those near the column's mean. A needless
# flag costs little, while filling the inputs of a sine at its peak raises the error there by 40%.
_TELLING_GAP = 3.0
_MISLEADING_FILL = 2.0
# Labels that number this share of the rows are identifiers.
_IDENTIFIER_SHARE = 0.9
_KNOTS = 1000
_WAVES = 4
_MOST_SCORES = 8
_CHUNK_ROWS = 2**15
_IDENTIFIER = re.compile(r"(^|[ _.])(id|fid|index|row)$", re.IGNORECASE)


def _pilot(X: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The mean at points (..., k), of a rough GP on complete rows X (n, k) and y (n,)."""
    raw = ArrayRows(X[:PILOT_ROWS], y[:PILOT_ROWS])
    scaling = Scaling.of(raw, None, geographic=False, names=None)
    rows = raw.mapped(scaling)
    problem = Problem(
        rows=rows,
        scaling=scaling,
        trend=Trend.of("constant", rows, ()),
        observations=ObservationModel(Gaussian(), scaling.target),
        is_chosen=True,
    )
    prior = problem.bind(Matern(1.5))
    fit_pilot(prior, problem)
    posterior = DensePosterior.condition(prior.frozen(), problem.data)

    @torch.no_grad()
    def mean(X: np.ndarray) -> np.ndarray:
        points = scaling.encode(as_tensor(X.reshape(-1, X.shape[-1])))
        return scaling.target.inverse(posterior.mean(points).numpy()).reshape(X.shape[:-1])

    return mean


def with_gap_noise(
    gaps: Gaps, features: tuple[Feature, ...], used: list[int], X: np.ndarray, y: np.ndarray
) -> Gaps:
    """With how much y varies over the values that each column's gaps might hide.

    X (n, D) and y (n,) are a sample, and the pilot reads the features that are `used`.
    """
    is_gap = np.isnan(X)
    if len(y) < _FEWEST_ROWS or not is_gap.any():
        return gaps
    n_gaps = is_gap.sum(1)
    n_rows = max(np.count_nonzero(n_gaps == 0), _GAP_ROWS)
    fullest = n_gaps.argsort(kind="stable")[:n_rows]
    filled = gaps.filled(X)
    pilot = _pilot(filled[fullest][:, used], y[fullest])

    owners = np.array([feature.column for feature in features])
    noise = np.zeros(len(features))
    spread = np.ones(len(features))
    for column in np.unique(owners[is_gap.any(0)]):
        rows = np.flatnonzero(is_gap[:, column])[:_GAP_ROWS]
        lacking_it = np.where(owners == column, X[rows], filled[rows])
        points = np.concatenate([filled[rows][None], gaps.sigma_points(lacking_it)])
        means = pilot(points[..., used])
        noise[column] = gaps.variance(lacking_it, means[1:], means[0]).mean()
        # A gap that means "has none" hides no value, and its rows then scatter less than that.
        scatter = np.var(y[rows] - means[0])
        if gaps.flagged[column] and len(rows) >= _FEWEST_ROWS and scatter < noise[column]:
            spread[owners == column] = np.sqrt(scatter / noise[column])
            noise[column] = scatter
    return replace(gaps, spread=spread, noise=noise)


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


class _Target(NamedTuple):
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
    most = _MOST_SHRINKAGE * typical_size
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
    shares = (scatters - _BEYOND_CHANCE * by_chance) / n_rows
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
    best = sorted(ranks, key=lambda column: -strengths[column])[:_MOST_SCORES]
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
    clear = [target for share, target in rivals if share > _WORTH_A_CODE]
    further = clear[:_MOST_FURTHER_CODES]
    for target, table in zip(further, _tables(further, rows), strict=True):
        number = 1 + sum(code.column == target.column for code in codes)
        name = f"code{number}({schema.label(target.column)})"
        codes.append(Feature(name, target.column, "code", table))
    return codes


def _count_gaps(n_columns: int, rows: Batch) -> Sums:
    return (rows.X[:, :n_columns].isnan().sum(0),)


def _n_gaps(schema: Schema, raw: Rows) -> tuple[int, ...]:
    if not raw.has_gaps:
        return (0,) * schema.n_columns
    (counts,) = raw.map_add(partial(_count_gaps, schema.n_columns), _CHUNK_ROWS)
    return tuple(map(int, counts))


def _levels_and_dummies(schema: Schema, in_trend: tuple[int, ...]) -> list[Feature]:
    features = []
    for column in schema.of_kind("category"):
        name, levels = schema.label(column), schema.column(column).levels
        features.append(Feature(f"level({name})", column, "level"))
        if column not in in_trend:
            continue
        if len(levels) > _MOST_DUMMIES:
            raise ValueError(
                f"mean= lists {name!r}, which has {len(levels):,} levels, and at most "
                f"{_MOST_DUMMIES} can have a coefficient each. Leave it out of mean=, "
                "and the kernel will give each level an effect."
            )
        # The intercept is the first level's.
        for level, table in zip(levels[1:], np.eye(len(levels))[1:, None], strict=True):
            features.append(Feature(f"{name}={level or '(missing)'}", column, "dummy", table))
    return features


def _difference(scores: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Between two sets of rows, in standard errors, for the score in which they differ most."""
    error = scores[first | second].std(0) * np.sqrt(1 / first.sum() + 1 / second.sum())
    return float(np.max(np.abs(scores[first].mean(0) - scores[second].mean(0)) / (error + 1e-12)))


def _gaps_tell(values: np.ndarray, scores: np.ndarray) -> bool:
    """Whether y differs in the gaps of a column (n,) from elsewhere, or from where they are filled.

    The first is so when a gap means "has none", and the second when y is curved in the column.
    """
    is_gap = np.isnan(values)
    offsets = np.abs(values - np.nanmean(values))
    is_central = offsets <= np.nanquantile(offsets, 1 / 3)
    return (
        _difference(scores, is_gap, ~is_gap) > _TELLING_GAP
        or _difference(scores, is_gap, is_central) > _MISLEADING_FILL
    )


def _gap_flags(schema: Schema, cells: np.ndarray, scores: np.ndarray) -> list[Feature]:
    flags = []
    seen: list[np.ndarray] = []
    for column in range(schema.n_columns):
        is_gap = np.isnan(cells[:, column])
        if not is_gap.std() or any(np.array_equal(is_gap, other) for other in seen):
            continue
        seen.append(is_gap)
        if _gaps_tell(cells[:, column], scores):
            flags.append(Feature(f"gap({schema.label(column)})", column, "gap"))
    return flags


def identifier_warnings(schema: Schema, raw: Rows) -> list[str]:
    """For columns of labels that hardly repeat, and of numbers that never do and are so named."""
    if raw.count < _FEWEST_ROWS:
        return []
    found = [
        place
        for place, column in enumerate(schema.columns or ())
        if len(column.levels) > _IDENTIFIER_SHARE * raw.count
    ]
    for place in schema.of_kind("number") if schema.names else ():
        if place != schema.time_column and _IDENTIFIER.search(schema.label(place)):
            values = raw.reservoir.X[:, place]
            if (values % 1 == 0).all() and len(np.unique(values)) == len(values):
                found.append(place)
    return [
        f"The column {schema.label(place)!r} looks like an identifier, as its values hardly "
        "repeat. It can say little about a new row, so leave it out."
        for place in found
    ]


def choose_features(
    schema: Schema, raw: Rows, scores: Scores, in_trend: tuple[int, ...], seed: int
) -> tuple[Schema, Rows]:
    """The schema with any encoding, and the rows of cells as rows of features, with NaN in gaps.

    `in_trend` are the columns that `mean=` lists.
    """
    n_gaps = _n_gaps(schema, raw)
    schema = schema.given_gaps(n_gaps)
    has_categories = bool(schema.of_kind("category"))
    cells = raw.numbered() if has_categories else raw
    sample = cells.sample(TABLE_SAMPLE, seed)
    sampled_scores = scores(sample)

    features = list(schema.features)
    for code in learn_codes(schema, cells, sample, scores) if has_categories else ():
        if code.name == schema.label(code.column):
            features[code.column] = code
        else:
            features.append(code)
    features += _levels_and_dummies(schema, in_trend)
    features += _gap_flags(schema, sample.X.numpy(), sampled_scores)
    encoding = Encoding(tuple(features), n_gaps, raw.count)
    rows = cells.mapped(encoding.of_training_rows)
    # Rows in memory are read many times, so they are encoded once.
    rows = ArrayRows.like(rows) if isinstance(raw, ArrayRows) else rows
    return replace(schema, encoding=encoding), rows
