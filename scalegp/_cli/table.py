"""A table that is read a chunk at a time, with its columns found by name and checked."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from scalegp._cli import cells, kinds
from scalegp._data.cells import GIVE_VARIANCES, find_bad_cells
from scalegp._data.columns import Kind

CHUNK_ROWS = 2**16
HEADER_WITHIN_LINES = 50
_SKIP = "or skip such rows with --drop-bad-rows"


class NoRowsError(ValueError):
    """A table has only its header."""


def note(message: str) -> None:
    print(message, file=sys.stderr)


def folded(names: Sequence[str]) -> set[str]:
    return {name.strip().casefold() for name in names}


def as_a_header(names: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """Ranks a row: by how many of the `wanted` names it has, and then by how many words."""
    words = [name for name in folded(names) if any(map(str.isalpha, name))]
    return len(folded(names) & folded(wanted)), len(words)


@dataclass(frozen=True)
class Dialect:
    """How the user says that a table is to be read."""

    decimal_comma: bool
    encoding: str
    drop_bad_rows: bool
    keep_gaps: bool

    @property
    def decimal_mark(self) -> str:
        return "," if self.decimal_comma else "."


@dataclass(frozen=True)
class Use:
    """How the column at a `position` is read: as what, and whether its cells may be empty."""

    position: int
    kind: Kind = "number"
    takes_gaps: bool = False
    # What else to say of an empty cell.
    on_gaps: str = ""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a table.

    Attributes:
        cells: One column for each name in the header.
        start: How many rows come before these.
        lines: For a CSV file or a sheet, the line (n,) on which each row starts.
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
        is_text: Whether the file has no types, as a CSV file has none.
    """

    def __init__(
        self,
        path: Path,
        schema: pa.Schema,
        chunks: Iterator[Chunk],
        dialect: Dialect,
        index: Collection[str] = (),
        categories: Collection[str] = (),
        is_text: bool = False,
    ) -> None:
        self.path = path
        self.schema = schema
        self.header: list[str] = schema.names
        self.index = index
        self.categories = categories
        self.is_text = is_text
        self._dialect = dialect
        first = next(filter(len, chunks), None)
        if first is None:
            raise NoRowsError(f"{path} has no rows under its header.")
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

    def kind_of(self, column: int) -> Kind:
        """By its type, or by its first cells."""
        if self.header[column] in self.categories:
            return "category"
        return kinds.kind_of(self._first.cells.column(column))

    def _typed(self, chunk: Chunk, use: Use, dates: kinds.Dates) -> tuple[pa.Array, np.ndarray]:
        """A column in the type of its kind, and which of its cells (n,) can be used."""
        values = chunk.cells.column(use.position)
        if use.kind == "category":
            typed = kinds.as_labels(values)
            return typed, use.takes_gaps | typed.is_valid().to_numpy(zero_copy_only=False)
        if use.kind == "number":
            numbers = cells.to_numbers(values, self._dialect.decimal_mark)
            typed, is_good = pa.array(numbers), np.isfinite(numbers)
        else:
            try:
                typed = dates(values) if use.kind == "time" else values.cast(kinds.TYPES[use.kind])
            except (ValueError, pa.ArrowException) as error:
                raise ValueError(
                    f"{self.path}, column {self.header[use.position]!r}: {error}"
                ) from None
            is_good = typed.is_valid().to_numpy(zero_copy_only=False)
        return typed, is_good | kinds.is_gap(values) if use.takes_gaps else is_good

    def read(
        self, uses: Sequence[Use], *, ends_in_noise: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, list[pa.Array]]]:
        """The usable rows of each chunk, with those columns in the types of their kinds.

        `ends_in_noise` says that the last of them holds known noise variances.
        """
        n_seen = 0
        n_kept = 0
        first_fault = ""
        numeric = [place for place, use in enumerate(uses) if use.kind == "number"]
        totals = np.zeros(len(numeric))
        last_row = np.zeros(len(numeric))
        dates = [kinds.Dates() for _ in uses]

        for chunk in self._chunks:
            typed, marks = zip(*map(partial(self._typed, chunk), uses, dates), strict=True)
            bad = ~np.column_stack(marks)
            good = np.asarray(~bad.any(axis=1))
            if chunk.short is not None:
                good &= ~chunk.short
            if not good.all():
                self._refuse_other_styles(chunk, [uses[place].position for place in numeric], good)
                first_fault = first_fault or self._fault(chunk, uses, bad, good)
                if not self._dialect.drop_bad_rows:
                    raise ValueError(first_fault)
            n_seen += len(chunk)
            if good.any():
                kept = [values.filter(pa.array(good)) for values in typed]
                numbers = [np.nan_to_num(kept[place].to_numpy()) for place in numeric]
                if ends_in_noise:
                    self._refuse_negative_noise(chunk, uses[-1].position, numbers[-1], good)
                n_kept += len(kept[0])
                totals += [column.sum() for column in numbers]
                last_row = np.array([column[-1] for column in numbers])
                yield chunk.cells.filter(pa.array(good)), kept

        if not n_kept:
            raise ValueError(f"No row is usable. {first_fault}")
        # With few rows or one column, or with zeros, the last row could match by chance.
        can_tell = n_seen > 5 and len(numeric) > 1 and last_row.all()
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

    def _fault(self, chunk: Chunk, uses: Sequence[Use], bad: np.ndarray, good: np.ndarray) -> str:
        """What is wrong with the chunk's first bad row, and the remedy. `bad` marks cells."""
        row = int(np.argmin(good))
        # Skipping is no remedy if it leaves nothing.
        some_remain = good.any() or chunk.start > 0
        ending = f", {_SKIP}." if some_remain else "."
        if chunk.short is not None and chunk.short[row]:
            return (
                f"{self.path}, {chunk.place(row)}: it has fewer cells than the header has names, "
                f"and any of them could be the missing one. Give it a cell for each name{ending}"
            )
        position = int(np.argmax(bad[row]))
        use = uses[position]
        place = self._place(chunk, row, use.position)
        value = chunk.cells.column(use.position)[row].as_py()
        text = "" if value is None else str(value).strip()
        if not text:
            return f"{place}: the cell is empty. Fill it{ending}{use.on_gaps}"
        if use.kind != "number":
            return f"{place}: {text!r} is not a date. Write it as 2024-03-31{ending}"
        if not some_remain and bad[:, position].all():
            return (
                f"{place}: the column holds values such as {text!r}, not numbers. Choose a column "
                "of numbers, or convert this one. For a target of classes, add --classify."
            )
        return f"{place}: {text!r} is not a finite number. Correct it{ending}"
