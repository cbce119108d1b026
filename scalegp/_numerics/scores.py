"""Proper scores of single predictions (Gneiting and Raftery, 2007). Lower is better.

    CRPS = E|Y - y| - E|Y - Y'| / 2,      for independent draws Y and Y' of the prediction
    interval score = (upper - lower) + 2 / (1 - level) * (the distance of y from the interval)

Arrays have one entry a row, in the units of y.
"""

import math

import numpy as np
from scipy.special import ndtr


def mean_distance(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """`E|error + std * Z|` for a standard normal Z."""
    # The limits keep a std of zero, and the square of z, harmless.
    z = (error / np.maximum(std, 1e-100)).clip(-1e3, 1e3)
    return error * (2 * ndtr(z) - 1) + std * math.sqrt(2 / math.pi) * np.exp(-0.5 * z**2)


def gaussian_crps(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each row, in the units of y."""
    return mean_distance(error, std) - std / math.sqrt(math.pi)


def interval_score(y: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
    """The width, plus a penalty for any miss."""
    miss = np.abs(y - y.clip(lower, upper))
    return upper - lower + 2 / (1 - level) * miss
