"""From raw rows to a `FittedModel`, and from that to one with more rows."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from scalegp._data.extent import Extent
from scalegp._data.gaps import Gaps
from scalegp._data.rows import Batch, Rows
from scalegp._data.samples import kept_sample, merged_sample
from scalegp._data.schema import Schema
from scalegp._data.summary import Summary
from scalegp._model import fit_warnings
from scalegp._model.advice import advice_on
from scalegp._model.fitted import KEPT_ROWS, FitRecord, FittedModel
from scalegp._model.settings import Settings, pose_problem
from scalegp._model.staleness import Watch
from scalegp._model.tables import filled_rows, law_of_gaps, with_noise_of_gaps
from scalegp._model.transforms import choose_warp, warped
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._selection.error_bars import ErrorBars, choose_error_bars
from scalegp._selection.fitting import Fit
from scalegp._selection.local_scale import LocalScale
from scalegp._selection.pooling import with_more_rows
from scalegp._selection.routes import fit_problem
from scalegp._selection.uneven_noise import reweighted
from scalegp.backends._problem import SAMPLE_ROWS, Problem


def _error_bars(settings: Settings, is_gaussian: bool) -> ErrorBars:
    """What is left to decide. A kernel that the user named gives the textbook GP."""
    if settings.error_bars == "local" and not is_gaussian:
        raise ValueError(
            'error_bars="local" cannot be learned from censored rows, which the zeros under a '
            "transform are too. Leave error_bars out."
        )
    if settings.error_bars != "auto":
        return settings.error_bars
    if not is_gaussian:
        return "uniform"
    if settings.backend is not None and settings.backend.error_bars is not None:
        return cast(ErrorBars, settings.backend.error_bars)
    return "auto" if settings.kernel_is_chosen else "uniform"


def _mean_noise_var(raw: Rows, schema: Schema, if_none: float = 0.0) -> float:
    has_none = raw.reservoir.noise_var is None
    return if_none if has_none else Summary.of(raw, schema.geographic).mean_noise_var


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
    texts += fit_warnings.flat_fit_warnings(model, sample, problem.sample)
    found: list[Warning] = [UserWarning(text) for text in texts]
    if not fit.trace.converged:
        found.append(ConvergenceWarning(fit_warnings.unfinished_warning(fit)))
    return found


def _with_error_bars(
    fit: Fit, problem: Problem, sample: Batch | None, wanted: ErrorBars, has_tails: bool
) -> tuple[Fit, LocalScale | None]:
    """The fit with its error bars recorded in its settings, and any local ones."""
    posterior = fit.posterior
    backend = fit.backend._changed(**posterior.settings(), error_bars=None)
    local, choices = choose_error_bars(posterior, sample, wanted, problem.seed, has_tails)
    warnings = fit.warnings + (choices if wanted == "local" and local is None else [])
    if local is not None:
        posterior, local, more_choices = reweighted(problem, backend, posterior, local)
        backend = backend._changed(error_bars="local")
        choices += more_choices
    changes: dict[str, Any] = {"conditioning": fit.conditioning + choices, "warnings": warnings}
    return replace(fit, posterior=posterior, backend=backend, **changes), local


def fit_model(
    schema: Schema, raw: Rows, settings: Settings, checkpoint: Checkpoint, gaps: Gaps | None = None
) -> tuple[FittedModel, list[Warning]]:
    """The model of rows of features in the user's units, and what to warn about.

    `gaps` is the law of the features, if it is known from more rows than these.
    """
    gaps = gaps or law_of_gaps(schema, raw, settings.seed)
    warp, warp_choices = choose_warp(schema, filled_rows(schema, raw, gaps), settings)
    targets, log_jacobian = warped(raw, settings.censored, warp)
    is_gaussian = settings.likelihood._conjugate and targets.censored is None
    if is_gaussian:
        gaps = with_noise_of_gaps(schema, targets.rows, gaps, settings.seed)
    known_noise = _mean_noise_var(raw, schema)
    raw = filled_rows(schema, targets.rows, gaps)
    targets = targets._replace(rows=raw)
    wanted = _error_bars(settings, is_gaussian)

    problem = pose_problem(schema, raw, settings, checkpoint)
    fit = fit_problem(problem, targets, settings.backend)
    fit = replace(fit, choices=warp_choices + fit.choices)
    checkpoint.flush()

    needs_sample = is_gaussian and fit.posterior.some_rows(1) is None
    sample = kept_sample(problem.rows, KEPT_ROWS, settings.seed) if needs_sample else None
    # After a transform, Student's tails would leave y no mean.
    fit, local = _with_error_bars(fit, problem, sample, wanted, has_tails=warp is None)
    advice = None
    if settings.likelihood._conjugate and settings.transform is None:
        advice = advice_on(raw.sample(SAMPLE_ROWS, settings.seed).y.numpy())
    # Hyperparameters that the user set are theirs to judge.
    learned_any = settings.optimize or settings.noise is None
    model = FittedModel(
        schema=schema,
        posterior=fit.posterior,
        likelihood=fit.likelihood or problem.observations.describe(),
        backend=fit.backend,
        extent=Extent.of(raw, schema.geographic),
        record=_record(fit, problem, log_jacobian, advice),
        mean_noise_var=known_noise,
        gaps=gaps,
        sample=sample,
        watch=Watch(raw.count, raw.count) if learned_any else None,
        local=local,
        warp=warp,
        log_jacobian=log_jacobian,
    )
    return model, _warnings(model, fit, problem, raw)


def add_rows(
    model: FittedModel, raw: Rows, kernel: Any, noise: float | None
) -> tuple[FittedModel, list[str]]:
    """The model given more rows, with its hyperparameters held; and what to warn about.

    `kernel` and `noise` are what a fresh fit would be given.
    """
    (raw, censored), log_jacobian = warped(raw, None, model.warp)
    if censored is not None:
        raise ValueError(
            "Under a transform, zeros are censored rows, which partial_fit cannot add. Call fit on "
            "all the rows instead; warm_start=True makes that quicker."
        )
    known_noise = _mean_noise_var(raw, model.schema, model.mean_noise_var)
    found = fit_warnings.new_level_warnings(model.schema, raw)
    raw = raw.mapped(model.completed)
    rows = raw.mapped(model.scaling)
    extent = Extent.of(raw, model.schema.geographic)
    posterior = with_more_rows(model.posterior, model.backend, rows)
    new_share = raw.count / posterior.count
    sample = model.sample
    if sample is not None:
        sample = merged_sample(sample, model.posterior.count, rows, KEPT_ROWS)
    updated = replace(
        model.uncalibrated(),
        schema=model.schema.widened(extent),
        posterior=posterior,
        backend=model.backend._changed(**posterior.settings()),
        extent=model.extent.join(extent),
        mean_noise_var=(1 - new_share) * model.mean_noise_var + new_share * known_noise,
        log_jacobian=model.log_jacobian + log_jacobian,
        sample=sample,
    )

    found += fit_warnings.added_fill_value_warnings(model, raw, extent)
    if model.calibration is not None:
        found.append("partial_fit cleared the calibration. Calibrate again.")
    if updated.jitter and not model.jitter:
        found.append(fit_warnings.jitter_warning(updated.jitter))
    if model.watch is not None:
        kept = updated.sample or posterior.some_rows(SAMPLE_ROWS) or rows.sample(SAMPLE_ROWS, 0)
        watch, staleness = model.watch.after(rows, posterior, kept, kernel, noise)
        updated = replace(updated, watch=watch)
        if staleness is not None:
            found.append(staleness)
    return updated, found
