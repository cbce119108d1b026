"""Scoring a fitted regressor on held-out rows or by leave-one-out, and calibrating it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from scalegp._data.dask_arrays import PERSIST
from scalegp._data.rows import ArrayRows, Batch, Rows, Sums
from scalegp._estimator.predictions import Predictor
from scalegp._evaluation.conformal import Calibration
from scalegp._evaluation.groups import ByLabel, ByRegion, BySpread, Grouping
from scalegp._evaluation.report import LEVEL, Report
from scalegp._evaluation.tally import Scored, report_of, tally
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Progress
from scalegp._runtime.threads import serial_blas
from scalegp.likelihoods._predictive import Predictive

_SCORED_AT_ONCE = 2**14
# Arrays with more numbers than this are scored as a stream, like Parquet and Dask.
_STREAMED_FROM = 2**24
_GROUPING_ROWS = 20_000


class Predicted(NamedTuple):
    """Rows in the user's units, with the latent moments and the known noise of each."""

    X: np.ndarray
    y: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    known: np.ndarray

    def predictive(self, predictor: Predictor) -> Predictive:
        return predictor.observed(self.mean, self.variance, self.known)


def predict_rows(predictor: Predictor, batch: Batch, verbose: bool | str = False) -> Predicted:
    X, y, known = (part.numpy() for part in batch)
    predictor.check_targets(batch.y)
    return Predicted(X, y, *predictor.latent(X, verbose), known)


@torch.no_grad()
def leave_out(predictor: Predictor, rows: Batch | None) -> Predicted:
    """Each of `rows`, in internal units, or of the posterior's own, predicted from all others."""
    posterior, scaling = predictor.posterior, predictor.scaling
    if posterior.count <= max(posterior.prior.trend.size, 1):
        raise ValueError("Leave-one-out needs more training rows than the mean has coefficients.")
    with serial_blas():
        mean, variance = posterior.leave_one_out(rows)
    rows = posterior.training_rows if rows is None else rows
    assert rows is not None
    unit, centre = scaling.y_scale, scaling.y_centre
    latent = (variance - posterior.prior.noise_of(rows)).clamp_min(0)
    moments = mean * unit + centre, latent * unit**2, rows.noise_var * unit**2
    parts = scaling.decode(rows.X), rows.y * unit + centre, *moments
    return Predicted(*(part.cpu().numpy() for part in parts))


def _score(predictor: Predictor, rows: Predicted) -> Scored:
    def score(part: slice) -> Scored:
        some = Predicted(*(values[part] for values in rows))
        predictive, calibration = some.predictive(predictor), predictor.calibration
        if calibration is None:
            return Scored.of(some.y, predictive, predictive.interval(LEVEL))
        unit = predictor.local_unit(some.X, predictive)
        least_level = calibration.least_level(np.abs(some.y - predictive.mean) / unit)
        return Scored.of(some.y, predictive, predictor.around(predictive, unit, LEVEL), least_level)

    parts = [score(part) for part in spans(len(rows.y), _SCORED_AT_ONCE)]
    return Scored(*map(np.concatenate, zip(*parts, strict=True)))


def _relevance(predictor: Predictor, X: np.ndarray) -> np.ndarray:
    """How many length scales one unit of each column spans."""
    steps = 1e-3 * X.std(0)
    points = predictor.points(X[0] + np.vstack([0 * steps, np.diag(steps)]))
    return np.linalg.norm(points[1:] - points[0], axis=1) / np.where(steps > 0, steps, 1)


def _groupings(predictor: Predictor, X: np.ndarray, scored: Scored, groups: Any) -> list[Grouping]:
    kinds = ["spread", "region"] if groups is None else [groups] if isinstance(groups, str) else []
    if not kinds or kinds[0] not in ("spread", "region"):
        return [ByLabel.of(groups, len(X))]
    names = list(predictor.scaling.names or (f"x{column}" for column in range(X.shape[1])))
    groupings: list[Grouping] = [BySpread.of(scored.width)] if "spread" in kinds else []
    if "region" in kinds:
        groupings.append(ByRegion.of(X, names, _relevance(predictor, X)))
    return groupings


def report_on(predictor: Predictor, rows: Predicted, groups: Any) -> Report:
    scored = _score(predictor, rows)
    groupings = _groupings(predictor, rows.X, scored, groups)
    sums = tally(scored, rows.X, groupings, rows.y[0])
    return report_of(sums, groupings, predictor.calibration is not None)


def _tally(
    predictor: Predictor, groupings: Sequence[Grouping], origin: float, batch: Batch
) -> Sums:
    rows = predict_rows(predictor, batch)
    return tuple(map(as_tensor, tally(_score(predictor, rows), rows.X, groupings, origin)))


def evaluate(predictor: Predictor, rows: Rows, groups: Any, verbose: bool | str) -> Report:
    """The report on held-out rows. A large table is never held whole, unless it has labels."""
    labelled = not (groups is None or isinstance(groups, str))
    if labelled and not rows.ordered:
        raise ValueError(f"These rows have no fixed order in which to label them. {PERSIST}")
    if labelled or (isinstance(rows, ArrayRows) and rows.X.size <= _STREAMED_FROM):
        return report_on(predictor, predict_rows(predictor, rows.load(), verbose), groups)
    sample = predict_rows(predictor, rows.sample(_GROUPING_ROWS, seed=0))
    groupings = _groupings(predictor, sample.X, _score(predictor, sample), groups)
    with Progress(verbose).stage("Scoring", rows.count, "row") as tick:
        sums = rows.map_add(partial(_tally, predictor, groupings, sample.y[0]), 2**16, tick)
    return report_of([part.numpy() for part in sums], groupings, predictor.calibration is not None)


def calibration_from(predictor: Predictor, rows: Predicted, *, held_out: bool) -> Calibration:
    predictive = rows.predictive(predictor)
    errors = np.abs(rows.y - predictive.mean) / predictive.scale
    return Calibration.fit(predictor.points(rows.X), errors, held_out=held_out)
