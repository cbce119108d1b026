"""Writing a file so that a failure leaves no partial output and harms no earlier version."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Raise now, not after long work, if there is nowhere to put `path`."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {path.parent} first.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block succeeds."""
    check_writable(path)
    path = Path(path).resolve()
    temporary = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
