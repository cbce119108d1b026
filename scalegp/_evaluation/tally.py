"""Sums over scored rows, which add across chunks and machines, and the report that they give.

    mean = sum(t) / n,      standard error = sqrt((sum(t^2) / n - mean^2) / (n - 1))

for each row's term t of a score. The RMSE's standard error is the mean square's over `2 RMSE`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scalegp._evaluation.groups import Grouping
from scalegp._evaluation.report import LEVEL, Group, Report
from scalegp._evaluation.scope import ANY_ROWS, Scope
from scalegp._numerics.scores import interval_score
from scalegp.likelihoods._predictive import Predictive

_LEVELS = np.append(np.arange(1, 20) / 20, 0.99)
_PIT_BINS = 20


class Scored(NamedTuple):
    """Each row's terms of the scores, all (n,). The interval is the 95% one.

    `pit` is the predictive distribution function at y.
    """

    y: np.ndarray
    squared_error: np.ndarray
    absolute_error: np.ndarray
    nll: np.ndarray
    crps: np.ndarray
    covered: np.ndarray
    interval_score: np.ndarray
    pit: np.ndarray
    width: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, predictive: Predictive) -> "Scored":
        lower, upper = predictive.interval(LEVEL)
        error = y - predictive.mean
        pit = predictive.pit(y)
        return cls(
            y=y,
            squared_error=error**2,
            absolute_error=np.abs(error),
            nll=-predictive.log_density(y),
            crps=predictive.crps(y),
            covered=(lower <= y) & (y <= upper),
            interval_score=interval_score(y, lower, upper, LEVEL),
            pit=pit,
            width=upper - lower,
        )


class _Columns(NamedTuple):
    """The order in which the terms are summed. `one` counts the rows."""

    one: np.ndarray
    target: np.ndarray
    squared_error: np.ndarray
    absolute_error: np.ndarray
    nll: np.ndarray
    crps: np.ndarray
    covered: np.ndarray
    interval_score: np.ndarray

    def scores(self) -> dict[str, float]:
        """One number a column, by the report's names. "rmse" has yet to have its root taken."""
        return {
            "rmse": float(self.squared_error),
            "mae": float(self.absolute_error),
            "nll": float(self.nll),
            "crps": float(self.crps),
            "coverage": float(self.covered),
            "interval_score": float(self.interval_score),
        }


class _Sums(NamedTuple):
    """What a report needs of its rows. It travels as a flat list of arrays, which add.

    Attributes:
        totals: Of each of `_Columns`.
        squares: Of their squares.
        inside: The rows inside their interval, at each of `_LEVELS`.
        pit: The rows in each bin of the PIT.
        tables: For each grouping (groups, 3): the rows, those covered, and their squared errors.
    """

    totals: np.ndarray
    squares: np.ndarray
    inside: np.ndarray
    pit: np.ndarray
    tables: list[np.ndarray]

    def flat(self) -> list[np.ndarray]:
        parts = [self.totals, self.squares, self.inside, self.pit, *self.tables]
        return [np.asarray(part, float) for part in parts]

    @classmethod
    def from_flat(cls, parts: list[np.ndarray]) -> "_Sums":
        totals, squares, inside, pit, *tables = parts
        return cls(totals, squares, inside, pit, tables)


def _group_table(scored: Scored, X: np.ndarray, grouping: Grouping) -> np.ndarray:
    places = grouping(X, scored.width)
    n_groups = len(grouping.labels)
    sizes = np.bincount(places, minlength=n_groups)
    covered = np.bincount(places, scored.covered, n_groups)
    squared_errors = np.bincount(places, scored.squared_error, n_groups)
    return np.column_stack([sizes, covered, squared_errors])


def tally(
    scored: Scored, X: np.ndarray, groupings: Sequence[Grouping], origin: float
) -> list[np.ndarray]:
    """The sums over rows with inputs X (n, d), for `report_of`.

    `origin` is any one target, about which the others keep their digits.
    """
    columns = _Columns(
        one=np.ones(len(X)),
        target=scored.y - origin,
        squared_error=scored.squared_error,
        absolute_error=scored.absolute_error,
        nll=scored.nll,
        crps=scored.crps,
        covered=scored.covered,
        interval_score=scored.interval_score,
    )
    terms = np.column_stack(columns)
    with np.errstate(over="ignore"):
        totals = terms.sum(0)
        squares = np.square(terms).sum(0)
    inside = np.searchsorted(np.sort(np.abs(2 * scored.pit - 1)), _LEVELS - 1e-12)
    pit, _ = np.histogram(scored.pit.clip(0, 1), _PIT_BINS, (0, 1))
    tables = [_group_table(scored, X, grouping) for grouping in groupings]
    return _Sums(totals, squares, inside, pit, tables).flat()


def _groups_of(grouping: Grouping, table: np.ndarray) -> list[Group]:
    return [
        Group(
            by=grouping.by,
            label=label,
            n_rows=int(size),
            coverage=float(covered / size),
            standard_error=float(np.sqrt(covered * (size - covered) / size**3)),
            rmse=float(np.sqrt(squared_errors / size)),
        )
        for label, (size, covered, squared_errors) in zip(grouping.labels, table, strict=True)
        if size > 0
    ]


def _r2(mean_squared_error: float, target_variance: np.ndarray) -> float:
    if target_variance == 0:
        # Constant targets are either met or not.
        return 1.0 if mean_squared_error == 0 else 0.0
    return float(1 - mean_squared_error / target_variance)


def report_of(
    sums: list[np.ndarray],
    groupings: Sequence[Grouping],
    calibrated: bool,
    scope: Scope = ANY_ROWS,
    residuals: np.ndarray | None = None,
) -> Report:
    """From what `tally` gave, added over all the chunks."""
    summed = _Sums.from_flat(sums)
    n_rows = _Columns(*summed.totals).one
    means = summed.totals / n_rows
    with np.errstate(over="ignore", invalid="ignore"):
        variances = np.nan_to_num(summed.squares / n_rows - means**2, nan=np.inf).clip(0)
    scores = _Columns(*means).scores()
    standard_errors = _Columns(*np.sqrt(variances / max(n_rows - 1, 1))).scores()

    mean_squared_error = scores["rmse"]
    scores["rmse"] = mean_squared_error**0.5
    if scores["rmse"] != 0:
        standard_errors["rmse"] /= 2 * scores["rmse"]

    groups = []
    for grouping, table in zip(groupings, summed.tables, strict=True):
        groups += _groups_of(grouping, table)
    return Report(
        n_rows=int(n_rows),
        r2=_r2(mean_squared_error, _Columns(*variances).target),
        y_std=float(np.sqrt(_Columns(*variances).target)),
        standard_errors=standard_errors,
        levels=_LEVELS.copy(),
        observed=summed.inside / n_rows,
        pit=summed.pit / n_rows,
        groups=tuple(groups),
        calibrated=calibrated,
        residuals=residuals,
        scope=scope,
        **scores,
    )
