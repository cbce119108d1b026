"""Scoring a fitted model on rows that it has predicted, and calibrating it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Progress
from scalegp._search.error_bars import choose_error_bars, from_unseen_rows
from scalegp._search.local_scale import LocalScale, Shape
from scalegp._table.dask_rows import PERSIST
from scalegp._table.rows import ArrayRows, Batch, Extras, Rows, Sums, seem_among
from scalegp._validation.calibration import (
    Calibration,
    best_stretch,
    conformal_knots,
    normal_scores,
    rows_needed,
)
from scalegp._validation.hold_out import ANY_ROWS, UNSEEN_ROWS, Scope
from scalegp._validation.report import LEVEL, Report
from scalegp._validation.tally import (
    Grouping,
    Scored,
    by_label,
    by_region,
    by_spread,
    report_of,
    tally,
)
from scalegp.likelihoods._base import Outcomes
from scalegp.likelihoods._predictive import Predictive

_SCORED_AT_ONCE = 2**14
# Arrays with more numbers than this are scored as a stream, like Parquet and Dask.
_STREAMED_FROM = 2**24
_GROUPING_ROWS = 20_000
_USUAL_SHARE = 0.95
# With fewer rows to calibrate on, a map of their errors would be noise.
_SPLIT_FROM = 200
_STRETCH_ROWS = 5000


class Predicted(NamedTuple):
    """Rows in the user's units, with the stationary latent moments (n,), or (n, C) for classes."""

    X: np.ndarray
    y: np.ndarray
    noise_var: np.ndarray
    exposure: np.ndarray
    censored: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    shape: Shape | None = None

    @property
    def extras(self) -> Extras:
        return {"noise_var": self.noise_var, "exposure": self.exposure}

    def take(self, part: slice | np.ndarray) -> "Predicted":
        shape = self.shape and self.shape.take(part)
        return Predicted._make([*(values[part] for values in self[:-1]), shape])

    def of_training(self, model: FittedModel) -> "Predicted":
        """For training rows, whose `noise_var` lies beyond any transform."""
        if model.unasked is None:
            return self
        if model.mean_noise_var:
            return self._replace(noise_var=model.unasked.known_noise(self.y, self.noise_var))
        # It is all the noise of gaps, which is a doubt about the function.
        return self._replace(variance=self.variance + self.noise_var, noise_var=0 * self.noise_var)

    def predictive(self, model: FittedModel) -> Predictive:
        return model.observed(self.mean, self.variance, self.extras, self.shape)

    def residuals(self, model: FittedModel) -> np.ndarray:
        """y minus the mean of an observation."""
        return self.y - self.predictive(model).mean


def predict_rows(model: FittedModel, raw: Batch, verbose: bool | str = False) -> Predicted:
    model.check_targets(raw)
    X = raw.X.numpy()
    mean, variance = model.uniform_latent(X, verbose)
    shape = model.shape(X, mean, variance)
    return Predicted(model.filled(X), *Outcomes.of(raw), mean, variance, shape)


def _chance_beyond(rows: Predicted, predictive: Predictive) -> np.ndarray:
    """For censored rows, the chance (n,) of lying beyond the limit."""
    return np.where(rows.censored < 0, predictive.cdf(rows.y), 1 - predictive.chance_below(rows.y))


def _log_scores(rows: Predicted, predictive: Predictive) -> np.ndarray:
    logs = predictive.log_density(rows.y)
    if not rows.censored.any():
        return logs
    return np.where(rows.censored == 0, logs, np.log(_chance_beyond(rows, predictive).clip(1e-300)))


def _filled_in(rows: Predicted, predictive: Predictive) -> np.ndarray:
    """y, with each censored value drawn from beyond its limit."""
    if not rows.censored.any():
        return rows.y
    is_below = rows.censored < 0
    share = np.random.default_rng([len(rows.y), 12]).random(len(rows.y))
    in_tail = share * _chance_beyond(rows, predictive)
    drawn = predictive.quantile(np.where(is_below, in_tail, 1 - in_tail).clip(1e-9, 1 - 1e-9))
    drawn = np.where(is_below, np.minimum(drawn, rows.y), np.maximum(drawn, rows.y))
    return np.where(rows.censored == 0, rows.y, drawn)


def _score_chunk(model: FittedModel, rows: Predicted) -> Scored:
    predictive = rows.predictive(model)
    scored = Scored.of(_filled_in(rows, predictive), predictive)
    return scored._replace(nll=-_log_scores(rows, predictive)) if rows.censored.any() else scored


def _score(model: FittedModel, rows: Predicted) -> Scored:
    chunks = [_score_chunk(model, rows.take(part)) for part in spans(len(rows.y), _SCORED_AT_ONCE)]
    return Scored(*map(np.concatenate, zip(*chunks, strict=True)))


def _relevance(model: FittedModel, X: np.ndarray) -> np.ndarray:
    """How many length scales one unit of each column spans."""
    steps = 1e-3 * X.std(0)
    start = model.coordinates(X[:1])
    moved = model.coordinates(X[0] + np.diag(steps))
    # A cut through a code or a level's number would mean nothing to the user.
    is_amount = [feature.role in ("number", "straight") for feature in model.schema.features]
    return is_amount * np.linalg.norm(moved - start, axis=1) / np.where(steps > 0, steps, 1)


def are_labels(groups: Any) -> bool:
    """Whether the user's `groups` is a label for each row, and not a way to make groups."""
    return not (groups is None or isinstance(groups, str))


def require_order_for_labels(rows: Rows, labels: Any) -> None:
    """Raise if the user's argument `labels` has one for each row, and the rows have no order."""
    if np.ndim(labels) > 0 and not rows.ordered:
        raise ValueError(f"These rows have no fixed order in which to label them. {PERSIST}")


def _groupings(model: FittedModel, X: np.ndarray, scored: Scored, groups: Any) -> list[Grouping]:
    if are_labels(groups) or groups not in (None, "spread", "region"):
        return [by_label(groups, len(X))]
    groupings: list[Grouping] = []
    if groups != "region":
        groupings.append(by_spread(scored.width))
    if groups != "spread":
        groupings.append(by_region(X, model.schema, _relevance(model, X)))
    return groupings


def report_on(
    model: FittedModel, rows: Predicted, groups: Any, scope: Scope, residuals: np.ndarray | None
) -> Report:
    scored = _score(model, rows)
    groupings = _groupings(model, rows.X, scored, groups)
    sums = tally(scored, rows.X, groupings, rows.y[0])
    scope = replace(scope, advice=model.record.advice)
    return report_of(sums, groupings, model.calibration is not None, scope, residuals)


def _tally_chunk(
    model: FittedModel, groupings: Sequence[Grouping], origin: float, batch: Batch
) -> Sums:
    rows = predict_rows(model, batch)
    return tuple(map(as_tensor, tally(_score(model, rows), rows.X, groupings, origin)))


def evaluate(model: FittedModel, rows: Rows, groups: Any, verbose: bool | str) -> Report:
    """The report on held-out rows. A large table is never held whole, unless it has labels."""
    require_order_for_labels(rows, groups)
    scope = UNSEEN_ROWS if model.likelihood._conjugate else ANY_ROWS
    is_small = isinstance(rows, ArrayRows) and rows.X.size <= _STREAMED_FROM
    if is_small or are_labels(groups):
        predicted = predict_rows(model, rows.load(), verbose)
        return report_on(model, predicted, groups, scope, predicted.residuals(model))
    sample = predict_rows(model, rows.sample(_GROUPING_ROWS, seed=0))
    groupings = _groupings(model, sample.X, _score(model, sample), groups)
    of_chunk = partial(_tally_chunk, model, groupings, sample.y[0])
    with Progress(verbose).stage("Scoring", rows.count, "row") as tick:
        sums = rows.map_add(of_chunk, 2**16, tick)
    scope = replace(scope, advice=model.record.advice)
    is_calibrated = model.calibration is not None
    return report_of([part.numpy() for part in sums], groupings, is_calibrated, scope)


def seem_fitted(model: FittedModel, raw: Batch) -> bool:
    """Whether these seem to be training rows. In the fit they had other codes and no gaps."""
    if model.pseudo.kept_rows is None:
        return False
    features = enumerate(model.schema.features)
    is_complete = ~raw.X.isnan().any(0)
    plain = [i for i, one in features if not one.is_learned and is_complete[i]]
    return seem_among(
        model.to_internal(raw), model.pseudo.kept_rows, list(model.schema.axes(plain))
    )


def _with_local(model: FittedModel, local: LocalScale | None) -> FittedModel:
    return model if local is None else replace(model, local=replace(local, is_calibrations=True))


def may_become_local(model: FittedModel) -> bool:
    """Whether `calibrate` should try local error bars, as the fit has not made any."""
    return model.local is None and model.pseudo.is_gaussian


def with_map_of_own_errors(model: FittedModel, sample: Batch | None) -> FittedModel:
    """With local error bars from its training rows, if they help. It may need a `sample`."""
    pseudo = model.pseudo if sample is None else replace(model.pseudo, rows=sample)
    local, _ = choose_error_bars(pseudo, "auto", 0, model.warp is None)
    return _with_local(model, local)


def calibrated_on_unseen(model: FittedModel, raw: Batch, verbose: bool | str) -> FittedModel:
    """The guarantee needs scores that a map of the errors has not seen, so that takes half."""
    rows = predict_rows(model, raw, verbose)
    order = np.random.default_rng([len(rows.y), 4]).permutation(len(rows.y))
    for_map, for_scores = np.array_split(order, 2)
    if may_become_local(model) and len(rows.y) >= _SPLIT_FROM and not rows.censored.any():
        half, target = rows.take(for_map), model.target
        y = half.y if model.warp is None else model.warp.forward(half.y)
        known = model.warp.noise_var(half.y, half.noise_var) if model.warp else half.noise_var
        std = np.sqrt(half.variance + model.noise + known + 1e-30 * target.variance_unit)
        moments = (y - half.mean) / std, target.forward(half.mean), std / target.scale
        X = model.scaling.encode(as_tensor(half.X))
        local = from_unseen_rows(model.prior.covariance, X, *moments, model.warp is None)
        if local is not None:
            model, rows = _with_local(model, local), rows.take(for_scores)
            rows = rows._replace(shape=model.shape(rows.X, rows.mean, rows.variance))
    return calibrated(model, rows, n_rows=len(raw.y), held_out=True)


def calibrated(
    model: FittedModel, rows: Predicted, *, n_rows: int, held_out: bool, excluded: str | None = None
) -> FittedModel:
    """The model with its distribution fitted to the errors at `rows`. See `Calibration`."""
    if len(rows.y) < rows_needed(LEVEL):
        raise ValueError(
            f"Calibrating 95% intervals takes at least {rows_needed(LEVEL)} rows, and there are "
            f"{len(rows.y)}."
        )

    def stretched(rows: Predicted, stretch: float) -> Predictive:
        shape = (rows.shape or Shape.uniform(len(rows.y))).times(stretch)
        return model.with_shape(rows.mean, rows.variance, rows.extras, shape)

    some = rows.take(slice(None, None, max(len(rows.y) // _STRETCH_ROWS, 1)))
    stretch = best_stretch(lambda factor: _log_scores(some, stretched(some, factor)).mean())

    def scores_of(part: Predicted) -> np.ndarray:
        predictive = stretched(part, stretch)
        return normal_scores(predictive, _filled_in(part, predictive))

    parts = spans(len(rows.y), _SCORED_AT_ONCE)
    scores = np.concatenate([scores_of(rows.take(part)) for part in parts])
    usual_std = float(np.quantile(model.uniform_std(rows.variance), _USUAL_SHARE))
    calibration = Calibration(
        stretch,
        conformal_knots(scores),
        n_scores=len(scores),
        n_rows=n_rows,
        held_out=held_out,
        excluded=excluded,
        usual_std=None if held_out else usual_std,
    )
    return replace(model, calibration=calibration)
