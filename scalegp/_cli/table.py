"""A table that is read a chunk at a time, with its columns found by name and checked."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from scalegp._cli import cells
from scalegp._data.cells import GIVE_VARIANCES, find_bad_cells, not_finite

CHUNK_ROWS = 2**16
_SKIP = "or skip such rows with --drop-bad-rows"


def note(message: str) -> None:
    print(message, file=sys.stderr)


@dataclass(frozen=True)
class Dialect:
    """How the user says that a table is to be read."""

    decimal_comma: bool
    encoding: str
    drop_bad_rows: bool

    @property
    def decimal_mark(self) -> str:
        return "," if self.decimal_comma else "."


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a table.

    Attributes:
        cells: One column for each name in the header.
        start: How many rows come before these.
        lines: For a CSV file, the line (n,) on which each row starts.
        short: For a CSV file, which rows (n,) lack a cell, so that the others may have shifted.
    """

    cells: pa.RecordBatch
    start: int
    lines: np.ndarray | None = None
    short: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.cells)

    def place(self, row: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"row {self.start + row + 1} under the header{line}"


class Table:
    """The rows under a header. It can be read once.

    Attributes:
        schema: The columns, with types that hold every chunk. Some names may be empty.
        header: Their names.
        index: The names of those that label the rows, and so are not inputs by default.
        categories: The names of those that the file stores as categories.
    """

    def __init__(
        self,
        path: Path,
        schema: pa.Schema,
        chunks: Iterator[Chunk],
        dialect: Dialect,
        index: Collection[str] = (),
        categories: Collection[str] = (),
    ) -> None:
        self.path = path
        self.schema = schema
        self.header: list[str] = schema.names
        self.index = index
        self.categories = categories
        self._dialect = dialect
        first = next(filter(len, chunks), None)
        if first is None:
            raise ValueError(f"{path} has no rows under its header.")
        self._first = first
        self._chunks = chain([first], chunks)

    def find(self, name: str) -> int:
        """The position of a column. Letter case matters only between two that differ in it."""
        for spelling in (str, str.casefold):
            key = spelling(name.strip())
            places = [i for i, title in enumerate(self.header) if spelling(title.strip()) == key]
            if len(places) > 1:
                raise ValueError(
                    f"{self.path} has {len(places)} columns named {name!r}. Rename them."
                )
            if places:
                return places[0]
        raise ValueError(f"{self.path} has no column {name!r}. Its columns are {self.header}.")

    def has_numbers(self, column: int) -> bool:
        """Whether any of its first cells looks like a number, with either decimal mark."""
        first_cells = self._first.cells.column(column)
        if cells.is_text(first_cells):
            return bool(cells.written_as_number(first_cells).any())
        return not np.isnan(cells.to_numbers(first_cells, ".")).all()

    def read(
        self, columns: Sequence[int], *, ends_in_noise: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """The usable rows of each chunk, with their numbers (n, len(columns)) in these columns.

        `ends_in_noise` says that the last of them holds known noise variances.
        """
        n_seen = 0
        n_kept = 0
        first_fault = ""
        totals = np.zeros(len(columns))
        last_row = np.zeros(len(columns))
        mark = self._dialect.decimal_mark
        for chunk in self._chunks:
            used = [chunk.cells.column(column) for column in columns]
            numbers = np.column_stack([cells.to_numbers(values, mark) for values in used])
            good = np.asarray(~not_finite(numbers).any(axis=1))
            if chunk.short is not None:
                good &= ~chunk.short
            if not good.all():
                self._refuse_other_styles(chunk, columns, good)
                first_fault = first_fault or self._fault(chunk, columns, numbers, good)
                if not self._dialect.drop_bad_rows:
                    raise ValueError(first_fault)
            n_seen += len(chunk)
            if good.any():
                numbers = numbers[good]
                if ends_in_noise:
                    self._refuse_negative_noise(chunk, columns[-1], numbers[:, -1], good)
                n_kept += len(numbers)
                totals += numbers.sum(axis=0)
                last_row = numbers[-1]
                yield chunk.cells.filter(pa.array(good)), numbers

        if not n_kept:
            raise ValueError(f"No row is usable. {first_fault}")
        # With few rows or one column, or with zeros, the last row could match by chance.
        can_tell = n_seen > 5 and len(columns) > 1 and last_row.all()
        if can_tell and np.allclose(totals, 2 * last_row, rtol=1e-5, atol=0):
            raise ValueError(f"{self.path}: the last row is the total of the others. Remove it.")
        if self._dialect.drop_bad_rows:
            note(f"Dropped {n_seen - n_kept:,} of {n_seen:,} rows of {self.path}.")

    def _place(self, chunk: Chunk, row: int, column: int) -> str:
        return f"{self.path}, column {self.header[column]!r}, {chunk.place(row)}"

    def _refuse_negative_noise(
        self, chunk: Chunk, column: int, noise_var: np.ndarray, good: np.ndarray
    ) -> None:
        """`noise_var` are those of the `good` rows. None is dropped: the column may be wrong."""
        if bad := find_bad_cells(noise_var, ends_in_noise=True):
            row = int(np.flatnonzero(good)[bad.where.row])
            raise ValueError(
                f"{self._place(chunk, row, column)}: the noise variance {bad.where.value:g} is "
                f"negative. {GIVE_VARIANCES}"
            )

    def _refuse_other_styles(self, chunk: Chunk, columns: Sequence[int], good: np.ndarray) -> None:
        """Such rows are never dropped: that would remove just the large or fractional values."""
        mark = self._dialect.decimal_mark
        used = [chunk.cells.column(column) for column in columns]
        suspects = np.flatnonzero(~good if chunk.short is None else ~good & ~chunk.short)
        for column, values in zip(columns, used, strict=True):
            rows = suspects[cells.in_another_style(values.take(suspects), mark)]
            if len(rows):
                advice = cells.style_advice(values[rows[0]].as_py().strip(), used, mark)
                raise ValueError(f"{self._place(chunk, rows[0], column)}: {advice}")

    def _fault(
        self, chunk: Chunk, columns: Sequence[int], numbers: np.ndarray, good: np.ndarray
    ) -> str:
        """What is wrong with the chunk's first bad row, and the remedy."""
        row = int(np.argmin(good))
        # Skipping is no remedy if it leaves nothing.
        some_remain = good.any() or chunk.start > 0
        ending = f", {_SKIP}." if some_remain else "."
        if chunk.short is not None and chunk.short[row]:
            return (
                f"{self.path}, {chunk.place(row)}: it has fewer cells than the header has names, "
                f"and any of them could be the missing one. Give it a cell for each name{ending}"
            )
        bad = not_finite(numbers)
        position = int(np.argmax(bad[row]))
        place = self._place(chunk, row, columns[position])
        value = chunk.cells.column(columns[position])[row].as_py()
        text = "" if value is None else str(value).strip()
        if not text:
            return f"{place}: the cell is empty. Fill it{ending}"
        if not some_remain and bad[:, position].all():
            return (
                f"{place}: the column holds values such as {text!r}, not numbers. Choose a column "
                "of numbers, or convert this one."
            )
        return f"{place}: {text!r} is not a finite number. Correct it{ending}"
