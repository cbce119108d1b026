"""Tables in Excel workbooks."""

import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.exceptions import IllegalCharacterError

from scalegp._cli.table import HEADER_WITHIN_LINES, Chunk, Dialect, Table, as_a_header, note

_MOST_ROWS = 2**20 - 1
_LONGEST_TEXT = 32_767


def _texts(row: Sequence[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in row]


def _typed(values: Sequence[Any], decimal_mark: str) -> pa.Array:
    """Numbers, dates or flags if all its cells are of that type; and otherwise text."""
    filled = [None if value == "" else value for value in values]
    types = {type(value) for value in filled} - {type(None)}
    if types and (types <= {int, float} or types in ({datetime}, {bool})):
        return pa.array(filled, pa.float64() if float in types else None)
    texts = [
        repr(value).replace(".", decimal_mark) if isinstance(value, float) else str(value)
        for value in ("" if value is None else value for value in filled)
    ]
    return pa.array(texts, pa.string())


def open_workbook(path: Path, wanted: Sequence[str], dialect: Dialect) -> Table:
    """The sheet whose header has most of the `wanted` names. A formula gives its saved value."""
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is cut short, or is no Excel workbook. Save it again.") from error
    try:
        headers = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # which some programs write wrongly
            rows = sheet.iter_rows(max_row=HEADER_WITHIN_LINES, values_only=True)
            headers += [(sheet, number, _texts(row)) for number, row in enumerate(rows, 1)]
        if not any(any(names) for _, _, names in headers):
            raise ValueError(f"{path} is empty.")
        sheet, line, header = max(headers, key=lambda one: as_a_header(one[2], wanted))
        if len({other.title for other, _, names in headers if any(names)}) > 1:
            note(f"Reading the sheet {sheet.title!r} of {path}.")
        below = enumerate(sheet.iter_rows(min_row=line + 1, values_only=True), line + 1)
        filled = {number: row for number, row in below if any(_texts(row))}
    finally:
        book.close()

    header += [""] * (max(map(len, filled.values()), default=0) - len(header))
    columns = [
        (name, [row[place] if place < len(row) else None for row in filled.values()])
        for place, name in enumerate(header)
    ]
    columns = [(name, values) for name, values in columns if name or any(_texts(values))]
    arrays = [_typed(values, dialect.decimal_mark) for _, values in columns]
    cells = pa.record_batch(arrays, [name for name, _ in columns])
    chunk = Chunk(cells, 0, lines=pa.array(list(filled), pa.int64()).to_numpy())
    return Table(path, cells.schema, iter([chunk]), dialect)


def _cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo is not None:
        value = value.isoformat()
    if isinstance(value, float) and not abs(value) < float("inf"):
        value = None if value != value else str(value)
    if isinstance(value, list | dict | bytes):
        value = str(value)
    if not isinstance(value, str):
        return value
    if len(value) > _LONGEST_TEXT:
        raise IllegalCharacterError(f"a cell has over {_LONGEST_TEXT:,} characters")
    # Left alone, text that starts with = would become a formula, and #N/A an error.
    cell = WriteOnlyCell(sheet, value or None)
    cell.data_type = "s" if value else "n"
    return cell


def write_workbook(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    n_rows = 0
    try:
        sheet.append([_cell(sheet, name) for name in schema.names])
        for batch in batches:
            n_rows += len(batch)
            if n_rows > _MOST_ROWS:
                raise ValueError(
                    f"A sheet holds {_MOST_ROWS:,} rows. Write a .csv or .parquet file."
                )
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                sheet.append([_cell(sheet, value) for value in row])
    except IllegalCharacterError as error:
        raise ValueError(f"Excel cannot hold this text: {error}. Write a .csv file.") from error
    finally:
        sheet.close()
    book.save(path)
