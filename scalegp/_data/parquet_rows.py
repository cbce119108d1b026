"""Training rows in Parquet files, read a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from scalegp._data.arrays import DROP_OR_FILL, find_bad_cells
from scalegp._data.columns import Column, as_series
from scalegp._data.parquet_table import ParquetTable
from scalegp._data.rows import ArrayRows, Batch, Extras, Rows
from scalegp._data.samples import reservoir_places
from scalegp._data.tables import Columns, from_arrow
from scalegp._runtime.files import PathLike

# How many numbers are kept for random access.
_RESERVOIR_NUMBERS = 2**23
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)


def _is_numeric(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _NUMERIC)


@dataclass(frozen=True)
class ParquetColumns:
    """The columns of a table that are in use. `outputs` are the target and any extras."""

    table: ParquetTable
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The names that `Batch` has for the outputs after the target.
    extras: tuple[str, ...]

    @classmethod
    def open(
        cls, path: PathLike, inputs: Sequence[str] | None, target: str, extras: Extras
    ) -> "ParquetColumns":
        """By default, the inputs are all the columns but the outputs and the index."""
        outputs = [target, *extras.values()]
        table = ParquetTable(path)
        if not table.parts:
            raise ValueError(f"{path} has no rows.")
        if inputs is None:
            left_out = {*outputs, *table.index, *table.outer_keys}
            inputs = [name for name in table.types if name not in left_out]
        if not inputs:
            raise ValueError(f"{path} has no input columns. To use an index, name it in inputs=.")
        for part in table.parts:
            if absent := [name for name in (*inputs, *outputs) if name not in part.types]:
                raise ValueError(
                    f"{part.file} has no column {absent[0]!r}. Its columns are {list(part.types)}. "
                    "Name those to use in target= and inputs=."
                )
        return cls(table, tuple(inputs), tuple(outputs), tuple(extras))

    @property
    def doubtful(self) -> list[int]:
        """The positions of the inputs whose type is not that of a number."""
        types = [self.table.types[name] for name in self.inputs]
        return [place for place, kind in enumerate(types) if not _is_numeric(kind)]

    def each_part(self, function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Any:
        """As `tables.EachPart`."""
        names = [self.inputs[position] for position in positions]
        return (function(from_arrow(batch)) for _, _, batch in self.table.batches(names))

    def rows(self, columns: Columns, seed: int, gaps: bool) -> "ParquetRows":
        """Check every row, and draw the reservoir. `gaps` allows NaN in the inputs."""
        n_rows = sum(part.n_rows for part in self.table.parts)
        places = reservoir_places(n_rows, len(self.inputs), _RESERVOIR_NUMBERS, seed)
        return ParquetRows(self, columns, gaps, n_rows, places).with_reservoir()


def _as_floats(column: Column, cells: pa.Array, name: str, start: int) -> np.ndarray:
    """`cells` begin at row `start` of their file."""
    if column.kind == "number" and _is_numeric(cells.type):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    series = as_series(cells, name).set_axis(range(start, start + len(cells)))
    values = column.read(series)
    column.warn_of_surprises(series, values)
    return values


@dataclass(frozen=True)
class ParquetRows(Rows):
    """`columns` says how to read the inputs, and `places` are those of the reservoir's rows."""

    source: ParquetColumns
    columns: Columns
    allows_gaps: bool
    n_rows: int
    places: np.ndarray
    sampled: ArrayRows | None = None
    is_numbered: bool = False

    @property
    def count(self) -> int:
        return self.n_rows

    @property
    def reservoir(self) -> ArrayRows:
        assert self.sampled is not None
        return self.sampled

    def batches(self, size: int) -> Iterator[Batch]:
        if self.reservoir.count == self.count:
            yield from replace(self.reservoir, transforms=self.transforms).batches(size)
            return
        start = 0
        for numbers in self._read():
            rows = self._as_rows(numbers)
            if self.is_numbered:
                rows = rows.numbered_as(start + np.arange(rows.count))
            yield from rows.batches(size)
            start += rows.count

    def numbered(self) -> "ParquetRows":
        return replace(self, sampled=self.reservoir.numbered_as(self.places), is_numbered=True)

    def with_reservoir(self) -> "ParquetRows":
        reservoir = np.empty((len(self.places), len(self._names)))
        has_gaps = False
        start = 0
        for numbers in self._read():
            first, last = np.searchsorted(self.places, [start, start + len(numbers)])
            reservoir[first:last] = numbers[self.places[first:last] - start]
            has_gaps = has_gaps or bool(np.isnan(numbers).any())
            start += len(numbers)
        return replace(self, sampled=self._as_rows(reservoir), has_gaps=has_gaps)

    @property
    def _names(self) -> tuple[str, ...]:
        return self.source.inputs + self.source.outputs

    def _as_rows(self, numbers: np.ndarray) -> ArrayRows:
        n_inputs = len(self.source.inputs)
        X = numbers[:, :n_inputs]
        y = numbers[:, n_inputs]
        extras = dict(zip(self.source.extras, numbers[:, n_inputs + 1 :].T, strict=True))
        return ArrayRows(X, y, **extras, transforms=self.transforms)

    def _read(self) -> Iterator[np.ndarray]:
        """Every row, in order, as checked float64 arrays of the inputs and then the outputs."""
        readers = self.columns + (Column(),) * len(self.source.outputs)
        n_with_gaps = len(self.source.inputs) if self.allows_gaps else 0
        for file, start, batch in self.source.table.batches(self._names):
            columns = zip(readers, batch.columns, self._names, strict=True)
            try:
                numbers = np.array([_as_floats(*column, start) for column in columns]).T
            except ValueError as error:
                raise ValueError(f"{file}: {error}") from None
            if bad := find_bad_cells(numbers, extras=self.source.extras, n_with_gaps=n_with_gaps):
                raise ValueError(
                    f"{file}: the column {self._names[bad.column]!r} has {bad.value} in row "
                    f"{start + bad.row} (from 0). {DROP_OR_FILL}"
                )
            yield numbers
