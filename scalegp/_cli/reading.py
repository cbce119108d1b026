"""Opening a CSV file, an Excel workbook or a Parquet table."""

import bz2
import codecs
import csv
import gzip
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from scalegp._cli.table import Chunk, Dialect, Table, folded, note
from scalegp._table.columns import NUMBER, matching
from scalegp._table.parquet import ParquetTable, is_parquet, is_pattern

COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ";\t|,"
_HEADER_WITHIN_ROWS = 50
# A row must fit in a block, and its cells may hold whole geometries.
_BLOCK_BYTES = 2**22


def opener(path: Path) -> Callable[..., Any]:
    """`open`, or its counterpart for the compression that the name promises."""
    return COMPRESSORS.get(path.suffix.lower(), open)


def open_table(
    path: Path, wanted: Sequence[str], dialect: Dialect, *, empty: bool = False
) -> Table:
    """`wanted` are the names of the columns in use, as far as known. `empty` allows no rows."""
    if path.is_dir() or is_pattern(path) or is_parquet(path):
        table = _open_parquet(path, wanted, dialect)
    elif path.is_file():
        is_workbook = path.suffix.lower() == ".xlsx"
        table = (_open_workbook if is_workbook else _open_csv)(path, wanted, dialect)
    elif path.exists():
        raise ValueError(f"{path} is a pipe or a device. Save the table to a file first.")
    else:
        raise FileNotFoundError(f"There is no table at {path}.")
    if not empty and table.first_rows is None:
        raise ValueError(f"{path} has no rows under its header.")
    return table


def _open_parquet(path: Path, wanted: Sequence[str], dialect: Dialect) -> Table:
    source = ParquetTable(path)
    unwanted_keys = {key for key in source.outer_keys if key.casefold() not in folded(wanted)}
    types = {name: kind for name, kind in source.types.items() if name not in unwanted_keys}

    def chunks() -> Iterator[Chunk]:
        start = 0
        for _, _, batch in source.batches(list(types)):
            yield Chunk(batch, start, np.ones(len(batch), bool))
            start += len(batch)

    return Table(path, pa.schema(types), chunks, dialect, source.index, source.keys)


def _as_a_header(names: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """Ranks a row: by how many of the `wanted` names it has, and then by how many words."""
    words = [name for name in folded(names) if any(map(str.isalpha, name))]
    return len(folded(names) & folded(wanted)), len(words)


def _is_number(cell: str) -> bool:
    return re.match(NUMBER, cell.strip()) is not None


def _last_number(cells: Sequence[str]) -> int:
    return max((place for place, cell in enumerate(cells) if _is_number(cell)), default=-1)


@contextmanager
def _explained(path: Path, encoding: str) -> Iterator[None]:
    """Gives what the libraries raise the file's name and a remedy."""
    try:
        yield
    except (UnicodeError, pa.ArrowInvalid, csv.Error) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding} text in rows ({str(error)[:150]}). If it is a "
            "CSV file, name its encoding, as in --encoding cp1252 or --encoding utf-16, and close "
            "any stray quote. Otherwise, export it as CSV, Parquet or .xlsx."
        ) from error
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(
            f"{path} is cut short, or not compressed as its name says ({error}). Copy it again, "
            "or correct its ending."
        ) from error


@dataclass(frozen=True)
class _Csv:
    """The rows of a CSV file, as text.

    Attributes:
        lines_above: The header's, and those of any title.
        width: How many cells a row usually has, with those that trailing separators leave.
        last_number: The position at which a row usually has its last number.
    """

    path: Path
    encoding: str
    separator: str
    header: list[str]
    lines_above: int
    width: int
    last_number: int

    def chunks(self) -> Iterator[Chunk]:
        """Every row that is not blank."""
        start, line = 0, self.lines_above + 1
        for rows, is_short, is_long in self._parsed():
            n_breaks = sum(pc.count_substring(cells, "\n").to_numpy() for cells in rows.columns)
            lines = line + np.arange(len(rows)) + np.cumsum(n_breaks) - n_breaks
            line += len(rows) + np.sum(n_breaks)
            for row in np.flatnonzero(n_breaks):
                self._refuse_stray_quote([cells[row].as_py() for cells in rows.columns], lines[row])
            is_filled = np.array([matching(cells, r"[^\s\pZ]") for cells in rows.columns])
            is_long |= is_filled[len(self.header) :].any(axis=0)
            kept = is_filled.any(axis=0) | is_long
            cells = pa.record_batch(rows.filter(kept).columns[: len(self.header)], self.header)
            chunk = Chunk(cells, start, ~is_short[kept], lines[kept])
            if is_long.any():
                raise ValueError(
                    f"{self.path}, {chunk.place(int(np.argmax(is_long[kept])))}: it has more cells "
                    "than the header has names. Name every column, quote text that holds the "
                    "separator, and write numbers without it."
                )
            yield chunk
            start += len(cells)

    def _parsed(self) -> Iterator[tuple[pa.RecordBatch, np.ndarray, np.ndarray]]:
        """Batches of all the rows, and which of them (n,) are too short and too long.

        Arrow sets aside the rows of another width than the usual, and they are put back in place.
        """
        aside: dict[int, str] = {}

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            aside[row.number - self.lines_above - 1] = row.text
            return "skip"

        schema = pa.schema([(str(place), pa.string()) for place in range(self.width)])
        reading = arrow_csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=self.lines_above,
            column_names=schema.names,
            encoding=self.encoding,
        )
        parsing = arrow_csv.ParseOptions(
            delimiter=self.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        )
        converting = arrow_csv.ConvertOptions(column_types=schema)
        with _explained(self.path, self.encoding), opener(self.path)(self.path, "rb") as file:
            start = 0
            reader = arrow_csv.open_csv(file, reading, parsing, converting)
            for batch in chain(reader, [pa.RecordBatch.from_pylist([], schema)]):
                # The reader may be ahead, so only the rows before its next batch are put back.
                numbers = start + np.arange(len(batch) + len(aside) + 1)
                is_odd = np.isin(numbers, list(aside))
                is_odd = is_odd[: np.flatnonzero(~is_odd)[len(batch)]]
                odd = [aside.pop(start + row) for row in np.flatnonzero(is_odd).tolist()]
                yield self._merged(batch, list(csv.reader(odd, delimiter=self.separator)), is_odd)
                start += len(is_odd)

    def _merged(
        self, batch: pa.RecordBatch, odd: list[list[str]], is_odd: np.ndarray
    ) -> tuple[pa.RecordBatch, np.ndarray, np.ndarray]:
        """Nothing in an odd row can have shifted if its last number is in the usual place."""
        is_short, is_long = np.zeros((2, len(is_odd)), bool)
        if not odd:
            return batch, is_short, is_long
        for row, cells in zip(np.flatnonzero(is_odd), odd, strict=True):
            shift = _last_number(cells) - self.last_number
            is_short[row] = len(cells) < len(self.header) and shift != 0
            extras = cells[self.width :]
            is_long[row] = bool(extras) and (shift > 0 or any(map(str.strip, extras)))
        padded = zip(*((cells + [""] * self.width)[: self.width] for cells in odd), strict=True)
        order = np.argsort(np.argsort(is_odd, kind="stable"))
        columns = [
            pa.concat_arrays([usual, pa.array(others, pa.string())]).take(order)
            for usual, others in zip(batch.columns, padded, strict=True)
        ]
        return pa.record_batch(columns, schema=batch.schema), is_short, is_long

    def _refuse_stray_quote(self, cells: list[str], line: int) -> None:
        """Stray quotes make valid CSV, in which one cell holds several whole rows."""
        rows = [text.split(self.separator) for text in self.separator.join(cells).splitlines()]
        if sum(len(row) >= len(self.header) and any(map(_is_number, row)) for row in rows) > 1:
            raise ValueError(
                f'{self.path}, line {line}: a quote (") opens a cell that takes in the rows below. '
                'Remove it, or write a cell that is just a quote as """". If the cell is meant to '
                "hold those lines, put them on one."
            )


def _open_csv(path: Path, wanted: Sequence[str], dialect: Dialect) -> Table:
    """Its header is the row, under any separator, that ranks first."""
    try:
        encoding = codecs.lookup(dialect.encoding).name
    except LookupError:
        raise ValueError(f"--encoding {dialect.encoding} is not known. Try cp1252.") from None
    csv.field_size_limit(_BLOCK_BYTES)
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    with _explained(path, encoding), opener(path)(path, "rt", encoding=codec) as file:
        lines = list(islice(file, 2 * _HEADER_WITHIN_ROWS))
        if not any(line.strip() for line in lines):
            raise ValueError(f"{path} is empty.")
        candidates = []
        for separator in _SEPARATORS:
            rows = csv.reader(lines, delimiter=separator)
            candidates += [
                (row, separator, rows.line_num) for row in islice(rows, _HEADER_WITHIN_ROWS)
            ]
        names, separator, lines_above = max(candidates, key=lambda c: _as_a_header(c[0], wanted))
        if "\0" in "".join(lines[:lines_above]):
            raise UnicodeError("it has zero bytes")
    header = [name.strip() for name in names]
    while header and not header[-1]:
        header.pop()
    below = csv.reader(lines[lines_above:], delimiter=separator)
    shapes = Counter((len(row), _last_number(row)) for row in below if len(row) >= len(header))
    width, last_number = max(shapes, key=shapes.__getitem__, default=(len(header), len(header) - 1))
    file = _Csv(path, encoding, separator, header, lines_above, width, last_number)
    chunks = file.chunks if lines_above < len(lines) else lambda: iter(())
    schema = pa.schema([(name, pa.string()) for name in header])
    return Table(path, schema, chunks, dialect, separator=separator)


def _typed(values: pd.Series, decimal_mark: str) -> pa.Array:
    """Numbers, dates or flags if all of a sheet's column is of that type; and otherwise text."""
    filled = [None if value == "" else value for value in values]
    types = {type(value) for value in filled} - {type(None)}
    if types and (types <= {int, float} or types in ({datetime}, {bool})):
        with suppress(OverflowError, pa.ArrowInvalid):
            return pa.array(filled)
    texts = [
        repr(value).replace(".", decimal_mark) if isinstance(value, float) else str(value)
        for value in values
    ]
    return pa.array(texts, pa.string())


def _sheet_cells(book: pd.ExcelFile, sheet: Any, n_rows: int | None = None) -> pd.DataFrame:
    """Labelled by row and column from 0. Pandas gives NaN for a formula's error."""
    cells = pd.read_excel(
        book, sheet.title, header=None, nrows=n_rows, dtype=object, na_filter=False
    )
    return cells.mask(cells.isna(), "#N/A")


def _open_workbook(path: Path, wanted: Sequence[str], dialect: Dialect) -> Table:
    """The first visible sheet with most of the `wanted` names. A formula gives its saved value."""
    try:
        # Only a workbook that is loaded whole shows its merged cells.
        book = pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False})
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is cut short, or is no Excel workbook. Save it again.") from error
    with book:
        headers = []
        for sheet in book.book.worksheets:
            top = _sheet_cells(book, sheet, _HEADER_WITHIN_ROWS).map(str).to_numpy()
            ranks = [_as_a_header(names, wanted) for names in top]
            if ranks and sheet.sheet_state == "visible":
                n_wanted, n_words = max(ranks)
                # A lone word is a title or a note.
                headers.append(((n_wanted, n_words > 1), sheet, ranks.index(max(ranks))))
        if not headers:
            raise ValueError(f"{path} is empty.")
        _, sheet, header_row = max(headers, key=lambda one: one[0])
        if len(headers) > 1:
            note(f"Reading the sheet {sheet.title!r} of {path}.")
        cells = _sheet_cells(book, sheet)
    for merged in sheet.merged_cells.ranges:
        top, left = merged.min_row - 1, merged.min_col - 1
        if header_row < top < len(cells) and left < cells.shape[1]:
            cells.iloc[top : merged.max_row, left] = cells.iat[top, left]
    is_filled = cells[header_row:].map(lambda value: bool(str(value).strip()))
    cells = cells[header_row:].loc[is_filled.any(axis=1), is_filled.any()]
    columns = [_typed(values.iloc[1:], dialect.decimal_mark) for _, values in cells.items()]
    rows = pa.record_batch(columns, [str(name).strip() for name in cells.iloc[0]])
    chunk = Chunk(rows, 0, np.ones(len(rows), bool), cells.index[1:].to_numpy() + 1)
    return Table(path, rows.schema, lambda: iter([chunk]), dialect)
