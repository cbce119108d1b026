"""Proper scores of single predictions (Gneiting and Raftery, 2007)."""

import math

import numpy as np
from scipy.special import ndtr


def mean_distance(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """`E|error + std * Z|` for a standard normal Z."""
    z = (error / np.maximum(std, 1e-100)).clip(-1e3, 1e3)
    return error * (2 * ndtr(z) - 1) + std * math.sqrt(2 / math.pi) * np.exp(-0.5 * z**2)


def gaussian_crps(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each row, in the units of y."""
    return mean_distance(error, std) - std / math.sqrt(math.pi)


def interval_score(y: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
    """The width, plus a penalty for any miss."""
    return upper - lower + 2 / (1 - level) * np.abs(y - y.clip(lower, upper))
