"""Proper scores of single predictions (Gneiting and Raftery, 2007). Lower is better.

    CRPS = E|Y - y| - E|Y - Y'| / 2,      for independent draws Y and Y' of the prediction
    interval score = (upper - lower) + 2 / (1 - level) * (the distance of y from the interval)

Arrays have one entry a row, in the units of y.
"""

import math

import numpy as np
from scipy import special


def mean_distance(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """`E|error + std * Z|` for a standard normal Z."""
    # The limits keep a std of zero, and the square of z, harmless.
    z = (error / np.maximum(std, 1e-100)).clip(-1e3, 1e3)
    return error * (2 * special.ndtr(z) - 1) + std * math.sqrt(2 / math.pi) * np.exp(-0.5 * z**2)


def gaussian_crps(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each row, in the units of y."""
    return mean_distance(error, std) - std / math.sqrt(math.pi)


def t_log_density(t: np.ndarray, df: np.ndarray | float) -> np.ndarray:
    constant = -np.log(df) / 2 - special.betaln(df / 2, 0.5)
    return constant - (df + 1) / 2 * np.log1p(t**2 / df)


def t_crps(t: np.ndarray, df: np.ndarray | float) -> np.ndarray:
    """Of Student's t, in units of its scale (Jordan, Krüger and Lerch, 2019)."""
    density = np.exp(t_log_density(t, df))
    to_observed = t * (2 * special.stdtr(df, t) - 1) + 2 * density * (df + t**2) / (df - 1)
    log_betas = special.betaln(0.5, df - 0.5) - 2 * special.betaln(0.5, df / 2)
    return to_observed - 2 * np.sqrt(df) / (df - 1) * np.exp(log_betas)


def interval_score(y: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
    """The width, plus a penalty for any miss."""
    miss = np.abs(y - y.clip(lower, upper))
    return upper - lower + 2 / (1 - level) * miss
