"""The compiled k-d tree.

Leaves are scanned with vector instructions, so in many dimensions a search degrades to a quick
brute force.
"""

from typing import Any

import numpy as np

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import SIMD_WIDTH, any_below, at, broadcast, compiled, inlined
from scalegp._numerics.search import LEAF, NEVER, Tree
from scalegp._runtime.threads import in_parallel

_QUERIES_AT_ONCE = 128
_ROWS_AT_ONCE = 2**15


@inlined
def _partition(keys: Any, ids: Any, start: int, stop: int, pivot: float) -> int:
    """Move the keys below `pivot` to the front, without branches, and return where they end."""
    end = np.uint64(start)
    for i in range(np.uint64(start), np.uint64(stop)):
        key, tag = keys[i], ids[i]
        keys[i], ids[i] = keys[end], ids[end]
        keys[end], ids[end] = key, tag
        end += np.uint64(key < pivot)
    return np.int64(end)  # type: ignore[return-value]


@compiled
def _select(keys: Any, ids: Any, count: int, wanted: int) -> None:
    """Move the `wanted` smallest of the first `count` keys to the front."""
    start, stop = 0, count
    while start < wanted < stop:
        a, b, c = keys[start], keys[(start + stop) // 2], keys[stop - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        end = _partition(keys, ids, start, stop, pivot)
        if end == start:
            start = max(_partition(keys, ids, start, stop, np.nextafter(pivot, np.inf)), end + 1)
        elif end < wanted:
            start = end
        else:
            stop = end


@inlined
def _widest(axes: Any, start: int, stop: int) -> int:
    """The axis of largest mean deviation, which outliers sway less than the range."""
    stride, widest, best = max((stop - start) // 64, 1), 0, -1.0
    for axis in range(len(axes)):
        values, total, deviation = axes[axis, start:stop:stride], 0.0, 0.0
        for value in values:
            total += value
        for value in values:
            deviation += abs(value - total / len(values))
        if deviation > best:
            widest, best = axis, deviation
    return widest


@compiled
def _split(axes: Any, order: Any, span: int, keys: Any, ids: Any, first: int, last: int) -> None:
    """Halve each node of `span` slots from slot `first` to `last`. `keys` and `ids` are scratch."""
    for start in range(first, last, span):
        count = min(span, last - start)
        if count <= span // 2:
            continue
        axis = _widest(axes, start, start + count)
        for i in range(count):
            keys[i], ids[i] = axes[axis, start + i], start + i
        _select(keys, ids, count, span // 2)
        for values in axes:
            for i in range(count):
                keys[i] = values[ids[i]]
            for i in range(count):
                values[start + i] = keys[i]
        for i in range(count):
            ids[i] = order[ids[i]]
        for i in range(count):
            order[start + i] = ids[i]


@inlined
def _box_distance(boxes: Any, node: int, point: Any) -> float:
    total = 0.0
    for axis in range(len(point)):
        gap = max(boxes[node, 0, axis] - point[axis], point[axis] - boxes[node, 1, axis], 0.0)
        total += gap * gap
    return total


@inlined
def _scan(leaf: Any, point: Any, distances: Any) -> None:
    a = b = c = d = broadcast(0.0)
    for axis in range(len(point)):
        x, i = point[axis], 4 * axis
        a += (leaf[i] - x) * (leaf[i] - x)
        b += (leaf[i + 1] - x) * (leaf[i + 1] - x)
        c += (leaf[i + 2] - x) * (leaf[i + 2] - x)
        d += (leaf[i + 3] - x) * (leaf[i + 3] - x)
    distances[0], distances[1], distances[2], distances[3] = a, b, c, d


@inlined
def _keep_nearest(keys: Any, ids: Any, count: int, wanted: int) -> float:
    _select(keys, ids, count, wanted)
    bound = 0.0
    for i in range(wanted):
        bound = max(bound, keys[i])
    return bound


@compiled
def _search(tree: Any, points: Any, limits: Any, distances: Any, found: Any) -> None:
    """Depth first, nearer child first. Candidates pile up, and are thinned now and then."""
    leaves, boxes, ranks, earliest = tree
    wanted, first_leaf = found.shape[1], len(boxes) // 2
    keys, ids = np.empty(2 * wanted + LEAF + 1), np.empty(2 * wanted + LEAF + 1, np.int64)
    nodes, spans, gaps = np.empty(64, np.int64), np.empty(64, np.int64), np.empty(64)
    for query in range(len(points)):
        point, (before, skip_from, skip_to) = points[query], limits[query]
        count, bound, full, depth = 0, np.inf, wanted, 1
        nodes[0], spans[0], gaps[0] = 1, first_leaf, 0.0
        while depth:
            depth -= 1
            node, span = nodes[depth], spans[depth]
            start = (node * span - first_leaf) * LEAF
            skipped = skip_from <= start and start + span * LEAF <= skip_to
            if gaps[depth] >= bound or earliest[node] >= before or skipped:
                continue
            if span > 1:
                left = _box_distance(boxes, 2 * node, point)
                right = _box_distance(boxes, 2 * node + 1, point)
                near = 2 * node + (right < left)
                nodes[depth], spans[depth], gaps[depth] = near ^ 1, span // 2, max(left, right)
                depth += 1
                nodes[depth], spans[depth], gaps[depth] = near, span // 2, min(left, right)
                depth += 1
                continue
            _scan(at(leaves, node - first_leaf), point, at(distances, 0))
            for group in range(LEAF // SIMD_WIDTH):
                if any_below(at(distances, 0)[group], bound):
                    for lane in range(SIMD_WIDTH):
                        slot, distance = start + group * SIMD_WIDTH + lane, distances[group, lane]
                        keys[count], ids[count] = distance, slot
                        outside = (slot < skip_from) | (slot >= skip_to)
                        count += (distance < bound) & (ranks[slot] < before) & outside
            if count >= full:
                bound = _keep_nearest(keys, ids, count, wanted)
                count, full = wanted, wanted + wanted // 2 + 1
        _select(keys, ids, count, wanted)
        for i in range(wanted):
            found[query, i] = ids[i] if i < count else -1


def _by_node(leaves: np.ndarray, empty: float, reduce: np.ufunc) -> np.ndarray:
    """Values for a heap of nodes, whose root is 1, from those of its leaves."""
    size = 1 << (len(leaves) - 1).bit_length()
    nodes = np.full((2 * size, *leaves.shape[1:]), empty, leaves.dtype)
    nodes[size : size + len(leaves)] = leaves
    while size > 1:
        nodes[size // 2 : size] = reduce(nodes[size : 2 * size : 2], nodes[size + 1 : 2 * size : 2])
        size //= 2
    return nodes


class CompiledTree(Tree):
    """A heap of boxes over leaves of `LEAF` points."""

    def __init__(self, points: np.ndarray, ranks: np.ndarray) -> None:
        super().__init__(points)
        (count, width), axes = points.shape, points.T.copy()
        self.order = np.arange(count)
        n_leaves = -(-count // LEAF)
        span = LEAF << (n_leaves - 1).bit_length()
        while span > LEAF:

            def split(part: slice, span: int = span) -> None:
                size = min(span, part.stop - part.start)
                scratch = np.empty(size), np.empty(size, np.int64)
                _split(axes, self.order, span, *scratch, part.start, part.stop)

            in_parallel(split, count, max(span, _ROWS_AT_ONCE))
            span //= 2
        spare, starts = n_leaves * LEAF - count, np.arange(0, count, LEAF)
        low = _by_node(np.minimum.reduceat(axes, starts, 1).T, np.inf, np.minimum)
        high = _by_node(np.maximum.reduceat(axes, starts, 1).T, -np.inf, np.maximum)
        leaves = simd.zeros(n_leaves, width, LEAF // SIMD_WIDTH)
        for axis, values in enumerate(axes):
            leaves[:, axis] = np.pad(values, (0, spare)).reshape(n_leaves, -1, SIMD_WIDTH)
        ranks = np.pad(ranks[self.order], (0, spare), constant_values=NEVER)
        earliest = _by_node(np.minimum.reduceat(ranks, starts), NEVER, np.minimum)
        self._arrays = leaves, np.ascontiguousarray(np.stack([low, high], 1)), ranks, earliest
        self.ranks = ranks[:count]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has lost the alignment of its leaves."""
        vars(self).update(state)
        leaves = simd.zeros(*self._arrays[0].shape[:-1])
        leaves[:] = self._arrays[0]
        self._arrays = leaves, *self._arrays[1:]

    def _nearest(self, points: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
        found = np.empty((len(points), count), np.int64)

        def search(part: slice) -> None:
            distances = simd.zeros(LEAF // SIMD_WIDTH)
            _search(self._arrays, points[part], limits[part], distances, found[part])

        in_parallel(search, len(points), _QUERIES_AT_ONCE)
        return found


def build() -> None:
    """Compile everything here, by running it on a few points."""
    points = np.arange(4.0 * LEAF).reshape(-1, 2)
    CompiledTree(points, np.arange(len(points))).nearest(points, 2)
