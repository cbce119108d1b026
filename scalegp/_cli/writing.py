"""Writing a table a part at a time, so that it appears whole or not at all."""

import shutil
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from scalegp._cli.reading import PARQUET_ENDINGS
from scalegp._files import replacing


def write_parquet(path: Path, parts: Iterator[pa.RecordBatch]) -> None:
    first = next(parts)
    with pq.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        for part in chain([first], parts):
            writer.write_batch(part.cast(first.schema))


def _write_csv(path: Path, parts: Iterator[pa.RecordBatch], comma: bool, tabs: bool) -> None:
    style = {"sep": "\t" if tabs else ";" if comma else ",", "decimal": "," if comma else "."}
    with path.open("w", encoding="utf-8", newline="") as file:
        for number, part in enumerate(parts):
            header = part.schema.names if number == 0 else False
            frame = part.rename_columns([str(i) for i in range(part.num_columns)])
            frame = frame.to_pandas(integer_object_nulls=True)
            frame.to_csv(file, header=header, index=False, lineterminator="\n", **style)


def write_table(path: Path | None, parts: Iterator[pa.RecordBatch], decimal_comma: bool) -> None:
    """To a Parquet or CSV file by its ending, or with no `path` as CSV on stdout."""
    if path is None:
        with TemporaryDirectory() as folder:
            write_table(spool := Path(folder, "table.csv"), parts, decimal_comma)
            with spool.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()
        return
    with replacing(path) as temporary:
        if (ending := path.suffix.lower()) in PARQUET_ENDINGS:
            write_parquet(temporary, parts)
        else:
            _write_csv(temporary, parts, decimal_comma, ending == ".tsv")
