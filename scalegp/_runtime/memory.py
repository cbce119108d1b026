"""How much memory is free, the size of chunks, and refusing work before it allocates too much."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_HOST = torch.device("cpu")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# A chunk of this many numbers stays in cache, yet is large enough for fast matrix products.
_CHUNK_NUMBERS = 2**20
_GPU_CHUNK_NUMBERS = 2**26
_FEWEST_ROWS = 256
# Requests up to this many bytes are not worth asking the system about.
_ALWAYS_FITS = 2**26


class _Accounts(NamedTuple):
    """Where a version of Linux's control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    # The entries of memory.stat for cached files, which count as used but give way.
    cached: tuple[str, str]


_VERSION_1 = _Accounts(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_VERSION_2 = _Accounts("", "memory.max", "memory.current", ("inactive_file", "active_file"))


def _room_in_group(folder: Path, accounts: _Accounts) -> float:
    try:
        limit = int((folder / accounts.limit).read_text())
        usage = int((folder / accounts.usage).read_text())
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return math.inf
    statistics = folder / "memory.stat"
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    cached = sum(int(size) for name, size in map(str.split, lines) if name in accounts.cached)
    return limit - usage + cached


def _room_in_groups() -> Iterator[float]:
    """In the process's control group, and in each one above it."""
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        accounts = _VERSION_1 if controllers else _VERSION_2
        group = Path(path.lstrip("/"))
        # A container sees its own group at the root, whatever the path says.
        for level in (group, *group.parents):
            yield _room_in_group(_GROUPS / accounts.folder / level, accounts)


def _room_under_ulimits() -> Iterator[float]:
    process = psutil.Process()
    used = process.memory_info()
    for resource, usage in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - usage


def free_bytes() -> int:
    """The least room under the machine's memory, any container's limit and any `ulimit`."""
    rooms: list[float] = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        rooms += [*_room_in_groups(), *_room_under_ulimits()]
    return max(int(min(rooms)), 0)


class TooLargeError(MemoryError, ValueError):
    """The request needs more memory than the machine has free."""


def spans(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `range(count)`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def chunk_rows(width: int, device: torch.device = _HOST, fewest: int = _FEWEST_ROWS) -> int:
    """How many rows to work on at once when each needs `width` numbers."""
    numbers = _CHUNK_NUMBERS
    if device.type == "cuda":
        # A 32nd of the free memory, in numbers of 8 bytes.
        affordable = available_bytes(device) // (32 * 8)
        # A power of two, so that small changes in free memory leave the rounding as it was.
        numbers = min(2 ** affordable.bit_length(), _GPU_CHUNK_NUMBERS)
    return max(fewest, numbers // max(width, 1))


def available_bytes(device: torch.device = _HOST) -> int:
    """Free memory, within the container's limit if there is one."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_bytes()


def format_bytes(size: float) -> str:
    """A size such as '8 TB'."""
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5 or unit == "PB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def require_matrix(
    rows: int, columns: int, *, copies: int, what: str, remedy: str, device: torch.device = _HOST
) -> None:
    """Raise unless `copies` float64 matrices of this shape fit in memory."""
    size = 8 * rows * columns
    needed = size * copies
    if needed <= _ALWAYS_FITS:
        return
    free = available_bytes(device)
    if needed > free:
        raise TooLargeError(
            f"{what} needs a {rows:,} x {columns:,} matrix of {format_bytes(size)} "
            f"({format_bytes(needed)} with working space), but {format_bytes(free)} "
            f"is free. {remedy}"
        )
