"""Whether the rows that a fold leaves are enough to predict it from, and to estimate the trend.

With the trend's columns H made orthonormal over all the rows, the rows B can go if
`I - H_B' H_B` is positive definite. That is sure if their leverages `|h_i|^2` sum to less than 1.
"""

from bisect import bisect_left

import numpy as np

from scalegp._evaluation.folds import Branch, Folds

# The least share of what all the rows tell about the trend, in any direction, that must remain.
_LEAST_SHARE = 1e-10
# A line through fewer rows than this runs wild, and its errors would swamp the scores.
_ROWS_A_SLOPE = 5


def _keeps_trend(basis: np.ndarray, remaining: np.ndarray) -> bool:
    """Whether the rows in the mask `remaining` tell every coefficient."""
    rest = basis[remaining]
    return bool(remaining.any() and (np.linalg.eigvalsh(rest.T @ rest) > _LEAST_SHARE).all())


def _first_predictable(folds: Folds, basis: np.ndarray) -> int:
    """The number of the first of nested folds that has enough before it."""
    fewest_rows = 1 + _ROWS_A_SLOPE * max(basis.shape[1] - 1, 0)

    def has_enough(number: int) -> bool:
        earlier = folds.number < number
        return int(earlier.sum()) >= fewest_rows and _keeps_trend(basis, earlier)

    return bisect_left(range(folds.number.max() + 1), True, key=has_enough)


def _require_enough(branch: Branch, basis: np.ndarray, dropped_before: np.ndarray) -> None:
    dropped = np.r_[dropped_before, branch.dropped]
    at_most = np.r_[dropped, branch.pending]
    leverage = np.square(basis[at_most]).sum()
    if len(at_most) < len(basis) and leverage < 1 - _LEAST_SHARE:
        return
    remaining = np.ones(len(basis), bool)
    remaining[at_most] = False
    if _keeps_trend(basis, remaining):
        return
    if not branch.is_one_fold:
        for half in branch.halves():
            _require_enough(half, basis, dropped)
        return
    what = f"What is held out with training row {branch.predicted[0]} (from 0) leaves"
    if not remaining.any():
        raise ValueError(f"{what} no rows to predict it from. Hold out less.")
    raise ValueError(
        f"{what} rows that cannot tell all the slopes of the mean. Hold out less, or use "
        'mean="constant".'
    )


def predictable(folds: Folds, wanted: np.ndarray, trend: np.ndarray) -> np.ndarray:
    """A mask of the rows `wanted` that can be predicted, given the trend's columns (n, p).

    The first of nested folds never can. Any other fold that cannot is an error.
    """
    basis, _ = np.linalg.qr(trend)
    if not folds.is_nested:
        _require_enough(folds.trunk(np.unique(wanted)), basis, wanted[:0])
        return np.ones(len(wanted), bool)
    has_past = folds.number[wanted] >= _first_predictable(folds, basis)
    if not has_past.any():
        raise ValueError(
            "None of these rows has enough earlier ones to be predicted from. Check that time= "
            "names the right column, or use another hold_out."
        )
    return has_past
