"""Chunk sizes, and refusing work that cannot fit before it allocates."""

import torch

from scalegp._runtime.devices import CPU
from scalegp._runtime.free_memory import free_bytes

# A chunk of this many numbers stays in cache, yet is large enough for fast matrix products.
_CHUNK_NUMBERS = 2**20
_GPU_CHUNK_NUMBERS = 2**26
_FEWEST_ROWS = 256
# Requests up to this many bytes are not worth asking the system about.
_ALWAYS_FITS = 2**26


class TooLargeError(MemoryError, ValueError):
    """The request needs more memory than the machine has free."""


def spans(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `range(count)`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def chunk_rows(width: int, device: torch.device = CPU, fewest: int = _FEWEST_ROWS) -> int:
    """How many rows to work on at once when each needs `width` numbers."""
    numbers = _CHUNK_NUMBERS
    if device.type == "cuda":
        # A 32nd of the free memory, in numbers of 8 bytes.
        affordable = available_bytes(device) // (32 * 8)
        # A power of two, so that small changes in free memory leave the rounding as it was.
        numbers = min(2 ** affordable.bit_length(), _GPU_CHUNK_NUMBERS)
    return max(fewest, numbers // max(width, 1))


def available_bytes(device: torch.device = CPU) -> int:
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
    rows: int, columns: int, *, copies: int, what: str, remedy: str, device: torch.device = CPU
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
