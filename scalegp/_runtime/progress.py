"""The steps of a long fit: a bar that shows them, and a record from which to resume.

Each step has a name, which says which part of the fit it belongs to and which of its kind it is. A
fit is deterministic, so the same names come up every time; and if it takes another way, as when
less memory is free, the steps of that way have other names.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

# Called with each amount of work done.
Tick = Callable[[int], object]
# With "auto", a stage that ends sooner than this shows no bar.
_QUIET_SECONDS = 1.0
Result = TypeVar("Result")

_SHORTEST_PAUSE = 2.0  # seconds
# Writing takes at most about this share of the time.
_WRITING_SHARE = 0.03


def no_tick(count: int) -> None:
    """The tick of work that nobody watches."""


@dataclass(frozen=True)
class Progress:
    """Opens one bar per stage. `verbose` is True, False or "auto"."""

    verbose: bool | str = False

    @contextmanager
    def stage(self, name: str, total: int | None = None, unit: str = "step") -> Iterator[Tick]:
        """Yields a function to call with each amount of work done."""
        automatic = self.verbose == "auto"
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        is_shown = watched if automatic else self.verbose
        if not is_shown:
            yield no_tick
            return
        from tqdm import tqdm

        with tqdm(
            desc=name,
            total=total,
            unit=f" {unit}s",
            unit_scale=unit in ("row", "cell"),
            delay=_QUIET_SECONDS if automatic else 0,
            leave=not automatic,
            file=sys.stderr,
        ) as bar:
            yield bar.update


@dataclass(frozen=True)
class Entry:
    """`saved` is what an earlier run kept here, if anything. Kept values must not be changed."""

    saved: Any = None
    keep: Callable[[Any], None] = lambda value: None


UNRECORDED = Entry()


@dataclass
class _Timer:
    """When the next write is due, in monotonic seconds. All views of a checkpoint share one."""

    next_write: float = 0.0


class Checkpoint:
    """Passes its entries to `write` at intervals. Without `write` it records nothing."""

    def __init__(
        self,
        entries: dict[str, Any] | None = None,
        write: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self._entries = entries or {}
        self._write = write
        self._prefix = ""
        self._opened: Counter[str] = Counter()
        self._timer = _Timer()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy on another machine records nothing."""
        return Checkpoint, ()

    def within(self, part: str) -> "Checkpoint":
        """A view whose names start with that of a part of the fit."""
        view = object.__new__(Checkpoint)
        vars(view).update(vars(self), _prefix=f"{self._prefix}{part}/")
        return view

    def entry(self, kind: str) -> Entry:
        """The place for the next step of this kind."""
        if self._write is None:
            return UNRECORDED
        kind = self._prefix + kind
        self._opened[kind] += 1
        name = f"{kind} {self._opened[kind]}"

        def keep(value: Any) -> None:
            self._entries[name] = value
            if time.monotonic() >= self._timer.next_write:
                self.flush()

        return Entry(self._entries.get(name), keep)

    def remembering(self, kind: str, step: Callable[[], Result]) -> Callable[[], Result]:
        """`step`, with the result of each call recorded or replayed."""

        def recorded() -> Result:
            entry = self.entry(kind)
            if entry.saved is not None:
                return entry.saved
            result = step()
            entry.keep(result)
            return result

        return recorded

    def flush(self) -> None:
        """Write the entries at once. The longer that takes, the later the next write is due."""
        if self._write is None:
            return
        start = time.monotonic()
        self._write(self._entries)
        end = time.monotonic()
        pause = max(_SHORTEST_PAUSE, (end - start) / _WRITING_SHARE)
        self._timer.next_write = end + pause
