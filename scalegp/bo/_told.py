"""Checking what `Optimizer.tell` is given."""

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scalegp._data.tables import as_frame, is_table
from scalegp.bo._parameters import Integer
from scalegp.bo._problem import Problem

Names = list[Hashable]


class Told(NamedTuple):
    """Numbers (n, d), their outcomes (n, k), which of those (k,) were given, and any `Names`."""

    X: np.ndarray
    Y: np.ndarray
    is_given: np.ndarray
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


def _check_within(problem: Problem, X: np.ndarray) -> None:
    is_within = np.isfinite(X) & problem.are_within(X)
    for column, bound in enumerate(problem.parameters.values()):
        x, inside = X[:, column], is_within[:, column]
        if isinstance(bound, Integer) and (fractional := inside & (x % 1 != 0)).any():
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


def _unnamed_points(problem: Problem, X: Any, earlier: Names | None) -> tuple[np.ndarray, Any]:
    """X is (n, d), one point (d,), or with a single input (n,). The first names told are kept."""
    if isinstance(X, Mapping):
        raise TypeError("Give a point as a sequence of numbers, in the order of the bounds.")
    width = len(problem.parameters)
    points = np.array(X, float)
    if points.ndim < 2:
        points = points.reshape((-1, 1) if width == 1 else (1, -1))
    if points.shape[1:] != (width,):
        raise ValueError(f"X has shape {points.shape}. Give {width} column(s), one for each bound.")
    names = _input_names(X, width)
    if names and earlier:
        points = points[:, _column_order(names, earlier)]
    _check_within(problem, points)
    return points, earlier or names


def _as_table(given: Any, known: list[str]) -> pd.DataFrame | None:
    """From a table, one row or several as mappings, or a mapping of columns; or else None."""
    if isinstance(given, pd.Series) and len(given) and set(given.index) & set(known):
        given = given.to_dict()
    if isinstance(given, Mapping):
        are_cells = all(np.ndim(value) == 0 for value in given.values())
        # Columns pair by position, whatever their index.
        columns = {name: list(cells) if np.ndim(cells) else cells for name, cells in given.items()}
        return pd.DataFrame([columns] if are_cells else columns)
    if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping | pd.Series):
        if len({frozenset(row.keys()) for row in given}) > 1:
            raise ValueError("The rows have different names. Tell each kind in a call of its own.")
        return pd.DataFrame([dict(row) for row in given])
    return as_frame(given) if is_table(given) else None


def _refuse_unknown(table: pd.DataFrame, known: list[str], what: str) -> None:
    if unknown := [name for name in table.columns if name not in known]:
        raise ValueError(f"{what} has the unknown name {unknown[0]!r}. The names are {known}.")


def checked_points(problem: Problem, X: Any, earlier: Names | None) -> tuple[np.ndarray, Any]:
    """Numbers (n, d), and the names by which an unnamed search matches later tables."""
    if not problem.is_named:
        return _unnamed_points(problem, X, earlier)
    known = [*problem.parameters, *problem.outcomes]
    table = _as_table(X, known)
    if table is None:
        raise TypeError(
            f"Give points as a DataFrame or a mapping, with {list(problem.parameters)}."
        )
    _refuse_unknown(table, known, "X")
    return problem.numbers(table, "X"), None


def _results(problem: Problem, X: Any, y: Any, n_rows: int) -> pd.DataFrame:
    """A column for each outcome that was given."""
    outcomes = problem.outcomes
    is_plain = not problem.is_named and len(outcomes) == 1 and not isinstance(y, Mapping)
    table = None if is_plain else _as_table(X if y is None else y, outcomes)
    if table is None and isinstance(y, pd.Series) and y.name in outcomes:
        table = y.to_frame()
    if table is not None:
        _refuse_unknown(table, [*outcomes, *problem.parameters], "y")
        table = table[[name for name in table.columns if name in outcomes]]
    elif y is not None and len(outcomes) == 1:
        table = pd.DataFrame({outcomes[0]: np.array(y, float).reshape(-1)})
    elif not problem.is_named and np.size(y) == n_rows * len(outcomes):
        table = pd.DataFrame(np.reshape(y, (n_rows, -1)), columns=outcomes)
    if table is None or not table.shape[1]:
        raise ValueError(f"Give the results by name, as a DataFrame or a mapping with {outcomes}.")
    if len(table) != n_rows:
        raise ValueError(f"X has {n_rows} point(s) and y has {len(table)} value(s). Give one each.")
    return table


def checked_told(problem: Problem, X: Any, y: Any, earlier_names: Names | None) -> Told:
    points, names = checked_points(problem, X, earlier_names)
    table = _results(problem, X, y, len(points))
    _check_row_labels(X, y)
    Y = np.full((len(points), len(problem.outcomes)), np.nan)
    for name, cells in table.items():
        try:
            Y[:, problem.outcomes.index(name)] = cells.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name!r} must hold numbers, or NaN for a failure: {error}."
            ) from None
    if (is_outside := ~problem.are_within(points)).any():
        row, column = np.argwhere(is_outside)[0]
        name = list(problem.parameters)[column]
        warnings.warn(
            f"Row {row} has {points[row, column]:g} for {name!r}, which is outside its range. Such "
            "runs teach the model, but cannot be the best.",
            stacklevel=3,
        )
    return Told(points, Y, np.isin(problem.outcomes, table.columns), names)
