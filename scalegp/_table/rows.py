"""The one interface through which training rows are read, and samples of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import one_ahead
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._runtime.progress import UNRECORDED, Entry, Tick, no_tick

# What a pass adds up over chunks of rows, and the operation that joins two of them.
Sums = tuple[Tensor, ...]
Add = Callable[[Sums, Sums], Sums]
# The optional fields of a batch, and the value of each in a row that lacks it.
_IF_ABSENT = {"noise_share": 1.0, "censored": 0.0, "exposure": 1.0}
# The arrays of some consecutive rows: X, y and any extras, by name.
Part = dict[str, Any]
# The user's `noise_var`, `exposure` and `censored`, by name. Those that were not given are absent.
Extras = Mapping[str, Any]
_SMALLEST_RESERVOIR = 10_000  # rows
# Narrow tables count as this wide, as each row also costs memory where it is used.
_LEAST_NUMBERS_PER_ROW = 8
_SPOT_CHECKS = 30
# Each purpose has a random stream of its own, so that one seed can serve them all.
_RESERVOIR_STREAM = 2
_MERGING_STREAM = 5


class Batch(NamedTuple):
    """Float64 rows: inputs (n, d), targets (n,) and known noise variances (n,), zero if none.

    A mean of several rows, or a weighted row, has a `noise_share` (n,) of the model's noise.
    `censored` (n,) is -1 where the true value is at most y, 1 where it is at least y, and else 0.
    `exposure` (n,) multiplies a rate. Behind a link, `noise_var` is on the latent scale.
    """

    X: Tensor
    y: Tensor
    noise_var: Tensor
    noise_share: Tensor | None = None
    censored: Tensor | None = None
    exposure: Tensor | None = None

    @property
    def has_own_noise(self) -> bool:
        """Whether any row's noise may differ from the model's."""
        return self.noise_share is not None or bool(self.noise_var.any())

    def tensors(self) -> dict[str, Tensor]:
        """The fields that it has, by name."""
        return {name: part for name, part in self._asdict().items() if part is not None}

    def filled(self, name: str) -> Tensor:
        """An optional field (n,), with its usual value if the rows lack it."""
        part = getattr(self, name)
        return torch.full_like(self.y, _IF_ABSENT[name]) if part is None else part

    def take(self, index: slice | np.ndarray | Tensor) -> "Batch":
        return Batch(**{name: part[index] for name, part in self.tensors().items()})

    def spread(self, count: int) -> "Batch":
        """From `count` to twice as many rows, from all over; or all if they are fewer."""
        return self.take(slice(None, None, max(len(self.y) // count, 1)))

    def join(self, *others: "Batch") -> "Batch":
        """The result has every field that any of them has."""
        batches = self, *others
        names = {name for batch in batches for name in batch.tensors()}
        return Batch(**{name: torch.cat([one.filled(name) for one in batches]) for name in names})

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(**{name: part.to(device) for name, part in self.tensors().items()})


class PassSoFar(NamedTuple):
    """What a checkpoint keeps of a pass: its chunk size, the rows that are done, and their sums."""

    chunk: int
    n_done: int
    total: Sums


def added(first: Sums, second: Sums) -> Sums:
    return tuple(map(torch.add, first, second))


def greater(first: Sums, second: Sums) -> Sums:
    return tuple(map(torch.maximum, first, second))


def add_sums(parts: Iterable[Sums], add: Add = added) -> Sums:
    """The total in float64. An empty tuple stands for no rows."""
    sums = [part for part in parts if part]
    if not sums:
        return ()
    total = tuple(first.double() for first in sums[0])
    for part in sums[1:]:
        beside_it = tuple(old.to(new.device) for old, new in zip(total, part, strict=True))
        total = tuple(add(beside_it, part))
    return total


@dataclass(frozen=True)
class Rows(ABC):
    """A table that may be too large to copy. Nothing is assumed about the order of its rows."""

    # Whether the rows lie on other machines, and should stay there.
    remote: ClassVar[bool] = False
    transforms: tuple[Callable[[Batch], Batch], ...] = field(default=(), kw_only=True)
    # Whether every reading gives the rows in the same order.
    ordered: bool = field(default=True, kw_only=True)
    # Whether any input was NaN as it was read.
    has_gaps: bool = field(default=False, kw_only=True)
    # What passes over the rows have found, by their purpose. A changed copy starts without.
    summaries: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def is_streamed(self) -> bool:
        """Whether its rows are not all at hand."""
        return self.reservoir.count < self.count

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of rows."""

    @property
    @abstractmethod
    def reservoir(self) -> "ArrayRows":
        """All the rows, or a bounded random part of them, for random access."""

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]:
        """Every row, in order, at most `size` at a time."""

    @abstractmethod
    def numbered(self) -> "Rows":
        """The same rows, with each one's place among them as a last input."""

    def sample(self, size: int, seed: int) -> Batch:
        """At most `size` distinct rows, in random order."""
        return next(self.minibatches(size, seed))

    def minibatches(self, size: int, seed: int) -> Iterator[Batch]:
        """Random batches without end."""
        rng = np.random.default_rng(seed)
        reservoir = self.reservoir
        while True:
            places = rng.choice(reservoir.count, min(size, reservoir.count), replace=False)
            yield self.transformed(reservoir.raw(places))

    def map_add(
        self,
        function: Callable[[Batch], Sums],
        chunk: int,
        tick: Tick = no_tick,
        *,
        add: Add = added,
        entry: Entry = UNRECORDED,
    ) -> Sums:
        """The sum over chunks of a picklable function's results. `entry` lets the pass resume."""
        # A resumed pass keeps its chunk size, so that the rounding is the same.
        earlier = PassSoFar(*entry.saved) if entry.saved else PassSoFar(chunk, 0, ())
        if earlier.n_done == self.count:
            return earlier.total
        batches = self.batches(earlier.chunk)
        has_several_chunks = self.count > earlier.chunk
        if has_several_chunks and not self.sample(1, seed=0).X.is_cpu:
            # Read and upload the next chunk while the device works on this one.
            batches = one_ahead(batches)

        total = earlier.total
        n_seen = 0
        for batch in batches:
            n_seen += len(batch.y)
            if n_seen > earlier.n_done:
                total = add_sums([total, function(batch)], add)
                entry.keep(PassSoFar(earlier.chunk, n_seen, total))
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
    noise_share: np.ndarray | None = None
    censored: np.ndarray | None = None
    exposure: np.ndarray | None = None

    @classmethod
    def of(cls, batch: Batch) -> "ArrayRows":
        """The rows of `batch`, which are read back onto its device."""
        arrays: dict[str, Any] = {k: v.numpy() for k, v in batch.to("cpu").tensors().items()}
        rows = cls(**arrays)
        if batch.X.is_cpu:
            return rows
        device = batch.X.device
        return rows.mapped(lambda part: part.to(device))

    @classmethod
    def joined(cls, parts: Sequence[Part]) -> "ArrayRows":
        arrays: Part = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return cls(**arrays)

    @classmethod
    def like(cls, rows: Rows) -> "ArrayRows":
        """Rows in memory with their inputs as transformed, and their other numbers as read."""
        width = rows.sample(1, seed=0).X.shape[1]
        remedy = "Pass the table as a sources.Parquet, which is encoded as it is read."
        require_matrix(rows.count, width, copies=2, what="The encoded table", remedy=remedy)
        X = np.concatenate([batch.X.numpy() for batch in rows.batches(chunk_rows(width))])
        return replace(rows.reservoir, X=X, transforms=())

    @property
    def count(self) -> int:
        return len(self.y)

    @property
    def reservoir(self) -> "ArrayRows":
        return self

    @property
    def extras(self) -> Extras:
        given = {"noise_var": self.noise_var, "exposure": self.exposure, "censored": self.censored}
        return {name: values for name, values in given.items() if values is not None}

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.transformed(self.raw(part)) for part in spans(self.count, size))

    def numbered(self) -> "ArrayRows":
        return self.numbered_as(np.arange(self.count))

    def numbered_as(self, places: np.ndarray) -> "ArrayRows":
        """For rows that stand at these places (n,) of a longer table."""
        return replace(self, X=np.column_stack([self.X, places]))

    def raw(self, index: slice | np.ndarray) -> Batch:
        """Copies of some rows, before any transform."""
        arrays = {name: getattr(self, name) for name in Batch._fields}
        parts = {name: as_tensor(part[index]) for name, part in arrays.items() if part is not None}
        if self.noise_var is None:
            parts["noise_var"] = torch.zeros_like(parts["y"])
        return Batch(**parts)


@dataclass(frozen=True)
class StreamedRows(Rows):
    """`n_rows` that are not in memory.

    Attributes:
        sampled, places: The reservoir, and where its rows stand among them.
        read: Starts a pass over their parts.
    """

    n_rows: int
    sampled: ArrayRows
    places: np.ndarray
    read: Callable[[], Iterator[Part]]
    is_numbered: bool = field(default=False, kw_only=True)

    @property
    def count(self) -> int:
        return self.n_rows

    @property
    def reservoir(self) -> ArrayRows:
        return self.sampled

    def batches(self, size: int) -> Iterator[Batch]:
        if self.sampled.count == self.count:
            yield from map(self.transformed, self.sampled.batches(size))
            return
        start = 0
        for part in self.read():
            rows = rows_of_part(part, start if self.is_numbered else None)
            yield from map(self.transformed, rows.batches(size))
            start += rows.count

    def numbered(self) -> Self:
        return replace(self, sampled=self.sampled.numbered_as(self.places), is_numbered=True)


def rows_of_part(part: Part, first_number: int | None) -> ArrayRows:
    """They are numbered from `first_number`, if there is one."""
    rows = ArrayRows(**part)
    return rows if first_number is None else rows.numbered_as(first_number + np.arange(rows.count))


def sample_of_part(part: Part, start: int, places: np.ndarray) -> Part:
    """Its rows among the sorted `places` of the whole, in which it begins at row `start`."""
    first, last = np.searchsorted(places, [start, start + len(part["y"])])
    return {name: values[places[first:last] - start] for name, values in part.items()}


def reservoir_places(count: int, width: int, most_numbers: int, seed: int) -> np.ndarray:
    """The sorted positions of the rows that stand for a table that is not in memory.

    The table has `count` rows of `width` inputs. They hold about `most_numbers` numbers.
    """
    numbers_per_row = max(width + 1, _LEAST_NUMBERS_PER_ROW)
    size = max(most_numbers // numbers_per_row, _SMALLEST_RESERVOIR)
    if count <= size:
        return np.arange(count)
    rng = np.random.default_rng([seed, _RESERVOIR_STREAM])
    # Drawing with replacement takes memory for the reservoir only, however long the table.
    return np.unique(rng.integers(count, size=size))


def kept_sample(rows: Rows, size: int, seed: int) -> Batch:
    """All the rows in their order if there are at most `size`, and otherwise a random sample."""
    if rows.reservoir.count == rows.count <= size:
        return rows.transformed(rows.reservoir.raw(slice(None)))
    return rows.sample(size, seed)


def merged_sample(sample: Batch, stands_for: int, rows: Rows, size: int) -> Batch:
    """A random sample of at most `size` from earlier rows and new `rows` together.

    `sample` is a random sample of the earlier rows, of which there were `stands_for`. While all
    the rows fit, they keep their order.
    """
    rng = np.random.default_rng([stands_for, _MERGING_STREAM])
    total = stands_for + rows.count
    all_fit = total <= size
    n_new = rows.count if all_fit else int(rng.binomial(size, rows.count / total))
    added = [kept_sample(rows, n_new, seed=stands_for)] if n_new else []

    room = size - sum(len(batch.y) for batch in added)
    if room < len(sample.y):
        kept = rng.choice(len(sample.y), room, replace=False)
        sample = sample.take(np.sort(kept))
    return sample.join(*added)


def _inputs_and_target(batch: Batch) -> np.ndarray:
    return torch.column_stack([batch.X, batch.y]).cpu().numpy()


def places_of(wanted: Batch, rows: Batch) -> np.ndarray:
    """Where each of the `wanted` rows stands among `rows`, all in internal units."""
    tree = KDTree(_inputs_and_target(rows))
    distances, places = tree.query(_inputs_and_target(wanted), distance_upper_bound=1e-8)
    missing = np.flatnonzero(np.isinf(distances))
    if len(missing):
        raise ValueError(
            f"Row {missing[0]} (from 0) is not one of the training rows, so it cannot be left "
            "out. For held-out rows, use evaluate."
        )
    return places


def distinct_places_of(wanted: Batch, rows: Batch) -> np.ndarray:
    """As `places_of`, but the copies of a repeated row get its places one after another."""
    if torch.equal(wanted.X, rows.X) and torch.equal(wanted.y, rows.y):
        return np.arange(len(rows.y))
    _, kinds, n_copies = np.unique(
        _inputs_and_target(rows), axis=0, return_inverse=True, return_counts=True
    )
    wanted_kinds = kinds[places_of(wanted, rows)]
    order = wanted_kinds.argsort(kind="stable")
    sorted_kinds = wanted_kinds[order]
    n_before = np.empty_like(order)
    n_before[order] = np.arange(len(order)) - sorted_kinds.searchsorted(sorted_kinds)
    first_copies = n_copies.cumsum() - n_copies
    copies = first_copies[wanted_kinds] + n_before % n_copies[wanted_kinds]
    return kinds.argsort(kind="stable")[copies]


def seem_among(some: Batch, rows: Batch, axes: list[int]) -> bool:
    """Whether each of a few dozen rows from all over `some` is one of `rows`, on these axes."""
    checked = some.spread(_SPOT_CHECKS)
    for x, y in zip(checked.X, checked.y, strict=True):
        with_same_target = rows.X[rows.y == y]
        has_same_inputs = ((with_same_target - x)[:, axes].abs() < 1e-9).all(dim=1)
        if not has_same_inputs.any():
            return False
    return True
