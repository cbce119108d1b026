"""How much more memory this process may take, on a shared machine or in a container."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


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
