"""What a fitted `SeveralOutputs` does with observed rows: scores them, calibrates, and adds them.

The arguments are the user's, unchecked. An output that stands alone goes the way of any one output.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.metrics import r2_score

from scalegp._model import calibrating
from scalegp._model.assessment import Predicted, scope_of_unseen_rows
from scalegp._model.cross_validation import LeftOut, leave_out, report_on
from scalegp._model.parts import Part
from scalegp._model.training import add_rows
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.cokriging import CoKriging
from scalegp._outputs.model import Group, GroupRows, Joined, SeveralOutputs, identifying_axes
from scalegp._outputs.table import OutputTable, of_output
from scalegp._outputs.training import naming, require_in_memory
from scalegp._runtime.devices import on_host, serial_blas
from scalegp._table.arrays import require_same_order, require_target
from scalegp._table.opening import rows_as_fitted
from scalegp._table.rows import ArrayRows, Batch, Extras, distinct_places_of, seem_among
from scalegp._table.scaling import Extent
from scalegp._table.schema import Encoded
from scalegp._validation.calibration import rows_needed
from scalegp._validation.folds import Blocks, Folds
from scalegp._validation.hold_out import (
    check_hold_out,
    require_label_for_each,
    scope_of_single_rows,
)
from scalegp._validation.report import LEVEL, Report
from scalegp.likelihoods._base import Outcomes

Reports = dict[str | int, Report]


def _table(
    model: SeveralOutputs, X: Any, y: Any, extras: Extras, as_fitted: bool = False
) -> OutputTable:
    """Rows of features with the model's outputs. `as_fitted` says they are training rows."""
    schema = model.schema
    require_in_memory(X)
    require_target(y)
    require_same_order(X, y, "y")
    model.models[0].likelihood._check_extras(extras)
    if as_fitted:
        features = rows_as_fitted(schema, X, np.zeros(len(y)), {}).load().X.numpy()
    else:
        features = schema.inputs(X)
    table = OutputTable.of(features, y, extras).in_order_of(model.names)
    for name, one, own in zip(model.names, model.models, table.Y.T, strict=True):
        with naming(f"Output {name!r}"):
            one.schema.refuse_fill_values(features[:0, : schema.n_columns], own[~np.isnan(own)])
    return table


def _own(model: SeveralOutputs, table: OutputTable | None, output: int) -> tuple[Any, Any, Extras]:
    """X, y and the extras of the rows in which one output was measured."""
    if table is None:
        return None, None, {}
    rows = table.rows_of(output)
    return Encoded(model.schema, rows.X), rows.y, rows.extras


def _rows_having(
    model: SeveralOutputs, table: OutputTable | None, outputs: list[int], hold_out: Any
) -> tuple[np.ndarray, Any]:
    """A mask of the rows that have any of these outputs, and `hold_out` for those rows."""
    measured = model.measured if table is None else table.is_measured
    rows = np.count_nonzero(measured[:, outputs], axis=1) > 0
    if np.ndim(hold_out) != 1:
        return rows, hold_out
    require_label_for_each(hold_out, len(rows))
    return rows, np.asarray(on_host(hold_out))[rows]


def _keys(group: Group, rows: GroupRows) -> Batch:
    """Internal rows by which training rows are recognised, with one number for the targets."""
    points = group.scaling.encode(as_tensor(rows.X))
    total = np.nansum((rows.Y - group.trend(points).cpu().numpy()) / group.scales, axis=1)
    return Batch(points, as_tensor(total).to(points), 0 * points[:, 0])


def _seem_fitted(part: Joined, table: OutputTable) -> bool:
    given, own = (_keys(part.group, rows) for rows in (part.rows_in(table)[0], part.group.rows()))
    given, own = (one._replace(y=one.y.float()) for one in (given, own))
    return len(given.X) > 0 and seem_among(given, own, identifying_axes(part.first.schema))


def _unseen(model: SeveralOutputs, table: OutputTable) -> dict[int, LeftOut]:
    """The predictions of each output that the table has."""
    found, filled, is_measured = {}, model.filled(table.X), table.is_measured
    for output, (mean, variance, shape) in enumerate(model.latents(table.X)):
        one, rows = model.models[output], is_measured[:, output]
        if rows.any():
            raw = one.rows(*_own(model, table, output)).load()
            one.check_targets(raw)
            moments = mean[rows], variance[rows], shape and shape.take(rows)
            predicted = Predicted(filled[rows], *Outcomes.of(raw), *moments)
            found[output] = LeftOut(predicted, rows, True, scope_of_unseen_rows(one))
    return found


@torch.no_grad()
def _left_out_together(part: Joined, table: OutputTable | None, hold_out: Any) -> list[LeftOut]:
    """`leave_out` for a group's outputs. A row leaves with all of them."""
    schema, given = part.first.schema, None if table is None else part.rows_in(table)[0]
    group = part.group.with_all_rows(given)
    X, Y, known = rows = group.rows()
    wanted = np.arange(len(X))
    if given is not None:
        wanted = distinct_places_of(_keys(group, given), _keys(group, rows))
    folds: Folds = Blocks(np.arange(len(X)))
    is_scored, scope = np.ones(len(wanted), bool), scope_of_single_rows(schema, X)
    if hold_out is not None:
        checked = check_hold_out(hold_out, schema)
        folds, is_scored, scope = checked.plan(X, wanted, np.ones((len(X), 1)))
    predicted = np.unique(wanted[is_scored])
    with serial_blas():
        mean, variance = group.held_out(folds, predicted)
    found = []
    for place, one in enumerate(part.models):
        is_own = is_scored & ~np.isnan(Y[wanted, place])
        own = wanted[is_own]
        y, at = one.from_latent_scale(Y[own, place]), predicted.searchsorted(own)
        outcomes = y, known[own, place], np.ones_like(y), np.zeros_like(y)
        scored = Predicted(X[own], *outcomes, mean[at, place], variance[at, place].clip(0))
        found.append(LeftOut(scored.of_training(one), is_own, is_in_order=True, scope=scope))
    return found


def _left_out(
    model: SeveralOutputs, table: OutputTable | None, hold_out: Any, parts: list[Part]
) -> dict[int, LeftOut]:
    """For those outputs of these parts that have any rows."""
    found: dict[int, LeftOut] = {}
    for part in parts:
        rows, held = _rows_having(model, table, part.outputs, hold_out)
        if table is not None and not rows.any():
            continue
        if isinstance(part, Joined):
            each = _left_out_together(part, table, held)
        else:
            with naming(f"Output {model.names[part.outputs[0]]!r}"):
                each = [leave_out(part.first, *_own(model, table, part.outputs[0]), held)]
        pairs = zip(part.outputs, each, strict=True)
        found |= {output: one.among(rows) for output, one in pairs if len(one.rows.y)}
    return found


def _reports(model: SeveralOutputs, scored: dict[int, LeftOut], groups: Any) -> Reports:
    return {model.names[j]: report_on(model.models[j], scored[j], groups) for j in sorted(scored)}


def evaluate(model: SeveralOutputs, X: Any, y: Any, extras: Extras, groups: Any) -> Reports:
    return _reports(model, _unseen(model, _table(model, X, y, extras)), groups)


def loo(
    model: SeveralOutputs, X: Any, y: Any, extras: Extras, groups: Any, hold_out: Any
) -> Reports:
    table = None if X is None and y is None else _table(model, X, y, extras, as_fitted=True)
    return _reports(model, _left_out(model, table, hold_out, model.parts), groups)


def mean_r2(names: tuple[str | int, ...], mean: np.ndarray, y: Any, weights: Any) -> float:
    """Over the outputs, each in the rows in which it was measured. `mean` is (n, t)."""
    table = OutputTable.of(mean, y, {}).in_order_of(names)
    weights = np.ones(len(mean)) if weights is None else np.asarray(weights)
    scores = [
        r2_score(values[rows], means[rows], sample_weight=weights[rows])
        for values, means, rows in zip(table.Y.T, mean.T, table.is_measured.T, strict=True)
        if rows.any()
    ]
    return float(np.mean(scores))


def calibrated(
    model: SeveralOutputs, X: Any, y: Any, extras: Extras, hold_out: Any
) -> SeveralOutputs:
    """An output with too few rows keeps the error bars of its fit, unless all have too few."""
    are_unseen = calibrating.are_unseen(X, y, hold_out)
    table = None if X is None and y is None else _table(model, X, y, extras, not are_unseen)
    model = model.uncalibrated_for(table)
    if table is not None and are_unseen:
        if any(_seem_fitted(part, table) for part in model.joined):
            warnings.warn(calibrating.SEEM_FITTED, stacklevel=3)
        scored = _unseen(model, table) if model.joined else {}
    else:
        scored = _left_out(model, table, hold_out, [*model.joined])

    counts = (model.counts if table is None else table.is_measured.sum(0)).copy()
    counts[list(scored)] = [len(one.rows.y) for one in scored.values()]
    has_enough, models = counts >= rows_needed(LEVEL), list(model.models)
    if not has_enough.any():
        raise ValueError(f"{calibrating.TOO_FEW}, and no output has more than {counts.max()}.")
    for output in np.flatnonzero(has_enough).tolist():
        if output in model.alone:
            _, held = _rows_having(model, table, [output], hold_out)
            with naming(f"Output {model.names[output]!r}"):
                own = _own(model, table, output)
                models[output] = calibrating.calibrated(models[output], *own, held)
        else:
            rows, excluded = scored[output].rows, scored[output].scope.held_out
            models[output] = calibrating.calibrated_on(
                models[output], rows, n_rows=len(rows.y), held_out=are_unseen, excluded=excluded
            )
    if skipped := [model.names[output] for output in np.flatnonzero(~has_enough)]:
        text = f"{calibrating.TOO_FEW}, so the outputs {skipped} are not calibrated."
        warnings.warn(text, stacklevel=3)
    return model.with_models(models)


def _with_joined_rows(part: Joined, table: OutputTable) -> tuple[Group, float]:
    """The group given the table's rows too, and about what they add to the log evidence."""
    rows, has_any = part.rows_in(table)
    if not has_any.any():
        return part.group, 0.0
    if "censored" in table.extras and table.extras["censored"][:, part.outputs].any():
        raise ValueError(
            "Outputs are modelled together only while all their rows are Gaussian, which a "
            "censored row is not. Call fit on all the rows."
        )
    X, gain = table.X[has_any], 0.0
    for output, one, latent in zip(part.outputs, part.models, part.latents(X), strict=True):
        extras, y = of_output(table.extras, output, has_any), table.Y[has_any, output]
        predictive, is_measured = one.with_shape(*latent[:2], extras, latent.shape), ~np.isnan(y)
        gain += predictive.take(is_measured).log_density(y[is_measured]).sum()
    if isinstance(part.group, CoKriging):
        rows = rows._replace(known=rows.known + part.imputation_variance(X))
    return part.group.with_rows(rows), float(gain)


def with_rows(
    model: SeveralOutputs, X: Any, y: Any, extras: Extras, given: list[tuple[Any, float | None]]
) -> tuple[SeveralOutputs, list[str]]:
    """`add_rows`, which is `given` a kernel and a noise for each output."""
    table = _table(model, X, y, extras)
    is_calibrated = any(one.calibration for one in model.models)
    found = ["partial_fit cleared the calibration. Calibrate again."] if is_calibrated else []
    model = model.uncalibrated_for(table)
    if "noise_var" not in table.extras and model.mean_noise_var.any():
        usual = np.broadcast_to(model.mean_noise_var, table.Y.shape)
        table = replace(table, extras={**table.extras, "noise_var": usual})
    alone, log_evidence = dict(model.alone), model.log_evidence
    for output, one in model.alone.items():
        if table.is_measured[:, output].any():
            with naming(label := f"Output {model.names[output]!r}"):
                raw = one.rows(*_own(model, table, output))
                alone[output], more = add_rows(one, raw, *given[output])
            found += [f"{label}: {text}" for text in more]
            log_evidence += alone[output].log_evidence - one.log_evidence
    grown = [_with_joined_rows(part, table) for part in model.joined]

    counts = model.counts + table.is_measured.sum(0)
    known = model.counts * model.mean_noise_var + (table.known * table.is_measured).sum(0)
    filled = ArrayRows(model.filled(table.X), np.zeros(len(table.X)))
    extent = Extent.of(filled, model.schema.geographic)
    updated = replace(
        model,
        schema=model.schema.widened(extent),
        alone=alone,
        groups=[group for group, _ in grown],
        mean_noise_var=known / counts,
        extent=model.extent.join(extent),
        measured=np.vstack([model.measured, table.is_measured]),
        counts=counts,
        log_evidence=log_evidence + sum(gain for _, gain in grown),
    )
    return updated, found
