"""An estimator's checked arguments, and the problem that they pose with some rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from scalegp._data.encoding import kernel_features
from scalegp._data.rows import Rows
from scalegp._data.scaling import Scaling
from scalegp._data.schema import Schema
from scalegp._data.trend import Trend, TrendKind
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.progress import Progress
from scalegp._selection.error_bars import ErrorBars
from scalegp.backends._base import Backend
from scalegp.backends._problem import SAMPLE_ROWS, Problem
from scalegp.backends._tuning import TUNING
from scalegp.likelihoods._base import Likelihood, TrainingTargets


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
    """With what kernels need to know of any encoding."""
    if schema.encoding is None:
        return scaling
    return replace(scaling, names=tuple(schema.labels), features=schema.features)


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
        is_table=schema.encoding is not None,
        observations=observations,
        tuning=TUNING,
        kernel=settings.kernel,
        noise=settings.noise,
        optimize=settings.optimize,
        n_restarts=settings.n_restarts,
        time_column=schema.time_column,
        warm_noise=settings.warm_noise,
        seed=settings.seed,
        progress=Progress(settings.verbose),
        checkpoint=checkpoint,
    )
