"""Proper scores of single predictions (Gneiting and Raftery, 2007)."""

import math

import numpy as np
from scipy.special import ndtr


def gaussian_crps(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each row, in the units of y."""
    z = (error / np.maximum(std, 1e-100)).clip(-1e3, 1e3)
    density = np.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
    return error * (2 * ndtr(z) - 1) + std * (2 * density - 1 / math.sqrt(math.pi))
