"""Scoring a fitted model on rows that it has predicted."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Progress
from scalegp._search.local_scale import Shape
from scalegp._table.dask_rows import PERSIST
from scalegp._table.rows import ArrayRows, Batch, Extras, Rows, Sums
from scalegp._validation.hold_out import ANY_ROWS, UNSEEN_ROWS, Scope
from scalegp._validation.report import Report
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

    def chunks(self) -> list["Predicted"]:
        return [self.take(part) for part in spans(len(self.y), _SCORED_AT_ONCE)]

    def _chance_beyond(self, predictive: Predictive) -> np.ndarray:
        """For censored rows, the chance (n,) of lying beyond the limit."""
        above = 1 - predictive.chance_below(self.y)
        return np.where(self.censored < 0, predictive.cdf(self.y), above)

    def log_scores(self, predictive: Predictive) -> np.ndarray:
        logs = predictive.log_density(self.y)
        if not self.censored.any():
            return logs
        of_censored = np.log(self._chance_beyond(predictive).clip(1e-300))
        return np.where(self.censored == 0, logs, of_censored)

    def filled_in(self, predictive: Predictive) -> np.ndarray:
        """y, with each censored value drawn from beyond its limit."""
        if not self.censored.any():
            return self.y
        is_below = self.censored < 0
        share = np.random.default_rng([len(self.y), 12]).random(len(self.y))
        in_tail = share * self._chance_beyond(predictive)
        drawn = predictive.quantile(np.where(is_below, in_tail, 1 - in_tail).clip(1e-9, 1 - 1e-9))
        drawn = np.where(is_below, np.minimum(drawn, self.y), np.maximum(drawn, self.y))
        return np.where(self.censored == 0, self.y, drawn)


def predict_rows(model: FittedModel, raw: Batch, verbose: bool | str = False) -> Predicted:
    model.check_targets(raw)
    X = raw.X.numpy()
    return Predicted(model.filled(X), *Outcomes.of(raw), *model.latent(X, verbose))


def _score(model: FittedModel, rows: Predicted) -> Scored:
    chunks = []
    for chunk in rows.chunks():
        predictive = chunk.predictive(model)
        y, log_scores = chunk.filled_in(predictive), chunk.log_scores(predictive)
        chunks.append(Scored.of(y, predictive, log_scores))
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


def _report(
    model: FittedModel, sums: list[np.ndarray], groupings: list[Grouping], scope: Scope
) -> Report:
    scope = replace(scope, advice=model.record.advice)
    return report_of(sums, groupings, model.calibration is not None, scope)


def report_on(
    model: FittedModel, rows: Predicted, groups: Any, scope: Scope, residuals: np.ndarray | None
) -> Report:
    scored = _score(model, rows)
    groupings = _groupings(model, rows.X, scored, groups)
    report = _report(model, tally(scored, rows.X, groupings, rows.y[0]), groupings, scope)
    return replace(report, residuals=residuals)


def _tally_chunk(
    model: FittedModel, groupings: list[Grouping], origin: float, batch: Batch
) -> Sums:
    rows = predict_rows(model, batch)
    return tuple(map(as_tensor, tally(_score(model, rows), rows.X, groupings, origin)))


def scope_of_unseen_rows(model: FittedModel) -> Scope:
    return UNSEEN_ROWS if model.likelihood._conjugate else ANY_ROWS


def evaluate(model: FittedModel, rows: Rows, groups: Any, verbose: bool | str) -> Report:
    """The report on held-out rows. A large table is never held whole, unless it has labels."""
    require_order_for_labels(rows, groups)
    scope = scope_of_unseen_rows(model)
    is_small = isinstance(rows, ArrayRows) and rows.X.size <= _STREAMED_FROM
    if is_small or are_labels(groups):
        predicted = predict_rows(model, rows.load(), verbose)
        residuals = predicted.y - predicted.predictive(model).mean
        return report_on(model, predicted, groups, scope, residuals)
    sample = predict_rows(model, rows.sample(_GROUPING_ROWS, seed=0))
    groupings = _groupings(model, sample.X, _score(model, sample), groups)
    of_chunk = partial(_tally_chunk, model, groupings, sample.y[0])
    with Progress(verbose).stage("Scoring", rows.count, "row") as tick:
        sums = rows.map_add(of_chunk, 2**16, tick)
    return _report(model, [part.numpy() for part in sums], groupings, scope)
