"""What the ending of a file's name promises."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scalegp._data.parquet_files import PARQUET_ENDINGS

COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_OTHER_FORMATS = {
    "spreadsheets": ".xlsm .xlsb .xls .ods .numbers",
    "tables": ".feather .arrow .ipc .orc .avro .dta .sav .sas7bdat .dbf .db .sqlite .duckdb",
    "objects": ".npy .npz .mat .pkl .pickle .joblib .rds .rdata .h5 .hdf .hdf5 .zarr",
    "markup": ".json .jsonl .ndjson .xml .yaml .yml .toml .html .htm .md .tex",
    "maps": ".tif .tiff .nc .nc4 .grib .geojson .gpkg .shp .kml .kmz .gpx .fgb .geoparquet",
    "pictures and documents": ".png .jpg .jpeg .gif .bmp .webp .svg .pdf .docx .doc",
    "archives": ".zip .tar .tgz .7z .rar .gzip .zst .zstd .lz4 .snappy .br .brotli",
}
# Formats that are neither a table that the commands read and write, nor a model.
FOREIGN_ENDINGS = frozenset(" ".join(_OTHER_FORMATS.values()).split())
MODEL_ENDING = ".sgp"
EXCEL_ENDING = ".xlsx"
_TABLE_ENDINGS = frozenset([".csv", ".tsv", *PARQUET_ENDINGS])
# People name their models .pkl, .json and the like, and those open as well as any.
NO_MODEL_ENDINGS = _TABLE_ENDINGS | {".xlsx", ".xls", ".tif", ".tiff", ".nc", ".png"}


def ending(path: Path) -> str:
    return path.suffix.lower()


def ending_within(path: Path) -> str:
    """The ending under any compression: `.csv` for both `a.csv` and `a.csv.gz`."""
    return ending(Path(path.stem) if ending(path) in COMPRESSORS else path)


def opener(path: Path) -> Callable[..., Any]:
    """`open`, or its counterpart for the compression that the name promises."""
    return COMPRESSORS.get(ending(path), open)
