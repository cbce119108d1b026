"""From raw rows to a `FittedModel`, and from that to one with more rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from scalegp._model import fit_warnings
from scalegp._model.choosing import pose_best
from scalegp._model.cross_validation import n_covered
from scalegp._model.fit_warnings import advice_on
from scalegp._model.fitted import FitRecord, FittedModel
from scalegp._model.preparation import Settings, fit_imputer, warped
from scalegp._model.probabilities import temperature_of_fit
from scalegp._model.staleness import Watch
from scalegp._runtime.progress import Checkpoint
from scalegp._search.error_bars import (
    ErrorBars,
    choose_error_bars,
    reweighted,
    stretch_for_learning,
    stretched,
)
from scalegp._search.fitting import Fit
from scalegp._search.local_scale import LocalScale
from scalegp._search.loop import Found
from scalegp._search.routes import fit_problem
from scalegp._table.encoding import Gaps
from scalegp._table.rows import Rows, kept_sample
from scalegp._table.scaling import Extent, Summary
from scalegp._table.schema import Schema
from scalegp._table.weights import WHOLE_WEIGHTS
from scalegp.backends._problem import SAMPLE_ROWS, Problem
from scalegp.backends._pseudo_observations import KEPT_ROWS
from scalegp.likelihoods._classes import Classes


def _error_bars(asked: ErrorBars, settings: Settings, is_gaussian: bool) -> ErrorBars:
    """What is left to decide. A kernel that the user named gives the textbook GP."""
    if asked != "auto":
        return asked
    if not is_gaussian:
        return "uniform"
    if settings.backend is not None and settings.backend.error_bars is not None:
        return cast(ErrorBars, settings.backend.error_bars)
    return "auto" if settings.kernel_is_chosen else "uniform"


def _stretched(
    asked: ErrorBars, settings: Settings, fit: Fit, problem: Problem
) -> tuple[Fit, float]:
    """Allowing for a chosen kernel's uncertainty; and the factor that its stds now include.

    For classes, that factor is the temperature of their probabilities.
    """
    given = settings.backend
    if isinstance(settings.likelihood, Classes):
        if settings.kernel_is_chosen:
            return fit, temperature_of_fit(fit.pseudo, problem.seed)
        return fit, 1.0 if given is None else given.stretch
    if asked != "auto" or not fit.pseudo.is_gaussian:
        return fit, 1.0
    if not settings.kernel_is_chosen or (given is not None and given.error_bars == "uniform"):
        return fit, 1.0 if given is None else given.stretch
    stretch = stretch_for_learning(problem, fit.pseudo)
    fit = replace(fit, backend=fit.backend._changed(**fit.posterior.settings()))
    return fit if stretch == 1 else stretched(fit, problem, stretch), stretch


def _mean_noise_var(raw: Rows, schema: Schema, if_none: float = 0.0) -> float:
    has_none = raw.reservoir.noise_var is None
    return if_none if has_none else Summary.of(raw, schema.geographic).mean_noise_var


def _record(
    fit: Fit, problem: Problem, log_jacobian: float, advice: str | None, found: Found
) -> FitRecord:
    history = np.array(fit.trace.history or [fit.pseudo.log_evidence])
    history += problem.scaling.target.log_jacobian(problem.rows.count) + log_jacobian
    choices = [*fit.choices, *fit.conditioning, *map(fit_warnings.describe_bound, fit.bounds)]
    return FitRecord(fit.trace.converged, history, choices, advice, search=found.table())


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
    fit: Fit, problem: Problem, wanted: ErrorBars, stretch: float, has_tails: bool
) -> tuple[Fit, LocalScale | None]:
    """The fit with its error bars recorded in its settings, and any local ones."""
    pseudo = fit.pseudo
    backend = fit.backend._changed(**fit.posterior.settings(), error_bars=None, stretch=stretch)
    local, choices = choose_error_bars(pseudo, wanted, problem.seed, has_tails, stretch)
    warnings = fit.warnings + (choices if wanted == "local" and local is None else [])
    if local is not None:
        pseudo, local, more_choices = reweighted(problem, backend, pseudo, local)
        backend = backend._changed(error_bars="local")
        choices += more_choices
    changes: dict[str, Any] = {"conditioning": fit.conditioning + choices, "warnings": warnings}
    return replace(fit, pseudo=pseudo, backend=backend, **changes), local


def fit_model(
    schema: Schema, raw: Rows, settings: Settings, checkpoint: Checkpoint
) -> tuple[FittedModel, list[Warning]]:
    """The model of rows of features in the user's units, and what to warn about."""
    return fit_up_to_error_bars(schema, raw, settings, checkpoint)(settings.error_bars)


def fit_up_to_error_bars(
    schema: Schema, raw: Rows, settings: Settings, checkpoint: Checkpoint, gaps: Gaps | None = None
) -> Callable[[ErrorBars], tuple[FittedModel, list[Warning]]]:
    """Learns the GP, and returns the last step of `fit_model`, which takes its `error_bars`.

    `gaps` is the distribution of the features, if it is known from more rows than these.
    """
    marks = raw.reservoir.censored
    if marks is not None and marks.all() and not np.ptp(marks):
        raise ValueError("Every row is censored on the same side, so nothing fixes y's level.")
    gaps = gaps or fit_imputer(schema, raw, settings.seed)
    known_noise = _mean_noise_var(raw, schema)
    has_exposure = raw.reservoir.exposure is not None
    posed, found = pose_best(schema, raw, gaps, settings, checkpoint)
    problem, raw, gaps, warp, log_jacobian = posed
    is_gaussian = settings.likelihood._conjugate and not problem.is_censored
    if settings.error_bars == "local" and not is_gaussian:
        raise ValueError(
            'error_bars="local" cannot be learned from censored rows, which the zeros under a '
            "transform are too. Leave error_bars out."
        )
    is_weighted = raw.reservoir.noise_share is not None
    if is_weighted and (settings.error_bars == "local" or not is_gaussian):
        raise ValueError(WHOLE_WEIGHTS)

    fit = fit_problem(problem, raw, settings.backend)
    checkpoint.flush()

    if not fit.pseudo.keeps_rows:
        sample = kept_sample(raw.mapped(fit.pseudo.scaled), KEPT_ROWS, settings.seed)
        fit = replace(fit, pseudo=replace(fit.pseudo, rows=sample))
    advice = None
    if settings.likelihood._conjugate and settings.transform is None and warp is None:
        advice = advice_on(raw.sample(SAMPLE_ROWS, settings.seed).y.numpy())
    # Hyperparameters that the user set are theirs to judge.
    learned_any = settings.optimize or settings.noise is None

    def finish(asked: ErrorBars) -> tuple[FittedModel, list[Warning]]:
        wanted = _error_bars(asked, settings, is_gaussian and not is_weighted)
        final, stretch = _stretched(asked, settings, fit, problem)
        # After a transform, Student's tails would leave y no mean.
        final, local = _with_error_bars(final, problem, wanted, stretch, has_tails=warp is None)
        model = FittedModel(
            schema=schema,
            pseudo=final.pseudo,
            backend=final.backend,
            extent=Extent.of(raw, schema.geographic),
            record=_record(final, problem, log_jacobian, advice, found),
            mean_noise_var=known_noise,
            gaps=gaps,
            has_exposure=has_exposure,
            watch=Watch(raw.count, raw.count) if learned_any else None,
            local=local,
            warp=warp,
            log_jacobian=log_jacobian,
        )
        return model, _warnings(model, final, problem, raw)

    return finish


def add_rows(
    model: FittedModel, raw: Rows, kernel: Any, noise: float | None
) -> tuple[FittedModel, list[str]]:
    """The model given more rows, with its hyperparameters held; and what to warn about.

    `kernel` and `noise` are what a fresh fit would be given.
    """
    known_noise = _mean_noise_var(raw, model.schema, model.mean_noise_var)
    has_exposure = model.has_exposure or raw.reservoir.exposure is not None
    model.check_targets(raw.sample(SAMPLE_ROWS, 0) if raw.is_streamed else raw.load())
    model = replace(model, warp=model.warp and model.warp.widened(raw))
    raw, log_jacobian, is_censored = warped(raw, model.warp)
    found = fit_warnings.new_level_warnings(model.schema, raw)
    raw = raw.mapped(model.completed)
    extent = Extent.of(raw, model.schema.geographic)
    may_pool = model.backend._size is not None and model.backend._pooling not in ("none", "copies")
    pseudo = model.pseudo.with_rows(raw, is_censored, may_pool)
    new_share = raw.count / pseudo.count
    updated = replace(
        model.uncalibrated(),
        schema=model.schema.widened(extent),
        pseudo=pseudo,
        backend=model.backend._changed(**pseudo.posterior.settings()),
        extent=model.extent.join(extent),
        mean_noise_var=(1 - new_share) * model.mean_noise_var + new_share * known_noise,
        has_exposure=has_exposure,
        log_jacobian=model.log_jacobian + log_jacobian,
    )

    found += fit_warnings.added_fill_value_warnings(model, raw, extent)
    if model.calibration is not None:
        found.append("partial_fit cleared the calibration. Calibrate again.")
    if updated.jitter and not model.jitter:
        found.append(fit_warnings.jitter_warning(updated.jitter))
    if model.watch is None:
        return updated, found
    # Rows take another form once any is censored.
    is_same_form = pseudo.is_gaussian == model.pseudo.is_gaussian
    earlier = model.watch if is_same_form else replace(model.watch, recent=None)
    rows = raw.mapped(pseudo.scaled)
    watch, staleness = earlier.after(rows, pseudo, partial(n_covered, updated), kernel, noise)
    return replace(updated, watch=watch), found + ([staleness] if staleness else [])
