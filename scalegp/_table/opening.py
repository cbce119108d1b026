"""The user's X and y, of any kind, as checked rows: for a fit, or for a model that has a schema."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from scalegp._runtime.devices import on_host
from scalegp._table import arrays, columns
from scalegp._table.dask_rows import DaskRows, dask_parts, is_dask, read_dask
from scalegp._table.rows import ArrayRows, Extras, Rows
from scalegp._table.scaling import Warp
from scalegp._table.schema import Encoded, Schema
from scalegp.sources import Parquet

Listed = Sequence[int | str]


def _surveyed(
    schema: Schema, each_part: columns.EachPart, doubtful: list[int], listed: Listed
) -> Schema:
    """With how to read each column. The user has `listed` some as categories."""
    if not doubtful and not listed:
        return schema
    labelled = {schema.position(column, "categorical") for column in listed}
    titles = [schema.label(column) for column in range(schema.n_columns)]
    schema = replace(schema, columns=columns.survey(each_part, titles, doubtful, labelled))
    if schema.geographic and schema.of_kind("number")[:2] != [0, 1]:
        raise ValueError(
            f"With geographic=True the first two columns are longitude and latitude, but "
            f"{titles[:2]} are not both numbers. Put the coordinates first."
        )
    return schema


def training_cells(
    owner: str, X: Any, *, geographic: bool, categorical: Listed
) -> tuple[Schema, np.ndarray]:
    """The schema of training inputs in memory, which has no encoding yet, and their cells."""
    if isinstance(X, Encoded):
        return X
    if columns.is_table(X):
        is_numeric = not columns.not_numeric(X)
    else:
        is_numeric = getattr(getattr(X, "dtype", None), "kind", "f") not in "mM"
        is_numeric &= not columns.are_times(X)
    if is_numeric and not categorical:
        return Schema.of_numbers(owner, X, geographic)
    arrays.require_in_memory(X)
    frame = columns.as_frame(X)
    schema = Schema.of_titles(owner, frame.columns, geographic)
    schema = _surveyed(schema, columns.whole_table(frame), columns.not_numeric(frame), categorical)
    return schema, schema.cells(frame)


def _array_rows(cells: np.ndarray, X: Any, y: Any, extras: Extras) -> ArrayRows:
    arrays.require_same_order(X, y, "y")
    y = arrays.check_target(y, len(cells))
    extras = arrays.check_extras(X, extras, len(cells))
    return ArrayRows(cells, y, **extras, has_gaps=bool(arrays.columns_with_gaps(cells).any()))


def _dask_titles(X: Any) -> Sequence[Any]:
    if X.ndim != 2:
        raise ValueError("X must have rows and columns. For one input, reshape(-1, 1).")
    return X.columns if hasattr(X, "columns") else range(X.shape[1])


def dask_cells(schema: Schema, X: Any) -> Any:
    """The cells of a Dask collection, uncomputed, if it has the schema's columns."""
    schema.check_titles(_dask_titles(X))
    if schema.columns is None and not columns.not_numeric(columns.as_frame(X._meta)):
        return X
    return read_dask(schema.readers, X)


def _dask_rows(schema: Schema, X: Any, y: Any, extras: Extras, seed: int, gaps: bool) -> Rows:
    arrays.as_numbers(getattr(y, "_meta", y), "y", arrays.FOR_TEXT_IN_Y)
    return DaskRows.open(dask_cells(schema, X), y, extras, seed, gaps, schema.geographic)


def _parquet_columns(source: Parquet, y: Any, extras: Extras, known: Sequence[str] | None) -> Any:
    from scalegp._table.parquet import ParquetColumns

    if y is not None or extras:
        raise ValueError(
            "Pass a Parquet source alone: it names its own columns for y, noise_var and the like."
        )
    return ParquetColumns(source, known)


def name_of(column: Any) -> str | None:
    name = getattr(column, "name", None)
    # A Dask array's name is a key of its graph.
    return name if isinstance(name, str) and not hasattr(column, "chunks") else None


def training_rows(
    owner: str, X: Any, y: Any, extras: Extras, *, geographic: bool, categorical: Listed, seed: int
) -> tuple[Schema, Rows]:
    """The schema of training data of any kind, which has no encoding yet, and rows of cells."""
    rows: Rows
    if isinstance(X, Parquet):
        found = _parquet_columns(X, y, extras, None)
        schema = Schema.of_titles(owner, found.inputs, geographic)
        schema = _surveyed(schema, found.each_part, found.doubtful, categorical)
        rows = found.rows(schema.readers, seed, True, geographic)
    elif is_dask(X) and y is not None:
        schema = Schema.of_titles(owner, _dask_titles(X), geographic)
        doubtful = columns.not_numeric(columns.as_frame(X._meta))
        schema = _surveyed(schema, dask_parts(X), doubtful, categorical)
        rows = _dask_rows(schema, X, y, extras, seed, gaps=True)
    else:
        arrays.require_target(y)
        schema, cells = training_cells(owner, X, geographic=geographic, categorical=categorical)
        rows = _array_rows(cells, X, y, extras)
    return replace(schema, target_name=X.target if isinstance(X, Parquet) else name_of(y)), rows


def _cell_rows(schema: Schema, X: Any, y: Any, extras: Extras) -> Rows:
    if isinstance(X, Parquet):
        found = _parquet_columns(X, y, extras, schema.names)
        schema.check_titles(found.inputs)
        return found.rows(schema.readers, 0, schema.takes_gaps, schema.geographic)
    if is_dask(X) and y is not None:
        return _dask_rows(schema, X, y, extras, 0, schema.takes_gaps)
    arrays.require_target(y)
    return _array_rows(schema.cells(X), X, y, extras)


def new_rows(schema: Schema, X: Any, y: Any, extras: Extras) -> Rows:
    """Rows of features that the fit has not seen. Nothing large is copied or loaded."""
    if isinstance(X, Encoded):
        return _array_rows(X.X, X, y, extras)
    rows = _cell_rows(schema, X, y, extras)
    schema.refuse_fill_values(rows.reservoir.X, rows.reservoir.y)
    if schema.encoding is None and not rows.has_gaps:
        return rows
    return rows.mapped(schema.encode_rows)


def rows_as_fitted(schema: Schema, X: Any, y: Any, extras: Extras) -> Rows:
    """Training rows again, with the features that they had in the fit."""
    encoding = schema.encoding
    if encoding is None or not encoding.is_learned or isinstance(X, Encoded):
        return new_rows(schema, X, y, extras)
    rows = _cell_rows(schema, X, y, extras)
    if rows.count < encoding.n_rows:
        raise ValueError(
            "A training row's categories are coded by its place among the rows, so pass all "
            f"{encoding.n_rows:,} of them, in the order of the fit, and not {rows.count:,}."
        )
    return rows.numbered().mapped(encoding.of_training_rows)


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
