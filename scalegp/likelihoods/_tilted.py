"""One row's likelihood, averaged over a normal law of its latent value (the cavity).

    Z = integral of p(y | f) N(f; mean, variance) df

The first two derivatives of log Z in the mean are all that expectation propagation needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from scalegp.likelihoods._quadrature import normal_rule

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_NODES, _WEIGHTS = normal_rule(32)
_RECENTRINGS = 3


class Outcomes(NamedTuple):
    """What was observed of n rows, in the user's units.

    Attributes:
        known: A row's `exposure`, for a likelihood that takes one, or else its `noise_var`.
        censored: -1 if the true value is at most y, 1 if it is at least y, and otherwise 0.
    """

    y: np.ndarray
    known: np.ndarray
    censored: np.ndarray

    def take(self, index: slice | np.ndarray) -> "Outcomes":
        return Outcomes(*(values[index] for values in self))


class Normal(NamedTuple):
    """Independent normal laws of latent values: (n,), or (n, C) for C latent functions."""

    mean: np.ndarray
    variance: np.ndarray

    def take(self, index: slice | np.ndarray) -> "Normal":
        return Normal(self.mean[index], self.variance[index])


class Tilt(NamedTuple):
    """`log Z` (n,); and in the shape of the cavity, its slope and minus its second derivative."""

    log_normaliser: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray


def normal_tilt(
    y: np.ndarray, censored: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> Tilt:
    """For a normal value that was seen to be y, or only to lie beyond y. The arrays broadcast."""
    std = np.sqrt(variance)
    z = (y - mean) / std
    exact = Tilt(-(z**2) / 2 - np.log(std) - LOG_ROOT_2PI, z / std, 1 / variance)
    if not censored.any():
        return exact
    margin = -censored * z
    log_chance = special.log_ndtr(margin)
    # Density over chance, in a form that stays precise far into the tail.
    hazard = math.sqrt(2 / math.pi) / special.erfcx(-margin.clip(max=30) / math.sqrt(2))
    beyond = Tilt(log_chance, censored * hazard / std, hazard * (hazard + margin) / variance)
    return Tilt(*(np.where(censored == 0, *pair) for pair in zip(exact, beyond, strict=True)))


def tilt_by_quadrature(
    log_likelihood: Callable[[np.ndarray], np.ndarray], cavity: Normal, rough: Normal
) -> Tilt:
    """`log_likelihood` maps latent values (n, nodes) to its values, and is shaped like `rough`.

    A large count is far sharper than the cavity, so the nodes move to where the product lies.
    """
    mean, variance = cavity.mean, cavity.variance + 1e-14
    share = variance / (variance + rough.variance)
    centre = mean + share * (rough.mean - mean)
    spread = share * rough.variance
    for _ in range(_RECENTRINGS):
        width = np.sqrt(spread)
        offsets = width[:, None] * _NODES
        f = centre[:, None] + offsets
        log_ratio = (_NODES**2 - (f - mean[:, None]) ** 2 / variance[:, None]) / 2
        logs = np.log(_WEIGHTS) + log_ratio + log_likelihood(f)
        peak = logs.max(1)
        weights = np.exp(logs - peak[:, None])
        total = weights.sum(1)
        shift = (weights * offsets).sum(1) / total
        found = (weights * (offsets - shift[:, None]) ** 2).sum(1) / total
        # If one node took all the weight, the product lies further out, and is no narrower.
        centre, spread = centre + shift, np.maximum(found, spread / 16)
    log_normaliser = peak + np.log(total * width) - np.log(variance) / 2
    return Tilt(log_normaliser, (centre - mean) / variance, (variance - spread) / variance**2)
