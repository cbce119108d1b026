"""A progress bar on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Called with each amount of work done.
Tick = Callable[[int], object]
# With "auto", a stage that ends sooner than this shows no bar.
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
