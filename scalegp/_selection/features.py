"""Choosing the features of a table. They follow from its rows, and from few of the arguments."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

from scalegp._data.encoding import Encoding, Feature, kernel_features
from scalegp._data.gaps import Gaps
from scalegp._data.rows import ArrayRows, Batch, Rows, Sums
from scalegp._data.schema import Schema
from scalegp._selection import thresholds
from scalegp._selection.codes import Scores, learn_codes
from scalegp._selection.table_pilot import Pilot

_IDENTIFIER = re.compile(r"(^|[ _.])(id|fid|index|row)$", re.IGNORECASE)
_CHUNK_ROWS = 2**15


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
        if len(levels) > thresholds.MOST_DUMMIES:
            raise ValueError(
                f"mean= lists {name!r}, which has {len(levels):,} levels, and at most "
                f"{thresholds.MOST_DUMMIES} can have a coefficient each. Leave it out of mean=, "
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
        _difference(scores, is_gap, ~is_gap) > thresholds.TELLING_GAP
        or _difference(scores, is_gap, is_central) > thresholds.MISLEADING_FILL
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


def _skewed(schema: Schema, cells: np.ndarray, in_trend: tuple[int, ...]) -> list[Feature]:
    """An asinh feature for each column of amounts with a long upper tail."""
    as_they_are = {schema.time_column, *in_trend, *((0, 1) if schema.geographic else ())}
    skewed = []
    for column in schema.of_kind("number", "duration"):
        values = cells[:, column][~np.isnan(cells[:, column])]
        if column in as_they_are or len(np.unique(values)) < thresholds.FEWEST_AMOUNTS:
            continue
        if values.min() >= 0 and stats.skew(values / values.max()) > thresholds.SKEWED_INPUT:
            unit = float(np.quantile(values[values > 0], thresholds.STRAIGHT_FROM))
            skewed.append(Feature(f"asinh({schema.label(column)})", column, "straight", unit=unit))
    return skewed


def _straightening_helps(encoding: Encoding, sample: Batch, score: np.ndarray) -> bool:
    """By the evidence of two pilot fits. Asinh features go together, as ratios need them all."""
    X = encoding.of_training_rows(sample).X.numpy()
    X = Gaps.of(X, encoding.features).filled(X)
    plain = [feature for feature in encoding.features if feature.role != "straight"]
    before = Pilot(X[:, kernel_features(plain)], score)
    after = Pilot(X[:, kernel_features(encoding.features)], score)
    return after.score > before.score + thresholds.CLEAR_WIN


def identifier_warnings(schema: Schema, raw: Rows) -> list[str]:
    """For columns of labels that hardly repeat, and of numbers that never do and are so named."""
    if raw.count < thresholds.IDENTIFIERS_FROM:
        return []
    found = [
        place
        for place, column in enumerate(schema.columns or ())
        if len(column.levels) > thresholds.IDENTIFIER_SHARE * raw.count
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
    schema: Schema,
    raw: Rows,
    scores: Scores,
    in_trend: tuple[int, ...],
    allow_asinh: bool,
    seed: int,
) -> tuple[Schema, Rows]:
    """The schema with any encoding, and the rows of cells as rows of features, with NaN in gaps.

    `in_trend` are the columns that `mean=` lists. With `allow_asinh`, a table of plain numbers may
    get asinh features too.
    """
    has_to_encode = schema.is_mixed or raw.has_gaps
    n_gaps = _n_gaps(schema, raw)
    schema.require_places_and_times(n_gaps)
    has_categories = bool(schema.of_kind("category"))
    cells = raw.numbered() if has_categories else raw
    sample = cells.sample(thresholds.TABLE_SAMPLE, seed)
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

    if (schema.is_mixed or allow_asinh) and raw.count >= thresholds.PILOT_FROM:
        skewed = _skewed(schema, sample.X.numpy(), in_trend)
        straightened = replace(encoding, features=(*features, *skewed))
        commonest = sampled_scores[:, sampled_scores.std(0).argmax()]
        if skewed and _straightening_helps(straightened, sample, commonest):
            encoding = straightened
    if not has_to_encode and len(encoding.features) == schema.n_columns:
        return schema, raw

    rows = cells.mapped(encoding.of_training_rows)
    # Rows in memory are read many times, so they are encoded once.
    rows = ArrayRows.like(rows) if isinstance(raw, ArrayRows) else rows
    return replace(schema, encoding=encoding), rows
