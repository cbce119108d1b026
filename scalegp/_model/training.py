"""From raw rows to a `FittedModel`, and from that to one with more rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from scalegp._data.extent import Extent
from scalegp._data.rows import ArrayRows, Rows, mean_noise_var
from scalegp._data.samples import kept_sample, merged_sample
from scalegp._data.scaling import Scaling
from scalegp._data.schema import Schema
from scalegp._data.trend import Trend, TrendKind
from scalegp._data.warp import Warp
from scalegp._model import fit_warnings, transforms
from scalegp._model.fitted import KEPT_ROWS, FitRecord, FittedModel
from scalegp._model.staleness import Watch
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Progress
from scalegp._selection.error_bars import ErrorBars, choose_error_bars
from scalegp._selection.fitting import Fit
from scalegp._selection.pooling import with_more_rows
from scalegp._selection.routes import Targets, fit_problem
from scalegp._selection.thresholds import PILOT_ROWS, TUNING
from scalegp.backends import Exact
from scalegp.backends._base import Backend
from scalegp.backends._problem import SAMPLE_ROWS, Problem
from scalegp.kernels import Matern
from scalegp.likelihoods._base import Likelihood, TrainingTargets


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An estimator's arguments, checked. Those that `Problem` has too mean the same there.

    Attributes:
        kernel_is_chosen: Whether the user left it to the fit, even if this one starts warm.
        backend: `None` leaves the choice to the fit.
        known_mean: The mean of y, if the `trend` is "known".
        trend_columns: Those of a "linear" trend, by name or position, if not all.
        censored: The marks (n,) of the rows, if any is censored.
    """

    kernel: Any
    kernel_is_chosen: bool
    backend: Backend | None
    likelihood: Likelihood
    noise: float | None
    trend: TrendKind
    known_mean: float | None
    trend_columns: tuple[int | str, ...] | None
    error_bars: ErrorBars = "uniform"
    transform: str | float | None = None
    censored: np.ndarray | None = None
    optimize: bool
    n_restarts: int
    warm_noise: float | None
    device: torch.device
    seed: int
    verbose: bool | str


def _share_columns(
    schema: Schema, settings: Settings
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The internal axes that have a slope, and the columns of a chosen kernel if not all."""
    every_column = range(schema.n_columns)
    if settings.trend != "linear":
        return (), None
    if settings.trend_columns is None:
        return schema.axes(every_column), None
    listed = [schema.position(column, "mean") for column in settings.trend_columns]
    if len(set(listed)) < len(listed):
        raise ValueError(f"mean={list(settings.trend_columns)} names a column twice.")
    # On the globe the position is always the kernel's too.
    n_kept = 2 if schema.geographic else 0
    others = tuple(column for column in every_column if column not in listed or column < n_kept)
    return schema.axes(listed), others if 0 < len(others) < schema.n_columns else None


def pose_problem(schema: Schema, raw: Rows, settings: Settings, checkpoint: Checkpoint) -> Problem:
    """Standardise the rows, in the way that the likelihood wants."""
    sample = raw.sample(SAMPLE_ROWS, settings.seed)
    scaling = Scaling.of(raw, settings.known_mean, schema.geographic, schema.names)
    axes, kernel_columns = _share_columns(schema, settings)
    if settings.trend == "linear":
        scaling = scaling.about_linear_trend(sample, axes)
    mean_known = settings.trend == "known"
    targets = TrainingTargets(raw, sample, scaling.target, mean_known, settings.optimize)
    observations = settings.likelihood._bind(targets)
    scaling = replace(scaling, target=observations.target, device=settings.device)
    rows = raw.mapped(scaling)
    return Problem(
        rows=rows,
        scaling=scaling,
        trend=Trend.of(settings.trend, rows, axes),
        kernel_columns=kernel_columns,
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


def _error_bars(settings: Settings, is_gaussian: bool) -> ErrorBars:
    """What is left to decide. A kernel that the user named gives the textbook GP."""
    if settings.error_bars != "auto":
        return settings.error_bars
    if not is_gaussian:
        return "uniform"
    if settings.backend is not None and settings.backend.error_bars is not None:
        return cast(ErrorBars, settings.backend.error_bars)
    return "auto" if settings.kernel_is_chosen else "uniform"


class _Warped(NamedTuple):
    """Transformed rows, with a power's zeros censored; and what that adds to their log evidence."""

    targets: Targets
    log_jacobian: float


def _warped(raw: Rows, censored: np.ndarray | None, warp: Warp | None) -> _Warped:
    if warp is None:
        return _Warped(Targets(raw, censored), 0.0)
    log_jacobian, n_zeros = warp.survey(raw)
    if n_zeros or censored is not None:
        require_matrix(raw.count, 1, copies=8, what="Censored rows", remedy="Fit to a sample.")
        y = np.concatenate([rows.y.numpy() for rows in raw.batches(2**16)])
        censored = np.where(y == 0, -1.0, 0.0 if censored is None else censored)
        log_jacobian = float(warp.log_slope(y[censored == 0]).sum())
    return _Warped(Targets(raw.mapped(warp), censored), log_jacobian)


def _choose_warp(schema: Schema, raw: Rows, settings: Settings) -> tuple[Warp | None, list[str]]:
    if settings.transform != "auto":
        return None if settings.transform is None else Warp(settings.transform), []
    censored = settings.censored
    if censored is None:
        sample = raw.sample(PILOT_ROWS, settings.seed)
    else:
        rows = np.random.default_rng(settings.seed).permutation(raw.count)[:PILOT_ROWS]
        sample, censored = raw.reservoir.raw(rows), censored[rows]
    # A given kernel, noise or mean is in the units of a transform that is not yet known.
    trend = "constant" if settings.trend == "known" else settings.trend
    changes: dict[str, Any] = {"noise": None, "known_mean": None, "warm_noise": None}
    pilot = replace(settings, kernel=Matern(1.5), trend=trend, optimize=True, **changes)
    pilot = replace(pilot, n_restarts=0, verbose=False)

    def log_evidence(warp: Warp | None) -> float:
        targets, log_jacobian = _warped(
            ArrayRows(sample.X.numpy(), sample.y.numpy()), censored, warp
        )
        problem = pose_problem(schema, targets.rows, pilot, Checkpoint())
        internal = fit_problem(problem, targets, Exact()).posterior.log_evidence
        return internal + problem.scaling.target.log_jacobian(len(sample.y)) + log_jacobian

    low, high = Extent.of(raw, geographic=False).ranges(schema.n_columns)[-1]
    has_pile = low == 0 and transforms.has_pile_of_zeros(sample.y.numpy())
    warp, reason = transforms.choose_warp(low, high, log_evidence, has_pile)
    return warp, [reason]


def _record(fit: Fit, problem: Problem, log_jacobian: float, advice: str | None) -> FitRecord:
    history = np.array(fit.trace.history or [fit.posterior.log_evidence])
    history += problem.scaling.target.log_jacobian(problem.rows.count) + log_jacobian
    choices = [*fit.choices, *fit.conditioning, *map(fit_warnings.describe_bound, fit.bounds)]
    return FitRecord(fit.trace.converged, history, choices, advice)


def _warnings(model: FittedModel, fit: Fit, problem: Problem, raw: Rows) -> list[Warning]:
    sample = raw.sample(SAMPLE_ROWS, problem.seed)
    texts = fit_warnings.fill_value_warnings(model, raw, sample, model.extent)
    texts += fit.warnings
    texts += fit_warnings.bound_warnings(fit.bounds)
    if model.jitter:
        texts.append(fit_warnings.jitter_warning(model.jitter))
    texts += fit_warnings.flat_fit_warnings(model.posterior, problem.sample)
    found: list[Warning] = [UserWarning(text) for text in texts]
    if not fit.trace.converged:
        found.append(ConvergenceWarning(fit_warnings.unfinished_warning(fit)))
    return found


def fit_model(
    schema: Schema, raw: Rows, settings: Settings, checkpoint: Checkpoint
) -> tuple[FittedModel, list[Warning]]:
    """The model of rows in the user's units, and what to warn about."""
    warp, warp_choices = _choose_warp(schema, raw, settings)
    targets, log_jacobian = _warped(raw, settings.censored, warp)
    is_gaussian = settings.likelihood._conjugate and targets.censored is None
    if settings.error_bars == "local" and not is_gaussian:
        raise ValueError(
            'error_bars="local" cannot be learned from censored rows, which the zeros under a '
            "transform are too. Leave error_bars out."
        )
    raw = targets.rows
    problem = pose_problem(schema, raw, settings, checkpoint)
    fit = fit_problem(problem, targets, settings.backend)
    fit = replace(fit, choices=warp_choices + fit.choices)
    checkpoint.flush()

    posterior = fit.posterior
    needs_sample = is_gaussian and not fit.backend._keeps_rows
    # Hyperparameters that the user set are theirs to judge.
    learned_any = settings.optimize or settings.noise is None
    sample = kept_sample(problem.rows, KEPT_ROWS, settings.seed) if needs_sample else None
    advice = None
    if settings.likelihood._conjugate and settings.transform is None:
        advice = transforms.advice_on(raw.sample(SAMPLE_ROWS, settings.seed).y.numpy())
    wanted = _error_bars(settings, is_gaussian)
    # After a transform, Student's tails would leave y no mean.
    local, choices = choose_error_bars(posterior, sample, wanted, settings.seed, warp is None)
    fit = replace(fit, conditioning=fit.conditioning + choices)
    if wanted == "local" and local is None:
        fit = replace(fit, warnings=fit.warnings + choices)
    model = FittedModel(
        schema=schema,
        posterior=posterior,
        likelihood=fit.likelihood or problem.observations.describe(),
        backend=fit.backend._changed(**posterior.settings(), error_bars=local and "local"),
        extent=Extent.of(raw, schema.geographic),
        record=_record(fit, problem, log_jacobian, advice),
        warp=warp,
        log_jacobian=log_jacobian,
        mean_noise_var=mean_noise_var(raw),
        sample=sample,
        local=local,
        watch=Watch(posterior.count, posterior.count) if learned_any else None,
    )
    return model, _warnings(model, fit, problem, raw)


def add_rows(
    model: FittedModel, raw: Rows, kernel: Any, noise: float | None
) -> tuple[FittedModel, list[str]]:
    """The model given more rows, with its hyperparameters held; and what to warn about.

    `kernel` and `noise` are what a fresh fit would be given.
    """
    (raw, censored), log_jacobian = _warped(raw, None, model.warp)
    if censored is not None:
        raise ValueError(
            "Under a transform, zeros are censored rows, which partial_fit cannot add. Call fit on "
            "all the rows instead; warm_start=True makes that quicker."
        )
    rows = raw.mapped(model.scaling)
    extent = Extent.of(raw, model.schema.geographic)
    posterior = with_more_rows(model.posterior, model.backend, rows)
    new_share = raw.count / posterior.count
    sample = model.sample
    if sample is not None:
        sample = merged_sample(sample, model.posterior.count, rows, KEPT_ROWS)
    updated = replace(
        model,
        posterior=posterior,
        backend=model.backend._changed(**posterior.settings()),
        extent=model.extent.join(extent),
        mean_noise_var=(1 - new_share) * model.mean_noise_var + new_share * mean_noise_var(raw),
        log_jacobian=model.log_jacobian + log_jacobian,
        calibration=None,
        sample=sample,
    )

    found = fit_warnings.added_fill_value_warnings(model, raw, extent)
    if model.calibration is not None:
        found.append("partial_fit cleared the calibration. Calibrate again.")
    if updated.jitter and not model.jitter:
        found.append(fit_warnings.jitter_warning(updated.jitter))
    if model.watch is not None:
        kept = updated.kept_rows or rows.sample(SAMPLE_ROWS, 0)
        watch, staleness = model.watch.after(rows, posterior, kept, kernel, noise)
        updated = replace(updated, watch=watch)
        if staleness is not None:
            found.append(staleness)
    return updated, found
