"""Sums over scored rows, which add across chunks and machines, and the report that they give.

    mean = sum(t) / n,      standard error = sqrt((sum(t^2) / n - mean^2) / (n - 1))

for each row's term t of a score. The RMSE's standard error is the mean square's over `2 RMSE`.
"""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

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
# Until its root is taken, the RMSE is a mean like the others.
_SCORES = "rmse", "mae", "nll", "crps", "coverage", "interval_score"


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


def _box_label(low: np.ndarray, high: np.ndarray, schema: Schema) -> str:
    limits = []
    for place, (name, *ends) in enumerate(zip(schema.labels, low, high, strict=True)):
        above, below = (np.isfinite(end) and schema.in_words(place, end) for end in ends)
        if above and below:
            limits.append(f"{above} < {name} <= {below}")
        elif above or below:
            limits.append(f"{name} > {above}" if above else f"{name} <= {below}")
    return ", ".join(limits) or "everywhere"


def by_region(X: np.ndarray, schema: Schema, relevance: np.ndarray) -> Grouping:
    """Up to eight boxes `low < x <= high`, made by halving the rows.

    Cuts go across the column of X (n, d) whose std times its `relevance` (d,) is largest.
    """

    def halve(rows: np.ndarray, low: np.ndarray, high: np.ndarray, halvings: int) -> list[Any]:
        column = np.argmax(rows.std(0) * relevance)
        middle, is_cut = np.median(rows[:, column]), np.arange(len(low)) == column
        is_below = rows[:, column] <= middle
        if not halvings or min(is_below.sum(), (~is_below).sum()) < _FEWEST_A_GROUP:
            return [(low, high)]
        below = halve(rows[is_below], low, np.where(is_cut, middle, high), halvings - 1)
        return below + halve(rows[~is_below], np.where(is_cut, middle, low), high, halvings - 1)

    def places(X: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.argmax([((low < X) & (high >= X)).all(1) for low, high in boxes], 0)

    unbounded = np.full(X.shape[1], np.inf)
    boxes = halve(X, -unbounded, unbounded, _HALVINGS if relevance.any() else 0)
    return Grouping("region", [_box_label(low, high, schema) for low, high in boxes], places)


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
    """Of n rows.

    Attributes:
        terms: (n, 6), whose means are the `_SCORES`.
        pit: The predictive distribution function at y.
        width: Of the 95% interval.
    """

    y: np.ndarray
    terms: np.ndarray
    pit: np.ndarray
    width: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, predictive: Predictive, log_scores: np.ndarray) -> "Scored":
        lower, upper = predictive.interval(LEVEL)
        error, is_covered = y - predictive.mean, (lower <= y) & (y <= upper)
        of_interval = is_covered, interval_score(y, lower, upper, LEVEL)
        terms = error**2, abs(error), -log_scores, predictive.crps(y), *of_interval
        return cls(y, np.column_stack(terms), predictive.pit(y), upper - lower)


def _group_table(scored: Scored, X: np.ndarray, grouping: Grouping) -> np.ndarray:
    """(groups, 3): the rows, those covered, and their squared errors."""
    places = grouping.places(X, scored.width)
    summed = None, *(scored.terms[:, _SCORES.index(name)] for name in ("coverage", "rmse"))
    return np.column_stack([np.bincount(places, one, len(grouping.labels)) for one in summed])


def tally(
    scored: Scored, X: np.ndarray, groupings: Sequence[Grouping], origin: float
) -> list[np.ndarray]:
    """The sums over rows with inputs X (n, d), for `report_of`.

    `origin` is any one target, about which the others keep their digits.
    """
    terms = np.column_stack([np.ones(len(X)), scored.y - origin, scored.terms])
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


def report_of(
    sums: list[np.ndarray], groupings: Sequence[Grouping], calibrated: bool, scope: Scope = ANY_ROWS
) -> Report:
    """From what `tally` gave, added over all the chunks."""
    totals, squares, inside, pit, *tables = sums
    n_rows = totals[0]
    means = totals / n_rows
    with np.errstate(over="ignore", invalid="ignore"):
        variances = np.nan_to_num(squares / n_rows - means**2, nan=np.inf).clip(0)
    target_variance, errors = variances[1], np.sqrt(variances[2:] / max(n_rows - 1, 1))
    scores = dict(zip(_SCORES, means[2:].tolist(), strict=True))
    standard_errors = dict(zip(_SCORES, errors.tolist(), strict=True))

    mean_squared_error = scores["rmse"]
    scores["rmse"] = mean_squared_error**0.5
    if scores["rmse"] != 0:
        standard_errors["rmse"] /= 2 * scores["rmse"]

    # Constant targets are either met or not.
    r2 = 1 - mean_squared_error / target_variance if target_variance else mean_squared_error == 0
    return Report(
        n_rows=int(n_rows),
        r2=float(r2),
        y_std=float(np.sqrt(target_variance)),
        standard_errors=standard_errors,
        levels=_LEVELS.copy(),
        observed=inside / n_rows,
        pit=pit / n_rows,
        groups=tuple(chain(*map(_groups_of, groupings, tables))),
        calibrated=calibrated,
        scope=scope,
        **scores,
    )
