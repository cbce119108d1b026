"""A table that is read a chunk at a time, with its columns found by name and its rows checked."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from scalegp._table.arrays import GIVE_VARIANCES
from scalegp._table.columns import AMOUNT, NUMBER, Column, as_series, as_text, from_arrow, matching

_SUMMARY = r"(?i)^\s*((\S+ )?(sub-?)?totals?|sum|mean|average|avg|median|std?[. ]*dev)[.:]?\s*$"
# Summaries are sought among this many rows at the end, and under no fewer than this many others.
_FOOTER_ROWS = 8
_FEWEST_SUMMED = 5


def note(message: str) -> None:
    print(message, file=sys.stderr)


def folded(names: Sequence[str]) -> set[str]:
    return {name.strip().casefold() for name in names}


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


@dataclass(frozen=True)
class Dialect:
    """How the user says that a table is to be read. None is an option that the command lacks."""

    decimal_comma: bool
    encoding: str
    drop_bad_rows: bool | None = None
    keep_gaps: bool | None = None

    @property
    def decimal_mark(self) -> str:
        return "," if self.decimal_comma else "."


@dataclass(frozen=True)
class Use:
    """How the column at a `position` is read.

    Attributes:
        on_gaps, on_text, on_limits: What else to advise for an empty cell, for one of another
            kind, and for one such as `<0.5`.
    """

    position: int
    column: Column = field(default_factory=Column)
    takes_gaps: bool = False
    is_variance: bool = False
    on_gaps: str = ""
    on_text: str = ""
    on_limits: str = ""


class Chunk(NamedTuple):
    """Consecutive rows of a table.

    Attributes:
        cells: One column for each name in the header.
        start: How many rows come before these.
        is_whole: (n,), false for a CSV row that lacks a cell, so that the others may have shifted.
        lines: For a CSV file or a sheet, the line (n,) on which each row starts.
    """

    cells: pa.RecordBatch
    start: int
    is_whole: np.ndarray
    lines: np.ndarray | None = None

    def place(self, row: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"row {self.start + row + 1} under the header{line}"


def _labelled_summary(cells: pa.Table) -> int | None:
    """A row near an end with a label such as "Mean". One that repeats is a level, as of quality."""
    for texts in (column for column in cells.columns if is_text(column.type)):
        rows = np.flatnonzero(matching(texts, _SUMMARY))
        words = texts.take(rows).to_pylist()
        counts = Counter(words)
        for row, word in zip(rows.tolist(), words, strict=True):
            is_at_an_end = row == 0 or row >= len(cells) - _FOOTER_ROWS
            if (is_at_an_end and counts[word] == 1) or re.match("(?i)sub-?total", word):
                return row
    return None


def _row_of_totals(numbers: np.ndarray, totals: np.ndarray) -> int | None:
    """One of the last rows (n, c) that is the sum of all above it. All add up to `totals` (c,)."""
    for row in reversed(range(max(len(numbers) - _FOOTER_ROWS, _FEWEST_SUMMED), len(numbers))):
        totals = totals - numbers[row]
        # With one column, or with zeros, a row could match by chance.
        can_tell = numbers.shape[1] > 1 and numbers[row].all()
        if can_tell and np.allclose(numbers[row], totals, rtol=1e-5, atol=0):
            return row
    return None


@dataclass(frozen=True)
class Table:
    """The rows under a header.

    Attributes:
        schema: The columns, with types that hold every chunk. Some names may be empty.
        chunks: Starts a pass over the rows.
        index: The names of the columns that label the rows, and so are not inputs by default.
        keys: Those of the partition keys.
        separator: That of a CSV file.
    """

    path: Path
    schema: pa.Schema
    chunks: Callable[[], Iterator[Chunk]]
    dialect: Dialect
    index: Collection[str] = ()
    keys: Collection[str] = ()
    separator: str | None = None

    @property
    def header(self) -> list[str]:
        return self.schema.names

    @cached_property
    def first_rows(self) -> pa.RecordBatch | None:
        return next((chunk.cells for chunk in self.chunks() if len(chunk.cells)), None)

    def has(self, name: str) -> bool:
        return folded([name]) <= folded(self.header)

    def series(self, rows: pa.RecordBatch | pa.Table, use: Use) -> pd.Series:
        """One column of some of its rows, as it was written."""
        return as_series(rows.column(use.position), self.header[use.position])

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

    def each_part(self, function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Any:
        """As `columns.EachPart`."""
        for chunk in self.chunks():
            yield function(from_arrow(chunk.cells.select(positions).filter(chunk.is_whole)))

    def read(
        self, uses: Sequence[Use], *, are_observations: bool = True
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """The usable rows of each chunk, and the values (n, c) of the columns in use.

        Only among observations is a row refused for a label such as "Mean".
        """
        n_seen = n_kept = 0
        first_fault = ""
        is_number = [use.column.kind == "number" for use in uses]
        totals = np.zeros(sum(is_number))
        ends: list[tuple[Chunk, np.ndarray, np.ndarray]] = []
        for chunk in self.chunks():
            columns, marks = zip(*(self._column(chunk, use) for use in uses), strict=True)
            values, bad = np.column_stack(columns), np.column_stack(marks)
            good = chunk.is_whole & ~bad.any(axis=1)
            if not good.all():
                first_fault = first_fault or self._fault(chunk, uses, bad, good)
                if not self.dialect.drop_bad_rows:
                    raise ValueError(first_fault)
            n_seen += len(good)
            if good.any():
                numbers = np.nan_to_num(values[good][:, is_number])
                n_kept += len(numbers)
                totals += numbers.sum(0)
                # The first chunk and the last two, as the very last may have but one row.
                ends = [*ends[:1], *ends[1:][-1:], (chunk, good, numbers)]
                yield chunk.cells.filter(good), values[good]
        if not n_kept:
            raise ValueError(f"No row of {self.path} is usable. {first_fault}")
        row = _row_of_totals(np.vstack([numbers for _, _, numbers in ends]), totals)
        if row is None and are_observations and n_kept > _FEWEST_SUMMED:
            kept = [chunk.cells.filter(good) for chunk, good, _ in ends]
            row = _labelled_summary(pa.Table.from_batches(kept))
        if row is not None:
            places = [chunk.place(int(i)) for chunk, good, _ in ends for i in np.flatnonzero(good)]
            raise ValueError(
                f"{self.path}, {places[row]}: it looks like a total, a mean or another summary of "
                "the other rows. Remove all such rows."
            )
        if self.dialect.drop_bad_rows:
            note(f"Dropped {n_seen - n_kept:,} of {n_seen:,} rows of {self.path}.")

    def load(self, uses: Sequence[Use], *, are_observations: bool) -> tuple[pa.Table, np.ndarray]:
        """All that `read` gives, at once."""
        batches, values = zip(*self.read(uses, are_observations=are_observations), strict=True)
        return pa.Table.from_batches(batches), np.vstack(values)

    def _place(self, chunk: Chunk, row: int, use: Use) -> str:
        return f"{self.path}, column {self.header[use.position]!r}, {chunk.place(row)}"

    def _column(self, chunk: Chunk, use: Use) -> tuple[np.ndarray, np.ndarray]:
        """Its values (n,), and which of its cells (n,) spoil their row."""
        cells = self.series(chunk.cells, use)
        try:
            values, is_unreadable = use.column.parse(cells, self.dialect.decimal_mark)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None
        # These are never dropped: that would remove just the small, large or fractional values.
        if use.column.kind == "number" and is_unreadable.any():
            texts = as_text(cells)
            is_amount = matching(texts, AMOUNT) | matching(texts, NUMBER)
            if len(rows := np.flatnonzero(is_unreadable & is_amount & chunk.is_whole)):
                advice = self._advice_on_amount(texts[rows[0]].as_py(), use)
                raise ValueError(f"{self._place(chunk, rows[0], use)}: {advice}")
        # Nor are these, as the whole column may be the wrong one.
        if use.is_variance and len(rows := np.flatnonzero((values < 0) & chunk.is_whole)):
            raise ValueError(
                f"{self._place(chunk, rows[0], use)}: the noise variance {values[rows[0]]:g} is "
                f"negative. {GIVE_VARIANCES}"
            )
        is_bad = is_unreadable | np.isinf(values)
        return values, is_bad if use.takes_gaps else is_bad | np.isnan(values)

    def _advice_on_amount(self, text: str, use: Use) -> str:
        if text[0] in "<>≤≥":
            return f"{text!r} is a limit, not a number. {use.on_limits or 'Write a plain number.'}"
        if not re.fullmatch(r"[+-]?[\d.,'\u2019\s]+([eE][+-]?\d+)?", text):
            return (
                f"{text!r} is not a plain number. Write it without a unit or symbol.{use.on_text}"
            )
        switch = "leave out" if self.dialect.decimal_comma else "add"
        return (
            f"{text!r} is not a number with {self.dialect.decimal_mark!r} as its decimal mark. "
            f"Remove any thousands separators. If the table has the other mark, {switch} "
            "--decimal-comma."
        )

    def _fault(self, chunk: Chunk, uses: Sequence[Use], bad: np.ndarray, good: np.ndarray) -> str:
        """What is wrong with the chunk's first bad row, and the remedy. `bad` marks cells."""
        row = int(np.argmin(good))
        # Skipping is no remedy if it leaves nothing.
        can_skip = (good.any() or chunk.start > 0) and self.dialect.drop_bad_rows is not None
        ending = ", or skip such rows with --drop-bad-rows." if can_skip else "."
        if not chunk.is_whole[row]:
            return (
                f"{self.path}, {chunk.place(row)}: it has fewer cells than the header has names, "
                f"and any of them could be the missing one. Give it a cell for each name{ending}"
            )
        use = uses[int(np.argmax(bad[row]))]
        place = self._place(chunk, row, use)
        value = chunk.cells.column(use.position)[row].as_py()
        text = "" if value is None else str(value).strip()
        if as_text(pd.Series([text])).null_count:
            fault = f"{text!r} stands for a missing value" if text else "the cell is empty"
            return f"{place}: {fault}. Fill it{ending}{use.on_gaps}"
        if use.column.kind == "time":
            return f"{place}: {text!r} is not a date. Write it as 2024-03-31{ending}{use.on_text}"
        return (
            f"{place}: {text!r} is not a finite {use.column.kind}. Correct it{ending}{use.on_text}"
        )
