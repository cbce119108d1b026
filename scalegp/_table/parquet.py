"""Parquet files as one table with the columns that pandas gives, and as training rows."""

import base64
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from scalegp._runtime.files import PathLike
from scalegp._table.arrays import DROP_OR_FILL, find_bad_cells
from scalegp._table.columns import Column, Columns, as_series, from_arrow, without_views
from scalegp._table.rows import ArrayRows, Batch, Extras, StreamedRows, reservoir_places

PARQUET_ENDINGS = (".parquet", ".pq", ".parq")
_CODEC_ENDING = re.compile(r"\.(gz|gzip|snappy|zst|zstd|br|brotli|lz4)$")
# The magic number, and the first byte of the header that follows it.
_FIRST_BYTES = b"PAR1\x15"
# What marks each kind of table that has a log, and the package that reads it.
_LOGGED_TABLES = {
    "_delta_log": ("a Delta", "deltalake"),
    "metadata/[v0-9]*.metadata.json*": ("an Iceberg", "pyiceberg"),
    ".hoodie": ("a Hudi", "hudi"),
}
# How many values are read at once.
_READ_NUMBERS = 2**20
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
# How many numbers are kept for random access.
_RESERVOIR_NUMBERS = 2**23
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)


def is_pattern(path: PathLike) -> bool:
    return not os.path.exists(path) and glob.escape(os.fspath(path)) != os.fspath(path)


def _fixed_part(path: PathLike) -> Path:
    """The folder in front of a pattern's first wildcard. Any other path is returned whole."""
    if not is_pattern(path):
        return Path(path)
    return Path(*takewhile(lambda name: glob.escape(name) == name, Path(path).parts))


def is_parquet(file: Path) -> bool:
    """Whether its name or its first bytes say so. A damaged file counts, so that it is reported."""
    if _CODEC_ENDING.sub("", file.name.lower()).endswith(PARQUET_ENDINGS):
        return True
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(_FIRST_BYTES)) == _FIRST_BYTES


def matches(path: PathLike) -> list[Path]:
    """The files and folders that a pattern matches, or else the path itself if it exists."""
    if not is_pattern(path):
        return [Path(path)] if os.path.exists(path) else []
    n_fixed = len(_fixed_part(path).parts)

    def is_marker(match: Path) -> bool:
        """As `_SUCCESS` and `_temporary`, which writers leave beside the data."""
        return any(name.startswith("_") for name in match.parts[n_fixed:])

    found = map(Path, glob.glob(os.fspath(path), recursive=True))
    return [match for match in found if is_marker(Path(path)) or not is_marker(match)]


def _refuse_logged_tables(files: Iterable[Path]) -> None:
    """Their folders also hold deleted and outdated rows, which only the log tells apart."""
    for folder in sorted({folder for file in files for folder in file.resolve().parents}):
        for marker, (kind, package) in _LOGGED_TABLES.items():
            if glob.glob(marker, root_dir=folder):
                raise ValueError(
                    f"{folder} is {kind} table, whose files may hold deleted rows. Read it with "
                    f"the {package} package, and save its rows as Parquet outside that folder."
                )


def _find_files(path: PathLike) -> list[Path]:
    """The data files of a file, a folder or a pattern, in the order in which pandas reads them."""
    found: list[Path] = []
    for match in matches(path):
        # With a schema given, pyarrow lists the files without opening any.
        found += map(Path, ds.dataset(match.absolute(), schema=pa.schema([])).files)
    # A link such as `latest`, to a folder that is read anyway, must not repeat its rows.
    by_place: dict[Path, Path] = {}
    for file in sorted(found, key=lambda f: (f.parent.is_symlink(), len(f.parts), f)):
        # Notes and pictures may lie beside the data. Hive gives its parts no ending.
        if not file.suffix or is_parquet(file) or Path(path).is_file():
            by_place.setdefault(file.parent.resolve() / file.name, file)
    if not by_place:
        raise FileNotFoundError(f"There are no Parquet files at {path}.")
    _refuse_logged_tables(by_place.values())
    return sorted(by_place.values(), key=Path.as_posix)


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"{file} is cut short, damaged or not Parquet, or has values that a column's type in "
            f"the other files cannot hold ({cause}). Write it again, or leave it out."
        ) from error


def _footer(file: Path) -> tuple[int, dict[str, pa.DataType], dict[str, range | None]]:
    """The number of rows, the stored columns' types, and the levels of any pandas index.

    An index of evenly spaced numbers is not stored, but described as a range.
    """
    with _explained(file), pq.ParquetFile(file) as reader:
        schema, metadata = reader.schema_arrow, reader.metadata
    if len(set(schema.names)) < len(schema):
        raise ValueError(f"{file} has several columns of one name: {schema.names}. Rename them.")
    types = {field.name: without_views(field.type) for field in schema}
    notes = schema.pandas_metadata or {}
    # Categories of numbers are read back as plain numbers, so only the writer's notes tell.
    categories = {c["name"] for c in notes.get("columns", []) if c["pandas_type"] == "categorical"}
    if encoded := (metadata.metadata or {}).get(b"ARROW:schema"):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        categories |= {field.name for field in written if pa.types.is_dictionary(field.type)}
    for name in categories.intersection(types):
        types[name] = pa.dictionary(pa.int32(), getattr(types[name], "value_type", types[name]))
    index: dict[str, range | None] = {}
    for level in notes.get("index_columns", []):
        if isinstance(level, str):
            index[level] = None
            continue
        name, values = level["name"], range(level["start"], level["stop"], level["step"])
        # The parts of a partitioned frame all carry the range of the whole frame.
        if isinstance(name, str) and name not in types and len(values) == metadata.num_rows:
            index[name], types[name] = values, pa.int64()
    named = {name: kind for name, kind in types.items() if not _UNNAMED_INDEX.fullmatch(name)}
    return metadata.num_rows, named, index


def _partition_keys(files: Sequence[Path]) -> dict[str, pa.Array]:
    """Each file's value of each key, as in `year=2020`. Text such as `007` stays text."""
    folders = [name for file in files for name in file.parent.parts if "=" in name]
    names = dict.fromkeys((unquote(name.partition("=")[0]) for name in folders), pa.string())
    hive = ds.HivePartitioning(pa.schema(names))
    found = [ds.get_partition_keys(hive.parse(file.as_posix())) for file in files]
    keys = {name: pa.array([one.get(name) for one in found], pa.string()) for name in names}
    for (name, texts), kind in product(keys.items(), (pa.float64(), pa.int64())):
        with suppress(pa.ArrowInvalid):
            if texts.cast(kind).cast(pa.string()).equals(texts):
                keys[name] = texts.cast(kind)
    return keys


def _common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """A type that holds the values of all these types. Text is the last resort."""
    if any(map(pa.types.is_dictionary, kinds)):
        values = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
        return pa.dictionary(pa.int32(), _common_type(values))
    would_round = any(map(pa.types.is_decimal, kinds)) and any(map(pa.types.is_floating, kinds))
    schemas = [pa.schema({"column": kind}) for kind in dict.fromkeys(kinds)]
    with suppress(pa.ArrowException):
        if not would_round:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.large_string()


class Part(NamedTuple):
    """One file. It lacks the `implied` columns: each partition key's value, and any range."""

    file: Path
    n_rows: int
    types: dict[str, pa.DataType]
    implied: dict[str, pa.Scalar | range]

    def column(self, batch: pa.RecordBatch, start: int, name: str, kind: pa.DataType) -> pa.Array:
        """For a batch that begins at row `start`. One that the part does not have is null."""
        implied = self.implied.get(name, pa.scalar(None))
        if name in batch.schema.names:
            cells = batch[name].cast(without_views(batch[name].type))
        elif isinstance(implied, range):
            cells = pa.array(implied[start : start + len(batch)])
        else:
            cells = pa.repeat(implied, len(batch))
        is_category = pa.types.is_dictionary(kind) and not pa.types.is_null(cells.type)
        return (cells.dictionary_encode() if is_category else cells).cast(kind)


class ParquetTable:
    """A file, a folder or the matches of a pattern, of which only the footers have been read.

    Attributes:
        parts: The files that have rows. Their columns and types may differ.
        types: For each column of any part, a type that holds its values in every part.
        index: The columns that are a pandas index: they label the rows.
        keys: The partition keys.
        outer_keys: Those in the path that was given, such as `year` in `data/year=2020`. They are
            the same in all rows, and pandas leaves them out.
    """

    def __init__(self, path: PathLike) -> None:
        files = _find_files(path)
        keys = _partition_keys(files)
        parts = []
        self.index: set[str] = set()
        self.keys: set[str] = set()
        for number, file in enumerate(files):
            n_rows, types, index = _footer(file)
            own_keys = {name: values[number] for name, values in keys.items() if name not in types}
            types |= {name: value.type for name, value in own_keys.items()}
            ranges = {name: values for name, values in index.items() if values}
            parts.append(Part(file, n_rows, types, ranges | own_keys))
            self.index.update(index)
            self.keys.update(own_keys)
        self.outer_keys = self.keys & set(_partition_keys([_fixed_part(path).absolute() / "part"]))
        # An empty part's types are often arbitrary.
        self.parts = [part for part in parts if part.n_rows]
        kinds: dict[str, list[pa.DataType]] = {}
        for part in self.parts or parts:
            for name, kind in part.types.items():
                kinds.setdefault(name, []).append(kind)
        self.types = {name: _common_type(found) for name, found in kinds.items()}

    def batches(self, names: Sequence[str]) -> Iterator[tuple[Path, int, pa.RecordBatch]]:
        """These columns, each time with the file and the row of it at which they begin."""
        size = max(_READ_NUMBERS // len(names), 1024)
        for part in self.parts:
            stored = [name for name in names if name in part.types and name not in part.implied]
            start = 0
            # Unlike a dataset's scanner, this reader neither reads ahead nor holds a row group.
            with (
                _explained(part.file),
                pq.ParquetFile(part.file, buffer_size=2**18, pre_buffer=False) as reader,
            ):
                for batch in reader.iter_batches(size, columns=stored, use_threads=False):
                    columns = [part.column(batch, start, name, self.types[name]) for name in names]
                    yield part.file, start, pa.record_batch(columns, list(names))
                    start += len(batch)


def _is_numeric(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _NUMERIC)


def _as_floats(column: Column, cells: pa.Array, name: str, start: int) -> np.ndarray:
    """`cells` begin at row `start` of their file."""
    if column.kind == "number" and _is_numeric(cells.type):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    series = as_series(cells, name).set_axis(range(start, start + len(cells)))
    values = column.read(series)
    column.warn_of_surprises(series, values)
    return values


@dataclass(frozen=True)
class ParquetColumns:
    """The columns of a table that are in use. `outputs` are the target and any extras."""

    table: ParquetTable
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The names that `Batch` has for the outputs after the target.
    extras: tuple[str, ...]

    @classmethod
    def open(
        cls, path: PathLike, inputs: Sequence[str] | None, target: str, extras: Extras
    ) -> "ParquetColumns":
        """By default, the inputs are all the columns but the outputs and the index."""
        outputs = [target, *extras.values()]
        table = ParquetTable(path)
        if not table.parts:
            raise ValueError(f"{path} has no rows.")
        if inputs is None:
            left_out = {*outputs, *table.index, *table.outer_keys}
            inputs = [name for name in table.types if name not in left_out]
        if not inputs:
            raise ValueError(f"{path} has no input columns. To use an index, name it in inputs=.")
        for part in table.parts:
            if absent := [name for name in (*inputs, *outputs) if name not in part.types]:
                raise ValueError(
                    f"{part.file} has no column {absent[0]!r}. Its columns are {list(part.types)}. "
                    "Name those to use in target= and inputs=."
                )
        return cls(table, tuple(inputs), tuple(outputs), tuple(extras))

    @property
    def doubtful(self) -> list[int]:
        """The positions of the inputs whose type is not that of a number."""
        types = [self.table.types[name] for name in self.inputs]
        return [place for place, kind in enumerate(types) if not _is_numeric(kind)]

    def each_part(self, function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Any:
        """As `tables.EachPart`."""
        names = [self.inputs[position] for position in positions]
        return (function(from_arrow(batch)) for _, _, batch in self.table.batches(names))

    def rows(self, columns: Columns, seed: int, gaps: bool) -> "ParquetRows":
        """Check every row, and draw the reservoir. `gaps` allows NaN in the inputs."""
        n_rows = sum(part.n_rows for part in self.table.parts)
        places = reservoir_places(n_rows, len(self.inputs), _RESERVOIR_NUMBERS, seed)
        read = partial(self._read, columns, gaps)
        reservoir = np.empty((len(places), len(self.inputs + self.outputs)))
        has_gaps = False
        start = 0
        for numbers in read():
            first, last = np.searchsorted(places, [start, start + len(numbers)])
            reservoir[first:last] = numbers[places[first:last] - start]
            has_gaps = has_gaps or bool(np.isnan(numbers).any())
            start += len(numbers)
        return ParquetRows(n_rows, self.as_rows(reservoir), places, self, read, has_gaps=has_gaps)

    def as_rows(self, numbers: np.ndarray) -> ArrayRows:
        n_inputs = len(self.inputs)
        extras = dict(zip(self.extras, numbers[:, n_inputs + 1 :].T, strict=True))
        return ArrayRows(numbers[:, :n_inputs], numbers[:, n_inputs], **extras)

    def _read(self, columns: Columns, gaps: bool) -> Iterator[np.ndarray]:
        """Every row, in order, as checked float64 arrays of the inputs and then the outputs."""
        names = self.inputs + self.outputs
        readers = columns + (Column(),) * len(self.outputs)
        n_with_gaps = len(self.inputs) if gaps else 0
        for file, start, batch in self.table.batches(names):
            each = zip(readers, batch.columns, names, strict=True)
            try:
                numbers = np.array([_as_floats(*column, start) for column in each]).T
            except ValueError as error:
                raise ValueError(f"{file}: {error}") from None
            if bad := find_bad_cells(numbers, extras=self.extras, n_with_gaps=n_with_gaps):
                raise ValueError(
                    f"{file}: the column {names[bad.column]!r} has {bad.value} in row "
                    f"{start + bad.row} (from 0). {DROP_OR_FILL}"
                )
            yield numbers


@dataclass(frozen=True)
class ParquetRows(StreamedRows):
    """`read` starts a pass over the numbers of the `source`."""

    source: ParquetColumns
    read: Callable[[], Iterator[np.ndarray]]
    is_numbered: bool = False

    def batches(self, size: int) -> Iterator[Batch]:
        if self.reservoir.count == self.count:
            yield from replace(self.reservoir, transforms=self.transforms).batches(size)
            return
        start = 0
        for rows in map(self.source.as_rows, self.read()):
            if self.is_numbered:
                rows = rows.numbered_as(start + np.arange(rows.count))
            yield from map(self.transformed, rows.batches(size))
            start += rows.count

    def numbered(self) -> "ParquetRows":
        return replace(self, sampled=self.reservoir.numbered_as(self.places), is_numbered=True)
