"""A row's likelihood, averaged over a normal distribution N(mean, variance) of its latent value.

    tilt:          log E p(y | f),   for expectation propagation and for predictions
    expectation:   E log p(y | f),   for SVGP's bound

Each solver needs only that average and its first two derivatives in the mean. Both follow from
values of the log density at quadrature nodes, so a likelihood supplies no derivatives.

Where a density's peak has an unknown place and width, a search finds it. The nodes are then
`peak + width * sinh(u)` for evenly spaced u, which lie close together near it and reach far into
any tail. No row's result depends on another's.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_EXPECTATION_NODES = 24
_TILT_NODES = 32
_RECENTRINGS = 3
_PEAK_NODES = 64
# A peak is sought within sinh(8) / 2 = 745 stds of the mean.
_PEAK_REACH = 8.0

# Takes latent values (n, nodes) to the log likelihoods of n rows there.
LogLikelihood = Callable[[np.ndarray], np.ndarray]
# Takes points (n, m) to the logs of n densities there, up to a constant for each.
LogDensities = Callable[[np.ndarray], np.ndarray]

_COARSE_STEP = 1.0
_BISECTIONS = 8
# In nats: where the width is measured, and where nothing is left.
_FALLS = np.array([0.5, 30.0, 0.5, 30.0])
_SIDES = np.array([-1.0, -1.0, 1.0, 1.0])
_GOLDEN = 0.382


class Normal(NamedTuple):
    """Independent normal latent values: (n,), or (n, C) for C latent functions."""

    mean: np.ndarray
    variance: np.ndarray

    def take(self, index: slice | np.ndarray) -> "Normal":
        return Normal(self.mean[index], self.variance[index])


class Average(NamedTuple):
    """Its value (n,); and in the shape of the mean, its slope and minus its second derivative."""

    value: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray


@cache
def normal_rule(n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Hermite nodes for a standard normal, and their weights, which sum to 1."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    return nodes, weights / weights.sum()


_legendre_rule = cache(np.polynomial.legendre.leggauss)


def on_interval(low: np.ndarray, high: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights (n, n_nodes), for n intervals. Empty ones weigh 0."""
    nodes, weights = _legendre_rule(n_nodes)
    half = (high - low).clip(0)[:, None] / 2
    return low[:, None] + half * (1 + nodes), half * weights


def normal_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-(z**2) / 2 - LOG_ROOT_2PI)


def expectation(log_likelihood: LogLikelihood, latent: Normal) -> Average:
    """The derivatives are by Stein's identities, which hold for a density with a kink too.

    E g' = E z g / std,      E g'' = E (z^2 - 1) g / variance,      for f = mean + std * z
    """
    z, weights = normal_rule(_EXPECTATION_NODES)
    std = np.sqrt(latent.variance)
    logs = log_likelihood(latent.mean[:, None] + std[:, None] * z)
    value = logs @ weights
    # Centred, or the rounding of the weights would pass for curvature.
    logs -= value[:, None]
    return Average(value, logs @ (weights * z) / std, -logs @ (weights * z**2) / latent.variance)


def normal_tilt(
    y: np.ndarray, censored: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> Average:
    """In closed form, for a normal value seen to be y, or to lie beyond y. The arrays broadcast."""
    std = np.sqrt(variance)
    z = (y - mean) / std
    exact = Average(-(z**2) / 2 - np.log(std) - LOG_ROOT_2PI, z / std, 1 / variance)
    if not censored.any():
        return exact
    margin = -censored * z
    log_chance = special.log_ndtr(margin)
    # Density over chance, in a form that stays precise far into the tail.
    hazard = math.sqrt(2 / math.pi) / special.erfcx(-margin.clip(max=30) / math.sqrt(2))
    beyond = Average(log_chance, censored * hazard / std, hazard * (hazard + margin) / variance)
    return Average(*(np.where(censored == 0, *pair) for pair in zip(exact, beyond, strict=True)))


def tilt_from_guess(log_likelihood: LogLikelihood, cavity: Normal, rough: Normal) -> Average:
    """For a likelihood that is shaped about like `rough`.

    A large count is far sharper than the cavity, so the nodes move to where the product lies.
    """
    z, rule = normal_rule(_TILT_NODES)
    mean, variance = cavity.mean, cavity.variance + 1e-14
    share = variance / (variance + rough.variance)
    centre = mean + share * (rough.mean - mean)
    spread = share * rough.variance
    for _ in range(_RECENTRINGS):
        width = np.sqrt(spread)
        offsets = width[:, None] * z
        f = centre[:, None] + offsets
        log_ratio = (z**2 - (f - mean[:, None]) ** 2 / variance[:, None]) / 2
        log_total, shift, found = _weigh(offsets, np.log(rule) + log_ratio + log_likelihood(f))
        # If one node took all the weight, the product lies further out, and is no narrower.
        centre, spread = centre + shift, np.maximum(found, spread / 16)
    value = log_total + np.log(width) - np.log(variance) / 2
    return Average(value, (centre - mean) / variance, (variance - spread) / variance**2)


def tilt_by_search(log_likelihood: LogLikelihood, cavity: Normal) -> Average:
    """For a likelihood of unknown shape, whose product with the cavity has one peak."""
    std = np.sqrt(cavity.variance) + 1e-9 * np.abs(cavity.mean) + 1e-100

    def logs(z: np.ndarray) -> np.ndarray:
        return log_likelihood(cavity.mean[:, None] + std[:, None] * z) - z**2 / 2 - LOG_ROOT_2PI

    ones = np.ones(len(std))
    peak, height = find_peaks(logs, 0 * ones, ones / 2, _PEAK_REACH)
    z, weights = rule_about(peak, spreads(logs, peak, height, 1e-6 * ones, 16 * ones), _PEAK_NODES)
    log_total, mean, variance = _weigh(z, np.log(weights) + logs(z))
    return Average(log_total, mean / std, (1 - variance) / std**2)


def _weigh(nodes: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The log of the total weight, and the mean and the variance of the nodes (n, m); each (n,)."""
    peak = log_weights.max(1)
    weights = np.exp(log_weights - peak[:, None])
    total = weights.sum(1)
    mean = (weights * nodes).sum(1) / total
    return peak + np.log(total), mean, (weights * (nodes - mean[:, None]) ** 2).sum(1) / total


def find_peaks(
    logs: LogDensities, start: np.ndarray, scale: np.ndarray, reach: float, are_whole: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The peaks (n,) within `scale * sinh(reach)` of `start`, and the logs there."""
    snap = np.rint if are_whole else np.asarray
    offsets = np.sinh(np.arange(-reach, reach + _COARSE_STEP / 2, _COARSE_STEP))
    coarse = snap(start[:, None] + scale[:, None] * offsets)
    values = logs(coarse)
    rows, place = np.arange(len(start)), values.argmax(1)
    best, height = coarse[rows, place], values[rows, place]
    # Rounding may have merged neighbours.
    low = np.minimum(coarse[rows, (place - 1).clip(0)], best - are_whole)
    high = np.maximum(coarse[rows, (place + 1).clip(max=len(offsets) - 1)], best + are_whole)
    for _ in range(int(reach) + 14):
        is_right = high - best > best - low
        step = _GOLDEN * np.where(is_right, high - best, low - best)
        probe = best + (np.sign(step) * np.ceil(np.abs(step)) if are_whole else step)
        value = logs(probe[:, None])[:, 0]
        is_better = value > height
        dropped = np.where(is_better, best, probe)
        low = np.where(is_right == is_better, dropped, low)
        high = np.where(is_right != is_better, dropped, high)
        best, height = np.where(is_better, probe, best), np.where(is_better, value, height)
    return best, height


def spreads(
    logs: LogDensities, peak: np.ndarray, height: np.ndarray, least: np.ndarray, most: np.ndarray
) -> np.ndarray:
    """(n, 4): to the left and then to the right of each peak, its width and its whole reach."""
    near, far = (np.repeat(np.log(end)[:, None], len(_SIDES), 1) for end in (least, most))
    for _ in range(_BISECTIONS):
        middle = (near + far) / 2
        has_fallen = logs(peak[:, None] + _SIDES * np.exp(middle)) < height[:, None] - _FALLS
        near, far = np.where(has_fallen, near, middle), np.where(has_fallen, middle, far)
    return np.exp(far)


def rule_about(peak: np.ndarray, spread: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights (n, count), from the `spreads` of each peak."""
    width = np.minimum(spread[:, 0], spread[:, 2])
    first, last = -np.arcsinh(spread[:, 1] / width), np.arcsinh(spread[:, 3] / width)
    u, step = np.linspace(first, last, count, retstep=True, axis=1)
    return peak[:, None] + width[:, None] * np.sinh(u), (width * step)[:, None] * np.cosh(u)
