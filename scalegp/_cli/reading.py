"""Opening a CSV, Excel or Parquet table."""

import codecs
import csv
import gzip
import lzma
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from scalegp._cli import formats
from scalegp._cli.csv_rows import CsvRows
from scalegp._cli.table import (
    CHUNK_ROWS,
    HEADER_WITHIN_LINES,
    Chunk,
    Dialect,
    Table,
    as_a_header,
    folded,
)
from scalegp._data.parquet_files import is_parquet, is_pattern
from scalegp._data.parquet_table import ParquetTable

_SEPARATORS = ";\t|,"
# Cells may hold whole geometries, far beyond the csv module's default limit.
_LONGEST_CELL = 2**27


@contextmanager
def open_table(path: Path, wanted: Sequence[str], dialect: Dialect) -> Iterator[Table]:
    """`wanted` are the names of the columns that will be used, as far as they are known."""
    if path.is_dir() or is_pattern(path) or is_parquet(path):
        yield _open_parquet(path, wanted, dialect)
    elif path.is_file() and formats.ending(path) == formats.EXCEL_ENDING:
        from scalegp._cli.excel import open_workbook

        yield open_workbook(path, wanted, dialect)
    elif path.is_file():
        with _open_csv(path, wanted, dialect) as table:
            yield table
    elif path.exists():
        raise ValueError(f"{path} is a pipe or a device. Save the table to a file first.")
    else:
        raise FileNotFoundError(f"There is no table at {path}.")


def _open_parquet(path: Path, wanted: Sequence[str], dialect: Dialect) -> Table:
    source = ParquetTable.open(path)
    unwanted_keys = {key for key in source.outer_keys if key.casefold() not in folded(wanted)}
    types = {name: kind for name, kind in source.types.items() if name not in unwanted_keys}

    def chunks() -> Iterator[Chunk]:
        start = 0
        for part in source.parts:
            for batch in source.batches(part, list(types), CHUNK_ROWS):
                yield Chunk(batch, start)
                start += len(batch)

    return Table(path, pa.schema(types), chunks(), dialect, source.index, source.categories)


class _Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


def _find_header(lines: list[str], wanted: Sequence[str]) -> _Header:
    """The line and the separator that give most of the `wanted` names, and then most names."""
    candidates = [
        _Header(number, separator, next(csv.reader([line], delimiter=separator), []))
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
    ]

    return max(candidates, key=lambda header: as_a_header(header.names, wanted))


def _not_text(path: Path, encoding: str) -> ValueError:
    with formats.opener(path)(path, "rb") as file:
        head = file.read(4096)
    # UTF-16 text has zero bytes too, but not two in a row.
    is_binary = b"\0\0" in head and not head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE))
    if is_binary or formats.ending(path) in formats.FOREIGN_ENDINGS:
        return ValueError(
            f"{path} is not a CSV or Parquet table, or an .xlsx workbook. Export its data as one "
            "of those, with a row for each observation."
        )
    return ValueError(
        f"{path} is not {encoding} text. If it is a CSV file, name its encoding, as in "
        "--encoding cp1252 or --encoding utf-16."
    )


@contextmanager
def _open_csv(path: Path, wanted: Sequence[str], dialect: Dialect) -> Iterator[Table]:
    """Any title above the header is skipped."""
    try:
        encoding = codecs.lookup(dialect.encoding).name
    except LookupError:
        raise ValueError(f"--encoding {dialect.encoding} is not known. Try cp1252.") from None
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    csv.field_size_limit(_LONGEST_CELL)
    try:
        with formats.opener(path)(path, "rt", encoding=codec) as file:
            lines = [file.readline() for _ in range(HEADER_WITHIN_LINES)]
            header = _find_header(lines, wanted)
            is_found = folded(wanted) <= folded(header.names)
            if not is_found and any("\0" in line for line in lines):
                raise _not_text(path, encoding)
            if not any(name.strip() for name in header.names):
                raise ValueError(f"{path} is empty, or has no header with the columns {wanted}.")
            file.seek(0)
            for _ in range(header.lines_above):
                file.readline()
            rows = CsvRows(path, file, header.separator, header.lines_above, len(wanted))
            schema = pa.schema([(name, pa.string()) for name in rows.header])
            yield Table(path, schema, rows.chunks(), dialect, is_text=True)
    except UnicodeError as error:
        raise _not_text(path, encoding) from error
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(
            f"{path} is cut short, or not compressed as its name says ({error}). Copy it again, "
            "or correct its ending."
        ) from error
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from error
