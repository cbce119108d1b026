"""The one interface through which scaling and the weight-space backends read training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import spans
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.progress import Tick, no_tick

Sums = tuple[Tensor, ...]
Add = Callable[[Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    """Float64 rows: inputs (n, d), targets (n,) and known noise variances (n,), zero if none."""

    X: Tensor
    y: Tensor
    noise_var: Tensor

    def take(self, index: slice | np.ndarray | Tensor) -> "Batch":
        return Batch(self.X[index], self.y[index], self.noise_var[index])

    def join(self, other: "Batch") -> "Batch":
        return Batch(*(torch.cat(pair) for pair in zip(self, other, strict=True)))


class Rows(ABC):
    """A table that may be too large to copy. Nothing is assumed about the order of its rows."""

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def sample(self, size: int, seed: int) -> Batch:
        """At most `size` distinct rows, in random order."""

    @abstractmethod
    def minibatches(self, size: int, seed: int) -> Iterator[Batch]:
        """Random batches without end."""

    @abstractmethod
    def map_add(self, function: Callable[[Batch], Sums], chunk: int, tick: Tick = no_tick, add: Add = Tensor.add_) -> Sums:
        """The sum over chunks of a picklable function's results. `add` may overwrite its left."""

    @abstractmethod
    def load(self) -> Batch:
        """Every row, in order, for the backends that keep them."""

    @abstractmethod
    def mapped(self, transform: Callable[[Batch], Batch]) -> "Rows":
        """The same rows, passed through `transform` as they are read."""


@dataclass(frozen=True)
class ArrayRows(Rows):
    """Rows in the caller's arrays, which are read a chunk at a time and never written."""

    X: np.ndarray
    y: np.ndarray
    noise_var: np.ndarray | None = None
    transforms: tuple[Callable[[Batch], Batch], ...] = ()

    @classmethod
    def of(cls, batch: Batch) -> "ArrayRows":
        return cls(batch.X.numpy(), batch.y.numpy(), batch.noise_var.numpy())

    @property
    def count(self) -> int:
        return len(self.y)

    def sample(self, size: int, seed: int) -> Batch:
        return next(self.minibatches(size, seed))

    def minibatches(self, size: int, seed: int) -> Iterator[Batch]:
        rng = np.random.default_rng(seed)
        while True:
            yield self._read(rng.choice(self.count, min(size, self.count), replace=False))

    def map_add(self, function: Callable[[Batch], Sums], chunk: int, tick: Tick = no_tick, add: Add = Tensor.add_) -> Sums:
        total: Sums = ()
        for part in spans(self.count, chunk):
            sums = function(self._read(part))
            if total:
                total = tuple(add(old, new) for old, new in zip(total, sums, strict=True))
            else:
                total = tuple(new.to(torch.float64, copy=True) for new in sums)
            tick(part.stop - part.start)
        return total

    def load(self) -> Batch:
        return self._read(slice(None))

    def mapped(self, transform: Callable[[Batch], Batch]) -> "ArrayRows":
        return replace(self, transforms=(*self.transforms, transform))

    def _read(self, index: slice | np.ndarray) -> Batch:
        y = as_tensor(self.y[index])
        known = torch.zeros_like(y) if self.noise_var is None else as_tensor(self.noise_var[index])
        batch = Batch(as_tensor(self.X[index]), y, known)
        for transform in self.transforms:
            batch = transform(batch)
        return batch
