"""Parquet files as one table, with the columns that pandas would give it."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from scalegp._data.parquet_files import find_files, fixed_part
from scalegp._runtime.files import PathLike

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    """The file, read without holding a whole row group. Damage is reported with its name."""
    try:
        with pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False) as reader:
            yield reader
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"{file} is cut short, damaged or not Parquet ({cause}). Copy it again, or leave it "
            "out."
        ) from error


def _categories(reader: pq.ParquetFile) -> frozenset[str]:
    """The columns that were written as categories.

    Categories of numbers are read back as plain numbers, so only the writer's notes tell.
    """
    described = (reader.schema_arrow.pandas_metadata or {}).get("columns", [])
    names = {column["name"] for column in described if column.get("pandas_type") == "categorical"}
    if encoded := (reader.metadata.metadata or {}).get(b"ARROW:schema"):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        names |= {field.name for field in written if pa.types.is_dictionary(field.type)}
    return frozenset(names)


def _partition_keys(folder: Path) -> dict[str, str | None]:
    """The text of each key in a path such as `year=2020/month=01`. A missing value is None."""
    segments = [segment for segment in folder.parts if "=" in segment]
    keys: dict[str, str | None] = {}
    for segment in segments:
        name = unquote(segment.partition("=")[0])
        hive = ds.HivePartitioning(pa.schema({name: pa.string()}))
        keys[name] = ds.get_partition_keys(hive.parse(f"{segment}/")).get(name)
    return keys


def _key_type(texts: pa.Array) -> pa.DataType:
    """A type of number, unless the keys would not be written back the same, as with `007`."""
    with suppress(pa.ArrowInvalid):
        if texts.cast(pa.int64()).cast(pa.string()).equals(texts):
            return pa.int64()
    with suppress(ValueError):
        written = texts.drop_null().to_pylist()
        if all(text in (str(float(text)), f"{float(text):g}") for text in written):
            return pa.float64()
    return pa.string()


def _are_numbers(texts: pa.Array) -> bool:
    try:
        texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """A type that holds the values of all these types. Text is the last resort."""
    would_round = any(map(pa.types.is_decimal, kinds)) and any(map(pa.types.is_floating, kinds))
    if would_round:
        return pa.large_string()
    schemas = [pa.schema({"column": kind}) for kind in dict.fromkeys(kinds)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.large_string()


@dataclass(frozen=True)
class Part:
    """One file of a table.

    Attributes:
        stored: The type of each column in the file.
        keys: The partition keys in its path, except those that it also stores.
        index: The names of the columns that are a pandas index.
        ranges: A named index of evenly spaced numbers, which pandas describes but does not store.
        categories: The stored columns that were written as categories.
    """

    file: Path
    n_rows: int
    stored: dict[str, pa.DataType]
    keys: dict[str, str | None]
    index: frozenset[str]
    ranges: dict[str, range]
    categories: frozenset[str]

    @classmethod
    def open(cls, file: Path) -> "Part":
        with _opened(file) as reader:
            schema = reader.schema_arrow
            n_rows = reader.metadata.num_rows
            categories = _categories(reader)
        stored = {f.name: f.type for f in schema if not _UNNAMED_INDEX.fullmatch(f.name)}
        if repeated := [name for name in stored if schema.names.count(name) > 1]:
            raise ValueError(f"{file} has several columns named {repeated[0]!r}. Rename them.")
        in_path = _partition_keys(file.absolute().parent)
        keys = {name: text for name, text in in_path.items() if name not in stored}

        index = set()
        ranges = {}
        for level in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(level, str):
                index.add(level)
                continue
            name = level["name"]
            values = range(level["start"], level["stop"], level["step"])
            is_named = isinstance(name, str) and not _UNNAMED_INDEX.fullmatch(name)
            # The parts of a partitioned frame all carry the range of the whole frame.
            if is_named and name not in stored and len(values) == n_rows:
                index.add(name)
                ranges[name] = values
        return cls(
            file, n_rows, stored, keys, frozenset(index), ranges, categories.intersection(stored)
        )

    @property
    def names(self) -> list[str]:
        return [*self.stored, *self.ranges, *self.keys]


@dataclass(frozen=True)
class ParquetTable:
    """The parts of a table, whose columns and types may differ.

    Attributes:
        types: For each column of any part, a type that holds its values in every part.
        index: The columns that are a pandas index: they label the rows.
        outer_keys: Partition keys in the path that was given, such as `year` in `data/year=2020`.
            They are the same in all rows, and pandas leaves them out.
        text_keys: Partition keys that are not numbers.
        categories: The columns that any part stores as categories.
    """

    parts: tuple[Part, ...]
    types: dict[str, pa.DataType]
    index: frozenset[str]
    outer_keys: frozenset[str]
    text_keys: frozenset[str]
    categories: frozenset[str]

    @classmethod
    def open(cls, path: PathLike) -> "ParquetTable":
        """Read the footers of a file, a folder or the matches of a pattern."""
        parts = tuple(map(Part.open, find_files(path)))
        key_names = {name for part in parts for name in part.keys}
        key_texts = {
            name: pa.array([part.keys.get(name) for part in parts], pa.string())
            for name in key_names
        }
        key_types = {name: _key_type(texts) for name, texts in key_texts.items()}

        kinds: dict[str, list[pa.DataType]] = {}
        # An empty part's types are often arbitrary.
        for part in [part for part in parts if part.n_rows] or parts:
            own = key_types | dict.fromkeys(part.ranges, pa.int64()) | part.stored
            for name in part.names:
                kinds.setdefault(name, []).append(own[name])

        base = fixed_part(path)
        folders = {part.file.parent for part in parts if part.file != base}
        inner_keys = {key for f in folders for key in _partition_keys(f.relative_to(base))}
        return cls(
            parts,
            types={name: _common_type(found) for name, found in kinds.items()},
            index=frozenset().union(*(part.index for part in parts)),
            outer_keys=frozenset(key_names - inner_keys),
            text_keys=frozenset(name for name in key_names if not _are_numbers(key_texts[name])),
            categories=frozenset().union(*(part.categories for part in parts)),
        )

    def batches(self, part: Part, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        """These columns of one part, in its own types. Those that it lacks are null."""
        stored = [name for name in names if name in part.stored]
        start = 0
        with _opened(part.file) as reader:
            for batch in reader.iter_batches(size, columns=stored, use_threads=False):
                rows = slice(start, start + len(batch))
                columns = [
                    batch[name] if name in part.stored else self._implied(part, name, rows)
                    for name in names
                ]
                yield pa.record_batch(columns, list(names))
                start = rows.stop

    def _implied(self, part: Part, name: str, rows: slice) -> pa.Array:
        """Some rows of a column that the part does not store."""
        n_rows = rows.stop - rows.start
        if name in part.ranges:
            values = part.ranges[name][rows]
            return pa.array(np.arange(values.start, values.stop, values.step))
        if part.keys.get(name) is None:
            return pa.nulls(n_rows, self.types[name])
        return pa.repeat(pa.scalar(part.keys[name]).cast(self.types[name]), n_rows)
