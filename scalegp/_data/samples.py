"""Samples of rows: drawing them, merging them, and recognising their rows among others."""

import numpy as np
import torch
from scipy.spatial import KDTree

from scalegp._data.rows import Batch, Rows

_SMALLEST_RESERVOIR = 10_000  # rows
# Narrow tables count as this wide, as each row also costs memory where it is used.
_LEAST_NUMBERS_PER_ROW = 8
_SPOT_CHECKS = 30
# Each purpose has a random stream of its own, so that one seed can serve them all.
_RESERVOIR_STREAM = 2
_MERGING_STREAM = 5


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
    stride = max(len(some.y) // _SPOT_CHECKS, 1)
    checked = some.take(slice(None, None, stride))
    for x, y in zip(checked.X, checked.y, strict=True):
        with_same_target = rows.X[rows.y == y]
        has_same_inputs = ((with_same_target - x)[:, axes].abs() < 1e-9).all(dim=1)
        if not has_same_inputs.any():
            return False
    return True
