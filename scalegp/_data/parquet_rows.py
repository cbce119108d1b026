"""Training rows in Parquet files, read a batch at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from scalegp._data.cells import DROP_OR_FILL, find_bad_cells
from scalegp._data.column_types import warn_of_categories
from scalegp._data.parquet_table import ParquetTable, Part
from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._data.samples import reservoir_places
from scalegp._data.tables import Columns
from scalegp._runtime.files import PathLike

# How many numbers are read at once, and how many are kept for random access.
_READ_NUMBERS = 2**20
_RESERVOIR_NUMBERS = 2**23
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)


def _is_numeric(table: ParquetTable, part: Part, name: str) -> bool:
    if name in part.stored:
        return any(test(part.stored[name]) for test in _NUMERIC)
    return name not in table.text_keys


def _require_columns(part: Part, names: Sequence[str]) -> None:
    for name in names:
        if name not in part.names:
            raise ValueError(f"{part.file} has no column {name!r}. Its columns are {part.names}.")


def _require_numbers(table: ParquetTable, part: Part, names: Sequence[str]) -> None:
    for name in names:
        if not _is_numeric(table, part, name):
            kind = part.stored.get(name, table.types[name])
            raise ValueError(
                f"{part.file}: the column {name!r} holds {kind}, not numbers. Convert it, or "
                "choose columns of numbers with target= and inputs=."
            )


def _default_inputs(
    table: ParquetTable, parts: Sequence[Part], outputs: Sequence[str]
) -> list[str]:
    """The columns besides the outputs and the index, on which all `parts` must agree."""
    left_out = {*outputs, *table.index, *table.outer_keys, *table.text_keys}
    inputs = [name for name in parts[0].names if name not in left_out]
    for part in parts:
        _require_columns(part, [*inputs, *outputs])
        others = [name for name in part.names if name not in left_out]
        if set(others) != set(inputs):
            raise ValueError(
                f"{part.file} has the inputs {others}, but {parts[0].file} has {inputs}. Name the "
                "columns to use in inputs=."
            )
    if unused_keys := sorted(table.text_keys - table.outer_keys):
        warnings.warn(
            f"The partition keys {unused_keys} are not numbers, so they are not inputs. Name the "
            "columns to use in inputs= to silence this.",
            stacklevel=2,
        )
    return inputs


@dataclass(frozen=True)
class ParquetColumns:
    """The columns of a table that are in use. `outputs` are the target and any known noise."""

    path: PathLike
    table: ParquetTable
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def open(
        cls, path: PathLike, inputs: Sequence[str] | None, outputs: Sequence[str]
    ) -> "ParquetColumns":
        """Only the footers are read."""
        table = ParquetTable.open(path)
        parts = tuple(part for part in table.parts if part.n_rows)
        if not parts:
            raise ValueError(f"{path} has no rows.")
        if inputs is None:
            inputs = _default_inputs(table, parts, outputs)
        if not inputs:
            raise ValueError(f"{path} has no input columns. To use an index, name it in inputs=.")
        for part in parts:
            _require_columns(part, [*inputs, *outputs])
            _require_numbers(table, part, outputs)
        return cls(path, replace(table, parts=parts), tuple(inputs), tuple(outputs))

    @property
    def doubtful(self) -> list[int]:
        """The positions of the inputs whose type is not that of a number."""
        return [
            place
            for place, name in enumerate(self.inputs)
            if not all(_is_numeric(self.table, part, name) for part in self.table.parts)
        ]

    @property
    def categories(self) -> set[int]:
        """Those of the inputs that were written as categories."""
        return {place for place, name in enumerate(self.inputs) if name in self.table.categories}

    def batches(self, names: Sequence[str]) -> Iterator[tuple[Path, int, pa.RecordBatch]]:
        """These columns, each time with the file and the row of it at which they begin."""
        size = max(_READ_NUMBERS // len(names), 1024)
        for part in self.table.parts:
            start = 0
            for batch in self.table.batches(part, names, size):
                yield part.file, start, batch
                start += len(batch)

    def each_part(self, function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Any:
        """As `tables.EachPart`."""
        names = [self.inputs[position] for position in positions]
        return (function(batch.to_pandas()) for _, _, batch in self.batches(names))

    def rows(self, columns: Columns | None, seed: int, gaps: bool) -> "ParquetRows":
        """Check every row, and draw the reservoir. `gaps` allows NaN in the inputs."""
        if columns is None:
            for part in self.table.parts:
                _require_numbers(self.table, part, self.inputs)
            warn_of_categories([self.inputs[i] for i in sorted(self.categories)], str(self.path))
        n_rows = sum(part.n_rows for part in self.table.parts)
        places = reservoir_places(n_rows, len(self.inputs), _RESERVOIR_NUMBERS, seed)
        return ParquetRows(self, columns, gaps, n_rows, places).with_reservoir()


def _as_floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class ParquetRows(Rows):
    """`columns` says how to read the inputs, and `places` are those of the reservoir's rows."""

    source: ParquetColumns
    columns: Columns | None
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
        noise_var = numbers[:, -1] if len(self.source.outputs) > 1 else None
        return ArrayRows(X, y, noise_var, transforms=self.transforms)

    def _read(self) -> Iterator[np.ndarray]:
        """Every row, in order, as checked float64 arrays of the inputs and then the outputs."""
        readers = self.columns or ()
        for file, start, batch in self.source.batches(self._names):
            inputs = [
                reader.read(batch.column(place).to_pandas().rename(self._names[place]))
                for place, reader in enumerate(readers)
            ]
            numbers = np.array([*inputs, *map(_as_floats, batch.columns[len(readers) :])]).T
            self._check(numbers, file, start)
            yield numbers

    def _check(self, numbers: np.ndarray, file: Path, start: int) -> None:
        """`numbers` begin at row `start` of the file."""
        n_with_gaps = len(self.source.inputs) if self.allows_gaps else 0
        is_noisy = len(self.source.outputs) > 1
        if bad := find_bad_cells(numbers, ends_in_noise=is_noisy, n_with_gaps=n_with_gaps):
            where = bad.where
            raise ValueError(
                f"{file}: the column {self._names[where.column]!r} has {where.value} in row "
                f"{start + where.row} (from 0). {DROP_OR_FILL}"
            )
