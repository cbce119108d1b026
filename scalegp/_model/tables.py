"""From a table's rows of cells to the complete rows of features that a backend is given."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from scalegp._data.encoding import kernel_features
from scalegp._data.extent import Extent
from scalegp._data.fill_values import find_fill_values, is_code, refuse_code
from scalegp._data.gaps import Gaps
from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._data.schema import Schema
from scalegp._model.settings import Settings, trend_columns
from scalegp._selection.codes import Scores, class_scores, normal_scores
from scalegp._selection.features import choose_features
from scalegp._selection.table_pilot import with_gap_noise
from scalegp._selection.thresholds import TABLE_SAMPLE
from scalegp.kernels._inspection import named_columns
from scalegp.likelihoods._base import Outcomes


def _scores(schema: Schema, raw: Rows, settings: Settings) -> Scores:
    if schema.classes is not None:
        return class_scores(len(schema.classes))
    sample = raw.sample(TABLE_SAMPLE, settings.seed)
    return normal_scores(sample)


def with_ranges(schema: Schema, raw: Rows, settings: Settings) -> Schema:
    """With the ranges of these rows of cells, once they have proved free of codes such as -9999."""
    if raw.has_gaps:
        typical = raw.sample(TABLE_SAMPLE, settings.seed).X.nanmedian(0).values.nan_to_num()

        def without_gaps(batch: Batch) -> Batch:
            return batch._replace(X=batch.X.where(~batch.X.isnan(), typical))

        raw = raw.mapped(without_gaps)
    ranges = Extent.of(raw, schema.geographic).ranges(schema.n_columns)
    # Student's t copes with any outlier, and a limit of detection may well be a round number.
    takes_any_y = settings.likelihood._heavy_tailed or raw.reservoir.censored is not None
    is_checked = np.array([*(one.kind == "number" for one in schema.readers), not takes_any_y])
    if is_code(ranges[is_checked]).any():
        for found in find_fill_values(raw, raw.sample(TABLE_SAMPLE, settings.seed), ranges):
            if is_checked[found.column]:
                refuse_code(schema.title(found.column), found)
    return replace(schema, ranges=np.where(is_checked[:, None], ranges, [-np.inf, np.inf]))


def encoded(
    schema: Schema, raw: Rows, settings: Settings, scores: Callable[[], Scores] | None = None
) -> tuple[Schema, Rows]:
    """The schema with any encoding, and rows of features with NaN in their gaps.

    `scores` makes those of y, if the rows' own does not.
    """
    if schema.ranges is None and schema.encoding is None:
        schema = with_ranges(schema, raw, settings)
    # A kernel that a search found must meet the same features again.
    names_an_asinh = any(name.startswith("asinh(") for name in named_columns(settings.kernel))
    allow_asinh = isinstance(settings.kernel, str) or names_an_asinh
    if schema.encoding is not None or not (schema.is_mixed or raw.has_gaps or allow_asinh):
        return schema, raw
    scored = scores() if scores else _scores(schema, raw, settings)
    in_trend = trend_columns(schema, settings)
    return choose_features(schema, raw, scored, in_trend, allow_asinh, settings.seed)


def for_table(schema: Schema, settings: Settings) -> Settings:
    """With dates or categories, the default kernel is a search."""
    is_default = settings.kernel is None and settings.optimize
    return replace(settings, kernel="auto") if is_default and schema.is_mixed else settings


def law_of_gaps(schema: Schema, raw: Rows, seed: int) -> Gaps | None:
    if schema.encoding is None:
        return None
    return Gaps.of(raw.sample(TABLE_SAMPLE, seed).X.numpy(), schema.features)


def with_noise_of_gaps(
    schema: Schema, raw: Rows, gaps: Gaps | None, settings: Settings
) -> Gaps | None:
    """With the variance that each gap adds to a training row's latent value."""
    if gaps is None or not any(schema.n_gaps):
        return gaps
    sample = raw.sample(TABLE_SAMPLE, settings.seed)
    settings.likelihood._check_targets(sample)
    latent = settings.likelihood._rough_latent(Outcomes.of(sample))
    if latent is None:
        return gaps
    used = kernel_features(schema.features)
    return with_gap_noise(gaps, schema.features, used, sample.X.numpy(), latent)


def filled_rows(schema: Schema, raw: Rows, gaps: Gaps | None) -> Rows:
    if gaps is None or not any(schema.n_gaps):
        return raw
    rows = raw.mapped(gaps)
    if not isinstance(raw, ArrayRows):
        return rows
    # Rows in memory are read many times, so they are filled once.
    whole = rows.load()
    filled = ArrayRows.of(whole)
    return filled if whole.noise_var.any() else replace(filled, noise_var=None)
