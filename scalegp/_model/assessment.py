"""Scoring a fitted model on rows that it has predicted, and calibrating it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scalegp._data.dask_rows import PERSIST
from scalegp._data.rows import ArrayRows, Batch, Rows, Sums
from scalegp._data.samples import seem_among
from scalegp._evaluation.conformal import Calibration
from scalegp._evaluation.folds import Folds
from scalegp._evaluation.groups import ByLabel, ByRegion, BySpread, Grouping
from scalegp._evaluation.report import LEVEL, Report
from scalegp._evaluation.scope import ANY_ROWS, UNSEEN_ROWS, Scope
from scalegp._evaluation.tally import Scored, report_of, tally
from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Progress
from scalegp._selection.local_scale import Shape
from scalegp.likelihoods._predictive import Predictive

_SCORED_AT_ONCE = 2**14
# Arrays with more numbers than this are scored as a stream, like Parquet and Dask.
_STREAMED_FROM = 2**24
_GROUPING_ROWS = 20_000
_USUAL_SHARE = 0.95


class Predicted(NamedTuple):
    """Rows in the user's units, with the stationary latent moments and the known noise of each."""

    X: np.ndarray
    y: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    known_noise: np.ndarray
    censored: np.ndarray
    shape: Shape | None = None

    def take(self, part: slice) -> "Predicted":
        shape = self.shape and Shape(*(values[part] for values in self.shape))
        return Predicted._make([*(values[part] for values in self[:-1]), shape])

    def predictive(self, model: FittedModel) -> Predictive:
        return model.observed(self.mean, self.variance, self.known_noise, self.shape)

    def residuals(self, model: FittedModel) -> np.ndarray:
        """y minus the mean of an observation."""
        return self.y - self.predictive(model).mean


def predict_rows(model: FittedModel, raw: Batch, verbose: bool | str = False) -> Predicted:
    model.check_targets(raw)
    X = raw.X.numpy()
    mean, variance = model.uniform_latent(X, verbose)
    return Predicted(
        model.filled(X),
        raw.y.numpy(),
        mean,
        variance,
        raw.noise_var.numpy(),
        np.zeros(len(X)),
        model.shape(X, mean, variance),
    )


def _filled_in(rows: Predicted, predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """y with each censored value drawn from beyond its limit; and the chance of lying there."""
    is_below = rows.censored < 0
    below_limit = predictive.chance_below(rows.y)
    chance = np.where(is_below, predictive.cdf(rows.y), 1 - below_limit)
    share = np.random.default_rng([len(rows.y), 12]).random(len(rows.y))
    level = np.where(is_below, 0.0, below_limit) + share * chance
    drawn = predictive.quantile(level.clip(1e-9, 1 - 1e-9))
    drawn = np.where(is_below, np.minimum(drawn, rows.y), np.maximum(drawn, rows.y))
    return np.where(rows.censored == 0, rows.y, drawn), chance


def _score_chunk(model: FittedModel, rows: Predicted) -> Scored:
    predictive = rows.predictive(model)
    if rows.censored.any():
        y, chance = _filled_in(rows, predictive)
        scored = _score_chunk(model, rows._replace(y=y, censored=0 * rows.censored))
        nll = np.where(rows.censored == 0, scored.nll, -np.log(chance.clip(1e-300)))
        return scored._replace(nll=nll)
    if model.calibration is None:
        return Scored.of(rows.y, predictive, predictive.interval(LEVEL))
    expected_error = model.expected_error(rows.X, predictive)
    interval = model.calibrated_interval(predictive, expected_error, LEVEL)
    least_level = model.calibration.least_level(predictive.distance(rows.y) / expected_error)
    return Scored.of(rows.y, predictive, interval, least_level)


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
        return [ByLabel.of(groups, len(X))]
    groupings: list[Grouping] = []
    if groups != "region":
        groupings.append(BySpread.of(scored.width))
    if groups != "spread":
        groupings.append(ByRegion.of(X, model.schema.labels, _relevance(model, X)))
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


def evaluate(
    model: FittedModel, rows: Rows, censored: np.ndarray | None, groups: Any, verbose: bool | str
) -> Report:
    """The report on held-out rows. A large table is never held whole, unless it has labels."""
    require_order_for_labels(rows, groups)
    scope = UNSEEN_ROWS if model.likelihood._conjugate else ANY_ROWS
    is_small = isinstance(rows, ArrayRows) and rows.X.size <= _STREAMED_FROM
    if is_small or are_labels(groups) or censored is not None:
        predicted = predict_rows(model, rows.load(), verbose)
        if censored is not None:
            predicted = predicted._replace(censored=censored)
        return report_on(model, predicted, groups, scope, predicted.residuals(model))
    sample = predict_rows(model, rows.sample(_GROUPING_ROWS, seed=0))
    groupings = _groupings(model, sample.X, _score(model, sample), groups)
    of_chunk = partial(_tally_chunk, model.without_sample(), groupings, sample.y[0])
    with Progress(verbose).stage("Scoring", rows.count, "row") as tick:
        sums = rows.map_add(of_chunk, 2**16, tick)
    scope = replace(scope, advice=model.record.advice)
    is_calibrated = model.calibration is not None
    return report_of([part.numpy() for part in sums], groupings, is_calibrated, scope)


def seem_fitted(model: FittedModel, raw: Batch) -> bool:
    """Whether these seem to be training rows. In the fit they had other codes and no gaps."""
    if model.kept_rows is None:
        return False
    features = enumerate(model.schema.features)
    is_complete = ~raw.X.isnan().any(0)
    plain = [i for i, one in features if not one.is_learned and is_complete[i]]
    return seem_among(model.to_internal(raw), model.kept_rows, list(model.schema.axes(plain)))


def calibrated(
    model: FittedModel,
    rows: Predicted,
    *,
    held_out: bool,
    folds: Folds | None = None,
    barred: str | None = None,
) -> FittedModel:
    """The model with its intervals fitted to the errors at `rows`. See `Calibration`."""
    predictive = rows.predictive(model)
    y = _filled_in(rows, predictive)[0] if rows.censored.any() else rows.y
    errors = predictive.distance(y) / predictive.uniform.scale
    calibration = Calibration.fit(model.coordinates(rows.X), errors, held_out=held_out, folds=folds)
    usual_std = None if held_out else float(np.quantile(predictive.uniform.scale, _USUAL_SHARE))
    return replace(model, calibration=replace(calibration, barred=barred, usual_std=usual_std))
