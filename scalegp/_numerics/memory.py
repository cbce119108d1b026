"""Chunk sizes, and refusing work that cannot fit before it allocates."""

from pathlib import Path

import psutil

# A chunk of this many numbers stays in cache, yet is large enough for fast matrix products.
_CHUNK_NUMBERS = 2**20
_ALWAYS_FITS = 2**26
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TooLargeError(MemoryError, ValueError):
    """The request needs more memory than the machine has free."""


def chunk_rows(width: int) -> int:
    """How many rows to work on at once when each needs `width` numbers."""
    return max(256, _CHUNK_NUMBERS // max(width, 1))


def available_bytes() -> int:
    """Free memory, within the container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit)) if limit.isdigit() else free


def format_bytes(size: float) -> str:
    """A size such as '8 TB'."""
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5 or unit == "PB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def require_matrix(rows: int, columns: int, *, copies: int, what: str, remedy: str) -> None:
    """Raise unless `copies` float64 matrices of this shape fit in memory."""
    size = 8 * rows * columns
    if size * copies > _ALWAYS_FITS and size * copies > (free := available_bytes()):
        raise TooLargeError(
            f"{what} needs a {rows:,} x {columns:,} matrix of {format_bytes(size)} "
            f"({format_bytes(size * copies)} with working space), but {format_bytes(free)} "
            f"is free. {remedy}"
        )
