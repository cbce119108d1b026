"""`forecast`, `backtest` and `plot`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model import assessment
from scalegp._model.assessment import Predicted
from scalegp._model.cross_validation import in_folds, rows_to_hold_out
from scalegp._runtime.arguments import check_count, check_level
from scalegp._runtime.devices import serial_blas
from scalegp._search.local_scale import Shape
from scalegp._table.columns import as_frame, is_table
from scalegp._table.rows import ArrayRows
from scalegp._table.schema import Encoded
from scalegp._validation.folds import Blocks
from scalegp._validation.hold_out import HoldOut, Scope
from scalegp._validation.report import Report
from scalegp.kernels import Product
from scalegp.kernels._inspection import summands
from scalegp.series._timeline import Timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAD_GROUPS = 5
# Every origin leaves at least this share of the time span to forecast from.
_LEAST_PAST = 0.4
_DRAWN_POINTS = 1500
_DRAWN_ROWS = 20_000
# A cycle that turns more often than this is drawn for its last few turns.
_MOST_TURNS = 40
_LAST_TURNS = 4


def _at_times(timeline: Timeline, times: pd.Index, table: pd.DataFrame, key: Any) -> pd.DataFrame:
    """The rows of a table for these times: by its own times if it has any, or else in order."""
    has_times = isinstance(table.index, pd.DatetimeIndex | pd.TimedeltaIndex)
    if key not in table and not has_times:
        if len(table) not in (1, len(times)):
            raise ValueError(
                f"at has {len(table)} rows for {len(times)} steps. Give one row, or one for each "
                f"step, or add the column {key!r}."
            )
        return table.iloc[np.arange(len(times)) % len(table)]
    own = pd.Index(timeline.numbers(table.get(key, table.index)))
    if own.has_duplicates:
        raise ValueError("at has a time twice. Forecast one site or scenario at a time.")
    slack = timeline.reach(1) / 1000
    order = own.argsort()
    places = own[order].get_indexer(timeline.numbers(times), method="nearest", tolerance=slack)
    if (places < 0).any():
        raise ValueError(f"at has no row for {times[places < 0][0]}. Add it, or look less far.")
    return table.iloc[order[places]]


def _inputs(timeline: Timeline, times: pd.Index, at: Any) -> pd.DataFrame:
    """The model's columns at these times, with the others from the user's `at`."""
    schema = timeline.model.schema
    keys = list(schema.names or range(schema.n_columns))
    key = keys[timeline.place]
    others = [name for name in keys if name != key]
    if isinstance(at, Mapping):
        if unknown := [name for name in at if name not in keys]:
            raise ValueError(f"at names {unknown}, but the model's other columns are {others}.")
        at = pd.DataFrame(dict(at) if any(map(np.ndim, at.values())) else [dict(at)])
    elif at is not None and not is_table(at):
        raise TypeError(f"at must be a dict or a table of the columns {others}, not {type(at)}.")
    table = pd.DataFrame(index=[0]) if at is None else as_frame(at)
    if missing := [name for name in others if name not in table]:
        raise ValueError(
            f"The model also reads {missing}. Give their values in at, as in "
            f"at={{{missing[0]!r}: ...}}, or as a table with a row for each step."
        )
    inputs = _at_times(timeline, times, table, key)[others].reset_index(drop=True)
    inputs.insert(timeline.place, key, times)
    return inputs


def _table(gp: GPRegressor, X: Any, times: pd.Index, level: float) -> pd.DataFrame:
    distribution = gp.predict_distribution(X)
    lower, upper = distribution.interval(level)
    columns = {"mean": distribution.mean(), "std": distribution.std()}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper}, times)


def forecast(gp: GPRegressor, horizon: Any, *, at: Any = None, level: float = 0.95) -> pd.DataFrame:
    """New observations at the steps after the last training row.

    Args:
        horizon: A whole number of the rows' own steps, which may be months or working days; or a
            duration, such as a `Timedelta`, `"36h"` or `"6 months"`. A float is a duration in the
            times' own units, which for dates are days.
        at: The model's other columns: a dict of a value each, or a table. A table is matched by
            its column or index of times, or else has a row for each step.
        level: Of the interval from `lower` to `upper`.

    Returns:
        The columns `mean`, `std`, `lower` and `upper`, indexed by time.
    """
    timeline = Timeline.of(fitted_model(gp, "forecast"), "forecast")
    times = timeline.ahead(horizon)
    return _table(gp, _inputs(timeline, times, at), times, check_level(level))


def _lead_labels(steps: np.ndarray) -> np.ndarray:
    """Such as "steps 01 to 07 ahead" for each lead (n,), so that they sort in order."""
    width = -(-steps.max() // _LEAD_GROUPS)
    digits, labels = len(str(steps.max())), []
    for first in range(1, steps.max() + 1, width):
        last = min(first + width - 1, steps.max())
        span = f"steps {first:0{digits}} to" if first < last else "step"
        labels.append(f"{span} {last:0{digits}} ahead")
    return np.array(labels)[(steps - 1) // width]


def _joined(parts: list[Predicted]) -> Predicted:
    *fields, shapes = zip(*parts, strict=True)
    shape = shapes[0] and Shape(*map(np.concatenate, zip(*shapes, strict=True)))
    return Predicted._make([*map(np.concatenate, fields), shape])


def backtest(gp: GPRegressor, horizon: Any, *, origins: int = 5) -> Report:
    """How well the model would have forecast its own last rows, with groups by lead time.

    The origins lie a horizon apart, or closer if the rows are too few for that. Each forecast sees
    only the rows up to its origin, and the true values of any other columns. The hyperparameters
    stay as they were learned, from all the rows.
    """
    model = fitted_model(gp, "backtest")
    timeline = Timeline.of(model, "backtest")
    reach, times = timeline.reach(horizon), timeline.times
    span, step = float(np.ptp(times)), timeline.reach(1)
    if isinstance(horizon, int | np.integer):
        # Uneven steps, such as months, must not cost a forecast its last one.
        reach += step / 4
    if reach > (1 - _LEAST_PAST) * span:
        raise ValueError(f"The horizon {horizon!r} leaves too few rows before it. Look less far.")
    count, distinct = check_count("origins", origins), np.unique(times)
    leads = np.linspace(reach, min(count * reach, (1 - _LEAST_PAST) * span), count)
    starts = np.unique(
        distinct[distinct.searchsorted(distinct[-1] - leads).clip(max=len(distinct) - 2)]
    )
    data, parts, steps = rows_to_hold_out(model, None), [], []
    for origin in starts:
        wanted = np.flatnonzero((times > origin) & (times <= origin + reach))
        if len(wanted):
            folds = Blocks((times > origin).astype(np.int64))
            hold_out = HoldOut(lambda *_, folds=folds: folds, "", "", "")
            with torch.no_grad(), serial_blas():
                parts.append(in_folds(model, ArrayRows.of(data.take(wanted)), hold_out).rows)
            steps.append(np.rint((times[wanted] - origin) / step).astype(int).clip(1))
    if not parts:
        raise ValueError(f"No rows lie within {horizon!r} of an origin. Look further.")
    first, last = timeline.shown(starts[[0, -1]]).astype(str)
    scope = Scope(
        held_out="all rows after its origin",
        if_sound="Use them as they are for forecasts this far ahead.",
        remedy="Call calibrate(X, y) on rows that came after those of the fit.",
        limits=(
            f"The forecasts start from {len(parts)} origins, between {first} and {last}. Errors "
            "from one origin move together, so chance moves the coverage more than it would for "
            "independent rows.",
        ),
    )
    rows = _joined(parts)
    report = assessment.report_on(model, rows, _lead_labels(np.concatenate(steps)), scope, None)
    return replace(report, groups=tuple(replace(group, by="lead time") for group in report.groups))


def _period(term: Any) -> float:
    if isinstance(term, Product):
        return min(_period(term.k1), _period(term.k2))
    return float(np.asarray(term.period).max()) if hasattr(term, "period") else np.inf


def plot(gp: GPRegressor, horizon: Any = None, *, at: Any = None) -> "Figure":
    """The rows, the fit and any forecast with its 95% band, and a panel for each term.

    `horizon` and `at` are as for `forecast`. Without `at`, other columns keep their last values.
    """
    from scalegp import _plots

    model = fitted_model(gp, "plot")
    timeline = Timeline.of(model, "plot")
    schema, place = model.schema, timeline.place
    past = timeline.X[timeline.times.argsort(kind="stable")]

    def like_rows(times: np.ndarray) -> np.ndarray:
        """The features of the last row up to each of these times, but at that time."""
        X = past[past[:, place].searchsorted(times, "right") - 1]
        X[:, place] = times
        return X

    def curve(X: np.ndarray) -> _plots.Curve:
        table = _table(gp, Encoded(schema, X), timeline.shown(X[:, place]), 0.95)
        return _plots.Curve(table.index, *table[["mean", "lower", "upper"]].to_numpy().T)

    # Between even steps, a cycle's shape is unknown and would only clutter the picture.
    distinct = np.unique(timeline.times)
    is_even = np.ptp(np.diff(distinct)) < timeline.reach(1) / 4 and len(distinct) > 30
    grid = distinct if is_even else np.linspace(distinct[0], distinct[-1], _DRAWN_POINTS)
    X = like_rows(grid[:: max(len(grid) // _DRAWN_ROWS, 1)])
    fit, ahead = curve(X), None
    if horizon is not None:
        times = timeline.ahead(horizon)
        future = like_rows(timeline.numbers(times))
        future = future if at is None else schema.inputs(_inputs(timeline, times, at))
        ahead, X = curve(future), np.vstack([X, future])

    def terms_at(X: np.ndarray) -> list[_plots.Curve]:
        means, stds = gp.predict_terms(Encoded(schema, X))  # type: ignore[arg-type]
        times, pairs = timeline.shown(X[:, place]), zip(means.T, stds.T, strict=True)
        return [
            _plots.Curve(times, mean, mean - 1.96 * std, mean + 1.96 * std) for mean, std in pairs
        ]

    panels, terms = [], [None, *summands(model.prior.kernel)]
    for number, (name, term, whole) in enumerate(
        zip(model.term_names, terms, terms_at(X), strict=True)
    ):
        period, end = _period(term), X[-1, place]
        title = name if period == np.inf else f"{name}, with a period of {period:.5g}"
        if period < np.inf and timeline.column.kind != "number":
            title += " day" if period == 1 else " days"
        if period * _MOST_TURNS < end - X[0, place]:
            start = timeline.last - _LAST_TURNS * period
            times = (
                distinct[distinct >= start] if is_even else np.linspace(start, timeline.last, 400)
            )
            panels.append(_plots.TermPanel(title, terms_at(like_rows(times))[number], False))
        elif term is not None or len(model.trend) > 1:
            panels.append(_plots.TermPanel(title, whole, True))
    assert model.pseudo.kept_rows is not None
    rows = model.pseudo.observed(model.pseudo.kept_rows)
    some = slice(None, None, max(len(rows.y) // _DRAWN_ROWS, 1))
    y = model.from_latent_scale(rows.y.cpu().numpy()[some])
    return _plots.plot_series(
        timeline.shown(timeline.times[some]), y, fit, ahead, panels, schema.target_name
    )
