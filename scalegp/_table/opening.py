"""The user's X and y, of any kind, as checked rows: for a fit, or for a model that has a schema."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scalegp._table import arrays, columns
from scalegp._table.dask_rows import DaskRows, dask_parts, is_dask, read_dask
from scalegp._table.rows import ArrayRows, Extras, Rows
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
    arrays.refuse_path(X)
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
    arrays.refuse_path(X)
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
