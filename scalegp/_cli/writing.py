"""Writing a table a batch at a time, so that it appears whole or not at all."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from scalegp._cli import formats
from scalegp._data.parquet_files import PARQUET_ENDINGS
from scalegp._runtime.files import replacing


def _widened(column: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise ValueError(
            f"The column {field.name!r} has different types in different files, and no one type "
            f"holds them all ({error}). Write a .csv file, or give the column one type."
        ) from error


def write_parquet(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    """Each batch is converted to `schema`, if that loses nothing."""
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for batch in batches:
            columns = list(map(_widened, batch.columns, schema))
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _write_csv(path: Path, batches: Iterator[pa.RecordBatch], decimal_comma: bool) -> None:
    separator = ";" if decimal_comma else ","
    if formats.ending_within(path) == ".tsv":
        separator = "\t"
    with formats.opener(path)(path, "wt", encoding="utf-8", newline="") as file:
        for number, batch in enumerate(batches):
            # Names may be empty or repeated, which pandas would not keep apart.
            numbered = batch.rename_columns([str(i) for i in range(batch.num_columns)])
            numbered.to_pandas(integer_object_nulls=True).to_csv(
                file,
                sep=separator,
                decimal="," if decimal_comma else ".",
                header=batch.schema.names if number == 0 else False,
                index=False,
                lineterminator="\n",
            )


def _print_csv(batches: Iterator[pa.RecordBatch], decimal_comma: bool) -> None:
    # Nothing is printed until the last row has passed its checks.
    with TemporaryDirectory() as folder:
        spool = Path(folder, "table.csv")
        _write_csv(spool, batches, decimal_comma)
        with spool.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()


def write_table(
    path: Path | None, schema: pa.Schema, batches: Iterator[pa.RecordBatch], decimal_comma: bool
) -> None:
    """To a Parquet, Excel or CSV file by its ending, or with no `path` as CSV on stdout."""
    if path is None:
        _print_csv(batches, decimal_comma)
        return
    with replacing(path) as temporary:
        if formats.ending(path) in PARQUET_ENDINGS:
            write_parquet(temporary, schema, batches)
        elif formats.ending(path) == formats.EXCEL_ENDING:
            from scalegp._cli.excel import write_workbook

            write_workbook(temporary, schema, batches)
        else:
            _write_csv(temporary, batches, decimal_comma)
