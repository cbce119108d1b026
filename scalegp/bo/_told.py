"""Checking what `Optimizer.tell` is given."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scalegp.bo._space import Integer, Real

Names = list[Hashable]

_FLOAT32_ROUNDING = 1e-7


class Told(NamedTuple):
    """Points (n, d) in the order of the bounds, their values (n,), and the inputs' names if any."""

    points: np.ndarray
    values: np.ndarray
    names: Names | None


def _input_names(X: Any, width: int) -> Names | None:
    if isinstance(X, pd.Series):
        is_one_point = width > 1
        return list(X.index) if is_one_point else None
    # Arrow's `columns` are the data, whereas those of pandas and Polars are the names.
    names = getattr(X, "column_names", getattr(X, "columns", None))
    return None if names is None else list(names)


def _column_order(names: Names, earlier: Names) -> list[int]:
    """Where each of the `earlier` names stands among `names`. Unrelated names go by position."""
    moved = [name for name, old in zip(names, earlier, strict=True) if name != old]
    if set(moved).isdisjoint(earlier):
        return list(range(len(names)))
    if set(names) != set(earlier) or len(set(names)) < len(names):
        raise ValueError(
            f"X has the columns {names}, but an earlier tell had {earlier}. Give the same names, "
            "or an array in the order of the bounds."
        )
    return [names.index(name) for name in earlier]


def _check_row_labels(X: Any, y: Any) -> None:
    """Rows are not matched, as a fresh Series may well be in the order of a sorted table's rows."""
    labelled = (pd.DataFrame, pd.Series)
    if not isinstance(X, labelled) or not isinstance(y, labelled):
        return
    if not X.index.equals(y.index) and Counter(X.index) == Counter(y.index):
        raise ValueError(
            "X and y have the same index labels in different orders. Pass y.loc[X.index] to pair "
            "them by label, or y.to_numpy() to pair them by position."
        )


def _check_within(bound: Real, x: np.ndarray, column: int) -> None:
    slack = _FLOAT32_ROUNDING * np.abs(x)
    inside = np.isfinite(x) & (x + slack >= bound.low) & (x - slack <= bound.high)
    if isinstance(bound, Integer):
        fractional = inside & (x % 1 != 0)
        if fractional.any():
            row = int(fractional.argmax())
            raise ValueError(
                f"X has {x[row]:g} in row {row}, column {column}, but {bound} takes "
                "whole numbers. Round it, or use Real."
            )
    if not inside.all():
        row = int(inside.argmin())
        raise ValueError(
            f"X has {x[row]:g} in row {row}, column {column}, which is outside {bound}. "
            "Leave that point out, or widen the bounds."
        )


def checked_told(X: Any, y: Any, ranges: Sequence[Real], earlier_names: Names | None) -> Told:
    """X is (n, d), one point (d,), or with a single input (n,). The first names told are kept."""
    if isinstance(X, Mapping):
        raise TypeError("Give a point as a sequence of numbers, in the order of the bounds.")
    width = len(ranges)
    points = np.array(X, float)
    values = np.array(y, float).reshape(-1)
    if points.ndim < 2:
        points = points.reshape((-1, 1) if width == 1 else (1, -1))
    if points.shape != (len(values), width):
        raise ValueError(
            f"X has shape {points.shape} and y has {len(values)} value(s). Give one value for "
            f"each point, and {width} column(s), one for each bound."
        )
    _check_row_labels(X, y)
    names = _input_names(X, width)
    if names and earlier_names:
        points = points[:, _column_order(names, earlier_names)]
    for column, bound in enumerate(ranges):
        _check_within(bound, points[:, column], column)
    return Told(points, values, earlier_names or names)
