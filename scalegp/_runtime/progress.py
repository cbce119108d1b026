"""A progress bar on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

Tick = Callable[[int], object]
_QUIET_SECONDS = 1.0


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
        if not (watched if automatic else self.verbose):
            yield no_tick
            return
        from tqdm import tqdm

        with tqdm(
            desc=name,
            total=total,
            unit=f" {unit}s",
            unit_scale=unit == "row",
            delay=_QUIET_SECONDS if automatic else 0,
            leave=not automatic,
            file=sys.stderr,
        ) as bar:
            yield bar.update
