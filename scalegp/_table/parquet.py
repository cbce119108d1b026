"""Parquet files as one table with the columns that pandas gives, and as training rows."""

import base64
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from scalegp._runtime.files import PathLike
from scalegp._table.arrays import DROP_OR_FILL, check_angles, find_bad_cells, given_extras
from scalegp._table.columns import Column, Columns, as_series, from_arrow, without_views
from scalegp._table.rows import ArrayRows, Part, StreamedRows, reservoir_places, sample_of_part
from scalegp.sources import Parquet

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


class _File:
    """What one file's footer says, beside the partition `keys` of its folders.

    Attributes:
        types: Of its columns, stored or implied.
        index: The levels of any pandas index.
        implied: The columns that it does not store: each key's value, and any index of evenly
            spaced numbers, which pandas describes as a range.
    """

    def __init__(self, path: Path, keys: dict[str, pa.Scalar]) -> None:
        with _explained(path), pq.ParquetFile(path) as reader:
            schema, metadata = reader.schema_arrow, reader.metadata
        if len(set(schema.names)) < len(schema):
            raise ValueError(f"{path} has two columns of one name: {schema.names}. Rename them.")
        self.path, self.n_rows = path, metadata.num_rows
        stored = [field for field in schema if not _UNNAMED_INDEX.fullmatch(field.name)]
        self.types = types = {field.name: without_views(field.type) for field in stored}

        # Categories of numbers are read back as plain numbers, so only the writer's notes tell.
        notes: Any = {"columns": [], "index_columns": []} | (schema.pandas_metadata or {})
        categories = {c["name"] for c in notes["columns"] if c["pandas_type"] == "categorical"}
        if encoded := (metadata.metadata or {}).get(b"ARROW:schema"):
            written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
            categories |= {field.name for field in written if pa.types.is_dictionary(field.type)}
        for name in categories.intersection(types):
            types[name] = pa.dictionary(pa.int32(), getattr(types[name], "value_type", types[name]))

        self.index = {level for level in notes["index_columns"] if isinstance(level, str)}
        self.implied: dict[str, pa.Scalar | range] = {}
        for level in (level for level in notes["index_columns"] if isinstance(level, dict)):
            name, values = level["name"], range(level["start"], level["stop"], level["step"])
            # The files of a partitioned frame all carry the range of the whole frame.
            if isinstance(name, str) and name not in types and len(values) == self.n_rows:
                self.index.add(name)
                self.implied[name], types[name] = values, pa.int64()
        self.keys = [name for name in keys if name not in types]
        for name in self.keys:
            self.implied[name], types[name] = keys[name], keys[name].type

    def column(self, batch: pa.RecordBatch, start: int, name: str, kind: pa.DataType) -> pa.Array:
        """For a batch that begins at row `start`. One that the file does not have is null."""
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
        files: Those that have rows. Their columns and types may differ.
        types: For each column of any file, a type that holds its values in every file.
        index: The columns that are a pandas index: they label the rows.
        keys: The partition keys.
        outer_keys: Those in the path that was given, such as `year` in `data/year=2020`. They are
            the same in all rows, and pandas leaves them out.
    """

    def __init__(self, path: PathLike) -> None:
        paths = _find_files(path)
        keys = _partition_keys(paths)
        files = [_File(one, {key: keys[key][i] for key in keys}) for i, one in enumerate(paths)]
        self.index = {name for file in files for name in file.index}
        self.keys = {name for file in files for name in file.keys}
        self.outer_keys = self.keys & set(_partition_keys([_fixed_part(path).absolute() / "part"]))
        # An empty file's types are often arbitrary.
        self.files = [file for file in files if file.n_rows]
        kinds: dict[str, list[pa.DataType]] = {}
        for file in self.files or files:
            for name, kind in file.types.items():
                kinds.setdefault(name, []).append(kind)
        self.types = {name: _common_type(found) for name, found in kinds.items()}

    def batches(self, names: Sequence[str]) -> Iterator[tuple[Path, int, pa.RecordBatch]]:
        """These columns, each time with the file and the row of it at which they begin."""
        size = max(_READ_NUMBERS // len(names), 1024)
        for file in self.files:
            stored = [name for name in names if name in file.types and name not in file.implied]
            start = 0
            # Unlike a dataset's scanner, this reader neither reads ahead nor holds a row group.
            with (
                _explained(file.path),
                pq.ParquetFile(file.path, buffer_size=2**18, pre_buffer=False) as reader,
            ):
                for batch in reader.iter_batches(size, columns=stored, use_threads=False):
                    columns = [file.column(batch, start, name, self.types[name]) for name in names]
                    yield file.path, start, pa.record_batch(columns, list(names))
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


class ParquetColumns:
    """The columns of a source that are in use. A fitted model has `known` inputs.

    Attributes:
        inputs: By default, all the columns but the outputs and the index.
        outputs: The columns of y and any extras, by the names that `Batch` has for them.
    """

    def __init__(self, source: Parquet, known: Sequence[str] | None = None) -> None:
        if not isinstance(source.target, str):
            raise ValueError("A Parquet source has one target. For several, load a DataFrame.")
        extras = {name: getattr(source, name) for name in ("noise_var", "exposure", "censored")}
        self.outputs = {"y": source.target, **given_extras(**extras)}
        inputs = [source.inputs] if isinstance(source.inputs, str) else source.inputs
        named = [*(() if inputs is None else inputs), *self.outputs.values()]
        if len(set(named)) < len(named):
            raise ValueError(f"The inputs and the target must be different columns, not {named}.")

        self._table = table = ParquetTable(source.path)
        if not table.files:
            raise ValueError(f"{source.path} has no rows.")
        if inputs is None:
            left_out = {*named, *table.index, *table.outer_keys}
            inputs = known or [name for name in table.types if name not in left_out]
        self.inputs = list(inputs)
        if not self.inputs:
            raise ValueError(f"{source.path} has no inputs. To use an index, name it in inputs=.")
        for file in table.files:
            if absent := [name for name in (*inputs, *named) if name not in file.types]:
                raise ValueError(
                    f"{file.path} has no column {absent[0]!r}. Its columns are {list(file.types)}. "
                    "Name those to use in target= and inputs=."
                )

    @property
    def doubtful(self) -> list[int]:
        """The positions of the inputs whose type is not that of a number."""
        types = [self._table.types[name] for name in self.inputs]
        return [place for place, kind in enumerate(types) if not _is_numeric(kind)]

    def each_part(self, function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Any:
        """As `columns.EachPart`."""
        names = [self.inputs[position] for position in positions]
        return (function(from_arrow(batch)) for _, _, batch in self._table.batches(names))

    def rows(self, columns: Columns, seed: int, gaps: bool, geographic: bool) -> StreamedRows:
        """Check every row, and draw the reservoir. `gaps` allows NaN in the inputs."""
        n_rows = sum(file.n_rows for file in self._table.files)
        places = reservoir_places(n_rows, len(self.inputs), _RESERVOIR_NUMBERS, seed)
        read = partial(self._read, columns, gaps)
        samples, start, has_gaps = [], 0, False
        for part in read():
            if geographic:
                check_angles(part["X"], located=False)
            samples.append(sample_of_part(part, start, places))
            has_gaps = has_gaps or bool(np.isnan(part["X"]).any())
            start += len(part["y"])
        return StreamedRows(n_rows, ArrayRows.joined(samples), places, read, has_gaps=has_gaps)

    def _read(self, columns: Columns, gaps: bool) -> Iterator[Part]:
        """Every row, in order, as checked floats."""
        names = [*self.inputs, *self.outputs.values()]
        readers = columns + (Column(),) * len(self.outputs)
        for file, start, batch in self._table.batches(names):
            each = zip(readers, batch.columns, names, strict=True)
            try:
                floats = [_as_floats(*column, start) for column in each]
            except ValueError as error:
                raise ValueError(f"{file}: {error}") from None
            X, outputs = np.array(floats[: len(columns)]).T, floats[len(columns) :]
            part = {"X": X, **dict(zip(self.outputs, outputs, strict=True))}
            for key, values in part.items():
                if bad := find_bad_cells(key, values, gaps):
                    raise ValueError(
                        f"{file}: the column {self.outputs.get(key, names[bad.column])!r} has "
                        f"{bad.value} in row {start + bad.row} (from 0). {DROP_OR_FILL}"
                    )
            yield part
