"""The targets of several outputs, checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from scalegp._data import arrays, tables
from scalegp._data.dask_rows import is_dask
from scalegp._data.rows import ArrayRows
from scalegp._data.warp import Warp
from scalegp._runtime.devices import on_host


def are_several(y: Any) -> bool:
    """Whether y has more than one column."""
    if y is None:
        return False
    shape = y.shape if hasattr(y, "shape") else np.shape(np.asarray(y, dtype=object))
    return len(shape) == 2 and shape[1] > 1


def known_noises(noise_var: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Variances (n, t), from None, one number, one for each row or one for each cell."""
    if noise_var is None:
        return np.broadcast_to(0.0, shape)
    given = np.asarray(on_host(noise_var))
    if given.shape != shape:
        of_rows = np.asarray(arrays.check_noise_var(given, shape[0]))
        return np.broadcast_to(of_rows[:, None], shape)
    # A cell that was not measured need have no variance.
    checked = arrays.check_noise_var(np.where(np.isnan(given), 0, given).ravel(), given.size)
    return np.asarray(checked).reshape(shape)


def transformed_outputs(Y: np.ndarray, warps: list[Warp | None]) -> np.ndarray:
    """A copy of Y (n, t), with any transform of each column applied."""
    transformed = Y.copy()
    for column, warp in zip(transformed.T, warps, strict=True):
        if warp is not None:
            warp.check(column[~np.isnan(column)])
            column[:] = warp.forward(column)
    return transformed


@dataclass(frozen=True, eq=False)
class OutputTable:
    """Rows in the user's units.

    Attributes:
        X: Their features (n, D).
        Y: (n, t), with NaN where an output was not measured.
        known: Noise variances (n, t).
        names: Of the outputs; their positions if y had none.
    """

    X: np.ndarray
    Y: np.ndarray
    known: np.ndarray
    names: tuple[str | int, ...]

    @classmethod
    def of(cls, X: np.ndarray, y: Any, noise_var: Any) -> "OutputTable":
        """From checked inputs and the user's y and `noise_var`."""
        if is_dask(y):
            raise ValueError("Several outputs need rows in memory. Call compute() on X and y.")
        titles = list(tables.as_frame(y).columns) if tables.is_table(y) else []
        y = on_host(y)
        y = arrays.as_numbers(y, "y", arrays.FOR_TEXT_IN_Y)
        if np.ma.isMaskedArray(y):
            y = np.ma.filled(y.astype(float), np.nan)
        Y = check_array(y, dtype=np.float64, ensure_all_finite=False, input_name="y")
        arrays.require_length(Y, len(X))
        if where := arrays.find_marked(Y, np.isinf):
            raise ValueError(
                f"y is infinite in row {where.row}, column {where.column} (from 0). Put NaN where "
                "an output was not measured."
            )
        is_named = titles and all(isinstance(title, str) for title in titles)
        if len(set(titles)) < len(titles):
            raise ValueError(f"The columns of y must have different names, not {titles}.")
        names = tuple(titles if is_named else range(Y.shape[1]))
        return cls(X, Y, known_noises(noise_var, Y.shape), names)

    @property
    def is_measured(self) -> np.ndarray:
        return ~np.isnan(self.Y)

    def as_rows(self) -> ArrayRows:
        """All its numbers as inputs, by which a checkpoint knows it."""
        return ArrayRows(np.hstack([self.X, self.Y, self.known]), np.zeros(len(self.X)))

    def rows_of(self, output: int) -> ArrayRows:
        """Those at which one output was measured."""
        rows = np.flatnonzero(~np.isnan(self.Y[:, output]))
        known = self.known[rows, output]
        return ArrayRows(self.X[rows], self.Y[rows, output], known if known.any() else None)
