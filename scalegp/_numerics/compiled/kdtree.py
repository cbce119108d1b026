"""A compiled k-d tree (Friedman, Bentley and Finkel, 1977), searched by branch and bound.

The tree is a heap: the root is node 1, and the children of node i are 2i and 2i + 1. Each node
covers a run of slots, and knows their bounding box and their lowest rank. A search passes over a
node that is too far, too late in the order, or within the run to be skipped.

Leaves are scanned with SIMD instructions, so in many dimensions a search degrades to a quick brute
force. All distances here are squared.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import SIMD_WIDTH, any_below, at, broadcast, compiled, inlined
from scalegp._numerics.search import LEAF, NEVER, Tree, root_span
from scalegp._runtime.devices import in_parallel

_FEWEST_QUERIES_A_TASK = 128
# Enough to keep many threads busy. Handing out a task costs as much as dozens of short searches.
_MOST_TASKS = 128
_ROWS_AT_ONCE = 2**15
_VECTORS_PER_LEAF = LEAF // SIMD_WIDTH
# About how many of a node's points choose its axis.
_AXIS_SAMPLE = 64
# The stack holds at most one node for each level of the tree.
_STACK_SIZE = 64


class _Heap(NamedTuple):
    """The arrays of a tree.

    Attributes:
        leaves: The coordinates (leaves, d, vectors per leaf, SIMD_WIDTH), aligned for SIMD.
        boxes: The lower and the upper corner (nodes, 2, d) of each node.
        ranks: The rank in each slot. Spare slots in the last leaf have the rank `NEVER`.
        lowest_ranks: The lowest rank (nodes,) in each node.
    """

    leaves: np.ndarray
    boxes: np.ndarray
    ranks: np.ndarray
    lowest_ranks: np.ndarray


# Selection. `ids` say what each of the `keys` belongs to, and move with them.


@inlined
def _partition(keys: Any, ids: Any, start: int, stop: int, pivot: float) -> int:
    """Move the keys below `pivot` to the front, and return where they end."""
    # Unsigned indices spare numba its test for negative ones.
    end = np.uint64(start)
    for i in range(np.uint64(start), np.uint64(stop)):
        key = keys[i]
        keys[i], keys[end] = keys[end], key
        ids[i], ids[end] = ids[end], ids[i]
        # Always swapping, and counting the comparison, avoids a branch that cannot be predicted.
        end += np.uint64(key < pivot)
    return np.int64(end)  # type: ignore[return-value]


@inlined
def _median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@compiled
def _select(keys: Any, ids: Any, count: int, wanted: int) -> None:
    """Move the `wanted` smallest of the first `count` keys to the front, by quickselect."""
    start, stop = 0, count
    while start < wanted < stop:
        pivot = _median(keys[start], keys[(start + stop) // 2], keys[stop - 1])
        end = _partition(keys, ids, start, stop, pivot)
        pivot_is_smallest = end == start
        if pivot_is_smallest:
            # Pass all the keys that equal it at once, or repeated rows would take quadratic time.
            end_of_ties = _partition(keys, ids, start, stop, np.nextafter(pivot, np.inf))
            start = max(end_of_ties, start + 1)
        elif end < wanted:
            start = end
        else:
            stop = end


# Building. `axes` (d, n) are the coordinates of the point in each slot.


@inlined
def _widest_axis(axes: Any, start: int, stop: int) -> int:
    """The axis of largest mean deviation, which outliers sway less than the range."""
    stride = max((stop - start) // _AXIS_SAMPLE, 1)
    widest = 0
    largest_deviation = -1.0
    for axis in range(len(axes)):
        values = axes[axis, start:stop:stride]
        total = 0.0
        for value in values:
            total += value
        mean = total / len(values)
        deviation = 0.0
        for value in values:
            deviation += abs(value - mean)
        if deviation > largest_deviation:
            widest = axis
            largest_deviation = deviation
    return widest


@compiled
def _split(axes: Any, order: Any, span: int, keys: Any, ids: Any, first: int, last: int) -> None:
    """Halve each node of `span` slots from slot `first` to `last`. `keys` and `ids` are scratch."""
    half = span // 2
    for start in range(first, last, span):
        count = min(span, last - start)
        if count <= half:
            continue
        axis = _widest_axis(axes, start, start + count)
        for i in range(count):
            keys[i] = axes[axis, start + i]
            ids[i] = start + i
        _select(keys, ids, count, half)

        # Slot `start + i` takes the point from slot `ids[i]`, by way of the scratch arrays.
        for values in axes:
            for i in range(count):
                keys[i] = values[ids[i]]
            for i in range(count):
                values[start + i] = keys[i]
        for i in range(count):
            ids[i] = order[ids[i]]
        for i in range(count):
            order[start + i] = ids[i]


def _sort_into_boxes(axes: np.ndarray) -> np.ndarray:
    """Reorder `axes` in place, a level at a time. Returns the point (n,) in each slot."""
    count = axes.shape[1]
    order = np.arange(count)

    def split(span: int, part: slice) -> None:
        size = min(span, part.stop - part.start)
        keys = np.empty(size)
        ids = np.empty(size, np.int64)
        _split(axes, order, span, keys, ids, part.start, part.stop)

    span = root_span(count)
    while span > LEAF:
        in_parallel(partial(split, span), count, max(span, _ROWS_AT_ONCE))
        span //= 2
    return order


def _by_node(by_slot: np.ndarray, reduce: np.ufunc, empty: float) -> np.ndarray:
    """Values (n, ...) reduced over each node's slots. A node without points gets `empty`."""
    by_leaf = reduce.reduceat(by_slot, np.arange(0, len(by_slot), LEAF))
    # The level with `size` nodes starts at node `size`.
    size = root_span(len(by_slot)) // LEAF
    nodes = np.full((2 * size, *by_leaf.shape[1:]), empty, by_leaf.dtype)
    nodes[size : size + len(by_leaf)] = by_leaf
    while size > 1:
        children = nodes[size : 2 * size]
        nodes[size // 2 : size] = reduce(children[0::2], children[1::2])
        size //= 2
    return nodes


def _build_heap(axes: np.ndarray, ranks: np.ndarray) -> _Heap:
    """`axes` and `ranks` (n,) are in the order of the slots."""
    width, count = axes.shape
    n_spare = -count % LEAF
    n_leaves = (count + n_spare) // LEAF
    leaves = simd.zeros(n_leaves, width, _VECTORS_PER_LEAF)
    for axis, values in enumerate(axes):
        leaves[:, axis] = np.pad(values, (0, n_spare)).reshape(n_leaves, -1, SIMD_WIDTH)
    lower = _by_node(axes.T, np.minimum, np.inf)
    upper = _by_node(axes.T, np.maximum, -np.inf)
    return _Heap(
        leaves,
        boxes=np.ascontiguousarray(np.stack([lower, upper], axis=1)),
        ranks=np.pad(ranks, (0, n_spare), constant_values=NEVER),
        lowest_ranks=_by_node(ranks, np.minimum, NEVER),
    )


# Searching.


@inlined
def _box_distance(boxes: Any, node: int, point: Any) -> float:
    """From `point` to the nearest point of the node's box."""
    total = 0.0
    for axis in range(len(point)):
        below = boxes[node, 0, axis] - point[axis]
        above = point[axis] - boxes[node, 1, axis]
        outside = max(below, above, 0.0)
        total += outside * outside
    return total


@inlined
def _scan(leaf: Any, point: Any, distances: Any) -> None:
    """From `point` to each slot of a leaf. Four vectors at a time stay in registers."""
    for j in range(0, _VECTORS_PER_LEAF, 4):
        a = b = c = d = broadcast(0.0)
        for axis in range(len(point)):
            x = point[axis]
            i = _VECTORS_PER_LEAF * axis + j
            a += (leaf[i] - x) * (leaf[i] - x)
            b += (leaf[i + 1] - x) * (leaf[i + 1] - x)
            c += (leaf[i + 2] - x) * (leaf[i + 2] - x)
            d += (leaf[i + 3] - x) * (leaf[i + 3] - x)
        distances[j], distances[j + 1], distances[j + 2], distances[j + 3] = a, b, c, d


@inlined
def _keep_nearest(keys: Any, ids: Any, count: int, wanted: int) -> float:
    """Move the `wanted` nearest candidates to the front, and return the farthest's distance."""
    _select(keys, ids, count, wanted)
    farthest = 0.0
    for i in range(wanted):
        farthest = max(farthest, keys[i])
    return farthest


@compiled
def _search(heap: Any, points: Any, limits: Any, scanned: Any, found: Any) -> None:
    """Fill `found` (q, k) with the allowed slots nearest the `points` (q, d), and then -1.

    It goes depth first, into the nearer child first. Candidates pile up and are thinned now and
    then, which is quicker than a priority queue. `scanned` is scratch for one leaf's distances.
    """
    leaves, boxes, ranks, lowest_ranks = heap
    wanted = found.shape[1]
    first_leaf = len(boxes) // 2

    # The candidates' distances and slots.
    keys = np.empty(2 * wanted + LEAF + 1)
    ids = np.empty(len(keys), np.int64)
    # The nodes yet to be visited, with how many leaves each covers and how far away it is.
    stack = np.empty(_STACK_SIZE, np.int64)
    stack_leaves = np.empty(_STACK_SIZE, np.int64)
    stack_distances = np.empty(_STACK_SIZE)

    for query in range(len(points)):
        point = points[query]
        before, skip_from, skip_to = limits[query]
        n_candidates = 0
        thin_at = wanted
        bound = np.inf  # no slot this far away can be among the nearest
        stack[0] = 1
        stack_leaves[0] = first_leaf
        stack_distances[0] = 0.0
        depth = 1
        while depth > 0:
            depth -= 1
            node = stack[depth]
            n_leaves = stack_leaves[depth]
            start = (node * n_leaves - first_leaf) * LEAF
            all_skipped = skip_from <= start and start + n_leaves * LEAF <= skip_to
            if stack_distances[depth] >= bound or lowest_ranks[node] >= before or all_skipped:
                continue

            if n_leaves > 1:
                left, right = 2 * node, 2 * node + 1
                to_left = _box_distance(boxes, left, point)
                to_right = _box_distance(boxes, right, point)
                right_is_nearer = to_right < to_left
                stack[depth] = left if right_is_nearer else right
                stack_leaves[depth] = n_leaves // 2
                stack_distances[depth] = max(to_left, to_right)
                depth += 1
                stack[depth] = right if right_is_nearer else left
                stack_leaves[depth] = n_leaves // 2
                stack_distances[depth] = min(to_left, to_right)
                depth += 1
                continue

            _scan(at(leaves, node - first_leaf), point, at(scanned, 0))
            for vector in range(_VECTORS_PER_LEAF):
                if not any_below(at(scanned, 0)[vector], bound):
                    continue
                for i in range(SIMD_WIDTH):
                    slot = start + vector * SIMD_WIDTH + i
                    distance = scanned[vector, i]
                    not_skipped = (slot < skip_from) | (slot >= skip_to)
                    is_candidate = (distance < bound) & (ranks[slot] < before) & not_skipped
                    # No branch: every slot is written, and only a candidate is not overwritten.
                    keys[n_candidates] = distance
                    ids[n_candidates] = slot
                    n_candidates += np.int64(is_candidate)  # type: ignore[assignment]
            if n_candidates >= thin_at:
                bound = _keep_nearest(keys, ids, n_candidates, wanted)
                n_candidates = wanted
                thin_at = wanted + wanted // 2 + 1

        _select(keys, ids, n_candidates, wanted)
        for i in range(wanted):
            found[query, i] = ids[i] if i < n_candidates else -1


class CompiledTree(Tree):
    """A heap of boxes over leaves of `LEAF` points."""

    def __init__(self, points: np.ndarray, ranks: np.ndarray) -> None:
        super().__init__(points)
        axes = points.T.copy()
        self.order = _sort_into_boxes(axes)
        self._heap = _build_heap(axes, ranks[self.order])
        self.ranks = self._heap.ranks[: len(points)]

    def _set_ranks(self, ranks: np.ndarray) -> None:
        self.ranks = ranks
        self._heap = self._heap._replace(
            ranks=np.pad(ranks, (0, -len(ranks) % LEAF), constant_values=NEVER),
            lowest_ranks=_by_node(ranks, np.minimum, NEVER),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has lost the alignment of its leaves."""
        vars(self).update(state)
        aligned = simd.zeros(*self._heap.leaves.shape[:-1])
        aligned[:] = self._heap.leaves
        self._heap = self._heap._replace(leaves=aligned)

    def _nearest(self, points: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
        found = np.empty((len(points), count), np.int64)

        def search(part: slice) -> None:
            scanned = simd.zeros(_VECTORS_PER_LEAF)
            # numba finds the type of a plain tuple sooner than that of a named one.
            _search(tuple(self._heap), points[part], limits[part], scanned, found[part])

        queries_a_task = max(len(points) // _MOST_TASKS, _FEWEST_QUERIES_A_TASK)
        in_parallel(search, len(points), queries_a_task)
        return found


def build() -> None:
    """Compile everything here, by running it on a few points."""
    points = np.arange(4.0 * LEAF).reshape(-1, 2)
    CompiledTree(points, np.arange(len(points))).nearest(points, 2)
