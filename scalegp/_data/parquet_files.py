"""Which Parquet files a path stands for."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds

from scalegp._runtime.files import PathLike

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


def _has_wildcard(name: str) -> bool:
    return glob.escape(name) != name


def is_pattern(path: PathLike) -> bool:
    return not os.path.exists(path) and _has_wildcard(os.fspath(path))


def fixed_part(path: PathLike) -> Path:
    """The folder in front of a pattern's first wildcard. Any other path is returned whole."""
    if not is_pattern(path):
        return Path(path)
    return Path(*takewhile(lambda name: not _has_wildcard(name), Path(path).parts))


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
    pattern = Path(path)
    n_fixed = len(fixed_part(path).parts)
    asks_for_markers = any(name.startswith("_") for name in pattern.parts[n_fixed:])

    def is_marker(match: Path) -> bool:
        """As `_SUCCESS` and `_temporary`, which writers leave beside the data."""
        return any(name.startswith("_") for name in match.parts[n_fixed:])

    found = map(Path, glob.glob(os.fspath(path), recursive=True))
    return [match for match in found if asks_for_markers or not is_marker(match)]


def _files_under(folder: Path) -> list[Path]:
    root = folder.absolute()
    # With a schema given, pyarrow lists the files without opening any.
    listed = ds.dataset(root, schema=pa.schema([]), format="parquet").files
    return [folder / os.path.relpath(file, root) for file in listed]


def _once_each(files: list[Path]) -> Iterable[Path]:
    """A link such as `latest`, to a folder that is read anyway, must not repeat its rows."""
    plainest_first = sorted(files, key=lambda f: (f.parent.is_symlink(), len(f.parts), f))
    by_place: dict[Path, Path] = {}
    for file in plainest_first:
        by_place.setdefault(file.parent.resolve() / file.name, file)
    return by_place.values()


def _refuse_logged_tables(files: Iterable[Path]) -> None:
    """Their folders also hold deleted and outdated rows, which only the log tells apart."""
    folders = {folder for file in files for folder in file.resolve().parents}
    for folder in sorted(folders):
        for marker, (kind, package) in _LOGGED_TABLES.items():
            if glob.glob(marker, root_dir=folder):
                raise ValueError(
                    f"{folder} is {kind} table, whose files may hold deleted rows. Read it with "
                    f"the {package} package, and save its rows as Parquet outside that folder."
                )


def find_files(path: PathLike) -> list[Path]:
    """The data files of a file, a folder or a pattern, in the order in which pandas reads them."""
    if Path(path).is_file():
        files = [Path(path)]
    else:
        candidates: set[Path] = set()
        for match in matches(path):
            candidates.update(_files_under(match) if match.is_dir() else [match])
        # Notes and pictures may lie beside the data. Hive gives its parts no ending.
        parts = [file for file in candidates if not file.suffix or is_parquet(file)]
        files = sorted(_once_each(parts), key=Path.as_posix)
    if not files:
        raise FileNotFoundError(f"There are no Parquet files at {path}.")
    _refuse_logged_tables(files)
    return files
