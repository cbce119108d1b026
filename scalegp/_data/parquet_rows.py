"""Training rows in Parquet files, read a batch at a time."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from scalegp._data.cells import DROP_OR_FILL, find_bad_cells
from scalegp._data.column_types import warn_of_categories
from scalegp._data.parquet_table import ParquetTable, Part
from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._data.samples import reservoir_places
from scalegp._runtime.files import PathLike

# How many numbers are read at once, and how many are kept for random access.
_READ_NUMBERS = 2**20
_RESERVOIR_NUMBERS = 2**23
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)


def _check_columns(table: ParquetTable, part: Part, names: Sequence[str]) -> None:
    for name in names:
        if name not in part.names:
            raise ValueError(f"{part.file} has no column {name!r}. Its columns are {part.names}.")
        if name in part.stored:
            kind = part.stored[name]
            is_numeric = any(test(kind) for test in _NUMERIC)
        else:
            kind = table.types[name]
            is_numeric = name not in table.text_keys
        if not is_numeric:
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
        _check_columns(table, part, [*inputs, *outputs])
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
class ParquetRows(Rows):
    """`columns` are the inputs, the target, and the known noise if `noisy`."""

    table: ParquetTable
    columns: tuple[str, ...]
    noisy: bool
    n_rows: int
    sampled: ArrayRows | None = None

    @classmethod
    def open(
        cls,
        path: PathLike,
        inputs: Sequence[str] | None,
        outputs: Sequence[str],
        seed: int,
    ) -> "ParquetRows":
        """Check every row, and draw the reservoir. `outputs` are the target and any noise."""
        table = ParquetTable.open(path)
        parts = [part for part in table.parts if part.n_rows]
        if not parts:
            raise ValueError(f"{path} has no rows.")
        if inputs is None:
            inputs = _default_inputs(table, parts, outputs)
        if not inputs:
            raise ValueError(f"{path} has no input columns. To use an index, name it in inputs=.")
        columns = (*inputs, *outputs)
        for part in parts:
            _check_columns(table, part, columns)
        warn_of_categories([name for name in inputs if name in table.categories], str(path))
        n_rows = sum(part.n_rows for part in parts)
        rows = cls(table, columns, noisy=len(outputs) > 1, n_rows=n_rows)
        return replace(rows, sampled=rows._draw_reservoir(seed))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the inputs."""
        n_outputs = 2 if self.noisy else 1
        return self.columns[:-n_outputs]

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
        for numbers in self._read():
            yield from self._as_rows(numbers).batches(size)

    def _draw_reservoir(self, seed: int) -> ArrayRows:
        places = reservoir_places(self.count, len(self.names), _RESERVOIR_NUMBERS, seed)
        reservoir = np.empty((len(places), len(self.columns)))
        start = 0
        for numbers in self._read():
            first, last = np.searchsorted(places, [start, start + len(numbers)])
            reservoir[first:last] = numbers[places[first:last] - start]
            start += len(numbers)
        return self._as_rows(reservoir)

    def _as_rows(self, numbers: np.ndarray) -> ArrayRows:
        n_inputs = len(self.names)
        X = numbers[:, :n_inputs]
        y = numbers[:, n_inputs]
        noise_var = numbers[:, -1] if self.noisy else None
        return ArrayRows(X, y, noise_var, transforms=self.transforms)

    def _read(self) -> Iterator[np.ndarray]:
        """Every row, in order, as checked float64 arrays (n, len(columns))."""
        size = max(_READ_NUMBERS // len(self.columns), 1024)
        for part in self.table.parts:
            start = 0
            for batch in self.table.batches(part, self.columns, size):
                floats = [column.cast(pa.float64(), safe=False) for column in batch.columns]
                numbers = np.array([column.to_numpy(zero_copy_only=False) for column in floats]).T
                self._check(numbers, part.file, start)
                start += len(numbers)
                yield numbers

    def _check(self, numbers: np.ndarray, file: Path, start: int) -> None:
        """`numbers` begin at row `start` of the file."""
        if bad := find_bad_cells(numbers, ends_in_noise=self.noisy):
            where = bad.where
            raise ValueError(
                f"{file}: the column {self.columns[where.column]!r} has {where.value} in row "
                f"{start + where.row} (from 0). {DROP_OR_FILL}"
            )
