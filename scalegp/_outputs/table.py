"""A y of several columns, with its rows' features and extras."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from scalegp._runtime.devices import on_host
from scalegp._table import arrays, columns
from scalegp._table.dask_rows import is_dask
from scalegp._table.rows import ArrayRows, Extras
from scalegp._table.scaling import Warp


def are_several(y: Any) -> bool:
    """Whether y has more than one column."""
    if y is None:
        return False
    shape = y.shape if hasattr(y, "shape") else np.shape(np.asarray(y, dtype=object))
    return len(shape) == 2 and shape[1] > 1


def extras_of_outputs(
    X: Any, extras: Extras, names: tuple[str | int, ...], is_measured: np.ndarray
) -> Extras:
    """An array (n, t) for each of the extras of the rows X, from one number, (n,) or (n, t).

    A table's columns go by name if they have the outputs' `names`. `is_measured` is (n, t).
    """
    checked, shape = {}, is_measured.shape
    for name, given in extras.items():
        arrays.require_same_order(X, given, name)
        if columns.is_table(given) and set(columns.as_frame(given).columns) == set(names):
            given = columns.as_frame(given)[list(names)]
        values = np.asarray(on_host(given))
        by_output = [values]
        if values.shape == shape and values.dtype.kind in "iuf":
            may_lack = ~is_measured | (name == "noise_var")
            usual = 1.0 if name == "exposure" else 0.0
            by_output = list(np.where(may_lack & np.isnan(values), usual, values).T)
        found = [arrays.check_extras(None, {name: column}, shape[0]) for column in by_output]
        each = [one.get(name, np.zeros(shape[0])) for one in found]
        checked[name] = np.broadcast_to(np.column_stack(each), shape)
    return checked


def of_output(extras: Extras, output: int, rows: np.ndarray | slice = slice(None)) -> Extras:
    """One output's extras (n,), from those (n, t) of all."""
    return {name: values[rows, output] for name, values in extras.items()}


def transformed_outputs(Y: np.ndarray, warps: list[Warp | None]) -> np.ndarray:
    """A copy of Y (n, t), with any transform of each column applied."""
    transformed = Y.copy()
    for column, warp in zip(transformed.T, warps, strict=True):
        if warp is not None:
            warp.check(column[~np.isnan(column)])
            column[:] = warp.forward(column)
    return transformed


def transformed_noises(Y: np.ndarray, known: np.ndarray, warps: list[Warp | None]) -> np.ndarray:
    """The known noise variances (n, t) of Y (n, t), in the transformed units."""
    columns = zip(warps, Y.T, known.T, strict=True)
    return np.column_stack([warp.noise_var(y, one) if warp else one for warp, y, one in columns])


@dataclass(frozen=True, eq=False)
class OutputTable:
    """Rows in the user's units.

    Attributes:
        X: Their features (n, D).
        Y: (n, t), with NaN where an output was not measured.
        extras: Each is (n, t).
        names: Of the outputs; their positions if y had none.
    """

    X: np.ndarray
    Y: np.ndarray
    extras: Extras
    names: tuple[str | int, ...]

    @classmethod
    def of(cls, X: np.ndarray, y: Any, extras: Extras) -> "OutputTable":
        """From checked inputs and the user's y and extras."""
        if is_dask(y):
            raise ValueError("Several outputs need rows in memory. Call compute() on X and y.")
        given = y
        titles = list(columns.as_frame(y).columns) if columns.is_table(y) else []
        y = on_host(y)
        y = arrays.as_numbers(y, "y", arrays.FOR_TEXT_IN_Y)
        if np.ma.isMaskedArray(y):
            y = np.ma.filled(y.astype(float), np.nan)
        Y = check_array(y, dtype=np.float64, ensure_all_finite=False, input_name="y")
        arrays.require_length(Y, len(X))
        if where := arrays.find_marked(Y, np.isinf):
            raise ValueError(f"y is infinite {where}. Put NaN where an output was not measured.")
        is_named = titles and all(isinstance(title, str) for title in titles)
        if len(set(titles)) < len(titles):
            raise ValueError(f"The columns of y must have different names, not {titles}.")
        names = tuple(titles if is_named else range(Y.shape[1]))
        return cls(X, Y, extras_of_outputs(given, extras, names, ~np.isnan(Y)), names)

    @property
    def is_measured(self) -> np.ndarray:
        return ~np.isnan(self.Y)

    @property
    def known(self) -> np.ndarray:
        """Noise variances (n, t)."""
        return self.extras.get("noise_var", np.broadcast_to(0.0, self.Y.shape))

    def in_order_of(self, names: tuple[str | int, ...]) -> "OutputTable":
        """With a model's outputs, matched by name if both have names."""
        is_named = isinstance(self.names[0], str) and isinstance(names[0], str)
        if len(self.names) != len(names) or (is_named and {*self.names} != {*names}):
            raise ValueError(f"y has the outputs {self.names}, but the model has {names}.")
        order = list(map(self.names.index, names)) if is_named else list(range(len(names)))
        extras = {name: values[:, order] for name, values in self.extras.items()}
        return replace(self, Y=self.Y[:, order], extras=extras, names=names)

    def as_rows(self) -> ArrayRows:
        """All its numbers as inputs, by which a checkpoint knows it."""
        extras = {"noise_var": self.known, **self.extras}
        return ArrayRows(np.hstack([self.X, self.Y, *extras.values()]), np.zeros(len(self.X)))

    def rows_of(self, output: int) -> ArrayRows:
        """Those at which one output was measured."""
        rows = ~np.isnan(self.Y[:, output])
        X, y = self.X[rows], self.Y[rows, output]
        extras = arrays.check_extras(None, of_output(self.extras, output, rows), len(y))
        return ArrayRows(X, y, **extras, has_gaps=bool(np.isnan(X).any()))
