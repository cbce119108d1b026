"""Writing a table or a picture whole or not at all, and checking its name before any work."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector, LocalFileSystem

from scalegp._cli.reading import COMPRESSORS, opener
from scalegp._runtime.files import check_writable, replacing
from scalegp._table.columns import from_arrow
from scalegp._table.parquet import PARQUET_ENDINGS, is_pattern, matches

# At least one, and all with the same columns and some rows.
Batches = Iterator[pa.RecordBatch]

TYPED_ENDINGS = (*PARQUET_ENDINGS, ".xlsx")
PICTURE_ENDINGS = (".png", ".pdf", ".svg")
_OTHER_FORMATS = {
    "spreadsheets": ".xlsm .xlsb .xls .ods",
    "tables": ".feather .arrow .orc .avro .dta .sav .dbf .db .sqlite .duckdb",
    "objects": ".sgp .npy .npz .mat .pkl .pickle .joblib .rds .h5 .hdf5 .zarr",
    "markup": ".json .jsonl .xml .yaml .toml .html .md .tex",
    "maps and pictures": ".tif .tiff .nc .geojson .gpkg .shp .kml .png .jpg .svg .pdf .docx",
    "archives": ".zip .tar .tgz .7z .gzip .zst .lz4",
}
# People name their models .pkl, .json and the like, and those open as well as any.
_NO_MODEL_ENDINGS = (*TYPED_ENDINGS, ".csv", ".tsv", ".xls", ".tif", ".tiff", ".nc", ".png")
# Excel's limits.
_MOST_ROWS = 2**20 - 1
_LONGEST_TEXT = 32_767
_MOST_DIGITS = 15


def _ending_within(path: Path) -> str:
    """The ending under any compression: `.csv` for both `a.csv` and `a.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSORS else path).suffix.lower()


def _real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def _contents(source: Path) -> list[Path]:
    """The files and folders that make up an input, including those behind links."""
    found = matches(source)
    for folder in list(filter(Path.is_dir, found)):
        below = LocalFileSystem().get_file_info(FileSelector(str(_real(folder)), recursive=True))
        found.extend(Path(entry.path) for entry in below)
    return found


def _would_match(output: Path, pattern: Path) -> bool:
    """Whether the pattern would take in the output, once that is written."""
    folders = {_real(folder) for folder in glob.glob(f"{pattern.parent}/", recursive=True)}
    names = (output, _real(output))
    return any(_real(name.parent) in folders and fnmatch(name.name, pattern.name) for name in names)


def _check_apart(output: Path, source: Path) -> None:
    contents = _contents(source)
    # A checkpoint need not exist yet, and a hard link has a path of its own.
    has_same_path = _real(output) == _real(source)
    is_same_file = output.is_file() and any(map(output.samefile, filter(Path.is_file, contents)))
    if has_same_path or is_same_file:
        raise ValueError(f"Writing {output} would destroy an input, {source}. Give another name.")

    # If the output is a link, both it and the file that it leads to must lie outside.
    homes = {_real(output.parent), _real(output).parent}
    is_inside = any(_real(folder) in homes for folder in filter(Path.is_dir, contents))
    if is_inside or (is_pattern(source) and _would_match(output, source)):
        raise ValueError(
            f"{output} would become part of the input {source}. Write it to another folder."
        )


def check_output(output: Path | None, *sources: Path | None) -> None:
    """Raise unless `output` can be written, apart from all these files, folders and patterns."""
    if output is None:
        return
    check_writable(output)
    for source in sources:
        if source is not None:
            _check_apart(output, source)


def check_table_output(output: Path | None, *sources: Path | None) -> None:
    """Also raise if the ending promises a format that is not written. An unknown one gives CSV."""
    if output is None:
        return
    check_output(output, *sources)
    ending = _ending_within(output)
    is_foreign = ending in " ".join(_OTHER_FORMATS.values()).split()
    if is_foreign or (ending in TYPED_ENDINGS and output.suffix.lower() != ending):
        raise ValueError(
            f"Cannot write {output} in the format that its name promises. End the name in .csv, "
            ".tsv, .csv.gz, .xlsx or .parquet."
        )


def check_model_output(output: Path, *sources: Path | None) -> None:
    """Also raise if the ending promises a table, a map or a picture. Any other suits a model."""
    check_output(output, *sources)
    if output.suffix.lower() in _NO_MODEL_ENDINGS:
        raise ValueError(
            f"Cannot write {output}: a model is not a {output.suffix} file. End the name in .sgp."
        )


def check_picture_output(output: Path | None, *sources: Path | None) -> None:
    check_output(output, *sources)
    if output is not None and output.suffix.lower() not in PICTURE_ENDINGS:
        raise ValueError(f"Cannot write {output}: end its name in .png, .pdf or .svg.")


def write_picture(path: Path, figure: Any) -> None:
    from scalegp._plots import save_and_close

    with replacing(path) as temporary:
        save_and_close(figure, temporary)


def write_parquet(path: Path, batches: Batches) -> None:
    first = next(batches)
    with pq.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)


def _for_a_sheet(value: Any) -> Any:
    """As text, if Excel has no type that holds it whole."""
    if isinstance(value, datetime) and value.tzinfo is not None:
        return value.isoformat()
    if isinstance(value, float) and not abs(value) < float("inf"):
        return None if value != value else str(value)
    if isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) > _MOST_DIGITS:
        return str(value)
    return str(value) if isinstance(value, list | dict | bytes) else value


def _write_workbook(path: Path, batches: Batches) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils.exceptions import IllegalCharacterError

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell_of(value: Any) -> Any:
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        if len(value) > _LONGEST_TEXT:
            raise IllegalCharacterError(f"a cell has over {_LONGEST_TEXT:,} characters")
        # Left alone, text that starts with = would become a formula, and #N/A an error.
        cell = WriteOnlyCell(sheet, value)
        cell.data_type = "s"
        return cell

    n_rows = 0
    try:
        for batch in batches:
            if not n_rows:
                sheet.append(list(map(cell_of, batch.schema.names)))
            n_rows += len(batch)
            if n_rows > _MOST_ROWS:
                raise ValueError(f"A sheet holds {_MOST_ROWS:,} rows. Write .csv or .parquet.")
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                sheet.append([cell_of(_for_a_sheet(value)) for value in row])
    except IllegalCharacterError as error:
        raise ValueError(f"Excel cannot hold this text: {error}. Write a .csv file.") from error
    finally:
        sheet.close()
    book.save(path)


def _write_csv(path: Path, batches: Batches, decimal_mark: str) -> None:
    separator = ";" if decimal_mark == "," else ","
    with opener(path)(path, "wt", encoding="utf-8", newline="") as file:
        for number, batch in enumerate(batches):
            from_arrow(batch).to_csv(
                file,
                sep="\t" if _ending_within(path) == ".tsv" else separator,
                decimal=decimal_mark,
                header=number == 0,
                index=False,
                lineterminator="\n",
            )


def write_table(path: Path | None, batches: Batches, decimal_mark: str) -> None:
    """To a Parquet, Excel or CSV file by its ending, or with no `path` as CSV on stdout."""
    if path is None:
        # Nothing is printed until the last row has passed its checks.
        with TemporaryDirectory() as folder:
            spool = Path(folder, "table.csv")
            _write_csv(spool, batches, decimal_mark)
            with spool.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()
        return
    with replacing(path) as temporary:
        if path.suffix.lower() in PARQUET_ENDINGS:
            write_parquet(temporary, batches)
        elif path.suffix.lower() == ".xlsx":
            _write_workbook(temporary, batches)
        else:
            _write_csv(temporary, batches, decimal_mark)
