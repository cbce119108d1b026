"""Training rows predicted without themselves, and without whatever is held out with them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from scalegp._model import assessment
from scalegp._model.assessment import Predicted
from scalegp._model.fitted import FittedModel
from scalegp._runtime.devices import serial_blas
from scalegp._runtime.memory import require_matrix
from scalegp._search.clusters import cluster_labels
from scalegp._search.local_scale import Usable
from scalegp._table.rows import ArrayRows, Batch, Extras, Rows, distinct_places_of
from scalegp._validation.hold_out import HoldOut, Scope, check_hold_out, scope_of_single_rows
from scalegp._validation.report import Report
from scalegp._validation.tally import by_label
from scalegp.backends._pseudo_observations import KEPT_ROWS
from scalegp.likelihoods._base import Outcomes
from scalegp.likelihoods._quadrature import Normal


@dataclass(frozen=True, eq=False)
class LeftOut:
    """The result of leaving rows out.

    Attributes:
        rows: Those that could be predicted.
        is_scored: A mask of them among the rows that were asked for.
        is_in_order: Whether those are the user's rows in their order, and no sample or stream.
    """

    rows: Predicted
    is_scored: np.ndarray
    is_in_order: bool
    scope: Scope

    def among(self, was_asked: np.ndarray) -> "LeftOut":
        """For a longer table, in which this mask marks the rows that were asked for."""
        if not self.is_in_order or was_asked.sum() != len(self.is_scored):
            return self
        is_scored = was_asked.copy()
        is_scored[was_asked] = self.is_scored
        return replace(self, is_scored=is_scored)


def _in_user_units(model: FittedModel, rows: Batch, latent: Normal, usable: Usable) -> Predicted:
    """From training rows, their internal latent moments (n, C), and the errors they may go by."""
    if model.schema.classes is None:
        latent = Normal(latent.mean[:, 0], latent.variance[:, 0])
    outcomes = Outcomes.of(model.pseudo.observed(rows))
    y, censored = model.from_latent_scale(outcomes.y), outcomes.censored
    if model.warp is not None and model.unasked is None:
        # For the user, a 0 is an exact value.
        censored = censored * (y > 0)
    variance = latent.variance.clip(0) * model.target.variance_unit
    if rows.noise_share is not None:
        # A weighted row is scored with its own noise, while a prediction adds the model's.
        variance = variance + (rows.noise_share.cpu().numpy() - 1) * model.noise
    X, mean = model.scaling.decode(rows.X).cpu().numpy(), model.target.inverse(latent.mean)
    found = Predicted(X, *outcomes._replace(y=y, censored=censored), mean, variance)
    found = found.of_training(model)
    return found._replace(shape=model.shape(X, mean, found.variance, usable))


def n_covered(model: FittedModel, rows: Batch) -> int:
    """How many of these training rows their leave-one-out 95% intervals take in, or may."""
    if model.schema.classes is not None:
        return len(rows.y)
    left_out = _in_user_units(model, rows, model.pseudo.leave_one_out(rows), "others")
    predictive, y = left_out.predictive(model), left_out.y
    is_too_low = (predictive.cdf(y) < 0.025) & (left_out.censored <= 0)
    is_too_high = (predictive.chance_below(y) > 0.975) & (left_out.censored >= 0)
    return int((~is_too_low & ~is_too_high).sum())


def _singly(model: FittedModel, given: Rows | None) -> LeftOut:
    """Each of the training rows `given`, or else of the kept ones, from all others."""
    rows = None
    if given is not None:
        rows = given.sample(KEPT_ROWS, 0) if given.is_streamed else given.load()
    kept = model.pseudo.kept_rows
    scored = rows or kept
    if scored is None:
        raise ValueError(
            f'A saved or pickled "{model.backend.name}" model keeps no rows. Pass the training '
            "rows to loo(X, y), or held-out rows to calibrate(X, y)."
        )
    predicted = _in_user_units(model, scored, model.pseudo.leave_one_out(rows), "others")

    has_all_rows = len(scored.y) == model.count
    training_inputs = predicted.X
    if kept is not None and not has_all_rows:
        training_inputs = model.scaling.decode(kept.X).cpu().numpy()
    some = predicted.take(slice(KEPT_ROWS))
    clusters = cluster_labels(some.X, some.y, model.coordinates(some.X))
    return LeftOut(
        rows=predicted,
        is_scored=np.ones(len(scored.y), bool),
        is_in_order=has_all_rows if given is None else isinstance(given, ArrayRows),
        scope=scope_of_single_rows(model.schema, training_inputs, clusters is not None),
    )


def rows_to_hold_out(model: FittedModel, given: Batch | None) -> Batch:
    """All of them. Any that were missing could not be excluded, and would flatter the result."""
    count = model.count
    kept = model.pseudo.kept_rows
    if kept is not None and len(kept.y) == count:
        return kept
    if given is not None and len(given.y) == count:
        return given
    n_kept = "none" if kept is None else f"only {len(kept.y):,}"
    raise ValueError(
        f'hold_out needs all {count:,} training rows, and this "{model.backend.name}" model keeps '
        f"{n_kept}. Pass them all, as in loo(X, y, hold_out=...)."
    )


def in_folds(model: FittedModel, given: Rows | None, hold_out: HoldOut) -> LeftOut:
    asked_for = None
    if given is not None:
        remedy = "Fit without some groups of rows, and evaluate on those."
        width = model.scaling.n_columns + 2
        require_matrix(given.count, width, copies=8, what="hold_out", remedy=remedy)
        asked_for = given.load()
    data = rows_to_hold_out(model, asked_for)
    wanted = np.arange(len(data.y))
    if asked_for is not None and asked_for is not data:
        wanted = distinct_places_of(asked_for, data)
    X = model.scaling.decode(data.X).cpu().numpy()
    folds, is_scored, scope = hold_out.plan(X, wanted, model.prior.trend(data.X).cpu().numpy())

    scored = wanted[is_scored]
    predicted, order = np.unique(scored, return_inverse=True)
    latent = model.pseudo.held_out(data, folds, predicted)
    # A new site has no errors of its own to go by.
    usable: Any = model.local and model.local.errors.outside(folds, model.coordinates(X), scored)
    rows = _in_user_units(model, data.take(scored), latent.take(order), usable)
    return LeftOut(rows, is_scored, given is None or isinstance(given, ArrayRows), scope)


@torch.no_grad()
def leave_out(model: FittedModel, X: Any, y: Any, extras: Extras, hold_out: Any) -> LeftOut:
    """From the user's unchecked arguments. Without X and y, the rows are those the model keeps."""
    if model.count <= max(model.prior.trend.size, 1):
        raise ValueError("Leave-one-out needs more training rows than the mean has coefficients.")
    checked = None if hold_out is None else check_hold_out(hold_out, model.schema)
    given = None
    if X is not None or y is not None:
        given = model.rows(X, y, extras, as_fitted=True).mapped(model.to_internal)
        assessment.require_order_for_labels(given, hold_out)
    with serial_blas():
        return _singly(model, given) if checked is None else in_folds(model, given, checked)


def report_on(model: FittedModel, left_out: LeftOut, groups: Any) -> Report:
    """`groups` is the user's argument, whose labels go with the rows that were asked for."""
    if assessment.are_labels(groups):
        by_label(groups, len(left_out.is_scored))  # checks their number
        groups = np.asarray(groups)[left_out.is_scored]
    residuals = None
    if left_out.is_in_order:
        residuals = np.full(len(left_out.is_scored), np.nan)
        residuals[left_out.is_scored] = left_out.rows.y - left_out.rows.predictive(model).mean
    scope = left_out.scope
    excluded = None if model.calibration is None else model.calibration.excluded
    if excluded is not None and excluded == scope.held_out:
        scope = scope.already_calibrated()
    return assessment.report_on(model, left_out.rows, groups, scope, residuals)
