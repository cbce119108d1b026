"""`transform="auto"`, and the advice to try a transform."""

from collections.abc import Callable

import numpy as np
from scipy import stats

from scalegp._data.warp import Warp
from scalegp._selection import thresholds


def _candidates(low: float, high: float) -> list[list[Warp]]:
    """For targets in this range. Each list leads further from no transform."""
    if low < 0 or low == high:
        return []
    powers = [Warp("sqrt"), Warp(0.25)]
    if low == 0:
        return [[Warp(1.0), *powers]]
    return [[*powers, Warp("log")], *([[Warp("logit")]] if high < 1 else [])]


def choose_warp(
    low: float, high: float, log_evidence: Callable[[Warp | None], float], has_pile: bool
) -> tuple[Warp | None, str]:
    """For y from `low` to `high`, by the evidence of a pilot in y's units; and why.

    With a pile of zeros there must be one, as a chance and a density cannot be compared.
    """
    ways = _candidates(low, high)
    if not ways:
        return None, "No transform, as y has negative values or does not vary."
    if low == 0 and not has_pile:
        return None, "No transform, as y reaches 0 but has no pile of zeros."
    best, best_score = None, -np.inf if has_pile else log_evidence(None) + thresholds.CLEAR_WIN
    for way in ways:
        last_score = -np.inf
        for warp in way:
            score = log_evidence(warp)
            if score > best_score:
                best, best_score = warp, score
            if score < last_score:
                break
            last_score = score
    if best is None:
        return None, "No transform, as none clearly raises the evidence of a pilot."
    return best, f"transform={best.kind!r}, by the evidence of a pilot."


def has_pile_of_zeros(y: np.ndarray) -> bool:
    n_zeros = int(np.sum(y == 0))
    return y.min() == 0 and n_zeros < len(y) and n_zeros >= max(thresholds.PILE_SHARE * len(y), 2)


def advice_on(y: np.ndarray) -> str | None:
    """For a sample of targets that were fitted as they are, with Gaussian noise."""
    if len(y) < thresholds.ADVICE_FROM or y.min() < 0 or len(np.unique(y)) < 3:
        return None
    is_skewed = stats.skew(y / y.max()) > thresholds.CLEAR_SKEW
    if is_skewed and (y == np.floor(y)).all() and y.min() <= 1:
        return 'y looks like counts, which Gaussian error bars ignore. Try likelihood="negative_binomial", or transform="auto".'
    if has_pile_of_zeros(y):
        return 'y has a pile of zeros, and its error bars reach below. Try transform="auto".'
    margin = thresholds.NEAR_BOUND * y.std()
    if y.min() > 0 and y.max() < 1 and y.min() < margin and y.max() > 1 - margin:
        return (
            'y looks like a share, and its error bars reach beyond 0 and 1. Try transform="logit".'
        )
    if is_skewed:
        names = '"log" or "auto"' if y.min() > 0 else '"sqrt"'
        return f"y is skewed and never negative, but its error bars are symmetric. Try transform={names}."
    return None
