"""Sums over scored rows, which add across chunks and machines, and the report that they give."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scalegp._calibration.groups import Grouping
from scalegp._calibration.predictive import Predictive
from scalegp._calibration.report import LEVEL, Group, Report
from scalegp._calibration.scores import interval_score

_LEVELS = np.append(np.arange(1, 20) / 20, 0.99)
_PIT_BINS = 20
_MEANS = ("rmse", "mae", "nll", "crps", "coverage", "interval_score")


class Scored(NamedTuple):
    """Each row's terms (n, 6) of `_MEANS`, and its target, PIT and 95% interval's width.

    Its interval holds it at every level above `least_level`.
    """

    terms: np.ndarray
    y: np.ndarray
    pit: np.ndarray
    width: np.ndarray
    least_level: np.ndarray

    @classmethod
    def of(
        cls,
        y: np.ndarray,
        predictive: Predictive,
        interval: tuple[np.ndarray, np.ndarray],
        least_level: np.ndarray | None = None,
    ) -> "Scored":
        (lower, upper), error, pit = interval, y - predictive.mean, predictive.pit(y)
        proper = -predictive.log_density(y), predictive.crps(y)
        of_interval = (lower <= y) & (y <= upper), interval_score(y, lower, upper, LEVEL)
        terms = np.column_stack([error**2, np.abs(error), *proper, *of_interval])
        least_level = np.abs(2 * pit - 1) if least_level is None else least_level
        return cls(terms, y, pit, upper - lower, least_level)


def tally(
    scored: Scored, X: np.ndarray, groupings: Sequence[Grouping], origin: float
) -> list[np.ndarray]:
    """The sums. `origin` is any one target, about which the others keep their digits."""
    values = np.column_stack([np.ones(len(X)), scored.y - origin, scored.terms])
    with np.errstate(over="ignore"):
        sums = [values.sum(0), np.square(values).sum(0)]
    sums.append(np.searchsorted(np.sort(scored.least_level), _LEVELS - 1e-12))
    sums.append(np.histogram(scored.pit.clip(0, 1), _PIT_BINS, (0, 1))[0])
    for grouping in groupings:
        places, size = grouping(X, scored.width), len(grouping.labels)
        weights = None, scored.terms[:, _MEANS.index("coverage")], scored.terms[:, 0]
        sums.append(np.array([np.bincount(places, weight, size) for weight in weights]).T)
    return [np.asarray(total, float) for total in sums]


def report_of(sums: list[np.ndarray], groupings: Sequence[Grouping], calibrated: bool) -> Report:
    totals, squares, inside, pit, *tables = sums
    count = totals[0]
    with np.errstate(over="ignore", invalid="ignore"):
        variances = np.nan_to_num(squares / count - (totals / count) ** 2, nan=np.inf).clip(0)
    means = dict(zip(_MEANS, map(float, totals[2:] / count), strict=True))
    errors = dict(zip(_MEANS, map(float, np.sqrt(variances[2:] / max(count - 1, 1))), strict=True))
    # Constant targets score 1 if they are met, and otherwise 0.
    r2 = 1 - means["rmse"] / variances[1] if variances[1] else means["rmse"] == 0
    means["rmse"] **= 0.5
    errors["rmse"] /= 2 * means["rmse"] or 1
    groups = [
        Group(
            by=grouping.by,
            label=label,
            n_rows=int(size),
            coverage=float(covered / size),
            standard_error=float(np.sqrt(covered * (size - covered) / size**3)),
            rmse=float(np.sqrt(squared / size)),
        )
        for grouping, table in zip(groupings, tables, strict=True)
        for label, (size, covered, squared) in zip(grouping.labels, table, strict=True)
        if size
    ]
    return Report(
        n_rows=int(count),
        r2=float(r2),
        standard_errors=errors,
        levels=_LEVELS.copy(),
        observed=inside / count,
        pit=pit / count,
        groups=tuple(groups),
        calibrated=calibrated,
        **means,
    )
