"""Pareto fronts of gains, of which more is better."""

import numpy as np

# The boxes multiply with the objectives, so with many of those only some of the front counts.
_MOST_BOXES = 2000


def are_undominated(gains: np.ndarray) -> np.ndarray:
    """Marks the rows (n,) of gains (n, m) that no other matches in all and beats in one."""
    is_kept = np.ones(len(gains), bool)
    for row in np.lexsort(-gains.T):
        if is_kept[row]:
            is_kept &= (gains > gains[row]).any(axis=1) | (gains == gains[row]).all(axis=1)
    return is_kept


def open_boxes(front: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper corners (b, m) of disjoint boxes.

    They make up all that lies above the `reference` (m,), and is not dominated by the front (n, m).
    """
    lower, upper = reference[None].copy(), np.full((1, len(reference)), np.inf)
    for point in front[np.argsort(-(front - reference).prod(1), kind="stable")]:
        if len(lower) > _MOST_BOXES:
            break
        is_cut = (lower < point).all(axis=1)
        lowers, uppers = [lower[~is_cut]], [upper[~is_cut]]
        low, high = lower[is_cut], upper[is_cut]
        for axis, value in enumerate(point):
            sticks_out = high[:, axis] > value
            beyond = low[sticks_out]
            beyond[:, axis] = value
            lowers.append(beyond)
            uppers.append(high[sticks_out])
            high[:, axis] = high[:, axis].clip(max=value)
        lower, upper = np.vstack(lowers), np.vstack(uppers)
    return lower, upper
