"""Sums over scored rows, which add across chunks and machines, and the report that they give.

    mean = sum(t) / n,      standard error = sqrt((sum(t^2) / n - mean^2) / (n - 1))

for each row's term t of a score. The RMSE's standard error is the mean square's over `2 RMSE`.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scalegp._numerics.scores import interval_score
from scalegp._table.schema import Schema
from scalegp._validation.hold_out import ANY_ROWS, Scope
from scalegp._validation.report import LEVEL, Group, Report
from scalegp.likelihoods._predictive import Predictive

_FEWEST_A_GROUP = 50
_WIDTH_GROUPS = 5
_HALVINGS = 3
_LEVELS = np.append(np.arange(1, 20) / 20, 0.99)
_PIT_BINS = 20
# The term of each score. Until its root is taken, the RMSE is a mean like the others.
_TERMS = {
    "rmse": "squared_error",
    "mae": "absolute_error",
    "nll": "nll",
    "crps": "crps",
    "coverage": "covered",
    "interval_score": "interval_score",
}


class Grouping(NamedTuple):
    """`by` names the kind of grouping, and `labels` its groups.

    `places` gives each row's place (n,) in those, from its inputs (n, d) and its interval's width.
    """

    by: str
    labels: list[str]
    places: Callable[[np.ndarray, np.ndarray], np.ndarray]


def by_spread(widths: np.ndarray) -> Grouping:
    """Fifths by the width of the 95% interval."""
    count = max(min(_WIDTH_GROUPS, len(widths) // _FEWEST_A_GROUP), 1)
    edges = np.quantile(widths, np.linspace(0, 1, count + 1))
    labels = [f"width {low:.4g} to {high:.4g}" for low, high in pairwise(edges)]
    return Grouping("spread", labels, lambda X, width: np.searchsorted(edges[1:-1], width))


class _Box(NamedTuple):
    """The points with `low < x <= high`. Both are (d,), and infinite where there is no cut."""

    low: np.ndarray
    high: np.ndarray

    def holds(self, X: np.ndarray) -> np.ndarray:
        return np.all((self.low < X) & (self.high >= X), axis=1)

    def cut(self, column: int, value: float) -> tuple["_Box", "_Box"]:
        """The parts below and above."""
        below = _Box(self.low, self.high.copy())
        above = _Box(self.low.copy(), self.high)
        below.high[column] = value
        above.low[column] = value
        return below, above

    def label(self, schema: Schema) -> str:
        limits = []
        for place, (name, *ends) in enumerate(zip(schema.labels, self.low, self.high, strict=True)):
            low, high = (np.isfinite(end) and schema.in_words(place, end) for end in ends)
            if low and high:
                limits.append(f"{low} < {name} <= {high}")
            elif low or high:
                limits.append(f"{name} > {low}" if low else f"{name} <= {high}")
        return ", ".join(limits) or "everywhere"


def by_region(X: np.ndarray, schema: Schema, relevance: np.ndarray) -> Grouping:
    """Up to eight boxes, made by halving the rows.

    Cuts go across the column of X (n, d) whose std times its `relevance` (d,) is largest.
    """

    def halve(rows: np.ndarray, box: _Box, halvings: int) -> list[_Box]:
        if halvings == 0 or not relevance.any():
            return [box]
        column = int(np.argmax(rows.std(0) * relevance))
        middle = np.median(rows[:, column])
        is_below = rows[:, column] <= middle
        n_below = np.count_nonzero(is_below)
        if min(n_below, len(rows) - n_below) < _FEWEST_A_GROUP:
            return [box]
        below, above = box.cut(column, middle)
        return [
            *halve(rows[is_below], below, halvings - 1),
            *halve(rows[~is_below], above, halvings - 1),
        ]

    unbounded = np.full(X.shape[1], np.inf)
    boxes = halve(X, _Box(-unbounded, unbounded), _HALVINGS)
    labels = [box.label(schema) for box in boxes]
    return Grouping("region", labels, lambda X, width: np.argmax([b.holds(X) for b in boxes], 0))


def by_label(labels: ArrayLike, n_rows: int) -> Grouping:
    """The user's labels, for all the rows at once."""
    values = np.asarray(labels)
    if values.shape != (n_rows,):
        given = labels if values.ndim == 0 else values.shape
        raise ValueError(
            f'groups must be "spread", "region" or one label for each of the {n_rows} rows, '
            f"not {given!r}."
        )
    if values.dtype == object:
        values = values.astype(str)  # mixed objects cannot be sorted
    distinct, places = np.unique(values, return_inverse=True)
    return Grouping("label", [str(label) for label in distinct], lambda X, width: places)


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


def _group_table(scored: Scored, X: np.ndarray, grouping: Grouping) -> np.ndarray:
    """(groups, 3): the rows, those covered, and their squared errors."""
    places = grouping.places(X, scored.width)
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
    of_scores = [getattr(scored, term) for term in _TERMS.values()]
    terms = np.column_stack([np.ones(len(X)), scored.y - origin, *of_scores])
    with np.errstate(over="ignore"):
        totals = terms.sum(0)
        squares = np.square(terms).sum(0)
    inside = np.searchsorted(np.sort(np.abs(2 * scored.pit - 1)), _LEVELS - 1e-12)
    pit, _ = np.histogram(scored.pit.clip(0, 1), _PIT_BINS, (0, 1))
    tables = [_group_table(scored, X, grouping) for grouping in groupings]
    return [np.asarray(part, float) for part in (totals, squares, inside, pit, *tables)]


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
    totals, squares, inside, pit, *tables = sums
    n_rows = totals[0]
    means = totals / n_rows
    with np.errstate(over="ignore", invalid="ignore"):
        variances = np.nan_to_num(squares / n_rows - means**2, nan=np.inf).clip(0)
    target_variance, errors = variances[1], np.sqrt(variances[2:] / max(n_rows - 1, 1))
    scores = dict(zip(_TERMS, means[2:].tolist(), strict=True))
    standard_errors = dict(zip(_TERMS, errors.tolist(), strict=True))

    mean_squared_error = scores["rmse"]
    scores["rmse"] = mean_squared_error**0.5
    if scores["rmse"] != 0:
        standard_errors["rmse"] /= 2 * scores["rmse"]

    groups = []
    for grouping, table in zip(groupings, tables, strict=True):
        groups += _groups_of(grouping, table)
    return Report(
        n_rows=int(n_rows),
        r2=_r2(mean_squared_error, target_variance),
        y_std=float(np.sqrt(target_variance)),
        standard_errors=standard_errors,
        levels=_LEVELS.copy(),
        observed=inside / n_rows,
        pit=pit / n_rows,
        groups=tuple(groups),
        calibrated=calibrated,
        residuals=residuals,
        scope=scope,
        **scores,
    )
