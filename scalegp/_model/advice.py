"""Whether y's own distribution calls for a transform or another likelihood."""

import numpy as np
from scipy import stats

from scalegp._selection import thresholds


def has_pile_of_zeros(y: np.ndarray) -> bool:
    n_zeros = int(np.sum(y == 0))
    return y.min() == 0 and n_zeros < len(y) and n_zeros >= max(thresholds.PILE_SHARE * len(y), 2)


def advice_on(y: np.ndarray) -> str | None:
    """For a sample of targets that were fitted as they are, with Gaussian noise."""
    if len(y) < thresholds.ADVICE_FROM or y.min() < 0 or len(np.unique(y)) < 3:
        return None
    is_skewed = stats.skew(y / y.max()) > thresholds.CLEAR_SKEW
    if is_skewed and (y == np.floor(y)).all() and y.min() <= 1:
        return 'y looks like counts. Try likelihood="negative_binomial", or transform="auto".'
    if has_pile_of_zeros(y):
        return 'y has a pile of zeros, and its error bars reach below. Try transform="auto".'
    margin = thresholds.NEAR_BOUND * y.std()
    if 0 < y.min() < margin and 1 - margin < y.max() < 1:
        return 'y looks like a share, which its error bars ignore. Try transform="logit".'
    if is_skewed:
        names = '"log" or "auto"' if y.min() > 0 else '"sqrt"'
        return f"y is skewed and never negative, unlike its error bars. Try transform={names}."
    return None
