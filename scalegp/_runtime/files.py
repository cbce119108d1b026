"""Writing a file so that a failure leaves no partial output and harms no earlier version."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

PathLike = str | os.PathLike[str]


def _descriptor(path: Path) -> int | None:
    """The open file descriptor that a name such as /dev/stdout or /dev/fd/3 stands for."""
    if not path.exists():
        return None
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    if path.is_symlink():
        return _descriptor(path.parent / path.readlink())
    return None


def is_stream(path: PathLike) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which must not be replaced."""
    path = Path(path)
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or _descriptor(path) is not None


def check_writable(path: PathLike) -> None:
    """Raise now, not after long work, if there is nowhere to put `path`."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give a file name.")
    if is_stream(path):
        return
    folder = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {folder} first.")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {folder} is read-only. Use another folder.")


def replacing(path: PathLike) -> AbstractContextManager[Path]:
    """Yields a temporary path with the same ending, whose contents go to `path` on success.

    A file is replaced in one step and keeps its permissions. A pipe or device is written through.
    """
    check_writable(path)
    path = Path(path)
    return _copied_into(path) if is_stream(path) else _renamed_to(path)


@contextmanager
def _copied_into(stream: Path) -> Iterator[Path]:
    # Writers may need to seek, and the reader should get nothing if they fail.
    with TemporaryDirectory() as folder:
        temporary = Path(folder, stream.name)
        yield temporary
        # Opening /dev/stdout by name would empty a file that the shell is appending to.
        descriptor = _descriptor(stream)
        destination = stream if descriptor is None else os.dup(descriptor)
        with temporary.open("rb") as written, open(destination, "wb") as sink:
            shutil.copyfileobj(written, sink)


def _try_lock(file: IO[bytes]) -> bool:
    """Take a lock that ends when the file is closed or its process dies. Some systems have none."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`. Those that killed writers left there are removed first.

    A writer locks a file in its folder, and only then writes to it. So a lock file that is free
    and not empty belongs to a writer that has died.
    """
    prefix = f".{target.name[:50]}."
    for old in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), (old / "lock").open("rb+") as lock:
            if lock.read(1) and _try_lock(lock):
                shutil.rmtree(old)
    folder = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    folder.mkdir()
    try:
        with (folder / "lock").open("wb", buffering=0) as lock:
            if _try_lock(lock):
                lock.write(b"held")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _renamed_to(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    with _draft_folder(target) as folder:
        temporary = folder / f"new.{path.name}"
        if target.exists():
            # The new version of a private file is private while it is written, too.
            temporary.touch(mode=0o600)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            _copy_permissions(target, temporary)
        temporary.replace(target)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    if hasattr(os, "chown"):
        # Any member may set the group, but only root may set the owner.
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    # Some file systems, such as FAT, have no modes to set.
    with suppress(PermissionError):
        shutil.copymode(old, new)
