"""The one interface through which scaling and the weight-space backends read training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.checkpoint import UNRECORDED, Entry
from scalegp._runtime.devices import one_ahead
from scalegp._runtime.memory import spans
from scalegp._runtime.progress import Tick, no_tick

Sums = tuple[Tensor, ...]
Add = Callable[[Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    """Float64 rows: inputs (n, d), targets (n,) and known noise variances (n,), zero if none."""

    X: Tensor
    y: Tensor
    noise_var: Tensor

    def take(self, index: slice | np.ndarray | Tensor) -> "Batch":
        return Batch(self.X[index], self.y[index], self.noise_var[index])

    def join(self, *others: "Batch") -> "Batch":
        return Batch(*(torch.cat(parts) for parts in zip(self, *others, strict=True)))

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(*(part.to(device) for part in self))


def add_sums(parts: Iterable[Sums], add: Add = torch.add) -> Sums:
    """The total in float64. An empty tuple stands for no rows."""
    sums = [part for part in parts if part]
    total = tuple(first.double() for first in sums[0]) if sums else ()
    for part in sums[1:]:
        total = tuple(add(old.to(new.device), new) for old, new in zip(total, part, strict=True))
    return total


@dataclass(frozen=True)
class Rows(ABC):
    """A table that may be too large to copy. Nothing is assumed about the order of its rows."""

    # Whether the rows lie on other machines, and should stay there.
    remote: ClassVar[bool] = False
    transforms: tuple[Callable[[Batch], Batch], ...] = field(default=(), kw_only=True)
    # Whether every reading gives the rows in the same order.
    ordered: bool = field(default=True, kw_only=True)

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def pool(self) -> "ArrayRows":
        """All the rows, or a bounded random part of them, for random access."""

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]:
        """Every row, in order, at most `size` at a time."""

    def sample(self, size: int, seed: int) -> Batch:
        """At most `size` distinct rows, in random order."""
        return next(self.minibatches(size, seed))

    def minibatches(self, size: int, seed: int) -> Iterator[Batch]:
        """Random batches without end."""
        rng, pool = np.random.default_rng(seed), self.pool
        while True:
            yield self.transformed(
                pool.raw(rng.choice(pool.count, min(size, pool.count), replace=False))
            )

    def map_add(
        self,
        function: Callable[[Batch], Sums],
        chunk: int,
        tick: Tick = no_tick,
        *,
        add: Add = torch.add,
        entry: Entry = UNRECORDED,
    ) -> Sums:
        """The sum over chunks of a picklable function's results. `entry` lets the pass resume."""
        chunk, done, total = entry.saved or (chunk, 0, ())
        if done == self.count:
            return total
        batches, seen = self.batches(chunk), 0
        if self.count > chunk and not self.sample(1, seed=0).X.is_cpu:
            batches = one_ahead(batches)
        for batch in batches:
            seen += len(batch.y)
            if seen > done:
                total = add_sums([total, function(batch)], add)
                entry.keep((chunk, seen, total))
            tick(len(batch.y))
        return total

    def load(self) -> Batch:
        """Every row, in order, for the backends that keep them."""
        first, *others = self.batches(self.count)
        return first.join(*others) if others else first

    def mapped(self, transform: Callable[[Batch], Batch]) -> Self:
        """The same rows, passed through `transform` as they are read."""
        return replace(self, transforms=(*self.transforms, transform))

    def transformed(self, batch: Batch) -> Batch:
        for transform in self.transforms:
            batch = transform(batch)
        return batch


@dataclass(frozen=True)
class ArrayRows(Rows):
    """Rows in the caller's arrays, which are read a chunk at a time and never written."""

    X: np.ndarray
    y: np.ndarray
    noise_var: np.ndarray | None = None

    @classmethod
    def of(cls, batch: Batch) -> "ArrayRows":
        """The rows of `batch`, which are read back onto its device."""
        rows, device = cls(*(part.numpy() for part in batch.to("cpu"))), batch.X.device
        return rows if batch.X.is_cpu else rows.mapped(lambda part: part.to(device))

    @property
    def count(self) -> int:
        return len(self.y)

    @property
    def pool(self) -> "ArrayRows":
        return self

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.transformed(self.raw(part)) for part in spans(self.count, size))

    def raw(self, index: slice | np.ndarray) -> Batch:
        """Copies of some rows, before any transform."""
        y = as_tensor(self.y[index])
        known = torch.zeros_like(y) if self.noise_var is None else as_tensor(self.noise_var[index])
        return Batch(as_tensor(self.X[index]), y, known)


def _total_noise_var(batch: Batch) -> Sums:
    return (batch.noise_var.sum(),)


def mean_noise_var(rows: Rows) -> float:
    if rows.pool.noise_var is None:
        return 0.0
    return float(rows.map_add(_total_noise_var, 2**15)[0]) / rows.count
