"""CSV and Parquet tables, read a part at a time, with columns found by name."""

import codecs
import csv
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scalegp._data.parquet_table import ParquetTable

PARQUET_ENDINGS = (".parquet", ".pq", ".parq")
_BATCH_ROWS, _HEADER_WITHIN = 2**16, 50
_NUMBER = r"^[+-]?(\d+[{0}]?\d*|[{0}]\d+)([eE][+-]?\d+)?$"
# Read beyond the named columns, to tell trailing separators from rows that are too long.
_SPARE_CELLS = 4
_SEPARATORS = ";\t|,"


@dataclass(frozen=True)
class Dialect:
    decimal_comma: bool
    encoding: str
    drop_bad_rows: bool


def note(message: str) -> None:
    print(message, file=sys.stderr)


def _is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def _written_as_number(cells: pa.Array, marks: str) -> pa.Array:
    return pc.match_substring_regex(pc.utf8_trim_whitespace(cells), _NUMBER.format(marks))


def _filled(cells: pa.Array) -> np.ndarray:
    lengths = pc.utf8_length(pc.utf8_trim_whitespace(cells)).fill_null(0)
    return lengths.to_numpy(zero_copy_only=False) > 0


class Table:
    """The rows under a header. It can be read once.

    Attributes:
        header: The names of the columns, some of which may be empty.
    """

    def __init__(
        self, path: Path, header: list[str], parts: Iterator[pa.RecordBatch], dialect: Dialect
    ) -> None:
        self.path, self.header, self._dialect = path, header, dialect
        first = next(filter(len, parts), None)
        if first is None:
            raise ValueError(f"{path} has no rows under its header.")
        self._first, self._parts = first, chain([first], parts)

    def find(self, name: str) -> int:
        """The position of a column. Letter case matters only between two that differ in it."""
        for same in (str, str.casefold):
            places = [i for i, title in enumerate(self.header) if same(title) == same(name.strip())]
            if len(places) > 1:
                raise ValueError(
                    f"{self.path} has {len(places)} columns named {name!r}. Rename them."
                )
            if places:
                return places[0]
        raise ValueError(f"{self.path} has no column {name!r}. Its columns are {self.header}.")

    def has_numbers(self, column: int) -> bool:
        """Whether any of its first cells looks like a number."""
        if _is_text(cells := self._first.column(column)):
            return bool(pc.any(_written_as_number(cells, ".,")).as_py())
        return not np.isnan(self._numbers(cells)).all()

    def _numbers(self, cells: pa.Array) -> np.ndarray:
        """NaN where a cell holds no number."""
        if _is_text(cells):
            valid = _written_as_number(cells, "," if self._dialect.decimal_comma else ".")
            cells = pc.if_else(valid, pc.utf8_trim_whitespace(cells), None)
            cells = pc.replace_substring(cells, ",", ".")
        try:
            return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:
            return np.full(len(cells), np.nan)

    def _fault(self, cell: object) -> str:
        text, comma = "" if cell is None else str(cell).strip(), self._dialect.decimal_comma
        remedy = "or skip such rows with --drop-bad-rows."
        if not text:
            return f"the cell is empty. Fill it, {remedy}"
        if _written_as_number(pa.array([text]), "." if comma else ",")[0].as_py() and set(
            text
        ) & set(".,"):
            advice = (
                "Leave out --decimal-comma" if comma else "For decimal commas add --decimal-comma"
            )
            return f"{text!r} is not a number as written. {advice}; remove thousands separators."
        return f"{text!r} is not a finite number. Correct it, {remedy}"

    def read(self, columns: Sequence[int]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Each part of the table, with the numbers (n, len(columns)) in these columns."""
        seen = dropped = 0
        first_fault, total, last = "", np.zeros(len(columns)), np.zeros(len(columns))
        for part in self._parts:
            numbers = np.column_stack([self._numbers(part.column(c)) for c in columns])
            if (bad := ~np.isfinite(numbers)).any():
                row, place = map(int, np.argwhere(bad)[0])
                first_fault = first_fault or (
                    f"{self.path}, column {self.header[columns[place]]!r}, row {seen + row + 1} "
                    f"under the header: {self._fault(part.column(columns[place])[row].as_py())}"
                )
                if not self._dialect.drop_bad_rows or "--decimal-comma" in first_fault:
                    raise ValueError(first_fault)
            good = ~bad.any(1)
            seen, dropped = seen + len(good), dropped + int((~good).sum())
            if good.any():
                total, last = total + numbers[good].sum(0), numbers[good][-1]
                yield part.filter(pa.array(good)), numbers[good]
        if dropped == seen:
            raise ValueError(f"No row is usable. {first_fault}")
        if seen > 5 and len(last) > 1 and last.all() and np.allclose(total, 2 * last, 1e-5, 0):
            raise ValueError(f"{self.path}: the last row is the total of the others. Remove it.")
        if self._dialect.drop_bad_rows:
            note(f"Dropped {dropped:,} of {seen:,} rows of {self.path}.")


def _parquet_parts(source: ParquetTable, header: list[str]) -> Iterator[pa.RecordBatch]:
    for part in source.parts:
        yield from source.batches(part, header, _BATCH_ROWS)


def _find_header(lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and the separator that give most of the `wanted` names, and the names there."""
    keys = {name.strip().casefold() for name in wanted}
    readings = [
        (number, mark, [cell.strip() for cell in next(csv.reader([line], delimiter=mark), [])])
        for number, line in enumerate(lines)
        for mark in _SEPARATORS
    ]

    def rank(reading: tuple[int, str, list[str]]) -> tuple[int, int]:
        names = {name.casefold() for name in reading[2] if any(map(str.isalpha, name))}
        return len(keys & set(map(str.casefold, reading[2]))), len(names)

    return max(readings, key=rank)


def _named(header: list[str]) -> list[str]:
    """Without the empty names that trailing separators leave."""
    return header[: max(i for i, name in enumerate(header) if name) + 1]


def _csv_parts(
    path: Path, file: TextIO, separator: str, header: list[str]
) -> Iterator[pa.RecordBatch]:
    """Every row under the header that is not empty, as text."""
    size, width = len(header) + _SPARE_CELLS, len(_named(header))
    layout = {"sep": separator, "names": range(size), "index_col": False}
    seen = 0
    for frame in pd.read_csv(file, dtype=object, na_filter=False, chunksize=_BATCH_ROWS, **layout):
        part = pa.record_batch({str(i): pa.array(frame[i], pa.string()) for i in frame})
        filled = np.array([_filled(cells) for cells in part.columns])
        filled = filled[:, kept := filled.any(0)]
        if len(long := np.flatnonzero(filled[width:].any(0))):
            raise ValueError(
                f"{path}, row {seen + long[0] + 1} under the header: it has more cells than the "
                "header has names. Name every column, and quote cells that hold the separator."
            )
        seen += int(kept.sum())
        yield part.filter(pa.array(kept)).select(range(width))


@contextmanager
def open_table(path: Path, wanted: Sequence[str], dialect: Dialect) -> Iterator[Table]:
    """Any title above a CSV's header is skipped."""
    if path.is_dir() or path.suffix.lower() in PARQUET_ENDINGS:
        source = ParquetTable.open(path)
        header = [name for name in source.types if name not in source.outer_keys]
        yield Table(path, header, _parquet_parts(source, header), dialect)
        return
    if not path.is_file():
        raise FileNotFoundError(f"There is no table at {path}.")
    try:
        encoding = codecs.lookup(dialect.encoding).name
    except LookupError:
        raise ValueError(f"--encoding {dialect.encoding} is not known. Try cp1252.") from None
    try:
        with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            lines = [file.readline() for _ in range(_HEADER_WITHIN)]
            number, separator, header = _find_header(lines, wanted)
            if not any(header):
                raise ValueError(f"{path} is empty, or has no header with the columns {wanted}.")
            file.seek(0)
            for _ in range(number + 1):
                file.readline()
            yield Table(path, _named(header), _csv_parts(path, file, separator, header), dialect)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. If it is a CSV file, name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} cannot be read as a table below its header: {error}") from error
