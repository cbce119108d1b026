"""A fitted model with its predictive distribution fitted to its errors. See `Calibration`."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from scalegp._model.assessment import Predicted, predict_rows
from scalegp._model.cross_validation import leave_out
from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import as_tensor
from scalegp._search.error_bars import choose_error_bars, from_unseen_rows
from scalegp._search.local_scale import LocalScale, Shape
from scalegp._table.rows import Batch, Extras, kept_sample, seem_among
from scalegp._validation.calibration import (
    Calibration,
    best_stretch,
    conformal_knots,
    normal_scores,
    rows_needed,
)
from scalegp._validation.report import LEVEL
from scalegp.backends._pseudo_observations import KEPT_ROWS
from scalegp.likelihoods._predictive import Predictive

SEEM_FITTED = (
    "These seem to be training rows, whose errors are too small to calibrate on. Pass held-out "
    "rows, or call calibrate() with none."
)
TOO_FEW = f"Calibrating 95% intervals takes at least {rows_needed(LEVEL)} rows"
_USUAL_SHARE = 0.95
# With fewer rows to calibrate on, a map of their errors would be noise.
_SPLIT_FROM = 200
_STRETCH_ROWS = 5000


def are_unseen(X: Any, y: Any, hold_out: Any) -> bool:
    """Whether the arguments of `calibrate` are held-out rows."""
    return hold_out is None and not (X is None and y is None)


def seem_fitted(model: FittedModel, raw: Batch) -> bool:
    """Whether these seem to be training rows. In the fit they had other codes and no gaps."""
    kept, is_complete = model.pseudo.kept_rows, ~raw.X.isnan().any(0)
    features = enumerate(model.schema.features)
    axes = model.schema.axes([i for i, one in features if not one.is_learned and is_complete[i]])
    return kept is not None and seem_among(model.to_internal(raw), kept, list(axes))


def calibrated_on(
    model: FittedModel, rows: Predicted, *, n_rows: int, held_out: bool, excluded: str | None = None
) -> FittedModel:
    """On the errors at `rows`. The other arguments are for the record."""
    if len(rows.y) < rows_needed(LEVEL):
        raise ValueError(f"{TOO_FEW}, and there are {len(rows.y)}.")

    def stretched(rows: Predicted, stretch: float) -> Predictive:
        shape = (rows.shape or Shape.uniform(len(rows.y))).times(stretch)
        return model.with_shape(rows.mean, rows.variance, rows.extras, shape)

    some = rows.take(slice(None, None, max(len(rows.y) // _STRETCH_ROWS, 1)))
    stretch = best_stretch(lambda factor: some.log_scores(stretched(some, factor)).mean())
    pairs = ((chunk, stretched(chunk, stretch)) for chunk in rows.chunks())
    scores = np.concatenate([normal_scores(one, chunk.filled_in(one)) for chunk, one in pairs])
    usual_std = float(np.quantile(model.uniform_std(rows.variance), _USUAL_SHARE))
    sources = len(scores), n_rows, held_out, excluded, None if held_out else usual_std
    return replace(model, calibration=Calibration(stretch, conformal_knots(scores), *sources))


def _may_become_local(model: FittedModel) -> bool:
    return model.local is None and model.pseudo.is_gaussian


def _with_local(model: FittedModel, local: LocalScale | None) -> FittedModel:
    return replace(model, local=local and replace(local, is_calibrations=True))


def _on_unseen_rows(model: FittedModel, raw: Batch, verbose: bool | str) -> FittedModel:
    """The guarantee needs scores that a map of the errors has not seen, so that takes half."""
    rows = predict_rows(model, raw, verbose)
    order = np.random.default_rng([len(rows.y), 4]).permutation(len(rows.y))
    for_map, for_scores = np.array_split(order, 2)
    if _may_become_local(model) and len(rows.y) >= _SPLIT_FROM and not rows.censored.any():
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
    return calibrated_on(model, rows, n_rows=len(raw.y), held_out=True)


def _on_own_rows(model: FittedModel, X: Any, y: Any, extras: Extras, hold_out: Any) -> FittedModel:
    """The hyperparameters have seen these errors, so the stretch that allows for it goes on top."""
    if _may_become_local(model):
        pseudo = model.pseudo
        if pseudo.kept_rows is None and X is not None:
            given = model.rows(X, y, extras, as_fitted=True).mapped(model.to_internal)
            pseudo = replace(pseudo, rows=kept_sample(given, KEPT_ROWS, 0))
        if pseudo.kept_rows is not None:
            model = _with_local(model, choose_error_bars(pseudo, "auto", 0, model.warp is None)[0])
    left_out = leave_out(model, X, y, extras, hold_out)
    rows, excluded = left_out.rows, left_out.scope.held_out
    model = calibrated_on(model, rows, n_rows=len(rows.y), held_out=False, excluded=excluded)
    assert model.calibration is not None
    stretch = model.calibration.stretch * model.backend.stretch
    return replace(model, calibration=replace(model.calibration, stretch=stretch))


def calibrated(
    model: FittedModel, X: Any, y: Any, extras: Extras, hold_out: Any, verbose: bool | str = False
) -> FittedModel:
    """From the user's unchecked arguments. If the fit made no local error bars, it tries some."""
    model = model.uncalibrated()
    if not are_unseen(X, y, hold_out):
        return _on_own_rows(model, X, y, extras, hold_out)
    given = model.rows(X, y, extras)
    raw = given.transformed(given.reservoir.raw(slice(None)))
    model = replace(model, warp=model.warp and model.warp.widened(given))
    if seem_fitted(model, raw):
        warnings.warn(SEEM_FITTED, stacklevel=3)
    return _on_unseen_rows(model, raw, verbose)
