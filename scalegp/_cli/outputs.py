"""Checks, before any work, that an output harms no input and is what its name promises."""

import glob
import os
from fnmatch import fnmatch
from pathlib import Path

from pyarrow.fs import FileSelector, LocalFileSystem

from scalegp._cli import formats
from scalegp._data.parquet_files import PARQUET_ENDINGS, is_pattern, matches
from scalegp._runtime.files import check_writable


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


def check_table_name(output: Path | None) -> None:
    """Raise if the ending promises a format that is not written. An unknown one gives CSV."""
    if output is None:
        return
    ending = formats.ending_within(output)
    is_foreign = ending in formats.FOREIGN_ENDINGS or ending == formats.MODEL_ENDING
    is_binary = ending in (*PARQUET_ENDINGS, formats.EXCEL_ENDING)
    if is_foreign or (is_binary and formats.ending(output) != ending):
        raise ValueError(
            f"Cannot write {output} in the format that its name promises. End the name in .csv, "
            ".tsv, .csv.gz, .xlsx or .parquet."
        )


def check_model_name(output: Path) -> None:
    """Raise if the ending promises a table, a map or a picture. Any other suits a model."""
    if formats.ending(output) in formats.NO_MODEL_ENDINGS:
        raise ValueError(
            f"Cannot write {output}: a model is not a {output.suffix} file. End the name in "
            f"{formats.MODEL_ENDING}."
        )
