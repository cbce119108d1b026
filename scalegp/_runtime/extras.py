"""Importing an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import in the block into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. Install it with: pip install "scalegp[{extra}]"',
            name=error.name,
        ) from error
