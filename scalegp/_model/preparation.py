"""From the user's arguments and rows to a backend's problem: features, gaps, transform, scaling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from scalegp._runtime.progress import Checkpoint, Progress
from scalegp._search.error_bars import ErrorBars
from scalegp._search.features import (
    TABLE_SAMPLE,
    Scores,
    choose_features,
    class_scores,
    normal_scores,
    with_gap_noise,
)
from scalegp._table.encoding import Gaps, kernel_features
from scalegp._table.fill_values import find_fill_values, is_code, refuse_code
from scalegp._table.rows import ArrayRows, Batch, Rows
from scalegp._table.scaling import Extent, Scaling, Warp
from scalegp._table.schema import Schema
from scalegp._table.trend import Trend, TrendKind
from scalegp.backends._base import Backend
from scalegp.backends._problem import SAMPLE_ROWS, TUNING, Prior, Problem
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes, TrainingTargets


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An estimator's arguments, checked. Those that `Problem` has too mean the same there.

    Attributes:
        kernel_is_chosen: Whether the user left it to the fit, even if this one starts warm.
        backend: `None` leaves the choice to the fit.
        known_mean: The mean of y, if the `trend` is "known".
        trend_columns: Those of a "linear" trend, by name or position, if not all.
        categorical: The columns whose numbers are labels, by name or position.
    """

    kernel: Any
    kernel_is_chosen: bool
    backend: Backend | None
    likelihood: Likelihood
    noise: float | None
    trend: TrendKind
    known_mean: float | None
    trend_columns: tuple[int | str, ...] | None
    categorical: tuple[int | str, ...] = ()
    error_bars: ErrorBars = "uniform"
    transform: str | float | None = None
    optimize: bool
    n_restarts: int
    warm_noise: float | None
    device: torch.device
    seed: int
    verbose: bool | str


def trend_columns(schema: Schema, settings: Settings) -> tuple[int, ...]:
    """The positions of those that the user listed."""
    listed = tuple(schema.position(column, "mean") for column in settings.trend_columns or ())
    if len(set(listed)) < len(listed):
        raise ValueError(f"mean={list(settings.trend_columns or ())} names a column twice.")
    return listed


def _slopes(schema: Schema, column: int) -> list[int]:
    """The features by which a listed column enters the trend."""
    if column not in schema.of_kind("category"):
        return [column]
    features = enumerate(schema.features)
    return [place for place, one in features if one.column == column and one.role == "dummy"]


def share_columns(
    schema: Schema, settings: Settings
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The internal axes that have a slope, and the features of a chosen kernel if not all."""
    features = schema.features
    listed = trend_columns(schema, settings)
    sloped = [place for column in listed for place in _slopes(schema, column)]
    if settings.trend == "linear" and not listed:
        sloped = list(range(schema.n_columns))
    # On the globe the position is always the kernel's too.
    left_out = set(listed) - ({0, 1} if schema.geographic else set())
    usable = kernel_features(features)
    read = [place for place in usable if features[place].column not in left_out] or usable
    reads_the_columns = len(read) == len(features) == schema.n_columns
    return schema.axes(sloped), None if reads_the_columns else tuple(read)


def with_features(scaling: Scaling, schema: Schema) -> Scaling:
    """With what kernels need to know of the times, and of any encoding."""
    zones = {place: schema.column(place).zone for place in schema.of_kind("time", "duration")}
    scaling = replace(scaling, time_column=schema.time_column, zones=zones)
    if schema.encoding is None:
        return scaling
    levels = {place: schema.column(place).levels for place in schema.of_kind("category")}
    return replace(scaling, names=tuple(schema.labels), features=schema.features, levels=levels)


def problem_like(prior: Prior, rows: Batch, likelihood: Likelihood, **settings: Any) -> Problem:
    """Of internal rows, with the scaling and the trend of a prior that has been fitted."""
    return Problem(
        rows=ArrayRows.of(rows),
        scaling=prior.scaling,
        trend=prior.trend,
        observations=ObservationModel(likelihood, prior.scaling.target),
        **settings,
    )


def pose_problem(schema: Schema, raw: Rows, settings: Settings, checkpoint: Checkpoint) -> Problem:
    """Standardise the rows, in the way that the likelihood wants."""
    sample = raw.sample(SAMPLE_ROWS, settings.seed)
    scaling = Scaling.of(raw, settings.known_mean, schema.geographic, schema.names)
    scaling = with_features(scaling, schema)
    axes, kernel_columns = share_columns(schema, settings)
    if settings.trend == "linear":
        scaling = scaling.about_linear_trend(sample, axes)
    mean_known = settings.trend == "known"
    targets = TrainingTargets(raw, sample, scaling.target, mean_known, settings.optimize)
    observations = settings.likelihood._bind(targets)
    scaling = replace(scaling, target=observations.target, device=settings.device)
    rows = raw.mapped(scaling)
    trend = Trend.of(settings.trend, rows, axes)
    link_prior = observations.link_prior
    return Problem(
        rows=rows,
        box=scaling.box_around(raw),
        scaling=scaling,
        trend=trend.with_prior(link_prior.trend_variance, rows) if link_prior else trend,
        variance_scale=link_prior.kernel_variance if link_prior else np.inf,
        kernel_columns=kernel_columns,
        observations=observations,
        tuning=TUNING,
        kernel=settings.kernel,
        is_chosen=settings.kernel_is_chosen,
        noise=settings.noise,
        optimize=settings.optimize,
        n_restarts=settings.n_restarts,
        time_column=schema.time_column,
        warm_noise=settings.warm_noise,
        seed=settings.seed,
        progress=Progress(settings.verbose),
        checkpoint=checkpoint,
    )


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
    if schema.encoding is not None or not (schema.is_mixed or raw.has_gaps):
        return schema, raw
    scored = scores() if scores else _scores(schema, raw, settings)
    in_trend = trend_columns(schema, settings)
    return choose_features(schema, raw, scored, in_trend, settings.seed)


def fit_imputer(schema: Schema, raw: Rows, seed: int) -> Gaps | None:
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


def warped(raw: Rows, warp: Warp | None) -> tuple[Rows, float, bool]:
    """Transformed rows; what that adds to their log evidence; and whether any may be censored."""
    has_marks = raw.reservoir.censored is not None
    if warp is None:
        return raw, 0.0, has_marks
    log_jacobian, n_zeros = warp.survey(raw)
    return raw.mapped(warp), log_jacobian, has_marks or n_zeros > 0
