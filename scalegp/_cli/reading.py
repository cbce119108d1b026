"""CSV and Parquet tables, read a part at a time, with columns found by name."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalegp._data.parquet import column_names, find_files, opened

PARQUET_ENDINGS = (".parquet", ".pq", ".parq")
_BATCH_ROWS, _HEADER_WITHIN = 2**16, 50
_NUMBER = r"^[+-]?(\d+[{0}]?\d*|[{0}]\d+)([eE][+-]?\d+)?$"
_READ_CSV = """SELECT * FROM read_csv(?, header=false, all_varchar=true, comment='', quote='"',
    escape='"', null_padding=true, parallel=false, strict_mode=false)"""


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
        first_fault = ""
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
                yield part.filter(pa.array(good)), numbers[good]
        if dropped == seen:
            raise ValueError(f"No row is usable. {first_fault}")
        if self._dialect.drop_bad_rows:
            note(f"Dropped {dropped:,} of {seen:,} rows of {self.path}.")


def _parquet_parts(files: list[Path], header: list[str]) -> Iterator[pa.RecordBatch]:
    for file in files:
        with opened(file) as table:
            if set(found := column_names(table)) != set(header):
                raise ValueError(f"{file} has the columns {found}, but {files[0]} has {header}.")
            yield from (
                part.select(header) for part in table.iter_batches(_BATCH_ROWS, columns=header)
            )


def _csv_parts(path: Path, copy: Path, encoding: str) -> Iterator[pa.RecordBatch]:
    """Every row that is not empty, as text."""
    try:
        with (
            path.open(encoding=encoding, newline="") as source,
            copy.open("w", encoding="utf-8", newline="") as out,
        ):
            shutil.copyfileobj(source, out)
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            for part in database.execute(_READ_CSV, [str(copy)]).to_arrow_reader(_BATCH_ROWS):
                yield part.filter(pa.array(np.any([_filled(cells) for cells in part.columns], 0)))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. If it is a CSV file, name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not known. Try cp1252 or utf-16.") from error
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].replace(str(copy), str(path))
        raise ValueError(f"{path} cannot be read as a table: {cause}") from error


def _within_header(
    path: Path, parts: Iterator[pa.RecordBatch], width: int
) -> Iterator[pa.RecordBatch]:
    seen = 0
    for part in parts:
        for cells in part.columns[width:]:
            if len(rows := np.flatnonzero(_filled(cells))):
                raise ValueError(
                    f"{path}, row {seen + rows[0] + 1} under the header: it has more cells than "
                    "the header has names. Name every column, and quote cells that hold the "
                    "separator, such as numbers with a decimal comma."
                )
        seen += len(part)
        yield part.select(range(width))


@contextmanager
def open_table(path: Path, wanted: Sequence[str], dialect: Dialect) -> Iterator[Table]:
    """A CSV's header is the row with most of the `wanted` names; any title above it is skipped."""
    if path.is_dir() or path.suffix.lower() in PARQUET_ENDINGS:
        files = find_files(path)
        with opened(files[0]) as first:
            header = column_names(first)
        yield Table(path, header, _parquet_parts(files, header), dialect)
        return
    if not path.exists():
        raise FileNotFoundError(f"There is no table at {path}.")
    with TemporaryDirectory() as folder:
        parts = _csv_parts(path, Path(folder, "table.csv"), dialect.encoding)
        if (start := next(filter(len, parts), None)) is None:
            raise ValueError(f"{path} is empty: it has no header and no rows.")
        rows = [
            [(cell or "").strip() for cell in row.values()]
            for row in start[:_HEADER_WITHIN].to_pylist()
        ]
        keys = {name.strip().casefold() for name in wanted}
        ranks = [(len(keys & set(map(str.casefold, row))), sum(map(bool, row))) for row in rows]
        header = rows[place := ranks.index(max(ranks))]
        width = max(i for i, name in enumerate(header) if name) + 1
        body = _within_header(path, chain([start[place + 1 :]], parts), width)
        yield Table(path, header[:width], body, dialect)
