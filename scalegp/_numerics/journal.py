"""A record of a fit's costly steps, from which a killed fit is replayed.

A fit is deterministic, so it opens the same slots in the same order every time. Steps that are
skipped on a replay must not open slots of their own.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")

_SHORTEST_PAUSE = 2.0  # seconds
# Writing takes at most about this share of the time.
_WRITING_SHARE = 0.03


@dataclass(frozen=True)
class Slot:
    """`saved` is what an earlier run kept here, if anything. Kept values must not be changed."""

    saved: Any = None
    keep: Callable[[Any], None] = lambda value: None


UNRECORDED = Slot()


class Journal:
    """Passes its entries to `write` at intervals. Without `write` it records nothing."""

    def __init__(
        self,
        entries: dict[str, Any] | None = None,
        write: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self._entries, self._write = entries or {}, write
        self._opened, self._due = 0, 0.0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy on another machine records nothing."""
        return Journal, ()

    def slot(self) -> Slot:
        if self._write is None:
            return UNRECORDED
        self._opened += 1
        key = str(self._opened)

        def keep(value: Any) -> None:
            self._entries[key] = value
            if time.monotonic() >= self._due:
                self.flush()

        return Slot(self._entries.get(key), keep)

    def remembering(self, step: Callable[[], Result]) -> Callable[[], Result]:
        """`step`, with the result of each call recorded or replayed."""

        def recorded() -> Result:
            slot = self.slot()
            if slot.saved is not None:
                return slot.saved
            slot.keep(result := step())
            return result

        return recorded

    def flush(self) -> None:
        if self._write is not None:
            start = time.monotonic()
            self._write(self._entries)
            now = time.monotonic()
            self._due = now + max(_SHORTEST_PAUSE, (now - start) / _WRITING_SHARE)
