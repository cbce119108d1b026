"""Rows in Parquet files, read a part at a time."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scalegp._data.rows import ArrayRows, Batch, Rows, pool_places
from scalegp._files import PathLike

_READ_NUMBERS, _POOL_NUMBERS = 2**20, 2**23


def find_files(path: PathLike) -> list[Path]:
    """The file itself, the data files in a folder and below it, or the matches of a pattern."""
    place = Path(path)
    if place.is_dir():
        # Writers leave markers and checksums under names that start with "_" or ".".
        files = [
            file
            for file in place.rglob("*")
            if file.suffix.lower() in (".parquet", ".pq", ".parq", "")
            and not any(part[0] in "._" for part in file.relative_to(place).parts)
        ]
    else:
        matches = [place] if place.is_file() else glob.glob(os.fspath(path), recursive=True)
        files = [Path(match) for match in matches]
    if not (files := sorted(file for file in files if file.is_file())):
        raise FileNotFoundError(f"There are no Parquet files at {path}.")
    return files


@contextmanager
def opened(file: Path) -> Iterator[pq.ParquetFile]:
    """The file, read without holding a whole row group. Damage is reported with its name."""
    try:
        with pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False) as table:
            yield table
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"{file} is cut short, damaged or not Parquet ({cause}). Replace it or leave it out."
        ) from error


def column_names(table: pq.ParquetFile) -> list[str]:
    """Without the unnamed index that pandas may have stored."""
    return [name for name in table.schema_arrow.names if not name.startswith("__index_level_")]


def _check_columns(file: Path, table: pq.ParquetFile, names: Sequence[str]) -> None:
    present, types = column_names(table), pa.types
    for name in names:
        if name not in present:
            raise ValueError(f"{file} has no column {name!r}. Its columns are {present}.")
        kind = table.schema_arrow.field(name).type
        tests = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal
        if table.metadata.num_rows and not any(test(kind) for test in tests):
            raise ValueError(
                f"{file}: the column {name!r} holds {kind}, not numbers. Convert it, or name the "
                "columns to use in inputs=."
            )


@dataclass(frozen=True)
class ParquetRows(Rows):
    """`columns` are the inputs, the target, and the known noise if `noisy`."""

    files: tuple[Path, ...]
    columns: tuple[str, ...]
    noisy: bool
    n_rows: int
    sampled: ArrayRows | None = None

    @classmethod
    def open(
        cls,
        path: PathLike,
        inputs: Sequence[str] | None,
        outputs: Sequence[str],
        seed: int,
    ) -> "ParquetRows":
        """Check every file and row, and draw the pool. `outputs` are the target and any noise."""
        files, count, everything = find_files(path), 0, inputs is None
        for file in files:
            with opened(file) as table:
                others = [name for name in column_names(table) if name not in outputs]
                inputs = others if inputs is None else inputs
                _check_columns(file, table, [*inputs, *outputs])
                if everything and set(others) != set(inputs):
                    raise ValueError(
                        f"{file} has the inputs {others}, but {files[0]} has {inputs}. Name the "
                        "columns to use in inputs=."
                    )
                count += table.metadata.num_rows
        if not count or not inputs:
            raise ValueError(f"{path} has no {'input columns' if count else 'rows'}.")
        rows = cls(tuple(files), (*inputs, *outputs), len(outputs) > 1, count)
        places, start = pool_places(count, len(inputs), _POOL_NUMBERS, seed), 0
        pool = np.empty((len(places), len(rows.columns)))
        for block in rows._blocks():
            first, last = np.searchsorted(places, [start, start + len(block)])
            pool[first:last] = block[places[first:last] - start]
            start += len(block)
        return replace(rows, sampled=rows._split(pool))

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns[: -1 - self.noisy]

    @property
    def count(self) -> int:
        return self.n_rows

    @property
    def pool(self) -> ArrayRows:
        assert self.sampled is not None
        return self.sampled

    def _split(self, block: np.ndarray) -> ArrayRows:
        width, known = len(self.names), block[:, -1] if self.noisy else None
        return ArrayRows(block[:, :width], block[:, width], known, transforms=self.transforms)

    def _blocks(self) -> Iterator[np.ndarray]:
        size, names = max(_READ_NUMBERS // len(self.columns), 1024), list(self.columns)
        for file in self.files:
            start = 0
            with opened(file) as table:
                for part in table.iter_batches(size, columns=names, use_threads=False):
                    numbers = (part[name].cast(pa.float64(), safe=False) for name in names)
                    block = np.array([n.to_numpy(zero_copy_only=False) for n in numbers]).T
                    self._check(block, file, start)
                    start += len(block)
                    yield block

    def _check(self, block: np.ndarray, file: Path, start: int) -> None:
        bad = ~np.isfinite(block)
        if self.noisy:
            bad[:, -1] |= block[:, -1] < 0
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise ValueError(
                f"{file}: the column {self.columns[column]!r} has {block[row, column]} in row "
                f"{start + row} (from 0). Drop or fill the rows with missing or invalid values."
            )

    def batches(self, size: int) -> Iterator[Batch]:
        if self.pool.count == self.count:
            yield from replace(self.pool, transforms=self.transforms).batches(size)
            return
        for block in self._blocks():
            yield from self._split(block).batches(size)
